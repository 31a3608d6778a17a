"""The global and cluster models of a job's levels, saved for a site that comes later."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedloom.errors import InputError, first_line
from fedloom.storage.files import replacing_folder
from fedloom.tensors import Tensors, from_bytes, save_tensors

FORMAT = 1

_INDEX = "levels.json"


def save_shared_levels(levels: Mapping[int, Sequence[Tensors]], path: Path) -> None:
    with replacing_folder(path) as folder:
        for level, models in levels.items():
            for cluster, model in enumerate(models):
                save_tensors(model, _file(folder, level, cluster))
        counts = {level: len(models) for level, models in levels.items()}
        index = json.dumps({"format": FORMAT, "clusters": counts})
        (folder / _INDEX).write_text(index + "\n", encoding="utf-8")


def load_shared_levels(folder: Path) -> dict[int, list[Tensors]]:
    try:
        index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
        if index["format"] != FORMAT:
            raise ValueError(f"they have format {index['format']}. Upgrade Fedloom to open them.")
        return {
            int(level): [from_bytes(_file(folder, level, n).read_bytes()) for n in range(count)]
            for level, count in index["clusters"].items()
        }
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the levels in {folder}: {first_line(error)}") from error


def _file(folder: Path, level: int, cluster: int) -> Path:
    return folder / f"level-{int(level)}-cluster-{cluster}.safetensors"
