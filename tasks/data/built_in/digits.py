"""The built-in images: the 1,797 handwritten digits, 8 pixels square, that scikit-learn ships."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from fedloom.runtime.extras import require_extras

_FULL_INK = 16


def digit_rows() -> Iterator[dict[str, str | bytes]]:
    require_extras("builtin:digits", "coordinator")
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    for ink, digit in zip(digits.images, digits.target, strict=True):
        file = io.BytesIO()
        Image.fromarray(np.rint(ink * 255 / _FULL_INK).astype(np.uint8)).save(file, "PNG")
        yield {"image": file.getvalue(), "label": str(digit)}
