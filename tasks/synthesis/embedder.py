"""Texts as unit vectors, by a sentence-transformers model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import torch

from fedloom.errors import InputError, first_line
from fedloom.recipe import SiteRecipe
from tasks.base import Placement
from tasks.models.hub import ModelFiles, find_model

KEY = "synthesis.embedder"

_BATCH_ROWS = 64


class Embedder:
    def __init__(self, files: ModelFiles, device: str = "cpu") -> None:
        digests = files.digests()
        self.digest = f"{digests.weights[:32]}{digests.tokenizer[:32]}"
        self._model = _load(str(files.folder), self.digest, device)

    @classmethod
    def of_recipe(cls, recipe: SiteRecipe, placement: Placement) -> Self:
        files = find_model(recipe.synthesis.embedder, key=KEY, folders=placement.model_folders)
        return cls(files, placement.device)

    @torch.no_grad()
    def embed(self, texts: Sequence[str], together: bool = True) -> torch.Tensor:
        """Unless `together`, no text's vector depends on another text, even in its last digit."""
        if not texts:
            return self.embed(["a"])[:0]
        vectors: torch.Tensor = self._model.encode(
            list(texts),
            batch_size=_BATCH_ROWS if together else 1,
            convert_to_tensor=True,
            normalize_embeddings=True,
            show_progress_bar=False,
        )
        return vectors.to("cpu", torch.float32)


@lru_cache(maxsize=1)
def _load(folder: str, digest: str, device: str) -> Any:
    from sentence_transformers import SentenceTransformer  # takes seconds, so only when needed

    try:
        return SentenceTransformer(
            folder, device=device, local_files_only=True, model_kwargs={"dtype": torch.float32}
        )
    except MemoryError:
        raise
    except Exception as error:  # the libraries share no error type
        raise InputError(f"{KEY}: cannot load {folder}: {first_line(error)}") from error
