"""Keeps what leaves a site without noise from resting on a few units.

A unit is a patient or a group where the rows name one, and otherwise a row.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from itertools import product

from fedloom.recipe import TrainSettings


def spread(drawn: Sequence[int], units: Sequence[Hashable], least: int, seed: int) -> list[int]:
    """Swaps rows of units that were drawn twice for other units' rows, until there are `least`.

    `units` has each row's unit. Without this, a few long stays could fail a sound job by chance.
    """
    rows, held = list(drawn), Counter(units[row] for row in drawn)
    if len(held) >= min(least, len(rows)):
        return rows
    shuffled = random.Random(seed).sample(range(len(units)), len(units))
    spare = list({units[row]: row for row in shuffled if units[row] not in held}.values())
    for place, row in enumerate(drawn):
        if spare and len(held) < least and held[units[row]] > 1:
            rows[place] = spare.pop()
            held[units[row]] -= 1
            held[units[rows[place]]] = 1
    return rows


def lasting_steps(steps: int, settings: TrainSettings, pull: float) -> int:
    """How many of the last steps an update rests on: decay and a proximal `pull` undo the rest."""
    steps = max(steps - (settings.warmup > 0), 1)  # whose first step has a rate of zero
    undone = settings.learning_rate * (settings.weight_decay + pull)
    return steps if undone * steps <= 1 else max(1, int(1 / undone))


def spread_batches(
    batches: list[list[int]],
    units: Sequence[Hashable],
    least: int,
    seed: int,
    lasting: int,
    in_halves: bool,
) -> bool:
    """Spreads each run of `lasting` batches, in place. Says whether the last run has enough units.

    Of batches `in_halves`, the first halves give the loss and the second the update.
    """
    parts = 2 if in_halves and batches and len(batches[0]) > 1 else 1
    found = []
    for end, part in product(range(len(batches), 0, -lasting), range(parts)):
        run = batches[max(end - lasting, 0) : end]
        places = [(batch, place) for batch in run for place in range(part, len(batch), parts)]
        rows = spread([batch[place] for batch, place in places], units, least, seed + end + part)
        for (batch, place), row in zip(places, rows, strict=True):
            batch[place] = row
        found.append(len({units[row] for row in rows}))
    return min(found[:parts], default=0) >= least


def rare_cells(cells: Sequence[Iterable[int]], units: Sequence[Hashable], least: int) -> list[int]:
    """Those to which rows of fewer than `least` units add. Both sequences go by row."""
    pairs = {(cell, unit) for own, unit in zip(cells, units, strict=True) for cell in own}
    return [cell for cell, count in Counter(cell for cell, _ in pairs).items() if count < least]


def named_if_large(names: Sequence[str], units: Sequence[Hashable], least: int) -> list[str]:
    """Each row's part, or "" if that part's figures may not leave."""
    large = set(large_parts(units_by(names, units), least))
    return [name if name in large else "" for name in names]


def units_by(names: Sequence[str], units: Sequence[Hashable]) -> dict[str, set[Hashable]]:
    found = defaultdict(set)
    for name, unit in zip(names, units, strict=True):
        found[name].add(unit)
    return found


def large_parts(parts: Mapping[str, Set[Hashable]], least: int) -> list[str]:
    """The parts, each a set of units, whose figures may stand beside that of the whole.

    The whole less those parts tells of the rest, so the rest must be large too. A part without a
    name is never given.
    """
    kept = sorted(
        (name for name, units in parts.items() if name and len(units) >= least),
        key=lambda name: (len(parts[name]), name),
    )
    rest = {unit for name, units in parts.items() if name not in kept for unit in units}
    return sorted(kept[1:] if 0 < len(rest) < least else kept)
