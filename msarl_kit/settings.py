"""What a run can be told. Each setting is written down once, with its help and its range."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args


def _setting(default: Any, help: str, *, zero: bool = False, free: bool = False) -> Any:
    """A number must be above 0, unless `zero`. A continued run may change what is `free`."""
    return field(default=default, metadata={"help": help, "zero": zero, "free": free})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is also a flag. The defaults are the `paper` preset."""

    # Who learns, and from what. A file may move: a run knows its problems by their contents.
    model: str = _setting(
        "Qwen/Qwen2.5-Math-1.5B-Instruct", "the Reasoner: a Hub name, a folder, or 'toy'"
    )
    helper: str = _setting("", "the Helper's model, if it is another")
    shared: bool = _setting(False, "one model plays both the Reasoner and the Helper")
    mode: Literal["msarl", "tool", "cot"] = _setting(
        "msarl", "two agents; one that reads raw output; no tool"
    )
    train_data: str = _setting("math_train", "a data set's name, or a problem file", free=True)
    eval_data: str = _setting("math500", "held-out problems, answered greedily", free=True)
    eval_size: int = _setting(1000, "evaluate on a fixed sample of at most this many")
    seed: int = _setting(0, "of the weights, the data order and the sampling", zero=True)
    # The tree
    questions: int = _setting(16, "questions a step")
    m: int = _setting(8, "trajectories a question")
    n: int = _setting(4, "interpretations of a trajectory's first output")
    max_calls: int = _setting(1, "C, the cap on a trajectory's tool calls")
    temperature: float = _setting(0.7, "of both the sampler and the loss")
    top_p: float = _setting(0.95, "shapes what is drawn, but not the log-probs")
    turn_tokens: int = _setting(2048, "longest Reasoner turn")
    helper_tokens: int = _setting(96, "longest interpretation")
    context: int = _setting(4096, "longest row: prompt, own and given tokens")
    thinking: bool = _setting(False, "turn on Qwen3's thinking")
    timeout: float = _setting(5.0, "CPU seconds that a program may use")
    # Rewards and advantages
    otc: Literal["off", "group", "cosine"] = _setting(
        "off", "scale the reward down for needless calls"
    )
    otc_c: float = _setting(3.0, "OTC's c: the larger, the cheaper a call")
    freeze_helper: bool = _setting(False, "the Helper takes no RL step")
    flat_advantage: bool = _setting(False, "judge the Helper among all leaves, not its n siblings")
    divide_by_std: bool = _setting(True, "divide advantages by their spread; Dr. GRPO does not")
    # The update
    steps: int = _setting(200, "RL steps", zero=True, free=True)
    lr: float = _setting(1e-6, "the Reasoner's learning rate", zero=True)
    helper_lr: float = _setting(1e-6, "the Helper's learning rate", zero=True)
    clip: float = _setting(0.2, "how far the ratio may go from 1")
    clip_high: float = _setting(0.0, "how far it may go above 1; 0 for --clip", zero=True)
    updates: int = _setting(1, "optimiser steps on each batch; the clip acts from the second")
    lora: int = _setting(0, "train adapters of this rank; 0 trains every weight", zero=True)
    # The supervised warm start
    warm_data: str = _setting(
        "", "problems with transcripts; without them, the Helper imitates the lone Reasoner"
    )
    warm_steps: int = _setting(0, "the Reasoner's supervised steps", zero=True)
    helper_warm_steps: int = _setting(30, "the Helper's supervised steps", zero=True)
    warm_batch: int = _setting(16, "examples a supervised step")
    warm_lr: float = _setting(1e-5, "peak supervised learning rate")
    # The machine. These are free, or a run that met an out-of-memory error could not go on.
    device: str = _setting("auto", "cpu, cuda, or auto", free=True)
    bf16: bool = _setting(True, "compute in bfloat16 if the hardware has it")
    fast: bool = _setting(
        True, "use our sampler and packed update; --no-fast uses the model's own forward", free=True
    )
    cache_tokens: int = _setting(2**19, "KV cache size: prompts wait for room in it", free=True)
    pack_tokens: int = _setting(4096, "tokens a forward pass, or micro-batch", free=True)
    recompute: bool = _setting(True, "save memory: recompute layers in backward", free=True)
    eval_every: int = _setting(50, "steps between evaluations; 0: first and last only", zero=True)
    save_every: int = _setting(
        20, "steps between checkpoints; 0: first and last only", zero=True, free=True
    )
    tensorboard: bool = _setting(False, "also log to event files in the run folder", free=True)


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "smol": dict(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        train_data="svamp_train", eval_data="svamp_test",
        questions=8, m=8, n=2,
        turn_tokens=256, helper_tokens=32, context=768, timeout=2.0,
        steps=20, lr=3e-5, helper_lr=3e-5,
        warm_data="tora_gsm8k", warm_steps=40, helper_warm_steps=10, warm_batch=8, warm_lr=2e-4,
        cache_tokens=2**15, pack_tokens=2048, recompute=False, eval_every=0, save_every=10,
    ),
    "tiny": dict(
        model="toy", train_data="toy_train", eval_data="toy_test",
        questions=16, m=4, n=4, temperature=1.0, top_p=1.0,
        turn_tokens=40, helper_tokens=20, context=256, timeout=2.0,
        steps=60, lr=4e-4, helper_lr=4e-4,
        warm_data="toy_train", warm_steps=1000, helper_warm_steps=1000, warm_batch=8, warm_lr=6e-3,
        bf16=False, cache_tokens=2**16, pack_tokens=200, recompute=False,
        eval_every=20, save_every=50,
    ),
}
# fmt: on


def preset(name: str, **changes: Any) -> Settings:
    """The settings of `tiny`, `smol` or `paper`, with some fields changed."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}: choose from {', '.join(PRESETS)}")
    settings = Settings(**PRESETS[name])
    if changes.get("lora"):  # adapters start at zero, and need a larger rate
        for key in ("lr", "helper_lr", "warm_lr"):
            rate = getattr(settings, key)
            changes.setdefault(key, max(rate, min(20 * rate, 1e-3)))
    if changes.get("mode", "msarl") != "msarl" and settings.warm_steps:
        # A lone agent gets as many supervised steps as two have between them.
        changes.setdefault("warm_steps", settings.warm_steps + settings.helper_warm_steps)
    return replace(settings, **changes)


def tree_shape(settings: Settings) -> tuple[int, int]:
    """With one agent nothing forks, so as many leaves are independent rollouts: plain GRPO."""
    if settings.mode == "msarl":
        return settings.m, settings.n
    return settings.m * settings.n, 1


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(settings: Settings, training: bool = True) -> None:
    """Refuse a value that makes no sense, by the name of its flag."""
    for setting in fields(settings):
        name, value = flag(setting.name), getattr(settings, setting.name)
        choices = get_args(setting.type)
        if choices and value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        may_be_greedy = setting.name == "temperature" and not training
        may_be_zero = setting.metadata["zero"] or may_be_greedy
        is_number = setting.type in (int, float)
        if is_number and not (0 < value < math.inf or (may_be_zero and value == 0)):
            least = "0 or more" if may_be_zero else "more than 0"
            raise ValueError(f"{name} must be {least}, not {value}")
    if settings.top_p > 1:
        raise ValueError(f"--top-p must be at most 1, not {settings.top_p}")
    if settings.timeout > 1e9:
        raise ValueError(f"--timeout is in seconds, and {settings.timeout:g} is over thirty years")
    if settings.helper and settings.mode != "msarl":
        raise ValueError(f"--helper names a Helper, and --mode {settings.mode} has none")
    if training:
        _check_learning(settings)


def _check_learning(settings: Settings) -> None:
    if settings.otc != "off" and settings.mode == "cot":
        raise ValueError("--otc prices tool calls, and --mode cot makes none")
    for name in ("freeze_helper", "flat_advantage"):
        if getattr(settings, name) and settings.mode != "msarl":
            raise ValueError(f"{flag(name)} needs a Helper, and --mode {settings.mode} has none")
    if settings.m * settings.n < 2:
        raise ValueError("--m times --n must be at least 2: GRPO compares a question's leaves")
    needs_siblings = not (settings.freeze_helper or settings.flat_advantage)
    if settings.mode == "msarl" and settings.n < 2 and needs_siblings:
        raise ValueError(
            "with --n 1 the Helper has no sibling to learn from: raise --n, or add --freeze-helper"
        )
    if settings.warm_steps and not settings.warm_data:
        raise ValueError(
            "--warm-steps needs --warm-data, a set with transcripts such as tora_gsm8k"
        )
