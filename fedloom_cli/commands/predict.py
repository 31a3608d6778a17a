"""fedloom predict DIR …"""

import json
import sys
from argparse import Namespace

from fedloom.errors import InputError, JobError
from fedloom.wording import print_warning, printable
from fedloom_cli.prediction import LoadedPredictor
from fedloom_cli.predictor_folders import in_job, open_predictor


def run(arguments: Namespace) -> None:
    if (arguments.instruction is None) == (arguments.file is None):
        raise InputError("Give either an instruction (or a text, image or label) or --file.")
    folder = in_job(arguments.folder, arguments.site, print_warning)
    saved = open_predictor(folder, arguments.folder, arguments.model)
    predictor = LoadedPredictor(saved, arguments.base)
    if arguments.file:
        rows = predictor.rows_in(arguments.file, dict(arguments.column))
        for line in predictor.predict(rows, arguments.max_new_tokens):
            print(json.dumps(line, ensure_ascii=False))
        return
    row = {"input": arguments.input, "lang": arguments.lang}
    [line] = predictor.predict(
        [{**row, **predictor.row_of(arguments.instruction)}], arguments.max_new_tokens
    )
    if (prediction := line["prediction"]) is None:
        raise JobError("The text did not end within task.max_tokens. Try again.")
    print(printable(prediction) if sys.stdout.isatty() else prediction)
