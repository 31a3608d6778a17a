"""What a worker process keeps between requests: one base model, and rows already tokenised."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

from client_app.allocator import keep_freed_memory
from client_app.privacy.units import Unit
from fedloom.recipe import SiteRecipe
from tasks.base import Placement, Task
from tasks.registry import build_task

_MAX_CACHED_ROWS = 500_000

Splits = Mapping[str, Sequence[Unit]]  # in a job without privacy, each row is a unit


class WorkerCache:
    def __init__(self) -> None:
        self._built_for: object = None
        self._task: Task | None = None
        self._examples: OrderedDict[Hashable, Splits] = OrderedDict()

    def task(self, model: Hashable, recipe: SiteRecipe, placement: Placement) -> Task:
        """`model` must change whenever the model's files may have."""
        details = (recipe.prompt.words, recipe.prompt.start, recipe.privacy is None)
        wanted = (model, recipe.task, recipe.lora, recipe.eval, details, placement)
        if self._task is None or wanted != self._built_for:
            keep_freed_memory()
            self._task = None  # let go of the last model before loading the next
            self._examples.clear()
            gc.collect()
            self._built_for, self._task = wanted, build_task(recipe, placement)
        return self._task

    def examples(self, key: Hashable, encode: Callable[[], Splits]) -> Splits:
        if key not in self._examples:
            self._examples[key] = encode()
            while len(self._examples) > 1 and self._row_count() > _MAX_CACHED_ROWS:
                self._examples.popitem(last=False)
        self._examples.move_to_end(key)
        return self._examples[key]

    def _row_count(self) -> int:
        splits = (units for held in self._examples.values() for units in held.values())
        return sum(sum(map(len, units)) for units in splits)


CACHE = WorkerCache()
