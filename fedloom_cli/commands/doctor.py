"""fedloom doctor [KIT]"""

from argparse import Namespace

from client_app.site_file import load_site_file
from fedloom.errors import JobError
from fedloom.wording import printable
from fedloom_cli.checkup import examine

_ADVICE = (
    "Join with `fedloom site`. A stock flower-supernode would run the coordinator's code, and "
    "then nothing in site.toml binds."
)


def run(arguments: Namespace) -> None:
    failed = []
    for finding in examine(load_site_file(arguments.kit, arguments.state)):
        print(printable(f"{finding.verdict:<8}{finding.check:<8}{finding.text}"), flush=True)
        if finding.verdict == "failed":
            failed.append(finding.check)
    print(f"\n{_ADVICE}")
    if failed:
        raise JobError(f"This site is not ready: {', '.join(dict.fromkeys(failed))}.")
