import itertools
import json
import sys
from statistics import fmean

import pytest
import torch
from conftest import QUICK, flags, small_model

import msarl
from data import Problem
from msarl_kit import cli, evaluation, report
from rollout import Leaf, Row


def run(*arguments):
    cli.main(msarl.train, [str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    said = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.strip()
    assert stop.value.code and "\n" not in said
    return said


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--stpes 3", "--stpes"),
        ("--preset huge", "huge"),
        ("--steps many", "--steps"),
        ("--m 0", "--m"),
        ("--lr nan", "--lr"),
        ("--top-p 1.5", "--top-p"),
        ("--temperature 0", "--temperature"),
        ("--m 1 --n 1", "at least 2"),
        ("--n 1", "no sibling"),
        ("--mode cot --otc", "--otc"),
        ("--mode tool --freeze-helper", "--freeze-helper"),
        ("--device tpu", "tpu"),
        ("--train-data missing.csv", "missing.csv"),
        ("--train-data toy_test", "none is left"),
        ("--context 8", "--context"),
        ("--model ./nowhere/at/all", "nowhere"),
        ("--model sliding", "sliding-window"),
        ("--out file/run", "cannot write"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    small_model("Qwen2", use_sliding_window=True, max_window_layers=0).config.save_pretrained("sliding")
    assert cause in refusal(capsys, "train", "--preset", "tiny", *arguments.split())


def test_out_of_memory_names_the_flags(monkeypatch, capsys):
    monkeypatch.setattr(msarl, "train", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "--cache-tokens" in refusal(capsys, "train", "--preset", "tiny")


def test_the_preset_follows_the_card():
    picks = [cli._largest_preset(gib) for gib in (0, 12, 22, 40, 79)]
    assert [(name, "lora" in changes) for name, changes in picks] == [
        ("tiny", False), ("smol", False), ("paper", True), ("paper", True), ("paper", False),
    ]  # fmt: skip
    assert cli.preset("paper", lora=16).lr == pytest.approx(2e-5)
    assert cli.preset("paper", lora=16, lr=3e-6).lr == 3e-6


def test_every_command_works_on_a_run(warm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("train", "--preset", "tiny", *flags(QUICK | warm), "--otc")
    assert "before RL" in capsys.readouterr().out
    assert "advantage" in (tmp_path / "runs/tiny/eval/step_2.txt").read_text()

    run("eval", "runs/tiny", "--data", "toy_test", "toy2_test", "--limit", 6, "--samples", 3, "--out", "scores")
    saved = report.read_rows(tmp_path / "scores/1_toy_test.jsonl")
    results = json.loads((tmp_path / "scores/summary.json").read_text())["results"]
    assert len(saved) == 18 and list(results) == ["toy_test", "toy2_test", "average"]
    assert results["toy_test"]["calls"] == pytest.approx(fmean(row["calls"] for row in saved))
    assert "not an empty" in refusal(capsys, "eval", "runs/tiny", "--out", "scores")

    assert "no run or model at runs/tny" in refusal(capsys, "eval", "runs/tny")
    assert "--helper" in refusal(capsys, "eval", "runs/tiny", "--mode", "tool", "--helper", "toy")

    run("pilot", "runs/tiny/reasoner", "--data", "toy_test", "--limit", 8, "--turn-tokens", 30, "--out", "pilot")
    plain, coded = (report.read_rows(tmp_path / f"pilot/{name}.jsonl") for name in ("r_only", "r_code"))
    assert len(plain) == len(coded) == 40 and not any(row["calls"] for row in plain)
    assert any(row["calls"] for row in coded)

    run("solve", "What is the sum of 1234 and 1567?")
    assert "helper |" in capsys.readouterr().out
    run("plot", "runs/tiny", "runs/tiny")
    for picture in ("curves.png", "runs/tiny/curves.png", "pilot/pilot.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


def test_training_works_without_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    run("train", "--preset", "tiny", "--out", tmp_path, *flags(QUICK))
    assert "pip install matplotlib" in capsys.readouterr().err and (tmp_path / "helper").exists()


def test_pass_at_k_equals_counting_subsets():
    for correct, k in itertools.product(range(6), range(1, 6)):
        subsets = itertools.combinations([True] * correct + [False] * (5 - correct), k)
        assert evaluation.pass_at_k(5, correct, k) == pytest.approx(fmean(map(any, subsets)))


def test_summary_of_a_worked_example():
    answers = ["0.5", "\\frac12", "3", None] + ["0.5", "7", None, None]
    leaves = [
        Leaf(problem=Problem("q", "1/2"), reasoner=Row(), answer=answer, correct=i in (0, 1, 4), calls=i < 6)
        for i, answer in enumerate(answers)
    ]
    row = evaluation.summarise(leaves, samples=4)
    assert [row[key] for key in ("pass@1", "pass@4", "majority", "calls", "productivity")] == [
        3 / 8,
        1,
        0.75,
        0.75,
        0.5,
    ]
    assert evaluation.summarise(leaves[6:], samples=1)["productivity"] is None


def test_intervals_match_textbook_values():
    assert evaluation.interval([1] * 50 + [0] * 50) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert evaluation.interval([0] * 30) == pytest.approx((0, 0.1135), abs=1e-4)
    assert report.difference([1] * 20 + [-1] * 10 + [0] * 70) == pytest.approx((0.1, 0.1061), abs=1e-4)
    assert report.difference([0] * 10) == pytest.approx((0, 0.2589), abs=1e-4)  # the exact bound after 0 of 10
