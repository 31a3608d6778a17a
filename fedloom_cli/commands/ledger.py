"""fedloom ledger SITE_DIR"""

import json
import math
from argparse import Namespace
from itertools import groupby
from pathlib import Path

from client_app import site_file
from client_app.privacy.ledger import Event, read_ledgers, spent
from fedloom.errors import InputError, suggestion
from fedloom.privacy.terms import Terms
from fedloom.site_folder import SiteFolder
from fedloom.wording import printable

FORMAT = 1


def run(arguments: Namespace) -> None:
    ledgers, terms = _open(arguments.folder)
    names = list(ledgers) or ["default"]
    if arguments.data:
        if arguments.data not in names:
            raise InputError(
                f"The site has no data set {arguments.data!r}. {suggestion(arguments.data, names)}"
            )
        names = [arguments.data]
    if arguments.json and len(names) > 1:
        raise InputError(f"Each data set has its own ledger. Add --data: {', '.join(names)}.")
    if arguments.delta is not None and not 1e-30 <= arguments.delta < 1:
        raise InputError("--delta must lie between 1e-30 and 1, as 1e-5 does.")

    for name in names:
        events, own = ledgers.get(name, []), terms.get(name, Terms())
        delta = arguments.delta or (events[-1].delta if events and not own.has_delta else own.delta)
        epsilon = spent(events, delta)
        if not arguments.json:
            print(printable(_text(name, events, epsilon, delta, own)))
            continue
        ledger = {
            "format": FORMAT,
            "data": name,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "delta": delta,
            "private": math.isfinite(epsilon),
            "events": [event.model_dump() | {"private": event.private} for event in events],
        }
        print(json.dumps(ledger, indent=2))


def _open(path: Path) -> tuple[dict[str, list[Event]], dict[str, Terms]]:
    """`path` is a site's kit, its state folder, or a simulated site's folder."""
    folder, terms = SiteFolder(path), {}
    if path.is_file() or (path / site_file.FILE_NAME).is_file():
        site = site_file.load_site_file(path)
        folder, terms = site.folder, {name: data.privacy for name, data in site.data.items()}
    if not folder.store.is_file():
        # Never "nothing spent": the site may keep its state somewhere else.
        inside = sorted(path.glob(f"*/{folder.store.name}")) or sorted(path.glob("sites/*/"))
        example = inside[0].parent if inside and inside[0].is_file() else next(iter(inside), None)
        raise InputError(
            f"There is no site store in {folder.root}. Name the state folder of a site that has "
            f"answered a request{f', such as {example}' if example else ''}."
        )
    return {name: [] for name in terms} | read_ledgers(folder.store), terms


def _text(name: str, events: list[Event], epsilon: float, delta: float, terms: Terms) -> str:
    if math.isinf(epsilon):
        verdict = "no guarantee, as it has been used without differential privacy"
    else:
        verdict = f"epsilon {epsilon:.3f} at delta {delta:g}"
        if terms.epsilon_cap:
            verdict += f" (cap: {terms.epsilon_cap:g} at delta {terms.delta:g})"
    lines = [f"Data set {name}: {verdict}."]
    if private := [event for event in events if event.private]:
        unit = f"all rows of one {private[0].unit}" if private[0].unit else "one row"
        lines.append(f"Unit: {unit}, added or removed.")
    if public := sorted({split for event in private for split in event.public_splits}):
        lines.append(f"Declared public, and so not covered: {' and '.join(public)} rows.")

    for job, of_job in groupby(events, lambda event: event.job):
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
