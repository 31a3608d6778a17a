"""fedloom ledger SITE_DIR"""

import json
import math
import sys
from argparse import Namespace
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from client_app.gate import audit
from client_app.gate.site_file import FILE_NAME, SiteFile, load_site_file
from client_app.store.ledger import Event, reading, spent
from client_app.store.receipts import Receipts
from client_app.store.same_people import Register
from fedloom.errors import InputError, suggestion
from fedloom.privacy.terms import Terms
from fedloom.report.wording import printable
from fedloom.storage.site_folder import SiteFolder

FORMAT = 1


def run(arguments: Namespace) -> None:
    site = _site_of(arguments.folder, arguments.state)
    terms = {name: data.privacy for name, data in site.data.items()} if site else {}
    folder = SiteFolder(arguments.folder)
    receipts = Receipts.of_site(site) if site else Receipts.of_simulated(folder)
    store = receipts.folder.store
    if arguments.recover:
        _recover(receipts, site)
    if not store.is_file() and not receipts.read().totals:
        raise _no_store(arguments.folder, receipts.folder)
    with reading(store, missing_ok=True) as ledger:
        receipts.require_whole(ledger.totals())
        known = list(dict.fromkeys([*terms, *ledger.data_sets()])) or ["default"]
        seen = {*known, *Register(ledger.query).stamps()}  # some only in a job that was refused
    for name in filter(None, (arguments.data, arguments.separate)):
        if name not in seen:
            raise InputError(f"The site has no data set {name!r}. {suggestion(name, known)}")
    names = [arguments.data] if arguments.data else known
    if arguments.json and len(names) > 1:
        raise InputError(f"The site has several data sets. Add --data: {', '.join(names)}.")
    if arguments.delta is not None and not 1e-30 <= arguments.delta < 1:
        raise InputError("--delta must lie between 1e-30 and 1, as 1e-5 does.")
    if arguments.separate:
        _separate(receipts.folder, arguments.data, arguments.separate)

    for name in names:
        with reading(store, missing_ok=True) as ledger:
            shared = Register(ledger.query).sharing(name, terms)
            events = [event for one in (name, *shared) for event in ledger.events(one)]
        own = terms.get(name, Terms())
        delta = arguments.delta or (events[-1].delta if events and not own.has_delta else own.delta)
        epsilon = spent(events, delta)
        if not arguments.json:
            print(printable(_text(name, shared, events, epsilon, delta, own)))
            continue
        facts = {
            "format": FORMAT,
            "data": name,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "delta": delta,
            "private": math.isfinite(epsilon),
            "events": [event.model_dump() | {"private": event.private} for event in events],
        }
        print(json.dumps(facts | ({"shared_with": shared} if shared else {}), indent=2))


def _site_of(path: Path, state: Path | None) -> SiteFile | None:
    """`path` is a site's kit, its state folder, or a simulated site's folder."""
    if state or path.is_file() or (path / FILE_NAME).is_file():
        return load_site_file(path, state)
    with suppress(InputError):  # the kit has a receipt too
        if (site := load_site_file(path.parent)).state.resolve() == path.resolve():
            return site
    return None


def _no_store(path: Path, folder: SiteFolder) -> InputError:
    """Never "nothing spent": the site may keep its state somewhere else."""
    inside = sorted(path.glob(f"*/{folder.store.name}")) or sorted(path.glob("sites/*/"))
    example = inside[0].parent if inside and inside[0].is_file() else next(iter(inside), None)
    return InputError(
        f"There is no site store in {folder.root}. Name the state folder of a site that has "
        f"answered a request{f', such as {example}' if example else ''}."
    )


def _recover(receipts: Receipts, site: SiteFile | None) -> None:
    from client_app.store.data_sets import register_at_stake  # these import torch, unlike reading
    from client_app.store.site_store import SiteStore

    lost = []
    if receipts.read().totals:
        receipts.folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(SiteStore(receipts.folder.store)) as store:
            with store.transaction():
                lost = receipts.recover(store.ledger)
            if site:
                register_at_stake(site, store)
    done = f"The lost spend is charged again in {receipts.folder.store}, and logged."
    print(done if lost else "The receipts here show no lost spend.", file=sys.stderr)


def _separate(folder: SiteFolder, one: str | None, other: str) -> None:
    from client_app.store.site_store import SiteStore

    if one in (None, other):
        raise InputError(f"Name the data set whose people differ from {other}'s, with --data.")
    with closing(SiteStore(folder.store)) as store, store.transaction():
        audit.append(folder.audit_log, "separated", data=[one, other])
        store.register.separate(str(one), other)


def _text(
    name: str, shared: list[str], events: list[Event], epsilon: float, delta: float, terms: Terms
) -> str:
    if math.isinf(epsilon):
        verdict = "no guarantee, as it has been used without differential privacy"
    else:
        verdict = f"epsilon {epsilon:.3f} at delta {delta:g}"
        if terms.cap:
            verdict += f" (cap: {terms.cap:g} at delta {terms.delta:g})"
    lines = [f"Data set {name}: {verdict}."]
    if shared:
        lines.append(f"It holds the same people as {', '.join(shared)}, whose spend is counted.")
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
