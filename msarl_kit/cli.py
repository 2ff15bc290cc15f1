"""The command line: train, eval, pilot, solve and plot. Every field of `Settings` becomes a flag."""

import argparse
import os
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn, get_args

import torch

from data import Problem
from msarl_kit import evaluation, models, report, runs
from msarl_kit.settings import PRESETS, Settings, preset
from rollout import rollout
from sandbox import Sandbox, SandboxError

_DURATION = {
    "tiny": "2 to 3 minutes on two cores",
    "smol": "under an hour on two cores",
    "paper": "roughly 6 hours on an H100, or 9 with LoRA, going by a step on random weights",
}
_SAMPLING = "seed max_calls temperature top_p turn_tokens helper_tokens context thinking timeout".split()
_SAMPLING += ["device", "bf16", "cache_tokens", "pack_tokens"]
_FIVE = ["aime24", "aime25", "math500", "olympiadbench", "amc23"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"msarl: {message}\n")


def _add_settings(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    for field in fields(Settings):
        kind, text = get_args(field.type)
        options: dict[str, Any] = {"choices": get_args(kind)} if get_args(kind) else {"type": kind}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        if field.name == "otc":
            options |= {"nargs": "?", "const": "group"}
        if names is None or field.name in names:
            parser.add_argument(runs.flag(field.name), default=argparse.SUPPRESS, help=text, **options)


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="msarl", description="RL with tools: a Reasoner, a sandbox and a Helper.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        # No abbreviations: one that works today would break when a later release adds a flag.
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    sub = command("train", "train, or continue the run in --out")
    sub.add_argument("--preset", choices=list(PRESETS), help="default: the largest that the hardware fits")
    sub.add_argument("--out", type=Path, help="the run folder (default: runs/PRESET)")
    _add_settings(sub)

    for name, text, data, samples in (
        ("eval", "score a run or a model: pass@1, pass@k, majority vote and tool use", None, 1),
        ("pilot", "the paper's pilot study: one model with and without code, by difficulty", ["math500"], 5),
    ):
        sub = command(name, text)
        sub.add_argument("source", help="a run folder, a model folder or a model name")
        sub.add_argument("--data", nargs="+", default=data, help="sets or files; 'paper' is the five benchmarks")
        sub.add_argument("--samples", type=_positive, default=samples, help=f"for each problem (default: {samples})")
        sub.add_argument("--limit", type=_positive, help="use a fixed sample of this many problems from each set")
        sub.add_argument("--out", type=Path, help="a new folder for the trajectories (default: under runs/)")
        _add_settings(sub, _SAMPLING + ["mode", "helper"] * (name == "eval"))

    sub = command("solve", "show one trajectory, with who wrote what")
    sub.add_argument("question")
    sub.add_argument("--run", dest="source", help="a run folder or a model (default: the newest run under runs/)")
    _add_settings(sub, [*_SAMPLING, "mode", "helper"])

    sub = command("plot", "draw the curves of one or more runs together")
    sub.add_argument("runs", nargs="+", type=Path)
    sub.add_argument("--out", type=Path, default=Path("curves.png"), help="the picture (default: curves.png)")
    return parser


def _largest_preset(gpu_gib: float) -> tuple[str, dict[str, Any]]:
    if gpu_gib >= 75:
        return "paper", {}
    if gpu_gib >= 21:  # a "24 GB" card reports 22 to 24 GiB
        return "paper", {"lora": 16, "cache_tokens": 2**18}
    return "smol" if gpu_gib >= 7 else "tiny", {}


def _train(args: argparse.Namespace, changes: dict[str, Any]) -> None:
    name = args.preset
    if name is None:
        device = models.pick_device(changes.get("device", "auto"))
        name, fitted = _largest_preset(models.memory_of(device) / models.GIB if device.type == "cuda" else 0)
        changes = fitted | changes
    settings, out = preset(name, **changes), args.out or Path("runs", name)
    runs.check(settings)
    adapters = f" with --lora {settings.lora}" if settings.lora else ""
    print(f"Preset {name}{adapters}, into {out}. As shipped it takes {_DURATION[name]}.", flush=True)
    args.train(settings, out)


def _settings_for(source: str, changes: dict[str, Any], greedy: bool) -> Settings:
    """A run brings its own agents and settings. A bare model gets the paper's, and is alone unless given a Helper."""
    folder = Path(source)
    if (folder / "run.json").exists():
        settings = Settings(**runs.describe(folder)["settings"])
        if not (folder / "reasoner").exists():
            raise ValueError(f"{folder} has no saved agents yet: let it train as far as its first checkpoint")
        if changes.get("mode") == "msarl" and settings.mode != "msarl" and "helper" not in changes:
            raise ValueError(f"{folder} has no Helper: name one with --helper")
        helper = str(folder / "helper") if changes.get("mode", settings.mode) == "msarl" else ""
        settings = replace(settings, model=str(folder / "reasoner"), helper=helper, device="auto")
    elif len(folder.parts) > 1 and folder.parent.is_dir() and not folder.exists():
        raise ValueError(f"there is no run or model at {folder}")
    else:
        models.describe(source)  # a mistyped name should fail before any data is fetched
        settings = Settings(model=source, mode="msarl" if "helper" in changes else "tool", cache_tokens=2**16)
    settings = replace(replace(settings, temperature=0.0) if greedy else settings, **changes)
    runs.check(settings, training=False)
    return settings


def _measure(args: argparse.Namespace, changes: dict[str, Any]) -> None:
    pilot = args.command == "pilot"
    settings = _settings_for(args.source, changes | ({"mode": "tool"} if pilot else {}), greedy=args.samples == 1)
    names = [name for given in args.data or [settings.eval_data] for name in (_FIVE if given == "paper" else [given])]
    out = args.out or Path("runs", f"{args.command}-{time.strftime('%Y%m%d-%H%M%S')}")
    (evaluation.pilot if pilot else evaluation.evaluate)(settings, names, args.samples, args.limit, out)


def _solve(args: argparse.Namespace, changes: dict[str, Any]) -> None:
    newest = max(Path("runs").glob("*/checkpoint.pt"), key=os.path.getmtime, default=None)
    if not args.source and not newest:
        raise ValueError("there is no run under runs/: train one, or name one with --run")
    settings = _settings_for(args.source or str(newest and newest.parent), changes, greedy=True)
    with Sandbox(timeout=settings.timeout) as sandbox:
        (leaf,) = rollout(models.load_team(settings, sandbox, training=False), [Problem(args.question, "")])
    answer = "none: it ran out of tokens" if leaf.truncated else leaf.answer or "none: nothing was boxed"
    print(report.show([("question", args.question), *leaf.turns, ("answer", answer)]))


def _plot(args: argparse.Namespace, changes: dict[str, Any]) -> None:
    for folder in args.runs:
        runs.describe(folder)
    report.plot(args.runs, args.out)


def main(train: Any, argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    args.train = train
    changes = {field.name: getattr(args, field.name) for field in fields(Settings) if hasattr(args, field.name)}
    commands = {"train": _train, "eval": _measure, "pilot": _measure, "solve": _solve, "plot": _plot}
    try:
        commands[args.command](args, changes)
    except KeyboardInterrupt:
        advice = " Run the same command again to continue from the last checkpoint." if args.command == "train" else ""
        print(f"\nStopped.{advice}", file=sys.stderr)
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("MSARL_DEBUG"):
            raise
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            sys.exit("msarl: out of memory: lower --cache-tokens (generation) or --pack-tokens (the update)")
        if isinstance(error, RuntimeError) and not isinstance(error, SandboxError):
            raise  # a bug of ours, not bad input
        sys.exit(f"msarl: {' '.join(str(error).split())}")
