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
    if (picture := figure(13, 3.4)) is None:
        return False
    panels = picture.subplots(1, len(_PANELS))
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
