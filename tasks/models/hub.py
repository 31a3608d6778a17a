"""Finds a model's files on this machine, and asks the hub only when they are not here yet."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from fedloom.errors import InputError, first_line
from fedloom.kits.hub_token import kit_token, where_the_token_goes
from fedloom.messages import ModelDigests
from fedloom.recipe.task_kinds import UNTRAINED_MODELS

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*/model.safetensors"]
# A sentence embedder has its pooling in numbered folders. Any others hold copies in other formats.
_OTHER_FOLDERS = "[!0-9]*/*"
_SETTINGS_FILES = ("config.json", "modules.json", "preprocessor_config.json", "[0-9]*/*")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    revision: str | None  # the hub's commit; None for a user's own folder

    def digests(self) -> ModelDigests:
        """Of the files that are loaded; a copy may hold others, such as a README."""
        settings = [path for pattern in _SETTINGS_FILES for path in self.folder.glob(pattern)]
        weights = [*settings, *_weight_files(self.folder)]
        tokenizer = {path for pattern in _TOKENIZER_FILES for path in self.folder.glob(pattern)}
        return ModelDigests(weights=_digest(weights), tokenizer=_digest(tokenizer))

    def fingerprint(self) -> str:
        """Changes whenever the model or its tokenizer does."""
        return self.revision or self.digests().model_dump_json()


def find_model(
    name: str,
    revision: str | None = None,
    key: str = "task.model",
    folders: Mapping[str, Path] | None = None,
) -> ModelFiles:
    """`key` is the recipe key to blame if there is no such model."""
    if name in UNTRAINED_MODELS:
        return ModelFiles(Path(os.devnull), None)  # a folder in which nothing is ever found
    transformers.logging.disable_progress_bar()
    name = str((folders or {}).get(name, name))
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
        raise InputError(f"{key}: {_why_not_fetched(name, error)}") from error
    if not _is_complete(folder):
        raise InputError(f"{key}: {name!r} holds no transformers model with PyTorch weights.")
    return ModelFiles(folder, folder.name)


def find_own_model(
    name: str,
    revision: str | None,
    folders: Mapping[str, Path],
    wanted: ModelDigests | None = None,
) -> ModelFiles:
    """A site's copy of a model, at the coordinator's `revision` only if the site holds that.

    The hub is asked whenever the copy is not the `wanted` one. Anyone can add a commit to a hub
    repository by opening a pull request, so a site downloads nothing but the main branch.
    """
    if name in folders or name in UNTRAINED_MODELS:
        return find_model(name, folders=folders)

    def copy() -> ModelFiles:
        return find_model(name, revision if revision and _cached(name, revision) else None)

    here = copy()
    if wanted is None or here.revision == revision or here.digests() == wanted:
        return here
    try:
        _download(name, None)  # the main branch may have moved on to that revision
    except Exception as error:
        _log.warning("The copy here may be out of date. %s", _why_not_fetched(name, error))
        return here
    return copy()


def _why_not_fetched(name: str, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    token = f"put a read token of that account {where_the_token_goes()}"
    if isinstance(answer, GatedRepoError):
        return (
            f"{name!r} is a gated model. Sign in at https://huggingface.co/{name}, accept its "
            f"terms, and {token}."
        )
    if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (401, 403):
        return (
            f"{name!r} is not a folder here, and the model hub refuses it (HTTP "
            f"{answer.response.status_code}). Check the name. If the model is private or gated, "
            f"get access with a hub account, and {token}."
        )
    return (
        f"{name!r} is not a folder here, and could not be fetched from the model hub "
        f"({first_line(error)}). Check the name and the connection, or give a model folder."
    )


def _cached(name: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    reads_input = any(any(folder.glob(p)) for p in ("tokenizer*", "vocab.*", "preprocessor*"))
    return folder if reads_input and _is_complete(folder) else None


def _download(name: str, revision: str | None) -> Path:
    token = kit_token()
    # Weights come last, so an interrupted download never passes for a complete one.
    for patterns in (_SMALL_FILES, ["model*.safetensors"], ["pytorch_model*.bin"]):
        path = snapshot_download(
            name,
            revision=revision,
            token=token,
            allow_patterns=patterns,
            ignore_patterns=[_OTHER_FOLDERS],
        )
        if _is_complete(Path(path)):
            break
    return Path(path)


def _is_complete(folder: Path) -> bool:
    return (folder / "config.json").is_file() and bool(_weight_files(folder))


def _weight_files(folder: Path) -> list[Path]:
    """Those of the first format that is all there."""
    for name in _WEIGHT_FILES:
        files, index = [folder / name], folder / f"{name}.index.json"
        if not files[0].is_file() and index.is_file():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            files = [folder / Path(shard).name for shard in set(shards)]
        if all(file.is_file() for file in files):
            return files
    return []


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        status = path.stat()
        digest.update(path.name.encode() + _file_digest(path, status.st_size, status.st_ctime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=1024)
def _file_digest(path: Path, *_version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
