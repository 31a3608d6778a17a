"""SDFed, and the other methods that learn a prompt. Their settings are the [prompt] table."""

from functools import partial

from fedloom.methods.base import built_in

_on_prompts = partial(built_in, needs="prompts")

METHODS = {
    "sdfed": _on_prompts("personalised:completed_at_sites", "prompts:SDFED", role="personalised"),
    "coop": _on_prompts("shared_model:local", "prompts:COOP", role="alone"),
    "promptfl": _on_prompts("shared_model:fedavg", "shared_model:FEDAVG"),
    "zero-shot": _on_prompts("shared_model:zero_shot", "shared_model:FEDAVG", role="untrained"),
}
