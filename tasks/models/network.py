"""Any torch module with one turn's weights. Its levels are whole copies, whose outputs add up."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fedloom.errors import InputError
from fedloom.tensors import FEATURE_MEAN, FEATURE_SPREAD, Tensors, is_statistic, layout_of
from fedloom.tensors.levels import is_lasting, unstacked
from fedloom.tensors.standardising import without_standardisation
from tasks.models.examples import FrozenLevels, Prepared, in_passes
from tasks.models.mixture import Mixture, is_mixture

Model = Callable[..., Any]  # a module, or the same with other weights

_STANDARDISATION = (FEATURE_MEAN, FEATURE_SPREAD)


class Network:
    def __init__(
        self,
        module: nn.Module,
        tensors: Tensors,
        run: Callable[[Model, list[Any]], torch.Tensor],
        width: int | None = None,
    ) -> None:
        """`tensors` are the module's own, by the names under which they travel.

        `width` is the number of outputs, by which the last layer is told from others.
        """
        self._module, self._tensors, self._run, self._width = module, tensors, run, width
        self._frozen = FrozenLevels([], lasting=True)
        self._is_mixture = False
        self._hook: RemovableHandle | None = None
        self._last_scored: tuple[Sequence[Prepared], torch.Tensor] | None = None

        paths = {id(t): path for path, t in module.state_dict(keep_vars=True).items()}
        self._paths = {name: paths[id(tensor)] for name, tensor in tensors.items()}
        held = {id(tensor) for tensor in tensors.values()}
        others = [b for b in module.buffers() if id(b) not in held and b.is_contiguous()]
        # These do not travel, and must not outlast a site's turn.
        self._other_buffers = [(buffer, buffer.clone()) for buffer in others]
        means = {layer: getattr(layer, "running_mean", None) for layer in module.modules()}
        self._frozen_norms = [n for n, m in means.items() if m is not None and id(m) not in held]

    def load(self, weights: Tensors, training: bool) -> Tensors:
        frozen, current = unstacked(weights)
        frozen = list(map(without_standardisation, frozen))  # all of a job's levels share one
        # Other shapes could broadcast, so that one row's result depended on its place in a batch.
        if any(layout_of(level) != layout_of(self._tensors) for level in frozen):
            raise InputError("A frozen level does not have the shapes of the task's network.")
        self._frozen = FrozenLevels(frozen, is_lasting(weights))
        self._is_mixture, self._last_scored = is_mixture(current), None
        tensors = self._tensors | (self._mixture.tensors if self._is_mixture else {})
        with torch.no_grad():
            for name, tensor in tensors.items():
                if name not in current or current[name].shape != tensor.shape:
                    raise InputError(
                        f"The weights do not fit the task's model, whose {name} has the shape "
                        f"{tuple(tensor.shape)}. Have its code or its settings changed?"
                    )
                tensor.copy_(current[name])
                tensor.grad = None
            for buffer, start in self._other_buffers:
                buffer.copy_(start)
        self._set_mode(training)
        return tensors | self._standardise(current)

    def outputs(self, examples: Sequence[Prepared]) -> torch.Tensor:
        below = self._frozen.outputs(examples, self._frozen_outputs)
        inputs = [example.input for example in examples]
        if self._is_mixture:
            outputs = self._mixture.logits(partial(self._outputs_with, inputs=inputs))
        else:
            outputs = self._run(self._module, inputs)
        return outputs if below is None else below + outputs

    @torch.no_grad()
    def fixed_outputs(self, examples: Sequence[Prepared]) -> torch.Tensor:
        """The last ones are kept, since one score after another asks for them."""
        if self._last_scored is None or self._last_scored[0] is not examples:
            self._last_scored = examples, in_passes(examples, self.outputs).cpu()
        return self._last_scored[1]

    @torch.no_grad()
    def features(self, examples: Sequence[Prepared]) -> torch.Tensor:
        """What the last layer reads. It passes them on, so the network still picks the token."""
        with self._last_linear.register_forward_hook(lambda _, inputs, __: inputs[0]):
            return in_passes(examples, self.outputs).cpu()

    @property
    def last_layer(self) -> list[str]:
        own = list(self._last_linear.parameters())
        return [name for name, t in self._tensors.items() if any(t is other for other in own)]

    def _standardise(self, weights: Tensors) -> Tensors:
        if self._hook is not None:
            self._hook.remove()
        if FEATURE_MEAN not in weights:
            return {}
        layer = self._last_linear
        own = {n: weights[n].to(layer.weight.device, copy=True) for n in _STANDARDISATION}
        # Other shapes could broadcast over a batch, as in a frozen level.
        if any(vector.shape != (layer.in_features,) for vector in own.values()):
            raise InputError("The standardisation does not have the shape of the model's features.")
        mean, spread = own.values()
        self._hook = layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / spread)
        return own

    @torch.no_grad()
    def _frozen_outputs(self, level: Tensors, examples: Sequence[Prepared]) -> torch.Tensor:
        was_training = self._module.training
        self._set_mode(False)
        try:
            return self._outputs_with(level, [example.input for example in examples])
        finally:
            self._set_mode(was_training)

    def _outputs_with(self, others: Tensors, inputs: list[Any]) -> torch.Tensor:
        """With `others` in place of the module's own tensors of the same names."""
        by_path = {self._paths[n]: t.to(self._tensors[n].device) for n, t in others.items()}

        def model(*arguments: Any, **options: Any) -> Any:
            return torch.func.functional_call(self._module, by_path, arguments, options)

        return self._run(model, inputs)

    def _set_mode(self, training: bool) -> None:
        if self._module.training != training:
            self._module.train(training)
            for layer in self._frozen_norms:  # or one site's rows would stay in the base model
                layer.eval()

    @cached_property
    def _last_linear(self) -> nn.Linear:
        trained = {id(tensor) for tensor in self._tensors.values()}
        for layer in reversed(list(self._module.modules())):
            is_linear = isinstance(layer, nn.Linear) and id(layer.weight) in trained
            if is_linear and self._width in (None, layer.out_features):
                assert isinstance(layer, nn.Linear)
                return layer
        raise InputError(
            "task.model: the method needs a network that ends in a trained linear layer"
            + (f" with an output for each of the {self._width} labels." if self._width else ".")
        )

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self._tensors, self.last_layer, self._last_linear)


def trainable_tensors(module: nn.Module) -> Tensors:
    """With the running statistics of each normalisation that is not frozen."""
    found: Tensors = {name: p for name, p in module.named_parameters() if p.requires_grad}
    for name, buffer in module.named_buffers():
        layer = module.get_submodule(name.rpartition(".")[0])
        if is_statistic(name) and all(p.requires_grad for p in layer.parameters()):
            found[name] = buffer
    return dict(sorted(found.items()))
