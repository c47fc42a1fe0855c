"""When a predicate that holds at the start of a path still holds, although the box around the path is not within it."""

from collections.abc import Mapping, Sequence

from safeagent.model import algebra, calculus
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.core import Variable
from safeagent.model.graph import Expr


def reads_endless(rates: Sequence[Expr], disturbances: Sequence[Variable]) -> bool:
    """Whether a disturbance in `rates` may grow without bound in time. Then no one Lipschitz constant need serve."""
    read = g.variables(*rates)
    return any(w.symbol in read and not w.constant and None in (w.low, w.high) for w in disturbances)


def persists(
    predicate: Expr, field: Mapping[Expr, Expr], disturbances: Sequence[Variable], derivative: calculus.Derivative
) -> Expr:
    """On one box, a predicate that held at first still holds if no comparison in it can turn false.

    That is so if its gap does not grow, or if it is settled on the whole box. Only an enclosure may judge this, since
    "a or not a" stands here for "a throughout the box, or nowhere on it".
    """

    def steady(atom: Expr) -> Expr:
        rate = algebra.shortened(derivative(atom.args[0], field))
        return g.all_of(calculus.differentiable(atom.args[0]), g.le(rate))

    parts, faces = [], _faces(predicate, field, disturbances)
    for part in g.conjuncts(predicate):
        if not uses([part], "inv", "log"):  # A gap can pass a pole, and so rise, while its rate is negative.
            each = [steady(a) if a is part else g.any_of(a, g.negate(a), steady(a)) for a in g.atoms(part)]
            part = g.any_of(part, g.all_of(*each), faces.get(part, g.FALSE)) if each else part
        parts.append(part)
    return g.all_of(*parts)


def _faces(predicate: Expr, field: Mapping[Expr, Expr], disturbances: Sequence[Variable]) -> dict[Expr, Expr]:
    """For each closed bound on a state, Nagumo's condition: the field does not point out on that face of their box.

    Take the sum of the amounts by which a path has passed these bounds. The nearest point of their box lies on each
    face that was passed, so under a Lipschitz field the sum grows at most in proportion to itself, and stays zero.
    It is worth the cost only for quantities that cannot be negative, which tend to near zero without ever crossing.
    """
    bounds = {}
    for wall in g.conjuncts(predicate):
        offset, weights = g.terms(wall.args[0]) if wall.op == "le" else (0, {})
        if len(weights) == 1 and (x := next(iter(weights))) in field:
            bounds[wall] = x, weights[x], g.const(-offset / weights[x])
    if not any(end is g.ZERO for _, _, end in bounds.values()):
        return {}
    nearest = {x: x for x in field}
    for x, weight, end in bounds.values():
        nearest[x] = g.extreme("min" if weight > 0 else "max", nearest[x], end)
    return {
        wall: g.all_of(
            calculus.differentiable(field[x]),
            *calculus.off_poles([field[x]]),
            g.le(weight * g.substitute([field[x]], nearest | {x: end})[0]),
        )
        for wall, (x, weight, end) in bounds.items()
        if not reads_endless([field[x]], disturbances)
    }
