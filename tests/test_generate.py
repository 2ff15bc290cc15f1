import math
import random
from collections import Counter

import pytest
import torch
from conftest import small_model

import generate as module
from generate import _Cache, _draw, generate, make_packs, read_pack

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
def test_forking_and_finishing_rows_match_transformers(family, cache_tokens):
    model, prompts = small_model(family), ragged(0) * 4
    limits = dict(cache_tokens=cache_tokens, pack_tokens=50, vocab_size=9, max_new_tokens=45)
    samples = generate(model, prompts, temperature=0.7, top_p=0.95, stop_ids=[0, 7], **limits)
    assert len({len(sample.ids) for sample in samples}) > 3
    for prompt, sample in zip(prompts, samples):
        assert sample.logprobs == pytest.approx(reference(model, prompt, sample.ids, 0.7, 9), abs=1e-4)
        assert max(sample.ids) < 9 and not {0, 7} & set(sample.ids[:-1])
        assert sample.stopped == (sample.ids[-1] in (0, 7))
        assert sample.stopped or len(sample.ids) == 45


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_model_generate_with_checkpointing_on(family):
    model, prompts = small_model(family), ragged(1, 3)
    model.generation_config.eos_token_id = None
    expected = [model.generate(torch.tensor([p]), max_new_tokens=40)[0, len(p) :].tolist() for p in prompts]
    model.model.gradient_checkpointing = True
    assert [s.ids for s in generate(model.train(), prompts, max_new_tokens=40, temperature=0)] == expected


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


def test_bf16_model_computes_in_bf16_with_unrounded_rope():
    model = small_model()
    exact = module._rope_table(model, 256)
    model.to(torch.bfloat16)
    assert torch.equal(module._rope_table(model, 256), exact)
    assert _Cache(model, 1, 4).kv.dtype == torch.bfloat16
    (sample,) = generate(model, [[1, 2, 3]], max_new_tokens=5)
    assert sample.logprobs == pytest.approx(reference(model.float(), [1, 2, 3], sample.ids), abs=0.1)


def test_uninitialised_cache_memory_is_never_read(monkeypatch):
    model = small_model()
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: torch.full(shape, math.nan, **options))
    samples = generate(model, ragged(2) * 3, max_new_tokens=50, stop_ids=[0])
    # Two waves, of which the second needs rows that the first never touched.
    samples += generate(model, [[1, 3]] * 4 + [[4], [5], [6], [7]], max_new_tokens=4, temperature=0, cache_tokens=152)
    assert all(math.isfinite(p) for sample in samples for p in sample.logprobs)


@pytest.mark.parametrize("seed", range(5))
def test_packed_sequences_equal_their_solo_runs(seed):
    model, sequences = small_model("Qwen3"), ragged(seed, 10)
    sequences += [sequences[0], sequences[1][:1], sequences[2] + [5]]
    packs = make_packs(sequences, 60)
    assert sorted(i for pack in packs for i in pack.paths) == list(range(len(sequences)))
    for pack in packs:
        assert len(pack.ids) <= 60
        hidden = read_pack(model, pack)
        for i, path in pack.paths.items():
            solo = model.model(torch.tensor([sequences[i]])).last_hidden_state[0]
            torch.testing.assert_close(hidden[path], solo, atol=1e-4, rtol=0)


def test_no_prefix_is_computed_twice_and_finished_rows_cost_nothing():
    model, seen = small_model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: seen.append(len(inputs[0])))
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


def test_limits_and_stops_apply_row_by_row():
    model = small_model()
    samples = generate(model, [[1] * 10, [1] * 8, [0]], max_new_tokens=5, max_length=10)
    assert [(len(s.ids), s.stopped) for s in samples] == [(0, False), (2, False), (5, False)]
    (sample,) = generate(model, [[1]], max_new_tokens=9, stop=lambda ids: len(ids) == 3)
    assert (len(sample.ids), sample.stopped) == (3, True)
    assert generate(model, [], max_new_tokens=5) == []


def test_what_the_cache_would_get_wrong_is_refused():
    with pytest.raises(ValueError, match="sliding"):
        model = small_model("Qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=0)
        generate(model, [[1]], max_new_tokens=1)
    with pytest.raises(ValueError, match="mistral"):
        generate(small_model("Mistral"), [[1]], max_new_tokens=1)
    with pytest.raises(ValueError, match="every prompt"):
        generate(small_model(), [[]], max_new_tokens=1)
