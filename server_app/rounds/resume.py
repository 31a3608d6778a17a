"""Decides whether a saved job may go on under the recipe, data and model now given."""

from collections.abc import Sequence

from pydantic import BaseModel

from fedloom.errors import InputError
from fedloom.recipe import Label, Recipe
from fedloom.recipe.loading import Differences, differences

# These say how long to wait, how to use the machine and when to refuse, not what to compute.
_FREE_TO_CHANGE = (
    "data.encoding",  # the rows that come of these two are compared instead
    "data.skip_bad_rows",
    "federation.deadline_seconds",
    "federation.quorum",
    "federation.rejoin_seconds",
    "simulation.ray_address",
    "simulation.device",
    "simulation.epsilon_cap",
    "simulation.examples",
    "simulation.feature_cache",
    "simulation.gradient_checkpointing",
    "simulation.threads",
    "simulation.workers",
)


class Identity(BaseModel, frozen=True):
    """What makes a job the same job."""

    name: str
    recipe: Recipe  # as given
    revision: str | None  # the hub commit that the recipe's model meant when the job began
    sites: list[str]
    data: str  # fingerprints
    model: str
    # A job keeps the rules that it began under. By the first, the hash alone decides the splits,
    # `group` is no privacy unit, and an adapter starts with factors in image and audio towers too.
    first_rules: bool = True
    is_masked: bool = False
    start: str | None = None  # the fingerprint of task.start_from


def changes_that_count(saved: Recipe, given: Recipe) -> Differences:
    """Those under which the saved rounds are no longer what the recipe would give."""
    free = set(_FREE_TO_CHANGE)
    if saved.simulation.precision == "auto":
        free.remove("simulation.device")  # it decides the precision
    return {
        key: values
        for key, values in differences(saved, given).items()
        if key not in free and not key.startswith("versions.")
    }


def described(changes: Differences) -> str:
    return "".join(f"\n  {key}: was {old!r}, is now {new!r}" for key, (old, new) in changes.items())


def without_found_labels(record: Recipe, found: Sequence[Label]) -> Recipe:
    """An output folder's recipe.toml lists the labels that its job read from the rows."""
    return record.with_labels([]) if record.task.label_set == list(found) else record


def require_same_recipe(identity: Identity, given: Recipe) -> None:
    saved = identity.recipe
    if given.task.revision == identity.revision:  # as in the output folder's own recipe.toml
        given = given.at_revision(saved.task.revision)
    refused = changes_that_count(saved, given)
    if given.method.rounds > saved.method.rounds:
        if saved.privacy:
            raise InputError(
                f"Cannot resume with more rounds: the noise was calibrated for "
                f"{saved.method.rounds} rounds, and more would pass privacy.epsilon. Restore "
                "method.rounds, or start a new job, which is charged anew."
            )
        if saved.method.traits.staged:
            raise InputError(
                f"Cannot resume with more rounds: {saved.method.name} has divided "
                f"{saved.method.rounds} rounds among its stages. Restore method.rounds, or start a "
                "new job."
            )
        if saved.train.is_scheduled:
            raise InputError(
                f"Cannot resume with more rounds: the learning rate's schedule spans "
                f"{saved.method.rounds} rounds. Go on in a new job, with task.start_from."
            )
        del refused["method.rounds"]
    if refused:
        raise InputError(
            f"Cannot resume with a changed recipe:{described(refused)}\nRestore it, or choose a "
            "new output folder. method.rounds may be raised, and these may change: "
            f"{', '.join(_FREE_TO_CHANGE)}."
        )


def require_same_inputs(saved: Identity, now: Identity) -> None:
    remedy = "Restore them, or choose a new output folder."
    if saved.data != now.data:
        raise InputError(
            f"Cannot resume: the rows (data.path) have changed since the job began. {remedy}"
        )
    if saved.start != now.start:
        raise InputError(f"Cannot resume: the weights in task.start_from have changed. {remedy}")
    if saved.model != now.model:
        raise InputError(
            "Cannot resume: the model's files (task.model) have changed since the job began. "
            f"{remedy}"
        )
