"""Results and stopped jobs on models whose prompts, labels or adapted layers have since changed."""

import json
from pathlib import Path

import torch
from bench import archive, in_hub_cache
from predictors import finished, predictions, save_questions
from sources import USUAL, stopped
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

ANSWER = "Y"
TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 8,
}
LAYERS = tiny.ARCHITECTURES["llama"] | {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 4, "n_positions": 64, "n_inner": 16}
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


def template(thought="", cue="", opening="", end="<end>", closing=""):
    return (
        f"{opening}{{% for m in messages %}}<turn>{{{{ m.role[0] }}}}:"
        f"{{% if m.role == 'assistant' %}}{thought}{{% endif %}}{{{{ m.content }}}}{end}\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<turn>a:{cue}"
        f"{{% else %}}{closing}{{% endif %}}"
    )


EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
FAMILIES = {
    "towers": ("gemma3", LAYERS, template()),
    "convolutions": ("gpt2", GPT2 | NO_DROPOUT, template()),
    "may-think": (
        "llama",
        LAYERS,
        template(EMPTY_THOUGHT, f"{{{{ '{EMPTY_THOUGHT}' if enable_thinking is false }}}}"),
    ),
    "must-think": ("llama", LAYERS, template(EMPTY_THOUGHT, "{{ '<think>\n' }}")),
    "two-endings": ("llama", LAYERS, template(end="<over>", closing="<end>")),
    "dated": ("llama", LAYERS, template(opening="{{ strftime_now('%d') }}")),
}


@archive
def families():
    rows = [row | {"output": ANSWER} for row in tiny.rows(15)]
    tiny.save_rows(Path("rows.jsonl"), rows)
    expected, questions = {}, save_questions()
    for name, family in FAMILIES.items():
        save_model(in_hub_cache(f"example/{name}"), *family)
        tables = USUAL | {"task": {"model": f"example/{name}"}, "data": {"path": "rows.jsonl"}}
        # Long enough to learn the one answer, with all that the template puts around it.
        thorough = {"train": {"steps": 150, "batch_size": 4, "learning_rate": 0.01}}
        thorough |= {"lora": {"rank": 4, "alpha": 16}, "partition": {"kind": "iid", "sites": 1}}
        if "think" in name:
            thorough["lora"]["targets"] = ["q_proj", "k_proj", "v_proj", "down_proj", "lm_head"]
        job = finished(f"{name}-result", tables | thorough)
        expected[name] = stopped(name, tables) | {"predictions": predictions(job, None, questions)}
        said = {row["prediction"].split()[-1] for row in expected[name]["predictions"]}
        assert said == {ANSWER}, (name, said)
    return expected


def save_model(folder, architecture, settings, chat_template):
    tokenizer = tiny.byte_tokenizer(chat_template)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<over>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    ends = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    settings = settings | ends | {"vocab_size": len(tokenizer), "initializer_range": 0.5}
    if architecture == "gemma3":
        settings = {"text_config": settings, "vision_config": TOWER} | ends
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **settings)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if architecture == "gemma3":
        processor = {"image_processor_type": "SiglipImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
