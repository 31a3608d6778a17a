"""Newton's method on the sites' summed likelihood, and why a model cannot be fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.errors import InputError, JobError
from fedloom.methods.tables import PRIVATE_STEPS
from fedloom.report.wording import listed
from tasks.tables.frame import Floats, Marks
from tasks.tables.likelihoods import symmetric

_MOST_STEPS = 100
_CLOSE = 1e-15  # the squared distance to the maximum, in standard errors
_FLAT = 1e-9
_COLLINEAR = 1e-11  # the share of a term's variance that the others leave
_REMEDY = "or set task.ridge, as to 0.01"


@dataclass(frozen=True)
class Likelihood:
    value: float
    gradient: Floats
    information: Floats

    def penalised(self, weights: Floats, penalties: Floats) -> "Likelihood":
        value = self.value - float(penalties @ weights**2) / 2
        information = self.information + np.diag(penalties)
        return Likelihood(value, self.gradient - penalties * weights, information)


@dataclass(frozen=True)
class Maximum:
    weights: Floats
    covariance: Floats | None = None
    likelihood: float | None = None  # without the penalty
    steps: int = PRIVATE_STEPS


def maximise(
    at: Callable[[int, Floats], Likelihood],
    start: Floats,
    penalties: Floats,
    columns: Sequence[str | None],
    is_quadratic: bool,
) -> Maximum:
    """`at` is given the step's number. `columns` has each weight's, and None for the intercept."""
    weights, step, last, last_distance = start, np.zeros(len(start)), -np.inf, np.inf
    for number in range(1, _MOST_STEPS + 1):
        plain = at(number, weights + step)
        here = plain.penalised(weights + step, penalties)
        if number == 1:
            _require_independent(here.information, columns)
        if here.value < last - 1e-10 * abs(last):
            step = step / 2
            continue
        weights, last, before = weights + step, here.value, step
        if (covariance := _inverse(here.information)) is None:
            raise _separation(before, columns)
        step = covariance @ here.gradient
        distance = float(here.gradient @ step)
        is_slow = distance < _FLAT and distance > last_distance / 20
        # The likelihood has all but stopped rising, yet the weights go on growing.
        if is_slow and abs(step).max() > 0.01 and not is_quadratic:
            raise _separation(step, columns)
        if number > 1 and (distance < _CLOSE or is_slow or is_quadratic):
            return Maximum(weights + step, covariance, plain.value, number)
        last_distance = distance
    raise JobError(
        f"The fit has not settled in {_MOST_STEPS} steps. Use fewer features, {_REMEDY}."
    )


def approach(
    at: Callable[[int, Floats], tuple[Floats, float]],
    start: Floats,
    units: Floats,
    penalties: Floats,
) -> Maximum:
    """With privacy: a fixed number of damped steps, of which the later ones are averaged.

    `at` gives the noisy sums in `units`, and the deviation of their noise.
    """
    size, path, halves = len(start), [start], []
    for number in range(1, PRIVATE_STEPS + 1):
        sums, noise = at(number, path[-1])
        gradient, half = np.split(sums * units, [size])
        halves.append(half)
        recent = halves[len(halves) // 3 :]
        values, vectors = np.linalg.eigh(symmetric(np.mean(recent, axis=0), size))
        # Noise alone gives curvatures of this size, so in no direction is a smaller one trusted.
        doubt = noise * units[-1] * np.sqrt(size / len(recent))
        damped = (vectors * np.maximum(values + doubt / 2, doubt)) @ vectors.T + np.diag(penalties)
        step = np.linalg.solve(damped, gradient - penalties * path[-1])
        path.append(path[-1] + step / max(abs(step).max(), 1))
    return Maximum(np.mean(path[len(path) // 3 + 1 :], axis=0))


def _inverse(information: Floats) -> Floats | None:
    if not (np.diag(information) > 0).all():
        return None
    scale = np.outer(*[np.diag(information) ** -0.5] * 2)
    values, vectors = np.linalg.eigh(information * scale)
    return np.asarray((vectors / values) @ vectors.T * scale) if values[0] > 0 else None


def _require_independent(information: Floats, columns: Sequence[str | None]) -> None:
    own = np.diag(information)
    if (flat := own <= 1e-12 * max(own.max(), 1)).any():
        raise InputError(
            f"{_named(flat, columns)} cannot be fitted, for having a single value in the complete "
            "rows or, in a Cox model, at each site. Change task.features."
        )
    values, vectors = np.linalg.eigh(information / np.sqrt(np.outer(own, own)))
    if (void := values < _COLLINEAR).any():
        involved = np.linalg.norm(vectors[:, void], axis=1) > 1e-4
        raise InputError(
            f"These columns are collinear, as one follows from the others: "
            f"{_named(involved, columns)}. Leave some out of task.features, {_REMEDY}."
        )


def _separation(step: Floats, columns: Sequence[str | None]) -> InputError:
    sizes = abs(step) * [name is not None for name in columns]
    return InputError(
        f"Separation: {_named(sizes >= sizes.max() / 10, columns)} can tell the outcome of some "
        "rows without fail, so a coefficient would be infinite. Merge rare values, change "
        f"task.features, {_REMEDY}."
    )


def _named(marks: Marks, columns: Sequence[str | None]) -> str:
    names = dict.fromkeys(name for name, mark in zip(columns, marks, strict=True) if mark and name)
    return listed(list(map(repr, names)), most=40)
