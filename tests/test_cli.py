import itertools
import json
import sys
from statistics import fmean

import pytest
import torch
from conftest import QUICK, command, flags, refusal

import msarl
from data import Problem
from msarl_kit import folders, scores
from rollout import Leaf, Row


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
        ("--shared --freeze-helper", "--shared"),
        ("--timeout 1e12", "timeout"),
        ("--warm-data toy_shop.jsonl", "toy_shop.jsonl: no such file"),
        ("--task missing.py", "no such file"),
        ("--task raises.py", "ZeroDivisionError on line 2"),
        ("--task file", "defines no task"),
        ("--out file/run", "cannot write"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "raises.py").write_text("x = 0\n1 / x\n")
    assert cause in refusal(capsys, "train", "--preset", "tiny", *arguments.split())


def test_out_of_memory_names_the_flags(monkeypatch, capsys):
    monkeypatch.setattr(msarl, "train", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert "--cache-tokens" in refusal(capsys, "train", "--preset", "tiny")


@pytest.mark.parametrize("error", [ValueError, OSError])
@pytest.mark.parametrize("part", ["tool", "is_right"])
def test_a_users_own_exception_keeps_its_traceback(warm, tmp_path, part, error):
    source = f"from dataclasses import replace\nfrom rollout import MATHS\ndef mine(*_):\n    raise {error.__name__}('bad')\n"
    (tmp_path / "task.py").write_text(source + f"TASK = replace(MATHS, {part}=mine)")
    with pytest.raises(error, match="bad") as caught:
        command("train", "--preset", "tiny", *flags(QUICK | warm), "--task", tmp_path / "task.py", "--out", tmp_path / "run")
    assert caught.traceback[-1].name == "mine"


def test_help_shows_the_usual_flags_first(capsys):
    with pytest.raises(SystemExit):
        command("train", "--help")
    first = capsys.readouterr().out.partition("agents and task")[0]
    assert all(name in first for name in ("--preset", "--model", "--train-data", "--otc")) and "--pack-tokens" not in first


def test_a_preset_adapts_what_is_not_named():
    assert msarl.preset("paper", lora=16).lr == pytest.approx(2e-5)
    assert msarl.preset("paper", lora=16, lr=3e-6).lr == 3e-6
    assert [msarl.preset(name, mode="tool").warm_steps for name in ("tiny", "paper")] == [2000, 0]
    assert msarl.preset("tiny", mode="tool", warm_steps=5).warm_steps == 5


@pytest.mark.draws
def test_every_command_works_on_a_run(warm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command("train", "--preset", "tiny", *flags(QUICK | warm), "--otc")
    assert "before RL" in capsys.readouterr().out
    assert "advantage" in (tmp_path / "runs/tiny/eval/step_2.txt").read_text()
    assert "advantage" in (tmp_path / "runs/tiny/trees/step_1.txt").read_text()
    assert msarl.load_run("runs/tiny").solve("What is the sum of 4321 and 1000?").answer == "5321"

    command("eval", "runs/tiny", "--data", "toy_test", "toy2_test", "--limit", 6, "--samples", 3, "--out", "scores")
    saved = folders.read_rows(tmp_path / "scores/1_toy_test.jsonl")
    results = json.loads((tmp_path / "scores/summary.json").read_text())["results"]
    assert len(saved) == 18 and list(results) == ["toy_test", "toy2_test", "average"]
    assert results["toy_test"]["calls"] == pytest.approx(fmean(row["calls"] for row in saved))
    assert "not an empty" in refusal(capsys, "eval", "runs/tiny", "--out", "scores")

    assert "no run or model at runs/tny" in refusal(capsys, "eval", "runs/tny")
    assert "--helper" in refusal(capsys, "eval", "runs/tiny", "--mode", "tool", "--helper", "toy")

    command("pilot", "runs/tiny/reasoner", "--data", "toy_test", "--limit", 8, "--turn-tokens", 30, "--out", "pilot")
    plain, coded = (folders.read_rows(tmp_path / f"pilot/{name}.jsonl") for name in ("r_only", "r_code"))
    assert len(plain) == len(coded) == 40 and not any(row["calls"] for row in plain)
    assert any(row["calls"] for row in coded)

    command("solve", "What is the sum of 1234 and 1567?")
    assert "helper |" in capsys.readouterr().out
    command("plot", "runs/tiny", "runs/tiny")
    for picture in ("curves.png", "runs/tiny/curves.png", "pilot/pilot.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.draws
def test_training_works_without_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    command("train", "--preset", "tiny", "--out", tmp_path, *flags(QUICK))
    assert "pip install matplotlib" in capsys.readouterr().err and (tmp_path / "helper").exists()


def test_pass_at_k_equals_counting_subsets():
    for correct, k in itertools.product(range(6), range(1, 6)):
        subsets = itertools.combinations([True] * correct + [False] * (5 - correct), k)
        assert scores.pass_at_k(5, correct, k) == pytest.approx(fmean(map(any, subsets)))


def test_summary_of_a_worked_example():
    answers = ["0.5", "\\frac12", "3", None] + ["0.5", "7", None, None]
    leaves = [
        Leaf(problem=Problem("q", "1/2"), reasoner=Row(), answer=answer, correct=i in (0, 1, 4), calls=i < 6)
        for i, answer in enumerate(answers)
    ]
    row = scores.summarise(leaves, samples=4)
    assert [row[key] for key in ("pass@1", "pass@4", "majority", "calls", "productivity")] == [
        3 / 8,
        1,
        0.75,
        0.75,
        0.5,
    ]
    assert scores.summarise(leaves[6:], samples=1)["productivity"] is None


def test_intervals_match_textbook_values():
    assert scores.interval([1] * 50 + [0] * 50) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert scores.interval([0] * 30) == pytest.approx((0, 0.1135), abs=1e-4)
    assert scores.difference([1] * 20 + [-1] * 10 + [0] * 70) == pytest.approx((0.1, 0.1061), abs=1e-4)
    assert scores.difference([0] * 10) == pytest.approx((0, 0.2589), abs=1e-4)  # the exact bound after 0 of 10
