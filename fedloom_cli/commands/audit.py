"""fedloom audit STATE"""

from argparse import Namespace

from client_app.gate.audit import verify
from fedloom.storage.site_folder import SiteFolder


def run(arguments: Namespace) -> None:
    path = arguments.state
    chain = verify(path if path.is_file() else SiteFolder(path).audit_log, arguments.head)
    print(f"The chain of {chain.entries:,} entries is whole. Its head is {chain.head}")
    if chain.unfinished_bytes:
        print(f"Not verified: {chain.unfinished_bytes:,} bytes of an unfinished line after it.")
