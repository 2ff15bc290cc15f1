"""A `smol` run's held-out accuracy by operation, beside a rule that reads nothing but the numbers.

    python scripts/by_operation.py runs/smol

Half of SVAMP is subtraction, so a model can score well by always subtracting.
"""

import json
import re
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import first_and_last_evaluations

import data


def operations() -> dict[str, str]:
    """Each question's operation, as SVAMP labels it. One row has "Common-Divison"."""
    rows = map(json.loads, data.fetch("svamp").read_bytes().splitlines())
    found = {}
    for problem, row in zip(data.load("svamp"), rows):
        found[problem.question] = "Division" if "Divis" in row["Type"] else row["Type"]
    return found


def subtracting_solves(question: str, gold: str) -> bool:
    """The smaller of the question's last two numbers, taken from the larger.

    On the training half, the last two do better than the first two, or than the extremes.
    """
    numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", question)][-2:]
    return max(numbers) - min(numbers) == float(gold)


def main(run: Path) -> None:
    before, after = first_and_last_evaluations(run)
    baseline = [subtracting_solves(row["question"], row["gold"]) for row in before]
    columns = [baseline, [row["correct"] for row in before], [row["correct"] for row in after]]
    operation_of = operations()
    labels = [operation_of[row["question"]] for row in before]

    print("| operation | problems | always subtract, % | before RL, % | after, % |")
    print("| --- " * 5 + "|")
    for name in [*sorted(set(labels)), "All"]:
        members = [i for i, label in enumerate(labels) if name in (label, "All")]
        cells = [f"{100 * fmean(column[i] for i in members):.1f}" for column in columns]
        print(f"| {name} | {len(members)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
