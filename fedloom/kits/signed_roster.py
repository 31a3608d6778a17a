"""The sites' names and keys, signed by the federation's CA, so that they can travel with a job."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel

from fedloom.kits import keys

FILE_NAME = "roster.signed"

_STATEMENT = b"fedloom roster "


class SignedRoster(BaseModel, frozen=True):
    format: Literal[1] = 1
    serial: int  # it rises with every change, so a site can refuse an earlier roster
    expires: AwareDatetime
    sites: dict[str, str]  # public keys

    @property
    def has_expired(self) -> bool:
        return self.expires < datetime.now(UTC)

    def signed(self, key: keys.PrivateKey) -> str:
        text = self.model_dump_json()
        return f"{keys.sign(key, _STATEMENT + text.encode()).hex()} {text}\n"

    @classmethod
    def verified(cls, signed: str, authority: keys.PublicKey) -> Self:
        """Raises ValueError."""
        signature, _, text = signed.strip().partition(" ")
        if not keys.is_signed(authority, _STATEMENT + text.encode(), bytes.fromhex(signature)):
            raise ValueError("it is not signed by this federation's CA")
        return cls.model_validate_json(text)


def endorsed_text(site: str, own_key: str) -> bytes:
    """What a site signs with its key in the roster, to vouch for the one that it made itself."""
    return f"fedloom own key {own_key} {site}".encode()


def fingerprint(own_keys: Mapping[str, str]) -> str:
    """160 bits, in groups that can be read out over the telephone."""
    digest = hashlib.sha256(json.dumps(own_keys, sort_keys=True).encode()).hexdigest()
    return "-".join(digest[start : start + 5] for start in range(0, 40, 5))
