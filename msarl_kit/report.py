"""Showing what happened: why rollouts fail, a page for one run, and a table for many."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import jinja2

from grade import equivalent
from msarl_kit import folders
from msarl_kit.folders import Record
from msarl_kit.settings import Settings
from rollout import CUT, Leaf

CAUSES = {  # and what to try
    "ran out of tokens": "a larger --turn-tokens or --context",
    "gave no answer": "more --warm-steps, on transcripts that end on an answer",
    "made no call": "more --warm-steps, on transcripts that make calls",
    "tool failed": "a larger --timeout or more --warm-steps, once you have read the errors",
    "output was cut": "a larger --context, or a tool that prints less",
    "Helper lost it": "more --helper-warm-steps or --helper-tokens",
    "Reasoner lost it": "more --warm-steps",
    "output lacked it": "more --steps, a larger --m or a larger --model",
    "judged wrong": "more --steps or a larger --model",
}
_CURVES = ["accuracy", "helper_accuracy", "tool_calls", "reasoner_entropy"]


def cause_of(leaf: Record) -> str | None:
    """Why a saved leaf failed: the first of `CAUSES` that applies."""
    if leaf["correct"]:
        return None
    if leaf["truncated"]:
        return "ran out of tokens"
    if leaf["answer"] is None:
        return "gave no answer"
    if not leaf["calls"]:
        return "made no call"
    if leaf.get("tool_errors"):
        return "tool failed"

    in_output = held(leaf, "tool")
    if not in_output and any(CUT in text for _, text in leaf["turns"]):
        return "output was cut"
    if held(leaf, "helper"):
        return "Reasoner lost it"
    if in_output:
        has_helper = any(who == "helper" for who, _ in leaf["turns"])
        return "Helper lost it" if has_helper else "Reasoner lost it"
    return "output lacked it" if leaf["gold"] else "judged wrong"


def held(leaf: Record, speaker: str) -> bool:
    """Did a speaker's text hold the answer? 5 is in "x = 5.0", and not in "25", "5.5" or "-5"."""
    text = "\n".join(text for who, text in leaf["turns"] if who == speaker)
    text = re.sub(r"\b\d{1,9}\.\d{12,}", lambda noisy: str(round(float(noisy[0]), 9)), text)
    for truth in filter(None, [leaf["gold"], *leaf.get("alternatives", ())]):
        whole = rf"(?i)(?<![\w.-]){re.escape(truth)}(\.0+)?(?!\w|\.\d)"
        if re.search(whole, text) or equivalent(text.rpartition("\n")[2], truth):
            return True
    return False


def _advice(row: Record) -> str:
    counts = {cause: row.get(f"failures/{cause}", 0) for cause in CAUSES}
    cause = max(counts, key=counts.__getitem__)
    if 2 * counts[cause] <= sum(counts.values()):
        return ""
    return f'Most failures are "{cause}": try {CAUSES[cause]}.'


# ---- Text ----


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def printable(text: str) -> str:
    """Control characters spelt out, so that no question or output can steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def table(lines: list[list[str]]) -> str:
    """In Markdown, with its columns lined up."""
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    rows = []
    for line in (lines[0], ["-" * width for width in widths], *lines[1:]):
        cells = [cell.replace("|", "\\|").replace("\n", " ") for cell in line]
        rows.append(f"| {' | '.join(map(str.ljust, cells, widths))} |")
    return printable("\n".join(rows))


def show(turns: Sequence[Sequence[str]]) -> str:
    """Turns of text, with who wrote each in the margin."""
    lines = []
    for who, text in turns:
        lines += [f"{who:>9} | {line}" for line in printable(text).split("\n")]
    return "\n".join(lines)


def line_for(row: Record) -> str:
    kind = "held-out" if row["split"] == "eval" else "training"
    figures = f"{kind} accuracy {row['accuracy']:.1%}, {row['tool_calls']:.2f} calls"
    is_hopeless = kind == "held-out" and row["accuracy"] < 0.05
    return f"step {row['step']}: {figures}. {_advice(row) if is_hopeless else ''}".strip()


def difference(values: Sequence[float]) -> tuple[float, float]:
    """The mean of per-problem differences (-1 to 1), and the half-width of its 95% interval."""
    usual = 1.96 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    # Nine zeros have no spread, and prove little: one sample in 20 misses a kind this common.
    return fmean(values), max(usual, 1 - 0.05 ** (1 / len(values)))


def by_level(leaves: list[Record]) -> Record:
    """Accuracy and calls for each of the problems' levels, if there are a few to compare."""
    levels, row = sorted({leaf["level"] for leaf in leaves} - {""}), {}
    for level in levels if 2 <= len(levels) <= 10 else []:
        members = [leaf for leaf in leaves if leaf["level"] == level]
        row[f"accuracy/{level}"] = fmean(leaf["correct"] for leaf in members)
        row[f"tool_calls/{level}"] = fmean(leaf["calls"] for leaf in members)
    return row


# ---- One run ----


def trees_to_keep(leaves: list[Leaf], settings: Settings) -> list[Record]:
    """The leaves of a step's two most varied trees, with the advantage of each turn's tokens."""

    def variety(tree: list[Leaf]) -> tuple[bool, float]:
        moves_the_helper = any(map(_helper_advantage, tree))
        return moves_the_helper, stdev(leaf.reward for leaf in tree)

    trees = chunks(leaves, math.prod(settings.tree_shape))
    trees.sort(key=variety, reverse=True)
    kept = []
    for leaf in chain(*trees[:2]):
        by_token = leaf.reasoner.advantages or [0.0]
        after_fork = {"reasoner": by_token[-1], "helper": _helper_advantage(leaf)}
        advantages = [by_token[0]] + [after_fork.get(turn.who) for turn in leaf.turns[1:]]
        kept.append(folders.of_leaf(leaf) | {"reward": leaf.reward, "advantages": advantages})
    return kept


def _helper_advantage(leaf: Leaf) -> float:
    """All of the Helper's tokens in one leaf have the same."""
    advantages = leaf.helper[0].advantages if leaf.helper else []
    return advantages[0] if advantages else 0.0


def _read(folder: Path) -> Record:
    """A run's record and log, with its evaluations `before` and `after`, which share one task."""
    run = folders.describe(folder) | {"log": folders.read_rows(folder / "metrics.jsonl")}
    evaluations = {row["step"]: row for row in run["log"] if row["split"] == "eval"}
    if run["baseline"] not in evaluations:
        raise ValueError(f"{folder} has not been evaluated yet")
    return run | {"before": evaluations[run["baseline"]], "after": evaluations[max(evaluations)]}


def _outcome(folder: Path) -> Record:
    """`_read`, with the held-out answers in pairs, and the tables that sum them up."""
    run = _read(folder)
    first, last = run["before"], run["after"]
    before = folders.read_rows(folder / f"eval/step_{first['step']}.jsonl")
    after = folders.read_rows(folder / f"eval/step_{last['step']}.jsonl")
    pairs = [(old, new) for old, new in zip(before, after) if old["question"] == new["question"]]
    start = f"step {first['step']}" if first["step"] else "before RL"
    end = f"after {last['step']} steps"

    levels = [["held out", start, "calls", end, "calls"]]
    keys = [key for key in first if key.startswith("accuracy/") and key in last]
    for key in [*keys, "accuracy"]:
        line = [key.partition("/")[2] or "all"]
        for row in (first, last):
            calls = row[key.replace("accuracy", "tool_calls", 1)]
            line += [f"{row[key]:.1%}", f"{calls:.2f}"]
        levels.append(line)

    causes = [["why it failed", start, end]]
    then, now = list(map(cause_of, before)), list(map(cause_of, after))
    for cause in CAUSES:
        if cause in then + now:
            causes.append([cause, str(then.count(cause)), str(now.count(cause))])

    if pairs and first is not last:
        gains = [new["correct"] - old["correct"] for old, new in pairs]
        gain, margin = (100 * value for value in difference(gains))
        interval = f"paired 95% interval {gain - margin:+.1f} to {gain + margin:+.1f}"
        counts = f"{gains.count(1)} fixed and {gains.count(-1)} broken"
        run["change"] = f"Change: {gain:+.1f} points ({interval}), with {counts}."
    return run | dict(pairs=pairs, levels=levels, causes=causes, advice=_advice(last))


def summary(folder: Path) -> str:
    """What a run prints at its end, beginning with an answer that RL fixed if there is one."""
    run = _outcome(folder)
    parts = [table(run["levels"]), run.get("change"), table(run["causes"]), run["advice"]]
    if run["pairs"]:
        _, new = max(run["pairs"], key=lambda pair: (pair[1]["correct"], not pair[0]["correct"]))
        turns = [("question", new["question"]), *new["turns"], ("truth", new["gold"])]
        parts.insert(0, show(turns))
    if not find_spec("matplotlib"):
        parts.append("For curves.png, pip install matplotlib.")
    return "\n\n".join(["", *filter(None, parts), f"Open {folder / 'report.html'} to see why."])


def write_page(folder: Path) -> None:
    run = _outcome(folder)
    groups: Record = {name: defaultdict(list) for name in ("Fixed", "Broken", "Still wrong")}
    for old, new in run["pairs"]:
        if not new["correct"]:
            name = "Broken" if old["correct"] else "Still wrong"
            groups[name][cause_of(new)].append((old, new))
        elif not old["correct"]:
            groups["Fixed"][cause_of(old)].append((old, new))

    m, n = Settings(**run["settings"]).tree_shape
    trees = {}
    for step in sorted({1, run["after"]["step"]}):
        saved = folders.read_rows(folder / f"trees/step_{step}.jsonl")
        trees[step] = [chunks(tree, n) for tree in chunks(saved, m * n)]
    as_text = folder / f"eval/step_{run['after']['step']}.txt"  # trees, before format 4
    run["text_trees"] = as_text.read_text(errors="replace") if as_text.exists() else ""

    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = template.render(run, name=folder.name, groups=groups, trees=trees, curves=_CURVES)
    folders.write_text(folder / "report.html", printable(page))


# ---- Many runs ----


def _arms(run_folders: list[Path]) -> dict[str, list[Record]]:
    """Runs that differ only by seed, each arm under a name that says what sets it apart."""
    arms: list[tuple[Record, list[Record]]] = []
    for folder in run_folders:
        run = _read(folder)
        traits = run["settings"] | {"task": run["task"], "reward": run["reward"], "seed": None}
        traits["code"] = sorted({code["source"] for code in run["code"]})
        seeds = [its_runs for its_traits, its_runs in arms if its_traits == traits]
        if not seeds or any(each["settings"] == run["settings"] for each in seeds[-1]):
            seeds.append([])  # a seed that is run twice cannot be told apart by its settings
            arms.append((traits, seeds[-1]))
        seeds[-1].append(run | {"folder": folder})

    named: dict[str, list[Record]] = {}
    for traits, runs in arms:
        parts = []
        for key, value in traits.items():
            alike = sum(other[key] == value for other, _ in arms)
            if alike <= len(arms) / 2:  # what most arms share goes without saying
                parts.append(f"{key}={_shown(key, value, runs[0])}")
        name = ", ".join(parts) or traits["preset"] or "usual"
        named[f"{name} ({runs[0]['folder']})" if name in named else name] = runs
    return named


def _shown(trait: str, value: Any, run: Record) -> str:
    if trait != "code":
        return run["folder"].name if trait == "task" else value
    code = run["code"][-1] if run["code"] else {"version": "1"}
    return code.get("commit", code["version"]) + (" edited" if code.get("edited") else "")


def compare(run_folders: list[Path]) -> str:
    """Each cell has an arm's mean, and then each seed's figure."""
    lines = [["arm", "seeds", "before RL, %", "after, %", "calls before", "calls after"]]
    for name, runs in _arms(run_folders).items():
        lines.append([name, ", ".join(str(run["settings"]["seed"]) for run in runs)])
        for key, scale, digits in (("accuracy", 100, 1), ("tool_calls", 1, 2)):
            for when in ("before", "after"):
                values = [scale * run[when][key] for run in runs]
                each = ", ".join(f"{value:.{digits}f}" for value in values)
                lines[-1].append(f"{fmean(values):.{digits}f} ({each})" if runs[1:] else each)
    return table(lines)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def draw(run_folders: list[Path], path: Path) -> None:
    """Each arm's mean, in a band from its lowest seed to its highest."""
    if not find_spec("matplotlib"):
        return
    figure, arms = _figure(13, 3.8), _arms(run_folders)
    for panel, key in zip(figure.subplots(1, len(_CURVES)), _CURVES):
        panel.set(title=key.replace("_", " "), xlabel="RL step")
        panel.update_datalim([(0, 0)])  # or a change of 1% would fill the panel
        for number, runs in enumerate(arms.values()):
            log = list(chain(*(run["log"] for run in runs)))
            _draw_band(panel, log, "eval", key, color=f"C{number}", marker="o")
            _draw_band(panel, log, "train", key, color=f"C{number}", alpha=0.4)
    labels = [name.replace("$", r"\$") for name in arms]  # $...$ would be a formula
    title = "dots: held out; faint: training; bands: the range of the seeds"
    figure.legend(panel.lines[::2], labels, title=title, loc="outside lower center", ncols=2)
    figure.savefig(path)


def _draw_band(panel: Any, log: list[Record], split: str, key: str, **style: Any) -> None:
    by_step = defaultdict(list)
    for row in log:
        if row["split"] == split and row.get(key) is not None:
            by_step[row["step"]].append(row[key])
    steps = sorted(by_step)
    means = [fmean(by_step[step]) for step in steps]
    lows = [min(by_step[step]) for step in steps]
    highs = [max(by_step[step]) for step in steps]
    panel.plot(steps, means, **style)
    panel.fill_between(steps, lows, highs, color=style["color"], alpha=0.15, linewidth=0)


def draw_gaps(rows: dict[str, Record], path: Path) -> None:
    """The pilot study's gap in each bin."""
    if find_spec("matplotlib"):
        panel = _figure(6, 3.2).subplots()
        gaps = [100 * row["gap"] for row in rows.values()]
        margins = [100 * (row["gap"] - row["95% interval"][0]) for row in rows.values()]
        panel.bar([name.replace("$", r"\$") for name in rows], gaps, yerr=margins, capsize=4)
        panel.set(ylabel="r_code - r_only, points", title="With paired 95% intervals")
        panel.figure.savefig(path)
