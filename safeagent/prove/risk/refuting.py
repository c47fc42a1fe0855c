"""A start from which every policy fails with more than the stated risk."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.check.risk.chain import Chain
from safeagent.check.risk.table import least_risk_at, starting
from safeagent.check.rules import obligations as o
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Rounding, Variable

Point = dict[g.Expr, Fraction]

_TRIES = 64  # Cells in which a start is sought, from the riskiest.


def _within(v: Variable, value: float) -> Fraction:
    """A rational near `value`, which is in range if it can be."""
    near = Fraction(round(value)) if v.integer else Fraction(value)
    for end, side in ((v.low, 1), (v.high, 0)):
        if end is not None:
            inner = Fraction(
                v.box[1 - side] if v.integer else end.data if end.op == "const" else exact.bounds(end)[side]
            )
            near = max(near, inner) if side else min(near, inner)
    return near


def going_starts(core: Core, near: np.ndarray | None = None) -> Iterator[Point]:
    """Exact starts outside the goal, near each of some points. By default those are spread over the ranges."""
    task = core.tasks[0]
    for start in o.starts_of(core, task):
        ranges = [o.narrowed(v, g.conjuncts(start.condition)) for v in start.ranges]
        going = g.all_of(start.condition, *(v.contains() for v in ranges), g.negate(task.goal or g.FALSE))
        low, high = np.array([v.box for v in ranges]).clip(-1e9, 1e9).T
        shares = np.vstack([np.full(len(low), 0.5), np.random.default_rng(0).random((_TRIES, len(low)))])
        for row in (low + shares * (high - low) if near is None else near).tolist():
            point = {v.symbol: _within(v, value) for v, value in zip(ranges, row, strict=True)}
            if exact.holds(going, point):
                yield point


def riskiest_start(chain: Chain, least_risks: np.ndarray) -> tuple[float, Point]:
    """A start with a high lower bound, and that bound. It is 0 if no start was found."""
    sources = np.flatnonzero(starting(chain))
    low, high = chain.grid.boxes(chain.sources[sources[np.argsort(-least_risks[sources])[:_TRIES]]])
    best: tuple[float, Point] = (0.0, {})
    for _, point in zip(range(4 * _TRIES), going_starts(chain.core, low / 2 + high / 2), strict=False):
        best = max(best, (least_risk_at(chain, least_risks, point), point), key=lambda pair: pair[0])
    return best


def with_fixed_disturbances(core: Core) -> Iterator[Core]:
    """The model with all that is uncertain held at its lower ends, and at its upper ends.

    Either is one thing that the disturbances may do, so a lower bound for it holds for the model. Sensor errors stay
    as they are, since they decide what is offered, and so does a policy's rounding, which need not reach its bound.
    """
    uncertain = [w for w in core.uncertain if not isinstance(w, Rounding)]
    for end in (-1e9, 1e9) if uncertain else (0.0,):
        values = [(w, g.const(_within(w, end))) for w in uncertain]
        fixed = {w.name: replace(w, low=z, high=z) for w, z in values if exact.holds(w.contains(z))}
        yield replace(core, disturbances=tuple(fixed.get(w.name, w) for w in core.disturbances))
