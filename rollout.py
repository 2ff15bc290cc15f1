"""The rollout tree: the Reasoner writes a call, the tool answers, the Helper says what that means.

    question -+- reasoning + call -- output -+- interpretation 1 -- conclusion      a leaf
      (m of   |                   (run once) +- interpretation n -- conclusion      a leaf
      these)  +- reasoning with no call -------------------------------------       n equal leaves

    team = Team(reasoner=Agent(model, tokenizer), helper=Agent(other, tokenizer), sandbox=box)
    leaves = rollout(team, problems, m=8, n=4)    # problem by problem, 32 leaves each

Read `rollout` first. All that is particular to maths with Python is one value, `MATHS`, a `Task`
(see msarl_kit/task.py).

The whole batch goes through each phase together. Sampled ids are never decoded and encoded again,
because the same text can come back as other ids, and the loss would then score tokens that the
model never chose.
"""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError

from data import Problem
from generate import Sample, generate
from grade import equivalent, last_boxed
from msarl_kit.syntax import Fence, Tags, after_thought
from msarl_kit.task import MATHS, Call, Task, one_each, scores_of, text_only
from sandbox import Result, Sandbox

__all__ = ["MATHS", "Agent", "Call", "Fence", "Leaf", "Row", "Tags", "Task", "Team", "Turn"]
__all__ += ["rollout"]
__all__ += ["Problem", "Sample", "Sandbox", "equivalent", "generate", "last_boxed"]  # handed on

TOY_TEMPLATE = "{{ messages[-1]['content'] }}<|go|>"  # the toy model reads no instructions
_CUT = "\n[... output cut ...]\n"
_SEAM = "\ud800"  # no valid text holds this. No token may span it: see `Agent._escape`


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
        self.model = model
        self.tokenizer = tokenizer
        self.fast = fast
        self._bf16 = bf16
        self._thinking = thinking
        self._limits: dict[str, int] = {}  # what `within_memory` has had to lower
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: i for i, token in added.items() if token.special}
        self.vocab_size = len(tokenizer)  # Qwen has output rows that are no token
        self.end_id = self._end_of_turn()
        listed = model.generation_config.eos_token_id  # none, one or several
        listed = listed if isinstance(listed, list) else [listed]
        self.stop_ids = {self.end_id, tokenizer.eos_token_id, *listed} - {None}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._bf16)

    def encode(self, text: str) -> list[int]:
        """Plain text in mid-row. An "<|im_end|>" in an output must not become the end token."""
        return self._ids(self._escape(text))

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.stop_ids])

    def prompt(
        self,
        system: str,
        user: str,
        *,
        earlier: Sequence[tuple[str, str]] = (),  # a problem's own system message and earlier turns
        schemas: Sequence[Any] = (),  # of functions, for the chat template to show
        marks: Sequence[str] = (),  # special tokens that `user` may spell
    ) -> list[int]:
        """The chat template is rendered once. From then on we only append ids."""
        chat = [(role, self._escape(text)) for role, text in earlier]
        chat.append(("user", self._escape(user, but=marks)))
        instructions = [system] + [text for role, text in chat if role == "system"]
        system = "\n\n".join(dict.fromkeys(filter(None, instructions)))
        chat = [(role, text) for role, text in chat if role != "system"]
        if self._takes_system_messages:
            chat.insert(0, ("system", system))
        elif system:
            chat[0] = (chat[0][0], f"{system}\n\n{chat[0][1]}")
        try:
            text = self._render(chat, schemas)
        except TemplateError as error:
            raise ValueError(f"the chat template refuses {user!r:.50}: {error}") from None
        if schemas and text == self._render(chat):
            raise ValueError("this model's chat template shows no functions: use one such as Qwen")
        return self._ids(text, starts_row=True)

    def _escape(self, text: str, but: Sequence[str] = ()) -> str:
        """Put a seam into each special token that a text spells, so that it is encoded as text."""
        # No tokenizer takes a lone surrogate, as os.listdir can give, so it is spelled out.
        text = re.sub("[\ud801-\udfff]", lambda match: ascii(match[0])[1:-1], text)
        for token in self._special:
            if token in text and token not in but:
                text = text.replace(token, token[0] + _SEAM + token[1:])
        return text

    def _ids(self, text: str, starts_row: bool = False) -> list[int]:
        """Our own marks, which may be special tokens, around text that has been escaped."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        pieces = text.split(_SEAM)
        ids = encode(pieces.pop(0)) if starts_row else []
        for piece in pieces:
            # SentencePiece puts a space before a text's first word, so encode behind a stand-in.
            ids += encode("\0" + piece)[len(encode("\0")) :]
        return ids

    def _render(self, chat: Sequence[tuple[str, str]], schemas: Sequence[Any] = ()) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in chat],
            tools=list(schemas) or None,
            add_generation_prompt=chat[-1][0] != "assistant",
            enable_thinking=self._thinking,
            tokenize=False,
        )

    @cached_property
    def _takes_system_messages(self) -> bool:
        """Some templates raise an error on one, and some drop it in silence."""
        with suppress(TemplateError):
            shown = "\0" in self._render([("system", "\0"), ("user", "Hi")])
            return shown or self.tokenizer.chat_template == TOY_TEMPLATE
        return False

    def _end_of_turn(self) -> int:
        """The token with which the chat template ends a reply. A base model's config omits it."""
        if self.tokenizer.chat_template:
            ending = self._render([("user", "Hi"), ("assistant", "\0")]).rpartition("\0")[2]
            for token in self._ids(ending):
                if token in self._special.values() and token != self.tokenizer.bos_token_id:
                    return token
        return self.tokenizer.eos_token_id


def within_memory(agent: Agent, flag: str, tokens: int, work: Callable[[int], Any]) -> Any:
    """`work(tokens)`. If the GPU runs out of memory, it is done again with half as many."""
    while True:
        tokens = min(tokens, agent._limits.get(flag, tokens))
        try:
            return work(tokens)
        except torch.OutOfMemoryError:
            if tokens < 128:
                raise
        agent.model.zero_grad()
        agent._limits[flag] = tokens // 2
        print(f"The GPU ran out of memory. Going on with {flag} {tokens // 2}.", file=sys.stderr)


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
    def tool(self) -> Callable[[list[str]], Any] | None:
        if self.task.tool is None and self.task.environment is None and self.sandbox is not None:
            return self.sandbox.run_batch
        return self.task.tool

    @property
    def environment(self) -> Callable[[list[Call]], Any] | None:
        """Whatever answers this team's calls, in the one form that the rollout knows."""
        return partial(text_only, self.tool) if self.tool else self.task.environment

    @property
    def agents(self) -> dict[str, Agent]:
        if self.helper is None:
            return {"reasoner": self.reasoner}
        return {"reasoner": self.reasoner, "helper": self.helper}

    @property
    def learners(self) -> dict[str, Agent]:
        """The agents with weights of their own: one, if the same agent plays both roles."""
        return {"reasoner": self.reasoner} if self.helper is self.reasoner else self.agents

    def solve(self, question: str, row: dict[str, Any] | None = None) -> "Leaf":
        """Answer one question that has no ground truth. `row` is for a tool that reads one."""
        unjudged = replace(self.task, judge=lambda leaves: [False] * len(leaves))
        return rollout(replace(self, task=unjudged), [Problem(question, "", row=row or {})])[0]

    def without_tool(self) -> "Team":
        return replace(self, sandbox=None, task=replace(self.task, tool=None, environment=None))

    def context_of(self, agent: Agent) -> int:
        config = agent.model.config.get_text_config()
        return min(self.context, getattr(config, "max_position_embeddings", None) or self.context)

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
    temperature: float = field(default=0.0, repr=False, compare=False)  # the sampler's, if known

    # These three return a new row, so that leaves can share what came before their fork.
    def given(self, ids: list[int]) -> "Row":
        own = self.own + [False] * len(ids)
        return Row(self.ids + ids, own, self.logprobs, temperature=self.temperature)

    def sampled(self, sample: Sample) -> "Row":
        own = self.own + [True] * len(sample.ids)
        logprobs = self.logprobs + sample.logprobs
        return Row(self.ids + sample.ids, own, logprobs, temperature=self.temperature)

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
    partial_credit: float = 0.0  # a judge's score for an answer that is not wholly right
    reward: float = 0.0
    history: tuple[str, ...] = ()  # the text of each call that was run
    _call: str | None = None  # the call that the Reasoner's last turn ended on

    @property
    def score(self) -> float:
        return 1.0 if self.correct else self.partial_credit

    @property
    def _awaits_reply(self) -> bool:
        return self.turns[-1].who != "reasoner" and not self.truncated


# ---- The tree ----


def rollout(team: Team, problems: list[Problem], *, m: int = 1, n: int = 1) -> list[Leaf]:
    """Grow and grade a tree for each problem. Leaf j of trajectory i of problem q is at
    (q * m + i) * n + j."""
    trajectories = []
    for problem in problems:
        row = reasoner_prompt(team, problem)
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
        judge_leaves(team.task, leaves)
    return leaves


def _reason(team: Team, leaves: list[Leaf]) -> None:
    """One Reasoner turn. It stops where a call ends, before it can invent the output."""

    def has_called(text: str) -> bool:
        if team.environment is None or team.task.schemas:  # a message runs to its end token
            return False
        call = team.task.find_call(text)
        if call is not None and leaves[0].calls < team.max_calls:  # all have made as many calls
            _start_early(team, call)
        return call is not None

    rows = [leaf.reasoner for leaf in leaves]
    with team.timing("reasoner"):
        written = _sample(team, team.reasoner, rows, team.turn_tokens, has_called)
    for leaf, (sample, text) in zip(leaves, written):
        was_last_turn = bool(leaf.turns) and leaf.turns[-1].who == "cap"
        may_call = team.environment is not None and sample.stopped and not was_last_turn
        leaf._call = team.task.find_call(text + "\n") if may_call else None  # its last line is over
        leaf.reasoner = leaf.reasoner.sampled(sample)
        leaf.turns += (Turn("reasoner", text),)
        leaf.truncated = not sample.stopped


def _start_early(team: Team, call: str) -> None:
    """Our own sandbox can run a program while the other rows are still being written."""
    if type(team.sandbox) is Sandbox and team.tool == team.sandbox.run_batch:
        team.sandbox.start(call)


def _call_tool(team: Team, leaves: list[Leaf]) -> None:
    callers = defaultdict(list)  # leaves in the same state that make the same call share one
    for leaf in leaves:
        if leaf._call is not None and leaf.calls < team.max_calls:
            callers[leaf._call, id(leaf.problem), leaf.history].append(leaf)
        elif leaf._call is not None:
            leaf.turns += (Turn("cap", team.task.no_calls_left),)
    if team.environment is None:
        return
    calls = [Call(text, same[0].problem, earlier) for (text, _, earlier), same in callers.items()]
    with team.timing("sandbox"):
        outputs = one_each(team.environment, calls, "environment")

    for call, output, same in zip(calls, outputs, callers.values()):
        result = output if hasattr(output, "status") else Result("ok", str(output))
        for leaf in same:
            leaf.calls += 1
            leaf.history += (call.text,)
            leaf.tool_errors += result.status != "ok"
            leaf.turns += (Turn("tool", cut_to_fit(team, leaf.reasoner, call, result.output)),)


def _interpret(team: Team, leaves: list[Leaf]) -> None:
    """One Helper turn, from a fresh prompt. It stops where it would close the reply."""
    if team.helper is None:
        return
    closing = team.task.reply.closing
    rows = []
    for leaf in leaves:
        rows.append(helper_prompt(team, leaf.problem, leaf.history[-1], leaf.turns[-1].text))

    def has_closed(text: str) -> bool:
        return closing in after_thought(text)

    with team.timing("helper"):
        written = _sample(team, team.helper, rows, team.helper_tokens, has_closed)
    for leaf, row, (sample, text) in zip(leaves, rows, written):
        words = after_thought(text).partition(closing)[0]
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
    in_thought = agent.decode(rows[0].ids[-4:]).rstrip().endswith("<think>")
    prefix = "<think>" if in_thought else ""
    last_characters = {team.task.call.closing[-1], team.task.reply.closing[-1]}
    last_characters |= {"~", "\ufffd"}  # Markdown's other fence, and a piece of any character

    @cache
    def may_close(token: int) -> bool:
        return not last_characters.isdisjoint(agent.decode([token]))

    def stop(ids: list[int]) -> bool:
        # Decoding at every token would be slow. When we do, we search all of the new text:
        # a closing mark can span tokens, and a token can run past it.
        return any(map(may_close, ids[-2:])) and is_done(prefix + agent.decode(ids))

    def sample_with(cache_tokens: int) -> list[Sample]:
        return generate(
            agent.model,
            [row.ids for row in rows],
            max_new_tokens=limit,
            temperature=team.temperature,
            top_p=team.top_p,
            stop_ids=agent.stop_ids,
            stop=stop,
            vocab_size=agent.vocab_size,
            max_length=team.context_of(agent),
            cache_tokens=cache_tokens,
            pack_tokens=min(team.pack_tokens, cache_tokens),
            fast=agent.fast,
        )

    with agent.autocast():
        samples = within_memory(agent, "--cache-tokens", team.cache_tokens, sample_with)
    return [(sample, prefix + agent.decode(sample.ids)) for sample in samples]


def judge_leaves(task: Task, leaves: list[Leaf]) -> None:
    """Give each leaf its answer and its score. One that ran out of tokens gets neither."""
    finished = [leaf for leaf in leaves if not leaf.truncated]
    for leaf in finished:
        leaf.answer = task.find_answer([text for who, text in leaf.turns if who == "reasoner"])
    for leaf, score in zip(finished, scores_of(task, finished)):
        leaf.correct = score == 1
        leaf.partial_credit = score if score < 1 else 0.0


# ---- How text is set into rows. The warm start uses these too, so that it teaches this layout ----


def reasoner_prompt(team: Team, problem: Problem) -> Row:
    task = team.task
    system = task.prompt if team.environment else task.prompt_without_tool
    extras = dict(earlier=problem.messages, schemas=task.schemas if team.environment else ())
    return _new_row(team, team.reasoner, system, problem.question, extras)


def helper_prompt(team: Team, problem: Problem, call: str, output: str) -> Row:
    assert team.helper
    task, agent = team.task, team.helper
    question, call, output = map(agent._escape, (problem.question, call, output))
    message = f"{question}\n{task.call.wrap(call)}\n{task.reply.wrap(output)}\n"
    extras = dict(earlier=problem.messages, marks=_special_marks(agent, task.call, task.reply))
    return _new_row(team, agent, task.helper_prompt, message, extras)


def _new_row(team: Team, agent: Agent, system: str, user: str, extras: dict[str, Any]) -> Row:
    # A subclass's `prompt` may take the two texts alone.
    needed = {name: value for name, value in extras.items() if value}
    return Row(temperature=team.temperature).given(agent.prompt(system, user, **needed))


def _special_marks(agent: Agent, *syntaxes: object) -> list[str]:
    tags = [syntax for syntax in syntaxes if isinstance(syntax, Tags)]
    marks = [mark for pair in tags for mark in (pair.opening, pair.closing)]
    return [mark for mark in marks if mark in agent._special]


def with_reply(team: Team, row: Row, reply: str) -> Row:
    task, agent = team.task, team.reasoner
    reply = agent._escape(reply)
    if task.schemas:
        # Let the template write a tool message after a stand-in, and keep what follows that.
        reply = reply.replace(task.reply.closing, _SEAM.join(task.reply.closing))
        chat = [("user", "Hi"), ("assistant", "\0"), ("tool", reply)]
        ids = agent._ids(agent._render(chat).partition("\0")[2])
        has_ended = row.ids[-1] == ids[0]  # the model has written its own end token
        return row.given(ids[1:] if has_ended else ids)
    has_newline = agent.decode(row.ids[-1:]).endswith("\n")  # a call's last token may bring one
    text = task.reply.wrap(reply) + "\n"
    return row.given(agent._ids(text if has_newline else "\n" + text))


def with_written(task: Task, agent: Agent, row: Row, text: str, ends: bool) -> Row:
    """The row, as if the agent had sampled this text next."""
    ids = agent._ids(agent._escape(text, but=_special_marks(agent, task.call, task.answer)))
    if ends or task.schemas:
        ids.append(agent.end_id)
    return replace(row, temperature=1.0).sampled(Sample(ids, [0.0] * len(ids)))


def cut_to_fit(team: Team, row: Row, call: Call, output: str) -> str:
    """An output, less as much of its middle as leaves its reader room for what is still to come."""
    output = output.strip()
    if team.helper:
        reader, turn = team.helper, team.helper_tokens
        used = len(helper_prompt(team, call.problem, call.text, _CUT).ids)
        outputs_to_read = 1
    else:
        reader, turn = team.reasoner, team.turn_tokens
        used = len(with_reply(team, row, _CUT).ids)
        outputs_to_read = max(1, team.max_calls - len(call.earlier))
    share = (team.context_of(reader) - used) // outputs_to_read  # for this output and one turn
    room = max(2, share - min(turn, share // 2))
    ids = reader.encode(output)
    if len(ids) <= room + len(reader.encode(_CUT)):
        return output
    return reader.decode(ids[: room // 2]) + _CUT + reader.decode(ids[-(room // 2) :])
