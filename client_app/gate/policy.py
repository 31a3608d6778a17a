"""What a site allows. It belongs to the site: no request can widen it."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Self

from client_app.gate.errors import SiteError
from client_app.gate.limits import require_within
from client_app.gate.site_file import Limits, SiteFile
from fedloom.messages import Failure, Instructions, Reply
from fedloom.recipe import Role, TaskSettings
from fedloom.recipe.task_kinds import NO_MODEL
from fedloom.runtime.extras import extras_at_site, require_extras
from fedloom.tensors import byte_size

_COMMIT = re.compile("[0-9a-f]{40}")
_REFUSALS = {
    "methods": Failure.METHOD_REFUSED,
    "tasks": Failure.TASK_REFUSED,
    "scores": Failure.SCORE_REFUSED,
}


@dataclass(frozen=True)
class Policy:
    """None allows anything."""

    name: str | None = None
    methods: frozenset[str] | None = None  # those of the user's own are code to import
    models: frozenset[str] | None = None
    tasks: frozenset[str] | None = None  # of the user's own, which are code to import
    scores: frozenset[str] | None = None  # likewise
    data_sets: Mapping[str, frozenset[str]] | None = None  # each with its columns of labels
    subgroups: Mapping[str, frozenset[str]] | None = None  # columns, by data set
    max_reply_bytes: int | None = None
    limits: Limits | None = None
    # An error's text may quote a record, and pooled rows are other sites' records.
    simulated: bool = False

    @classmethod
    def of_site(cls, site: SiteFile) -> Self:
        return cls(
            name=site.name,
            methods=frozenset(site.allow.methods),
            models=frozenset(site.allow.models),
            tasks=frozenset(site.allow.tasks),
            scores=frozenset(site.allow.scores),
            data_sets={name: frozenset(files.label_columns) for name, files in site.data.items()},
            subgroups={name: frozenset(files.subgroups) for name, files in site.data.items()},
            max_reply_bytes=int(site.allow.max_reply_mb * 1e6),
            limits=site.allow,
        )

    def admit(self, asked: Instructions, role: Role) -> None:
        recipe = asked.recipe
        if self.name not in (None, asked.site):
            raise SiteError(Failure.OTHER_NAME, f"the coordinator knows this key as {asked.site!r}")
        _require(recipe.method.name, self.methods, Failure.METHOD_REFUSED)
        for kind, name in recipe.own_code():
            _require(name, getattr(self, kind), _REFUSALS[kind])
        recipe.load_own_code()  # only now, when every name has been found in the site's lists
        if recipe.method.traits.pools_rows and not self.simulated:
            raise SiteError(Failure.METHOD_REFUSED, recipe.method.name)
        _require(recipe.data.name, self.data_sets, Failure.NO_DATA_SET)
        if self.data_sets is not None and recipe.task.traits.labelled:
            for column in recipe.task.label_columns:  # or a job could count any column's values
                _require(column, self.data_sets[recipe.data.name], Failure.COLUMN_REFUSED)
        if self.subgroups is not None and (subgroup := recipe.eval.subgroup):
            _require(subgroup, self.subgroups[recipe.data.name], Failure.SUBGROUP_REFUSED)
        if role == "weak" and not recipe.method.traits.votes:
            raise SiteError(Failure.WEAK_SITE)
        if recipe.method.traits.votes and recipe.synthesis.votes_as(role):
            self.require_model(recipe.synthesis.embedder)
        if role == "strong" and recipe.task.model != NO_MODEL:
            self.require_model(recipe.task.model)
        # The hub's client would open any other text as the path of a branch.
        if not (self.simulated or _COMMIT.fullmatch(recipe.task.revision or "0" * 40)):
            raise SiteError(Failure.MODEL_REFUSED, "task.revision is not a commit")
        if "bertscore" in recipe.eval.metrics:
            self.require_model(recipe.eval.bertscore_model)
        if self.limits:
            require_within(self.limits, recipe)
        require_extras("This job", *extras_at_site(recipe))

    def require_task(self, task: TaskSettings) -> None:
        if task.is_own:
            _require(task.kind, self.tasks, Failure.TASK_REFUSED)

    def require_model(self, name: str) -> None:
        _require(name, self.models, Failure.MODEL_REFUSED)

    def release(self, reply: Reply) -> None:
        size = byte_size(reply.tensors) + len(reply.report.model_dump_json(exclude_none=True))
        if self.max_reply_bytes is not None and size > self.max_reply_bytes:
            raise SiteError(Failure.REPLY_TOO_LARGE, f"{size:,} bytes")


def _require(name: str, allowed: Container[str] | None, failure: Failure) -> None:
    if allowed is not None and name not in allowed:
        raise SiteError(failure, f"{name!r} was asked for")
