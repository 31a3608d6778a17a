"""What a site allows. It belongs to the site: no request can widen it."""

from dataclasses import dataclass

from client_app.errors import SiteError
from fedloom import __version__
from fedloom.messages import Failure, Instructions, Reply
from fedloom.tensors import byte_size


@dataclass(frozen=True)
class Policy:
    """None allows anything."""

    methods: frozenset[str] | None = None
    models: frozenset[str] | None = None
    max_reply_bytes: int | None = None
    # An error's text may quote a record, and pooled rows are other sites' records.
    simulated: bool = False

    def admit(self, instructions: Instructions) -> None:
        if _release(instructions.version) != _release(__version__):
            raise SiteError(Failure.VERSION, f"{__version__} here, {instructions.version} there")
        recipe = instructions.recipe
        name = recipe.method.name
        needs_simulation = recipe.method.traits.pools_rows and not self.simulated
        if needs_simulation or (self.methods is not None and name not in self.methods):
            raise SiteError(Failure.POLICY, f"the method {name} is not allowed")
        models = [recipe.task.model]
        if "bertscore" in recipe.eval.metrics:
            models.append(recipe.eval.bertscore_model)
        for model in models:
            if self.models is not None and model not in self.models:
                raise SiteError(Failure.POLICY, f"the model {model} is not allowed")

    def release(self, reply: Reply) -> None:
        size = byte_size(reply.tensors)
        if self.max_reply_bytes is not None and size > self.max_reply_bytes:
            raise SiteError(Failure.POLICY, f"a reply of {size} bytes is not allowed")


def _release(version: str) -> list[str]:
    return version.split(".")[:2]
