"""Equivalent forms of one obligation, among which branch and bound runs a race."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps import pointwise as steps
from safeagent.model import graph as g
from safeagent.prove import rewrite, schedule
from safeagent.prove.boxes import Boxes


def ranked(forms: Sequence[Boxes]) -> list[Boxes]:
    """The forms still in the race, the one with least left to do first."""

    def left(form: Boxes) -> float:
        volume = 1.0 if form.hints.axes is None else 1 / abs(np.linalg.det(form.hints.axes))
        return form.frontier.share_left() * volume * float(np.prod(form.frontier.scale))

    racing = [form for form in forms if not form.exhausted]
    return sorted(racing, key=lambda form: (form.hints.equilibrium is None, left(form))) if len(racing) > 1 else racing


def other_forms(ob: Obligation) -> list[Boxes]:
    """In the axes of a quadratic given, with terms collected or multiplied out, or with givens that cancel terms."""
    forms: list[Boxes] = []
    if not ob.show.args:
        return []
    axes = rewrite.own_axes([given.args[0] for given in ob.constraints], ob.variables)
    turned = steps.with_axes(ob, axes)
    gaps = [atom.args[0] for atom in (*turned.constraints, *g.atoms(turned.show)) if not g.is_affine(atom.args[0])]
    for method in (rewrite.collected, rewrite.nested):
        budget.consult()
        pairs = {gap: method(gap) for gap in gaps}
        rewrites = tuple(part for pair in pairs.items() if pair[0] is not pair[1] for part in pair)
        if (rewrites or (axes is not None and not forms)) and not any(
            form.hints.rewrites == rewrites for form in forms
        ):
            changed = steps.with_rewrites(turned, rewrites)
            multipliers = _cancelling(changed)
            hints = Proof("boxes", axes=axes, rewrites=rewrites, multipliers=multipliers)
            forms.append(Boxes(steps.with_multipliers(changed, multipliers), hints, lean=schedule.OFF_CENTRE))
    if not forms and (multipliers := _cancelling(ob)):
        forms.append(Boxes(steps.with_multipliers(ob, multipliers), Proof("boxes", multipliers=multipliers)))
    return forms


def _cancelling(ob: Obligation) -> tuple[tuple[int, Fraction], ...]:
    """Multipliers under which a given cancels most of the terms that it shares with the gap, and so their errors."""
    found: list[tuple[int, Fraction]] = []
    weights = g.terms(g.atoms(ob.show)[-1].args[0])[1] if ob.show.args else {}
    for k, given in enumerate(ob.constraints):
        others = {term: w for term, w in g.terms(given.args[0])[1].items() if term.op != "var"}
        shared = [term for term in others if term in weights]
        if 2 * len(shared) > len(others):
            heavy = max(abs(others[term]) for term in shared) / 1000
            ratio = min(weights[term] / others[term] for term in shared if abs(others[term]) >= heavy)
            if ratio > 0:
                short = Fraction(f"{float(ratio):.4g}") if 1e-100 < ratio < 1e100 else ratio
                found += [(k, short * share) for share in (Fraction(1, 2), Fraction(7, 8))]
    return tuple(found)
