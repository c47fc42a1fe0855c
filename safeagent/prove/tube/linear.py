"""A loop near its equilibrium, as a linear map, and the ellipsoids that this suggests. Nothing rests on any of it."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_lyapunov

from safeagent import budget
from safeagent.check.rules.horizon_policy import policy_of
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import Conditions, closed_loop
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Action
from safeagent.model.graph import Expr
from safeagent.prove.tube import schedule
from safeagent.prove.tube.trials import Runner

_NUDGE = 2.0**-16  # Of each range: the box on which slopes are read.
_FARTHEST = 2.0**24  # Ranges from zero.
_NEWTON_STEPS, _SETTLING = 12, 400
_STEPS = 16  # In a sample.
_DESIGN_ROUNDS = 150


class Linear(NamedTuple):
    """x' - rest = A (x - rest) + B w, in the states that can change, with w in the unit box."""

    point: np.ndarray  # The equilibrium, in all of the states and the unknown constants.
    centre: tuple[Expr, ...]  # How it moves with the parameters.
    A: np.ndarray
    B: np.ndarray
    scales: np.ndarray

    @property
    def radius(self) -> float:
        return float(abs(np.linalg.eigvals(self.A)).max())

    @property
    def samples(self) -> int:
        """How long it takes to settle."""
        decay = -np.log(max(self.radius, 1e-3))
        return int(min(schedule.TIME_CONSTANTS / decay + 2 * len(self.A), schedule.LONGEST_RETURN))

    @property
    def stride(self) -> int:
        """How many samples may be taken as one: few for the fastest mode, and far fewer for the slowest."""
        rates = abs(np.log(np.linalg.eigvals(self.A).astype(complex) + 1e-9))
        return max(1, int(max(schedule.TURN_IN_A_STRIDE / rates.max(), schedule.LEAST_TURN_IN_A_STRIDE / rates.min())))


def free_runner(setting: Setting, action: int) -> Runner:
    """A tube that tests nothing."""
    policy = policy_of(setting.core, action)
    return Runner.of(closed_loop(policy.with_picks(setting.core), policy.action, Conditions()), 1)


def _round(number: float) -> Fraction:
    """A slope that is nearly a simple fraction is meant to be one."""
    simple = Fraction(number).limit_denominator(100)
    return simple if abs(simple - number) < 1e-5 else Fraction(f"{number:.8g}")


def _after(tube: Tube, point: np.ndarray, nudge: np.ndarray, loose: np.ndarray, samples: int = 1) -> Zonotope | None:
    tube.begin(Zonotope.box(point - nudge, point + nudge))
    return None if tube.advance(samples, _STEPS, loose).fault == Fault.LOST else tube.now


def slopes_at(
    setting: Setting, runner: Runner, near: Linear, point: np.ndarray, loose: np.ndarray
) -> np.ndarray | None:
    """Of one sample, in the states that can change."""
    nudge, rows = np.zeros(len(point)), setting.changing
    nudge[rows] = _NUDGE * near.scales
    image = _after(runner.tube, point, nudge, loose)
    return None if image is None else image.generators[rows, : len(rows)] / nudge[rows]


def linearised(setting: Setting, runner: Runner) -> Linear | None:
    """At the equilibrium that Newton's method finds from the first start, or from where a run from there has got to."""
    tube, rows = runner.tube, setting.changing
    low, high = np.array([v.box for v in setting.given]).T
    first = setting.states_in(Zonotope.box(*setting.box_to_cut(setting.starts[0]))).centre
    scales = np.where(np.isfinite(high - low) & (high > low), (high - low) / 2, 1 + abs(first))
    calm = np.repeat(Zonotope.box(*tube.ranges.T).centre[:, None], 2, axis=1)

    def after(point: np.ndarray, loose: np.ndarray = calm, nudge: float = _NUDGE, samples: int = 1) -> Zonotope | None:
        return _after(tube, point, nudge * scales, loose, samples)

    def newton(point: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        for _ in range(_NEWTON_STEPS):
            # With no equilibrium to find, a step may go so far that doubles lose the nudge.
            if not (abs(point) < _FARTHEST * scales).all() or (image := after(point)) is None:
                return None
            slopes = image.generators[rows, : len(point)] / (_NUDGE * scales)
            step = np.linalg.lstsq(np.eye(len(rows)) - slopes[:, rows], (image.centre - point)[rows])[0]
            point = point.copy()
            point[rows] += step
            if (abs(step) < 1e-6 * scales[rows]).all() and (abs(image.centre - point) < scales / 100).all():
                return point, slopes
        return None

    found = newton(first)
    if found is None or abs(np.linalg.eigvals(found[1][:, rows])).max() >= 1:
        later = after(first, nudge=0.0, samples=_SETTLING)
        found = (later and newton(later.centre)) or found
    if found is None:
        return None
    point, slopes = found
    A, states = slopes[:, rows], len(setting.core.states)
    fixed = [row for row in range(states) if row not in rows]
    drift = np.linalg.lstsq(np.eye(len(rows)) - A, slopes[:, fixed])[0]
    centre = []
    for at, moves, scale in zip(point[rows], drift, scales[rows], strict=True):
        weights = [_round(slope) for slope in moves]
        offset = at - np.array(weights, float) @ point[fixed]
        offset = _round(offset) if scale > 1e-2 else Fraction(offset)
        centre.append(g.total(zip(weights, (setting.symbols[row] for row in fixed), strict=True), offset))
    pushes = [slopes[:, row] * scales[row] for row in range(states, len(point))]
    for row, (least, most) in enumerate(tube.ranges):
        ends = [after(point, np.where(np.arange(len(calm))[:, None] == row, end, calm), 0.0) for end in (least, most)]
        if ends[0] is None or ends[1] is None:
            return None
        pushes.append((ends[1].centre - ends[0].centre)[rows] / 2)
    B = np.array(pushes).reshape(-1, len(rows)).T
    return Linear(point, tuple(centre), A, B, scales[rows]) if np.isfinite(B).all() else None


def walls(setting: Setting, action: Action, linear: Linear) -> tuple[np.ndarray, np.ndarray]:
    """H and b with H (x - rest) <= b: the comparisons that a tube must pass, linearised, and the ranges."""
    conditions = setting.conditions(action)
    needed = [part for part in g.conjuncts(g.all_of(conditions.law, conditions.after)) if g.is_atom(part)]
    gaps = []
    for gap in (atom.args[0] for atom in needed):  # |y| is level at 0, which says nothing of where its walls are.
        kinks = [term for term in g.terms(gap)[1] if term.op == "abs"]
        gaps += [
            g.substitute([gap], {kink: sign * kink.args[0] for kink in kinks})[0] for sign in (1, -1)[: 1 + bool(kinks)]
        ]
    gaps = g.substitute(gaps, {x: g.ZERO for x in g.variables(*gaps) if x not in setting.symbols})
    nudge = np.zeros(len(linear.point))
    nudge[setting.changing] = _NUDGE * linear.scales
    forms = Function(gaps, [], setting.symbols).on(Zonotope.box(linear.point - nudge, linear.point + nudge))
    H, room = forms.generators[:, : len(linear.A)] / nudge[setting.changing], -forms.centre
    low, high = np.array([setting.given[row].box for row in setting.changing]).T
    rest = linear.point[setting.changing]
    reach = np.minimum(np.minimum(rest - low, high - rest), 10 * linear.scales)
    reach = np.where(reach > linear.scales / 100, reach, linear.scales)  # It may rest on a limit, or on a seam.
    return np.vstack([H[room > 0], np.eye(len(rest))]), np.concatenate([room[room > 0], reach])


def largest_admissible(linear: Linear, H: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """Q for the ellipsoid x' Q^-1 x <= 1 of most volume from which the linear loop never meets a wall.

    That holds at least as much as any invariant ellipsoid does. It is the dual of a D-optimal design over the rows
    H A**k, found by Titterington's multiplicative rule. None if the disturbances alone reach a wall.
    """
    blocks, room = [], b
    for _ in range(linear.samples):
        blocks.append(H * linear.scales / room[:, None])
        room, H = room - abs(H @ linear.B).sum(1), H @ linear.A
        if (room <= 0).any():
            return None
    rows = every = np.vstack(blocks)
    weights = np.full(len(rows), 1 / len(rows))
    for round_ in range(_DESIGN_ROUNDS):
        budget.consult()
        Q = np.linalg.inv(len(linear.A) * rows.T @ (weights[:, None] * rows))
        weights *= ((rows @ Q) * rows).sum(1)
        if round_ % 5 == 4:
            rows, weights = (part[weights > 1e-7 / len(rows)] for part in (rows, weights))
    return Q / ((every @ Q) * every).sum(1).max() * np.outer(linear.scales, linear.scales)


def around_disturbances(linear: Linear) -> np.ndarray:
    """Q for a small ellipsoid around all that the disturbances reach, which is the sum of the segments A**k B."""
    scaled = linear.A * np.outer(1 / linear.scales, linear.scales)
    pushes = [linear.B / linear.scales[:, None]]
    for _ in range(linear.samples):
        pushes.append(scaled @ pushes[-1])
    segments = np.hstack(pushes)
    segments = segments[:, abs(segments).sum(0) > 1e-100]
    if not segments.size:
        return np.zeros_like(linear.A)
    floor = solve_discrete_lyapunov(scaled, np.eye(len(scaled)))
    Q = segments @ segments.T
    for _ in range(8):
        Q += floor * (1e-5 * np.trace(Q) / np.trace(floor))
        lengths = np.sqrt((segments * np.linalg.solve(Q, segments)).sum(0))
        Q = lengths.sum() * (segments / lengths) @ segments.T
    return Q * np.outer(linear.scales, linear.scales)


def volume_of(matrix: np.ndarray) -> float:
    """Of the ellipsoid x' matrix x <= 1."""
    half = len(matrix) / 2
    return float(np.exp(half * np.log(np.pi) - math.lgamma(half + 1) - np.linalg.slogdet(matrix)[1] / 2))
