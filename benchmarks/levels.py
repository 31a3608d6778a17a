"""What FeMAM's levels did in a study: how well they found planted groups, and what they cost.

    python benchmarks/levels.py STUDY_DIR

The adjusted Rand index compares the first cluster level with each tier of planted groups.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from sklearn.metrics import adjusted_rand_score

from server_app.outputs.folder import OutputFolder


def describe(job: OutputFolder) -> str | None:
    sites = job.read_summary()["sites"]
    found = {name: site["levels"][1]["cluster"] for name, site in sites.items() if "levels" in site}
    if not found:
        return None
    planted = job.read_partition().get("groups", {})
    tiers = zip(*(planted.get(name, []) for name in found), strict=True)
    indices = [f"{adjusted_rand_score(tier, list(found.values())):.2f}" for tier in tiers]
    seconds = defaultdict(list)
    for record in job.read_metrics():
        if record.get("steps"):
            seconds[record["stage"]].append(record["train_seconds"])
    costs = ", ".join(f"{stage} {1000 * fmean(own):.0f}" for stage, own in seconds.items())
    return (
        f"{fmean(site['models'] for site in sites.values()):.2f} levels kept, "
        f"{len(set(found.values()))} clusters, ARI {' '.join(indices) or 'n/a'}; "
        f"ms a site and round: {costs}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", type=Path)
    study = parser.parse_args().study
    for cell in json.loads((study / "summary.json").read_text(encoding="utf-8"))["cells"]:
        if cell["status"] == "completed" and (
            line := describe(OutputFolder(study / cell["folder"]))
        ):
            print(f"{cell['method']} on {cell['partition']}, replicate {cell['replicate']}: {line}")


if __name__ == "__main__":
    main()
