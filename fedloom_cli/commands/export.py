"""fedloom export SITE_DIR --out DIR"""

import shutil
from argparse import Namespace
from pathlib import Path

from client_app.site_file import FILE_NAME, load_site_file
from fedloom.errors import InputError, suggestion
from fedloom.files import replacing_folder, require_empty
from tasks.predictor import DESCRIPTION


def run(arguments: Namespace) -> None:
    folder: Path = arguments.folder
    state = load_site_file(folder).state if (folder / FILE_NAME).exists() else folder
    found = sorted(state.glob(f"jobs/*/[!.]*/{DESCRIPTION}"), key=lambda path: path.stat().st_mtime)
    kept = {path.parent.parent.name: path.parent for path in found}
    if not kept:
        raise InputError(
            f"{state} holds no predictor. A site keeps one at the end of a job whose method gives "
            "each site its own, such as femam."
        )
    job = arguments.job or list(kept)[-1]
    if job not in kept:
        raise InputError(f"The site kept no predictor from {job!r}. {suggestion(job, kept)}")
    require_empty(arguments.out)
    with replacing_folder(arguments.out) as draft:
        shutil.copytree(kept[job], draft, dirs_exist_ok=True)
    print(f"Wrote the predictor of {job} to {arguments.out}. Use it with `fedloom predict`.")
