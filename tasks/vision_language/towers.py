"""The two frozen towers of a vision-language model, with soft prompts in the text tower."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint
from transformers import AutoImageProcessor, AutoModel

from tasks.data.images import open_image
from tasks.pretrained import Pretrained

_FAMILIES = ("clip", "siglip")
_TEXTS_PER_PASS = 32


class Towers:
    def __init__(self, files: Pretrained, device: str = "cpu") -> None:
        self.files = files
        self._device = device
        if (family := files.config.model_type) not in _FAMILIES:
            raise files.refusal(f"is a {family} model, and not of the CLIP or SigLIP family")
        self.width: int = files.config.text_config.hidden_size
        self.positions: int = files.config.text_config.max_position_embeddings

    @cached_property
    def model(self) -> Any:
        model, missing = self.files.weights(AutoModel, dtype=torch.float32)
        if missing:
            raise self.files.refusal(f"has no weights for {missing[0]}")
        if self.files.config.model_type == "siglip":
            # Only the last position is read, so the last feed-forward block skips all others.
            last_norm = model.text_model.encoder.layers[-1].layer_norm2
            last_norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        return model.requires_grad_(False).to(self._device).eval()

    def tokens(self, text: str) -> list[int]:
        """With the model's own start and end tokens."""
        tokens: list[int] = self.files.tokenizer.encode(text, split_special_tokens=True)
        return tokens

    def words(self, text: str) -> torch.Tensor:
        """The soft prompt that stands for these words."""
        tokens = self.tokens(text)[self._opening : -1]
        embeddings: torch.Tensor = self._embedding.weight[tokens].detach().cpu()
        return embeddings

    def text_features(
        self, prompts: Sequence[torch.Tensor], texts: Sequence[list[int]]
    ) -> torch.Tensor:
        """Unit vectors of shape (prompt, text, feature), for each prompt put before each text."""
        pairs = [(prompt, text) for prompt in prompts for text in texts]
        parts = [pairs[n : n + _TEXTS_PER_PASS] for n in range(0, len(pairs), _TEXTS_PER_PASS)]
        # All passes but the last are repeated for their gradient, so memory is that of one.
        features = [checkpoint(self._read, part, use_reentrant=False) for part in parts[:-1]]
        return torch.cat([*features, self._read(parts[-1])]).view(len(prompts), len(texts), -1)

    @torch.no_grad()
    def image_features(self, file: bytes) -> torch.Tensor:
        pixels = self.processor([open_image(file)], return_tensors="pt")["pixel_values"]
        features = self.model.get_image_features(pixels.to(self._device)).pooler_output
        return normalize(features[0], dim=0).cpu()

    def logits(self, images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        scale: torch.Tensor = self.model.logit_scale.exp()
        return scale * images.to(self._device) @ texts.T

    @cached_property
    def processor(self) -> Any:
        return self.files.open(AutoImageProcessor, "image processor")

    def _read(self, pairs: Sequence[tuple[torch.Tensor, list[int]]]) -> torch.Tensor:
        """Neither tower takes embeddings, so a hook writes each prompt over placeholders."""
        start, placeholder = self._opening, self.tokens("a")[self._opening]
        rows = [text[:start] + [placeholder] * len(prompt) + text[start:] for prompt, text in pairs]
        # CLIP reads a text at its own end token, and what follows cannot reach that. SigLIP reads
        # the last position, and has only ever seen texts that are padded in full and not masked.
        length = self.positions if self.files.config.model_type == "siglip" else max(map(len, rows))
        padding = self.files.tokenizer.pad_token_id
        tokens = torch.tensor([row + [padding] * (length - len(row)) for row in rows])

        def with_prompts(
            layer: torch.nn.Module, inputs: Any, embedded: torch.Tensor
        ) -> torch.Tensor:
            for row, (prompt, _) in enumerate(pairs):
                embedded[row, start : start + len(prompt)] = prompt.to(self._device)
            return embedded

        with self._embedding.register_forward_hook(with_prompts):
            features = self.model.get_text_features(tokens.to(self._device)).pooler_output
        return normalize(features, dim=1)

    @property
    def _embedding(self) -> Any:
        return self.model.text_model.embeddings.token_embedding

    @cached_property
    def _opening(self) -> int:
        return int(self.tokens("a")[0] == self.files.tokenizer.bos_token_id)
