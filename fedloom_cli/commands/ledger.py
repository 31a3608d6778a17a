"""The command for a site's privacy spend."""

import math
import sys
from itertools import groupby
from pathlib import Path

from click import argument, command, option

import fedloom_api as api
from fedloom_cli.options import PATH, json_option, say, say_json


@command()
@argument("folder", type=PATH, metavar="SITE_DIR", help="its kit or state folder")
@option("--state", type=PATH, metavar="DIR", help="(default: the kit's own)")
@json_option
@option("--data", metavar="NAME", help="one data set, if the site has several")
@option("--delta", type=float, help="(default: the site's own)")
@option("--recover", is_flag=True, help="put back the spend that the store has lost, and log that")
@option(
    "--separate",
    metavar="NAME",
    help="state that --data and the data set NAME hold different people, and log that",
)
def ledger(
    folder: Path,
    state: Path | None,
    as_json: bool,
    data: str | None,
    delta: float | None,
    recover: bool,
    separate: str | None,
) -> None:
    """Show a site's privacy spend."""
    from fedloom_api.ledgers import recover_spend, separate_data

    if recover:
        store = recover_spend(folder, state)
        done = f"The lost spend is charged again in {store}, and logged."
        print(done if store else "The receipts here show no lost spend.", file=sys.stderr)
    ledgers = api.read_ledger(folder, data, state=state, delta=delta)
    if as_json and len(ledgers) > 1:
        raise api.InputError(f"The site has several data sets. Add --data: {', '.join(ledgers)}.")
    if separate:
        separate_data(folder, data, separate, state)
        ledgers = api.read_ledger(folder, data, state=state, delta=delta)
    for one in ledgers.values():
        if as_json:
            say_json(one.as_dict())
        else:
            say(_text(one))


def _text(ledger: "api.Ledger") -> str:
    if math.isinf(ledger.epsilon):
        verdict = "no guarantee, as it has been used without differential privacy"
    else:
        verdict = f"epsilon {ledger.epsilon:.3f} at delta {ledger.delta:g}"
        if (terms := ledger.terms).cap:
            verdict += f" (cap: {terms.cap:g} at delta {terms.delta:g})"
    lines = [f"Data set {ledger.data}: {verdict}."]
    if shared := ledger.shared_with:
        lines.append(f"It holds the same people as {', '.join(shared)}, whose spend is counted.")
    if private := [event for event in ledger.events if event.private]:
        unit = f"all rows of one {private[0].unit}" if private[0].unit else "one row"
        lines.append(f"Unit: {unit}, added or removed.")
    if public := sorted({split for event in private for split in event.public_splits}):
        lines.append(f"Declared public, and so not covered: {' and '.join(public)} rows.")

    for job, of_job in groupby(ledger.events, lambda event: event.job):
        run = list(of_job)
        lines += ["", f"{job}, from {run[0].time}"]
        steps: dict[tuple[str, float, float], int] = {}
        for event in run:
            kind = (event.purpose, event.noise_multiplier, event.sample_rate)
            steps[kind] = steps.get(kind, 0) + event.steps
        for (purpose, noise, rate), count in steps.items():
            how = f"noise {noise:g}, sample rate {rate:g}" if noise else "not private"
            lines.append(f"  {purpose:<10} {count:>6,} x  {how}")
    return "\n".join([*lines, ""])
