"""Rows and settings for the examples of a task, a score and a method of one's own."""

from sklearn.datasets import load_diabetes

from tests.support.processes import ROOT

EXAMPLES = ROOT / "examples"
PROGRESSION = f"{EXAMPLES}/regression.py:Progression"
LABEL_PRIOR = f"{EXAMPLES}/label_prior.py:LabelPrior"
BRIER = f"{EXAMPLES}/own_score.py:BRIER"


def patients():
    """The 442 of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships them."""
    table = load_diabetes(scaled=False)
    return [
        {"age": row[0], "bmi": row[2], "bp": row[3], "progression": target}
        for row, target in zip(table.data.tolist(), table.target.tolist(), strict=True)
    ]
