import random
from types import SimpleNamespace

import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close
from transformers import (
    AutoModelForTokenClassification,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fedloom.errors import InputError
from fedloom.recipe import SynthesisSettings
from tasks.base import Placement
from tasks.models.pretrained import Pretrained
from tasks.registry import build_task
from tasks.synthesis import transformer_classifier
from tasks.synthesis.copies import Records
from tasks.synthesis.entities import Tagger, entity_f1, spans
from tasks.synthesis.evaluation import Judge, code_distance
from tasks.synthesis.sampling import draw, sample
from tasks.synthesis.word_classifier import CodedText, WordClassifier, learn, logits_of
from tests.support import labelled, tiny
from tests.support.privacy import moved_weights

LABELS = "task.labels=cat,dog,owl"


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_shrinking_batches_write_what_generate_writes_for_each_prompt(
    recipes, tmp_path, architecture
):
    task = build_task(
        recipes("text-generation", LABELS, f"task.model={tiny.save_model(tmp_path, architecture)}")
    )
    task.load(moved_weights(task), training=False)
    prompts = [(5, 6, 7), (9,), (5, 6, 7), (1, 2, 3, 4, 8), (30, 40), (77,), (200, 3)]
    written = sample(task.network, prompts, lambda t: t % 9 == 0, 10, SynthesisSettings(top_k=1), 0)
    for prompt, tokens in zip(prompts, written, strict=True):
        ends = list(range(0, 258, 9))
        plain = task.network.generate(
            input_ids=torch.tensor([prompt]),
            do_sample=False,
            max_length=10,
            eos_token_id=ends,
            pad_token_id=257,
        )[0, len(prompt) :].tolist()
        assert tokens == (plain if plain[-1] in ends else None)
    assert len({len(tokens or ()) for tokens in written}) > 2


def test_tokens_are_drawn_as_transformers_would_draw_them():
    logits = expected = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        expected = warp(None, expected)
    settings = SynthesisSettings(temperature=0.7, top_k=8, top_p=0.8)
    drawn = draw(logits.expand(20_000, 20), settings, torch.Generator().manual_seed(0))
    assert_close(drawn.bincount(minlength=20) / 20_000, expected.softmax(1)[0], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("multiline", "expected"), [("false", "cat: a <end> b\n"), ("true", "cat: a <end>\nb")]
)
def test_a_row_becomes_its_code_and_text_and_an_unknown_code_nothing(recipes, multiline, expected):
    task = build_task(recipes("text-generation", LABELS, f"task.multiline={multiline}"))
    [example] = task.encode([{"text": "a <end>\nb", "label": "cat"}, {"text": "x", "label": "emu"}])
    assert tiny.byte_tokenizer().decode(example.tokens, skip_special_tokens=True) == expected
    assert example.prompt_length == len("cat:")


@pytest.mark.parametrize("codes", [(0, 1, 2), (0, 2)])
def test_the_word_classifier_is_scikit_learns_pipeline(codes):
    texts = [
        CodedText(row["text"], n % 3) for n, row in enumerate(labelled.texts()) if n % 3 in codes
    ]
    taught, tested = texts[:20], texts[20:]
    words = TfidfVectorizer(token_pattern=r"\w+")
    plain = LogisticRegression(C=10).fit(
        words.fit_transform([t.text for t in taught]), [t.code for t in taught]
    )
    expected = plain.predict_proba(words.transform([one.text for one in tested]))
    chances = logits_of(learn(taught, 3), tested).softmax(dim=1)[:, codes]
    assert_close(chances, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_the_judges_tell_like_text_from_unlike(recipes, monkeypatch):
    monkeypatch.setattr(transformer_classifier, "_LEARNING_RATE", 0.01)  # it is not pretrained
    recipe = recipes("text-generation", LABELS, f"eval.classifier={recipes.encoder}")
    rows = WordClassifier(recipe).encode(labelled.texts(80))
    judge, digits = Judge(recipe, rows[:80], rows[80:160]), random.Random(0)
    like = judge.scores(rows[160:])
    unlike = judge.scores([CodedText(str(digits.random()), 0) for _ in range(80)])
    assert like["accuracy"] > 0.9 > 0.4 > unlike["accuracy"]
    assert like["mauve"] > 0.8 > 0.1 > unlike["mauve"]


def test_code_distance():
    def coded(*codes):
        return [CodedText("", code) for code in codes]

    assert code_distance(coded(0, 0, 0, 1), coded(0, 2)) == 0.5
    assert code_distance(coded(0), coded(1)) == 1


def test_a_copy_is_found_through_case_and_punctuation_and_inside_other_text():
    records = Records(["Mrs. Ångström, born 3 May, takes 20 mg of it daily."])
    assert records.holds("mrs ångström born 3 may -- takes 20 MG of it daily")
    assert records.shares_a_stretch("I hear Ångström, born 3 May, takes 20 mg of something")
    assert not records.shares_a_stretch("Ångström, born 3 May, takes 20 mg")


def test_entity_f1_counts_the_real_spans_that_the_synthetic_text_teaches():
    assert spans(["B-PER", "I-PER", "B-PER", "O", "I-LOC"]) == {
        (0, 2, "PER"),
        (2, 3, "PER"),
        (4, 5, "LOC"),
    }
    known = {"Oslo": "B-LOC", "aspirin": "B-DRUG"}
    tagger = SimpleNamespace(tags=lambda words: [known.get(word, "O") for word in words])
    real = ["we went to Oslo", "she took aspirin"]
    assert entity_f1(tagger, real * 5, real) == 1
    assert entity_f1(tagger, ["we went to Oslo", "she took it"] * 5, real) == pytest.approx(2 / 3)
    assert entity_f1(tagger, ["nothing here"], real) == 0
    assert entity_f1(tagger, real, ["nothing here"]) is None


def test_a_word_is_tagged_by_its_first_token(tmp_path):
    names = {0: "O", 1: "B-PER", 2: "I-PER"}
    labelled.save_encoder(tmp_path, auto_class=AutoModelForTokenClassification, id2label=names)
    files, words = Pretrained(str(tmp_path), Placement()), ("ab", "c", "def", "gh")
    model = AutoModelForTokenClassification.from_pretrained(tmp_path)
    guesses = model(**files.tokenizer("".join(words), return_tensors="pt")).logits[0].argmax(dim=1)
    assert Tagger(files).tags(words) == [names[int(guesses[n])] for n in (0, 2, 3, 6)]


@pytest.mark.parametrize(
    "change",
    [
        {"bias": torch.zeros(2, 1)},
        {"bias": torch.zeros(50, 3)},
        {"words": torch.tensor([5, 5, 6])},
        {"words": torch.tensor([0, 5, 2**20])},
    ],
)
def test_a_classifier_that_could_fail_on_some_rows_only_is_refused_for_all(recipes, change):
    reader = WordClassifier(recipes("text-generation", LABELS))
    reader.load(sound := learn([CodedText("a", 0), CodedText("b", 1)], 3), training=False)
    with pytest.raises(InputError, match="cannot be used"):
        reader.load(sound | change, training=False)


def test_a_long_row_ends_after_its_last_whole_sentence(recipes):
    task = build_task(recipes("text-generation", LABELS, "task.max_tokens=16"))
    examples = task.encode([{"text": t, "label": "cat"} for t in ("Ab. Cd! Efghijk.", "a" * 30)])
    texts = [tiny.byte_tokenizer().decode(example.tokens) for example in examples]
    assert texts == ["cat: Ab. Cd!\n", "cat: " + "a" * 11]
    assert all(example.truncated for example in examples)


def test_copies_are_found_in_any_script():
    assert not Records(["दिल"]).holds("दाल")
    assert Records(["患者于五月三日因胸痛入院治疗"]).shares_a_stretch("患者于五月三日因胸痛入院治")
