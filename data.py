"""Problems to train on: a question, and the ground truth that an answer is checked against.

A misread ground truth punishes every right rollout, so a doubtful row is left out and counted.
`load` takes a name such as "MATH-500", or a JSONL, JSON, CSV, TSV or Parquet file:

>>> from tempfile import TemporaryDirectory
>>> with TemporaryDirectory() as folder:
...     path = Path(folder, "quiz.csv")
...     _ = path.write_text("Monday's quiz\\nProblem;Answer\\nWhat is 6 * 6?;36.0\\n")
...     load(path)
[Problem(question='What is 6 * 6?', answer='36', level='', solution='')]

Read as far as `without`. The rest is reference: file formats, row layouts and the named sets.
"""

import ast
import csv
import io
import json
import os
import re
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from hashlib import sha256
from http.client import HTTPException
from itertools import accumulate, chain, combinations, pairwise, product
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.request import urlopen

Row = dict[str, Any]


class DataError(ValueError):
    """One line: the file, the row and the cause."""


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str  # the ground truth
    level: str = ""
    solution: str = ""
    transcript: str = field(default="", repr=False)
    alternatives: tuple[str, ...] = field(default=(), repr=False)  # also right
    messages: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # earlier turns
    row: Row = field(default_factory=dict, repr=False, compare=False)


def load(
    name_or_path: str | os.PathLike[str], *, maths: bool = True, needs_answer: bool = True
) -> list[Problem]:
    """A named set or a file. `maths=False` keeps ground truths as written."""
    name = _NAMES.get(_fold(name_or_path)) if isinstance(name_or_path, str) else None
    if name in _PARTS:
        return _part(name)
    path = fetch(name) if name else Path(os.path.expanduser(name_or_path))
    if name:
        maths = needs_answer = True
    problems = {}
    left_out = defaultdict(list)
    unread: Row = {}
    try:
        for where, row in _rows(path, unread):
            try:
                problems[where] = _problem(row, maths, needs_answer, unread)
            except DataError as cause:
                left_out[str(cause)].append(where)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}: bad JSON: {error}") from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise DataError(f"{path}: {' '.join(str(error).split())}") from None
    names = [key for key in unread if _fold(key) not in _BOOKKEEPING]
    for where in _contradicted(problems, names) if needs_answer else []:
        left_out["the same question has another answer"].append(where)
        del problems[where]
    notes = [f"left out {len(at)} row(s), first {at[0]}: {why}" for why, at in left_out.items()]
    if garbled := [at for at in problems if re.search(_BROKEN, problems[at].question)]:
        notes.append(f"{len(garbled)} question(s) have a broken character, first {garbled[0]}")
    if names and needs_answer and not name:
        notes.append(f"these columns do not reach the prompt: {names}")
    if not problems:
        raise DataError("; ".join([f"{path}: no problems in it", *notes]))
    for note in notes:
        print(f"{path}: {note}", file=sys.stderr)
    return list(problems.values())


def without(
    problems: Iterable[Problem], held_out: Iterable[Problem], *, by_row: bool = False
) -> list[Problem]:
    """Those not held out. With `by_row`, the columns that both sets share must match too."""
    problems, held_out = list(problems), list(held_out)
    columns = _shared_columns(problems, held_out) if by_row else []
    asked = [next(_keys(p, columns)) for p in problems]
    held = {next(_keys(p, columns)) for p in held_out}
    wrapped = set(asked).intersection(chain(*(_keys(p, columns) for p in held_out)))
    kept = []
    for problem, key in zip(problems, asked):
        if key not in wrapped and held.isdisjoint(_keys(problem, columns)):
            kept.append(problem)
    if dropped := len(problems) - len(kept):
        both = "that are in both the training and the held-out data"
        print(f"left out {dropped} of {len(problems)} problems {both}", file=sys.stderr)
    return kept


def _keys(problem: Problem, columns: list[str]) -> Iterator[tuple]:
    """The question: whole, and then less any sentences that may be an instruction."""
    cells = tuple(map(_cells(problem).get, columns)) if columns else ()
    text = problem.question
    if len(_squeeze(text)) < 50:  # "And with 4 more?" needs the earlier turns
        text = "\n".join([said for role, said in problem.messages if role == "user"] + [text])
    sentences = re.split(r"([?\n。？：]|\.(?!\d)|(?<=[:!])\s|\s(?=[A-Z][a-z]))", text)
    pieces = list(map(_squeeze, sentences))
    whole = "".join(pieces)
    yield whole, cells
    edges = sorted({0, *accumulate(map(len, pieces))})
    for start, end in product(edges[:32], edges[-32:]):  # the bound keeps this linear
        # More numbers make a short question another: "What is 1 + 1? Now add 3."
        if end - start >= 50 or not re.search(r"\d", whole[:start] + whole[end:]):
            yield whole[start:end], cells


def _shared_columns(*sets: list[Problem]) -> list[str]:
    ours, theirs = (list(map(_cells, problems)) for problems in sets)
    shared = set(chain(*theirs)) - {"asked"}
    columns = [name for name in dict.fromkeys(chain(*ours)) if name in shared]
    for name, rows in product(columns, [ours, theirs]):
        numbers = [int(row[name]) for row in rows if row.get(name, "").isdecimal()]
        if sum(b - a == 1 for a, b in pairwise(numbers)) > len(rows) / 2:
            rest = [other for other in columns if other != name]
            distinct = {tuple(map(row.get, ["asked", *rest])) for row in rows}
            if len(distinct) > len(rows) / 2:  # a row counter, not a game's secret
                columns = rest
    return columns


def _cells(problem: Problem) -> dict[str, str]:
    """A row as text, so that CSV and JSON agree."""
    row = {"truth": problem.answer, "turns": problem.messages or None}
    for name, cell in problem.row.items():
        cell = _unprinted(cell)
        is_info = isinstance(cell, dict) and cell.keys() & _BOOKKEEPING  # verl's extra_info
        row |= cell if is_info else {name: cell}
    cells = {"asked": problem.question}
    for name, cell in row.items():
        key = _fold(str(name))
        if " at 0x" in str(cell):  # an object that prints only its address
            cell = getattr(cell, "__dict__", cell)
        text = "" if cell is None else re.sub(r" at 0x\w+", "", str(cell)).strip()
        is_question = key in _QUESTION and (text in problem.question or _turns(cell))
        if text and key not in _BOOKKEEPING and not is_question:
            cells[key] = _squeeze(_plain(text))
    return cells


def _squeeze(text: str) -> str:
    return re.sub('[‘’“”"]', "'", "".join(normalize("NFKC", text).casefold().split()))


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


# ---- File formats: from bytes to rows ----


class _Float(float):
    def __init__(self, written: str) -> None:
        self.written = written  # a float drops digits


class _Ambiguous(str):
    """A cell such as 2,5 or 12.000, whose value depends on its writer's country."""


def _rows(path: Path, unread: Row) -> Iterable[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise ValueError(f"no such file, and not one of {', '.join(_NAMES.values())}")
    if suffix not in (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet"):
        raise ValueError("save it as .csv, .tsv, .jsonl, .json or .parquet")
    try:
        if suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            rows = ParquetFile(path).read().to_pylist()
            return [(f"row {number}", row) for number, row in enumerate(rows, 1)]
        raw = path.read_bytes()
        text = re.sub(r"\r\r?\n|\r", "\n", raw.decode(json.detect_encoding(raw)))
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install pyarrow") from None
    except UnicodeDecodeError:
        raise ValueError("unknown encoding: save it as UTF-8") from None
    return _json_rows(text, unread) if "json" in suffix else _table_rows(text)


def _json_rows(text: str, unread: Row) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(parse_float=_Float, object_pairs_hook=_unique)
    rows, end = [], 0
    while start := re.compile(r"[^\s\ufeff]").search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        if isinstance(value, dict) and set(map(_fold, value)).isdisjoint(_QUESTION):
            lists = [key for key in value if _holds_objects(value[key])]
            if len(lists) == 1:  # {"version": 1, "data": [...]}
                unread |= {key: None for key in value if key not in lists}
                value = value[lists[0]]
        rows += value if isinstance(value, list) else [value]
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _table_rows(text: str) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(2**30)
    lines = list(io.StringIO(text))
    headers = []
    for (top, line), delimiter in product(enumerate(lines[:50], 1), ",\t;|"):
        header = next(csv.reader([line.rstrip(delimiter + " \n")], delimiter=delimiter))
        names = {_fold(name).strip('"') for name in header}
        if names.intersection(_QUESTION):  # so may a title be, which has fewer names
            headers.append((names.isdisjoint(_ANSWER), len(header) == 1, top, delimiter))
    if not headers:
        raise ValueError("no header that names a 'question' column")
    *_, top, delimiter = min(headers)
    if delimiter not in lines[top - 1]:
        delimiter = "\x1f"  # one column, so a comma belongs to the question
    ambiguous = r"-?(?![1-9]\d{0,2},\d{3}$)\d[\d. ]*,\d+"
    if delimiter == ";" or re.search(r'[\t|"]-?\d+,\d\d?[\t|"\n]', text + "\n"):
        ambiguous = r"-?(\d[\d. ]*,\d+|[1-9]\d{0,2}\.\d{3}|\d+(\.\d{3}){2,})"
    lines[top - 1] = lines[top - 1].rstrip(delimiter + " \n")
    reader = csv.reader(lines[top - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    header = next(reader)
    where = f"line {top + 1}"
    try:
        for cells in reader:
            named, extra = cells[: len(header)], cells[len(header) :]
            if "".join(cells).strip() and named != header:
                if len(named) < len(header) or "".join(extra).strip():
                    raise ValueError(f"{len(cells)} cell(s) under {len(header)} column names")
                named = [_Ambiguous(c) if re.fullmatch(ambiguous, c.strip()) else c for c in named]
                yield where, _unique(zip(header, named))
            where = f"line {top + reader.line_num}"
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{where}: {error}. Check its quotes and delimiters") from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for name, cell in pairs:
        if name in row and row[name] != cell and _fold(name) in _QUESTION + _ANSWER:
            raise ValueError(f"two columns are named {name!r}")
        row[name] = cell
    return row


# ---- Layouts: from rows to problems. Columns are named as `_fold` spells them ----

_QUESTION = "problem question squestion prompt query instruction input messages content".split()
_QUESTION += ["conversations", "conversation"]
_ANSWER = "finalanswer groundtruth gtanswer expectedanswer correctanswer answer answers".split()
_ANSWER += "finalans answernumber lsolutions rewardmodel rewardspec target gold gt".split()
_ALIASES = ["goldenanswers", "correctanswers", "possibleanswers", "answeraliases", "aliases"]
_ALIASES += ["goldanswers", "acceptedanswers", "acceptableanswers", "alternativeanswers"]
_SOLUTION = ["solution", "solutions", "response", "output", "reply"]
_BOOKKEEPING = {"", "unnamed:0", "indexlevel0", "id", "uuid", "uniqueid", "idx", "index", "split"}
_EMPTY: tuple = (None, "", [])
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_MONTH = "(?i:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_BROKEN = r"[\a\b\f\v\ufffd]|\t(imes|heta|riangle|ext\w*\{)"  # what JSON makes of \frac or \times
_SPOILT = {
    "is a spreadsheet's error": r"^(#\S+[!?]|#N/?[ADV]|#{3,}|Err:\d+|nan|NaN|<NA>)$",
    "has lost digits": r"^-?\d(([.,]\d+)?E\+[1-9]\d|\.\d{5,}e\+\d+)$",
    "has a broken character": _BROKEN,
    "holds several: use golden_answers": r"<\|\w+\|>|\w ?\|\|\| ?\w|[<\[](?i:sep|or)[>\]]",
}
_NOT_MATHS = {
    "is too long": r"(?s)^.{2001}",
    "has lost a backslash": r"[\t\r][a-z]|\n(e|eq|u|ot|otin|abla)\b|(?<![\\\w])f?rac\{",
    "became a date": rf"^(\d\d?[-/.] ?{_MONTH}\w?\b.*|{_MONTH}-\d+|0\d-\w{{3,}}\.?|\d+月\d+日)$",
    "became a full date": r"^(\d+([/.] ?)\d\d?\2\d+|(\d{4}|0\d)-\d\d?-\d+|\d+-\d\d?-\d{4})(T|\b)",
    "became a time": r"^\d+:\d\d:00\b",
    "has an accountant's minus": r"^(\(\d+\.\d+\)|\d[\d.,]*-)$",
    "is a placeholder": r"^([#=][A-Z].*|None|N/?A|(?i:null|n/a|not ?found|unknown|proof)|[-?]+)$",
    "is an object or a sentence": r"""^[\[{]+["']|^[^$]*\b(is|are) .*\.$|(\b[a-z]{2,} ){12}|。""",
}


def _problem(row: Any, maths: bool, needs_answer: bool, unread: Row) -> Problem:
    """A DataError leaves the row out. Each column leaves `cells` as it is read."""
    if not isinstance(row, dict):
        raise DataError("not an object with a question")
    cells = _unique((_fold(name), cell) for name, cell in row.items())
    cells = {key: cell for key, cell in cells.items() if cell not in _EMPTY or key in _ANSWER}
    question, messages = _prompt(cells, as_json=not needs_answer)
    answer, solution, others = _answers(cells, maths, needs_answer)
    level = _text(cells.pop("level" if "level" in cells else "difficulty", ""), as_json=True)
    level = _plain(re.sub(r"(?i)^level\s*\??", "", level).strip())
    transcript = cells.pop("transcript", "")
    if "gt" in row and isinstance(cells.get("code"), list):  # ToRA's outputs
        transcript = cells.pop("code")[0]
    unread |= {name: None for name in row if _fold(name) in cells}
    if not question or len(question) > 20_000:
        raise DataError("its question is too long" if question else "no question")
    if question.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        raise DataError("a spreadsheet's total")
    if needs_answer and not answer:
        raise DataError("no answer")
    transcript = _text(transcript) if isinstance(transcript, str) else ""
    return Problem(question, answer, level, solution, transcript, others, messages, row)


def _contradicted(problems: dict[str, Problem], unread: list[str]) -> list[str]:
    keys, answers = {}, defaultdict(set)
    for where, problem in problems.items():
        keys[where] = repr([problem.question, problem.messages, *map(problem.row.get, unread)])
        answers[keys[where]].add(problem.answer)
    return [where for where, key in keys.items() if len(answers[key]) > 1]


def _prompt(cells: Row, as_json: bool) -> tuple[str, tuple]:
    """The user's last message after its context, and the turns before it."""
    if "instruction" in cells and "input" in cells:  # Alpaca's two halves
        halves = [_text(cells.pop(name), as_json).strip() for name in ("instruction", "input")]
        cells["instruction"] = "\n\n".join(dict.fromkeys(halves))
    question, earlier = "", []
    for name in [name for name in _QUESTION if name in cells]:
        turns = _turns(cells[name]) or [("user", cells[name])]
        last = max((at for at, turn in enumerate(turns) if turn[0] == "user"), default=0)
        if turns[-1][0] == "assistant":
            cells["reply"] = turns[-1][1]
        if not question or turns[last][1] == question:  # a chat may repeat it, and say more
            question = turns[last][1] if turns[last][0] == "user" else ""
            earlier += turns[:last] + [turn for turn in turns[last:] if turn[0] == "system"]
            del cells[name]
    if isinstance(question, list) and not _holds_objects(question):
        raise DataError("a list of questions")
    if re.match(r"""\[\s*\{\s*["']""", question := _text(question).strip()):
        raise DataError("a chat that was printed as text")
    if history := _turns(cells.get("history")):
        earlier = history + earlier
        del cells["history"]
    system = [("system", said) for said in _take(cells, ["system", "systemprompt"]).values()]
    earlier = [turn for turn in system if turn not in earlier] + earlier
    if any(role not in ("system", "user", "assistant") for role, _ in earlier):
        raise DataError("its question follows a tool call")
    context = _take(cells, ["body", "context", "table"]).values()
    parts = [_text(part, as_json).strip() for part in context]
    question = question and " ".join([*parts, question]).strip()
    return question, tuple((role, _text(said).strip()) for role, said in earlier if said)


def _turns(cell: Any) -> list[tuple[str, Any]]:
    """The (role, content) of a chat, in OpenAI's words or ShareGPT's. Else nothing."""
    cell = _unprinted(cell)
    turns = []
    for item in cell if isinstance(cell, list) else []:
        if isinstance(item, list):  # a history's pair
            turns += _turns(item) or list(zip(["user", "assistant"], item))
        elif isinstance(item, dict) and (role := item.get("role") or item.get("from")):
            role = "tool" if item.get("tool_calls") else str(role).lower()
            turns.append((_ROLES.get(role, role), item.get("content", item.get("value"))))
    return turns


def _answers(cells: Row, maths: bool, needs_answer: bool) -> tuple[str, str, tuple]:
    """The ground truth, the worked solution, and the other answers that are right."""
    stated = _take(cells, _ANSWER + _ALIASES)
    worked = [*_take(cells, _SOLUTION).values(), ""][0]
    solution = _text(worked, as_json=not needs_answer).strip()
    if not stated and (not maths or len(solution) <= 40 or _final(solution)):
        stated = {"answer": worked}
    if maths and not solution and isinstance(stated.get("answer"), str):  # as in GSM8K
        solution = stated["answer"].rpartition("####")[0].strip()
    truths = {name: _truths(name, cell, maths, needs_answer) for name, cell in stated.items()}
    rivals = {truths[name][0] for name in _ANSWER if truths.get(name)} - {""}
    if needs_answer and len(rivals) > 1:
        raise DataError("its answer columns differ")
    answer, *others = dict.fromkeys(filter(None, chain(*truths.values()))) or [""]
    return answer, solution, tuple(others)


def _truths(name: str, cell: Any, maths: bool, needs_answer: bool) -> list[str]:
    """The answers in a cell, any one of which is right."""
    if name not in ("answer", "target", "gold"):  # there, ['a', 'b'] may be the answer itself
        cell = _unprinted(cell)
    if isinstance(cell, dict) and "ground_truth" in cell:  # verl
        return _truths("groundtruth", cell["ground_truth"], maths, needs_answer)
    if isinstance(cell, dict) and (
        found := _take({**cell}, ["target", "text", "value", "aliases"])
    ):
        name, cell = "aliases", list(found.values())  # Search-R1, SQuAD, TriviaQA
    if isinstance(cell, list) and (needs_answer or name in _ALIASES):
        if len(cell) > 1 and name not in ("finalanswer", *_ALIASES):
            raise DataError("a list: name it golden_answers (any one) or final_answer (all)")
        items = chain(*(_truths(name, item, maths, needs_answer) for item in cell))
        return [", ".join(items)] if name == "finalanswer" else list(items)
    if maths and isinstance(cell, _Ambiguous):
        raise DataError("a decimal comma or a list? Write 2.5, 12000, or a list as 2, 5")
    truths = []
    for text in re.split(r"<\|\w*(?:split|sep)\w*\|>", _text(cell, as_json=not needs_answer)):
        if maths and (final := _final(text.rstrip())) is not None:
            text = final
        for cause, pattern in (_SPOILT | _NOT_MATHS if maths and needs_answer else _SPOILT).items():
            if re.search(pattern, text.rstrip().lstrip(" ")):  # a lost backslash is white space
                raise DataError(f"its ground truth {cause}")
        text = _plain(text.strip()) if maths else text.strip()
        if maths and isinstance(cell, float | Decimal) and re.search(r"[eE][-+]?\d{1,3}$", text):
            text = format(Decimal(text), "f")
        truths.append(text)
    return truths


def _take(cells: Row, names: list[str]) -> Row:
    return {name: cells.pop(name) for name in names if name in cells}


def _holds_objects(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _text(cell: Any, as_json: bool = False) -> str:
    if as_json and isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, list):
        parts = [_text(part).strip() for part in cell]
        return ("\n" if _holds_objects(cell) else ", ").join(filter(None, parts))
    if isinstance(cell, dict):
        if not cell.get("text"):
            raise DataError("an image or an object stands where text should")
        return _text(cell["text"])
    if isinstance(cell, bytes):
        cell = cell.decode()
    text = str(getattr(cell, "written", cell))
    if not isinstance(cell, str) and text in ("None", "nan", "inf", "-inf"):
        return ""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)  # no tokenizer takes a lone surrogate


def _unprinted(cell: Any) -> Any:
    """The list or object that JSON or Python printed into a cell. [0, 1] is an interval."""
    if isinstance(cell, str) and re.match(r"""[\[{][\[{\s]*["']""", cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=_Float)
        with suppress(ValueError, TypeError, SyntaxError):
            if repr(value := ast.literal_eval(cell)) == cell:  # NumPy's ['1' '2'] is not 12
                return value
    return cell


def _final(solution: str) -> str | None:
    """The answer that a solution marks: by `#### 72`, a box, or "The answer is:"."""
    _, hashes, tail = solution.rpartition("####")
    marked, more, _ = tail.partition("\n") if hashes else ("", "", "")
    is_number = re.fullmatch(r" *-?\d[\d,]*(\.\d+)? *", marked)
    box = _last_box(solution)
    if box is not None and (more or not is_number):
        return box
    label = r"(?im)^[#* ]*(?:the )?(?:final )?answer(?: is)?\**[:\n][*\n ]*(.+)\Z"
    if not is_number and (labelled := re.search(label, solution[-2_000:])):
        marked = labelled[1].rstrip(".*")
    elif not marked or (more and not is_number):
        return None
    has_thousands = re.fullmatch(r" *-?\d{1,3}(,\d{3})+(\.\d+)? *", marked)
    return marked.replace(",", "") if has_thousands else marked


def _last_box(solution: str) -> str | None:
    """As in grade.py, since each file can be copied out alone."""
    opening = r"\\(?:boxed|fbox)\s*(\{|(?=-?\.?\d|-?\\[a-z]|-?\b[A-Za-z]\b))"
    *before, rest = re.split(opening, solution)
    if not before:
        return None
    if not before[-1]:  # TeX also allows $\boxed 5$
        return re.split(r"[\s$]|\\[)\]]", rest)[0].rstrip(".,")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()]
    return ""


def _plain(text: str) -> str:
    """A number as a model writes it: 36.0 as 36, and 0.30000000000000004 as 0.3."""
    text = re.sub(r"[！-～]", lambda wide: normalize("NFKC", wide[0]), text)
    if re.fullmatch(r"-?(?=.{17,23}$)\d+\.\d+(e-\d\d)?", text) and text == repr(float(text)):
        single = f"{float(text):.7g}"
        if array("f", [float(single)])[0] == float(text):  # a widened float32
            text = single
        elif re.search(r"(0{6}|9{6})\d{1,4}(e|$)", text):
            text = f"{float(text):.12g}"
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d", text):  # a grader may read e as Euler's number
        text = format(Decimal(text), "f")
    text = re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)", "", text)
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
_PAL = f"{_GITHUB}/reasoning-machines/pal/f81ca2a9777f002f98a6b4d0f10b61bd5c8feb02/datasets"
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
    "mawps_singleop": (f"{_PAL}/mawpssingleop.jsonl", "feb012e7ed5503cdb96fd127d539692b"),
    "mawps_addsub": (f"{_PAL}/mawpsaddsub.jsonl", "2fae2c92530cdf1ac0487db9a90e68d6"),
    "mawps_singleeq": (f"{_PAL}/mawpssingleeq.jsonl", "07bec92bae226dd5231a966e907a0f09"),
}
_PARTS = {"svamp_train": 1, "svamp_test": 1, "mawps_train": 4, "mawps_dev": 1, "mawps_test": 1}
_NAMES = {_fold(name): name for name in [*_DOWNLOADS, *_PARTS] if name != "xquad_en"}
_NAMES["gsm8k"] = "gsm8k_test"


def fetch(name: str) -> Path:
    """Where a named set is: in MSARL_DATA, or in the cache, downloaded if missing or damaged."""
    if name not in _DOWNLOADS:
        raise DataError(f"{name!r} is not one of {', '.join(_DOWNLOADS)}")
    url, checksum = _DOWNLOADS[name]
    url = url.replace(_HUB, (os.getenv("HF_ENDPOINT") or _HUB).rstrip("/"))
    folder = os.getenv("MSARL_DATA")
    cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "msarl")
    path = Path(folder or cache, name + Path(url).suffix).expanduser()
    if folder and not path.is_file():
        raise DataError(f"{path}: not found. Save {url} there, or unset MSARL_DATA")
    try:
        if folder or path.exists() and sha256(path.read_bytes()).hexdigest().startswith(checksum):
            return path
        print(f"downloading {url} to {path}", file=sys.stderr)
        with urlopen(url, timeout=30) as response:
            content = response.read(2**30)
        if not sha256(content).hexdigest().startswith(checksum):
            raise OSError("its checksum is not the pinned one")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # two runs may start together
        partial.write_bytes(content)
        return partial.replace(path)
    except (OSError, ValueError, HTTPException) as error:
        raise DataError(f"could not download {name}: {error}. Save {url} as {path}") from None


def _mawps() -> list[Problem]:
    """Each question once, less repeating decimals, since the grader does not round."""
    found: dict[str, Problem] = {}
    for raw in load("mawps_singleop") + load("mawps_addsub") + load("mawps_singleeq"):
        question = re.sub(r" (?=[.,?]|'s\b)|(?<=\$) ", "", " ".join(raw.question.split()))
        found.setdefault(_squeeze(question), Problem(question, f"{float(raw.answer):.10g}"))
    return [problem for problem in found.values() if not re.search(r"\.\d{7}", problem.answer)]


def _part(name: str) -> list[Problem]:
    """Parts share no story. These sets retell each many times, which would test recall."""
    problems = load("svamp") if name.startswith("svamp") else _mawps()
    words = {p.question: set(re.findall("[a-z]+", p.question.lower())) for p in problems}
    counts = Counter(chain(*words.values()))
    common = {word for word, count in counts.items() if count > len(words) / 10}
    words = {question: used - common for question, used in words.items()}
    story = {question: frozenset([question]) for question in words}
    for a, b in combinations(words, 2):
        if story[a] is not story[b] and 4 * len(words[a] & words[b]) >= len(words[a] | words[b]):
            merged = story[a] | story[b]
            story.update(dict.fromkeys(merged, merged))
    parts: dict[str, set[str]] = {part: set() for part in _PARTS if part[:5] == name[:5]}
    share = len(problems) / sum(_PARTS[part] for part in parts)
    for group in sorted(set(story.values()), key=lambda group: (-len(group), min(group))):
        emptiest = max(parts, key=lambda part: share * _PARTS[part] - len(parts[part]))
        parts[emptiest] |= group
    return [problem for problem in problems if problem.question in parts[name]]
