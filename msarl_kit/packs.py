"""The trainer's forward pass: rows go in, and the log-probs of their sampled tokens come out."""

from typing import Any

import torch

import grpo
from generate import Pack, forward_pack, make_packs
from msarl_kit.settings import Settings
from rollout import Agent, Row


def packs_of(agent: Agent, rows: list[Row], settings: Settings) -> list[Pack]:
    """Micro-batches in which the tokens that rows share are computed once."""
    sequences = []
    for row in rows:
        last_own = max(row.own_positions(), default=0)  # given tokens after it predict nothing
        sequences.append(row.ids[: last_own + 1])
    return make_packs(sequences, settings.pack_tokens)


def pack_logprobs(agent: Agent, pack: Pack, rows: list[Row], settings: Settings) -> torch.Tensor:
    """The log-prob of each own token of a pack's rows, row after row, as if they shared nothing."""
    distinct: dict[tuple[int, int], int] = {}  # (the state that predicts it, the token) -> number
    numbers = []
    for i, path in pack.paths.items():
        for position in rows[i].own_positions():
            prediction = (path[position - 1], rows[i].ids[position])
            numbers.append(distinct.setdefault(prediction, len(distinct)))

    like: dict[str, Any] = dict(dtype=torch.long, device=agent.model.device)
    states, targets = torch.tensor(list(distinct), **like).view(-1, 2).T
    with agent.autocast():
        hidden = forward_pack(agent.model, pack, recompute=settings.recompute)  # [tokens, hidden]
        scored = grpo.token_logprobs(
            agent.model.lm_head,
            hidden.index_select(0, states),
            targets,
            temperature=settings.temperature,
            vocab_size=agent.vocab_size,
        )
    # A shared token is repeated here, so it weighs as many leaves as lie below it. (The backward
    # pass of scored[numbers] adds in no fixed order, so with it a continued run would drift.)
    return scored.index_select(0, torch.tensor(numbers, **like))
