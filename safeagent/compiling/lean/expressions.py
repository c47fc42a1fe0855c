"""The expressions of a function, and how its variables meet where paths join."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types

from safeagent.compiling.lean.values import Known, Operations, Term, Value

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.USub: operator.neg, ast.Invert: operator.invert, ast.Not: operator.not_,
}  # fmt: skip
RESULT = "the result"  # A variable that no source can name.
_PLAIN = (bool, int, float)


class Path(NamedTuple):
    """A way through the function that has got as far as `block`, which is still open."""

    block: Any
    variables: dict[str, Term]


class Expressions(Operations):
    """Those of one function, whose `scope` has the names that it does not set itself."""

    scope: Any
    variables: dict[str, Term]

    def call(self, function: Any, arguments: list[Term]) -> Term:
        raise NotImplementedError

    # Paths.

    def here(self) -> Path:
        return Path(self.builder.block, self.variables)

    def resume(self, path: Path) -> None:
        self.builder.position_at_end(path.block)
        self.variables = path.variables

    def fork(self, test: Term) -> tuple[list[Path], list[Path]]:
        """The paths on which `test` holds, and those on which it fails."""
        if isinstance(test, Known):
            return ([self.here()], []) if test.value else ([], [self.here()])
        truth, yes, no = self.truth(test), self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(truth, yes, no)
        return [Path(yes, dict(self.variables))], [Path(no, dict(self.variables))]

    def join(self, paths: Sequence[Path]) -> bool:
        """Go on from all of these. False if there are none.

        A variable gets the narrowest type that holds its value on each path. It is gone if there is no such type, or if
        some path has not set it.
        """
        if len(paths) <= 1:
            for path in paths:
                self.resume(path)
            return bool(paths)
        block, variables, kinds = self.builder.append_basic_block(), dict[str, Term](), {}
        for name, first in paths[0].variables.items():
            terms = [path.variables[name] for path in paths if name in path.variables]
            if len(terms) < len(paths):
                continue
            if all(term is first for term in terms):
                variables[name] = first
            elif (kind := self.typing.unify_types(*map(self.kind, terms))) is not None:
                kinds[name] = kind
        phis = self.enter(block, kinds, variables)
        after = self.here()
        for path in paths:
            self.lead(path, block, kinds, phis)
        self.resume(after)
        return True

    def enter(self, block: Any, kinds: dict[str, Any], others: dict[str, Term]) -> dict[str, Any]:
        """Begin a block in which these variables depend on the path that led there."""
        self.builder.position_at_end(block)
        phis = {name: self.builder.phi(self.context.get_value_type(kind)) for name, kind in kinds.items()}
        self.variables = others | {name: self.result(kinds[name], phi) for name, phi in phis.items()}
        return phis

    def lead(self, path: Path, block: Any, kinds: dict[str, Any], phis: dict[str, Any]) -> None:
        """End a path by going to a block that `enter` began."""
        self.resume(path)
        codes = {name: self.code(path.variables[name], kind) for name, kind in kinds.items()}
        for name, code in codes.items():
            phis[name].add_incoming(code, self.builder.block)
        self.builder.branch(block)

    def ending_with(self, term: Term) -> Path:
        return Path(self.builder.block, self.variables | {RESULT: term})

    def joined_result(self, paths: Sequence[Path]) -> Term:
        if not self.join(paths) or RESULT not in self.variables:
            raise TypeError("no one type holds the value on each path")
        return self.variables.pop(RESULT)

    # Expressions.

    def term(self, node: ast.expr | None) -> Term:
        match node:
            case None:
                return Known(None)
            case ast.Constant(value):
                return Known(value)
            case ast.Name(name):
                return self.variables[name] if name in self.variables else Known(self.scope[name])
            case ast.Attribute(owner, name):
                return self.attribute(self.term(owner), name)
            case ast.Subscript(whole, index):
                return self.item(self.term(whole), self.term(index))
            case ast.Slice(first, last, None):
                return self.apply(slice, self.term(first), self.term(last))
            case ast.Tuple(elements):
                return self.pack(tuple(map(self.term, elements)))
            case ast.BinOp(left, sign, right):
                return self.operate(sign, self.term(left), self.term(right))
            case ast.UnaryOp(sign, operand):
                return self.operate(sign, self.term(operand))
            case ast.Compare(left, [ast.In()], [ast.Tuple(choices)]):
                sought, found = self.term(left), self.value(Known(False))
                for choice in choices:
                    found = self.value(
                        self.apply(operator.or_, found, self.operate(ast.Eq(), sought, self.term(choice)))
                    )
                return found
            case ast.Compare(left, signs, others):
                return self._chain(self.term(left), signs, others)
            case ast.BoolOp(sign, [first, *rest]):
                tail = ast.BoolOp(sign, rest) if rest[1:] else rest[0]
                return self._short_circuit(self.term(first), isinstance(sign, ast.And), lambda: self.term(tail))
            case ast.IfExp(test, then, otherwise):
                sides = zip(self.fork(self.term(test)), (then, otherwise), strict=True)
                return self.joined_result(
                    [self.ending_with(self.term(side)) for ways, side in sides if self.join(ways)]
                )
            case ast.Call(function, arguments, []):
                return self._call(function, arguments)
        raise NotImplementedError(f"a lean kernel cannot have {ast.unparse(node)}")

    def operate(self, sign: ast.AST, *operands: Term) -> Term:
        function = OPERATORS[type(sign)]
        numbers = [term.value for term in operands if isinstance(term, Known) and type(term.value) in _PLAIN]
        if len(numbers) < len(operands) or isinstance(sign, ast.Invert):  # Python's ~True is -2, and numba's is False.
            return self.apply(function, *operands)
        return Known(function(*numbers))

    def item(self, whole: Term, index: Term) -> Term:
        if isinstance(index, Known) and isinstance(self.kind(whole), types.BaseTuple):
            return self.part(whole, index.value)
        return self.apply(operator.getitem, whole, index)

    def _short_circuit(self, first: Term, both: bool, second: Callable[[], Term]) -> Term:
        """`first and second()` if `both`, or else `first or second()`."""
        yes, no = self.fork(first)
        undecided, decided = (yes, no) if both else (no, yes)
        paths = [Path(path.block, path.variables | {RESULT: first}) for path in decided]
        return self.joined_result([*paths, self.ending_with(second())] if self.join(undecided) else paths)

    def _chain(self, left: Term, signs: list[ast.cmpop], others: list[ast.expr]) -> Term:
        holds = self.operate(signs[0], left, right := self.term(others[0]))
        return (
            self._short_circuit(holds, True, lambda: self._chain(right, signs[1:], others[1:])) if signs[1:] else holds
        )

    def _call(self, function: ast.expr, given: list[ast.expr]) -> Term:
        if isinstance(function, ast.Attribute):
            if isinstance(owner := self.term(function.value), Value):
                method = self.typing.resolve_getattr(owner.kind, function.attr)
                return self.apply(method, *map(self.term, given), receiver=owner)
            callee = self.attribute(owner, function.attr)
        else:
            callee = self.term(function)
        if not isinstance(callee, Known):
            raise NotImplementedError(f"{ast.unparse(function)} is not the same function in every call")
        arguments = [self.term(argument) for argument in given]
        if hasattr(callee.value, "_fields"):
            return self.pack(callee.value(*arguments), callee.value)
        return self.call(callee.value, arguments)
