"""What a run says about itself: its log, its warnings, and its before and after."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from tqdm import tqdm

from data import Problem
from msarl_kit import folders, pictures
from msarl_kit.display import chunks, notice, progress, show, show_tree
from msarl_kit.runs import Run
from msarl_kit.scores import figures, mean, paired
from msarl_kit.settings import tree_shape
from rollout import MATHS, Leaf, Row, Team, rollout

_PATIENCE = 10  # steps with no gradient before we say so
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

    if run.bar is not None:
        keys = [
            key for key in ("accuracy", "helper_accuracy", "tool_calls") if row[key] is not None
        ]
        run.bar.set_postfix({key: f"{row[key]:.2f}" for key in keys}, refresh=False)
    _warn_of_no_gradient(run, row)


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


def _warn_of_no_gradient(run: Run, row: dict[str, Any]) -> None:
    if _first_long_spell(run, lambda row: row["reasoner_equal_groups"] == 1):
        advice = "Try easier problems or a longer warm start"
        if row["accuracy"] > 0.5:
            advice = "The problems may be too easy"
        notice(
            f"For {_PATIENCE} steps every question's rewards were all equal. GRPO learns from "
            f"differences within a question, so these steps taught nothing. {advice}."
        )
    if _first_long_spell(run, lambda row: row.get("helper_grad_norm") == 0):
        cause = "its words never changed a reward. It may have nothing left to learn here"
        if row["helper_equal_texts"] is None:
            cause = "the Reasoner makes no call, so it has nothing to read"
        elif row["helper_equal_texts"] == 1:
            cause = "its siblings all say the same. Try a larger --n or --temperature"
        notice(f"For {_PATIENCE} steps the Helper has had no gradient: {cause}.")


def _first_long_spell(run: Run, holds: Callable[[dict[str, Any]], bool]) -> bool:
    """Whether this very step is the first to end _PATIENCE steps in a row for which it `holds`."""
    steps = [row for row in run.log if row["split"] == "train"]
    spell = 0
    for row in steps:
        spell = spell + 1 if holds(row) else 0
        if spell == _PATIENCE:
            return row is steps[-1]
    return False


def log_evaluation(run: Run, team: Team, answers: list[Leaf], sampled: list[Leaf]) -> None:
    """Save the greedy `answers`, write the `sampled` trees out for reading, and draw the curves."""
    m, n = tree_shape(run.settings)
    stem = run.folder / f"eval/step_{run.step}"
    folders.save_trajectories(stem.with_suffix(".jsonl"), answers)
    trees = sorted(chunks(sampled, m * n), key=_teaches_nothing)
    text = f"\n\n{'=' * 100}\n\n".join(show_tree(tree, n) for tree in trees)
    folders.write_text(stem.with_suffix(".txt"), text + "\n")

    team.seconds.clear()
    row = figures(answers)
    run.record("eval", row)
    line = f"held-out accuracy {row['accuracy']:.1%}, {row['tool_calls']:.2f} tool calls"
    if row["helper_accuracy"] is not None:
        line += f", {row['helper_accuracy']:.1%} where the output held the answer"
    tqdm.write(f"step {run.step}: {line}")
    if run.step == 0 and team.tool and not any(leaf.calls for leaf in answers + sampled):
        cure = "give it more --warm-steps, on --warm-data whose transcripts make calls"
        if team.task.call == MATHS.call and not run.settings.warm_steps:
            cure = "warm-start it, as with --warm-data tora_gsm8k --warm-steps 40"
        notice(f"The Reasoner never called the tool, so RL cannot teach it or a Helper: {cure}.")
    pictures.curves([run.folder], run.folder / "curves.png")


def _teaches_nothing(tree: list[Leaf]) -> bool:
    return len({leaf.reward for leaf in tree}) == 1


def finish(run: Run) -> None:
    """Print the before and after, with one whole trajectory."""
    paths = [run.folder / f"eval/step_{step}.jsonl" for step in (0, run.step)]
    if all(path.exists() for path in paths):
        before, after = map(folders.read_rows, paths)
        _, best = max(zip(before, after), key=_shows_progress)
        turns = [("question", best["question"]), *best["turns"], ("gold", best["gold"])]
        print(f"\n{show(turns)}\n")
        for name, rows in (("before RL", before), (f"after {run.step} steps", after)):
            accuracy = fmean(row["correct"] for row in rows)
            calls = fmean(row["calls"] for row in rows)
            share = f"{accuracy:6.1%} of {len(rows)} held-out problems"
            print(f"{name:>16}: {share}, {calls:.2f} tool calls each")
        gain, low, high = paired(before, after)
        print(f"{'change':>16}: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})")
    picture = run.folder / "curves.png"
    if picture.exists() or pictures.curves([run.folder], picture):
        print(f"Curves: {picture}")
    else:
        notice(pictures.NEEDS_MATPLOTLIB)


def _shows_progress(pair: tuple[dict[str, Any], dict[str, Any]]) -> tuple[bool, int, bool]:
    before, after = pair
    return after["correct"], after["calls"], not before["correct"]
