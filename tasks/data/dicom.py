"""A DICOM image as a viewer shows it. pydicom is imported only when there is one."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import Image

from fedloom.errors import first_line

_GREY = ("MONOCHROME1", "MONOCHROME2")


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def open_dicom(data: bytes, most_pixels: int) -> Image.Image:
    """Raises a `ValueError` that completes the sentence "The image ..."."""
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):  # of its headers, which hold patients' names
            scan = pydicom.dcmread(io.BytesIO(data))
            if not (fault := _fault(scan, most_pixels)):
                return Image.fromarray(np.rint(255 * _shares(scan).clip(0, 1)).astype(np.uint8))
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


def _shares(scan: Any) -> Any:
    """From 0 for black to 1 for white. No scale depends on what the image shows."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    stored, kind = scan.pixel_array, scan.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, scan)
        return colours[..., :3] / np.iinfo(colours.dtype).max
    if kind not in _GREY:  # pydicom has turned YBR into RGB
        return stored / (2**scan.BitsStored - 1)
    shares = _through_window(apply_modality_lut(stored, scan).astype(float), scan)
    return 1 - shares if kind == "MONOCHROME1" else shares


def _through_window(values: Any, scan: Any) -> Any:
    """The file's own table or first window, else all that its bits can hold."""
    from pydicom.pixels.processing import apply_modality_lut, apply_voi_lut

    if tables := scan.get("VOILUTSequence"):
        return apply_voi_lut(np.rint(values).astype(int), scan) / (
            2 ** tables[0].LUTDescriptor[2] - 1
        )
    if scan.get("WindowCenter") is not None and scan.get("WindowWidth") is not None:
        black, white = apply_voi_lut(np.array([-1e9, 1e9]), scan)
        values = apply_voi_lut(values, scan)
    else:
        lowest = -(2 ** (scan.BitsStored - 1)) * scan.PixelRepresentation
        ends = apply_modality_lut(np.array([lowest, lowest + 2**scan.BitsStored - 1]), scan)
        black, white = sorted(ends.tolist())
    return (values - black) / (white - black)
