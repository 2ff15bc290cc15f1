"""How a call, a reply or an answer is marked off in text. `rollout` hands these names on.

Every search here takes linear time, because a model can write any text, and it is searched often.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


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
        # A mark begins a block if it starts a sentence or touches the next word. Anywhere else
        # ("I need no <search> here") it is only being named, unless a closing mark belongs to it.
        mark = re.escape(self.opening)
        starts_a_sentence = rf"(?<![\w,] )(?<![`'\"*(]){mark}(?![.,;:!?])"
        beginning = re.compile(rf"{starts_a_sentence}|{mark}(?=\w)")
        end = 0
        while (first := text.find(self.opening, end)) >= 0:
            closing = text.find(self.closing, first + len(self.opening))
            closed = closing >= 0
            body_end = closing if closed else len(text)
            starts = [match.start() for match in beginning.finditer(text, first, body_end)]
            end = closing + len(self.closing) if closed else len(text)
            if not starts and not closed:
                return
            starts = starts or [text.rfind(self.opening, first, body_end)]
            # Of "<a> is a tag. <a>x</a>" the body is x. A mark inside a body is left as it is.
            insides = [start + len(self.opening) for start in starts]
            inside = next((i for i in insides if not text.startswith(" ", i)), insides[-1])
            body = text[inside:body_end]
            if body == " and ":  # "put it between <a> and </a>"
                continue
            yield Block(starts[0], end, body.strip(), closed)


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
        may_follow_words = True
        for line in re.finditer(r"(?m)^.*\n", text):
            opening = _opening_fence(line[0]) if line.start() >= end else None
            if opening is None:
                continue
            margin = line[0][: opening.start()]
            fence, language, rest = opening.groups()
            # After other words, a fence is only being named, unless a whole block follows.
            follows_words = bool(margin.strip())
            if follows_words and (rest.strip() or not language or not may_follow_words):
                continue
            closing = _closing_fence(fence, len(margin)).search(text, line.end())
            if follows_words and not closing:
                may_follow_words = False  # to search again for each such line would be quadratic
                continue
            body_end, end = closing.span() if closing else (len(text), len(text))
            body = text[line.end() : body_end]
            if language.lower() in (self.language.lower(), *self.aliases):
                body = textwrap.dedent(body) if margin else body
                yield Block(line.start() + len(margin), end, body, closed=bool(closing))


def _opening_fence(line: str) -> re.Match[str] | None:
    """A line's fence, its language and the rest. No backtick may follow an opening fence."""
    to_last_backtick = line[: line.rfind("`") + 1]
    last_run = len(to_last_backtick.rstrip("`"))
    return re.compile(r"(`{3,}|~{3,})[ \t]*(\w*)(.*)").search(line, last_run)


def _closing_fence(opening: str, indent: int) -> re.Pattern[str]:
    mark, length = opening[0], len(opening)
    on_its_own_line = rf"^[ \t]{{0,{indent + 3}}}{mark}{{{length},}}"
    after_the_last_line = rf"(?<=[^\s`~]) ?{mark}{{{length}}}(?=\r?\n)"  # a slip that models make
    return re.compile(f"{on_its_own_line}|{after_the_last_line}", re.MULTILINE)


def after_thought(turn: str) -> str:
    """A thought opens only at the start of a turn. Anywhere else, <think> is ordinary text."""
    is_thinking = turn.lstrip().startswith("<think>")
    return turn.partition("</think>")[2] if is_thinking else turn


def without(text: str, syntax: Tags | Fence) -> str:
    kept, start = [], 0
    for block in syntax.blocks(text):
        kept.append(text[start : block.start])
        start = block.end
    return "".join(kept) + text[start:]


def whole_blocks(text: str, syntax: Tags | Fence) -> list[str]:
    return [block.text for block in syntax.blocks(text) if block.closed]
