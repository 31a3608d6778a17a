"""A hospital's tasks with nothing tuned, beside each site alone and all rows pooled.

    python benchmarks/hospital.py DATA --out DIR

DATA holds ncbi_disease, hoc, mediqa_pref, breastmnist and wbc_seg, each as NAME_train and
NAME_test. With --tune, rows that are held out of the first are scored.
"""

from pathlib import Path
from statistics import fmean

import datasets
import runs

SEGMENTATION = str(Path(__file__).parents[1] / "examples" / "segmentation.toml")
UNEQUAL = "partition={kind='quantity', sites=5, sigma=0.7}"
BY_AUROC = "eval.main_score=auroc"
SETTINGS = {
    "ncbi_disease": ("entities", []),
    "hoc": ("text-classification", ["task={max_tokens=256, tune='head'}", BY_AUROC]),
    "mediqa_pref": (
        "preference",
        ["eval.test_rows=all", "simulation.precision=bfloat16"],
    ),
    "breastmnist": (
        "text-classification",
        ["task={kind='image-classification', model='microsoft/resnet-18'}", BY_AUROC],
    ),
    "wbc_seg": (SEGMENTATION, ["task.values=[0, 1, 2]"]),
}
SAMPLED = {"ncbi_disease": 1100, "mediqa_pref": 600}  # training rows, so that a CPU will do
OPENING_WORDS = 32  # of MEDIQA's questions and answers, for the same reason


def openings(data: Path, out: Path) -> Path:
    """A folder of MEDIQA's pairs, with the first words of each text."""

    def cut(row: dict[str, str]) -> dict[str, str]:
        texts = ("prompt", "chosen", "rejected")
        return {name: " ".join(row[name].split()[:OPENING_WORDS]) for name in texts}

    (out / "openings").mkdir(parents=True, exist_ok=True)
    for path in data.glob("mediqa_pref_*"):
        table = datasets.load_dataset("json", data_files=str(path), split="train")
        table.map(cut).to_json(out / "openings" / path.name.removesuffix(".gz"))
    return out / "openings"


def line(data: Path, out: Path, name: str, tune: bool) -> list[str]:
    recipe, own = SETTINGS[name]
    data = openings(data, out) if name == "mediqa_pref" else data
    overrides = [*runs.rows(data, name, tune), UNEQUAL, *own]
    overrides += runs.sample(data, name, SAMPLED.get(name), out)
    summary = runs.compared(recipe, out, overrides, runs.TUNING_SEED if tune else 0).summary
    score, found = summary["outcome"]["score"], summary["comparison_estimates"]
    sizes = sorted(site["rows"]["train"] for site in summary["sites"].values())
    cells = [name, f"{sizes[0]:,} to {sizes[-1]:,}", score]
    for way in ("alone", "federated", "pooled"):
        each = [ways[way]["value"] for ways in found["sites"].values() if ways[way]]
        one = found["all_rows"][way]
        low, high = (100 * end for end in one["interval"])
        cells.append(f"{100 * one['value']:.1f} ({low:.1f} to {high:.1f}); {100 * fmean(each):.1f}")
    return cells


def main() -> None:
    given = runs.arguments(__doc__, list(SETTINGS))
    table = [line(given.data, given.out / name, name, given.tune) for name in given.only]
    runs.print_table(["Rows", "A site's rows", "Score", "Alone", "Federated", "Pooled"], table)


if __name__ == "__main__":
    main()
