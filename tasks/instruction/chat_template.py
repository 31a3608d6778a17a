"""A chat template that writes the prompts on which a model without one was tuned.

A user turn may have an `input` beside its `content`, and `lang` picks the language.
"""

import json
import re
from collections.abc import Mapping

from fedloom.recipe import PromptTemplate
from tasks.data.languages import normalise_language
from tasks.instruction.templates import BUILT_IN_TEMPLATES

# A prompt is a list in which text and the names of slots take turns.
_TURNS = """\
{%- set tag = (lang | default("en", true)) | lower | replace("_", "-") -%}
{%- set own = prompts.get(tag) or prompts.get(tag.split("-")[0]) -%}
{%- if not own %}{{ raise_exception("There is no prompt for the language " ~ tag) }}{% endif -%}
{%- for message in messages -%}
  {%- if message.role == "user" -%}
    {%- for part in own[1 if message.input else 0] -%}
      {{ part if loop.index0 is even else message.input if part == "input" else message.content }}
    {%- endfor -%}
  {%- else -%}
    {{ message.content }}{{ eos_token or "" if message.role == "assistant" else "" }}
    {%- if not loop.last %}{{ "\\n\\n" }}{% endif -%}
  {%- endif -%}
{%- endfor -%}
"""


def chat_template(own: Mapping[str, PromptTemplate], opens_with_bos: bool) -> str:
    templates = BUILT_IN_TEMPLATES | {normalise_language(tag): one for tag, one in own.items()}
    prompts = {
        tag.lower(): [
            re.split(r"\{(instruction|input)\}", text)
            for text in (one.without_input, one.with_input)
        ]
        for tag, one in templates.items()
    }
    # As string literals, so that nothing in a recipe's own prompt can act as template code.
    literal = json.dumps(prompts, ensure_ascii=False, indent=1)
    opening = "{{ bos_token }}" if opens_with_bos else ""
    return f"{opening}{{%- set prompts = {literal} -%}}\n{_TURNS}"
