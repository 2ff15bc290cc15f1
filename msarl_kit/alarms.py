"""Signs in the metrics that a run is going wrong. Each gets one notice, the first time it shows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msarl_kit.display import notice
from msarl_kit.settings import Settings

_Row = dict[str, Any]  # of metrics.jsonl


def check(log: list[_Row], settings: Settings) -> None:
    steps = [row for row in log if row["split"] == "train"]
    first, last = steps[0], steps[-1]

    def warn(patience: int, holds: Callable[[_Row], bool], text: str) -> None:
        """If this very step is the first to end `patience` steps in a row for which it holds."""
        spell = 0
        for row in steps:
            spell = spell + 1 if holds(row) else 0
            if spell == patience:
                break
        if spell == patience and row is last:
            notice(f"Step {last['step']}: {text}")

    def has_collapsed(key: str, share: float, row: _Row) -> bool:
        is_known = row.get(key) is not None and first.get(key) is not None
        return is_known and row[key] < share * first[key] and row["accuracy"] < 0.5

    advice = "Try easier problems or a longer warm start"
    if last["accuracy"] > 0.5:
        advice = "The problems may be too easy"
    text = "for 10 steps each question's rewards were all equal, which teaches GRPO nothing."
    warn(10, lambda row: row["reasoner_equal_groups"] == 1, f"{text} {advice}.")

    cause = "its words never changed a reward. It may have nothing left to learn here"
    if last.get("helper_equal_texts") is None:
        cause = "the Reasoner makes no call, so it has nothing to read"
    elif last["helper_equal_texts"] == 1:
        cause = "its siblings all say the same. Try a larger --n or --temperature"
    text = f"for 10 steps the Helper has had no gradient: {cause}."
    warn(10, lambda row: row.get("helper_grad_norm") == 0, text)

    text = (
        "the Reasoner has nearly stopped calling the tool, and is mostly wrong. "
        "Try more --helper-warm-steps, so that calls pay, or a lower --lr."
    )
    warn(3, partial(has_collapsed, "tool_calls", 0.25), text)
    for name in ("reasoner", "helper"):
        text = (
            f"the {name.title()}'s entropy has collapsed while most answers are wrong, so it has "
            "stopped exploring. Try a lower learning rate or a higher --temperature."
        )
        warn(3, partial(has_collapsed, f"{name}_entropy", 0.1), text)

    def largest_gap(row: _Row) -> float:
        return max(row.get(f"{name}_sampler_gap_max", 0) for name in ("reasoner", "helper"))

    noise = 2.0 if settings.bf16 else 0.1
    text = (
        f"the sampler and the trainer differ by {largest_gap(last):.1f} in one token's log-prob, "
        "which is far above rounding noise. Try --no-fast, and please report it."
    )
    warn(1, lambda row: largest_gap(row) > noise, text)
