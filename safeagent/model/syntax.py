"""The text of an expression as a tree, and advice on what people type in its place."""

import ast
import keyword
import re
import threading
import unicodedata
import warnings
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import NamedTuple

from safeagent.model.errors import ModelError

MAX_LENGTH = 200_000
MAX_DIGITS = 2_000
ESCAPE = "__keyword_"  # Lets users name things `lambda` or `in`.

_parsing = threading.Lock()  # The filters of warnings belong to the whole process.
_SYNTAX = ("if", "else", "and", "or", "not", "True", "False")
_KEYWORDS = re.compile(rf"\b({'|'.join(sorted(set(keyword.kwlist) - set(_SYNTAX)))})\b")
_FOR = re.compile(rf"\b{ESCAPE}for\b(?! (?:if|else|and|or)\b)([ (][\w, ()]{{1,200}}?)\b{ESCAPE}in\b")
_COMMENT = re.compile(r"#[^\r\n]*|\\[ \t\r]*\n")
_SIGNS = {"-": "\N{MINUS SIGN}\N{EN DASH}", "*": "×·⋅∗", "/": "÷", "<=": "≤⩽", ">=": "≥⩾", "!=": "≠"}
_PRINTED = str.maketrans({printed: typed for typed, forms in _SIGNS.items() for printed in forms})
_DIGITS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_SUPERSCRIPT = re.compile(r"⁻?[⁰¹²³⁴-⁹]++(?! ?\*\*)")  # x²**3 stays an error: Python would group it from the right.

_NAME = rf"(?!(?:{'|'.join(_SYNTAX)})\b)[A-Za-z_]\w*+"
_NUMBER = r"(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?"
_PRODUCT = rf"({_NUMBER})(?: ?\* ?({_NAME}(?:\({_NAME}(?:, ?{_NAME})*\))?))?"
_SUM = rf"-?{_PRODUCT}(?: ?[+-] ?-?{_PRODUCT})*"  # With *+ on a group, early releases of Python 3.11 accept "1+2-".
_ROW = re.compile(rf"(?:(?P<function>{_NAME})\()?(?P<sum>{_SUM})(?(function)\))", re.ASCII)
_ROW_TERM = re.compile(rf"([ +-]*){_PRODUCT}", re.ASCII)

_ADVICE = {
    r"&|∧|\bAND\b": "Write `and` between conditions.",
    r"\bin ?[\[(]|∈": "Write an interval as 0 <= x <= 1.",
    r"√": "Write sqrt(x).",
    r"‖|(?:^|[-+*/(<>=] ?)\|\|": "Write norm(x).",
    r"\w['′] ?[*@]": "Write a transpose as A.T, and a product of matrices with @.",
    r"\.dot\(": "Write a @ b.",
    r"\|\||∨|\bOR\b|\) ?\| ?\(": "Write `or` between conditions.",
    r"\|": "Write abs(x) for a size, and `or` between conditions.",
    r"=[<>]|<>|~=": "Write <=, >= or !=.",
    r"(?<![<>=!])=(?!=)": "Compare with ==. To name something, give it a line of its own under [define].",
    r"!(?!=)|~|¬": "Write `not` before a condition.",
    r"\?|^if\b|\bthen\b": "Write a choice as `a if c else b`.",
    r"\b(?:np|numpy|math|sp|sympy|torch|jnp)\.\w": "Write sin(x), pi and [1, 2], with no prefix.",
    r"[\"'“”‘’′]": "Put one pair of straight quotes around it and none inside. A derivative is rate(x).",
    r"\[[^\]]*(?:;|[\d.] +[\d.])": "Write an array with commas, and a matrix as a list of rows: [[1, 2], [3, 4]].",
    r"^\*": "Lists are never joined. Write out each element: [a[0], a[1], b].",
    r"[{}]": "Use round brackets to group, and square ones for an array.",
    r"\d ?°": "Angles are in radians: write 30 * pi / 180.",
    r"\d ?%(?! ?[\w(])": "Write 5% as 0.05.",
    r"(?<![\w.])\d++,\d": "Write decimals with a point: 0.5.",
    r"(?<![\w.])[\d.]++(?:[eE][+-]?\d++)?+ ?(?!(?:if|else|and|or)\b)[\w(]|\) ?\(": (
        "Write each product with *, as in 2 * x, and numbers with no units or spaces."
    ),
    r"^\(.*,.*\)$": "Write an array in square brackets: [a, b].",
    r"[<>][^(]*[,;].*[<>]": "Write `and` or `or` between conditions.",
    r"^$": "It is empty.",
}
ANY_EXPRESSION = (
    "Use numbers, names, lists, + - * / % ** @ .T, comparisons, and, or, not, `a if c else b`, and calls like sin(x)."
)


class Tree(NamedTuple):
    """An expression as Python parses it. Its nodes' offsets are into `text`."""

    root: ast.expr
    text: bytes


class Row(NamedTuple):
    """function(sum of weight * unit), as a neuron is written. A unit is a name, a call of names, or "" for 1.

    It means what its Tree would, and is read several times as fast, at any length.
    """

    function: str | None
    terms: list[tuple[Fraction, str]]


def identifier(name: str) -> str:
    """A declared name, spelled as it will be inside expressions."""
    normal = unicodedata.normalize("NFKC", name)
    if not name.isidentifier() or normal in _SYNTAX or "·" in normal or normal.startswith(ESCAPE):
        raise ModelError(f"{name!r:.80} cannot be a name. Use letters, digits and underscores, starting with a letter.")
    return normal


def spelling(key: str) -> str:
    """A key such as "φ", "p[0]" or "f(a, b)", in the one form that all ways to type it share."""
    words = re.split(r"([][(),:])", key)
    return "".join(unicodedata.normalize("NFKC", w) if w.isidentifier() else w for w in map(str.strip, words))


def signature(key: str) -> tuple[str, tuple[str, ...]]:
    """The name and the parameters in a key such as "toward(w)"."""
    name, _, rest = key.partition("(")
    listed = rest.strip().removesuffix(")")
    parameters = tuple(identifier(part.strip()) for part in listed.split(",")) if listed.strip() else ()
    if len(set(parameters)) < len(parameters):
        raise ModelError("two arguments have the same name.")
    return identifier(name.strip()), parameters


def decimal(text: str) -> Fraction:
    """The exact value of a decimal numeral."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ModelError(f"{text[:40]} is not a decimal number, or has too long an exponent.") from None
    if len(text) > MAX_DIGITS or abs(number.adjusted()) > MAX_DIGITS:
        raise ModelError(f"{text[:40]} is beyond the limit of {MAX_DIGITS} digits.")
    return Fraction(*number.as_integer_ratio())


def read(text: str) -> Tree | Row:
    line = " ".join((_COMMENT.sub(" ", text) if "#" in text or "\\" in text else text).replace("^", "**").split())
    if not line.isascii():
        line = _SUPERSCRIPT.sub(lambda raised: f"**({raised[0].translate(_DIGITS)})", line.translate(_PRINTED))
    if row := _ROW.fullmatch(line):
        terms = _ROW_TERM.findall(row["sum"])
        return Row(row["function"], [(decimal("-" * (sign.count("-") % 2) + n), unit) for sign, n, unit in terms])
    if len(line) > MAX_LENGTH:
        raise ModelError(f"an expression is longer than the limit of {MAX_LENGTH} characters. Name its parts.")
    escaped = _FOR.sub(r"for\1in", _KEYWORDS.sub(rf"{ESCAPE}\1", line))
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            return Tree(ast.parse(escaped, mode="eval").body, escaped.encode())
    except (SyntaxError, ValueError) as error:
        cause, place = getattr(error, "msg", str(error)).partition("; ")[0], getattr(error, "offset", None) or 0
        shown = escaped[max(0, place - 60) :][:100].replace(ESCAPE, "")
        raise ModelError(f"cannot read {shown!r} ({cause[:100]}). {advice(shown)}") from None
    except (RecursionError, MemoryError):
        raise ModelError("an expression is too long or too deeply nested. Name its parts under [define].") from None


def arguments(text: str) -> list[str]:
    """The expressions in "a, f(b, c), d"."""
    tree = read(f"(\n{text}\n)")
    assert isinstance(tree, Tree)  # A row does not begin with a bracket.
    parts = tree.root.elts if isinstance(tree.root, ast.Tuple) else [tree.root]
    return [tree.text[part.col_offset : part.end_col_offset].decode().replace(ESCAPE, "") for part in parts]


def advice(text: str) -> str:
    """What to write instead of `text`, which is not an expression."""
    return next((sentence for pattern, sentence in _ADVICE.items() if re.search(pattern, text)), ANY_EXPRESSION)
