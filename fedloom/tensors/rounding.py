"""bfloat16 on the wire, in such a way that the global model loses no update, however small.

Weights that a site will train and return go down rounded. What comes back is their change, also
rounded, and the coordinator adds that to its own float32 weights. So the error is in proportion to
the update, and not to the weight. All else travels exactly: a frozen A, a model to be scored.
"""

from collections.abc import Container

import torch

from fedloom.tensors import Layout, Tensors, TensorView, is_statistic, layout_of

CONTROL = "control/"  # the prefix of control variates, which travel beside the weights


class Rounder:
    """For one exchange. Sites that are sent the same tensor share its rounded copy."""

    def __init__(self, wire: str) -> None:
        self._is_on = wire == "bfloat16"
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def rounded(self, tensors: Tensors, returning: Container[str]) -> Tensors:
        if not self._is_on:
            return tensors
        return {
            name: self._copy(tensor) if name in returning and _may_round(name, tensor) else tensor
            for name, tensor in tensors.items()
        }

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:  # the original is held, so its id stays its own
            self._copies[id(tensor)] = tensor, tensor.bfloat16()
        return self._copies[id(tensor)][1]


def widened(received: Tensors) -> Tensors:
    return {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in received.items()}


def as_changes(upload: Tensors, received: Tensors) -> Tensors:
    """At the site. In a private job the upload is noised already, so this costs no privacy."""
    return upload | {
        name: (upload[name] - start.float()).bfloat16()
        for name, start in received.items()
        if name in upload and start.dtype == torch.bfloat16 and start.shape == upload[name].shape
    }


def with_changes(upload: Tensors, exact: Tensors) -> Tensors:
    """At the coordinator. What is not a change to one of `exact` is left for validation."""
    return upload | {
        name: start + upload[name].float()
        for name, start in exact.items()
        if name in upload
        and _may_round(name, start)
        and (upload[name].dtype, upload[name].shape) == (torch.bfloat16, start.shape)
    }


def bases_of(upload: Layout, sent: Tensors) -> Tensors:
    """The tensors that were sent, and of which an upload has new values."""
    return {name: sent[name] for name, kind in layout_of(sent).items() if upload.get(name) == kind}


def size_on_the_wire(upload: TensorView, sent: Tensors) -> int:
    """Of an upload to which its changes have been added since."""
    halved = {name for name, tensor in sent.items() if tensor.dtype == torch.bfloat16}
    return sum(t.nbytes // 2 if name in halved else t.nbytes for name, t in upload.items())


def _may_round(name: str, tensor: torch.Tensor) -> bool:
    """A variance must not pass below zero, and control variates must cancel out exactly."""
    return tensor.dtype == torch.float32 and not is_statistic(name) and not name.startswith(CONTROL)
