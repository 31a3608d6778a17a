"""The time and memory of one site's vote, given the embeddings.

    python benchmarks/voting_memory.py --records 100000 --candidates 50000

All have one code, which is the worst case: every record meets every candidate.
"""

import argparse
import resource
import time

import psutil
import torch

from client_app.methods.neighbours import nearest
from client_app.privacy.noisy_sums import tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("records", 100_000), ("candidates", 50_000), ("width", 384)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    records = torch.randn(arguments.records, arguments.width)
    candidates = torch.randn(arguments.candidates, arguments.width, dtype=torch.float16)
    before, started = psutil.Process().memory_info().rss, time.process_time()
    choices = nearest(
        records, torch.zeros(len(records)), candidates, torch.zeros(len(candidates)), 5
    )
    votes = tally(choices, [1] * len(records), len(candidates))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{votes.sum():,.0f} votes in {time.process_time() - started:.0f} CPU seconds, and "
        f"{(peak - before) / 1e6:,.0f} MB beyond the embeddings."
    )


if __name__ == "__main__":
    main()
