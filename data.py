"""Problems to train on: a question, and the ground truth that an answer is checked against.

A loader is part of the reward. A misread ground truth punishes every correct rollout, and a test
question in the training set fakes progress. So this file stops at what is broken, and says aloud
what it skips. `load` takes a name such as "MATH-500", or a JSONL, JSON, CSV, TSV or Parquet file:

>>> with tempfile.TemporaryDirectory() as folder:
...     path = Path(folder, "quiz.csv")
...     _ = path.write_text("Monday's quiz\\nProblem;Answer\\nWhat is 6 * 6?;36.0\\n")
...     load(path)
[Problem(question='What is 6 * 6?', answer='36', level='', solution='')]

Read as far as `without`. The rest is reference: file formats, row layouts and the named sets.
"""

import ast
import csv
import http.client
import io
import itertools
import json
import os
import re
import sys
import tempfile
import urllib.request
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

__all__ = ["DataError", "Problem", "fetch", "load", "without"]


class DataError(ValueError):
    """Problems could not be loaded. The message is one line: the file, the row and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(_one_line(message))


@dataclass(frozen=True)
class Problem:
    question: str  # of a chat, the user's last message
    answer: str  # the ground truth
    level: str = ""  # the data's own difficulty: "1" to "5" for MATH
    solution: str = ""  # the worked solution, if the data has one
    transcript: str = field(default="", repr=False)  # a worked example, with calls and outputs
    alternatives: tuple[str, ...] = field(default=(), repr=False)  # also right, besides `answer`
    # The (role, text) of each message that comes before the question, if the row is a chat.
    messages: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    row: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # every column


def load(
    name_or_path: str | os.PathLike[str], *, maths: bool = True, needs_answer: bool = True
) -> list[Problem]:
    """The problems of a named set or of a file, in the file's order.

    `maths=False` keeps a file's ground truths as written. `needs_answer=False` is for a task whose
    judge reads `Problem.row`: the ground truth may then be missing, or be a list or an object.
    """
    name = _NAMES.get(_fold(name_or_path)) if isinstance(name_or_path, str) else None
    if name in ("svamp_train", "svamp_test"):
        train, test = _split_by_story(load("svamp"))
        return train if name == "svamp_train" else test
    path = fetch(name) if name else Path(os.path.expanduser(name_or_path))
    if name:
        maths = needs_answer = True
    notices: _Notices = defaultdict(list)
    try:
        rows = _rows(path, needs_answer, notices)
        problems = list(_problems(rows, maths, needs_answer, notices))
    except FileNotFoundError:
        names = ", ".join(dict.fromkeys(_NAMES.values()))
        raise DataError(f"{path}: no such file, and not one of {names}") from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise DataError(f"{path}: {error}") from None  # the readers name the row
    summary = [f"{len(at)} row(s) {what} (first: {at[0]})" for what, at in notices.items()]
    if not problems:
        raise DataError("; ".join([f"{path}: no problems in it", *summary]))
    for line in summary:
        _say(f"{path}: {line}")
    return problems


def without(problems: Iterable[Problem], held_out: Iterable[Problem]) -> list[Problem]:
    """The problems whose question is not held out, with or without an instruction around it."""
    problems = list(problems)
    asked, held = set(map(_asked, problems)), set(map(_asked, held_out))
    shared = {outer for outer, _ in _wrapping(asked, held)}
    shared |= {inner for _, inner in _wrapping(held, asked)}
    kept = [problem for problem in problems if _squeeze(_asked(problem)) not in shared]
    if dropped := len(problems) - len(kept):
        _say(f"dropped {dropped} of {len(problems)} problems that are also held out")
    return kept


_SHORT = 50  # characters: a shorter question may mean something else in other surroundings
# Where an instruction may meet a question: at a stop, a colon, a new line or a capitalised word.
_SENTENCE_EDGE = re.compile(r"([?\n。？：]|\.(?!\d)|\s(?:(?<=[:!]\s)|(?=[A-Z][a-z])))")


def _asked(problem: Problem) -> str:
    """The question. A short one, such as "And with 4 more?", comes with the user's other turns."""
    earlier = [text for role, text in problem.messages if role == "user"]
    is_short = len(_squeeze(problem.question)) < _SHORT
    return "\n".join([*earlier, problem.question]) if is_short else problem.question


def _wrapping(texts: set[str], questions: set[str]) -> Iterator[tuple[str, str]]:
    """Each text that holds a question as whole sentences, and that question, both squeezed."""
    wanted = {_squeeze(question) for question in questions}
    width = min([20, *map(len, wanted)])
    openings = {question[:width] for question in wanted}  # rules out most places at a glance
    for text in texts:
        pieces = [_squeeze(piece) for piece in _SENTENCE_EDGE.split(text)]
        edges = [0, *itertools.accumulate(map(len, pieces))]
        whole = "".join(pieces)
        starts = [edge for edge in edges if whole[edge : edge + width] in openings]
        for start, end in itertools.product(starts, edges):
            inner, added = whole[start:end], whole[:start] + whole[end:]
            # A short question with more numbers is another one: "What is 1 + 1? Now add 3."
            if inner in wanted and (len(inner) >= _SHORT or not re.search(r"\d", added)):
                yield whole, inner


def _squeeze(question: str) -> str:
    return "".join(question.casefold().split())


def _say(notice: str) -> None:
    print(_one_line(notice), file=sys.stderr)


def _one_line(text: str) -> str:
    """Control characters are spelled out, since a terminal would obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    """One spelling for "Final Answer" and "final_answer", or for "MATH-500" and "math500"."""
    return re.sub(r"[\s_-]", "", name.casefold())


# ---- File formats: from bytes to rows ----

_Rows = Iterator[tuple[str, Any]]  # each row after its place, such as "line 3"
_Notices = dict[str, list[str]]  # a doubt, and the places that raise it


class _Float(float):
    """A JSON number that remembers how it was written, since a float drops digits."""

    def __init__(self, written: str) -> None:
        self.written = written


def _whole(written: str) -> int | str:
    return int(written) if len(written) < 4000 else written  # Python refuses a longer int


def _rows(path: Path, needs_answer: bool, notices: _Notices) -> _Rows:
    """The content tells the format, since suffixes often lie."""
    content = path.read_bytes()
    if content.startswith(b"PAR1"):
        return _parquet_rows(path)
    if content.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf")):
        raise ValueError("a workbook or an archive. Unpack it, or save it as CSV")
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the data. Get that with: git lfs pull")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        text = content.decode("cp1252", "replace")  # what Excel on Windows saves as plain "CSV"
        partly_utf8 = not content.decode(errors="ignore").isascii()
        if error.encoding != "utf-8" or "\ufffd" in text or partly_utf8:
            raise ValueError(f"line {line}: not valid {error.encoding}. Save it as UTF-8") from None
        notices["or more are not UTF-8, and were read as Windows-1252"].append(f"line {line}")
    text = re.sub(r"\r\r\n|\r\n?", "\n", text).rstrip("\x1a")
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'[\s\[]*\{\s*"', text):
        return _json_rows(text)
    return _table_rows(text, needs_answer, notices)


def _parquet_rows(path: Path) -> _Rows:
    try:
        from pyarrow import scalar
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError('Parquet needs pyarrow: pip install ".[parquet]"') from None

    def as_written(value: Any, kind: Any) -> Any:
        """A float32 as 0.1, where Python would widen it to 0.10000000149011612."""
        if isinstance(value, dict):
            return {name: as_written(item, kind[name].type) for name, item in value.items()}
        if isinstance(value, list):
            return [as_written(item, kind.value_type) for item in value]
        if isinstance(value, float) and kind == "float32" and not value.is_integer():
            return float(scalar(value, kind).cast("string").as_py())
        return value

    table = ParquetFile(path).read()
    truths = [column for column in table.schema if _fold(column.name) in _ANY_TRUTH]
    for number, row in enumerate(table.to_pylist(), 1):
        for column in truths:
            row[column.name] = as_written(row[column.name], column.type)
        yield f"row {number}", _unique(row.items())


def _json_rows(text: str) -> _Rows:
    """One JSON value after another: JSONL, a single list, or either of them pretty-printed."""
    decoder = json.JSONDecoder(parse_int=_whole, parse_float=_Float, object_pairs_hook=_unique)
    not_blank = re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while match := not_blank.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise ValueError(f"line {line}: bad JSON: {error}") from None
        if isinstance(value, dict) and not any(_fold(name) in _QUESTION for name in value):
            lists = [name for name in value if _holds_objects(value[name])]
            if lists and not any(map(_is_chat, value.values())):  # {"version": 1, "data": [...]}
                if len(lists) > 1:
                    raise ValueError(f"several lists of rows ({', '.join(lists)}). Split the file")
                value = value[lists[0]]
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _find_header(text: str, needs_answer: bool) -> tuple[int, list[str], str]:
    """The number, names and delimiter of the first line that names the columns we need."""
    first_lines = text.split("\n", 50)[:50]
    for (number, line), delimiter in itertools.product(enumerate(first_lines, 1), ",\t;|"):
        trimmed = line.rstrip(delimiter + " ")
        header = next(csv.reader([trimmed], delimiter=delimiter, skipinitialspace=True))
        names = {_fold(name) for name in header}
        if names.intersection(_QUESTION) and (names.intersection(_ANY_TRUTH) or not needs_answer):
            return number, header, delimiter
    wanted = "a 'question' and an 'answer' column" if needs_answer else "a 'question' column"
    raise ValueError(f"no header that names {wanted} (line 1 is {first_lines[0][:40]!r})")


def _table_rows(text: str, needs_answer: bool, notices: _Notices) -> _Rows:
    """CSV or TSV, read strictly: a stray comma or quote would give a question the wrong answer."""
    csv.field_size_limit(2**30)  # so that a long cell is a skipped row, not a failed file
    top, header, delimiter = _find_header(text, needs_answer)
    lines = itertools.islice(io.StringIO(text), top, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"line {top + 1}"
    try:
        for cells in reader:
            named, extra = cells[: len(header)], cells[len(header) :]
            if "".join(cells).strip() and named != header:  # joined files repeat their header
                if len(named) < len(header) or "".join(extra).strip():
                    raise ValueError(f"{len(cells)} cell(s) under {len(header)} column names")
                if delimiter == ";" and any(re.fullmatch(r"-?\d[\d.\s]*,\d+", c) for c in cells):
                    notices["may have a decimal comma. Write 0.5 for 0,5"].append(where)
                yield where, _unique(zip(header, cells))
            where = f"line {top + reader.line_num + 1}"
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{where}: {error}. Check the row's quotes and delimiters") from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """`dict(pairs)`, but of two answer (or question) columns of one name, neither silently wins."""
    row = {}
    seen: dict[str, Any] = {}
    for name, value in pairs:
        key = _fold(name)
        if key in seen and seen[key] != value and key in _QUESTION + _ANSWER + _SOLUTION:
            raise ValueError(f"two columns are named {name!r}")
        row[name] = seen[key] = value
    return row


# ---- Layouts: from rows to problems ----

# Column names as `_fold` spells them. Of each kind, the first that is filled is used.
_QUESTION = "problem question squestion prompt query instruction input messages content".split()
_CONTEXT = ["body", "context", "table"]  # goes before the question, which makes no sense without it
_ANSWER = (
    "finalanswer finalans groundtruth gtanswer expectedanswer correctanswer answernumber "
    "answer answers rewardmodel lsolutions target gold rewardspec"
).split()
_SOLUTION = ["solution", "solutions", "response", "output"]
_ALTERNATIVES = (  # lists of which any one item is right
    "goldenanswers goldanswers correctanswers acceptedanswers acceptableanswers possibleanswers "
    "alternativeanswers answeraliases aliases"
).split()
_ANY_TRUTH = [*_ANSWER, *_SOLUTION, *_ALTERNATIVES, "gt"]
_Turns = list[tuple[str, Any]]  # the role and the content of each message
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_UNREAD_MESSAGES = "have messages that are not read: tool calls, their results or images"

_PRINTED = re.compile(r"""([\[{]\s*)+["']|b["']|array\(""")  # as JSON or Python prints an object
_SEPARATOR = re.compile(r"<\|\w*(?:split|sep)\w*\|>", re.IGNORECASE)  # Oslo<|split|>Christiania
_MAY_BE_SEVERAL = re.compile(r"<\|\w+\|>|\w ?\|\|\| ?\w|[<\[](?i:sep|or)[>\]]")
_NO_MATHS = re.compile(
    r"^(?i:nan|none|null|<na>|#?n/a|not ?found|unknown|proof|#\S+[!?])\.?$"  # a placeholder,
    rf"|^(?:{_PRINTED.pattern})|###"  # a printed object or a heading,
    r"|\b(?:is|are|has|have) \w|(?:\b[a-z]{2,} ){12}|。"  # or a sentence
)
# What JSON makes of LaTeX whose backslashes were not doubled: \frac, \right, \times, \neq.
_LOST_BACKSLASH = re.compile(
    r"[\b\f\r][a-z]|\t(ext|imes|heta|riangle|frac|ilde|(an|au|o)\b)|\n(eq|abla|otin)\b| \ne |\ufffd"
)


def _problems(rows: _Rows, maths: bool, needs_answer: bool, notices: _Notices) -> Iterator[Problem]:
    seen = set()
    for where, columns in rows:
        try:
            row = _Row(columns, maths, needs_answer)
            problem = row.problem()
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if not problem.question or (needs_answer and not problem.answer):
            notices["skipped, no answer" if problem.question else "skipped, no question"] += [where]
        elif len(problem.question) > 20_000 or (maths and len(problem.answer) > 2_000):
            notices["skipped, too long"].append(where)
        elif problem.question.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
            notices["skipped, a spreadsheet's total"].append(where)
        else:
            # A judge may tell two rows apart by any column, such as a guessing game's secret.
            key = (problem.messages, _squeeze(problem.question)) if needs_answer else repr(columns)
            if key in seen:
                row.doubts.append("repeat an earlier question")
            seen.add(key)
            for doubt in dict.fromkeys(row.doubts):
                notices[doubt].append(where)
            yield problem


class _Row:
    """A row in any of the usual layouts. Whatever is doubtful in it goes into `doubts`."""

    def __init__(self, columns: Any, maths: bool, needs_answer: bool) -> None:
        self.columns = {"messages": columns} if _is_chat(columns) else columns
        if not isinstance(self.columns, dict):
            raise ValueError(f"expected an object with a question, found {columns!r:.40}")
        self.cells = {_fold(name): cell for name, cell in self.columns.items()}
        self.maths, self.needs_answer = maths, needs_answer
        self.doubts: list[str] = []

    def problem(self) -> Problem:
        earlier, question = self.question()
        answer, solution, alternatives = self.answers()
        level = _plain(re.sub(r"(?i)^level\s*\??", "", self.first(["level", "difficulty"])))
        transcript = self.cells.get("transcript")
        if not transcript and "gt" in self.cells and isinstance(self.cells.get("code"), list):
            transcript = next(iter(self.cells["code"]), "")  # ToRA's outputs
        if isinstance(transcript, list | dict):
            self.doubts.append("have a transcript that is not text, and is not read")
        if self.needs_answer and any(self.pick(["options", "choices", "alternatives"]).values()):
            self.doubts.append("have options, choices or alternatives, which are not read")
        if _MAY_BE_SEVERAL.search(answer):
            self.doubts.append("may hold several answers in one. List them in 'golden_answers'")
        if self.maths and all(map(_NO_MATHS.search, [answer, *alternatives])):
            self.doubts.append("have a ground truth that a reply is unlikely to match")
        unstripped = map(str, self.pick(_QUESTION + _ANSWER).values())
        if self.maths and any(map(_LOST_BACKSLASH.search, {question, answer, *unstripped})):
            self.doubts.append(r"have a broken character, as when JSON has \frac for \\frac")
        transcript = _mended(transcript) if isinstance(transcript, str) else ""
        texts = question, answer, level, solution, transcript
        return Problem(*texts, alternatives, self.messages(earlier), self.columns)

    def question(self) -> tuple[_Turns, str]:
        """The turns that lead to the question, and the question after its context."""
        if self.cells.get("instruction") and "input" in self.cells:  # Alpaca's two halves
            halves = [self.text(self.cells.pop(name)) for name in ("instruction", "input")]
            self.cells["instruction"] = "\n\n".join(dict.fromkeys(halves))
        chats = {}
        for name, cell in self.pick([*_QUESTION, "conversations", "conversation"]).items():
            try:
                chats[name] = _around_the_question(cell)
            except ValueError:
                if not chats:  # beside a question, such a column is just more data
                    raise
        if not chats:
            raise ValueError(f"no question among {list(self.columns)!r:.200}. Name one 'question'")
        question = self.choose({name: asked for name, (_, asked, _) in chats.items()})
        if question.startswith(("[{'", '[{"')):
            self.doubts.append("have a question that is a printed list, kept as written")
        has_truth = self.pick(_ANY_TRUTH)
        for _, _, later in chats.values():
            role, content = later[-1] if later else ("system", "")
            if role == "groundtruth":
                self.cells.setdefault("groundtruth", content)
            elif role == "assistant" and not has_truth:  # a finished chat holds its own solution
                self.cells["response"] = content
            elif role not in ("assistant", "system"):
                self.doubts.append(_UNREAD_MESSAGES)
        # A row may have its question both as text and in a chat. The chat says more.
        histories = [before for before, asked, _ in chats.values() if asked == question]
        earlier = max(histories, key=len)
        return earlier, question and f"{self.first(_CONTEXT)} {question}".strip()

    def messages(self, earlier: _Turns) -> tuple[tuple[str, str], ...]:
        turns = _turns(self.cells.get("history")) + earlier
        messages = []
        for role, content in turns:
            with suppress(ValueError):  # an image
                if role in ("system", "user", "assistant"):
                    messages.append((role, _text(content)))
        if len(messages) < len(turns):
            self.doubts.append(_UNREAD_MESSAGES)
        for cell in self.pick(["system", "systemprompt"]).values():
            if isinstance(cell, str) and ("system", _text(cell)) not in messages:
                messages.insert(0, ("system", _text(cell)))
        return tuple((role, text) for role, text in messages if text)

    def answers(self) -> tuple[str, str, tuple[str, ...]]:
        """The ground truth, the worked solution, and the other answers that are right."""
        stated, others, gt = {}, [], ""
        for name, cell in self.pick(_ANSWER).items():
            stated[name], *rest = self.truths(name, cell)
            others += rest
        for name, cell in self.pick(_ALTERNATIVES).items():
            with suppress(ValueError):  # a column of that name may hold something else
                others += self.truths(name, cell)
        with suppress(ValueError):
            gt, *rest = self.truths("gt", self.cells.get("gt"))
            others += rest
        answer = self.choose(stated)
        solutions = map(self.text, self.pick(_SOLUTION).values())
        solution = next(filter(None, solutions), "")  # two solutions may well differ
        if self.maths:
            final = _final(answer if stated else solution)
            if not stated:  # a short "solution" is just the answer
                answer = _plain(final or (solution if len(solution) <= 40 else ""))
            elif final is not None:  # GSM8K keeps its working in the answer column
                answer, solution = _plain(final), solution or answer.rpartition("####")[0].strip()
        elif not (stated or gt or any(others)):
            answer = solution
        answer = self.choose({"the answer": answer, "gt": gt})
        answer, *others = dict.fromkeys(filter(None, [answer, *others])) or [""]
        return answer, solution, tuple(others)

    def truths(self, name: str, cell: Any) -> list[str]:
        """The answers in a cell, any one of which is right. An empty cell gives an empty answer."""
        if name not in ("answer", "target", "gold"):  # there, ['a', 'b'] may be the answer itself
            with suppress(ValueError):
                if (value := _unprinted(cell)) and any(truths := self.truths(name, value)):
                    return truths
        if isinstance(cell, dict):
            if "ground_truth" in cell:  # verl
                return self.truths("groundtruth", cell["ground_truth"])
            keys = [key for key in ("target", "text", "value", "aliases") if key in cell]
            if keys:  # Search-R1, SQuAD, TriviaQA
                return [truth for key in keys for truth in self.truths("aliases", cell[key])]
        if isinstance(cell, list) and cell and (self.needs_answer or name in _ALTERNATIVES):
            items = [truth for item in cell for truth in self.truths("answer", item)]
            if name in _ALTERNATIVES or len(cell) == 1:
                return items
            if name not in ("finalanswer", "lsolutions"):  # these list the parts of one answer
                fix = "If any one item will do, name the column 'golden_answers'"
                self.doubts.append(f"have a list that is joined as one answer. {fix}")
            return [", ".join(filter(None, items))]
        text = self.text(cell)
        is_number = isinstance(cell, float | Decimal)
        if self.maths and is_number and re.search(r"[eE][-+]?\d{1,3}$", text):
            text = format(Decimal(text), "f")  # 2e-3 as 0.002, but 1e99999 stays short
        truths = [truth.strip() for truth in _SEPARATOR.split(text)]
        return list(map(_plain, truths)) if self.maths else truths

    def text(self, cell: Any) -> str:
        """A judge gets a list or an object as JSON, which loses nothing."""
        if not self.needs_answer and isinstance(cell, list | dict):
            return _mended(json.dumps(cell, ensure_ascii=False, default=str))
        return _text(cell)

    def pick(self, names: list[str]) -> dict[str, Any]:
        return {name: self.cells[name] for name in names if name in self.cells}

    def first(self, names: list[str]) -> str:
        return self.choose({name: self.text(cell) for name, cell in self.pick(names).items()})

    def choose(self, texts: dict[str, str]) -> str:
        """The first of these columns that is filled."""
        filled = [text for text in texts.values() if text]
        if len(set(filled)) > 1:
            self.doubts.append(f"where {' and '.join(texts)} differ. The first is used")
        return filled[0] if filled else ""


def _holds_objects(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(item, dict) for item in cell)


def _is_chat(cell: Any) -> bool:
    """Whether a list holds messages, and not rows that happen to have a role."""
    if not _holds_objects(cell) or not all("role" in item or "from" in item for item in cell):
        return False
    filled = {_fold(name) for name, value in cell[0].items() if value is not None}
    return filled.intersection(_QUESTION + _ANY_TRUTH) <= {"content"}


def _turns(cell: Any) -> _Turns:
    """The (role, content) of a chat's messages, in OpenAI's words or ShareGPT's. Else nothing."""
    cell = _unprinted(cell) or cell
    turns: _Turns = []
    if _is_chat(cell):
        for message in cell:
            role = str(message.get("role") or message.get("from")).lower()
            role = "tool" if message.get("tool_calls") else _ROLES.get(role, role)
            turns.append((role, message.get("content", message.get("value"))))
            if message.get("ground_truth") is not None:
                turns.append(("groundtruth", message["ground_truth"]))
    elif isinstance(cell, list) and all(isinstance(item, list) for item in cell):
        for item in cell:  # BFCL's list of chats, or a history's [user, assistant] pairs
            turns += _turns(item) or zip(["user", "assistant"], item)
    return turns


def _around_the_question(cell: Any) -> tuple[_Turns, str, _Turns]:
    """The turns before the user's last message, its text, and the turns after it."""
    if isinstance(cell, list) and str in map(type, cell[1:]):
        raise ValueError("a list of questions. Write one object for each problem")
    turns = _turns(cell) or [("user", cell)]
    last = max((at for at, (role, _) in enumerate(turns) if role == "user"), default=None)
    if last is None:
        return [], "", turns
    later = turns[last + 1 :]
    late_system = [turn for turn in later if turn[0] == "system"]  # it too belongs in the prompt
    return turns[:last] + late_system, _text(turns[last][1]), later


def _text(cell: Any) -> str:
    """A cell, or a message's content, as text."""
    if isinstance(cell, list):
        joiner = "\n" if _holds_objects(cell) else ", "
        return joiner.join(filter(None, map(_text, cell)))
    if isinstance(cell, dict):
        if cell.get("text") is None and not cell.keys() & {"role", "ground_truth"}:
            raise ValueError(f"expected text or a number, found {cell!r:.60}")
        return _text(cell.get("text") or cell.get("content") or cell.get("ground_truth"))
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    text = _mended(str(getattr(cell, "written", cell))).strip()
    is_empty = not isinstance(cell, str) and text in ("None", "nan", "inf", "-inf")
    return "" if is_empty else text


def _mended(text: str) -> str:
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)  # no tokenizer takes a lone surrogate


def _unprinted(cell: Any) -> Any:
    """The object or list that JSON or Python printed into a cell. None for [0, 1], an interval."""
    if not isinstance(cell, str) or not _PRINTED.match(cell):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=_Float)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of backslashes
        value = ast.literal_eval(cell)
        if isinstance(value, list | dict) and repr(value) == cell:  # NumPy's ['1' '2'] is not 12
            return value
    return None


# ---- The clean-up of a maths answer ----

# The same as in grade.py, since each file can be copied out alone. A test holds the two together.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?=-?\.?\d|-?\\[a-z]|-?\b[A-Za-z]\b))")
_LABELLED = re.compile(r"(?im)^[#* ]*(?:the )?(?:final )?answer(?: is)?\**[:\n][*\s]*(\S.*)\Z")


def _final(solution: str) -> str | None:
    """The answer that a solution marks: by a line `#### 72`, a box, or "The answer is:"."""
    box = _last_box(solution)
    hashed = re.search(r"####(.*)\Z", solution)
    labelled = _LABELLED.search(solution)
    numbered = re.findall(r"(?m)^#### *(-?\d[\d,]*(?:\.\d+)?) *$", solution)  # with a tail after it
    is_heading = hashed and re.search(r"\\boxed|answer|(?<![\\\w])[A-Z][a-z]{2}", hashed[1])
    if box and (is_heading or not hashed):
        return box
    if labelled and (not hashed or labelled.start(1) > hashed.start()):
        answer = labelled[1].rstrip(".*")
    elif hashed:
        answer = hashed[1].strip()
    elif numbered:
        answer = numbered[-1]
    else:
        return box
    has_thousands = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer)
    return answer.replace(",", "") if has_thousands else answer


def _last_box(solution: str) -> str | None:
    """What the last box holds: None if there is none, and nothing if it never closes."""
    boxes = list(_BOX.finditer(solution))
    if not boxes:
        return None
    rest = solution[boxes[-1].end() :]
    if not boxes[-1][0].endswith("{"):  # TeX also allows $\boxed 5$
        return re.split(r"[\s$]|\\[)\]]", rest)[0].rstrip(".,")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched, but not counted
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return ""


def _plain(text: str) -> str:
    """36.0 as 36, which is how a model writes it. Done on the text, so that no digit is lost."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d", text):  # a grader may read e as Euler's number
        text = format(Decimal(text), "f")
    text = re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)", "", text)  # no-break spaces in thousands
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


# ---- Named sets ----

_HUB = "https://huggingface.co"
_GITHUB = "https://raw.githubusercontent.com"
_LFS = "https://media.githubusercontent.com/media"
_MATH = f"{_LFS}/openai/prm800k/7ecc794703b2877f63226f2477a49b34f9b25163/prm800k/math_splits"
_MATH500 = "HuggingFaceH4/MATH-500/resolve/6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be"
_AIME25 = "math-ai/aime25/resolve/563bb8404243c5f09de6ec262f2db674fe5bce9b"
_OPENAI = f"{_GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
_GSM8K = f"{_OPENAI}/grade_school_math/data"
_QWEN = f"{_GITHUB}/QwenLM/Qwen2.5-Math/a45202bd16f1ec06f433442dc1152d0074773465/evaluation/data"
_TORA = f"{_GITHUB}/microsoft/ToRA/213c1c995038c73fab10343814df7a42f990f026/src/outputs/llm-agents"
_TORA_34B = "tora-code-34b-v1.0/gsm8k/test_tora_-1_seed0_t0.0_s0_e1319.jsonl"
_XQUAD = f"{_GITHUB}/google-deepmind/xquad/7d30520c717524000f0d9d2f9c10a069acd9d285"
_DOWNLOADS = {  # each file's address, and how its SHA-256 begins
    "math_train": (f"{_MATH}/train.jsonl", "90d96daeac3fe343ebb1e22ce93dd996"),
    "math500": (f"{_HUB}/datasets/{_MATH500}/test.jsonl", "35dc41080a3680858b27fa7e0533d2d5"),
    "aime25": (f"{_HUB}/datasets/{_AIME25}/test.jsonl", "b4e273c02d3e7fe1b74b59eae768fc82"),
    "gsm8k_train": (f"{_GSM8K}/train.jsonl", "17f347dc51477c50d4efb83959dbb7c5"),
    "gsm8k_test": (f"{_GSM8K}/test.jsonl", "3730d312f6e3440559ace48831e51066"),
    "svamp": (f"{_QWEN}/svamp/test.jsonl", "d0826ff1264f3860e46fc4e71db9e31d"),
    "aime24": (f"{_QWEN}/aime24/test.jsonl", "af2b8bd2aa911b6333ad0df32f3ca05c"),
    "amc23": (f"{_QWEN}/amc23/test.jsonl", "43707e1ca784602d8479de24ee8ce366"),
    "olympiadbench": (f"{_QWEN}/olympiadbench/test.jsonl", "bb8c1e38a16ea9eacb77530315a674d8"),
    "tora_gsm8k": (f"{_TORA}/{_TORA_34B}", "f5bec001fd6d1a9c29df8911939e7864"),
    "xquad_en": (f"{_XQUAD}/xquad.en.json", "e4c57d1c9143aaa1c5d265ba5987a65f"),
}
_NAMES = {_fold(name): name for name in [*_DOWNLOADS, "svamp_train", "svamp_test"]}
_NAMES["gsm8k"] = "gsm8k_test"
del _NAMES["xquaden"]  # for `fetch` alone: its rows are articles


def fetch(name: str) -> Path:
    """Where a named set is: in MSARL_DATA, or in the cache, downloaded if missing or damaged."""
    if name not in _DOWNLOADS:
        raise DataError(f"{name!r} is not one of {', '.join(_DOWNLOADS)}")
    url, checksum = _DOWNLOADS[name]
    url = url.replace(_HUB, (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/"))
    file_name = name + Path(url).suffix
    if folder := os.environ.get("MSARL_DATA"):
        path = Path(os.path.expanduser(folder), file_name)
        if not os.path.isfile(path):
            raise DataError(f"{path}: not found. Save {url} there, or unset MSARL_DATA to fetch it")
        return path
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msarl", file_name)
    try:
        if path.exists() and sha256(path.read_bytes()).hexdigest().startswith(checksum):
            return path
        _say(f"downloading {url} to {path}")
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(2**30)
        if not sha256(content).hexdigest().startswith(checksum):
            raise OSError("its checksum is not the pinned one")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # two runs may start together
            partial = Path(scratch, file_name)
            partial.write_bytes(content)
            return partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"could not download {name}: {error}. Save {url} as {path}") from None


def _split_by_story(problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Two halves that share no story. SVAMP retells each ten times, which would test recall."""
    words = {p.question: set(re.findall("[a-z]+", p.question.lower())) for p in problems}
    counts = Counter(itertools.chain.from_iterable(words.values()))
    common = {word for word, count in counts.items() if count > len(words) / 10}
    words = {question: used - common for question, used in words.items()}  # "how" is no clue
    story = {question: frozenset([question]) for question in words}
    for a, b in itertools.combinations(words, 2):
        # A low bar, since merging two stories costs nothing and dividing one leaks it.
        if story[a] is not story[b] and 4 * len(words[a] & words[b]) >= len(words[a] | words[b]):
            merged = story[a] | story[b]
            story.update(dict.fromkeys(merged, merged))
    train: set[str] = set()
    test: set[str] = set()
    for group in sorted(set(story.values()), key=lambda group: (-len(group), min(group))):
        min(train, test, key=len).update(group)  # the largest stories first, to the smaller half
    train_problems = [problem for problem in problems if problem.question in train]
    test_problems = [problem for problem in problems if problem.question in test]
    return train_problems, test_problems
