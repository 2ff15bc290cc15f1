"""The run folder: its settings, its log, and a checkpoint from which training continues bit for bit.

The checkpoint is the one source of truth. It is replaced atomically, and the log and the exported agents follow it.
No random state is stored, because each step seeds itself from the run's seed and its own number.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import math
import os
import pickle
import platform
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, get_args

import torch
from safetensors import SafetensorError
from tqdm import tqdm

from data import Problem
from msarl_kit import models
from rollout import Agent, Team

if TYPE_CHECKING:
    from msarl_kit.settings import Settings

FORMAT = 1
# The last four must be free, or a run that met an out-of-memory error could not go on.
_MAY_CHANGE = {"steps", "save_every", "device", "cache_tokens", "pack_tokens", "recompute"}
_MAY_BE_ZERO = {
    "seed",
    "steps",
    "lr",
    "helper_lr",
    "lora",
    "warm_steps",
    "helper_warm_steps",
    "eval_every",
    "save_every",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """A progress bar that does not flood a log file."""
    return tqdm(items, title, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def check(settings: Settings, training: bool = True) -> None:
    """Refuse a value that makes no sense, by the name of its flag."""
    for field in fields(settings):
        value, kind = getattr(settings, field.name), get_args(field.type)[0]
        zero = field.name in _MAY_BE_ZERO or (field.name == "temperature" and not training)
        if get_args(kind) and value not in get_args(kind):
            raise ValueError(f"{flag(field.name)} must be one of {', '.join(get_args(kind))}, not {value!r}")
        if kind in (int, float) and not (0 < value < math.inf or (zero and value == 0)):
            raise ValueError(f"{flag(field.name)} must be {'0 or more' if zero else 'more than 0'}, not {value}")
    if settings.top_p > 1:
        raise ValueError(f"--top-p must be at most 1, not {settings.top_p}")
    if settings.helper and settings.mode != "msarl":
        raise ValueError(f"--helper names a Helper, and --mode {settings.mode} has none")
    if not training:
        return
    if settings.otc != "off" and settings.mode == "cot":
        raise ValueError("--otc prices tool calls, and --mode cot makes none")
    for name in ("freeze_helper", "flat_advantage"):
        if getattr(settings, name) and settings.mode != "msarl":
            raise ValueError(f"{flag(name)} needs a Helper, and --mode {settings.mode} has none")
    if settings.m * settings.n < 2:
        raise ValueError("--m times --n must be at least 2: GRPO compares the leaves of a question with each other")
    if settings.mode == "msarl" and settings.n < 2 and not (settings.freeze_helper or settings.flat_advantage):
        raise ValueError("with --n 1 the Helper has no sibling and cannot learn: raise --n, or add --freeze-helper")


def describe(folder: Path) -> dict[str, Any]:
    """The contents of a run's run.json."""
    try:
        record = json.loads((folder / "run.json").read_text())
        number, _ = int(record["format"]), dict(record["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} is not a run folder: its run.json is missing or damaged") from error
    if number > FORMAT:
        raise ValueError(f"{folder} has format {number}, and this release reads up to {FORMAT}: upgrade MSARL")
    return record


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
        raise OSError(f"cannot write {path} (is the disk full?); the last checkpoint is whole") from error
    finally:
        partial.unlink(missing_ok=True)


def _trained(agent: Agent) -> dict[str, torch.Tensor]:
    return {name: weight.detach() for name, weight in agent.model.named_parameters() if weight.requires_grad}


class Run:
    def __init__(self, folder: str | Path, settings: Settings, reward: Callable[..., float] | None) -> None:
        check(settings)
        self.folder, self.settings = Path(folder), settings
        self.step = 0
        self.log: list[dict[str, Any]] = []
        self.fewest_calls: dict[str, int] = {}  # OTC's memory
        self.bar: tqdm | None = None
        self._checkpoint = self.folder / "checkpoint.pt"
        self._record: dict[str, Any] = {
            "format": FORMAT,
            "settings": asdict(settings),
            "reward": getattr(reward, "__name__", "custom") if reward else None,
            "versions": {"python": platform.python_version()} | {p: version(p) for p in ("torch", "transformers")},
        }

    def __enter__(self) -> Run:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            present = {path.name for path in self.folder.iterdir()} - {".lock", "run.json.partial"}
            if present and "run.json" not in present:
                raise ValueError(f"{self.folder} holds other files and is not a run: choose another --out")
            self._lock = (self.folder / ".lock").open("w")
        except OSError as error:
            raise ValueError(f"cannot write to --out {self.folder}: {error.strerror}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel lets go of it, however we end
            if present:
                self._check_unchanged(describe(self.folder))
        except (BlockingIOError, ValueError) as error:
            self._lock.close()
            if isinstance(error, ValueError):
                raise
            raise ValueError(f"another process is training in {self.folder}") from error
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()
        self._lock.close()

    def _check_unchanged(self, stored: dict[str, Any]) -> None:
        if not self._checkpoint.exists():
            if (self.folder / "reasoner").exists():
                raise ValueError(f"{self.folder} holds trained agents but no checkpoint.pt: choose another --out")
            return  # it never got as far as a checkpoint, so there is nothing to lose
        then, now = asdict(type(self.settings)(**stored["settings"])), self._record["settings"]
        changed = [f"{flag(k)} {then[k]!r} (now {now[k]!r})" for k in now if now[k] != then[k] and k not in _MAY_CHANGE]
        if stored["reward"] != self._record["reward"]:
            changed.append(f"the reward function {stored['reward']} (now {self._record['reward']})")
        if changed:
            raise ValueError(f"{self.folder} was run with {', '.join(changed)}: change that back, or use another --out")
        self._record["versions"] = stored["versions"]

    def restore(self, team: Team, optimisers: dict[str, torch.optim.Optimizer], problems: list[Problem]) -> bool:
        """Load the checkpoint, if there is one."""
        self._problems = seed([(problem.question, problem.answer) for problem in problems])
        if found := self._checkpoint.exists():
            try:
                state = torch.load(self._checkpoint, map_location="cpu", weights_only=True, mmap=True)
            except (RuntimeError, OSError, pickle.UnpicklingError) as error:
                raise ValueError(f"{self._checkpoint} is damaged, or holds more than tensors and plain data") from error
            if state["problems"] != self._problems:
                raise ValueError(f"the problems differ from those that {self.folder} began with: use another --out")
            if state["step"] > self.settings.steps:
                raise ValueError(
                    f"{self.folder} is already at step {state['step']}, past --steps {self.settings.steps}"
                )
            self.step, self.log, self.fewest_calls = state["step"], state["log"], state["fewest_calls"]
            for name, agent in team.agents().items():
                for key, weight in _trained(agent).items():
                    weight.copy_(state["weights"][name][key])
                optimisers[name].load_state_dict(state["optimisers"][name])
            print(f"Continuing {self.folder} from step {self.step}.", file=sys.stderr)
        write_whole(self.folder / "run.json", lambda file: file.write(json.dumps(self._record, indent=2).encode()))
        # What was logged after the checkpoint is about to be done again.
        lines = "".join(json.dumps(row) + "\n" for row in self.log)
        write_whole(self.folder / "metrics.jsonl", lambda file: file.write(lines.encode()))
        for path in self.folder.glob("eval/step_*"):
            if path.stem[5:].isdigit() and int(path.stem[5:]) > self.step:
                path.unlink()
        if found and self.step == self.settings.steps:
            self._export(team)  # in case the run died between its last checkpoint and this
        return found

    def save(self, team: Team, optimisers: dict[str, torch.optim.Optimizer]) -> None:
        state = {
            "step": self.step,
            "log": self.log,
            "fewest_calls": self.fewest_calls,
            "problems": self._problems,
            "weights": {name: _trained(agent) for name, agent in team.agents().items()},
            "optimisers": {name: optimiser.state_dict() for name, optimiser in optimisers.items()},
        }
        write_whole(self._checkpoint, lambda file: torch.save(state, file))
        self._export(team)

    def _export(self, team: Team) -> None:
        staging = self.folder / "agent.partial"
        for name, agent in team.agents().items():
            try:
                models.save_agent(agent, staging)
                (self.folder / name).mkdir(exist_ok=True)
                for path in staging.iterdir():
                    path.replace(self.folder / name / path.name)
            except (OSError, SafetensorError) as error:
                raise OSError(
                    f"cannot write {self.folder / name} (is the disk full?); the checkpoint is whole"
                ) from error
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def steps(self) -> Iterator[int]:
        self.bar = progress(None, "RL", initial=self.step, total=self.settings.steps)
        while self.step < self.settings.steps:
            self.step += 1
            yield self.step
            self.bar.update()
        self.bar.close()

    def due(self, every: int) -> bool:
        return self.step == self.settings.steps or (every > 0 and self.step % every == 0)

    def record(self, split: str, figures: dict[str, Any]) -> None:
        self.log.append({"step": self.step, "split": split} | figures)
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(self.log[-1]) + "\n")
