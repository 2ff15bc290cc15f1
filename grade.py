r"""Is this answer right? The reward of RL on maths, so the first thing a policy learns to cheat.

    >>> answer = final_answer(r"So the sine is \boxed{\frac{1}{\sqrt{2}}}.")
    >>> equivalent(answer, "sqrt(2)/2"), equivalent(answer, "0.7071")
    (True, False)
    >>> equivalent("76-25", "51"), is_right("76-25", "51"), is_right("76-25 = 51", "51")
    (True, False, True)

Read as far as `equivalent`. The rest respells LaTeX as tokens, computes their value, and compares.
What cannot be read equals only its own spelling: a false accept teaches the policy a trick, while
a false reject only wastes a rollout.
"""

import contextlib
import math
import operator
import random
import re
import threading
from fractions import Fraction
from typing import Any, NamedTuple
from unicodedata import normalize

import mpmath

# A box's opening. TeX also allows $\boxed 5$, with no braces.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?=-?\.?\d|-?\\[a-z]|-?\b[A-Za-z]\b))")
_DECORATION = re.compile(  # between the boxes of a list, beside the joining word
    r"\\(?:text[a-z]*|mbox|mathrm|q?quad|displaystyle)|\\[ ,;:!()\[\]]|[\s$~*{}]"  # markup
    r"|\\?\b[a-zA-Z]+(?:_\{?\w+\}?|\(\w+\))?\s*="  # a name: x = or x_1 = or f(2) =
)
_JOINER = re.compile(r"(?:[,;，]|and/or|and|or)+", re.IGNORECASE)


def last_boxed(text: str) -> str | None:
    r"""What the last \boxed{} holds. None if there is none, or if it never closes."""
    boxes = list(_BOX.finditer(text))
    return _contents(boxes[-1])[0] if boxes else None


def final_answer(text: str) -> str | None:
    r"""Like `last_boxed`, but a hedge is kept: \boxed{2} or \boxed{9} is "2, 9", and not 9."""
    items: list[str] = []
    end = 0  # of the last box that closed
    for box in list(_BOX.finditer(text))[-100:]:  # a limit, since each may be scanned to the end
        if box.start() < end:  # a box inside that box
            continue
        gap = _DECORATION.sub("", text[end : box.start()])
        contents, box_end = _contents(box)
        if not contents or not _JOINER.fullmatch(gap):  # a fresh start
            items = []
        if contents is not None:
            items.append(contents)
            end = box_end
    items = list(dict.fromkeys(items))  # one value twice is no hedge
    if len(items) > 2 or (len(items) == 2 and not equivalent(items[0], items[1])):
        return ", ".join(map(_without_thousands, items))
    return items[-1] if items else None


def _contents(box: re.Match[str]) -> tuple[str | None, int]:
    """What a box holds (None if it never closes), and where in the text it ends."""
    rest = box.string[box.end() :]
    if not box[0].endswith("{"):
        bare = re.split(r"[\s$]|\\[)\]]", rest, maxsplit=1)[0].rstrip(".,")
        return bare, box.end() + len(bare)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched, but not counted
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip(), box.end() + brace.end()
    return None, len(box.string)


def is_right(answer: str | None, gold: str | float) -> bool:
    """Equivalent, and worked out: paying 76-25 for 51 would be a free calculator."""
    return equivalent(answer, gold, worked_out=True)


def equivalent(answer: str | None, gold: str | float, *, worked_out: bool = False) -> bool:
    """Whether two answers have the same value. An empty answer is wrong."""
    if isinstance(gold, float) and not gold.is_integer():
        gold = f"{gold:.15g}"  # 0.1 + 0.2 is 0.3
    answer = "" if answer is None else str(answer)
    gold = str(gold)
    if max(len(answer), len(gold)) > 1000:
        return answer.strip() == gold.strip() != ""
    ours, our_units, our_choice = _tokenize(answer)
    theirs, their_units, their_choice = _tokenize(gold)
    if not ours or not theirs:
        return False
    # A unit or a choice's letter may be left out, but not changed.
    for our_label, their_label in (our_units, their_units), (our_choice, their_choice):
        if our_label and their_label and our_label != their_label:
            return False
    if our_choice == their_choice and [our_choice] in (ours, theirs):  # one gives only the letter
        return True
    if len(our_units) > 1 and their_units:  # in 3 cm, 4 m each number must stay with its unit
        ours, theirs = ["(", *ours, ")"], ["(", *theirs, ")"]
    if ours == theirs or answer.replace(", ", ",") == gold.replace(", ", ","):  # 45,135 or 45, 135
        return True
    readings = [(ours, theirs)]
    # Against a bare number, 25% may mean 25, and 30° 30. But sin 30° is not sin 30.
    bare = [token for token in ours if token not in ("%", "°")]
    their_bare = [token for token in theirs if token not in ("%", "°")]
    marked, other_units = (ours, their_units) if bare != ours else (theirs, our_units)
    may_drop = (bare == ours) != (their_bare == theirs) and _FUNCTIONS.keys().isdisjoint(marked)
    if may_drop and (not other_units or our_units == their_units):
        readings.append((bare, their_bare))
    with _LOCK:
        return any(_agree(*reading, worked_out) for reading in readings)


# ---- Step 1: one spelling for each symbol ----

_SYMBOLS = {"−": "-", "–": "-", "×": "*", "·": "*", "÷": "/", "，": ",", "²": "^2 ", "³": "^3 "}
_SYMBOLS |= {"π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt "}
_SYMBOLS |= {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\pm": "±", r"\%": "%", "&": ","}
_SYMBOLS |= {r"\cup": "∪", r"\in": "∈", r"\emptyset": "∅", r"\varnothing": "∅"}
_SYMBOLS |= {r"\mid": "|", r"\vert": "|", r"\lvert": "|", r"\rvert": "|", r"\degree": "°"}
_SYMBOLS |= {r"\langle": "(", r"\rangle": ")", r"\lt": "<", r"\gt": ">", r"\approx": "≈"}
_SYMBOLS |= {r"\ne": "≠", r"\neq": "≠", r"\le": "≤", r"\leq": "≤", r"\leqslant": "≤"}
_SYMBOLS |= {r"\ge": "≥", r"\geq": "≥", r"\geqslant": "≥", "<=": "≤", ">=": "≥", "**": "^"}

_GROUPED = r"(?<![\d._^])\d{1,3}((,\\! ?|\{,\}|\\,|\\? )\d{3})+(?![\d/])"  # 1{,}000 or 1 000
_YEAR, _DAY = r"\d{4}", r"(?:[0-2]?\d|3[01])"  # a month looks like a day
_DATE = (
    r"(?<![\w.^*/+-])"  # standing alone,
    rf"(?:{_YEAR}([-/]){_DAY}\1{_DAY}|{_DAY}([-/]){_DAY}\2{_YEAR}"  # 2021-3-5 or 3/5/2021,
    rf"|{_DAY}/{_DAY}/\d\d"  # or 3/5/21,
    r"|(?=[-\d ]*\b0\d)\d+(?: ?- ?\d+){1,2})"  # or padded as no sum is: 03-05-21 or 2021-03
    r"(?![\w^*/+-]|\.\d)"
)
_RESPELL: list[tuple[str, Any]] = [  # applied in order
    (r"\\\\(\[\w+\])?", "), ("),  # a matrix's row break
    (r"\\[cdt](frac|binom)", r"\\\1"),
    (_GROUPED, lambda match: re.sub(r"\D", "", match[0])),
    # Sizes, spaces, delimiters and currency signs say nothing.
    (r"\\(left|right|[bB]igg?[lr]?|displaystyle|q?quad|boxed)(?![a-zA-Z])", " "),
    (r"\\[ ,;:!()\[\]]|\\?\$|[~£€]", " "),
    (r"\\(?:mathbf|boldsymbol|operatorname) ?\{([^{}]*)\}", r" \1 "),  # fonts
    (r"\\(?:text[a-z]*|mbox|mathrm) ?\{([^{}]*)\}", r" ~\1 "),  # ~ marks where prose begins
    # A matrix is a tuple of rows.
    (r"\\begin\{[pb]matrix\}|[(\[] *\\begin\{array\}\{\w+\}", "(("),
    (r"(\), \( *)?\\end(\{[pb]matrix\}|\{array\} *[)\]])", "))"),
    (r"\s+", " "),
    (r"(\\frac|\\binom|log ?_) ?(\d)", r"\1{\2}"),  # \frac12 is \frac{1}{2}
    (r"(\\(?:frac|binom) ?\{[^{}]*\}) ?(\d)", r"\1{\2}"),
    (r"\^ ?(\\circ|\{ ?\\circ ?\})|[ ~]*\bdegrees?\b", "°"),
    (r"°(?= [a-zA-Z]{3})", "° ~"),  # degrees Celsius
    (r"°[ ~]*C\b", "° ~celsius"),
    (r"°[ ~]*F\b", "° ~fahrenheit"),
    (r"[ ~]*\bper ?cent\b", "%"),
    (r"\\not ?=", "≠"),
    # A date becomes three fields, with no arithmetic between them.
    (_DATE, lambda match: ":".join([*re.findall(r"\d+", match[0]), "0"][:3])),
    (r"[¼-¾⅐-⅞]", lambda match: r"\frac{" + normalize("NFKC", match[0]).replace("⁄", "}{") + "}"),
    (r"\\?\b(sin|cos|tan|csc|sec|cot) ?\^ ?(\{ ?- ?1 ?\}|\(-1\)|-1)", r"\\arc\1 "),  # tan^{-1}
    (r"(?<=\d)(\^ ?\{[ ~]*(st|nd|rd|th) *\}|(st|nd|rd|th)\b)", ""),  # 12th
    (r"(?i)(: ?\d\d)[ ~]*([ap])\.? ?m\b", r"\1 ~\2m"),  # a.m. and p.m. act as units
    (r"[ ~.,]+$", ""),  # closing punctuation
    (r"^(.*[\d}]) ?~ ?(\([A-H]\))$", r"\2 \1"),  # a choice's letter goes before its value
    (r"^ ?≈", ""),
    (r"≈(?! ?-?[\d.]+(?![\d.]| ?[-+*/^\\({]))", "="),  # only a lone decimal is taken as rounded
    (r"\\mathbb ?\{R\}$", r"(-\\infty, \\infty)"),
    (r"- ?\\infty", r"\\minusinfty"),  # a word, so no arithmetic is done on it
    (r"\\\{ ?[a-z] ?[|:](.*?)\\\}", r"\1"),  # the set {x | x > 0} is its condition
    (r"\\\} ?∪ ?\\\{", ", "),  # {1} ∪ {2} is {1, 2}
    (r"(?<=[a-z]{4}) ?:", "="),  # Maximum: 3
    (r"([_^]) ?\{ ?(\w) ?\}", r"\1\2 "),  # a_{1} is a_1
    (r"(?<=\d)[eE](\d+|[-+]\d\d+)\b", r"*10^{\1}"),  # 2e3 and 2e-03
    (r"(\.\d+|\b1)[eE]([-+]\d)\b", r"\1*10^{\2}"),  # 1e-3 and 2.5e-3, but 2e-1 has Euler's number
    (r"(?<![.^_/])\b(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 1 1/2
]
_CHOICE = re.compile(
    r"[ ~]*(?:\(([A-H])\)[.:]?|([A-H])(?:[.:)]|$)|\(([a-h])\)(?=[ ~]+\d))"  # (B) or B. or (b),
    r"(?! ?[+*/^=,])"  # which is no term of a formula,
    r"(?!.*(?:\b[A-H]\b|\([a-h]\)|\b(?:or|not|wrong|incorrect)\b))"  # and is not taken back
)
_UNIT = re.compile(
    r"(?:(?<=[\d})%°])|(?<=\\pi))"  # after a number,
    r"(?: ?~ ?"  # marked as prose,
    r"| (?=[a-z]{3,}s\b|(?:[ckm]m|kg|ft|mph|feet|square|cubic)\b))"  # or plainly not variables,
    r"(?P<words>(?:(?!or\b|and\b)[a-zA-Z]+\b(?:\^[23])?[ ~./]*){1,6})"  # words, with any powers,
    r"(?:\^[23] ?)?(?=$|[,;)=≈]|or\b|and\b)"  # up to the end of the item
)
# Any noun can be a unit, so we list the kinds of word that cannot. Each changes the value.
_NOT_A_UNIT = re.compile(
    r"""(?xi)\b(
    (?-i:[bceiknxyz]) | ^(?-i:a) | (?-i:a)\W*$ | pi | infinity  # variables and constants
    | (zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|dozen|hundred|thousand
       |\w+illion|\w+teen|(twen|thir|for|fif|six|seven|eigh|nine)t(y|ie))(th)?s?  # numbers
    | half | halves | thirds? | (fif|eigh|nin|twelf)ths? | grand | lakhs? | crores?
    | plus | minus | negative | over | by | sqrt | root | power | factorial  # operations
    | mod(ulo)? | twice | thrice | (doubl|tripl)ed? | halved | reciprocal
    | times\W+(?!a\b|per|each|every)\w+
    | ^\w{3,}ed(?!\W+\w+s\b)  # 5 squared, but neither 5 shaded squares nor 5 cm squared
    | to | through | than | least | most | below | above | under  # ranges
    | (more|less|fewer)\W*$ | up(wards?)? | onwards?
    | not? | never | nor | but  # second thoughts
    | if | is | unless | except | maybe | perhaps | possibly | wrong | incorrect
    )\b"""
)
_SAME_UNIT = {"centimeter": "cm", "meter": "m", "kilometer": "km", "kilogram": "kg", "gram": "g"}
_SAME_UNIT |= {"feet": "ft", "foot": "ft", "inche": "in", "inch": "in", "minute": "min"}
_SAME_UNIT |= {"square": "2", "sq": "2", "cubic": "3", "usd": "dollar"}
_SAME_UNIT |= {"squared": "2", "cubed": "3", "hr": "hour", "h": "hour", "sec": "second"}
_NUMBER = re.compile(r"[0-9]*\.[0-9]*\\overline\{[0-9]+\}|[0-9]*\.[0-9]+|[0-9]+")
_TOKEN = re.compile(_NUMBER.pattern + r"|\\?[a-zA-Z]+|\\\S|\S")
# Text whose only commas group one number's thousands: 1,000 but neither (1,000) nor 1,000,5.
_THOUSANDS = re.compile(r"[^,(\[]*(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!\d)[^,]*")


def _tokenize(text: str) -> tuple[list[str], list[set[str]], str]:
    """An answer's tokens, units and choice letter."""
    currency = [{"dollar"}] if r"\$" in text else []
    text = " ".join(text.split())
    # Take a whole command at a time, so that \in is not found in \infty.
    text = re.sub(r"\\[a-zA-Z]+|\\.|[<>]=|\*\*|.", lambda m: _SYMBOLS.get(m[0], m[0]), text)
    for pattern, replacement in _RESPELL:
        text = re.sub(pattern, replacement, text)
    choice = ""
    if match := _CHOICE.match(text):  # (B) 12 is the letter B and the value 12
        choice = "".join(match.groups("")).upper()
        text = text[match.end() :].strip() or choice
    units, text = _split_units(text)
    text = _without_thousands(text.replace("~", " "))
    # Between inequalities "and" is an intersection, which a list is not.
    joiner = "or" if re.search("[<>≤≥]", text) else "or|and"
    tokens = []
    for item in re.split(rf",? *\b(?:{joiner})\b|[;,]", text):
        tokens += [*_item_tokens(item), ","]
    return tokens[:-1], units or currency, choice


def _without_thousands(text: str) -> str:
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) and r"\{" not in text else text


def _split_units(text: str) -> tuple[list[set[str]], str]:
    """Each item's unit (once, if all are alike), and the text without them."""
    units = []
    for match in reversed(list(_UNIT.finditer(text))):
        if not _NOT_A_UNIT.search(match["words"]):
            singulars = re.findall(r"([a-z]+?|\d+)s?\b", match[0].lower())
            words = {_SAME_UNIT.get(word, word) for word in singulars}
            units.append(words - {"a", "an", "per", "each"})
            text = text[: match.start()] + " " + text[match.end() :]
    are_alike = all(unit == units[0] for unit in units)
    return units[:1] if are_alike else units, text


def _item_tokens(item: str) -> list[str]:
    if re.fullmatch(r"[a-zA-Z ]+", item) and re.search(r"[a-z]{4}", item):  # a phrase
        item = item.lower()
    tokens = []
    for token in _TOKEN.findall(item):
        # ab and xy are products, but "no" must not equal "on".
        is_long_or_alone = len(token) > 3 or token == item.strip(" {}\\")
        is_word = is_long_or_alone and len(token) > 1 and re.search("[eiou]|.a|^[A-Z]", token)
        if "\\" + token in (*_FUNCTIONS, r"\sqrt", r"\pi"):
            tokens.append("\\" + token)
        elif token.isalpha():
            tokens += [token.lower()] if is_word else list(token)
        else:
            tokens.append(token)
    return tokens


# ---- Step 2: tokens to a Fraction, an mpmath number, a word or a group ----

_MAX_BITS = 40_000  # of one number
_MAX_WORK = 3_000_000  # in bits, over all of an answer's numbers
# The size of a variable at each point: every small remainder, and a few large values.
_SIZES = [*range(1, 21), 97, 360, 1001, 2024]
_MP = mpmath.MPContext()  # our own precision
_MP.dps = 300
_LOCK = threading.Lock()  # mpmath's caches are not thread-safe
_NOISE = _MP.mpf("1e-250")  # inexact numbers stay within 1e±100, so no term can hide below this
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_UNREADABLE = (ArithmeticError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class _Group(NamedTuple):
    kind: str  # a pair of brackets such as "(]", or "set", "named", "=", "<", "≤"
    items: list[Any]
    name: str = ""


def _inexact(value: Any) -> Any:
    """To 300 digits, refusing what rounding could make equal."""
    if isinstance(value, Fraction):
        if value.denominator > 10**200:
            raise OverflowError("so long a decimal could pass for an irrational number")
        value = _MP.mpf(value.numerator) / value.denominator
    if abs(value) and not 1e-100 < abs(value) < 1e100:  # abs() raises for words and groups
        raise OverflowError("too large or small to compare safely")
    return value


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a == b
    a, b = _inexact(a), _inexact(b)
    return bool(abs(a - b) <= _NOISE * abs(a))


def _arithmetic(sign: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Fraction) and isinstance(b, Fraction)):
        a, b = _inexact(a), _inexact(b)  # also raises for words and groups
    if sign in "+-" and _close(a, b if sign == "-" else -b):
        return Fraction(0)  # and not the rounding error that is left
    return _OPERATORS[sign](a, b)


def _bits(value: Any) -> int:
    is_exact = isinstance(value, Fraction)
    return value.numerator.bit_length() + value.denominator.bit_length() if is_exact else 2000


def _power(base: Any, exponent: Any) -> Any:
    denominator = exponent.denominator if isinstance(exponent, Fraction) else 0
    is_exact = denominator == 1 and isinstance(base, Fraction)
    growth = _bits(base) - 2 if is_exact else 1
    if growth * abs(exponent) > _MAX_BITS:
        raise OverflowError("power too large")
    if is_exact:
        return base**exponent
    base = _inexact(base)
    if denominator % 2 and not base.imag and base.real < 0:  # the cube root of -8 is -2
        return (-1) ** (exponent.numerator % 2) * (-base) ** _inexact(exponent)
    return base ** _inexact(exponent)


def _floor(value: Any) -> Fraction:
    if isinstance(value, Fraction):
        return Fraction(math.floor(value))
    nudged = value + _NOISE * abs(value)  # log_2(8) may come out as 2.999...
    return Fraction(int(_MP.floor(nudged)))


def _factorial(value: Any) -> Fraction:
    whole = _floor(value)
    if value != whole or whole > 3000:
        raise ValueError("factorial of a fraction, or too large")
    return Fraction(math.factorial(int(whole)))


_TRIGONOMETRY = ["sin", "cos", "tan", "csc", "sec", "cot"]
_FUNCTIONS = {rf"\{name}": getattr(_MP, name) for name in [*_TRIGONOMETRY, "exp", "ln", "log"]}
_FUNCTIONS |= {rf"\arc{name}": getattr(_MP, "a" + name) for name in _TRIGONOMETRY}
_CONSTANTS = {r"\pi": +_MP.pi, "e": +_MP.e, "i": _MP.j}
_CONSTANTS |= {r"\infty": "∞", r"\minusinfty": "-∞", "∅": _Group("set", [])}
_MARKS = {"%": Fraction(1, 100), "°": _MP.pi / 180, "": Fraction(1)}
_FENCES = {  # an opener's closer, and what the pair does
    "{": ("}", lambda x: x),
    "|": ("|", abs),
    r"\lfloor": (r"\rfloor", _floor),
    r"\lceil": (r"\rceil", lambda x: -_floor(-x)),
}

# These patterns read tokens joined by spaces.
_GREEK = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|nu|rho|sigma|tau|phi|varphi|psi|omega"
_LETTER = rf"(?:[a-zA-Z]|\\(?i:{_GREEK}|ell|hbar))"
_VARIABLE = re.compile(rf"{_LETTER}(?: _ (?:\{{[^{{}}]*\}}|\S+))?(?= |$)")  # x, a_1 or a_{n+1}
_NAME = re.compile(
    rf"(?:(?:{_VARIABLE.pattern}|(?:\\angle )?[A-Z](?: [A-Z])+|[a-z]{{4,}})"  # x, ∠ABC or maximum,
    r"(?: \( \w+(?: , \w+)* \))?"  # perhaps with arguments as in f(x),
    rf"|\( {_LETTER}(?: , {_LETTER})+ \))"  # or else (x, y),
    r"(?= [=∈≈] )"  # about to be given a value
)
_PLAIN_FRACTION = re.compile(r"\\frac \{ \d+ \} \{ \d+ \}")
# A number, a letter, an opening bracket, or a command that closes nothing.
_FACTOR_START = re.compile(r"[\w.({].*|\\(?!rfloor|rceil)[a-zA-Z]+")


class _Parser:
    """Recursive descent, loosest precedence first, computing as it reads."""

    def __init__(self, tokens: list[str], has_bars: bool, in_radians: bool) -> None:
        self.source = tokens
        self.work = 0
        self.has_bars = has_bars  # whether either answer has an |x|
        self.in_radians = in_radians  # whether π/6 counts as a plain number

    def value_at(self, point: int) -> Any:
        """The value at a point, or None if unreadable or undefined there."""
        self.tokens = [*self.source, ""]
        self.point = point
        self.seen: list[Fraction] = []  # the variables' values so far
        self.plain: dict[int, tuple[Any, float]] = {}  # by id, so arithmetic inherits nothing
        try:
            return self.listing("")
        except _UNREADABLE:
            return None

    def peek(self) -> str:
        return self.tokens[0]

    def take(self, *options: str) -> str:
        return self.tokens.pop(0) if self.peek() in options else ""

    def take_pattern(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(" ".join(self.tokens[:30]))
        found = match[0] if match else ""
        del self.tokens[: len(found.split())]
        return found

    def until(self, closer: str, value: Any) -> Any:
        """Pass a value on if its closing token comes next."""
        if self.tokens.pop(0) != closer:
            raise ValueError(f"expected {closer!r}")
        return value

    def spend(self, value: Any) -> Any:
        """Count each result, which bounds the work without a clock."""
        bits = _bits(value)
        self.work += 300 + bits + bits**2 // 10_000  # reducing a fraction takes quadratic time
        if self.work > _MAX_WORK or bits > _MAX_BITS:
            raise OverflowError("too much work")
        return value if isinstance(value, Fraction | str | _Group) else _inexact(value)

    def listing(self, closer: str) -> Any:
        """A list, set or union. An item with a ± is read once for each sign."""
        items: list[Any] = []
        while not items or self.take(",", "∪"):
            self.signs = ["+"]  # what the next ± stands for
            before = list(self.tokens)
            items.append(self.relation())
            if not self.signs:
                self.signs = ["-"]
                self.tokens = before
                items.append(self.relation())
        self.signs = ["+"]
        return self.until(closer, items[0] if len(items) == 1 else _Group("set", items))

    def relation(self) -> Any:
        if name := self.take_pattern(_NAME):
            self.take("=", "∈", "≈")
            return _Group("named", [self.variable(name), self.relation()], name)
        sides, signs = [self.side()], []
        while sign := self.take("=", "≠", "<", "≤", ">", "≥"):
            signs.append(sign)
            sides.append(self.side())
        if signs == ["≠"]:
            return _Group("≠", [abs(_arithmetic("-", *sides))])
        if set(signs) <= {"="}:  # 1/2 = 0.5 is one value, and x + y = 1 an equation
            if not all(_close(side, sides[-1]) for side in sides[:-1]):
                return _Group("=", sides)
            written = [self.plain.get(id(side), (side, math.inf)) for side in sides]
            return min(reversed(written), key=lambda pair: pair[1])[0]  # the best-written
        return self.inequality(sides, signs)

    def inequality(self, sides: list[Any], signs: list[str]) -> _Group:
        """A bound on a lone variable names an interval: x < 3 is -∞ < x < 3."""
        if set(signs) <= {">", "≥"}:
            sides = sides[::-1]
            signs = ["<" if sign == ">" else "≤" for sign in reversed(signs)]
        variables = set(map(id, self.seen))
        unknown = [id(side) in variables for side in sides]
        if unknown == [True, False]:
            sides, signs = ["-∞", *sides], ["<", *signs]
        elif unknown == [False, True]:
            sides, signs = [*sides, "∞"], [*signs, "<"]
        elif len(sides) == 2:
            return _Group(signs[0], [_arithmetic("-", *sides)])
        low, middle, high = sides
        opener = {"<": "(", "≤": "["}[signs[0]]
        closer = {"<": ")", "≤": "]"}[signs[1]]
        interval = _Group(opener + closer, [low, high])
        return _Group("named" if id(middle) in variables else "<", [middle, interval])

    def side(self) -> Any:
        """Of 1/3 ≈ 0.33 the exact form counts, if the two agree."""
        before = list(self.tokens)
        value = self.ratio()
        spelling = " ".join(before[: len(before) - len(self.tokens)])
        if self.in_radians:  # read 5π/6 as 5/6, and π/6 as 1/6
            spelling = re.sub(r"(?<=[\d}]) \\pi(?= [/}]|$)", "", spelling).replace(r"\pi", "1")
        if factor := _common_factor(spelling):
            self.plain[id(value)] = value, factor
        if self.take("≈"):
            sign = self.take("-")
            places = len(self.peek().partition(".")[2])
            rounded = -self.number(False) if sign else self.number(False)
            unit = _MARKS[self.take("%", "°")]
            error = _arithmetic("-", _arithmetic("/", value, unit), rounded)
            if abs(error) * 10**places >= 1:
                raise ValueError("a wrong approximation is a second answer")
        return value

    def plain_numbers(self, value: Any) -> list[tuple[Any, float]]:
        """The parts of a value that were written as plain numbers."""
        found = [self.plain[id(value)]] if id(value) in self.plain else []
        if isinstance(value, _Group) and value.kind != "=":  # x + 25 = 76 states no number
            for item in value.items:
                found += self.plain_numbers(item)
        return found

    def ratio(self) -> Any:
        parts = [self.sum()]
        has_minutes = re.fullmatch(r": [0-5]\d", " ".join(self.tokens[:2]))
        while self.take(":"):
            parts.append(self.sum())
        if len(parts) == 1:
            return parts[0]
        if len(parts) > 2:  # a date, 1:30:15 or 1:2:3
            return _Group("fields", parts)
        if has_minutes and parts[0] in range(25):  # 4:30 may be a time, and so is not 2:15
            return _Group("time", parts)
        return self.spend(_arithmetic("/", *parts))

    def sum(self) -> Any:
        value = self.product()
        while self.peek() in ("+", "-", "±"):  # the sign is read as part of the next term
            value = self.spend(_arithmetic("+", value, self.product()))
        return value

    def product(self, *stops: str) -> Any:
        value = self.factor()
        while self.peek() not in stops:
            sign = self.take("*", "/")
            opens_bars = self.peek() == "|" and self.tokens.count("|") % 2 == 0
            if not (sign or opens_bars or _FACTOR_START.fullmatch(self.peek())):
                break
            value = self.spend(_arithmetic(sign or "*", value, self.factor()))
        return value

    def factor(self) -> Any:
        if sign := self.take("+", "-", "±"):
            if sign == "±":
                sign = self.signs.pop()  # a second ± raises: are the two linked or not?
            return self.factor() if sign == "+" else -self.factor()
        value = self.atom(may_be_mixed=True)
        while (mark := self.peek()) in ("^", "!", "%", "°"):
            if self.take("^"):
                exponent = -self.atom() if self.take("-") else self.atom()
                value = _power(value, exponent)
            elif self.take("!"):
                value = _factorial(value)
            else:
                value = _arithmetic("*", value, _MARKS[self.take(mark)])
            if self.peek() == mark:
                raise ValueError("5!! is not (5!)!, and 2^3^2 is ambiguous")
            self.spend(value)
        return value

    def atom(self, may_be_mixed: bool = False) -> Any:
        self.spend(Fraction(0))  # reading has a price too
        if _NUMBER.fullmatch(self.peek()):
            return self.number(may_be_mixed)
        if self.peek() in _CONSTANTS:
            return _CONSTANTS[self.tokens.pop(0)]
        if name := self.take_pattern(_VARIABLE):
            # As a product, f(x + 1) would equal f(x) + f(1).
            is_call = name in ("f", "g") and self.peek() == "("
            return self.variable(f"{name}({self.atom()})" if is_call else name)
        token = self.tokens.pop(0)
        if token in _FUNCTIONS:
            return self.spend(self.function(token))
        if token in _FENCES:
            closer, apply = _FENCES[token]
            inside = self.until(closer, self.relation())
            return self.spend(apply(inside))
        if token in ("(", "["):
            items = [self.relation()]
            while self.take(","):
                items.append(self.relation())
            kind = token + (self.take("]") or self.until(")", ")"))
            return items[0] if len(items) == 1 and kind in ("()", "[]") else _Group(kind, items)
        if token == r"\{":
            return self.listing(r"\}")
        if token == r"\frac":
            return self.spend(_arithmetic("/", self.atom(), self.atom()))
        if token == r"\binom":
            n, k = self.atom(), self.atom()
            return self.spend(self.spend(_factorial(n)) / (_factorial(k) * _factorial(n - k)))
        if token == r"\sqrt":
            index = self.until("]", self.sum()) if self.take("[") else Fraction(2)
            return self.spend(_power(self.in_domain(self.atom()), 1 / index))
        if token.isalpha():
            return token
        raise ValueError(f"cannot read {token!r}")

    def number(self, may_be_mixed: bool) -> Fraction:
        digits, _, cycle = self.tokens.pop(0).rstrip("}").partition(r"\overline{")
        value = Fraction(digits + "0" if digits.endswith(".") else digits)
        if cycle:
            places = len(digits.partition(".")[2])
            value += Fraction(int(cycle), (10 ** len(cycle) - 1) * 10**places)
        if may_be_mixed and _NUMBER.fullmatch(self.peek()):
            raise ValueError("two numbers in a row are a hedge, not a product")
        ahead = " ".join(self.tokens[:7])
        if may_be_mixed and digits.isdigit() and _PLAIN_FRACTION.match(ahead):
            part = self.atom()
            return value + part if part < 1 else value * part  # 1½ is a sum
        return value

    def variable(self, name: str) -> Fraction:
        """A fixed value for a name. Counting letters are whole, so that ⌊(n+1)/2⌋ = ⌈n/2⌉."""
        value = Fraction(random.Random(name).sample(_SIZES, len(_SIZES))[self.point])
        rng = random.Random(f"{name} {self.point}")
        is_whole = name in ("d", "j", "k", "m", "n", "N")
        if self.point % 2 and (self.has_bars or not is_whole):
            value *= rng.choice([1, -1])  # negative values tell |x| from x
        if not is_whole:
            value *= Fraction(rng.randrange(1, 2**20, 2), 2**20)
        self.seen.append(value)
        return value

    def in_domain(self, value: Any) -> Any:
        if self.seen and value < 0:  # skip this point, or √(ab) would differ from √a √b
            raise ValueError("outside the real domain")
        return value

    def function(self, name: str) -> Any:
        base = +_MP.e
        if name == r"\log":  # with no base, only what holds in every base is accepted
            base = self.atom() if self.take("_") else abs(self.variable("base"))
        exponent = self.atom() if self.take("^") else Fraction(1)
        # With no bracket the argument runs to the next function or operator: sin 2x cos x.
        value = self.atom() if self.peek() in "({" else self.product(*_FUNCTIONS, "*", "/")
        value = self.spend(self.spend(_inexact(value)))  # twice: a function is the dearest step
        is_logarithm = name in (r"\ln", r"\log")
        if exponent < 0 or (abs(value) > 1e6 and not is_logarithm):  # is ln^-1 an inverse?
            raise ValueError("ambiguous or too large")
        result = _FUNCTIONS[name](self.in_domain(value) if is_logarithm else value)
        result /= _MP.ln(_inexact(base))
        if abs(result) < _NOISE and name != r"\exp":  # sin π is 0
            result = Fraction(0)
        return _power(result, exponent)


# ---- Step 3: compare values ----


def _kind(value: Any) -> str:
    default = "word" if isinstance(value, str) else "number"
    return getattr(value, "kind", default)


def _same(a: Any, b: Any) -> bool:
    order = {"named": 0, "set": 1, "time": 2}  # sorting halves the cases
    a, b = sorted([a, b], key=lambda value: order.get(_kind(value), 3))
    kinds = _kind(a), _kind(b)
    if set(kinds) <= {"named", "="} and set(map(_kind, a.items + b.items)) == {"number"}:
        left = _arithmetic("-", *a.items)  # terms may cross the equals sign
        right = _arithmetic("-", *b.items)
        return _close(left, right) or _close(left, -right)
    if kinds[0] == "named" != kinds[1]:  # x = 3 answers the same question as 3
        return _same(a.items[1], b)
    if kinds == ("set", "()") and set(map(_kind, a.items)) == {"named"}:
        names = [item.name for item in a.items]  # x = 1, y = 2 is (1, 2)
        return names == sorted(set(names)) and _same(_Group("()", a.items), b)
    if kinds == ("time", "number"):  # against a number, 3:16 is a ratio
        return _close(_arithmetic("/", *a.items), b)
    if kinds == ("number", "number"):
        return _close(a, b)
    if kinds[0] != kinds[1] or not isinstance(a, _Group) or len(a.items) != len(b.items):
        return a == b
    if a.kind != "set":
        return all(map(_same, a.items, b.items))
    unmatched = list(b.items)
    for item in a.items:
        partner = next((at for at, other in enumerate(unmatched) if _same(item, other)), None)
        if partner is None:
            return False
        del unmatched[partner]
    return True


_NUMERAL = re.compile(  # the ordinary ways to write one number, as tokens joined by spaces
    r"(?:[-+±] )?(?:"
    rf"(?:{_NUMBER.pattern})"  # 16 or 0.75,
    r"|[1-9](?:\.\d*)? \* 10 \^ (?:(?:- )?\d+|\{ (?:[-+] )?\d+ \})"  # 2.5 * 10^{-3},
    r"|\d+(?: : \d+){2,}"  # a date,
    r"|(\d+) [/:] ((?:- )?\d+)"  # 3/4 or 3:4,
    r"|(?:(\d+) )?\\frac \{ ((?:- )?\d+) \} \{ ((?:- )?\d+) \}"  # \frac{3}{4} or 1\frac12,
    r")(?: [%°])?"  # with any mark
)


def _common_factor(spelling: str) -> int | None:
    """1 for 3/4, 2 for 6/8, and None for 1 - 1/4, which is no plain number."""
    match = _NUMERAL.fullmatch(spelling)
    if not match:
        return None
    parts = [int(part.replace(" ", "")) for part in match.groups() if part]
    if len(parts) == 3 and not 0 < parts[1] < parts[2]:  # 2\frac{7}{2} is a product
        return None
    return math.gcd(*parts[-2:]) if parts else 1


def _is_stated(number: Any, gold_factor: float, stated: list[tuple[Any, float]]) -> bool:
    """A plain number in the gold must be plain in the answer, and as far cancelled."""
    return any(factor in (1, gold_factor) and _same(number, value) for value, factor in stated)


def _agree(our_tokens: list[str], their_tokens: list[str], worked_out: bool) -> bool:
    """Formulas must agree wherever both are defined: at six points or more."""
    has_bars = "|" in our_tokens + their_tokens
    ours = _Parser(our_tokens, has_bars, in_radians="°" in their_tokens)
    theirs = _Parser(their_tokens, has_bars, in_radians=False)
    agreed = 0
    for point in range(len(_SIZES)):
        answer, gold = ours.value_at(point), theirs.value_at(point)
        if answer is not None and gold is not None:
            stated = ours.plain_numbers(answer)
            wanted = theirs.plain_numbers(gold) if worked_out else []
            with contextlib.suppress(*_UNREADABLE):  # too large or small to compare
                if not _same(gold, answer) or not all(_is_stated(*part, stated) for part in wanted):
                    return False
                agreed += 1
        elif answer is not None or gold is not None:
            defined = theirs if answer is None else ours
            if "|" in defined.source:  # the bars of ln|x| are there to widen its domain
                return False
        if point == 0 and not ours.seen and not theirs.seen:
            return agreed == 1
    return agreed >= 6
