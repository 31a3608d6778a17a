"""The tasks that a recipe can name, declared here so that checking a recipe imports no torch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from fedloom.errors import InputError, suggestion
from fedloom.recipe.own_code import imported, is_imported
from fedloom.recipe.table import MLP, REGRESSIONS, TABLE, check_table, family_of
from fedloom.recipe.values import Section
from fedloom.scores import ACCURACY, REWARD_ACCURACY, Score
from fedloom.scores.clinical import ENTITY_F1, MICRO_F1
from fedloom.scores.tables import C_INDEX, MAE, UNEXPLAINED

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe, TaskSettings

Ability = Literal["weights", "levels", "head", "responses", "codes", "prompts", "likelihood"]

ABILITIES: dict[Ability, str] = {
    "weights": "weights to train",
    "levels": "models that can be added up",
    "head": "a model with a last layer of its own",
    "responses": "text that is generated for an instruction",
    "codes": "text that is generated for a control code",
    "prompts": "a frozen model that takes soft prompts",
    "likelihood": "a table with an outcome",
}


@dataclass(frozen=True)
class TaskKind:
    source: str  # module:Class
    offers: tuple[Ability, ...]
    labelled: bool = False  # needs task.labels
    scores: tuple[Score, ...] = ()  # besides loss, and whatever the recipe says
    settings: type[Section] = Section  # its own keys of [task]
    keys: tuple[str, ...] = ()  # shared keys that are an error with a task which does not list them
    networks: tuple[str, ...] = ()  # values of task.model that it builds from code, without files
    uses_lora: bool = False  # on a pretrained model
    classifies: bool = False  # gives each label's probability, and so has the clinical scores


_causal = partial(TaskKind, keys=("lora.site_ranks",), uses_lora=True)
_classifier = partial(
    TaskKind,
    offers=("weights", "levels", "head"),
    labelled=True,
    scores=(ACCURACY,),
    classifies=True,
)

NO_MODEL = "none"
TABLE_KEYS = ("outcome", "features", "categories", "dates", "scales")  # that its weights rest on

TASKS = {
    "instruction": _causal(
        "tasks.instruction.task:InstructionTask", ("weights", "levels", "responses")
    ),
    "text-generation": _causal(
        "tasks.synthesis.task:TextGenerationTask", ("weights", "codes"), labelled=True
    ),
    "text-classification": _classifier(
        "tasks.classification.text:text_classifier",
        keys=("task.tune", "task.pooling", "task.multi_label"),
        uses_lora=True,
    ),
    "image-classification": _classifier(
        "tasks.classification.images:image_classifier",
        keys=("task.tune", "task.multi_label", "train.augment"),
        networks=("cnn", "resnet18", "resnet18-bn"),
        uses_lora=True,
    ),
    "token-classification": TaskKind(
        "tasks.entities.task:TokenClassification",
        ("weights",),
        labelled=True,
        scores=(ENTITY_F1,),
        uses_lora=True,
    ),
    "preference": _causal(
        "tasks.preference.task:PreferenceTask",
        ("weights",),
        scores=(REWARD_ACCURACY,),
        keys=("lora.site_ranks", "task.beta"),
    ),
    "vision-language": _classifier(
        "tasks.vision_language.task:VisionLanguageTask",
        offers=("weights", "prompts"),
        keys=("task.site_models",),
    ),
    TABLE: TaskKind(
        "tasks.tables.outcomes:table_task",
        ("weights", "levels", "head", "likelihood"),
        scores=(UNEXPLAINED, MAE),
        keys=tuple(f"task.{key}" for key in (*TABLE_KEYS, "ranges", "ridge", "site_intercepts")),
        networks=(NO_MODEL, *REGRESSIONS, MLP),
    ),
}
_BY_FAMILY = {
    "number": TASKS[TABLE],
    "classes": replace(TASKS[TABLE], labelled=True, scores=(ACCURACY,), classifies=True),
    "survival": replace(TASKS[TABLE], scores=(C_INDEX,)),
}

UNTRAINED_MODELS = {NO_MODEL}.union(*(kind.networks for kind in TASKS.values()))


def task_kind(table: "TaskSettings") -> TaskKind:
    if table.kind == TABLE:
        return _BY_FAMILY[family_of(table)]
    if table.kind in TASKS:
        kind = TASKS[table.kind]
        return replace(kind, scores=(MICRO_F1,)) if table.multi_label else kind
    if not is_imported(table.kind):  # a reader of a job's folder knows only what the recipe shows
        return TaskKind(table.kind, (), labelled=bool(table.labels))
    declared: TaskKind = own_task(table.kind).declaration(table)
    return declared


def own_task(kind: str) -> Any:
    """The class of one's own that has been imported under this name."""
    found, name = imported(kind), kind.rpartition(":")[2]
    if not (isinstance(found, type) and hasattr(found, "declaration")):
        raise InputError(f"task.kind: {name} must be a subclass of fedloom_api.extensions.Task.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"task.kind: {name} must define {' and '.join(missing)}.")
    return found


GLOBAL, LOCAL, MIX = "global", "local", "mix"  # the names of a vision-language task's weights

# A real site never says which labels it holds, so those of the built-in data are known here.
BUILT_IN_LABELS = {
    "builtin:digits": [str(digit) for digit in range(10)],
    "builtin:entities": ["Date", "Disease", "Place"],
    "builtin:icd10": [
        "blood vessels and heart",
        "digestion",
        "eye",
        "infection",
        "mind and behaviour",
        "muscles and bones",
        "pregnancy",
        "tumours",
    ],
}


def check_task(recipe: "SiteRecipe") -> None:
    """Raises ValueError if the recipe's other tables do not suit its task."""
    task, traits = recipe.task, recipe.task.traits
    task.own_settings(traits.settings)
    _check_model(recipe)
    for key in sorted({key for kind in TASKS.values() for key in kind.keys} - set(traits.keys)):
        table, name = getattr(recipe, key.partition(".")[0]), key.partition(".")[2]
        if getattr(table, name) != type(table).model_fields[name].default:
            suited = " and ".join(kind for kind, other in TASKS.items() if key in other.keys)
            raise ValueError(f'{key} is for {suited} only, and task.kind is "{task.kind}".')
    if recipe.data.shots and not traits.labelled:
        raise ValueError("data.shots counts rows by label, and this task has no labels.")
    if task.kind == TABLE:
        _check_table(recipe)
    _check_named_labels(task)
    _check_augmentation(recipe)
    fits_a_head = "head" in traits.offers and task.is_pretrained
    fits_a_head |= recipe.method.traits.needs == "prompts"
    if (recipe.train.standardise or recipe.train.head_rounds) and not fits_a_head:
        raise ValueError(
            "train.standardise and train.head_rounds are for a classifier on a pretrained model."
        )
    if recipe.train.standardise and not recipe.method.traits.fits_head:
        raise ValueError(
            "train.standardise makes a shared head from plain means, which "
            f"{recipe.method.name} does not allow. Leave it out."
        )
    is_settled = "standardise" in recipe.train.model_fields_set or recipe.is_record
    if recipe.train.head_rounds and is_settled and not recipe.train.standardise:
        raise ValueError("train.head_rounds needs train.standardise, on which its rate relies.")


def _check_model(recipe: "SiteRecipe") -> None:
    task, networks = recipe.task, recipe.task.traits.networks
    if task.is_own or task.model in networks or not recipe.method.traits.uses_model:
        return
    if task.kind == TABLE:
        hint = suggestion(task.model, networks[1:])
        raise ValueError(f"task.model: a table has no model {task.model!r}. {hint}")
    if not task.is_pretrained:
        built = "".join(f" or {name}" for name in networks)
        raise ValueError(
            f'task: kind "{task.kind}" needs a pretrained model{built}, not "{task.model}"'
        )


def _check_table(recipe: "SiteRecipe") -> None:
    task, method = recipe.task, recipe.method.traits
    check_table(task, recipe.is_record)
    if (task.ridge or task.site_intercepts) and method.needs != "likelihood":
        raise ValueError('task.ridge and task.site_intercepts are for method.name = "newton".')
    if task.model == "cox" and not (method.only_sums or method.only_scores):
        raise ValueError(f'{recipe.method.name} cannot fit a Cox model. Set task.model = "mlp".')
    if task.site_intercepts and task.outcome[1:]:
        raise ValueError("task.site_intercepts: a Cox model is stratified by site already.")
    if recipe.eval.subgroup and task.outcome[1:]:
        raise ValueError("eval.subgroup cannot divide the c_index, which is a score of pairs.")


def _check_named_labels(task: "TaskSettings") -> None:
    """A simulation's labels may not have been read yet. It is checked again once they are."""
    named = {
        "positive": [task.positive] if task.positive else [],
        "label_weights": task.label_weights,
    }
    for key, names in named.items():
        if names and not (task.traits.classifies or _may_classify(task)):
            raise ValueError(f'task.{key} is for a classifier, and task.kind is "{task.kind}".')
        for name in set(names).difference(task.label_names) if task.labels else ():
            hint = suggestion(name, task.label_names)
            raise ValueError(f"task.{key}: there is no label {name!r}. {hint}")
    if task.positive and task.labels and task.positive_number is None:
        raise ValueError("task.positive chooses between two labels, of which a row has one.")


def _may_classify(task: "TaskSettings") -> bool:
    """A table's outcome may turn out to hold classes."""
    return task.kind == TABLE and task.model in (NO_MODEL, MLP) and not task.features


def _check_augmentation(recipe: "SiteRecipe") -> None:
    if recipe.train.augment and recipe.privacy:
        raise ValueError("train.augment cannot be private: DP-SGD runs without random layers.")
    if recipe.train.augment and recipe.task.tune == "head" and recipe.task.is_pretrained:
        raise ValueError(
            'train.augment changes the images at every step, but with task.tune = "head" each is '
            "read only once. Choose a model with attention, or one that is trained from scratch."
        )
