"""The shapes of instruction rows, from the file to the prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import ByT5Tokenizer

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
BYTES, PLAIN = tiny.byte_tokenizer(), tiny.byte_tokenizer(None)
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.fixture
def read(tmp_path):
    def read_records(*records, columns=COLUMNS, notes=None):
        path = tiny.save_rows(tmp_path / "rows.jsonl", records)
        return read_rows(str(path), columns, warn=([] if notes is None else notes).append)

    return read_records


def halves(row, template=tiny.CHAT_TEMPLATE):
    tokenizer = tiny.byte_tokenizer(template)
    example = Prompter(tokenizer, {}, 900).encode(row)
    tokens, split = example.tokens.tolist(), example.prompt_length
    return tokenizer.decode(tokens[:split]), tokenizer.decode(tokens[split:])


def learnt(row, tokenizer=BYTES, limit=900):
    example = Prompter(tokenizer, {}, limit).encode(row)
    spans = (*example.earlier_responses, (example.prompt_length, example.length))
    assert example.is_label.sum() == sum(end - start for start, end in spans)
    return [tokenizer.decode(example.tokens[start:end].tolist()) for start, end in spans]


def talk(*texts):
    """A row as the reader gives it, from the user's and the assistant's texts in turn."""
    *earlier, ask, answer = texts
    turns = chat(*zip(["user", "assistant"] * len(texts), earlier, strict=False))
    return {"instruction": ask, "output": answer, "earlier_turns": json.dumps(turns)}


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
    histories = [alpaca["history"], json.dumps(alpaca["history"]), chat(*TALK[1:3])]
    mapped = COLUMNS.read_from({"system": "system"})
    rows += read(*(alpaca | {"history": one} for one in histories), columns=mapped).to_list()
    prompt = "<turn>s:s<end>\n<turn>u:q1<end>\n<turn>a:a1<end>\n<turn>u:q<end>\n<turn>a:"
    assert [halves(row) for row in rows] == [(prompt, "a<end>")] * 7
    assert [learnt(row) for row in rows] == [["a1<end>", "a<end>"]] * 7


TEXT = st.lists(st.sampled_from([*"aé🙂 \n\ufdd0\ufdd1", "<end>", "turn1"]), max_size=4).map(
    "x".join
)


@given(st.lists(st.tuples(TEXT, TEXT.map("y{}".format)), min_size=1, max_size=4))
def test_every_response_is_learnt_and_nothing_else(exchanges):
    row = talk(*(text for exchange in exchanges for text in exchange))
    for tokenizer in (BYTES, PLAIN):
        assert learnt(row, tokenizer) == [f"{answer}<end>" for _, answer in exchanges]
        prompter = Prompter(tokenizer, {}, 900)
        example = prompter.encode(row)
        assert example.tokens[: example.prompt_length].tolist() == prompter.prompt(row)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ m.content | trim }}", ["<think>x</think> one<end>", "two<end>"]),
        ("{{ m.content.split('</think>')[-1].lstrip() }}", ["one<end>", "two <end>"]),
        ("{{ m.content | trim }} ", ["<think>x</think> one <end>", "two <end>"]),
        ("{% if loop.index != 2 %}{{ m.content }}{% endif %}", ["two <end>"]),
        ("{{ m.content | length }}:{{ m.content }}", []),
    ],
    ids=["trims", "drops reasoning", "adds a space", "drops old turns", "cannot be followed"],
)
def test_a_response_is_learnt_as_the_template_rewrites_it(written, expected):
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE.replace("{{ m.content }}", written))
    row = talk("one", " <think>x</think> one", "two", "two ", "q", "a")
    assert learnt(row, tokenizer)[:-1] == expected


def test_a_token_that_reaches_into_a_response_is_learnt():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([AddedToken(":y")])
    assert learnt(talk("q", "yes", "q", "no"), tokenizer) == [":yes<end>", "no<end>"]


def test_a_tokenizer_without_offsets():
    row = talk("q", "é", "q", "two", "q", "a")
    assert learnt(row, ByT5Tokenizer()) == ["é</s>", "two</s>", "a</s>"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (56, ["AAAA<end>", "BBBB<end>", "CCCC<end>"]),  # the whole row
        (55, ["AAAA<end>", "BB", "CCCC<end>"]),
        (51, ["AAAA<end>", "CCCC<end>"]),
        (50, ["AAAA<end>"]),  # the cut reaches what follows B
        (22, ["A"]),
        (20, []),
    ],
)
def test_a_cut_conversation_learns_no_response_without_its_request(limit, expected):
    row = talk("a", "AAAA", "b", "BBBB", "c", "CCCC", "d", "D")
    assert learnt(row, limit=limit) == [*expected, "D<end>"]


def test_responses_without_weight_or_text_are_only_context(read):
    turns = chat(*TALK[1:3], TALK[1], ("assistant", ""), TALK[1], ("assistant", "b"), *TALK[3:])
    turns[1]["weight"], turns[5]["weight"] = 0, 1
    row = read({"messages": turns})[0]
    assert "a1<end>" in halves(row)[0]
    assert learnt(row) == ["b<end>", "a<end>"]


def test_what_a_row_holds_in_vain_is_said(read):
    notes, unwanted = [], {"role": "assistant", "content": "no", "weight": 0}
    rows = read(
        {"messages": chat(*TALK[3:], ("user", "more?"))},
        {"messages": [*chat(*TALK[3:], ("user", "more?")), unwanted]},
        {"instruction": "q", "output": "a", "prompt": "Q: q", "history": "gout", "system": "s"},
        {"instruction": "q", "output": "a", "messages": chat(*TALK)},
        notes=notes,
    )
    assert [halves(row) for row in rows] == [("<turn>u:q<end>\n<turn>a:", "a<end>")] * 4
    assert [note.split(": ", 1)[1] for note in notes] == [
        "In 2 of the rows, the turns after the last response to learn are not read "
        "(first: line 1).",
        "In 1 of the rows, 'prompt' is not read, since 'instruction' is filled in too "
        "(first: line 3).",
        "In 1 of the rows, the history is not read, since it is no list of turns (first: line 3).",
        "In 1 of the rows, the conversation is not read, since an instruction is beside it "
        "(first: line 4).",
        'The column "system" is not read. If it is a system prompt, set columns.system to it.',
    ]


def test_text_beside_a_conversation_is_used_or_said(read):
    notes, (ask, answer) = [], TALK[3:]
    rows = read(
        {"messages": chat(ask), "response": answer[1]},
        {"messages": chat(ask, answer), "prompt": ask[1]},
        {"messages": chat(ask, answer), "instruction": "In German"},
        notes=notes,
    )
    assert [halves(row) for row in rows] == [("<turn>u:q<end>\n<turn>a:", "a<end>")] * 3
    assert [note.split(": ", 1)[1] for note in notes] == [
        "In 1 of the rows, the instruction is not read, since a conversation is beside it "
        "(first: line 3)."
    ]


def test_a_table_of_mixed_shapes_has_every_column_in_every_row(read):
    empty = dict.fromkeys(["instruction", "input", "output", "context", "response", "messages"])
    alpaca = {"instruction": "q", "input": "c", "output": "a"}
    dolly = {"instruction": "q", "input": "", "context": "c", "response": "a"}
    rows = read(empty | alpaca, empty | dolly | {"messages": float("nan")}).to_list()
    assert rows == [alpaca | {"lang": "", "group": ""}] * 2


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
    whole = {"messages": chat(*TALK)}
    rows = read(whole, {"messages": chat(*TALK[:-1])}, whole | {"prompt": "q1"}, columns=asking)
    assert rows[0] == rows[1] == rows[2]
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
        (chat(*TALK[:2]), "has no response to learn"),
        (chat(TALK[0], TALK[4]), "must end with"),
        (chat(("tool", "42"), *TALK[3:]), "turn 1 has the role 'tool'"),
        (chat(("user", [{"type": "image"}]), TALK[4]), "a part that is not text"),
        ([*chat(TALK[3]), {"role": "assistant", "tool_calls": [1]}], "turn 2 calls a tool"),
        (chat(TALK[3], ("assistant", " ")), "'output' is empty"),
        (chat(*TALK[3:]) * 5002, "more than 10,000 turns"),
        (["q", "a"], "a list of turns"),
        ("[{'role': 'user'}]", "not valid JSON. Write it with json.dumps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_conversation_that_cannot_be_learnt_from(read, messages, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read({"messages": messages})
