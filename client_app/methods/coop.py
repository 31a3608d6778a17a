"""CoOp (Zhou et al., 2022) at the site: training alone, on a prompt of the site's own length.

No weights leave the site.
"""

from dataclasses import replace
from typing import cast

from client_app.methods import Action, local
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.recipe.seeds import derive_seed
from fedloom.recipe.task_kinds import LOCAL
from fedloom.tensors import Tensors
from tasks.vision_language.task import VisionLanguageTask


def own_prompt(site: Site) -> Tensors:
    """The site's local prompt before any training."""
    [length] = site.recipe.prompt.local_length  # each site is told its own
    seed = derive_seed(site.recipe.seed, site.name, "local prompt")
    return {LOCAL: cast(VisionLanguageTask, site.task).new_prompt(length, seed)}


def _on_own_prompt(action: Action) -> Action:
    def run(site: Site, request: Request) -> Answer:
        return action(site, replace(request, tensors=own_prompt(site)))

    return run


ACTIONS = local.ACTIONS | {n: _on_own_prompt(local.ACTIONS[n]) for n in ("train", "check", "keep")}
