"""The commands: train, eval, pilot, solve and plot. Every field of `Settings` becomes a flag."""

import argparse
import json
import os
import runpy
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from jinja2 import TemplateError

import data
from msarl_kit import evaluation, folders, report
from msarl_kit.folders import Record
from msarl_kit.settings import Settings, flag, preset
from sandbox import SandboxError
from tool_task import Task

_SAMPLING = """seed max_calls temperature top_p turn_tokens helper_tokens context thinking timeout
    device bf16 cache_tokens pack_tokens fast builtin_task""".split()
_BENCHMARKS = ["aime24", "aime25", "math500", "olympiadbench", "amc23"]
_NEXT = """
The paper's own size is `bash run.sh --preset paper`. It needs an 80 GB card, 88 GiB of disk, and 6
hours or more on an H100. With `--lora 16 --cache-tokens 262144` it needs a 24 GB card, 22 GiB, and
9 hours or more. Nobody has yet trained it to its end."""


def main(train: Callable[..., None], argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    named = {key: value for key, value in vars(args).items() if key in vars(Settings())}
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
        print("\nStopped. To continue a run, give the same command again.", file=sys.stderr)
        sys.exit(130)
    except (torch.OutOfMemoryError, MemoryError):
        cure = "add --lora 16 or --recompute, or lower --cache-tokens and --pack-tokens"
        sys.exit(f"msarl: the device's memory is full: stop what else uses it, {cure}")
    except (ValueError, OSError, SandboxError, TemplateError) as error:
        *outer, _ = traceback.extract_tb(error.__traceback__)
        is_the_users = getattr(args, "task", None) and "one_each" in [each.name for each in outer]
        if is_the_users or os.environ.get("MSARL_DEBUG"):
            raise
        sys.exit(f"msarl: {report.printable(' '.join(str(error).split()))}")


def _load_task(path: Path | None) -> Task | None:
    if path is None:
        return None
    sys.path.append(str(path.parent.absolute()))  # for its own modules, and behind ours
    names = runpy.run_path(str(path))
    task = names.get("TASK", names.get("task"))
    if not isinstance(task, Task):
        raise ValueError(f"--task {path} defines no task: it needs a line `TASK = Task(...)`")
    return task


def _train(args: argparse.Namespace, named: Record, train: Callable[..., None]) -> None:
    name = named.get("preset") or ("smol" if _has_gpu(named.get("device", "auto")) else "tiny")
    settings, out = preset(name, **named), args.out or Path("runs", name)
    if (out / "checkpoint.pt").exists():  # what the command does not name is as it was
        stored = folders.stored_settings(folders.describe(out))
        settings = replace(replace(stored, **named), preset=stored.preset)
        if stored.preset not in ("", named.get("preset", stored.preset)):
            raise ValueError(f"{out} holds a {stored.preset} run, not {name}: use another --out")
    else:
        print(f"Preset {name}, into {out}.", flush=True)
    train(settings, out, task=_load_task(args.task))
    if "preset" not in named:
        print(_NEXT)


def _has_gpu(device: str) -> bool:
    """Whoever has a GPU that torch cannot use wants to be told so, and not given a toy."""
    if device != "auto" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return device.startswith("cuda")
    if not torch.cuda.is_available() and "GPU 0" not in subprocess.getoutput("nvidia-smi -L"):
        return False
    try:
        return bool(torch.ones(1, device="cuda").add(1))  # a wheel may have no kernel for the card
    except (RuntimeError, AssertionError) as error:
        if "out of memory" in str(error):
            raise MemoryError from error
        cure = "`FRESH_TORCH=1 bash run.sh` installs one that suits it, or add --device cpu"
        raise ValueError(f"there is a GPU, but this torch cannot use it: {cure}") from error


def _measure(args: argparse.Namespace, named: Record) -> None:
    out = args.out or Path("runs", f"{args.command}-{time.strftime('%Y%m%d-%H%M%S')}")
    if out.exists() and any(out.iterdir()):
        raise ValueError(f"--out {out} is not an empty folder: choose another")
    if args.command == "pilot":
        named["mode"] = "tool"
    if args.samples == 1:
        named.setdefault("temperature", 0.0)
    names: list[str] = []
    for name in args.data or []:
        names += _BENCHMARKS if name == "paper" else [name]
    team = evaluation.team_from(args.source, _load_task(args.task), named)
    sets = evaluation.sets_for(team, Path(args.source), names, args.limit)
    out.mkdir(parents=True, exist_ok=True)
    measure = evaluation.pilot if args.command == "pilot" else evaluation.evaluate
    measure(team, sets, args.samples, out)


def _solve(args: argparse.Namespace, named: Record) -> None:
    checkpoints = sorted(Path("runs").glob("*/checkpoint.pt"), key=os.path.getmtime)
    if not (args.source or checkpoints):
        raise ValueError("there is no run under runs/: train one, or name one with --run")
    questions = args.data and data.load(args.data, maths=False, needs_answer=False)
    named.setdefault("temperature", 0.0)
    team = evaluation.team_from(args.source or checkpoints[-1].parent, _load_task(args.task), named)
    if not questions:
        leaf = team.solve(args.question, args.row)
        answer = "none: it ran out of tokens" if leaf.truncated else leaf.answer or "none was given"
        print(report.show([("question", args.question), *leaf.turns, ("answer", answer)]))
        return
    team.task = replace(team.task, judge=lambda leaves: [False] * len(leaves))
    with args.out.open("x") if args.out else nullcontext(sys.stdout) as file:
        for batch in report.chunks(questions, 512):
            for record in map(folders.of_leaf, evaluation.answer(team, batch)):
                keys = ("question", "answer", "calls", "truncated", "turns", "row")
                print(json.dumps({key: record[key] for key in keys}, default=str), file=file)


def _plot(args: argparse.Namespace) -> None:
    print(report.compare(args.runs))
    report.draw(args.runs, args.out)
    for folder in args.runs:
        report.write_page(folder)
    picture = f"The curves are in {args.out}" if args.out.exists() else "Curves need matplotlib"
    print(f"{picture}, and each run's folder has a report.html.", file=sys.stderr)


# ---- Flags ----


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"msarl: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text}")
    return int(text)


def _add_settings(parser: argparse.ArgumentParser, names: list[str]) -> None:
    parser.add_argument("--task", type=Path, help="a Python file that defines TASK")
    groups = cache(parser.add_argument_group)
    for setting in [each for each in fields(Settings) if each.name in names]:
        options: Record = {"default": argparse.SUPPRESS, "help": setting.metadata["help"]}
        if setting.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = type(setting.default)
        if setting.name == "otc":
            options |= {"nargs": "?", "const": "group"}
        groups(setting.metadata["group"]).add_argument(flag(setting.name), **options)


def _parser() -> argparse.ArgumentParser:
    top = _Parser(prog="msarl", description="RL with tools: a Reasoner, a sandbox and a Helper.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(usage: str, text: str, settings: list[str]) -> Any:
        options: Record = dict(help=text, description=text, usage=f"msarl {usage} [flags]")
        # An abbreviation that works today would break when a later release adds a flag.
        parser = commands.add_parser(usage.split()[0], allow_abbrev=False, **options)
        if settings:
            _add_settings(parser, settings)
        return parser

    train = command("train", "train, or continue the run in --out", list(vars(Settings())))
    train.add_argument("--out", type=Path, help="the run folder (default: runs/PRESET)")

    playing = [*_SAMPLING, "mode", "helper"]
    evaluate = command("eval source", "score a run or a model: pass@k, majority and calls", playing)
    pilot = command("pilot source", "the paper's pilot study: with the tool and without", _SAMPLING)
    for add in (evaluate.add_argument, pilot.add_argument):
        add("source", help="a run folder, a model folder or a model name")
        add("--data", nargs="+", help="sets or files; 'paper' is the five benchmarks")
        add("--samples", type=_positive, default=1, help="per problem (default: %(default)s)")
        add("--limit", type=_positive, help="use a fixed sample of this many from each set")
        add("--out", type=Path, help="a new folder for the rollouts (default: under runs/)")
    pilot.set_defaults(data=["math500"], samples=5)

    solve = command("solve question", "answer one question, or a file of them", playing)
    asked = solve.add_mutually_exclusive_group(required=True)
    asked.add_argument("question", nargs="?")
    asked.add_argument("--data", help="a file of questions, which needs no ground truths")
    solve.add_argument("--out", type=Path, help="a new JSONL file for --data (default: print it)")
    solve.add_argument("--row", type=json.loads, help="other columns that the tool reads, as JSON")
    solve.add_argument("--run", dest="source", help="a run or a model (default: the newest run)")

    plot = command("plot runs...", "compare runs, and write each one's report.html", [])
    plot.add_argument("runs", nargs="+", type=Path)
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    return top
