"""The task: what the agents are told, how they call, what answers them, and what is right.

All that is particular to one job is one value, and the rollout knows only that value. `MATHS` is
the default, and `places.py` has another. `rollout` hands these names on.
"""

import asyncio
import math
import operator
import re
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import isawaitable
from itertools import chain
from threading import Thread, current_thread
from typing import Any, NamedTuple

from data import Problem
from grade import final_answer, is_right
from msarl_kit.syntax import Fence, Tags, after_thought, whole_blocks, without
from sandbox import SandboxError

Reward = Callable[[Any], Any]  # a finished Leaf -> a number


class Call(NamedTuple):
    """What an environment is asked. Its state must follow from these, so a fork copies nothing."""

    text: str
    problem: Problem
    earlier: tuple[str, ...] = ()  # the calls that this leaf has already made


@dataclass(frozen=True, kw_only=True)
class Task:
    """Plain data and functions, any of which may be async. Vary one with `dataclasses.replace`."""

    prompt: str  # the Reasoner's system prompt
    prompt_without_tool: str = "Answer the question."  # the same, for a team that has no tool
    helper_prompt: str = "Say briefly what the tool's output means for the question."
    no_calls_left: str = "No calls are left. Give your answer."
    call: Tags | Fence  # a turn ends where a call does
    reply: Tags | Fence  # how an output, or the Helper's words, are set into the Reasoner's row
    # JSON schemas of functions. With them, calls and replies are messages of the chat template.
    schemas: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    # A batch of calls -> an output for each. With neither, the team's Python sandbox runs them.
    tool: Callable[[list[str]], Any] | None = None
    environment: Callable[[list[Call]], Any] | None = None  # a tool that sees more than the text

    # The answer is the last block in this syntax, or what a function finds in the Reasoner's prose.
    # By default it is the whole of the last turn.
    answer: Tags | Fence | Callable[[str], Any] | None = None
    is_right: Callable[[str, str], Any] = operator.eq  # (answer, ground truth)
    # In place of `is_right`: a batch of whole leaves -> a verdict or a score (0 to 1) for each.
    judge: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        for syntax in (self.call, self.reply):
            if not getattr(syntax, "closing", "") or not getattr(syntax, "opening", "```"):
                raise ValueError(f"a call or a reply needs two Tags or a Fence, not {syntax!r}")
        if self.tool and self.environment:
            raise ValueError("a task takes a tool or an environment, not both: set one to None")

    def find_call(self, turn: str) -> str | None:
        """The text of a turn's first whole call. A draft inside <think> is none."""
        calls = whole_blocks(after_thought(turn), self.call)
        if not calls:
            return None
        return "\n".join(calls) if self.schemas else calls[0]  # a message may hold several

    def find_answer(self, turns: Sequence[str]) -> str | None:
        """The answer in the Reasoner's turns: none from a thought, a call or an invented reply."""
        prose = [after_thought(turn) for turn in turns]
        marks = self.answer.wrap("") if isinstance(self.answer, Tags | Fence) else None
        if marks != self.call.wrap(""):  # or else the last call is itself the answer
            prose = [without(text, self.call) for text in prose]
        prose = [without(text, self.reply) for text in prose]
        if self.answer is None:
            return prose[-1].strip() or None
        if callable(self.answer):
            return awaited([self.answer("\n".join(prose))])[0]
        answers = [block for text in prose for block in whole_blocks(text + "\n", self.answer)]
        return answers[-1] if answers else None

    def solves(self, answer: str | None, problem: Problem) -> bool:
        """Whether `is_right` accepts the answer for any of the problem's ground truths."""
        return _compare(self, [(answer, problem)])[0]


MATHS = Task(
    # Qwen2.5-Math was trained on these two prompts, to the letter.
    prompt="Please integrate natural language reasoning with programs to solve the problem above, "
    "and put your final answer within \\boxed{}.",
    prompt_without_tool="Please reason step by step, and put your final answer within \\boxed{}.",
    helper_prompt="Say briefly what the program's output means for the question.",
    no_calls_left="No calls are left. Finish without code.",
    call=Fence("python", aliases=("py", "python3")),
    reply=Fence("output"),
    answer=final_answer,
    is_right=is_right,
)


def reads_rows(task: Task) -> bool:
    """Whether more than its question and ground truth can matter to a problem."""
    return task.judge is not None or task.environment is not None


# ---- The edge: a task's own functions are called here, and what they return is checked ----


def awaited(values: Sequence[Any]) -> list[Any]:
    """The values, with any coroutines among them run together."""

    async def together(pending: list[Awaitable[Any]]) -> list[Any]:
        return await asyncio.gather(*pending)

    pending = list(filter(isawaitable, values))
    if not pending:
        return list(values)
    # A loop cannot wait for itself, as it would if an async judge asked an async `is_right`.
    caller = current_thread()
    loop = _event_loop(caller if caller.name == __name__ else None)
    results = iter(asyncio.run_coroutine_threadsafe(together(pending), loop).result())
    return [next(results) if isawaitable(value) else value for value in values]


@cache
def _event_loop(waiting: Thread | None) -> asyncio.AbstractEventLoop:
    """One for good, as async clients bind to theirs. Its thread lets it run inside a notebook."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name=__name__, daemon=True).start()
    return loop


def one_each(function: Callable[..., Any], batch: list[Any], role: str) -> list[Any]:
    (values,) = awaited([function(batch) if batch else []])
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise ValueError(f"the {role} must return a list, not {values!r:.60}")
    if len(values) != len(batch):
        raise ValueError(f"the {role} returned {len(values)} results for a batch of {len(batch)}")
    return awaited(values)


def text_only(tool: Callable[[list[str]], Any], calls: list[Call]) -> list[Any]:
    """A plain tool as an environment. It sees nothing but the text, so equal texts run once."""
    texts = list(dict.fromkeys(call.text for call in calls))
    outputs = dict(zip(texts, one_each(tool, texts, "tool")))
    return [outputs[call.text] for call in calls]


def scores_of(task: Task, leaves: list[Any]) -> list[float]:
    """A score from 0 to 1 for each finished leaf."""
    if task.judge is None and type(task).solves is not Task.solves:  # a subclass has its own
        return [float(task.solves(leaf.answer, leaf.problem)) for leaf in leaves]
    if task.judge is None:
        return list(map(float, _compare(task, [(leaf.answer, leaf.problem) for leaf in leaves])))
    verdicts = one_each(task.judge, leaves, "judge")
    return [_as_score(verdict, task.judge, may_be_partial=True) for verdict in verdicts]


def rewards_of(leaves: list[Any], reward: Reward | None) -> list[float]:
    """What each leaf earns before OTC. One that ran out of tokens earns 0, with no call."""
    earn = reward or operator.attrgetter("score")
    earned = awaited([0.0 if leaf.truncated else earn(leaf) for leaf in leaves])
    if not all(map(math.isfinite, earned)):
        raise ValueError("the reward function returned NaN or infinity")
    return list(map(float, earned))


def _compare(task: Task, attempts: list[tuple[str | None, Problem]]) -> list[bool]:
    """`is_right` is asked once for each distinct pair of an answer and a ground truth."""
    wanted = []
    for answer, problem in attempts:
        truths = () if answer is None else (problem.answer, *problem.alternatives)
        wanted.append([(answer, truth) for truth in truths])
    pairs: list[Any] = list(dict.fromkeys(chain.from_iterable(wanted)))
    verdicts = awaited([task.is_right(*pair) for pair in pairs])
    right = {pair for pair, verdict in zip(pairs, verdicts) if _as_score(verdict, task.is_right)}
    return [not right.isdisjoint(its_pairs) for its_pairs in wanted]


def _as_score(verdict: Any, function: Any, may_be_partial: bool = False) -> float:
    """A verdict that is merely truthy, such as "no", must never be paid as a right answer."""
    if not verdict or isinstance(verdict, re.Match) or verdict == 1:
        return float(bool(verdict))
    if may_be_partial and hasattr(verdict, "__float__") and 0 <= float(verdict) <= 1:
        return float(verdict)
    name = getattr(function, "__name__", type(function).__name__)
    rule = "is_right must return True or False"
    if may_be_partial:
        rule = "a judge must give each leaf True, False or a score from 0 to 1"
    raise ValueError(f"{name} returned {verdict!r:.60}, and {rule}")


def is_the_users(error: Exception) -> bool:
    """Whether it came out of a task's own function. Its author then needs the whole traceback."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return __file__ in files and files[-1] != __file__ and not isinstance(error, SandboxError)
