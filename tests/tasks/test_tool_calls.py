"""Conversations with tool calls, through a template in the style of Qwen's."""

import json

import pytest

from fedloom.errors import InputError
from tasks.data.sources import read_rows
from tasks.instruction.task import InstructionTask
from tasks.registry import build_task
from tests.support import tiny

TEMPLATE = (
    "{% if tools %}<turn>tools:{{ tools | map(attribute='function') | list | tojson }}<end>\n"
    "{% endif %}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.function | tojson }}]{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
TOOL = {"name": "dose", "parameters": {"kg": "number"}}
CALL = {"name": "dose", "arguments": {"kg": 7.5, "id": "007"}}
ASK, ANSWER = {"role": "user", "content": "How much?"}, {"role": "assistant", "content": "5 mg."}
RESULT = {"role": "tool", "content": "5"}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": CALL}],
}
TOOLS = [{"type": "function", "function": TOOL}]
WRITTEN = f"[{json.dumps(CALL)}]<end>"


@pytest.fixture(scope="module")
def task(recipe, tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("tools"), chat_template=TEMPLATE)
    return build_task(recipe(f"task.model={model}"))


def encoded(task, tmp_path, row):
    path = tiny.save_rows(tmp_path / "rows.jsonl", [row])
    [example] = task.encode(read_rows(str(path), InstructionTask.columns).to_list())
    decode = task.pretrained.tokenizer.decode
    return decode(example.tokens), decode(example.tokens[example.is_label.numpy()])


AS_TEXT = {"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, CALLING, RESULT, ANSWER], "tools": TOOLS},
        {
            "messages": [ASK, CALLING | {"content": None, "tool_calls": [AS_TEXT]}, RESULT, ANSWER],
            "tools": [TOOL],
        },
        {"messages": json.dumps([ASK, CALLING, RESULT, ANSWER]), "tools": json.dumps(TOOLS)},
        {
            "conversations": [
                {"from": "human", "value": "How much?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "5"},
                {"from": "gpt", "value": "5 mg."},
            ],
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_calls_and_answers_are_learnt_as_the_template_writes_them(task, tmp_path, row):
    whole, learnt = encoded(task, tmp_path, row)
    messages, tokenizer = [ASK, CALLING, RESULT, ANSWER], task.pretrained.tokenizer
    assert whole + "\n" == tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert learnt == WRITTEN + "5 mg.<end>"


def test_a_row_may_end_with_a_call_or_mark_one_as_not_to_be_learnt(task, tmp_path):
    assert encoded(task, tmp_path, {"messages": [ASK, CALLING, RESULT]})[1] == WRITTEN
    unlearnt = [ASK, CALLING | {"weight": 0}, RESULT, ANSWER]
    assert encoded(task, tmp_path, {"messages": unlearnt})[1] == "5 mg.<end>"


def test_a_control_token_in_a_result_stays_text(task, tmp_path):
    def ends(result):
        row = {"messages": [ASK, CALLING, RESULT | {"content": result}, ANSWER]}
        rows = read_rows(str(tiny.save_rows(tmp_path / "r.jsonl", [row])), InstructionTask.columns)
        return (
            task.encode(rows.to_list())[0].tokens == task.pretrained.tokenizer.eos_token_id
        ).sum()

    assert ends("<end>") == ends("5") == 4


def test_a_template_without_tools_is_refused_only_by_a_row_that_calls_one(recipe, tmp_path):
    plain = build_task(recipe())
    assert encoded(plain, tmp_path, {"messages": [ASK, ANSWER], "tools": TOOLS})[1] == "5 mg.<end>"
    with pytest.raises(InputError, match="does not write tool calls"):
        encoded(plain, tmp_path, {"messages": [ASK, CALLING, RESULT, ANSWER]})


MISTRALS = (
    "{% set s = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "<turn>{{ s if loop.last and s }}{{ m.content }}<turn>{% else %}{{ m.content }}"
    "{{ m.reasoning_content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}"
    "{{ raise_exception('id') if call.id | length != 9 }}[{{ call.function | tojson }}]"
    "{% endfor %}<end>{% endif %}{% endfor %}"
)


def test_a_template_that_moves_the_system_prompt_and_demands_ids(recipe, tmp_path):
    task = build_task(
        recipe(f"task.model={tiny.save_model(tmp_path / 'm', chat_template=MISTRALS)}")
    )
    opening = [{"role": "system", "content": "Be brief."}, ASK, CALLING | {"reasoning": "Hm."}]
    whole, learnt = encoded(task, tmp_path, {"messages": opening})
    assert (whole, learnt) == (f"<turn>Be brief.How much?<turn>{WRITTEN}", WRITTEN)
    whole, learnt = encoded(task, tmp_path, {"messages": [*opening, RESULT, ANSWER]})
    assert ("5call00001" in whole, learnt) == (True, WRITTEN + "5 mg.<end>")
