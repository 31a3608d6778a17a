"""A DICOM image as a viewer shows it. pydicom is imported only when there is one."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from fedloom.errors import first_line

_GREY = ("MONOCHROME1", "MONOCHROME2")
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_SHOWING = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def open_dicom(data: bytes, most_pixels: int, window: Sequence[int] | None) -> Image.Image:
    """`window` is for a file that has none of its own."""
    with _opened(data, most_pixels) as scan:
        return Image.fromarray(np.rint(255 * _shares(scan, window).clip(0, 1)).astype(np.uint8))


def values_without_window(data: bytes, most_pixels: int) -> Any:
    """After the rescale. None if the file says itself how to show them."""
    with _opened(data, most_pixels) as scan:
        is_open = scan.PhotometricInterpretation in _GREY and not _has_window(scan)
        return _rescaled(scan.pixel_array, scan) if is_open else None


@contextmanager
def _opened(data: bytes, most_pixels: int) -> Iterator[Any]:
    """Raises a `ValueError` that completes the sentence "The image ..."."""
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):  # of its headers, which hold patients' names
            scan = pydicom.dcmread(io.BytesIO(data))
            if not (fault := _fault(scan, most_pixels)):
                for groups, name in product(_FUNCTIONAL_GROUPS, _SHOWING):
                    for group in scan.get(groups, ()):  # where an enhanced file keeps these tags
                        scan.update(next(iter(group.get(name, ())), {}))
                yield scan
                return
    except MemoryError:
        raise
    except Exception as error:  # pydicom and its decoders share no error type
        fault = f"is a DICOM file that cannot be decoded ({first_line(error)})."
    raise ValueError(fault)


def _fault(scan: Any, most_pixels: int) -> str | None:
    if "Rows" not in scan:
        return "is a DICOM file without pixels, such as a report. Remove it."
    if int(scan.get("NumberOfFrames") or 1) > 1:
        return "has several frames, and only one can be used. Save each by itself."
    if scan.Rows * scan.Columns > most_pixels:
        return f"has more than {most_pixels:,} pixels. Scale it down."
    return None


def _shares(scan: Any, window: Sequence[int] | None) -> Any:
    """From 0 for black to 1 for white. No scale depends on what the image shows."""
    from pydicom.pixels.processing import apply_color_lut

    stored, kind = scan.pixel_array, scan.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, scan)
        return colours[..., :3] / np.iinfo(colours.dtype).max
    if kind not in _GREY:  # pydicom has turned YBR into RGB
        return stored / (2**scan.BitsStored - 1)
    shares = _through_window(_rescaled(stored, scan), scan, window)
    return 1 - shares if kind == "MONOCHROME1" else shares


def _through_window(values: Any, scan: Any, window: Sequence[int] | None) -> Any:
    """The file's own table or first window, else the job's, else all that its bits can hold."""
    from pydicom.pixels.processing import apply_voi_lut

    if tables := scan.get("VOILUTSequence"):
        white = 2 ** tables[0].LUTDescriptor[2] - 1
        return apply_voi_lut(np.rint(values).astype(int), scan) / white
    if _has_window(scan):
        black, white = apply_voi_lut(np.array([-1e9, 1e9]), scan)
        return (apply_voi_lut(values, scan) - black) / (white - black)
    lowest = -(2 ** (scan.BitsStored - 1)) * scan.PixelRepresentation
    ends = _rescaled(np.array([lowest, lowest + 2**scan.BitsStored - 1]), scan)
    return np.interp(values, window or sorted(ends), [0, 1])


def _has_window(scan: Any) -> bool:
    tags = scan.get("WindowCenter"), scan.get("WindowWidth")
    return bool(scan.get("VOILUTSequence")) or all(tag is not None for tag in tags)


def _rescaled(stored: Any, scan: Any) -> Any:
    from pydicom.pixels.processing import apply_modality_lut

    return apply_modality_lut(stored, scan).astype(float)
