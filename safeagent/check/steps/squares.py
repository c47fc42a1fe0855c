"""Dropping squares from a gap and from a given ellipsoid, to be rid of variables."""

from safeagent.certificate import Proof
from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation, obligation, weighted
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.graph import Expr


def last_option(ob: Obligation) -> Expr:
    """One alternative of what is to be shown. To show it is enough."""
    return ob.show.args[-1] if ob.show.op == "or" and ob.show.args else ob.show


def without_squares(ob: Obligation, proof: Proof) -> Obligation:
    """An obligation that implies `ob`, if `check_squares` passes."""
    upper, _, lower, lowered = proof.squares
    gone = set(g.variables(lowered)) - set(g.variables(lower))
    given = [part for part in ob.given if gone.isdisjoint(g.variables(part))]
    return obligation(ob.variables, [g.le(lower), *given], g.atom(last_option(ob).op, upper))


def check_squares(ob: Obligation, proof: Proof) -> None:
    """The old gap is `upper` - `raised`, and the ellipsoid's is `lower` + `lowered`.

    `raised` and `lowered` are sums of squares. So lower <= 0 may be assumed, and it is enough to show upper <= 0.
    """
    upper, raised, lower, lowered = proof.squares
    require(g.is_atom(last_option(ob)) and proof.ellipsoid is not None, "these squares do not apply")
    for offset, weights in map(g.terms, (raised, lowered)):
        even = all(weight > 0 and term.op == "pow" and term.data % 2 == 0 for term, weight in weights.items())
        require(even and offset >= 0, "what is dropped is no sum of squares")
    gap, given = weighted(ob, last_option(ob).args[0], proof.multipliers), ob.constraints[proof.ellipsoid or 0].args[0]
    require(algebra.defined_with([gap, given], proof.squares), "the squares may be undefined")
    same = algebra.identical(gap, upper - raised) and algebra.identical(given, lower + lowered)
    require(same, "the squares were not completed by an identity")
