"""Finds the tables in a folder of images that label them, and the image that each row means."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from tasks.data.folders.listing import (
    first_record,
    is_data_file,
    is_image_file,
    plain_stem,
)
from tasks.data.formats.files import file_records
from tasks.data.rows.cells import Unusable
from tasks.data.rows.schema import Records, Schema

METADATA = "metadata"  # the name of the table in the hub's image folders


def is_image_id(cell: Any) -> bool:
    """Whether it names an image without the file's ending."""
    return isinstance(cell, str | int) and cell != "" and not is_image_file(Path(str(cell).strip()))


def image_tables(files: list[Path], schema: Schema) -> list[Path]:
    """The data files that list images. A JSON file of an image's name describes only that one."""
    beside = {path.with_suffix(".json") for path in files if is_image_file(path)}
    others = (path for path in files if not is_image_file(path) and path not in beside)
    tables = [path for path in others if is_data_file(path, schema)]
    images = list(filter(is_image_file, files))
    return [path for path in tables if _lists_images(path, schema)] or [
        path for path in tables if _lists_ids(path, images, schema)
    ]


def listed_images(
    source: Path, root: Path, tables: list[Path], files: list[Path], schema: Schema
) -> Records:
    own, every = _by_name(files, root), _by_name(files, source)
    unlisted = {path for path in files if is_image_file(path) and path.is_relative_to(root)}
    for table in tables:
        if not (table.is_relative_to(root) or root.is_relative_to(table.parent)):
            continue
        by_name = own if table.is_relative_to(root) else every
        for place, record in file_records(table, schema, []):
            place = f"{table.relative_to(source)}, {place}"
            if not isinstance(record, dict):
                yield place, record
                continue
            if schema.lacking(record) and not schema.fits(first_record(table, schema)):
                raise InputError(
                    f"{source}/{place}: {schema.missing(record)} If the subfolders are the "
                    "labels, move the table out of the folder."
                )
            header = schema.sources(record).get(schema.columns.images[0], [""])[0]
            if isinstance(cell := record.get(header), str | int) and str(cell).strip():
                path, *others = _images_meant(str(cell), table.parent, by_name)
                if others:
                    raise InputError(
                        f"{source}/{place}: the image may be {path.relative_to(source)} or "
                        f"{others[0].relative_to(source)}. Write its path, or remove one."
                    )
                if path.is_relative_to(source) and not path.is_relative_to(root) and path.exists():
                    continue  # it is in another split's folder
                unlisted.discard(path)
                record = record | {header: str(path)}
            yield place, record
    for path in sorted(unlisted):
        reason = f"the image has no label, since {tables[0].name} does not list it."
        yield path.relative_to(root).as_posix(), Unusable(reason)


def _lists_images(path: Path, schema: Schema) -> bool:
    try:
        _, record = next(file_records(path, schema, []))
    except StopIteration:
        return False
    except InputError:  # it may hold the labels, and reading it names the cause
        return path.suffix.lower() != ".json"
    if not isinstance(record, dict):
        return path.suffix.lower() != ".json"
    read = schema.sources(record)
    return (
        schema.columns.images[0] in read
        or any(is_image_file(Path(cell)) for cell in record.values() if isinstance(cell, str))
        or (bool(read) and plain_stem(path).lower() == METADATA)
    )


def _lists_ids(path: Path, images: list[Path], schema: Schema) -> bool:
    """A table with one row for each label's folder does not, though it may count from 1.png."""
    ids = {name for image in images for name in (image.stem, image.name)}
    folders = {image.parent.name for image in images}
    known, cells, rows = ids | folders, set[str](), 0
    with suppress(InputError):
        for _, record in file_records(path, schema, []):
            if isinstance(record, dict):
                keys = record if path.suffix.lower() == ".json" else ()  # as in {"id": "label"}
                written = (c for c in (*keys, *record.values()) if isinstance(c, str | int))
                cells |= {Path(str(cell).strip()).name for cell in written} & known
                rows += 1
    is_of_labels = rows <= len(folders) and folders <= cells
    return not (is_of_labels or ids.isdisjoint(cells))


def _by_name(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    by_name = defaultdict(list)
    for path in files:
        if is_image_file(path) and path.is_relative_to(folder):
            for name in (str(path), str(path.with_suffix("")), path.name, path.stem):
                by_name[name].append(path)
    return by_name


def _images_meant(cell: str, folder: Path, by_name: dict[str, list[Path]]) -> list[Path]:
    """By its path, or else by its name, with or without the ending. Nearer ones go first."""
    written = cell.strip().replace("\\", "/")
    path = Path(os.path.normpath(folder / written))
    named = by_name.get(str(path)) or by_name.get(written, [])
    return [image for image in named if image.is_relative_to(folder)] or named or [path]
