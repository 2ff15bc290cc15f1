"""From transcripts to the rows that each agent imitates."""

import json
import re
from itertools import groupby, islice

import pytest
from conftest import DATA, quick, save_problems

import msarl
from data import Problem
from msarl_kit import lessons, transcripts
from msarl_kit.problems import Problems
from rollout import MATHS

CALL = "I solve.\n```python\nprint(roots)\n```"
SOLVED = CALL + "\n```output\n[-3, 2]\n```\nThe positive root is $\\boxed{2}$."


def marked(agent, row):
    """The row's text, with the agent's own in «»."""
    parts = []
    for own, run in groupby(zip(row.own, row.ids), key=lambda pair: pair[0]):
        text = agent.tokenizer.decode([token for _, token in run])
        parts.append(f"«{text}»" if own else text)
    return "".join(parts)


def test_a_lone_agent_imitates_it_as_it_stands_and_two_share_it(box):
    example = transcripts.parse(Problem("q", "2", transcript=SOLVED.replace("\n", "\r\n")), MATHS)
    conclusion = "«The positive root is $\\boxed{2}$.<|end|>»"
    team = msarl.load_team(quick(mode="tool"), box)
    (row,) = lessons.rows_of(team, example)["reasoner"]
    assert marked(team.reasoner, row) == f"q<|go|>«{CALL}»\n```output\n[-3, 2]\n```\n{conclusion}"

    team = msarl.load_team(quick(helper_tokens=40), box)
    (row,), (helpers,) = lessons.rows_of(team, example).values()
    assert marked(team.reasoner, row) == f"q<|go|>«{CALL}»\n```output\nThe positive root is 2.\n```\n{conclusion}"
    assert marked(team.helper, helpers).endswith("[-3, 2]\n```\n<|go|>«The positive root is 2.<|end|>»")


@pytest.mark.parametrize(
    "turn, output, helpers, rest",
    [
        ("Good. It is 1,250.50 now. So \\boxed{7}.", "1250.5", "Good. It is 1,250.50 now. ", "So \\boxed{7}."),
        ("It failed. Again:\n```python\n1\n```", "NameError: x", "It failed. ", "Again:\n```python\n1\n```"),
        ("```python\n1\n```", "5", "", "```python\n1\n```"),
        ("So \\(\\boxed{\\frac{1}{2}}\\). Done.", "1/2", "So \\frac{1}{2}. ", "So \\(\\boxed{\\frac{1}{2}}\\). Done."),
        ("It is\n\\[\n\\boxed{5}\n\\]", "5", "It is\n\\[\n5\n\\]", "\\[\n\\boxed{5}\n\\]"),
    ],
)
def test_the_helpers_words_end_with_the_sentence_that_uses_the_result(turn, output, helpers, rest):
    sentences, reasoners = transcripts.share(turn, output, MATHS)
    assert ("".join(sentences), reasoners) == (helpers, rest)


def test_it_says_how_many_rows_it_used_and_why_not_the_others(tmp_path, capsys):
    texts = [SOLVED, "\\boxed{2}", "", "```output\n2\n```\n\\boxed{2}", CALL, SOLVED.replace("{2}", "{3}")]
    texts += [SOLVED + "\n" + SOLVED, "So " * 300 + SOLVED, "It is two."]
    rows = [{"question": f"q{i}", "answer": 2, "transcript": text} for i, text in enumerate(texts)]
    msarl.train(quick(steps=0, warm_data=save_problems(tmp_path / "toy_shop.jsonl", rows)), tmp_path / "run")
    said = capsys.readouterr().err
    for cause in ("no transcript", "an output and no call", "no whole output", "wrong answer", "more calls", "no answer"):
        assert re.search(rf"dropped 1 row\(s\) .*{cause}", said)
    assert "1 row(s) longer than the context" in said and "uses 2 row(s)" in said

    with pytest.raises(ValueError, match="no row to imitate: 1 row.s. with an output and no call"):
        msarl.load_problems(quick(warm_data=save_problems(tmp_path / "bad.jsonl", rows[3:4])))


def test_real_transcripts_come_apart_and_go_back_together():
    if not (DATA / "transcripts.jsonl").exists():
        pytest.skip("needs transcripts.jsonl in MSARL_DATA")
    rows = map(json.loads, (DATA / "transcripts.jsonl").read_text().splitlines())
    for row in (row for row in rows if row["source"] == "ToRA"):
        example = transcripts.parse(Problem("q", "1", transcript=row["transcript"]), MATHS)
        replies = [f"\n```output\n{output}\n```\n" for output in example.outputs]
        assert "".join(map("".join, zip(example.turns, [*replies, ""]))).split() == row["transcript"].split()
        sentences, _ = transcripts.share(example.turns[-1], example.outputs[-1], MATHS)
        assert "boxed" not in "".join(sentences)


def test_our_teachers_outputs_look_like_what_the_sandbox_prints(box):
    noted = Problem("q", "72", solution="Half is 48/2 = <<48/2=24>>24. In all <<48+24=72>>72.")
    settings = quick(warm_data="notes.jsonl")
    team = msarl.load_team(settings, box)
    row = next(lessons.Course(team, settings, Problems([], [], [], [noted])).rows_for("helper"))
    assert marked(team.helper, row) == (
        "q\n```python\na = 48/2\nb = 48+a\nprint(a, b)\n```\n```output\n24.0 72.0\n```\n<|go|>«The result is 72<|end|>»"
    )
    settings = quick(warm_data="toy2_dev", train_data="toy_dev")
    for row in islice(lessons.Course(team, settings, msarl.load_problems(settings)).rows_for("helper"), 10):
        text = team.helper.decode(row.ids)
        real = box.run(re.sub(r"a, b = .*", "a, b = 4321, 1587", MATHS.find_call(text))).output
        assert re.sub(r"\d", "0", real) == re.sub(r"\d", "0", next(MATHS.reply.blocks(text)).text)


def test_with_no_warm_data_the_helper_learns_what_the_lone_reasoner_says(box, monkeypatch):
    turns = (("reasoner", CALL), ("tool", "[-3, 2]"), ("reasoner", "The root is 2. So \\boxed{2}."))

    def alone(team, problems):
        assert team.helper is None
        return [msarl.Leaf(problem=problem, reasoner=msarl.Row(), turns=turns, calls=1) for problem in problems]

    monkeypatch.setattr(lessons, "rollout", alone)
    settings = quick(warm_data="", warm_steps=0)
    team = msarl.load_team(settings, box)
    row = next(lessons.Course(team, settings, Problems([Problem("q", "2")], [], [], [])).rows_for("helper"))
    assert marked(team.helper, row).endswith("<|go|>«The root is 2.<|end|>»")


@pytest.mark.parametrize("changes, transcripts", [({}, True), ({"mode": "cot"}, False), ({"eval_data": "gsm8k"}, False)])
def test_smol_imitates_gsm8ks_notes_where_toras_transcripts_cannot_serve(tmp_path, monkeypatch, changes, transcripts):
    transcript = "```python\nprint(2 + 3)\n```\n```output\n5\n```\nSo \\boxed{5}."
    files = {
        "tora_gsm8k": {"question": "Add 2 and 3.", "gt": "5", "code": [transcript]},
        "gsm8k_test": {"question": "Add 2 and 3.", "answer": "#### 5"},
        "gsm8k_train": {"question": "Halve 48.", "answer": "<<48/2=24>>24\n#### 24"},
        "amc23": {"question": "Double 4.", "answer": "8"},
    }
    for name, row in files.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    monkeypatch.setenv("MSARL_DATA", str(tmp_path))
    found = msarl.load_problems(msarl.preset("smol", **{"train_data": "gsm8k_train", "eval_data": "amc23"} | changes))
    assert [each.problem.question for each in found.examples] == ["Add 2 and 3."] * transcripts
    assert [each.question for each in found.taught] == ["Halve 48."] * (not transcripts)
