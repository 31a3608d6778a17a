"""fedloom verdict DIR…"""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedloom.errors import InputError, JobError
from fedloom.report.wording import printable
from fedloom.runtime.extras import require_extras
from fedloom_api.studies.compared_jobs import Question, judge_jobs, judge_study
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.site_verdicts import SiteVerdicts
from fedloom_api.studies.text import amount, baseline_words, verdicts_text
from server_app.outputs.estimates import is_within_noise
from server_app.outputs.folder import FORMAT

_BREACHES_SHOWN = 20


def run(arguments: Namespace) -> None:
    margin = arguments.gate
    if margin is not None and not 0 <= margin < math.inf:
        raise InputError("--gate takes a margin of 0 or more, such as 0.02 for two points.")
    if arguments.strict and margin is None:
        raise InputError("--strict needs --gate, with the margin.")
    if arguments.report:
        require_extras("fedloom verdict --report", "report")
    verdicts = _judge(arguments)
    breaches = [] if margin is None else _breaches(verdicts, margin, arguments.strict)
    if arguments.report:
        from fedloom_api.studies.report.page import write_verdict_report

        write_verdict_report(arguments.report, verdicts, breaches)
    if arguments.json:
        gate = None if margin is None else {"margin": margin, "breaches": breaches}
        content = {"format": FORMAT, "verdicts": list(map(_as_json, verdicts)), "gate": gate}
        print(json.dumps(content, indent=2))
    else:
        print(printable("\n".join(map(verdicts_text, verdicts))))
    if breaches:
        more = len(breaches) - _BREACHES_SHOWN
        lines = breaches[:_BREACHES_SHOWN] + [f"and {more} more."] * (more > 0)
        raise JobError("\n  ".join([f"The gate is closed, at a margin of {margin:g}:", *lines]))
    if margin is not None and not arguments.json:
        print(f"The gate is open: nobody is worse off by more than {margin:g}.")


def _judge(arguments: Namespace) -> list[SiteVerdicts]:
    folders, study = arguments.folders, StudyFolder(arguments.folders[0])
    if len(folders) > 1 or not study.holds_study():
        # A shell completes a folder's path, so that stands for its name too.
        baseline = Path(arguments.baseline).name if arguments.baseline else None
        candidates = [Path(name).name for name in arguments.judge]
        return [judge_jobs(folders, Question(baseline, candidates, arguments.score))]
    question = Question(arguments.baseline, arguments.judge, arguments.score)
    verdicts = judge_study(study, question)
    if not verdicts:
        raise JobError(f"The study in {study.path} has no finished runs to compare yet.")
    if arguments.gate is not None:
        # Unless both are named, a failed run could change what is compared without a word.
        named = (
            {arguments.baseline, *arguments.judge}
            if arguments.baseline and arguments.judge
            else None
        )
        for cell in study.read_summary()["cells"]:
            if named is not None and cell["method"] not in named:
                continue
            closed = f"The gate is closed: a run of {cell['method']} on {cell['partition']} has no"
            if not cell.get("scores"):
                raise JobError(
                    f"{closed} scores. Finish the study, or leave it out with --baseline and "
                    "--judge."
                )
            if missing := cell["sites_missing"]:  # its other replicates would stand in for it
                raise JobError(
                    f"{closed} score for {missing[0]}. Delete {study.path / cell['folder']}, and "
                    "run the study again."
                )
    return verdicts


def _breaches(verdicts: Sequence[SiteVerdicts], margin: float, strict: bool) -> list[str]:
    lines = []
    for one in verdicts:
        place = "" if one.partition is None else f" on {one.partition}"
        gains = {finding.subject: finding.gains for finding in (*one.findings, one.overall)}
        for candidate, subject, loss in one.breaches(margin, strict):
            what = f"has no {one.score} {'with an interval ' * strict}to compare"
            if loss is not None:
                is_sure = not strict and not is_within_noise(gains[subject][candidate])
                what = (
                    f"{'is' if is_sure else 'may be'} worse off than {baseline_words(one)}, by "
                    f"{amount(loss, one.score)} of {one.score}"
                )
            lines.append(f"{candidate}{place}: {subject} {what}.")
        if strict and one.subgroup_column:
            unknown = f"withholds scores by {one.subgroup_column}."
            lines += [f"{site}{place} {unknown}" for site in one.withholding]
    return lines


def _as_json(verdicts: SiteVerdicts) -> dict[str, Any]:
    *findings, overall = [
        asdict(finding)
        | {"subject": finding.subject._asdict()}
        | {"verdicts": {name: finding.standing(name) for name in verdicts.candidates}}
        for finding in (*verdicts.findings, verdicts.overall)
    ]
    return asdict(verdicts) | {"findings": findings, "overall": overall}
