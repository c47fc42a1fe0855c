"""Proofs whose cost is polynomial in the number of variables, for each comparison of a condition by itself."""

from dataclasses import replace

from safeagent import budget
from safeagent.certificate import Proof
from safeagent.certificate.pointwise import Part
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.ellipsoid import holds_by_support
from safeagent.check.steps.parts import generalised
from safeagent.model import graph as g
from safeagent.prove import schedule
from safeagent.prove.definite import by_quadratic_form, by_sectors
from safeagent.prove.squares import is_ellipsoid


def by_algebra(ob: Obligation) -> Proof | None:
    """By showing that a given wall lies outside a given ellipsoid, or else by taking apart what is to be shown."""
    for k, given in enumerate(ob.constraints):
        if g.is_affine(given.args[0]) and (proof := _by_support(ob.with_option(k))):
            return replace(proof, option=k)
    return _by_comparisons(ob)


def _by_comparisons(ob: Obligation) -> Proof | None:
    budget.consult()
    if g.is_atom(ob.show):
        many = len(ob.variables) > schedule.MOST_VARIABLES_TO_CUT
        return _by_support(ob) or by_quadratic_form(ob) or (by_sectors(ob) if many else None)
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


def _by_support(ob: Obligation) -> Proof | None:
    for k, given in enumerate(ob.constraints):
        if is_ellipsoid(given.args[0]) and holds_by_support(ob, k):
            return Proof("support", ellipsoid=k)
    return None
