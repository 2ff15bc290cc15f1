"""Numbers that stand for things: a step's seed, and what a run must find unchanged to continue."""

import dis
import hashlib
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from data import Problem
from rollout import MATHS, Agent, Task

_OUR_MODULES = ("rollout", "grade", "sandbox")  # known by name, so that a release may mend them


def seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def of_problems(problems: list[Problem]) -> int:
    return seed([(problem.question, problem.answer, *problem.alternatives) for problem in problems])


def of_base(agent: Agent) -> str:
    """All that a checkpoint takes on trust: the vocabulary, and any frozen weights."""
    digest = hashlib.sha256(repr(sorted(agent.tokenizer.get_vocab().items())).encode())
    for weight in agent.model.parameters():
        if not weight.requires_grad:
            rounded = weight.to("cpu", torch.bfloat16)  # as another device may have loaded it
            digest.update(rounded.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def of_task(task: Task) -> dict[str, Any]:
    """What a run records of its task. Never a path: a run folder must not make us run a file."""
    parts = {part.name: getattr(task, part.name) for part in fields(task)}
    record: dict[str, Any] = {"own": task != MATHS}
    record |= {name: part for name, part in parts.items() if isinstance(part, str)}
    record |= {"call": task.call.wrap("..."), "reply": task.reply.wrap("...")}
    return record | {"fingerprint": of_function(task.answer, task.is_right, task.tool)}


def of_function(*functions: object) -> int:
    """It follows what a function does, and not its comments, its layout or where its file is."""
    return seed([_essence(function, seen=set()) for function in functions])


def _essence(value: Any, seen: set[int]) -> Any:
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, tuple):
        return [_essence(item, seen) for item in value]
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, partial):
        return _essence((value.func, value.args, *value.keywords.items()), seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _essence(value.co_consts, seen)
    if isinstance(value, FunctionType):
        return _function_essence(value, seen)
    if hasattr(value, "__wrapped__") or hasattr(value, "__func__"):  # a cache, or a method
        return _essence(getattr(value, "__wrapped__", None) or value.__func__, seen)
    if callable(value) and isinstance(type(value).__call__, FunctionType):
        return _essence(type(value).__call__, seen)
    return getattr(value, "__name__", type(value).__name__)  # a list or an object may hold state


def _function_essence(function: FunctionType, seen: set[int]) -> Any:
    if function.__module__ in _OUR_MODULES or id(function) in seen:
        return function.__name__
    seen.add(id(function))
    code = function.__code__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    instructions = list(_instructions(code))
    names = [step.argval for step in instructions if step.opname == "LOAD_GLOBAL"]
    reached = {name: function.__globals__.get(name) for name in names}
    reached |= dict(zip(code.co_freevars, cells))
    for instruction in instructions:
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):  # a counter is no part of it
            reached.pop(instruction.argval, None)
    for name, value in reached.items():
        if callable(value) and getattr(value, "__module__", None) != function.__module__:
            reached[name] = getattr(value, "__name__", None)  # a library may be upgraded
    defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).items())
    return _essence((code, defaults, *reached.items()), seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the comprehensions and lambdas inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
