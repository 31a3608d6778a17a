"""Runs Flower's FedAvg and saves the adapter."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from race_job import Job
from stock_trainer import load_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    job = Job.load(Path(str(context.run_config["job"])))
    model = load_model(job.model)
    strategy = FedAvg(
        fraction_evaluate=0.0, min_train_nodes=job.sites, min_available_nodes=job.sites
    )
    result = strategy.start(grid, ArrayRecord(get_peft_model_state_dict(model)), job.rounds)
    set_peft_model_state_dict(model, result.arrays.to_torch_state_dict())
    model.save_pretrained(Path(str(context.run_config["out"]), "adapter"))
