"""The two kinds of data folder: one file per site, or one subfolder of images per label."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from fedloom.errors import InputError
from fedloom.wording import listed
from tasks.base import Columns
from tasks.data.formats import file_format, file_records
from tasks.data.layout import Layout, Records
from tasks.data.tables import has_header
from tasks.data.text_files import open_text

# With those that cannot be decoded, so that they are refused and not taken for stray files.
_IMAGE_ENDINGS = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".avif", ".dcm", ".heic", ".heif", ".jp2"),
}
_UNREADABLE_TABLES = (".xls", ".xlsb", ".ods", ".numbers")
_PAPERWORK = ("readme", "license", "licence")
_TRAINING_SPLITS = {"train", "training"}
_SPLITS = {*_TRAINING_SPLITS, "dev", "val", "valid", "validation", "test", "testing"}
_ENDINGS_SHOWN = 10
_HEADER_CHARACTERS = 10_000


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_ENDINGS


def is_site_folder(source: str, columns: Columns) -> bool:
    """Per-site files may have their images beside them, and an image folder a stray table."""
    folder = Path(source)
    if not (folder.is_absolute() and folder.is_dir()):
        return False
    if not columns.images:
        return True
    layout = Layout(columns)
    files = _data_files(folder, layout)
    return any(_lists_images(path, layout) for path in files) or (
        bool(files) and not any(map(is_image_file, _files_below(folder)))
    )


def site_files(folder: Path, columns: Columns, warn: Callable[[str], None]) -> dict[str, Path]:
    """The data files of a folder, by the site name that each file's name gives."""
    files: dict[str, Path] = {}
    for path in _data_files(folder, Layout(columns)):
        site = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
        if site in files:
            raise InputError(f"{files[site]} and {path} are both the file of site {site}.")
        files[site] = path
    unread = [
        path
        for path in _listed(folder)
        if not {path.stem, Path(path.stem).stem} & files.keys()  # else a copy of a site's file
        and not (is_image_file(path) or path.name.lower().startswith(_PAPERWORK))
    ]
    for path in unread:
        if path.suffix.lower() in _UNREADABLE_TABLES:
            raise InputError(f"Cannot read the site's file {path}. Save it as .xlsx or .csv.")
    if not files:
        raise InputError(f"The folder {folder} holds no data file. It needs one for each site.")
    if unread:
        names = listed([path.name for path in unread])
        warn(f"{folder}: these are not read as a site's rows: {names}.")
    return files


def image_records(source: Path, layout: Layout, notes: list[str]) -> Records:
    """Each label column is one level of subfolders. Without labels, one image will do too."""
    root = source if source.is_dir() else source.parent
    found = list(_files_below(source)) if source.is_dir() else [source]
    files = sorted(path.relative_to(root) for path in found if is_image_file(path))
    if not files:
        raise InputError(f"The folder {source} holds no image.")
    if others := [path.suffix.lower() or "none" for path in found if not is_image_file(path)]:
        endings = ", ".join(ending[:10] for ending in sorted(set(others))[:_ENDINGS_SHOWN])
        notes.append(f"{len(others):,} of the files are not read as images (endings: {endings}).")
    image, *labels = (
        layout.mapped.get(name, name) for name in (layout.columns.images[0], *layout.columns.labels)
    )
    if labels:
        _require_label_folders(source, files, len(labels))
    for file in files:
        name, folders = file.as_posix(), dict(zip(labels, file.parts, strict=False))
        yield name, {"file": name, image: str(root / file), **folders}


def _require_label_folders(source: Path, files: list[Path], depth: int) -> None:
    example = "/".join(["LABEL"] * depth)
    if loose := [file for file in files if len(file.parts) <= depth]:
        raise InputError(
            f"{source}: the image {loose[0]} has no label. Give a folder with one subfolder for "
            f"each label, and keep every image in one, as in {example}/{loose[0].name}."
        )
    inner = {file.parts[: depth + 1] for file in files if len(file.parts) > depth + 1}
    outer = {file.parts[0].lower() for file in files}
    if outer & _TRAINING_SPLITS and outer <= _SPLITS and (inner or len(outer) > 1):
        raise InputError(
            f"{source}: its folders ({', '.join(sorted(outer))}) name splits, not labels. Give the "
            "folder that has one subfolder for each label. Test images go in test_path."
        )
    if all(len(file.parts) > depth + 1 for file in files) and (
        len({parts[-1] for parts in inner}) < len(inner)
    ):
        raise InputError(
            f"{source}: cannot tell which folder of {files[0]} is its label, since the inner names "
            f"repeat. Give the folder just above the labels, such as {source / files[0].parts[0]}."
        )


def _is_stray(name: str) -> bool:
    """What file managers, archivers and an open spreadsheet leave behind."""
    return name.startswith((".", "~$")) or name in (
        "__MACOSX",
        "@eaDir",
        "Thumbs.db",
        "desktop.ini",
    )


def _listed(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise _unreadable(error) from None
    return [path for path in paths if not _is_stray(path.name) and not path.is_dir()]


def _data_files(folder: Path, layout: Layout) -> list[Path]:
    return [path for path in _listed(folder) if _is_data_file(path, layout)]


def _is_data_file(path: Path, layout: Layout) -> bool:
    if file_format(path) != ".txt":
        return file_format(path) is not None
    with open_text(path, []) as file:  # a table, or notes on the other files
        return "\t" in file.readline(_HEADER_CHARACTERS).strip() or has_header(path, layout)


def _files_below(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise _unreadable(error)

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not _is_stray(name) and not here.is_relative_to((here / name).resolve())  # a loop
        ]
        yield from (Path(parent, name) for name in names if not _is_stray(name))


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")


def _lists_images(path: Path, layout: Layout) -> bool:
    try:
        _, record = next(file_records(path, layout, []))
    except (InputError, StopIteration):
        return False
    return isinstance(record, dict) and layout.columns.images[0] in layout.sources(record)
