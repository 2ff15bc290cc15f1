"""The training loop: problems -> rollout trees -> rewards -> advantages -> each agent's update.

    python msarl.py train --preset tiny --out runs/tiny        # or, from Python:
    train(preset("tiny", steps=20), "runs/tiny")

Read `train` first, then `score` and `update`. Every baseline is this loop with one thing switched
off. `msarl_kit` does the side jobs; the method does not depend on how.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import grpo
from data import Problem
from msarl_kit import cli, lessons, report
from msarl_kit.display import chunks, progress
from msarl_kit.evaluation import load_run
from msarl_kit.functions import function_task
from msarl_kit.models import load_team
from msarl_kit.packs import pack_logprobs, packs_of
from msarl_kit.problems import Problems, batch_of, key_of, load_problems
from msarl_kit.report import answer_greedily
from msarl_kit.runs import Run
from msarl_kit.scores import figures, health_of_update
from msarl_kit.settings import Settings, preset, seed_for, tree_shape
from msarl_kit.task import Reward, rewards_of
from rollout import MATHS, Agent, Leaf, Row, Task, Team, rollout, within_memory
from sandbox import Sandbox

__all__ = ["Settings", "preset", "train", "load_run", "function_task"]
# What a loop of your own is made of:
__all__ += ["load_problems", "load_team", "warm_start", "adam", "score", "update", "logprobs"]
__all__ += ["answer_greedily", "figures"]
__all__ += ["Agent", "Leaf", "Problem", "Row", "Sandbox", "Team", "grpo", "rollout"]  # handed on


def train(
    settings: Settings,
    out: str | Path,
    *,
    reward: Reward | None = None,  # what a leaf earns, in place of its score from 0 to 1
    task: Task = MATHS,
    log: Callable[[dict[str, Any]], object] | None = None,  # gets each row of metrics.jsonl
) -> None:
    """Train into the folder `out`, or continue the run that is there."""
    run = Run(out, settings, task, reward, log)
    with run, Sandbox(timeout=run.settings.timeout) as sandbox:
        settings = run.settings
        team, problems = run.load(sandbox)
        rates = {"reasoner": settings.lr, "helper": settings.helper_lr}
        optimisers = {name: adam(agent, rates[name]) for name, agent in team.learners.items()}
        m, n = tree_shape(settings)

        if not run.restore(team, optimisers):
            warm_start(team, settings, problems)
            run.is_saved = False
        _evaluate_and_save(run, team, problems.held_out)

        for step in run.steps():
            torch.manual_seed(seed_for(settings.seed, step))  # so a continued run draws the same
            leaves = rollout(team, batch_of(problems.training, settings, step), m=m, n=n)
            score(leaves, settings, run.fewest_calls, reward)

            with run.uninterrupted():  # Ctrl-C waits here, so that half a step is never saved
                health = {}
                with team.timing("update"):
                    for name, rows in _rows_to_train(leaves, settings).items():
                        health[name] = update(team.agents[name], optimisers[name], rows, settings)
                report.log_step(run, team, leaves, health)
            _evaluate_and_save(run, team, problems.held_out)
        report.finish(run)


def _rows_to_train(leaves: list[Leaf], settings: Settings) -> dict[str, list[Row]]:
    """The Reasoner learns from its own rows, and then the Helper from its own."""
    rows = defaultdict(list, reasoner=[leaf.reasoner for leaf in leaves])
    if settings.mode == "msarl" and not settings.freeze_helper:
        learner = "reasoner" if settings.shared else "helper"
        rows[learner] += [row for leaf in leaves for row in leaf.helper]
    return rows


def score(
    leaves: list[Leaf],
    settings: Settings,
    fewest_calls: dict[str, int] | None = None,  # OTC's k* for each question. Keep it across steps
    reward: Reward | None = None,
) -> None:
    """Give every leaf its reward, and every sampled token its advantage."""
    m, n = tree_shape(settings)
    for tree in chunks(leaves, m * n):
        if len(tree) < m * n or any(leaf.problem != tree[0].problem for leaf in tree):
            raise ValueError(f"these settings score trees from rollout(..., m={m}, n={n})")

    for leaf, earned in zip(leaves, rewards_of(leaves, reward)):
        leaf.reward = earned
    if settings.otc != "off":
        _charge_for_calls(leaves, settings, {} if fewest_calls is None else fewest_calls)

    rewards = torch.tensor([leaf.reward for leaf in leaves], dtype=torch.float64, device="cpu")
    rewards = rewards.view(-1, m, n)  # [questions, m, n]
    before_fork, after_fork = grpo.reasoner_advantages(rewards, settings.divide_by_std)
    helper = grpo.helper_advantages(rewards, settings.divide_by_std)
    if settings.flat_advantage:
        helper = after_fork

    before_fork = before_fork.repeat_interleave(n)  # for each leaf, as the other two are
    by_leaf = [values.flatten().tolist() for values in (before_fork, after_fork, helper)]
    for leaf, before, after, helpers in zip(leaves, *by_leaf):
        later_tokens = sum(leaf.reasoner.own) - leaf.before_fork
        advantages = [before] * leaf.before_fork + [after] * later_tokens
        leaf.reasoner = replace(leaf.reasoner, advantages=advantages)
        leaf.helper = tuple(row.with_advantage(helpers) for row in leaf.helper)


def _charge_for_calls(leaves: list[Leaf], settings: Settings, fewest_calls: dict[str, int]) -> None:
    """OTC-PO: an answer earns less for each call that it could have done without."""
    if settings.otc == "group":  # k* is updated before it is used, and by right answers alone
        for leaf in leaves:
            if leaf.correct:
                key = key_of(leaf.problem)
                fewest_calls[key] = min(leaf.calls, fewest_calls.get(key, leaf.calls))
    for leaf in leaves:
        fewest = fewest_calls.get(key_of(leaf.problem), 0)
        # Partial credit is charged too, or a near miss would outearn a right answer. Fewer calls
        # than k* cost nothing. A penalty is left alone: to scale it would reward calling.
        if leaf.reward > 0:
            leaf.reward *= grpo.otc_factor(max(leaf.calls, fewest), fewest, settings.otc_c)


def update(
    agent: Agent, optimiser: Optimizer, rows: list[Row], settings: Settings
) -> dict[str, float]:
    """Clipped policy-gradient steps on an agent's own tokens. Returns figures on their health."""
    if any(len(row.advantages) != sum(row.own) for row in rows):
        raise ValueError("every own token needs an advantage: call `score` before `update`")
    total_tokens = sum(len(row.advantages) for row in rows)
    rows = [row for row in rows if any(row.advantages)]  # the others count, but have no gradient
    old_logprobs: dict[int, Tensor] = {}  # for each row, from before the first step
    settings = _as_sampled(settings, rows)
    backward = partial(_backward, agent, rows, old_logprobs, total_tokens, settings)

    steps = []
    for _ in range(settings.updates if rows else 0):
        loss, clipped = within_memory(agent, "--pack-tokens", settings.pack_tokens, backward)
        norm = torch.nn.utils.clip_grad_norm_(agent.model.parameters(), max_norm=1.0)
        if norm.isfinite():  # one NaN would ruin the weights and Adam's state for good
            optimiser.step()
        optimiser.zero_grad()
        steps.append((loss, clipped, norm.item()))
    return health_of_update(rows, old_logprobs, steps)


def _backward(
    agent: Agent,
    rows: list[Row],
    old_logprobs: dict[int, Tensor],
    total_tokens: int,
    settings: Settings,
    pack_tokens: int,
) -> list[float]:
    """Add up the gradient, a micro-batch at a time. Returns the loss and the tokens clipped."""
    totals = []
    for pack in packs_of(agent, rows, replace(settings, pack_tokens=pack_tokens)):
        new = pack_logprobs(agent, pack, rows, settings)  # [own tokens], row after row
        lengths = [len(rows[i].advantages) for i in pack.paths]
        for i, values in zip(pack.paths, new.detach().split(lengths)):
            old_logprobs.setdefault(i, values)
        advantages = [advantage for i in pack.paths for advantage in rows[i].advantages]
        loss, clipped = grpo.clipped_loss(
            new,
            torch.cat([old_logprobs[i] for i in pack.paths]),
            new.new_tensor(advantages),
            total_tokens=total_tokens,
            clip=settings.clip,
            clip_high=settings.clip_high,
        )
        loss.backward()
        totals.append(torch.stack([loss.detach(), clipped]))
    return torch.stack(totals).sum(0).nan_to_num().tolist()


def _as_sampled(settings: Settings, rows: list[Row]) -> Settings:
    """The loss must score the policy that was sampled, so the rows' own temperature comes first."""
    temperatures = {row.temperature or settings.temperature for row in rows}
    if len(temperatures) > 1:
        raise ValueError(f"these rows were sampled at different temperatures: {temperatures}")
    return replace(settings, temperature=next(iter(temperatures), settings.temperature))


@torch.no_grad()
def logprobs(agent: Agent, rows: list[Row], settings: Settings) -> list[list[float]]:
    """What `agent` makes of each row's own tokens: a reference model's side of a KL penalty."""
    found = {}
    for pack in packs_of(agent, rows, settings):
        values = iter(pack_logprobs(agent, pack, rows, settings).tolist())
        for i in pack.paths:
            found[i] = list(islice(values, sum(rows[i].own)))
    return [found[i] for i in range(len(rows))]


def warm_start(team: Team, settings: Settings, problems: Problems) -> None:
    """SFT is the same update with an advantage of 1: its gradient is cross-entropy's."""
    imitation = replace(settings, temperature=1.0, updates=1)
    course = lessons.Course(team, settings, problems)
    for name, agent in team.learners.items():
        torch.manual_seed(seed_for(settings.seed, name))
        steps, examples = course.for_agent(agent)
        optimiser = adam(agent, settings.warm_lr)
        for step in progress(range(steps), f"warm start, {name}", disable=not steps):
            rise = (step + 1) / (0.05 * steps)
            fall = (steps - step) / (0.5 * steps)
            optimiser.param_groups[0]["lr"] = settings.warm_lr * min(rise, 1, fall)
            rows = [row.with_advantage(1.0) for row in islice(examples, settings.warm_batch)]
            update(agent, optimiser, rows, imitation)


def adam(agent: Agent, lr: float) -> Optimizer:
    """Over the weights that are trained. They are fp32, as bf16 would swallow a step of 1e-6."""
    weights = [weight for weight in agent.model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(weights, lr=lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True)


def _evaluate_and_save(run: Run, team: Team, held_out: list[Problem]) -> None:
    """Each only if it is due. An evaluation also samples a few trees for people to read."""
    if run.needs_evaluation:
        answers = answer_greedily(team, held_out)
        torch.manual_seed(seed_for(run.settings.seed, "trees"))
        m, n = tree_shape(run.settings)
        trees = rollout(team, held_out[:4], m=m, n=n)
        score(trees, run.settings, reward=run.reward)
        report.log_evaluation(run, team, answers, trees)
    if run.due(run.settings.save_every):
        run.save()


def main() -> None:
    cli.main(train)


if __name__ == "__main__":
    main()
