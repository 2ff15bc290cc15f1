"""Measuring a team: the metrics, `load_run`, and the `eval` and `pilot` commands."""

import json
import math
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import trange

from data import DataError, Problem
from grade import equivalent, is_right
from msarl_kit import folders, models, problems, report
from msarl_kit.folders import Record
from msarl_kit.settings import Settings, check
from rollout import CUT, Leaf, Row, Team, Turn, judge, rollout
from sandbox import Sandbox
from tool_task import MATHS, Call, Task


def answer(team: Team, questions: list[Problem], samples: int = 1) -> list[Leaf]:
    """`samples` independent trajectories for each problem."""
    leaves, size = [], max(1, 512 // samples)  # the cache bounds the memory; this moves the bar
    for start in trange(0, len(questions), size, desc="answering", leave=False, delay=2):
        leaves += rollout(team, questions[start : start + size], m=samples)
    return leaves


def answer_greedily(team: Team, problems: list[Problem]) -> list[Leaf]:
    """A judged leaf for each problem, from the likeliest token at every step."""
    return answer(replace(team, settings=replace(team.settings, temperature=0.0)), problems)


def replays(team: Team, questions: list[Problem], saved: list[Record]) -> bool:
    """Do these saved answers still get the same outputs from the tool, and the same verdicts?"""
    if [each.question for each in questions] != [record["question"] for record in saved]:
        return False
    leaves, calls, outputs = [], [], []
    for problem, record in zip(questions, saved):
        turns = tuple(Turn(*turn) for turn in record["turns"])
        leaf = Leaf(problem=problem, reasoner=Row(), turns=turns, truncated=record["truncated"])
        leaf.tool_errors = record.get("tool_errors", 0)
        for turn, output in zip(leaf.said("reasoner"), leaf.said("tool")):
            calls.append(Call(team.task.find_call(turn + "\n") or "", problem, leaf.history))
            outputs.append(output)
            leaf.history += (calls[-1].text,)
        leaves.append(leaf)
    for result, output in zip(team.task.run(calls, team.sandbox), outputs):
        now = result.output.strip()
        pieces = output.split(CUT)
        has_its_ends = now.startswith(pieces[0]) and now.endswith(pieces[-1])
        if now != output and not (CUT in output and has_its_ends):
            return False
    judge(team.task, leaves)
    # Early formats saved a verdict, and no score.
    scores = [record.get("score", record["correct"]) for record in saved]
    return [leaf.score for leaf in leaves] == scores


# ---- Metrics ----


def figures(leaves: list[Leaf]) -> Record:
    """What every row of metrics.jsonl says of its leaves."""
    records = list(map(folders.of_leaf, leaves))
    helped = [record for leaf, record in zip(leaves, records) if leaf.helper]
    calls = sum(leaf.calls for leaf in leaves)
    reasoner, helper = [leaf.reasoner for leaf in leaves], _helper_rows(leaves)
    row = {
        "accuracy": fmean(leaf.correct for leaf in leaves),
        "reward": fmean(leaf.reward for leaf in leaves),
        # Where the tool has done its part, what is left is mostly up to the Helper.
        "helper_accuracy": _mean([each["correct"] for each in helped if report.held(each, "tool")]),
        "tool_calls": calls / len(leaves),
        "tool_errors": sum(leaf.tool_errors for leaf in leaves) / max(calls, 1),
        "truncated": fmean(leaf.truncated for leaf in leaves),
        "tokens": sum(sum(row.own) for row in reasoner + helper) / len(leaves),
        "reasoner_tokens_read": fmean(row.own.count(False) for row in reasoner),
        "helper_tokens_read": sum(row.own.count(False) for row in helper) / len(leaves),
    }
    causes = list(map(report.cause_of, records))
    return row | {f"failures/{cause}": causes.count(cause) for cause in report.CAUSES}


def group_figures(leaves: list[Leaf], settings: Settings) -> Record:
    """How much each agent explores, and how many of its groups teach it nothing."""
    m, n = settings.tree_shape
    groups = {"reasoner": report.chunks([leaf.reasoner for leaf in leaves], m * n)}
    row: Record = {}
    if settings.mode == "msarl":
        forks = [siblings for siblings in report.chunks(leaves, n) if siblings[0].helper]
        groups["helper"] = list(map(_helper_rows, forks))
        row["helper_equal_texts"] = _mean(list(map(_said_the_same, forks)))
    for name, its_groups in groups.items():
        equal, surprises = [], []
        for group in its_groups:
            equal.append(not any(any(each.advantages) for each in group))
            for each in group:
                surprises += [-logprob for logprob in each.logprobs]
        row |= {f"{name}_equal_groups": _mean(equal), f"{name}_entropy": _mean(surprises)}
    return row


def _helper_rows(leaves: list[Leaf]) -> list[Row]:
    return [row for leaf in leaves for row in leaf.helper]


def _said_the_same(siblings: list[Leaf]) -> bool:
    return len({leaf.said("helper")[0] for leaf in siblings}) == 1


def _mean(values: list[Any]) -> float | None:
    return fmean(values) if values else None


def summarise(leaves: list[Leaf], samples: int, task: Task) -> Record:
    """One row of `eval`'s table."""
    groups = report.chunks(leaves, samples)
    right = list(map(sum, report.chunks([leaf.correct for leaf in leaves], samples)))
    calls = sum(leaf.calls for leaf in leaves)
    row: Record = {"problems": len(groups), "pass@1": fmean(right) / samples}
    row["95% interval"] = wilson(row["pass@1"], len(groups))
    for k in sorted(k for k in {4, 16, 64, samples} if k <= samples):
        misses = [math.comb(samples - count, k) / math.comb(samples, k) for count in right]
        row[f"pass@{k}"] = 1 - fmean(misses)  # k samples, drawn without replacement, are all wrong
    if task.judge:
        row["score"] = fmean(leaf.score for leaf in leaves)
    row["majority"] = fmean(_majority(group, task) for group in groups)
    row["truncated"] = fmean(leaf.truncated for leaf in leaves)
    row["calls"] = calls / len(leaves)
    return row | {"productivity": sum(right) / calls if calls else None}


def wilson(p: float, size: int, z: float = 1.96) -> tuple[float, float]:
    """A 95% interval for a share of `size` problems. It holds up near 0 and 1."""
    centre = (p * size + z * z / 2) / (size + z * z)
    margin = z * math.sqrt(p * (1 - p) * size + z * z / 4) / (size + z * z)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def _majority(leaves: list[Leaf], task: Task) -> float:
    """Is the commonest answer right? A tie shares the credit, and no verdict affects the vote."""

    def is_same(a: str, b: str) -> bool:
        if a == b or task.is_right is is_right:
            return a == b or equivalent(a, b)
        with suppress(Exception):  # a user's grader may need a real ground truth
            return all(task.verdicts([(a, b), (b, a)]))
        return False

    votes: dict[str, list[bool]] = {}
    ballots = [(str(leaf.answer), leaf.correct) for leaf in leaves if leaf.answer]
    for answer, correct in sorted(ballots):
        candidate = next((other for other in votes if is_same(answer, other)), answer)
        votes.setdefault(candidate, []).append(correct)
    most = max(map(len, votes.values()), default=0)
    return _mean([fmean(voters) for voters in votes.values() if len(voters) == most]) or 0.0


# ---- Using a finished run, or a bare model ----


def load_run(folder: str | Path, task: Task | None = None, **changes: Any) -> Team:
    """A run's agents, ready to answer: `load_run("runs/tiny").solve(question).answer`.

    They decode greedily. `changes` are settings, such as `temperature=0.7` or `device="cpu"`.
    """
    folders.describe(Path(folder))
    return team_from(Path(folder), task, {"temperature": 0.0} | changes)


def team_from(source: str | Path, task: Task | None, named: Record) -> Team:
    """A run brings its own agents and settings. A bare model gets the paper's, and works alone."""
    settings = Settings(model=str(source), mode="msarl" if "helper" in named else "tool")
    if Path(source, "run.json").exists():
        settings = _settings_of(Path(source), task, named)
    settings = replace(settings, **named)
    check(settings, training=False)
    team = models.load_team(settings, task=task, training=False)
    if not (team.task.tool or team.task.environment):
        team.sandbox = Sandbox(timeout=settings.timeout)
        weakref.finalize(team.reasoner, team.sandbox.close)
    return team


def _settings_of(folder: Path, task: Task | None, named: Record) -> Settings:
    record = folders.describe(folder)
    settings, then = folders.stored_settings(record), record["task"]
    now = folders.of_task(problems.task_for(replace(settings, **named), task), then["own"])
    if then["own"] and not task:
        raise ValueError(f"{folder} was trained on its own task: pass --task FILE.py, or TASK")
    for key in then.keys() & {"call", "reply", "answer"}:
        if then[key] != now[key]:
            raise ValueError(f"{folder} learnt another task, whose {key} is like {then[key]!r}")

    needs_helper = named.get("mode", settings.mode) == "msarl" and "helper" not in named
    if needs_helper and settings.mode != "msarl":
        raise ValueError(f"{folder} has no Helper: name one with --helper")
    settings = replace(settings, shared=needs_helper and settings.shared, device="auto")
    helper = str(folder / "helper") if needs_helper and not settings.shared else ""
    for agent in (folder / "reasoner", Path(helper or folder / "reasoner")):
        step = folders.step_of(agent)
        can_lag = step is not None and (folder / "checkpoint.pt").exists()
        if not agent.exists() or (can_lag and step != folders.read_checkpoint(folder)["step"]):
            raise ValueError(f"{agent} is missing or out of date: run the train command again")
    training_only: Record = dict(freeze_helper=False, flat_advantage=False)
    return replace(settings, model=str(folder / "reasoner"), helper=helper, **training_only)


def sets_for(team: Team, source: Path, names: list[str], limit: int | None) -> Record:
    """The named sets, or else the source's own, less whatever a run learnt from."""
    task, learnt, sets = team.task, [], {}
    if (source / "run.json").exists():
        record = folders.describe(source)
        learnt = list(map(folders.as_problem, folders.read_rows(source / "learnt.jsonl")))
        with suppress(ValueError):  # before format 4, only the run's files can tell
            if not learnt:
                training, _, worked = folders.problems_of(record, team.settings, task)
                learnt = training + worked
        name = record["settings"]["eval_data"].replace(problems.LISTED, "held_out")
        try:
            reader = task if record["began_in_format"] >= 3 else MATHS
            sets = {} if names else {name: problems.load(team.settings.eval_data, reader)}
        except DataError:
            print(f"Scoring the problems that the run recorded as {name}.", file=sys.stderr)
            recorded = folders.read_rows(source / f"eval/step_{record['baseline']}.jsonl")
            sets = {name: list(map(folders.as_problem, recorded))}
    elif not names:
        names = ["math500"]
    for name in names:
        sets[name] = problems.load(name, task)

    for name, found in sets.items():
        if not (unseen := problems.without(found, learnt, task)):
            raise ValueError(f"{source} learnt from all {len(found)} problems of {name}")
        sets[name] = problems.that_fit(team, problems.sample(unseen, limit), "held-out", not names)
    return sets


def _sample_into(path: Path, team: Team, questions: list[Problem], samples: int) -> list[Leaf]:
    torch.manual_seed(team.settings.seed)  # so that one set's figures do not depend on the others
    leaves = answer(team, questions, samples)
    folders.write_rows(path, list(map(folders.of_leaf, leaves)))
    return leaves


def evaluate(team: Team, sets: Record, samples: int, out: Path) -> None:
    rows = {}
    for number, (name, questions) in enumerate(sets.items(), 1):
        leaves = _sample_into(out / f"{number}_{Path(name).stem}.jsonl", team, questions, samples)
        rows[name] = summarise(leaves, samples, team.task)
    if len(rows) > 1:  # each set weighs the same, as in the papers' tables
        average = {}
        for key in rows[name]:
            if key.startswith(("pass", "score", "majority", "calls")):
                average[key] = fmean(row[key] for row in rows.values())
        rows["average"] = average
    _publish(rows, team.settings, out)


def pilot(team: Team, sets: Record, samples: int, out: Path) -> None:
    """The bins are the data's own levels. Binning by the samples compared would make a gap."""
    questions: list[Problem] = sum(sets.values(), [])
    names = dict(zip("12345", ["Easy", "Easy", "Medium-Easy", "Medium-Hard", "Hard"]))  # MATH's
    questions.sort(key=lambda problem: problem.level)
    bins = [names.get(problem.level, problem.level) for problem in questions]
    if not all(bins):
        raise ValueError("the pilot study needs a difficulty level for every problem")
    means = {}
    for prompt, mode in (("r_only", "cot"), ("r_code", "tool")):
        player = replace(team, settings=replace(team.settings, mode=mode))
        leaves = _sample_into(out / f"{prompt}.jsonl", player, questions, samples)
        means[prompt] = list(map(fmean, report.chunks([each.correct for each in leaves], samples)))
    means["calls"] = list(map(fmean, report.chunks([each.calls for each in leaves], samples)))

    rows = {}
    for name in dict.fromkeys([*bins, "all"]):
        members = [i for i, its_bin in enumerate(bins) if name in (its_bin, "all")]
        row: Record = {"problems": len(members)}
        for key, values in means.items():
            row[key] = fmean(values[i] for i in members)
        gap, margin = report.difference([means["r_code"][i] - means["r_only"][i] for i in members])
        rows[name] = row | {"gap": gap, "95% interval": (gap - margin, gap + margin)}
    _publish(rows, team.settings, out)
    report.draw_gaps(rows, out / "pilot.png")


def _publish(rows: dict[str, Record], settings: Settings, out: Path) -> None:
    def cell(column: str, value: Any) -> str:
        if isinstance(value, tuple):
            return f"{100 * value[0]:.1f} to {100 * value[1]:.1f}"
        if not isinstance(value, float):
            return str(value or "-")
        return f"{value:.2f}" if column in ("calls", "productivity") else f"{100 * value:.1f}"

    columns = list(next(iter(rows.values())))
    lines = [["", *columns]]
    for name, row in rows.items():
        lines.append([name, *(cell(column, row.get(column)) for column in columns)])
    summary = {"results": rows, "settings": vars(settings)}
    folders.write_text(out / "summary.json", json.dumps(summary, indent=2))
    print(report.table(lines))
    print(f"Scores are percentages, at temperature {settings.temperature}. See {out}.")
