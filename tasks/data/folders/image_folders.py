"""Reads a folder of images, whose labels are in a table or else are the subfolders' names."""

from collections.abc import Callable
from pathlib import Path

from fedloom.errors import InputError
from fedloom.report.wording import listed
from tasks.data.folders.image_tables import METADATA, image_tables, listed_images
from tasks.data.folders.listing import files_below, is_image_file, is_paper, plain_stem
from tasks.data.folders.split_names import splits_in, without_split
from tasks.data.rows.schema import Records, Schema

_ENDINGS_SHOWN = 10


def split_folders(source: Path, files: list[Path]) -> dict[str, str]:
    """Each subfolder with its split. Empty if they are labels: a train is also a thing to see."""
    images = [path.relative_to(source).parts for path in files if is_image_file(path)]
    wrappers = _wrappers(images, 1, is_meant=splits_in)
    images = [parts[len(wrappers) :] for parts in images]
    source = source.joinpath(*wrappers)
    outer = {parts[0]: splits_in(parts[0]) for parts in images if len(parts) > 1}
    named = {name: min(splits) for name, splits in outer.items() if len(splits) == 1}
    has_both = "train" in named.values() and len(set(named.values())) > 1
    if len(named) == len(outer) and (has_both or not any(map(without_split, named))):
        loose = [parts[0] for parts in images if len(parts) == 1]
        if named and loose:
            raise InputError(
                f"{source}: move the image {loose[0]} into one of its splits' folders."
            )
        return {"/".join((*wrappers, name)): split for name, split in named.items()}
    if has_both and any(len(parts) > 2 for parts in images if parts[0] in named):
        raise InputError(
            f"{source}: some of its folders name splits, but {min(outer.keys() - named)!r} does "
            "not. Move that one away, or into a split's folder."
        )
    return {}


def image_records(source: Path, within: str, schema: Schema, notes: list[str]) -> Records:
    """Those of the subfolder `within`, if one is named. Without labels, one image will do too."""
    root = source / within if source.is_dir() else source.parent
    found = list(files_below(source)) if source.is_dir() else [source]
    own = [path for path in found if path.is_relative_to(root)]
    images = sorted(filter(is_image_file, own))
    if not images:
        raise InputError(f"The folder {source / within} holds no image.")
    image, *labels = (
        schema.mapped.get(name) or name
        for name in (schema.columns.images[0], *schema.columns.labels)
    )
    if labels and not within and (splits := split_folders(source, found)):
        raise InputError(f"{source}: its folders ({', '.join(splits)}) name splits. Give one.")
    tables = image_tables(found, schema) if labels else []
    others = set(own) - {*images, *tables}
    if endings := [path.suffix.lower()[:10] or "none" for path in others if not is_paper(path)]:
        shown = ", ".join(sorted(set(endings))[:_ENDINGS_SHOWN])
        notes.append(f"{len(endings):,} of the files are no images (endings: {shown}).")
    named = set[str]().union(*(splits_in(plain_stem(table)) for table in tables))
    if len(named) > 1 and not within:
        raise InputError(
            f"{source}: the names of {listed([table.name for table in tables])} give splits. Move "
            "them to the top of the folder, and give each image's path from there."
        )
    if tables:
        yield from listed_images(source, root, tables, found, schema)
        return
    above = root
    if labels:
        known = _labels_of_splits(source, found) if within else set()
        paths = [path.relative_to(root).parts for path in images]
        above = root.joinpath(*_wrappers(paths, len(labels), is_meant=known.__contains__))
        _require_label_folders(above, [path.relative_to(above) for path in images], len(labels))
    for path in images:
        name = path.relative_to(root).as_posix()
        folders = dict(zip(labels, path.relative_to(above).parts, strict=False))
        yield name, {"file": name, image: str(path), **folders}


def _wrappers(
    images: list[tuple[str, ...]], depth: int, is_meant: Callable[[str], object]
) -> list[str]:
    """The lone folders, such as unpacking leaves, that have `depth` more levels in them."""
    found = []
    for level in range(min(map(len, images), default=0) - depth - 1):
        name, *others = {parts[level] for parts in images}
        if others or is_meant(name):
            break
        found.append(name)
    return found


def _labels_of_splits(source: Path, files: list[Path]) -> set[str]:
    """A split that has only one of them is not wrapped in it."""
    labels: set[str] = set()
    for split in split_folders(source, files):
        own = (
            path for path in files if is_image_file(path) and path.is_relative_to(source / split)
        )
        names = {path.relative_to(source / split).parts[0] for path in own}
        labels |= names if len(names) > 1 else set()
    return labels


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
