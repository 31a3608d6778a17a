"""Clears a simulated site's folder of the rows and image features that the first release kept."""

import shutil
from pathlib import Path


def remove_row_copies(root: Path, job: str = "*") -> None:
    """`root` holds the sites' folders. All of it can be made again from the source."""
    for pattern in (f"*/jobs/{job}/rows", f"*/jobs/{job}/.rows.*", ".features"):
        for folder in root.glob(pattern):
            shutil.rmtree(folder)
    for link in filter(Path.is_symlink, [site / "features" for site in root.glob("*/")]):
        link.unlink()


def quoting_logs(root: Path) -> list[Path]:
    """Logs with whole errors. The audit log beside each has them too, and may not be rewritten."""
    return [log for log in sorted(root.glob("*/site.log")) if b"Traceback (" in log.read_bytes()]
