"""The solution of a flow over one period. Its balls come from the integrator's estimate, and are no proof."""

from typing import NamedTuple

import numpy as np
from flint import arb
from scipy.integrate import DOP853, RK45

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.system import TIME


class Accuracy(NamedTuple):
    method: type
    tolerance: float  # Asked of the integrator.
    radius: float  # Given to its results.
    evaluations: int  # After this many the field is taken to slide, and Euler's method chatters along it.
    euler_steps: int
    points: int  # Of the path, in one period.


COARSE = Accuracy(RK45, 1e-7, 1e-4, evaluations=60, euler_steps=100, points=3)
FINE = Accuracy(DOP853, 1e-13, 1e-8, evaluations=1200, euler_steps=1000, points=8)
OFF_SURFACE = 1e-60  # Filippov's solutions ignore a value that the field takes only on a surface.
GROWTH = 8  # What is allowed for the growth, over one period, of the error that a state starts with.


class Path(NamedTuple):
    states: list  # From the start to the end, before any reset, wrapping or saturation.
    cost: object
    smooth: bool  # False after Euler's method, whose path is only one of the solutions, and a rough one.


class _Rough(Exception):
    """The field slides along a switch, or a limit acts."""


def solve(system, state, inputs_at, draw, accuracy):
    """`inputs_at(state)` gives what is asked for, which is constant unless the feedback is continuous."""
    names = [x.name for x in system.own_states if not x.integer] + [TIME]
    cost_rate, period = system.tables.get("cost", {}).get("rate", 1), float(system.period)
    acts_at_once = system.kind == "continuous"
    moved, evaluations = np.zeros(len(names) + 1, bool), 0

    def point(y, radius):
        return state | {name: arb(y[k], radius) for k, name in enumerate(names) if moved[k]}

    def slope(_, y):
        nonlocal evaluations
        evaluations += 1
        if not np.all(np.abs(y) < 1e6):
            raise Undecided
        here = point(y, OFF_SURFACE)
        asked = inputs_at(here)
        field = system.field(here, system.received(state, asked, draw), draw)
        spent = system.scope(system.seen(here) | draw.values | asked).number(cost_rate)
        slopes = np.array([*(float(field[name]) for name in names), float(spent)])
        moved[slopes != 0] = True
        return slopes

    def limited(y):
        held = system.limited(point(y, 0))
        stays = {x.name for x in system.states if x.periodic}
        return np.array([y[k] if name in stays else float(held[name]) for k, name in enumerate(names)] + [y[-1]])

    def adaptive():
        solver = accuracy.method(
            slope, 0, start, period, first_step=period, rtol=accuracy.tolerance, atol=accuracy.tolerance
        )
        times, ys = list(np.linspace(0, period, accuracy.points * (1 + 3 * acts_at_once) + 1)[1:-1]), []
        while solver.status == "running":
            solver.step()
            if evaluations > accuracy.evaluations or solver.status == "failed":
                raise _Rough
            due = [t for t in times[len(ys) :] if t <= solver.t]
            ys += list(solver.dense_output()(due).T) if due else []
        ys.append(solver.y)
        if acts_at_once and any(np.any(limited(y) != y) for y in ys):
            raise _Rough
        return ys, accuracy.radius

    def euler():
        y, ys, h, speed = start, [], period / accuracy.euler_steps, 0
        for _ in range(accuracy.euler_steps):
            slopes = slope(0, y)
            y, speed = y + h * slopes, max(speed, *np.abs(slopes))
            ys.append(y := limited(y) if acts_at_once else y)
        return ys[9::10], 2 * h * speed

    start = np.array([*(float(state[name]) for name in names), 0.0])
    slope(0, start)
    try:
        try:
            (ys, radius), smooth = adaptive(), True
        except _Rough:
            (ys, radius), smooth = euler(), False
    except Undefined:
        raise Undecided from None  # The integrator also tries points that are not on the path.
    radius += GROWTH * max(map(a.radius, state.values()))
    states = [state, *(point(y, radius) for y in ys)]
    states[-1][TIME] = state[TIME] + system.period
    return Path(states, arb(ys[-1][-1], radius), smooth)
