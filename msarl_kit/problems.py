"""Which problems a run trains on, holds out and imitates."""

import json
import random
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import data
from data import Problem
from msarl_kit import places, toy, transcripts
from msarl_kit.display import notice
from msarl_kit.settings import PRESETS, Settings, Source, flag, preset, task_for
from msarl_kit.task import reads_rows
from rollout import MATHS, Task, Team, equivalent, reasoner_prompt


class Problems(NamedTuple):
    training: list[Problem]
    held_out: list[Problem]
    # For the warm start: transcripts, or problems for which a teacher of ours writes them.
    examples: list[transcripts.Example]
    taught: list[Problem]


_NUMBERING = ("id", "idx", "index", "split")  # columns that say nothing about the problem
LISTED = "(a list of problems)"  # what a run records in place of a file's name


def name_of(source: Source) -> str:
    return source if isinstance(source, str) else LISTED


def load(source: Source, task: Task = MATHS) -> list[Problem]:
    """A list as it is, a set that we make ourselves, or whatever `data.load` knows."""
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("a list of problems is empty")
        for problem in source:
            if not (isinstance(problem, Problem) and isinstance(problem.answer, str)):
                raise ValueError(f"expected a Problem whose answer is text, not {problem!r:.80}")
        return list(source)
    if source == LISTED:
        raise data.DataError("this run got its problems as a list, so continue it from Python")
    if source in places.SETS:
        return places.problems(source)
    if toy.is_set(source):
        return toy.problems(source)
    maths = task.is_right in (MATHS.is_right, equivalent)
    found = data.load(source, maths=maths, needs_answer=task.judge is None)
    if not maths and any(re.search(r"\n#### |\\boxed", problem.answer) for problem in found):
        notice(
            f"{source} has worked solutions as ground truths, and your task gets them as written. "
            "For the final answers alone, pass the list that data.load(path) returns."
        )
    return found


def identity(problem: Problem, columns: Iterable[Any] | None = None) -> str:
    """All that tells a problem from another, for a task that reads its row."""

    def as_text(value: Any) -> str:  # the same in every process
        text = str(sorted(map(str, value)) if isinstance(value, set) else value)
        return re.sub(r" at 0x\w+", "", text)

    names = sorted(problem.row if columns is None else columns, key=str)
    cells = [problem.row.get(name) for name in names if str(name).lower() not in _NUMBERING]
    return json.dumps([problem.question, problem.answer, problem.messages, cells], default=as_text)


def key_of(problem: Problem) -> str:
    """What OTC remembers a problem by. With no ground truth, its question does not settle it."""
    return problem.question if problem.answer and not problem.messages else identity(problem)


def _without(problems: list[Problem], held_out: list[Problem], task: Task) -> list[Problem]:
    if not reads_rows(task):
        return data.without(problems, held_out)
    shared = problems[0].row.keys() & held_out[0].row.keys()
    held = {identity(problem, shared) for problem in held_out}  # a question has many databases
    kept = [problem for problem in problems if identity(problem, shared) not in held]
    if dropped := len(problems) - len(kept):
        notice(f"dropped {dropped} of {len(problems)} problems that are also held out")
    return kept


def sample(problems: list[Problem], limit: int | None) -> list[Problem]:
    """At most `limit` problems, and the same ones on every run."""
    if limit and len(problems) > limit:
        return random.Random(0).sample(problems, limit)
    return problems


def load_problems(settings: Settings, task: Task = MATHS) -> Problems:
    """A run's `training` and `held_out` problems, and what its warm start imitates."""
    task = task_for(settings, task)
    _warn_of_a_presets_problems(settings, task)
    scorable = load(settings.eval_data, task)  # `eval` scores all of it, so none may be learnt from
    training = _without(load(settings.train_data, task), scorable, task)
    if not training:
        raise ValueError(
            f"every problem of {name_of(settings.train_data)} is also in --eval-data, "
            "so none is left to train on"
        )
    examples, taught = [], []  # type: (list[transcripts.Example], list[Problem])
    helper_steps = settings.helper_warm_steps if settings.mode == "msarl" else 0
    if settings.warm_data and (settings.warm_steps or helper_steps):
        examples, taught = _worked(scorable, settings, task)
    return Problems(training, sample(scorable, settings.eval_size), examples, taught)


def _warn_of_a_presets_problems(settings: Settings, task: Task) -> None:
    for key in ("train_data", "eval_data"):
        name = getattr(settings, key)
        owners = [preset(each) for each in PRESETS if getattr(preset(each), key) == name]
        if owners and task.is_right is not task_for(owners[0], MATHS).is_right:
            notice(f"{flag(key)} is {name}, a preset's own problems. Do they suit your task?")


def _worked(
    scorable: list[Problem], settings: Settings, task: Task
) -> tuple[list[transcripts.Example], list[Problem]]:
    name = name_of(settings.warm_data)
    source = _without(load(settings.warm_data, task), scorable, task)
    if name == "tora_gsm8k" and (settings.mode == "cot" or not source):
        notice("ToRA's transcripts call a tool on GSM8K test, so this run imitates gsm8k_train.")
        return _worked(scorable, replace(settings, warm_data="gsm8k_train"), task)
    if not source:
        raise ValueError(f"every problem of --warm-data {name} is also in --eval-data")
    if any(problem.transcript for problem in source):
        max_calls = 0 if settings.mode == "cot" else settings.max_calls
        return transcripts.usable(name, source, task, max_calls), []
    if (task.tool or task.environment) and task.call != MATHS.call:
        raise ValueError(
            f"--warm-data {name} has no transcripts in this task's own format: "
            "name a file that has, or add --warm-data '' --warm-steps 0"
        )
    if toy.is_set(name):
        return [], source
    noted = [problem for problem in source if noted_steps(problem)]
    if not noted:
        raise ValueError(
            f"--warm-data {name} has no transcript column, and no notes like <<48/2=24>>"
        )
    if dropped := len(source) - len(noted):
        notice(f"{name}: dropped {dropped} row(s) whose notes reach no answer in one or two steps")
    return [], noted


def noted_steps(problem: Problem) -> list[tuple[str, str]]:
    """GSM8K's notes, such as <<48/2=24>>, if one or two of them lead to the answer."""
    steps = re.findall(r"<<([\d.+\-*/() ]+)=([\d.]+)>>", problem.solution)
    if len(steps) in (1, 2) and steps[-1][1] == problem.answer.replace(",", ""):
        return steps
    return []


def that_fit(team: Team, problems: list[Problem]) -> list[Problem]:
    """Those whose prompt leaves room for an answer."""
    context = team.context_of(team.reasoner)
    room = context - min(team.turn_tokens, context // 4)
    frame = len(reasoner_prompt(team, Problem("", "")).ids)

    def fits(problem: Problem) -> bool:
        # No token is shorter than a byte, so most questions need not be encoded.
        if not problem.messages and frame + len(problem.question.encode(errors="replace")) < room:
            return True
        return len(reasoner_prompt(team, problem).ids) < room

    return list(filter(fits, problems))


def trainable(team: Team, problems: list[Problem]) -> list[Problem]:
    kept = that_fit(team, problems)
    context = team.context_of(team.reasoner)
    if not kept:
        raise ValueError(
            f"no training problem leaves room for an answer in {context} tokens: raise --context"
        )
    if skipped := len(problems) - len(kept):
        notice(f"Skipped {skipped} training problems too long for {context} tokens.")
    return kept


def warn_of_long(team: Team, held_out: list[Problem]) -> None:
    if long := len(held_out) - len(that_fit(team, held_out)):
        notice(
            f"{long} of {len(held_out)} held-out problems are too long to answer in "
            f"{team.context_of(team.reasoner)} tokens. Those that run out count as wrong: "
            "raise --context."
        )


def batch_of(problems: list[Problem], settings: Settings, step: int) -> list[Problem]:
    """A step's questions. Each epoch has its own shuffle, so they follow from the seed and step."""
    epoch, start = divmod((step - 1) * settings.questions, len(problems))
    end = start + settings.questions
    order: list[Problem] = []
    while len(order) < end:
        order += random.Random(f"{settings.seed} {epoch}").sample(problems, len(problems))
        epoch += 1
    return order[start:end]
