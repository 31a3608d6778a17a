"""Private synthetic text, in our form and the paper's, against the generator without a vote.

    python benchmarks/synthetic_text.py DATA --out DIR

DATA holds clinc150, banking77 and medquad, each as NAME_train and NAME_test. One site of eight is
strong. Each set of 400 texts teaches two classifiers, one on words and one on sentence vectors.

`shared-noise` has eight voting sites and a strong one at epsilon 1, with either noise.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import runs
import torch
from sklearn.linear_model import LogisticRegression

import fedloom_api
from fedloom.tensors import from_bytes, to_bytes
from server_app.outputs.folder import OutputFolder
from server_app.rounds.checkpoint import Checkpoint
from strategies import voting
from tasks.base import Placement
from tasks.data.sources import read_rows
from tasks.data.splitting.federated import partition_data
from tasks.registry import columns_of
from tasks.synthesis.embedder import Embedder
from tasks.synthesis.evaluation import Texts, random_part
from tasks.synthesis.word_classifier import WordClassifier, learn, logits_of

SETTINGS = {
    "clinc150": ["task={label_columns='domain', max_tokens=32}"],
    "banking77": ["task.max_tokens=40"],
    "medquad": ["task.max_tokens=48"],
}
COMMON = ["partition.sites=8", "simulation.strong_share=0.125", "synthesis.pool=2000"]
METHODS = {"ours": [], "other": ["synthesis={word_share=0, selection='sample'}"]}
AT_EPSILON_1 = ["partition.sites=9", "simulation.strong_share=0.11", "privacy.epsilon=1"]
NOISES = {"ours": [*AT_EPSILON_1, "privacy.shared_noise=true"], "other": AT_EPSILON_1}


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


def accuracies(ours: fedloom_api.Result, other: fedloom_api.Result) -> dict[str, list[float]]:
    """By the words' classifier and by the vectors', for each set of texts."""
    recipe = ours.recipe
    reader, dealt = WordClassifier(recipe), partition_data(recipe, columns_of(recipe))
    embedder, rows = Embedder.of_recipe(recipe, Placement()), dealt.pooled()
    test, outputs = reader.encode(rows["test"]), [OutputFolder(job.path) for job in (ours, other)]

    def read(path: Path) -> Texts:
        return reader.encode(read_rows(str(path), columns_of(recipe)).to_list())

    def with_vectors(texts: Texts) -> tuple[torch.Tensor, torch.Tensor]:
        return embedder.embed([one.text for one in texts]), torch.tensor([t.code for t in texts])

    def judged(texts: Texts) -> list[float]:
        vectors, codes = with_vectors(test)
        by_words = logits_of(learn(texts, len(recipe.task.labels)), test).argmax(dim=1) == codes
        by_vectors = LogisticRegression(C=10, max_iter=300).fit(*with_vectors(texts))
        return [100 * by_words.float().mean().item(), 100 * by_vectors.score(vectors, codes)]

    kept, plain_pool = read(outputs[0].synthetic), read(outputs[1].pool)
    if ours.recipe.privacy and ours.recipe.privacy.shared_noise:
        return {"Full noise": judged(read(outputs[1].synthetic)), "Shared noise": judged(kept)}
    wanted = with_vectors(kept)[1].bincount().tolist()
    with closing(Checkpoint(outputs[1].checkpoint)) as checkpoint:
        ballots = checkpoint.stage("vote")
    assert ballots is not None
    votes = voting.total((one["votes"] for one in ballots.tensors.values()), len(plain_pool))
    top = voting.select(votes, torch.tensor([one.code for one in plain_pool]), wanted, False, 0)
    sets = {
        "The generator alone": random_part(plain_pool, dict(enumerate(wanted)), 0),
        "The paper's: drawn by votes": read(outputs[1].synthetic),
        "The most voted": [plain_pool[number] for number in top],
        "Steered, without the vote": random_part(read(outputs[0].pool), dict(enumerate(wanted)), 0),
        "Ours: steered, and the most voted": kept,
        "Real rows": random_part(reader.encode(rows["train"]), dict(enumerate(wanted)), 0),
    }
    return {name: judged(texts) for name, texts in sets.items()}


def main() -> None:
    given, table = runs.arguments(__doc__, [*SETTINGS, "shared-noise"]), []
    seeds = [runs.TUNING_SEED] if given.tune else runs.SEEDS
    for setting in given.only:
        name, methods = (setting, METHODS) if setting in SETTINGS else ("clinc150", NOISES)
        common = [*runs.rows(given.data, name, given.tune), *COMMON, *SETTINGS[name]]
        each = {method: [*common, *own] for method, own in methods.items()}
        found, taken = defaultdict(list), seeds[: 1 if name == "medquad" else None]  # it is slow
        with remembered_vectors(given.out / f"{name}.safetensors"):
            jobs = runs.run_all("synthetic-text", given.out / setting, each, taken)
            for pair in zip(jobs["ours"], jobs["other"], strict=True):
                for texts, both in accuracies(*pair).items():
                    found[texts].append(both)
        table += [[setting, n, *map(runs.interval, zip(*v, strict=True))] for n, v in found.items()]
    runs.print_table(["Rows", "Texts", "By words", "By vectors"], table)


if __name__ == "__main__":
    main()
