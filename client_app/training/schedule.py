"""The learning rate over a job or one of its stages, whose rounds are taken to be of one length."""

import math
from collections.abc import Callable

from fedloom.messages import FIRST_ROUND, LAST_ROUND, Instructions
from fedloom.recipe import TrainSettings

_FALLS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def place_in_stage(round_number: int, asked: Instructions) -> tuple[int, int]:
    """The round's number within its stage, and that stage's rounds: at most the recipe's."""
    most = asked.recipe.method.rounds
    first, last = int(asked.options.get(FIRST_ROUND, 1)), int(asked.options.get(LAST_ROUND, most))
    return round_number - first + 1, min(max(last - first + 1, 1), most)


def rates_in(settings: TrainSettings, round_number: int, rounds: int, steps: int) -> list[float]:
    """For each of a round's steps, as transformers' schedules have it."""

    def share(done: float) -> float:
        if done < (warmup := settings.warmup):
            return done / warmup
        return _FALLS[settings.schedule]((done - warmup) / (1 - warmup))

    before = min(max(round_number, 1), rounds) - 1
    return [settings.learning_rate * share((before + n / steps) / rounds) for n in range(steps)]
