import math
import random
import weakref
from collections import Counter

import pytest
import torch
from conftest import small_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import generate as module
from generate import _Cache, _draw, generate, make_packs

FAMILIES = ["Llama", "Qwen2", "Qwen3"]


def ragged(seed, count=7):
    rng = random.Random(seed)
    return [[rng.randrange(1, 4) for _ in range(rng.randint(1, 40))] for _ in range(count)]


@torch.no_grad()
def reference(model, prompt, ids, temperature=1.0, vocab=None):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1, :vocab]
    return (logits.float() / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache_tokens", [300, 10_000])
@pytest.mark.parametrize("fast", [True, False])
def test_forking_and_finishing_rows_match_transformers(family, cache_tokens, fast):
    model, prompts = small_model(family), ragged(0) * 4
    limits = dict(cache_tokens=cache_tokens, pack_tokens=50, vocab_size=9, max_new_tokens=45, fast=fast)
    samples = generate(model, prompts, temperature=0.7, top_p=0.95, stop_ids=[0, 7], **limits)
    assert len({len(sample.ids) for sample in samples}) > 3
    for prompt, sample in zip(prompts, samples):
        assert sample.logprobs == pytest.approx(reference(model, prompt, sample.ids, 0.7, 9), abs=1e-4)
        assert max(sample.ids) < 9 and not {0, 7} & set(sample.ids[:-1])
        assert sample.stopped == (sample.ids[-1] in (0, 7))
        assert sample.stopped or len(sample.ids) == 45


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fast", [True, False])
def test_greedy_equals_model_generate_in_training_mode(family, fast):
    model, prompts = small_model(family, attention_dropout=0.5), ragged(1, 3)
    model.generation_config.eos_token_id = None
    expected = [model.generate(torch.tensor([p]), max_new_tokens=40)[0, len(p) :].tolist() for p in prompts]
    model.model.gradient_checkpointing = True
    assert [s.ids for s in generate(model.train(), prompts, max_new_tokens=40, temperature=0, fast=fast)] == expected
    assert model.training


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="default", rope_theta=1e6),
        dict(rope_type="linear", rope_theta=1e4, factor=2.0),
        dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64),
        dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
        | dict(original_max_position_embeddings=32),
    ],
)
def test_rope_variants(rope):
    model, prompt = small_model(rope_parameters=rope), list(range(40)) * 2
    (sample,) = generate(model, [prompt], max_new_tokens=5)
    assert sample.logprobs == pytest.approx(reference(model, prompt, sample.ids), abs=1e-4)


def test_a_bf16_model_gets_unrounded_rope():
    model = small_model()
    exact = _Cache(model, 1, 256, 1).rope
    assert torch.equal(_Cache(model.to(torch.bfloat16), 1, 256, 1).rope, exact)
    (sample,) = generate(model, [[1, 2, 3]], max_new_tokens=5)
    assert sample.logprobs == pytest.approx(reference(model.float(), [1, 2, 3], sample.ids), abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_packed_sequences_equal_their_solo_runs(seed):
    model, sequences = small_model("Qwen3"), ragged(seed, 10)
    sequences += [sequences[0], sequences[1][:1], sequences[2] + [5]]
    packs = make_packs(sequences, 60)
    assert sorted(i for pack in packs for i in pack.paths) == list(range(len(sequences)))
    for pack in packs:
        assert len(pack.ids) <= 60
        ids, positions, visible = pack.tensors(model.device)
        assert len(ids) % 2 == 0
        hidden = model.model(ids[None], visible[None, None], position_ids=positions[None]).last_hidden_state[0]
        for i, path in pack.paths.items():
            solo = model.model(torch.tensor([sequences[i]])).last_hidden_state[0]
            torch.testing.assert_close(hidden[path], solo, atol=1e-4, rtol=0)


def test_no_prefix_is_computed_twice_and_finished_rows_cost_nothing(monkeypatch):
    model = small_model()
    seen = spy(monkeypatch, model.model.embed_tokens, "forward", len)
    samples = generate(model, [[1, 2, 3]] * 20 + [[1, 2, 4]] * 20, max_new_tokens=12, stop_ids=range(8))
    prefixes = {(i // 20, *s.ids[:k]) for i, s in enumerate(samples) for k in range(1, len(s.ids))}
    assert seen[0] == 4 and sum(seen[1:]) == len(prefixes)


@pytest.mark.parametrize("top_p, kept", [(1.0, [0, 1, 2, 3]), (0.9, [0, 1, 3]), (0.6, [1, 3]), (1e-6, [1])])
def test_draws_follow_the_nucleus(top_p, kept):
    torch.manual_seed(0)
    probs = [0.15, 0.5, 0.05, 0.3, 0.0]
    counts = Counter(_draw(torch.tensor(probs).repeat(20_000, 1), top_p)[:, 0].tolist())
    assert sorted(counts) == kept
    for token in kept:
        assert counts[token] / 20_000 == pytest.approx(probs[token] / sum(probs[k] for k in kept), abs=0.012)


def test_forks_are_independent_and_ignore_the_checkpoints_defaults():
    model = small_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    counts = Counter(s.ids[0] for s in generate(model, [[3, 4]] * 4000, max_new_tokens=1, temperature=0.5))
    expected = (model(torch.tensor([[3, 4]])).logits[0, -1] / 0.5).softmax(-1).tolist()
    assert [counts[token] / 4000 for token in range(40)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_limits_and_stops_apply_row_by_row(family):
    model = small_model(family)
    samples = generate(model, [[1] * 10, [1] * 8, [0]], max_new_tokens=5, max_length=10)
    assert [(len(s.ids), s.stopped) for s in samples] == [(0, False), (2, False), (5, False)]
    (sample,) = generate(model, [[1]], max_new_tokens=9, stop=lambda ids: len(ids) == 3)
    assert (len(sample.ids), sample.stopped) == (3, True)
    assert generate(model, [], max_new_tokens=5) == []


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="every prompt"):
        generate(small_model(), [[]], max_new_tokens=1)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("options", [dict(temperature=0), dict(), dict(top_p=0.9)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_logits_are_refused(fast, options, value):
    model = small_model()
    model.model.norm.weight.data[0] = value
    with pytest.raises(ValueError, match="logits are NaN"):
        generate(model, [[1, 2]], max_new_tokens=3, fast=fast, **options)


@pytest.mark.parametrize(
    "changes",
    [
        dict(use_sliding_window=True, sliding_window=4, max_window_layers=0),
        dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)),
    ],
)
def test_a_qwen_that_our_layer_would_get_wrong_matches_transformers(changes):
    model, prompts = small_model("Qwen2", **changes), ragged(0, 3)
    assert_match(model, prompts, generate(model, prompts, max_new_tokens=6))


def assert_match(model, prompts, samples, tolerance=1e-4):
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.logprobs == pytest.approx(reference(model, prompt, sample.ids), abs=tolerance)


def spy(monkeypatch, owner, name, note):
    """A list that gains note(*arguments) after each call of owner.name."""
    notes, original = [], getattr(owner, name)

    def watched(*arguments):
        result = original(*arguments)
        notes.append(note(*arguments))
        return result

    monkeypatch.setattr(owner, name, watched)
    return notes


def stop_at(lengths):
    """A `stop` that ends the samples at these lengths, in the order in which they start."""
    lengths, limits = iter(lengths), {}

    def stop(ids):
        if len(ids) == 1:
            limits[id(ids)] = next(lengths)
        return len(ids) == limits[id(ids)]

    return stop


class Operators(TorchDispatchMode):
    """Notes every operator that runs, with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result


# ---- Admission ----


def test_a_finished_row_goes_to_a_waiting_prompt(monkeypatch):
    steps = spy(monkeypatch, _Cache, "decode", lambda cache, tokens: cache.kv.numel())
    model, prompts = small_model(), [[i] for i in range(8)]
    samples = generate(model, prompts, max_new_tokens=31, stop=stop_at([30, 3, 3, 3] * 2), cache_tokens=128)
    assert [len(sample.ids) for sample in samples] == [30, 3, 3, 3] * 2
    assert len(steps) == 3 + 29  # the second long one starts when the first short ones end; two waves take 58
    assert max(steps) == 128 * (2 * 2 * 2 * 8)  # layers, keys and values, KV heads, head size
    assert_match(model, prompts, samples)


def test_the_slow_path_keeps_to_the_cache():
    model, masks = small_model("Mistral"), []
    prompts = ragged(0, 12)
    with model.register_forward_pre_hook(lambda _, ids, inputs: masks.append(inputs["input_ids"]), with_kwargs=True):
        samples = generate(model, prompts, max_new_tokens=10, stop_ids=[0, 1], cache_tokens=256)
    assert max(map(len, masks)) >= 4 and max(ids.numel() for ids in masks) <= 256
    assert_match(model, prompts, samples)


def test_the_slow_path_inherits_nothing_and_never_passes_the_last_position():
    model = small_model("GPT2", max_position_embeddings=16)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=list(range(30)))
    prompts = [[3] * 13, [4, 5]]
    samples = generate(model, prompts, max_new_tokens=9)
    assert [len(sample.ids) for sample in samples] == [3, 9] and model.generation_config.top_k == 1
    assert_match(model, prompts, samples)


def test_attention_narrows_when_the_long_row_has_gone(monkeypatch):
    widths = spy(monkeypatch, module, "scaled_dot_product_attention", lambda q, k, v, mask: k.shape[2])
    model, prompts = small_model(), [[1] * 100, [2]]
    samples = generate(model, prompts, max_new_tokens=9, max_length=103)
    assert widths[2:] == [128] * 2 * 2 + [32] * 2 * 6  # two layers, after the prefill
    assert_match(model, prompts, samples)


def test_the_global_seed_decides_the_samples():
    def run(seed):
        torch.manual_seed(seed)
        return generate(model, ragged(3) * 3, max_new_tokens=20, top_p=0.9, stop_ids=[0, 1], cache_tokens=400)

    model = small_model()
    assert run(1) == run(1) != run(2)


# ---- Wrapped layers ----


class Adapter(nn.Module):
    """A low-rank adapter that the sampler knows nothing about."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(0.2 * torch.randn(2, base.in_features))
        self.b = nn.Parameter(0.2 * torch.randn(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


class Scaled(nn.Linear):
    """Like a quantised layer: a Linear whose `weight` is not the whole story."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)

    def forward(self, x):
        return 2 * super().forward(x)


def wrapped(model, kind, suffixes=("proj", "lm_head")):
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name.endswith(suffixes):
                setattr(parent, name, kind(child))
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [Adapter, Scaled])
@pytest.mark.parametrize("suffixes", [("proj", "lm_head"), ("v_proj",)])
def test_wrapped_layers_match_transformers(family, kind, suffixes):
    model, prompts = wrapped(small_model(family), kind, suffixes), ragged(4, 3)
    assert_match(model, prompts, generate(model, prompts, max_new_tokens=6))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [None, Adapter])
def test_autocast_stays_close_to_transformers(family, kind):
    model, prompts = small_model(family), ragged(4, 3)
    if kind:
        wrapped(model, kind, ("v_proj",))
    with torch.autocast("cpu", torch.bfloat16):
        samples = generate(model, prompts, max_new_tokens=6)
    assert_match(model, prompts, samples, tolerance=0.15)


# ---- Graphs ----


@pytest.fixture
def graphs(monkeypatch):
    """A stand-in for CUDA graphs. A replay runs the recorded operators on the recorded memory, and no other code."""
    recorded = []

    def record(step, device):
        with Operators() as seen:
            output = step()
        for operator, *_ in seen.calls:  # each of these would need the host
            assert not any(name in str(operator) for name in ("_local_scalar", "nonzero", "lift_fresh"))

        def replay():
            for operator, args, kwargs, result in seen.calls:
                if not operator.is_view:
                    again = operator(*args, **kwargs)
                    for old, new in zip(result, again) if isinstance(result, tuple) else [(result, again)]:
                        old.copy_(new)
            return output

        recorded.append(len(output))
        return replay

    monkeypatch.setattr(module, "_record", record)
    monkeypatch.setattr(module, "_GRAPH_DEVICES", ["cpu"])
    return recorded


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_match_transformers_while_rows_come_and_go(monkeypatch, graphs, family):
    def poison(cache, tokens):
        cache.kv[:, :, len(tokens) :] = 1e4  # as spare rows may leave behind
        return len(tokens), max(cache.lengths) > 256

    model = small_model(family, max_position_embeddings=512)
    prompts = ragged(5, 30) * 3 + [[1] * 250, [2] * 260, [3] * 270]
    steps = spy(monkeypatch, _Cache, "decode", poison)
    batches = spy(monkeypatch, _Cache, "prefill", lambda *_: None)
    samples = generate(model, prompts, max_new_tokens=18, stop_ids=[0, 7, 9], cache_tokens=40 * 288)
    assert_match(model, prompts, samples)
    assert len(batches) > 2 and {is_wide for _, is_wide in steps} == {False, True}
    assert set(graphs) == {32, 40} and len(graphs) <= 4 < len(set(steps))


def test_the_cache_is_freed_on_return(monkeypatch):
    caches = spy(monkeypatch, _Cache, "decode", lambda cache, _: weakref.ref(cache))
    generate(small_model(), [[1]], max_new_tokens=2)
    assert caches[0]() is None  # the update needs its memory, and cannot wait for the garbage collector


# ---- A fault of CUDA's attention ----


@pytest.fixture
def shortcut(monkeypatch):
    """CUDA's memory-efficient attention works in tiles of 64 queries. With no gradient, and keys and values that are
    expanded over the heads, it gives a last tile of one query the first row of the mask (pytorch issue 191937)."""

    sound = nn.functional.scaled_dot_product_attention

    def attention(q, k, v, attn_mask=None, **options):
        is_expanded = k.stride(1) == v.stride(1) == 0
        if attn_mask is not None and q.shape[2] % 64 == 1 and is_expanded and not q.requires_grad:
            first_row = attn_mask[..., :1, :]
            attn_mask = torch.cat([attn_mask[..., :-1, :], first_row], dim=-2)
        return sound(q, k, v, attn_mask, **options)

    monkeypatch.setattr(module, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attention)  # for transformers


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("fast", [True, False])
def test_prompts_that_end_in_a_tile_of_one_query_match_transformers(shortcut, kv_heads, fast):
    model = small_model(num_key_value_heads=kv_heads)
    for length in (65, 129, 193):
        prompts = [random.Random(length).choices(range(40), k=length)] + [[5]] * (not fast)  # padding needs a mask
        assert_match(model, prompts, generate(model, prompts, max_new_tokens=2, fast=fast))


def test_attention_gets_no_expanded_or_misaligned_view(monkeypatch):
    views = spy(monkeypatch, module, "scaled_dot_product_attention", lambda q, k, v, mask: (q, k, v))
    generate(small_model(), ragged(0) * 2, max_new_tokens=3)
    for x in (x for call in views for x in call):
        assert x.stride(-1) == 1 and all(step > 0 and step % 8 == 0 for step in x.stride()[:-1])
