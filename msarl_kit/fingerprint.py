"""What a run records, so that it can tell whether it is being continued with the same things."""

import hashlib
from dataclasses import asdict, replace
from typing import Any

import torch

from data import Problem
from msarl_kit.problems import identity
from msarl_kit.settings import BUILTIN_TASKS, seed_for
from msarl_kit.task import Reward, reads_rows, rewards_of
from rollout import Agent, Leaf, Row, Task, Turn, judge_leaves

_PROMPTS = ("prompt", "prompt_without_tool", "helper_prompt")


def of_problems(problems: list[Problem], task: Task) -> int:
    if reads_rows(task):
        return seed_for(list(map(identity, problems)))
    parts = [(each.question, each.answer, *each.alternatives, *each.messages) for each in problems]
    return seed_for(parts)


def of_base(agent: Agent) -> str:
    """All that a checkpoint takes on trust: the vocabulary, and any frozen weights."""
    digest = hashlib.sha256(repr(sorted(agent.tokenizer.get_vocab().items())).encode())
    for weight in agent.model.parameters():
        if not weight.requires_grad:
            rounded = weight.to("cpu", torch.bfloat16)  # as another device may have loaded it
            digest.update(rounded.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def of_start(agent: Agent) -> int:
    """A few of every tensor's numbers: enough to know a model again under another name."""
    return seed_for([weight.flatten()[:16].tolist() for weight in agent.model.parameters()])


def of_task(task: Task) -> dict[str, Any]:
    """What a run records of its task. Never a path: a run folder must not make us run a file."""
    record: dict[str, Any] = {"own": task not in BUILTIN_TASKS.values()}
    record |= {name: getattr(task, name) for name in _PROMPTS}
    return record | {"call": task.call.wrap("..."), "reply": task.reply.wrap("...")}


def task_differs(then: dict[str, Any], task: Task) -> bool:
    now = of_task(task)
    return any(then.get(key) != now[key] for key in (now if now["own"] else ["own"]))


def keep(leaf: Leaf) -> dict[str, Any]:
    """A leaf less its problem, as the plain data that a checkpoint may hold."""
    kept = asdict(replace(leaf, problem=Problem("", "")))
    return kept | {"problem": None, "turns": list(map(tuple, leaf.turns)), "answer": None}


def count_rescored(
    kept: list[dict[str, Any]], held_out: list[Problem], task: Task, reward: Reward | None
) -> int:
    """Code is known by what it does: how many of these answers does it now score differently?"""
    leaves = []
    for problem, plain in zip(held_out, kept):
        leaf = Leaf(**plain)
        leaf.problem = problem
        leaf.turns = tuple(Turn(*turn) for turn in plain["turns"])
        leaf.reasoner = Row(**plain["reasoner"])
        leaf.helper = tuple(Row(**row) for row in plain["helper"])
        leaves.append(leaf)
    judge_leaves(task, leaves)
    return sum(leaf.reward != now for leaf, now in zip(leaves, rewards_of(leaves, reward)))
