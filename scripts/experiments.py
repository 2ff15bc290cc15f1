"""The experiments on `places` in docs/results.md.

    python scripts/experiments.py two 0 1 2    # train an arm with these seeds
    python scripts/experiments.py              # redraw the tables and the plot from the rows

Each run adds a row to docs/results.jsonl when it ends. One that was stopped goes on from where it
was. Every arm is `msarl.train` on the `places` preset, with the few changes in ARMS.
"""

import argparse
import json
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import msarl
from msarl_kit import folders, pictures, places, scores
from rollout import Task

Result = dict[str, Any]  # a row of results.jsonl

# A start from which the Reasoner sometimes tries the shortcut, and enough RL to make it a habit.
EXPLORING: dict[str, Any] = dict(
    warm_data="places_more_examples", warm_steps=36, helper_warm_steps=36, lr=3e-5, steps=24
)
ARMS: dict[str, dict[str, Any]] = {
    "two": {},
    "otc": dict(otc="group"),
    "two-100": EXPLORING,
    "otc-100": EXPLORING | dict(otc="group"),
    "frozen-helper": dict(freeze_helper=True),
    "frozen-reasoner": dict(lr=0.0),
    "flat": dict(flat_advantage=True),
    "shared": dict(shared=True),
    "answers": dict(mode="cot", steps=0, warm_steps=30, warm_batch=16),
    "more-sft": dict(steps=0, helper_warm_steps=36),
    "one": dict(mode="tool"),
    "two-long": dict(records=4, helper_warm_steps=36),  # four records take more SFT to read
    "one-long": dict(records=4, mode="tool"),
}
# Arms that differ only in RL, and the arm whose warm start they have.
SAME_START = dict.fromkeys(["two", "otc", "frozen-helper", "frozen-reasoner", "flat"], "two")
SAME_START |= dict.fromkeys(["two-100", "otc-100"], "two-100")


# ---- Running ----


def settings_of(arm: str, seed: int, split: str) -> tuple[msarl.Settings, Task]:
    changes: dict[str, Any] = ARMS[arm] | dict(seed=seed, eval_data=f"places_{split}", eval_every=0)
    records = changes.pop("records", 1)
    if records > 1:
        changes["warm_data"] = places.problems("places_examples", records)
    if arm == "answers":  # all that a user without transcripts could imitate
        training = places.problems("places_train")
        changes["warm_data"] = [
            replace(problem, transcript=places.ANSWER.wrap(problem.answer)) for problem in training
        ]
    return msarl.preset("places", **changes), places.TASK if records == 1 else places.task(records)


def copy_warm_start(folder: Path, arm: str, settings: msarl.Settings, split: str) -> None:
    """Arms that share a seed's warm start and first evaluation compute them once."""
    start = folder.with_name(f"start-{arm}-{settings.seed}")
    plain, _ = settings_of(arm, settings.seed, split)
    if not (start / "helper/step.txt").exists():
        msarl.train(replace(plain, steps=0), start)
    shutil.copytree(start, folder)
    record = folders.describe(folder) | {"settings": folders.recorded(settings)}
    folders.write_text(folder / "run.json", json.dumps(record))


def run(arm: str, seed: int, split: str, out: Path) -> Result:
    settings, task = settings_of(arm, seed, split)
    folder = out / split / f"{arm}-{seed}"
    began = time.process_time()
    if arm in SAME_START and not folder.exists():
        copy_warm_start(folder, SAME_START[arm], settings, split)
    msarl.train(settings, folder, task=task)

    log = folders.read_rows(folder / "metrics.jsonl")
    evaluations = [row for row in log if row["split"] == "eval"]
    training = [row for row in log if row["split"] == "train"]
    answers = folders.read_rows(folder / f"eval/step_{settings.steps}.jsonl")
    return {
        "arm": arm,
        "seed": seed,
        "before": evaluations[0],
        "after": evaluations[-1],
        "right": "".join(str(int(row["correct"])) for row in answers),
        "curve": {key: [row[key] for row in training] for key in ("accuracy", "tool_calls")},
        "cpu_minutes": round((time.process_time() - began) / 60, 1),  # since it was last started
    }


# ---- Reporting ----


def mean_of(results: list[Result], when: str, key: str) -> float:
    return fmean(result[when][key] for result in results)


def percent(results: list[Result], when: str, key: str = "accuracy") -> str:
    """The mean, and then each seed's figure if there are several."""
    text = f"{100 * mean_of(results, when, key):.1f}"
    each = ", ".join(f"{100 * result[when][key]:.0f}" for result in results)
    return f"{text} ({each})" if len(results) > 1 else text


def calls(results: list[Result], when: str, level: str = "") -> str:
    key = f"tool_calls{level}"
    text = f"{mean_of(results, when, key):.2f}"
    each = ", ".join(f"{result[when][key]:.2f}" for result in results)
    return f"{text} ({each})" if len(results) > 1 else text


def less(results: list[Result], others: list[Result]) -> str:
    """Points gained on the other arm with the same seeds, and the interval paired by question."""
    by_seed = {other["seed"]: other for other in others}
    gains = []
    for result in results:
        pairs = zip(result["right"], by_seed[result["seed"]]["right"])
        gains.append([int(ours) - int(theirs) for ours, theirs in pairs])
    gain, margin = scores.difference(list(map(fmean, zip(*gains))))
    return f"{100 * gain:+.1f} ({100 * (gain - margin):+.1f} to {100 * (gain + margin):+.1f})"


def levels_of(result: Result) -> list[str]:
    return [key.removeprefix("accuracy") for key in result["after"] if key.startswith("accuracy/")]


def main_table(arms: dict[str, list[Result]]) -> list[list[str]]:
    lines = [["questions", "after the warm start, %", "after RL, %", "calls before", "calls after"]]
    for level in [*levels_of(arms["two"][0]), ""]:
        line = [level[1:] or "**all**"]
        line += [percent(arms["two"], when, f"accuracy{level}") for when in ("before", "after")]
        for when in ("before", "after"):
            line.append(f"{mean_of(arms['two'], when, f'tool_calls{level}'):.2f}")
        lines.append(line)
    return lines


def otc_table(arms: dict[str, list[Result]]) -> list[list[str]]:
    levels = [level for level in levels_of(arms["two"][0]) if level.endswith("stated")]
    lines = [["arm", "before RL, %", "after, %", "calls before", "calls after"]]
    lines[0] += [f"on {level[1:]}" for level in levels]
    for control, otc in (("two-100", "otc-100"), ("two", "otc")):
        seeds = [result["seed"] for result in arms[otc]]
        for arm in (control, otc):
            results = [result for result in arms[arm] if result["seed"] in seeds]
            line = [f"`{arm}`", percent(results, "before"), percent(results, "after")]
            line += [calls(results, "before"), calls(results, "after")]
            line += [calls(results, "after", level) for level in levels]
            lines.append(line)
    return lines


def claim_table(arms: dict[str, list[Result]]) -> list[list[str]]:
    lines = [["records", "arm", "before RL, %", "after, %", "less two agents (95% interval)"]]
    lines[0] += ["tokens read by the Reasoner", "by the Helper"]
    for records, two, one in (("1", "two", "one"), ("4", "two-long", "one-long")):
        seeds = [result["seed"] for result in arms[one]]
        for arm in (two, one) if seeds else ():
            results = [result for result in arms[arm] if result["seed"] in seeds]
            line = [records, f"`{arm}`", percent(results, "before"), percent(results, "after")]
            line.append(less(results, arms[two]) if arm == one else "")
            for agent in ("reasoner", "helper"):
                line.append(f"{mean_of(results, 'after', f'{agent}_tokens_read'):.0f}")
            lines.append(line)
    return lines


def controls_table(arms: dict[str, list[Result]]) -> list[list[str]]:
    lines = [["arm", "seeds", "before RL, %", "after, %", "less `two` (95% interval)"]]
    controls = ("frozen-helper", "frozen-reasoner", "flat", "shared", "more-sft", "answers")
    for arm in filter(arms.get, controls):
        results = arms[arm]
        before = percent(results, "before") if results[0]["after"]["step"] else "no RL"
        seeds = ", ".join(str(result["seed"]) for result in results)
        lines.append([f"`{arm}`", seeds, before, percent(results, "after")])
        lines[-1].append(less(results, arms["two"]))
    return lines


def draw(arms: dict[str, list[Result]], path: Path) -> None:
    picture = pictures.figure(9, 3)
    curves, bars = picture.subplots(1, 2)
    for number, result in enumerate(arms["two"]):
        sampled, colour = [100 * each for each in result["curve"]["accuracy"]], f"C{number}"
        curves.plot(range(len(sampled)), sampled, color=colour, label=f"seed {result['seed']}")
        held_out = [100 * result[when]["accuracy"] for when in ("before", "after")]
        curves.plot([0, len(sampled)], held_out, "o", color=colour)
    curves.set(title="Training (lines) and test (dots)", xlabel="RL steps taken")
    curves.set(ylabel="accuracy, %", ylim=(0, 103))
    curves.legend(loc="lower right")

    levels = levels_of(arms["two"][0])
    for shift, when, colour in ((-0.2, "before", "0.7"), (0.2, "after", "C0")):
        heights = [100 * mean_of(arms["two"], when, f"accuracy{level}") for level in levels]
        places_of_bars = [number + shift for number in range(len(levels))]
        bars.bar(places_of_bars, heights, 0.4, color=colour, label=f"{when} RL")
    bars.set_xticks(range(len(levels)), [level[1:].replace(", ", ",\n") for level in levels])
    bars.set(title="Test questions, by kind", ylim=(0, 103))
    bars.legend(loc="lower right", framealpha=1)
    picture.savefig(path)


def report(rows: Path) -> None:
    """Each table replaces the one that follows its <!-- name --> in results.md."""
    latest = {(row["arm"], row["seed"]): row for row in folders.read_rows(rows)}
    arms = {arm: [latest[key] for key in sorted(latest) if key[0] == arm] for arm in ARMS}
    page = rows.with_suffix(".md")
    text = page.read_text()
    for make in (main_table, otc_table, claim_table, controls_table):
        header, *body = make(arms)
        lines = [f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body)]
        mark = f"<!-- {make.__name__} -->\n"
        text = re.sub(rf"{mark}(\|.*\n)*", mark + "".join(lines), text)
    page.write_text(text)
    draw(arms, rows.with_suffix(".png"))


def main() -> None:
    flags = argparse.ArgumentParser(description="Train an arm, or with no arm redraw the results.")
    flags.add_argument("arm", nargs="?", choices=list(ARMS))
    flags.add_argument("seeds", nargs="*", type=int, default=[0])
    flags.add_argument("--split", choices=["test", "dev"], default="test", help="tune on dev")
    flags.add_argument("--out", type=Path, default=Path("runs/experiments"))
    flags.add_argument("--rows", type=Path, default=ROOT / "docs/results.jsonl")
    args = flags.parse_args()
    if args.arm is None:
        return report(args.rows)
    for seed in args.seeds:
        result = run(args.arm, seed, args.split, args.out)
        if args.split == "test":
            with args.rows.open("a") as file:
                file.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
