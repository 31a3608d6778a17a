"""Finds a model's files on this machine, and asks the hub only when they are not here yet."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download, try_to_load_from_cache

from fedloom.errors import InputError, first_line

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    revision: str | None  # the hub's commit; None for a user's own folder

    def fingerprint(self) -> str:
        """Changes whenever the model or its tokenizer does."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for pattern in (*_SMALL_FILES, "*.safetensors", "pytorch_model*.bin"):
            for path in sorted(self.folder.glob(pattern)):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def find_model(name: str, revision: str | None = None, key: str = "task.model") -> ModelFiles:
    """`key` is the recipe key to blame if there is no such model."""
    transformers.logging.disable_progress_bar()
    if Path(name).is_absolute():
        folder = Path(name)
        if not folder.is_dir():
            raise InputError(f"{key}: there is no model folder {name}.")
        if not _is_complete(folder):
            raise InputError(f"{key}: {name} lacks a model's config.json or its weights.")
        return ModelFiles(folder, None)
    try:
        folder = _cached(name, revision) or _download(name, revision)
    except Exception as error:  # the hub client raises many unrelated types
        raise InputError(
            f"{key}: {name!r} is not a folder here, and could not be fetched from the model hub "
            f"({first_line(error)}). Check the name and the connection, or give a model folder."
        ) from error
    if not _is_complete(folder):
        raise InputError(f"{key}: {name!r} holds no transformers model with PyTorch weights.")
    return ModelFiles(folder, folder.name)


def _cached(name: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))
    return folder if has_tokenizer and _is_complete(folder) else None


def _download(name: str, revision: str | None) -> Path:
    # Weights come last, so an interrupted download never passes for a complete one.
    for patterns in (_SMALL_FILES, ["model*.safetensors"], ["pytorch_model*.bin"]):
        path = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
        if _is_complete(Path(path)):
            break
    return Path(path)


def _is_complete(folder: Path) -> bool:
    def has_weights(name: str) -> bool:
        index = folder / f"{name}.index.json"
        if not index.is_file():
            return (folder / name).is_file()
        shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
        return all((folder / shard).is_file() for shard in set(shards))

    return (folder / "config.json").is_file() and any(map(has_weights, _WEIGHT_FILES))
