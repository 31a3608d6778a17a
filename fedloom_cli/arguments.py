"""The command line. Each command's code is in `commands`, and is imported only when it runs."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from fedloom import __version__

AddCommand = Callable[[str, str], argparse.ArgumentParser]

# What a command always needs. A recipe or an option may need more.
_EXTRAS = {
    "coordinator": ["coordinator"],
    "evaluate": ["synthetic-text"],
    "report": ["report"],
    "study": ["simulation"],
}
_MOVED_MODEL = "the base model's folder, if it is not where the job found it"
_ENCODING = "of a text file, as data.encoding"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # Before Python 3.12, argparse loses an optional positional that comes after an option.
    if rest and getattr(arguments, "instruction", "") is None and not rest[0].startswith("--"):
        arguments.instruction = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedloom",
        description="Federated training for organisations that cannot pool their data.",
        epilog="Exit status: 0 done, 1 the job failed, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"fedloom {__version__}")
    debug_help = "show tracebacks and the libraries' own logs"
    parser.add_argument("--debug", action="store_true", help=debug_help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        sub = commands.add_parser(name, help=summary, description=description)
        sub.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=debug_help)
        sub.set_defaults(extras=_EXTRAS.get(name, []))
        return sub

    for add_commands in (_for_researchers, _for_operators, _for_servers):
        add_commands(command)
    return parser


def _for_researchers(command: AddCommand) -> None:
    _add_job_options(command("simulate", "run a recipe with simulated sites"))

    init = command("init", "write a built-in recipe as a commented file")
    init.add_argument("name", metavar="NAME", help="a built-in recipe, such as multilingual")
    init.add_argument("--out", type=_path, metavar="FILE", help="where (default: NAME.toml)")
    init.add_argument(
        "--flower", action="store_true", help="also write a pyproject.toml for `flwr run .`"
    )

    check = command("check", "show how a data file is read, and its problems")
    check.add_argument("file", metavar="FILE", help="anything that data.path can be")
    check.add_argument("--task", default="instruction", metavar="KIND", help="as task.kind")
    check.add_argument("--json", action="store_true")
    check.add_argument("--column", type=_pair, action="append", default=[], metavar="NAME=YOURS")
    check.add_argument("--encoding", metavar="NAME", help=_ENCODING)
    check.add_argument("--skip-bad-rows", action="store_true", help="as data.skip_bad_rows")
    check.add_argument("--label-columns", metavar="A,B", help="as task.label_columns")
    check.add_argument("--model", help="count tokens and truncated rows with its tokenizer")
    check.add_argument("--max-tokens", type=_positive, metavar="N", help="as task.max_tokens")

    predict = command("predict", "generate text or classify with a job's result")
    predict.add_argument(
        "folder", type=_path, metavar="DIR", help="a job's or a predictor's folder"
    )
    predict.add_argument(
        "instruction", nargs="?", metavar="INPUT", help="an instruction, text, image file or label"
    )
    predict.add_argument(
        "--file", type=_path, help="rows, or a folder of images; prints JSON Lines"
    )
    predict.add_argument(
        "--out", type=_path, metavar="FILE", help="write them to a new .xlsx, .csv or .jsonl file"
    )
    predict.add_argument("--column", type=_pair, action="append", default=[], metavar="NAME=YOURS")
    predict.add_argument("--encoding", metavar="NAME", help=_ENCODING)
    predict.add_argument("--input", default="", help="the text that the instruction is about")
    predict.add_argument("--lang", default="", help="picks the prompt if there is no chat template")
    predict.add_argument("--site", help="whose predictor to use, if each site has its own")
    predict.add_argument("--base", action="store_true", help="use the model without the adapter")
    predict.add_argument("--max-new-tokens", type=_positive, default=128, metavar="N")
    predict.add_argument("--model", type=_path, metavar="DIR", help=_MOVED_MODEL)

    _add_export_options(command("export", "copy out a predictor, or merge it into its model"))

    study = command("study", "compare methods over partitions and replicates")
    study.add_argument("study", type=_path, metavar="STUDY.toml")
    study.add_argument("--out", type=_path, metavar="DIR", required=True, help="resumed if begun")
    study.add_argument("--replicates", type=_positive, metavar="N", help="in place of the file's")
    _add_overrides(study)

    evaluate = command("evaluate", "compare a job's synthetic text with real rows")
    evaluate.add_argument("folder", type=_path, metavar="DIR", help="a job's output folder")
    evaluate.add_argument("--kit", type=_path, metavar="DIR", help="at a real site: its kit")
    _add_overrides(evaluate)
    evaluate.add_argument("--json", action="store_true")

    _add_verdict_options(command("verdict", "tell which sites and subgroups are better off"))

    report = command("report", "rebuild the report.html of a job or a study")
    report.add_argument("folder", type=_path, metavar="DIR", help="its output folder")

    track = command("track", "copy a job's or a study's curves to TensorBoard or MLflow")
    track.add_argument("folder", type=_path, metavar="DIR", help="its output folder")
    track.add_argument("--tensorboard", type=_path, metavar="LOGDIR")
    track.add_argument("--mlflow", type=_path, metavar="FILE", help="an SQLite tracking store")
    track.add_argument("--follow", action="store_true", help="keep copying until it ends")


def _for_operators(command: AddCommand) -> None:
    provision = command("provision", "write or update a federation's CA and kits")
    provision.add_argument("federation", type=_path, metavar="FEDERATION.toml")
    provision.add_argument("--out", type=_path, metavar="DIR", required=True, help="the kits")
    provision.add_argument("--renew", action="store_true", help="sign the certificates afresh")

    def remote(name: str, summary: str) -> argparse.ArgumentParser:
        sub = command(name, summary)
        sub.add_argument(
            "--kit", type=_path, metavar="DIR", help="your operator kit (default: $FEDLOOM_KIT)"
        )
        return sub

    submit = remote("submit", "run a recipe on a real federation")
    _add_job_options(submit)
    submit.add_argument("--name", help="the job's name at the coordinator (default: that of DIR)")
    submit.add_argument("--detach", action="store_true", help="return once the job has started")

    status = remote("status", "show a federation's sites and jobs")
    status.add_argument("job", nargs="?", metavar="JOB", help="only this job, with its warnings")
    status.add_argument("--json", action="store_true")

    fetch = remote("fetch", "wait for a submitted job, and download its outputs")
    fetch.add_argument("job", metavar="JOB")
    fetch.add_argument("--out", type=_path, metavar="DIR", help="where (default: runs/JOB)")

    remote("stop", "stop a submitted job, keeping its rounds").add_argument("job", metavar="JOB")


def _for_servers(command: AddCommand) -> None:
    for name, summary in (
        ("coordinator", "run a federation's coordinator"),
        ("site", "run a site, joined to its coordinator"),
        ("doctor", "check a site before it joins"),
    ):
        sub = command(name, summary)
        sub.add_argument("kit", type=_path, nargs="?", default=".", metavar="KIT", help="its kit")
        sub.add_argument("--state", type=_path, metavar="DIR", help="(default: KIT/state)")

    keygen = command("keygen", "make a site's own key pair")
    keygen.add_argument("folder", type=_path, metavar="DIR", help="the site's kit, or a new folder")

    audit = command("audit", "verify a site's audit log")
    audit.add_argument("state", type=_path, metavar="STATE", help="the site's state folder")
    audit.add_argument("--head", metavar="HASH", help="an earlier head that the log must hold")

    ledger = command("ledger", "show a site's privacy spend")
    ledger.add_argument("folder", type=_path, metavar="SITE_DIR", help="its kit or state folder")
    ledger.add_argument("--state", type=_path, metavar="DIR", help="(default: the kit's own)")
    ledger.add_argument("--json", action="store_true")
    ledger.add_argument("--data", metavar="NAME", help="one data set, if the site has several")
    ledger.add_argument("--delta", type=float, help="(default: the site's own)")
    ledger.add_argument(
        "--recover",
        action="store_true",
        help="put back the spend that the site's store has lost, and log that",
    )
    ledger.add_argument(
        "--separate",
        metavar="NAME",
        help="state that --data and the data set NAME hold different people, and log that",
    )

    adopt = command("adopt", "pick a femam job's levels for a site that took no part in it")
    adopt.add_argument("folder", type=_path, metavar="DIR", help="the job's output folder")
    source = adopt.add_mutually_exclusive_group(required=True)
    source.add_argument("--rows", type=_path, metavar="FILE", help="the site's rows")
    source.add_argument("--kit", type=_path, metavar="DIR", help="or its kit, which names them")
    adopt.add_argument("--out", type=_path, metavar="DIR", required=True, help="a new folder")
    adopt.add_argument("--no-training", action="store_true", help="try no personal level")
    _add_overrides(adopt)

    health = command("health", "tell whether a coordinator or site is running")
    health.add_argument("state", type=_path, metavar="STATE", help="its state folder")
    health.add_argument("--ready", action="store_true", help="all its processes must be up too")


def _add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file or a built-in name")
    parser.add_argument(
        "--out", type=_path, metavar="DIR", help="the output folder (default: a new one in runs/)"
    )
    _add_overrides(parser)
    parser.add_argument("--resume", action="store_true", help="continue the job in DIR")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="run nothing; print the noise, the epsilon and all that would leave a site",
    )


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        type=_path,
        metavar="DIR",
        help="a job's or a predictor's, or a site's kit or state",
    )
    add("--out", type=_path, metavar="DIR", required=True, help="a new folder")
    add("--site", help="of a job whose sites each have their own predictor: whose")
    add("--job", help="at a site: as in summary.json (default: the latest)")
    add("--merged", action="store_true", help="write a whole model, for transformers alone")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of it (default: float32)")
    add("--model", type=_path, metavar="DIR", help=_MOVED_MODEL)


def _add_verdict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", type=_path, nargs="+", metavar="DIR", help="a study, or jobs of the same sites")
    add(
        "--baseline",
        metavar="NAME",
        help="a method of the study, a DIR's name, start or commonest (default: training alone, "
        "else the job without privacy, else a classifier's commonest label, else start)",
    )
    add("--judge", action="append", default=[], metavar="NAME", help="(default: all the others)")
    add("--score", metavar="NAME", help="(default: accuracy, else loss)")
    add("--gate", type=float, metavar="MARGIN", help="exit with 1 if anyone loses more than this")
    add("--strict", action="store_true", help="with --gate: go by the interval's worse end")
    add("--report", type=_path, metavar="FILE", help="also write the verdict as a web page")
    add("--json", action="store_true")


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a recipe key, as in method.rounds=5; may be repeated",
    )


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = map(str.strip, text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} must look like output=answer")
    return name, value


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
