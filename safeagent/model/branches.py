"""Piecewise expressions, taken apart into pieces with no `if` in them."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from safeagent.model import graph as g
from safeagent.model.graph import FALSE, TRUE, Expr

MAX_BRANCHES = 64


class Branch(NamedTuple):
    guards: tuple[Expr, ...]  # Comparisons, all of which hold on this piece.
    values: tuple[Expr, ...]


def _first_switch(values: Sequence[Expr]) -> Expr | None:
    """The gap of the outermost comparison that an `if` depends on and that holds no `if` itself."""
    gap = None
    while choices := [node for node in g.order(values, lambda node: node.op == "ite") if node.op == "ite"]:
        gap = g.atoms(choices[0].args[0])[0].args[0]
        values = [gap]
    return gap


def branches(values: Sequence[Expr], almost_everywhere: Collection[Expr] = ()) -> list[Branch]:
    """Pieces that cover every point, by the sign of each gap. Past MAX_BRANCHES, pieces keep their `if`s.

    A piece that is only a hyperplane in the variables `almost_everywhere` is left out.
    """
    done: list[Branch] = []
    waiting = deque([Branch((), tuple(values))])
    while waiting:
        guards, piece = waiting.popleft()
        if len(done) + len(waiting) + 3 > MAX_BRANCHES or (gap := _first_switch(piece)) is None:
            done.append(Branch(guards, piece))
            continue
        tests = (g.lt(gap), g.le(gap), g.le(-gap), g.lt(-gap))
        below, zero, above = (
            tuple(g.substitute(piece, {test: TRUE if i in true else FALSE for i, test in enumerate(tests)}))
            for true in ((0, 1), (1, 2), (2, 3))
        )
        slanted = any(term.op == "var" for term in g.terms(gap)[1])
        thin = (
            almost_everywhere and slanted and g.is_affine(gap) and all(x in almost_everywhere for x in g.variables(gap))
        )
        waiting.append(Branch((*guards, tests[1] if zero == below else tests[0]), below))
        waiting.append(Branch((*guards, tests[2] if zero == above != below else tests[3]), above))
        if zero not in (below, above) and not thin:
            waiting.append(Branch((*guards, tests[1], tests[2]), zero))
    return done


def is_tautology(predicate: Expr) -> bool:
    """Whether `predicate` holds for every combination of signs of its gaps, as `x < 1 or x >= 1` does."""
    return all(branch.values[0] is g.ONE for branch in branches([g.ite(predicate, g.ONE, g.ZERO)]))


def unkinked(function: Expr) -> Expr:
    """The same function, with abs, min and max written as `if`s."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node.constant or node.op == "var":
            return node
        if node.op == "abs":
            return g.ite(g.lt(args[0]), -args[0], args[0])
        if node.op in ("min", "max"):
            return g.ite(g.lt(*args), *(args if node.op == "min" else args[::-1]))
        return g.build(node.op, node.data, args)

    return g.fold([function], visit)[0]


def uses(roots: Sequence[Expr], *operations: str) -> bool:
    """Whether any part of `roots` that is not constant has one of these operations."""
    return any(node.op in operations and not node.constant for node in g.order(roots))
