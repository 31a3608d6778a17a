"""Commands that use a job's result."""

import json
import sys
from pathlib import Path
from typing import Any

from click import Choice, argument, command, option

import fedloom_api as api
from fedloom.errors import InputError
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
    predictor = api.Predictor(folder, site, model=model, base=base, warn=print_warning)
    if file is None:
        prediction = predictor.ask(text or "", max_new_tokens, **cells)
        if isinstance(prediction, list):
            prediction = json.dumps(prediction, ensure_ascii=False)
        print(printable(str(prediction)) if sys.stdout.isatty() else prediction)
    elif out:
        lines = predictor.predict_file(file, columns, max_new_tokens, encoding=encoding, out=out)
        say(f"Wrote {counted(len(lines), 'row')} to {out}")
    else:
        predictor.predict_file(file, columns, max_new_tokens, encoding=encoding, each=_print_line)


def _print_line(line: object) -> None:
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
        say(f"Wrote {out}. Load it with {loader}.")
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
