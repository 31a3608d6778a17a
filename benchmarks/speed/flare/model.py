"""The server's model, from which FLARE takes the starting weights."""

from typing import Any

import torch
from peft import get_peft_model_state_dict
from stock_trainer import load_model


class Adapter(torch.nn.Module):
    """Shows the LoRA factors alone, so that the base model never travels."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = load_model(name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return get_peft_model_state_dict(self.model)
