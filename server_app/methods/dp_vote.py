"""Private synthetic text (arXiv 2603.07027): profile, tune, generate, vote, resample.

Strong sites tune a generator with DP-SGD. It writes a pool of candidates, in the proportions that
all sites' noisy counts give. Weak sites vote once for the candidates nearest their own rows, and
the result is drawn from the pool by those votes.

Departure: voting sites also count their words by code, and the generator is steered to use them.
"""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from statistics import fmean

import torch

from fedloom.errors import JobError, first_line
from fedloom.messages import Reply
from fedloom.methods.dp_vote import WORDS, summed_noise, vote_signal
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Layout, Snapshot, Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from server_app.methods.candidates import generate_pool
from server_app.outputs.synthetic_files import write_texts
from server_app.rounds.participation import per_round
from strategies import voting
from strategies.base import Order
from tasks.base import Row
from tasks.data.labels import Labels
from tasks.synthesis.embedder import Embedder
from tasks.synthesis.evaluation import Judge, Texts
from tasks.synthesis.steering import Steering
from tasks.synthesis.vocabulary import Vocabulary
from tasks.synthesis.word_classifier import learn

_ROWS_SAMPLED = 500


def run(job: Job, start: Tensors) -> Result:
    recipe, labels = job.recipe, Labels(job.recipe.task)
    settings = recipe.synthesis
    embedder, real_rows = Embedder.of_recipe(recipe, job.placement), job.federation.real_rows()

    _warn_of_long_rows(job, real_rows["train"] if real_rows else [])
    profiles = _profile(job, embedder)
    roles: dict[str, Role] = {site: reply.report.role or "weak" for site, reply in profiles.items()}
    strong = [site for site, role in roles.items() if role == "strong"]
    voters = {site: role for site, role in roles.items() if settings.votes_as(role)}
    counts = _summed(profiles, "counts", len(labels))
    units = _summed({site: profiles[site] for site in voters}, "counts", len(labels)).sum().item()
    signal = vote_signal(recipe, _terms(profiles), list(voters.values()), units)
    if signal.warning:
        job.warn(signal.warning)

    rounds, generator = _tune(job, start, strong, all_heard=len(roles) == len(job.sites))
    steering = _steering(job, voters, profiles) if voters and settings.word_share else None
    pool, filtered = generate_pool(job, generator, voting.quotas(counts, settings.pool), steering)
    codes = torch.tensor([one.code for one in pool])
    votes = _vote(job, list(voters), embedder, pool, rounds)
    held = codes.bincount(minlength=len(labels))
    wanted = voting.quotas(held, max(1, round(settings.keep_share * len(pool))))
    seed = derive_seed(recipe.seed, "resample")
    chosen = voting.select(votes, codes, wanted, settings.selection == "sample", seed)
    synthetic = [pool[number] for number in chosen]
    write_texts(job.output, recipe, synthetic, pool)

    if settings.site_scores:
        _score(job, list(roles), rounds, pool, synthetic)
    facts = {
        "roles": roles,
        "profile": dict(
            zip(map(labels.name, range(len(labels))), voting.shares(counts).tolist(), strict=True)
        ),
        "rows": len(synthetic),
        "pool": len(pool),
        "filtered": filtered,
        "steered_words": steering.words if steering else None,
        "votes": asdict(signal),
        "evaluation": _evaluate(job, real_rows, synthetic, pool) if real_rows else None,
    }
    return Result(rounds, shared=generator if rounds else None, facts={"synthetic": facts})


def _warn_of_long_rows(job: Job, rows: list[Row]) -> None:
    """In simulation only, and in a private job only on the screen: it tells of the rows."""
    examples = job.task.encode(rows[:: max(1, len(rows) // _ROWS_SAMPLED)])
    if examples and (share := fmean(one.truncated for one in examples)) >= 0.05:
        job.warn(
            f"About {share:.0%} of the rows are longer than task.max_tokens. The generator learns "
            "only their opening sentences, and writes texts as short.",
            in_outputs=job.recipe.privacy is None,
        )


def _profile(job: Job, embedder: Embedder) -> dict[str, Reply]:
    counts: Layout = {"counts": ((len(job.recipe.task.labels),), torch.float32)}
    order = Order("profile", options={"embedder": embedder.digest}, expected=counts)
    return job.ask("profile", "Counting the codes", dict.fromkeys(job.sites, order))


def _tune(job: Job, start: Tensors, strong: list[str], all_heard: bool) -> tuple[int, Tensors]:
    if not strong and not all_heard:
        raise JobError(
            "No site that answered is strong, and some did not answer. Resume the job once they "
            "are back, or start one without them, with federation.sites."
        )
    if not strong:
        job.warn("No site is strong, so the pretrained model writes the candidates.")
        return 0, start
    job.expect(per_round(job.recipe, len(strong)) * job.recipe.method.rounds)
    strategy = stages.fedavg(job, start)
    return job.run_rounds("train", strategy, strong), strategy.model


def _steering(
    job: Job, voters: Mapping[str, Role], profiles: Mapping[str, Reply]
) -> Steering | None:
    codes = len(job.recipe.task.labels)
    vocabulary = Vocabulary(job.task.pretrained.tokenizer, codes)
    if not (size := codes * len(vocabulary.numbers)):
        job.warn("No token of task.model is a whole word, so the generator is not steered.")
        return None
    order = Order("words", {"words": vocabulary.numbers}, {}, {WORDS: ((size,), torch.float32)})
    job.expect(2 * len(voters))
    replies = job.ask(WORDS, "Counting the words", dict.fromkeys(voters, order))
    heard = [site for site, reply in replies.items() if reply.tensors]
    steering = Steering(
        vocabulary,
        sum((replies[site].tensors[WORDS] for site in heard), torch.zeros(size)).view(codes, -1),
        summed_noise(job.recipe, _terms(replies), [voters[site] for site in heard], WORDS),
        _summed({site: profiles[site] for site in heard}, "counts", codes),
    )
    if steering.is_all_noise:
        job.warn("No word is counted often enough to steer the generator. Bring more rows a code.")
        return None
    return steering


def _vote(
    job: Job, voters: list[str], embedder: Embedder, pool: Texts, rounds: int
) -> torch.Tensor:
    if not voters:
        return torch.zeros(len(pool))

    def embed() -> Snapshot:
        ballot = {
            "vectors": embedder.embed([one.text for one in pool]).half(),
            "codes": torch.tensor([one.code for one in pool]),
        }
        return Snapshot({"embedder": embedder.digest}, {"ballot": ballot})

    # Saved, since a pool that differed in one digit would be a new request, and a new charge.
    saved = job.compute("embed", "Embedding the candidates", embed)
    expected: Layout = {"votes": ((len(pool),), torch.float32)}
    order = Order("vote", saved.tensors["ballot"], saved.values, expected)
    job.expect(len(voters))
    replies = job.ask("vote", "Voting", dict.fromkeys(voters, order), round_number=rounds)
    return _summed(replies, "votes", len(pool))


def _score(job: Job, sites: list[str], rounds: int, pool: Texts, synthetic: Texts) -> None:
    """Each site scores on its test rows a classifier that has learnt from the text alone."""
    job.expect(2 * len(sites))
    for stage, name, texts in (("before", "pool", pool), ("after", "result", synthetic)):
        saved = job.compute(f"learn/{stage}", None, partial(_classifier, job, texts))
        orders = dict.fromkeys(sites, Order("score", saved.tensors["classifier"]))
        job.ask(stage, f"Scoring the {name}", orders, round_number=rounds)


def _classifier(job: Job, texts: Texts) -> Snapshot:
    return Snapshot(tensors={"classifier": learn(texts, len(job.recipe.task.labels))})


def _evaluate(
    job: Job, rows: dict[str, list[Row]], synthetic: Texts, pool: Texts
) -> dict[str, object] | None:
    judge = Judge.of_rows(job.recipe, rows["train"], rows["test"], job.placement)
    title = "Comparing with the real rows"
    try:
        return job.compute(
            "evaluate", title, lambda: Snapshot(judge.compare(synthetic, pool))
        ).values
    except Exception as error:  # the text is paid for and written, and must not be lost to this
        failed = "The comparison with real rows failed{}. Try `fedloom evaluate`."
        job.warn(failed.format(f" ({first_line(error)})"), in_outputs=False)  # it may quote a row
        job.warnings.append(failed.format(""))
        return None


def _terms(replies: Mapping[str, Reply]) -> Terms:
    """As far as a sum with shared noise shows them."""
    spends = [reply.report.privacy for reply in replies.values()]
    honest = min((one.honest for one in spends if one and one.honest), default=len(replies))
    return Terms(colluders=max(len(replies) - honest, 0))


def _summed(replies: Mapping[str, Reply], name: str, size: int) -> torch.Tensor:
    return voting.total((reply.tensors[name] for reply in replies.values() if reply.tensors), size)
