"""Speed and memory beside the usual tools. Run it on a quiet machine.

    python scripts/benchmark.py [sampling] [update] [step] [scaling] [paper]      # default: all

`step` needs `pip install trl`, and `paper` the files that docs/speed.md names, in `--data`. With
no network, `--random-weights` uses the shape of Qwen2.5-Math-1.5B and made-up prompts. Each
measurement is a process of its own, so that its peak memory is its own too.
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

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import data
import grpo
import msarl
from data import Problem
from generate import generate
from msarl_kit import machine, toy
from msarl_kit.display import chunks
from rollout import MATHS, Row, Team, reasoner_prompt, rollout, with_reply

RELEASE_1 = "ee87ecf"
DEVICE = machine.pick_device("auto")
ON_GPU = DEVICE.type == "cuda"
BF16 = machine.has_bf16(DEVICE)
DTYPE = torch.bfloat16 if BF16 else torch.float32
SAMPLING: dict[str, Any] = dict(temperature=0.7, top_p=0.95)
NEW_TOKENS = 192
TRL_ROWS = "32" if ON_GPU else "4"
Figures = dict[str, float]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - start


def typical(work: Callable[[], Any]) -> tuple[Any, float]:
    """One timing on a CPU. On a GPU, the median of three, after a run that loads its kernels."""
    if not ON_GPU:
        return timed(work)
    work()
    timings = [timed(work) for _ in range(3)]
    return sorted(timings, key=lambda pair: pair[1])[1]


def matmul_limit() -> float:
    """FLOP/s of the best of a few large products."""
    size = 8192 if ON_GPU else 2048
    a = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    return 2 * size**3 / min(timed(lambda: a @ a)[1] for _ in range(8))


def forward_flop(model: Any, sequences: list[list[int]], scored: int) -> float:
    """The least matmul work possible: each distinct prefix once, and logits where they are used."""
    nodes: dict[tuple[int, int], int] = {}
    for sequence in sequences:
        parent = -1
        for token in sequence:
            parent = nodes.setdefault((parent, token), len(nodes))
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    return 2.0 * (body * len(nodes) + model.lm_head.weight.numel() * min(scored, len(nodes)))


def save_paper_shape(folder: str) -> None:
    config = transformers.Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151936,
        max_position_embeddings=4096,
        eos_token_id=0,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    spare = range(151665 - len(toy.tokenizer()))  # logits of the real width
    toy.tokenizer([f"<{i}>" for i in spare]).save_pretrained(folder)


def set_up(model: str, questions: int, **more: Any) -> tuple[msarl.Settings, Team, list[Problem]]:
    changes = dict(mode="cot", recompute=False, turn_tokens=NEW_TOKENS, context=1024, m=8, n=1)
    name = "paper" if ON_GPU else "smol"
    settings = msarl.preset(name, model=model, questions=questions, **SAMPLING, **changes | more)
    if Path(model).is_dir():
        texts = [random.Random(i).choices("abc 12", k=60 + i) for i in range(questions)]
        problems = [Problem("".join(text), "0") for text in texts]
    else:
        problems = data.load("gsm8k_test")[:questions]
    return settings, msarl.load_team(settings), problems


def arbitrary_reward(text: object) -> float:
    """Unequal within every group, so that neither side can skip any."""
    return random.Random(str(text)).random()


def sampling(model_name: str, who: str) -> Figures:
    _, team, problems = set_up(model_name, 8)
    model = team.reasoner.model.to(DTYPE)
    prompts = []
    for problem in problems:
        prompts += [reasoner_prompt(team, problem.question).ids] * 8
    ends = sorted(team.reasoner.stop_ids)
    options: dict[str, Any] = dict(
        do_sample=True, top_k=0, repetition_penalty=1.0, max_new_tokens=NEW_TOKENS
    )
    options |= dict(eos_token_id=ends, pad_token_id=ends[0], **SAMPLING)

    def ours() -> list[list[int]]:
        samples = generate(model, prompts, max_new_tokens=NEW_TOKENS, stop_ids=ends, **SAMPLING)
        return [sample.ids for sample in samples]

    def through_its_end(row: list[int]) -> list[int]:
        lengths = [place + 1 for place, token in enumerate(row) if token in ends]
        return row[: min(lengths, default=len(row))]

    def padded() -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=DEVICE)
        cache = {"cache_implementation": "static"} if who == "static" else {}
        rows = model.generate(ids.clamp(0), attention_mask=ids >= 0, **options, **cache)
        return [through_its_end(row) for row in rows[:, width:].tolist()]

    def continuous() -> list[list[int]]:
        config = transformers.GenerationConfig(**options)
        outputs = model.generate_batch(prompts, generation_config=config, progress_bar=False)
        assert len(outputs) == len(prompts), "some requests failed"
        return [output.generated_tokens for output in outputs.values()]

    rows, seconds = typical({"ours": ours, "continuous": continuous}.get(who, padded))
    tokens = sum(map(len, rows))
    flop = forward_flop(model, [prompt + row for prompt, row in zip(prompts, rows)], tokens)
    return dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop)


def sampled_trees(team: Team, problems: list[Problem], m: int, n: int) -> list[Row]:
    """Trees of the model's own text, forked after 64 tokens as if at a call. None is idle."""

    def continued(rows: list[Row], tokens: int) -> list[Row]:
        limits: dict[str, Any] = dict(max_new_tokens=tokens, vocab_size=team.reasoner.vocab_size)
        samples = generate(team.reasoner.model, [row.ids for row in rows], **limits | SAMPLING)
        return [row.sampled(sample) for row, sample in zip(rows, samples)]

    prompts = [reasoner_prompt(team, problem.question) for problem in problems]
    forks = []
    for trajectory in continued(prompts * m, 64):
        forks += [with_reply(team, trajectory, f"The result is {i}") for i in range(n)]
    return [row.with_advantage(arbitrary_reward(row.ids) - 0.5) for row in continued(forks, 32)]


def update(model_name: str, who: str) -> Figures:
    settings, team, problems = set_up(model_name, 2)
    agent = team.reasoner
    rows = sampled_trees(team, problems, m=4, n=4)
    total = sum(len(row.advantages) for row in rows)
    optimiser = msarl.adam(agent, 1e-6)
    for weight in agent.model.parameters():  # a first step allocates Adam's state, as in mid-run
        weight.grad = torch.zeros_like(weight)
    optimiser.step()
    optimiser.zero_grad()

    def pad(lists: list[list[Any]]) -> torch.Tensor:
        tensors = [torch.tensor(values, device=DEVICE) for values in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    def padded() -> None:
        for batch in chunks(rows, int(who)):
            ids, own = pad([row.ids for row in batch]), pad([row.own for row in batch])
            with agent.autocast():  # padding is on the right, so causal attention needs no mask
                logits = agent.model(ids, use_cache=False).logits[:, :-1].float()
            logprobs = (logits / settings.temperature).log_softmax(-1)
            chosen = logprobs.gather(2, ids[:, 1:, None])[..., 0][own[:, 1:]]
            advantages = chosen.new_tensor([a for row in batch for a in row.advantages])
            grpo.clipped_loss(chosen, chosen, advantages, total_tokens=total)[0].backward()
        torch.nn.utils.clip_grad_norm_(agent.model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    def ours() -> None:
        msarl.update(agent, optimiser, rows, settings)

    _, seconds = typical(ours if who == "ours" else padded)
    flop = 3 * forward_flop(agent.model, [row.ids for row in rows], total)
    return dict(seconds=seconds, tokens=total, flop=flop)


def our_step(settings: msarl.Settings, team: Team, problems: list[Problem]) -> Figures:
    optimiser = msarl.adam(team.reasoner, 1e-6)

    def work() -> list[Row]:
        team.seconds.clear()
        leaves = rollout(team, problems, m=settings.m)
        leaves = [replace(leaf, truncated=False) for leaf in leaves]  # the peer rewards those too
        msarl.score(leaves, settings, reward=lambda leaf: arbitrary_reward(leaf.turns))
        rows = [leaf.reasoner for leaf in leaves]
        with team.timing("update"):
            assert msarl.update(team.reasoner, optimiser, rows, settings)["grad_norm"] > 0
        return rows

    rows, seconds = typical(work)
    tokens = sum(len(row.logprobs) for row in rows)
    flop = 4 * forward_flop(team.reasoner.model, [row.ids for row in rows], tokens)
    figures = dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop)
    return figures | {"update_seconds": team.seconds["update"]}


def step(model_name: str, who: str) -> Figures:
    settings, team, problems = set_up(model_name, 4)
    if who == "ours":
        return our_step(settings, team, problems)
    import datasets
    import trl

    sequences: list[list[int]] = []
    lengths: list[int] = []
    marks: list[float] = []

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        starts = [reasoner_prompt(team, chat[1]["content"]).ids for chat in prompts]
        sequences[:] = [start + ids for start, ids in zip(starts, completion_ids)]
        lengths[:] = map(len, completion_ids)
        return [arbitrary_reward(ids) for ids in completion_ids]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    model, tokenizer = team.reasoner.model, team.reasoner.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "left"
    config = trl.GRPOConfig(
        tempfile.mkdtemp(),
        max_steps=4 if ON_GPU else 1,
        learning_rate=1e-6,
        beta=0.0,
        num_generations=8,
        max_completion_length=NEW_TOKENS,
        per_device_train_batch_size=int(who),
        gradient_accumulation_steps=32 // int(who),
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=BF16,
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **SAMPLING,
    )
    system = dict(role="system", content=MATHS.prompt_without_tool)
    chats = [[system, dict(role="user", content=problem.question)] for problem in problems]
    dataset = datasets.Dataset.from_dict({"prompt": chats})
    trainer = trl.GRPOTrainer(
        model, reward, config, dataset, processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    durations = [end - start for start, end in zip(marks[::2], marks[1::2])]
    seconds, tokens = median(durations[-3:]), sum(lengths)
    flop = 4 * forward_flop(model, sequences, tokens)
    return dict(seconds=seconds, tokens=tokens, tokens_a_second=tokens / seconds, flop=flop)


def scaling(model_name: str, who: str) -> Figures:
    return our_step(*set_up(model_name, int(who), turn_tokens=24, cache_tokens=2**12))


SAMPLERS = {
    "ours": "ours",
    "dynamic": "model.generate",
    "static": "model.generate, static cache",
    "continuous": "model.generate_batch",
}
PARTS: dict[str, tuple[Callable[[str, str], Figures], dict[str, str]]] = {
    "sampling": (sampling, SAMPLERS),
    "update": (update, {"ours": "ours", "32": "padded, 32 rows a pass", "4": "padded, 4 a pass"}),
    "step": (step, {"ours": "ours", TRL_ROWS: f"TRL, {TRL_ROWS} rows a pass"}),
    "scaling": (scaling, {"2": "16 rollouts", "20": "160 rollouts"}),
}


def measure(part: str, model_name: str, who: str, limit: str) -> None:
    figures = PARTS[part][0](model_name, who)
    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    figures["peak_GiB"] = (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 2**30
    figures["percent_of_limit"] = 100 * figures.pop("flop") / figures["seconds"] / float(limit)
    print(json.dumps(figures))


def report(label: str, *arguments: object, **environment: str) -> None:
    """Run a script that prints its figures as JSON, and show them."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        print(f"{label}: failed with {done.returncode}: {done.stderr.strip()[-400:]}")
        return
    cells = []
    for key, value in json.loads(done.stdout.splitlines()[-1]).items():
        cells.append(f"{key} {value:.2f}" if value < 100 and value % 1 else f"{key} {value:.0f}")
    print(f"{label}:", "; ".join(cells), flush=True)


def paper(files: Path) -> None:
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", RELEASE_1], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        for lora, weights in ((0, "every weight"), (16, "LoRA")):
            for code, name in ((released, "release 1.0"), (ROOT, "this code")):
                command = (ROOT / "scripts/paper_step.py", code, files, lora)
                report(f"paper, {weights}, {name}, counts", *command, CUDA_VISIBLE_DEVICES="")
                if ON_GPU:
                    report(f"paper, {weights}, {name}, timed", *command)


def main() -> None:
    parser = argparse.ArgumentParser(description="Speed and memory beside the usual tools.")
    parser.add_argument("parts", nargs="*", default=[*PARTS, "paper"])
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--data", type=Path, default=os.environ.get("MSARL_DATA", "."))
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure)
    if unknown := set(args.parts) - {*PARTS, "paper"}:
        parser.error(f"unknown part {unknown.pop()}: choose from {', '.join(PARTS)}, paper")
    if "paper" in args.parts and not (args.data / "lengths.jsonl").exists():
        parser.error(f"paper needs lengths.jsonl in --data {args.data}: see docs/speed.md")

    limit = matmul_limit()
    processor = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{processor}, {DTYPE}, matmul limit {limit / 1e9:.0f} GFLOP/s")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.random_weights and args.parts != ["paper"]:
            save_paper_shape(folder)
        torch.cuda.empty_cache()
        model = folder if args.random_weights else msarl.preset("smol").model
        for part in args.parts:
            if part == "paper":
                paper(args.data)
                continue
            for who, label in PARTS[part][1].items():
                report(f"{part}, {label}", __file__, "--measure", part, model, who, limit)


if __name__ == "__main__":
    main()
