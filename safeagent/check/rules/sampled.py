"""One sample of a flow as a map with a small bounded error, so that pointwise conditions can speak of it.

Let f0 be the field with each varying disturbance at the middle of its range, g_0 = x, and g_(k+1) the rate of g_k
along f0. Along a true path, g_k changes at the rate g_(k+1) + e_k, where e_k is its rate along f - f0. So

    x(t) = sum over k <= p of t**k / k! g_k(x(0))  +  r,
    |r| <= sum over k <= p of t**(k+1) / (k+1)! max |e_k|  +  t**(p+1) / (p+1)! max |g_(p+1)|,

with the maxima taken over a box that no path from within the ranges can leave in one sample.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps.enclosure import Bounds, Enclosure, down, up
from safeagent.check.steps.pointwise import smooth
from safeagent.model import graph as g
from safeagent.model.calculus import Derivative, difference
from safeagent.model.core import Core, Variable
from safeagent.model.graph import Expr

_TRIES = 6
_MOST_ORDER = 5
_MOST_NODES = 1500
_PRECISION = 2e-4  # The order is raised until the last term is below this share of each range, for each unit of time.


class Sample(NamedTuple):
    core: Core  # The map.
    errors: tuple[Variable, ...]
    moment: Variable  # A time within the sample,
    path: list[Expr]  # and the state at that time.


def as_map(core: Core, disturbances: Sequence[Variable], derivative: Derivative) -> Sample | None:
    """None unless everything is bounded and the field is smooth."""
    variables = (*core.states, *core.inputs, *disturbances)
    ranges = Bounds(*np.array([v.box for v in variables], float).T)
    if not np.isfinite(ranges).all() or any(s.saturate or s.integer for s in core.states):
        return None
    if (box := _around_paths(core, variables, ranges)) is None:
        return None
    (regular,) = _enclose([g.all_of(core.defined, *map(smooth, core.dynamics))], variables, box)
    if not regular.sure[0]:
        return None
    series, rest = _taylor_series(core, variables, ranges, box, derivative)
    mantissa, exponent = np.frexp(rest)  # Rounded up to eight bits, which are the same on every machine.
    if not np.isfinite(bounds := np.ldexp(np.ceil(mantissa * 256), exponent - 8)).all():
        return None
    errors = [
        Variable(f"{s.name} remainder", g.const(-r), g.const(r)) for s, r in zip(core.states, bounds, strict=True)
    ]

    def at(t: Expr) -> list[Expr]:
        weights = [t**k * Fraction(1, math.factorial(k)) for k in range(len(series))]
        return [
            sum((weight * term for weight, term in zip(weights, terms, strict=True)), r.symbol)
            for r, *terms in zip(errors, *series, strict=True)
        ]

    moment = Variable("time in the sample", g.ZERO, g.const(core.period))
    step = replace(core, time="step", dynamics=tuple(at(g.const(core.period))), defined=g.TRUE)
    return Sample(step, tuple(errors), moment, at(moment.symbol))


def _enclose(roots: Sequence[Expr], variables: Sequence[Variable], box: Bounds) -> list[Any]:
    return Enclosure(roots, [v.symbol for v in variables]).on(box.low[None], box.high[None])


def _largest(roots: Sequence[Expr], variables: Sequence[Variable], box: Bounds) -> np.ndarray:
    """A bound on the size of each root, on a box."""
    return np.array([max(-found.low[0], found.high[0]) for found in _enclose(roots, variables, box)])


def _around_paths(core: Core, variables: Sequence[Variable], ranges: Bounds) -> Bounds | None:
    """A box that no path from within the ranges leaves in one sample, by the first part of the theorem in ode.py."""
    n, box = len(core.states), Bounds(ranges.low.copy(), ranges.high.copy())
    low, high = ranges.low[:n], ranges.high[:n]
    for _ in range(_TRIES):
        reach = up(up(float(core.period)) * _largest(core.dynamics, variables, box))
        if ((down(low - reach) > box.low[:n]) & (up(high + reach) < box.high[:n])).all():
            return box
        margin = 1.5 * reach + 1e-9 * (1 + np.maximum(abs(low), abs(high)))
        box.low[:n], box.high[:n] = low - margin, high + margin
    return None


def _taylor_series(
    core: Core, variables: Sequence[Variable], ranges: Bounds, box: Bounds, derivative: Derivative
) -> tuple[list[list[Expr]], np.ndarray]:
    """The g_k of each state, up to an order that is precise enough, and the bound on r."""
    h, n = core.period, len(core.states)
    varying = [w for w in core.disturbances if not w.constant]
    middles = {w.symbol: g.const(sum(w.box) // 2 if w.integer else sum(w.box) / 2) for w in varying}
    f0 = dict(zip(core.symbols, g.substitute(core.dynamics, middles), strict=True))
    to_middles = {w: middle - w for w, middle in middles.items()}
    f_less_f0 = {x: -difference(f, to_middles) for x, f in zip(core.symbols, core.dynamics, strict=True)}
    tolerable = _PRECISION * float(h) * (ranges.high - ranges.low)[:n]
    series, disturbed = [list(core.symbols)], np.zeros(n)
    for k in itertools.count():
        weight = up(float(h ** (k + 1) / math.factorial(k + 1)))
        e_k = [derivative(term, f_less_f0) for term in series[k]]
        disturbed = up(disturbed + weight * _largest(e_k, variables, box))
        following = [derivative(term, f0) for term in series[k]]
        tail = up(weight * _largest(following, variables, box))
        precise = (tail <= np.maximum(disturbed / 8, tolerable)).all()
        if precise or k == _MOST_ORDER or len(g.order(following)) > _MOST_NODES:
            break
        series.append(following)
    return series, up(disturbed + tail)
