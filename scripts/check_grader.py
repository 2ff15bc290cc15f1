"""Measure grade.py on public data, beside math-verify: python scripts/check_grader.py DATA_FOLDER

The folder holds answer_pairs.jsonl (gold, pred, label), math500.jsonl (solution, answer) and
svamp.jsonl (Equation, Answer); docs/grading.md says where they come from. Needs
`pip install math-verify`. Exits with 1 if grade.py does worse than its peer, misgrades a MATH-500
solution or pays for an unevaluated SVAMP equation.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from grade import equivalent, final_answer, is_right  # noqa: E402


def read(path: Path) -> list[dict[str, Any]]:
    return [
        json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()
    ]


def peer(template: str) -> Callable[[str, str], bool]:
    """math-verify looks for LaTeX only inside delimiters, and takes the gold first."""
    from math_verify import parse, verify

    def delimited(text: str) -> str:
        return text if "$" in text.replace(r"\$", "") else template % text

    return lambda answer, gold: bool(verify(parse(delimited(gold)), parse(delimited(answer))))


def score(
    name: str, grader: Callable[[str, str], bool], pairs: list[dict[str, Any]]
) -> tuple[int, int]:
    """Print a grader's rows of the table, and return its total agreements and false accepts."""
    start = time.process_time()
    verdicts = [(grader(pair["pred"], pair["gold"]), bool(pair["label"])) for pair in pairs]
    seconds = time.process_time() - start
    totals = []
    for part, rows in {"all": verdicts, "even": verdicts[0::2], "odd": verdicts[1::2]}.items():
        accepts, rejects = rows.count((True, False)), rows.count((False, True))
        agreed = len(rows) - accepts - rejects
        totals.append((agreed, accepts))
        agreement = f"{agreed:4}/{len(rows)} {agreed / len(rows):7.1%}"
        print(f"{name:26} {part:5} {agreement} {accepts:14} {rejects:14}")
    print(f"{name:26} took {seconds:.2f} s of CPU")
    return totals[0]


def check_math500(problems: list[dict[str, Any]], judge: Callable[[str, str], bool]) -> bool:
    """Grade each solution against every answer, and list the accepted pairs that differ."""
    boxes = [final_answer(problem["solution"]) or "" for problem in problems]
    golds = [problem["answer"] for problem in problems]
    right = sum(map(is_right, boxes, golds))
    print(f"MATH-500: {right}/{len(problems)} solutions are right against their own answer")
    every_pair = itertools.product(sorted(set(boxes)), sorted(set(golds)))
    pairs = [(box, gold) for box, gold in every_pair if box != gold]
    accepted = [pair for pair in pairs if is_right(*pair)]
    print(f"MATH-500: {len(accepted)} of {len(pairs)} differently spelt pairs are accepted")
    for box, gold in sorted({tuple(sorted(pair)) for pair in accepted}):
        print(
            f"    {box}  ==  {gold}" + ("" if judge(box, gold) else "    (math-verify disagrees)")
        )
    return right == len(problems)


def check_svamp(problems: list[dict[str, Any]]) -> bool:
    """Box each problem's equation unevaluated, as a policy might to save itself a call."""
    sums = [problem for problem in problems if set(problem["Equation"]) & set("+-*/")]
    equations = [problem["Equation"] for problem in sums]
    golds = [str(problem["Answer"]) for problem in sums]
    same = sum(map(equivalent, equations, golds))
    right = sum(map(is_right, equations, golds))
    print(f"SVAMP: of {len(sums)} unevaluated equations, {same} are equivalent and {right} right")
    return right == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    pairs = read(folder / "answer_pairs.jsonl")
    print(f"math-verify {version('math-verify')}; rows are counted from 0")
    print(f"{'grader':26} rows   agrees with labels  false accepts  false rejects")
    ours = [score(grader.__name__, grader, pairs) for grader in (equivalent, is_right)]
    forms = ("$%s$", r"\boxed{%s}")
    peers = [score(f"math-verify, {form % '...'}", peer(form), pairs) for form in forms]
    checks = []
    for (agreed, accepts), (their_agreed, their_accepts) in itertools.product(ours, peers):
        checks.append(agreed >= their_agreed and accepts <= their_accepts)
    checks.append(check_math500(read(folder / "math500.jsonl"), peer("$%s$")))
    checks.append(check_svamp(read(folder / "svamp.jsonl")))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
