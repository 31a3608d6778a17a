"""The tasks that a recipe can name, listed by module so that checking a recipe imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe

Ability = Literal["weights", "levels", "head", "codes", "prompts"]

ABILITIES: dict[Ability, str] = {
    "weights": "weights to train",
    "levels": "models that can be added up",
    "head": "a classifier with a last layer of its own",
    "codes": "text that is generated for a control code",
    "prompts": "a frozen model that takes soft prompts",
}


@dataclass(frozen=True)
class TaskKind:
    source: str  # module:Class
    offers: tuple[Ability, ...]
    labelled: bool = False  # needs task.labels
    scores: tuple[str, ...] = ()  # besides loss, and whatever the recipe says
    why_not_private: str | None = None


def _classifier(source: str) -> TaskKind:
    return TaskKind(source, ("weights", "levels", "head"), labelled=True, scores=("accuracy",))


TASKS = {
    "instruction": TaskKind("tasks.instruction.task:InstructionTask", ("weights", "levels")),
    "text-generation": TaskKind(
        "tasks.synthesis.task:TextGenerationTask", ("weights", "codes"), labelled=True
    ),
    "text-classification": _classifier("tasks.classification.text:TextClassification"),
    "image-classification": _classifier("tasks.classification.images:image_classifier"),
    "vision-language": TaskKind(
        "tasks.vision_language.task:VisionLanguageTask",
        ("weights", "prompts"),
        labelled=True,
        scores=("accuracy",),
        why_not_private="each row's own gradient would take a pass through the text tower",
    ),
}

# Models that are built from code, and have no files. A task of one's own may need none at all.
NO_MODEL = "none"
UNTRAINED_MODELS = ("cnn", "resnet18", "resnet18-bn", NO_MODEL)


def task_kind(kind: str) -> TaskKind:
    """Any other kind is the import path of a classifier of one's own."""
    return TASKS.get(kind) or _classifier(kind)


GLOBAL, LOCAL, MIX = "global", "local", "mix"  # the names of a vision-language task's weights

# A real site never says which labels it holds, so those of the built-in data are known here.
BUILT_IN_LABELS = {
    "builtin:digits": [str(digit) for digit in range(10)],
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
    task = recipe.task
    if recipe.lora.site_ranks and "accuracy" in task.traits.scores:
        raise ValueError("lora.site_ranks is for causal language models, not for classifiers.")
    if recipe.data.shots and not task.traits.labelled:
        raise ValueError("data.shots counts rows by label, and this task has no labels.")
    if recipe.privacy and (reason := task.traits.why_not_private):
        raise ValueError(f'task.kind = "{task.kind}" cannot be private: {reason}.')
