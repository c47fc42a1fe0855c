"""Sector bounds: a function of one argument gives way to a line with an unknown slope.

By the mean value theorem, f(a) = f(a0) + s (a - a0) for some s between the least and the greatest slope of f on an
interval that holds a and a0. So what is shown for every such s holds of f. This needs f to be Lipschitz there.
"""

import math
from collections.abc import Mapping
from fractions import Fraction

from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import differentiable, off_poles
from safeagent.model.core import Variable
from safeagent.model.graph import Expr


def _is_left_whole(node: Expr) -> bool:
    """What lies inside an `if` may be undefined even where the whole is defined."""
    return node.constant or node.op == "ite"


def _argument(node: Expr) -> Expr | None:
    """Of a function, or of a min or a max with a constant: the one argument that varies."""
    varying = [arg for arg in node.args if not arg.constant]
    return varying[0] if node.op in (*g.FUNCTIONS, "min", "max") and len(varying) == 1 else None


def _applied_to(node: Expr, value: Expr) -> Expr:
    return g.build(node.op, node.data, [arg if arg.constant else value for arg in node.args])


def _between(name: str, low: float | Fraction, high: float | Fraction) -> Variable:
    require(math.isfinite(low) and math.isfinite(high), "a function has no sector")
    return Variable(name, g.const(low), g.const(high))


def _slopes(node: Expr, span: Variable, name: str) -> Variable:
    f = _applied_to(node, span.symbol)
    lipschitz, slope = enclose_ranges(
        [g.all_of(differentiable(f), *off_poles([f])), derivative(f, {span.symbol: g.ONE})], [span]
    )
    require(lipschitz.sure, "a function has no sector")
    return _between(name, *slope)


def _without_root(part: Expr) -> Expr:
    """A comparison of sqrt(Q) with a number r > 0 is that of Q with r**2. A norm has no sector at zero."""
    offset, weights = g.terms(part.args[0]) if g.is_atom(part) else (Fraction(0), {})
    for term, weight in weights.items():
        if len(weights) == 1 and term.op == "sqrt" and not term.constant and (r := -offset / weight) > 0:
            return g.atom(part.op, weight * (term.args[0] - r**2))
    return part


def with_secants(ob: Obligation, centre: Mapping[str, Fraction] | None) -> Obligation:
    """An obligation that implies `ob`, with one more variable for each slope. Each a0 is about a at `centre`."""
    if centre is None:
        return ob
    ob = Obligation(ob.variables, tuple(map(_without_root, ob.given)), _without_root(ob.show))
    arguments = {node: a for node in g.order([ob.show], _is_left_whole) if (a := _argument(node))}
    at_centre = g.substitute([*arguments.values()], {v.symbol: g.const(centre[v.name]) for v in ob.variables})
    lines: dict[Expr, tuple[Expr, Variable]] = {}
    for node, value, (low, high) in zip(
        arguments, at_centre, enclose_ranges([*arguments.values()], ob.variables), strict=True
    ):
        a0 = value.data if value.op == "const" else Fraction(exact.nearest(value))
        span = _between("argument", min(low, a0), max(high, a0))
        lines[node] = g.const(a0), _slopes(node, span, f"slope {len(lines)}")
    slopes = [slope for _, slope in lines.values()]
    require({v.name for v in ob.variables}.isdisjoint(s.name for s in slopes), "a slope has the name of a variable")

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node not in lines:
            return g.build(node.op, node.data, args) if args else node
        (a0, slope), a = lines[node], args[node.args.index(arguments[node])]
        return _applied_to(node, a0) + slope.symbol * (a - a0)

    return Obligation((*ob.variables, *slopes), ob.given, g.fold([ob.show], visit, _is_left_whole)[0])
