"""A few test rows with a finished job's answers. They quote rows, so no file gets them."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path

from fedloom.storage.files import folder_name
from tasks.base import Row, Task
from tasks.predictor import DESCRIPTION, load_predictor

_WIDTH = 90


def with_answers(task: Task, rows: Mapping[str, Sequence[Row]], count: int, result: Path) -> str:
    """The first of each site's `rows` in turn, whether the model gets them right or not."""
    in_turn = zip_longest(*([(site, row) for row in own] for site, own in rows.items()))
    by_folder: dict[Path, list[tuple[str, Row]]] = {}
    for site, row in islice((one for turn in in_turn for one in turn if one), count):
        folder = result if (result / DESCRIPTION).exists() else result / folder_name(site)
        by_folder.setdefault(folder, []).append((site, row))
    blocks = [
        block
        for folder, chosen in by_folder.items()
        if (folder / DESCRIPTION).exists()
        for block in _blocks(task, folder, chosen)
    ]
    return "\n\n".join(["Test rows, which no site trained on:", *blocks]) if blocks else ""


def _blocks(task: Task, folder: Path, chosen: Sequence[tuple[str, Row]]) -> Iterator[str]:
    weights, rows = load_predictor(folder).weights, [row for _, row in chosen]
    moments = {"After": weights}
    if "responses" in task.recipe.task.traits.offers:  # a new head has no answer of its own
        moments = {"Before": task.before_training(weights)} | moments
    answers = {}
    for moment, own in moments.items():
        task.load(own, training=False)
        answers[moment] = task.predict(rows, task.recipe.eval.max_new_tokens)
    columns = task.columns
    wanted = columns.labels or columns.targets or columns.required[-1:]
    asked = [n for n in columns.content if n not in (*wanted, *columns.images)]
    for number, (site, row) in enumerate(chosen):
        lines = {"Asked": " ".join(str(row.get(name) or "") for name in asked)}
        lines |= {moment: found[number]["prediction"] for moment, found in answers.items()}
        lines["Wanted"] = ", ".join(str(row[name]) for name in wanted)
        shown = (f"  {name + ':':<8}{_cut(text)}" for name, text in lines.items() if text != "")
        yield "\n".join([site, *shown])


def _cut(text: object) -> str:
    return textwrap.shorten(str(text), _WIDTH, placeholder=" …")
