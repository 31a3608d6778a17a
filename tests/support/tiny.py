"""A model, rows and a recipe small enough for a whole job to take a second."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
WORDS = {
    "de": ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun", "zehn"],
    "en": ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"],
    "es": ["uno", "dos", "tres", "cuatro", "cinco", "seis", "siete", "ocho", "nueve", "diez"],
}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
ARCHITECTURES = {
    "llama": _LAYERS,
    "gemma2": _LAYERS | {"final_logit_softcapping": 0.5},  # work after the head
    "granite": _LAYERS | {"logits_scaling": 4.0},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 256},  # Conv1D, dropout
}


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token per byte, so that a test can count tokens by eye."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", extra_special_tokens=["<turn>"]
    )
    tokenizer.chat_template = chat_template
    return tokenizer


def save_model(folder, architecture="llama", chat_template=CHAT_TEMPLATE, seed=0):
    tokenizer = byte_tokenizer(chat_template)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        initializer_range=0.2,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **ARCHITECTURES[architecture],
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def rows(count=60):
    return [
        {
            "instruction": f"{language}?",
            "input": str(number),
            "output": f"{words[number // 10 % 10]} {words[number % 10]}",
            "lang": language,
            "group": f"number-{number}",
        }
        for number in range(count)
        for language, words in WORDS.items()
    ]


def save_rows(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_recipe(folder, model):
    save_rows(folder / "rows.jsonl", rows())
    path = folder / "tiny.toml"
    path.write_text(
        f"""
        task.model = {json.dumps(str(model))}
        data = {{ path = "rows.jsonl", validation_share = 0.2, test_share = 0.2 }}
        partition = {{ kind = "language", sites = 3, own_share = 0.85 }}
        method = {{ name = "ldes", rounds = 3 }}
        lora = {{ rank = 4, alpha = 8, merge = "average" }}
        train = {{ steps = 2, batch_size = 4, learning_rate = 0.02 }}
        eval = {{ max_rows = 6, test_rows = 100 }}
        """
    )
    return path


def random_adapter(seed, rank=2, shapes=((6, 6), (9, 4))):
    """A square and a non-square layer, so that a transposed result cannot pass."""
    generator = torch.Generator().manual_seed(seed)
    adapter = {}
    for layer, (outputs, inputs) in enumerate(shapes):
        adapter[f"layer{layer}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator)
        adapter[f"layer{layer}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator)
    return adapter


def products(adapter):
    return {
        name: adapter[name.replace("lora_A", "lora_B")].double() @ a.double()
        for name, a in sorted(adapter.items())
        if "lora_A" in name
    }
