"""The `eval` and `pilot` commands."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import data
from data import Problem
from msarl_kit import folders, format_1, models, pictures, problems
from msarl_kit.display import chunks, notice, printable
from msarl_kit.report import answer
from msarl_kit.scores import difference, summarise
from msarl_kit.settings import Settings
from rollout import Leaf, Task
from sandbox import Sandbox

_BINS = ["Easy", "Medium-Easy", "Medium-Hard", "Hard"]
_BIN_OF_LEVEL = dict(zip("12345", _BINS[:1] + _BINS))  # MATH's level 1 is too small to stand alone

Sets = dict[str, list[Problem]]


def held_out_by(folder: Path) -> Sets:
    """A run's own evaluation set, wherever we are run from, and with nothing that it trained on."""
    record = folders.describe(folder)
    settings = folders.stored_settings(record)
    first_evaluation = folder / "eval/step_0.jsonl"
    if not first_evaluation.exists():
        return {settings.eval_data: problems.load(settings.eval_data)}

    recorded = folders.problems_in(first_evaluation)
    found: list[Problem] = []
    with suppress(data.DataError):
        found = problems.load(settings.eval_data)
    sampled = problems.sample(found, settings.eval_size)
    if [problem.question for problem in sampled] != [problem.question for problem in recorded]:
        notice(
            f"{settings.eval_data} is missing or is not what it was, so these are the "
            f"{len(recorded)} held-out problems that the run recorded."
        )
        found = recorded
    elif record["began_in_format"] == 1 and len(sampled) < len(found):
        with suppress(data.DataError):
            found = data.without(found, format_1.training_problems(settings, sampled))
    return {record["settings"]["eval_data"]: found}


def _claim(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) or not os.access(out, os.W_OK):
        raise ValueError(f"--out {out} is not an empty, writable folder: choose another")


def evaluate(settings: Settings, task: Task, sets: Sets, samples: int, out: Path) -> None:
    _claim(out)
    rows = {}
    with Sandbox(timeout=settings.timeout) as sandbox:
        team = models.load_team(settings, sandbox, task, training=False)
        for number, (name, questions) in enumerate(sets.items(), 1):
            problems.warn_of_long(team, questions)
            leaves = answer(team, questions, samples)
            folders.save_trajectories(out / f"{number}_{Path(name).stem}.jsonl", leaves)
            rows[name] = summarise(leaves, samples, task)
    if len(rows) > 1:  # each set weighs the same, as in the papers' tables
        average = {}
        for column in next(iter(rows.values())):
            if column.startswith(("pass", "majority", "calls")):
                average[column] = fmean(row[column] for row in rows.values())
        rows["average"] = average
    _report_table(rows, settings, out)


def pilot(settings: Settings, task: Task, sets: Sets, samples: int, out: Path) -> None:
    """The bins are the data's own levels. Binning by the samples compared would make a gap."""
    questions = [problem for found in sets.values() for problem in found]
    bins = [_BIN_OF_LEVEL.get(problem.level, problem.level) for problem in questions]
    if not all(bins):
        raise ValueError(
            f"the pilot study needs a difficulty level for every problem, "
            f"and {' '.join(sets)} lacks some"
        )
    _claim(out)
    groups = {}
    with Sandbox(timeout=settings.timeout) as sandbox:
        team = models.load_team(settings, sandbox, task, training=False)
        problems.warn_of_long(team, questions)
        for prompt, player in (("r_only", team.without_tool()), ("r_code", team)):
            leaves = answer(player, questions, samples)
            folders.save_trajectories(out / f"{prompt}.jsonl", leaves)
            groups[prompt] = chunks(leaves, samples)

    rows = {}
    usual = [name for name in _BINS if name in bins]
    for name in [*usual, *sorted(set(bins) - set(_BINS)), "all"]:
        members = [i for i, its_bin in enumerate(bins) if name in (its_bin, "all")]
        plain = [groups["r_only"][i] for i in members]
        coded = [groups["r_code"][i] for i in members]
        rows[name] = _gap_row(plain, coded)
    _report_table(rows, settings, out)
    if max(rows["all"]["r_only"], rows["all"]["r_code"]) < 0.1:
        print("The model is at the floor under both prompts, so these gaps show nothing.")
    if not pictures.gaps(rows, Path(settings.model).name, out / "pilot.png"):
        notice("No picture was drawn: pip install matplotlib.")


def _gap_row(plain: list[list[Leaf]], coded: list[list[Leaf]]) -> dict[str, Any]:
    def means(groups: list[list[Leaf]], key: str) -> list[float]:
        return [fmean(map(attrgetter(key), group)) for group in groups]

    without_code, with_code = means(plain, "correct"), means(coded, "correct")
    gap, margin = difference([new - old for old, new in zip(without_code, with_code)])
    return {
        "problems": len(plain),
        "r_only": fmean(without_code),
        "r_code": fmean(with_code),
        "gap": gap,
        "95% interval": (gap - margin, gap + margin),
        "calls": fmean(means(coded, "calls")),
    }


def _cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, tuple):
        return f"{100 * value[0]:.1f} to {100 * value[1]:.1f}"
    return f"{value:.2f}" if column in ("calls", "productivity") else f"{100 * value:.1f}"


def _report_table(rows: dict[str, dict[str, Any]], settings: Settings, out: Path) -> None:
    columns = list(next(iter(rows.values())))
    table = [["", *columns]]
    for name, row in rows.items():
        table.append([printable(name), *(_cell(column, row.get(column)) for column in columns)])
    widths = [max(map(len, column)) for column in zip(*table)]
    for line in table:
        print("  ".join(text.rjust(width) for text, width in zip(line, widths)))
    summary = {"results": rows, "settings": asdict(settings)}
    (out / "summary.json").write_text(json.dumps(summary, indent=2))
    print(f"Scores are percentages, at temperature {settings.temperature}.")
    print(f"Every trajectory is in {out}.")
