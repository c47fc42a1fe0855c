"""One sample of a closed loop as affine maps with bounded errors, valid while the loop stays in a box.

The *signals* are the states, the inputs and the noises. A sample is the law, the step or the flow, and the reset. Each
stage is linearised on the box, and has *limits*: convex conditions under which it is admissible, takes the branch
that was linearised, and hands the next stage signals that are in the box. If a sample starts in the box, with its
noise within reach, and every limit holds strictly, then by induction over the stages all of the maps are valid.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flint import arb_mat

from safeagent.check.jobs import require
from safeagent.check.risk.distributions import PRECISION, moments, support
from safeagent.check.steps.covers import joined, pieces_of
from safeagent.check.steps.enclosure import Enclosure, up
from safeagent.check.steps.intervals import EPS, TINY
from safeagent.check.steps.matrices import quadratic
from safeagent.floating import arb_precision
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core
from safeagent.model.graph import Expr

MAX_SUBSTEPS = 256
_CORE_SHARE = 0.01  # A branch is followed if it applies throughout this share of the box, about its middle.


def bound(size: np.ndarray, terms: int) -> np.ndarray:
    """At least the sum of this many products that are not negative, which was computed as `size`."""
    return np.asarray(up(size * (1 + terms * EPS) + TINY))


class Affine(NamedTuple):
    """Some numbers that are within `radius` of matrix @ v + centre."""

    matrix: np.ndarray
    centre: np.ndarray
    radius: np.ndarray

    def rounding(self, size: np.ndarray) -> np.ndarray:
        """For |v| <= size: c @ this covers the rounding of c @ matrix and c @ centre."""
        return np.asarray((len(self.matrix) + len(size)) * EPS * (abs(self.matrix) @ size + abs(self.centre)) + TINY)

    def of(self, inner: "Affine", size: np.ndarray) -> "Affine":
        """This map of what `inner` gives, for |v| <= size."""
        radius = abs(self.matrix) @ (inner.radius + inner.rounding(size)) + self.radius + EPS * abs(self.centre)
        centre = self.matrix @ inner.centre + self.centre
        return Affine(self.matrix @ inner.matrix, centre, bound(radius + TINY * size.sum(), len(inner.matrix) + 4))


class Limit(NamedTuple):
    """Each of `rows` is negative or, with a `radius`, their Euclidean norm is below it."""

    rows: Affine
    radius: float | None = None


def _unfolded(gap: Expr) -> Iterator[Expr]:
    """Gaps whose largest is this one: |a| <= b is a <= b and -a <= b."""
    offset, weights = g.terms(gap)
    for term, weight in weights.items():
        if term.op in (("abs", "max") if weight > 0 else ("min",)):
            for part in (term.args[0], -term.args[0]) if term.op == "abs" else term.args:
                yield from _unfolded(gap + weight * (part - term))
            return
        if term.op == "sqrt" and len(weights) == 1 and weight > 0 > offset:
            yield term.args[0] - (offset / weight) ** 2
            return
    yield gap


@lru_cache(maxsize=64)  # The prover tries many boxes.
def _squares(gap: Expr, symbols: tuple[Expr, ...]) -> tuple[list[Expr], Fraction] | None:
    """If `gap` is a convex quadratic: affine rows, and c > 0 with gap <= the sum of their squares - c."""
    terms = None if g.is_affine(gap) else algebra.polynomial(gap)
    if terms is None:
        return None
    entries, n = quadratic(terms, symbols), len(symbols)
    if any(entry.op != "const" for row in entries for entry in row):
        return None
    a, rows = [[Fraction(entry.data) for entry in row] for row in entries], []
    for k in range(n):  # Complete the square in each variable.
        pivot = a[k][k]
        if pivot < 0 or (pivot == 0 and any(a[k])):
            return None
        if pivot:
            own = [entry / pivot for entry in a[k]]
            a = [[x - row[k] * y for x, y in zip(row, own, strict=True)] if row[k] else row for row in a]
            root = Fraction(exact.bounds(g.call("sqrt", g.const(pivot)))[1])
            rows.append(root * g.total(zip(own, symbols, strict=False), own[n]))
    return (rows, -a[n][n]) if rows and a[n][n] < 0 else None


class Box:
    """A box of the signals, with the disturbances in their ranges."""

    def __init__(self, core: Core, low: np.ndarray, high: np.ndarray) -> None:
        self.symbols = tuple(v.symbol for v in (*core.states, *core.inputs, *core.noises))
        self.low, self.high, self.middle = low, high, low / 2 + high / 2
        self.size = np.maximum(abs(low), abs(high))
        self._inputs = [*self.symbols, *(w.symbol for w in core.disturbances)]
        self._disturbances = pieces_of(core.disturbances, ())[0]

    def _on(self, roots: Sequence[Expr], low: np.ndarray, high: np.ndarray) -> list[Any]:
        boxes = joined(np.atleast_2d(low), np.atleast_2d(high), self._disturbances)
        return Enclosure(roots, self._inputs).on(*boxes) if roots else []

    def holds(self, condition: Expr, share: float = 1) -> bool:
        """Whether it does throughout the box, or that share of it."""
        reach = share * (self.high - self.middle)
        ends = (self.low, self.high) if share == 1 else (self.middle - reach, self.middle + reach)
        return condition is g.TRUE or bool(self._on([condition], *ends)[0].sure[0])

    def linearised(self, values: Sequence[Expr]) -> Affine:
        """Any slopes are sound, since what is left over is enclosed. These are of secants through the middle."""
        steps, n = np.diag(self.high - self.middle), len(self.symbols)
        points = np.vstack([self.middle + steps, self.middle - steps])
        at = np.reshape([low / 2 + high / 2 for low, high in self._on(values, points, points)], (-1, 2 * n))
        slopes = np.nan_to_num((at[:, :n] - at[:, n:]) / (2 * steps.diagonal()), posinf=0, neginf=0)
        rests = [
            value - g.total(zip(map(Fraction, row), self.symbols, strict=True))
            for value, row in zip(values, slopes.tolist(), strict=True)
        ]
        low, high = np.reshape(self._on(rests, self.low, self.high), (-1, 2)).T
        require(np.isfinite(high - low).all(), "the loop is not bounded on the box")
        centre = low / 2 + high / 2
        return Affine(slopes, centre, up(np.maximum(high - centre, centre - low)))

    def on_branch(self, values: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The values on the branches that apply about the middle, and the condition that those apply."""
        guards = []

        def visit(node: Expr, args: list[Expr]) -> Expr:
            if node.op in ("min", "max", "ite"):
                a, b = args[-2:]
                first = args[0] if node.op == "ite" else g.le(a, b) if node.op == "min" else g.le(b, a)
                for guard, value in ((first, a), (g.negate(first), b)):
                    if self.holds(guard, _CORE_SHARE):
                        guards.append(guard)
                        return value
            return g.build(node.op, node.data, args) if args else node

        return g.fold(values, visit), g.all_of(*guards)

    def limits(self, condition: Expr) -> list[Limit]:
        """Limits on the signals that imply `condition` within the box."""
        gaps, found = [], []
        for part in g.conjuncts(condition):
            if self.holds(part):
                continue
            if not g.is_atom(part):
                choices = [each for each in part.args if self.holds(each, _CORE_SHARE)]
                require(choices, "a condition does not hold in the middle of the box")
                found += self.limits(choices[0])
                continue
            for gap in _unfolded(part.args[0]):
                if (squares := _squares(gap, self.symbols)) is not None:
                    radius = exact.bounds(g.call("sqrt", g.const(squares[1])))[0]
                    found.append(Limit(self.linearised(squares[0]), radius))
                    continue
                (gap,), guard = self.on_branch([gap])
                gaps.append(gap)
                found += self.limits(guard)
        return [*found, Limit(self.linearised(gaps))] if gaps else found

    def faces(self, rows: slice) -> Limit:
        """That these signals are inside the box."""
        unit = np.eye(len(self.symbols))[rows]
        return Limit(
            Affine(np.vstack([unit, -unit]), np.hstack([-self.high[rows], self.low[rows]]), np.zeros(2 * len(unit)))
        )


def _enclosed(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """A matrix of balls as doubles, and bounds on how far each is off."""
    shape, balls = (matrix.nrows(), matrix.ncols()), matrix.entries()
    middle = np.reshape([float(ball.mid()) for ball in balls], shape)
    return middle, bound(np.reshape([float(ball.rad()) for ball in balls], shape) + EPS * abs(middle), 1)


def _flow(field: Affine, box: Box, period: Fraction, substeps: int) -> tuple[list[Affine], Affine]:
    """Maps whose convex hull holds the signals throughout a sample, and one for its end. The states move at `field`.

    With s = (signals, 1) the rate is N s + r, where |r| <= field.radius. So s(t) = exp(N t) s(0), give or take the
    integral of |exp(N t)| |r|. Over a substep h, exp(N t) s(0) is within h**2 / 8 |exp(N t) N N| |s(0)| of its chord.
    """
    n, size = len(box.symbols), np.append(box.size, 1.0)
    N, r = np.zeros((n + 1, n + 1)), np.zeros(n + 1)
    N[: len(field.matrix)], r[: len(field.matrix)] = np.column_stack(field[:2]), field.radius
    with arb_precision(PRECISION // 2):
        h = exact.ball(period / substeps)
        step, growth = ((arb_mat(matrix.tolist()) * h).exp() for matrix in (N, abs(N)))
        powers = [step**0]
        for _ in range(substeps):
            powers.append(powers[-1] * step)
        grid = [_enclosed(power) for power in powers]
        middle, off = _enclosed(growth)
    h, growth = up(float(period / substeps)), abs(middle) + off
    largest = [(abs(middle) + off) @ growth for middle, off in grid[:-1]]  # Each bounds |exp(N t)| over a substep.
    terms = 5 * (n + 2) + substeps
    drift = bound(h * sum(each @ r for each in largest), terms)
    bend = bound(h * h / 8 * np.max([each @ (abs(N) @ (abs(N) @ size)) for each in largest], axis=0), terms)

    def at(middle: np.ndarray, off: np.ndarray, slack: np.ndarray) -> Affine:
        return Affine(middle[:n, :n], middle[:n, n], bound(off @ size + slack, terms)[:n])

    return [at(*each, drift + bend) for each in grid], at(*grid[-1], drift)


class Loop:
    """Every map here is of v = (the state at the start of a sample, the sample's noises less their means)."""

    def __init__(
        self, core: Core, action: Action, low: np.ndarray, high: np.ndarray, reach: Fraction, substeps: int
    ) -> None:
        n, held = len(core.states), len(core.states) + len(core.inputs)
        require(low.shape == high.shape == (held,) and np.all(low < high), "the box is malformed")
        require(np.isfinite(high - low).all() and 0 < substeps <= MAX_SUBSTEPS, "the box or the substeps are too large")
        ends = [support(z, reach) for z in core.noises]
        noise_low, noise_high = np.array([(exact.float_below(a), -exact.float_below(-b)) for a, b in ends]).T
        box = self.box = Box(core, np.append(low, noise_low), np.append(high, noise_high))
        means, errors, self.variances = np.array([moments(z) for z in core.noises]).T
        self.size = np.append(box.size[:n], bound(box.size[held:] + abs(means) + errors, 3))
        self.limits: list[Limit] = []

        before = np.zeros(held)
        unit = np.delete(np.eye(len(box.symbols)), np.s_[n:held], axis=1)
        # No law reads an input, but those of the box stand in until it has run.
        before[n:] = box.middle[n:held]
        now = Affine(unit, np.append(before, means), np.append(0 * before, errors))
        self._demand(action.when, [now])
        now = self.with_inputs = self._stage(now, slice(n, held), action.law, action.defined)
        if core.time == "step":
            now = self._stage(now, slice(0, n), core.dynamics, core.defined)
        else:
            require(box.holds(core.defined), "the dynamics may be undefined in the box")
            field, guard = box.on_branch(core.dynamics)
            path, end = _flow(box.linearised(field), box, core.period, substeps)
            self._demand(g.all_of(guard, core.tasks[0].safe), [each.of(now, self.size) for each in path], slice(0, n))
            now = end.of(now, self.size)
        if core.reset != core.symbols or core.reset_defined is not g.TRUE:
            now = self._stage(now, slice(0, n), core.reset, core.reset_defined)
        self._end = now
        self.successor = Affine(*(part[:n] for part in now))

    def at_the_end(self, condition: Expr) -> list[Limit]:
        """Limits under which the sample ends in a state that satisfies `condition`."""
        return [limit._replace(rows=limit.rows.of(self._end, self.size)) for limit in self.box.limits(condition)]

    def _demand(self, condition: Expr, signals: list[Affine], in_box: slice | None = None) -> None:
        limits = self.box.limits(condition) + ([] if in_box is None else [self.box.faces(in_box)])
        self.limits += [limit._replace(rows=limit.rows.of(each, self.size)) for limit in limits for each in signals]

    def _stage(self, now: Affine, rows: slice, values: Sequence[Expr], defined: Expr) -> Affine:
        """The signals once those in `rows` have taken these values."""
        require(self.box.holds(defined), "a law or the dynamics may be undefined in the box")
        values, guard = self.box.on_branch(values)
        self._demand(guard, [now])
        after = Affine(*(part.copy() for part in now))
        for part, new in zip(after, self.box.linearised(values).of(now, self.size), strict=True):
            part[rows] = new
        self._demand(g.TRUE, [after], rows)
        return after


def substeps_for(core: Core, loop: Loop) -> int:
    """Enough that a path is near its chords. Any number is sound."""
    if core.time == "step":
        return 1
    rates = loop.box.linearised(core.dynamics).matrix[:, : len(core.states)]
    fastest = abs(np.linalg.eigvals(abs(rates))).max()
    return min(MAX_SUBSTEPS, 4 + math.ceil(8 * fastest * float(core.period)))
