"""One sample of a flow as a map with a small bounded error, so that pointwise conditions can speak of it.

Let f0 be the field with each varying disturbance at the middle of its range, g_0 = x, and g_(k+1) the rate of g_k
along f0. Along a true path, g_k changes at the rate g_(k+1) + e_k, where e_k is its rate along f - f0. So

    x(t) = sum over k <= p of t**k / k! g_k(x(0))  +  r,
    |r| <= sum over k <= p of t**(k+1) / (k+1)! max |e_k|  +  t**(p+1) / (p+1)! max |g_(p+1)|,

with the maxima taken over a box that no path from within the ranges can leave in one sample.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.enclosure import Enclosure, down, up
from safeagent.check.steps.pointwise import smooth
from safeagent.model import graph as g
from safeagent.model.calculus import Derivative, difference
from safeagent.model.core import Core, Variable
from safeagent.model.graph import Expr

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
    variables, n, h = (*core.states, *core.inputs, *disturbances), len(core.states), core.period
    ranges = np.array([v.box for v in variables]).T
    varying = [w for w in core.disturbances if not w.constant]
    if not np.isfinite(ranges).all() or any(s.saturate or s.integer for s in core.states):
        return None
    box = ranges.copy()

    def largest(roots: list[Expr]) -> np.ndarray:
        found = Enclosure(roots, [v.symbol for v in variables]).on(box[:1], box[1:])
        return np.array([max(-form.low[0], form.high[0]) for form in found])

    for _ in range(6):  # No solution leaves a box B if x + [0, h] f(B) is strictly inside it.
        reach = up(up(float(h)) * largest(list(core.dynamics)))
        if ((down(ranges[0, :n] - reach) > box[0, :n]) & (up(ranges[1, :n] + reach) < box[1, :n])).all():
            break
        margin = 1.5 * reach + 1e-9 * (1 + abs(ranges[:, :n]).max(0))
        box[0, :n], box[1, :n] = ranges[0, :n] - margin, ranges[1, :n] + margin
    else:
        return None
    if largest([g.ite(g.all_of(core.defined, *map(smooth, core.dynamics)), g.ZERO, g.ONE)])[0] > 0:
        return None

    middles = {w.symbol: g.const(sum(w.box) // 2 if w.integer else sum(w.box) / 2) for w in varying}
    along = dict(zip(core.symbols, g.substitute(core.dynamics, middles), strict=True))
    back = {w: middle - w for w, middle in middles.items()}
    astray = {x: -difference(f, back) for x, f in zip(core.symbols, core.dynamics, strict=True)}  # f - along
    moment, series, rest = Variable("time in the sample", g.ZERO, g.const(h)), [list(core.symbols)], np.zeros(n)
    for k in range(_MOST_ORDER + 1):
        weight = up(float(h ** (k + 1) / math.factorial(k + 1)))
        rest = up(rest + weight * largest([derivative(term, astray) for term in series[k]]))
        following = [derivative(term, along) for term in series[k]]
        tail = up(weight * largest(following))
        precise = (tail <= np.maximum(rest / 8, _PRECISION * float(h) * (ranges[1, :n] - ranges[0, :n]))).all()
        if precise or k == _MOST_ORDER or len(g.order(following)) > _MOST_NODES:
            break
        series.append(following)
    mantissa, exponent = np.frexp(up(rest + tail))  # Short bounds are the same on every machine.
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

    step = replace(core, time="step", dynamics=tuple(at(g.const(h))), defined=g.TRUE)
    return Sample(step, tuple(errors), moment, at(moment.symbol))
