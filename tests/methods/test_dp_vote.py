import json

import pytest
import torch

from client_app.local.cache import CACHE
from fedloom.errors import InputError, JobError
from fedloom.messages import wire
from fedloom_cli.main import main
from server_app.rounds.checkpoint import Checkpoint
from tasks.synthesis.task import TextGenerationTask
from tests.support import labelled, tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.kits import LANGUAGES
from tests.support.privacy import ledger_of, prv_epsilon, releases_in

PRIVATE = ("privacy={epsilon=8, sample_rate=0.2}",)


@pytest.fixture(scope="module")
def dp_vote(recipes):
    usual = ("method={name='dp-vote', rounds=1}", "task.labels=cat,dog,owl")
    usual += ("synthesis.word_share=0",)  # this model has no words; see test_steering.py
    return lambda *overrides: recipes("text-generation", *usual, *overrides)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def charges(job, role):
    site = next(s for s, own in job.summary["synthetic"]["roles"].items() if own == role)
    return ledger_of(job.path / "sites" / site)


def test_crashes_and_repeated_requests_cost_nothing_and_write_nothing_twice(
    dp_vote, tmp_path, monkeypatch
):
    heard, written, save, write = {}, [], Checkpoint.save_stage, TextGenerationTask.write

    def crash_once_before_each_reply(asked, message):
        reply = serve(message)
        key, digest = (asked.stage, asked.site), wire.content_digest(reply.content)
        if key not in heard:
            heard[key] = digest
            if asked.stage in ("profile", "vote"):
                raise Crash
        assert digest == heard[key]
        return reply

    def crash_after_a_batch(self, stage, *rest):
        save(self, stage, *rest)
        if stage in ("generate/0", "embed"):
            raise Crash

    monkeypatch.setattr(Checkpoint, "save_stage", crash_after_a_batch)
    monkeypatch.setattr(TextGenerationTask, "write", lambda *a: written.append(a[3]) or write(*a))
    for crashes in range(20):  # noqa: B007
        try:
            grid = MemoryGrid(intercept=crash_once_before_each_reply)
            job = run_job(dp_vote(*PRIVATE), tmp_path, grid, resume=True, report=True)
            break
        except Crash:
            continue
    assert crashes == 5
    assert len(written) == len(set(written)) > 1  # the seeds of the batches

    for role, purposes in {"weak": ["vote"], "strong": ["training", "size"]}.items():
        events = charges(job, role)
        assert [event.purpose for event in events] == ["profile", *purposes, "score", "score"]
        assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(8, abs=0.05)
    pool, kept = lines(tmp_path / "pool.jsonl"), lines(tmp_path / "synthetic.jsonl")
    assert len(pool) > len(kept) > 0
    assert all(row in pool and row.keys() == {"text", "label"} for row in kept)
    assert "After the vote" in (tmp_path / "report.html").read_text()


def test_the_vote_picks_what_is_like_the_rows_and_samples_stay_text(
    dp_vote, tmp_path, monkeypatch, capsys
):
    real = labelled.texts()

    def write(self, codes, settings, seed):
        like = [iter(real[code::3]) for code in range(3)]
        return [
            f"<script>{n}!</script> QQQ" if n % 2 else next(like[code])["text"]
            for n, code in enumerate(codes)
        ]

    monkeypatch.setattr(TextGenerationTask, "write", write)
    job = run_job(
        dp_vote("simulation.strong_share=0", "synthesis.keep_share=0.3"), tmp_path, report=True
    )
    assert not any("script" in row["text"] for row in lines(tmp_path / "synthetic.jsonl"))
    assert sum("script" in row["text"] for row in lines(tmp_path / "pool.jsonl")) == 15
    assert job.summary["cost"]["steps"] == 0
    assert not (tmp_path / "adapter").exists()
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page

    evaluation = job.summary["synthetic"]["evaluation"]
    assert evaluation["synthetic"]["copied"] > evaluation["pool"]["copied"] > 0
    assert main(["evaluate", str(tmp_path), "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert {*again.pop("copied_texts")} <= {row["text"] for row in real}
    assert again == evaluation


def test_strong_sites_can_vote_too_within_the_same_total(dp_vote, tmp_path):
    settings = (
        "synthesis={strong_sites_vote=true, site_scores=false}",
        "simulation.strong_share=1",
    )
    events = charges(run_job(dp_vote(*PRIVATE, *settings), tmp_path), "strong")
    assert [event.purpose for event in events] == ["profile", "training", "size", "vote"]
    assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(8, abs=0.05)


def test_codes_of_several_columns_come_back_in_their_columns(dp_vote, recipes, tmp_path):
    rows = [row | {"stars": n % 2 + 4} for n, row in enumerate(labelled.texts())]
    rows = [row for row in rows if (row["label"], row["stars"]) != ("owl", 5)]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    run_job(
        dp_vote(f"data.path={path}", "task.label_columns=label,stars", "task.labels=[]"),
        tmp_path / "out",
    )
    made = {(row["label"], int(row["stars"])) for row in lines(tmp_path / "out" / "pool.jsonl")}
    assert made == {(row["label"], row["stars"]) for row in rows}


@pytest.fixture
def consortium(kits, recipes):
    """North is strong. The weak sites have no generator, and one holds only an unknown code."""
    held = {
        "north": labelled.texts(),
        "south": labelled.texts(40),
        "west": [{"text": "a", "label": "secret"}],
    }
    for site in LANGUAGES:
        models = (
            {"encoder": str(recipes.encoder)}
            if site != "north"
            else {kits.model_name: str(kits.model)}
        )
        kits.furnish(site, tiny.save_rows(kits.data / f"{site}.jsonl", held[site]))
        allow = {"methods": ["dp-vote", "fedavg"], "models": list(models)}
        kits.edit(
            site, role="strong" if site == "north" else "weak", allow=allow, model_folders=models
        )
    return kits


def test_on_real_sites_the_weak_load_no_generator_and_shapes_tell_nothing(
    dp_vote, consortium, tmp_path, monkeypatch, capsys
):
    shapes = {site: [] for site in LANGUAGES}

    def watch(site, asked, message):
        with monkeypatch.context() as patch:
            if site != "north":
                patch.setattr(CACHE, "task", None)
                patch.setattr(torch.Tensor, "backward", None)
            reply = grid.serve(site, message)
        opened = wire.unpack_reply(reply.content)
        fields = opened.report.model_dump(exclude_none=True).keys()
        shapes[site].append(
            (asked.stage, [*fields], {n: t.shape for n, t in opened.tensors.items()})
        )
        assert "secret" not in opened.report.model_dump_json()
        return reply

    grid = FleetGrid(consortium, watch)
    job = run_federated(dp_vote(*PRIVATE), grid, tmp_path / "out")
    assert job.summary["synthetic"]["roles"] == {"north": "strong", "south": "weak", "west": "weak"}
    assert [stage for stage, *_ in shapes["west"]] == ["profile", "vote", "before", "after"]
    assert shapes["west"] == shapes["south"]
    assert job.summary["synthetic"]["evaluation"] is None

    assert main(["evaluate", str(job.path)]) == 2
    assert main(["evaluate", str(job.path), f"--kit={consortium.site('north')}"]) == 2
    assert "allow.models in site.toml does not list 'encoder'" in capsys.readouterr().err
    assert main(["evaluate", str(job.path), f"--kit={consortium.site('south')}"]) == 0
    assert "Random part of the pool" in capsys.readouterr().out


def test_a_weak_site_refuses_training_other_columns_and_another_embedder_before_it_spends(
    dp_vote, consortium, tmp_path
):
    only = "federation.sites=south"
    with pytest.raises(JobError, match="declared itself weak"):
        run_federated(dp_vote(only, "method.name=fedavg"), FleetGrid(consortium), tmp_path / "a")
    with pytest.raises(JobError, match="label_columns do not include"):
        run_federated(
            dp_vote(only, "task.label_columns=hiv"), FleetGrid(consortium), tmp_path / "c"
        )
    other = labelled.save_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(JobError, match=r"synthesis\.embedder differs"):
        run_federated(
            dp_vote(only, *PRIVATE, f"synthesis.embedder={other}"),
            FleetGrid(consortium),
            tmp_path / "b",
        )
    assert ledger_of(consortium.site("south") / "state") == []


def test_the_dry_run_warns_when_noise_will_drown_the_votes(recipes, capsys):
    def dry_run(pool):
        overrides = [
            *recipes.overrides("text-generation"),
            "method.name=dp-vote",
            *PRIVATE,
            f"synthesis.pool={pool}",
        ]
        assert (
            main(["simulate", str(recipes.file), "--dry-run", *(f"--set={o}" for o in overrides)])
            == 0
        )
        return capsys.readouterr().out

    assert "Noise will drown" not in dry_run(30)
    assert "Noise will drown" in dry_run(300)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("task.labels=fish,bird", "no row has any of these labels"),
        ("task.labels=cat,cat", "lists cat twice"),
        ("task.label_columns=label,stars", "one value for each"),
        ("task.max_tokens=8", "no room for a text"),
        ("synthesis.embedder=/nowhere", r"synthesis\.embedder: there is no model folder"),
        ("eval.tagger={encoder}", "is not trained to tag"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(
    dp_vote, recipes, tmp_path, override, reason
):
    longer = ["task.labels=cat,crocodile"] * ("max_tokens" in override)
    with pytest.raises(InputError, match=reason):
        run_job(dp_vote(override.format(encoder=recipes.encoder), *longer), tmp_path / "out")
    assert not (tmp_path / "out").exists()
