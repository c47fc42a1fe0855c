"""Expressions in Python's syntax, read into the graph. Nothing is ever evaluated as Python."""

import ast
import keyword
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from safeagent.model import graph as g
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import BUILT_IN, Term, compare, decide, divide, raise_to, remainder
from safeagent.model.graph import TRUE, Expr

MAX_LENGTH = 200_000
MAX_CALLS = 8_000
MAX_DECIMAL_EXPONENT = 2_000

_SYNTAX = {"if", "else", "and", "or", "not", "True", "False"}
_KEYWORDS = re.compile(rf"\b({'|'.join(sorted(set(keyword.kwlist) - _SYNTAX))})\b")
_ESCAPE = "__keyword_"  # Lets users name things `lambda` or `in`.
_TYPED = str.maketrans({"^": "**", "\N{MINUS SIGN}": "-", "≤": "<=", "≥": ">=", "≠": "!="})
_CONSTANTS = {"pi": g.PI, "π": g.PI, "true": g.TRUE, "false": g.FALSE}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.LtE: lambda a, b: compare("le", a, b),
    ast.Lt: lambda a, b: compare("lt", a, b),
    ast.GtE: lambda a, b: compare("le", b, a),
    ast.Gt: lambda a, b: compare("lt", b, a),
    ast.Eq: lambda a, b: g.all_of(compare("le", a, b), compare("le", b, a)),
    ast.NotEq: lambda a, b: g.any_of(compare("lt", b, a), compare("lt", a, b)),
}


def identifier(name: str) -> str:
    """A declared name, spelled as it will be inside expressions."""
    if not name.isidentifier() or name in _SYNTAX:
        raise ModelError(f"{name!r} cannot be a name. Use letters, digits and underscores, starting with a letter.")
    return unicodedata.normalize("NFKC", name)


def decimal(text: str) -> Fraction:
    """The exact value of a decimal numeral."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ModelError(f"{text[:40]} is not a decimal number.") from None
    if not number.is_finite() or len(text) > MAX_DECIMAL_EXPONENT or abs(number.adjusted()) > MAX_DECIMAL_EXPONENT:
        raise ModelError(f"{text[:40]} is beyond the limit of {MAX_DECIMAL_EXPONENT} digits.")
    return Fraction(*number.as_integer_ratio())


class _Source(NamedTuple):
    tree: ast.expr
    text: bytes


def _read(text: str) -> _Source:
    if len(text) > MAX_LENGTH:
        raise ModelError(f"an expression is longer than the limit of {MAX_LENGTH} characters. Name its parts.")
    line = _KEYWORDS.sub(rf"{_ESCAPE}\1", " ".join(re.sub(r"#.*|\\\s*\n", " ", text).translate(_TYPED).split()))
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Source(ast.parse(line, mode="eval").body, line.encode())
    except (SyntaxError, ValueError) as error:
        raise ModelError(
            f"cannot read {text[:80]!r} ({getattr(error, 'msg', error)}). Write it as in Python: 2 * x**2, a == b."
        ) from None
    except (RecursionError, MemoryError):
        raise ModelError("an expression is too long or too deeply nested. Name its parts under [define].") from None


class Scope:
    """The names of one formulation. Definitions are read on first use, so they may come in any order."""

    def __init__(self, names: Mapping[str, Expr], definitions: Mapping[str, str]) -> None:
        self.operators: dict[str, Callable[[Term], Term]] = {}  # rate and next, once there are dynamics.
        self._names = {name: Term(node) for name, node in names.items()}
        self._definitions: dict[str, tuple[tuple[str, ...], _Source]] = {}
        self._values: dict[tuple[str, tuple[Term, ...]], Term] = {}
        self._open: list[str] = []
        self._calls = 0
        for key, text in definitions.items():
            with located(f"define.{key}"):
                name, parameters = signature(key)
                if name in self._names or name in self._definitions:
                    raise ModelError(f"{name} is declared twice. Rename one of them.")
                self._definitions[name] = (parameters, _read(text))

    def number(self, text: str) -> Term:
        return _as_number(self.term(text))

    def predicate(self, text: str) -> Term:
        return _as_predicate(self.term(text))

    def term(self, text: str) -> Term:
        source = _read(text)
        try:
            return self._visit(source.tree, source.text, {})
        except RecursionError:
            self._open.clear()
            raise ModelError("expressions or definitions are nested too deeply (about 200 levels).") from None

    def plain_definitions(self) -> dict[str, Term]:
        """Every definition that takes no arguments."""
        names = [name for name, (parameters, _) in self._definitions.items() if not parameters]
        return {name: self._values.get((name, ())) or self.term(name) for name in names}

    def _lookup(self, name: str, args: tuple[Term, ...] | None, local: Mapping[str, Term]) -> Term:
        name = name.removeprefix(_ESCAPE)
        if args is None and (name in local or name in self._names):
            return local.get(name) or self._names[name]
        if name in self._definitions and (args is None or self._definitions[name][0] or name not in BUILT_IN):
            return self._expand(name, args or ())
        if args is None and name in _CONSTANTS:
            return Term(_CONSTANTS[name])
        if args is not None and (name in BUILT_IN or name in self.operators):
            count, function = BUILT_IN.get(name) or (1, self.operators[name])
            if len(args) != count and not (name in ("min", "max") and len(args) > 1):
                raise ModelError(f"{name} takes {count} argument{'s' * (count > 1)}, and was given {len(args)}.")
            result = function(*map(_as_number, args))
            return Term(result.value, g.all_of(*(arg.defined for arg in args), result.defined))
        if args is not None and name in ("rate", "next"):
            raise ModelError("rate(e) needs [flow] and next(e) needs [step], and the dynamics cannot use them.")
        known = [*self._definitions, *(BUILT_IN if args is not None else (*local, *self._names, "pi"))]
        raise ModelError(f"unknown {'name' if args is None else 'function'} {name}. {suggest(name, known)}")

    def _expand(self, name: str, args: tuple[Term, ...]) -> Term:
        if (known := self._values.get((name, args))) is not None:
            return known
        parameters, source = self._definitions[name]
        if len(args) != len(parameters):
            raise ModelError(f"{name} takes {len(parameters)} arguments, and was given {len(args)}.")
        if name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise ModelError(f"circular definition: {cycle}. Define one of them without the others.")
        self._calls += bool(args)
        if self._calls > MAX_CALLS:
            raise ModelError(f"definitions are called with more than {MAX_CALLS} different arguments.")
        self._open.append(name)
        try:
            value = self._visit(source.tree, source.text, dict(zip(parameters, args, strict=True)))
        except ModelError as error:
            raise error if str(error).startswith("in define.") else ModelError(f"in define.{name}: {error}") from None
        finally:
            del self._open[-1:]
        self._values[name, args] = value
        return value

    def _visit(self, node: ast.expr, text: bytes, local: Mapping[str, Term]) -> Term:
        def visit(child: ast.expr) -> Term:
            return self._visit(child, text, local)

        if isinstance(node, ast.Name):
            return self._lookup(node.id, None, local)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            if isinstance(node.value, bool):
                return Term(g.TRUE if node.value else g.FALSE)
            return Term(g.const(decimal(text[node.col_offset : node.end_col_offset].decode())))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            parts = []  # A long sum is a deep tree, so walk down it without recursion.
            while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                parts.append((1 if isinstance(node.op, ast.Add) else -1, node.right))
                node = node.left
            weighed = [_weighed(sign, part, text) for sign, part in [*parts, (1, node)]]
            terms = [(weight, _as_number(visit(part))) for weight, part in weighed]
            return Term(g.total((weight, t.value) for weight, t in terms), g.all_of(*(t.defined for _, t in terms)))
        if isinstance(node, ast.BinOp) and type(node.op) in _BINARY:
            left, right = _as_number(visit(node.left)), _as_number(visit(node.right))
            result = _BINARY[type(node.op)](left.value, right.value)
            if left.defined is TRUE and right.defined is TRUE:
                return result
            return Term(result.value, g.all_of(left.defined, right.defined, result.defined))
        if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Invert):
            if isinstance(node.op, ast.Not):
                inner = _as_predicate(visit(node.operand))
                return Term(g.negate(inner.value), inner.defined)
            inner = _as_number(visit(node.operand))
            return Term(-inner.value, inner.defined) if isinstance(node.op, ast.USub) else inner
        if isinstance(node, ast.Compare) and all(type(op) in _COMPARISONS for op in node.ops):
            sides = [_as_number(visit(side)) for side in (node.left, *node.comparators)]
            links = [
                Term(decide(_COMPARISONS[type(op)](a.value, b.value)), g.all_of(a.defined, b.defined))
                for op, a, b in zip(node.ops, sides, sides[1:], strict=False)
            ]
            return reduce(_both, links)
        if isinstance(node, ast.BoolOp):
            return reduce(
                _both if isinstance(node.op, ast.And) else _either, map(_as_predicate, map(visit, node.values))
            )
        if isinstance(node, ast.IfExp):
            test, a, b = _as_predicate(visit(node.test)), visit(node.body), visit(node.orelse)
            if (a.value.op in g.PREDICATES) != (b.value.op in g.PREDICATES):
                a, b = _as_number(a), _as_number(b)
            defined = g.all_of(test.defined, g.implies(test.value, a.defined), g.any_of(test.value, b.defined))
            return Term(g.ite(test.value, a.value, b.value), defined)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            return self._lookup(node.func.id, tuple(map(visit, node.args)), local)
        found = text[node.col_offset : node.end_col_offset].decode().replace(_ESCAPE, "")
        raise ModelError(
            f"{found[:80]!r} is not allowed. Use numbers, names, + - * / % **, comparisons, and, or, not, "
            f"`a if c else b`, and functions such as sin(x) with no prefix."
        )


def signature(key: str) -> tuple[str, tuple[str, ...]]:
    """The name and the parameters in a key such as "toward(w)"."""
    name, _, rest = key.partition("(")
    listed = rest.strip().removesuffix(")")
    parameters = tuple(identifier(part.strip()) for part in listed.split(",")) if listed.strip() else ()
    if len(set(parameters)) < len(parameters):
        raise ModelError("two arguments have the same name.")
    return identifier(name.strip()), parameters


_BINARY: dict[type, Callable[[Expr, Expr], Term]] = {
    ast.Mult: lambda a, b: Term(g.multiply(a, b)),
    ast.Div: divide,
    ast.Pow: raise_to,
    ast.Mod: remainder,
    ast.FloorDiv: lambda a, b: Term(g.call("floor", a / b), divide(a, b).defined),
}


def _weighed(sign: int, node: ast.expr, text: bytes) -> tuple[int | Fraction, ast.expr]:
    """A term of a sum, with any leading number taken as its weight. This reads a network three times as fast."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        number = node.left
        if isinstance(number, ast.Constant) and type(number.value) in (int, float):
            weight = decimal(text[number.col_offset : number.end_col_offset].decode())
            return weight if sign > 0 else -weight, node.right
    return sign, node


def _as_number(term: Term) -> Term:
    """As in Python, a condition counts as 1 or 0."""
    return Term(g.ite(term.value, g.ONE, g.ZERO), term.defined) if term.value.op in g.PREDICATES else term


def _as_predicate(term: Term) -> Term:
    if term.value.op not in g.PREDICATES:
        raise ModelError("found a number where a condition is needed. Compare it with something, as in x <= 1.")
    return term


def _both(a: Term, b: Term) -> Term:
    return Term(g.all_of(a.value, b.value), g.all_of(a.defined, g.implies(a.value, b.defined)))


def _either(a: Term, b: Term) -> Term:
    return Term(g.any_of(a.value, b.value), g.all_of(a.defined, g.any_of(a.value, b.defined)))
