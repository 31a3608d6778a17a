"""Decides whether a saved job may go on under the recipe, data and model now given."""

from typing import Any

from pydantic import BaseModel

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe_file import leaves

# These say how long to wait, how to use the machine and when to refuse, not what to compute.
_FREE_TO_CHANGE = (
    "federation.deadline_seconds",
    "federation.quorum",
    "federation.rejoin_seconds",
    "simulation.ray_address",
    "simulation.device",
    "simulation.epsilon_cap",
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


def require_same_recipe(identity: Identity, given: Recipe) -> None:
    saved = identity.recipe
    if given.task.revision == identity.revision:  # as in the output folder's own recipe.toml
        given = given.at_revision(saved.task.revision)
    old, new = _flat(saved), _flat(given)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    refused = [key for key in changed if key not in _FREE_TO_CHANGE]
    if "simulation.device" in changed and saved.simulation.precision == "auto":
        refused.append("simulation.device")  # it decides the precision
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
        refused.remove("method.rounds")
    if refused:
        changes = "".join(f"\n  {k}: was {old.get(k)!r}, is now {new.get(k)!r}" for k in refused)
        raise InputError(
            f"Cannot resume with a changed recipe:{changes}\nRestore it, or choose a new output "
            f"folder. method.rounds may be raised, and these may change: "
            f"{', '.join(_FREE_TO_CHANGE)}."
        )


def require_same_inputs(saved: Identity, now: Identity) -> None:
    for key, what, changed in (
        ("data.path", "rows", saved.data != now.data),
        ("task.model", "model's files", saved.model != now.model),
    ):
        if changed:
            raise InputError(
                f"Cannot resume: the {what} ({key}) have changed since the job began. Restore "
                "them, or choose a new output folder."
            )


def _flat(recipe: Recipe) -> dict[str, Any]:
    table = recipe.model_dump(exclude={"versions"})
    return {".".join(key): value for key, value in leaves(table)}
