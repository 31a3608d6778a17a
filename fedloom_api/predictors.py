"""A trained predictor: asking it, and merging it into its model. Imports torch on first use."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from fedloom.errors import InputError
from fedloom.storage.files import require_empty
from fedloom_api.arguments import StrPath, absolute

if TYPE_CHECKING:
    from fedloom_api.prediction.rows import LoadedPredictor
    from tasks.data.inputs import InputRow
    from tasks.predictor import Predictor as Saved

Precision = Literal["float32", "bfloat16", "float16"]


class Predictor:
    """Its model is loaded for the first prediction, and then kept."""

    def __init__(self, saved: "Saved", job_names: Mapping[str, str]) -> None:
        self._saved = saved
        self._job_names = job_names

    def predict(
        self, inputs: Iterable[StrPath | Mapping[str, Any]], max_new_tokens: int = 128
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
        path: StrPath,
        columns: Mapping[str, str] | None = None,
        max_new_tokens: int = 128,
        *,
        encoding: str | None = None,
    ) -> list[dict[str, Any]]:
        """For any data file or a folder of images. `columns` gives names other than the job's."""
        rows = self._loaded.inputs_in(absolute(path), columns or {}, encoding, warnings.warn)
        return self._predict(rows, max_new_tokens)

    def save_merged(self, out: StrPath, dtype: Precision = "float32") -> Path:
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
        if isinstance(given, str | os.PathLike):
            return self._loaded.input_of(os.fspath(given))
        return self._loaded.input_from(given, f"Input {number}", self._loaded.job_names)


def load_predictor(
    folder: StrPath, site: str | None = None, *, model: StrPath | None = None
) -> Predictor:
    """From a job's or a predictor's folder. `model` is the base model's, if that has moved."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from fedloom_api.prediction.folders import in_job, job_columns, open_predictor

    path, moved = absolute(folder), None if model is None else absolute(model)
    own = in_job(path, site, warnings.warn)
    return Predictor(open_predictor(own, path, moved), job_columns(own))
