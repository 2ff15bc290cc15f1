"""Speed and memory beside the usual tools. Run it on a quiet machine.

    python scripts/benchmark.py [sampling] [update] [step] [scaling] [paper]      # all five by default

`step` needs `pip install trl`, and `paper` a GPU. With no network, `--random-weights` uses the shape of
Qwen2.5-Math-1.5B and made-up prompts. Each measurement is a process of its own, so that peak memory is its own too.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

import msarl  # noqa: E402
from data import Problem  # noqa: E402
from generate import _Cache, generate  # noqa: E402
from msarl_kit import (
    lessons,  # noqa: E402
    models,  # noqa: E402
)
from rollout import _WITHOUT_CODE, Row, Team, reasoner_prompt, rollout, with_reply  # noqa: E402
from sandbox import Sandbox  # noqa: E402

DEVICE = models.pick_device("auto")
BF16 = models.has_bf16(DEVICE)
DTYPE = torch.bfloat16 if BF16 else torch.float32
SAMPLING: dict[str, Any] = dict(temperature=0.7, top_p=0.95)
NEW_TOKENS = 192
TRL_ROWS = "32" if DEVICE.type == "cuda" else "4"
Figures = dict[str, float]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start, result = time.perf_counter(), work()
    wait()
    return result, time.perf_counter() - start


def typical(work: Callable[[], Any]) -> tuple[Any, float]:
    """One timing on a CPU. On a GPU, the median of three, after a run that loads kernels and compiles."""
    if DEVICE.type != "cuda":
        return timed(work)
    work()
    return sorted((timed(work) for _ in range(3)), key=lambda pair: pair[1])[1]


def matmul_limit() -> float:
    """FLOP/s of the best of a few large products."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    a = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    return 2 * size**3 / min(timed(lambda: a @ a)[1] for _ in range(8))


def forward_flop(model: Any, sequences: list[list[int]], scored: int) -> float:
    """The least matmul work that any method could do: each distinct prefix once, and logits where they are used."""
    nodes: dict[tuple[int, int], int] = {}
    for sequence in sequences:
        parent = -1
        for token in sequence:
            parent = nodes.setdefault((parent, token), len(nodes))
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    return 2.0 * (body * len(nodes) + model.lm_head.weight.numel() * min(scored, len(nodes)))


def save_paper_shape(folder: str) -> None:
    shape = dict(hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12)
    shape |= dict(num_key_value_heads=2, vocab_size=151936, max_position_embeddings=4096, eos_token_id=0)
    config = transformers.AutoConfig.for_model("qwen2", **shape, tie_word_embeddings=True)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # Random weights draw tokens about evenly. One in 400 is a whole program, so that they call the tool.
    spare = range(151665 - len(models._toy_tokenizer()))  # logits of the real width
    tokenizer = models._toy_tokenizer([f"<{i}>" if i % 400 else f"```python\nprint({i} ** 2)\n```" for i in spare])
    tokenizer.save_pretrained(folder)


def set_up(model: str, questions: int, **changes: Any) -> tuple[msarl.Settings, Team, list[Problem]]:
    name = "paper" if DEVICE.type == "cuda" else "smol"
    changes = dict(mode="cot", recompute=False, turn_tokens=NEW_TOKENS, context=1024, m=8, n=1) | changes
    settings = msarl.preset(name, model=model, questions=questions, **SAMPLING, **changes)
    if Path(model).is_dir():
        problems = [Problem("".join(random.Random(i).choices("abc 12", k=60 + i)), "0") for i in range(questions)]
    else:
        problems = lessons.load("gsm8k_test")[:questions]
    return settings, models.load_team(settings, Sandbox()), problems


def arbitrary_reward(text: object) -> float:
    """Unequal within every group, so that neither side can skip any."""
    return random.Random(str(text)).random()


def sampling(model_name: str, who: str) -> Figures:
    _, team, problems = set_up(model_name, 8)
    agent, model = team.reasoner, team.reasoner.model.to(DTYPE)
    prompts = [reasoner_prompt(team, problem.question).ids for problem in problems for _ in range(8)]
    ends, width = sorted(agent._stop_ids), max(map(len, prompts))

    def ours(tokens: int) -> list[list[int]]:
        return [sample.ids for sample in generate(model, prompts, max_new_tokens=tokens, stop_ids=ends, **SAMPLING)]

    def theirs(tokens: int) -> list[list[int]]:
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
        options = dict(do_sample=True, top_k=0, repetition_penalty=1.0, eos_token_id=ends, pad_token_id=ends[0])
        options |= {"cache_implementation": who} if who == "static" else {}
        rows = model.generate(ids.clamp(0), attention_mask=ids >= 0, max_new_tokens=tokens, **SAMPLING, **options)
        rows = rows[:, width:].tolist()
        return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), tokens)] for row in rows]

    if who == "eager":
        _Cache.replay = _Cache.decode  # type: ignore[method-assign]
    work = ours if who in ("ours", "eager") else theirs
    rows, seconds = typical(lambda: work(NEW_TOKENS))
    tokens = sum(map(len, rows))
    flop = forward_flop(model, [prompt + row for prompt, row in zip(prompts, rows)], tokens)
    return dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop)


def sampled_trees(team: Team, problems: list[Problem], m: int, n: int) -> list[Row]:
    """Trees of the model's own text, forked after 64 tokens as if at a call. Every token has an advantage."""
    rows = [reasoner_prompt(team, problem.question) for problem in problems]
    for copies, tokens in ((m, 64), (n, 32)):
        rows = [row for row in rows for _ in range(copies)]
        if tokens == 32:
            rows = [with_reply(team.reasoner, row, f"The result is {i}") for i, row in enumerate(rows)]
        limits: dict[str, Any] = dict(max_new_tokens=tokens, vocab_size=team.reasoner.vocab_size)
        samples = generate(team.reasoner.model, [row.ids for row in rows], **limits | SAMPLING)
        rows = [row.sampled(sample) for row, sample in zip(rows, samples)]
    return [replace(row, advantages=[arbitrary_reward(row.ids) - 0.5] * sum(row.own)) for row in rows]


def update(model_name: str, who: str) -> Figures:
    settings, team, problems = set_up(model_name, 2)
    agent, rows = team.reasoner, sampled_trees(team, problems, m=4, n=4)
    optimiser, total = msarl._adam(agent, 1e-6), sum(len(row.advantages) for row in rows)
    for weight in agent.model.parameters():  # a first step allocates Adam's state, as in mid-run
        weight.grad = torch.zeros_like(weight)
    optimiser.step()
    optimiser.zero_grad()

    def padded(size: int) -> None:
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            width = max(len(row.ids) for row in batch)
            ids = torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in batch], device=DEVICE)
            own = torch.tensor([row.own + [False] * (width - len(row.own)) for row in batch], device=DEVICE)
            with agent.autocast():  # padding is on the right, so plain causal attention needs no mask
                logits = agent.model(ids, use_cache=False).logits[:, :-1].float() / settings.temperature
            logprobs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0][own[:, 1:]]
            advantages = logprobs.new_tensor([a for row in batch for a in row.advantages])
            msarl.grpo.clipped_loss(logprobs, logprobs, advantages, total_tokens=total)[0].backward()
        torch.nn.utils.clip_grad_norm_(agent.model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    _, seconds = typical(lambda: msarl.update(agent, optimiser, rows, settings) if who == "ours" else padded(int(who)))
    return dict(seconds=seconds, tokens=total, flop=3 * forward_flop(agent.model, [row.ids for row in rows], total))


def our_step(settings: msarl.Settings, team: Team, problems: list[Problem], measured: Any = typical) -> Figures:
    optimisers = {name: msarl._adam(agent, 1e-6) for name, agent in team.agents().items()}

    def work() -> tuple[list[Row], Figures]:
        team.seconds.clear()
        leaves = rollout(team, problems, m=settings.m, n=settings.n)
        rewarded = [replace(leaf, truncated=False) for leaf in leaves]  # the peer, too, rewards cut-off text
        msarl.score(rewarded, settings, {}, lambda leaf: arbitrary_reward(leaf.turns))
        rows = {"reasoner": [x.reasoner for x in rewarded], "helper": [row for x in rewarded for row in x.helper]}
        with team.timing("update"):
            for name, agent in team.agents().items():
                assert msarl.update(agent, optimisers[name], rows[name], settings)["grad_norm"] > 0
        return rows["reasoner"] + rows["helper"], {f"{phase}seconds": s for phase, s in team.seconds.items()}

    (rows, phases), seconds = measured(work)
    tokens = sum(len(row.logprobs) for row in rows)
    flop = 4 * forward_flop(team.reasoner.model, [row.ids for row in rows], tokens)
    return dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop) | phases


def step(model_name: str, who: str) -> Figures:
    settings, team, problems = set_up(model_name, 4)
    if who == "ours":
        return our_step(settings, team, problems)
    import datasets
    import trl

    chats = [[dict(role="system", content=_WITHOUT_CODE), dict(role="user", content=p.question)] for p in problems]
    sequences: list[list[int]] = []
    lengths: list[int] = []

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        starts = [reasoner_prompt(team, chat[1]["content"]).ids for chat in prompts]
        sequences[:], lengths[:] = [a + b for a, b in zip(starts, completion_ids)], map(len, completion_ids)
        return [arbitrary_reward(ids) for ids in completion_ids]

    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    tokenizer, rows_a_pass = team.reasoner.tokenizer, int(who)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "left"
    config = trl.GRPOConfig(
        tempfile.mkdtemp(), max_steps=4 if DEVICE.type == "cuda" else 1, learning_rate=1e-6, beta=0.0, **SAMPLING,
        num_generations=8, max_completion_length=NEW_TOKENS, per_device_train_batch_size=rows_a_pass,
        gradient_accumulation_steps=32 // rows_a_pass, gradient_checkpointing=False, optim="adamw_torch_fused",
        bf16=BF16, use_cpu=DEVICE.type == "cpu", save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    model, dataset = team.reasoner.model, datasets.Dataset.from_dict({"prompt": chats})
    trl.GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer, callbacks=[Clock()]).train()
    seconds, tokens = median([end - start for start, end in zip(marks[::2], marks[1::2])][-3:]), sum(lengths)
    flop = 4 * forward_flop(model, sequences, tokens)
    return dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop)


def scaling(model_name: str, who: str) -> Figures:
    return our_step(*set_up(model_name, int(who), turn_tokens=24, cache_tokens=2**12))


def paper(model_name: str, who: str) -> Figures:
    """A step of the `paper` preset, held to the memory of the smallest card on which `run.sh` would choose it."""
    allowed = (20 if who == "lora" else 74) * models.GIB  # a GiB less, for CUDA itself
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / models.memory_of(DEVICE)))
    size = dict(mode="msarl", m=8, n=4, turn_tokens=1024, context=4096, recompute=True)
    memory = dict(lora=16, cache_tokens=2**18) if who == "lora" else {}
    settings, team, problems = set_up(model_name, 16, **size, **memory)
    for agent in team.agents().values():
        agent._stop_ids |= set(range(0, agent.vocab_size, 800))  # turns average 267 tokens, and 2 in 3 call

    def second_step(work: Callable[[], Any]) -> tuple[Any, float]:
        team.turn_tokens = 32  # a short first step loads kernels and allocates Adam's state
        work()
        team.turn_tokens = settings.turn_tokens
        return timed(work)

    return our_step(settings, team, problems, second_step)


PARTS: dict[str, tuple[Callable[[str, str], Figures], dict[str, str]]] = {
    "sampling": (sampling, {"ours": "ours", "dynamic": "model.generate", "static": "model.generate, static cache"}),
    "update": (update, {"ours": "ours", "32": "padded, 32 rows a pass", "4": "padded, 4 rows a pass"}),
    "step": (step, {"ours": "ours", TRL_ROWS: f"TRL, {TRL_ROWS} rows a pass"}),
    "scaling": (scaling, {"2": "16 rollouts", "20": "160 rollouts"}),
    "paper": (paper, {"lora": "LoRA 16", "full": "every weight"} if DEVICE.type == "cuda" else {}),
}
if DEVICE.type == "cuda":
    PARTS["sampling"][1]["eager"] = "ours, without the CUDA graph"


def measure(part: str, model_name: str, who: str) -> None:
    figures = PARTS[part][0](model_name, who)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    print(json.dumps(figures | {"peak_GiB": peak / 2**30}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}: choose from {', '.join(PARTS)}")

    limit, card = matmul_limit(), torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{card}, {torch.get_num_threads()} threads, {DTYPE}, matmul limit {limit / 1e9:.0f} GFLOP/s")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            made_up = args.random_weights or (part == "paper" and DEVICE.type == "cuda")
            if made_up and not os.listdir(folder):
                save_paper_shape(folder)
                torch.cuda.empty_cache()
            for who, label in PARTS[part][1].items():
                model = folder if made_up else msarl.preset("smol").model
                command = [sys.executable, __file__, "--measure", part, model, who]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    print(f"{part}, {label}: failed with {done.returncode}: {done.stderr.strip()[-400:]}")
                    continue
                figures = json.loads(done.stdout.splitlines()[-1])
                figures["percent_of_limit"] = 100 * figures.pop("flop") / figures["seconds"] / limit
                cells = [f"{key} {value:.{2 if value < 100 else 0}f}" for key, value in figures.items()]
                print(f"{part}, {label}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
