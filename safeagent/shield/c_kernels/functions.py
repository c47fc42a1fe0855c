"""The statements of a kernel, and the functions that it calls. Each is printed once for each kinds of its arguments."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from numba.core.dispatcher import Dispatcher

from safeagent.shield.c_kernels.expressions import Expressions
from safeagent.shield.c_kernels.kinds import (
    NOTHING,
    WHOLE,
    Declarations,
    Fields,
    Kind,
    Known,
    Term,
    identifier,
    number,
    unify,
)
from safeagent.shield.c_kernels.primitives import Primitives


@cache
def _tree(function: Any) -> ast.FunctionDef:
    (tree,) = ast.parse(inspect.getsource(function)).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


class Printer:
    """Collects `functions`, each after those that it calls, with the `primitives` and the `types` that they need."""

    def __init__(self, prefix: str) -> None:
        self.types = Declarations(prefix)
        self.primitives = Primitives(self.types)
        self.functions: list[str] = []
        self._printed: dict[tuple[Dispatcher, tuple[Kind, ...]], tuple[str, Kind]] = {}

    def call(self, kernel: Dispatcher, arguments: list[Term]) -> Term:
        key = (kernel, tuple(term.kind for term in arguments))
        if key not in self._printed:
            body = _Function(self, kernel.py_func, key[1])
            module, own = kernel.py_func.__module__.rpartition(".")[2], kernel.py_func.__name__.strip("_")
            name = f"{module}_{own}_{len(self._printed)}"
            self.functions.append(body.definition(name))
            self._printed[key] = name, body.result or NOTHING
        name, result = self._printed[key]
        return Term(f"{name}({', '.join(term.code for term in arguments if not isinstance(term.kind, Known))})", result)


class _Function(Expressions):
    """A variable has one kind throughout, the widest that it is given. So the body is read until none changes."""

    def __init__(self, printer: Printer, function: Any, kinds: tuple[Kind, ...]) -> None:
        super().__init__(function.__globals__, printer.primitives, printer.call)
        tree, self.types = _tree(function), printer.types
        self.parameters = dict(zip((argument.arg for argument in tree.args.args), kinds, strict=True))
        self.variables = dict(self.parameters)
        self.result: Kind | None = None
        before = None
        while before != (self.variables, self.result):
            before, self._numbers = (dict(self.variables), self.result), itertools.count()
            self.lines = self._block(tree.body[1:] if ast.get_docstring(tree) else tree.body)

    def definition(self, name: str) -> str:
        if any(self.variables[own] != kind for own, kind in self.parameters.items()):
            raise NotImplementedError(f"{name} widens one of its arguments")
        kinds = {identifier(own): kind for own, kind in self.variables.items() if not isinstance(kind, Known)}
        declared = {own: f"{self.types.passed(kind)} {own}" for own, kind in kinds.items()}
        given = [declared.pop(own) for own in map(identifier, self.parameters) if own in declared]
        head = f"static inline {self.types.passed(self.result or NOTHING)} {name}({', '.join(given)})"
        opening = [
            *(f"    {own} = {{0}};" for own in declared.values()),
            f"    {' '.join(f'(void){own};' for own in kinds)}",
        ]
        return "\n".join([head, "{", *opening, *self.lines, "}"])

    def _block(self, statements: list[ast.stmt]) -> list[str]:
        return [f"    {line}" for statement in statements for line in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Assign(targets, value):
                return list(self._assignment(targets, self.term(value)))
            case ast.AugAssign(target, operator, value):
                return list(self._assignment([target], self.binary(self.term(target), operator, self.term(value))))
            case ast.Expr(value):
                return [f"{self.term(value).code};"]
            case ast.If(test, body, orelse):
                lines = [f"if ({self.term(test).code}) {{", *self._block(body)]
                return [*lines, *(["} else {", *self._block(orelse)] if orelse else []), "}"]
            case ast.While(test, body, []):
                return [f"while ({self.term(test).code}) {{", *self._block(body), "}"]
            case ast.For(target, source, body, []):
                return self._loop(target, source, body)
            case ast.Return(None) | ast.Break() | ast.Continue():
                return [f"{ast.unparse(node)};"]
            case ast.Return(value) if value is not None:
                self.result = unify(self.result, (term := self.term(value)).kind)
                return [f"return {self.cast(term, self.result)};"]
            case ast.Raise():  # For an operation that no table knows, which a tape never holds.
                return ["abort();"]
        raise NotImplementedError(f"no C for {ast.unparse(node)}")

    def _loop(self, target: ast.expr, source: ast.expr, body: list[ast.stmt]) -> list[str]:
        if not (isinstance(source, ast.Call) and self._outside(source.func) is range):
            kind = self.term(source).kind
            assert isinstance(kind, Known)
            return [line for value in kind.value for line in (*self._store(target, number(value)), *self._block(body))]
        bounds, count = [self.term(bound).code for bound in source.args[:2]], next(self._numbers)
        first, last = bounds if bounds[1:] else ("0", *bounds)
        step, at, end = self._outside(source.args[2]) if source.args[2:] else 1, f"sa_at{count}", f"sa_end{count}"
        head = f"for ({WHOLE} {at} = {first}, {end} = {last}; {at} {'<' if step > 0 else '>'} {end}; {at} += {step}) {{"
        return [head, *(f"    {line}" for line in self._store(target, Term(at, WHOLE))), *self._block(body), "}"]

    def _assignment(self, targets: list[ast.expr], value: Term) -> Iterator[str]:
        """As in Python, all of the value is worked out before any of it is stored."""
        if targets[1:] or isinstance(targets[0], ast.Tuple):
            parts = []
            for part in value.parts or [value]:
                parts.append(Term(f"sa_new{next(self._numbers)}", part.kind))
                yield f"{self.types.passed(part.kind)} const {parts[-1].code} = {part.code};"
            value = Term("", value.kind, tuple(parts)) if value.parts else parts[0]
        for target in targets:
            yield from self._store(target, value)

    def _store(self, target: ast.expr, value: Term) -> Iterator[str]:
        if isinstance(target, ast.Tuple):
            assert isinstance(value.kind, Fields)
            parts = value.parts or [self.field(value, name) for name in value.kind.names]
            for element, part in zip(target.elts, parts, strict=True):
                yield from self._store(element, part)
            return
        if isinstance(target, ast.Name):
            self.variables[target.id] = unify(self.variables.get(target.id), value.kind)
        place = self.term(target)
        yield f"{place.code} = {self.cast(value, place.kind)};"
