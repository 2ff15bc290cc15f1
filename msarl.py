"""The training loop: problems -> rollout trees -> rewards -> advantages -> each agent's update.

    python msarl.py train --preset tiny --out runs/tiny        # or, from Python:
    train(preset("tiny", steps=20), "runs/tiny")

This is plain.py's loop, batched. Every baseline is the same loop with one thing switched off.
`msarl_kit` does the side jobs, and the method does not depend on how.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import trange

import grpo
from data import Problem  # noqa: F401  (this and the next such names are for users)
from generate import Pack, make_packs
from msarl_kit import cli, lessons
from msarl_kit.evaluation import answer_greedily, figures, load_run  # noqa: F401
from msarl_kit.models import load_team
from msarl_kit.problems import Problems, batch_of, key_of, load_problems  # noqa: F401
from msarl_kit.run import Run
from msarl_kit.settings import Settings, preset, seed_for  # noqa: F401
from rollout import Agent, Leaf, Row, Team, rollout
from sandbox import Sandbox
from tool_task import Task, function_task, rewards_of  # noqa: F401

Reward = Callable[[Leaf], Any]  # what a leaf earns, in place of its score from 0 to 1


def train(
    settings: Settings,
    out: str | Path,
    *,
    reward: Reward | None = None,
    task: Task | None = None,  # by default the preset's own
    log: Callable[[dict[str, Any]], object] | None = None,  # gets each row of metrics.jsonl
) -> None:
    """Train into the folder `out`, or continue the run that is there."""
    run = Run(out, settings, task, reward, log)
    with run, Sandbox(timeout=run.settings.timeout) as sandbox:
        settings, problems = run.settings, run.load_problems()
        team = load_team(settings, sandbox, task)
        rates = {"reasoner": settings.lr, "helper": settings.helper_lr}
        optimisers = {name: adam(team.agents[name], rates[name]) for name in settings.learners}
        problems = run.begin(team, optimisers, problems)  # a continued run gets its weights back
        if run.is_new:
            warm_start(team, settings, problems)
        run.evaluate_and_save()

        m, n = settings.tree_shape
        for step in trange(run.step + 1, settings.steps + 1, desc="RL"):
            torch.manual_seed(seed_for(settings.seed, step))  # so a continued run draws the same
            leaves = rollout(team, batch_of(problems.training, settings, step), m=m, n=n)
            score(leaves, settings, run.fewest_calls, reward)

            with run.uninterrupted():  # Ctrl-C waits here, so that half a step is never saved
                health = {}
                for name, rows in _rows_to_train(leaves, settings).items():
                    agent, optimiser = team.agents[name], optimisers[name]
                    with team.timing("update"):
                        health[name] = update(agent, optimiser, rows, settings, fresh=True)
                run.step = step
                run.log_step(leaves, health)
            run.evaluate_and_save()
        run.finish()


def _rows_to_train(leaves: list[Leaf], settings: Settings) -> dict[str, list[Row]]:
    """Each agent learns from its own rows. With --shared, one learns from both kinds."""
    rows = defaultdict(list, reasoner=[leaf.reasoner for leaf in leaves])
    if settings.mode == "msarl" and not settings.freeze_helper:
        for leaf in leaves:
            rows["reasoner" if settings.shared else "helper"] += leaf.helper
    return rows


def score(
    leaves: list[Leaf],
    settings: Settings,
    fewest_calls: dict[str, int] | None = None,  # OTC's k* for each question. Keep it across steps
    reward: Reward | None = None,
) -> None:
    """Give every leaf its reward, and every sampled token its advantage."""
    m, n = settings.tree_shape
    roots = [leaves[i - i % (m * n)].problem for i in range(len(leaves))]
    if len(leaves) % (m * n) or roots != [leaf.problem for leaf in leaves]:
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
    for leaf in leaves:  # k* is updated before it is used, and by right answers alone
        if leaf.correct and settings.otc == "group":
            key = key_of(leaf.problem)
            fewest_calls[key] = min(leaf.calls, fewest_calls.get(key, leaf.calls))
    for leaf in leaves:
        fewest = fewest_calls.get(key_of(leaf.problem), 0)
        factor = grpo.otc_factor(max(leaf.calls, fewest), fewest, settings.otc_c)
        if leaf.reward > 0:  # partial credit too, or a near miss would outearn a right answer
            leaf.reward *= factor
        else:  # to scale a penalty would pay for calling
            leaf.reward -= leaf.score * (1 - factor)


def update(
    agent: Agent,
    optimiser: Optimizer,
    rows: list[Row],
    settings: Settings,
    fresh: bool = False,  # these very weights sampled the rows, so the sampler must agree with us
) -> dict[str, float]:
    """Make own tokens likelier where their advantage is positive, and rarer where negative."""
    if any(len(row.advantages) != sum(row.own) for row in rows):
        raise ValueError("every own token needs an advantage: call `score` before `update`")
    total_tokens = sum(len(row.advantages) for row in rows)
    rows = [row for row in rows if any(row.advantages)]  # the others count, but have no gradient
    old_logprobs: dict[int, Tensor] = {}  # for each row, from before the first step

    def backward(pack_tokens: int) -> list[float]:
        """Add up the gradient, a pack at a time. Returns the loss and the tokens clipped."""
        totals = torch.zeros(2, device=agent.model.device)
        for pack in _packs_of(agent, rows, pack_tokens):
            new = _pack_logprobs(agent, pack, rows, settings)
            old, advantages = [], []
            for number, values in new.items():
                old.append(old_logprobs.setdefault(number, values.detach()))
                advantages += rows[number].advantages
            loss, clipped = grpo.clipped_loss(
                torch.cat(list(new.values())),
                torch.cat(old),
                totals.new_tensor(advantages),
                total_tokens=total_tokens,
                clip=settings.clip,
                clip_high=settings.clip_high,
            )
            loss.backward()
            totals += torch.stack([loss.detach(), clipped])
        return totals.nan_to_num().tolist()

    health = dict.fromkeys(["loss", "clip_share", "grad_norm", "skipped"], 0.0)
    for _ in range(settings.updates):
        loss, clipped = agent.within_memory("--pack-tokens", settings.pack_tokens, backward)
        health |= _sampler_gap(agent, rows, old_logprobs, fresh)
        norm = torch.nn.utils.clip_grad_norm_(agent.model.parameters(), max_norm=1.0).item()
        if math.isfinite(norm):  # one NaN would ruin the weights and Adam's state for good
            optimiser.step()
            health["grad_norm"] = norm
        optimiser.zero_grad()
        health["skipped"] += not math.isfinite(norm)
        health["loss"] += loss / settings.updates
        health["clip_share"] += clipped / max(total_tokens, 1) / settings.updates
    return health


def _packs_of(agent: Agent, rows: list[Row], budget: int) -> list[Pack]:
    """Micro-batches. A tree mask is wrong for some families, and they go a row at a time."""
    return make_packs([row.ids for row in rows], budget if agent.fast else 0)


def _pack_logprobs(
    agent: Agent, pack: Pack, rows: list[Row], settings: Settings
) -> dict[int, Tensor]:
    """The forward pass: log p of each row's own tokens. What rows share is computed once."""
    distinct: dict[tuple[int, int], int] = {}  # (the place that predicts a token, it) -> a number
    numbers = []
    for i, path in pack.paths.items():
        for place, token, own in zip(path, rows[i].ids[1:], rows[i].own[1:]):
            if own:
                numbers.append(distinct.setdefault((place, token), len(distinct)))
    # The loss must score the policy that was sampled, so the rows' own temperature comes first.
    temperature, *others = {row.temperature or settings.temperature for row in rows}
    if others:
        raise ValueError("these rows were sampled at different temperatures")

    model = agent.model
    ids, positions, visible = pack.tensors(model.device)
    places, targets = ids.new_tensor(list(distinct)).view(-1, 2).T
    with agent.autocast():
        if agent.fast:
            mask = torch.where(visible, 0.0, -math.inf).to(model.dtype)[None, None]
            output = model.model(ids[None], mask, position_ids=positions[None], use_cache=False)
            head, hidden = model.lm_head, output.last_hidden_state[0].index_select(0, places)
        else:
            output = model(ids[None], logits_to_keep=places, use_cache=False)
            head, hidden = torch.nn.Identity(), output.logits[0]
        scored = grpo.token_logprobs(
            head, hidden, targets, temperature=temperature, vocab_size=agent.vocab_size
        )
    # A shared token is repeated here, so it weighs as many leaves as lie below it. (The backward
    # pass of scored[numbers] adds in no fixed order, so with it a continued run would drift.)
    repeated = scored.index_select(0, ids.new_tensor(numbers))
    return dict(zip(pack.paths, repeated.split([sum(rows[i].own) for i in pack.paths])))


def _sampler_gap(
    agent: Agent, rows: list[Row], old_logprobs: dict[int, Tensor], must_agree: bool
) -> dict[str, float]:
    """The trainer is transformers' own code, so this checks our KV cache at every step."""
    gaps = []
    for number, values in old_logprobs.items():
        gaps += [abs(ours - theirs) for ours, theirs in zip(values.tolist(), rows[number].logprobs)]
    gaps = list(filter(math.isfinite, gaps)) or [0.0]
    if must_agree and fmean(gaps) > (0.5 if agent.bf16 else 0.05):
        cause = f"the sampler's log-probs are {fmean(gaps):.2f} from the trainer's"
        raise ValueError(f"{cause}, so this step was not taken: continue with --no-fast")
    return {"sampler_gap": fmean(gaps), "sampler_gap_max": max(gaps)}


@torch.no_grad()
def logprobs(agent: Agent, rows: list[Row], settings: Settings) -> list[list[float]]:
    """What `agent` makes of each row's own tokens: a reference model's side of a KL penalty."""
    found = {}
    for pack in _packs_of(agent, rows, settings.pack_tokens):
        found.update(_pack_logprobs(agent, pack, rows, settings))
    return [found[number].tolist() for number in range(len(rows))]


def warm_start(team: Team, settings: Settings, problems: Problems) -> None:
    """SFT is the same update with an advantage of 1: its gradient is cross-entropy's."""
    for name, steps, examples in lessons.course(team, settings, problems):
        optimiser = adam(team.agents[name], settings.warm_lr)
        for step in trange(steps, desc=f"warm start, {name}"):
            rise = (step + 1) / (0.05 * steps)
            fall = (steps - step) / (0.5 * steps)
            optimiser.param_groups[0]["lr"] = settings.warm_lr * min(rise, 1, fall)
            rows = [row.with_advantage(1.0) for row in islice(examples, settings.warm_batch)]
            update(team.agents[name], optimiser, rows, replace(settings, updates=1))


def adam(agent: Agent, lr: float) -> Optimizer:
    """Over the weights that are trained. They are fp32, as bf16 would swallow a step of 1e-6."""
    weights = [weight for weight in agent.model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(weights, lr=lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True)


main = partial(cli.main, train)

if __name__ == "__main__":
    main()
