"""The command line's flags. Every field of `Settings` becomes one."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from msarl_kit.settings import PRESETS, Settings, flag

_SAMPLING = ["seed", "max_calls", "temperature", "top_p", "turn_tokens", "helper_tokens", "context"]
_SAMPLING += ["thinking", "timeout", "device", "bf16", "cache_tokens", "pack_tokens"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"msarl: {message}\n")


def _add_settings(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    parser.add_argument(
        "--task", type=Path, help="a Python file that defines TASK (default: maths)"
    )
    for setting in fields(Settings):
        if names is not None and setting.name not in names:
            continue
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": setting.metadata["help"]}
        if setting.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif choices := get_args(setting.type):
            options["choices"] = choices
        else:
            options["type"] = setting.type
        if setting.name == "otc":
            options |= {"nargs": "?", "const": "group"}
        parser.add_argument(flag(setting.name), **options)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text}")
    return int(text)


def _add_measuring(parser: argparse.ArgumentParser, data: list[str] | None, samples: int) -> None:
    add = parser.add_argument
    add("source", help="a run folder, a model folder or a model name")
    add("--data", nargs="+", default=data, help="sets or files; 'paper' is the five benchmarks")
    add("--samples", type=_positive, default=samples, help=f"a problem (default: {samples})")
    add("--limit", type=_positive, help="use a fixed sample of this many problems from each set")
    add("--out", type=Path, help="a new folder for the trajectories (default: under runs/)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="msarl", description="RL with tools: a Reasoner, a sandbox and a Helper.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        # No abbreviations: one that works today would break when a later release adds a flag.
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    train = command("train", "train, or continue the run in --out")
    train.add_argument("--preset", choices=list(PRESETS), help="default: the largest that fits")
    train.add_argument("--out", type=Path, help="the run folder (default: runs/PRESET)")
    _add_settings(train)

    evaluate = command("eval", "score a run or a model: pass@1, pass@k, majority vote and tool use")
    _add_measuring(evaluate, data=None, samples=1)
    _add_settings(evaluate, [*_SAMPLING, "mode", "helper"])

    pilot = command("pilot", "the paper's pilot study: one model with and without the tool")
    _add_measuring(pilot, data=["math500"], samples=5)
    _add_settings(pilot, _SAMPLING)

    solve = command("solve", "show one trajectory, with who wrote what")
    solve.add_argument("question")
    solve.add_argument("--run", dest="source", help="a run or a model (default: the newest run)")
    _add_settings(solve, [*_SAMPLING, "mode", "helper"])

    plot = command("plot", "draw the curves of one or more runs together")
    plot.add_argument("runs", nargs="+", type=Path)
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    return top


def named_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = [setting.name for setting in fields(Settings)]
    return {name: getattr(args, name) for name in names if hasattr(args, name)}
