"""What the keys of [task] say of a table: its columns, their kinds, and the model's family."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fedloom.errors import InputError, suggestion

if TYPE_CHECKING:
    from fedloom.recipe import TaskSettings

TABLE, MLP = "table", "mlp"
REGRESSIONS = ("linear", "logistic", "poisson", "cox")

# An amount cannot be negative. `any` is for a reader that is to go by the cells.
Kind = Literal["number", "amount", "date", "event", "category", "any"]
Family = Literal["number", "classes", "survival"]

# A real site never says which columns it holds, so those of the built-in data are known here.
BUILT_IN_TABLES: dict[str, dict[str, Any]] = {
    "builtin:diabetes": {
        "model": "linear",
        "features": ["age", "sex", "bmi", "pressure", "cholesterol", "hdl", "glucose"],
    },
    "builtin:breast-cancer": {
        "features": ["hormone_therapy", "age", "menopause", "size", "grade", "nodes"],
        "categories": {
            "hormone_therapy": ["no", "yes"],
            "menopause": ["Post", "Pre"],
            "grade": ["I", "II", "III"],
        },
    },
}


@dataclass(frozen=True)
class Variable:
    name: str
    kind: Kind
    levels: tuple[str, ...] = ()  # of a category

    @property
    def is_category(self) -> bool:
        return self.kind == "category"


def family_of(task: "TaskSettings") -> Family:
    if len(task.outcome) == 2:
        return "survival"
    return "classes" if task.labels or task.model == "logistic" else "number"


def features_of(task: "TaskSettings") -> list[Variable]:
    return [_as_listed(task, name) for name in task.features]


def outcomes_of(task: "TaskSettings") -> list[Variable]:
    if task.model not in (*REGRESSIONS, MLP):  # nothing is fitted, so it is a column like any other
        labelled = [Variable(n, "category", tuple(task.label_names)) for n in task.outcome]
        return labelled if task.labels else [_as_listed(task, name) for name in task.outcome]
    kinds: tuple[Kind, ...] = ("amount" if task.model == "poisson" else "number",)
    if (family := family_of(task)) != "number":
        kinds = ("amount", "event") if family == "survival" else ("category",)
    levels = tuple(task.label_names)
    return [Variable(name, kind, levels) for name, kind in zip(task.outcome, kinds, strict=False)]


def variables_of(task: "TaskSettings") -> list[Variable]:
    return [*features_of(task), *outcomes_of(task)]


def numbers_in(variables: Sequence[Variable]) -> list[str]:
    return [one.name for one in variables if not one.is_category]


def needed_by(task: "TaskSettings") -> list[Variable]:
    """A row that lacks one of these is neither fitted nor scored."""
    return outcomes_of(task) if task.model == MLP else variables_of(task)


def check_table(task: "TaskSettings", is_record: bool) -> None:
    """Raises ValueError. A simulation's columns may not have been read yet."""
    names = [*task.features, *task.outcome]
    for name, count in Counter(name.strip().lower() for name in names).items():
        if count > 1:
            raise ValueError(f"task.features and task.outcome name {name!r} twice.")
    for key in (
        ("categories", "dates", "ranges", "scales") if task.features and not is_record else ()
    ):
        for name in sorted(set(getattr(task, key)) - set(names)):
            raise ValueError(f"task.{key}: there is no column {name!r}. {suggestion(name, names)}")
    for name, levels in task.categories.items():
        if len({level.casefold() for level in levels}) < len(levels):
            raise ValueError(f"task.categories lists a value of {name!r} twice.")
    if any(low >= high for low, high in task.ranges.values()):
        raise ValueError("task.ranges: give the lowest value and then the highest, as in [0, 110].")
    if any(deviation <= 0 for _, deviation in task.scales.values()):
        raise ValueError("task.scales: give a mean and then a deviation above zero.")
    if task.model in REGRESSIONS and task.outcome:
        _check_outcome(task)


def require_listed(task: "TaskSettings", is_fitted: bool) -> None:
    """All that a simulation reads from its rows, and a job on real sites must state."""
    lacking = {
        "task.outcome: name the column to predict, or the two of time and event": (
            is_fitted and not task.outcome
        ),
        "task.features: on real sites, list the columns. The sites do not say which they hold": (
            not task.features
        ),
        f"task.model: on real sites, choose {', '.join(REGRESSIONS)} or {MLP}": (
            is_fitted and task.model not in (*REGRESSIONS, MLP)
        ),
        "task.categories: on real sites, list each category's values": (
            not all(task.categories.values())
        ),
    }
    for text in (text for text, holds in lacking.items() if holds):
        raise InputError(f"{text}.")


def for_real_sites(task: "TaskSettings", path: str | None) -> dict[str, Any]:
    """The keys that can be filled in without any rows."""
    known = BUILT_IN_TABLES.get(path or "", {}) if not task.features else {}
    found = {key: value for key, value in known.items() if key != "model"}
    model = task.model
    if model not in (*REGRESSIONS, MLP) and task.outcome:
        by_outcome = "logistic" if task.labels or task.outcome[0] in task.categories else model
        model = found["model"] = "cox" if task.outcome[1:] else known.get("model", by_outcome)
    if len(task.outcome) == 1 and not task.labels and model in ("logistic", MLP):
        usual = ["0", "1"] if model == "logistic" else []
        found["labels"] = task.categories.get(task.outcome[0], usual)
    return found


def _as_listed(task: "TaskSettings", name: str) -> Variable:
    if name in task.categories:
        return Variable(name, "category", tuple(task.categories[name]))
    return Variable(name, "date" if name in task.dates else "number")


def _check_outcome(task: "TaskSettings") -> None:
    named = f'task.model = "{task.model}"'
    if (task.model == "cox") != (len(task.outcome) == 2):
        needed = 'two, as in ["time", "event"]' if task.model == "cox" else "one"
        raise ValueError(f"{named} needs task.outcome to name {needed}.")
    if task.labels and task.model != "logistic":
        raise ValueError(f"{named} needs an outcome of numbers, and task.labels lists classes.")
    if task.labels and len(task.labels) != 2:
        raise ValueError(
            f"{named} needs an outcome with two values, and {task.outcome[0]!r} has "
            f'{len(task.labels)}. Merge some with data.values, or set task.model = "mlp".'
        )
