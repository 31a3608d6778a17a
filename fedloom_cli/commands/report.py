"""fedloom report DIR"""

from argparse import Namespace

from server_app.outputs import OutputFolder
from server_app.report.page import write_report


def run(arguments: Namespace) -> None:
    output = OutputFolder(arguments.folder)
    write_report(output)
    print(f"Wrote {output.report}")
