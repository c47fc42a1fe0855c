"""Obligations as z3 formulas. Each transcendental value is an unknown with a few true facts about it.

So "unsat" proves an obligation, while "sat" is only a hint at a counterexample.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import z3
from flint import fmpq

from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps import z3_process
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr

PROVING_EFFORT = 20_000_000  # In z3's own units of work.
CHECKING_EFFORT = 20 * PROVING_EFFORT


class Answer(NamedTuple):
    holds: bool
    hint: tuple[Fraction, ...] | None  # Values of the variables, if z3 found some.


# What is true of t = f(x). Where f is undefined, t is free. sin and cos, which come in pairs, are in `_Translator`.
FACTS: dict[str, Callable[[Any, Any], Any]] = {
    "inv": lambda t, x: z3.Or(x == 0, t * x == 1),
    "sqrt": lambda t, x: z3.Or(x < 0, z3.And(t >= 0, t * t == x)),
    "exp": lambda t, x: z3.And(t > 0, t >= 1 + x, t * (1 - x) <= 1),
    "log": lambda t, x: z3.Or(x <= 0, z3.And(t <= x - 1, t * x >= x - 1)),
    "tanh": lambda t, x: z3.And(t * t < 1, t * t <= x * x, z3.Or(x == 0, t * x > 0)),
    "atan": lambda t, x: z3.And(t * t < 3, t * t <= x * x, z3.Or(x == 0, t * x > 0)),
    "erf": lambda t, x: z3.And(t * t < 1, 3 * t * t <= 4 * x * x, z3.Or(x == 0, t * x > 0)),
    "asin": lambda t, x: z3.Or(x * x > 1, t * x >= x * x),
}
# What z3 can say outright, from the operands.
TERMS: dict[str, Callable[..., Any]] = {
    "mul": lambda x, y: x * y,
    "abs": lambda x: z3.If(x < 0, -x, x),
    "min": lambda x, y: z3.If(x < y, x, y),
    "max": lambda x, y: z3.If(x > y, x, y),
    "floor": lambda x: z3.ToReal(z3.ToInt(x)),
    "ite": z3.If,
    "le": lambda x: x <= 0,
    "lt": lambda x: x < 0,
}
_ALGEBRAIC = ("inv", "sqrt")  # Their facts say all there is to say.

# For another solver: a formula that says t = op(x), from (op, t, x, context). None if it has no name for op.
Definition = Callable[[str, Any, Any, Any], Any]


class _Translator:
    def __init__(self, variables: Sequence[Variable], define: Definition | None) -> None:
        self.context, self._define = z3.Context(), define
        self.solver = z3.Solver(ctx=self.context)
        self.names = {
            v.symbol: (z3.Int if v.integer else z3.Real)(f"v{k}", self.context) for k, v in enumerate(variables)
        }
        self._unknowns: dict[Expr, Any] = {}

    def visit(self, node: Expr, args: list[Any]) -> Any:
        match node.op:
            case "var":
                return z3.ToReal(self.names[node]) if node.integer else self.names[node]
            case "const":
                return self._number(node.data)
            case "sum":
                offset, weights = node.data
                return sum((self._number(w) * x for w, x in zip(weights, args, strict=True)), self._number(offset))
            case "pow":
                return reduce(lambda a, b: a * b, args * node.data)
            case "and" | "or":
                connect = z3.And if node.op == "and" else z3.Or
                return connect(args) if args else z3.BoolVal(node.op == "and", self.context)
        if node.op in TERMS:
            return TERMS[node.op](*args)
        t = self._unknown(node)
        self.solver.add(*self._facts(node, t, args[0] if args else None))
        return t

    def _number(self, value: Any) -> Any:
        return z3.RealVal(str(fmpq(*value.as_integer_ratio())), self.context)

    def _unknown(self, node: Expr) -> Any:
        return self._unknowns.setdefault(node, z3.Real(f"t{len(self._unknowns)}", self.context))

    def _facts(self, node: Expr, t: Any, x: Any) -> list[Any]:
        if node.op in _ALGEBRAIC:
            return [FACTS[node.op](t, x)]
        if self._define is not None and (definition := self._define(node.op, t, x, self.context)) is not None:
            return [definition]
        if node.constant and math.isfinite((ends := exact.bounds(node))[1] - ends[0]):
            return [self._number(ends[0]) <= t, t <= self._number(ends[1])]
        if node.op in ("sin", "cos"):
            s, c = (self._unknown(g.call(op, node.args[0])) for op in ("sin", "cos"))
            return [s * s + c * c == 1, s * s <= x * x, 2 - 2 * c <= x * x, z3.Or(x * x >= 9, x == 0, s * x > 0)]
        if node.op == "asin":
            return [FACTS["asin"](t, x), z3.Or(x * x > 1, z3.Abs(2 * t) <= self.visit(g.PI, []))]
        return [FACTS[node.op](t, x)]


def translate(ob: Obligation, define: Definition | None = None) -> tuple[Any, list[Any]]:
    """A solver that holds the negated obligation, and its variables v0, v1, ..."""
    translator = _Translator(ob.variables, define)
    negation = [*(v.contains() for v in ob.variables), *ob.given, g.negate(ob.show)]
    translator.solver.add(*g.fold(negation, translator.visit))
    return translator.solver, list(translator.names.values())


def decide(ob: Obligation, effort: int) -> Answer:
    """z3's answer within `effort`. Raises OutOfBudget."""
    solver, names = translate(ob)
    status, values = z3_process.ask(solver.sexpr(), effort)
    hint = tuple(Fraction(values.get(str(name), 0)) for name in names) if status == "sat" else None
    return Answer(status == "unsat", hint)
