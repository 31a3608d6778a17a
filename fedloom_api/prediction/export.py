"""Copies a predictor out of a job's or a site's folder."""

import shutil
from pathlib import Path

from fedloom.errors import InputError
from fedloom.report.wording import print_warning
from fedloom.storage.files import replacing_folder, require_empty
from fedloom_api.prediction.folders import at_site, in_job, open_predictor
from tasks.predictor import DESCRIPTION


def copy_predictor(folder: Path, out: Path, site: str | None, job: str | None) -> Path:
    """Returns where it was found."""
    source = _source(folder, out, site, job)
    with replacing_folder(out) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)
    return source


def merge_predictor(
    folder: Path, out: Path, site: str | None, job: str | None, model: Path | None, dtype: str
) -> str:
    """Returns what loads the merged model."""
    source = _source(folder, out, site, job)
    from tasks.models.serving import save_merged  # transformers takes seconds to import

    return save_merged(open_predictor(source, folder, model), out, dtype)


def _source(folder: Path, out: Path, site: str | None, job: str | None) -> Path:
    is_job = any((folder / name).exists() for name in (DESCRIPTION, "summary.json"))
    if job and is_job:
        raise InputError(f"--job is for a site's folder, and {folder} holds a single job.")
    if site and not is_job:
        raise InputError(f"--site is for a job's output folder, which {folder} is not.")
    source = in_job(folder, site, print_warning) if is_job else at_site(folder, job)
    require_empty(out)
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} lies within the predictor's own folder. Choose another --out.")
    return source
