"""SDFed (arXiv 2602.08590) at the site: train the global prompt G and a local one L together.

The loss is the cross-entropy of each, plus two terms on the labels' text features. Stretch draws
those of L towards those of L without G's dominant directions, and separate keeps them a margin
away from those of G. The site predicts with L alone, unless `prompt.mix_global` is set.

Leaves the site: G. Departure: the projector is found once a round and has no gradient.

That is the paper's form. By default a site trains G alone and then the shared head, and what is its
own is how often it meets each label.

CoOp (Zhou et al., 2022) trains L alone, and no weights leave the site.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from client_app.methods import Action, local, steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule
from fedloom.messages import Request
from fedloom.recipe import PromptSettings
from fedloom.recipe.seeds import derive_seed
from fedloom.recipe.task_kinds import GLOBAL, LOCAL, MIX
from fedloom.tensors import Tensors
from tasks.vision_language.task import VisionLanguageTask

_MIXES = (0.0, 0.25, 0.5, 0.75, 1.0)
_PRIOR_WEIGHT, _PRIOR_FLOOR = 0.5, 0.1


def projector(shared: Tensor, settings: PromptSettings) -> Tensor:
    """Onto all but G's strongest directions or, as the authors have it, onto its other ones."""
    directions = torch.linalg.svd(shared, full_matrices=False).Vh
    if settings.projector == "row-space":
        weak: Tensor = directions[settings.dominant :]
        return weak.T @ weak
    strong: Tensor = directions[: settings.dominant]
    return torch.eye(shared.shape[1]) - strong.T @ strong


def separation(own: Tensor, shared: Tensor, margin: float) -> Tensor:
    # The norm's gradient is zero, and so finite, where the features coincide.
    distances: Tensor = torch.linalg.vector_norm(own - shared, dim=-1)
    return (margin - distances).relu().mean()


def train(site: Site, request: Request) -> Answer:
    if site.recipe.train.standardise:
        return steps.train_from_global(site, request)
    settings, task = site.recipe.prompt, cast(VisionLanguageTask, site.task)
    refine = projector(request.tensors[GLOBAL], settings) if settings.stretch else None

    def losses(trained: Tensors, examples: Sequence[Any]) -> Tensor:
        prompts = [trained[GLOBAL], trained[LOCAL]]
        if refine is not None:
            prompts.append(trained[LOCAL] @ refine.to(trained[LOCAL].device))
        shared, own, *refined = task.label_features(prompts)
        terms = settings.separate * separation(own, shared, settings.margin)
        if refined:
            terms = terms + settings.stretch * (own - refined[0]).square().mean()
        return task.losses_with(own, examples) + task.losses_with(shared, examples) + terms

    kept = site.state.tensors
    if "private" not in kept and site.can_train:  # a site with nothing to train on predicts with G
        kept["private"] = _own_prompt(site)
    prompts = steps.received(site, request)
    if request.instructions.options["check"]:
        site.check(prompts)
    if not site.can_train:
        return Answer("abstained")
    fit = site.fit(prompts, prompts, StepRule(losses=losses), moments=kept.get("moments"))
    kept["private"] = {LOCAL: fit.weights[LOCAL]}
    # L is never replaced by an average, so its optimiser goes on as it would at a site alone.
    kept["moments"] = {n: m for n, m in fit.moments.items() if n.startswith(f"{LOCAL}/")}
    return Answer(upload={GLOBAL: fit.weights[GLOBAL]})


def _predictor(site: Site, request: Request) -> Tensors:
    prompts = steps.received(site, request)
    if site.recipe.train.standardise:
        return (
            _with_own_prior(site, prompts) if request.instructions.options.get("keep") else prompts
        )
    if not (site.recipe.prompt.mix_global and request.instructions.options.get("keep")):
        return prompts
    if LOCAL not in prompts:  # the site never trained
        return prompts
    mixes = [prompts | {MIX: torch.tensor(mix)} for mix in _MIXES]
    losses = [site.check(mixed) for mixed in mixes]
    if None in losses:  # with nothing to judge by, both prompts count alike
        return mixes[_MIXES.index(0.5)]
    site.measured["validation_loss"] = best = min(loss for loss in losses if loss is not None)
    return mixes[losses.index(best)]


def _with_own_prior(site: Site, head: Tensors) -> Tensors:
    """Leans towards the site's usual labels, but not so far that it never gives another."""
    if site.recipe.privacy or not site.can_train:  # its scores would tell of the counts
        return head
    counts = site.label_counts()
    shares = counts / counts.sum() + _PRIOR_FLOOR / len(counts)
    return head | {"bias": head["bias"] + _PRIOR_WEIGHT * shares.log()}


def _own_prompt(site: Site) -> Tensors:
    """The site's local prompt before any training."""
    [length] = site.recipe.prompt.local_length  # each site is told its own
    seed = derive_seed(site.recipe.seed, site.name, "local prompt")
    return {LOCAL: cast(VisionLanguageTask, site.task).new_prompt(length, seed)}


def _on_own_prompt(action: Action) -> Action:
    def run(site: Site, request: Request) -> Answer:
        return action(site, replace(request, tensors=_own_prompt(site)))

    return run


SDFED = steps.actions(train, _predictor)
COOP = local.ACTIONS | {n: _on_own_prompt(local.ACTIONS[n]) for n in ("train", "check", "keep")}
