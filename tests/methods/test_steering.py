"""Counting words by code, and steering the generator by them."""

import json
import math
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from client_app.privacy.noisy_sums import clipped_cells
from server_app.methods import candidates
from server_app.rounds.checkpoint import Checkpoint
from tasks.synthesis.steering import clear_counts, most_by_chance
from tasks.synthesis.vocabulary import Vocabulary, number_of, row_weights
from tests.support import tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import Crash, run_job
from tests.support.kits import LANGUAGES
from tests.support.privacy import ledger_of, prv_epsilon, releases_in

OWN = {"heart": "pulse", "lung": "cough"}  # in 60% of a code's rows, and in none of the other's
FILLERS = [f"{a}{b}{c}ine" for a in "bdf" for b in "aeiou" for c in "lmnr"]


def rows(count=400):
    chooser = random.Random(0)
    return [
        {"text": " ".join(chooser.sample(FILLERS, 3) + [word] * (n % 5 < 3)), "label": label}
        for n in range(count)
        for label, word in OWN.items()
    ]


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """It draws all tokens alike, and ends a text after four of them on average."""
    folder, backend = tmp_path_factory.mktemp("words"), Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    text = " " + " ".join([*FILLERS, *OWN.values(), "Pulse", "secret"])
    backend.train_from_iterator([text, "heart: lung: a\n"], trainers.BpeTrainer())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **tiny.ARCHITECTURES["llama"])
    network = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        network.model.embed_tokens.weight.fill_(100)
        network.lm_head.weight.zero_()[tokenizer.eos_token_id] = math.log(len(tokenizer) / 4) / 32
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def steered(recipes, wordy):
    path = tiny.save_rows(wordy / "rows.jsonl", rows())
    usual = (f"task={{model='{wordy}', labels='heart,lung'}}", f"data.path={path}")
    usual += ("method={name='dp-vote', rounds=1}", "train.learning_rate=1e-9")
    usual += ("synthesis={pool=600, temperature=1, top_k=1000, site_scores=false}",)
    return lambda *more: recipes("text-generation", *usual, *more)


def shares(job):
    pool = [json.loads(line) for line in (job.path / "pool.jsonl").read_text().splitlines()]
    held = Counter((row["label"], w) for row in pool for w in set(row["text"].lower().split()))
    return {(code, word): held[code, word] / 300 for code in OWN for word in OWN.values()}


def test_the_vocabulary_has_each_whole_word_once(wordy):
    tokenizer = AutoTokenizer.from_pretrained(wordy)
    vocabulary = Vocabulary(tokenizer, codes=2)
    place = vocabulary.numbers.tolist().index(number_of("pulse"))
    tokens = vocabulary.tokens[vocabulary.word_of_token == place].tolist()
    assert sorted(tokenizer.decode([token]) for token in tokens) == [" Pulse", " pulse"]


def test_a_worked_example_of_the_counts():
    places = {number_of(word): place for place, word in enumerate(["pulse", "cough", "a"])}
    both, _ = row_weights("Pulse, pulse and COUGH", places)
    assert both == pytest.approx({0: 0.5**0.5, 1: 0.5**0.5})
    short, _ = row_weights("a", places)
    total = clipped_cells([[both], [both, short]], 4)
    assert total.tolist() == pytest.approx([1.5 * 0.5**0.5, 1.5 * 0.5**0.5, 0.02, 0])


@given(st.lists(st.dictionaries(st.integers(0, 5), st.floats(-9, 9)), min_size=1, max_size=4))
def test_no_unit_moves_the_counts_by_more_than_one(unit):
    assert clipped_cells([unit], 6).norm() <= 1 + 1e-6


def test_noise_alone_steers_by_next_to_no_word():
    counts = 3 * torch.randn(10, 20_000, generator=torch.Generator().manual_seed(0))
    counts[4, 77] += 30
    found, is_clear = clear_counts(counts, deviation=3)
    assert len(found) < 8
    assert is_clear[:, found.tolist().index(77)][4]


def test_noise_alone_is_not_taken_for_words_in_thousands_of_jobs():
    noise = 100 * torch.randn(4000, 2, 62, generator=torch.Generator().manual_seed(0))
    most = max(len(clear_counts(counts, deviation=100)[0]) for counts in noise)
    assert 4 <= most <= most_by_chance(codes=2) <= 7


def test_a_job_whose_words_are_lost_in_the_noise_is_not_steered(steered, tmp_path):
    job = run_job(steered("privacy.epsilon=0.05"), tmp_path)
    assert job.summary["synthetic"]["steered_words"] is None
    assert any("No word is counted often enough" in text for text in job.summary["warnings"])


def test_the_pool_takes_up_each_codes_own_word_and_not_the_others(steered, tmp_path):
    plain = shares(run_job(steered("synthesis.word_share=0"), tmp_path / "plain"))
    found = shares(run_job(steered(), tmp_path / "steered"))
    assert max(plain.values()) < 0.15
    for (code, word), share in found.items():
        assert 0.25 < share < 0.8 if OWN[code] == word else share < plain[code, word]


def test_the_words_are_charged_once_and_a_resumed_job_steers_alike(steered, tmp_path, monkeypatch):
    save, shifts, private = Checkpoint.save_stage, [], steered("privacy.epsilon=8")
    learn = candidates.Steering.learn

    def crash(self, stage, *rest):
        save(self, stage, *rest)
        if stage == "generate/1":
            raise Crash

    def recording(self, *batch):
        learn(self, *batch)
        shifts.append(self._shifts())

    monkeypatch.setattr(Checkpoint, "save_stage", crash)
    monkeypatch.setattr(candidates.Steering, "learn", recording)
    with pytest.raises(Crash):
        run_job(private, tmp_path)
    job = run_job(private, tmp_path, resume=True)
    assert shifts[0].any()
    assert shifts[0].equal(shifts[1])
    weak = next(site for site, role in job.summary["synthetic"]["roles"].items() if role == "weak")
    events = ledger_of(tmp_path / "sites" / weak)
    assert [event.purpose for event in events] == ["profile", "words", "vote"]
    assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(8, abs=0.05)


def test_without_noise_a_real_site_gives_no_count_of_a_few_rows(
    steered, recipes, wordy, kits, tmp_path, monkeypatch
):
    few = [{"text": f"secret {word}", "label": "heart"} for word in FILLERS[:9]]
    path, counted = tiny.save_rows(tmp_path / "rows.jsonl", rows(60) + few), []
    folders = {folder.name: str(folder) for folder in (wordy, recipes.encoder)}
    for site in LANGUAGES:
        kits.furnish(site, path)
        allow = {"methods": ["dp-vote"], "models": list(folders), "min_rows": 10}
        kits.edit(site, allow=allow, model_folders=folders)
    start = candidates.Steering.__init__
    monkeypatch.setattr(candidates.Steering, "__init__", lambda *a: counted.append(a) or start(*a))
    recipe = steered(
        "synthesis={strong_sites_vote=true, pool=30}", "train.batch_size=10", "eval.max_rows=10"
    )
    run_federated(recipe, FleetGrid(kits), tmp_path / "job")
    [(_, vocabulary, counts, *_)] = counted
    of = dict(zip(vocabulary.numbers.tolist(), counts[0].tolist(), strict=True))
    assert of[number_of("secret")] == 0 < of[number_of("pulse")]
