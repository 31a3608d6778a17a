"""The built-in tables, as scikit-learn and lifelines ship them."""

import csv
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedloom.runtime.extras import require_extras

_DIABETES = {"age": 0, "sex": 1, "bmi": 2, "pressure": 3, "cholesterol": 4, "hdl": 6, "glucose": 9}
_BREAST_CANCER = {
    "hormone_therapy": "horTh",
    "age": "age",
    "menopause": "menostat",
    "size": "tsize",
    "grade": "tgrade",
    "nodes": "pnodes",
    "days": "time",
    "recurred": "cens",
}


def diabetes_rows() -> Iterator[Mapping[str, Any]]:
    """The 442 patients of Efron, Hastie, Johnstone and Tibshirani (2004)."""
    require_extras("builtin:diabetes", "coordinator")
    from sklearn.datasets import load_diabetes  # takes a second to import

    found = load_diabetes(scaled=False)
    for row, target in zip(found.data.tolist(), found.target.tolist(), strict=True):
        yield {name: row[place] for name, place in _DIABETES.items()} | {"progression": target}


def breast_cancer_rows() -> Iterator[Mapping[str, Any]]:
    """The 686 patients of the German Breast Cancer Study Group (Schumacher et al., 1994)."""
    require_extras("builtin:breast-cancer", "examples")
    package = find_spec("lifelines")  # which takes seconds to import
    path = Path(str(package and package.origin)).parent / "datasets" / "gbsg2.csv"
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        yield {name: row[own] for name, own in _BREAST_CANCER.items()}
