"""What cannot fit fails before any weights load."""

import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from conftest import QUICK, command, flags, quick, refusal
from transformers import AutoConfig

import msarl
from msarl_kit import cli, machine, models
from msarl_kit.machine import GIB

QWEN = AutoConfig.for_model(
    "qwen2", hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12,
    num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True,
)  # fmt: skip
SMOL = AutoConfig.for_model(
    "llama", hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
    num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True,
)  # fmt: skip


@pytest.fixture
def card(monkeypatch):
    def of(gib, bf16=True):
        monkeypatch.setattr(machine, "memory_of", lambda device: gib * GIB)
        monkeypatch.setattr(machine, "has_bf16", lambda device: bf16)

    return of


def test_the_sums_for_the_papers_model():
    alone = machine.memory_needed([QWEN], msarl.preset("paper", cache_tokens=1), bf16=False)
    assert round(sum(alone[part] for part in ("weights", "gradients", "Adam")) / GIB) == 23
    assert machine.memory_needed([QWEN], msarl.preset("paper"), bf16=True)["cache"] == 28 * 1024 * 2**19
    assert round(machine.disk_needed([QWEN] * 2, msarl.preset("paper")) / 1.05 / GIB) == 81


@pytest.mark.parametrize("choice, config, download", list(zip(machine.CHOICES, [QWEN, QWEN, SMOL], [2.9, 2.9, 0.3])))
def test_each_choice_fits_the_disk_that_it_is_picked_for(choice, config, download):
    settings = msarl.preset(choice.preset, **choice.changes)
    assert choice.disk - 1.5 < machine.disk_needed([config] * 2, settings) / GIB + download <= choice.disk


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("gib", [choice.card for choice in machine.CHOICES[:-1]] + [23.5])
def test_whatever_is_picked_passes_the_memory_check(card, gib, bf16):
    card(gib, bf16)
    choice, _ = machine.choose(gib, 500)
    configs, settings = [QWEN if choice.preset == "paper" else SMOL] * 2, msarl.preset(choice.preset, **choice.changes)
    machine.check_memory(configs, replace(settings, recompute=machine.recomputes(configs, settings)))


@pytest.mark.parametrize("gib, bf16, told", [(8, True, False), (9, True, True), (17, False, False), (18, False, True)])
def test_a_small_card_that_could_hold_the_papers_pair_is_told_how(card, gib, bf16, told):
    card(gib, bf16)
    choice, reason = machine.choose(gib, 500)
    assert choice.preset == "places"
    assert ("`bash run.sh --preset paper --lora 16 --cache-tokens 65536`" in reason) == told
    with nullcontext() if told else pytest.raises(ValueError, match="this needs"):
        machine.check_memory([QWEN] * 2, msarl.preset("paper", lora=16, cache_tokens=65536))


def test_too_little_memory_names_flags_that_fit(card):
    card(22)
    with pytest.raises(ValueError, match="try --lora 16 --cache-tokens"):
        machine.check_memory([QWEN] * 2, msarl.preset("paper"))


@pytest.mark.parametrize("gib, lora, recomputes", [(79, 0, False), (39, 16, False), (21, 16, True)])
def test_layers_are_recomputed_only_where_memory_is_short(card, gib, lora, recomputes):
    card(gib)
    assert machine.recomputes([QWEN] * 2, msarl.preset("paper", lora=lora)) == recomputes


def test_the_choice_follows_the_card_and_the_disk():
    machines = [(0, 500), (12, 500), (22, 500), (79, 500), (79, 60), (79, 10), (79, 1)]
    picks = [machine.choose(*each)[0] for each in machines]
    assert [pick.preset + "+" * ("lora" in pick.changes) for pick in picks] == [
        "tiny", "places", "paper+", "paper", "paper+", "places", "tiny",
    ]  # fmt: skip
    assert (picks[1].changes, picks[0].changes, picks[3].changes) == ({"recompute": True, "cache_tokens": 2**15}, {}, {})
    assert "the disk has 60 GiB and a larger run needs 88" in machine.choose(79, 60)[1]


def test_an_unfinished_run_keeps_its_choice(tmp_path, monkeypatch, card):
    monkeypatch.chdir(tmp_path)
    command("train", "--preset", "tiny", *flags(QUICK), "--out", "runs/places")
    card(79)
    monkeypatch.setattr(machine, "pick_device", lambda name: torch.device("cuda"))

    def picked(disk):
        monkeypatch.setattr(machine, "free_disk", lambda folder: disk * GIB)
        return cli._choose("auto", None)[0].preset

    assert (picked(1), picked(500)) == ("places", "paper")
    (tmp_path / "runs/places/metrics.jsonl").write_text('{"step": 1}\n')
    assert picked(500) == "places"


@pytest.mark.parametrize("lacking, cause", [("free_disk", "GiB of disk"), ("memory_of", "a tenth to spare")])
def test_too_little_is_refused_before_weights_load(tmp_path, monkeypatch, capsys, lacking, cause):
    monkeypatch.setattr(machine, lacking, lambda where: 2**20)
    monkeypatch.setattr(models, "load_team", None)
    assert cause in refusal(capsys, "train", "--preset", "tiny", "--out", tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_stops_an_unnamed_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    assert "cannot use it: `FRESH_TORCH=1 bash run.sh`" in refusal(capsys, "train")
    command("train", *flags(QUICK))  # these name the CPU
    assert "because no GPU is in use" in capsys.readouterr().out


def test_evaluation_uses_the_machine_as_training_does(card):
    card(8)
    team = models.load_team(quick(bf16=True), training=False)
    assert team.reasoner.model.dtype == torch.bfloat16 and team.helper.model is team.reasoner.model
    tokens = machine.cache_for_evaluation([QWEN], replace(msarl.preset("paper"), device="cpu"))
    assert tokens * 28 * 1024 / GIB == pytest.approx((8 - 2 * 2.875) / 2, abs=0.01)
