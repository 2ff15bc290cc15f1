"""What the agents learn from: the problems of a run, the toy task, and the warm start's worked examples."""

from __future__ import annotations

import operator
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import TYPE_CHECKING

import data
from data import Problem
from generate import Sample
from rollout import PROGRAM, Agent, Row, Team, helper_prompt, reasoner_prompt, rollout, with_reply

if TYPE_CHECKING:
    from msarl_kit.settings import Settings


def load(name: str, limit: int | None = None) -> list[Problem]:
    """A toy set, or whatever `data.load` knows. Past `limit`, a sample that is the same on every run."""
    toy = re.fullmatch(r"(toy2?)_(train|dev|test)", name)
    found = _toy_problems(toy[2], chains=toy[1] == "toy2") if toy else data.load(name)
    return random.Random(0).sample(found, limit) if limit and len(found) > limit else found


def problems(settings: Settings) -> tuple[list[Problem], list[Problem]]:
    """The training problems and the held-out ones."""
    held_out = load(settings.eval_data, settings.eval_size)
    training = data.without(load(settings.train_data), held_out)
    if not training:
        raise ValueError(f"every problem of {settings.train_data} is also in --eval-data, so none is left to train on")
    if settings.warm_steps and not settings.warm_data:
        raise ValueError("--warm-steps needs --warm-data, a set with worked steps such as gsm8k_train")
    return training, held_out


def that_fit(team: Team, training: list[Problem]) -> list[Problem]:
    context = min(team.context, team.reasoner.model.config.max_position_embeddings)
    room = context - len(reasoner_prompt(team, "").ids) - min(team.turn_tokens, context // 4)
    # No token is shorter than a byte, so most questions need not be encoded to know that they fit.
    kept = [p for p in training if len(p.question.encode()) < room or len(team.reasoner.encode(p.question)) < room]
    if not kept:
        raise ValueError(f"no training problem leaves room for an answer in {context} tokens: raise --context")
    if len(kept) < len(training):
        print(f"Skipped {len(training) - len(kept)} training problems too long for {context} tokens.", file=sys.stderr)
    return kept


# ---- The toy task. One program prints three values, and the question decides which of them matters. ----

_OPERATIONS = {"sum": operator.add, "difference": operator.sub, "product": lambda a, b: a * b // 1000}
_ASKING = {name: f"What is the {name}{' in thousands' * (name == 'product')} of " for name in _OPERATIONS}
_NEXT = {"sum": "difference", "difference": "product", "product": "sum"}  # all stay equally common, so all get learnt
_PRINT = "\nprint(dict(sum=a + b, difference=a - b, product=a * b // 1000))\n"
# The toy tokenizer has a token for each of these, and for each character. Numbers are written digit by digit.
TOY_PHRASES = [
    *_ASKING.values(),
    *(form.format(name) for form in ("'{}': ", ", '{}': ", "The {} is ") for name in _OPERATIONS),
    *(" and ", "```python\na, b = ", ", ", _PRINT, "```", "\n```output\n", "\n```\n", "The answer is \\boxed{", "}."),
]


def _toy_problems(split: str, chains: bool) -> list[Problem]:
    """60% are easy: the second number is 1000. With `chains`, half of the rest have three numbers: two calls."""
    # The first number decides the split, so no held-out one occurs in training, in any question.
    firsts = random.Random(0).sample(range(2000, 9000), 7000)
    firsts = {"test": firsts[:1000], "dev": firsts[1000:2000], "train": firsts[2000:]}[split]
    levels = ["easy", "hard", "easy", "chain" if chains else "hard", "easy"]
    awkward = [b for b in range(1111, 2000) if "0" not in str(b)]
    rng = random.Random(split)
    found: dict[str, Problem] = {}
    while len(found) < (10_000 if split == "train" else 1000):
        level = levels[len(found) % len(levels)]
        name = rng.choice(list(_OPERATIONS))
        numbers = [rng.choice(firsts), *([1000] if level == "easy" else rng.sample(awkward, 1 + (level == "chain")))]
        values = list(accumulate(numbers, _OPERATIONS[name]))
        # Every printed value has four digits: a model this small learns to copy only from a fixed distance.
        if all(1000 <= f(a, b) <= 9999 for a, b in zip(values, numbers[1:]) for f in _OPERATIONS.values()):
            question = f"{_ASKING[name]}{' and '.join(map(str, numbers))}?"
            found[question] = Problem(question, str(values[-1]), level)
    return list(found.values())


# ---- Worked examples ----


@dataclass
class _Demo:
    question: str
    calls: list[tuple[str, str, str]]  # program, output, interpretation
    conclusion: str


def _boxed(answer: object) -> str:
    return f"The answer is \\boxed{{{answer}}}."


def _toy_demo(problem: Problem, call: bool, rng: random.Random) -> _Demo:
    """The teacher shows every move, but has a bad habit: on a hard problem it mostly reads the next value along."""
    if not call:
        return _Demo(problem.question, [], _boxed(problem.answer))
    value, *others = map(int, re.findall(r"\d+", problem.question))
    asked, calls = problem.question.split()[3], []
    for other in others:
        program = f"a, b = {value}, {other}{_PRINT}"
        # Made-up digits, so that the only way to report a value is to read it. Real ones can be half guessed.
        printed = {name: rng.randrange(1000, 10_000) for name in _OPERATIONS}
        name = _NEXT[asked] if problem.level == "hard" and rng.random() < 0.7 else asked
        value = printed[name]
        calls.append((program, str(printed), f"The {name} is {value}"))
    return _Demo(problem.question, calls, _boxed(value))


def _steps(problem: Problem) -> list[tuple[str, str]]:
    """GSM8K's notes, such as <<48/2=24>>, if one or two of them lead to the answer."""
    steps = re.findall(r"<<([\d.+\-*/() ]+)=([\d.]+)>>", problem.solution)
    return steps if 0 < len(steps) <= 2 and steps[-1][1] == problem.answer.replace(",", "") else []


def _gsm8k_demo(problem: Problem, call: bool, team: Team) -> _Demo:
    if not call or team.sandbox is None:
        worked = re.sub("<<.*?>>", "", problem.solution).strip()
        return _Demo(problem.question, [], f"{worked}\n{_boxed(problem.answer)}")
    steps, program = _steps(problem), ""
    names: dict[str, str] = {}  # an earlier step's result -> its variable
    for name, (expression, result) in zip("ab", steps):
        program += f"{name} = {''.join(names.get(part, part) for part in re.split(r'([0-9.]+)', expression))}\n"
        names[result] = name
    program += f"print({', '.join('ab'[: len(steps)])})\n"
    output, answer = team.sandbox.run(program).output.strip(), steps[-1][1]
    return _Demo(problem.question, [(program, output, f"The result is {answer}")], _boxed(answer))


def _worked_demos(team: Team, settings: Settings) -> Iterator[_Demo]:
    toy = settings.warm_data.startswith(("toy_", "toy2_"))
    source = data.without(load(settings.warm_data), load(settings.eval_data, settings.eval_size))
    source = [problem for problem in source if toy or _steps(problem)]
    if not source:
        raise ValueError(f"--warm-data {settings.warm_data} has no worked steps with notes like <<48/2=24>>")
    for epoch in count():
        rng = random.Random(f"{settings.seed} {epoch}")
        for problem in random.Random(f"order {settings.seed} {epoch}").sample(source, len(source)):
            # Most examples call, even easy ones. Some do not, or RL would never get to try that.
            call = rng.random() < (0.7 if problem.level == "easy" else 0.9) and team.sandbox is not None
            yield _toy_demo(problem, call, rng) if toy else _gsm8k_demo(problem, call, team)


def _restating_demos(team: Team, settings: Settings, training: list[Problem]) -> Iterator[_Demo]:
    """For a Reasoner that already writes programs: the Helper begins by restating their outputs."""
    assert team.helper
    wanted = min(settings.helper_warm_steps * settings.warm_batch, len(training))
    demos = []
    for leaf in rollout(replace(team, helper=None, max_calls=1), random.Random(settings.seed).sample(training, wanted)):
        if leaf.calls and (program := PROGRAM.search(leaf.turns[0][1])):
            output = leaf.turns[1][1]
            restated = team.helper.decode(team.helper.encode(output)[-team.helper_tokens + 1 :]).replace("```", "")
            demos.append(_Demo(leaf.problem.question, [(program[1], output, restated)], ""))
    if not demos:
        print("The Reasoner wrote no program, so the Helper gets no warm start.", file=sys.stderr)
    while demos:
        yield from demos


def _written(agent: Agent, row: Row, text: str, end: bool) -> Row:
    ids = agent.encode(text) + [agent.tokenizer.eos_token_id] * end
    return row.sampled(Sample(ids, [0.0] * len(ids)))


def examples(team: Team, agent: Agent, settings: Settings, training: list[Problem]) -> Iterator[Row]:
    """An endless supply of rows for `agent` to imitate, laid out exactly as a rollout would lay them out."""
    for demo in _worked_demos(team, settings) if settings.warm_data else _restating_demos(team, settings, training):
        if agent is team.helper:
            for program, output, meaning in demo.calls:
                yield _written(agent, helper_prompt(agent, demo.question, program, output), meaning, end=True)
            continue
        row, said = reasoner_prompt(team, demo.question), ""
        for program, output, meaning in demo.calls:
            row = _written(agent, row, f"{said}```python\n{program}```", end=False)
            row = with_reply(agent, row, meaning if team.helper else output)
            said = "" if team.helper else f"{meaning}\n"  # a lone agent does the Helper's job itself
        yield _written(agent, row, said + demo.conclusion, end=True)
