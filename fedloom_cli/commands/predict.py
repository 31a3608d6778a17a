"""fedloom predict DIR …"""

import json
import sys
from argparse import Namespace

from fedloom.errors import InputError, JobError
from fedloom.report.wording import counted, print_warning, printable
from fedloom_api.prediction.files import require_writable, write_predictions
from fedloom_api.prediction.folders import in_job, job_columns, open_predictor
from fedloom_api.prediction.rows import LoadedPredictor
from tasks.data.inputs import InputRow


def run(arguments: Namespace) -> None:
    if (arguments.instruction is None) == (arguments.file is None):
        raise InputError("Give either an instruction (or a text, image or label) or --file.")
    if arguments.out and not arguments.file:
        raise InputError("--out needs --file, the rows to predict.")
    folder = in_job(arguments.folder, arguments.site, print_warning)
    saved = open_predictor(folder, arguments.folder, arguments.model)
    predictor = LoadedPredictor(saved, job_columns(folder), arguments.base)
    if arguments.file:
        _predict_file(predictor, arguments)
        return
    if (row := predictor.input_of(arguments.instruction).row) is None:
        raise InputError("The input is blank.")
    row = {"input": arguments.input, "lang": arguments.lang, **row}
    [line] = predictor.predict([InputRow({}, row)], arguments.max_new_tokens)
    if (prediction := line["prediction"]) is None:
        raise JobError("The text did not end within task.max_tokens. Try again.")
    print(printable(prediction) if sys.stdout.isatty() else prediction)


def _predict_file(predictor: LoadedPredictor, arguments: Namespace) -> None:
    names, out = dict(arguments.column), arguments.out
    inputs = predictor.inputs_in(arguments.file, names, arguments.encoding, print_warning)
    if blank := sum(one.row is None for one in inputs):
        print_warning(f"no prediction for {counted(blank, 'blank row')} of {len(inputs):,}.")
    lines = predictor.predict(inputs, arguments.max_new_tokens)
    if out:
        require_writable(out, [one.cells for one in inputs])
        write_predictions(out, list(lines))
        print(printable(f"Wrote {counted(len(inputs), 'row')} to {out}"))
        return
    for line in lines:
        print(json.dumps(line, ensure_ascii=False))
