"""A run loses nothing."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import torch
from conftest import CLI, QUICK, ROOT, flags, length_reward, metrics, quick

import msarl
from msarl_kit import cli, lessons, runs


def state(folder):
    stored = torch.load(folder / "checkpoint.pt", weights_only=True)
    return stored["weights"], [optimiser["state"] for optimiser in stored["optimisers"].values()]


def assert_same_run(one, other):
    torch.testing.assert_close(state(one), state(other), atol=0, rtol=0)
    assert metrics(one) == metrics(other)
    for name in ("reasoner", "helper"):
        assert (one / name / "model.safetensors").read_bytes() == (other / name / "model.safetensors").read_bytes()


@pytest.fixture
def five_problems(tmp_path):
    """So few that epochs end in the middle of steps."""
    rows = [{"question": p.question, "answer": p.answer} for p in lessons.load("toy_dev", 5)]
    (tmp_path / "five.json").write_text(json.dumps(rows))
    return str(tmp_path / "five.json")


@pytest.mark.parametrize("lora", [0, 2])
def test_four_steps_equal_two_and_two(warm, five_problems, tmp_path, monkeypatch, lora):
    monkeypatch.setattr("rollout.equivalent", lambda answer, gold: answer[-1:] > "4")  # so OTC has much to remember
    common = dict(**warm, train_data=five_problems, otc="group", eval_every=2, lora=lora, updates=2)
    msarl.train(quick(**common, steps=4), tmp_path / "whole", reward=length_reward)
    for steps in (2, 4):
        msarl.train(quick(**common, steps=steps), tmp_path / "halves", reward=length_reward)
    assert_same_run(tmp_path / "whole", tmp_path / "halves")
    memories = [torch.load(tmp_path / name / "checkpoint.pt")["fewest_calls"] for name in ("whole", "halves")]
    assert memories[0] == memories[1] != {}


KILLED = """
import os, sys, torch, msarl
from conftest import length_reward, quick
save = torch.save
def die_in_a_save(state, file):
    if state["step"] == 4:
        file.write(b"half a checkpoint"), file.flush(), os.kill(os.getpid(), 9)
    save(state, file)
torch.save = die_in_a_save
msarl.train(quick(**eval(sys.argv[1])), sys.argv[2], reward=length_reward)
"""


def test_a_run_killed_in_a_save_continues_bit_for_bit(warm, tmp_path):
    changes = dict(**warm, steps=5, save_every=2, eval_every=3)
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    killed = subprocess.run([sys.executable, "-c", KILLED, repr(changes), tmp_path / "killed"], env=env)
    assert killed.returncode == -signal.SIGKILL and metrics(tmp_path / "killed")[-1]["step"] == 4
    for name in ("killed", "whole"):
        msarl.train(quick(**changes), tmp_path / name, reward=length_reward)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_a_run_cut_short_at_its_checkpoint_is_still_evaluated(warm, tmp_path, monkeypatch, capsys):
    msarl.train(quick(**warm, steps=1), tmp_path / "whole", reward=length_reward)
    batch = msarl._batch
    monkeypatch.setattr(msarl, "_batch", lambda *args: batch(*args) if args[-1] == 1 else sys.exit())
    with pytest.raises(SystemExit):
        msarl.train(quick(**warm, steps=9), tmp_path / "cut", reward=length_reward)
    capsys.readouterr()
    msarl.train(quick(**warm, steps=1), tmp_path / "cut", reward=length_reward)
    assert "after 1 steps" in capsys.readouterr().out
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    msarl.train(quick(steps=1), tmp_path)
    before, limits = (tmp_path / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="disk full"):
            msarl.train(quick(steps=2), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before and not list(tmp_path.glob("*.partial"))


def test_ctrl_c_says_how_to_go_on_and_a_second_process_is_refused(tmp_path):
    command = [*CLI, "train", "--preset", "tiny", "--out", tmp_path, *flags(QUICK | {"steps": 9999})]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while process.poll() is None and not (tmp_path / "helper").exists():
                time.sleep(0.05)
            with pytest.raises(ValueError, match="another process"):
                msarl.train(quick(steps=9999), tmp_path)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130 and "same command" in said and "Traceback" not in said


def test_what_would_spoil_a_run_is_refused(five_problems, tmp_path):
    run = tmp_path / "run"
    msarl.train(quick(train_data=five_problems), run)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for changes, reward, message in (
        (dict(lr=0.5, seed=3), None, "--seed 0 .now 3., --lr"),
        (dict(steps=1), None, "already at step 2"),
        ({}, length_reward, "reward function"),
    ):
        with pytest.raises(ValueError, match=message):
            msarl.train(quick(train_data=five_problems, **changes), run, reward=reward)
    (tmp_path / "five.json").write_text('[{"question": "new", "answer": "1"}]')
    with pytest.raises(ValueError, match="problems differ"):
        msarl.train(quick(train_data=five_problems), run)
    with pytest.raises(ValueError, match="holds other files"):
        msarl.train(quick(), tmp_path)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_start_that_failed_does_not_claim_the_folder(tmp_path):
    with pytest.raises(ValueError):
        msarl.train(quick(train_data=str(tmp_path / "missing.csv")), tmp_path)
    msarl.train(quick(steps=0), tmp_path)
    assert runs.describe(tmp_path)["versions"]["torch"].startswith(torch.__version__[:4])


def test_opening_a_run_never_runs_its_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    msarl.train(quick(steps=0), tmp_path)
    torch.save(Payload(), tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        msarl.train(quick(steps=0), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_format_1_folder_opens_whole(tmp_path, monkeypatch, capsys):
    """Released: never regenerate format_1.zip. A later format must migrate it."""
    zipfile.ZipFile(ROOT / "tests/format_1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    settings, log, before = msarl.Settings(**runs.describe(run)["settings"]), metrics(run), state(run)
    exported = (run / "helper/model.safetensors").read_bytes()
    shutil.rmtree(run / "helper")
    msarl.train(settings, run, reward=length_reward)
    assert (run / "helper/model.safetensors").read_bytes() == exported

    monkeypatch.setattr(msarl, "update", lambda *_: {})  # so the next checkpoint holds just what was loaded
    msarl.train(msarl.replace(settings, steps=3), run, reward=length_reward)
    assert metrics(run)[: len(log)] == log and metrics(run)[-1]["step"] == 3
    assert before[1][0]
    torch.testing.assert_close(state(run), before, atol=0, rtol=0)
    cli.main(msarl.train, ["solve", "What is the sum of 1234 and 1000?", "--run", "run"])
    assert "reasoner |" in capsys.readouterr().out

    (run / "run.json").write_text(json.dumps(runs.describe(run) | {"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        msarl.train(settings, run)
