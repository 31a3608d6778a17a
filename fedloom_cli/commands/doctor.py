"""fedloom doctor [KIT]"""

from argparse import Namespace

from client_app.gate.site_file import FILE_NAME, load_site_file
from fedloom.errors import JobError
from fedloom.kits.hub_token import offer_kit_token
from fedloom.kits.settings import kit_file
from fedloom.report.wording import printable
from fedloom_api.checks.doctor import examine

_ADVICE = (
    "Join with `fedloom site`. A stock flower-supernode would run the coordinator's code, and "
    "then nothing in site.toml binds."
)


def run(arguments: Namespace) -> None:
    failed = []
    offer_kit_token(kit_file(arguments.kit, FILE_NAME).parent)
    for finding in examine(load_site_file(arguments.kit, arguments.state)):
        print(printable(f"{finding.verdict:<8}{finding.check:<8}{finding.text}"), flush=True)
        if finding.verdict == "failed":
            failed.append(finding.check)
    print(f"\n{_ADVICE}")
    if failed:
        raise JobError(f"This site is not ready: {', '.join(dict.fromkeys(failed))}.")
