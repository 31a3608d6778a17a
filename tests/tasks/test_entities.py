"""The token-classification task, and the files that it reads."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from transformers import AutoModelForTokenClassification, AutoTokenizer

import fedloom_api
from fedloom.errors import InputError
from fedloom.scores.clinical import ENTITY_F1
from tasks.data.reading import label_counts
from tasks.data.rows.entities import entities_in, with_entities
from tasks.data.sources import read_rows
from tasks.entities.task import TokenClassification
from tasks.entities.windows import Windowed
from tasks.registry import build_task
from tests.support import labelled, tiny
from tests.support.in_process import run_job

KIND = "token-classification"
COLUMNS = TokenClassification.columns
TAGS = st.sampled_from(["O", "O", "B-cat", "I-cat", "B-dog", "I-dog"])
SPANS = [[4, 13, "Disease"], [17, 21, "Place"]]


@pytest.fixture(scope="module")
def task(recipes):
    return build_task(recipes(KIND, "task.labels=cat,dog"))


@pytest.fixture(scope="module")
def job(recipes, tmp_path_factory):
    settings = ("task.max_tokens=64", "train={steps=25, batch_size=8}")
    return run_job(recipes(KIND, *settings), tmp_path_factory.mktemp("job") / "out")


@given(st.lists(st.one_of(TAGS, st.sampled_from(["E-cat", "S-cat", "S-dog"])), max_size=12))
def test_tags_mean_the_entities_that_they_do_in_seqeval(tags):
    assert [(label, a, b - 1) for a, b, label in entities_in(tags)] == get_entities(tags)


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=4))
def test_entity_f1_equals_seqevals(task, rows):
    true, found = ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
    cells = [with_entities({"tokens": ["a-b"] * len(tags), "tags": tags}, True) for tags in true]
    examples, marks = task.encode(cells), torch.eye(len(task.output_names))
    chances = [marks[list(map(task.output_names.index, tags))] for tags in found]
    task._last_read = examples, chances
    ours = ENTITY_F1.figure(ENTITY_F1.sums(task.extra_scores(examples)["entity_f1"]))
    assert (ours or 0) == pytest.approx(f1_score(true, found, zero_division=0))


@given(st.text("ab ,é\n", min_size=1, max_size=150).filter(str.strip), st.integers(8, 40))
def test_every_word_of_a_long_text_is_read_once_and_with_context(text, limit):
    tokenizer = tiny.byte_tokenizer()
    found, whole = Windowed.of({"text": text}, tokenizer, limit), tokenizer.encode(text)
    assert max(map(len, found.windows)) <= limit
    for (start, _), (window, place) in zip(found.words, found.readings.T.tolist(), strict=True):
        first = len(text[:start].encode())
        tokens = found.windows[window].tolist()
        assert tokens == whole[first - place :][: len(tokens)]
        assert place >= min(first, limit // 8 - 1)
        assert len(tokens) - place >= min(len(whole) - first, limit // 8 - 1)


def test_words_that_the_tokenizer_would_join_get_tokens_of_their_own():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([")."])
    found = Windowed.of({"text": "(A). B"}, tokenizer, 20)
    assert found.readings[1].tolist() == [0, 1, 2, 3, 5]
    assert tokenizer.decode(found.windows[0]) == "(A). B"


def test_documents_that_open_alike_are_groups_of_their_own(tmp_path):
    (path := tmp_path / "notes.conll").write_text(
        "".join(f"-DOCSTART- O\n\nSummary O\n\n{word} B-x\n\n" for word in "ab")
    )
    groups = read_rows(str(path), COLUMNS)["group"][:]
    assert groups[0] == groups[1] != groups[2] == groups[3]


def test_a_rows_loss_does_not_depend_on_its_batch(task):
    examples = task.encode([with_entities(row, True) for row in labelled.tagged(6)])
    assert len({len(one.text.windows) for one in examples}) > 1
    task.load(task.initial_weights(0), training=False)
    alone = torch.cat([task.losses([one]) for one in examples])
    torch.testing.assert_close(task.losses(examples), alone)


FILES = {
    "rows.jsonl": json.dumps({"text": "Has lung node in Rome", "spans": SPANS}),
    "named.json": json.dumps(
        [
            {
                "text": "Has lung node in Rome",
                "entities": [
                    {"start": 17, "end": 21, "label": "Place", "text": "Rome"},
                    {"start": 3, "end": 14, "type": "Disease"},
                ],
            }
        ]
    ),
    "spans.csv": f'text,spans\nHas lung node in Rome,"{[tuple(span) for span in SPANS]}"\n',
    "tags.jsonl": json.dumps(
        {
            "tokens": ["Has", "lung", "node", "in", "Rome"],
            "ner_tags": ["O", "B-Disease", "I-Disease", "O", "B-Place"],
        }
    ),
    "spaces.csv": "tokens,tags\nHas lung node in Rome,O B-Disease E-Disease O S-Place\n",
    "numpy.csv": "Tokens;Tags\n['Has' 'lung' 'node' 'in' 'Rome'];"
    "['O', 'I-Disease', 'I-Disease', 'O', 'I-Place']\n",
    "four.conll": "-DOCSTART- -X- -X- O\n\nHas V x O\nlung N x B-Disease\nnode N x I-Disease\n"
    "in P x O\nRome N x B-Place\n\n",
    "numbered.tsv": "# text = Has lung node in B\n1\tHas\tO\n2\tlung\tB-Disease\n"
    "3\tnode\tI-Disease\n4\tin\tO\n5\tRome\tB-Place\n",
    "two.txt": "\ufeff# a note\r\nHas\tO\r\nlung\tB-Disease\r\nnode\tI-Disease\r\nin\tO\r\n"
    "Rome\tB-Place",
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_row_gives_the_same_spans(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    rows = read_rows(str(tmp_path / name), COLUMNS)
    [row] = rows.to_list()
    assert (row["text"], json.loads(row["spans"])) == ("Has lung node in Rome", SPANS)
    assert label_counts(rows, COLUMNS) == {("Disease",): 1, ("Place",): 1}
    assert bool(row["group"]) == (name == "four.conll")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "differ in length"),
        ({"tokens": ["a"], "tags": [1]}, "not their numbers"),
        ({"tokens": ["a"], "tags": ["Disease"]}, "not like B-Disease"),
        ({"text": "a b", "spans": [[0, 3, "x"], [2, 3, "y"]]}, "overlap"),
        ({"text": "a b", "spans": [[2, 4, "x"]]}, "outside the text"),
        ({"text": "a b", "spans": [{"start": 1, "end": 3, "label": "x", "text": "a"}]}, "from 0"),
        ({"text": "a b", "spans": [[0, 1]]}, "needs a start"),
        ({"tokens": "cancer", "tags": "I-Disease"}, "each sentence one row"),
        ({"text": "a b"}, "no column 'spans'"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_rows(str(tiny.save_rows(tmp_path / "rows.jsonl", [row])), COLUMNS)


def test_a_job_learns_and_its_score_is_that_of_its_predictions(job):
    rows = [
        row for site in job.summary["sites"] for row in job.rows(labelled.tagged(), site, "test")
    ]
    lines = fedloom_api.load_predictor(job.path).predict(rows)
    expected = f1_score([row["tags"] for row in rows], [line["predicted_tags"] for line in lines])
    pooled = job.summary["pooled"]
    assert pooled["after"]["entity_f1"] == pytest.approx(expected)
    assert expected > pooled["before"]["entity_f1"] + 0.2


def test_spans_are_places_in_the_text_however_long_it_is(job):
    text = "xy  ab, zz mn.\n" * 40
    spans = fedloom_api.load_predictor(job.path).ask(text)
    assert all(text[span["start"] : span["end"]] == span["text"] for span in spans)
    assert spans[-1]["end"] > len(text) - 30


def test_stock_transformers_and_peft_give_the_same_tags(job, recipes, tmp_path):
    predictor, rows = fedloom_api.load_predictor(job.path), labelled.tagged(10)
    merged = AutoModelForTokenClassification.from_pretrained(predictor.save_merged(tmp_path / "m"))
    base = AutoModelForTokenClassification.from_pretrained(recipes.encoder, num_labels=5)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "m")
    for model in (merged, PeftModel.from_pretrained(base, job.path / "adapter")):
        for row, line in zip(rows, predictor.predict(rows), strict=True):
            logits = model.eval()(**tokenizer(" ".join(row["tokens"]), return_tensors="pt")).logits
            tags = [merged.config.id2label[n] for n in logits[0, ::3].argmax(dim=1).tolist()]
            assert get_entities(tags) == get_entities(line["predicted_tags"])
