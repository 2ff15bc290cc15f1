"""Using a finished run or a bare model: `load_run`, and the `eval` and `pilot` commands."""

import json
import os
import weakref
from contextlib import suppress
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import data
from data import Problem
from msarl_kit import fingerprint, folders, format_1, machine, models, pictures, problems
from msarl_kit.display import chunks, notice, table
from msarl_kit.report import answer
from msarl_kit.scores import difference, summarise
from msarl_kit.settings import Settings, check, task_for
from rollout import MATHS, Leaf, Task, Team
from sandbox import Sandbox

_BINS = ["Easy", "Medium-Easy", "Medium-Hard", "Hard"]
_BIN_OF_LEVEL = dict(zip("12345", _BINS[:1] + _BINS))  # MATH's level 1 is too small to stand alone

Sets = dict[str, list[Problem]]


def load_run(folder: str | Path, task: Task = MATHS, **changes: Any) -> Team:
    """A run's agents, ready to answer: `load_run("runs/tiny").solve(question).answer`.

    They decode greedily. `changes` are settings, such as `temperature=0.7` or `device="cpu"`.
    """
    if not isinstance(task, Task):
        raise TypeError(f"task must be a Task, such as your file's TASK, not {task!r}")
    folders.describe(Path(folder))
    return team_for(settings_for(str(folder), {"temperature": 0.0} | changes, task), task)


def team_for(settings: Settings, task: Task) -> Team:
    task = task_for(settings, task)
    sandbox = None if task.tool or task.environment else Sandbox(timeout=settings.timeout)
    team = models.load_team(settings, sandbox, task, training=False)
    if sandbox:
        weakref.finalize(team.reasoner, sandbox.close)
    return team


def settings_for(source: str, named: dict[str, Any], task: Task) -> Settings:
    """A run brings its own agents and settings. A bare model gets the paper's, and works alone."""
    if Path(source, "run.json").exists():
        settings = _agents_of(Path(source), named, task)
    else:
        settings = Settings(model=source, mode="msarl" if "helper" in named else "tool")
    settings = replace(settings, **named)
    check(settings, training=False)
    configs = models.configs_in(settings)  # a mistyped name fails here, before any data is fetched
    if "cache_tokens" in named:
        return settings
    return replace(settings, cache_tokens=machine.cache_for_evaluation(configs, settings))


def _agents_of(folder: Path, named: dict[str, Any], task: Task) -> Settings:
    record = folders.describe(folder)
    settings = folders.stored_settings(record)
    if record["task"]["own"] and task is MATHS:
        raise ValueError(f"{folder} was trained on its own task: pass --task FILE.py, or TASK")
    if fingerprint.task_differs(record["task"], task):
        notice(f"{folder} was trained on another task than this one.")

    needs_helper = named.get("mode", settings.mode) == "msarl" and "helper" not in named
    if needs_helper and settings.mode != "msarl":
        raise ValueError(f"{folder} has no Helper: name one with --helper")
    shared = needs_helper and settings.shared
    names = ["reasoner", "helper"] if needs_helper and not shared else ["reasoner"]
    for name in names:
        _check_is_saved(folder / name)
    helper = str(folder / "helper") if "helper" in names else ""
    reasoner = str(folder / "reasoner")
    return replace(settings, model=reasoner, helper=helper, shared=shared, device="auto")


def _check_is_saved(agent: Path) -> None:
    cure = "run the train command again to save it"
    if not agent.exists():
        raise ValueError(f"{agent} is missing: {cure}")
    saved_at = folders.step_of(agent)
    if saved_at is not None and (agent.parent / "checkpoint.pt").exists():
        step = folders.read_checkpoint(agent.parent)["step"]
        if saved_at != step:
            notice(f"{agent} is from step {saved_at}, behind the checkpoint's {step}: {cure}.")


def held_out_by(folder: Path, task: Task) -> Sets:
    """A run's own evaluation set, wherever we are run from, and with nothing that it trained on."""
    record = folders.describe(folder)
    settings = folders.stored_settings(record)
    name, task = record["settings"]["eval_data"], folders.task_for_reading(record, task)
    first_evaluation = folder / "eval/step_0.jsonl"
    if not first_evaluation.exists():
        return {name: problems.load(settings.eval_data, task)}

    recorded = folders.problems_in(first_evaluation)
    if name == problems.LISTED:
        return {"held_out": recorded}
    found: list[Problem] = []
    with suppress(data.DataError):
        found = problems.load(settings.eval_data, task)
    sampled = problems.sample(found, settings.eval_size)
    is_same = [each.question for each in sampled] == [each.question for each in recorded]
    is_reread = record["began_in_format"] < 3 and format_1.were_read_in_part(found)
    if not (is_same or is_reread):
        notice(
            f"{settings.eval_data} is missing or is not what it was, so these are the "
            f"{len(recorded)} held-out problems that the run recorded."
        )
        found = recorded
    elif record["began_in_format"] == 1 and len(sampled) < len(found):
        with suppress(data.DataError):
            found = data.without(found, format_1.training_problems(settings, sampled))
    return {name: found}


def _claim(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) or not os.access(out, os.W_OK):
        raise ValueError(f"--out {out} is not an empty, writable folder: choose another")


def evaluate(settings: Settings, task: Task, sets: Sets, samples: int, out: Path) -> None:
    _claim(out)
    rows = {}
    team = team_for(settings, task)
    for number, (name, questions) in enumerate(sets.items(), 1):
        problems.warn_of_long(team, questions)
        leaves = answer(team, questions, samples)
        folders.save_trajectories(out / f"{number}_{Path(name).stem}.jsonl", leaves)
        rows[name] = summarise(leaves, samples, task)
    if len(rows) > 1:  # each set weighs the same, as in the papers' tables
        average = {}
        for column in next(iter(rows.values())):
            if column.startswith(("pass", "score", "majority", "calls")):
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
    team = team_for(settings, task)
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
    lines = [["", *columns]]
    for name, row in rows.items():
        lines.append([name, *(_cell(column, row.get(column)) for column in columns)])
    print(table(lines))
    summary = {"results": rows, "settings": asdict(settings)}
    (out / "summary.json").write_text(json.dumps(summary, indent=2))
    print(f"Scores are percentages, at temperature {settings.temperature}.")
    print(f"Every trajectory is in {out}.")
