"""The warm start's rows. Four sources give worked examples, and one way leads from them to rows.

The sources: a file's transcripts, the toy's teacher, GSM8K's notes, and a Reasoner's own rollouts.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, zip_longest
from typing import Any

from data import Problem
from msarl_kit import toy, transcripts
from msarl_kit.display import notice
from msarl_kit.problems import Problems, name_of, noted_steps
from msarl_kit.settings import Settings
from msarl_kit.task import one_each
from msarl_kit.transcripts import Example
from rollout import (
    Agent,
    Call,
    Row,
    Team,
    cut_to_fit,
    helper_prompt,
    reasoner_prompt,
    rollout,
    with_reply,
    with_written,
)


def rows_of(team: Team, example: Example) -> dict[str, list[Row]]:
    """Each agent's rows for an example, laid out exactly as a rollout would lay them out."""
    task, problem = team.task, example.problem
    row = reasoner_prompt(team, problem)
    helper_rows = []
    history: tuple[str, ...] = ()
    turn = example.turns[0]
    for output, next_turn in zip(example.outputs, example.turns[1:]):
        call = Call(task.find_call(turn + "\n") or "", problem, history)
        history += (call.text,)
        row = with_written(task, team.reasoner, row, turn, ends=False)
        reply = output = cut_to_fit(team, row, call, output)
        turn = next_turn
        if team.helper:
            sentences, turn = transcripts.share(next_turn, output, task)
            if words := _within(team.helper, sentences, team.helper_tokens):
                prompt = helper_prompt(team, problem, call.text, output)
                helper_rows.append(with_written(task, team.helper, prompt, words, ends=True))
                reply = words
        row = with_reply(team, row, reply)
    row = with_written(task, team.reasoner, row, turn, ends=True)
    return {"reasoner": [row], "helper": helper_rows}


def _within(helper: Agent, sentences: list[str], limit: int) -> str:
    """As many of the last sentences as the Helper has tokens for, and at least the last one."""
    while len(sentences) > 1 and len(helper.encode("".join(sentences).strip())) >= limit:
        sentences = sentences[1:]
    return "".join(sentences).strip()


class Course:
    """What one run's warm start imitates."""

    def __init__(self, team: Team, settings: Settings, problems: Problems) -> None:
        self._team, self._settings, self._problems = team, settings, problems
        self._examples = self._that_fit(problems.examples)
        name = name_of(settings.warm_data)
        if too_long := len(problems.examples) - len(self._examples):
            context = min(map(team.context_of, team.agents.values()))
            reason = f"{too_long} row(s) longer than the context of {context} tokens"
            if not self._examples:
                raise ValueError(
                    f"--warm-data {name} has only {reason}: raise --context if the model allows, "
                    "or add --warm-steps 0 --helper-warm-steps 0"
                )
            notice(f"{name}: dropped {reason}")
        if (self._examples or problems.taught) and not toy.is_set(name):
            notice(f"{name}: the warm start uses {len(self._examples or problems.taught)} row(s)")
        if slow := sum(map(self._overruns_a_turn, self._examples)):
            notice(f"{name}: {slow} row(s) have a turn over --turn-tokens {team.turn_tokens}")

    def for_agent(self, agent: Agent) -> tuple[int, Iterator[Row]]:
        """An agent's number of SFT steps, and its rows. One that plays both roles gets a mix."""
        steps = {"reasoner": self._settings.warm_steps, "helper": self._settings.helper_warm_steps}
        roles = [name for name, each in self._team.agents.items() if each is agent and steps[name]]
        in_turn = chain.from_iterable(zip_longest(*map(self.rows_for, roles)))
        return sum(steps[name] for name in roles), filter(None, in_turn)

    def rows_for(self, name: str) -> Iterator[Row]:
        """An endless supply for the reasoner or the helper, unless there is none for it."""
        source: list[Any] = self._examples or self._problems.taught or self._own_rollouts()
        seed = self._settings.seed
        for epoch in count():
            rng = random.Random(f"{seed} {epoch}")
            rows_given = 0
            for item in random.Random(f"order {seed} {epoch}").sample(source, len(source)):
                example = item if isinstance(item, Example) else self._teach(item, rng)
                for row in rows_of(self._team, example)[name]:
                    rows_given += 1
                    yield row
            if not rows_given and not self._problems.taught:
                notice(
                    "No example has words after a tool's output, so the Helper gets no warm start."
                )
                return

    def _that_fit(self, examples: list[Example]) -> list[Example]:
        def fits(example: Example) -> bool:
            rows = rows_of(self._team, example)
            for name, agent in self._team.agents.items():
                if any(len(row.ids) > self._team.context_of(agent) for row in rows[name]):
                    return False
            return True

        return list(filter(fits, examples))

    def _overruns_a_turn(self, example: Example) -> bool:
        longest = max(len(self._team.reasoner.encode(turn)) for turn in example.turns)
        return longest > self._team.turn_tokens

    def _own_rollouts(self) -> list[Example]:
        """For a Reasoner that already calls the tool: what it says alone, after its own outputs."""
        settings, training = self._settings, self._problems.training
        wanted = min(settings.helper_warm_steps * settings.warm_batch, len(training))
        chosen = random.Random(settings.seed).sample(training, wanted)
        examples = []
        for leaf in rollout(replace(self._team, helper=None), chosen):
            turns = [text for who, text in leaf.turns if who == "reasoner"]
            outputs = [text for who, text in leaf.turns if who == "tool"]
            if leaf.calls and not leaf.truncated:
                examples.append(Example(leaf.problem, turns[: leaf.calls + 1], outputs))
        notice(
            f"The lone Reasoner called the tool and went on in {len(examples)} of {wanted} tries."
        )
        return self._that_fit(examples)

    def _teach(self, problem: Problem, rng: random.Random) -> Example:
        """Most examples call, even easy ones. Some do not, or RL would never get to try that."""
        calls_tool = rng.random() < (0.7 if problem.level == "easy" else 0.9)
        calls, answer, working = [], problem.answer, ""  # type: (list[tuple[str, str, str]], str, str)
        if not calls_tool or self._team.environment is None:
            working = re.sub("<<.*?>>", "", problem.solution).strip()
        elif toy.is_set(name_of(self._settings.warm_data)):
            calls, answer = toy.teach(problem, rng)
        else:
            program = _program_from_notes(problem)
            (result,) = one_each(self._team.environment, [Call(program, problem)], "tool")
            answer = noted_steps(problem)[-1][1]
            calls = [(program, getattr(result, "output", str(result)), f"The result is {answer}")]

        example = Example(problem, [], [])
        for program, output, meaning in calls:
            example.turns.append(f"{working}\n{self._team.task.call.wrap(program)}".lstrip())
            example.outputs.append(output)
            working = meaning
        example.turns.append(f"{working}\nThe answer is \\boxed{{{answer}}}.".lstrip())
        return example


def _program_from_notes(problem: Problem) -> str:
    lines = []
    variables: dict[str, str] = {}  # an earlier step's result -> its name
    names = "ab"[: len(noted_steps(problem))]
    for name, (expression, result) in zip(names, noted_steps(problem)):
        parts = [variables.get(part, part) for part in re.split(r"([0-9.]+)", expression)]
        lines.append(f"{name} = {''.join(parts)}\n")
        variables[result] = name
    return "".join(lines) + f"print({', '.join(names)})\n"
