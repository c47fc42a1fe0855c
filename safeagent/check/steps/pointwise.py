"""The steps that prove a pointwise obligation: change of axes, rewrite, multiplier, definite, split and enclose."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from safeagent.certificate import Equilibrium, InvalidCertificate, Proof, Tree
from safeagent.check.jobs import Job, batches, require
from safeagent.check.rules.obligations import Obligation, weighted
from safeagent.check.steps.covers import leaves, unconfirmed
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.ellipsoid import holds_by_support, in_ellipsoid
from safeagent.check.steps.enclosure import Enclosure, enclose_ranges, work_of
from safeagent.check.steps.matrices import pivots, quadratic, rotated
from safeagent.check.steps.parts import distinct_parts
from safeagent.check.steps.positivity import check_positivity
from safeagent.check.steps.reductions import reduced
from safeagent.check.steps.relaxation.circuit import circuit_for
from safeagent.check.steps.relaxation.replay import by_relaxation
from safeagent.check.steps.secants import with_secants
from safeagent.check.steps.squares import check_squares, without_squares
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.calculus import differentiable, off_poles
from safeagent.model.core import Variable
from safeagent.model.graph import TRUE, ZERO, Expr


def with_axes(ob: Obligation, axes: np.ndarray | None) -> Obligation:
    """The same statement about z = axes @ x. The ranges of z cover those of x, which become one more given."""
    if axes is None:
        return ob
    variables, back = rotated(ob.variables, axes)
    *given, show = g.substitute([*ob.given, ob.show], back)
    # The ranges go in as one predicate, on which no multiplier is tried.
    return Obligation(variables, (*given, *g.substitute([g.all_of(*(x.contains() for x in ob.variables))], back)), show)


def with_rewrites(ob: Obligation, rewrites: Sequence[Expr]) -> Obligation:
    """The same statement, if each expression in `rewrites` is identical to the one that follows it."""
    *given, show = g.substitute([*ob.given, ob.show], dict(zip(rewrites[::2], rewrites[1::2], strict=False)))
    return Obligation(ob.variables, tuple(given), show)


def with_multipliers(ob: Obligation, multipliers: Sequence[tuple[int, Fraction]]) -> Obligation:
    """The last comparison of `show`, gap <= 0, also holds where gap - m h <= 0, for a given h <= 0 and m > 0."""
    if not multipliers:
        return ob
    last = g.atoms(ob.show)[-1]
    options = [g.atom(last.op, weighted(ob, last.args[0], [pair])) for pair in multipliers]
    return ob._replace(show=_widen(ob.show, last, g.any_of(*options)))


def _widen(show: Expr, atom: Expr, extra: Expr) -> Expr:
    """`show` with `atom or extra` for `atom`. Predicates have no negation, so this is sound if extra implies atom."""
    return g.fold(
        [show], lambda n, args: g.any_of(n, extra) if n is atom else g.build(n.op, None, args) if args else n, g.is_atom
    )[0]


def neighbourhood(ob: Obligation, equilibrium: Equilibrium) -> list[Variable]:
    """The variables, with those of the equilibrium cut down to its box."""
    point, radius = equilibrium.point, equilibrium.radius
    require(point.keys() == radius.keys() and all(r > 0 for r in radius.values()), "an equilibrium is malformed")
    ends = {name: (g.const(point[name] - radius[name]), g.const(point[name] + radius[name])) for name in point}
    return [Variable(v.name, *ends[v.name], v.integer) if v.name in ends else v for v in ob.variables]


def with_equilibrium(ob: Obligation, equilibrium: Equilibrium | None) -> Obligation:
    """The last comparison of `show` also holds in the equilibrium's box, if `check_equilibrium` passes."""
    if equilibrium is None:
        return ob
    inside = g.all_of(*(v.contains() for v in neighbourhood(ob, equilibrium) if v.name in equilibrium.point))
    return ob._replace(show=_widen(ob.show, g.atoms(ob.show)[-1], inside))


def smooth(gap: Expr) -> Expr:
    """Where `gap` is defined and has every derivative."""
    kinked = uses([gap], "abs", "min", "max", "ite", "floor")
    return g.FALSE if kinked else g.all_of(differentiable(gap), *off_poles([gap]))


def check_equilibrium(ob: Obligation, equilibrium: Equilibrium) -> None:
    """By Taylor's theorem, a gap with a double zero and a negative definite Hessian on a box is negative elsewhere."""
    atom, around = g.atoms(ob.show)[-1], neighbourhood(ob, equilibrium)
    point = {v.symbol: g.const(equilibrium.point[v.name]) for v in around if v.name in equilibrium.point}
    require(not any(x.integer for x in point), "an equilibrium needs real variables")
    gradient = [derivative(atom.args[0], {x: g.ONE}) for x in point]
    *values, at_point = g.substitute([atom.args[0], *gradient, ob.statement], point)
    require(all(algebra.identical(value, ZERO) for value in values), "the gap has no double zero at the equilibrium")
    require(atom.op == "le" or at_point is TRUE, "a strict claim fails at the equilibrium")
    xs, (regular,) = list(point), enclose_ranges([smooth(atom.args[0])], around)
    require(regular.sure, "the gap is not smooth around the equilibrium")
    pairs = [[sorted((i, j)) for j in range(len(xs))] for i in range(len(xs))]
    found = _pivots([[-derivative(gradient[i], {xs[j]: g.ONE}) for i, j in row] for row in pairs], around)
    require(found and min(found) > 0, "the Hessian is not definite around the equilibrium")


def is_definite(ob: Obligation, proof: Proof) -> bool:
    """The S-procedure: the gap, less its multiples of the givens, is a quadratic that is nowhere positive."""
    symbols = [v.symbol for v in ob.variables if v.name not in proof.parameters]
    if not g.is_atom((ob := with_secants(in_ellipsoid(ob, proof.ellipsoid), proof.centre)).show):
        return False
    gap = -weighted(ob, ob.show.args[0], proof.multipliers)
    strict = any(ob.constraints[k].op == "lt" for k, _ in proof.multipliers)
    for divide in (False, True):
        terms = algebra.polynomial(gap, divide)
        found = None if terms is None else _pivots(quadratic(terms, symbols), ob.variables)
        if found is not None and (ob.show.op == "le" or strict or found[-1] > 0):
            return True
    return False


def _pivots(matrix: list[list[Expr]], variables: Sequence[Variable]) -> list[Fraction] | None:
    """Pivots that show `matrix` to be semidefinite throughout the ranges of `variables`, or None."""
    entries = {entry for row in matrix for entry in row}
    ends = {entry: (entry.data, entry.data) for entry in entries if entry.op == "const"}
    varying = [entry for entry in entries if entry not in ends]
    for entry, (low, high) in zip(varying, enclose_ranges(varying, variables) if varying else (), strict=True):
        if not math.isfinite(high - low):
            return None
        ends[entry] = (Fraction(low), Fraction(high))
    return pivots(*([[ends[x][side] for x in row] for row in matrix] for side in (0, 1)))


def _check_boxes(ob: Obligation, statement: Enclosure, low: np.ndarray, high: np.ndarray) -> None:
    for box in unconfirmed(lambda _, low, high: statement.on(low, high)[0].sure, low, high, ob.variables):
        raise InvalidCertificate(f"it does not hold on the box from {low[box].tolist()} to {high[box].tolist()}.")


def _check_z3(ob: Obligation) -> None:
    from safeagent.check.steps import smt

    require(smt.decide(ob, smt.CHECKING_EFFORT).holds, "z3 does not confirm it")


def _restated(ob: Obligation, proof: Proof) -> Obligation:
    """Each step gives an obligation that implies the one before."""
    ob = with_axes(in_ellipsoid(ob, proof.ellipsoid), proof.axes)
    pairs = zip(proof.rewrites[::2], proof.rewrites[1::2], strict=False)
    require(all(algebra.identical(a, b) for a, b in pairs), "a rewrite is not an identity")
    ob = with_rewrites(ob, proof.rewrites)
    if proof.equilibrium is not None:
        check_equilibrium(ob, proof.equilibrium)
        return with_equilibrium(ob, proof.equilibrium)
    return with_multipliers(ob, proof.multipliers)


def _by_boxes(ob: Obligation, tree: Tree | None) -> Iterator[Job]:
    """It must surely hold on each leaf of a tree."""
    low, high = leaves(tree, ob.variables)
    statement = Enclosure([ob.statement], [v.symbol for v in ob.variables], ob.constraints)
    for part in batches(len(low), work_of(statement.tape)):
        yield partial(_check_boxes, ob, statement, low[part], high[part])


def _by_conjuncts(ob: Obligation, proof: Proof) -> Iterator[Job]:
    shows = g.conjuncts(ob.show)
    require(len(proof.trees) == len(shows), "the trees do not match what is to be shown")
    for show, tree in zip(shows, proof.trees, strict=True):
        if isinstance(tree, Tree):
            yield from _by_boxes(ob._replace(show=show), tree)
        else:
            yield from by_relaxation(circuit_for(ob, show, proof.twins), ob.variables, tree)


def jobs_for(ob: Obligation, proof: Proof | None) -> Iterator[Job]:
    """Check `proof`. The slow parts are handed back as jobs, all of which must still be run."""
    if ob.show is TRUE:
        return
    if proof is None:
        raise InvalidCertificate("its proof is missing.")
    ob = ob.with_option(proof.option)
    match proof.method:
        case "boxes":
            yield from _by_boxes(_restated(ob, proof), proof.tree)
        case "relaxation":
            yield from _by_conjuncts(_restated(ob, proof), proof)
        case "definite":
            require(is_definite(ob, proof), "the quadratic form is not definite")
        case "support":
            require(proof.ellipsoid is not None and holds_by_support(ob, proof.ellipsoid), "the ellipsoid is too wide")
        case "squares":
            check_squares(ob := in_ellipsoid(with_axes(ob, proof.axes), proof.ellipsoid), proof)
            yield from jobs_for(without_squares(ob, proof), proof.inner)
        case "parts":
            for part, evidence in distinct_parts(ob, proof):
                yield from jobs_for(part, evidence)
        case "cases":
            for case, inner in zip(reduced(ob, proof), proof.cases, strict=True):
                yield from jobs_for(case, inner)
        case "positivity":
            yield partial(check_positivity, ob, proof.positivity)
        case "z3":
            yield partial(_check_z3, ob)
        case _:
            raise InvalidCertificate(f"there is no step {proof.method!r}.")
