"""The expressions of a kernel. Each operation is bracketed as Python groups it, so none is reordered."""

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

from numba.core.dispatcher import Dispatcher

from safeagent.compiling import lanes
from safeagent.numeric.compile import call
from safeagent.shield.c_kernels import primitives as p
from safeagent.shield.c_kernels.kinds import (
    LANES,
    MASK,
    NOTHING,
    REAL,
    TRUTH,
    WHOLE,
    Fields,
    Kind,
    Known,
    Term,
    identifier,
    number,
    tuple_of,
    unify,
)


class Expressions:
    """Those of one function, whose `variables` are its local names. `callee` prints a kernel for some arguments."""

    def __init__(
        self, scope: dict[str, Any], primitives: p.Primitives, callee: Callable[[Dispatcher, list[Term]], Term]
    ) -> None:
        self.scope, self.primitives, self.callee = scope, primitives, callee
        self.variables: dict[str, Kind] = {}

    def _outside(self, node: ast.expr) -> Any:
        """The value of an expression that reads only the kernel's module. It is source of ours, and never a user's."""
        return eval(compile(ast.Expression(node), "<kernel>", "eval"), self.scope)

    def _is_constant(self, node: ast.expr) -> bool:
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and part.id in self.variables:
                return False
        calls = [self._outside(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)]
        return not isinstance(node, ast.Tuple) and all(function.__module__ == "math" for function in calls)

    def term(self, node: ast.expr) -> Term:
        if self._is_constant(node):
            return Term("", Known(value)) if isinstance(value := self._outside(node), tuple) else number(value)
        match node:
            case ast.Name(name):
                return Term(identifier(name), self.variables[name])
            case ast.Attribute(value, name):
                return self.field(self.term(value), name)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Tuple(elements):
                parts = tuple(map(self.term, elements))
                return self._struct(tuple_of(tuple(part.kind for part in parts)), parts)
            case ast.BinOp(left, operator, right):
                return self.binary(self.term(left), operator, self.term(right))
            case ast.UnaryOp(operator, operand):
                return self._unary(operator, self.term(operand))
            case ast.Compare(left, operators, others):
                terms = [self.term(side) for side in (left, *others)]
                tests = list(map(self.binary, terms, operators, terms[1:]))
                return Term(f"({' && '.join(test.code for test in tests)})", TRUTH) if tests[1:] else tests[0]
            case ast.BoolOp(operator, values):
                sign = " && " if isinstance(operator, ast.And) else " || "
                return Term(f"({sign.join(self.term(value).code for value in values)})", TRUTH)
            case ast.IfExp(test, body, orelse):
                then, otherwise = self.term(body), self.term(orelse)
                kind = unify(then.kind, otherwise.kind)
                return Term(f"({self.term(test).code} ? {self.cast(then, kind)} : {self.cast(otherwise, kind)})", kind)
            case ast.Call(ast.Attribute(value, "view")):
                return self.primitives.as_real(self.term(value))
            case ast.Call(function, arguments, []):
                return self._call(self._outside(function), [self.term(argument) for argument in arguments])
        raise NotImplementedError(f"no C for {ast.unparse(node)}")

    def cast(self, term: Term, kind: Kind) -> str:
        """To a kind that holds it."""
        if term.kind == kind:
            return term.code
        if isinstance(kind, Fields) and term.parts:
            return self._struct(kind, term.parts).code
        if not isinstance(kind, str):
            raise NotImplementedError(f"no conversion from {term.kind} to {kind}")
        return self.primitives.spread(term).code if kind == LANES else f"({kind}){term.code}"

    def _struct(self, kind: Fields, parts: tuple[Term, ...]) -> Term:
        members = ", ".join(map(self.cast, parts, kind.kinds))
        return Term(f"({self.primitives.types.stored(kind)}){{{members}}}", kind, parts)

    def field(self, term: Term, name: str) -> Term:
        assert isinstance(term.kind, Fields)
        kind = term.kind.kinds[term.kind.names.index(name)]
        code = f"{term.code}{'->' if term.kind.by_address else '.'}{identifier(name)}"
        return Term(f"(&{code})" if isinstance(kind, Fields) and kind.by_address else code, kind)

    def _subscript(self, node: ast.Subscript) -> Term:
        if isinstance(node.value, ast.Attribute) and node.value.attr == "shape":
            return Term(f"{self.term(node.value.value).code}.shape[{self._outside(node.slice)}]", WHOLE)
        whole = self.term(node.value)
        if isinstance(whole.kind, Fields):
            return self.field(whole, whole.kind.names[self._outside(node.slice)])
        if isinstance(part := node.slice, ast.Slice) and part.step is None:
            first = self.term(part.lower) if part.lower else number(0)
            last = self.term(part.upper) if part.upper else Term(f"{whole.code}.shape[0]", WHOLE)
            return self.primitives.slice(whole, first, last)
        return reduce(
            self.primitives.index, map(self.term, part.elts if isinstance(part, ast.Tuple) else [part]), whole
        )

    def binary(self, a: Term, operator: ast.AST, b: Term) -> Term:
        which: Any = type(operator)
        if which in p.FLOORED and a.kind == b.kind == WHOLE:
            return self.primitives.apply(which.__name__, WHOLE, [a, b], f"return {p.FLOORED[which]};")
        sign = (p.ARITHMETIC | p.COMPARISONS | p.BITWISE)[which]
        if {a.kind, b.kind} & {LANES, MASK}:
            return self.primitives.elementwise(
                which.__name__, f"a {sign} b", [a, b], REAL if which in p.ARITHMETIC else TRUTH
            )
        kind = unify(a.kind, b.kind)
        if which in p.ARITHMETIC:
            kind = unify(kind, REAL if sign == "/" else WHOLE)
        left = f"({kind}){a.code}" if sign in ("/", "<<") and (a.kind != kind or a.code.isdigit()) else a.code
        return Term(f"({left} {sign} {b.code})", TRUTH if which in p.COMPARISONS else kind)

    def _unary(self, operator: ast.unaryop, x: Term) -> Term:
        if isinstance(operator, ast.Not):
            return Term(f"(!{x.code})", TRUTH)
        signs: dict[tuple[type, Kind], str] = {(ast.USub, REAL): "-", (ast.USub, WHOLE): "-", (ast.Invert, WHOLE): "~"}
        return Term(f"({signs[type(operator), x.kind]}{x.code})", x.kind)

    def _call(self, function: Any, arguments: list[Term]) -> Term:
        if isinstance(function, Dispatcher):
            return self.callee(function, arguments)
        if hasattr(function, "_fields"):
            kind = Fields(function.__name__, function._fields, tuple(term.kind for term in arguments), False)
            return self._struct(kind, tuple(arguments))
        if function is len:
            return Term(f"{arguments[0].code}.shape[0]", WHOLE)
        if function is call:
            return Term(f"sa_call({arguments[0].code}, {arguments[1].code}.data)", NOTHING)
        if function is lanes.filled:
            return Term(self.cast(arguments[1], arguments[0].kind), arguments[0].kind)
        if function in p.CASTS:
            return Term(f"(({p.CASTS[function][0]}){arguments[0].code})", p.CASTS[function][1])
        if found := self.primitives.on_lanes(function, arguments):
            return found
        title, formula = p.ELEMENTWISE[function]
        if function in (abs, min, max) and all(term.kind == WHOLE for term in arguments):
            return self.primitives.elementwise(
                title, "a < 0 ? -a : a" if function is abs else formula, arguments, WHOLE
            )
        return self.primitives.elementwise(title, formula, arguments, REAL)
