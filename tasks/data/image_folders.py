"""Reads a folder of images, whose labels are in a table or else are the subfolders' names."""

import os
from pathlib import Path

from fedloom.errors import InputError
from tasks.data.cells import Unusable
from tasks.data.formats import file_records
from tasks.data.layout import Layout, Records
from tasks.data.listing import files_below, first_record, is_data_file, is_paper, plain_stem
from tasks.data.split_names import splits_in, without_split

METADATA = "metadata"  # the name of the table in the hub's image folders

# With those that cannot be decoded, so that they are refused and not taken for stray files.
_IMAGE_ENDINGS = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".pnm", ".ppm", ".avif", ".heic", ".heif", ".jp2", ".jxl", ".dng"),
    *(".dcm", ".dicom", ".ima", ".nii", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".czi"),
}
_ENDINGS_SHOWN = 10


def is_image_file(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _IMAGE_ENDINGS


def image_tables(files: list[Path], layout: Layout) -> list[Path]:
    """The data files that list images. A JSON file of an image's name describes only that one."""
    beside = {path.with_suffix(".json") for path in files if is_image_file(path)}
    others = (path for path in files if not is_image_file(path) and path not in beside)
    return [path for path in others if is_data_file(path, layout) and _lists_images(path, layout)]


def split_folders(source: Path, files: list[Path]) -> dict[str, str]:
    """Each subfolder with its split. Empty if they are labels: a train is also a thing to see."""
    images = [path.relative_to(source).parts for path in files if is_image_file(path)]
    outer = {parts[0]: splits_in(parts[0]) for parts in images if len(parts) > 1}
    named = {name: min(splits) for name, splits in outer.items() if len(splits) == 1}
    has_both = "train" in named.values() and len(set(named.values())) > 1
    if len(named) == len(outer) and (has_both or not any(map(without_split, named))):
        loose = [parts[0] for parts in images if len(parts) == 1]
        if named and loose:
            raise InputError(
                f"{source}: move the image {loose[0]} into one of its splits' folders."
            )
        return named
    if has_both and any(len(parts) > 2 for parts in images if parts[0] in named):
        raise InputError(
            f"{source}: some of its folders name splits, but {min(outer.keys() - named)!r} does "
            "not. Move that one away, or into a split's folder."
        )
    return {}


def image_records(source: Path, within: str, layout: Layout, notes: list[str]) -> Records:
    """Those of the subfolder `within`, if one is named. Without labels, one image will do too."""
    root = source / within if source.is_dir() else source.parent
    found = list(files_below(source)) if source.is_dir() else [source]
    own = [path for path in found if path.is_relative_to(root)]
    images = sorted(filter(is_image_file, own))
    if not images:
        raise InputError(f"The folder {source / within} holds no image.")
    image, *labels = (
        layout.mapped.get(name) or name
        for name in (layout.columns.images[0], *layout.columns.labels)
    )
    if labels and not within and (splits := split_folders(source, found)):
        raise InputError(f"{source}: its folders ({', '.join(splits)}) name splits. Give one.")
    tables = image_tables(found, layout) if labels else []
    others = set(own) - {*images, *tables}
    if endings := [path.suffix.lower()[:10] or "none" for path in others if not is_paper(path)]:
        shown = ", ".join(sorted(set(endings))[:_ENDINGS_SHOWN])
        notes.append(f"{len(endings):,} of the files are no images (endings: {shown}).")
    if tables:
        yield from _listed_images(source, root, tables, images, layout)
        return
    files = [path.relative_to(root) for path in images]
    if labels:
        _require_label_folders(root, files, len(labels))
    for file in files:
        name, folders = file.as_posix(), dict(zip(labels, file.parts, strict=False))
        yield name, {"file": name, image: str(root / file), **folders}


def _lists_images(path: Path, layout: Layout) -> bool:
    try:
        _, record = next(file_records(path, layout, []))
    except StopIteration:
        return False
    except InputError:  # it may hold the labels, and reading it names the cause
        return path.suffix.lower() != ".json"
    if not isinstance(record, dict):
        return path.suffix.lower() != ".json"
    read = layout.sources(record)
    return (
        layout.columns.images[0] in read
        or any(is_image_file(Path(cell)) for cell in record.values() if isinstance(cell, str))
        or (bool(read) and plain_stem(path).lower() == METADATA)
    )


def _listed_images(
    source: Path, root: Path, tables: list[Path], images: list[Path], layout: Layout
) -> Records:
    unlisted = set(images)
    for table in tables:
        if not (table.is_relative_to(root) or table.parent == source):
            continue
        for place, record in file_records(table, layout, []):
            place = f"{table.relative_to(source)}, {place}"
            if not isinstance(record, dict):
                yield place, record
                continue
            if layout.lacking(record) and not layout.fits(first_record(table, layout)):
                raise InputError(
                    f"{source}/{place}: {layout.missing(record)} If the subfolders are the "
                    "labels, move the table out of the folder."
                )
            header = layout.sources(record).get(layout.columns.images[0], [""])[0]
            if isinstance(written := record.get(header), str) and written.strip():
                path = Path(os.path.normpath(table.parent / written.strip().replace("\\", "/")))
                if path.is_relative_to(source) and not path.is_relative_to(root) and path.exists():
                    continue  # it is in another split's folder
                unlisted.discard(path)
                record = record | {header: str(path)}
            yield place, record
    for path in sorted(unlisted):
        reason = f"the image has no label, since {tables[0].name} does not list it."
        yield path.relative_to(root).as_posix(), Unusable(reason)


def _require_label_folders(source: Path, files: list[Path], depth: int) -> None:
    example = "/".join(["LABEL"] * depth)
    if loose := [file for file in files if len(file.parts) <= depth]:
        raise InputError(
            f"{source}: the image {loose[0]} has no label. Keep every image in a subfolder for "
            f"its label, as in {example}/{loose[0].name}, or add a {METADATA}.csv with the columns "
            "file_name and label."
        )
    inner = {file.parts[: depth + 1] for file in files if len(file.parts) > depth + 1}
    if all(len(file.parts) > depth + 1 for file in files) and (
        len({parts[-1] for parts in inner}) < len(inner)
    ):
        raise InputError(
            f"{source}: cannot tell which folder of {files[0]} is its label, since the inner names "
            f"repeat. Give the folder just above the labels, such as {source / files[0].parts[0]}."
        )
