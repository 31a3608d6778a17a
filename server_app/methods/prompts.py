"""SDFed's script. In the paper's form it is FedAvg on the global prompt, and nothing else.

By default the sites go on from the prompt to each label's vector, which they fit together as a
classifier's head. A prompt moves all labels at once, so sites with different labels undo each
other's steps. A label's own vector is taught by the sites that hold it, and reaches all others.
"""

from typing import cast

from fedloom.tensors import Snapshot, Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from server_app.methods.head import fitted_head
from server_app.methods.personalised import completed_at_sites
from strategies.base import Order
from tasks.vision_language.task import VisionLanguageTask


def sdfed(job: Job, start: Tensors) -> Result:
    if not job.recipe.train.standardise:
        return completed_at_sites(job, start)
    task, rounds, vectors = cast(VisionLanguageTask, job.task), 0, start
    stages.score_before(job, start)
    if not job.recipe.privacy:  # noise would drown a prompt, so a private job keeps the words
        shared = stages.fedavg(job, start)
        rounds = job.run_rounds("train", shared)
        vectors = task.as_head(shared.model)
    # Saved, since another machine would round them otherwise, and so change the requests.
    saved = job.compute("labels", None, lambda: Snapshot(tensors={"head": vectors}))
    keep = Order("score", fitted_head(job, task, saved.tensors["head"]), {"keep": True})
    scored = stages.score_after(job, rounds, dict.fromkeys(job.sites, keep))
    return Result(rounds, kept_at_sites=list(scored))
