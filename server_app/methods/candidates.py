"""Fills the pool with usable candidates, in batches that are each saved as they are done."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import count

from fedloom.errors import JobError
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Snapshot, Tensors
from server_app.job import Job
from tasks.data.words import words_of
from tasks.synthesis.steering import Steering
from tasks.synthesis.task import TextGenerationTask
from tasks.synthesis.word_classifier import CodedText

_MAX_DRAWS = 4  # for each candidate that a code should have
_REMEDY = "If many are cut off, raise task.max_tokens; if many repeat, synthesis.temperature."


class Pool:
    """Takes texts until each code has its quota, and counts those that it turns away."""

    def __init__(self, quotas: Sequence[int]) -> None:
        self.texts: list[CodedText] = []
        self.filtered = {"cut_off": 0, "empty": 0, "duplicate": 0}
        self._quotas = quotas
        self._held: Counter[int] = Counter()
        self._drawn: Counter[int] = Counter()
        self._seen: set[tuple[str, ...]] = set()

    def offer(self, text: str | None, code: int) -> None:
        self._drawn[code] += 1
        if text is None:
            self.filtered["cut_off"] += 1
        elif not (words := words_of(text)):
            self.filtered["empty"] += 1
        elif words in self._seen:
            self.filtered["duplicate"] += 1
        elif self._held[code] < self._quotas[code]:
            self._seen.add(words)
            self._held[code] += 1
            self.texts.append(CodedText(text, code))

    def next_draws(self) -> list[int]:
        """A code for each text to write, with spares for as many as were turned away so far."""
        codes = []
        for code, quota in enumerate(self._quotas):
            held, drawn = self._held[code], self._drawn[code]
            needed = math.ceil((quota - held) * (drawn + 1) / (held + 1))
            codes += [code] * min(needed, _MAX_DRAWS * quota - drawn)
        return codes


def generate_pool(
    job: Job, adapter: Tensors, quotas: Sequence[int], steering: Steering | None
) -> tuple[list[CodedText], dict[str, int]]:
    """The candidates in the order of their codes, and how many were filtered out for what."""
    task, pool, numbers = job.task, Pool(quotas), count()
    assert isinstance(task, TextGenerationTask)

    def write(codes: list[int], number: int) -> Snapshot:
        task.load(adapter, training=False)
        seed = derive_seed(job.recipe.seed, "write", number)
        if not steering:
            return Snapshot({"texts": task.write(codes, job.recipe.synthesis, seed)})
        adjust, seen = steering.for_batch(codes)
        texts = task.write(codes, job.recipe.synthesis, seed, adjust)
        return Snapshot({"texts": texts}, {"words": {"seen": seen}})

    while draws := pool.next_draws():
        batches = math.ceil(len(draws) / task.batch_size)
        for turn in range(batches):
            codes, number = draws[turn::batches], next(numbers)
            title = f"Writing candidates: {len(pool.texts):,} of {sum(quotas):,}"
            saved = job.compute(f"generate/{number}", title, partial(write, codes, number))
            if steering:
                steering.learn(codes, saved.values["texts"], saved.tensors["words"]["seen"])
                if number == 0:  # it only shows what the generator writes by itself
                    continue
            for text, code in zip(saved.values["texts"], codes, strict=True):
                pool.offer(text, code)

    causes = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in pool.filtered.items() if n)
    if not pool.texts:
        raise JobError(f"The model wrote no usable candidate ({causes}). {_REMEDY}")
    if len(pool.texts) < sum(quotas):
        job.warn(
            f"The pool has {len(pool.texts):,} of {sum(quotas):,} candidates ({causes}). {_REMEDY}"
        )
    return sorted(pool.texts, key=lambda one: one.code), pool.filtered
