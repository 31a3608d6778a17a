"""Lists the files of a folder, and tells data files from what else lies about."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from tasks.data.formats.conll_files import is_conll
from tasks.data.formats.csv_files import is_table
from tasks.data.formats.files import file_format, file_records, is_saved_data_set
from tasks.data.rows.schema import Schema

_STRAY = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "lost+found", "__pycache__", "_SUCCESS")
_OF_THE_HUB = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")
_PAPERS = ("readme", "license", "licence")
# With those that cannot be decoded, so that they are refused and not taken for stray files.
_IMAGE_ENDINGS = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".pnm", ".ppm", ".avif", ".heic", ".heif", ".jp2", ".jxl", ".dng"),
    *(".dcm", ".dicom", ".ima", ".nii", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".czi"),
}


def files_below(folder: Path) -> Iterator[Path]:
    """In order. A saved data set counts as one file."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        saved = [name for name in folders if is_saved_data_set(here / name)]
        folders[:] = [
            name
            for name in sorted(set(folders) - set(saved))
            if not _is_stray(name) and not here.is_relative_to((here / name).resolve())  # a loop
        ]
        yield from (Path(parent, name) for name in sorted(names + saved) if not _is_stray(name))


def is_image_file(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _IMAGE_ENDINGS


def is_paper(path: Path) -> bool:
    return path.name.lower().startswith(_PAPERS)


def is_data_file(path: Path, schema: Schema) -> bool:
    if file_format(path) != ".txt":
        return file_format(path) is not None or path.is_dir()
    try:
        is_tagged = schema.columns.shape == "entities" and is_conll(path, schema)
        return is_tagged or is_table(path, schema)
    except InputError:
        return not is_paper(path)  # reading it will name the cause


def first_record(path: Path, schema: Schema) -> dict[str, Any]:
    """Empty if there is none to be read."""
    try:
        _, record = next(file_records(path, schema, []))
    except (InputError, StopIteration):
        return {}
    return record if isinstance(record, dict) else {}


def plain_stem(path: Path) -> str:
    if path.is_dir():
        return path.name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _is_stray(name: str) -> bool:
    """What file managers, archivers, libraries and an open spreadsheet leave behind."""
    return name.startswith((".", "~$")) or name in _STRAY or name in _OF_THE_HUB
