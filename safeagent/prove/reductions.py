"""Hints for a claim that is true with no margin: the factors of its gap, or a substitution that clears its roots."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

from safeagent.certificate import InvalidCertificate, Proof
from safeagent.certificate.pointwise import Factors, Substitution
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.reductions import MOST_EXPONENT, by_substitution, reduced
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.graph import Expr
from safeagent.prove import schedule


def _factors(gap: Expr) -> Factors | None:
    """Over the rationals, with each function's value as one more unknown. None if the numerator does not split."""
    try:
        top, bottom, unknowns = algebra.quotient(gap, divide=True)
    except algebra.TooLarge:
        return None
    if max(len(top), len(bottom)) > schedule.MOST_REWRITTEN_TERMS:
        return None
    (above, upper), (below, lower) = top.factor(), bottom.factor()
    if sum(power for _, power in upper) < 2 or (len(upper) == 1 and len(upper[0][0]) == 1 and not lower):
        return None

    def written(polynomial: Any) -> Expr:
        return algebra.expression(algebra.terms_of(polynomial, unknowns))

    scale = g.const(Fraction(str(above / below)))
    exponents = (1, *(int(power) for _, power in upper), *(-int(power) for _, power in lower))
    return Factors((gap, scale, *(written(factor) for factor, _ in (*upper, *lower))), exponents)


def _root_arguments(ob: Obligation) -> list[Expr]:
    """Those of square roots and of fractional powers, where they are powers of something linear."""
    nodes, found = g.order([ob.statement]), []
    logarithms = [term for node in nodes if node.op == "exp" for term in g.terms(node.args[0])[1] if term.op == "log"]
    for root in (*(node for node in nodes if node.op == "sqrt"), *logarithms):
        base = root.args[0]
        while base.op in ("abs", "pow") or (base.op == "sum" and len(base.args) == 1 and not base.data[0]):
            base = base.args[0]
        if not base.constant and all(term.op == "var" for term in g.terms(base)[1]):
            found.append(base)
    return found


def _elimination(ob: Obligation) -> Substitution | None:
    """A given linear equation, solved for one of its variables."""
    gaps = [part.args[0] for part in ob.constraints if part.op == "le"]
    for gap in gaps:
        terms = list(g.terms(gap)[1])
        if len(terms) > 1 and -gap in gaps and all(term.op == "var" and not term.integer for term in terms):
            return Substitution((gap,), terms[0].data[0], 1)
    return None


def _substitution(ob: Obligation) -> Substitution | None:
    """For the first such argument, the least exponent that leaves no root of it."""
    for base in _root_arguments(ob)[:1]:
        roots = {v.symbol for v in ob.variables if v.name.startswith("root for ")}
        for x in [x for x in g.variables(base) if not x.integer and x not in roots][:1]:
            for exponent in (n for n in range(1, MOST_EXPONENT + 1) if MOST_EXPONENT % n == 0 or n <= 10):
                evidence = Substitution((base,), x.data[0], exponent)
                left = (rest for case in by_substitution(ob, evidence) for rest in _root_arguments(case))
                if all(rest.op != "var" or rest in (v.symbol for v in ob.variables) for rest in left):
                    return evidence
    return None


def reductions(ob: Obligation) -> Iterator[tuple[Proof, list[Obligation]]]:
    """Each with the obligations that it leaves."""
    if not ob.show.args or len(g.order([ob.statement])) > schedule.MOST_NODES_TO_REDUCE:
        return
    with suppress(InvalidCertificate):
        if (substitution := _elimination(ob) or _substitution(ob)) is not None:
            hints = Proof("cases", substitution=substitution)
            yield hints, reduced(ob, hints)
    with suppress(InvalidCertificate):
        if factors := tuple(filter(None, (_factors(atom.args[0]) for atom in g.atoms(ob.show)))):
            hints = Proof("cases", factors=factors)
            yield hints, reduced(ob, hints)
