"""The start-up check: on this device and dtype, does the fast path agree with transformers?"""

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from generate import generate, has_fast_path
from msarl_kit.display import notice
from msarl_kit.packs import pack_logprobs, packs_of
from msarl_kit.settings import Settings
from rollout import Agent, Row

# Kernels work in tiles of 64, and may slip on a last tile of one. 255 grows past a cache width.
_PROMPT_LENGTHS = [3, 65, 129, 193, 255]
_SAMPLING: Any = dict(max_new_tokens=4, max_length=512, top_p=0.99, pack_tokens=1)  # a pack each


def passes(agent: Agent, name: str, settings: Settings, training: bool) -> bool:
    """May this agent take the fast path? The check changes no gradient and no random state."""
    if not (settings.fast and has_fast_path(agent.model)):
        return False
    try:
        gap, allowed = _compare(agent, settings, training)
        if gap <= allowed:
            return True
        fault = f"its log-probs differ from transformers' by {gap:.2g}, more than {allowed:.2g}"
    except Exception as error:
        fault = f"it raised {error!r:.200}"
    notice(f"The fast path failed its check, so {name} will use its own forward pass: {fault}.")
    return False


def _compare(agent: Agent, settings: Settings, training: bool) -> tuple[float, float]:
    """Hold the sampler to the trainer on a tree, and the trainer to transformers on its trunk."""
    model = agent.model
    text = random.Random(0).choices(range(agent.vocab_size), k=max(_PROMPT_LENGTHS))
    prompts = [text[:length] for length in _PROMPT_LENGTHS] * 8  # copies, so that rows fork
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), agent.autocast():
        samples = generate(model, prompts, **_SAMPLING, vocab_size=agent.vocab_size)
    rows = [Row().given(prompt).sampled(sample) for prompt, sample in zip(prompts, samples)]
    exact, allowed = _reference(agent, rows[-1].ids)
    rows.append(Row(rows[-1].ids, own=[False] + [True] * len(exact), logprobs=exact))

    settings = replace(settings, temperature=1.0, pack_tokens=512)
    (pack,) = packs_of(agent, rows, settings)
    with torch.set_grad_enabled(training):
        found = pack_logprobs(agent, pack, rows, settings)
        if training:  # the first weight's gradient comes back through every layer
            first = next(weight for weight in model.parameters() if weight.requires_grad)
            if not torch.autograd.grad(found.mean(), first)[0].isfinite().all():
                raise FloatingPointError("a gradient is not finite")
    expected = [logprob for i in pack.paths for logprob in rows[i].logprobs]
    return _worst(found - found.new_tensor(expected)), allowed


def _reference(agent: Agent, ids: list[int]) -> tuple[list[float], float]:
    """Transformers' log-probs of all but the first id, and how far rounding may move them."""
    # RoPE depends only on distances, so a row whose positions are shifted differs only by rounding.
    tokens = torch.tensor([ids, ids], device=agent.model.device)
    positions = tokens.new_tensor([range(len(ids)), range(37, 37 + len(ids))])
    with torch.no_grad(), agent.autocast():
        logits = agent.model(tokens, position_ids=positions).logits[:, :-1, : agent.vocab_size]
    exact, shifted = logits.float().log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    last_bit = max(torch.finfo(logits.dtype).eps, 1e-4) * logits.abs().max().item()
    return exact.tolist(), 4 * _worst(exact - shifted) + last_bit


def _worst(gaps: Tensor) -> float:
    """The mean of the eight largest, since the very largest is too much a matter of luck."""
    return gaps.abs().topk(8).values.mean().item()
