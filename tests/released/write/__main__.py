"""Writes the archives with the released code, and with nothing of today's."""

import argparse
import json
import os
import shutil
import sys
import tarfile
from importlib import import_module
from pathlib import Path

ARCHIVES = Path(__file__).resolve().parents[1] / "archives"
ROOT = Path("/srv/example")
RELEASED_CODE = "aaaacb1f3f05c9841009f8d085cceba6d18e0439dcfe9cbef4d7846d190dcc62"


def write(names):
    import torch
    from fedloom.code_identity import code_digest
    from flwr.supercore.task_identity import TaskIdentity

    if code_digest() != RELEASED_CODE:
        sys.exit("That is not a checkout of commit 546a4a4.")
    torch.set_num_threads(1)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

    import bench

    for module in ("jobs", "predictors", "studies", "sources", "families"):
        import_module(module)

    for name in names or bench.WRITERS:
        ROOT.mkdir()
        os.chdir(ROOT)
        try:
            if name != "models":
                shutil.unpack_archive(ARCHIVES / "models.tar.xz", ROOT)
            shared = set(ROOT.rglob("*"))
            if expected := bench.WRITERS[name]():
                (ROOT / "expected.json").write_text(json.dumps(expected, indent=1))
            with tarfile.open(ARCHIVES / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(set(ROOT.rglob("*")) - shared):
                    archive.add(path, path.relative_to(ROOT), recursive=False, filter=anonymous)
        finally:
            shutil.rmtree(ROOT)
        print(f"Wrote {name}.")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of commit 546a4a4")
    parser.add_argument("names", nargs="*", help="the archives to write (default: all)")
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout.resolve()))
    os.environ.update(HF_HUB_CACHE=str(ROOT / "hub"), HF_HUB_OFFLINE="1")
    write(arguments.names)
