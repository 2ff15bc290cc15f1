"""What a run says about itself: figures, intervals, readable trees and curves."""

from __future__ import annotations

import json
import math
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from tqdm import tqdm

from data import Problem
from msarl_kit.runs import Run, progress, seed
from rollout import Leaf, Team, rollout

_PATIENCE = 10  # steps of all-equal rewards before we say so


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def difference(values: Sequence[float]) -> tuple[float, float]:
    """The mean of per-problem differences between -1 and 1, and the half-width of its 95% interval."""
    usual = 1.96 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    # Nine zeros have no spread, and prove little: one sample in 20 misses a kind of problem that is this common.
    unseen = 1 - 0.05 ** (1 / len(values))
    return fmean(values), max(usual, unseen)


def paired(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> tuple[float, float, float]:
    """The points of accuracy gained between two saved evaluations, and the ends of their 95% interval."""
    gain, margin = (100 * x for x in difference([new["correct"] - old["correct"] for old, new in zip(before, after)]))
    return gain, gain - margin, gain + margin


def figures(leaves: list[Leaf]) -> dict[str, Any]:
    calls = sum(leaf.calls for leaf in leaves)
    return {
        "accuracy": fmean(leaf.correct for leaf in leaves),
        "tool_calls": calls / len(leaves),
        "tool_errors": sum(leaf.tool_errors for leaf in leaves) / max(calls, 1),
        "truncated": fmean(leaf.truncated for leaf in leaves),
        "tokens": fmean(sum(len(row.logprobs) for row in (leaf.reasoner, *leaf.helper)) for leaf in leaves),
    }


def log_step(run: Run, team: Team, leaves: list[Leaf], health: dict[str, dict[str, float]], m: int, n: int) -> None:
    row = figures(leaves) | {"reward": fmean(leaf.reward for leaf in leaves)}
    groups = {"reasoner": [[leaf.reasoner for leaf in tree] for tree in chunks(leaves, m * n)]}
    if team.helper:
        groups["helper"] = [[r for leaf in fork for r in leaf.helper] for fork in chunks(leaves, n) if fork[0].helper]
    for name, grouped in groups.items():
        row[f"{name}_equal_groups"] = mean([not any(any(r.advantages) for r in group) for group in grouped])
        row[f"{name}_entropy"] = mean([-p for group in grouped for r in group for p in r.logprobs])
        row |= {f"{name}_{key}": value for key, value in health.get(name, {}).items()}
    run.record("train", row | {f"seconds_{phase}": seconds for phase, seconds in team.seconds.items()})
    team.seconds.clear()

    if run.bar is not None:
        run.bar.set_postfix({key: f"{row[key]:.2f}" for key in ("accuracy", "tool_calls")}, refresh=False)
    equal = [r["reasoner_equal_groups"] == 1 for r in run.log if r["split"] == "train"]
    if equal[-_PATIENCE - 1 :] in ([True] * _PATIENCE, [False] + [True] * _PATIENCE):
        advice = (
            "The problems may be too easy" if row["accuracy"] > 0.5 else "Try easier problems or a longer warm start"
        )
        tqdm.write(
            f"For {_PATIENCE} steps every question's rewards were all equal. GRPO learns from differences "
            f"within a question, so these steps taught nothing. {advice}.",
            file=sys.stderr,
        )


def answer(team: Team, problems: list[Problem], samples: int = 1) -> list[Leaf]:
    """`samples` independent trajectories for each problem."""
    rows = 2 * team.cache_tokens // team.context  # about one cache full, so that the bar moves
    batches = chunks(problems, max(1, rows // samples))
    bar = progress(batches, "evaluating", leave=False, delay=2)
    return [leaf for batch in bar for leaf in rollout(team, batch, m=samples)]


def save_trajectories(path: Path, leaves: list[Leaf]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for leaf in leaves:
            problem = {"question": leaf.problem.question, "gold": leaf.problem.answer, "level": leaf.problem.level}
            keys = ("answer", "correct", "calls", "truncated", "turns")
            file.write(json.dumps(problem | {key: getattr(leaf, key) for key in keys}) + "\n")


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def show(turns: Sequence[Sequence[str]], indent: str = "") -> str:
    """Turns of text, with who wrote each in the margin."""
    return "\n".join(f"{indent}{who:>9} | {line}" for who, text in turns for line in text.splitlines() or [""])


def show_tree(tree: list[Leaf], n: int) -> str:
    lines = [show([("question", tree[0].problem.question), ("gold", tree[0].problem.answer)])]
    for i, fork in enumerate(chunks(tree, n), 1):
        lines += [f"\ntrajectory {i}: advantage {sum(fork[0].reasoner.advantages[:1]):+.2f}", show(fork[0].turns[:2])]
        for j, leaf in enumerate(fork if fork[0].calls else fork[:1], 1):
            values = f"reward {leaf.reward:.2f}, Reasoner's advantage {sum(leaf.reasoner.advantages[-1:]):+.2f}"
            values += f", Helper's {sum(leaf.helper[0].advantages[:1]):+.2f}" if leaf.helper else ""
            lines += [f"    leaf {j}: {values}", show(leaf.turns[2:], indent="    ")]
    return "\n".join(filter(None, lines))


def check_in(run: Run, team: Team, held_out: list[Problem], trees: Callable[..., list[Leaf]]) -> None:
    """Answer the held-out problems greedily, and write out a few sampled trees to read."""
    leaves = answer(replace(team, temperature=0.0), held_out)
    save_trajectories(run.folder / f"eval/step_{run.step}.jsonl", leaves)
    torch.manual_seed(seed(run.settings.seed, "trees"))
    sampled = chunks(trees(held_out[:4], {}), run.settings.m * run.settings.n)  # {}: OTC must not remember these
    sampled.sort(key=lambda tree: len({leaf.reward for leaf in tree}) == 1)  # those that teach something come first
    text = f"\n\n{'=' * 100}\n\n".join(show_tree(tree, run.settings.n if team.helper else 1) for tree in sampled)
    (run.folder / f"eval/step_{run.step}.txt").write_text(text + "\n", encoding="utf-8")
    team.seconds.clear()
    run.record("eval", figures(leaves))
    tqdm.write("step {step}: held-out accuracy {accuracy:.1%}, {tool_calls:.2f} tool calls".format(**run.log[-1]))


def finish(run: Run, team: Team, held_out: list[Problem], trees: Callable[..., list[Leaf]]) -> None:
    """Print the before and after, with one whole trajectory, and draw the curves."""
    if run.log[-1]["split"] != "eval":  # --steps was lowered to the step of a checkpoint
        check_in(run, team, held_out, trees)
    paths = [run.folder / f"eval/step_{step}.jsonl" for step in (0, run.step)]
    if all(path.exists() for path in paths):
        before, after = map(read_rows, paths)
        _, best = max(zip(before, after), key=lambda p: (p[1]["correct"], p[1]["calls"], not p[0]["correct"]))
        print(f"\n{show([('question', best['question']), *best['turns'], ('gold', best['gold'])])}\n")
        for name, rows in (("before RL", before), (f"after {run.step} steps", after)):
            accuracy, calls = (fmean(row[key] for row in rows) for key in ("correct", "calls"))
            print(f"{name:>16}: {accuracy:6.1%} of {len(rows)} held-out problems, {calls:.2f} tool calls each")
        gain, low, high = paired(before, after)
        print(f"{'change':>16}: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})")
    plot([run.folder], run.folder / "curves.png")


def figure(width: float, height: float) -> Any:
    """A matplotlib figure, or None and a line on how to get one."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No picture was drawn: pip install matplotlib, and `msarl plot RUN` draws a run's.", file=sys.stderr)
        return None
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def plot(folders: list[Path], path: Path) -> None:
    logs = [read_rows(folder / "metrics.jsonl") for folder in folders]
    if (picture := figure(10, 3.4)) is None:
        return
    titles = {"accuracy": "accuracy", "tool_calls": "tool calls a trajectory", "reasoner_entropy": "Reasoner's entropy"}
    panels = picture.subplots(1, len(titles))
    for panel, (key, title) in zip(panels, titles.items()):
        panel.set(title=title, xlabel="RL step")
        for number, (folder, log) in enumerate(zip(folders, logs)):
            label = textwrap.fill(str(folder), 30)
            for split, style in (("train", dict(alpha=0.35)), ("eval", dict(marker="o", markersize=4, label=label))):
                rows = [row for row in log if row["split"] == split and row.get(key) is not None]
                panel.plot([row["step"] for row in rows], [row[key] for row in rows], color=f"C{number}", **style)
    panels[0].legend(title="dots: held out; faint: training", fontsize=8, title_fontsize=8)
    picture.savefig(path)
    print(f"Curves: {path}")
