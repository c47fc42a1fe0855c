"""Proofs whose cost is polynomial in the number of variables, for each comparison of a condition by itself."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof, Tree
from safeagent.certificate.pointwise import Part
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.ellipsoid import ellipsoid, holds_by_support, in_ellipsoid
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.check.steps.parts import generalised
from safeagent.check.steps.positivity import degree_of
from safeagent.check.steps.reductions import by_cut
from safeagent.model import graph as g
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule
from safeagent.prove.definite import bounded_by_ellipsoid, by_quadratic_form, by_sectors
from safeagent.prove.squares import is_ellipsoid


def by_algebra(ob: Obligation) -> Proof | None:
    """By showing that a given, such as a wall's, fails on a given ellipsoid, or else by taking apart `show`."""
    for k, given in reversed(list(enumerate(ob.constraints))):
        if (_is_large(ob) or g.is_affine(given.args[0])) and (proof := _by_support(ob.with_option(k), but=k)):
            return replace(proof, option=k)
    return _by_comparisons(ob)


def _is_large(ob: Obligation) -> bool:
    return len(ob.variables) > schedule.MOST_VARIABLES_TO_CUT


def _by_comparisons(ob: Obligation) -> Proof | None:
    budget.consult()
    if g.is_atom(ob.show):
        proof = _by_support(ob) or by_quadratic_form(ob)
        return proof or ((by_sectors(ob) or _by_hollowing(ob)) if _is_large(ob) else None)
    return _by_each_part(ob) if ob.show.op == "and" else _by_one_option(ob)


def _by_one_option(ob: Obligation) -> Proof | None:
    """The last is tried first, since the rules put the goal first, and few states are in it."""
    for k in reversed(range(len(ob.constraints), len(ob.constraints) + len(ob.show.args))):
        if proof := _by_comparisons(ob.with_option(k)):
            return replace(proof, option=k)
    return None


def _by_each_part(ob: Obligation) -> Proof | None:
    givens, parts = tuple(range(len(ob.given))), {}
    for show in ob.show.args:
        part = generalised(ob, show, givens)  # It is kept, and with it what is known of the ellipsoid.
        if (proof := _by_comparisons(part)) is None:
            return None
        parts[show, part] = Part(givens, inner=proof)
    return Proof("parts", parts=tuple(parts.values()))


def _by_hollowing(ob: Obligation) -> Proof | None:
    """A goal that is no quadratic has no multiplier. But a smaller copy of the given ellipsoid may lie inside it."""
    quadratic = all(g.is_atom(given) and degree_of(given.args[0]) <= 2 for given in ob.given)
    if quadratic or (cut := _hollow(ob)) is None:
        return None
    (hollow, rest), index = by_cut(ob, cut), len(ob.constraints)
    around = in_ellipsoid(hollow, index).variables
    if not enclose_ranges([hollow.statement], around)[0].sure or (outer := by_sectors(rest)) is None:
        return None
    inner = Proof("boxes", Tree.whole(*np.array([v.box for v in around]).T), ellipsoid=index)
    return Proof("cases", cut=(cut,), cases=(inner, outer))


def _hollow(ob: Obligation) -> g.Expr | None:
    """The gap of the largest copy of a given ellipsoid on whose bounding box the givens seem never to hold."""
    if (found := bounded_by_ellipsoid(ob)) is None:
        return None
    index, inside, centre = found
    gap, symbols = ob.constraints[index].args[0], [v.symbol for v in ob.variables]
    middle, scales = np.array([*centre.values()], float), np.array(schedule.SCALES_OF_A_HOLLOW)
    shrinks = np.where([x in ellipsoid(gap).symbols for x in symbols], scales[:, None], 1)
    low, high = (middle + shrinks * (ends - middle) for ends in np.array([v.box for v in inside.variables]).T)
    if not (excluded := enclose(record([g.all_of(*ob.given)], symbols, 0), low, high).high[0] == 0).any():
        return None
    (lowest,) = g.substitute([gap], {v.symbol: g.const(centre[v.name]) for v in ob.variables})
    return gap - lowest * (1 - Fraction(f"{0.99 * scales[excluded].max() ** 2:.3g}"))


def _by_support(ob: Obligation, but: int | None = None) -> Proof | None:
    for k, given in enumerate(ob.constraints):
        if k != but and is_ellipsoid(given.args[0]) and holds_by_support(ob, k):
            return Proof("support", ellipsoid=k)
    return None
