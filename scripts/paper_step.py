"""One step of `paper` with real turn lengths and real programs, on this code or release 1.0's.

    python scripts/benchmark.py paper --data FOLDER      # runs this for each, side by side

The model's weights are random, so each token that it draws is replaced by the next of a script.
On a GPU the model has Qwen's shape, and the phases are timed. On a CPU it has next to no weights,
and we count what a GPU would do. Like a test, this reaches inside the sampler to count.
"""

import heapq
import importlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

CODE, DATA, LORA = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
IS_RELEASE_1 = not (CODE / "msarl_kit").exists()
sys.path.insert(0, str(CODE))

import generate
import msarl
import rollout
from sandbox import Sandbox

QWEN = DATA / "qwen2.5-math-1.5b"
ON_GPU = torch.cuda.is_available()
SECONDS_A_DECODE_STEP, WORKERS = 0.0089, 8  # an H100's at release 1.0, and its host's sandbox
PHASES = ["first turns", "Helper turns", "second turns"]
models = importlib.import_module("_models" if IS_RELEASE_1 else "msarl_kit.models")


def named(owner: Any, name: str, in_release_1: str = "") -> Any:
    return getattr(owner, (in_release_1 or f"_{name}") if IS_RELEASE_1 else name)


def load_team(sandbox: Sandbox | None, layers: int = 1) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(QWEN)
    if not ON_GPU:
        small = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2)
        config.update(small | dict(num_key_value_heads=1, num_hidden_layers=layers))
        config.layer_types = config.layer_types[:layers]
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda" if ON_GPU else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(QWEN).save_pretrained(folder)
        memory: dict[str, Any] = dict(lora=LORA, cache_tokens=2**18) if LORA else {}
        settings = msarl.preset("paper", model=folder, turn_tokens=2048, bf16=ON_GPU, **memory)
        if ON_GPU and not IS_RELEASE_1:
            settings = replace(settings, recompute=bool(LORA))  # as on 80 GB and 24 GB cards
        team = models.load_team(settings, sandbox)
    if not ON_GPU:
        for agent in (team.reasoner, team.helper):
            agent.model.lm_head = torch.nn.Linear(8, 8)
    return settings, team


def read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


def plan(tokenizer: Any) -> tuple[list[Any], list[list[list[int]]]]:
    """16 questions, and the scripts of each phase. 120 of the 128 trajectories make a call."""
    rng = random.Random(0)
    words = [tokenizer.encode(f" {word}")[0] for word in "so we have that it is one of two".split()]
    end = [tokenizer.eos_token_id]

    def script(length: int, ending: list[int]) -> list[int]:
        return rng.choices(words, k=max(0, length - len(ending))) + ending

    programs = []
    for row in read("transcripts.jsonl"):
        if row["source"] == "ATTC":
            programs += re.findall(r"\n```python\n[^`]*\n```(?=\n)", row["transcript"])
    lengths = read("lengths.jsonl")
    calling = [row for row in lengths if len(row["turns"]) > 1 and row["turns"][0] <= 2048]
    others = [row for row in lengths if row not in calling]

    first = []
    for row, program in zip(rng.choices(calling, k=120), rng.sample(programs, 120)):
        first.append(script(row["turns"][0], tokenizer.encode(program)))
    first += [script(row["turns"][0], end) for row in rng.choices(others, k=8)]
    rng.shuffle(first)
    helper = [script(row["outputs"][0], end) for row in rng.choices(calling, k=480)]
    second = [script(row["turns"][1], end) for row in rng.choices(calling, k=480)]
    questions = [tokenizer.decode(script(row["prompt"], [])) for row in rng.sample(lengths, 16)]
    return [rollout.Problem(question, "1") for question in questions], [first, helper, second]


def scripted_rollout(team: Any, began: Any = None) -> list[Any]:
    problems, scripts = plan(team.reasoner.tokenizer)
    phases = zip(PHASES, scripts)

    def recite(model: Any, prompts: Any, *, stop: Any, stop_ids: Any, **limits: Any) -> Any:
        if not prompts:
            return []
        phase, unassigned = next(phases)
        script_of: dict[int, Iterator[int]] = {}
        if began:
            began(phase)

        def follow_script(ids: list[int]) -> bool:
            if len(ids) == 1:
                script_of[id(ids)] = iter(unassigned.pop())
            ids[-1] = next(script_of[id(ids)])
            return ids[-1] in stop_ids or stop(ids)

        return generate.generate(model, prompts, stop=follow_script, **limits)

    with patch("rollout.generate", recite):
        return rollout.rollout(team, problems, m=8, n=4)


# ---- On a GPU: seconds ----


def timings() -> dict[str, float]:
    allowed = (20 if LORA else 74) * 2**30  # the smallest card for each, less a GiB for CUDA
    card = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / card))
    settings, team = load_team(Sandbox(timeout=5))
    agents = {"reasoner": team.reasoner, "helper": team.helper}
    optimisers = {name: named(msarl, "adam")(agent, 1e-6) for name, agent in agents.items()}
    for name, agent in agents.items():  # a first update allocates Adam's state, as in mid-run
        row = rollout.Row([1, 2], [False, True], [0.0], [1.0])
        named(msarl, "update")(agent, optimisers[name], [row], settings)

    start = time.perf_counter()
    leaves = scripted_rollout(team)
    rewards = count()  # all differ, so that no group is skipped
    named(msarl, "score")(leaves, settings, {}, lambda leaf: next(rewards))
    rows = {"reasoner": [leaf.reasoner for leaf in leaves]}
    rows["helper"] = [row for leaf in leaves for row in leaf.helper]
    with named(team, "timing")("update"):
        for name, agent in agents.items():
            named(msarl, "update")(agent, optimisers[name], rows[name], settings)
    figures = {"seconds": time.perf_counter() - start}
    figures |= {f"{phase} seconds": spent for phase, spent in named(team, "seconds").items()}
    return figures | {"peak GiB": torch.cuda.max_memory_allocated() / 2**30}


# ---- On any machine: counts ----


def scheduling() -> tuple[dict[str, float], Any, list[Any]]:
    """Decode steps, graphs, and the sandbox's wait if a decode step took an H100's time."""
    counts: Counter[str] = Counter()
    now: dict[str, Any] = {"phase": None, "shape": None}
    started_at: dict[str, int] = {}  # a program -> the decode step at which it could begin
    seconds: dict[str, float] = {}
    real_decode = named(generate, "_Cache", "_Cache").decode

    def decode(cache: Any, tokens: Any, *positions: Any) -> Any:
        counts["decode steps"] += 1
        counts[f"decode steps, {now['phase']}"] += 1
        if IS_RELEASE_1:  # it kept one graph, for rows and a width in multiples of 32
            shape = (now["phase"], min(-(-len(tokens) // 32) * 32, cache.kv.shape[2]), cache.width)
            counts["graphs"] += shape != now["shape"]
            now["shape"] = shape
        return real_decode(cache, tokens, *positions)

    def record(step: Any, device: Any) -> Any:
        counts["graphs"] += 1
        return step

    def start(code: str) -> None:
        started_at.setdefault(code, counts["decode steps"])

    def run_batch(codes: list[str]) -> list[Any]:
        results = []
        for code in codes:
            start(code)
            began = time.perf_counter()
            results.append(timed_sandbox.run(code))
            seconds[code] = time.perf_counter() - began
        return results

    with Sandbox(timeout=5) as timed_sandbox, Sandbox() as sandbox:
        timed_sandbox.run_batch(["import sympy", "import scipy"])  # warm, as in mid-run
        vars(sandbox).update(start=start, run_batch=run_batch)
        settings, team = load_team(sandbox)
        with (
            patch("generate._Cache.decode", decode),
            patch.multiple(generate, _GRAPH_DEVICES=["cpu"], _record=record, create=True),
        ):
            leaves = scripted_rollout(team, began=lambda phase: now.update(phase=phase))

    free_at = [0.0] * WORKERS
    for code, step in started_at.items():
        heapq.heapreplace(free_at, max(free_at[0], step * SECONDS_A_DECODE_STEP) + seconds[code])
    wait = max(0, max(free_at) - counts["decode steps, first turns"] * SECONDS_A_DECODE_STEP)
    figures: dict[str, float] = dict(counts)
    figures["seconds of programs"] = sum(seconds.values())
    figures["seconds of decoding, modelled"] = counts["decode steps"] * SECONDS_A_DECODE_STEP
    figures["seconds of waiting for the sandbox, modelled"] = wait
    return figures, team, leaves


def scores_over_visible(team: Any, leaves: list[Any]) -> float:
    """Attention scores that the update computes, over those that its masks let through."""
    scores: Counter[str] = Counter()

    def attention(q: Any, k: Any, v: Any, visible: Any) -> Any:
        scores.update(computed=visible.numel(), visible=int(visible.sum()))
        return q

    rows = [leaf.reasoner.ids for leaf in leaves]
    with patch("generate._attention", attention), torch.no_grad():
        for pack in named(generate, "make_packs", "_pack")(rows, team.pack_tokens):
            named(generate, "read_pack", "_read")(team.reasoner.model, pack)
    return scores["computed"] / scores["visible"]


class Operators(TorchDispatchMode):
    counted = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counted += not func.is_view and "unsafe_view" not in str(func)
        return func(*args, **kwargs or {})


def operators_a_layer() -> int:
    """What one more layer adds to one more decode step, under autocast and with CUDA's kernels."""
    as_on_a_gpu: dict[str, Any] = {
        "rms_norm": lambda x, *_: x.clone(),  # one kernel there, and several on a CPU
        "_product": lambda weight, bias: partial(linear, weight=weight, bias=bias),
        "_attention_by_products": named(generate, "_attention", "_attention"),
    }
    added = []
    for layers in (1, 2):
        model = load_team(None, layers)[1].reasoner.model
        for weight in model.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        totals = []
        for tokens in (3, 4):
            with patch.multiple(generate, **as_on_a_gpu, create=True), torch.autocast("cpu"):
                with Operators() as operators:
                    generate.generate(model, [[1, 2], [3]], max_new_tokens=tokens)
                totals.append(operators.counted)
        added.append(totals[1] - totals[0])
    return added[1] - added[0]


def counted() -> dict[str, float]:
    figures, team, leaves = scheduling()
    figures["scores computed over visible"] = scores_over_visible(team, leaves)
    return figures | {"operators a layer": operators_a_layer()}


if __name__ == "__main__":
    print(json.dumps(timings() if ON_GPU else counted()))
