"""An ordinary Flower app, with its own model, rows and loop. Only the strategy is Fedloom's."""

from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from fedloom_api.flower import lora_strategy, trains, upload

ROWS = [  # a list for each client
    ["Ward A is on the first floor.", "Ward B is on the second floor."],
    ["The pharmacy opens at eight.", "The pharmacy closes at six.", "Visits end at seven."],
]

# `flwr run` finds these by reading the source, so each needs an assignment of its own.
server = ServerApp()
client = ClientApp()


def load_model(config: Mapping[str, Any]) -> Any:
    base = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))


@server.main()
def main(grid: Grid, context: Context) -> None:
    config: Mapping[str, Any] = context.run_config
    model = load_model(config)
    start = ArrayRecord(get_peft_model_state_dict(model))
    result = lora_strategy(config["rule"]).start(grid, start, num_rounds=config["rounds"])
    set_peft_model_state_dict(model, result.arrays.to_torch_state_dict())
    model.save_pretrained(config["out"])


@client.train()
def train(message: Message, context: Context) -> Message:
    config: Mapping[str, Any] = context.run_config
    model, tokenizer = load_model(config), AutoTokenizer.from_pretrained(config["model"])
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    rows = ROWS[int(context.node_config["partition-id"]) % len(ROWS)]

    named = model.named_parameters()
    trained = [p for name, p in named if p.requires_grad and trains(name, config["rule"])]
    optimiser = torch.optim.AdamW(trained, lr=3e-3)
    for step in range(config["steps"]):
        tokens = tokenizer(rows[step % len(rows)], return_tensors="pt").input_ids
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimiser.step()
        model.zero_grad()

    arrays = ArrayRecord(upload(get_peft_model_state_dict(model), config["rule"]))
    metrics = MetricRecord({"num-examples": len(rows)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
