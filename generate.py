"""Sampling with a hand-written KV cache, over the weights of a Llama, Qwen2 or Qwen3 model.

RL asks for many continuations of few prompts, so one idea runs through this file: compute no prefix
twice. Sequences are packed into a prefix tree for the forward pass, and samples share a cache row
until they differ.

>>> from transformers import LlamaConfig, LlamaForCausalLM
>>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
>>> model = LlamaForCausalLM(config)
>>> samples = generate(model, [[1, 2, 3], [4]] * 2, max_new_tokens=5, temperature=0.7, top_p=0.95)
>>> [len(sample.ids) for sample in samples]
[5, 5, 5, 5]
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.cuda import CUDAGraph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

__all__ = ["Sample", "generate"]

_Model = Any  # a transformers causal language model
_Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer number, q, k, v) -> mixed values
_BLOCK = 32  # attention widens in blocks, so that a decode step keeps its shapes for many tokens
_side_stream = lru_cache()(torch.cuda.Stream)  # one for each GPU, to record graphs on


# ---- The model: its own modules in our layer loop, so that attention is ours to define ----


def check_supported(config: Any) -> None:
    """Raise ValueError for a model that this file would compute wrongly."""
    if config.model_type not in ("llama", "qwen2", "qwen3"):
        raise ValueError(
            f"model type {config.model_type!r} is not supported: use a Llama, Qwen2 or Qwen3 model"
        )
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise ValueError(
            "sliding-window attention is not supported: the cache attends to every earlier token"
        )
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"RoPE type {config.rope_parameters['rope_type']!r} is not supported")


def _rope_table(model: _Model, length: int) -> Tensor:
    """The cosines and sines of every position: [2, length, head size]."""
    # Built afresh, because model.to(bfloat16) rounds the frequencies that the model's own copy holds.
    with torch.device(model.device):
        rotary = type(model.model.rotary_emb)(model.config)
        like = torch.zeros(1, dtype=torch.float32)
        cos, sin = rotary(like, torch.arange(length)[None])
        return torch.cat([cos, sin])


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * rope[0] + torch.cat([-second, first], dim=-1) * rope[1]


def _attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """softmax(q k / sqrt(head size)) v, over the visible keys."""
    # Any kernel but cuDNN's, which torch prefers on an H100. It is built anew for each shape, and ours keep changing.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(q, k, v, visible)


def _layer(layer: Any, x: Tensor, rope: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    attention = layer.self_attn
    normed = layer.input_layernorm(x)
    heads = (len(x), -1, attention.head_dim)  # [tokens, heads, head size]
    q = attention.q_proj(normed).view(heads)
    k = attention.k_proj(normed).view(heads)
    v = attention.v_proj(normed).view(heads)
    if hasattr(attention, "q_norm"):  # Qwen3
        q, k = attention.q_norm(q), attention.k_norm(k)
    q = _rotate(q, rope).to(v.dtype)
    k = _rotate(k, rope).to(v.dtype)
    mixed = attend(q, k, v).reshape(len(x), -1)
    x = x + attention.o_proj(mixed)
    return x + layer.mlp(layer.post_attention_layernorm(x))


def _forward(
    model: _Model, ids: Tensor, rope: Tensor, attend: _Attend, recompute: bool = False
) -> Tensor:
    """Ids [tokens] -> final hidden states [tokens, hidden]. Only `attend` knows which tokens belong together."""
    x = model.model.embed_tokens(ids)
    run = partial(checkpoint, _layer, use_reentrant=False) if recompute else _layer
    for number, layer in enumerate(model.model.layers):
        x = run(layer, x, rope[:, :, None], partial(attend, number))
    return model.model.norm(x)


# ---- Many sequences as one prefix tree: used to read prompts here, and by the trainer to score rollouts ----


@dataclass
class Pack:
    """[7, 8, 1] and [7, 8, 2] are stored as ids [7, 8, 1, 2], with the paths [0, 1, 2] and [0, 1, 3]."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # sequence number -> where its tokens are in `ids`
    paths: dict[int, list[int]] = field(default_factory=dict)


def _shared_length(first: list[int], second: list[int]) -> int:
    for length, (a, b) in enumerate(zip(first, second)):
        if a != b:
            return length
    return min(len(first), len(second))


def make_packs(sequences: Sequence[list[int]], budget: int) -> list[Pack]:
    """Split sequences into prefix trees of at most `budget` tokens. A longer sequence gets a tree to itself."""
    packs: list[Pack] = []
    previous: list[int] = []
    path: list[int] = []
    # Once sorted, a sequence shares the most with the one just before it.
    for number, sequence in sorted(enumerate(sequences), key=lambda pair: pair[1]):
        shared = _shared_length(previous, sequence)
        new = len(sequence) - shared
        if not packs or (new and len(packs[-1].ids) + new > budget):
            packs.append(Pack())
            shared, new = 0, len(sequence)
        pack = packs[-1]
        path = path[:shared] + list(range(len(pack.ids), len(pack.ids) + new))
        pack.ids += sequence[shared:]
        pack.positions += range(shared, len(sequence))
        pack.paths[number] = path
        previous = sequence
    return packs


def read_pack(
    model: _Model, pack: Pack, keep: Callable[..., None] | None = None, recompute: bool = False
) -> Tensor:
    """Hidden states [tokens, hidden] of a pack. `keep` is handed each layer's keys and values."""
    # The tree is stored depth first, so token j is seen by one unbroken run: itself up to its last descendant.
    ends = [0] * len(pack.ids)
    for path in pack.paths.values():
        for node in path:
            ends[node] = path[-1]
    ids, positions, end = torch.tensor([pack.ids, pack.positions, ends], device=model.device)
    order = torch.arange(len(ids), device=model.device)
    visible = (order <= order[:, None]) & (order[:, None] <= end)  # [query, key]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if keep:
            keep(layer, k, v)
        group = q.shape[1] // k.shape[1]
        q = q.transpose(0, 1)[None]  # [1, heads, tokens, head size]
        k = k.repeat_interleave(group, dim=1).transpose(0, 1)[None]
        v = v.repeat_interleave(group, dim=1).transpose(0, 1)[None]
        return _attention(q, k, v, visible)[0].transpose(0, 1)

    rope = _rope_table(model, max(pack.positions) + 1)
    return _forward(model, ids, rope[:, positions], attend, recompute)


# ---- The KV cache ----


def _round_up(count: int) -> int:
    return math.ceil(count / _BLOCK) * _BLOCK


class _Cache:
    """Keys and values, allocated once. Every row starts at column 0 and has its own length: none is padded."""

    def __init__(self, model: _Model, rows: int, length: int) -> None:
        config, kind = model.config, model.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
        head_size = model.model.layers[0].self_attn.head_dim
        shape = (rows, config.num_key_value_heads, length + _BLOCK, head_size)
        # [layer, keys or values, row, KV head, position, head size]
        self.kv = torch.empty(config.num_hidden_layers, 2, *shape, dtype=dtype, device=model.device)
        self.model = model
        self.rope = _rope_table(model, length)
        self.width = 0  # the columns in use; past them lies uninitialised memory
        self.recorded = (0, 0)  # the rows and the width of the CUDA graph in hand

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.kv.device)

    def widen(self, rows: int, length: int) -> None:
        if length > self.width:
            old = self.width
            self.width = _round_up(length)
            self.kv[:, :, :rows, :, old : self.width] = 0  # a mask does not hide a stray NaN

    def prefill(self, prompts: list[list[int]], pack_tokens: int) -> Tensor:
        """Put prompt i in row i. Returns the hidden state of each prompt's last token: [rows, hidden]."""
        self.width = 0  # an earlier wave may have used fewer rows
        self.widen(len(prompts), max(map(len, prompts)))
        last = {}
        for pack in make_packs(prompts, pack_tokens):
            places = []
            for row, path in pack.paths.items():
                places += [(row, column, node) for column, node in enumerate(path)]
            rows, columns, nodes = self._tensor(places).T
            hidden = read_pack(self.model, pack, keep=partial(self._store, rows, columns, nodes))
            for row, path in pack.paths.items():
                last[row] = hidden[path[-1]].clone()
        return torch.stack([last[row] for row in range(len(prompts))])

    def _store(
        self, rows: Tensor, columns: Tensor, nodes: Tensor, layer: int, k: Tensor, v: Tensor
    ) -> None:
        self.kv[layer, 0, rows, :, columns] = k[nodes]
        self.kv[layer, 1, rows, :, columns] = v[nodes]

    def branch(self, branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Give each (row, next token) a row among the first len(branches), with few copies. Returns them by row."""
        stay = {row: (row, token) for row, token in branches if row < len(branches)}
        movers = iter([branch for branch in branches if stay.get(branch[0]) != branch])
        seated, parents, children = [], [], []
        for row in range(len(branches)):
            if row in stay:
                seated.append(stay[row])
            else:
                parent, token = next(movers)
                seated.append((parent, token))
                parents.append(parent)
                children.append(row)
        if parents:
            source, target = self._tensor([parents, children])
            for layer in self.kv[..., : self.width, :]:
                layer[:, target] = layer[:, source]
        return seated

    def decode(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Append one token to each of the first rows. Returns their hidden states: [rows, hidden]."""
        rows = torch.arange(len(tokens), device=tokens.device)
        visible = torch.arange(self.width, device=tokens.device) <= positions[:, None, None, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.kv[layer, :, : len(rows), :, : self.width]
            keys[rows, :, positions] = k
            values[rows, :, positions] = v
            # The query heads that share a KV head pose as several queries of it, so K and V are never copied.
            return _attention(q.unflatten(1, (k.shape[1], -1)), keys, values, visible)

        return _forward(self.model, tokens, self.rope[:, positions], attend)

    def replay(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """`decode` for a GPU, which runs kernels faster than Python can launch them: record them once, then replay."""
        # A graph has fixed shapes, so rows too come in blocks. The spare ones write to cache rows that nobody holds.
        rows = min(_round_up(len(tokens)), self.kv.shape[2])
        if self.recorded != (rows, self.width):
            self.recorded = (rows, self.width)
            self.inputs = tokens.new_zeros(2, rows)
            self.graph = CUDAGraph()
            with torch.cuda.graph(self.graph, stream=_side_stream(tokens.device)):
                self.hidden = self.decode(*self.inputs)
        self.inputs[:, : len(tokens)] = torch.stack([tokens, positions])
        self.graph.replay()
        return self.hidden[: len(tokens)]


# ---- Sampling ----


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # the new tokens, with the one that stopped it
    # at the temperature (1 if greedy), before top-p
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # False: it ran out of tokens


def _draw(probs: Tensor, top_p: float) -> Tensor:
    """One token [rows, 1] from the nucleus of each row of probs [rows, vocabulary], without sorting."""
    cumulative = probs.cumsum(-1)
    point = (1 - torch.rand(len(probs), 1, device=probs.device)) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, point)
    if top_p < 1:
        # A token is outside the nucleus if likelier ones already add up to top_p. Then draw again among those.
        likelier = probs * (probs > probs.gather(1, tokens))
        outside = (likelier.sum(-1) >= top_p).nonzero()[:, 0]
        if len(outside):
            tokens[outside] = _draw(likelier[outside], top_p)
    return tokens


def _choose(
    logits: Tensor, rows: list[int], temperature: float, top_p: float
) -> Iterator[tuple[int, float]]:
    """A token and its log-prob for each entry of `rows`. Entries that name the same row draw independently."""
    probs = (logits.float() / (temperature or 1)).softmax(-1)
    probs = probs[torch.tensor(rows, device=logits.device)]
    tokens = _draw(probs, top_p) if temperature else probs.argmax(-1, keepdim=True)
    logprobs = probs.gather(1, tokens).log()
    return zip(tokens[:, 0].tolist(), logprobs[:, 0].tolist())


@torch.no_grad()
def generate(
    model: _Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    top_p: float = 1.0,
    stop_ids: Collection[int] = (),  # none by default, not even the model's end token
    # to stop on text: lambda ids: "END" in tokenizer.decode(ids)
    stop: Callable[[list[int]], bool] | None = None,
    # len(tokenizer), for a model that has more output rows than real tokens
    vocab_size: int | None = None,
    # of a prompt and its sample together; by default the model's own limit
    max_length: int | None = None,
    cache_tokens: int = 2**16,  # prompts go in waves, each with a cache of about this many tokens
    pack_tokens: int = 512,  # prompts are read this many tokens at a time
) -> list[Sample]:
    """One sample for each prompt, drawn with torch's global random generator."""
    check_supported(model.config)
    if temperature < 0 or not 0 < top_p <= 1 or not all(map(len, prompts)):
        raise ValueError(
            "generate needs temperature >= 0, 0 < top_p <= 1 and at least one token in every prompt"
        )
    samples = [Sample() for _ in prompts]
    max_length = max_length or model.config.max_position_embeddings
    room = [min(max_new_tokens, max_length - len(prompt)) for prompt in prompts]
    todo = [i for i in range(len(prompts)) if room[i] > 0]
    length = max((len(prompts[i]) + room[i] for i in todo), default=1)
    size = max(1, cache_tokens // (length + _BLOCK))
    cache = _Cache(model, min(size, len(todo)), length)
    decode = cache.replay if model.device.type == "cuda" else cache.decode

    for start in range(0, len(todo), size):
        equal = defaultdict(list)
        for i in todo[start : start + size]:
            equal[tuple(prompts[i])].append(i)
        # groups[r]: the samples that are equal so far, and share cache row r
        groups = list(equal.values())
        hidden = cache.prefill([list(prompt) for prompt in equal], pack_tokens)
        while True:
            live = []
            for row, group in enumerate(groups):
                live += [(row, i) for i in group]
            logits = model.lm_head(hidden)[:, :vocab_size]
            chosen = _choose(logits, [row for row, _ in live], temperature, top_p)
            branches = defaultdict(list)
            for (row, i), (token, logprob) in zip(live, chosen):
                sample = samples[i]
                sample.ids.append(token)
                sample.logprobs.append(logprob)
                sample.stopped = token in stop_ids or bool(stop and stop(sample.ids))
                # A finished sample gives up its row.
                if not sample.stopped and len(sample.ids) < room[i]:
                    branches[row, token].append(i)
            if not branches:
                break
            seated = cache.branch(list(branches))
            groups = [branches[branch] for branch in seated]
            positions = [len(prompts[i]) + len(samples[i].ids) - 1 for i, *_ in groups]
            cache.widen(len(groups), max(positions) + 1)
            tokens = [token for _, token in seated]
            hidden = decode(*torch.tensor([tokens, positions], device=model.device))
    return samples
