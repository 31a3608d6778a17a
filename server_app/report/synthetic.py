"""The report's sections on synthetic text."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom.report.wording import counted
from fedloom.scores import OF_SYNTHETIC_TEXT
from server_app.outputs.stored import StoredJob
from server_app.report.text import comparison

_SAMPLES = 3
_MAX_CODES = 40


def sections(job: StoredJob) -> Iterator[Section]:
    if not (facts := job.summary.get("synthetic")):
        return
    table, judge = None, job.recipe.eval.classifier or "A word classifier"
    text = (
        "This job made no comparison. Before the text is shared, each site can compare it with its "
        "own rows, and look for copied records, with `fedloom evaluate`."
    )
    if facts["evaluation"]:
        table = comparison(facts["evaluation"])
        keys = (f"{s.title}: {s.meaning}" for s in OF_SYNTHETIC_TEXT if s.title in table.header)
        text = (
            f"{judge} learnt from each set alone, and was scored on all sites' test rows. "
            f"{' '.join(keys)} The last line shows how often real test rows match by chance."
        )
        if job.recipe.privacy:
            text += " This table and the headline are exact, and not private."
    yield Section("Against real rows", text, table=table)

    pool, kept = _by_code(job.output.pool), _by_code(job.output.synthetic)
    roles, votes = list(facts["roles"].values()), facts["votes"]
    filtered = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in facts["filtered"].items())
    commonest = sorted(facts["profile"], key=facts["profile"].get, reverse=True)[:_MAX_CODES]
    counts = {code: (len(kept.get(code, ())), len(pool.get(code, ()))) for code in commonest}
    yield Section(
        "From the pool to the result",
        f"{counted(roles.count('strong'), 'strong site')} and "
        f"{counted(roles.count('weak'), 'weak site')} took part. The pool has "
        f"{counted(facts['pool'], 'candidate')}, after filtering out {filtered}. A candidate got "
        f"about {votes['votes']:.3g} votes, under noise of deviation {votes['noise']:.3g}.",
        plots.parts(counts, "texts", ("kept", "pool")),
    )
    rows = [
        [code, _some(pool[code]), _some(kept.get(code, []))] for code in list(pool)[:_MAX_CODES]
    ]
    more = f" The first {_MAX_CODES} of {len(pool)} codes." if len(pool) > _MAX_CODES else ""
    yield Section(
        "Samples",
        f"Model-written, and drawn at random for each code.{more}",
        table=Table(["Code", "Before the vote", "After the vote"], rows, left=3),
    )


def _some(texts: list[str]) -> str:
    drawn = random.Random(0).sample(texts, min(_SAMPLES, len(texts)))
    return "\n".join(f"• {text}" for text in drawn)


def _by_code(path: Path) -> dict[str, list[str]]:
    texts = defaultdict(list)
    # A user may well have moved the result away.
    for line in path.read_bytes().splitlines() if path.exists() else ():
        text, *code = json.loads(line).values()
        texts[", ".join(code)].append(text)
    return dict(texts)
