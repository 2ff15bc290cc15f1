"""The rollout tree: the Reasoner writes a call, the tool answers, the Helper says what that means.

    question -+- reasoning + call -- output -+- interpretation 1 -- conclusion      a leaf
      (m of   |                   (run once) +- interpretation n -- conclusion      a leaf
      these)  +- reasoning with no call -------------------------------------       n equal leaves

    team = Team(reasoner=Agent(model, tokenizer), helper=Agent(other, tokenizer), sandbox=box)
    leaves = rollout(team, problems, m=8, n=4)    # problem by problem, 32 leaves each

Read `rollout` first. All that is particular to maths with Python is one value, `MATHS`, a `Task`.

The whole batch goes through each phase together. Sampled ids are never decoded and encoded again,
because the same text can come back as other ids, and the loss would then score tokens that the
model never chose.
"""

import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from data import Problem
from generate import Sample, generate
from grade import equivalent, final_answer, is_right, last_boxed
from sandbox import Result, Sandbox

__all__ = ["MATHS", "Agent", "Fence", "Leaf", "Row", "Tags", "Task", "Team", "Turn", "rollout"]
__all__ += ["Problem", "Sample", "Sandbox", "equivalent", "generate", "last_boxed"]  # handed on

_NO_CALLS_LEFT = "No calls are left. Finish without code."
_CUT = "\n[... output cut ...]\n"


# ---- The task: what the agents are told, how they call, and what is right ----


class Block(NamedTuple):
    """A call or a reply, and where it stands in a longer text."""

    start: int
    end: int
    text: str
    closed: bool


@dataclass(frozen=True)
class Tags:
    """Text between two marks: Tags("<search>", "</search>")."""

    opening: str
    closing: str

    def wrap(self, text: str) -> str:
        """A closing mark inside `text` is broken by a space, or becomes one if it is too short."""
        inert = f"{self.closing[0]} {self.closing[1:]}" if self.closing[1:] else " "
        return self.opening + text.replace(self.closing, inert) + self.closing

    def blocks(self, text: str) -> Iterator[Block]:
        pattern = rf"{re.escape(self.opening)}(.*?)({re.escape(self.closing)}|\Z)"
        for match in re.finditer(pattern, text, re.DOTALL):
            yield Block(match.start(), match.end(), match[1].strip(), closed=bool(match[2]))


@dataclass(frozen=True)
class Fence:
    """A Markdown code block in one language: Fence("python")."""

    language: str
    aliases: tuple[str, ...] = ()
    closing = "```"

    def wrap(self, text: str) -> str:
        longest = max(map(len, re.findall("`+", text)), default=0)
        fence = "`" * max(3, longest + 1)  # so that no fence in the text can close the block
        body = text.removesuffix("\n")
        return f"{fence}{self.language}\n{body}\n{fence}"

    def blocks(self, text: str) -> Iterator[Block]:
        end = 0
        for opening in re.finditer(r"(`{3,}|~{3,})[ \t]*(\w*)([^`\n]*)\n", text):
            fence, language, rest = opening.groups()
            if opening.start() < end:  # inside the block before
                continue
            margin = text[: opening.start()].rpartition("\n")[2]
            on_its_own_line = rf"^[ \t]{{0,{len(margin) + 3}}}{fence}+"
            after_the_last_line = rf"(?<=[^\s`~]) ?{fence}(?=\r?\n)"  # a slip that models make
            closer = re.compile(f"{on_its_own_line}|{after_the_last_line}", re.MULTILINE)
            closing = closer.search(text, opening.end())
            # After other words, a fence is only being named, unless a whole block follows.
            if margin.strip() and (rest.strip() or not language or not closing):
                continue
            body_end, end = closing.span() if closing else (len(text), len(text))
            body = text[opening.end() : body_end]
            if language.lower() in (self.language.lower(), *self.aliases):
                body = textwrap.dedent(body) if margin else body
                yield Block(opening.start(), end, body, closed=bool(closing))


_THOUGHT = Tags("<think>", "</think>")


def _without(text: str, *syntaxes: Tags | Fence) -> str:
    for syntax in syntaxes:
        for block in reversed(list(syntax.blocks(text))):
            text = text[: block.start] + text[block.end :]
    return text


@dataclass(frozen=True, kw_only=True)
class Task:
    """Plain data and functions. `dataclasses.replace(MATHS, ...)` makes a new one."""

    prompt: str  # the Reasoner's system prompt
    prompt_without_tool: str  # the same, for a team that has no tool
    helper_prompt: str
    call: Tags | Fence  # a turn ends where a call does
    reply: Tags | Fence  # how an output, or the Helper's words, are set into the Reasoner's row
    answer: Callable[[str], str | None]  # the Reasoner's own prose -> its answer, if it gave one
    is_right: Callable[[str, str], bool]  # (answer, gold)
    # The texts of a batch of calls -> an output for each. None: the team's Python sandbox.
    tool: Callable[[list[str]], Sequence[str | Result]] | None = None

    def __post_init__(self) -> None:
        for syntax in (self.call, self.reply):
            if not getattr(syntax, "closing", ""):
                raise ValueError(f"a call or a reply needs two Tags or a Fence, not {syntax!r}")

    def find_call(self, turn: str) -> str | None:
        """The text of a turn's first whole call. A draft inside <think> is none."""
        blocks = self.call.blocks(_without(turn, _THOUGHT))
        return next((block.text for block in blocks if block.closed), None)

    def find_answer(self, turns: Sequence[str]) -> str | None:
        """The answer in the Reasoner's turns: none from a thought, a call or an invented reply."""
        prose = [_without(turn, _THOUGHT, self.call, self.reply) for turn in turns]
        return self.answer("\n".join(prose))

    def solves(self, answer: str | None, problem: Problem) -> bool:
        golds = (problem.answer, *problem.alternatives)
        return answer is not None and any(self.is_right(answer, gold) for gold in golds)


MATHS = Task(
    # Qwen2.5-Math was trained on these two prompts, to the letter.
    prompt="Please integrate natural language reasoning with programs to solve the problem above, "
    "and put your final answer within \\boxed{}.",
    prompt_without_tool="Please reason step by step, and put your final answer within \\boxed{}.",
    helper_prompt="Say briefly what the program's output means for the question.",
    call=Fence("python", aliases=("py", "python3")),
    reply=Fence("output"),
    answer=final_answer,
    is_right=is_right,
)


# ---- Who takes part, and what they leave behind ----


class Agent:
    """A language model and its tokenizer. `bf16` computes in bfloat16, whatever the weights are."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        bf16: bool = False,
        thinking: bool = False,
        fast: bool = True,  # False: always use the model's own forward pass and cache
    ) -> None:
        self.fast = fast
        self.model = model
        self.tokenizer = tokenizer
        self._bf16 = bf16
        self._thinking = thinking
        self.vocab_size = len(tokenizer)  # Qwen has output rows that are no token
        self.end_id = self._end_of_turn()
        listed = model.generation_config.eos_token_id  # none, one or several
        listed = listed if isinstance(listed, list) else [listed]
        self.stop_ids = {self.end_id, tokenizer.eos_token_id, *listed} - {None}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._bf16)

    def encode(self, text: str) -> list[int]:
        """Plain text in mid-row. An "<|im_end|>" in an output must not become the end token."""
        # SentencePiece puts a space before a text's first word, so encode behind a stand-in.
        options = dict(add_special_tokens=False, split_special_tokens=True)
        skipped = len(self.tokenizer.encode("\0", **options))
        return self.tokenizer.encode("\0" + text, **options)[skipped:]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.stop_ids])

    def prompt(self, system: str, user: str) -> list[int]:
        """The chat template is rendered once. From then on we only append ids."""

        def rendered(content: str) -> str:
            chat = [{"role": "system", "content": system}, {"role": "user", "content": content}]
            return self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )

        if not self._special_ids(user):
            return self._template_ids(rendered(user))
        before, after = rendered("\0").split("\0")  # the user's text must stay text
        return self._template_ids(before) + self.encode(user) + self._template_ids(after)

    def _template_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _special_ids(self, text: str) -> list[int]:
        plain = set(self.tokenizer.encode(text, split_special_tokens=True))
        added = self.tokenizer.added_tokens_decoder
        unusual = [token for token in self._template_ids(text) if token not in plain]
        return [token for token in unusual if token in added and added[token].special]

    def _end_of_turn(self) -> int:
        """The token with which the chat template ends a reply. A base model's config omits it."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "\0"}]
        if self.tokenizer.chat_template:
            ending = self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition("\0")[2]
            for token in self._special_ids(ending):
                if token != self.tokenizer.bos_token_id:
                    return token
        return self.tokenizer.eos_token_id


@dataclass(kw_only=True)
class Team:
    """With no Helper the Reasoner reads raw output. With no sandbox or task's tool, it has none."""

    reasoner: Agent
    helper: Agent | None = None
    sandbox: Sandbox | None = None
    task: Task = MATHS
    max_calls: int = 1
    temperature: float = 0.7
    top_p: float = 0.95
    turn_tokens: int = 1024
    helper_tokens: int = 96
    context: int = 4096  # one budget for a row's prompt, own and given tokens
    cache_tokens: int = 2**16
    pack_tokens: int = 512
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float), init=False)

    @property
    def tool(self) -> Callable[[list[str]], Sequence[str | Result]] | None:
        if self.task.tool is None and self.sandbox is not None:
            return self.sandbox.run_batch
        return self.task.tool

    @property
    def agents(self) -> dict[str, Agent]:
        if self.helper is None:
            return {"reasoner": self.reasoner}
        return {"reasoner": self.reasoner, "helper": self.helper}

    def without_tool(self) -> "Team":
        return replace(self, sandbox=None, task=replace(self.task, tool=None))

    def context_of(self, agent: Agent) -> int:
        return min(self.context, agent.model.config.max_position_embeddings)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


@dataclass
class Row:
    """One sequence as an agent saw it. It attends to every token, and is trained on its own."""

    ids: list[int] = field(default_factory=list)
    own: list[bool] = field(default_factory=list)  # for each id: sampled by this agent, or given?
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for each own token
    advantages: list[float] = field(default_factory=list)  # for each own token, once scored

    # These three return a new row, so that leaves can share what came before their fork.
    def given(self, ids: list[int]) -> "Row":
        return Row(self.ids + ids, self.own + [False] * len(ids), self.logprobs)

    def sampled(self, sample: Sample) -> "Row":
        own = self.own + [True] * len(sample.ids)
        return Row(self.ids + sample.ids, own, self.logprobs + sample.logprobs)

    def with_advantage(self, advantage: float) -> "Row":
        return replace(self, advantages=[advantage] * sum(self.own))

    def own_positions(self) -> list[int]:
        return [position for position, own in enumerate(self.own) if own]


class Turn(NamedTuple):
    who: str  # reasoner, tool, helper, or cap: the notice that no calls are left
    text: str


@dataclass(kw_only=True)
class Leaf:
    """One path from the question to an answer.

    While it grows, its last turn says who speaks next: the tool after the Reasoner's call, the
    Helper after the tool, and the Reasoner after the Helper or the cap.
    """

    problem: Problem
    reasoner: Row
    helper: tuple[Row, ...] = ()  # a row for each interpretation
    turns: tuple[Turn, ...] = ()
    before_fork: int = 0  # how many of the Reasoner's own tokens the n siblings share
    calls: int = 0
    tool_errors: int = 0
    truncated: bool = False
    answer: str | None = None
    correct: bool = False
    reward: float = 0.0
    _call: str | None = None  # the call that the Reasoner's last turn ended on

    @property
    def _awaits_reply(self) -> bool:
        return self.turns[-1].who != "reasoner" and not self.truncated


# ---- The tree ----


def rollout(team: Team, problems: list[Problem], *, m: int = 1, n: int = 1) -> list[Leaf]:
    """Grow and grade a tree for each problem. Leaf j of trajectory i of problem q is at
    (q * m + i) * n + j."""
    trajectories = []
    for problem in problems:
        row = reasoner_prompt(team, problem.question)
        trajectories += [Leaf(problem=problem, reasoner=row) for _ in range(m)]
    _reason(team, trajectories)
    _call_tool(team, trajectories)

    # The one fork. A trajectory with no call is copied too, so that all weigh the same.
    leaves = []
    for trajectory in trajectories:
        trajectory.before_fork = sum(trajectory.reasoner.own)
        leaves += [replace(trajectory) for _ in range(n)]

    while waiting := [leaf for leaf in leaves if leaf._awaits_reply]:
        _interpret(team, [leaf for leaf in waiting if leaf.turns[-1].who == "tool"])
        waiting = [leaf for leaf in waiting if not leaf.truncated]
        for leaf in waiting:  # the last turn is the Helper's; raw output only if there is none
            leaf.reasoner = with_reply(team, leaf.reasoner, leaf.turns[-1].text)
        _reason(team, waiting)
        _call_tool(team, waiting)

    with team.timing("grader"):
        _grade(team.task, leaves)
    return leaves


def _reason(team: Team, leaves: list[Leaf]) -> None:
    """One Reasoner turn. It stops where a call ends, before it can invent the output."""

    def has_called(text: str) -> bool:
        call = team.task.find_call(text) if team.tool else None
        if call is not None and leaves[0].calls < team.max_calls:  # all have made as many calls
            _start_early(team, call)
        return call is not None

    rows = [leaf.reasoner for leaf in leaves]
    with team.timing("reasoner"):
        written = _sample(team, team.reasoner, rows, team.turn_tokens, has_called)
    for leaf, (sample, text) in zip(leaves, written):
        was_last_turn = bool(leaf.turns) and leaf.turns[-1].who == "cap"
        may_call = team.tool is not None and sample.stopped and not was_last_turn
        leaf._call = team.task.find_call(text + "\n") if may_call else None  # its last line is over
        leaf.reasoner = leaf.reasoner.sampled(sample)
        leaf.turns += (Turn("reasoner", text),)
        leaf.truncated = not sample.stopped


def _start_early(team: Team, call: str) -> None:
    """Our own sandbox can run a program while the other rows are still being written."""
    if team.task.tool is None and type(team.sandbox) is Sandbox:
        team.sandbox.start(call)


def _call_tool(team: Team, leaves: list[Leaf]) -> None:
    callers = defaultdict(list)  # a call depends on nothing but its text, so equal ones run once
    for leaf in leaves:
        if leaf._call is not None and leaf.calls < team.max_calls:
            callers[leaf._call].append(leaf)
        elif leaf._call is not None:
            leaf.turns += (Turn("cap", _NO_CALLS_LEFT),)
    with team.timing("sandbox"):
        results = _results(team, list(callers))
    for call, result in zip(callers, results):
        for leaf in callers[call]:
            leaf.calls += 1
            leaf.tool_errors += result.status != "ok"
            output = cut_to_fit(team, leaf.problem.question, leaf.reasoner, call, result.output)
            leaf.turns += (Turn("tool", output),)


def _results(team: Team, calls: list[str]) -> list[Result]:
    outputs: Any = team.tool(calls) if team.tool and calls else []
    if not isinstance(outputs, list | tuple):
        raise ValueError(f"the tool must return a list of outputs, not {outputs!r:.60}")
    if len(outputs) != len(calls):
        raise ValueError(f"the tool returned {len(outputs)} results for {len(calls)} calls")
    return [each if hasattr(each, "status") else Result("ok", str(each)) for each in outputs]


def _interpret(team: Team, leaves: list[Leaf]) -> None:
    """One Helper turn, from a fresh prompt. It stops where it would close the reply."""
    if team.helper is None:
        return
    closing = team.task.reply.closing
    rows = []
    for leaf in leaves:
        output = leaf.turns[-1].text
        rows.append(helper_prompt(team, leaf.problem.question, leaf._call or "", output))

    def has_closed(text: str) -> bool:
        return closing in _without(text, _THOUGHT)

    with team.timing("helper"):
        written = _sample(team, team.helper, rows, team.helper_tokens, has_closed)
    for leaf, row, (sample, text) in zip(leaves, rows, written):
        words = _without(text, _THOUGHT).partition(closing)[0]
        leaf.helper += (row.sampled(sample),)
        leaf.turns += (Turn("helper", words.strip()),)
        # At its own limit the text is used as it stands. Short of that, the context ran out.
        leaf.truncated = not sample.stopped and len(sample.ids) < team.helper_tokens


def _sample(
    team: Team, agent: Agent, rows: list[Row], limit: int, is_done: Callable[[str], bool]
) -> list[tuple[Sample, str]]:
    """Continue each row until an end token, or until its new text `is_done`."""
    if not rows:
        return []
    # Some chat templates open the thought themselves.
    in_thought = agent.decode(rows[0].ids[-4:]).rstrip().endswith(_THOUGHT.opening)
    prefix = _THOUGHT.opening if in_thought else ""
    last_characters = {team.task.call.closing[-1], team.task.reply.closing[-1]}
    last_characters |= {"~", "\ufffd"}  # Markdown's other fence, and a piece of any character

    @cache
    def may_close(token: int) -> bool:
        return not last_characters.isdisjoint(agent.decode([token]))

    def stop(ids: list[int]) -> bool:
        # Decoding at every token would be slow. When we do, we search all of the new text:
        # a closing mark can span tokens, and a token can run past it.
        return any(map(may_close, ids[-2:])) and is_done(prefix + agent.decode(ids))

    with agent.autocast():
        samples = generate(
            agent.model,
            [row.ids for row in rows],
            max_new_tokens=limit,
            temperature=team.temperature,
            top_p=team.top_p,
            stop_ids=agent.stop_ids,
            stop=stop,
            vocab_size=agent.vocab_size,
            max_length=team.context_of(agent),
            cache_tokens=team.cache_tokens,
            pack_tokens=team.pack_tokens,
            fast=agent.fast,
        )
    return [(sample, prefix + agent.decode(sample.ids)) for sample in samples]


def _grade(task: Task, leaves: list[Leaf]) -> None:
    solves = cache(task.solves)
    for leaf in leaves:
        if not leaf.truncated:
            leaf.answer = task.find_answer([text for who, text in leaf.turns if who == "reasoner"])
            leaf.correct = solves(leaf.answer, leaf.problem)


# ---- How text is set into rows. The warm start uses these too, so that it teaches this layout ----


def reasoner_prompt(team: Team, question: str) -> Row:
    system = team.task.prompt if team.tool else team.task.prompt_without_tool
    return Row().given(team.reasoner.prompt(system, question))


def helper_prompt(team: Team, question: str, call: str, output: str) -> Row:
    assert team.helper
    task = team.task
    message = f"{question}\n{task.call.wrap(call)}\n{task.reply.wrap(output)}\n"
    return Row().given(team.helper.prompt(task.helper_prompt, message))


def with_reply(team: Team, row: Row, reply: str) -> Row:
    agent = team.reasoner
    has_newline = agent.decode(row.ids[-1:]).endswith("\n")  # a call's last token may bring one
    text = team.task.reply.wrap(reply) + "\n"
    return row.given(agent.encode(text if has_newline else "\n" + text))


def cut_to_fit(team: Team, question: str, row: Row, call: str, output: str) -> str:
    """An output, less as much of its middle as leaves its reader room for a turn."""
    output = output.strip()
    if team.helper:
        reader, turn = team.helper, team.helper_tokens
        used = len(helper_prompt(team, question, call, _CUT).ids)
    else:
        reader, turn = team.reasoner, team.turn_tokens
        used = len(with_reply(team, row, _CUT).ids)
    free = team.context_of(reader) - used
    room = max(2, free - min(turn, free // 2))
    ids = reader.encode(output)
    if len(ids) <= room + len(reader.encode(_CUT)):
        return output
    return reader.decode(ids[: room // 2]) + _CUT + reader.decode(ids[-(room // 2) :])
