"""The command line's flags. Every field of `Settings` becomes one."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from msarl_kit.settings import PRESETS, Settings, choices_of, flag

_SAMPLING = ["seed", "max_calls", "temperature", "top_p", "turn_tokens", "helper_tokens", "context"]
_SAMPLING += ["thinking", "timeout", "device", "bf16", "cache_tokens", "pack_tokens"]
_SAMPLING += ["fast", "builtin_task"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"msarl: {message}\n")


def _add_settings(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    parser.add_argument("--task", type=Path, help="a Python file that defines TASK")
    groups = cache(parser.add_argument_group)
    for setting in fields(Settings):
        if names is not None and setting.name not in names:
            continue
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": setting.metadata["help"]}
        if setting.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif choices := choices_of(setting):
            options["choices"] = choices
        else:
            options["type"] = type(setting.default)
        if setting.name == "otc":
            options |= {"nargs": "?", "const": "group"}
        groups(setting.metadata["group"]).add_argument(flag(setting.name), **options)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text}")
    return int(text)


def _add_measuring(parser: argparse.ArgumentParser, data: list[str] | None, samples: int) -> None:
    add = parser.add_argument
    add("source", help="a run folder, a model folder or a model name")
    add("--data", nargs="+", default=data, help="sets or files; 'paper' is the five benchmarks")
    add("--samples", type=_positive, default=samples, help=f"per problem (default: {samples})")
    add("--limit", type=_positive, help="use a fixed sample of this many problems from each set")
    add("--out", type=Path, help="a new folder for the trajectories (default: under runs/)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="msarl", description="RL with tools: a Reasoner, a sandbox and a Helper.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, arguments: str, text: str) -> argparse.ArgumentParser:
        usage = f"msarl {name} {arguments}[flags]"
        # No abbreviations: one that works today would break when a later release adds a flag.
        return commands.add_parser(
            name, help=text, description=text, usage=usage, allow_abbrev=False
        )

    train = command("train", "", "train, or continue the run in --out")
    train.add_argument("--preset", choices=list(PRESETS), help="default: the largest that fits")
    train.add_argument("--out", type=Path, help="the run folder (default: runs/PRESET)")
    _add_settings(train)

    evaluate = command("eval", "source ", "score a run or a model: pass@k, majority and tool use")
    _add_measuring(evaluate, data=None, samples=1)
    _add_settings(evaluate, [*_SAMPLING, "mode", "helper"])

    pilot = command("pilot", "source ", "the paper's pilot study: with the tool and without")
    _add_measuring(pilot, data=["math500"], samples=5)
    _add_settings(pilot, _SAMPLING)

    solve = command("solve", "question ", "show one trajectory, with who wrote what")
    solve.add_argument("question")
    solve.add_argument("--row", type=json.loads, help="other columns that the tool reads, as JSON")
    solve.add_argument("--run", dest="source", help="a run or a model (default: the newest run)")
    _add_settings(solve, [*_SAMPLING, "mode", "helper"])

    plot = command("plot", "runs... ", "draw the curves of one or more runs together")
    plot.add_argument("runs", nargs="+", type=Path)
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    return top


def named_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = [setting.name for setting in fields(Settings)]
    return {name: getattr(args, name) for name in names if hasattr(args, name)}
