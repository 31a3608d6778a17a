"""python -m flare.job JOB.json STYLE OUT, in FLARE's environment."""

import shlex
import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv
from race_job import Job


def main() -> None:
    job = Job.load(Path(sys.argv[1]))
    recipe = FedAvgRecipe(
        name="flare",
        model={"class_path": "flare.model.Adapter", "args": {"name": job.model}},
        min_clients=job.sites,
        num_rounds=job.rounds,
        train_script=str(Path(__file__).with_name("client.py")),
        train_args=shlex.join(sys.argv[1:]),
        key_metric="",  # no evaluation, so no choice of a best model
    )
    # With fewer threads than clients, the simulator would start a new process for every task.
    recipe.execute(
        SimEnv(num_clients=job.sites, num_threads=job.sites, workspace_root=str(Path.cwd()))
    )


if __name__ == "__main__":
    main()
