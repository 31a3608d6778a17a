"""A classifier's clinical scores over some sites' tables of counts, with 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fedloom.scores import SUM, UNITS, curves
from fedloom.scores.by_label import Layout, Table, coarsened, corrected
from fedloom.scores.clinical import COUNTS, ByLabel
from fedloom.scores.curves import FIGURES, OF_CURVES, Array

Part = Mapping[str, Any]  # `fedloom.messages.Scores`, as metrics.jsonl holds it

_DRAWS = 600
_GROUPS = 40  # that a curve's cells are merged into, for the draws
# One made-up row for each side, or a few rows in perfect order would leave no doubt.
_PRIOR = 1.0


def table_of(parts: Sequence[Part], score: ByLabel) -> Table:
    fine, coarse = Layout.of(score), Layout.of(score, is_noised=True)
    noise = math.hypot(*(part.get("deviations", {}).get(SUM + COUNTS, 0) for part in parts))

    def cells(part: Part) -> Array:
        if part.get("deviations"):
            return np.resize(part["sums"][COUNTS], coarse.size)
        exact = fine.unpacked(part["sums"][COUNTS])
        # Beside noised ones, a site with public rows must count as they do: each unit once.
        return coarsened(fine, exact) / _rows_per_unit([part]) if noise else exact

    return Table.of_cells(coarse if noise else fine, np.sum([*map(cells, parts)], axis=0), noise)


def value_of(parts: Sequence[Part], score: ByLabel, table: Table) -> float | None:
    """Corrected by how far the sites' own histograms are from their exact figures."""
    if (value := table.figure(score.name)) is None or table.noise:
        return value
    known = [part for part in parts if score.name in part["means"]]
    if len(parts) == 1 and known:
        return float(known[0]["means"][score.name])
    if not known or score.name not in OF_CURVES:
        return value
    shifts = [
        p["means"][score.name] - (table_of([p], score).figure(score.name) or 0) for p in known
    ]
    return corrected(
        score.name, value, float(np.average(shifts, weights=[p["rows"] for p in known]))
    )


def interval_of(
    parts: Sequence[Part], score: ByLabel, table: Table, value: float
) -> tuple[float, float]:
    """A Bayesian bootstrap of the cells, with fresh noise, as if each unit's rows were alike."""
    name, own = score.name, table.parts(score.name)
    alike = 1.0 if table.noise else _rows_per_unit(parts)
    # Labels are drawn apart, but where they exclude each other, one mistake counts against two.
    alike *= 2 if score.exclusive and len(own) > 1 else 1
    moves = np.mean(
        [
            _moves(name, label, *_as_key(counts, chances), alike, table.noise, len(own))
            for label, (counts, chances) in own
        ],
        axis=0,
    )
    if name == "calibration_error":  # chance alone raises it, by as much as it moves the gaps
        high = float(np.percentile(moves, 95))
        low = -high
    else:
        low, high = np.percentile(moves, [2.5, 97.5]).tolist()
    doubt = abs(value - (table.figure(name) or value))  # of the correction for wide bins
    below, above = (math.hypot(arm, doubt) for arm in (min(low, 0), max(high, 0)))
    return max(value - below, 0.0), min(value + above, 1.0)


def _as_key(counts: Array, chances: Array) -> tuple[bytes, bytes]:
    """With a long curve's cells merged, in groups of like mass and within the tenths."""
    if len(chances) > _GROUPS:
        mass = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).mean(axis=0).cumsum()
        groups = (mass * _GROUPS).astype(int) + curves.tenth_of(chances)
        starts, rows = np.unique(groups, return_index=True)[1], counts.sum(axis=0)
        chances = np.add.reduceat(chances * rows, starts) / np.add.reduceat(rows, starts)
        counts = np.add.reduceat(counts, starts, axis=1)
    return counts.tobytes(), chances.tobytes()


@lru_cache(maxsize=4096)
def _moves(
    name: str, seed: int, cells: bytes, places: bytes, alike: float, noise: float, labels: int
) -> Array:
    """How far each draw takes one label's figure. The labels share the made-up rows."""
    counts, chances = np.frombuffer(cells).reshape(2, -1), np.frombuffer(places)
    chance, held, shape = np.random.default_rng(seed), counts.clip(0), (_DRAWS, *counts.shape)
    prior = _PRIOR / len(chances) / labels
    draws = alike * chance.gamma(held / alike + prior, size=shape) + 1e-9
    draws += chance.normal(counts - held, noise, shape) if noise else 0
    if name == "calibration_error":
        gaps = curves.calibration_gaps(draws, chances) - curves.calibration_gaps(counts, chances)
        return np.asarray(abs(gaps).sum(axis=-1))
    return np.asarray(FIGURES[name](draws, chances) - FIGURES[name](counts, chances))


def _rows_per_unit(parts: Sequence[Part]) -> float:
    units = sum(max(part.get("errors", {}).get(UNITS, part["rows"]), 1) for part in parts)
    return float(sum(part["rows"] for part in parts) / units)
