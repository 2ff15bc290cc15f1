"""Sampling with a hand-written KV cache, over the weights of a Llama, Qwen2 or Qwen3 model.

RL asks for many continuations of few prompts, and their lengths differ widely. So:

- Compute no prefix twice. Prompts are read as a prefix tree, and samples share a cache row until
  they differ.
- Leave no row idle. `generate`, at the bottom, is one loop: advance every row by a token, and admit
  waiting prompts to the rows that finished samples gave up.

Any other model takes the same loop on its own forward pass and cache, one whole batch at a time.

>>> from transformers import LlamaConfig, LlamaForCausalLM
>>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
>>> model = LlamaForCausalLM(config)
>>> samples = generate(model, [[1, 2, 3], [4]] * 2, max_new_tokens=5, temperature=0.7, top_p=0.95)
>>> [len(sample.ids) for sample in samples]
[5, 5, 5, 5]
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, pad, rms_norm, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

__all__ = ["Sample", "generate"]

_Model = Any  # a transformers causal language model
# q [tokens, heads, head size] and kv [tokens, 2, KV heads, head size] -> the mixed values
_Attend = Callable[[Tensor, Tensor], Tensor]
_Linears = Callable[[Tensor], Sequence[Tensor]]  # several linear layers that read the same input
# Any attention kernel but cuDNN's, which is built anew for each shape, while ours keep changing.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


# ---- The model, in our own layer loop, so that attention is ours to define ----


def has_fast_path(model: _Model) -> bool:
    """Does this file compute what the model's own forward pass would?"""
    if type(model).__name__ not in ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"):
        return False
    for name, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # We would skip a user's hook. Those that transformers leaves behind change nothing.
        if any(not str(hook.__module__).startswith("transformers.") for hook in hooks):
            return False
        # We read a plain linear layer, or an adapter on one whose `merged()` is the whole weight.
        base = getattr(module, "base", None) if hasattr(module, "merged") else module
        if name.endswith(("_proj", "lm_head")) and type(base) is not nn.Linear:
            return False
    slides = "sliding_attention" in getattr(model.config, "layer_types", ())
    rope = model.config.rope_parameters["rope_type"]
    return not slides and rope in ("default", "linear", "llama3", "yarn")


def _rope_table(model: _Model, length: int) -> Tensor:
    """The cosines and signed sines of every position: [2, length, 1, head size]."""
    # Built afresh, because model.to(bfloat16) rounds the frequencies in the model's own copy.
    with torch.device(model.device):
        rotary = type(model.model.rotary_emb)(model.config)
        cos, sin = rotary(torch.zeros(1, dtype=torch.float32), torch.arange(length)[None])
    sin[..., : sin.shape[-1] // 2] *= -1
    return torch.cat([cos, sin])[:, :, None]


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """The halves (a, b) of each head become (a cos - b sin, b cos + a sin)."""
    swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return x * rope[0] + swapped * rope[1]


@sdpa_kernel(_KERNELS)
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """softmax(q k / sqrt(head size)) v, over the keys that the mask leaves."""
    return scaled_dot_product_attention(q, k, v, mask)


def _norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight.to(x.dtype)
    return rms_norm(x, weight.shape, weight, module.variance_epsilon)


def _apart(*modules: Any) -> _Linears:
    """The model's own modules, for training."""
    return lambda x: [module(x) for module in modules]


def _fused(*modules: Any, dtype: torch.dtype) -> _Linears:
    """For sampling, where the weights stand still: one product, on a copy of them in `dtype`."""
    weights, biases = [], []
    for module in modules:
        base = getattr(module, "base", module)
        with torch.autocast(base.weight.device.type, enabled=False):  # merge first, then round
            weight = base.weight if module is base else module.merged()
        weights.append(weight.to(dtype))
        biases.append(weight.new_zeros(len(weight)) if base.bias is None else base.bias)
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = torch.cat(biases).to(dtype) if any(map(torch.any, biases)) else None
    sizes = [len(part) for part in weights]
    return lambda x: linear(x, weight, bias).split(sizes, dim=-1)


def _layer(layer: Any, join: Callable[..., _Linears]) -> Callable[..., Tensor]:
    """One layer, as a function of x [tokens, hidden]. `join` is `_apart` or `_fused`."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv_proj = join(attention.q_proj, attention.k_proj, attention.v_proj)
    gate_up_proj = join(mlp.gate_proj, mlp.up_proj)
    o_proj, down_proj = join(attention.o_proj), join(mlp.down_proj)

    def run(x: Tensor, rope: Tensor, attend: _Attend) -> Tensor:
        heads = (len(x), -1, attention.head_dim)  # [tokens, heads, head size]
        q, k, v = (part.view(heads) for part in qkv_proj(_norm(layer.input_layernorm, x)))
        if hasattr(attention, "q_norm"):  # Qwen3
            q, k = _norm(attention.q_norm, q), _norm(attention.k_norm, k)
        q, k = _rotate(torch.cat([q, k], dim=1), rope).to(v.dtype).split(q.shape[1], dim=1)
        mixed = attend(q, torch.stack([k, v], dim=1))
        x = x + o_proj(mixed.reshape(len(x), -1))[0]
        gate, up = gate_up_proj(_norm(layer.post_attention_layernorm, x))
        return x + down_proj(mlp.act_fn(gate) * up)[0]

    return run


# ---- Many sequences as one prefix tree: for prompts here, and for the trainer's rollouts ----


@dataclass
class Pack:
    """[7, 8, 1] and [7, 8, 2] become the ids [7, 8, 1, 2], with paths [0, 1, 2] and [0, 1, 3]."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # sequence number -> places in `ids`


def _shared_length(first: list[int], second: list[int]) -> int:
    for length, (a, b) in enumerate(zip(first, second)):
        if a != b:
            return length
    return min(len(first), len(second))


def make_packs(sequences: Sequence[list[int]], budget: int) -> list[Pack]:
    """Split sequences into prefix trees of at most `budget` tokens. A longer one stands alone."""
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


def _tree_attention(pack: Pack, device: torch.device) -> _Attend:
    """Attention in which each token of the pack sees itself and its ancestors."""
    # The tree is stored depth first, so a token is seen by one unbroken run of queries: from itself
    # to its last descendant.
    ends = [0] * len(pack.ids)
    for path in pack.paths.values():
        for node in path:
            ends[node] = path[-1]
    end = torch.tensor(ends, device="cpu")  # picking keys on a GPU would make the host wait
    order = torch.arange(len(ends), device="cpu")

    # Most of [queries, keys] is hidden, so each block of queries takes only the keys that it sees.
    # Smaller blocks would waste fewer scores, but launch more kernels.
    size = min(max(math.ceil(len(ends) / 8), 128), 512)
    blocks = []
    for queries in order[:, None].split(size):  # [queries, 1]
        keys = order[(order <= queries[-1]) & (queries[0] <= end)]
        visible = (keys <= queries) & (queries <= end[keys])  # [queries, keys]
        blocks.append((keys.to(device), visible.to(device)))

    def attend(q: Tensor, kv: Tensor) -> Tensor:
        # Each head gets its own copy of the keys and values that it shares. An expanded view would
        # save memory, but CUDA's kernel then reads the wrong row of the mask (pytorch 191937).
        kv = kv.repeat_interleave(q.shape[1] // kv.shape[2], dim=2)
        mixed = []
        for block, (keys, visible) in zip(q.split(size), blocks):
            # No key is picked twice, so the backward pass has no sum whose order could vary.
            k, v = kv.index_select(0, keys).permute(1, 2, 0, 3)  # each [heads, keys, head size]
            by_head = _attention(block.transpose(0, 1)[None], k[None], v[None], visible)
            mixed.append(by_head[0].transpose(0, 1))
        return torch.cat(mixed)

    return attend


def forward_pack(model: _Model, pack: Pack, recompute: bool = False) -> Tensor:
    """Run the model on a pack: [tokens, hidden]. `recompute` saves memory, for a second pass."""
    ids, positions = torch.tensor([pack.ids, pack.positions], device=model.device)
    rope = _rope_table(model, max(pack.positions) + 1)[:, positions]
    attend = _tree_attention(pack, model.device)
    x = model.model.embed_tokens(ids)
    for layer in model.model.layers:
        run = partial(_layer(layer, _apart), rope=rope, attend=attend)
        x = checkpoint(run, x, use_reentrant=False) if recompute else run(x)
    return model.model.norm(x)


# ---- CUDA graphs: a GPU runs kernels faster than Python launches them, so record and replay ----

_GRAPH_DEVICES = ["cuda"]
_side_stream = lru_cache()(torch.cuda.Stream)  # one for each GPU, to record on


def _record(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A function that runs the kernels of `step` again, on the same memory, with no Python."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_side_stream(device)):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


# ---- The KV cache ----


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


class _Cache:
    """Keys and values, allocated once. The rows in use come first, and each has its own length."""

    def __init__(self, model: _Model, tokens: int, jobs: list["_Job"]) -> None:
        """As many rows as `tokens` allows, each long enough for any of the jobs. At least one."""
        length = max((len(job.prompt) + job.room for job in jobs), default=1)
        self.model, self.device = model, model.device
        self.dtype = model.dtype
        if torch.is_autocast_enabled(self.device.type):
            self.dtype = torch.get_autocast_dtype(self.device.type)
        fused = partial(_fused, dtype=self.dtype)
        self.layers = [_layer(layer, fused) for layer in model.model.layers]
        self.head = fused(model.lm_head)
        self.rope = _rope_table(model, length)

        self.max_width = _round_up(length, 32)
        self.capacity = max(1, min(len(jobs), tokens // self.max_width))
        head_size = model.model.layers[0].self_attn.head_dim
        shape = (self.capacity, model.config.num_key_value_heads, self.max_width, head_size)
        # [layer, keys or values, row, KV head, position, head size]. Zeros: a mask hides no NaN.
        self.kv = torch.zeros(len(self.layers), 2, *shape, dtype=self.dtype, device=self.device)
        self.lengths: list[int] = []  # of the rows in use
        self.graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor]]] = {}

    def _forward(self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Ids [tokens] -> hidden states [tokens, hidden]. `attend` also gets the layer's cache."""
        rope = self.rope[:, positions]
        x = self.model.model.embed_tokens(ids)
        for layer, cached in zip(self.layers, self.kv):
            x = layer(x, rope, partial(attend, cached))
        return self.model.model.norm(x)

    def prefill(self, prompts: list[list[int]], pack_tokens: int) -> Tensor:
        """Add a row for each prompt. Returns each one's next logits: [prompts, vocabulary]."""
        first = len(self.lengths)
        self.lengths += [len(prompt) for prompt in prompts]
        last: dict[int, Tensor] = {}
        for pack in make_packs(prompts, pack_tokens):
            last.update(zip(pack.paths, self._read(pack, first)))
        return self.head(torch.stack([last[number] for number in range(len(prompts))]))[0]

    def _read(self, pack: Pack, first: int) -> Tensor:
        """Store sequence i of the pack in row first + i. Returns each one's last hidden state."""
        places = [(first + i, node) for i, path in pack.paths.items() for node in path]
        rows, nodes = torch.tensor(places, device=self.device).T
        ids, positions = torch.tensor([pack.ids, pack.positions], device=self.device)
        columns = positions[nodes]
        attend_in_tree = _tree_attention(pack, self.device)

        def attend(cached: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            cached[:, rows, :, columns] = kv.index_select(0, nodes)
            return attend_in_tree(q, kv)

        hidden = self._forward(ids, positions, attend)
        return hidden[[path[-1] for path in pack.paths.values()]]

    def branch(self, parents: list[int]) -> list[int]:
        """Replace the rows by a copy of each of `parents`. Returns the branch in each row.

        Parents [2, 0, 0] give [1, 2, 0]: rows 0 and 2 stay, and row 1 becomes a copy of row 0.
        """
        # To copy little, a row's first branch stays where it is, and the others fill the gaps.
        seated: dict[int, int] = {}
        for branch, parent in enumerate(parents):
            if parent < len(parents):
                seated.setdefault(parent, branch)
        movers = sorted(set(range(len(parents))) - set(seated.values()))
        gaps = [row for row in range(len(parents)) if row not in seated]
        for row, branch in zip(gaps, movers):
            used = self.kv[..., : self.lengths[parents[branch]], :]
            used[:, :, row] = used[:, :, parents[branch]]  # a gap is nobody's parent
            seated[row] = branch
        order = [seated[row] for row in range(len(parents))]
        self.lengths = [self.lengths[parents[branch]] for branch in order]
        return order

    def decode(self, tokens: list[int]) -> Tensor:
        """Append a token to each row. Returns their next logits: [rows, vocabulary]."""
        inputs = torch.tensor([tokens, self.lengths], device=self.device)
        self.lengths = [length + 1 for length in self.lengths]
        # Attention reads only the columns in use. Each width needs a graph, so they come in steps.
        run, step = (self._replay, 256) if self.device.type in _GRAPH_DEVICES else (self._step, 32)
        return self.head(run(inputs, min(_round_up(max(self.lengths), step), self.max_width)))[0]

    def _step(self, inputs: Tensor, width: int) -> Tensor:
        """The tensor work of `decode`. A graph records it, so it reads nothing back to the host."""
        tokens, positions = inputs
        rows = torch.arange(len(tokens), device=self.device)
        columns = torch.arange(width, device=self.device)
        unseen = columns > positions[:, None, None, None]  # [rows, 1, 1, width]
        mask = torch.zeros_like(unseen, dtype=self.dtype).masked_fill(unseen, -math.inf)

        def attend(cached: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            cached[:, rows, :, positions] = kv
            k, v = cached[:, : len(rows), :, :width]
            # Heads that share a KV head pose as several queries of it, so k and v stay in place.
            return _attention(q.unflatten(1, (k.shape[1], -1)), k, v, mask)

        return self._forward(tokens, positions, attend)

    def _replay(self, inputs: Tensor, width: int) -> Tensor:
        """`_step`, by a graph. Its shapes are fixed, so rows come in 32, 64, 128 and so on."""
        live = inputs.shape[1]
        rows = min(max(32, 2 ** math.ceil(math.log2(live))), self.capacity)
        if (rows, width) not in self.graphs:
            buffer = pad(inputs, (0, rows - live))
            step = partial(self._step, buffer, width)
            self.graphs[rows, width] = buffer, _record(step, self.device)
        buffer, replay = self.graphs[rows, width]
        # Spare rows write nonsense past the rows in use. It is overwritten before it is unmasked.
        buffer[:, :live] = inputs
        return replay()[:live]


class _SlowCache:
    """`_Cache`'s three methods, by the model's own forward pass, on prompts padded on the left."""

    def __init__(self, model: _Model, tokens: int, jobs: list["_Job"]) -> None:
        longest_prompt = max((len(job.prompt) for job in jobs), default=1)
        most_room = max((job.room for job in jobs), default=0)
        self.model, self.capacity = model, max(1, tokens // (longest_prompt + most_room))

    def prefill(self, prompts: list[list[int]], pack_tokens: int) -> Tensor:
        # Even widths, since transformers too can meet the CUDA fault that `_tree_attention` avoids.
        width = _round_up(max(map(len, prompts)), 2)
        piece = 2 * max(1, pack_tokens // len(prompts) // 2)
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=self.model.device)
        self.ids = ids[:, :0]  # [rows, columns read so far]
        self.past: dict[str, Any] = {}  # the model's cache, under whichever name it gives it
        if re.search("Mamba|Recurrent|Rwkv", repr(self.model)):
            piece = width  # these layers would forget one piece as they begin the next
        for columns in ids.split(piece, dim=1):
            logits = self._forward(columns)
        return logits

    def branch(self, parents: list[int]) -> list[int]:
        if parents != list(range(len(self.ids))):
            self.ids = self.ids[parents]
            for cache in self.past.values():
                cache.reorder_cache(self.ids.new_tensor(parents))
        return list(range(len(parents)))

    def decode(self, tokens: list[int]) -> Tensor:
        return self._forward(self.ids.new_tensor(tokens)[:, None])

    @sdpa_kernel(_KERNELS)
    def _forward(self, ids: Tensor) -> Tensor:
        self.ids = torch.cat([self.ids, ids], dim=1)
        mask = (self.ids >= 0).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if "mamba" in self.model.config.model_type:  # with no attention, it masks only new tokens
            mask = mask[:, -ids.shape[1] :]
        inputs = dict(attention_mask=mask, position_ids=positions, **self.past)
        output = self.model(ids.clamp(min=0), **inputs, use_cache=True, logits_to_keep=1)
        self.past = {name: part for name, part in output.items() if hasattr(part, "reorder_cache")}
        if not self.past:  # RecurrentGemma returns no cache, so each row is read again
            return torch.cat([self.model(row[None, row >= 0]).logits[:, -1] for row in self.ids])
        return output.logits[:, -1]


# ---- Sampling ----


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # the new tokens, with the one that stopped it
    # At the temperature (1 if greedy), and before top-p.
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # False: it ran out of tokens


@dataclass
class _Job:
    prompt: list[int]
    room: int  # the most tokens that it may add
    sample: Sample = field(default_factory=Sample)


_Group = list[_Job]  # the jobs that are equal so far, and so share a row of the cache


def _admit(waiting: list[_Job], rows: list[_Group], capacity: int) -> list[_Group]:
    """Take the next batch off `waiting`, which is sorted by prompt, if there is room for one."""
    free = capacity - sum(map(len, rows))  # every job may come to need a row of its own
    if free < min(len(waiting), 16, capacity / 2):  # wait for more, so as to read siblings together
        return []
    equal = defaultdict(list)
    for job in waiting[:free]:
        equal[tuple(job.prompt)].append(job)
    del waiting[:free]
    return list(equal.values())


def _draw(probs: Tensor, top_p: float) -> Tensor:
    """One token [rows, 1] from the nucleus of each row of probs [rows, vocabulary], unsorted."""
    cumulative = probs.cumsum(-1)
    point = (1 - torch.rand(len(probs), 1, device=probs.device)) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, point).clamp_(max=probs.shape[1] - 1)  # in case of NaN
    if top_p < 1:
        # A token is outside the nucleus if likelier ones add up to top_p. Then draw among those.
        likelier = torch.gt(probs, probs.gather(1, tokens), out=cumulative).mul_(probs)
        outside = (likelier.sum(-1) >= top_p).nonzero()[:, 0]
        if len(outside):
            tokens[outside] = _draw(likelier[outside], top_p)
    return tokens


def _extend(rows: list[_Group], logits: Tensor, temperature: float, top_p: float) -> None:
    """Add a token to every sample, from logits [rows, vocabulary]. Each draws independently."""
    jobs = [job for row in rows for job in row]
    places = [place for place, row in enumerate(rows) for _ in row]
    logits = logits.index_select(0, torch.tensor(places, device=logits.device))
    probs = logits.float().div_(temperature or 1).softmax(-1)
    tokens = _draw(probs, top_p) if temperature else probs.argmax(-1, keepdim=True)
    logprobs = probs.gather(1, tokens).log()
    for job, token, logprob in zip(jobs, tokens[:, 0].tolist(), logprobs[:, 0].tolist()):
        if math.isnan(logprob):
            raise ValueError("the model's logits are NaN: its weights are damaged or have diverged")
        job.sample.ids.append(token)
        job.sample.logprobs.append(logprob)


def _regroup(rows: list[_Group], cache: Any, ends: Callable[[_Job], bool]) -> list[_Group]:
    """Drop the jobs that have ended, and fork each row whose jobs drew different tokens."""
    branches = defaultdict(list)
    for parent, row in enumerate(rows):
        for job in row:
            if not ends(job):
                branches[parent, job.sample.ids[-1]].append(job)
    order = cache.branch([parent for parent, _ in branches])
    forked = list(branches.values())
    return [forked[branch] for branch in order]


@torch.no_grad()
def generate(
    model: _Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    top_p: float = 1.0,
    stop_ids: Collection[int] = (),  # none by default, not even the model's end token
    stop: Callable[[list[int]], bool] | None = None,  # lambda ids: "END" in tokenizer.decode(ids)
    vocab_size: int | None = None,  # len(tokenizer), if the model has more outputs than real tokens
    max_length: int | None = None,  # of a prompt and its sample together; by default the model's
    cache_tokens: int = 2**16,  # the cache's size (one row, if that is more); other prompts wait
    pack_tokens: int = 512,  # prompts are read this many tokens at a time
    fast: bool = True,  # False: use the model's own forward pass and cache, whatever its family
) -> list[Sample]:
    """One sample for each prompt, drawn with torch's global random generator."""
    if temperature < 0 or not 0 < top_p <= 1 or not all(map(len, prompts)):
        raise ValueError(
            "generate needs temperature >= 0, 0 < top_p <= 1 and at least one token in every prompt"
        )

    def ends(job: _Job) -> bool:
        ids = job.sample.ids
        job.sample.stopped = ids[-1] in stop_ids or bool(stop and stop(ids))
        return job.sample.stopped or len(ids) >= job.room

    config = model.config.get_text_config()
    max_length = max_length or int(getattr(config, "max_position_embeddings", 2**31))
    jobs = []
    for prompt in prompts:
        jobs.append(_Job(list(prompt), room=min(max_new_tokens, max_length - len(prompt))))
    waiting = [job for job in jobs if job.room > 0]
    waiting.sort(key=lambda job: job.prompt)  # so that those with a common prefix are neighbours
    fast = fast and has_fast_path(model)
    cache = (_Cache if fast else _SlowCache)(model, cache_tokens, waiting)
    was_training = model.training
    model.eval()  # training mode has dropout, and may turn the model's own cache off

    rows: list[_Group] = []
    while rows or waiting:
        logits = []  # each [rows, vocabulary]
        if rows:
            logits.append(cache.decode([row[0].sample.ids[-1] for row in rows]))
        if (fast or not rows) and (admitted := _admit(waiting, rows, cache.capacity)):
            logits.append(cache.prefill([row[0].prompt for row in admitted], pack_tokens))
            rows += admitted
        _extend(rows, torch.cat(logits)[:, :vocab_size], temperature, top_p)
        rows = _regroup(rows, cache, ends)
    model.train(was_training)
    return [job.sample for job in jobs]
