"""The report's sections on synthetic text."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedloom.recipe import Recipe
from fedloom.report.wording import counted
from server_app.outputs.folder import OutputFolder
from server_app.report import plots
from server_app.report.sections import Json, Section, Table
from server_app.report.text import comparison

_SAMPLES = 3
_MAX_CODES = 40


def synthetic(recipe: Recipe, summary: Json, output: OutputFolder) -> Iterator[Section]:
    if not (facts := summary.get("synthetic")):
        return
    pool, kept = (_by_code(path) for path in (output.pool, output.synthetic))
    yield from _usefulness(recipe, facts["evaluation"])
    yield _making(facts, pool, kept)
    yield _samples(pool, kept)


def _usefulness(recipe: Recipe, evaluation: Json | None) -> Iterator[Section]:
    if evaluation is None:
        yield Section(
            "Against real rows",
            "This job made no comparison. Before the text is shared, each site can compare it with "
            "its own rows, and look for copied records, with `fedloom evaluate`.",
        )
        return
    header, *rows = comparison(evaluation)
    judge = recipe.eval.classifier or "A word classifier"
    yield Section(
        "Against real rows",
        f"{judge} learnt from each set alone, and was scored on all sites' test rows. MAUVE is 1 "
        "for text that cannot be told from theirs. Code distance is 0 if the codes have the shares "
        "of the real rows. A text is copied if it equals a training row, and partly copied if they "
        "share eight words in a row; the last line shows how often real test rows do so by chance."
        + (" This table and the headline are exact, and not private." if recipe.privacy else ""),
        table=Table(header, rows),
    )


def _making(facts: Json, pool: dict[str, list[str]], kept: dict[str, list[str]]) -> Section:
    roles, votes = list(facts["roles"].values()), facts["votes"]
    filtered = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in facts["filtered"].items())
    counts = {
        code: (len(kept.get(code, ())), len(pool.get(code, ())))
        for code in sorted(facts["profile"], key=facts["profile"].get, reverse=True)[:_MAX_CODES]
    }
    return Section(
        "From the pool to the result",
        f"{counted(roles.count('strong'), 'strong site')} and "
        f"{counted(roles.count('weak'), 'weak site')} took part. The pool has "
        f"{counted(facts['pool'], 'candidate')}, after filtering out {filtered}. A candidate got "
        f"about {votes['votes']:.3g} votes, under noise of deviation {votes['noise']:.3g}.",
        plots.parts(counts, "kept", "pool", "texts"),
    )


def _samples(pool: dict[str, list[str]], kept: dict[str, list[str]]) -> Section:
    rows = []
    for code in list(pool)[:_MAX_CODES]:
        drawn = [_some(texts.get(code, [])) for texts in (pool, kept)]
        rows.append([code, *("\n".join(texts) for texts in drawn)])
    more = f" The first {_MAX_CODES} of {len(pool)} codes." if len(pool) > _MAX_CODES else ""
    return Section(
        "Samples",
        f"Model-written, and drawn at random for each code.{more}",
        table=Table(["Code", "Before the vote", "After the vote"], rows, is_prose=True),
    )


def _some(texts: list[str]) -> list[str]:
    return [f"• {text}" for text in random.Random(0).sample(texts, min(_SAMPLES, len(texts)))]


def _by_code(path: Path) -> dict[str, list[str]]:
    texts = defaultdict(list)
    # A user may well have moved the result away.
    for line in path.read_bytes().splitlines() if path.exists() else ():
        text, *code = json.loads(line).values()
        texts[", ".join(code)].append(text)
    return dict(texts)
