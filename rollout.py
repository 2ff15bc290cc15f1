"""The rollout tree: the Reasoner writes a program, the sandbox runs it, the Helper says what its output means.

    question -+- reasoning + code -- output -+- interpretation 1 -- conclusion      a leaf
      (m of   |                   (run once) +- interpretation n -- conclusion      a leaf
      these)  +- reasoning with no code -------------------------------------       n equal leaves

    team = Team(reasoner=Agent(model, tokenizer), helper=Agent(other_model, tokenizer), sandbox=box)
    leaves = rollout(team, problems, m=8, n=4)    # problem by problem, 32 leaves each

The whole batch goes through each phase together. Sampled ids are never decoded and encoded again, because the same
text can come back as other ids, and the loss would then score tokens that the model never chose.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from data import Problem
from generate import Sample, generate
from grade import equivalent, last_boxed
from sandbox import Sandbox

# Qwen2.5-Math was trained on these two prompts, to the letter.
_WITH_CODE = (
    "Please integrate natural language reasoning with programs to solve the problem above, "
    "and put your final answer within \\boxed{}."
)
_WITHOUT_CODE = "Please reason step by step, and put your final answer within \\boxed{}."
_INTERPRET = "Say briefly what the program's output means for the question."
_NO_CALLS_LEFT = "No calls are left. Finish without code."
PROGRAM = re.compile(r"```(?:python3?|py)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_NOT_PROSE = re.compile(r"```(?:py|output).*?(?:```|\Z)", re.DOTALL)


class Agent:
    """A language model and its tokenizer. `bf16` computes in bfloat16, whatever the weights are stored in."""

    def __init__(self, model: Any, tokenizer: Any, *, bf16: bool = False, thinking: bool = False) -> None:
        self.model, self.tokenizer, self._bf16, self._thinking = model, tokenizer, bf16, thinking
        self.vocab_size = len(tokenizer)  # Qwen has output rows that are no token
        ends = model.generation_config.eos_token_id  # Qwen has two
        self._stop_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        self._templates: dict[str, list[list[int]]] = {}
        self._has_backtick = cache(lambda token: "`" in tokenizer.decode([token]))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._bf16)

    def encode(self, text: str) -> list[int]:
        """Plain text: an "<|im_end|>" in a question or an output must not become the real end token."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self._stop_ids])

    def _prompt(self, system: str, user: str) -> list[int]:
        """The chat template is rendered once, around a marker. From then on we only append ids."""
        if system not in self._templates:
            chat = [{"role": "system", "content": system}, {"role": "user", "content": "\0"}]
            text = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )
            self._templates[system] = [self.tokenizer.encode(s, add_special_tokens=False) for s in text.split("\0")]
        before, after = self._templates[system]
        return before + self.encode(user) + after


@dataclass(kw_only=True)
class Team:
    """Who takes part, and within what limits. With no Helper the Reasoner reads raw output; with no sandbox, none."""

    reasoner: Agent
    helper: Agent | None = None
    sandbox: Sandbox | None = None
    max_calls: int = 1
    temperature: float = 0.7
    top_p: float = 0.95
    turn_tokens: int = 1024
    helper_tokens: int = 96
    context: int = 4096  # one budget for a row's prompt, own and given tokens
    cache_tokens: int = 2**16
    pack_tokens: int = 512
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float), init=False)

    def agents(self) -> dict[str, Agent]:
        return {"reasoner": self.reasoner} | ({"helper": self.helper} if self.helper else {})

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


@dataclass
class Row:
    """One sequence as an agent saw it. It attends to every token, and is trained on its own alone."""

    ids: list[int] = field(default_factory=list)
    own: list[bool] = field(default_factory=list)  # for each id: sampled by this agent, or given to it?
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for each own token
    advantages: list[float] = field(default_factory=list)  # for each own token, once the leaf is scored

    # Both return a new row, so that leaves can share what came before their fork.
    def given(self, ids: list[int]) -> "Row":
        return Row(self.ids + ids, self.own + [False] * len(ids), self.logprobs)

    def sampled(self, sample: Sample) -> "Row":
        return Row(self.ids + sample.ids, self.own + [True] * len(sample.ids), self.logprobs + sample.logprobs)


class Turn(NamedTuple):
    who: str
    text: str


@dataclass(kw_only=True)
class Leaf:
    """One path from the question to an answer."""

    problem: Problem
    reasoner: Row
    helper: tuple[Row, ...] = ()  # a row for each interpretation
    turns: tuple[Turn, ...] = ()  # (who, text), where who is reasoner, tool, helper or cap
    before_fork: int = 0  # how many of the Reasoner's own tokens the n siblings share
    calls: int = 0
    tool_errors: int = 0
    truncated: bool = False
    answer: str | None = None
    correct: bool = False
    reward: float = 0.0
    _code: str | None = None  # the program that the Reasoner's last turn ended on


def rollout(team: Team, problems: list[Problem], *, m: int = 1, n: int = 1) -> list[Leaf]:
    """Grow and grade a tree for each problem. Leaf j of trajectory i of problem q is at (q * m + i) * n + j."""
    prompts = [reasoner_prompt(team, problem.question) for problem in problems]
    leaves = [Leaf(problem=problem, reasoner=row) for problem, row in zip(problems, prompts) for _ in range(m)]
    _reason(team, leaves)
    _run_programs(team, leaves)

    # The one fork. A trajectory with no call is copied too, so that every trajectory weighs the same.
    leaves = [replace(leaf, before_fork=sum(leaf.reasoner.own)) for leaf in leaves for _ in range(n)]

    while waiting := [leaf for leaf in leaves if leaf.turns[-1][0] != "reasoner" and not leaf.truncated]:
        _interpret(team, [leaf for leaf in waiting if leaf.turns[-1][0] == "tool"])
        waiting = [leaf for leaf in waiting if not leaf.truncated]
        for leaf in waiting:  # the last turn is the interpretation; raw output only if there is no Helper
            leaf.reasoner = with_reply(team.reasoner, leaf.reasoner, leaf.turns[-1][1])
        _reason(team, waiting)
        _run_programs(team, waiting)

    with team.timing("grader"):
        _grade(leaves)
    return leaves


def reasoner_prompt(team: Team, question: str) -> Row:
    return Row().given(team.reasoner._prompt(_WITH_CODE if team.sandbox else _WITHOUT_CODE, question))


def helper_prompt(helper: Agent, question: str, code: str, output: str) -> Row:
    return Row().given(helper._prompt(_INTERPRET, f"{question}\n```python\n{code}```\n```output\n{output}\n```\n"))


def with_reply(reasoner: Agent, row: Row, reply: str) -> Row:
    newline = "" if reasoner.decode(row.ids[-1:]).endswith("\n") else "\n"  # a fence's token may have brought one
    return row.given(reasoner.encode(f"{newline}```output\n{reply}\n```\n"))


def _sample(team: Team, agent: Agent, rows: list[Row], limit: int, done: Callable[[str], Any]) -> list[Sample]:
    """Continue each row until an end token, or until its new text is `done`, which always takes a fence."""
    with agent.autocast():
        return generate(
            agent.model,
            [row.ids for row in rows],
            max_new_tokens=limit,
            temperature=team.temperature,
            top_p=team.top_p,
            stop_ids=agent._stop_ids,
            # Search all of the new text: a fence can span tokens, and a token can run past it.
            stop=lambda ids: agent._has_backtick(ids[-1]) and bool(done(agent.decode(ids))),
            vocab_size=agent.vocab_size,
            max_length=min(team.context, agent.model.config.max_position_embeddings),
            cache_tokens=team.cache_tokens,
            pack_tokens=team.pack_tokens,
        )


def _reason(team: Team, leaves: list[Leaf]) -> None:
    """One Reasoner turn. It stops where a program ends, before it can invent the output."""
    find_program = PROGRAM.search if team.sandbox else lambda text: None
    with team.timing("reasoner"):
        samples = _sample(team, team.reasoner, [leaf.reasoner for leaf in leaves], team.turn_tokens, find_program)
    for leaf, sample in zip(leaves, samples):
        text = team.reasoner.decode(sample.ids)
        program = find_program(text)
        last_turn = bool(leaf.turns) and leaf.turns[-1][0] == "cap"
        leaf._code = program[1] if program and not last_turn else None
        leaf.reasoner = leaf.reasoner.sampled(sample)
        leaf.turns += (Turn("reasoner", text),)
        leaf.truncated = not sample.stopped


def _run_programs(team: Team, leaves: list[Leaf]) -> None:
    calling = [(leaf, leaf._code) for leaf in leaves if leaf._code is not None]
    # A call depends on nothing but its text, so a program that many leaves wrote is run once.
    programs = list(dict.fromkeys(code for leaf, code in calling if leaf.calls < team.max_calls))
    with team.timing("sandbox"):
        results = dict(zip(programs, team.sandbox.run_batch(programs))) if team.sandbox else {}
    for leaf, code in calling:
        if leaf.calls < team.max_calls:
            leaf.calls += 1
            leaf.tool_errors += results[code].status != "ok"
            leaf.turns += (Turn("tool", results[code].output.strip()),)
        else:
            leaf.turns += (Turn("cap", _NO_CALLS_LEFT),)


def _interpret(team: Team, leaves: list[Leaf]) -> None:
    """One Helper turn, from a fresh prompt. It stops at a fence, which would break out of the output block."""
    if team.helper is None:
        return
    rows = [helper_prompt(team.helper, leaf.problem.question, leaf._code or "", leaf.turns[-1][1]) for leaf in leaves]
    with team.timing("helper"):
        samples = _sample(team, team.helper, rows, team.helper_tokens, lambda text: "```" in text)
    for leaf, row, sample in zip(leaves, rows, samples):
        leaf.helper += (row.sampled(sample),)
        leaf.turns += (Turn("helper", team.helper.decode(sample.ids).split("```")[0].strip()),)
        leaf.truncated = not sample.ids  # the output filled the Helper's whole context


def _grade(leaves: list[Leaf]) -> None:
    """The answer is the last box in the Reasoner's own prose: none from the prompt, code, the tool or the Helper."""
    is_right = cache(equivalent)
    for leaf in leaves:
        if not leaf.truncated:
            prose = [_NOT_PROSE.sub("", text) for who, text in leaf.turns if who == "reasoner"]
            leaf.answer = last_boxed("\n".join(prose))
            leaf.correct = leaf.answer is not None and is_right(leaf.answer, leaf.problem.answer)
