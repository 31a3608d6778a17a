"""A trained predictor: asking it, and merging it into its model. Imports torch on first use."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from fedloom.errors import InputError
from fedloom.storage.files import require_empty

if TYPE_CHECKING:
    from fedloom_api.prediction.rows import LoadedPredictor
    from tasks.data.inputs import InputRow
    from tasks.predictor import Predictor as Saved

Place = str | os.PathLike[str]
Precision = Literal["float32", "bfloat16", "float16"]


def absolute(place: Place) -> Path:
    return Path(place).expanduser().absolute()


class Predictor:
    """Its model is loaded for the first prediction, and then kept."""

    def __init__(self, saved: "Saved", job_names: Mapping[str, str]) -> None:
        self._saved = saved
        self._job_names = job_names

    def predict(
        self, inputs: Iterable[Place | Mapping[str, Any]], max_new_tokens: int = 128
    ) -> list[dict[str, Any]]:
        """Each input with its `prediction`, and a classifier's `probability` and `probabilities`.

        An input is a row, or just an instruction, a text, an image file's path or a label. A
        blank one has None for each.
        """
        if isinstance(inputs, str | os.PathLike | Mapping):
            raise InputError("predict takes a list of inputs. Put a single one in brackets.")
        if hasattr(inputs, "columns"):  # it would yield its columns' names, which pass for texts
            raise InputError('predict takes a list of rows. Pass table.to_dict("records").')
        rows = [self._row(number, given) for number, given in enumerate(inputs)]
        return self._predict(rows, max_new_tokens)

    def predict_file(
        self,
        path: Place,
        columns: Mapping[str, str] | None = None,
        max_new_tokens: int = 128,
        *,
        encoding: str | None = None,
    ) -> list[dict[str, Any]]:
        """For any data file or a folder of images. `columns` gives names other than the job's."""
        rows = self._loaded.inputs_in(absolute(path), columns or {}, encoding, warnings.warn)
        return self._predict(rows, max_new_tokens)

    def save_merged(self, out: Place, dtype: Precision = "float32") -> Path:
        """Does what `fedloom export --merged` does."""
        from tasks.models.serving import save_merged

        if dtype not in get_args(Precision):
            raise InputError(f"dtype must be one of {', '.join(get_args(Precision))}.")
        require_empty(path := absolute(out))
        save_merged(self._saved, path, dtype)
        return path

    @cached_property
    def _loaded(self) -> "LoadedPredictor":
        from fedloom_api.prediction.rows import LoadedPredictor

        return LoadedPredictor(self._saved, self._job_names)

    def _predict(self, rows: "list[InputRow]", max_new_tokens: int) -> list[dict[str, Any]]:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")
        return list(self._loaded.predict(rows, max_new_tokens))

    def _row(self, number: int, given: Any) -> "InputRow":
        from tasks.data.inputs import InputRow

        if isinstance(given, str | os.PathLike):
            return self._loaded.input_of(os.fspath(given))
        columns = self._loaded.columns
        if _is_blank(given):
            return InputRow(dict.fromkeys(columns.required), None)
        row: dict[str, Any] = {}
        cells = dict(given) if isinstance(given, Mapping) else {}
        for name in columns.names:
            own = self._loaded.job_names.get(name, name)
            key = own if own in cells else name
            if key not in cells and name in columns.required:
                raise InputError(
                    f"Input {number} has no {own!r}. A row needs: {', '.join(columns.required)}."
                )
            if _is_blank(cell := cells.get(key)):
                continue
            if name in columns.images:
                row[name] = _image(number, cell)
            else:
                row[name] = _text(number, cell, name, is_label=name in columns.labels)
        return InputRow(cells, row if row.keys() >= set(columns.required) else None)


def load_predictor(
    folder: Place, site: str | None = None, *, model: Place | None = None
) -> Predictor:
    """From a job's or a predictor's folder. `model` is the base model's, if that has moved."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from fedloom_api.prediction.folders import in_job, job_columns, open_predictor

    path, moved = absolute(folder), None if model is None else absolute(model)
    own = in_job(path, site, warnings.warn)
    return Predictor(open_predictor(own, path, moved), job_columns(own))


def _is_blank(cell: Any) -> bool:
    """pandas fills an empty cell with NaN."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _text(number: int, cell: Any, name: str, is_label: bool) -> str:
    """As the same cell of a data file is read."""
    from tasks.data.rows.cells import as_name, as_text

    try:
        return as_name(cell, name) if is_label else as_text(cell, name)
    except ValueError as error:
        raise InputError(f"Input {number}: {error}") from None


def _image(number: int, cell: Any) -> bytes:
    from tasks.data.images import check_image

    try:
        data = cell if isinstance(cell, bytes) else absolute(cell).read_bytes()
        check_image(data)
    except (OSError, TypeError) as error:
        raise InputError(f"Input {number}: give an image file's path or bytes ({error}).") from None
    except ValueError as error:
        raise InputError(f"Input {number}: the image {error}") from None
    return data
