"""Obligations as z3 formulas. Each transcendental value is an unknown with a few true facts about it.

So "unsat" proves an obligation, while "sat" is only a hint at a counterexample.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import z3
from flint import fmpq

from safeagent import budget
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps import z3_process
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr

PROVING_EFFORT = 20_000_000  # In z3's own units of work.
CHECKING_EFFORT = 20 * PROVING_EFFORT


class Answer(NamedTuple):
    holds: bool
    hint: tuple[Fraction, ...] | None  # Values of the variables, if z3 found some.


def translate(ob: Obligation, exactly: Callable[[str, Any, Any, Any], Any] | None = None) -> tuple[Any, list[Any]]:
    """A solver that holds the negated obligation, and its variables v0, v1, ...

    For other solvers, `exactly` says what a transcendental value is, in place of the facts about it.
    """
    context = z3.Context()
    solver = z3.Solver(ctx=context)
    fresh: dict[Expr, Any] = {}
    names = {v.symbol: (z3.Int if v.integer else z3.Real)(f"v{k}", context) for k, v in enumerate(ob.variables)}

    def number(value: Any) -> Any:
        return z3.RealVal(str(fmpq(*value.as_integer_ratio())), context)

    def unknown(node: Expr) -> Any:
        return fresh.setdefault(node, z3.Real(f"t{len(fresh)}", context))

    def visit(node: Expr, args: list[Any]) -> Any:
        budget.consult()
        x, y = (args or [0])[0], (args or [0])[-1]
        match node.op:
            case "var":
                return z3.ToReal(names[node]) if node.integer else names[node]
            case "const":
                return number(node.data)
            case "sum":
                return sum((number(w) * a for w, a in zip(node.data[1], args, strict=True)), number(node.data[0]))
            case "mul" | "pow":
                return reduce(lambda a, b: a * b, args * (node.data or 1))
            case "abs" | "min" | "max":
                return z3.If(x < 0, -x, x) if node.op == "abs" else z3.If(x < y if node.op == "min" else x > y, x, y)
            case "floor":
                return z3.ToReal(z3.ToInt(x))
            case "ite":
                return z3.If(*args)
            case "le" | "lt":
                return x <= 0 if node.op == "le" else x < 0
            case "and" | "or":
                return (z3.And if node.op == "and" else z3.Or)(args) if args else z3.BoolVal(node.op == "and", context)
        t = unknown(node)
        if node.op in ("inv", "sqrt"):  # Where they are undefined, these are free.
            solver.add(z3.Or(x == 0, t * x == 1) if node.op == "inv" else z3.Or(x < 0, z3.And(t >= 0, t * t == x)))
        elif exactly is not None:
            solver.add(exactly(node.op, t, x, context))
        elif node.constant and abs((ends := exact.bounds(node))[1] - ends[0]) < 1e300:
            solver.add(number(ends[0]) <= t, t <= number(ends[1]))
        elif node.op in ("sin", "cos"):
            s, c = (unknown(g.call(op, node.args[0])) for op in ("sin", "cos"))
            solver.add(s * s + c * c == 1, s * s <= x * x, 2 - 2 * c <= x * x, z3.Or(x * x >= 9, x == 0, s * x > 0))
        elif node.op in ("tanh", "atan"):
            solver.add(t * t < (1 if node.op == "tanh" else 3), t * t <= x * x, z3.Or(x == 0, t * x > 0))
        elif node.op == "asin":
            solver.add(z3.Or(x * x > 1, z3.And(z3.Abs(2 * t) <= visit(g.PI, []), t * x >= x * x)))
        elif node.op in ("exp", "log"):
            solver.add(
                z3.And(t > 0, t >= 1 + x, t * (1 - x) <= 1)
                if node.op == "exp"
                else z3.Or(x <= 0, z3.And(t <= x - 1, t * x >= x - 1))
            )
        return t

    solver.add(*g.fold([*(v.contains() for v in ob.variables), *ob.given, g.negate(ob.show)], visit))
    return solver, list(names.values())


def decide(ob: Obligation, effort: int) -> Answer:
    """z3's answer within `effort`. Raises OutOfBudget."""
    solver, names = translate(ob)
    status, values = z3_process.ask(solver.sexpr(), effort)
    hint = tuple(Fraction(values.get(str(name), 0)) for name in names) if status == "sat" else None
    return Answer(status == "unsat", hint)
