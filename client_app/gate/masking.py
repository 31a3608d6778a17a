"""The second half of a masked round: what was held leaves once, under one cohort's masks."""

import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from client_app.gate import cohort_rules
from client_app.gate.account import Account
from client_app.gate.errors import SiteError
from client_app.gate.sealing import Held, context_of
from client_app.gate.site_file import SiteFile
from client_app.privacy.shared_noise import with_discrete_noise
from client_app.store.site_store import SiteStore
from fedloom.masking import fixed_point
from fedloom.masking.cohort import Cohort
from fedloom.masking.masks import add_masks
from fedloom.messages import Failure, Instructions, Reply, Report
from fedloom.messages.masking import MASK, Statement


def mask(
    site: SiteFile, store: SiteStore, asked: Instructions, account: Account
) -> tuple[Reply, str]:
    """The reply, and the gate's decision."""
    masking, context = asked.masking, context_of(asked)
    assert masking is not None
    prepared, cohort = masking.prepared or "", Cohort(masking.cohort, masking.weighting)
    on_roster = len(masking.sites)
    if not site.is_simulated:
        with store.transaction():  # its own, so that the owner can see a roster that is refused
            on_roster = len(cohort_rules.note_roster(site, store.sums, masking).sites)
    # One transaction, so that no crash and no other process can let a second cohort in.
    with store.transaction():
        cohort_rules.require_pinned(site, store.sums, cohort)
        if earlier := store.masked_reply(prepared):
            if earlier[0] != cohort.digest(context):
                raise SiteError(Failure.SECOND_COHORT)
            return earlier[1], "repeated"
        held = Held.restored(store.held(prepared))
        own = Statement.model_validate_json(held.statement)
        if cohort.statements.get(site.name) != own:
            raise SiteError(Failure.BAD_COHORT, "this site's own statement is not in it")
        # Its own signature also shows that this request has the first one's job and recipe.
        cohort_rules.require_genuine(cohort, context)
        if own.needs_all:
            cohort_rules.require_hidden(site, cohort, masking.sites, on_roster)
            cohort_rules.join(store.sums, account.data_sets, cohort)
        if own.update and not store.sums.claim(asked.job, asked.stage, asked.round, held.basis):
            raise SiteError(Failure.SECOND_COHORT)
        upload = _masked(site.name, held, cohort, cohort.digest(context), account)
        reply = Reply(Report(privacy=account.settle() if held.unnoised else None), {MASK: upload})
        store.keep_masked(prepared, cohort.digest(context), reply)
    return reply, "answered"


def _masked(site: str, held: Held, cohort: Cohort, digest: str, account: Account) -> torch.Tensor:
    weight = cohort.weight(held.size) if held.changes else 0
    share = weight / cohort.most_weight
    numbers = fixed_point.whole_numbers(held.changes, share)
    if held.unnoised:
        purpose, bound = held.unnoised
        noise = account.charge_share(purpose, cohort).noise_multiplier
        [(name, exact)] = numbers.items()
        unit = bound * share * fixed_point.scale_of(name, exact.numel())
        numbers = {name: with_discrete_noise(exact, noise, unit)}
    figures: list[float] = [weight]
    for name, figure in cohort.figures.items():
        for cell, count in sorted(figure.cells.items()):
            figures += held.figures[name][cell] if site in figure.sites else [0] * count
    vector = fixed_point.encode(numbers, cohort.lane_sizes, figures)
    key = X25519PrivateKey.from_private_bytes(bytes.fromhex(held.round_key))
    add_masks(vector, site, key, {n: one.round_key for n, one in cohort.statements.items()}, digest)
    return torch.from_numpy(vector.to_bytes())
