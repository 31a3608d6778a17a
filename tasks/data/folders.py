"""Finds the parts of a source, and from their names the split and the site of each."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedloom.errors import InputError
from fedloom.wording import listed
from tasks.data.formats import is_saved_data_set
from tasks.data.image_folders import METADATA, image_tables, is_image_file, split_folders
from tasks.data.layout import Layout, column_key
from tasks.data.listing import files_below, first_record, is_data_file, is_paper, plain_stem
from tasks.data.split_names import is_shard, splits_in, without_split

# Documents, code and settings. A file of any other kind may be a site's rows.
_NO_ROWS = {
    *(".md", ".rst", ".txt", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".pptx", ".html", ".bib"),
    *(".py", ".ipynb", ".r", ".rmd", ".sh", ".bat", ".sql", ".log", ".cff", ".md5", ".sha256"),
    *(".toml", ".yaml", ".yml", ".ini", ".cfg", ".lock", ".svg"),
}


@dataclass(frozen=True)
class Part:
    source: str  # a file, an image folder, a built-in name or a hub name
    split: str = "train"
    site: str | None = None
    within: str = ""  # of an image folder: the subfolder of one split

    @property
    def name(self) -> str:
        return f"{self.source}/{self.within}" if self.within else self.source


def parts_of(source: str, layout: Layout) -> list[Part]:
    """Either all of them name a site, or none does."""
    folder = Path(source)
    if not (folder.is_absolute() and folder.is_dir()) or is_saved_data_set(folder):
        return [Part(source)]
    files = list(files_below(folder))
    if layout.columns.images and _is_image_folder(folder, files, layout):
        splits = split_folders(folder, files)
        return [Part(source, splits[name], within=name) for name in splits] or [Part(source)]
    return _named_parts(folder, _data_files(folder, files, layout))


def _is_image_folder(folder: Path, files: list[Path], layout: Layout) -> bool:
    """Sites' or splits' files may have their images beside them, and an image folder a table."""
    if not any(map(is_image_file, files)):
        return not any(is_data_file(path, layout) for path in files)
    tables = [path for path in image_tables(files, layout) if path.parent == folder]
    if len(tables) != 1:
        return not tables
    image = layout.columns.images[0]
    headers = map(column_key, first_record(tables[0], layout))
    is_a_sites = column_key(layout.mapped.get(image, image)) in headers
    return plain_stem(tables[0]).lower() == METADATA or not is_a_sites


def _data_files(folder: Path, files: list[Path], layout: Layout) -> list[Path]:
    """Those directly in the folder or in a split's subfolder. If there are none, all below it."""

    def is_near(path: Path) -> bool:
        outer, *inner = path.relative_to(folder).parts
        return not inner or bool(splits_in(outer) and not without_split(outer))

    files = [path for path in files if not is_image_file(path)]
    if not (chosen := [path for path in filter(is_near, files) if is_data_file(path, layout)]):
        chosen = [path for path in files if is_data_file(path, layout)]
    if not chosen:
        raise InputError(f"The folder {folder} holds no data file. It needs one for each site.")
    stems: dict[Path, Path] = {}
    for path in chosen:
        if (twin := stems.setdefault(path.parent / plain_stem(path), path)) != path:
            raise InputError(f"{twin} and {path} have the same name. Keep one of them.")
    folders = {folder, *(path.parent for path in chosen)}
    for path in sorted(set(files) - set(chosen)):
        if path.parent in folders:
            is_copy = any(path.parent / stem in stems for stem in (path.stem, Path(path.stem).stem))
            if not (is_copy or is_paper(path) or path.suffix.lower() in _NO_ROWS):
                raise InputError(
                    f"Cannot read {path}. Save it as .xlsx or .csv, or move it out of the folder "
                    "if it holds no rows."
                )
        elif path.parent.parent == folder and _has_rows(path, layout):
            raise InputError(
                f"{folder} holds data files, and so does its subfolder {path.parent.name}. Put "
                "them side by side, or move the subfolder away."
            )
    return chosen


def _has_rows(path: Path, layout: Layout) -> bool:
    return is_data_file(path, layout) and layout.fits(first_record(path, layout))


def _named_parts(folder: Path, files: list[Path]) -> list[Part]:
    names = {path: (*path.relative_to(folder).parent.parts, plain_stem(path)) for path in files}
    splits = {path: set[str]().union(*map(splits_in, names[path])) for path in files}
    rests = {path: _beside_split(names[path]) for path in files}
    plain = {rests[path] for path in files if not splits[path]}
    if not any("train" in found for found in splits.values()):
        for path in files:  # a hospital may be called Val de Grace
            if splits[path] == {"validation"} and rests[path] and rests[path] not in plain:
                splits[path], rests[path] = set(), names[path]
    for path in files:
        if len(splits[path]) > 1:
            raise InputError(f"{path}: its name gives more than one split. Rename it.")
    parts = [Part(str(path), min(splits[path], default="train")) for path in files]

    is_flat = all(len(names[path]) == 1 and not is_shard(names[path][0]) for path in files)
    is_all_training = all(part.split == "train" for part in parts)
    if is_flat and is_all_training and (len(files) > 1 or not splits[files[0]]):
        return [replace(part, site=plain_stem(Path(part.source))) for part in parts]
    trained = {rests[Path(part.source)] for part in parts if part.split == "train"}
    distinct = trained or set(rests.values())
    if len(distinct) == 1:
        return parts
    # The first name in which the files differ is the site's.
    level = next(n for n in range(len(max(distinct, key=len))) if _differ(distinct, n))
    if nameless := [path.name for path in files if len(rests[path]) <= level]:
        raise InputError(
            f"{folder}: most files there name a site, but not {listed(nameless)}. Name files as in "
            "north_train.csv and north_test.csv, or only after their splits."
        )
    return [replace(part, site=rests[Path(part.source)][level]) for part in parts]


def _beside_split(names: tuple[str, ...]) -> tuple[str, ...]:
    """A number beside a split counts its shards, and names no site."""
    *folders, stem = map(without_split, names)
    is_counted = stem.isdigit() and any(map(splits_in, names))
    return tuple(filter(None, folders if is_counted else (*folders, stem)))


def _differ(names: set[tuple[str, ...]], level: int) -> bool:
    return len({name[level : level + 1] for name in names}) > 1
