"""The training loop: problems -> rollout trees -> rewards -> advantages -> one update for each agent.

    python msarl.py train --preset tiny --out runs/tiny        # or, from Python:
    train(preset("tiny", steps=20), "runs/tiny")

Read `train` first, then `_score` and `_update`. Every baseline is this loop with one thing switched off.
The modules whose names start with an underscore do the side jobs; the method does not depend on how.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

import _lessons
import _models
import _report
import _runs
import grpo
from data import Problem
from generate import Pack, make_packs, read_pack
from rollout import Agent, Leaf, Row, Team, rollout
from sandbox import Sandbox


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
_PRESETS: dict[str, dict[str, Any]] = {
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
    if name not in _PRESETS:
        raise ValueError(f"unknown preset {name!r}: choose from {', '.join(_PRESETS)}")
    settings = Settings(**_PRESETS[name])
    if changes.get("lora"):  # adapters start at zero, and need a larger rate
        rates = {key: getattr(settings, key) for key in ("lr", "helper_lr", "warm_lr")}
        changes = {key: max(rate, min(20 * rate, 1e-3)) for key, rate in rates.items()} | changes
    return replace(settings, **changes)


def train(settings: Settings, out: str | Path, *, reward: Callable[[Leaf], float] | None = None) -> None:
    """Train into the folder `out`, or continue the run that is there. `reward` replaces the 0/1 for a right answer."""
    with _runs.Run(out, settings, reward) as run, Sandbox(timeout=settings.timeout) as sandbox:
        problems, held_out = _lessons.problems(settings)
        team = _models.load_team(settings, sandbox)
        problems = _lessons.that_fit(team, problems)
        rates = {"reasoner": settings.lr, "helper": settings.helper_lr}
        optimisers = {name: _adam(agent, rates[name]) for name, agent in team._agents().items()}

        def trees(batch: list[Problem], fewest_calls: dict[str, int]) -> list[Leaf]:
            m, n = _tree_shape(settings)
            leaves = rollout(team, batch, m=m, n=n)
            _score(leaves, settings, fewest_calls, reward)
            return leaves

        if not run.restore(team, optimisers, problems + held_out):
            _warm_start(team, settings, problems)
            _report.check_in(run, team, held_out, trees)
            run.save(team, optimisers)

        for step in run.steps():
            torch.manual_seed(_runs.seed(settings.seed, step))  # so a resumed run draws the same tokens
            leaves = trees(_batch(problems, settings, step), run.fewest_calls)

            with team._timing("update"):
                rows = [leaf.reasoner for leaf in leaves]
                health = {"reasoner": _update(team.reasoner, optimisers["reasoner"], rows, settings)}
                if team.helper and not settings.freeze_helper:
                    rows = [row for leaf in leaves for row in leaf.helper]
                    health["helper"] = _update(team.helper, optimisers["helper"], rows, settings)

            _report.log_step(run, team, leaves, health, *_tree_shape(settings))
            if run.due(settings.eval_every):
                _report.check_in(run, team, held_out, trees)
            if run.due(settings.save_every):
                run.save(team, optimisers)
        _report.finish(run, team, held_out, trees)


def _tree_shape(settings: Settings) -> tuple[int, int]:
    """With one agent nothing forks, so the same number of leaves are independent rollouts: plain GRPO."""
    return (settings.m, settings.n) if settings.mode == "msarl" else (settings.m * settings.n, 1)


def _batch(problems: list[Problem], settings: Settings, step: int) -> list[Problem]:
    """The questions of a step. Each epoch has its own shuffle, so the order follows from the seed and the step."""
    first_epoch, start = divmod((step - 1) * settings.questions, len(problems))
    epochs = (random.Random(f"{settings.seed} {e}").sample(problems, len(problems)) for e in count(first_epoch))
    return list(islice((problem for epoch in epochs for problem in epoch), start, start + settings.questions))


def _score(
    leaves: list[Leaf], settings: Settings, fewest_calls: dict[str, int], reward: Callable[[Leaf], float] | None
) -> None:
    """Give every leaf its reward, and every sampled token its advantage."""
    for leaf in leaves:
        leaf.reward = 0.0 if leaf.truncated else float(reward(leaf) if reward else leaf.correct)
        if settings.otc == "group" and leaf.correct:  # OTC's k*: kept across epochs, and updated before it is used
            question = leaf.problem.question
            fewest_calls[question] = min(leaf.calls, fewest_calls.get(question, leaf.calls))
    if settings.otc != "off":
        for leaf in leaves:
            leaf.reward *= grpo.otc_factor(leaf.calls, fewest_calls.get(leaf.problem.question), settings.otc_c)

    m, n = _tree_shape(settings)
    rewards = torch.tensor([leaf.reward for leaf in leaves], dtype=torch.float64, device="cpu").view(-1, m, n)
    if not rewards.isfinite().all():
        raise ValueError("the reward function returned NaN or infinity")
    before_fork, after_fork = grpo.reasoner_advantages(rewards)  # [questions, m], [questions, m, n]
    helper = after_fork if settings.flat_advantage else grpo.helper_advantages(rewards)  # [questions, m, n]

    by_leaf = (before_fork.repeat_interleave(n).tolist(), after_fork.flatten().tolist(), helper.flatten().tolist())
    for leaf, before, after, interpretation in zip(leaves, *by_leaf):
        later = sum(leaf.reasoner.own) - leaf.before_fork
        leaf.reasoner = replace(leaf.reasoner, advantages=[before] * leaf.before_fork + [after] * later)
        leaf.helper = tuple(replace(row, advantages=[interpretation] * sum(row.own)) for row in leaf.helper)


def _update(agent: Agent, optimiser: torch.optim.Optimizer, rows: list[Row], settings: Settings) -> dict[str, float]:
    """Clipped policy-gradient steps on one agent's own tokens, one row a leaf. Returns health figures."""
    total_tokens = sum(len(row.advantages) for row in rows)
    rows = [row for row in rows if any(row.advantages)]  # the others count in the divisor, but have no gradient
    # Tokens that rows share are computed once. Given tokens after a row's last own one predict nothing.
    packs = make_packs([row.ids[: len(row.own) - row.own[::-1].index(True)] for row in rows], settings.pack_tokens)
    old_logprobs: dict[int, torch.Tensor] = {}
    health = torch.zeros(3, device=agent.model.device)
    grad_norm, skipped = 0.0, 0

    for _ in range(settings.updates if rows else 0):
        for number, pack in enumerate(packs):
            logprobs = _logprobs(agent, pack, rows, settings)  # [own tokens]
            advantages = logprobs.new_tensor([a for i in pack.paths for a in rows[i].advantages])
            sampler = logprobs.new_tensor([p for i in pack.paths for p in rows[i].logprobs])
            old = old_logprobs.setdefault(number, logprobs.detach())  # our own, from before the first update
            loss, clipped = grpo.clipped_loss(logprobs, old, advantages, total_tokens=total_tokens, clip=settings.clip)
            loss.backward()
            health += torch.stack([loss.detach(), clipped, (old - sampler).abs().sum()])

        norm = torch.nn.utils.clip_grad_norm_(agent.model.parameters(), max_norm=1.0)
        if norm.isfinite():
            optimiser.step()
            grad_norm = norm.item()
        else:  # one NaN would ruin the weights and Adam's state for good
            skipped += 1
        optimiser.zero_grad()

    scored = max(1, sum(len(row.advantages) for row in rows))
    mean_loss, clips, gap = (health.nan_to_num() / settings.updates).tolist()
    return dict(
        loss=mean_loss, clip_share=clips / scored, sampler_gap=gap / scored, grad_norm=grad_norm, skipped=skipped
    )


def _logprobs(agent: Agent, pack: Pack, rows: list[Row], settings: Settings) -> torch.Tensor:
    """The log-prob of each own token of the pack's rows, row after row, as if no row shared anything."""
    # A token is predicted from the state of the token before it on its path.
    pairs = [(path[t - 1], path[t]) for i, path in pack.paths.items() for t in range(len(path)) if rows[i].own[t]]
    distinct = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}  # each is scored once
    device = agent.model.device
    states, targets = torch.tensor([(before, pack.ids[node]) for before, node in distinct], device=device).T
    with agent._autocast():
        hidden = read_pack(agent.model, pack, recompute=settings.recompute).index_select(0, states)
        logprobs = grpo.token_logprobs(
            agent.model.lm_head, hidden, targets, temperature=settings.temperature, vocab_size=agent._vocab_size
        )
    # A shared token is repeated here, so it weighs as many leaves as lie below it.
    # (index_select, because the backward pass of x[index] adds in no fixed order, and a resumed run would drift.)
    return logprobs.index_select(0, torch.tensor([distinct[pair] for pair in pairs], device=device))


def _warm_start(team: Team, settings: Settings, problems: list[Problem]) -> None:
    """Imitation is the same update with an advantage of 1 on every token: its gradient is cross-entropy's."""
    imitation = replace(settings, temperature=1.0, updates=1)
    for name, agent in team._agents().items():
        torch.manual_seed(_runs.seed(settings.seed, name))
        steps = settings.warm_steps if name == "reasoner" else settings.helper_warm_steps
        examples = _lessons.examples(team, agent, settings, problems)
        optimiser = _adam(agent, settings.warm_lr)
        for step in _runs.progress(range(steps), f"warm start, {name}", disable=not steps):
            rise, fall = (step + 1) / (0.05 * steps), (steps - step) / (0.5 * steps)
            optimiser.param_groups[0]["lr"] = settings.warm_lr * min(rise, 1, fall)
            rows = [replace(row, advantages=[1.0] * sum(row.own)) for row in islice(examples, settings.warm_batch)]
            _update(agent, optimiser, rows, imitation)


def _adam(agent: Agent, lr: float) -> torch.optim.Optimizer:
    weights = [weight for weight in agent.model.parameters() if weight.requires_grad]  # fp32: bf16 would swallow 1e-6
    return torch.optim.AdamW(weights, lr=lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True)


if __name__ == "__main__":
    from _cli import main

    main()
