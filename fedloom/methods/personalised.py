"""FeMAM, and the other methods that end with a predictor for each site."""

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveInt

from fedloom.errors import InputError
from fedloom.methods.base import Plan, built_in
from fedloom.methods.patience import NOISE_MARGIN
from fedloom.methods.shared_model import SAME_SITES, TWO_GRADIENTS
from fedloom.recipe.values import Section

if TYPE_CHECKING:
    from fedloom.recipe import MethodSettings, Role, SiteRecipe

# Prefixes on which a method's two halves agree.
OWN = "own-"  # of the actions in which a site trains alone, after training with the others
CLUSTER = "cluster/"  # of the tensors of a cluster's model, beside the global model's

_FEWEST_TO_COMPARE = 3  # where the uploads must also show how many clusters there are


class Clusters(Section):
    clusters: PositiveInt | None = None
    """The number of clusters. Default: as the updates show."""


class GlobalFirst(Section):
    global_share: float = Field(default=0.4, gt=0, lt=1)
    """The share of the rounds for the first global model. Default: 0.4, or
    [chosen](reference/defaults.md#untrained-image-networks)."""


class FedCam(GlobalFirst, Clusters):
    pass


class FeMam(GlobalFirst, Clusters):
    levels: int = Field(default=5, ge=1, le=20)
    """The global, the cluster and the personal levels together."""
    personal_share: float = Field(default=0.15, gt=0, lt=1)
    """The share of the rounds that is kept for the personal level. Default: 0.5 for a language
    model without privacy, else 0.15 or [chosen](reference/defaults.md#untrained-image-networks)."""
    tiers: bool = False
    """Find nested clusters once, and give each tier a level. Else, as in the paper, every level
    finds its own in every round. Default: true."""
    label_prior: bool = False
    """A classifier's site adds how often it meets each label to the global level's bias, if it
    has one. Default: true with `tiers` and one label a row, unless the job is private or has
    `task.start_from`."""
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    """With `tiers`, the share of a level's last move that the coordinator adds to its next.
    Default: 0, or [chosen](reference/defaults.md#untrained-image-networks)."""
    discount: float = Field(default=0.0, ge=0, lt=1)
    """The share by which a classifier's site [scales its kept levels
    down](explanation/methods.md#femam) before it trains its own. Default: 0, or
    [chosen](reference/defaults.md#untrained-image-networks)."""
    min_gain: float = Field(default=0.0, ge=0, lt=1)
    """The share of a site's validation loss that a level must save to be kept."""


class Ditto(Section):
    personal_mu: NonNegativeFloat = 0.1
    """How strongly a site's own model is held to the global one."""


class PerFedAvg(Section):
    adapt_rate: NonNegativeFloat = 0.01
    """The rate of the adapting SGD step."""
    adapt_steps: PositiveInt = 1
    """Such steps on the final model."""


def global_rounds(method: "MethodSettings", stages: int = 2) -> int:
    """The most for the first stage, of a method that trains one global model first."""
    wanted: int = round(method.global_share * method.rounds) if stages > 1 else method.rounds
    return max(1, min(wanted, method.rounds - stages + 1))


def personal_rounds(method: "MethodSettings") -> int:
    """Those that FeMAM's shared levels must leave to the personal one."""
    wanted: int = round(method.personal_share * method.rounds)
    spare = method.rounds - global_rounds(method, stages=min(method.levels, 3)) - 1
    return max(1, min(wanted, spare)) if method.levels > 1 else 0


def _require_rounds(recipe: "SiteRecipe", stages: int = 2) -> None:
    if (method := recipe.method).rounds < stages:
        raise ValueError(
            f"{method.name} needs a round for each of its {stages} stages, and method.rounds is "
            f"{method.rounds}."
        )


def _require_updates(method: "MethodSettings", chosen: int, sites: int) -> None:
    if chosen < (needed := min(method.clusters or _FEWEST_TO_COMPARE, sites)):
        raise InputError(
            f"federation.participation chooses {chosen} of the {sites} sites a round, and "
            f"{method.name} needs the updates of {needed} to find its clusters. Raise it, or set "
            f"method.clusters to at most {chosen}."
        )


def _require_body(recipe: "SiteRecipe") -> None:
    if recipe.task.tune == "head" and recipe.task.is_pretrained:
        raise ValueError(
            f'method.name = "{recipe.method.name}" keeps the head at the site, so with task.tune '
            '= "head" nothing would be shared. Set task.tune = "lora".'
        )


def _is_papers_form(recipe: "SiteRecipe") -> bool:
    is_settled = recipe.is_record or "tiers" in recipe.method.model_fields_set
    return is_settled and not recipe.method.tiers


def _for_femam(recipe: "SiteRecipe") -> dict[str, float]:
    if _is_papers_form(recipe):
        return {}
    if recipe.privacy:
        return {"method.tiers": True, "method.noise_margin": NOISE_MARGIN}
    offers = recipe.task.traits.offers
    # A trained model has learnt the labels' shares, which would then count twice.
    has_prior = _has_one_label(recipe) and not recipe.task.start_from
    # A classifier's sites differ mostly in their labels' shares. A site's own text takes longer.
    own_text = {"method.personal_share": 0.5} if "responses" in offers else {}
    return {
        **own_text,
        "method.tiers": True,
        "method.patience": max(recipe.method.patience, 3),
        "method.plateau": 0.005,
        "method.label_prior": has_prior,
        "method.noise_margin": 2.0,
        **_for_untrained_images(recipe),
    }


def _for_untrained_images(recipe: "SiteRecipe") -> dict[str, float]:
    """Later levels start from the first one's features, which are best learnt from all rows."""
    if recipe.task.is_pretrained or recipe.task.kind != "image-classification":
        return {}
    settles = recipe.train.optimiser == "sgd" and recipe.train.schedule != "constant"
    found = {"method.global_share": 0.5} | ({"method.server_momentum": 0.7} if settles else {})
    is_declined = "discount" in recipe.method.model_fields_set and not recipe.method.discount
    if is_declined or not (settles and _has_one_label(recipe) and recipe.method.levels > 1):
        return found
    # The validation loss rises with overconfidence while the answers still improve.
    unstopped = {"method.patience": recipe.method.rounds}
    return found | unstopped | {"method.discount": 0.75, "method.personal_share": 0.3}


def _has_one_label(recipe: "SiteRecipe") -> bool:
    task = recipe.task.traits
    return "head" in task.offers and task.labelled and not recipe.task.multi_label


def _clusters(recipe: "SiteRecipe") -> str:
    return "finds its clusters in the sites' own updates"


def _femam_on_sums(recipe: "SiteRecipe") -> str | None:
    if recipe.method.levels <= 2 and recipe.method.tiers:
        return None
    return f"{_clusters(recipe)}, unless it has method.levels = 2 and method.tiers = true"


def _check_femam(recipe: "SiteRecipe") -> None:
    _require_rounds(recipe, stages=min(recipe.method.levels, 3))
    if recipe.method.server_momentum and _is_papers_form(recipe):
        raise ValueError(
            "method.server_momentum needs method.tiers: a cluster that is found anew in every "
            "round has no last move."
        )
    if recipe.method.label_prior and (recipe.privacy or not _has_one_label(recipe)):
        raise ValueError(
            "method.label_prior is for a classifier without [privacy] and with one label a row, "
            "since it rests on the exact number of rows with each label."
        )
    if recipe.method.discount and (recipe.privacy or not _has_one_label(recipe)):
        raise ValueError(
            "method.discount is for a classifier without [privacy] and with one label a row, "
            "since it calibrates the labels' chances on exact validation losses."
        )


def _in_stages(recipe: "SiteRecipe", role: "Role", fits: int = 0, checks: int = 0) -> Plan:
    opening = recipe.method.check_every > 1  # a check before a site goes on alone
    return Plan(extra_fits=fits, extra_checks=checks + opening)


_personalised = partial(built_in, role="personalised", fixed_basis=True)
_on_fedavg = partial(_personalised, "personalised:completed_at_sites")
_own_head = partial(
    _personalised, "personalised:own_head", needs="head", fits_head=False, check=_require_body
)

METHODS = {
    "femam": _personalised(
        "femam:run",
        "femam:ACTIONS",
        settings=FeMam,
        plan=lambda recipe, role: _in_stages(recipe, role, checks=recipe.method.levels - 1),
        discloses={
            "kept": "whether the site keeps a level, which follows from its validation loss"
        },
        staged=True,
        needs="levels",
        needs_validation=True,
        why_not_sampled=SAME_SITES,
        check=_check_femam,
        check_sites=_require_updates,
        chooses=_for_femam,
        why_not_summed=_femam_on_sums,
    ),
    "fedavg-tune": _personalised(
        "personalised:fedavg_tune",
        "personalised:FEDAVG_TUNE",
        settings=GlobalFirst,
        plan=_in_stages,
        staged=True,
        check=_require_rounds,
    ),
    "ditto": _on_fedavg(
        "personalised:DITTO", settings=Ditto, plan=lambda recipe, role: Plan(fits_per_round=2)
    ),
    "per-fedavg": _on_fedavg(
        "personalised:PER_FEDAVG",
        settings=PerFedAvg,
        plan=lambda recipe, role: Plan(most_steps=recipe.method.adapt_steps),
        why_not_private=TWO_GRADIENTS,
    ),
    "fedper": _own_head("personalised:FEDPER"),
    "fesem": _personalised(
        "personalised:fesem",
        "shared_model:FEDPROX",
        settings=Clusters,
        why_not_summed=_clusters,
        check_sites=_require_updates,
    ),
    "fedcam": _personalised(
        "personalised:fedcam",
        "personalised:FEDCAM",
        settings=FedCam,
        why_not_summed=_clusters,
        plan=lambda recipe, role: _in_stages(  # a second model in each round after the warm-up
            recipe, role, fits=recipe.method.rounds - global_rounds(recipe.method)
        ),
        staged=True,
        needs="levels",
        check=_require_rounds,
        check_sites=_require_updates,
    ),
    "pfedmoe": _own_head(
        "personalised:PFEDMOE",
        why_not_private="its two experts run through the same layers, whose per-example "
        "gradients could not be told apart",
    ),
}
