"""A task as it looks from cells: in their coordinates, with their margins, and as roots to enclose on them."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import Program, near_seams
from safeagent.check.rules.shear import along_axes, sheared
from safeagent.check.rules.switches import lifted, sharp
from safeagent.check.steps.enclosure import enclose_ranges, up
from safeagent.check.steps.matrices import rotated
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.branches import is_tautology
from safeagent.model.calculus import Derivative, difference
from safeagent.model.core import Core, Task, Variable
from safeagent.model.graph import ZERO, Expr

_SINGLE_ROUNDING = 2.0**-23  # The share by which a number changes in single precision, at most.
_SUM_ROUNDING = 2.0**-40  # The same for a sum of thousands of doubles with one sign.


class Frame(NamedTuple):
    """A task in the coordinates of its cells."""

    variables: tuple[Variable, ...]
    slack: np.ndarray  # The margin a cell needs, for sensor error and, with axes, for a state in single precision.
    need: Expr  # The states that need an action.
    back: dict[Expr, Expr]  # Each state in these coordinates.
    lyapunov: Expr

    @property
    def constraints(self) -> list[Expr]:
        """The curved edges of `need`, which a box cannot follow. An enclosure may assume them."""
        return [part for part in g.conjuncts(self.need) if g.is_atom(part) and not g.is_affine(part.args[0])]


def frame(core: Core, task: Task, level: Fraction | None, axes: np.ndarray | None) -> Frame:
    """The task on cells of the states or, with `axes`, of z = axes @ state."""
    slack = np.array([-exact.float_below(-state.sensor) for state in core.states])
    need, L = near_seams(core, [o.in_need(core, task, level), task.lyapunov or ZERO])
    if axes is None:
        return Frame(core.states, slack, g.with_gaps(need, sharp), {}, sharp(L))
    require(not any(s.periodic or s.saturate for s in core.states), "these states allow no change of axes")
    variables, back = rotated(core.states, axes)
    largest = np.abs([state.box for state in core.states]).max(1) + slack
    margin = up(abs(axes) @ (slack + _SINGLE_ROUNDING * largest)) * (1 + _SUM_ROUNDING)
    tidy = algebra.expanded(g.substitute([L], back)[0])
    c = o.level_of(task, level)
    (others,) = g.substitute([o.in_need(core, replace(task, lyapunov=None), None)], back)  # All but L <= c.
    need = g.all_of(g.TRUE if c is None else g.le(tidy, c), others)
    return Frame(variables, margin, need, back, tidy)


def step_roots(
    core: Core, task: Task, view: Frame, axes: np.ndarray | None, level: Fraction | None, delta: Fraction | None
) -> list[Expr]:
    """For each action of a one-step map, four roots: keeps, descends, enters the goal, and the change in L.

    The conditions are written with names for L and its change, which are then filled in, in the cells' coordinates.
    They hold for states that need an action, so what `need` says outright is taken as known.
    """
    L, change, roots = g.var("value of L"), g.var("change in L"), []
    for action in core.actions:
        steps = [y - x for x, y in zip(core.symbols, near_seams(core, o.successor(core, action)), strict=True)]
        if axes is not None:
            steps = g.substitute(
                [g.total(zip(map(Fraction, row), steps, strict=True)) for row in axes.tolist()], view.back
            )
        moved = difference(view.lyapunov, {z.symbol: dz for z, dz in zip(view.variables, steps, strict=True)})
        conditions = near_seams(core, [*o.step_conditions(core, task, action, level, delta, L, change)])
        found = g.substitute([*conditions, change], view.back | {L: view.lyapunov, change: moved})
        roots += lifted(o.assume(g.conjuncts(view.need), found), 3)
    return roots


def flow_of(
    core: Core, plan: Program, view: Frame, axes: np.ndarray | None, shear: bool, derivative: Derivative
) -> Program:
    """`plan` as it is run from the cells of `view`, whose coordinates it calls by the names of the states."""
    if axes is None:
        return sheared(core, plan, derivative) if shear else plan
    names = {z.symbol: x for z, x in zip(view.variables, core.symbols, strict=True)}
    back = dict(zip(view.back, g.substitute(list(view.back.values()), names), strict=True))
    return along_axes(core, plan, axes.tolist(), back, derivative)


def never_above(core: Core, L: Expr, c: float) -> bool:
    """Whether one enclosure shows that L <= c throughout the ranges."""
    return bool(enclose_ranges([L], core.states)[0].high <= c)


def offered(core: Core, masks: np.ndarray) -> tuple[list[Expr], np.ndarray]:
    """For each distinct row of `masks`, the predicate that one of its actions is offered; and which row each has."""
    rows, index = np.unique(masks, axis=0, return_inverse=True)
    anys = [g.any_of(*(action.when for action, used in zip(core.actions, row, strict=True) if used)) for row in rows]
    return [g.TRUE if is_tautology(test) else test for test in anys], index.reshape(-1)


def some_offered(core: Core, masks: np.ndarray, surely_offered: np.ndarray) -> np.ndarray:
    """For each cell, whether an action of its row of `masks` is offered at each of its states.

    That is so if one of them is offered on the whole cell, or if their conditions together hold everywhere.
    """
    covered: np.ndarray = (masks & surely_offered).any(1)
    if (doubtful := ~covered & masks.any(1)).any():
        tests, index = offered(core, masks[doubtful])
        covered[doubtful] = np.array([test is g.TRUE for test in tests])[index]
    return covered
