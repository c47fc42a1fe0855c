"""Expressions in Python's syntax, read into the graph. Nothing is ever evaluated as Python."""

import ast
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from itertools import pairwise

from safeagent.model import graph as g
from safeagent.model import syntax
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import BUILT_IN, Term, compare, decide, divide, raise_to, remainder
from safeagent.model.graph import TRUE, Expr
from safeagent.model.syntax import decimal
from safeagent.model.syntax import identifier as identifier

# Calls of definitions, rate() and next() can make a short text stand for an endless graph, so they are charged:
# _NODE for each operation, and 1 for each of its arguments. A longer text may spend more.
MAX_WORK = 200_000
_WORK_PER_CHARACTER = 6
_NODE = 4
_MAX_OPEN = 24  # Definitions on Python's stack at once.

_PLAIN = {"0": Term(g.ZERO), "1": Term(g.ONE)}  # What most keys default to.
_CONSTANTS = {"pi": g.PI, "π": g.PI, "true": g.TRUE, "false": g.FALSE}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.LtE: lambda a, b: compare("le", a, b),
    ast.Lt: lambda a, b: compare("lt", a, b),
    ast.GtE: lambda a, b: compare("le", b, a),
    ast.Gt: lambda a, b: compare("lt", b, a),
    ast.Eq: lambda a, b: g.all_of(compare("le", a, b), compare("le", b, a)),
    ast.NotEq: lambda a, b: g.any_of(compare("lt", b, a), compare("lt", a, b)),
}

_FOREIGN = {
    "e": "Write exp(1).",
    "t": "The time since the start is `time`.",
    "inf": "inf may only be a bound of a range.",
    "ln": "Write log.",
    "pow": "Write a ** b.",
    "sat": "Write clip(x, low, high).",
    "where": "Write `a if c else b`.",
    "sinh": "Write it with exp.",
    "cosh": "Write it with exp.",
    "log10": "Write log(x) / log(10).",
}

Call = tuple[str, tuple[Term, ...]]


class _Postponed(Exception):
    """A call at the end of a long chain of definitions. It is made first, and the chain is then tried again."""


class Scope:
    """The names of one formulation. Definitions are read on first use, so they may come in any order."""

    def __init__(
        self, names: Mapping[str, Expr], definitions: Mapping[str, str], usual: Mapping[str, Expr] | None = None
    ) -> None:
        """`usual` holds names that, like pi, have their meaning only if the user has given them no other."""
        self._constants = _CONSTANTS | dict(usual or {})
        self.operators: dict[str, Callable[[Term], Term]] = {}  # rate and next, once there are dynamics.
        self._names = {name: Term(node) for name, node in names.items()}
        self._definitions: dict[str, tuple[tuple[str, ...], str]] = {}
        self._bodies: dict[str, syntax.Tree | syntax.Row] = {}
        self._values: dict[Call, Term] = {}
        self._units: dict[tuple[tuple[str, Term], ...], dict[str, Term]] = {}  # What the rows of a layer share.
        self._open: list[str] = []
        self._work_left = MAX_WORK + _WORK_PER_CHARACTER * sum(map(len, definitions.values()))
        for key, text in definitions.items():
            with located(f"define.{key}"):
                name, parameters = syntax.signature(key)
                if name in self._names or name in self._definitions:
                    raise ModelError(f"{name} is declared twice. Rename one of them.")
                self._definitions[name] = (parameters, text)

    def number(self, text: str) -> Term:
        return _as_number(self.term(text))

    def predicate(self, text: str) -> Term:
        return _as_predicate(self.term(text))

    def term(self, text: str) -> Term:
        if text in _PLAIN:
            return _PLAIN[text]
        source = syntax.read(text)
        self._work_left += _WORK_PER_CHARACTER * len(text)
        waiting: list[Call] = []
        while True:
            try:
                if not waiting:
                    return self._evaluate(source, {})
                self._expand(*waiting[-1])
                waiting.pop()
            except _Postponed as postponed:
                if (call := postponed.args[0]) in waiting:
                    raise ModelError(f"circular definition: {call[0]} needs itself, through many others.") from None
                waiting.append(call)
            except RecursionError:
                self._open.clear()
                raise ModelError("an expression is nested too deeply. Name its parts under [define].") from None

    def plain_definitions(self) -> dict[str, Term]:
        """Every definition that takes no arguments. The others must at least be well formed."""
        found = {}
        for name, (parameters, text) in self._definitions.items():
            if not parameters:
                found[name] = self._values.get((name, ())) or self.term(name)
            elif name not in self._bodies:
                with located(f"define.{name}"):
                    syntax.read(text)
        return found

    def _charge(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise ModelError(
                "with every call written out, this is beyond the limit of size. "
                "Nest definitions with arguments, rate() and next() less deeply."
            )

    def _lookup(self, name: str, args: tuple[Term, ...] | None, local: Mapping[str, Term]) -> Term:
        name = name.removeprefix(syntax.ESCAPE)
        if args is None and (name in local or name in self._names):
            return local.get(name) or self._names[name]
        if name in self._definitions and (args is None or self._definitions[name][0] or name not in BUILT_IN):
            return self._expand(name, args or ())
        if args is None and name in self._constants:
            return Term(self._constants[name])
        if args is not None and (name in BUILT_IN or name in self.operators):
            count, function = BUILT_IN.get(name) or (1, self.operators[name])
            if len(args) != count and not (name in ("min", "max") and len(args) > 1):
                raise _miscounted(name, count, args)
            if name in self.operators:
                if (known := self._values.get((name, args))) is not None:
                    return known
                self._charge(_size(*args[0]))
            result = function(*map(_as_number, args))
            result = Term(result.value, g.all_of(*(arg.defined for arg in args), result.defined))
            if name in self.operators:
                self._values[name, args] = result
            return result
        raise self._unknown(name, args is not None, local)

    def _unknown(self, name: str, called: bool, local: Mapping[str, Term]) -> ModelError:
        if called and name in ("rate", "next"):
            return ModelError("rate(e) needs [flow] and next(e) needs [step], and the dynamics cannot use them.")
        if called and (name in local or name in self._names or name in self._constants):
            return ModelError(f"{name} is not a function. Write {name} alone, or {name} * (...) for a product.")
        if name in BUILT_IN:
            return ModelError(f"{name} is a function. Write {name}(...).")
        known = [*self._definitions, *(BUILT_IN if called else (*local, *self._names, "pi"))]
        advice = _FOREIGN.get(name) or suggest(name, known)
        return ModelError(f"unknown {'function' if called else 'name'} {name:.80}. {advice}")

    def _expand(self, name: str, args: tuple[Term, ...]) -> Term:
        if (known := self._values.get((name, args))) is not None:
            return known
        parameters, text = self._definitions[name]
        if len(args) != len(parameters):
            raise _miscounted(name, len(parameters), args)
        if name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise ModelError(f"circular definition: {cycle}. Define one of them without the others.")
        if len(self._open) >= _MAX_OPEN:
            raise _Postponed((name, args))
        self._open.append(name)
        try:
            body = self._bodies.get(name) or syntax.read(text)
            if parameters:
                self._bodies[name] = body
            value = self._evaluate(body, dict(zip(parameters, args, strict=True)))
        except ModelError as error:
            raise error if str(error).startswith("in define.") else ModelError(f"in define.{name}: {error}") from None
        finally:
            del self._open[-1:]
        self._values[name, args] = value
        return value

    def _evaluate(self, source: syntax.Tree | syntax.Row, local: Mapping[str, Term]) -> Term:
        if isinstance(source, syntax.Tree):
            return self._visit(source.root, source.text, local)
        if source.function is None and len(source.terms) == 1 and not source.terms[0][1]:
            return Term(g.const(source.terms[0][0]))
        units = self._units.setdefault(tuple(local.items()), {"": Term(g.ONE)})
        for _, unit in source.terms:
            if unit not in units:
                name, *inner = re.findall(r"\w+", unit)
                args = tuple(self._lookup(arg, None, local) for arg in inner)
                units[unit] = _as_number(self._lookup(name, args or None, local))
        terms = [(weight, units[unit]) for weight, unit in source.terms]
        if local:
            self._charge(sum(1 + len(t.value.args) if t.value.op == "sum" else 1 for _, t in terms) + 4 * _NODE)
        value = g.total([(weight, t.value) for weight, t in terms])
        row = Term(value, g.all_of(*(t.defined for _, t in terms if t.defined is not TRUE)))
        return row if source.function is None else self._lookup(source.function, (row,), local)

    def _visit(self, node: ast.expr, text: bytes, local: Mapping[str, Term]) -> Term:
        def visit(child: ast.expr) -> Term:
            value, defined = term = self._visit(child, text, local)
            if local:  # A constant such as sqrt(2) may be evaluated in full, to see where it is defined.
                self._charge(_size(value) if value.constant else _NODE + len(value.args) + len(defined.args))
            return term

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
            tests, both = [_as_predicate(visit(test)) for test in node.values], isinstance(node.op, ast.And)
            if all(test.defined is TRUE for test in tests):
                return Term((g.all_of if both else g.any_of)(*(test.value for test in tests)))
            return reduce(_both if both else _either, tests)
        if isinstance(node, ast.IfExp):
            test, a, b = _as_predicate(visit(node.test)), visit(node.body), visit(node.orelse)
            if (a.value.op in g.PREDICATES) != (b.value.op in g.PREDICATES):
                a, b = _as_number(a), _as_number(b)
            defined = g.all_of(test.defined, g.implies(test.value, a.defined), g.any_of(test.value, b.defined))
            return Term(g.ite(test.value, a.value, b.value), defined)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            if node.func.id in ("min", "max"):
                _refuse_decimal_comma(node.args, text)
            return self._lookup(node.func.id, tuple(map(visit, node.args)), local)
        found = text[node.col_offset : node.end_col_offset].decode().replace(syntax.ESCAPE, "")[:80]
        raise ModelError(f"{found!r} is not allowed. {syntax.advice(found)}")


def _size(*roots: Expr) -> int:
    return sum(_NODE + len(node.args) for node in g.order(roots))


def _miscounted(name: str, count: int, args: tuple[Term, ...]) -> ModelError:
    product = "" if count else f" For a product, write {name} * (...)."
    return ModelError(f"{name} takes {count} argument{'s' * (count != 1)}, and was given {len(args)}.{product}")


_BINARY: dict[type, Callable[[Expr, Expr], Term]] = {
    ast.Mult: lambda a, b: Term(g.multiply(a, b)),
    ast.Div: divide,
    ast.Pow: raise_to,
    ast.Mod: remainder,
    ast.FloorDiv: lambda a, b: Term(g.call("floor", a / b), divide(a, b).defined),
}


def _weighed(sign: int, node: ast.expr, text: bytes) -> tuple[int | Fraction, ast.expr]:
    """A term of a sum, with any leading number taken as its weight. That saves two nodes."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        number = node.left
        if isinstance(number, ast.Constant) and type(number.value) in (int, float):
            weight = decimal(text[number.col_offset : number.end_col_offset].decode())
            return weight if sign > 0 else -weight, node.right
    return sign, node


def _refuse_decimal_comma(args: list[ast.expr], text: bytes) -> None:
    """max(x, 0,5) is valid Python, and is not what its writer means."""
    for left, right in pairwise(args) if len(args) > 2 else ():
        if re.fullmatch(rb"-?\d+,\d+", found := text[left.col_offset : right.end_col_offset]):
            raise ModelError(f"{found.decode()} is two arguments. For one, write a point; for two, add a space.")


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
