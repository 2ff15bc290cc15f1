"""The commands: train, eval, pilot, solve and plot."""

import os
import runpy
import signal
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from data import Problem
from msarl_kit import (
    evaluation,
    flags,
    folders,
    machine,
    models,
    pictures,
    problems,
    runs,
    stop_at_once,
)
from msarl_kit.display import notice, printable, show
from msarl_kit.settings import PRESETS, Settings, check, preset
from rollout import MATHS, Task, rollout
from sandbox import Sandbox, SandboxError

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


def _settings_for(source: str, named: _Named, task: Task, greedy: bool) -> Settings:
    """A run brings its own agents and settings. A bare model gets the paper's, and works alone."""
    if Path(source, "run.json").exists():
        settings = _agents_of(Path(source), named, task)
    else:
        settings = Settings(model=source, mode="msarl" if "helper" in named else "tool")
    if greedy:
        settings = replace(settings, temperature=0.0)
    settings = replace(settings, **named)
    check(settings, training=False)
    configs = models.configs_in(settings)  # a mistyped name fails here, before any data is fetched
    if "cache_tokens" in named:
        return settings
    return replace(settings, cache_tokens=machine.cache_for_evaluation(configs, settings))


def _agents_of(folder: Path, named: _Named, task: Task) -> Settings:
    record = folders.describe(folder)
    settings = folders.stored_settings(record)
    if record["task"]["own"] and task is MATHS:
        raise ValueError(f"{folder} was trained on a task of its own: name its file with --task")
    if runs.task_differs(record, task):
        notice(f"{folder} was trained on another task than this one.")

    needs_helper = named.get("mode", settings.mode) == "msarl" and "helper" not in named
    if needs_helper and settings.mode != "msarl":
        raise ValueError(f"{folder} has no Helper: name one with --helper")
    for name in ["reasoner", "helper"] if needs_helper else ["reasoner"]:
        if not (folder / name).exists():
            raise ValueError(f"{folder / name} is missing: run the train command again to save it")
    helper = str(folder / "helper") if needs_helper else ""
    return replace(settings, model=str(folder / "reasoner"), helper=helper, device="auto")


def _measure(args: Namespace, named: _Named) -> None:
    task = _load_task(args.task)
    is_pilot = args.command == "pilot"
    if is_pilot:
        named = named | {"mode": "tool"}
    settings = _settings_for(args.source, named, task, greedy=args.samples == 1)

    sets: evaluation.Sets = {}
    if not args.data and Path(args.source, "run.json").exists():
        sets = evaluation.held_out_by(Path(args.source))
    else:
        for given in args.data or [settings.eval_data]:
            for name in _FIVE_BENCHMARKS if given == "paper" else [given]:
                sets[name] = problems.load(name)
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
    settings = _settings_for(source, named, task, greedy=True)
    with Sandbox(timeout=settings.timeout) as sandbox:
        team = models.load_team(settings, sandbox, task, training=False)
        team.task = replace(team.task, is_right=lambda answer, gold: False)  # there is no gold
        (leaf,) = rollout(team, [Problem(args.question, "")])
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
        if signal.getsignal(signal.SIGINT) is stop_at_once:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if args.command == "train":
            _train(args, named, train)
        elif args.command == "solve":
            _solve(args, named)
        elif args.command == "plot":
            _plot(args)
        else:
            _measure(args, named)
    except KeyboardInterrupt:
        advice = " Run the same command again to continue from the last checkpoint."
        notice("\nStopped." + (advice if args.command == "train" else ""))
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("MSARL_DEBUG"):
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
