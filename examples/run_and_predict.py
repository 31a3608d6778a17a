"""Runs the main job from Python, prints its scores, asks its model and merges that for serving.

python examples/run_and_predict.py runs/from-python [MODEL]
"""

import sys
from pathlib import Path

import fedloom_api


def main(out: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    overrides = {"task.model": model, "partition.sites": 2, "method.rounds": 1}
    result = fedloom_api.simulate("multilingual", out, overrides)

    before, after = result.scores("before"), result.scores("after")
    for site in after:
        print(f"{site}: test loss {before[site]['loss']:.3f} -> {after[site]['loss']:.3f}")

    predictor = result.predictor()
    question = {"instruction": "Wie heißt dieses Land auf Deutsch?", "input": "Spain"}
    [answer] = predictor.predict([question], max_new_tokens=16)
    print(f"Answer: {answer['prediction']!r}")
    print(f"Merged: {predictor.save_merged(Path(out, 'merged'))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
