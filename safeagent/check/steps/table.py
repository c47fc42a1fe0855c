"""The conditions that a table of ranks tests on its cells. steps/ranks.py has the theorem that they serve."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from safeagent.certificate import Tree
from safeagent.check.jobs import require
from safeagent.check.rules import obligations as o
from safeagent.check.steps.covers import with_margin
from safeagent.check.steps.enclosure import Enclosure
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
    """Whether a state needs an action, whether it may have rank 0, and each `when`."""
    task, need = core.tasks[0], o.in_need(core, motion(core), None)
    target = task.goal or g.all_of(task.defined, o.region(core, replace(task, safe=g.TRUE), None))
    final = g.any_of(g.negate(need), *o.assume(g.conjuncts(need), [target]))
    return [need, final, *(action.when for action in core.actions)]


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


def require_margins(core: Core, tree: Tree, slack: ndarray) -> None:
    """A measurement may lie beyond a range, where no image is followed. It must find the cell at the end of it."""
    require(slack.shape == (len(core.states),), "the margins do not match the states")
    for axis, (margin, state) in enumerate(zip(slack.tolist(), core.states, strict=True)):
        require(margin >= state.sensor, "too small a margin")
        if state.sensor:
            (low, high), cuts = state.box, tree.thresholds[tree.axes[tree.axes >= 0] == axis]
            require(((low <= cuts) & (cuts < high)).all(), f"a cell lies beyond the range of {state.name}")


def cells_of_starts(core: Core, tree: Tree, slack: ndarray, low: ndarray, high: ndarray) -> ndarray:
    """The leaves, of these corners, in which a start that needs an action may be measured."""
    need, found = o.in_need(core, motion(core), None), np.zeros(len(low), bool)
    boxes: dict[g.Expr, list[list[tuple[float, float]]]] = {}
    for start in o.starts_of(core, core.tasks[0]):
        boxes.setdefault(start.condition, []).append([v.box for v in start.ranges])
    for condition, ranges in boxes.items():
        least, most, _ = around(core.states, slack, *np.moveaxis(np.array(ranges, float), 2, 0))
        met = np.unique(tree.meeting(least, most)[1])
        least, most, owner = around(core.states, slack, low[met], high[met])
        (wanted,) = Enclosure([g.all_of(need, condition)], core.symbols).on(least, most)
        found[met[owner[wanted.possible]]] = True
    return np.flatnonzero(found)
