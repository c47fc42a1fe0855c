"""The conditions that a table of ranks tests on its cells. steps/ranks.py has the theorem that they serve."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from safeagent.check.rules import obligations as o
from safeagent.check.steps.covers import with_margin
from safeagent.check.steps.intervals import EPS
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.branches import branches
from safeagent.model.core import Action, Core, Task, Variable


def motion(core: Core, held: bool = False) -> Task:
    """What admits an action, from a cell that is `held` in the goal or from any other. Only "reaches" stops early."""
    task = core.tasks[-1 if held and core.promise.keeps_goal else 0]
    return replace(task, goal=task.goal if core.promise.ends_at_goal else None, lyapunov=None, defined=g.TRUE)


def start_conditions(core: Core) -> dict[str, o.Obligation]:
    return o.side_conditions(core, motion(core), None, None, None)


def cell_tests(core: Core) -> list[g.Expr]:
    """Whether a state needs an action, whether it may have rank 0, whether it is a start, and each `when`."""
    task, need = core.tasks[0], o.in_need(core, motion(core), None)
    target = task.goal or g.all_of(task.defined, o.region(core, replace(task, safe=g.TRUE), None))
    starts = [g.all_of(s.condition, *(v.contains() for v in s.ranges)) for s in o.starts_of(core, task)]
    final = g.any_of(g.negate(need), *o.assume(g.conjuncts(need), [target]))
    return [need, final, g.all_of(need, g.any_of(*starts)), *(action.when for action in core.actions)]


def step_tests(core: Core, action: Action) -> list[list[g.Expr]]:
    """For each branch of a one-step map: where it applies, is admissible and ends the task, and where it leads."""
    step = o.step_conditions(core, motion(core), action, None, None, g.ZERO, g.ZERO)
    unwrapped = o.successor(replace(core, states=tuple(replace(s, periodic=False) for s in core.states)), action)
    return [[g.all_of(*guards), *values] for guards, values in branches([step.keeps, step.enters, *unwrapped])]


def around(states: tuple[Variable, ...], slack: ndarray, low: ndarray, high: ndarray) -> tuple[ndarray, ...]:
    """Boxes that hold every state within `slack` of the given ones, with angles wrapped; and whose each box is."""
    (low, high), owner = with_margin(states, slack, low, high), np.arange(len(low))
    for k, state in enumerate(states):
        if state.periodic and state.low is not None and state.high is not None:
            (a, b), period = state.box, exact.nearest(state.high - state.low)
            x, y = low[:, k, None], high[:, k, None]  # The arc from x to y is to be brought into the range [a, b].
            pad = 4 * EPS * (abs(x) + abs(y) + abs(a) + abs(b))
            # The turn that brings the middle of a short arc into range, and those on either side, bring all of it.
            shift, short = period * (np.round((x + y - a - b) / (2 * period)) + np.arange(-1, 2)), y - x + pad < period
            x, y = np.where(short, (x - shift - pad).clip(min=a), a), np.where(short, (y - shift + pad).clip(max=b), b)
            owner, low, high = (array.repeat((x <= y).sum(1), axis=0) for array in (owner, low, high))
            low[:, k], high[:, k] = x[x <= y], y[x <= y]
    whole = np.array([state.integer for state in states])
    return np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high), owner
