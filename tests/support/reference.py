"""The plain way to use an adapter, with stock transformers and PEFT and none of Fedloom."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(model_folder, adapter_folder=None):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    if adapter_folder:
        model = PeftModel.from_pretrained(model, adapter_folder)
    return model.eval(), AutoTokenizer.from_pretrained(model_folder)


def prompt_tokens(tokenizer, row):
    content = row["instruction"] + (f"\n\n{row['input']}" if row.get("input") else "")
    messages = [{"role": "user", "content": content}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def loss(model, tokenizer, row):
    """One unpadded row, full logits, and transformers' own loss."""
    prompt = prompt_tokens(tokenizer, row)
    response = [*tokenizer.encode(row["output"], add_special_tokens=False), tokenizer.eos_token_id]
    labels = torch.tensor([[-100] * len(prompt) + response])
    return model(input_ids=torch.tensor([prompt + response]), labels=labels).loss


def respond(model, tokenizer, row, max_new_tokens):
    prompt = torch.tensor([prompt_tokens(tokenizer, row)])
    output = model.generate(input_ids=prompt, max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip()
