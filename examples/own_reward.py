"""Train on your own problem file with your own reward, without editing the trainer.

    pip install .
    python examples/own_reward.py runs/own

The file here is made up on the spot, in the toy's language, so that this runs in minutes on a CPU.
For real problems, point `train_data` and `eval_data` at your files and use a larger preset.
"""

import csv
import sys
from pathlib import Path
from typing import Any

import msarl
from rollout import Leaf


def brief_and_right(leaf: Leaf) -> float:
    """A right answer earns 1, less a little for each token. `leaf.turns` holds the whole text."""
    return leaf.correct * (1 - 0.01 * sum(leaf.reasoner.own))


def write_problems(path: Path, numbers: range) -> str:
    rows = [(f"What is the sum of {a} and 1000?", a + 1000) for a in numbers]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *rows])
    return str(path)


def main(folder: Path, **changes: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training = write_problems(folder / "train.csv", range(1100, 4900, 2))
    held_out = write_problems(folder / "test.csv", range(1101, 4900, 20))
    settings = msarl.preset(
        "tiny", train_data=training, eval_data=held_out, **{"steps": 40} | changes
    )
    msarl.train(settings, folder / "run", reward=brief_and_right)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own"))
