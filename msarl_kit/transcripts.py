"""Worked examples as text: reading a transcript, and sharing its words between two agents."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from data import Problem
from grade import last_boxed
from msarl_kit.display import notice
from rollout import Leaf, Row, Task, Turn, judge_leaves


class Example(NamedTuple):
    """What a lone Reasoner wrote and read. Each turn but the last ends on a call."""

    problem: Problem
    turns: list[str]
    outputs: list[str]


class Unusable(ValueError):
    """Why a row cannot be imitated, in words that follow "3 rows"."""


def parse(problem: Problem, task: Task) -> Example:
    rest = problem.transcript.replace("\r\n", "\n").strip()
    if not rest:
        raise Unusable("with no transcript")
    example = Example(problem, [], [])
    while reply := next(task.reply.blocks(rest), None):
        turn = rest[: reply.start].rstrip()
        if task.find_call(turn + "\n") is None:
            raise Unusable("with an output and no call")
        if len(list(task.call.blocks(turn + "\n"))) > 1 or not reply.closed:
            raise Unusable("with a call and no whole output")
        example.turns.append(turn)
        example.outputs.append(reply.text.strip())
        rest = rest[reply.end :].lstrip()
    if task.find_call(rest + "\n") is not None:
        raise Unusable("with a call and no whole output")
    example.turns.append(rest)
    return example


def usable(name: str, problems: list[Problem], task: Task, max_calls: int) -> list[Example]:
    """The transcripts that are worth imitating. A line says why each kind of the others is not."""
    parsed, dropped = [], defaultdict(list)
    for problem in problems:
        try:
            example = parse(problem, task)
            if len(example.outputs) > max_calls:
                cap = f"--max-calls {max_calls}" if max_calls else "--mode cot"
                raise Unusable(f"with more calls than {cap} allows")
            parsed.append(example)
        except Unusable as error:
            dropped[str(error)].append(problem.question)

    leaves = [_as_leaf(example, task) for example in parsed]
    judge_leaves(task, leaves)
    examples = [example for example, leaf in zip(parsed, leaves) if leaf.score]
    for leaf in leaves:
        if not leaf.score:
            why = "whose transcript ends on a wrong answer"
            if leaf.answer is None:
                why = "with no answer in the task's form, such as \\boxed{} for maths"
            dropped[why].append(leaf.problem.question)
    reasons = [
        f"{len(rows)} row(s) {why} (first: {rows[0]:.50}...)" for why, rows in dropped.items()
    ]
    if not examples:
        raise Unusable(f"--warm-data {name} has no row to imitate: {'; '.join(reasons)}")
    for reason in reasons:
        notice(f"{name}: dropped {reason}")
    return examples


def _as_leaf(example: Example, task: Task) -> Leaf:
    turns = [Turn("reasoner", example.turns[0])]
    for output, turn in zip(example.outputs, example.turns[1:]):
        turns += [Turn("tool", output), Turn("reasoner", turn)]
    history = tuple(task.find_call(turn + "\n") or "" for turn in example.turns[:-1])
    fields: dict[str, Any] = dict(turns=tuple(turns), history=history, calls=len(history))
    return Leaf(problem=example.problem, reasoner=Row(), **fields)


def share(turn: str, output: str, task: Task) -> tuple[list[str], str]:
    """Split the turn after an output into the Helper's sentences, and what the Reasoner goes on to.

    The Helper's run up to the first that uses the result. Only the Reasoner can give the answer,
    so if the Helper's sentences held it, the Reasoner says it again.
    """
    call = next(task.call.blocks(turn), None)
    prose = turn[: call.start] if call else turn
    prose = prose.partition(task.reply.closing)[0]
    sentences = _sentences(prose)
    said = sentences[: _first_to_use(output, sentences) + 1]
    rest = turn[len("".join(said)) :]
    if not call and task.find_answer([rest]) is None:
        answering = [i for i, text in enumerate(said) if task.find_answer([text]) is not None]
        start = answering[-1] if answering else 0
        rest = "".join(said[start:]) + rest
    return [_unboxed(sentence) for sentence in said], rest.strip()


def _first_to_use(output: str, sentences: list[str]) -> int:
    """The first sentence that shares a number with the output; failing that, a word; or else 0."""
    for items_in in (_numbers, _words):
        for place, sentence in enumerate(sentences):
            if items_in(output) & items_in(sentence):
                return place
    return 0


def _sentences(text: str) -> list[str]:
    """Joined, they give the text back. None ends inside braces or a displayed formula."""
    sentences = [""]
    for piece in re.findall(r".*?(?:[.!?] +|\n\s*|\Z)", text, re.DOTALL):
        sentences[-1] += piece
        so_far = sentences[-1]
        is_open = so_far.count("{") > so_far.count("}") or so_far.count("\\[") > so_far.count("\\]")
        if not is_open:
            sentences.append("")
    return [sentence for sentence in sentences if sentence]


def _numbers(text: str) -> set[str]:
    """Each number's whole part, so that 5.0, 5 and $5.00 are one."""
    ungrouped = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    return set(re.findall(r"(\d+)(?:\.\d+)?", ungrouped))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _unboxed(sentence: str) -> str:
    while (inside := last_boxed(sentence)) is not None:
        box = rf"\\(?:boxed|fbox)\s*\{{?\s*{re.escape(inside)}\s*\}}?"
        with_its_maths_marks = rf"\${box}\$|\\\({box}\\\)|{box}"
        before, *after = re.split(with_its_maths_marks, sentence, maxsplit=1)
        if not after:
            break
        sentence = before + inside + after[0]
    return sentence
