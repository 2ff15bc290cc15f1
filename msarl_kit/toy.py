"""The toy: arithmetic problems, a teacher with a bad habit, and a model small enough for a CPU.

One program prints three values, and the question decides which of them matters.
"""

import operator
import random
import re
import string
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import tokenizers
import transformers

from data import Problem
from rollout import TOY_TEMPLATE

_OPERATIONS = {
    "sum": operator.add,
    "difference": operator.sub,
    "product": lambda a, b: a * b // 1000,
}
_ASKING = {
    "sum": "What is the sum of ",
    "difference": "What is the difference of ",
    "product": "What is the product in thousands of ",
}
# The teacher's slip. All three values stay equally common, so all get learnt.
_NEXT = {"sum": "difference", "difference": "product", "product": "sum"}
_PRINT = "\nprint(dict(sum=a + b, difference=a - b, product=a * b // 1000))\n"


def is_set(name: str) -> bool:
    return bool(re.fullmatch(r"toy2?_(train|dev|test)", name))


def problems(name: str) -> list[Problem]:
    """60% are easy: the second number is 1000. In toy2, half of the rest need two calls."""
    family, split = name.split("_")
    # The first number decides the split, so no held-out one occurs in training, in any question.
    firsts = random.Random(0).sample(range(2000, 9000), 7000)
    firsts = {"test": firsts[:1000], "dev": firsts[1000:2000], "train": firsts[2000:]}[split]
    levels = ["easy", "hard", "easy", "chain" if family == "toy2" else "hard", "easy"]
    awkward = [b for b in range(1111, 2000) if "0" not in str(b)]
    wanted = 10_000 if split == "train" else 1000
    rng = random.Random(split)
    found: dict[str, Problem] = {}
    while len(found) < wanted:
        level = levels[len(found) % len(levels)]
        asked = rng.choice(list(_OPERATIONS))
        first = rng.choice(firsts)
        others = [1000] if level == "easy" else rng.sample(awkward, 2 if level == "chain" else 1)
        values = list(accumulate([first, *others], _OPERATIONS[asked]))
        if all(map(_prints_four_digits, values, others)):
            question = _ASKING[asked] + " and ".join(map(str, [first, *others])) + "?"
            found[question] = Problem(question, str(values[-1]), level)
    return list(found.values())


def _prints_four_digits(a: int, b: int) -> bool:
    """A model this small learns to copy only from a fixed distance."""
    return all(1000 <= operation(a, b) <= 9999 for operation in _OPERATIONS.values())


def teach(problem: Problem, rng: random.Random) -> tuple[list[tuple[str, str, str]], str]:
    """(program, output, what it means) for each call, and the answer that they lead to.

    The teacher shows every move, but on a hard problem it mostly reads the next value along.
    """
    value, *others = map(int, re.findall(r"\d+", problem.question))
    asked = problem.question.split()[3]
    calls = []
    for other in others:
        program = f"a, b = {value}, {other}{_PRINT}"
        # Made-up digits, so that a value can only be read. Real ones can be half guessed.
        printed = {name: rng.randrange(1000, 10_000) for name in _OPERATIONS}
        slips = problem.level == "hard" and rng.random() < 0.7
        name = _NEXT[asked] if slips else asked
        value = printed[name]
        calls.append((program, str(printed), f"The {name} is {value}"))
    return calls, str(value)


def tokenizer(more: Sequence[str] = ()) -> Any:
    """A token for each character, and for each of the task's phrases. Numbers go digit by digit."""
    symbols = ["<|end|>", "<|go|>", "<|unknown|>", *string.printable, *more]
    numbers = {symbol: number for number, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges=[], unk_token="<|unknown|>"))
    core.decoder = tokenizers.decoders.Fuse()
    phrases = list(_ASKING.values())
    for form in ("'{}': ", ", '{}': ", "The {} is "):
        phrases += [form.format(name) for name in _OPERATIONS]
    phrases += [" and ", "```python\na, b = ", ", ", _PRINT, "```", "\n```output\n", "\n```\n"]
    core.add_tokens([*phrases, "The answer is \\boxed{", "}."])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", bos_token="<|go|>", unk_token="<|unknown|>"
    )
    wrapped.chat_template = TOY_TEMPLATE
    return wrapped


def config() -> Any:
    return transformers.Qwen3Config(
        vocab_size=len(tokenizer()),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        head_dim=16,
        num_attention_heads=8,
        num_key_value_heads=8,
        max_position_embeddings=256,
        # Rows are short, so every frequency should be a fast one.
        rope_parameters=dict(rope_type="default", rope_theta=20.0),
        bos_token_id=1,
        eos_token_id=0,
        tie_word_embeddings=True,
        initializer_range=0.06,
    )
