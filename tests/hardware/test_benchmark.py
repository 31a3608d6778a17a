import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "speed" / "gpu.py"


@pytest.fixture
def benchmark(recipe_file, model, monkeypatch, capsys):
    def run(*options):
        rows = str(recipe_file.with_name("rows.jsonl"))
        small = [f"--model={model}", "--steps=2", "--turns=1", "--batch-size=4"]
        monkeypatch.syspath_prepend(BENCHMARK.parent)
        monkeypatch.setattr(sys, "argv", ["gpu.py", rows, *small, *options])
        runpy.run_path(str(BENCHMARK), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_without_a_gpu_it_skips(benchmark):
    assert benchmark() == "Skipped: there is no GPU.\n"


def test_its_variants_reach_the_same_loss(benchmark, device):
    lines = benchmark(f"--device={device}").splitlines()[4:]
    table = {cells[1].strip(): cells[2:-1] for cells in (line.split("|") for line in lines)}
    for name in ("private", "private-shared", "opacus"):
        assert float(table[name][0].split()[0].replace(",", "")) > 0
    for name in ("bfloat16", "checkpointing", "stock", "stock-checkpointing"):
        assert float(table[name][-1]) == pytest.approx(float(table["float32"][-1]), abs=0.05)
