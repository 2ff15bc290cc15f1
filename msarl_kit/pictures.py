"""Curves and bars, if matplotlib is installed."""

import textwrap
from pathlib import Path
from typing import Any

from msarl_kit.folders import read_rows

NEEDS_MATPLOTLIB = "No picture was drawn: pip install matplotlib, then `msarl plot RUN`."
_PANELS = {
    "accuracy": "accuracy",
    "helper_accuracy": "Helper: accuracy where\nthe output held the answer",
    "tool_calls": "tool calls a trajectory",
    "reasoner_entropy": "Reasoner's entropy",
}
_TRAINING, _HELD_OUT = dict(alpha=0.35), dict(marker="o", markersize=4)


def figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return None
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _as_text(name: object) -> str:
    return str(name).replace("$", r"\$")  # matplotlib reads $...$ as a formula


def curves(folders: list[Path], path: Path) -> bool:
    """Draw the runs' logs together. Returns whether that could be done."""
    logs = [read_rows(folder / "metrics.jsonl") for folder in folders]
    evaluations = [row for row in logs[0] if row["split"] == "eval"]
    has_levels = len(logs) == 1 and any("/" in key for row in evaluations for key in row)
    if (picture := figure(13, 6.4 if has_levels else 3.4)) is None:
        return False
    top, *bottom = picture.subfigures(1 + has_levels, squeeze=False)[:, 0]
    if has_levels:
        _draw_levels(bottom[0], evaluations)
    panels = top.subplots(1, len(_PANELS))
    for panel, (key, title) in zip(panels, _PANELS.items()):
        panel.set(title=title, xlabel="RL step")
        for number, log in enumerate(logs):
            for split, style in (("train", _TRAINING), ("eval", _HELD_OUT)):
                rows = [row for row in log if row["split"] == split and row.get(key) is not None]
                steps = [row["step"] for row in rows]
                panel.plot(steps, [row[key] for row in rows], color=f"C{number}", **style)
    held_out_lines = panels[0].lines[1::2]
    labels = [_as_text(textwrap.fill(str(folder), 30)) for folder in folders]
    title = "dots: held out; faint: training"
    panels[0].legend(held_out_lines, labels, title=title, fontsize=8, title_fontsize=8)
    picture.savefig(path)
    return True


def _draw_levels(picture: Any, evaluations: list[dict[str, Any]]) -> None:
    for panel, metric in zip(picture.subplots(1, 2), ("accuracy", "tool_calls")):
        panel.set(title=f"held-out {metric.replace('_', ' ')} by level", xlabel="RL step")
        for key in evaluations[-1]:
            if key.startswith(f"{metric}/"):
                rows = [row for row in evaluations if key in row]
                steps, label = [row["step"] for row in rows], _as_text(key.partition("/")[2])
                panel.plot(steps, [row[key] for row in rows], label=label, **_HELD_OUT)
    panel.legend(fontsize=8)


def gaps(rows: dict[str, dict[str, Any]], model: str, path: Path) -> bool:
    """The pilot study's gap in each bin."""
    if (picture := figure(6, 3.2)) is None:
        return False
    panel = picture.subplots()
    heights = [100 * row["gap"] for row in rows.values()]
    margins = [100 * (row["gap"] - row["95% interval"][0]) for row in rows.values()]
    panel.bar(list(map(_as_text, rows)), heights, yerr=margins, capsize=4)
    panel.axhline(0, color="black", linewidth=0.8)
    panel.set(ylabel="r_code - r_only, points", title=f"{_as_text(model)}, paired 95% intervals")
    picture.savefig(path)
    return True
