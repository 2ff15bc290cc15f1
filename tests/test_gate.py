"""The start-up check passes a sound fast path, and catches one that is broken on purpose."""

import math

import pytest
import torch
from conftest import ROOT, quick, small_model
from test_generate import graphs, shortcut  # noqa: F401  (fixtures)

import generate
import msarl
from msarl_kit import gate, machine, toy

TRAINED = str(ROOT / "docs/agents/reasoner")


@pytest.fixture(autouse=True)
def bf16_anywhere(monkeypatch):
    monkeypatch.setattr(machine, "has_bf16", lambda device: True)


def saved(model, folder):
    model.save_pretrained(folder)
    toy.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("bf16, lora, training", [(False, 0, True), (True, 0, True), (True, 2, True), (True, 0, False)])
def test_sound_models_pass_in_silence(tmp_path, capsys, bf16, lora, training):
    noisy = small_model("Qwen2", vocab_size=160)
    noisy.model.layers[0].self_attn.k_proj.bias.data.normal_(std=100)  # as in Qwen2.5, where bf16 is coarse
    quiet = small_model(vocab_size=160, num_hidden_layers=1, initializer_range=0.01)
    quiet.lm_head.weight.data *= 500  # positions hardly matter, and only the logits' last bit differs
    names = ["toy", TRAINED, saved(noisy, tmp_path / "noisy"), saved(quiet, tmp_path / "quiet")]
    capsys.readouterr()
    for name in names:
        team = msarl.load_team(quick(model=name, bf16=bf16, lora=lora), training=training)
        assert team.reasoner.fast and team.helper.fast
    assert not capsys.readouterr().err


def expand_keys_again(monkeypatch):
    """With `shortcut`, this is the fault that the prefill once had on CUDA."""
    sound = generate._attention

    def attention(q, k, v, mask):
        if mask.dim() > 2:  # a decode step
            return sound(q, k, v, mask)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # a batch of single heads, with a stride of 0
        k, v = (x.as_strided(x.shape, (x.stride(0), 0, *x.stride()[2:])) for x in (k, v))
        return sound(q, k, v, mask).transpose(0, 1)

    monkeypatch.setattr(generate, "_attention", attention)


def decode_a_position_late(monkeypatch):
    sound = generate._Cache._step
    monkeypatch.setattr(generate._Cache, "_step", lambda cache, inputs, width: sound(cache, inputs + torch.tensor([[0], [1]]), width))


def fork_without_copying(monkeypatch):
    sound = generate._Cache.branch

    def branch(cache, parents):
        before = cache.kv.clone()
        order = sound(cache, parents)
        cache.kv.copy_(before)
        return order

    monkeypatch.setattr(generate._Cache, "branch", branch)


def forget_rope_in_both(monkeypatch):
    monkeypatch.setattr(generate, "_rotate", lambda x, rope: x)


def spoil_the_backward_pass(monkeypatch):
    sound = generate._rotate

    def rotate(x, rope):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * math.nan)
        return sound(x, rope)

    monkeypatch.setattr(generate, "_rotate", rotate)


def raise_in_a_kernel(monkeypatch):
    def attention(*_):
        raise RuntimeError("CUDA error: no kernel image\nFor debugging, consider...")

    monkeypatch.setattr(generate, "_attention", attention)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "sabotage",
    [expand_keys_again, decode_a_position_late, fork_without_copying, forget_rope_in_both, spoil_the_backward_pass, raise_in_a_kernel],
)
def test_a_broken_fast_path_gets_one_line_and_is_left(shortcut, monkeypatch, capsys, sabotage, bf16):  # noqa: F811
    sabotage(monkeypatch)
    settings = quick(model=TRAINED, bf16=bf16, mode="cot", turn_tokens=4)
    team = msarl.load_team(settings)
    (line,) = capsys.readouterr().err.splitlines()
    assert "failed its check" in line and not team.reasoner.fast
    rows = [leaf.reasoner.with_advantage(1.0) for leaf in msarl.rollout(team, [msarl.Problem("What is 2 + 2?", "4")], m=4)]
    health = msarl.update(team.reasoner, msarl.adam(team.reasoner, 1e-4), rows, settings)
    assert health["grad_norm"] > 0 and health["sampler_gap"] < (0.05 if bf16 else 1e-5)


def test_a_cache_that_never_widens_is_caught(monkeypatch):
    sound = generate._Cache._step
    monkeypatch.setattr(generate._Cache, "_step", lambda cache, inputs, width: sound(cache, inputs, min(width, 256)))
    assert not msarl.load_team(quick(model=TRAINED)).reasoner.fast


def test_expanded_keys_pass_on_a_kernel_without_the_shortcut(monkeypatch):
    expand_keys_again(monkeypatch)
    assert msarl.load_team(quick(model=TRAINED)).reasoner.fast


def test_on_a_gpu_it_goes_through_graphs_of_two_widths(graphs):  # noqa: F811
    assert msarl.load_team(quick()).reasoner.fast and len(graphs) >= 2


def test_it_leaves_the_random_state_and_the_gradients_alone():
    agent = msarl.load_team(quick()).reasoner
    state = torch.get_rng_state()
    with torch.no_grad():  # as a caller might have it
        assert gate.passes(agent, "toy", quick(), training=True)
    assert torch.equal(state, torch.get_rng_state())
    assert all(weight.grad is None for weight in agent.model.parameters())


def test_no_fast_skips_it(monkeypatch, capsys):
    raise_in_a_kernel(monkeypatch)
    team = msarl.load_team(quick(fast=False))
    assert not team.reasoner.fast and not team.helper.fast and not capsys.readouterr().err


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_are_not_numbers_are_refused(tmp_path, value):
    model = small_model(vocab_size=160)
    model.model.embed_tokens.weight.data[159, 0] = value  # no prompt would ever show this one
    with pytest.raises(ValueError, match="NaN or infinite, such as model.embed_tokens.weight"):
        msarl.load_team(quick(model=saved(model, tmp_path)))
