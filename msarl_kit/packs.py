"""The trainer's forward pass: rows go in, and the log-probs of their sampled tokens come out."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import grpo
from generate import Pack, forward_pack, has_fast_path, make_packs
from msarl_kit.machine import layers_of
from msarl_kit.settings import Settings
from rollout import Agent, Row


def packs_of(agent: Agent, rows: list[Row], settings: Settings) -> list[Pack]:
    """Micro-batches. On the fast path, the tokens that rows share are computed once."""
    sequences = []
    for row in rows:
        last_own = max(row.own_positions(), default=0)  # given tokens after it predict nothing
        sequences.append(row.ids[: last_own + 1])
    make = make_packs if agent.fast and has_fast_path(agent.model) else _padded_packs
    return make(sequences, settings.pack_tokens)


def pack_logprobs(agent: Agent, pack: Pack, rows: list[Row], settings: Settings) -> Tensor:
    """The log-prob of each own token of a pack's rows, row after row, as if they shared nothing."""
    distinct: dict[tuple[int, int], int] = {}  # (the state that predicts it, the token) -> number
    numbers = []
    for i, path in pack.paths.items():
        for position in rows[i].own_positions():
            prediction = (path[position - 1], rows[i].ids[position])
            numbers.append(distinct.setdefault(prediction, len(distinct)))

    model = agent.model
    like: dict[str, Any] = dict(dtype=torch.long, device=model.device)
    states, targets = torch.tensor(list(distinct), **like).view(-1, 2).T
    with agent.autocast():
        if agent.fast and has_fast_path(model):
            hidden, head = forward_pack(model, pack, settings.recompute), model.lm_head
        else:
            hidden, head = _slow_forward(model, pack, settings.recompute), partial(_logits, model)
        scored = grpo.token_logprobs(
            head,
            hidden.index_select(0, states),  # [tokens, hidden]
            targets,
            temperature=settings.temperature,
            vocab_size=agent.vocab_size,
        )
    # A shared token is repeated here, so it weighs as many leaves as lie below it. (The backward
    # pass of scored[numbers] adds in no fixed order, so with it a continued run would drift.)
    return scored.index_select(0, torch.tensor(numbers, **like))


# ---- The slow path: padded rows, through the model's own forward pass ----


def _padded_packs(sequences: list[list[int]], budget: int) -> list[Pack]:
    """Packs of equally wide rows. The padding is on the right, where no real token sees it."""
    packs: list[Pack] = []
    width = 0
    for number, sequence in sorted(enumerate(sequences), key=lambda pair: -len(pair[1])):
        if not packs or len(packs[-1].ids) + width > budget:
            packs.append(Pack())
            width = len(sequence) + len(sequence) % 2  # even, as in the sampler
        pack = packs[-1]
        pack.paths[number] = list(range(len(pack.ids), len(pack.ids) + len(sequence)))
        pack.ids += sequence + [0] * (width - len(sequence))
    return packs


def _slow_forward(model: Any, pack: Pack, recompute: bool) -> Tensor:
    """What the model gives its output layer: [tokens, hidden]."""
    ids = torch.tensor(pack.ids, device=model.device).view(len(pack.paths), -1)
    hidden = []

    def keep(_: Any, inputs: tuple[Tensor]) -> Tensor:
        hidden.append(inputs[0].flatten(0, 1))
        return inputs[0][:, :1]  # all the logits at once would be too large

    with model.get_output_embeddings().register_forward_pre_hook(keep), ExitStack() as undo:
        for layer in layers_of(model) if recompute else []:
            recomputed = partial(checkpoint, layer.forward, use_reentrant=False)
            undo.enter_context(patch.object(layer, "forward", recomputed))
        model.eval()(ids, attention_mask=torch.ones_like(ids), use_cache=False)  # eval: no dropout
    return hidden[0]


def _logits(model: Any, hidden: Tensor) -> Tensor:
    """Some models scale or cap their logits. So run a token, and swap our states in at the end."""
    one = hidden.new_ones(1, 1, dtype=torch.long)
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
        return model(one, attention_mask=one, use_cache=False).logits[0]
