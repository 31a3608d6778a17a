"""The shapes of instruction rows, from the file to the prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import ByT5Tokenizer

from fedloom.errors import InputError
from fedloom.recipe import DataSettings
from tasks.base import Columns
from tasks.data.reading import with_mapping
from tasks.data.sources import read_splits
from tasks.data.splitting.federated import partition_data
from tasks.data.splitting.splits import unit_keys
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
    def read_records(*records, columns=COLUMNS, notes=None, **options):
        path = tiny.save_rows(tmp_path / "rows.jsonl", records)
        data = DataSettings(path=str(path), columns=columns.sources, **options)
        return read_splits(data, columns, ([] if notes is None else notes).append).rows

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
        {"instruction": "q", "output": "a", "system": "", "history": "[]", "label": 0},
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


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        ("train", False, True),
        ("training", "False", "true"),
        ("masked", True, False),
        ("loss", False, None),
        ("weight", 0.0, 1),
        ("label", False, "greeting"),
        ("mask", True, 0),
        ("trainable", False, "yes"),
    ],
)
def test_a_turn_that_is_marked_as_not_for_training_is_not_learnt(read, key, no, yes):
    turns = chat(*TALK[1:3], *TALK[3:], ("user", "more?"), ("assistant", "wrong"))
    turns[1][key], turns[3][key], turns[5][key] = no, yes, no
    row = read({"messages": turns})[0]
    assert "a1<end>" in halves(row)[0]
    assert learnt(row) == ["a<end>"]
    with pytest.raises(InputError, match=r"no response to learn: .*marked"):
        read({"messages": turns[:2]})


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", "yes", "no"),
        ("kto_tag", "True", "False"),
        ("train", None, False),
        ("train", "yes", "No"),
        ("weight", 72.5, 0),
        ("mask", "N95", True),
        ("trainable", 1, 0.0),
        ("loss_mask", 1, 0),
        ("loss", 0.0, False),
    ],
)
def test_a_response_that_is_marked_as_bad_is_not_learnt(read, key, good, bad):
    rows = [{"prompt": "q", "completion": text, key: v} for text, v in (("a", good), ("b", bad))]
    with pytest.raises(InputError, match=rf"line 2: '{key}' is .*columns\.{key} .*skip_bad_rows"):
        read(*rows)
    assert read(*rows, skip_bad_rows=True)["output"][:] == ["a"]
    assert read(*rows, columns=with_mapping(COLUMNS, {key: ""}, ""))["output"][:] == ["a", "b"]


@pytest.mark.parametrize("label", [0, "no"])
def test_a_label_beside_an_output_is_a_class(read, label):
    assert read({"instruction": "q", "output": "a", "label": label})["output"][:] == ["a"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "parts"])
def test_reasoning_is_kept(read, key):
    turns = chat(*TALK[1:])
    for turn, thought in ((turns[1], "t1"), (turns[3], "t")):
        parts = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": turn["content"]},
        ]
        turn |= {"content": parts} if key == "parts" else {key: thought}
    rows = read({"messages": turns}, {"instruction": "q", "output": "a"})
    assert (rows["reasoning"][:], rows["output"][:]) == (["t", None], ["a", "a"])
    expected = {"role": "assistant", "content": "a1", "reasoning": "t1"}
    assert json.loads(rows[0]["earlier_turns"])[1] == expected


def test_a_column_is_reasoning_only_if_it_is_named_so(read):
    row = {"instruction": "q", "output": "a", "reasoning": "t"}
    assert "reasoning" not in read(row).column_names
    assert read(row, columns=COLUMNS.read_from({"reasoning": "reasoning"}))[0]["reasoning"] == "t"


def test_turns_after_the_last_response_teach_nothing(read):
    notes = []
    rows = read({"messages": chat(*TALK[3:], ("user", "more?"))}, notes=notes)
    assert halves(rows[0]) == ("<turn>u:q<end>\n<turn>a:", "a<end>")
    assert "In 1 of the rows, the last turns have no response" in notes[0]


def test_a_copy_beside_a_conversation_changes_nothing(read):
    whole = {"messages": chat(*TALK)}
    rows = read(
        whole,
        {"messages": chat(*TALK[:-1]), "response": "a"},
        whole | {"prompt": "q1", "system": "s", "history": [["q1", "a1"]]},
        whole | {"instruction": "q", "input": "q", "output": "a"},
    ).to_list()
    assert rows == rows[:1] * 4


@pytest.mark.parametrize(
    ("row", "name", "own"),
    [
        ({"instruction": "q", "output": "a", "prompt": "Q: q"}, "instruction", "instruction"),
        ({"instruction": "q", "output": "a", "history": "gout"}, "history", ""),
        ({"instruction": "q", "output": "a", "system": "digestive"}, "system", ""),
        ({"messages": chat(*TALK[3:]), "instruction": "In German"}, "instruction", ""),
        ({"messages": chat(*TALK[3:]), "instruction": "q", "output": "b"}, "output", ""),
        ({"messages": chat(*TALK[3:]), "history": [["x", "y"]]}, "history", ""),
        ({"messages": chat(("system", " "), *TALK[3:]), "system": "s"}, "system", ""),
    ],
)
def test_text_is_never_dropped_unless_its_owner_says_so(read, row, name, own):
    with pytest.raises(InputError, match=rf"line 2: .*data\.columns\.{name}"):
        read({"prompt": "q", "completion": "a"}, row, skip_bad_rows=True)
    (settled,) = read(row, columns=COLUMNS.read_from({name: own}))
    assert halves(settled) == ("<turn>u:q<end>\n<turn>a:", "a<end>")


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
    rows = partition_data(recipe(f"data.path={tmp_path}"), COLUMNS).rows.to_list()
    assert [halves(row)[0].count("<turn>") for row in rows] == [2] * 6 + [5]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (chat(*TALK[:2]), "has no response to learn"),
        (chat(TALK[0], TALK[4]), "must end with"),
        (chat(("nurse", "42"), *TALK[3:]), "turn 1 has the role 'nurse'"),
        (chat(("tool", "42"), *TALK[3:]), "result answers no call"),
        (chat(("user", [{"type": "image"}]), TALK[4]), "a part that is not text"),
        ([*chat(TALK[3]), {"role": "assistant", "tool_calls": [1]}], "needs the tool's name"),
        (chat(TALK[3], ("assistant", " ")), "'output' is empty"),
        (chat(*TALK[3:]) * 5002, "more than 10,000 turns"),
        (["q", "a"], "a list of turns"),
        (chat(*TALK[3:], TALK[4]), "must end with.*skip_bad_rows"),
        ([*chat(TALK[3]), chat(TALK[4])[0] | {"weight": 0.5}], "turn 2 has a 'weight' that says"),
        ([*chat(TALK[3]), chat(TALK[4])[0] | {"train_detail": [{}]}], "'train_detail'"),
        ("[{'role': 'user'}]", "not valid JSON. Write it with json.dumps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_conversation_that_cannot_be_learnt_from(read, messages, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read({"messages": messages})
