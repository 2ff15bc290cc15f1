"""Reading and writing a run folder's files."""

import json
import os
import pickle
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import IO, Any

import torch

from data import Problem
from msarl_kit.problems import name_of
from msarl_kit.settings import Settings
from rollout import MATHS, Leaf, Task

FORMAT = 3
_MAY_BE_PATHS = ("model", "helper", "train_data", "eval_data", "warm_data")


def describe(folder: Path) -> dict[str, Any]:
    """The contents of a run's run.json."""
    if not folder.exists():
        raise ValueError(f"there is no run at {folder}")
    try:
        record = json.loads((folder / "run.json").read_text())
        number = int(record["format"])
        if number <= FORMAT:
            Settings(**record["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} is not a run folder: its run.json is missing or damaged"
        ) from error
    if number > FORMAT:
        raise ValueError(
            f"{folder} has format {number}, and this release reads up to {FORMAT}: upgrade MSARL"
        )
    # What format 1 did not record.
    return {"began_in_format": 1, "task": {"own": False}, "paths": {}} | record


def recorded(settings: Settings) -> dict[str, Any]:
    """The settings as JSON can hold them."""
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    return values | {key: name_of(values[key]) for key in _MAY_BE_PATHS}


def task_for_reading(record: dict[str, Any], task: Task) -> Task:
    """Before format 3 every file was read as maths, and a run keeps the problems it began with."""
    return task if record["began_in_format"] >= 3 else MATHS


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors and plain data") from error


def step_of(agent_folder: Path) -> int | None:
    """The step at which an agent was saved. Before format 3 it was not recorded."""
    path = agent_folder / "step.txt"
    return int(path.read_text()) if path.exists() else None


def paths_in(settings: Settings) -> dict[str, str]:
    """Where the settings' files and folders stand, whichever folder a later command is run from."""
    paths = {}
    for key in _MAY_BE_PATHS:
        name = os.path.expanduser(name_of(getattr(settings, key)))
        is_file_not_set = "." in name or "/" in name  # a set's name wins over a file's
        if os.path.exists(name) and (is_file_not_set or not key.endswith("_data")):
            paths[key] = os.path.abspath(name)
    return paths


def stored_settings(record: dict[str, Any]) -> Settings:
    """A run's settings, with each path leading to where it did, if something is still there."""
    settings = Settings(**record["settings"])
    here = paths_in(settings)
    for key, path in record["paths"].items():
        if here.get(key) != path and os.path.exists(path):
            settings = replace(settings, **{key: path})
    return settings


def steps_left(folder: Path) -> int:
    """How far a folder's run is from its end. 0 if there is none to continue."""
    if not (folder / "checkpoint.pt").exists() or not (folder / "metrics.jsonl").exists():
        return 0
    steps = [row["step"] for row in read_rows(folder / "metrics.jsonl")]
    return describe(folder)["settings"]["steps"] - max(steps, default=0)


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever happens meanwhile, `path` holds either its old contents or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit):  # and these too
            raise error.__context__ from None
        raise OSError(
            f"cannot write {path} (is the disk full?); the last checkpoint is whole"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode()))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill may cut the last


def save_trajectories(path: Path, leaves: list[Leaf]) -> None:
    rows = []
    for leaf in leaves:
        problem = leaf.problem
        row: dict[str, Any] = {"question": problem.question, "gold": problem.answer}
        row |= {"alternatives": problem.alternatives, "level": problem.level}
        row |= {"messages": problem.messages, "row": problem.row}
        for key in ("answer", "correct", "score", "calls", "truncated", "turns"):
            row[key] = getattr(leaf, key)
        rows.append(row)
    write_rows(path, rows)


def problems_in(trajectories: Path) -> list[Problem]:
    problems = []
    for row in read_rows(trajectories):
        problem = Problem(
            row["question"],
            row["gold"],
            row["level"],
            alternatives=tuple(row.get("alternatives", ())),
            messages=tuple(map(tuple, row.get("messages", ()))),
            row=row.get("row", {}),
        )
        problems.append(problem)
    return problems
