"""Text for people: notices, progress bars, turns and trees."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from rollout import Leaf


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def printable(text: str) -> str:
    """Control characters spelt out, so that no question or output can steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def notice(text: str) -> None:
    tqdm.write(printable(text), file=sys.stderr)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """A progress bar that does not flood a log file."""
    return tqdm(items, title, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    return printable("\n".join("  ".join(map(str.rjust, line, widths)) for line in lines))


def show(turns: Sequence[Sequence[str]], indent: str = "") -> str:
    """Turns of text, with who wrote each in the margin."""
    lines = []
    for who, text in turns:
        for line in printable(text).splitlines() or [""]:
            lines.append(f"{indent}{who:>9} | {line}")
    return "\n".join(lines)


def show_trees(leaves: list[Leaf], m: int, n: int, count: int) -> str:
    """Trees whose rewards differ come first, because only they teach anything."""
    trees = sorted(chunks(leaves, m * n), key=_teaches_nothing)
    return f"\n\n{'=' * 100}\n\n".join(_show_tree(tree, n) for tree in trees[:count]) + "\n"


def _teaches_nothing(tree: list[Leaf]) -> bool:
    return len({leaf.reward for leaf in tree}) == 1


def _show_tree(tree: list[Leaf], n: int) -> str:
    problem = tree[0].problem
    lines = [show([("question", problem.question), ("truth", problem.answer)])]
    for i, siblings in enumerate(chunks(tree, n), 1):
        first = siblings[0]
        lines.append(f"\ntrajectory {i}: advantage {sum(first.reasoner.advantages[:1]):+.2f}")
        lines.append(show(first.turns[:2]))
        for j, leaf in enumerate(siblings if first.calls else [first], 1):
            values = f"reward {leaf.reward:.2f}"
            values += f", Reasoner's advantage {sum(leaf.reasoner.advantages[-1:]):+.2f}"
            if leaf.helper:
                values += f", Helper's {sum(leaf.helper[0].advantages[:1]):+.2f}"
            lines.append(f"    leaf {j}: {values}")
            lines.append(show(leaf.turns[2:], indent="    "))
    return "\n".join(filter(None, lines))
