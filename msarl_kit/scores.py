"""The statistics behind every table and log."""

import math
import operator
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import torch

from msarl_kit.display import chunks
from rollout import MATHS, Leaf, Row, Task


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def figures(leaves: list[Leaf]) -> dict[str, Any]:
    """What every row of metrics.jsonl says of its leaves."""
    calls = sum(leaf.calls for leaf in leaves)
    helper_rows = [row for leaf in leaves for row in leaf.helper]
    informed = [leaf for leaf in leaves if leaf.helper and _output_held_the_answer(leaf)]
    return {
        "accuracy": fmean(leaf.correct for leaf in leaves),
        # Where the tool has done its part, what is left is mostly up to the Helper.
        "helper_accuracy": mean([leaf.correct for leaf in informed]),
        "tool_calls": calls / len(leaves),
        "tool_errors": sum(leaf.tool_errors for leaf in leaves) / max(calls, 1),
        "truncated": fmean(leaf.truncated for leaf in leaves),
        "tokens": fmean(map(_own_tokens, leaves)),
        "reasoner_tokens_read": fmean(leaf.reasoner.own.count(False) for leaf in leaves),
        "helper_tokens_read": sum(row.own.count(False) for row in helper_rows) / len(leaves),
    }


def by_level(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Saved trajectories by their problems' level, if there are a few levels to compare."""
    levels = sorted({row["level"] for row in rows} - {""})
    if not 2 <= len(levels) <= 10:
        return {}
    return {level: [row for row in rows if row["level"] == level] for level in levels}


def health_of_update(
    rows: list[Row], logprobs: dict[int, torch.Tensor], steps: list[tuple[float, float, float]]
) -> dict[str, float]:
    """From the trainer's log-probs of each row, and each step's (loss, tokens clipped, norm)."""
    gaps = torch.zeros(1, device="cpu")
    # Rows that were made by hand may have no log-probs of the sampler's.
    if sampled := [i for i in logprobs if len(rows[i].logprobs) == len(logprobs[i])]:
        trainers = torch.cat([logprobs[i] for i in sampled])
        samplers = trainers.new_tensor([value for i in sampled for value in rows[i].logprobs])
        gaps = (trainers - samplers).abs().nan_to_num(0, 0)
    losses, clipped, norms = zip(*steps or [(0.0, 0.0, 0.0)])
    finite = list(filter(math.isfinite, norms))
    return {
        "loss": fmean(losses),
        "clip_share": fmean(clipped) / max(1, sum(len(row.advantages) for row in rows)),
        "sampler_gap": gaps.mean().item(),
        "sampler_gap_max": gaps.max().item(),
        "grad_norm": finite[-1] if finite else 0.0,
        "skipped": len(norms) - len(finite),
    }


def _own_tokens(leaf: Leaf) -> int:
    return sum(len(row.logprobs) for row in (leaf.reasoner, *leaf.helper))


def _output_held_the_answer(leaf: Leaf) -> bool:
    """As a whole word or number: 5 is in "x = 5.0", and not in "25", "5.5" or "-5"."""
    if not leaf.problem.answer:
        return False
    outputs = "\n".join(text for who, text in leaf.turns if who == "tool")
    golds = "|".join(map(re.escape, (leaf.problem.answer, *leaf.problem.alternatives)))
    return bool(re.search(rf"(?i)(?<![\w.-])({golds})(\.0+)?(?!\w|\.\d)", outputs))


def difference(values: Sequence[float]) -> tuple[float, float]:
    """The mean of per-problem differences (-1 to 1), and the half-width of its 95% interval."""
    usual = 1.96 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    # Nine zeros have no spread, and prove little: one sample in 20 misses a kind this common.
    unseen = 1 - 0.05 ** (1 / len(values))
    return fmean(values), max(usual, unseen)


def paired(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> tuple[float, float, float]:
    """The points gained between two saved evaluations, and the ends of their 95% interval."""
    gain, margin = difference([new["correct"] - old["correct"] for old, new in zip(before, after)])
    return 100 * gain, 100 * (gain - margin), 100 * (gain + margin)


def interval(scores: list[float]) -> tuple[float, float]:
    """A 95% Wilson interval for a mean of per-problem scores. It holds up near 0 and 1."""
    p, size, z = fmean(scores), len(scores), 1.96  # a problem counts once, however many samples
    scale = 1 + z * z / size
    centre = (p + z * z / (2 * size)) / scale
    margin = z * math.sqrt(p * (1 - p) / size + z * z / (4 * size * size)) / scale
    return max(0.0, centre - margin), min(1.0, centre + margin)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(leaves: list[Leaf], task: Task) -> float:
    """Is the commonest answer right? Equal answers vote together, and a tie shares the credit."""
    # Only our own grader can compare two answers. Another may need a real ground truth.
    same = task.is_right if task.is_right is MATHS.is_right else operator.eq
    votes: Counter[tuple[str, bool]] = Counter()
    for leaf in leaves:
        if not leaf.answer:
            continue
        candidate = (str(leaf.answer), leaf.correct)
        for answer, correct in votes:
            if correct == leaf.correct and (correct or same(candidate[0], answer)):
                candidate = (answer, correct)
                break
        votes[candidate] += 1
    most = max(votes.values(), default=0)
    return mean([correct for (_, correct), count in votes.items() if count == most]) or 0.0


def summarise(leaves: list[Leaf], samples: int, task: Task = MATHS) -> dict[str, Any]:
    """One row of `eval`'s table."""
    groups = chunks(leaves, samples)
    right = [_count_right(group) for group in groups]
    calls = sum(leaf.calls for leaf in leaves)
    row: dict[str, Any] = {"problems": len(groups), "pass@1": fmean(right) / samples}
    row["95% interval"] = interval([count / samples for count in right])
    for k in sorted({4, 16, 64, samples}):
        if k <= samples:
            row[f"pass@{k}"] = fmean(pass_at_k(samples, count, k) for count in right)
    if task.judge:
        row["score"] = fmean(leaf.score for leaf in leaves)
    row["majority"] = fmean(majority(group, task) for group in groups)
    row["truncated"] = fmean(leaf.truncated for leaf in leaves)
    row["calls"] = calls / len(leaves)
    row["productivity"] = sum(right) / calls if calls else None
    return row


def _count_right(leaves: list[Leaf]) -> int:
    return sum(leaf.correct for leaf in leaves)
