"""Tiny random models of the families that hospitals pick, each with the shape of its template."""

import json
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

LAYERS = tiny.ARCHITECTURES["llama"] | {"num_hidden_layers": 2, "max_position_embeddings": 512}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}}
_ONE_SLIDES = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 4,
        "long_factor": [8.0] * 4,
    },
}


def shape(user, answer, cue, last=None, opening="''", ending="''"):
    """A template from Jinja expressions, in which `m` is a turn and `said` its text."""
    return (
        f"{{{{ {opening} }}}}{{% for m in messages %}}{{% set said = m.content %}}"
        f"{{% if m.role != 'assistant' %}}{{{{ {user} }}}}"
        f"{{% elif loop.last %}}{{{{ {last or answer} }}}}"
        f"{{% else %}}{{{{ {answer} }}}}{{% endif %}}"
        f"{{% endfor %}}{{{{ ({cue}) if add_generation_prompt else {ending} }}}}\n"
    )


def _chat_ml(cue="''", thought="''"):
    turn, role = "'<|im_start|>' ~ m.role ~ '\n' ~ ", "'<|im_start|>assistant\n' ~ "
    said = "said ~ '<|im_end|>\n'"
    return shape(turn + said, turn + said, f"{role}({cue})", f"{turn}{thought} ~ {said}")


def _headed(start, end, role="m.role", cue="'assistant\n'", **rest):
    turn = f"'{start}' ~ {role} ~ '\n' ~ said | trim ~ '{end}'"
    return shape(turn, turn, f"'{start}' ~ {cue}", **rest)


_THINKS = "'<think>\n' ~ m.reasoning_content | default('') ~ '\n</think>\n\n'"
_NO_THOUGHT = "'<think>\n\n</think>\n\n' if enable_thinking is false else "
_GEMMA_ROLE = "m.role | replace('assistant', 'model')"
_PHI = "'<|' ~ m.role ~ '|>{0}' ~ said ~ '<|end|>{0}'"
_FINAL = "'<|start|>assistant<|channel|>final<|message|>' ~ said"
_ANALYSIS = "'<|start|>assistant<|channel|>analysis<|message|>' ~ m.thinking ~ '<|end|>'"
_INSTRUCT = shape("'[INST]' ~ said ~ '[/INST]'", "said ~ eos_token", "''")


@dataclass(frozen=True)
class Family:
    model_type: str
    template: str | None
    controls: str  # the first is the tokenizer's end token
    cue: str  # how the prompt for an answer ends
    end: str
    settings: dict = field(default_factory=dict)
    vision: dict | None = None
    reasoned: str | None = None  # the label if the reasoning is WHY
    gap: str = ""
    auto_class: type = AutoModelForCausalLM


def _qwen(model_type, cue, reasoned, **settings):
    controls, answer_cue = "<|im_end|> <|im_start|>", "assistant\n<think>\n\n</think>\n\n"
    reasoned += "WHY\n</think>\n\nANSWER<|im_end|>"
    template = _chat_ml(cue, _THINKS)
    return Family(
        model_type, template, controls, answer_cue, "<|im_end|>", settings, None, reasoned
    )


def _phi(line_break, **settings):
    turn, cue = _PHI.format(line_break), f"<|assistant|>{line_break}"
    template = shape(turn, turn, f"'{cue}'", ending="eos_token")
    controls = "<|endoftext|> <|end|> <|user|> <|assistant|>"
    return Family("phi3", template, controls, cue, "<|end|>", settings)


def _gemma4(reasons):
    thought = "'<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>'"
    last = f"'<|turn>model\n' ~ ({thought} if m.reasoning_content else '') ~ said ~ '<turn|>\n'"
    cue = "'model\n' ~ ('' if enable_thinking else '<|channel>thought\n<channel|>')"
    return Family(
        "gemma4",
        _headed("<|turn>", "<turn|>\n", _GEMMA_ROLE, cue, last=last if reasons else None),
        "<eos> <|turn> <turn|> <|channel> <channel|>",
        "model\n<|channel>thought\n<channel|>",
        "<turn|>",
        _ONE_SLIDES
        | {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4}
        | {"global_head_dim": 8, "pad_token_id": 0},
        {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "<|channel>thought\nWHY\n<channel|>ANSWER<turn|>" if reasons else None,
    )


FAMILIES = {
    "qwen3": _qwen("qwen3", _NO_THOUGHT + "''", "<think>\n"),
    "qwen3-thinking": _qwen("qwen3", "'<think>\n'", ""),
    "qwen3.5-thinking": _qwen(
        "qwen3_5_text",
        _NO_THOUGHT + "'<think>\n'",
        "",
        layer_types=["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    ),
    "qwen3-moe": _qwen(
        "qwen3_moe", _NO_THOUGHT + "''", "<think>\n", moe_intermediate_size=16, **_EXPERTS
    ),
    "deepseek-r1-distill": Family(
        "qwen2",
        shape("'<User>' ~ said", "'<Assistant>' ~ said ~ eos_token", "'<Assistant><think>\n'"),
        "<stop> <User> <Assistant>",
        "<Assistant><think>\n\n</think>\n\n",
        "<stop>",
        reasoned="WHY\n</think>\n\nANSWER<stop>",
    ),
    "gpt-oss": Family(
        "gpt_oss",
        shape(
            "'<|start|>' ~ m.role ~ '<|message|>' ~ said ~ '<|end|>'",
            f"{_FINAL} ~ '<|end|>'",
            "'<|start|>assistant'",
            f"({_ANALYSIS} if 'thinking' in m else '') ~ {_FINAL} ~ '<|return|>'",
            "'<|start|>system<|message|>' ~ strftime_now('%Y-%m-%d') ~ '<|end|>'",
        ),
        "<|return|> <|start|> <|message|> <|channel|> <|end|>",
        "assistant<|channel|>final<|message|>",
        "<|return|>",
        _ONE_SLIDES | _EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
        reasoned="<|channel|>analysis<|message|>WHY<|end|>"
        "<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>",
    ),
    "phi3": _phi("\n"),
    "phi3.5-long-rope": _phi("\n", **LONG_ROPE),
    "phi4-mini": _phi("", **LONG_ROPE),
    "llama3.2": Family(
        "llama",
        _headed(
            "<|header|>",
            "<|eot_id|>",
            opening="strftime_now('%d %b %Y') if strftime_now is defined else 'no date'",
        ),
        "<|eot_id|> <|header|>",
        "<|header|>assistant\n",
        "<|eot_id|>",
    ),
    "medgemma": Family(
        "gemma3",
        _headed("<start_of_turn>", "<end_of_turn>\n", _GEMMA_ROLE, "'model\n'"),
        "<eos> <start_of_turn> <end_of_turn>",
        "<start_of_turn>model\n",
        "<end_of_turn>",
        _ONE_SLIDES,
        {"image_size": 8},
    ),
    "gemma4-v9": _gemma4(reasons=False),
    "gemma4-v10": _gemma4(reasons=True),
    "mistral3": Family(
        "mistral3",
        _INSTRUCT,
        "</s> [INST] [/INST]",
        "[/INST]",
        "</s>",
        vision={"image_size": 8, "head_dim": 8},
        auto_class=AutoModelForImageTextToText,
    ),
    "mixtral": Family(
        "mixtral",
        shape("'[INST] ' ~ said ~ ' [/INST]'", "' ' ~ said ~ eos_token", "''"),
        "</s>",
        " [/INST]",
        "</s>",
        _EXPERTS,
        gap=" ",
    ),
    "shared-expert": Family(
        "qwen2_moe",
        _INSTRUCT,
        "</s> [INST] [/INST]",
        "[/INST]",
        "</s>",
        {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "linear-router": Family(
        "phimoe", _INSTRUCT, "</s> [INST] [/INST]", "[/INST]", "</s>", _EXPERTS
    ),
    "opt": Family(
        "opt", None, "</s>", "### Response:\n", "</s>", {"ffn_dim": 48, "word_embed_proj_dim": 32}
    ),
}


def tokenizer_of(family):
    tokenizer = tiny.byte_tokenizer(family.template)
    tokenizer.add_special_tokens({"extra_special_tokens": family.controls.split()})
    tokenizer.eos_token = family.controls.split()[0]
    return tokenizer


def save_family(folder, family):
    tokenizer = tokenizer_of(family)
    ends = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    settings = LAYERS | ends | {"vocab_size": 300, "initializer_range": 0.2} | family.settings
    if family.vision is not None:
        settings = {"text_config": settings, "vision_config": TOWER | family.vision} | ends
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.model_type, **settings)
    family.auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.vision is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder
