"""A job whose sites are real: the coordinator knows their names and keys, and nothing else."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedloom.errors import InputError, suggestion
from fedloom.kits.keys import PublicKey
from fedloom.messages import ModelDigests
from fedloom.recipe import Hardware, Label, Recipe, SiteRecipe, public_name
from fedloom.report.wording import counted
from server_app.federation.coordinator_kit import CoordinatorKit
from server_app.rounds.lifecycle import OpenJob, open_job
from server_app.rounds.progress import Watcher
from server_app.transport.receipts import HeldReceipts
from server_app.transport.superlink import SuperLinkTransport
from tasks.base import Task
from tasks.models.hub import ModelFiles


def open_federated_job(
    recipe: Recipe, kit: CoordinatorKit, out: Path, resume: bool, watcher: Watcher
) -> AbstractContextManager[OpenJob]:
    recipe = recipe.without_simulation()
    return open_job(
        recipe,
        out,
        resume,
        watcher,
        lambda saved: RealFederation(recipe, kit, saved.sites if saved else None),
    )


class RealFederation:
    """A job keeps the sites that it began with, whoever joins or leaves the federation."""

    def __init__(self, recipe: Recipe, kit: CoordinatorKit, saved_sites: list[str] | None) -> None:
        if recipe.method.traits.pools_rows:
            raise InputError(
                f"method.name: {recipe.method.name} pools the sites' rows, so it runs only in "
                "simulation."
            )
        self._kit = kit
        self.hardware: Hardware = kit
        self._rejoin_seconds = recipe.federation.rejoin_seconds
        self._keys = kit.roster().site_keys()
        self.sites = saved_sites or _chosen_sites(recipe, list(self._keys))
        self.warnings: list[str] = []
        self.model_folders: Mapping[str, Path] = {
            name: kit.model_folders[public_name(name)]
            for name in recipe.model_names()
            if public_name(name) in kit.model_folders
        }

    def describe(self) -> str:
        return counted(len(self.sites), "site")

    def partition(self) -> dict[str, Any]:
        return {"fingerprint": "held by the sites", "sites": {site: {} for site in self.sites}}

    def label_set(self) -> list[Label]:
        raise InputError(
            "task.labels: a job on real sites must list its labels, as in --set task.labels=a,b. "
            "The sites do not say which ones they hold."
        )

    def real_rows(self) -> None:
        """They stay where they are."""

    def check(self, task: Task) -> None:
        task.check(languages=())

    def set_up(self, job: str, out: Path) -> None:
        """The sites' owners have done all but this. No job's name starts with a dot."""
        self._receipts = HeldReceipts(out.parent / ".receipts")

    def told(self, recipe: Recipe) -> SiteRecipe:
        return recipe.as_told_to_real_sites()

    def digests(self, models: Mapping[str, ModelFiles]) -> dict[str, ModelDigests]:
        return {site: files.digests() for site, files in models.items()}

    def transport(self, grid: Grid) -> SuperLinkTransport:
        return SuperLinkTransport(grid, self._site_keys, self._rejoin_seconds, self._receipts)

    def collect(self, job: str, sites: Sequence[str], target: Path) -> None:
        """They stay where they are."""

    def _site_keys(self) -> Mapping[str, PublicKey]:
        with suppress(InputError):  # a new roster is being copied in
            self._keys = self._kit.roster().site_keys()
        return self._keys


def _chosen_sites(recipe: Recipe, members: list[str]) -> list[str]:
    if not members:
        raise InputError("The federation has no sites. Add them and run `fedloom provision` again.")
    sites = sorted(set(recipe.federation.sites or members))
    for key, named, known in (
        ("federation.sites", sites, members),
        *((key, named, sites) for key, named in recipe.named_sites().items()),
    ):
        for site in named:
            if site not in known:
                raise InputError(f"{key}: there is no site {site!r}. {suggestion(site, known)}")
    return sites
