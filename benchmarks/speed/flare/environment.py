"""FLARE's own virtual environment, which borrows this one's torch, transformers and PEFT."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from fedloom.errors import InputError

REQUIREMENT = "nvflare==2.9.0"


def prepare(cache: Path) -> Path:
    """Returns its interpreter. Only the first call needs a package index."""
    folder = cache / REQUIREMENT.replace("==", "-")
    python, finished = folder / "bin" / "python", folder / "finished"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    borrowed = sysconfig.get_path("purelib")
    if not (finished.exists() and finished.read_text() == borrowed):
        venv.create(folder, clear=True, symlinks=True)
        (packages / "borrowed.pth").write_text(f"{borrowed}\n")
        if subprocess.run([python, "-m", "pip", "install", "--quiet", REQUIREMENT]).returncode:
            raise InputError(
                f"Could not install {REQUIREMENT} in {folder}. Run with --prepare where a package "
                "index can be reached, or leave FLARE out with --only."
            )
        finished.write_text(borrowed)
    shutil.copy(Path(__file__).with_name("loopback.py"), packages / "flare_loopback.py")
    (packages / "flare_loopback.pth").write_text("import flare_loopback\n")
    return python
