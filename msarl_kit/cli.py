"""The commands: train, eval, pilot, solve and plot."""

import os
import runpy
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from msarl_kit import evaluation, flags, folders, machine, models, pictures, problems, runs
from msarl_kit.display import notice, printable, show
from msarl_kit.settings import PRESETS, Settings, check, preset, task_for
from msarl_kit.task import is_the_users
from rollout import MATHS, Task
from sandbox import SandboxError

_FIVE_BENCHMARKS = ["aime24", "aime25", "math500", "olympiadbench", "amc23"]
_Named = dict[str, Any]  # the settings that the command names


def _load_task(path: Path | None) -> Task:
    if path is None:
        return MATHS
    if not path.is_file():
        raise ValueError(f"--task {path}: there is no such file")
    sys.path.append(str(path.parent.absolute()))  # for its own modules, and behind ours
    try:
        names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f" on line {lines[-1]}" if lines else ""
        raise ValueError(f"--task {path} raised {type(error).__name__}{where}: {error}") from error
    task = names.get("TASK", names.get("task"))
    if not isinstance(task, Task):
        raise ValueError(f"--task {path} defines no task: it needs a line `TASK = Task(...)`")
    return task


# ---- train ----


def _train(args: Namespace, named: _Named, train: Callable[..., None]) -> None:
    task = _load_task(args.task)
    name, changes, reason = args.preset, named, ""
    if name is None:
        if "device" not in named:
            machine.check_gpu_is_usable()
        choice, reason = _choose(named.get("device", "auto"), args.out)
        name, changes = choice.preset, choice.changes | named
    out = args.out or Path("runs", name)

    if (out / "checkpoint.pt").exists():
        settings = _continued(out, args.preset, named)
    else:
        settings = preset(name, **changes)
        check(settings)
        adapters = f" with --lora {settings.lora}" if settings.lora else ""
        because = f", because {reason}" if reason else ""
        print(f"Preset {name}{adapters}, into {out}{because}.", flush=True)
        if settings.recompute and "recompute" not in named:
            needed = machine.recomputes(models.configs_in(settings), settings)
            settings = replace(settings, recompute=needed)
    train(settings, out, task=task)


def _choose(device_name: str, out: Path | None) -> tuple[machine.Choice, str]:
    device = machine.pick_device(device_name)
    card = machine.memory_of(device) / machine.GIB if device.type == "cuda" else 0
    choice, reason = machine.choose(card, machine.free_disk(out or Path("runs")) / machine.GIB)
    if out is None:  # a run keeps its choice, though the disk that decided it has changed since
        for earlier in machine.CHOICES:
            folder = Path("runs", earlier.preset)
            began = earlier.card <= card and (folder / "checkpoint.pt").exists()
            if began and (earlier.disk >= choice.disk or folders.steps_left(folder)):
                return earlier, reason
    return choice, reason


def _continued(folder: Path, preset_name: str | None, named: _Named) -> Settings:
    """A continued run takes from its own run.json whatever the command does not name."""
    record = folders.describe(folder)
    settings = replace(folders.stored_settings(record), **named)

    def differences(name: str) -> int:
        defaults = asdict(preset(name, **named))
        return sum(defaults[key] != value for key, value in asdict(settings).items())

    nearest = min(PRESETS, key=differences)
    if preset_name and differences(preset_name) > differences(nearest):
        raise ValueError(f"{folder} holds a {nearest} run, not {preset_name}: use another --out")
    runs.refuse_changed_settings(folder, record, settings)
    return settings


# ---- eval, pilot, solve and plot ----


def _measure(args: Namespace, named: _Named) -> None:
    task = _load_task(args.task)
    is_pilot = args.command == "pilot"
    if is_pilot:
        named = named | {"mode": "tool"}
    if args.samples == 1:
        named = {"temperature": 0.0} | named
    settings = evaluation.settings_for(args.source, named, task)
    task = task_for(settings, task)

    sets: evaluation.Sets = {}
    if not args.data and Path(args.source, "run.json").exists():
        sets = evaluation.held_out_by(Path(args.source), task)
    else:
        for given in args.data or [settings.eval_data]:
            for name in _FIVE_BENCHMARKS if given == "paper" else [given]:
                sets[name] = problems.load(name, task)
    sets = {name: problems.sample(found, args.limit) for name, found in sets.items()}
    out = args.out or Path("runs", f"{args.command}-{time.strftime('%Y%m%d-%H%M%S')}")
    measure = evaluation.pilot if is_pilot else evaluation.evaluate
    measure(settings, task, sets, args.samples, out)


def _solve(args: Namespace, named: _Named) -> None:
    source = args.source
    if not source:
        checkpoints = list(Path("runs").glob("*/checkpoint.pt"))
        if not checkpoints:
            raise ValueError("there is no run under runs/: train one, or name one with --run")
        source = str(max(checkpoints, key=os.path.getmtime).parent)
    task = _load_task(args.task)
    settings = evaluation.settings_for(source, {"temperature": 0.0} | named, task)
    leaf = evaluation.team_for(settings, task).solve(args.question, args.row)
    answer = "none: it ran out of tokens" if leaf.truncated else leaf.answer or "none was given"
    print(show([("question", args.question), *leaf.turns, ("answer", answer)]))


def _plot(args: Namespace) -> None:
    for folder in args.runs:
        folders.describe(folder)
    if pictures.curves(args.runs, args.out):
        print(f"Curves: {args.out}")
    else:
        notice(pictures.NEEDS_MATPLOTLIB)


def main(train: Callable[..., None], argv: Sequence[str] | None = None) -> None:
    args = flags.parser().parse_args(argv)
    named = flags.named_settings(args)
    try:
        if args.command == "train":
            _train(args, named, train)
        elif args.command == "solve":
            _solve(args, named)
        elif args.command == "plot":
            _plot(args)
        else:
            _measure(args, named)
    except KeyboardInterrupt:
        advice = " Run the same command again to continue."
        notice("\nStopped." + (advice if args.command == "train" else ""))
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("MSARL_DEBUG") or is_the_users(error):
            raise
        sys.exit(f"msarl: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if no_memory or "can't allocate memory" in str(error):
        return (
            "out of memory: lower --cache-tokens (generation), "
            "or lower --pack-tokens and add --recompute (the update)"
        )
    if isinstance(error, RuntimeError) and not isinstance(error, SandboxError):
        raise error  # a bug of ours, not bad input
    return printable(" ".join(str(error).split()))
