"""The model hub's token, as a file in a kit: that reaches a service however it is deployed."""

import os
import re
from pathlib import Path

from fedloom.errors import InputError

FILE_NAME = "hub.token"
_FILE_VARIABLE = "FEDLOOM_HUB_TOKEN_FILE"


def offer_kit_token(kit_folder: Path) -> Path:
    """To this process and those that it starts. The file may come later, or never."""
    os.environ[_FILE_VARIABLE] = str(path := kit_folder / FILE_NAME)
    return path


def kit_token() -> str | None:
    """Without one, the hub's client looks for HF_TOKEN and a saved login."""
    if (name := os.environ.get(_FILE_VARIABLE)) is None:
        return None
    try:
        token = Path(name).read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if not re.fullmatch(r"[\w.-]+", token, re.ASCII):  # the client's error would quote it
        raise InputError(f"{name} must hold the hub's token and nothing else, in UTF-8.")
    return token


def where_the_token_goes() -> str:
    """Ends the sentence "Put the token …"."""
    if name := os.environ.get(_FILE_VARIABLE):
        return f"in {name}, the file {FILE_NAME} of the kit (under Kubernetes, of the kit's Secret)"
    return "in the variable HF_TOKEN, or run `hf auth login`"
