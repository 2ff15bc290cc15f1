"""Each example runs, on promised names alone."""

import ast
import importlib
import json
import math
import runpy
import subprocess
import sys

import pytest
import torch
from conftest import QUICK, ROOT, command, flags, metrics, quick, refusal

import msarl
from data import Problem
from rollout import Leaf, Row

AGENTS = dict(model=str(ROOT / "docs/agents/reasoner"), helper=str(ROOT / "docs/agents/helper"))
WARM = AGENTS | dict(warm_steps=0, helper_warm_steps=0, turn_tokens=40, helper_tokens=20)
MODULES = {path.stem for path in ROOT.glob("*.py")}


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_only_promised_names_are_used(path):
    assert "msarl_kit" not in path.read_text()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in MODULES:
            assert node.attr in importlib.import_module(node.value.id).__all__


def test_own_reward_uses_its_reward(tmp_path):
    example("own_reward")["main"](tmp_path, **QUICK | WARM)
    row = metrics(tmp_path / "run")[1]
    assert 0 < row["reward"] < row["accuracy"]


def test_own_task_trains_and_every_command_honours_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    task = ["--task", ROOT / "examples/own_task.py"]
    subprocess.run([sys.executable, task[1], "."], check=True, timeout=300)
    files = dict(train_data="train.csv", warm_data="train.csv", eval_data="test.csv", eval_size=20)
    command("train", "--preset", "tiny", *task, *flags(QUICK | files | dict(warm_steps=100, helper_warm_steps=60)), "--otc")
    run = tmp_path / "runs/tiny"
    assert metrics(run)[-1]["accuracy"] > 0.5 and metrics(run)[-1]["tool_calls"] == 1
    assert set(torch.load(run / "checkpoint.pt")["fewest_calls"].values()) == {1}
    record = (run / "run.json").read_text()
    assert json.loads(record)["task"]["helper_prompt"] == "Name the animal." and "own_task.py" not in record

    command("solve", "123?", *task)
    assert f"tool | {example('own_task')['look_up']('123')}" in capsys.readouterr().out
    command("eval", run, *task, "--limit", 20, "--out", "scores")
    assert json.loads((tmp_path / "scores/summary.json").read_text())["results"]["test.csv"]["pass@1"] > 0.5
    (tmp_path / "levels.csv").write_text("question,answer,level\n123?,cat,1\n")
    command("pilot", run, *task, "--data", "levels.csv", "--out", "pilot")
    calls = [json.loads((tmp_path / f"pilot/{name}.jsonl").read_text().splitlines()[0])["calls"] for name in ("r_only", "r_code")]
    assert calls == [0, 1]

    for arguments in (["eval", run], ["solve", "123?"], ["train", "--out", run]):
        assert "--task" in refusal(capsys, *arguments)
    source = task[1].read_text()
    (tmp_path / "moved.py").write_text("# A comment changes nothing.\n" + source)
    command("train", "--out", run, "--task", "moved.py", "--steps", 3)
    for old, new in (("'owl'", "'emu'"), ("Name the animal.", "Name it."), (" == gold", " != gold")):
        (tmp_path / "other.py").write_text(source.replace(old, new))
        assert "another task" in refusal(capsys, "train", "--out", run, "--task", "other.py")


def test_own_loop_makes_its_three_changes(capsys):
    loop, settings = example("own_loop"), quick(**WARM, questions=4, n=4)
    team = loop["train"](settings)
    reference = msarl.load_team(settings).helper
    assert "after RL" in capsys.readouterr().out
    assert not torch.equal(team.helper.model.lm_head.weight, reference.model.lm_head.weight)

    with msarl.Sandbox() as team.sandbox:
        leaves = loop["informative_trees"](team, msarl.load_problems(settings).training, settings)
    assert leaves and all({leaf.reward for leaf in leaves[i : i + 8]} == {0, 1} for i in range(0, len(leaves), 8))

    rows = [Row([1] * (1 + size), [False] + [True] * size, [-1.0] * size) for size in (1, 3)]
    equally_right = [Leaf(problem=Problem("q", "1"), reasoner=Row(), helper=(row,), reward=1.0) for row in rows]
    short, long = loop["helper_rows"](equally_right, 2)
    assert short.advantages + long.advantages == pytest.approx([1, -1, -1, -1])
    ((before,),) = msarl.logprobs(reference, [short], settings)
    assert loop["with_kl_penalty"]([short], reference, settings)[0].advantages == pytest.approx([1 - 0.02 * (-1 - before)])


def test_gae_equals_its_definition():
    gae = example("ppo")["gae"]
    assert gae([0.5, 0.25], 1.0, 1.0, 1.0) == [0.5, 0.75]
    values, rewards = [0.3, 0.9, 0.1, 0.6, 0.0], [0, 0, 0, 0.8]
    deltas = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(4)]
    expected = [sum((0.9 * 0.7) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(4)]
    assert gae(values[:4], 0.8, 0.9, 0.7) == pytest.approx(expected)


def test_ppo_logs_as_a_run_does(tmp_path):
    ppo = example("ppo")
    ppo["train"](quick(**WARM | dict(mode="tool", helper="", questions=8)), tmp_path)
    assert [(row["step"], row["split"]) for row in metrics(tmp_path)] == [(0, "eval"), (1, "train"), (2, "train"), (2, "eval")]
    with pytest.raises(SystemExit, match="already holds a run"):
        ppo["train"](quick(), tmp_path)


def test_bm25_and_f1_match_worked_values():
    search = example("search")
    index = search["BM25"](["Owls hunt.", "Cats hunt.", "Dogs nap."])
    assert index.search("Do owls hunt?", 2) == "Owls hunt.\nCats hunt." and index.search("emu", 2) == ""
    assert index.weights["owls"][0] == pytest.approx(math.log(1 + 2.5 / 1.5))
    leaf = Leaf(problem=Problem("q", "The Denver Broncos"), reasoner=Row(), answer="broncos!")
    assert search["word_f1"](leaf) == search["word_f1_with_otc"](leaf) == pytest.approx(2 / 3)
    leaf.calls = 1
    assert search["word_f1_with_otc"](leaf) == pytest.approx(1 / 3)  # cos(pi / 3) of it


@pytest.mark.parametrize("arguments", ["--arm one", "--passages --otc"])
def test_search_runs_on_articles_that_it_keeps_apart(tmp_path, monkeypatch, arguments):
    def article(i):
        questions = [{"question": f"Who {verb} x{i}?", "answers": [{"text": f"P{i}"}]} for verb in ("has", "got")]
        return {"paragraphs": [{"context": f"P{i} has x{i}. So it is.", "qas": questions}]}

    (tmp_path / "xquad_en.json").write_text(json.dumps({"data": [article(i) for i in range(24)]}))
    monkeypatch.setenv("MSARL_DATA", str(tmp_path))
    search = example("search")
    args = search["parser"]().parse_args([*arguments.split(), "--out", str(tmp_path / "run")])
    search["main"](args, model="toy", **QUICK)
    assert [row["split"] for row in metrics(tmp_path / "run")] == ["eval", "train", "train", "eval"]
    train, test = ((tmp_path / f"run-problems/{name}.jsonl").read_text().splitlines() for name in ("train", "test"))
    assert not {json.loads(line)["answer"] for line in train} & {json.loads(line)["answer"] for line in test}
