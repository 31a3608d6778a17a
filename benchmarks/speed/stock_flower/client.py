"""Trains one site for one round."""

from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from race_job import STYLES, Job
from stock_trainer import build_trainer, load_model, load_tokenizer

app = ClientApp()


def _load(name: str, dropout: float) -> tuple[Any, Any]:
    return load_model(name, dropout), load_tokenizer(name)


_load_once = cache(_load)


@app.train()
def train(message: Message, context: Context) -> Message:
    config = {key: str(value) for key, value in context.run_config.items()}
    job, style = Job.load(Path(config["job"])), STYLES[config["style"]]
    site = int(context.node_config["partition-id"])
    round_number = int(str(message.content.config_records["config"]["server-round"]))

    model, tokenizer = (_load if style.reloads_model else _load_once)(job.model, style.dropout)
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    trainer = build_trainer(model, tokenizer, job, style, site, Path(config["out"]), round_number)
    loss = trainer.train().training_loss

    metrics = MetricRecord({"train_loss": loss, "num-examples": len(trainer.train_dataset)})
    arrays = ArrayRecord(get_peft_model_state_dict(model))
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
