"""The training loop: problems -> rollout trees -> rewards -> advantages -> each agent's update.

    python msarl.py train --preset tiny --out runs/tiny        # or, from Python:
    train(preset("tiny", steps=20), "runs/tiny")

Read `train` first, then `score` and `update`. Every baseline is this loop with one thing switched
off. `msarl_kit` does the side jobs; the method does not depend on how.
"""

import msarl_kit  # noqa: F401  (first, so that a Ctrl-C during the slow imports gets one line)

# isort: split
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

import grpo
from data import Problem
from msarl_kit import cli, lessons, report
from msarl_kit.display import chunks, progress
from msarl_kit.fingerprint import seed
from msarl_kit.health import Health
from msarl_kit.models import load_team
from msarl_kit.packs import pack_logprobs, packs_of
from msarl_kit.problems import Problems, batch_of, load_problems
from msarl_kit.report import answer_greedily
from msarl_kit.runs import Run
from msarl_kit.scores import figures
from msarl_kit.settings import Settings, preset, tree_shape
from rollout import MATHS, Agent, Leaf, Row, Task, Team, rollout
from sandbox import Sandbox

__all__ = ["Settings", "preset", "train"]
# What a loop of your own is made of:
__all__ += ["load_problems", "load_team", "warm_start", "adam", "score", "update", "logprobs"]
__all__ += ["answer_greedily", "figures"]
__all__ += ["Agent", "Leaf", "Problem", "Row", "Sandbox", "Team", "grpo", "rollout"]  # handed on

Reward = Callable[[Leaf], float]


def train(
    settings: Settings,
    out: str | Path,
    *,
    reward: Reward | None = None,  # replaces the 1 for a right answer and the 0 for a wrong one
    task: Task = MATHS,
    log: Callable[[dict[str, Any]], object] | None = None,  # gets each row of metrics.jsonl
) -> None:
    """Train into the folder `out`, or continue the run that is there."""
    run = Run(out, settings, task, reward, log)
    with run, Sandbox(timeout=run.settings.timeout) as sandbox:
        settings = run.settings
        team, problems = run.load(sandbox)
        rates = {"reasoner": settings.lr, "helper": settings.helper_lr}
        optimisers = {name: adam(agent, rates[name]) for name, agent in team.agents.items()}
        m, n = tree_shape(settings)

        if not run.restore(team, optimisers):
            warm_start(team, settings, problems)
            _evaluate(run, team, problems.held_out, reward)
            run.save(team, optimisers)

        for step in run.steps():
            torch.manual_seed(seed(settings.seed, step))  # so a continued run draws the same tokens
            leaves = rollout(team, batch_of(problems.training, settings, step), m=m, n=n)
            score(leaves, settings, run.fewest_calls, reward)

            with team.timing("update"):
                rows = [leaf.reasoner for leaf in leaves]
                health = {"reasoner": update(team.reasoner, optimisers["reasoner"], rows, settings)}
                if team.helper and not settings.freeze_helper:
                    rows = [row for leaf in leaves for row in leaf.helper]
                    health["helper"] = update(team.helper, optimisers["helper"], rows, settings)

            report.log_step(run, team, leaves, health)
            if run.due(settings.eval_every):
                _evaluate(run, team, problems.held_out, reward)
            if run.due(settings.save_every):
                run.save(team, optimisers)

        if run.log[-1]["split"] != "eval":  # --steps was lowered to the step of a checkpoint
            _evaluate(run, team, problems.held_out, reward)
        report.finish(run)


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

    for leaf in leaves:
        leaf.reward = 0.0
        if not leaf.truncated:
            leaf.reward = float(reward(leaf) if reward else leaf.correct)
    if settings.otc != "off":
        _charge_for_calls(leaves, settings, {} if fewest_calls is None else fewest_calls)

    rewards = torch.tensor([leaf.reward for leaf in leaves], dtype=torch.float64, device="cpu")
    rewards = rewards.view(-1, m, n)  # [questions, m, n]
    if not rewards.isfinite().all():
        raise ValueError("the reward function returned NaN or infinity")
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
    """OTC-PO: a right answer earns less for each call that it could have done without."""
    right = [leaf for leaf in leaves if leaf.correct]
    if settings.otc == "group":  # k* is updated before it is used
        for leaf in right:
            question = leaf.problem.question
            fewest_calls[question] = min(leaf.calls, fewest_calls.get(question, leaf.calls))
    for leaf in right:
        fewest = fewest_calls.get(leaf.problem.question)
        if leaf.reward > 0:  # scaling a penalty down would pay for calling
            leaf.reward *= grpo.otc_factor(leaf.calls, fewest, settings.otc_c)


def update(
    agent: Agent, optimiser: Optimizer, rows: list[Row], settings: Settings
) -> dict[str, float]:
    """Clipped policy-gradient steps on an agent's own tokens. Returns figures on their health."""
    if any(len(row.advantages) != sum(row.own) for row in rows):
        raise ValueError("every own token needs an advantage: call `score` before `update`")
    total_tokens = sum(len(row.advantages) for row in rows)
    rows = [row for row in rows if any(row.advantages)]  # the others count, but have no gradient
    packs = packs_of(agent, rows, settings)
    old_logprobs = []  # for each pack, from before the first step
    health = Health(rows, settings.updates)

    for epoch in range(settings.updates if rows else 0):
        for number, pack in enumerate(packs):
            new = pack_logprobs(agent, pack, rows, settings)  # [own tokens]
            if epoch == 0:
                old_logprobs.append(new.detach())
            advantages = [advantage for i in pack.paths for advantage in rows[i].advantages]
            loss, clipped = grpo.clipped_loss(
                new,
                old_logprobs[number],
                new.new_tensor(advantages),
                total_tokens=total_tokens,
                clip=settings.clip,
                clip_high=settings.clip_high,
            )
            loss.backward()
            health.add_pack(pack, old_logprobs[number], loss, clipped)

        norm = torch.nn.utils.clip_grad_norm_(agent.model.parameters(), max_norm=1.0)
        if norm.isfinite():  # one NaN would ruin the weights and Adam's state for good
            optimiser.step()
        optimiser.zero_grad()
        health.add_step(norm)
    return health.figures()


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
    """Imitation is the same update with an advantage of 1: its gradient is cross-entropy's."""
    imitation = replace(settings, temperature=1.0, updates=1)
    course = lessons.Course(team, settings, problems)
    for name, agent in team.agents.items():
        torch.manual_seed(seed(settings.seed, name))
        steps = settings.warm_steps if name == "reasoner" else settings.helper_warm_steps
        examples = course.rows_for(name)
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


def _evaluate(run: Run, team: Team, held_out: list[Problem], reward: Reward | None) -> None:
    """Answer the held-out problems, and sample a few trees for people to read."""
    answers = answer_greedily(team, held_out)
    torch.manual_seed(seed(run.settings.seed, "trees"))
    m, n = tree_shape(run.settings)
    trees = rollout(team, held_out[:4], m=m, n=n)
    score(trees, run.settings, reward=reward)
    report.log_evaluation(run, team, answers, trees)


def main() -> None:
    cli.main(train)


if __name__ == "__main__":
    main()
