"""What a run shows of itself."""

import json
import sys

import pytest
from conftest import QUICK, command, flags, quick, refusal, save_problems

import msarl
from data import Problem
from msarl_kit import alarms
from rollout import Leaf, Row, Turn


def test_the_helpers_figure_counts_leaves_whose_output_held_the_answer():
    outputs = {"x = 5.0": True, "[5, 7]": False, "It is 5.": True, "25": False, "5.5": False, "-5": False}
    leaves = [
        Leaf(problem=Problem("q", "5"), reasoner=Row(), helper=(Row(),), turns=(Turn("tool", text),), correct=correct)
        for text, correct in outputs.items()
    ]
    assert msarl.figures(leaves)["helper_accuracy"] == pytest.approx(2 / 3)
    assert msarl.figures(leaves[3:])["helper_accuracy"] is None


@pytest.mark.draws
def test_each_row_reaches_the_listener_and_the_curves_are_drawn_as_it_goes(tmp_path):
    run, rows, drawn = tmp_path / "a $^$ b", [], []

    def log(row):
        rows.append(row)
        drawn.append((run / "curves.png").exists())

    msarl.train(quick(), run, log=log)
    assert rows == [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert drawn == [False, True, True, True]


def test_tensorboard_gets_event_files(tmp_path, monkeypatch, capsys):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in (1, 2):
        command("train", "--preset", "tiny", *flags(QUICK | {"steps": steps}), "--out", tmp_path, "--tensorboard")
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/accuracy")] == [1, 2]
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal(capsys, "train", "--out", tmp_path)


def test_a_reasoner_that_never_calls_and_an_idle_helper_are_each_named_once(tmp_path, capsys):
    msarl.train(quick(steps=12, save_every=0, turn_tokens=2), tmp_path)
    said = capsys.readouterr().err
    assert said.count("never called the tool") == said.count("the Helper has had no gradient") == 1


def test_odd_held_out_problems_get_a_notice_and_stay_text(tmp_path, capsys):
    rows = [{"question": "a\x1b[2Jb", "answer": 1}, {"question": "long " * 99, "answer": 1}]
    msarl.train(quick(steps=0, eval_data=save_problems(tmp_path / "odd.jsonl", rows)), tmp_path / "run")
    out, err = capsys.readouterr()
    trees = (tmp_path / "run/eval/step_0.txt").read_text()
    assert "1 of 2 held-out problems are too long" in err
    assert "\x1b[2J" not in out + err + trees and "a\\x1b[2Jb" in out and "a\\x1b[2Jb" in trees


@pytest.mark.parametrize(
    "later, warning",
    [
        (dict(tool_calls=0.1), "stopped calling"),
        (dict(tool_calls=0.1, accuracy=0.95), None),
        (dict(helper_entropy=0.01), "Helper's entropy has collapsed"),
        (dict(reasoner_entropy=0.01, accuracy=0.95), None),
        (dict(helper_sampler_gap_max=3.0), "differ by 3.0"),
        (dict(reasoner_sampler_gap_max=0.5), None),
    ],
)
def test_each_alarm_sounds_once(capsys, later, warning):
    log = [dict(step=1, split="train", accuracy=0.3, tool_calls=2, reasoner_entropy=0.5, helper_entropy=0.5, reasoner_equal_groups=0)]
    for step in range(2, 12):
        log.append(log[0] | later | dict(step=step))
        alarms.check(log, msarl.Settings())
    said = capsys.readouterr().err.splitlines()
    assert [warning in line for line in said] == [True] * bool(warning)


def test_one_bad_token_shows_in_the_largest_gap_and_the_loss_uses_the_samplers_temperature(warm, box):
    settings = quick(**warm)
    team = msarl.load_team(settings, box)
    team.temperature = 0.5  # and not the settings' 1.0
    rows = [leaf.reasoner.with_advantage(1.0) for leaf in msarl.rollout(team, msarl.load_problems(settings).held_out, m=8)]
    optimiser = msarl.adam(team.reasoner, 0.0)
    assert msarl.update(team.reasoner, optimiser, rows, settings)["sampler_gap_max"] < 1e-3
    rows[0].logprobs = [rows[0].logprobs[0] - 3, *rows[0].logprobs[1:]]
    health = msarl.update(team.reasoner, optimiser, rows, settings)
    assert health["sampler_gap"] < 0.01 and health["sampler_gap_max"] == pytest.approx(3, abs=1e-3)
