"""MSARL's claim: as the tool returns more text, one agent loses more than two do.

    python scripts/by_length.py runs/two runs/two-8 runs/one runs/one-8 --out sentences.png

The runs are examples/search.py's: each arm with 2 sentences a search, and then with 8.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import first_and_last_evaluations
from matplotlib.figure import Figure

from msarl_kit.scores import difference, interval

SENTENCES = [2, 8]
STAGES = ["before RL", "after RL"]
Scores = list[float]  # 1 or 0 for each held-out question
Arms = dict[str, list[Scores]]  # an arm's name -> its scores for each of SENTENCES


def scores_of(run: Path, stage: int) -> Scores:
    return [row["correct"] for row in first_and_last_evaluations(run)[stage]]


def less(first: Scores, second: Scores) -> Scores:
    return [a - b for a, b in zip(first, second, strict=True)]


def in_points(differences: Scores) -> str:
    mean, margin = (100 * value for value in difference(differences))
    return f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f})".replace("-", "−")


def print_losses(stages: list[Arms]) -> None:
    print("| points lost (95% interval) | two agents | one agent | one agent's, less two agents' |")
    print("| --- " * 4 + "|")
    for stage, arms in zip(STAGES, stages):
        two, one = (less(short, long) for short, long in arms.values())
        print(f"| {stage} | {in_points(two)} | {in_points(one)} | {in_points(less(one, two))} |")


def draw(stages: list[Arms], path: Path) -> None:
    picture = Figure(figsize=(7, 3), dpi=110, layout="constrained")
    panels = picture.subplots(1, 2, sharey=True)
    for panel, stage, arms in zip(panels, STAGES, stages):
        for name, runs in arms.items():
            lows, highs = zip(*map(interval, runs))
            panel.plot(SENTENCES, [fmean(scores) for scores in runs], marker="o", label=name)
            panel.fill_between(SENTENCES, lows, highs, alpha=0.15)
        panel.set(title=stage, xlabel="sentences a search returns", xticks=SENTENCES)
    panels[0].set(ylabel="held-out exact match", ylim=(0, None))
    panels[0].yaxis.set_major_formatter("{x:.0%}")
    panels[0].legend()
    picture.savefig(path)


def main() -> None:
    flags = argparse.ArgumentParser(description="Accuracy as a search returns more text.")
    flags.add_argument("runs", type=Path, nargs=4, help="two agents with 2 and 8, then one agent")
    flags.add_argument("--out", type=Path, default=Path("sentences.png"))
    args = flags.parse_args()

    stages = []
    for stage in range(len(STAGES)):
        scores = [scores_of(run, stage) for run in args.runs]
        stages.append({"two agents": scores[:2], "one agent": scores[2:]})
    print_losses(stages)
    draw(stages, args.out)


if __name__ == "__main__":
    main()
