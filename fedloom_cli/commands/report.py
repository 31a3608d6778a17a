"""fedloom report DIR"""

from argparse import Namespace

from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.report.page import write_study_report
from server_app.outputs.folder import OutputFolder
from server_app.report.page import write_report


def run(arguments: Namespace) -> None:
    output, study = OutputFolder(arguments.folder), StudyFolder(arguments.folder)
    if study.holds_study():
        write_study_report(study)
    else:
        write_report(output)
    print(f"Wrote {output.report}")
