"""Finds the parts of a source, and from their names the split and the site of each."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from fedloom.errors import InputError
from fedloom.report.wording import listed
from tasks.data.folders.image_folders import split_folders
from tasks.data.folders.image_tables import METADATA, image_tables, is_image_id
from tasks.data.folders.listing import (
    files_below,
    first_record,
    is_data_file,
    is_image_file,
    is_paper,
    plain_stem,
)
from tasks.data.folders.split_names import (
    is_bare_split,
    is_shard,
    singular,
    splits_in,
    without_split,
)
from tasks.data.formats.files import is_saved_data_set
from tasks.data.labels import name_key
from tasks.data.rows.schema import Schema, column_key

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


def parts_of(source: str, schema: Schema, sites: set[str] | None = None) -> list[Part]:
    """Either all of them name a site, or none does. `sites` are known if these are test rows."""
    folder = Path(source)
    if not (folder.is_absolute() and folder.is_dir()) or is_saved_data_set(folder):
        return [Part(source)]
    files = list(files_below(folder))
    if schema.columns.images and _is_image_folder(folder, files, schema):
        splits = split_folders(folder, files)
        return [Part(source, splits[name], within=name) for name in splits] or [Part(source)]
    return _named_parts(folder, _data_files(folder, files, schema), sites)


def require_trained_sites(parts: list[Part]) -> None:
    trained = {name_key(part.site) for part in parts if part.site and part.split == "train"}
    for part in parts:
        if trained and part.site and name_key(part.site) not in trained:
            raise InputError(
                f"{part.name}: by its name it holds the {part.split} rows of a site "
                f"{part.site!r}, which has no training file. Rename it after the site that its "
                "rows belong to, or without the split if it is a site of its own."
            )


def _is_image_folder(folder: Path, files: list[Path], schema: Schema) -> bool:
    """Sites' or splits' files may have their images beside them, and an image folder a table."""
    if not any(map(is_image_file, files)):
        return not any(is_data_file(path, schema) for path in files)
    tables = [path for path in image_tables(files, schema) if path.parent == folder]
    if len(tables) != 1:
        return not tables
    image, record = schema.columns.images[0], first_record(tables[0], schema)
    cells = {column_key(header): cell for header, cell in record.items()}
    header = column_key(schema.mapped.get(image, image))
    is_a_sites = header in cells and not is_image_id(cells[header])
    return plain_stem(tables[0]).lower() == METADATA or not is_a_sites


def _data_files(folder: Path, files: list[Path], schema: Schema) -> list[Path]:
    """Those directly in the folder or in a split's subfolder. If there are none, all below it."""

    def is_near(path: Path) -> bool:
        outer, *inner = path.relative_to(folder).parts
        return not inner or is_bare_split(outer)

    files = [path for path in files if not is_image_file(path)]
    if not (chosen := [path for path in filter(is_near, files) if is_data_file(path, schema)]):
        chosen = [path for path in files if is_data_file(path, schema)]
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
        elif path.parent.parent == folder and _has_rows(path, schema):
            raise InputError(
                f"{folder} holds data files, and so does its subfolder {path.parent.name}. Put "
                "them side by side, or move the subfolder away."
            )
    return chosen


def _has_rows(path: Path, schema: Schema) -> bool:
    return is_data_file(path, schema) and schema.fits(first_record(path, schema))


def _named_parts(folder: Path, files: list[Path], sites: set[str] | None) -> list[Part]:
    names = {path: (*path.relative_to(folder).parent.parts, plain_stem(path)) for path in files}
    if has_train := any("train" in _splits(name) for name in names.values()):
        names |= {p: (*n[:-1], singular(n[-1])) for p, n in names.items() if not _splits(n)}
    splits = {path: _splits(names[path]) for path in files}
    rests = {path: _beside_split(names[path]) for path in files}
    for path in [] if has_train else _named_as_sites(names, sites):
        splits[path], rests[path] = set(), names[path]
    _require_no_site_beside_train(folder, names, [path for path in files if not splits[path]])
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


def _named_as_sites(names: dict[Path, tuple[str, ...]], sites: set[str] | None) -> list[Path]:
    """Val de Grace and stress_test_clinic are sites, unless another name has the same rest."""
    deepest = min(map(len, names.values())) - 1
    level = next((n for n in range(deepest) if _differ({*names.values()}, n)), deepest)
    distinct = {name[level] for name in names.values()}
    uses = Counter(name_key(without_split(own)) for own in distinct)
    if sites is None:
        sites = {own for own in distinct if uses[name_key(without_split(own))] == 1}
    return [
        path
        for path, name in names.items()
        if name[level] in sites
        and _beside_split(name[level : level + 1])
        and not (is_shard(name[level]) or _splits(name[:level] + name[level + 1 :]))
    ]


def _require_no_site_beside_train(
    folder: Path, names: dict[Path, tuple[str, ...]], plain: list[Path]
) -> None:
    """What lies beside train.csv is more likely held out, under a name that is not known here."""
    for train, name in names.items():
        for level, own in enumerate(name):
            is_bare = splits_in(own) == {"train"} and not _beside_split((own,))
            for path in plain if is_bare else ():
                if names[path][:level] == name[:level]:
                    raise InputError(
                        f"{path}: its name gives no split, and it lies beside "
                        f"{train.relative_to(folder)}. Rename it to test or validation, or name "
                        "each training file after its site."
                    )


def _splits(names: tuple[str, ...]) -> set[str]:
    return set[str]().union(*map(splits_in, names))


def _beside_split(names: tuple[str, ...]) -> tuple[str, ...]:
    """A number after a split counts its shards, as in train_1. In 1_train it names a site."""
    *folders, stem = map(without_split, names)
    comes_first = names[-1].startswith(stem) and splits_in(names[-1])
    is_counted = stem.isdigit() and _splits(names) and not comes_first
    return tuple(filter(None, folders if is_counted else (*folders, stem)))


def _differ(names: set[tuple[str, ...]], level: int) -> bool:
    return len({name[level : level + 1] for name in names}) > 1
