"""The training loop: problems -> rollout trees -> rewards -> advantages -> one update for each agent.

    python msarl.py train --preset tiny --out runs/tiny        # or, from Python:
    train(preset("tiny", steps=20), "runs/tiny")

Read `train` first, then `score` and `update`. Every baseline is this loop with one thing switched off.
The modules whose names start with an underscore do the side jobs; the method does not depend on how.
"""

import random
from collections.abc import Callable
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import torch

import grpo
from data import Problem
from generate import Pack, make_packs, read_pack
from msarl_kit import cli, lessons, models, report, runs
from msarl_kit.settings import Settings, preset
from rollout import Agent, Leaf, Row, Team, rollout
from sandbox import Sandbox

__all__ = ["Settings", "preset", "score", "train", "update"]


def train(settings: Settings, out: str | Path, *, reward: Callable[[Leaf], float] | None = None) -> None:
    """Train into the folder `out`, or continue the run that is there. `reward` replaces the 0/1 for a right answer."""
    with runs.Run(out, settings, reward) as run, Sandbox(timeout=settings.timeout) as sandbox:
        problems, held_out = lessons.problems(settings)
        team = models.load_team(settings, sandbox)
        problems = lessons.that_fit(team, problems)
        rates = {"reasoner": settings.lr, "helper": settings.helper_lr}
        optimisers = {name: _adam(agent, rates[name]) for name, agent in team.agents().items()}

        def trees(batch: list[Problem], fewest_calls: dict[str, int]) -> list[Leaf]:
            m, n = _tree_shape(settings)
            leaves = rollout(team, batch, m=m, n=n)
            score(leaves, settings, fewest_calls, reward)
            return leaves

        if not run.restore(team, optimisers, problems + held_out):
            _warm_start(team, settings, problems)
            report.check_in(run, team, held_out, trees)
            run.save(team, optimisers)

        for step in run.steps():
            torch.manual_seed(runs.seed(settings.seed, step))  # so a resumed run draws the same tokens
            leaves = trees(_batch(problems, settings, step), run.fewest_calls)

            with team.timing("update"):
                rows = [leaf.reasoner for leaf in leaves]
                health = {"reasoner": update(team.reasoner, optimisers["reasoner"], rows, settings)}
                if team.helper and not settings.freeze_helper:
                    rows = [row for leaf in leaves for row in leaf.helper]
                    health["helper"] = update(team.helper, optimisers["helper"], rows, settings)

            report.log_step(run, team, leaves, health, *_tree_shape(settings))
            if run.due(settings.eval_every):
                report.check_in(run, team, held_out, trees)
            if run.due(settings.save_every):
                run.save(team, optimisers)
        report.finish(run, team, held_out, trees)


def _tree_shape(settings: Settings) -> tuple[int, int]:
    """With one agent nothing forks, so the same number of leaves are independent rollouts: plain GRPO."""
    return (settings.m, settings.n) if settings.mode == "msarl" else (settings.m * settings.n, 1)


def _batch(problems: list[Problem], settings: Settings, step: int) -> list[Problem]:
    """The questions of a step. Each epoch has its own shuffle, so the order follows from the seed and the step."""
    first_epoch, start = divmod((step - 1) * settings.questions, len(problems))
    epochs = (random.Random(f"{settings.seed} {e}").sample(problems, len(problems)) for e in count(first_epoch))
    return list(islice((problem for epoch in epochs for problem in epoch), start, start + settings.questions))


def score(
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


def update(agent: Agent, optimiser: torch.optim.Optimizer, rows: list[Row], settings: Settings) -> dict[str, float]:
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
    with agent.autocast():
        hidden = read_pack(agent.model, pack, recompute=settings.recompute).index_select(0, states)
        logprobs = grpo.token_logprobs(
            agent.model.lm_head, hidden, targets, temperature=settings.temperature, vocab_size=agent.vocab_size
        )
    # A shared token is repeated here, so it weighs as many leaves as lie below it.
    # (index_select, because the backward pass of x[index] adds in no fixed order, and a resumed run would drift.)
    return logprobs.index_select(0, torch.tensor([distinct[pair] for pair in pairs], device=device))


def _warm_start(team: Team, settings: Settings, problems: list[Problem]) -> None:
    """Imitation is the same update with an advantage of 1 on every token: its gradient is cross-entropy's."""
    imitation = replace(settings, temperature=1.0, updates=1)
    for name, agent in team.agents().items():
        torch.manual_seed(runs.seed(settings.seed, name))
        steps = settings.warm_steps if name == "reasoner" else settings.helper_warm_steps
        examples = lessons.examples(team, agent, settings, problems)
        optimiser = _adam(agent, settings.warm_lr)
        for step in runs.progress(range(steps), f"warm start, {name}", disable=not steps):
            rise, fall = (step + 1) / (0.05 * steps), (steps - step) / (0.5 * steps)
            optimiser.param_groups[0]["lr"] = settings.warm_lr * min(rise, 1, fall)
            rows = [replace(row, advantages=[1.0] * sum(row.own)) for row in islice(examples, settings.warm_batch)]
            update(agent, optimiser, rows, imitation)


def _adam(agent: Agent, lr: float) -> torch.optim.Optimizer:
    weights = [weight for weight in agent.model.parameters() if weight.requires_grad]  # fp32: bf16 would swallow 1e-6
    return torch.optim.AdamW(weights, lr=lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True)


def main() -> None:
    cli.main(train)


if __name__ == "__main__":
    main()
