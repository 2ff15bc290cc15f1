"""What a run says about itself: its log, its warnings, and its before and after."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from tqdm import tqdm

from data import Problem
from msarl_kit import alarms, folders, pictures
from msarl_kit.display import chunks, notice, progress, show, show_trees, table
from msarl_kit.runs import Run
from msarl_kit.scores import by_level, figures, mean, paired
from msarl_kit.settings import tree_shape
from msarl_kit.task import rewards_of
from rollout import Leaf, Row, Team, rollout

_ROWS_A_BATCH = 512  # the cache bounds the memory; this only makes the bar move


def answer(team: Team, problems: list[Problem], samples: int = 1) -> list[Leaf]:
    """`samples` independent trajectories for each problem."""
    leaves = []
    batches = chunks(problems, max(1, _ROWS_A_BATCH // samples))
    for batch in progress(batches, "evaluating", leave=False, delay=2):
        leaves += rollout(team, batch, m=samples)
    return leaves


def answer_greedily(team: Team, problems: list[Problem]) -> list[Leaf]:
    """A graded leaf for each problem, from the likeliest token at every step."""
    return answer(replace(team, temperature=0.0), problems)


def log_step(run: Run, team: Team, leaves: list[Leaf], health: dict[str, dict[str, float]]) -> None:
    m, n = tree_shape(run.settings)
    row = figures(leaves) | {"reward": fmean(leaf.reward for leaf in leaves)}
    row |= _group_figures("reasoner", chunks([leaf.reasoner for leaf in leaves], m * n))
    if team.helper:
        forks = [siblings for siblings in chunks(leaves, n) if siblings[0].helper]
        row |= _group_figures("helper", list(map(_helper_rows, forks)))
        row["helper_equal_texts"] = mean(list(map(_said_the_same, forks)))
    for name, values in health.items():
        row |= {f"{name}_{key}": value for key, value in values.items()}
    row |= {f"seconds_{phase}": seconds for phase, seconds in team.seconds.items()}
    team.seconds.clear()
    run.record("train", row)
    # Reward hacking shows in what is written, and not in the metrics.
    folders.write_text(run.folder / f"trees/step_{run.step}.txt", show_trees(leaves, m, n, count=3))

    if run.bar is not None:
        keys = [
            key for key in ("accuracy", "helper_accuracy", "tool_calls") if row[key] is not None
        ]
        run.bar.set_postfix({key: f"{row[key]:.2f}" for key in keys}, refresh=False)
    alarms.check(run.log, run.settings)


def _helper_rows(siblings: list[Leaf]) -> list[Row]:
    return [row for leaf in siblings for row in leaf.helper]


def _said_the_same(siblings: list[Leaf]) -> bool:
    return len({leaf.turns[2].text for leaf in siblings}) == 1  # after the call and its output


def _group_figures(name: str, groups: list[list[Row]]) -> dict[str, float | None]:
    equal, logprobs = [], []
    for group in groups:
        equal.append(not any(any(row.advantages) for row in group))
        for row in group:
            logprobs += row.logprobs
    return {f"{name}_equal_groups": mean(equal), f"{name}_entropy": mean([-p for p in logprobs])}


def log_evaluation(run: Run, team: Team, answers: list[Leaf], sampled: list[Leaf]) -> None:
    """Save the greedy `answers`, write the `sampled` trees out for reading, and draw the curves."""
    m, n = tree_shape(run.settings)
    stem = run.folder / f"eval/step_{run.step}"
    folders.save_trajectories(stem.with_suffix(".jsonl"), answers)
    folders.write_text(stem.with_suffix(".txt"), show_trees(sampled, m, n, count=4))
    for leaf, earned in zip(answers, rewards_of(answers, run.reward)):
        leaf.reward = earned
    run.keep_answers(answers)

    team.seconds.clear()
    row = figures(answers) | {"reward": fmean(leaf.reward for leaf in answers)}
    for level, members in by_level(folders.read_rows(stem.with_suffix(".jsonl"))).items():
        row[f"accuracy/{level}"], row[f"tool_calls/{level}"] = _accuracy_and_calls(members)
    run.record("eval", row)
    line = f"held-out accuracy {row['accuracy']:.1%}, {row['tool_calls']:.2f} tool calls"
    if row["reward"] != row["accuracy"]:
        line += f", reward {row['reward']:.3f}"
    if row["helper_accuracy"] is not None:
        line += f", {row['helper_accuracy']:.1%} where the output held the answer"
    tqdm.write(f"step {run.step}: {line}")
    if run.step == 0 and team.environment and not any(leaf.calls for leaf in answers + sampled):
        notice(
            "The Reasoner never called the tool, so RL cannot teach it or a Helper. Give it more "
            "--warm-steps, on --warm-data whose transcripts make calls (for maths, tora_gsm8k)."
        )
    pictures.curves([run.folder], run.folder / "curves.png")


def _accuracy_and_calls(rows: list[dict[str, Any]]) -> tuple[float, float]:
    return fmean(row["correct"] for row in rows), fmean(row["calls"] for row in rows)


def finish(run: Run) -> None:
    """Print the before and after, with one whole trajectory."""
    paths = [run.folder / f"eval/step_{step}.jsonl" for step in (0, run.step)]
    if all(path.exists() for path in paths):
        before, after = map(folders.read_rows, paths)
        _, best = max(zip(before, after), key=_shows_progress)
        turns = [("question", best["question"]), *best["turns"], ("truth", best["gold"])]
        print(f"\n{show(turns)}\n")
        lines = [["held out", "problems", "before RL", "calls", f"after {run.step} steps", "calls"]]
        earlier = by_level(before) | {"all": before}
        for level, rows in (by_level(after) | {"all": after}).items():
            lines.append([level, str(len(rows))])
            for accuracy, calls in map(_accuracy_and_calls, (earlier[level], rows)):
                lines[-1] += [f"{accuracy:.1%}", f"{calls:.2f}"]
        print(table(lines))
        gain, low, high = paired(before, after)
        print(f"Change: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})")
    picture = run.folder / "curves.png"
    if picture.exists() or pictures.curves([run.folder], picture):
        print(f"Curves: {picture}")
    else:
        notice(pictures.NEEDS_MATPLOTLIB)


def _shows_progress(pair: tuple[dict[str, Any], dict[str, Any]]) -> tuple[bool, int, bool]:
    before, after = pair
    return after["correct"], after["calls"], not before["correct"]
