"""Image files: a quick check when rows are read, and decoding when they are used."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from fedloom.errors import first_line
from tasks.data.dicom import is_dicom, open_dicom, values_without_window

MAX_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 500_000_000
WHOLE_RANGE = [0, 2**16 - 1]

# Pillow knows more, but hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ON_ITS_SIDE = (5, 6, 7, 8)
_NEEDS_DECODING = (b"iCCP", b"iTXt", b"zTXt", b"acTL")  # in a PNG: packed metadata, or frames

# Editors keep an image's history in it, and that can pass Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def open_image(data: bytes, window: Sequence[int] | None = None) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent. Raises `ValueError`.

    `window` is task.window.
    """
    if is_dicom(data):
        told = None if window == WHOLE_RANGE else window  # its header knows its range better
        return open_dicom(data, MAX_PIXELS, told).convert("RGB")
    with _opened(data) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = _in_eight_bits(image, window)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def open_mask(data: bytes) -> NDArray[np.int32]:
    """A number for each pixel: as it is stored, or in a coloured image its shade of grey."""
    if is_dicom(data):
        raise ValueError("a mask cannot be a DICOM file. Save it as PNG.")
    with _opened(data) as stored:
        image = ImageOps.exif_transpose(stored)
        is_numbered = image.mode in ("L", "P") or image.mode.startswith("I")
        return np.asarray(image if is_numbered else image.convert("L")).astype(np.int32)


def window_for(files: Iterable[bytes]) -> list[int] | None:
    """One that holds the values of all the 16-bit images, and ends where their bits do."""
    low, high, has_any = 0, 255, False
    for values in map(_deep_values, files):
        if values is not None:
            low, high, has_any = min(low, int(values.min())), max(high, int(values.max())), True
    black = -(1 << (-low - 1).bit_length()) if low else 0
    return [black, (1 << high.bit_length()) - 1] if has_any else None


def _deep_values(data: bytes) -> Any:
    if is_dicom(data):
        return values_without_window(data, MAX_PIXELS)
    with _opened(data) as image:
        return np.asarray(image) if image.mode.startswith("I") else None


def image_size(data: bytes) -> tuple[int, int]:
    """Width and height when upright."""
    if is_dicom(data):
        return open_dicom(data, MAX_PIXELS, None).size
    with _opened(data) as image:
        # Without the first test, Pillow would decode a PNG to look for the tag.
        is_turned = "exif" in image.info and image.getexif().get(Base.Orientation) in _ON_ITS_SIDE
        return (image.height, image.width) if is_turned else image.size


def check_image(data: bytes) -> None:
    """Raises a `ValueError` that completes the sentence "The image ..."."""
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"has more than {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
    if is_dicom(data):
        open_dicom(data, MAX_PIXELS, None)
        return
    if data.startswith(b"\x89PNG") and not any(chunk in data for chunk in _NEEDS_DECODING):
        with suppress(ValueError), _opened(data) as image:
            image.verify()  # its checksums, which is far quicker than decoding
            return
    with _opened(data) as image:
        image.draft(None, (1, 1))  # a JPEG is still read to its end, but at an eighth of its size
        image.load()
        is_stack = _is_stack(image)
    if is_stack:
        raise ValueError("has several frames, and only one can be used. Save each by itself.")


def _is_stack(image: Image.Image) -> bool:
    """A smaller frame is a preview, and a camera's further ones are views of the same."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    return image.size == size


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ValueError(
            f"is not a file of a known format ({', '.join(_FORMATS)}, DICOM)."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        raise ValueError(f"is damaged ({first_line(error)}). Replace or remove it.") from None


def _in_eight_bits(image: Image.Image, window: Sequence[int] | None) -> Image.Image:
    """Pillow's own conversion cuts off at 255, which turns a 16-bit scan white.

    In an image of floats, and for a model that was trained without a `window`, the brightest value
    becomes white, unless the image is plainly an 8-bit one that was widened.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    if window and image.mode != "F":
        return Image.fromarray(np.rint(np.interp(values, window, [0, 255])).astype(np.uint8))
    if image.mode != "F" and 0 <= values.min() <= values.max() < 2**16:
        for factor in (257, 256):
            if not (values % factor).any():
                return Image.fromarray((values // factor).astype(np.uint8))
    values = values - min(values.min(), 0)
    return Image.fromarray(np.rint(values * (255 / (values.max() or 1))).astype(np.uint8))


def made_up_image(seed: int) -> bytes:
    """A small PNG of noise, for trying a model without any data."""
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
