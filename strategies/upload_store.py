"""Sites' uploads on disk, so that the coordinator's memory does not grow with their number.

A merge then reads them one tensor at a time and in site order, however they arrived.
"""

import math
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from fedloom.tensors import TensorView, under, without


class UploadStore:
    """A file without a name. It goes with the last upload that is in use, or with the process."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def keep(self, tensors: TensorView) -> "StoredUpload":
        places = {}
        self._file.seek(self._end)
        for name, tensor in tensors.items():
            places[name] = _Place(self._end, tensor.shape, tensor.dtype)
            rest = _memory_of(tensor.contiguous())
            while rest:
                rest = rest[self._file.write(rest) :]
            self._end += tensor.nbytes
        return StoredUpload(self, places)

    def fill(self, tensor: torch.Tensor, offset: int) -> torch.Tensor:
        self._file.seek(offset)
        rest = _memory_of(tensor)
        while rest:
            if not (count := self._file.readinto(rest)):
                raise OSError("the stored uploads end too early")
            rest = rest[count:]
        return tensor


@dataclass(frozen=True, slots=True)
class _Place:
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class StoredUpload(Mapping[str, torch.Tensor]):
    """Reads a tensor each time that it is asked for, and holds on to none."""

    def __init__(self, store: UploadStore, places: dict[str, _Place]) -> None:
        self.store = store
        self.places = places

    def __getitem__(self, name: str) -> torch.Tensor:
        place = self.places[name]
        return self.store.fill(torch.empty(place.shape, dtype=place.dtype), place.offset)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True, eq=False)
class Completed(Mapping[str, torch.Tensor]):
    """`whole | upload`, for an upload of some of its names, none of them read."""

    upload: TensorView
    whole: TensorView

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.upload[name] if name in self.upload else self.whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)


def split(prefix: str, upload: TensorView) -> tuple[TensorView, TensorView]:
    """The tensors `without` the prefix and those `under` it, none of them read."""
    if not isinstance(upload, StoredUpload):
        return without(prefix, upload), under(prefix, upload)
    store, places = upload.store, upload.places
    return StoredUpload(store, without(prefix, places)), StoredUpload(store, under(prefix, places))


def stretch(upload: TensorView, name: str, start: int, stop: int) -> torch.Tensor:
    """`upload[name].flatten()[start:stop]`, without reading the rest."""
    if not isinstance(upload, StoredUpload):
        return upload[name].flatten()[start:stop]
    place = upload.places[name]
    part = torch.empty(min(stop, math.prod(place.shape)) - start, dtype=place.dtype)
    return upload.store.fill(part, place.offset + start * place.dtype.itemsize)


def _memory_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
