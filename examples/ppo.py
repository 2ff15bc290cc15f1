"""OTC-PPO: one agent, a value head, GAE over its own tokens, and OTC's cosine reward.

    pip install .
    python examples/ppo.py --seed 0 --out runs/ppo

GRPO asks whether an answer beat other answers to its question. PPO samples each question once, and
asks a learnt critic whether each token left things better than the critic had expected. Only the
advantages differ: the rollout and the clipped update are the trainer's own.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import grpo
import msarl
from rollout import Agent, Leaf, Row, rollout
from sandbox import Sandbox

GAMMA, LAMBDA = 1.0, 0.95
CRITIC_LR, CRITIC_STEPS = 1e-2, 20
SETTINGS: dict[str, Any] = dict(mode="tool", questions=256, updates=2)  # GRPO's 256 leaves a step


def gae(values: list[float], reward: float, gamma: float, lam: float) -> list[float]:
    """An advantage for each own token, from the value of the state before it.

    The reward comes with the last token. The tool's text has no entry, and so is stepped over.

    >>> gae([0.5, 0.25], reward=1.0, gamma=1.0, lam=1.0)
    [0.5, 0.75]
    """
    advantages = []
    advantage = 0.0
    outcome = reward  # of a token: the reward, or the next state's discounted value
    for value in reversed(values):
        surprise = outcome - value  # delta_t = r_t + gamma V(t + 1) - V(t)
        advantage = surprise + gamma * lam * advantage  # A_t = delta_t + gamma lambda A_(t + 1)
        advantages.append(advantage)
        outcome = gamma * value
    return advantages[::-1]


def otc_reward(leaf: Leaf, c: float) -> float:
    """The cosine form needs no k*, and so no group."""
    return leaf.correct * grpo.otc_factor(leaf.calls, c=c)


@torch.no_grad()
def states_before_own_tokens(agent: Agent, rows: list[Row]) -> Tensor:
    """[own tokens, hidden], row after row. The critic reads them, but does not shape them."""
    device = agent.model.device
    ids = pad_sequence([torch.tensor(row.ids, device=device) for row in rows], batch_first=True)
    own = pad_sequence([torch.tensor(row.own, device=device) for row in rows], batch_first=True)
    hidden = agent.model.model(ids).last_hidden_state  # padding is on the right: no mask is needed
    return hidden[:, :-1][own[:, 1:]].float()


class Critic:
    """A value head: from the policy's hidden state, the reward that is to be expected."""

    def __init__(self, agent: Agent) -> None:
        width = agent.model.config.hidden_size
        self.agent = agent
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
        self.head.to(agent.model.device)
        self.optimiser = torch.optim.Adam(self.head.parameters(), lr=CRITIC_LR)

    def judge(self, rows: list[Row], rewards: list[float]) -> tuple[list[Row], float]:
        """The rows with their advantages, and the critic's error. Then it learns from them."""
        states = states_before_own_tokens(self.agent, rows)
        lengths = [sum(row.own) for row in rows]
        values = self.head(states)[:, 0].detach()
        estimates = []
        for row_values, reward in zip(values.split(lengths), rewards):
            estimates += gae(row_values.tolist(), reward, GAMMA, LAMBDA)
        advantages = values.new_tensor(estimates)

        returns = values + advantages
        for _ in range(CRITIC_STEPS):
            self.optimiser.zero_grad()
            (self.head(states)[:, 0] - returns).square().mean().backward()
            self.optimiser.step()

        by_row = grpo.standardise(advantages).split(lengths)
        judged = [replace(row, advantages=part.tolist()) for row, part in zip(rows, by_row)]
        return judged, advantages.square().mean().item()


def train(settings: msarl.Settings, out: Path) -> None:
    log_path = out / "metrics.jsonl"
    if log_path.exists():
        raise SystemExit(f"{out} already holds a run: choose another --out")
    out.mkdir(parents=True, exist_ok=True)

    def log(step: int, split: str, leaves: list[Leaf], **more: float) -> None:
        row = {"step": step, "split": split} | msarl.figures(leaves) | more
        with log_path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if split == "eval":
            print(f"step {step}: {row['accuracy']:.1%} right, {row['tool_calls']:.2f} calls")

    problems = msarl.load_problems(settings)
    rng = random.Random(settings.seed)
    with Sandbox() as sandbox:
        team = msarl.load_team(settings, sandbox)
        msarl.warm_start(team, settings, problems)
        optimiser = msarl.adam(team.reasoner, settings.lr)
        critic = Critic(team.reasoner)
        log(0, "eval", msarl.answer_greedily(team, problems.held_out))

        for step in range(1, settings.steps + 1):
            leaves = rollout(team, rng.choices(problems.training, k=settings.questions))
            rewards = [otc_reward(leaf, settings.otc_c) for leaf in leaves]
            rows, error = critic.judge([leaf.reasoner for leaf in leaves], rewards)
            msarl.update(team.reasoner, optimiser, rows, settings)
            log(step, "train", leaves, reward=sum(rewards) / len(rewards), critic_error=error)

        log(settings.steps, "eval", msarl.answer_greedily(team, problems.held_out))


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="OTC-PPO on the toy task.")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--out", type=Path, default=Path("runs/ppo"))
    args = flags.parse_args()
    train(msarl.preset("tiny", seed=args.seed, **SETTINGS), args.out)
