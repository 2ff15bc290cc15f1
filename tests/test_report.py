"""What a run shows of itself."""

import json
import re
import shutil
import sys
import zipfile
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from conftest import (
    QUICK,
    ROOT,
    command,
    flags,
    leaf_of,
    quick,
    refusal,
)

import msarl
from data import Problem
from msarl_kit import folders, report
from rollout import CUT, Row, Turn


def test_the_helpers_figure_counts_leaves_whose_output_held_the_answer():
    outputs = {"x = 5.0": True, "[5, 7]": False, "It is 5.": True, "25": False, "5.5": False, "-5": False}
    leaves = [
        leaf_of(Problem("q", "5"), helper=(Row(),), turns=(Turn("tool", text),), correct=correct)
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


def test_one_bad_token_shows_in_the_largest_gap_and_the_loss_uses_the_samplers_temperature(warm, box):
    settings = quick(**warm)
    team = msarl.load_team(settings, box)
    team.settings = replace(settings, temperature=0.5)  # and not the settings' 1.0
    rows = [leaf.reasoner.with_advantage(1.0) for leaf in msarl.rollout(team, msarl.load_problems(settings).held_out, m=8)]
    optimiser = msarl.adam(team.reasoner, 0.0)
    assert msarl.update(team.reasoner, optimiser, rows, settings)["sampler_gap_max"] < 1e-3
    rows[0].logprobs = [rows[0].logprobs[0] - 3, *rows[0].logprobs[1:]]
    health = msarl.update(team.reasoner, optimiser, rows, settings)
    assert health["sampler_gap"] < 0.01 and health["sampler_gap_max"] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(
    "cause, output, words, fields",
    [
        (None, "7", "7", dict(correct=True)),
        ("ran out of tokens", "42", "42", dict(truncated=True, answer=None)),
        ("gave no answer", "42", "42", dict(answer=None)),
        ("made no call", None, None, dict(calls=0)),
        ("tool failed", "NameError: x (line 42)", "42", dict(tool_errors=1)),
        ("output was cut", f"1 2{CUT}98 99", "99", {}),
        ("Helper lost it", f"1 42{CUT}99", "It is 99.", {}),
        ("Helper lost it", "41.99999999999999", "It is 41.", {}),
        ("Reasoner lost it", "x = 42.0", "It is 42.", {}),
        ("Reasoner lost it", "42", None, {}),
        ("output lacked it", "142, -42, 42.5", "It is 142.", {}),
        ("judged wrong", "42", "42", dict(problem=Problem("q", ""))),
    ],
)
def test_every_failure_gets_one_cause(cause, output, words, fields):
    turns = [Turn("reasoner", "42"), Turn("tool", output), Turn("helper", words), Turn("reasoner", "7")]
    usual = dict(problem=Problem("q", "42"), turns=tuple(turn for turn in turns if turn.text), answer="7", calls=1)
    counts = {key: value for key, value in msarl.figures([leaf_of(**usual | fields)]).items() if key.startswith("failures/")}
    assert [key for key, count in counts.items() if count] == [f"failures/{cause}"] * bool(cause)


def test_the_docs_state_every_cause():
    assert all(f"| {cause} |" in (ROOT / "docs/usage.md").read_text("utf-8") for cause in report.CAUSES)


def test_a_run_whose_turns_are_too_short_names_that_flag(warm, tmp_path, capsys):
    msarl.train(quick(**warm, turn_tokens=10), tmp_path)
    said = capsys.readouterr().out
    assert re.search(r"step 0: .*--turn-tokens", said) and re.search(r"ran out of tokens \| 4 +\| 4", said)
    assert "--warm-steps" not in said


def test_held_out_problems_that_are_too_long_stop_a_run_before_it_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(msarl, "update", None)
    held_out = [Problem("short", "1"), Problem("long " * 99, "1")]
    with pytest.raises(ValueError, match="1 held-out problem.* raise --context"):
        msarl.train(quick(eval_data=held_out), tmp_path)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_users_and_models_text_stays_text(tmp_path, capsys):
    odd = "<script>x</script> <img src=//a> {{ 7 * 7 }} \x1b[2J \udce9"
    sets = dict(train_data=[Problem(f"{odd} 1", odd)], eval_data=[Problem(odd, odd, level=odd), Problem("b", "1", level="|")])
    msarl.train(quick(**sets), tmp_path / "<b>")
    page = Page(tmp_path / "<b>/report.html")
    assert page.text.count("<script>x</script> <img src=//a> {{ 7 * 7 }} \\x1b[2J") >= 4
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe", "a"}
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    assert "\x1b[2J" not in "".join(capsys.readouterr())


def saved_leaf(number, correct, size=1):
    turns = tuple(Turn(who, f"<{who} {number}> " * size) for who in ("reasoner", "tool", "helper", "reasoner"))
    return leaf_of(Problem(f"Question {number}?" * min(size, 50), "-1"), turns=turns, answer="2", correct=correct, calls=1, tool_errors=number % 2)


def test_the_page_groups_its_questions_and_stays_small_at_the_papers_size(tmp_path):
    msarl.train(quick(steps=1, m=8, n=4, questions=2), tmp_path)
    for step, is_right in ((0, lambda i: i < 300), (1, lambda i: 100 <= i < 450)):
        folders.write_rows(tmp_path / f"eval/step_{step}.jsonl", [folders.of_leaf(saved_leaf(i, is_right(i), 600)) for i in range(1000)])
    trees = [folders.of_leaf(saved_leaf(i, False, 600)) | dict(reward=0, advantages=[1, None, -1, 0]) for i in range(64)]
    folders.write_rows(tmp_path / "trees/step_1.jsonl", trees)
    command("plot", tmp_path)
    text = Page(tmp_path / "report.html").text
    assert all(part in text for part in ("Fixed: 150", "Broken: 100", "Still wrong: 550", "“tool failed”: 275", "Change: +5.0"))
    assert (tmp_path / "report.html").stat().st_size < 3_000_000


def test_a_tree_shows_each_turns_own_advantage(tmp_path):
    row, settings = Row([1, 2, 3], [False, True, True]), quick(m=3, steps=1)
    leaves = [replace(saved_leaf(0, correct), reasoner=row, helper=(row,), before_fork=1) for correct in (1, 0, 1, 1, 0, 0)]
    msarl.score(leaves, settings)
    kept = report.trees_to_keep(leaves, settings)
    assert [leaf["advantages"] for leaf in kept[:3]] == [[0, None, 1, 1], [0, None, -1, -1], [1, None, 0, 1]]
    msarl.train(settings, tmp_path)
    folders.write_rows(tmp_path / "trees/step_1.jsonl", kept)
    report.write_page(tmp_path)
    first_tree = (tmp_path / "report.html").read_text().partition('class="trajectory"')[2]
    spans = re.findall(r'<span class="(\w+)"(?: style="[^"]*--(\w+)\)/([\d.]+)\)")?>&lt;(\w+)', first_tree)
    assert spans[1:5] == [("given", "", "", "tool"), ("own", "up", "0.40", "helper"), ("own", "up", "0.40", "reasoner"), ("own", "down", "0.40", "helper")]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_gets_a_page_of_what_it_recorded(tmp_path, version):
    zipfile.ZipFile(ROOT / f"tests/stored_{version}.zip").extractall(tmp_path)
    command("plot", tmp_path / "run")
    text = Page(tmp_path / "run/report.html").text
    assert "why it failed" in text and "Change: " in text and "advantage" in text.partition("recorded as text")[2]


@pytest.mark.draws
def test_runs_that_differ_only_by_seed_are_one_arm(tmp_path, capsys):
    msarl.train(quick(steps=0), tmp_path / "start")
    record, (row,) = folders.describe(tmp_path / "start"), folders.read_rows(tmp_path / "start/metrics.jsonl")
    assert record["code"][0]["version"] in (ROOT / "pyproject.toml").read_text()
    assert ("commit" in record["code"][0]) == (ROOT / ".git").exists()

    def run(name, after, code=record["code"], **changes):
        folder = shutil.copytree(tmp_path / "start", tmp_path / name)
        folders.write_text(folder / "run.json", json.dumps(record | dict(settings=record["settings"] | changes, code=code)))
        folders.write_rows(folder / "metrics.jsonl", [row | dict(accuracy=0.1), row | dict(step=5, accuracy=after, tool_calls=after)])
        return folder

    edited = [dict(version="2.0.0", source="other", commit="abc1234", edited=True)]
    runs = [run("a", 0.5), run("b", 0.9, otc="group"), run("c", 0.7, seed=1), run("d", 0.3, code=edited, seed=2)]
    capsys.readouterr()
    command("plot", *runs, "--out", tmp_path / "both.png")
    _, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines())
    assert [line[:4] + line[5:] for line in lines] == [
        ["tiny", "0, 1", "10.0 (10.0, 10.0)", "60.0 (50.0, 70.0)", "0.60 (0.50, 0.70)"],
        ["otc=group", "0", "10.0", "90.0", "0.90"],
        ["code=abc1234 edited", "2", "10.0", "30.0", "0.30"],
    ]
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")
