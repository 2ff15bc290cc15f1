r"""MAWPS for OTC: problems labelled by the size of their numbers, and examples that skip the call.

    We need 9 + 6 = 15. So \boxed{15}.         small numbers can be done in the head
    We need 563 - 147. (and then the call)     large ones cannot

The sum comes first, so the choice to call is one token, made with both numbers just before it.
And both ways share the choice of operation, so neither is blamed for a wrong one.
"""

import random
from dataclasses import replace

from data import Problem, load
from msarl_kit import builtin

EXAMPLES = 40
SKIPPING = 14  # of the examples
SHOWN_BOTH_WAYS = 6  # of those, so that SFT cannot memorise which questions skip the call


def is_small(problem: Problem) -> bool:
    numbers = builtin.numbers_in(problem.question)
    return all(number.isdigit() and int(number) <= 10 for number in numbers)


def by_size(problems: list[Problem]) -> list[Problem]:
    """With these levels, metrics.jsonl has `accuracy/small`, `tool_calls/small` and so on."""
    return [replace(each, level="small" if is_small(each) else "large") for each in problems]


def training() -> list[Problem]:
    """Skipping is punished on large problems. If they are most of a batch, it dies out on all."""
    large = [each for each in builtin.SETS["mawps_varied"]() if not is_small(each)]
    return large + list(filter(is_small, load("mawps_train")))


def examples() -> list[Problem]:
    """Small problems of two numbers, and then the large ones among smol's own examples."""
    small = []
    for problem in filter(is_small, builtin.SETS["mawps_varied"]()):
        programs = list(builtin.right_programs(problem).values())
        if len(programs) == 1 and len(builtin.numbers_in(programs[0])) == 2:
            small.append(problem)
    skipping = random.Random(0).sample(small, SKIPPING)
    large = [each for each in builtin.SETS["mawps_examples"]() if not is_small(each)]
    calling = (skipping[:SHOWN_BOTH_WAYS] + large)[: EXAMPLES - SKIPPING]
    return list(map(_without_call, skipping)) + list(map(_with_call, calling))


def _without_call(problem: Problem) -> Problem:
    [program] = builtin.right_programs(problem).values()
    answer = problem.answer
    return replace(problem, transcript=f"We need {program} = {answer}. So \\boxed{{{answer}}}.")


def _with_call(problem: Problem) -> Problem:
    [program] = builtin.right_programs(problem).values()
    transcript = builtin.with_one_call(program, problem.answer)
    return replace(problem, transcript=f"We need {program}.\n{transcript}")
