"""Code checked by unit tests: the answer is a code block, and the score is the share that pass.

    pip install .
    msarl train --preset paper --model Qwen/Qwen2.5-Coder-1.5B-Instruct --lora 16 --mode tool \\
        --task examples/unit_tests.py --train-data train.jsonl --eval-data test.jsonl

A row needs no answer column. Each test compares a call with a literal, as in MBPP:

    {"question": "Write add(a, b).", "test_list": ["assert add(1, 2) == 3"]}

The expected values never enter the sandbox. A program has to print them, so it earns nothing by
exiting early, by printing "passed", or by returning an object that equals everything.
"""

import ast
import secrets
from collections.abc import Iterator
from functools import cache
from itertools import islice
from statistics import fmean
from typing import Any

from rollout import Fence, Leaf, Task
from sandbox import Result, Sandbox

PYTHON = Fence("python", aliases=("py",))
MARK = secrets.token_hex(8)  # printed just before a value, to show that the test was reached
sandbox = cache(Sandbox)


def tests_of(leaf: Leaf) -> Iterator[tuple[str, Any]]:
    """`assert add(1, 2) == 3` gives ("add(1, 2)", 3)."""
    for test in leaf.problem.row["test_list"]:
        match ast.parse(test).body:
            case [ast.Assert(test=ast.Compare(left=call, ops=[ast.Eq()], comparators=[expected]))]:
                yield ast.unparse(call), ast.literal_eval(expected)
            case _:
                raise ValueError(f"a test must read `assert CALL == LITERAL`, unlike {test!r}")


def printed(result: Result, expected: Any) -> bool:
    _, mark, value = result.output.rpartition(MARK)
    try:
        return result.status == "ok" and bool(mark) and ast.literal_eval(value.strip()) == expected
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return False


def share_passed(leaves: list[Leaf]) -> list[float]:
    """The whole batch goes to the sandbox at once, with a program for each test."""
    tests = [list(tests_of(leaf)) for leaf in leaves]
    programs = []
    for leaf, its_tests in zip(leaves, tests):
        programs += [f"{leaf.answer or ''}\nprint('{MARK}', repr({call}))" for call, _ in its_tests]
    results = iter(sandbox().run_batch(programs))
    scores = []
    for its_tests in tests:
        pairs = zip(islice(results, len(its_tests)), its_tests)
        scores.append(fmean(printed(result, expected) for result, (_, expected) in pairs))
    return scores


TASK = Task(
    prompt="Write the function in a ```python block. It will be run, and your last block counts.",
    no_calls_left="No runs are left. Write your final block.",
    call=PYTHON,
    reply=Fence("output"),
    answer=PYTHON,
    judge=share_passed,
)
