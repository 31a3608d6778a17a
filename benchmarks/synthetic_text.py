"""What the vote adds to synthetic text, averaged over draws of its noise on one pool.

    python benchmarks/synthetic_text.py --out DIR --set data.path=TRAIN --set data.test_path=TEST

It runs `synthetic-text` with the given overrides, or reuses the job in DIR. The votes are then
cast again on the job's pool, with the sites' own rows and fresh noise each time. `--grid` compares
settings of the vote instead; give it no test file, so that it scores rows held out of TRAIN.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from unittest import mock

import torch

from client_app.methods.neighbours import nearest
from client_app.privacy.noisy_sums import noisy_tally
from fedloom.methods.dp_vote import VOTE
from fedloom.privacy.budget import plan_budget
from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Recipe, SynthesisSettings
from fedloom.recipe.loading import load_recipe
from fedloom.tensors import from_bytes, to_bytes
from fedloom_api.studies.worker import DirectTransport
from server_app.federation.simulated import SimulatedFederation, open_simulation
from server_app.outputs.folder import OutputFolder
from server_app.rounds.progress import print_event
from strategies import voting
from tasks.base import Placement
from tasks.data.sources import read_rows
from tasks.data.splitting.federated import partition_data
from tasks.models.hub import find_model
from tasks.registry import columns_of
from tasks.synthesis.embedder import Embedder
from tasks.synthesis.evaluation import Judge, Texts, random_part
from tasks.synthesis.word_classifier import WordClassifier


@contextmanager
def remembered_vectors(path: Path) -> Iterator[None]:
    """Runs on the same rows would each spend minutes on embedding them again."""
    known = from_bytes(path.read_bytes()) if path.exists() else {}
    embed = Embedder.embed

    def remembering(self: Embedder, texts: Sequence[str], together: bool = True) -> torch.Tensor:
        keys = [hashlib.sha256((self.digest + text).encode()).hexdigest() for text in texts]
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        if new:
            known.update(zip(new, embed(self, list(new.values()), together), strict=True))
        return torch.stack([known[key] for key in keys]) if keys else embed(self, ["a"])[:0]

    with mock.patch.object(Embedder, "embed", remembering):
        yield
    path.write_bytes(to_bytes(known))


class Election:
    """A finished job's pool and voters."""

    def __init__(self, output: OutputFolder) -> None:
        self.recipe = recipe = load_recipe(output.recipe)
        self.facts = output.read_summary()["synthetic"]
        reader, dealt = WordClassifier(recipe), partition_data(recipe, columns_of(recipe))
        rows = dealt.pooled()
        self.judge = Judge.of_rows(recipe, rows["train"], rows["test"], Placement())
        self.real = reader.encode(rows["train"])
        self.pool = reader.encode(read_rows(str(output.pool), dealt.columns).to_list())
        self.profile = torch.tensor(list(self.facts["profile"].values()))
        self._embedder = Embedder(find_model(recipe.synthesis.embedder))
        self._voters = [
            (
                role,
                self._embedded(
                    reader.encode(dealt.rows.select(dealt.sites[site]["train"]).to_list())
                ),
            )
            for site, role in self.facts["roles"].items()
            if recipe.synthesis.votes_as(role)
        ]

    def accuracies(self, settings: SynthesisSettings, draws: int) -> dict[str, list[float]]:
        quotas = dict(enumerate(voting.quotas(self.profile, settings.pool)))
        pool = random_part(self.pool, quotas, seed=0)
        vectors, codes = self._embedded(pool)
        picks, recipe = settings.neighbours, self.recipe
        ballots = [
            (_noise(recipe, role), nearest(*own, vectors.half(), codes, picks))
            for role, own in self._voters
        ]
        wanted = voting.quotas(codes.bincount(), round(settings.keep_share * len(pool)))
        sets: dict[str, list[Texts]] = {"voted": [], "random": [], "pool": [pool], "real": []}
        for draw in range(draws):
            tallies = [
                noisy_tally(c, [1] * len(c), len(pool), picks, noise) for noise, c in ballots
            ]
            votes = voting.total(tallies, len(pool))
            chosen = voting.select(votes, codes, wanted, settings.selection == "sample", draw)
            sets["voted"].append([pool[number] for number in chosen])
            sets["random"].append(random_part(pool, dict(enumerate(wanted)), draw))
            sets["real"].append(random_part(self.real, dict(enumerate(wanted)), draw))
        return {
            name: [100 * (self.judge.usefulness(texts)["accuracy"] or 0) for texts in drawn]
            for name, drawn in sets.items()
        }

    def _embedded(self, texts: Texts) -> tuple[torch.Tensor, torch.Tensor]:
        vectors = self._embedder.embed([one.text for one in texts])
        return vectors, torch.tensor([one.code for one in texts])


def _noise(recipe: Recipe, role: str) -> float:
    if recipe.privacy is None:
        return 0.0
    budget = plan_budget(recipe, simulated_terms(recipe), "weak" if role == "weak" else "strong")
    return budget.releases[VOTE].noise_multiplier


def shown(accuracies: dict[str, list[float]]) -> str:
    return ", ".join(
        f"{name} {fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")
        for name, values in accuracies.items()
    )


def grid(election: Election, draws: int) -> None:
    settings = election.recipe.synthesis
    pools = (settings.pool // 2, settings.pool)
    for values in product(pools, (0.1, 0.2, 0.4), (1, 5, 15), ("sample", "top")):
        changes = dict(zip(("pool", "keep_share", "neighbours", "selection"), values, strict=True))
        print(changes, shown(election.accuracies(settings.model_copy(update=changes), draws)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--grid", action="store_true")
    arguments = parser.parse_args()

    recipe, out = load_recipe("synthetic-text", arguments.set), arguments.out
    out.parent.mkdir(parents=True, exist_ok=True)
    with remembered_vectors(out.parent / "vectors.safetensors"):
        with open_simulation(recipe, out, True, print_event) as job:
            assert isinstance(job.federation, SimulatedFederation)
            job.run_with(DirectTransport(job.federation))
        election = Election(OutputFolder(out))
        print("The job's own draw:", json.dumps(election.facts["evaluation"]))
        print("Accuracy:", shown(election.accuracies(election.recipe.synthesis, arguments.draws)))
        if arguments.grid:
            grid(election, max(2, arguments.draws // 4))


if __name__ == "__main__":
    main()
