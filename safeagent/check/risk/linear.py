"""The risk of a loop that is nearly linear, in any number of states.

While no limit of `linearised.Loop` has been broken, and no noise was out of reach, x' = A x + B z + a within a known
error. So a row c of a limit, at sample k, is at most

    c A**k x(0)  +  a bounded part  +  the sum over j < k of c A**j B z(k - 1 - j),

and the last sum, of independent draws with mean zero, has a known variance. The exponential of its partial sums, less
half their variance, is a supermartingale, which gives Chernoff's bound on its tail. The risk is at most the sum of
those bounds over all limits and samples, plus the chance of a draw out of reach (Boole's inequality).

The rows c A**j are worked out in doubles. Their rounding multiplies a state in the box, so it joins the bounded part.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate.risk import NearlyLinear
from safeagent.check.jobs import Job, require
from safeagent.check.risk.distributions import MAX_REACH, PRECISION, above, bins_of
from safeagent.check.risk.linearised import Affine, Limit, Loop, bound
from safeagent.check.risk.promise import below_level, most_actions, require_bounds, require_supported
from safeagent.check.rules import obligations as o
from safeagent.check.steps.enclosure import Bounds, Enclosure, down, up
from safeagent.check.steps.intervals import EPS, TINY
from safeagent.check.steps.matrices import pivots
from safeagent.floating import arb_precision
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core

_FORGOTTEN = 1e-5  # Once the rows have shrunk to this share, the state so long ago may be anywhere in the box.


def start_box(core: Core) -> Bounds:
    """A box around every start."""
    starts = o.starts_of(core, core.tasks[0])
    boxes = np.array([[o.narrowed(v, g.conjuncts(start.condition)).box for v in start.ranges] for start in starts])
    return Bounds(boxes[..., 0].min(0), boxes[..., 1].max(0))


def _highest(rows: np.ndarray, box: Bounds) -> np.ndarray:
    """A bound on rows @ x over a box."""
    error = len(box.low) * EPS * (abs(rows) @ np.maximum(abs(box.low), abs(box.high))) + TINY
    return np.asarray(up(np.maximum(rows * box.low, rows * box.high).sum(1) + error))


class _Tails:
    """Bounds on the chance that a sum of the noises with mean zero reaches a margin."""

    def __init__(self, core: Core) -> None:
        t = g.var("deviations")
        chance = g.call("exp", -(t * t) / 2)
        if all(z.deviation for z in core.noises):  # The sum is normal, so Mills' ratio applies.
            chance *= g.extreme("min", g.ONE, g.call("inv", t * g.call("sqrt", 2 * g.PI)))
        self._chance = Enclosure([chance], [t])

    def total(self, margin: np.ndarray, variance: np.ndarray) -> float:
        if not np.all(margin > 0):
            return 1.0
        t = down(margin / np.sqrt(variance)).clip(max=MAX_REACH)[:, None]
        (chance,) = self._chance.on(t, t)
        return float(bound(chance.high.sum(), len(t)))


def _outside_ball(covariance: np.ndarray, radius: float, terms: int) -> float:
    """P(|G| >= radius) <= exp(-w radius**2) / sqrt(det(I - 2 w S)), for any w > 0 that leaves that matrix definite.

    S is the covariance of G, which was summed in doubles from this many terms.
    """
    if not (radius > 0 and np.isfinite(covariance).all()):
        return 1.0
    covariance = np.triu(covariance) + np.triu(covariance, 1).T
    spare, scales = Fraction(float(bound(terms * EPS * covariance.trace(), 1))), np.linalg.eigvalsh(covariance)
    tries = (1 - np.geomspace(1e-3, 0.99, 100)) / (2 * (scales.max() + float(spare)))
    weight = Fraction(tries[np.argmax(tries * radius**2 + np.log1p(-2 * tries[:, None] * scales).sum(1) / 2)])
    matrix = [
        [(i == j) * (1 - 2 * weight * spare) - 2 * weight * Fraction(entry) for j, entry in enumerate(row)]
        for i, row in enumerate(covariance.tolist())
    ]
    if not (determinant := math.prod(pivots(matrix, matrix) or [Fraction(0)])):
        return 1.0
    with arb_precision(PRECISION):
        return min(1.0, above(exact.ball(-weight * Fraction(radius) ** 2).exp() / exact.ball(determinant).sqrt()))


def _chance_of_breaking(core: Core, loop: Loop, limits: list[Limit], first: int, last: int) -> float:
    """The sum of the chances for each limit, over the samples from `first` to `last`. The earliest is sample 0."""
    if not limits:
        return 0.0
    n, step, tails = len(core.states), loop.successor, _Tails(core)
    balls = [limit for limit in limits if limit.radius is not None]
    parts = [limit.rows for limit in limits if limit.radius is None]
    flat = slice(sum(len(part.matrix) for part in parts))
    places = []
    for ball in balls:  # Each row is there with both signs.
        places.append((sum(len(part.matrix) for part in parts), len(ball.rows.matrix)))
        parts += [ball.rows, Affine(-ball.rows.matrix, -ball.rows.centre, ball.rows.radius)]
    rows, centre, radius = map(np.concatenate, zip(*parts, strict=True))

    start, anywhere = start_box(core), Bounds(loop.box.low[:n], loop.box.high[:n])
    error, scale = bound(step.radius + step.rounding(loop.size), 2), abs(rows) @ loop.size
    offset, variance, total = up(centre + radius), np.zeros(len(rows)), 0.0
    covariances, furthest = [np.zeros((size, size)) for _, size in places], np.zeros(len(balls))
    for k in range(last + 1):
        budget.consult()
        on_state, on_noise = rows[:, :n], rows[:, n:]
        variance = bound(variance + on_noise**2 @ loop.variances, len(loop.variances) + 2)
        forgotten = bool(np.all(abs(on_state) @ loop.size[:n] <= _FORGOTTEN * scale))
        highest = up(offset + _highest(on_state, anywhere if forgotten else start))
        times = last + 1 - max(k, first) if forgotten else int(k >= first)
        if times and flat.stop:
            total = up(total + times * tails.total(-highest[flat], variance[flat]))
        for b, (at, size) in enumerate(places):
            own = on_noise[at : at + size]
            covariances[b] += own * loop.variances @ own.T
            reach = np.maximum(highest[at : at + size], highest[at + size : at + 2 * size])
            furthest[b] = np.maximum(furthest[b], np.sqrt(bound(reach @ reach, size)) if times else 0.0)
        if forgotten or not total < 1:
            break
        shift = up(on_state @ step.centre + bound(abs(on_state) @ error + TINY * loop.size.sum(), n + 1))
        rows, offset = on_state @ step.matrix, up(offset + shift)
    for ball, covariance, taken in zip(balls, covariances, up(furthest), strict=True):
        chance = _outside_ball(covariance, down(ball.radius - taken), k + len(loop.variances) + 3)
        total = up(total + (last + 1 - first) * chance)
    return float(total)


def risk_of(core: Core, proof: NearlyLinear) -> float:
    """A bound on the risk. The proof's own figures are not read."""
    task, limit = core.tasks[0], core.within_samples
    in_time = 0 < proof.samples <= (limit or math.inf) if core.promise.has_goal else proof.samples == limit
    require(in_time and proof.samples < 2**52, "the samples do not match the time limit")
    require(0 <= proof.action < len(core.actions) and 0 < proof.reach <= MAX_REACH, "no such action, or reach")
    loop = Loop(core, core.actions[proof.action], proof.low, proof.high, proof.reach, proof.substeps)
    # So no limit of a state or an input is met, and wrapping and saturation change nothing.
    for v, low, high in zip((*core.states, *core.inputs), proof.low.tolist(), proof.high.tolist(), strict=True):
        require(all(exact.holds(v.contains(g.const(end))) for end in (low, high)), "the box is not within the ranges")
    require(loop.box.holds(task.defined) or task.level is None, "the Lyapunov function may be undefined in the box")
    start, n = start_box(core), len(core.states)
    require(np.all((proof.low[:n] <= start.low) & (start.high <= proof.high[:n])), "a start is outside the box")

    last = proof.samples - 1
    unsafe = _chance_of_breaking(
        core, loop, loop.limits + loop.at_the_end(g.all_of(task.safe, below_level(core))), 0, last
    )
    late = _chance_of_breaking(core, loop, loop.at_the_end(task.goal or g.TRUE), last, last)
    out_of_reach = proof.samples * math.fsum(bins_of(z, 1, proof.reach).tail for z in core.noises)
    return float(np.fmin(up(unsafe + late + out_of_reach), 1.0))


def linear_jobs(core: Core, proof: NearlyLinear) -> Iterator[Job]:
    def check() -> None:
        require_supported(core)
        require(core.tasks[0].require == "some" or len(core.actions) == 1, "the proof is about one action only")
        require_bounds(core, proof, risk_of(core, proof), most_actions(core))

    yield check
