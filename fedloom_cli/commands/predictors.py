"""Commands that use a job's result."""

import json
import sys
from pathlib import Path
from typing import Any

from click import Choice, argument, command, option

from fedloom.errors import InputError, JobError
from fedloom.report.wording import counted, print_warning, printable
from fedloom_cli.options import (
    PATH,
    POSITIVE,
    columns_option,
    encoding_option,
    folder_argument,
    say,
    set_option,
)

_MOVED = "the base model's folder, if it is not where the job found it"
_model_option = option("--model", type=PATH, metavar="DIR", help=_MOVED)
_out_option = option("--out", type=PATH, metavar="DIR", required=True, help="a new folder")


@command()
@argument("folder", type=PATH, metavar="DIR", help="a job's or a predictor's folder")
@argument("text", metavar="[INPUT]", default=None, help="an instruction, text, image file or label")
@option("--file", type=PATH, metavar="FILE", help="rows, or a folder of images; prints JSON Lines")
@option("--out", type=PATH, metavar="FILE", help="write them to a new .xlsx, .csv or .jsonl file")
@columns_option
@encoding_option
@option("--input", default="", help="the text that the instruction is about")
@option("--lang", default="", help="picks the prompt if there is no chat template")
@option("--site", help="whose predictor to use, if each site has its own")
@option("--base", is_flag=True, help="use the model without the adapter")
@option("--max-new-tokens", type=POSITIVE, default=128, metavar="N")
@_model_option
def predict(
    folder: Path,
    text: str | None,
    file: Path | None,
    out: Path | None,
    columns: dict[str, str],
    encoding: str | None,
    site: str | None,
    base: bool,
    max_new_tokens: int,
    model: Path | None,
    **cells: str,
) -> None:
    """Generate text or classify with a job's result."""
    if (text is None) == (file is None):
        raise InputError("Give either an instruction (or a text, image or label) or --file.")
    if out and not file:
        raise InputError("--out needs --file, the rows to predict.")
    from fedloom_api.prediction.files import require_writable, write_predictions
    from fedloom_api.prediction.folders import in_job, job_columns, open_predictor
    from fedloom_api.prediction.rows import LoadedPredictor
    from tasks.data.inputs import InputRow

    own = in_job(folder, site, print_warning)
    predictor = LoadedPredictor(open_predictor(own, folder, model), job_columns(own), base)
    if file is None:
        if (row := predictor.input_of(text or "").row) is None:
            raise InputError("The input is blank.")
        [line] = predictor.predict([InputRow({}, {**cells, **row})], max_new_tokens)
        if (prediction := line["prediction"]) is None:
            raise JobError("The text did not end within task.max_tokens. Try again.")
        print(printable(str(prediction)) if sys.stdout.isatty() else prediction)
        return
    inputs = predictor.inputs_in(file, columns, encoding, print_warning)
    if blank := sum(one.row is None for one in inputs):
        print_warning(f"no prediction for {counted(blank, 'blank row')} of {len(inputs):,}.")
    lines = predictor.predict(inputs, max_new_tokens)
    if out:
        require_writable(out, [one.cells for one in inputs])
        write_predictions(out, list(lines))
        say(f"Wrote {counted(len(inputs), 'row')} to {out}")
        return
    for line in lines:
        print(json.dumps(line, ensure_ascii=False))


@command()
@argument("folder", type=PATH, metavar="DIR", help="a job's, a predictor's, a site's kit or state")
@_out_option
@option("--site", help="of a job whose sites each have their own predictor: whose")
@option("--job", help="at a site: as in summary.json (default: the latest)")
@option("--merged", is_flag=True, help="write a whole model, for transformers alone")
@option("--dtype", type=Choice(["float32", "bfloat16", "float16"]), help="of it (default: float32)")
@_model_option
def export(out: Path, merged: bool, dtype: str | None, model: Path | None, **source: Any) -> None:
    """Copy out a predictor, or merge it into its model."""
    if (dtype or model) and not merged:
        raise InputError("--dtype and --model need --merged.")
    from fedloom_api.prediction.export import copy_predictor, merge_predictor

    if merged:
        loader = merge_predictor(out=out, model=model, dtype=dtype or "float32", **source)
        say(f"Wrote {out}. Load it with transformers' {loader}.from_pretrained.")
    else:
        found = copy_predictor(out=out, **source)
        say(f"Copied the predictor in {found} to {out}. Use it with `fedloom predict`.")


@command()
@folder_argument
@option("--rows", "file", type=PATH, metavar="FILE", help="the site's rows")
@option("--kit", type=PATH, metavar="DIR", help="or its kit, which names them")
@_out_option
@option("--no-training", is_flag=True, help="try no personal level")
@set_option
def adopt(out: Path, no_training: bool, **given: Any) -> None:
    """Pick a femam job's levels for a site that took no part in it."""
    from fedloom_api.prediction import adoption

    adoption.adopt(out=out, train=not no_training, say=say, **given)
    say(f"Wrote {out}. Use it with `fedloom predict`.")
