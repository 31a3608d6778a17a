"""What every classifier shares. A task of one's own subclasses it, with `build` and `prepare`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedloom.errors import InputError, first_line
from fedloom.recipe import DEFAULT_MICRO_BATCH_TOKENS, SiteRecipe, TaskSettings
from fedloom.tensors import Tensors, is_statistic, layout_of, save_tensors
from fedloom.tensors.levels import blank_level, is_lasting, unstacked
from tasks.base import Columns, Placement, Row
from tasks.classification.examples import FrozenLevels, Labelled, in_blocks, in_passes
from tasks.classification.mixture import Mixture, is_mixture, second_expert
from tasks.classification.scores import hits, pooled
from tasks.data.images import made_up_image
from tasks.data.labels import Labels

Network = Callable[..., Any]

WEIGHTS_FILE = "model.safetensors"


class Classifier(ABC):
    """Its levels are whole networks, whose logits add up."""

    inputs: ClassVar[tuple[str, ...]] = ("text",)  # the columns that `prepare` reads
    images: ClassVar[tuple[str, ...]] = ()  # those of them that hold an image file's bytes

    def __init__(self, recipe: SiteRecipe, placement: Placement | None = None) -> None:
        self.recipe = recipe
        self.placement = placement or Placement()
        self.labels = Labels(recipe.task)
        self._frozen = FrozenLevels([], lasting=True)
        self._is_mixture = False
        self._scored: tuple[Sequence[Labelled], torch.Tensor] | None = None

    @abstractmethod
    def build(self, classes: int) -> nn.Module:
        """A new network that ends in a linear layer with `classes` outputs."""

    @abstractmethod
    def prepare(self, row: Row) -> Any:
        """One row's input to the network. It must follow from that row alone."""

    def logits(self, network: Network, inputs: list[Any]) -> torch.Tensor:
        found: torch.Tensor = network(torch.stack(inputs).to(self.placement.device))
        return found

    def extent(self, prepared: Any) -> tuple[int, bool]:
        """An input's share of `train.micro_batch_tokens`, and whether it was cut short."""
        return 1, False

    @classmethod
    def columns_for(cls, settings: TaskSettings) -> Columns:
        labelled = Columns.labelled(cls.inputs[0], settings.label_columns)
        required = (*cls.inputs, *labelled.labels)
        optional = tuple(name for name in labelled.optional if name not in required)
        return replace(
            labelled, required=required, optional=optional, content=cls.inputs, images=cls.images
        )

    def check(self, languages: Collection[str]) -> None:
        self.labels.require_choice()
        start = self.initial_weights(0)
        if self.recipe.privacy and any(map(is_statistic, start)):
            raise InputError(
                "task.model: a model with batch normalisation cannot be private, as each row "
                "affects the others in its batch. Use group normalisation, as cnn and resnet18 do."
            )
        examples, train = self.dummy_examples(), self.recipe.train
        whole_batch = train.batch_size * max(example.length for example in examples)
        limit = train.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
        if any(map(is_statistic, start)) and whole_batch > limit:
            raise InputError(
                "train.micro_batch_tokens: batch normalisation needs each batch in one pass. Raise "
                f"it to {whole_batch}, or lower train.batch_size."
            )
        needs = self.recipe.method.traits.needs
        if needs != "weights":
            start = blank_level(start, self.last_layer(start))
        if needs == "head":
            start = start | second_expert(start, self.last_layer(start))
        self.load(start, training=False)
        try:
            logits = self._logits_for_scores(examples)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"task.model: {self.recipe.method.name} cannot run {self.recipe.task.model} on "
                f"made-up rows: {first_line(error)}"
            ) from error
        if needs != "weights" and logits.any():
            raise InputError(
                f"task.model: {self.recipe.method.name} needs a network whose output is that of "
                "its last linear layer. Remove whatever follows that layer, such as a softmax."
            )

    def initial_weights(self, seed: int) -> Tensors:
        return {name: t.detach().clone() for name, t in _trainable(self._built(seed)).items()}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    def last_layer(self, weights: Tensors) -> list[str]:
        own = list(self._last_linear.parameters())
        return [name for name, t in self._tensors.items() if any(t is other for other in own)]

    def encode(self, rows: Sequence[Row]) -> list[Labelled]:
        return in_blocks([self._example(row, label) for row, label in self.labels.known(rows)])

    def dummy_examples(self) -> list[Labelled]:
        rows = [
            {c: made_up_image(n) if c in self.images else "1" * (1 + 3 * n) for c in self.inputs}
            for n in range(3)
        ]
        return in_blocks([self._example(row, n % 2) for n, row in enumerate(rows)])

    @cached_property
    def network(self) -> nn.Module:
        return self._built(0).to(self.placement.device)

    def load(self, weights: Tensors, training: bool) -> Tensors:
        frozen, current = unstacked(weights)
        # Other shapes could broadcast, so that one row's result depended on its place in a batch.
        if any(layout_of(level) != layout_of(self._tensors) for level in frozen):
            raise InputError("A frozen level does not have the shapes of the task's network.")
        self._frozen = FrozenLevels(frozen, is_lasting(weights))
        self._is_mixture, self._scored = is_mixture(current), None
        tensors = self._tensors | (self._mixture.tensors if self._is_mixture else {})
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(current[name])
                tensor.grad = None
            for buffer, start in self._other_buffers:
                buffer.copy_(start)
        self._set_mode(training)
        return tensors

    def losses(self, examples: Sequence[Labelled]) -> torch.Tensor:
        logits = self._total_logits(examples)
        return cross_entropy(logits, _labels(examples).to(logits.device), reduction="none")

    def extra_scores(self, examples: Sequence[Labelled]) -> dict[str, list[float]]:
        return {"accuracy": hits(self._logits_for_scores(examples), _labels(examples))}

    def pooled_scores(self, examples: Sequence[Labelled]) -> dict[str, float]:
        return pooled(self._logits_for_scores(examples), _labels(examples))

    def classify(self, rows: Sequence[Row]) -> torch.Tensor:
        """The loaded predictor's probability of each label, for each row."""
        examples = in_blocks([self._example(row, 0) for row in rows])
        return self._logits_for_scores(examples).softmax(dim=1)

    def export(self, weights: Tensors, folder: Path) -> None:
        save_tensors(weights, folder / WEIGHTS_FILE)

    def _example(self, row: Row, label: int) -> Labelled:
        try:
            prepared = self.prepare(row)
        except ValueError as error:
            raise InputError(f"The task cannot read a row: {first_line(error)}") from error
        language = None if "lang" in self.labels.columns else row.get("lang") or None
        return Labelled(prepared, label, *self.extent(prepared), language)

    def _total_logits(self, examples: Sequence[Labelled]) -> torch.Tensor:
        below = self._frozen.logits(examples, self._frozen_logits)
        inputs = [example.input for example in examples]
        if self._is_mixture:
            logits = self._mixture.logits(partial(self._logits_with, inputs=inputs))
        else:
            logits = self.logits(self.network, inputs)
        return logits if below is None else below + logits

    @torch.no_grad()
    def _logits_for_scores(self, examples: Sequence[Labelled]) -> torch.Tensor:
        if self._scored is None or self._scored[0] is not examples:
            self._scored = examples, in_passes(examples, self._total_logits).cpu()
        return self._scored[1]

    @torch.no_grad()
    def _frozen_logits(self, level: Tensors, examples: Sequence[Labelled]) -> torch.Tensor:
        was_training = self.network.training
        self._set_mode(False)
        try:
            return self._logits_with(level, [example.input for example in examples])
        finally:
            self._set_mode(was_training)

    def _logits_with(self, others: Tensors, inputs: list[Any]) -> torch.Tensor:
        """With `others` in place of the network's own tensors of the same names."""
        by_path = {self._paths[name]: t.to(self.placement.device) for name, t in others.items()}

        def network(*arguments: Any, **options: Any) -> Any:
            return torch.func.functional_call(self.network, by_path, arguments, options)

        return self.logits(network, inputs)

    def _set_mode(self, training: bool) -> None:
        if self.network.training != training:
            self.network.train(training)
            for layer in self._frozen_norms:  # or one site's rows would stay in the base model
                layer.eval()

    def _built(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            return self.build(len(self.labels)).eval()

    @cached_property
    def _tensors(self) -> Tensors:
        """The network's own trainable tensors, under the names by which they travel."""
        return _trainable(self.network)

    @cached_property
    def _other_buffers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each with its first value. They do not travel, and must not outlast a site's turn."""
        held = {id(tensor) for tensor in self._tensors.values()}
        return [
            (b, b.clone())
            for b in self.network.buffers()
            if id(b) not in held and b.is_contiguous()
        ]

    @cached_property
    def _paths(self) -> dict[str, str]:
        paths = {id(t): path for path, t in self.network.state_dict(keep_vars=True).items()}
        return {name: paths[id(tensor)] for name, tensor in self._tensors.items()}

    @cached_property
    def _frozen_norms(self) -> list[nn.Module]:
        held = set(self._paths.values())
        return [
            layer
            for path, layer in self.network.named_modules()
            if getattr(layer, "running_mean", None) is not None
            and f"{path}.running_mean" not in held
        ]

    @cached_property
    def _last_linear(self) -> nn.Linear:
        trained = {id(tensor) for tensor in self._tensors.values()}
        for layer in reversed(list(self.network.modules())):
            is_output = isinstance(layer, nn.Linear) and layer.out_features == len(self.labels)
            if is_output and id(layer.weight) in trained:
                assert isinstance(layer, nn.Linear)
                return layer
        raise InputError(
            f"task.model: {self.recipe.method.name} needs a network that ends in a trained linear "
            f"layer with an output for each of the {len(self.labels)} labels."
        )

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self._tensors, self.last_layer(self._tensors), self._last_linear)


def _trainable(network: nn.Module) -> Tensors:
    """With the running statistics of each normalisation that is not frozen."""
    found: Tensors = {name: p for name, p in network.named_parameters() if p.requires_grad}
    for name, buffer in network.named_buffers():
        layer = network.get_submodule(name.rpartition(".")[0])
        if is_statistic(name) and all(p.requires_grad for p in layer.parameters()):
            found[name] = buffer
    return dict(sorted(found.items()))


def _labels(examples: Sequence[Labelled]) -> torch.Tensor:
    return torch.tensor([example.label for example in examples])
