"""How far a rule gets that reads only a word problem's numbers: the floor for docs/results.md.

python scripts/constant_rules.py mawps_test svamp_test
"""

import math
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data
from msarl_kit.builtin import numbers_in


def guesses(question: str) -> dict[str, float]:
    numbers = [float(text) for text in numbers_in(question)] or [0.0]
    by_rule = {"add all the numbers": sum(numbers)}
    for which, pair in (("first", numbers[:2]), ("last", numbers[-2:])):
        larger, smaller = max(pair), min(pair)
        by_rule[f"add the {which} two"] = larger + smaller
        by_rule[f"subtract the {which} two"] = larger - smaller
        by_rule[f"multiply the {which} two"] = larger * smaller
        by_rule[f"divide the {which} two"] = larger / (smaller or 1)
    return by_rule


def main() -> None:
    for name in sys.argv[1:]:
        problems = data.load(name)
        right = Counter[str]()
        for problem in problems:
            for rule, guess in guesses(problem.question).items():
                right[rule] += math.isclose(guess, float(problem.answer))
        [(best, count)] = right.most_common(1)
        print(f"{name}: {count / len(problems):.1%}, by the rule '{best}'")


if __name__ == "__main__":
    main()
