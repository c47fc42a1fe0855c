"""Equal forms of a piecewise expression, in which an enclosure sees each piece by itself and blurs none together."""

from safeagent.model import graph as g
from safeagent.model.calculus import off_poles
from safeagent.model.graph import Expr


def _conditions(roots: list[Expr]) -> list[Expr]:
    return [node.args[0] for node in g.order(roots, lambda node: node.op == "ite") if node.op == "ite"]


def with_poles(guard: Expr, excluded: Expr) -> Expr:
    """A guard, or else a pole of its gap, unless `excluded` says that there is none there.

    The closure of 1/x < 0 holds x = 0, where 1/x <= 0 means nothing. So that point must be put in by name.
    """
    regular = [part for part in off_poles([guard]) if part not in g.conjuncts(excluded)]
    return g.any_of(guard, *map(g.negate, regular))


def lifted(roots: list[Expr], depth: int) -> list[Expr]:
    """`roots` with `depth` levels of switches on top: the outermost ones whose own conditions do not switch."""
    if not depth or not (conditions := _conditions(roots)):
        return roots
    while inner := _conditions(conditions[:1]):
        conditions = inner
    yes, no = (lifted(g.substitute(roots, {conditions[0]: truth}), depth - 1) for truth in (g.TRUE, g.FALSE))
    return [g.ite(conditions[0], a, b) for a, b in zip(yes, no, strict=True)]


def by_turns(roots: list[Expr]) -> list[Expr]:
    """`roots` with the floor in each wrap of an angle as a switch among one turn less, none, and one more."""
    wraps = [node for node in g.order(roots) if node.op == "floor" and not node.constant and g.PI in g.order([node])]

    def visit(node: Expr, args: list[Expr]) -> Expr:
        rebuilt = node if tuple(args) == node.args else g.build(node.op, node.data, args)
        if node not in wraps:
            return rebuilt
        usual = g.ite(g.lt(args[0]), g.const(-1), g.ite(g.lt(args[0], 1), g.ZERO, g.ONE))
        return g.ite(g.lt(args[0], -1), rebuilt, g.ite(g.lt(args[0], 2), usual, rebuilt))

    return g.fold(roots, visit) if 0 < len(wraps) <= 2 else roots


def sharp(function: Expr) -> Expr:
    """A function of a wrapped angle is often continuous, as abs(wrap(a)) is. Its enclosure should be too."""
    return function if (turns := by_turns([function])) == [function] else lifted(turns, 8)[0]
