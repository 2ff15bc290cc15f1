"""What a run can be told."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is also a flag. The defaults are the `paper` preset."""

    # Who learns, and from what
    model: Annotated[str, "the Reasoner: a Hub name, a folder, or 'toy'"] = "Qwen/Qwen2.5-Math-1.5B-Instruct"
    helper: Annotated[str, "the Helper's model, if it is another"] = ""
    mode: Annotated[Literal["msarl", "tool", "cot"], "two agents; one that reads raw output; no tool"] = "msarl"
    train_data: Annotated[str, "a data set's name, or a problem file"] = "math_train"
    eval_data: Annotated[str, "held-out problems, answered greedily"] = "math500"
    eval_size: Annotated[int, "evaluate on a fixed sample of at most this many"] = 1000
    seed: Annotated[int, "of the weights, the data order and the sampling"] = 0
    # The tree
    questions: Annotated[int, "questions a step"] = 16
    m: Annotated[int, "trajectories a question"] = 8
    n: Annotated[int, "interpretations of a trajectory's first output"] = 4
    max_calls: Annotated[int, "C, the cap on a trajectory's tool calls"] = 1
    temperature: Annotated[float, "of both the sampler and the loss"] = 0.7
    top_p: Annotated[float, "shapes what is drawn, but not the log-probs"] = 0.95
    turn_tokens: Annotated[int, "longest Reasoner turn"] = 1024
    helper_tokens: Annotated[int, "longest interpretation"] = 96
    context: Annotated[int, "longest row: prompt, own and given tokens"] = 4096
    thinking: Annotated[bool, "turn on Qwen3's thinking"] = False
    timeout: Annotated[float, "seconds a program may run"] = 2.0
    # Rewards and advantages
    otc: Annotated[Literal["off", "group", "cosine"], "scale the reward down for needless calls"] = "off"
    otc_c: Annotated[float, "OTC's c: the larger, the cheaper a call"] = 3.0
    freeze_helper: Annotated[bool, "the Helper takes no RL step"] = False
    flat_advantage: Annotated[bool, "judge the Helper among all m * n leaves, not its n siblings"] = False
    # The update
    steps: Annotated[int, "RL steps"] = 200
    lr: Annotated[float, "the Reasoner's learning rate"] = 1e-6
    helper_lr: Annotated[float, "the Helper's learning rate"] = 1e-6
    clip: Annotated[float, "how far the ratio may go from 1"] = 0.2
    updates: Annotated[int, "optimiser steps on each batch; the clip acts from the second"] = 1
    lora: Annotated[int, "train adapters of this rank on a frozen base; 0 trains every weight"] = 0
    # The supervised warm start
    warm_data: Annotated[str, "problems with worked steps; without them, the Helper restates real outputs"] = ""
    warm_steps: Annotated[int, "the Reasoner's supervised steps"] = 0
    helper_warm_steps: Annotated[int, "the Helper's supervised steps"] = 30
    warm_batch: Annotated[int, "examples a supervised step"] = 16
    warm_lr: Annotated[float, "peak supervised learning rate"] = 1e-5
    # The machine
    device: Annotated[str, "cpu, cuda, or auto"] = "auto"
    bf16: Annotated[bool, "compute in bfloat16 if the hardware has it"] = True
    cache_tokens: Annotated[int, "KV cache size: generation goes in waves under it"] = 2**19
    pack_tokens: Annotated[int, "tokens a forward pass: the update goes in micro-batches under it"] = 4096
    recompute: Annotated[bool, "save memory by recomputing each layer in the backward pass"] = True
    eval_every: Annotated[int, "steps between evaluations; 0 for the first and last only"] = 50
    save_every: Annotated[int, "steps between checkpoints; 0 for the first and last only"] = 20


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "smol": dict(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", train_data="svamp_train", eval_data="svamp_test",
        questions=8, m=8, n=2, temperature=1.0, top_p=1.0, turn_tokens=64, helper_tokens=24, context=512,
        steps=20, lr=3e-5, helper_lr=3e-5,
        warm_data="gsm8k_train", warm_steps=40, helper_warm_steps=10, warm_batch=8, warm_lr=2e-4,
        cache_tokens=2**15, pack_tokens=512, recompute=False, eval_every=0, save_every=10,
    ),
    "tiny": dict(
        model="toy", train_data="toy_train", eval_data="toy_test",
        questions=16, m=4, n=4, temperature=1.0, top_p=1.0, turn_tokens=40, helper_tokens=20, context=256,
        steps=60, lr=4e-4, helper_lr=4e-4,
        warm_data="toy_train", warm_steps=1000, helper_warm_steps=1000, warm_batch=8, warm_lr=6e-3,
        bf16=False, cache_tokens=2**16, pack_tokens=200, recompute=False, eval_every=20, save_every=50,
    ),
}
# fmt: on


def preset(name: str, **changes: Any) -> Settings:
    """The settings of `tiny`, `smol` or `paper`, with some fields changed."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}: choose from {', '.join(PRESETS)}")
    settings = Settings(**PRESETS[name])
    if changes.get("lora"):  # adapters start at zero, and need a larger rate
        rates = {key: getattr(settings, key) for key in ("lr", "helper_lr", "warm_lr")}
        changes = {key: max(rate, min(20 * rate, 1e-3)) for key, rate in rates.items()} | changes
    return replace(settings, **changes)
