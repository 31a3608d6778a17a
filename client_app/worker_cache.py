"""What a worker process keeps between requests: one base model, and rows already tokenised."""

import gc
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from fedloom.recipe import SiteRecipe
from tasks.base import Example, Task
from tasks.data.formats import read_parquet
from tasks.registry import build_task

_MAX_CACHED_ROWS = 500_000


class WorkerCache:
    def __init__(self) -> None:
        self._job: str | None = None
        self._task: Task | None = None
        self._examples: OrderedDict[Path, Sequence[Example]] = OrderedDict()

    def task(self, job: str, recipe: SiteRecipe) -> Task:
        if self._task is None or job != self._job:
            self._task = None  # let go of the last model before loading the next
            self._examples.clear()
            gc.collect()
            self._job, self._task = job, build_task(recipe)
        return self._task

    def examples(self, task: Task, path: Path) -> Sequence[Example]:
        if path not in self._examples:
            self._examples[path] = task.encode(read_parquet(path).to_list())
        self._examples.move_to_end(path)
        while len(self._examples) > 1 and sum(map(len, self._examples.values())) > _MAX_CACHED_ROWS:
            self._examples.popitem(last=False)
        return self._examples[path]


CACHE = WorkerCache()
