"""The two frozen towers of a vision-language model, with soft prompts in the text tower."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel

from tasks.base import Placement
from tasks.models.pretrained import Pretrained, quietly

_FAMILIES = ("clip", "siglip", "siglip2")  # SigLIP 2 calls itself siglip, unless it is NaFlex
_LEGACY_END = 2  # in the configuration of the first CLIP models, which read at the highest token
_TEXTS_PER_PASS = 32


class Towers:
    def __init__(self, files: Pretrained, placement: Placement | None = None) -> None:
        self.files = files
        placement = placement or Placement()
        self._device = placement.device
        # Most fit any device in float32, and all sites' features should agree.
        self.dtype = torch.bfloat16 if placement.precision == "bfloat16" else torch.float32
        with quietly():  # SigLIP inherits CLIP's token numbers, which it neither has nor uses
            family = files.config.model_type
        if family not in _FAMILIES:
            raise files.refusal(f"is a {family} model, and not of the CLIP or SigLIP family")
        self._is_clip = family == "clip"
        self.width: int = files.config.text_config.hidden_size
        self.positions: int = files.config.text_config.max_position_embeddings

    @cached_property
    def model(self) -> Any:
        with quietly():
            model = self.files.whole(AutoModel, dtype=self.dtype)
        if not self._is_clip:
            # Only the last position is read, so the last feed-forward block skips all others.
            last_norm = model.text_model.encoder.layers[-1].layer_norm2
            last_norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        return model.requires_grad_(False).to(self._device).eval()

    def require_end_token(self) -> None:
        """Without it, CLIP would read every text at its first token, and find all labels alike."""
        self.files.require_padding()
        tokens, end = self.tokens("a"), self.files.tokenizer.eos_token_id
        read_at = self.files.config.text_config.eos_token_id if self._is_clip else end
        if self._is_clip and read_at == _LEGACY_END:
            read_at = max(tokens)
        if not tokens[-1] == end == read_at:
            raise self.files.refusal(
                "has a tokenizer that does not end a text with the model's end token. Check "
                "eos_token_id in its config.json, and its tokenizer files"
            )

    def tokens(self, text: str) -> list[int]:
        """With the model's own start and end tokens."""
        # All of these models learnt from lower case, but SigLIP 2's tokenizer may not see to that.
        tokens: list[int] = self.files.tokenizer.encode(text.lower(), split_special_tokens=True)
        return tokens

    def name_tokens(self, name: str) -> list[int]:
        """As they are after other words: SigLIP 2 has other tokens for a text's first word."""
        tokens, first = self.tokens(f"a {name}"), len(self.tokens("a")) - 1
        return tokens[: self._opening] + tokens[first:]

    def words(self, text: str) -> torch.Tensor:
        """The soft prompt that stands for these words."""
        tokens = self.tokens(text)[self._opening : -1]
        embeddings: torch.Tensor = self._embedding.weight[tokens].detach().float().cpu()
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
    def image_features(self, image: Image) -> torch.Tensor:
        inputs = self.files.image_processor([image], return_tensors="pt")
        inputs = inputs.to(device=self._device, dtype=self.dtype)
        features = self.model.get_image_features(**inputs).pooler_output
        return normalize(features[0].float(), dim=0).cpu()

    @property
    def scale(self) -> torch.Tensor:
        """From a cosine to a logit."""
        scale: torch.Tensor = self.model.logit_scale.float().exp()
        return scale

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _read(self, pairs: Sequence[tuple[torch.Tensor, list[int]]]) -> torch.Tensor:
        """Neither tower takes embeddings, so a hook writes each prompt over placeholders."""
        start, placeholder = self._opening, self.tokens("a")[self._opening]
        rows = [text[:start] + [placeholder] * len(prompt) + text[start:] for prompt, text in pairs]
        # CLIP reads a text at its own end token, and what follows cannot reach that. SigLIP reads
        # the last position, and has only ever seen texts that are padded in full and not masked.
        length = max(map(len, rows)) if self._is_clip else self.positions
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
        return normalize(features.float(), dim=1)

    @property
    def _embedding(self) -> Any:
        return self.model.text_model.embeddings.token_embedding

    @cached_property
    def _opening(self) -> int:
        return int(self.tokens("a")[0] == self.files.tokenizer.bos_token_id)
