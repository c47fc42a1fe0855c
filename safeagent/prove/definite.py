"""Hints for the two steps that rest on a definite matrix: the S-procedure, and the equilibrium rule."""

import itertools
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from safeagent.certificate import Equilibrium, InvalidCertificate, Proof, Tree
from safeagent.check.rules.obligations import Obligation, weighted
from safeagent.check.steps import pointwise
from safeagent.check.steps.ellipsoid import ellipsoid
from safeagent.check.steps.matrices import as_fraction, quadratic
from safeagent.check.steps.secants import with_secants
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.calculus import derivative
from safeagent.model.core import Variable
from safeagent.numeric.enclose import enclose, record
from safeagent.prove.rewrite import quadratic_form
from safeagent.prove.squares import ellipsoid_of

Multipliers = tuple[tuple[int, Fraction], ...]


def _matrix(node: g.Expr, symbols: list[g.Expr], middles: dict[g.Expr, g.Expr]) -> np.ndarray | None:
    """The matrix of `node` if it is a quadratic in disguise. A numerical test spares most of the algebra."""
    n, (node,) = len(symbols), g.substitute([node], middles)
    line = 0.3 + np.arange(4)[:, None] * (0.05 + 0.01 * np.arange(n)) + 0.07 * np.arange(n)
    values = enclose(record([node], symbols, 0), line, line).high[0]
    if np.isfinite(values).all() and abs(np.diff(values, 3)[0]) > 1e-7 * abs(values).max() + 1e-9:
        return None
    for divide in (False, True):
        terms = algebra.polynomial(node, divide)
        if terms is not None and (matrix := quadratic_form(terms, symbols)) is not None:
            return matrix if np.isfinite(matrix).all() else None
    return None


def by_quadratic_form(ob: Obligation) -> Proof | None:
    """A proof by the S-procedure with at most two multipliers, if there is one to be found."""
    return next((proof for proof in _proposals(ob) if pointwise.is_definite(ob, proof)), None)


def _proposals(ob: Obligation) -> Iterator[Proof]:
    if not g.is_atom(ob.show):
        return
    gap = ob.show.args[0]
    weights = g.terms(gap)[1]
    bases: list[Multipliers] = [()]
    for k, given in enumerate(ob.constraints):  # A guard that says most of what is to be shown.
        others = g.terms(given.args[0])[1]
        ratios = Counter(weights[term] / weight for term, weight in others.items() if term in weights)
        bases[:0] = [((k, ratio),) for ratio, count in ratios.most_common(1) if ratio > 0 and 3 * count > len(others)]
    constrained = g.variables(*ob.constraints)
    free = [v for v in ob.variables if constrained and v.symbol not in constrained and np.isfinite(v.box).all()]
    for base, parameters in itertools.product(bases, ([], free) if free else ([],)):
        symbols, names = [v.symbol for v in ob.variables if v not in parameters], tuple(v.name for v in parameters)
        middles = {v.symbol: g.const((v.box[0] + 3 * v.box[1]) / 4) for v in parameters}
        if (form := _matrix(weighted(ob, gap, base), symbols, middles)) is None:
            continue
        if _seems_definite(form):
            yield Proof("definite", multipliers=base, parameters=names)
        for k, given in enumerate(ob.constraints):
            if (other := _matrix(given.args[0], symbols, middles)) is not None and other.any():
                for m in _multipliers(form, other):
                    yield Proof("definite", multipliers=(*base, (k, m)), parameters=names)


def bounded_by_ellipsoid(ob: Obligation) -> tuple[int, Obligation, dict[str, Fraction]] | None:
    """As `ellipsoid_of`, if that leaves every range finite; and the point in range that is nearest to its centre."""
    if (found := ellipsoid_of(ob)) is None or not np.isfinite([v.box for v in found[1].variables]).all():
        return None
    around = ellipsoid(ob.constraints[found[0]].args[0])
    middles, centre = dict(zip(around.symbols, map(as_fraction, around.middle.entries()), strict=True)), {}
    for v in found[1].variables:
        low, high = v.box
        centre[v.name] = Fraction(f"{float(min(max(low, middles.get(v.symbol, low / 2 + high / 2)), high)):.12g}")
    return *found, centre


def by_sectors(ob: Obligation) -> Proof | None:
    """A proof for a whole ellipsoid at once, if all but the quadratic part of the gap is small on it."""
    if (found := bounded_by_ellipsoid(ob)) is None:
        return None
    index, inside, centre = found
    symbols = ellipsoid(ob.constraints[index].args[0]).symbols
    parameters = tuple(v.name for v in ob.variables if v.symbol not in symbols)
    try:
        form = _worst_form(inside := with_secants(inside, centre), symbols)
    except (ValueError, ArithmeticError):  # Some function has no sector, or no value at the centre.
        return None
    for multipliers in () if form is None else _weights(inside, form, symbols):
        proof = Proof("definite", multipliers=multipliers, ellipsoid=index, parameters=parameters, centre=centre)
        if pointwise.is_definite(ob, proof):
            return proof
    return None


def _worst_form(ob: Obligation, symbols: list[g.Expr]) -> np.ndarray | None:
    """A matrix above every one that the gap has within the ranges, by Gershgorin's theorem."""
    if not g.is_atom(ob.show) or (terms := algebra.polynomial(ob.show.args[0])) is None:
        return None
    tape = record([entry for row in quadratic(terms, symbols) for entry in row], [v.symbol for v in ob.variables])
    bounds = enclose(tape, *np.array([v.box for v in ob.variables]).T[:, None])
    least, most = (ends.reshape(len(symbols) + 1, -1) for ends in (bounds.low, bounds.high))
    form = (least + most) / 2 + np.diag((most - least).sum(1) / 2)
    return form if np.isfinite(form).all() else None


def _weights(ob: Obligation, form: np.ndarray, symbols: list[g.Expr]) -> Iterator[Multipliers]:
    """None, and then each single multiple of a given, that seems to make `form` negative semidefinite."""
    if _seems_definite(form):
        yield ()
    for k, given in enumerate(ob.constraints):
        if set(g.variables(given)) <= set(symbols) and (other := _matrix(given.args[0], symbols, {})) is not None:
            yield from (((k, m),) for m in _multipliers(form, other))


def near_the_origin(ob: Obligation) -> Proof | None:
    """The equilibrium rule at the origin, on a box that holds a whole given ellipsoid. This needs no cuts."""
    if (found := bounded_by_ellipsoid(ob)) is None or not g.is_atom(found[1].show):
        return None
    index, inside, _ = found
    radii = {v.name: Fraction(max(map(abs, v.box)) * 1.01) for v in inside.variables}
    around = Equilibrium(dict.fromkeys(radii, Fraction(0)), radii)
    try:
        pointwise.check_equilibrium(inside, around)
    except InvalidCertificate:
        return None
    whole = Tree.whole(*np.array([v.box for v in inside.variables]).T)
    return Proof("boxes", whole, equilibrium=around, ellipsoid=index)


def _seems_definite(form: np.ndarray, scale: float | None = None) -> bool:
    return bool(np.linalg.eigvalsh(form)[-1] <= 1e-12 * (scale or abs(form).max()))


def _multipliers(form: np.ndarray, other: np.ndarray) -> list[Fraction]:
    """Values of m > 0 that may make form - m * other negative semidefinite: where it is singular, and between."""
    with np.errstate(all="ignore"):
        roots = np.linalg.eigvals(np.linalg.pinv(other) @ form).real
    roots = np.unique([0.0, *roots[roots > 0]])
    options = [*((roots[1:] + roots[:-1]) / 2), 2 * roots[-1] + 1, *roots[1:]]
    good = [m for m in options if _seems_definite(form - m * other, abs(form).max())]
    return [m for m in (Fraction(f"{m:.9g}") for m in good[:3]) if m > 0]


def equilibrium_at(ob: Obligation, near: np.ndarray) -> Equilibrium | None:
    """The equilibrium rule around the simple point `near`, on as large a box as it holds."""
    gap = g.atoms(ob.show)[-1].args[0]
    if pointwise.smooth(gap) is g.FALSE:
        return None
    point = {v: Fraction(x).limit_denominator(1000) for v, x in zip(ob.variables, near.tolist(), strict=True)}
    slope = {v: derivative(gap, {v.symbol: g.ONE}) for v in point}

    def vanishes(fixed: dict[Variable, Fraction]) -> bool:
        values = g.substitute([gap, *(slope[v] for v in fixed)], {v.symbol: g.const(x) for v, x in fixed.items()})
        return all(algebra.identical(value, g.ZERO) for value in values)

    if not vanishes(point):
        return None
    for v in ob.variables:  # What the double zero does not depend on, such as a parameter, keeps its whole range.
        if len(point) > 1 and vanishes(rest := {u: x for u, x in point.items() if u is not v}):
            point = rest
    # The Hessian at the point gives each axis its scale.
    symbols, names = [v.symbol for v in ob.variables], [v.name for v in point]
    hessian = [-derivative(slope[u], {v.symbol: g.ONE}) for u in point for v in point]
    tape, n = record(hessian, symbols), len(point)
    centre = np.array([[float(point.get(v, x)) for v, x in zip(ob.variables, near, strict=True)]])
    curvature = enclose(tape, centre, centre).low.reshape(n, n).diagonal()
    if not (np.isfinite(curvature).all() and (curvature > 0).all()):
        return None
    scale = 2.0 ** np.round(np.log2(curvature.min() / curvature) / 2)
    for exponent in range(4, -40, -1):
        radii = [Fraction(r) for r in scale * 2.0**exponent]
        found = Equilibrium(dict(zip(names, point.values(), strict=True)), dict(zip(names, radii, strict=True)))
        low, high = np.array([v.box for v in pointwise.neighbourhood(ob, found)]).T[:, None]
        least, most = (ends.reshape(n, n) for ends in enclose(tape, low, high)[:2])
        with np.errstate(all="ignore"):
            lowest = (least + most) / 2 - np.diag((most - least).sum(1) / 2)
        if np.isfinite(lowest).all() and np.linalg.eigvalsh(lowest)[0] > 0:
            try:
                pointwise.check_equilibrium(ob, found)
            except InvalidCertificate:
                continue
            return found
    return None
