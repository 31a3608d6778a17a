"""Images at a network's input size, decoded once per process.

The jobs of a study deal the same images again and again, and decoding them takes a third as long
as a small network's training.
"""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from PIL import Image

from tasks.data.images import open_image

_BOOKKEEPING_BYTES = 700  # of a tensor and its key


class Thumbnails:
    """Once full it takes no more: in passes over the same rows, the oldest is the next needed."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._held: dict[Hashable, torch.Tensor] = {}

    def of(self, file: bytes, size: int, window: Sequence[int] | None = None) -> torch.Tensor:
        """Bytes of shape (3, size, size). Shared between callers, so none may change them."""
        key = hashlib.blake2b(file, digest_size=32).digest(), size, *(window or ())
        if (pixels := self._held.get(key)) is None:
            image = open_image(file, window).resize((size, size), Image.Resampling.BILINEAR)
            pixels = torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())
            if (cost := pixels.nbytes + _BOOKKEEPING_BYTES) <= self._room:
                self._held[key] = pixels
                self._room -= cost
        return pixels
