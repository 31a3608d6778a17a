"""With whom a site will be summed: members of the signed roster, and enough of them."""

from collections.abc import Collection
from contextlib import suppress

from cryptography import x509

from client_app.gate.errors import SiteError
from client_app.gate.site_file import SiteFile
from client_app.store.sums import Sums
from fedloom.errors import InputError
from fedloom.kits import keys
from fedloom.kits.signed_roster import SignedRoster, endorsed_text, fingerprint
from fedloom.masking import LEAST_SITES
from fedloom.masking.cohort import Cohort
from fedloom.messages import Failure
from fedloom.messages.masking import Masking


def require_genuine(cohort: Cohort, context: str) -> None:
    """Each member must have signed for this very round, with a key of its own."""
    for site, one in cohort.statements.items():
        if not _is_signed(one.own_key, one.signed_text(site, context), one.signature):
            raise SiteError(Failure.BAD_COHORT, f"{site!r} has not signed for this round")
    members = cohort.statements.values()
    if len({one.own_key for one in members}) < len(members):
        raise SiteError(Failure.BAD_COHORT, "two members have one key")
    if not cohort.is_consistent:
        raise SiteError(Failure.BAD_COHORT, "the members were sent different models or options")


def note_roster(site: SiteFile, sums: Sums, masking: Masking) -> SignedRoster:
    """Verifies it and the members' keys, and keeps those for the owner to compare."""
    authority = x509.load_pem_x509_certificate(site.ca.read_bytes()).public_key()
    assert isinstance(authority, keys.PublicKey)
    try:
        roster = SignedRoster.verified(masking.roster or "", authority)
    except ValueError as error:
        raise SiteError(Failure.BAD_ROSTER, str(error)) from error
    if roster.has_expired or roster.serial < sums.latest_serial():
        raise SiteError(Failure.BAD_ROSTER, f"serial {roster.serial}, until {roster.expires}")
    for name, one in masking.cohort.items():
        if not _is_signed(
            roster.sites.get(name, ""), endorsed_text(name, one.own_key), one.endorsement
        ):
            raise SiteError(Failure.BAD_COHORT, f"the roster does not vouch for {name!r}")
    known = sums.peers() | {name: one.own_key for name, one in masking.cohort.items()}
    sums.note_roster(roster.serial, {n: key for n, key in known.items() if n in roster.sites})
    return roster


def require_pinned(site: SiteFile, sums: Sums, cohort: Cohort) -> None:
    own_keys = sums.peers() | {name: one.own_key for name, one in cohort.statements.items()}
    if site.roster not in (None, shown := fingerprint(own_keys)):
        raise SiteError(Failure.OTHER_ROSTER, f"its fingerprint is {shown}")


def require_fixed(sums: Sums, data_sets: Collection[str], sites: Collection[str]) -> None:
    """Without privacy, the sums with and without a site would differ by its update."""
    if len(set(sites)) < LEAST_SITES:
        raise SiteError(Failure.SMALL_COHORT)
    for data, fixed in sums.cohorts().items():
        if data in data_sets and fixed.keys() != set(sites):
            raise SiteError(Failure.OTHER_COHORT, f"that of {data} is {', '.join(fixed)}")


def require_hidden(site: SiteFile, cohort: Cohort, sites: Collection[str], on_roster: int) -> None:
    """For values without noise, of a job on `sites`."""
    if cohort.statements.keys() != set(sites):
        raise SiteError(Failure.BAD_COHORT, "it is not all of the job's sites")
    least = site.allow.min_cohort or max(LEAST_SITES, on_roster // 2 + 1)
    if len(cohort.statements) < least:
        raise SiteError(Failure.SMALL_COHORT, f"{len(cohort.statements)} sites, not {least}")
    if cohort.lacking_updates:
        raise SiteError(Failure.BAD_COHORT, f"it has fewer than {LEAST_SITES} new updates")


def join(sums: Sums, data_sets: Collection[str], cohort: Cohort) -> None:
    """The first cohort of a data set stays its only one, down to the members' keys."""
    own_keys = {name: one.own_key for name, one in sorted(cohort.statements.items())}
    for data in data_sets:
        sums.fix_cohort(data, own_keys)
        if sums.cohorts()[data] != own_keys:
            raise SiteError(Failure.OTHER_COHORT, f"a site or a key differs from those of {data}")


def _is_signed(public_key: str, text: bytes, signature: str) -> bool:
    with suppress(InputError):
        return keys.is_signed(keys.parse_public_key(public_key, ""), text, bytes.fromhex(signature))
    return False
