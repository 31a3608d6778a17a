"""fedloom export DIR --out DIR [--merged]"""

import shutil
from argparse import Namespace
from pathlib import Path

from fedloom.errors import InputError
from fedloom.report.wording import print_warning
from fedloom.storage.files import replacing_folder, require_empty
from fedloom_api.prediction.folders import at_site, in_job, open_predictor
from tasks.predictor import DESCRIPTION


def run(arguments: Namespace) -> None:
    if (arguments.dtype or arguments.model) and not arguments.merged:
        raise InputError("--dtype and --model need --merged.")
    folder, out = _predictor_folder(arguments), arguments.out
    require_empty(out)
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{out} lies within the predictor's own folder. Choose another --out.")
    if not arguments.merged:
        with replacing_folder(out) as draft:
            shutil.copytree(folder, draft, dirs_exist_ok=True)
        print(f"Copied the predictor in {folder} to {out}. Use it with `fedloom predict`.")
        return

    from tasks.models.serving import save_merged  # transformers takes seconds to import

    predictor = open_predictor(folder, arguments.folder, arguments.model)
    loader = save_merged(predictor, out, arguments.dtype or "float32")
    print(f"Wrote {out}. Load it with transformers' {loader}.from_pretrained.")


def _predictor_folder(arguments: Namespace) -> Path:
    folder: Path = arguments.folder
    if any((folder / name).exists() for name in (DESCRIPTION, "summary.json")):
        if arguments.job:
            raise InputError(f"--job is for a site's folder, and {folder} holds a single job.")
        return in_job(folder, arguments.site, print_warning)
    if arguments.site:
        raise InputError(f"--site is for a job's output folder, which {folder} is not.")
    return at_site(folder, arguments.job)
