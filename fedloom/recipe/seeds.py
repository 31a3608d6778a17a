"""Seeds that follow from names, so no result depends on which worker ran what, or when."""

import hashlib
import json


def derive_seed(*parts: object) -> int:
    """A 63-bit number fixed by `parts`. Public and repeatable, so never fit for privacy noise."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def unit_interval(*parts: object) -> float:
    """A number in [0, 1) fixed by `parts`."""
    return (derive_seed(*parts) >> 10) / 2**53
