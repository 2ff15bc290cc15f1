"""MSARL's claim: as the tool returns more text, one agent loses more than two do.

    python scripts/by_length.py runs/two-0 runs/one-0 --out sentences.png

The runs are examples/search.py's, with any number of seeds for each arm. Beside each RUN must be
RUN-long, the evaluation that scripts/long_search.py describes.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import first_and_last_evaluations
from matplotlib.figure import Figure

from msarl_kit import folders
from msarl_kit.scores import difference

SENTENCES = [2, 8]
ARM_OF_MODE = {"msarl": "two agents", "tool": "one agent"}


class Scores(NamedTuple):
    """A run's 1 or 0 for each held-out question."""

    short: list[float]
    long: list[float]


def scores_of(run: Path) -> Scores:
    _, short = first_and_last_evaluations(run)
    long = folders.read_rows(run.with_name(run.name + "-long") / "1_test.jsonl")
    return Scores([row["correct"] for row in short], [row["correct"] for row in long])


def less(first: list[float], second: list[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def losses(runs: list[Scores]) -> list[float]:
    """What the longer output costs on each question, averaged over the runs."""
    by_run = [less(run.short, run.long) for run in runs]
    return [fmean(by_question) for by_question in zip(*by_run)]


def accuracies(runs: list[Scores]) -> list[float]:
    return [fmean(fmean(run.short) for run in runs), fmean(fmean(run.long) for run in runs)]


def in_points(differences: list[float]) -> str:
    mean, margin = (100 * value for value in difference(differences))
    return f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f})".replace("-", "−")


def print_table(arms: dict[str, list[Scores]]) -> None:
    print("| | 2 sentences, % | 8 sentences, % | points lost (95% interval) |")
    print("| --- " * 4 + "|")
    for name, runs in arms.items():
        short, long = (100 * accuracy for accuracy in accuracies(runs))
        print(f"| {name} | {short:.1f} | {long:.1f} | {in_points(losses(runs))} |")
    extra = less(losses(arms["one agent"]), losses(arms["two agents"]))
    print(f"| one agent's loss, less two agents' | | | {in_points(extra)} |")


def draw(arms: dict[str, list[Scores]], path: Path) -> None:
    picture = Figure(figsize=(5, 3), dpi=110, layout="constrained")
    panel = picture.subplots()
    for name, runs in arms.items():
        (mean_line,) = panel.plot(SENTENCES, accuracies(runs), marker="o", label=name)
        for run in runs:
            panel.plot(SENTENCES, accuracies([run]), color=mean_line.get_color(), alpha=0.25)
    panel.set(xlabel="sentences a search returns", xticks=SENTENCES)
    panel.margins(y=0.3)
    panel.set(ylabel="held-out exact match", ylim=(0, None))
    panel.yaxis.set_major_formatter("{x:.0%}")
    panel.legend()
    picture.savefig(path)


def main() -> None:
    flags = argparse.ArgumentParser(description="Accuracy as a search returns more text.")
    flags.add_argument("runs", type=Path, nargs="+", help="of two agents, and of one")
    flags.add_argument("--out", type=Path, default=Path("sentences.png"))
    args = flags.parse_args()

    arms: dict[str, list[Scores]] = {name: [] for name in ARM_OF_MODE.values()}
    for run in args.runs:
        mode = folders.describe(run)["settings"]["mode"]
        arms[ARM_OF_MODE[mode]].append(scores_of(run))
    if not all(arms.values()):
        sys.exit("name at least one run of two agents, and one of one agent")
    print_table(arms)
    draw(arms, args.out)


if __name__ == "__main__":
    main()
