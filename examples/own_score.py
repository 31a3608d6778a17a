"""A score of one's own for any classifier: the Brier score, for which lower is better.

fedloom simulate femam --set eval.metrics=examples/own_score.py:BRIER --out runs/brier
fedloom verdict runs/brier --score brier --gate 0.02
"""

from fedloom_api.extensions import Mean


def squared_error(probabilities: dict[str, float], label: str) -> float:
    return sum((chance - (name == label)) ** 2 for name, chance in probabilities.items())


BRIER = Mean(
    name="brier",
    better="lower",
    of=squared_error,
    bound=2,  # which a row reaches if all the probability is on a wrong label
    title="Brier score",
    meaning="The squared error of the labels' probabilities, averaged over rows.",
)
