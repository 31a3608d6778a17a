"""The recipe: every setting of a job, validated before anything starts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator, model_validator

from fedloom.errors import InputError
from fedloom.methods.base import Plan
from fedloom.methods.catalog import METHODS, check_method
from fedloom.methods.head import with_head_stage
from fedloom.methods.tables import NEWTON, with_survey
from fedloom.recipe.data import DataSettings, PartitionSettings, SiteData
from fedloom.recipe.evaluation import EvalSettings, check_scores
from fedloom.recipe.hardware import Hardware, Precision
from fedloom.recipe.method import (
    DEFAULT_MICRO_BATCH_TOKENS,
    LoraSettings,
    MethodSettings,
    SynthesisSettings,
    TrainSettings,
)
from fedloom.recipe.own_code import OWN_CODE_KEYS, as_installed, import_own, is_import_path
from fedloom.recipe.sites import (
    Delta,
    FederationSettings,
    PrivacySettings,
    PublicSplits,
    Role,
    SimulationSettings,
)
from fedloom.recipe.table import MLP, TABLE, for_real_sites
from fedloom.recipe.task import Label, PromptSettings, PromptTemplate, TaskSettings
from fedloom.recipe.task_kinds import BUILT_IN_LABELS, NO_MODEL, check_task
from fedloom.recipe.values import Section, Text

__all__ = [
    "DEFAULT_MICRO_BATCH_TOKENS",
    "MODEL_KEYS",
    "Delta",
    "FederationSettings",
    "Hardware",
    "Label",
    "LoraSettings",
    "MethodSettings",
    "Precision",
    "PromptSettings",
    "PromptTemplate",
    "PublicSplits",
    "Recipe",
    "Role",
    "Section",
    "SimulationSettings",
    "SiteData",
    "SiteRecipe",
    "SynthesisSettings",
    "TaskSettings",
    "Text",
    "TrainSettings",
    "public_name",
]

MODEL_KEYS = (
    ("task", "model"),
    ("synthesis", "embedder"),
    ("eval", "bertscore_model"),
    ("eval", "classifier"),
    ("eval", "tagger"),
)


def public_name(model: str) -> str:
    """A site opens no path of the coordinator's choosing, so a folder goes by its last part."""
    return Path(model).name if Path(model).is_absolute() else model


def _with_default(tables: dict[str, Any], name: str, /, **keys: Any) -> dict[str, Any]:
    table = tables.get(name, {})
    return tables | {name: keys | table} if isinstance(table, dict) else tables


class SiteRecipe(Section):
    """The part of a recipe that sites are sent."""

    seed: int = 0
    """Decides splits, partitions, the starting adapter, batches and dropout. In a private job, only
    the starting adapter and which public rows are scored."""
    task: TaskSettings
    data: SiteData = SiteData()
    method: MethodSettings = MethodSettings()
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()
    synthesis: SynthesisSettings = SynthesisSettings()
    prompt: PromptSettings = PromptSettings()
    eval: EvalSettings = EvalSettings()
    privacy: PrivacySettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_rule_suits_method(cls, table: Any) -> Any:
        match table:
            case {"lora": {"merge": _}}:
                pass
            # A method of one's own may well compare weights across rounds.
            case {"method": {"name": str(n)}} if n not in METHODS or METHODS[n].fixed_basis:
                if isinstance(lora := table.get("lora", {}), dict):
                    return table | {"lora": lora | {"merge": "frozen-a"}}
        return table

    @model_validator(mode="before")
    @classmethod
    def _model_and_method_suit_each_other(cls, table: Any) -> Any:
        match table:
            case {"method": {"name": str()}}:
                pass
            case {"task": {"kind": kind} as task} if kind == TABLE and task.get("model") != MLP:
                table = _with_default(table, "method", name=NEWTON)
        match table:
            case {"method": {"name": name}} if name == NEWTON:  # which has no use for such rows
                return _with_default(table, "data", validation_share=0.0)
            case {"method": {"name": str(name)}, "task": dict(task)} if name in METHODS:
                if not METHODS[name].uses_model:
                    return table | {"task": task | {"model": NO_MODEL}}
        return table

    @field_validator("privacy", mode="before")
    @classmethod
    def _can_be_switched_off(cls, table: Any) -> Any:
        return None if table is False else table

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.own_code():
            self._check()
        return self

    def own_code(self) -> list[tuple[str, str]]:
        """Each import path, after its kind in `OWN_CODE_KEYS`."""
        found = []
        for kind, (table, key) in OWN_CODE_KEYS.items():
            value = getattr(getattr(self, table), key)
            names = [value] if isinstance(value, str) else value
            found += [(kind, name) for name in names if is_import_path(name)]
        return found

    def load_own_code(self) -> Self:
        """The second phase of validation, for a process that will run the recipe and trusts it."""
        for kind, name in self.own_code():
            import_own(".".join(OWN_CODE_KEYS[kind]), name)
        try:
            self._check()
        except ValueError as error:
            raise InputError(f"The recipe is not valid:\n  {error}") from None
        return self

    def _check(self) -> None:
        """All that depends on what the task, the scores and the method declare."""
        check_method(self)
        check_task(self)
        check_scores(self)

    @model_validator(mode="after")
    def _suits_privacy(self) -> Self:
        if self.privacy is None:
            return self
        if self.data.max_train_rows or self.data.shots:
            raise ValueError(
                "data.max_train_rows and data.shots cannot be used with [privacy]: one row could "
                "displace another. Lower privacy.sample_rate instead, to train on fewer rows."
            )
        if (epochs := self.train.epochs) and (
            self.privacy.sample_rate or epochs > self.train.steps
        ):
            raise ValueError(
                "With [privacy], train.epochs makes the sample rate epochs / steps. Leave out "
                "privacy.sample_rate, and keep train.steps at least as large as train.epochs."
            )
        if self.lora.dropout:
            raise ValueError("lora.dropout must be 0 with [privacy]: DP-SGD runs without dropout.")
        return self

    @property
    def is_record(self) -> bool:
        """Of a job. A key that it lacks is newer than the job, and must stay "as before"."""
        return "versions" in self.model_fields_set

    def plan(self, role: Role = "strong") -> Plan:
        plan = self.method.traits.plan(self, role)
        if self.method.traits.only_scores:
            return plan
        return with_survey(with_head_stage(plan, self), self)

    def at_revision(self, revision: str | None) -> Self:
        return self.with_task(revision=revision)

    def with_labels(self, labels: Sequence[Label]) -> Self:
        return self.with_task(labels=[one[0] if len(one) == 1 else list(one) for one in labels])

    def with_model_names(self, rename: Callable[[str], str]) -> Self:
        tables = self.model_dump()
        for table, key in MODEL_KEYS:
            tables[table][key] = tables[table][key] and rename(tables[table][key])
        tables["task"]["site_models"] = {s: rename(m) for s, m in self.task.site_models.items()}
        return self.model_validate(tables)

    def model_names(self) -> list[str]:
        names = [getattr(getattr(self, table), key) for table, key in MODEL_KEYS]
        return [*filter(None, names), *self.task.site_models.values()]

    def for_site(self, site: str, place: int) -> Self:
        """With the site's own model and prompt length. `place` is its number among the sites."""
        lengths = self.prompt.local_length
        length = self.prompt.site_lengths.get(site, lengths[place % len(lengths)])
        prompt = self.prompt.model_copy(update={"local_length": [length], "site_lengths": {}})
        own = self.model_copy(update={"prompt": prompt}).with_task(site_models={})
        if model := self.task.site_models.get(site):
            return own.with_task(model=model, revision=None)
        return own

    def named_sites(self) -> dict[str, list[str]]:
        """The sites that keys of the recipe speak of."""
        return {
            "lora.site_ranks": list(self.lora.site_ranks),
            "prompt.site_lengths": list(self.prompt.site_lengths),
            "task.site_models": list(self.task.site_models),
        }

    def with_task(self, **changes: Any) -> Self:
        return self.model_copy(update={"task": self.task.model_copy(update=changes)})


class Recipe(SiteRecipe):
    data: DataSettings = DataSettings()
    partition: PartitionSettings = PartitionSettings()
    federation: FederationSettings = FederationSettings()
    simulation: SimulationSettings = SimulationSettings()
    versions: dict[str, str] = {}
    """Written into an output folder's `recipe.toml`. A recipe that has it is a record, for which
    nothing [is chosen](reference/defaults.md)."""

    def _check(self) -> None:
        super()._check()
        traits, named = self.method.traits, f'method.name = "{self.method.name}"'
        if self.samples_sites and (reason := traits.why_not_sampled):
            raise ValueError(f"{named} needs federation.participation = 1: {reason}.")
        if self.samples_sites and self.eval.keep_best:
            raise ValueError(
                "eval.keep_best needs federation.participation = 1, to compare the same sites."
            )
        if self.federation.test_only and not traits.ends_with_one_model:
            raise ValueError(f"federation.test_only: {named} leaves such a site no model to score.")
        if self.federation.test_only and self.task.site_intercepts:
            raise ValueError("federation.test_only: such a site would have no intercept to score.")
        is_new = self.task.traits.labelled or self.task.kind == TABLE  # unless it is given
        if traits.only_scores and is_new and not self.task.start_from:
            raise ValueError(f"{named} needs task.start_from, the model that is to be scored.")
        held_out = self.data.validation_share + (0 if self.data.test_path else self.data.test_share)
        if held_out > 1 or (held_out == 1 and not traits.only_scores):
            raise ValueError("data: validation_share and test_share leave no rows to train on")
        if self.federation.wire != "float32" and not traits.uploads_weights:
            raise ValueError(
                f'{named} needs federation.wire = "float32", unless it declares uploads_weights: '
                "rounding takes every upload for new weights, and would spoil a gradient or a "
                "difference."
            )

    def named_sites(self) -> dict[str, list[str]]:
        return super().named_sites() | {"federation.test_only": self.federation.test_only}

    def stated(self) -> dict[str, Any]:
        """For another process, which must still be able to tell what was left out."""
        return self.model_dump(exclude_unset=True)

    @property
    def samples_sites(self) -> bool:
        """Where nothing is shared, there is no reason to let a site sit a round out."""
        shares = self.method.traits.role not in ("alone", "pooled")
        return self.federation.participation < 1 and shares

    def for_sites(self) -> SiteRecipe:
        parts = {name: getattr(self, name) for name in SiteRecipe.model_fields}
        data = SiteData(**self.data.model_dump(include=set(SiteData.model_fields)))
        task = self.task.model_copy(update={"start_from": None})  # sites are sent its weights
        return SiteRecipe.model_validate(parts | {"data": data, "task": task})

    def as_told_to_real_sites(self) -> SiteRecipe:
        return self.for_sites().with_model_names(public_name)

    def without_simulation(self) -> "Recipe":
        """For a real federation, where the sites hold the rows."""
        told = self.for_sites()
        if told.task.traits.labelled and not told.task.labels and self.data.path in BUILT_IN_LABELS:
            told = told.with_labels([(label,) for label in BUILT_IN_LABELS[self.data.path]])
        if told.task.kind == TABLE and not self.task.start_from:
            told = told.with_task(**for_real_sites(told.task, self.data.path))
        tables = told.model_dump(exclude_unset=True)
        for table, key in OWN_CODE_KEYS.values():
            value = getattr(getattr(told, table), key)
            is_one = isinstance(value, str)
            tables[table][key] = as_installed(value) if is_one else list(map(as_installed, value))
        del tables["task"]["start_from"]  # an older coordinator refuses the key, even as null
        if self.task.start_from:
            tables["task"]["start_from"] = self.task.start_from
        if "learning_rate" in tables["train"] and self.train.schedule == "constant":
            tables["train"].pop("schedule", None)  # likewise, and beside a rate none is chosen
        own = self.model_dump(include={"federation", "versions"}, exclude_unset=True)
        return Recipe.model_validate(tables | own)
