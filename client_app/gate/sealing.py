"""The first half of a masked round: the site holds its reply back, and says what it could add."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from client_app.gate.account import Account
from client_app.gate.errors import SiteError
from client_app.gate.site_file import SiteFile
from fedloom.kits import keys
from fedloom.kits.signed_roster import endorsed_text
from fedloom.masking import fixed_point
from fedloom.masking.figures import FIGURES, TEST_SCORES, Sums, as_sums
from fedloom.messages import Failure, Instructions, Reply, Request
from fedloom.messages.masking import WAKE, Statement, Update
from fedloom.recipe.wire_form import digested_text
from fedloom.scores.job import scores_of
from fedloom.storage.files import write_secret
from fedloom.tensors import Snapshot, Tensors, layout_of, packed_digest, to_bytes
from fedloom.tensors.lora import private_part
from fedloom.tensors.rounding import bases_of


@dataclass(frozen=True)
class Held:
    """All that waits in the store for a cohort. The second request can change none of it."""

    statement: str
    basis: str
    round_key: str  # private
    size: int
    figures: dict[str, Sums]
    unnoised: tuple[str, float] | None  # the purpose and the bound, if the cohort adds the noise
    changes: Tensors

    def saved(self) -> Snapshot:
        values = {name: value for name, value in vars(self).items() if name != "changes"}
        return Snapshot(values, {"changes": self.changes} if self.changes else {})

    @classmethod
    def restored(cls, saved: Snapshot) -> Self:
        return cls(**saved.values, changes=saved.tensors.get("changes", {}))


def seal(
    site: SiteFile, request: Request, reply: Reply, account: Account, needs_all: bool
) -> tuple[Reply, Snapshot]:
    """What may leave now, and what is held."""
    asked, report = request.instructions, reply.report
    shared = TEST_SCORES if site.allow.share_scores else ()
    masked = report.model_copy(update=dict.fromkeys(shared))
    figures = as_sums(masked, scores_of(asked.recipe))
    upload, unnoised = account.without_stand_ins(dict(reply.tensors))
    bases = bases_of(layout_of(reply.tensors), request.tensors)
    changes = {name: one - bases[name] if name in bases else one for name, one in upload.items()}
    numbers = [value for sums in figures.values() for cell in sums.values() for value in cell]
    if name := fixed_point.out_of_range(changes, numbers):
        raise SiteError(Failure.OUT_OF_RANGE, name)

    update, size, round_key = None, report.train_rows or 1, X25519PrivateKey.generate()
    if changes:
        narrow, wide = fixed_point.lane_sizes(layout_of(changes))
        options = {name: value for name, value in asked.options.items() if name != WAKE}
        update = Update(
            layout=_digest([options, {name: one.shape for name, one in changes.items()}]),
            narrow=narrow,
            wide=wide,
            size=1 << (size - 1).bit_length(),
            is_new=report.state == "done",
            noise=account.budget.releases[unnoised[0]].noise_multiplier if unnoised else None,
            colluders=account.colluders if unnoised else 0,
        )
    statement = signed(
        site,
        context_of(asked),
        round_key=round_key.public_key().public_bytes_raw().hex(),
        start=_digest([asked.action, _start_of(request)]),
        update=update,
        figures={name: {c: len(v) for c, v in sums.items()} for name, sums in figures.items()},
        needs_all=needs_all,
    )
    private = round_key.private_bytes_raw().hex()
    held = Held(
        statement.model_dump_json(), asked.basis or "", private, size, figures, unnoised, changes
    )
    hidden = dict.fromkeys(name for name in FIGURES if name not in shared)
    return Reply(report.model_copy(update={**hidden, "statement": statement})), held.saved()


def signed(site: SiteFile, context: str, **facts: object) -> Statement:
    own = own_key(site)
    public, endorsement = keys.public_text(own.public_key()), b""
    if not site.is_simulated:
        endorsement = keys.sign(keys.read_private_key(site.key), endorsed_text(site.name, public))
    draft = Statement.model_validate({"own_key": public, "endorsement": endorsement.hex(), **facts})
    signature = keys.sign(own, draft.signed_text(site.name, context))
    return draft.model_copy(update={"signature": signature.hex()})


def own_key(site: SiteFile) -> keys.PrivateKey:
    """Made here, so that whoever made the kit does not have it."""
    if not site.folder.own_key.exists():
        with suppress(FileExistsError):  # another process was faster
            write_secret(site.folder.own_key, keys.private_text(keys.new_key()))
    return keys.read_private_key(site.folder.own_key)


def context_of(asked: Instructions) -> str:
    """All that the members of one round are told alike, in both of its requests."""
    form = json.loads(digested_text(asked))
    del form["recipe"]["prompt"]["local_length"]
    told = [form[key] for key in ("job", "stage", "round", "recipe")]
    return _digest([*told, form["masking"]["sites"]])


def _start_of(request: Request) -> str:
    """A B that stays at the sites is sent only to those that have none yet, and is zero."""
    private = private_part(request.tensors, request.instructions.recipe.lora.rule)
    if request.tensors_digest and not private:
        return request.tensors_digest
    tensors = {n: one for n, one in request.tensors.items() if n not in private or one.any()}
    return packed_digest(to_bytes(tensors) if tensors else b"")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
