"""fedloom provision FEDERATION.toml --out DIR"""

from argparse import Namespace

from fedloom.errors import InputError
from fedloom.recipe.toml_file import read_toml, validated
from fedloom_api.provisioning.federation_file import FederationFile
from fedloom_api.provisioning.kits import Provisioning


def run(arguments: Namespace) -> None:
    path, out = arguments.federation, arguments.out
    federation = validated(FederationFile, read_toml(path), str(path), {"folder": path.parent})
    provisioning = Provisioning(federation, out, arguments.renew)
    try:
        provisioning.run()
    except OSError as error:
        raise InputError(f"Cannot write the kits in {out}: {error}") from error
    print("\n".join(provisioning.changes) or "No key or certificate had to change.")
    if provisioning.changes:
        print(f"The kits are in {out}. Copy the coordinator's to it, even while it runs.")
