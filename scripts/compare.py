"""Finished runs side by side, as a Markdown table.

    python scripts/compare.py runs/search-two runs/search-one

The last column is each run less the first, paired over problems. It is empty where their held-out
problems differ. Tokens are those that the agents sampled in RL, counted once a leaf.
"""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from msarl_kit import folders
from msarl_kit.scores import paired

Rows = list[dict[str, Any]]
HEADER = ["run", "before RL, %", "after, %", "gain (95% interval)", "calls"]
HEADER += ["tokens, thousands", "RL seconds", "less the first (95% interval)"]


def first_and_last_evaluations(run: Path) -> tuple[Rows, Rows]:
    last_step = folders.describe(run)["settings"]["steps"]
    before, after = (run / f"eval/step_{step}.jsonl" for step in (0, last_step))
    if not after.exists():
        sys.exit(f"{run} has not finished: it has no evaluation at step {last_step}")
    return folders.read_rows(before), folders.read_rows(after)


def gain(before: Rows, after: Rows) -> str:
    if [row["question"] for row in before] != [row["question"] for row in after]:
        return ""
    points, low, high = paired(before, after)
    return f"{points:+.1f} ({low:+.1f} to {high:+.1f})".replace("-", "−")


def cost(run: Path) -> tuple[float, float]:
    """RL's tokens and seconds."""
    settings = folders.describe(run)["settings"]
    leaves = settings["questions"] * settings["m"] * settings["n"]
    tokens = seconds = 0.0
    for row in folders.read_rows(run / "metrics.jsonl"):
        if row["split"] == "train":
            tokens += leaves * row["tokens"]
            seconds += sum(value for key, value in row.items() if key.startswith("seconds"))
    return tokens, seconds


def main(runs: list[Path]) -> None:
    _, reference = first_and_last_evaluations(runs[0])
    table = [HEADER, ["---"] * len(HEADER)]
    for run in runs:
        before, after = first_and_last_evaluations(run)
        tokens, seconds = cost(run)
        cells = [run.name]
        cells += [f"{100 * fmean(row['correct'] for row in rows):.1f}" for rows in (before, after)]
        cells += [gain(before, after), f"{fmean(row['calls'] for row in after):.2f}"]
        cells += [f"{tokens / 1000:.0f}", f"{seconds:.0f}"]
        cells.append("" if run == runs[0] else gain(reference, after))
        table.append(cells)
    for cells in table:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
