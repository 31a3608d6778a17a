"""Opens the parts of a pretrained model, and says plainly what is wrong with one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer

from fedloom.errors import InputError, first_line
from fedloom.recipe import TaskSettings
from tasks.base import Placement
from tasks.hub import find_model


class Pretrained:
    def __init__(
        self, name: str, placement: Placement, revision: str | None = None, key: str = "task.model"
    ) -> None:
        """`key` is the recipe key that named the model."""
        self.name = name
        self._key = key
        found = find_model(name, revision, key, placement.model_folders)
        self._folder, self.fingerprint = found.folder, found.fingerprint

    @classmethod
    def of_task(cls, settings: TaskSettings, placement: Placement) -> Self:
        return cls(settings.model, placement, settings.revision)

    @cached_property
    def config(self) -> Any:
        return self.open(AutoConfig, "configuration")

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.open(AutoTokenizer, "tokenizer")
        # Given no files, transformers makes up a tokenizer with an empty vocabulary.
        if set(tokenizer.encode("a")) <= set(tokenizer.all_special_ids):
            raise self.refusal("has no tokenizer files")
        return tokenizer

    @cached_property
    def positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def require_padding(self) -> None:
        if self.tokenizer.pad_token is None:
            raise self.refusal("has no padding token. Choose an encoder, such as RoBERTa")

    def weights(self, auto_class: Any, **options: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that its files lack."""
        # Left on, use_kernels may fetch and run code from the hub.
        model, loading = self.open(
            auto_class, "weights", output_loading_info=True, use_kernels=False, **options
        )
        return model, sorted(loading["missing_keys"])

    def open(self, auto_class: Any, part: str, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._folder, trust_remote_code=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # transformers and safetensors share no error type
            raise InputError(
                f"{self._key}: cannot load the {part} of {self.name}: {first_line(error)}"
            ) from error

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self._key}: {self.name} {reason}.")


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings, for a caller that checks what it loads."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
