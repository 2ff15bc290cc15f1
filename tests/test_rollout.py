"""The tree, with scripted agents and the real sandbox."""

import pytest
from conftest import small_model

import rollout as module
from data import Problem
from generate import Sample
from msarl_kit import models
from rollout import Agent, Team, rollout
from sandbox import Sandbox


def program(code):
    return f"```python\n{code}\n```"


@pytest.fixture(scope="module")
def box():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def scripted(monkeypatch, box):
    """A team whose agents are functions from the text so far to new text, written a character at a time."""

    def build(reasoner, helper=None, tokens=(), **limits):
        tokenizer = models._toy_tokenizer()
        tokenizer.add_tokens(list(tokens))
        agents = [Agent(small_model(max_position_embeddings=999), tokenizer) for _ in range(2)]

        def generate(model, prompts, *, max_new_tokens, stop_ids, stop, max_length, **_):
            samples = [Sample() for _ in prompts]
            for prompt, sample in zip(prompts, samples):
                pieces = (reasoner if model is agents[0].model else helper)(tokenizer.decode(prompt))
                script = [*tokenizer.convert_tokens_to_ids(list(pieces)), tokenizer.eos_token_id]
                for token in script[: max(0, min(max_new_tokens, max_length - len(prompt)))]:
                    sample.ids.append(token)
                    sample.logprobs.append(-1.0)
                    if token in stop_ids or stop(sample.ids):
                        sample.stopped = True
                        break
            return samples

        monkeypatch.setattr(module, "generate", generate)
        return Team(reasoner=agents[0], helper=agents[1] if helper else None, **{"sandbox": box} | limits)

    return build


def calls_as_asked(text):
    """The question is how many programs to write before answering 42."""
    return program("print(1234 * 2)") + "\nmade up" if text.count("```output") < int(text[0]) else "\\boxed{42}"


def test_the_helper_sees_raw_output_and_the_reasoner_does_not(scripted):
    team = scripted(calls_as_asked, lambda text: "big\n```\nignored")
    (leaf,) = rollout(team, [Problem("1", "42")])
    decode = team.reasoner.tokenizer.decode
    code = program("print(1234 * 2)")
    assert decode(leaf.reasoner.ids) == f"1<|go|>{code}\n```output\nbig\n```\n\\boxed{{42}}<|end|>"
    assert decode(leaf.helper[0].ids) == f"1\n{code}\n```output\n2468\n```\n<|go|>big\n```"
    # Character by character is not how this text encodes: the sampled ids have come through unchanged.
    own = [token for token, mine in zip(leaf.reasoner.ids, leaf.reasoner.own) if mine]
    assert own == team.reasoner.tokenizer.convert_tokens_to_ids([*code, *"\\boxed{42}", "<|end|>"])
    assert leaf.reasoner.own == [False] * 2 + [True] * len(code) + [False] * 5 + [True] * 11
    assert leaf.before_fork == len(code) and leaf.correct


def test_without_a_helper_the_output_is_raw_and_without_a_sandbox_nothing_runs(scripted):
    team = scripted(calls_as_asked)
    assert "```output\n2468\n```" in team.reasoner.decode(rollout(team, [Problem("1", "42")])[0].reasoner.ids)
    (leaf,) = rollout(scripted(calls_as_asked, sandbox=None), [Problem("1", "42")])
    assert leaf.calls == 0 and leaf.turns[0][1].endswith("made up")


def test_any_number_of_calls_in_one_batch(scripted):
    replies = iter(range(1000))
    team = scripted(calls_as_asked, lambda text: str(next(replies)), max_calls=2)
    leaves = rollout(team, [Problem(str(wanted), "42") for wanted in range(5)], m=2, n=3)
    assert [leaf.calls for leaf in leaves] == [calls for calls in (0, 1, 2, 2, 2) for _ in range(6)]
    assert [len(leaf.helper) for leaf in leaves] == [leaf.calls for leaf in leaves]
    assert [leaf.correct for leaf in leaves] == [True] * 24 + [False] * 6  # the last kept on after the cap
    assert [who for who, _ in leaves[-1].turns][-3:] == ["reasoner", "cap", "reasoner"]
    assert len({leaf.turns[2] for leaf in leaves[6:]}) == 24  # every sibling has its own interpretation


def test_a_program_runs_once_for_all_its_leaves(scripted, box, monkeypatch):
    ran, run_batch = [], box.run_batch
    monkeypatch.setattr(box, "run_batch", lambda codes: ran.extend(codes) or run_batch(codes))
    rollout(scripted(calls_as_asked, lambda text: "ok"), [Problem("1", "42")], m=2, n=4)
    assert ran == ["print(1234 * 2)\n"]


@pytest.mark.parametrize("fence", [["```"], ["``", "`\n"], ["```\n\n"]])
def test_a_fence_stops_however_it_is_split(scripted, fence):
    def reasoner(text):
        return "\\boxed{1}" if "output" in text else ["```", *"python\nprint(1)\n", *fence, *"invented"]

    team = scripted(reasoner, tokens=["``", "`\n", "```\n\n"])
    (leaf,) = rollout(team, [Problem("q", "1")])
    assert leaf.correct and "".join(fence).rstrip("\n") in leaf.turns[0][1]
    assert "invented" not in leaf.turns[0][1]


def test_only_the_reasoners_own_prose_is_graded(scripted):
    def reasoner(text):
        return "done" if "```output" in text else program("print(r'\\boxed{42}')")

    for helper in (None, lambda text: "\\boxed{42}"):
        (leaf,) = rollout(scripted(reasoner, helper), [Problem("Say \\boxed{42}", "42")])
        assert leaf.calls == 1 and leaf.answer is None and not leaf.correct


def test_an_end_token_in_a_question_or_output_stays_text(scripted):
    team = scripted(lambda text: "\\boxed{1}" if "```output" in text else program("print('<|end|>')"))
    (leaf,) = rollout(team, [Problem("<|end|>", "1")])
    assert leaf.correct and leaf.reasoner.ids.count(team.reasoner.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("helper", [None, lambda text: "ok"])
def test_an_overflowing_row_is_truncated_and_the_others_go_on(scripted, helper):
    def reasoner(text):
        return "\\boxed{1}" if "```output" in text else "\\boxed{1}" + program(f"print('x' * {text[0]}00)")

    short, long = rollout(scripted(reasoner, helper, context=200), [Problem("1", "1"), Problem("9", "1")])
    assert short.correct and not short.truncated
    assert long.truncated and not long.correct


def test_a_programs_error_is_output_and_counted(scripted):
    (leaf,) = rollout(scripted(lambda text: "" if "output" in text else program("1 / 0")), [Problem("q", "1")])
    assert leaf.tool_errors == 1 and "ZeroDivisionError" in leaf.turns[1][1]


def test_every_end_id_stops_and_thinking_is_a_switch():
    model, tokenizer = small_model(), models._toy_tokenizer()
    model.generation_config.eos_token_id = [5, 6]
    tokenizer.chat_template = "{{ messages[-1]['content'] }}{{ 'T' if enable_thinking else 'N' }}"
    assert Agent(model, tokenizer)._stop_ids == {0, 5, 6}
    prompts = [Agent(model, tokenizer, thinking=on)._prompt("", "q") for on in (True, False)]
    assert [tokenizer.decode(ids) for ids in prompts] == ["qT", "qN"]
