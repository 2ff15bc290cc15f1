"""Play real transcripts through `rollout`, with Qwen's tokenizer and the real sandbox.

    python scripts/replay.py transcripts.jsonl [--tokenizer Qwen/Qwen2.5-Math-1.5B]

The recorded text stands in for the model, a token at a time. So this checks all that a model's
words pass through: the stop rule, the call's extraction, the sandbox, the limits and the grader.
A row has `source`, `question`, `answer` and `transcript`. docs/sandbox.md says where ours are from.
"""

import argparse
import json
import math
import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

from msarl import preset
from rollout import MATHS, Agent, Leaf, Problem, Sample, Team, rollout
from sandbox import Result, Sandbox

RECORDED_OUTPUT = re.compile(r"\s*```output\n(.*?)```\n?", re.DOTALL)
FLOAT = re.compile(r"\d+\.\d+(?:e[-+]?\d+)?")


def play(team: Team, problem: Problem, turns: list[str]) -> Leaf:
    """One trajectory in which the Reasoner says `turns`, as far as the rollout lets it."""
    unsaid = iter(turns)

    def recite(model: Any, prompts: list[list[int]], **limits: Any) -> list[Sample]:
        script = [*team.reasoner.encode(next(unsaid, "")), team.reasoner.end_id]
        room = min(limits["max_new_tokens"], limits["max_length"] - len(prompts[0]))
        sample = Sample()
        while len(sample.ids) < room and not sample.stopped:
            sample.ids.append(script[len(sample.ids)])
            sample.stopped = sample.ids[-1] in limits["stop_ids"] or limits["stop"](sample.ids)
        return [sample]

    with patch("rollout.generate", recite):
        return rollout(team, [problem])[0]


def agreement(result: Result, record: str) -> str | None:
    """How our result agrees with the record, allowing for how the recorder wrote things down."""
    output = result.output.strip()
    if result.status == "timeout":
        return "both time out" if re.search("Timed Out|Timeout Error", record) else None
    if result.status == "error":  # the recorder keeps a traceback's last line
        ours = re.sub(r" \(line \d+: .*\)$", "", output.splitlines()[-1])
        theirs = re.sub(r"^(\w+\.)+(?=\w+:)", "", record)
        return "the same error" if theirs and ours.endswith(theirs) else None
    if record in (output, f"{output[:200]}...{output[-200:]}"):  # it cuts at 400 characters
        return "the same text"
    if FLOAT.sub("#", output) == FLOAT.sub("#", record):
        pairs = zip(FLOAT.findall(output), FLOAT.findall(record))
        if all(math.isclose(float(a), float(b), rel_tol=1e-5) for a, b in pairs):
            return "the same to 5 digits"
    return None


def compare(team: Team, number: int, row: dict[str, str], counts: Counter[str]) -> None:
    assert team.tool
    pieces = RECORDED_OUTPUT.split(row["transcript"])
    turns, records = pieces[::2], [record.strip() for record in pieces[1::2]]
    problem = Problem(row["question"], row["answer"])
    counts["transcripts"] += 1

    paper = preset("paper")
    limited = replace(team, turn_tokens=paper.turn_tokens, context=paper.context)
    leaf = play(limited, problem, turns)
    counts["under paper's limits, first turn cut off"] += leaf.truncated and len(leaf.turns) == 1
    counts["under paper's limits, cut off later"] += leaf.truncated and len(leaf.turns) > 1
    counts["under paper's limits, right"] += leaf.correct

    unlimited = replace(team, turn_tokens=10**5, context=10**5, max_calls=len(records))
    said = [text for who, text in play(unlimited, problem, turns).turns if who == "reasoner"]
    for index, record in enumerate(records):
        if "Invalid trajectory" in record or turns[index].endswith("````"):
            counts["outputs where the recorder ran no whole program"] += 1
            continue
        call = MATHS.find_call(said[index] + "\n") if index < len(said) else None
        result: Any = team.tool([call])[0] if call else Result("ok", "(no call)")
        verdict = agreement(result, record)
        counts["outputs compared"] += 1
        counts["outputs that agree"] += verdict is not None
        counts[f"  {verdict or 'different'}"] += 1
        if verdict is None:
            print(f"row {number}, call {index}: {record[-70:]!r}, here {result.output[-70:]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Play real transcripts through the rollout.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", default=preset("paper").model, help="a name or a folder")
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.tokenizer)
    config.max_position_embeddings = 10**5  # each team's context is the limit
    model = SimpleNamespace(config=config, generation_config=config, device=torch.device("cpu"))
    reasoner = Agent(model, AutoTokenizer.from_pretrained(args.tokenizer))

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with Sandbox(timeout=preset("paper").timeout) as sandbox:
        run_once = cache(sandbox.run)
        task = replace(MATHS, tool=lambda calls: [run_once(call) for call in calls])
        team = Team(reasoner=reasoner, task=task)
        for number, line in enumerate(args.file.read_bytes().splitlines()):
            row = json.loads(line)
            compare(team, number, row, counts[row["source"]])
    for source, counted in counts.items():
        print(f"\n{source}")
        for name, count in counted.items():
            print(f"{count:6}  {name}")


if __name__ == "__main__":
    main()
