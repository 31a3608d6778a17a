"""What a site allows. It comes from the site's own file: no request can widen it."""

import re
from collections.abc import Container, Sequence

from client_app.gate.errors import SiteError
from client_app.gate.limits import require_within
from client_app.gate.site_file import SiteFile
from fedloom.messages import Failure, Instructions, Reply
from fedloom.recipe import TaskSettings
from fedloom.recipe.table import TABLE
from fedloom.recipe.task_kinds import NO_MODEL
from fedloom.runtime.extras import extras_at_site, require_extras
from fedloom.tensors import byte_size
from tasks.data.labels import name_key
from tasks.data.languages import is_registered_language
from tasks.data.rows.schema import column_key

_COMMIT = re.compile("[0-9a-f]{40}")
_REFUSALS = {
    "methods": Failure.METHOD_REFUSED,
    "tasks": Failure.TASK_REFUSED,
    "scores": Failure.SCORE_REFUSED,
}


class Policy:
    def __init__(self, site: SiteFile) -> None:
        self._site = site

    def admit(self, asked: Instructions) -> None:
        site, recipe = self._site, asked.recipe
        if asked.site != site.name:
            raise SiteError(Failure.OTHER_NAME, f"the coordinator knows this key as {asked.site!r}")
        self._require(recipe.method.name, site.allow.methods, Failure.METHOD_REFUSED)
        for kind, name in recipe.own_code():
            self._require(name, getattr(site.allow, kind), _REFUSALS[kind])
        recipe.load_own_code()  # only now, when every name has been found in the site's lists
        if recipe.method.traits.pools_rows and not site.is_simulated:
            raise SiteError(Failure.METHOD_REFUSED, recipe.method.name)
        if (offered := site.data.get(recipe.data.name)) is None:
            raise SiteError(Failure.NO_DATA_SET, f"{recipe.data.name!r} was asked for")
        if recipe.task.kind == TABLE:
            self._require_columns(asked, offered.table_columns)
        elif recipe.task.traits.labelled:
            for column in recipe.task.label_columns:  # or a job could count any column's values
                self._require(column, offered.label_columns, Failure.COLUMN_REFUSED)
        if subgroup := recipe.eval.subgroup:
            self._require(subgroup, offered.subgroups, Failure.SUBGROUP_REFUSED)
        if site.role not in recipe.method.traits.site_roles:
            raise SiteError(Failure.WEAK_SITE)
        for model in recipe.plan(site.role).models:
            self.require_model(model)
        if site.role == "strong" and recipe.task.model != NO_MODEL and recipe.task.kind != TABLE:
            self.require_model(recipe.task.model)
        # The hub's client would open any other text as the path of a branch.
        if not (site.is_simulated or _COMMIT.fullmatch(recipe.task.revision or "0" * 40)):
            raise SiteError(Failure.MODEL_REFUSED, "task.revision is not a commit")
        for name in recipe.eval.models:
            self.require_model(name)
        require_within(site.allow, recipe)
        if not (asked.masking or recipe.privacy or site.allow.plain_updates or site.is_simulated):
            raise SiteError(Failure.PLAIN_REFUSED)
        require_extras("This job", *extras_at_site(recipe))

    def needs_all(self, asked: Instructions) -> bool:
        """Of the job's sites in every sum: masks are then all that protects the site's values."""
        return bool(asked.masking and not (asked.recipe.privacy or self._site.allow.plain_updates))

    def require_task(self, task: TaskSettings) -> None:
        if task.is_own:
            self._require(task.kind, self._site.allow.tasks, Failure.TASK_REFUSED)

    def require_model(self, name: str) -> None:
        self._require(name, self._site.allow.models, Failure.MODEL_REFUSED)

    def language_name(self, tag: str) -> str:
        """That may leave with scores. If a file's columns have slipped, `lang` holds a record."""
        return tag if self._site.is_simulated or is_registered_language(tag) else "other"

    def subgroup_name(self, data: str, column: str, value: str) -> str:
        """That may leave with scores: a real site gives only those that its owner has listed."""
        if self._site.is_simulated:
            return str(value) or "other"
        listed = {name_key(name): name for name in self._site.data[data].subgroups[column]}
        return listed.get(name_key(value), "other")

    def release(self, reply: Reply) -> None:
        size = byte_size(reply.tensors) + len(reply.report.model_dump_json(exclude_none=True))
        if size > self._site.allow.max_reply_mb * 1e6:
            raise SiteError(Failure.REPLY_TOO_LARGE, f"{size:,} bytes")

    def _require_columns(self, asked: Instructions, offered: Sequence[str]) -> None:
        task, keys = asked.recipe.task, set(map(column_key, offered))
        for column in (*task.features, *task.outcome):
            self._require(column_key(column), keys, Failure.TABLE_REFUSED)
        is_unmasking = task.site_intercepts and asked.masking and not asked.recipe.privacy
        if is_unmasking and not self._site.allow.share_scores:
            raise SiteError(Failure.OWN_SUMS_REFUSED)

    def _require(self, name: str, allowed: Container[str], failure: Failure) -> None:
        """A simulated site's owner is the recipe's author, so it keeps no lists."""
        if name not in allowed and not self._site.is_simulated:
            raise SiteError(failure, f"{name!r} was asked for")
