"""What masking costs: a site's CPU time for a large update, and its share of the main job's round.

python benchmarks/masking.py --out DIR
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import runs
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from client_app.gate import gate
from fedloom.kits import keys
from fedloom.masking import fixed_point
from fedloom.masking.masks import add_masks
from server_app.rounds.masked import MaskedExchange


def site_seconds(values: int, sites: int) -> float:
    """Two signatures checked for each member, the update made whole numbers, and all masks."""
    update, own = {"layer.lora_B.weight": torch.randn(values) / 300}, X25519PrivateKey.generate()
    peers = {
        f"site-{n}": X25519PrivateKey.generate().public_key().public_bytes_raw().hex()
        for n in range(sites)
    }
    key = keys.new_key()
    public, signature = keys.public_text(key.public_key()), keys.sign(key, b"statement")
    started = time.process_time()
    for _ in range(2 * sites):
        keys.is_signed(keys.parse_public_key(public, ""), b"statement", signature)
    fixed_point.out_of_range(update, [])
    vector = fixed_point.encode(fixed_point.whole_numbers(update, 1 / sites), (values, 0), [1])
    add_masks(vector, "site-0", own, peers, "cohort")
    vector.to_bytes()
    return time.process_time() - started


def round_seconds(out: Path) -> dict[str, float]:
    """All sites' and the coordinator's, in the training rounds of the recipe multilingual."""
    spent: dict[str, float] = defaultdict(float)

    def timed(owner: object, name: str, stage_of: Callable[..., str]) -> Any:
        real = getattr(owner, name)

        def run(*arguments: Any) -> Any:
            started, result = time.process_time(), real(*arguments)
            spent[name] += (time.process_time() - started) * (stage_of(*arguments) == "train")
            return result

        return mock.patch.object(owner, name, run)

    with (
        timed(gate, "seal", lambda site, request, *rest: request.instructions.stage),
        timed(MaskedExchange, "_add_up", lambda exchange, link: exchange.stage),
        timed(MaskedExchange, "carry_out", lambda exchange, *rest: exchange.stage),
    ):
        settings = ["federation.secure_aggregation=true", "method.rounds=2", "eval.test_rows=2"]
        runs.run_all("multilingual", out, {f"masked {time.time_ns()}": settings}, [0])
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    out = parser.parse_args().out
    torch.set_num_threads(1)
    sizes = ((10**6, 100), (10**7, 10), (10**7, 100))
    lines = [
        [f"{values:,}", str(sites), f"{median(site_seconds(values, sites) for _ in range(5)):.2f}"]
        for values, sites in sizes
    ]
    runs.print_table(["Values", "Sites", "CPU seconds a site, median of 5"], lines)
    spent = round_seconds(out)
    added = spent["seal"] + spent["_add_up"]
    rest = spent["carry_out"] - added
    print(f"\nMasking adds {added:.1f} CPU seconds to rounds of {rest:.1f}: {added / rest:.1%}.")


if __name__ == "__main__":
    main()
