"""The `eval` and `pilot` commands, and the statistics behind their tables."""

import json
import math
import os
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from grade import equivalent
from msarl_kit import lessons, models
from msarl_kit.report import answer, chunks, difference, figure, save_trajectories
from msarl_kit.settings import Settings
from rollout import Leaf
from sandbox import Sandbox

_BINS = ["Easy", "Medium-Easy", "Medium-Hard", "Hard"]
_BIN_OF_LEVEL = dict(zip("12345", _BINS[:1] + _BINS))  # MATH's level 1 is too small to stand alone


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one. It is unbiased."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(leaves: list[Leaf]) -> float:
    """Is the commonest answer right? Equivalent spellings vote together, and a tie shares the credit."""
    votes: Counter[tuple[str, bool]] = Counter()
    for leaf in leaves:
        if leaf.answer:
            votes[next((v for v in votes if equivalent(leaf.answer, v[0])), (leaf.answer, leaf.correct))] += 1
    return fmean(right for (_, right), count in votes.items() if count == max(votes.values())) if votes else 0.0


def interval(scores: list[float]) -> tuple[float, float]:
    """A 95% Wilson interval for the mean of per-problem scores. Unlike mean +- 2 SE, it holds up near 0 and 1."""
    p, size, z = fmean(scores), len(scores), 1.96  # a problem counts once, however many samples it had
    centre, margin = p + z * z / (2 * size), z * math.sqrt(p * (1 - p) / size + z * z / (4 * size * size))
    return max(0.0, (centre - margin) / (1 + z * z / size)), min(1.0, (centre + margin) / (1 + z * z / size))


def summarise(leaves: list[Leaf], samples: int) -> dict[str, Any]:
    groups = chunks(leaves, samples)
    right, calls = [sum(leaf.correct for leaf in group) for group in groups], sum(leaf.calls for leaf in leaves)
    row: dict[str, Any] = {"problems": len(groups), "pass@1": fmean(right) / samples}
    row["95% interval"] = interval([count / samples for count in right])
    for k in sorted({samples} | {k for k in (4, 16, 64) if k < samples}):
        row[f"pass@{k}"] = fmean(pass_at_k(samples, count, k) for count in right)
    row |= {"majority": fmean(map(majority, groups)), "truncated": fmean(leaf.truncated for leaf in leaves)}
    return row | {"calls": calls / len(leaves), "productivity": sum(right) / calls if calls else None}


def _report_table(rows: dict[str, dict[str, Any]], settings: Settings, out: Path) -> None:
    def cell(column: str, value: Any) -> str:
        if value is None or isinstance(value, int):
            return "-" if value is None else str(value)
        if isinstance(value, tuple):
            return f"{100 * value[0]:.1f} to {100 * value[1]:.1f}"
        return f"{value:.2f}" if column in ("calls", "productivity") else f"{100 * value:.1f}"

    columns = list(next(iter(rows.values())))
    table = [["", *columns]] + [[name, *(cell(c, row.get(c)) for c in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*table)]
    print("\n".join("  ".join(text.rjust(width) for text, width in zip(line, widths)) for line in table))
    (out / "summary.json").write_text(json.dumps({"results": rows, "settings": asdict(settings)}, indent=2))
    print(f"Scores are percentages, at temperature {settings.temperature}. Every trajectory is in {out}.")


def _claim(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) or not os.access(out, os.W_OK):
        raise ValueError(f"--out {out} is not an empty, writable folder: choose another")


def evaluate(settings: Settings, names: list[str], samples: int, limit: int | None, out: Path) -> None:
    sets = {name: lessons.load(name, limit) for name in names}
    _claim(out)
    rows = {}
    with Sandbox(timeout=settings.timeout) as sandbox:
        team = models.load_team(settings, sandbox, training=False)
        for number, (name, problems) in enumerate(sets.items(), 1):
            leaves = answer(team, problems, samples)
            save_trajectories(out / f"{number}_{Path(name).stem}.jsonl", leaves)
            rows[name] = summarise(leaves, samples)
    if len(rows) > 1:  # each set weighs the same, as in the papers' tables
        scores = [column for column in rows[names[0]] if column.startswith(("pass", "majority", "calls"))]
        rows["average"] = {column: fmean(row[column] for row in rows.values()) for column in scores}
    _report_table(rows, settings, out)


def pilot(settings: Settings, names: list[str], samples: int, limit: int | None, out: Path) -> None:
    """The bins come from the data's own levels. Binning by the samples being compared would manufacture a gap."""
    problems = [problem for name in names for problem in lessons.load(name, limit)]
    bins = [_BIN_OF_LEVEL.get(problem.level, problem.level) for problem in problems]
    if not all(bins):
        raise ValueError(
            f"the pilot study needs a difficulty level for every problem, and {' '.join(names)} lacks some"
        )
    _claim(out)
    scores, calls = {}, {}
    with Sandbox(timeout=settings.timeout) as sandbox:
        team = models.load_team(settings, sandbox, training=False)
        for prompt, player in (("r_only", replace(team, sandbox=None)), ("r_code", team)):
            leaves = answer(player, problems, samples)
            save_trajectories(out / f"{prompt}.jsonl", leaves)
            scores[prompt] = [fmean(leaf.correct for leaf in group) for group in chunks(leaves, samples)]
            calls[prompt] = [fmean(leaf.calls for leaf in group) for group in chunks(leaves, samples)]

    rows: dict[str, dict[str, Any]] = {}
    for name in [*(b for b in _BINS if b in bins), *sorted(set(bins) - set(_BINS)), "all"]:
        members = [i for i, b in enumerate(bins) if name in (b, "all")]
        gap, margin = difference([scores["r_code"][i] - scores["r_only"][i] for i in members])
        rows[name] = {"problems": len(members)} | {p: fmean(scores[p][i] for i in members) for p in scores}
        rows[name] |= {"gap": gap, "95% interval": (gap - margin, gap + margin)}
        rows[name]["calls"] = fmean(calls["r_code"][i] for i in members)
    _report_table(rows, settings, out)
    if max(rows["all"]["r_only"], rows["all"]["r_code"]) < 0.1:
        print("The model is at the floor under both prompts, so these gaps show nothing.")
    if picture := figure(6, 3.2):
        panel = picture.subplots()
        margins = [100 * (row["gap"] - row["95% interval"][0]) for row in rows.values()]
        panel.bar(list(rows), [100 * row["gap"] for row in rows.values()], yerr=margins, capsize=4)
        panel.axhline(0, color="black", linewidth=0.8)
        panel.set(ylabel="r_code - r_only, points", title=f"{Path(settings.model).name}, paired 95% intervals")
        picture.savefig(out / "pilot.png")
