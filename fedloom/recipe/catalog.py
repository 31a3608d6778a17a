"""The tasks, methods and LoRA merging rules that a recipe can name.

They are listed by module name, so that checking a recipe imports no torch and each side imports
only its own half.
"""

from dataclasses import dataclass
from typing import Literal

from fedloom.recipe.task_kinds import BUILT_IN_LABELS as BUILT_IN_LABELS
from fedloom.recipe.task_kinds import GLOBAL as GLOBAL
from fedloom.recipe.task_kinds import LOCAL as LOCAL
from fedloom.recipe.task_kinds import MIX as MIX
from fedloom.recipe.task_kinds import NO_MODEL as NO_MODEL
from fedloom.recipe.task_kinds import TASKS as TASKS
from fedloom.recipe.task_kinds import UNTRAINED_MODELS as UNTRAINED_MODELS
from fedloom.recipe.task_kinds import Ability
from fedloom.recipe.task_kinds import TaskKind as TaskKind
from fedloom.recipe.task_kinds import task_kind as task_kind

Weighting = Literal["size", "equal", "loss"]
PredictorRole = Literal["federated", "personalised", "alone", "pooled", "untrained"]

# Prefixes on which a method's two halves agree.
OWN = "own-"  # of the actions in which a site trains alone, after training with the others
CLUSTER, CONTROL = "cluster/", "control/"  # of tensors that travel beside the global model's


@dataclass(frozen=True)
class Method:
    script: str  # module in server_app.methods
    site_half: str  # module in client_app.methods
    role: PredictorRole = "federated"  # what a verdict calls the predictor that a site ends with
    weighting: Weighting = "size"
    needs: Ability = "weights"
    needs_validation: bool = False
    returns_to_best_global: bool = False
    pools_rows: bool = False  # trains on all sites' rows in one place: simulation only
    # It adds and compares weights across rounds, so LoRA's factors must keep their basis.
    fixed_basis: bool = False
    fits: int = 1  # models that a site trains in a round, each for train.steps
    personal: bool = False  # its sites make predictors of their own from the global model
    staged: bool = False  # divides method.rounds among its stages, so none can be added later
    grows_levels: bool = False
    votes: bool = False  # weak sites can take part, and do so by voting
    finds_clusters: bool = False
    why_not_private: str | None = None
    why_not_sampled: str | None = None

    @property
    def shares_nothing(self) -> bool:
        """Then there is no reason to let a site sit a round out."""
        return self.role in ("alone", "pooled")


_FLOWERS_OWN = Method("flower", "fedavg", fixed_basis=True)
_TWO_GRADIENTS = "each of its steps takes two gradients from one batch, and DP-SGD charges for one"
_SAME_SITES = (
    "it stops by comparing the same sites' validation losses from round to round. ldes, whose "
    "sites each stop by themselves, and fedcam and fesem can sample"
)

METHODS = {
    "fedavg": Method("fedavg", "fedavg"),
    "fedprox": Method("fedavg", "fedprox"),
    "ldes": Method(
        "ldes", "ldes", weighting="equal", needs_validation=True, returns_to_best_global=True
    ),
    "early-stop": Method(
        "early_stop",
        "fedavg",
        needs_validation=True,
        returns_to_best_global=True,
        why_not_sampled=_SAME_SITES,
    ),
    "local": Method("local", "local", "alone"),
    "central": Method(
        "central",
        "central",
        "pooled",
        pools_rows=True,
        why_not_private="it takes the rows out of their sites, past their ledgers. For a pooled "
        "baseline, use fedavg with partition.sites = 1",
    ),
    "dp-vote": Method("dp_vote", "dp_vote", needs="codes", staged=True, votes=True),
    "femam": Method(
        "femam",
        "femam",
        "personalised",
        needs="levels",
        needs_validation=True,
        fixed_basis=True,
        staged=True,
        grows_levels=True,
        finds_clusters=True,
        why_not_sampled=_SAME_SITES,
    ),
    "fedavg-tune": Method(
        "fedavg_tune", "fedavg_tune", "personalised", fixed_basis=True, staged=True
    ),
    "scaffold": Method("scaffold", "scaffold", fixed_basis=True),
    "fedsam": Method("fedavg", "fedsam", why_not_private=_TWO_GRADIENTS),
    "ditto": Method("fedavg", "ditto", "personalised", fixed_basis=True, personal=True, fits=2),
    "per-fedavg": Method(
        "fedavg",
        "per_fedavg",
        "personalised",
        fixed_basis=True,
        personal=True,
        why_not_private=_TWO_GRADIENTS,
    ),
    "fedper": Method(
        "fedavg", "fedper", "personalised", needs="head", fixed_basis=True, personal=True
    ),
    "fesem": Method("fesem", "fedprox", "personalised", fixed_basis=True, finds_clusters=True),
    "fedcam": Method(
        "fedcam",
        "fedcam",
        "personalised",
        needs="levels",
        fixed_basis=True,
        fits=2,
        staged=True,
        finds_clusters=True,
    ),
    "pfedmoe": Method(
        "fedavg",
        "pfedmoe",
        "personalised",
        personal=True,
        needs="head",
        fixed_basis=True,
        why_not_private="its two experts run through the same layers, whose per-example "
        "gradients could not be told apart",
    ),
    "sdfed": Method("fedavg", "sdfed", "personalised", needs="prompts", personal=True),
    "coop": Method("local", "coop", "alone", needs="prompts"),
    "promptfl": Method("fedavg", "fedavg", needs="prompts"),
    "zero-shot": Method("zero_shot", "fedavg", "untrained", needs="prompts"),
    "fedadam": _FLOWERS_OWN,
    "fedyogi": _FLOWERS_OWN,
    "fedmedian": _FLOWERS_OWN,
    "fedtrimmedavg": _FLOWERS_OWN,
    "krum": _FLOWERS_OWN,
}


def method_traits(name: str) -> Method:
    """Any other name is the import path of a method of one's own, which is planned like FedAvg.

    It cannot declare traits: a site needs them before its policy has allowed the import.
    """
    return METHODS.get(name) or Method(name, name)


@dataclass(frozen=True)
class MergeRule:
    """What a rule asks of a site. Its arithmetic is in `strategies.merging`."""

    trains_a: bool = True
    private_b: bool = False
    fixed_basis: bool = False  # the merged adapter is the plain mean of the uploads


MERGE_RULES = {
    "average": MergeRule(fixed_basis=True),
    "frozen-a": MergeRule(trains_a=False, fixed_basis=True),
    "svd": MergeRule(),
    "fedsvd": MergeRule(trains_a=False),
    "shared-a": MergeRule(private_b=True),
}
