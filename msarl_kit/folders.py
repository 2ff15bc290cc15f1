"""A run folder's files, and their format."""

import hashlib
import json
import os
import pickle
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from data import Problem
from msarl_kit import problems
from msarl_kit.settings import Settings
from rollout import Leaf
from tool_task import MATHS, Task

VERSION, FORMAT = "2.0.0", 4
Record = dict[str, Any]  # run.json, or a line of a JSONL file
_MAY_BE_PATHS = ("model", "helper", "train_data", "eval_data", "warm_data")


def describe(folder: Path) -> Record:
    """A run's run.json. Formats have only added keys, so an earlier one is upgraded here."""
    try:
        record = json.loads((folder / "run.json").read_text())
        if record["format"] <= FORMAT:
            settings = vars(Settings(**record["settings"]))
            added = dict(began_in_format=1, task={"own": False}, paths={}, baseline=0, code=[])
            return added | record | {"settings": settings}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"there is no run at {folder}: run.json is missing or damaged") from error
    raise ValueError(f"{folder} has format {record['format']}: upgrade MSARL to read it")


def code_in_use() -> Record:
    """What a run records of us, so that a changed algorithm does not pass for the stock one."""
    root = Path(__file__).parents[1]
    names = ("msarl", "rollout", "grpo", "generate", "tool_task", "grade", "sandbox", "data")
    files = [root / f"{name}.py" for name in names] + sorted(root.glob("msarl_kit/*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]
    code: Record = {"version": VERSION, "source": digest}
    if (root / ".git").exists():
        git = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
        commit, edited, _ = subprocess.getoutput(shlex.join(git)).partition("-dirty")
        code |= {"commit": commit, "edited": bool(edited)}
    return code


def of_task(task: Task, is_own: bool) -> Record:
    """What a run records of its task. Never a path: a run folder must not make us run a file."""
    record = {key: getattr(task, key) for key in ("prompt", "prompt_without_tool", "helper_prompt")}
    for key in ("call", "reply", "answer"):
        record[key] = getattr(getattr(task, key), "wrap", lambda _: None)("...")
    return record | {"own": is_own}


def of_settings(settings: Settings) -> Record:
    lists = [key for key in _MAY_BE_PATHS if not isinstance(getattr(settings, key), str)]
    return vars(settings) | dict.fromkeys(lists, problems.LISTED)


def paths_in(settings: Settings) -> dict[str, str]:
    """Where the settings' files stand, for a later command that is run from another folder."""
    paths = {}
    for key in _MAY_BE_PATHS:
        name = os.path.expanduser(of_settings(settings)[key])
        is_file_not_set = "." in name or "/" in name or not key.endswith("_data")
        if os.path.exists(name) and is_file_not_set:
            paths[key] = os.path.abspath(name)
    return paths


def stored_settings(record: Record) -> Settings:
    """A run's settings, with each path leading to where it did, if something is still there."""
    settings = Settings(**record["settings"])
    for key, path in record["paths"].items():
        if paths_in(settings).get(key) != path and os.path.exists(path):
            settings = replace(settings, **{key: path})
    return settings


def problems_of(record: Record, settings: Settings, task: Task) -> problems.Problems:
    """A run's problems, chosen as they were in the format in which it began."""
    if record["began_in_format"] < 3:  # every file was read as maths
        task = MATHS
    if record["began_in_format"] < 2:  # only the evaluation's sample was kept out of training
        held_out = problems.sample(problems.load(settings.eval_data, task), settings.eval_size)
        settings = replace(settings, eval_data=held_out)
    return problems.load_problems(settings, task)


def of_problem(problem: Problem) -> Record:
    fields = {key: getattr(problem, key) for key in ("level", "alternatives", "messages", "row")}
    return {"question": problem.question, "gold": problem.answer} | fields


def as_problem(record: Record) -> Problem:
    texts = record["question"], record["gold"], record["level"]
    others = tuple(record.get("alternatives", ()))
    messages = tuple(map(tuple, record.get("messages", ())))
    return Problem(*texts, alternatives=others, messages=messages, row=record.get("row", {}))


def of_leaf(leaf: Leaf) -> Record:
    keys = ("answer", "correct", "score", "calls", "tool_errors", "truncated", "turns")
    return of_problem(leaf.problem) | {key: getattr(leaf, key) for key in keys}


def read_checkpoint(folder: Path) -> Record:
    path = folder / "checkpoint.pt"
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors and plain data") from error


def step_of(agent_folder: Path) -> int | None:
    """The step at which an agent was saved. Before format 3 it was not recorded."""
    path = agent_folder / "step.txt"
    return int(path.read_text()) if path.exists() else None


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever happens meanwhile, `path` holds either its old contents or all of the new."""
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(exist_ok=True)
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"cannot write {path} (is the disk full?)") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode(errors="backslashreplace")))


def write_rows(path: Path, rows: list[Record]) -> None:
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))


def read_rows(path: Path) -> list[Record]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill may cut the last
