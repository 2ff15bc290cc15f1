"""Reading and writing a run folder's files."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from data import Problem
from msarl_kit.settings import Settings
from rollout import Leaf

FORMAT = 2
_MAY_BE_PATHS = ("model", "helper", "train_data", "eval_data", "warm_data")


def describe(folder: Path) -> dict[str, Any]:
    """The contents of a run's run.json."""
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


def paths_in(settings: Settings) -> dict[str, str]:
    """Where the settings' files and folders stand, whichever folder a later command is run from."""
    paths = {}
    for key in _MAY_BE_PATHS:
        name = os.path.expanduser(getattr(settings, key))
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
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(
            f"cannot write {path} (is the disk full?); the last checkpoint is whole"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode()))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill may cut the last


def save_trajectories(path: Path, leaves: list[Leaf]) -> None:
    rows = []
    for leaf in leaves:
        problem = leaf.problem
        row: dict[str, Any] = {"question": problem.question, "gold": problem.answer}
        row |= {"alternatives": problem.alternatives, "level": problem.level}
        for key in ("answer", "correct", "calls", "truncated", "turns"):
            row[key] = getattr(leaf, key)
        rows.append(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, rows)


def problems_in(trajectories: Path) -> list[Problem]:
    problems = []
    for row in read_rows(trajectories):
        others = tuple(row.get("alternatives", ()))
        problems.append(Problem(row["question"], row["gold"], row["level"], alternatives=others))
    return problems
