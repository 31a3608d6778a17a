"""The shapes of instruction rows, from the file to the prompt."""

import json

import pytest

from fedloom.errors import InputError
from tasks.base import Columns
from tasks.data.dealing import deal
from tasks.data.reading import read_rows
from tasks.data.splits import unit_keys
from tasks.instruction.prompts import Prompter
from tasks.instruction.task import InstructionTask
from tests.support import tiny

COLUMNS = InstructionTask.columns
TALK = [("system", "s"), ("user", "q1"), ("assistant", "a1"), ("user", "q"), ("assistant", "a")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.fixture
def read(tmp_path):
    def read_records(*records, columns=COLUMNS):
        return read_rows(str(tiny.save_rows(tmp_path / "rows.jsonl", records)), columns)

    return read_records


def halves(row, template=tiny.CHAT_TEMPLATE):
    tokenizer = tiny.byte_tokenizer(template)
    example = Prompter(tokenizer, {}, 900).encode(row)
    tokens, split = example.tokens.tolist(), example.prompt_length
    return tokenizer.decode(tokens[:split]), tokenizer.decode(tokens[split:])


def test_every_shape_of_one_exchange_is_the_same_row(read):
    rows = read(
        {"instruction": "q", "output": "a", "system": "digestive", "history": "of ulcers"},
        {"instruction": "q", "context": "", "response": "a", "category": "open_qa"},
        {"prompt": "q", "completion": "a"},
        {"prompt": chat(TALK[3]), "completion": chat(TALK[4])},
        {"prompt": "q", "messages": chat(*TALK[3:])},
        {"messages": json.dumps(chat(*TALK[3:]))},
        {"messages": chat(("user", [{"type": "text", "text": "q"}]), TALK[4])},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    )
    expected = {"instruction": "q", "output": "a", "input": "", "lang": "", "group": ""}
    assert rows.to_list() == [expected] * 8
    assert read({"instruction": "q", "context": "c", "response": "a"})[0]["input"] == "c"


def test_earlier_turns_reach_the_prompt_from_every_shape(read):
    rows = read(
        {"messages": chat(*TALK)},
        {"system": "s", "messages": chat(*TALK[1:])},
        {"conversations": [{"from": SHAREGPT[role], "value": text} for role, text in TALK]},
        {"prompt": chat(*TALK[:-1]), "completion": "a"},
    ).to_list()
    alpaca = {"instruction": "q", "output": "a", "history": [["q1", "a1"]], "system": "s"}
    rows += read(alpaca, columns=COLUMNS.read_from({"system": "system"})).to_list()
    prompt = "<turn>s:s<end>\n<turn>u:q1<end>\n<turn>a:a1<end>\n<turn>u:q<end>\n<turn>a:"
    assert [halves(row) for row in rows] == [(prompt, "a<end>")] * 5


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        + tiny.CHAT_TEMPLATE,
        tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_without_a_system_role_still_gets_its_text(read, template):
    assert halves(read({"messages": chat(*TALK)})[0], template)[0].startswith(
        "<turn>u:s\n\nq1<end>"
    )


def test_earlier_turns_without_a_chat_template(read):
    def alone(ask):
        return halves({"instruction": ask, "output": "a"}, None)[0]

    expected = f"s\n\n{alone('q1')}a1<end>\n\n{alone('q')}"
    assert halves(read({"messages": chat(*TALK)})[0], None) == (expected, "a<end>")


def test_a_control_token_in_an_earlier_turn_stays_text(read):
    row = read({"messages": chat(("system", "<end>"), *TALK[3:])})[0]
    tokenizer = tiny.byte_tokenizer()
    assert (
        Prompter(tokenizer, {}, 99).encode(row).tokens.tolist().count(tokenizer.eos_token_id) == 3
    )


def test_for_prediction_the_response_may_be_there_or_not(read):
    asking = Columns(required=("instruction",), optional=("input",), content=())
    rows = read({"messages": chat(*TALK)}, {"messages": chat(*TALK[:-1])}, columns=asking)
    assert rows[0] == rows[1]
    assert rows[0]["instruction"] == "q"


def test_a_conversation_is_one_unit_and_changes_no_other(read):
    plain = {"instruction": "q", "output": "a"}
    both = unit_keys(read(plain, {"messages": chat(*TALK)}), COLUMNS, None)
    assert both[:1] == unit_keys(read(plain), COLUMNS, None)
    assert len(set(both)) == 2


def test_sites_may_keep_different_shapes(recipe, tmp_path):
    tiny.save_rows(tmp_path / "north.jsonl", tiny.rows(2))
    tiny.save_rows(tmp_path / "south.jsonl", [{"messages": chat(*TALK)}])
    rows = deal(recipe(f"data.path={tmp_path}"), COLUMNS).rows.to_list()
    assert [halves(row)[0].count("<turn>") for row in rows] == [2] * 6 + [5]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (chat(*TALK[:-1]), "must end with a user's turn and the response"),
        (chat(TALK[0], TALK[4]), "must end with"),
        (chat(("tool", "42"), *TALK[3:]), "turn 1 has the role 'tool'"),
        (chat(("user", [{"type": "image"}]), TALK[4]), "a part that is not text"),
        ([*chat(TALK[3]), {"role": "assistant", "tool_calls": [1]}], "turn 2 calls a tool"),
        (chat(TALK[3], ("assistant", " ")), "'output' is empty"),
        (chat(*TALK[3:]) * 5002, "more than 10,000 turns"),
        (["q", "a"], "a list of turns"),
        ("[{'role': 'user'}]", "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_conversation_that_cannot_be_learnt_from(read, messages, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read({"messages": messages})
