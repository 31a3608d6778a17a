"""fedloom keygen DIR"""

from argparse import Namespace

from fedloom.errors import InputError
from fedloom_api.provisioning.site_kit import KEY_NAME, PUBLIC_KEY_NAME, key_pair


def run(arguments: Namespace) -> None:
    folder = arguments.folder
    if (folder / KEY_NAME).exists():
        raise InputError(f"{folder / KEY_NAME} exists, and a private key is never overwritten.")
    try:
        key_pair(folder)
    except OSError as error:
        raise InputError(f"Cannot write a key in {folder}: {error.strerror}.") from None
    print(f"Keep {folder / KEY_NAME} here. Send {folder / PUBLIC_KEY_NAME} to the operators.")
