"""Equal forms of a piecewise expression, in which an enclosure sees each piece by itself and blurs none together."""

from safeagent.model import graph as g
from safeagent.model.graph import Expr


def _conditions(roots: list[Expr]) -> list[Expr]:
    return [node.args[0] for node in g.order(roots, lambda node: node.op == "ite") if node.op == "ite"]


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
    cases = {}
    for node in g.order(roots):
        if node.op == "floor" and not node.constant and g.PI in g.order([x := node.args[0]]):
            usual = g.ite(g.lt(x), g.const(-1), g.ite(g.lt(x, 1), g.ZERO, g.ONE))
            cases[node] = g.ite(g.lt(x, -1), node, g.ite(g.lt(x, 2), usual, node))
    return g.substitute(roots, cases if len(cases) <= 2 else {})
