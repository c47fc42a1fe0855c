"""Confirm a counterexample, in the same arithmetic that confirms a proof."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import can_integrate, program, within_limits
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.check.steps.sample import Fault
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import differentiable
from safeagent.model.core import Core, Task, Variable
from safeagent.model.graph import Expr

Point = Mapping[Expr, Fraction]


class Defeat(NamedTuple):
    """How an action fails."""

    kind: Literal[
        "not offered", "undefined", "beyond limits", "unsafe", "leaves region", "rises", "falls too little",
        "decays too slowly",
    ]  # fmt: skip
    words: str

    @property
    def inadmissible(self) -> bool:
        """It fails whatever the Lyapunov function is."""
        return self.kind in ("not offered", "undefined", "beyond limits", "unsafe")


_FAULTS = {
    Fault.NONE: None,
    Fault.UNDEFINED: Defeat("undefined", "is undefined, or asks for an input beyond its limits"),
    Fault.UNSAFE: Defeat("unsafe", "leaves the safe set"),
    Fault.OUT_OF_RANGE: Defeat("unsafe", "ends outside the ranges"),
}


def satisfies(variables: Sequence[Variable], point: Point, predicate: Expr) -> bool:
    """Whether `point` surely gives each variable a value that it can take, and makes `predicate` true."""
    whole = all(point[v.symbol].denominator == 1 for v in variables if v.integer)
    return whole and exact.holds(g.all_of(predicate, *(v.contains() for v in variables)), point) is True


def refutes(ob: Obligation, point: Point) -> bool:
    return satisfies(ob.variables, point, g.negate(ob.statement))


def needs_action(core: Core, task: Task, level: Fraction | None, point: Point) -> bool:
    """Whether `point` is surely certified and outside the goal. `level` may be any number at or below the true one."""
    return satisfies(core.states, point, g.all_of(task.defined, o.in_need(core, task, level)))


def defeats(duty: Duty, point: Point, substeps: int) -> Defeat | None:
    """Why the action surely fails from `point`, which also holds a value for each disturbance. None if it may not.

    The level may be any number at or above the true one. This knows nothing of `within`: see rules/horizon.py.
    """
    core, task, action, _, disturbances = duty
    if not satisfies(disturbances, point, g.TRUE):
        return None
    offered = exact.holds(action.when, point)
    if offered is False:
        return Defeat("not offered", "is not offered")
    if offered is None and task.require == "all":  # Its failure would refute the task only if it is offered.
        return None
    if exact.holds(g.all_of(action.defined, *core.closed(action, [core.defined])), point) is False:
        return Defeat("undefined", "is undefined")
    if exact.holds(within_limits(core, action), point) is False:
        return Defeat("beyond limits", "asks for an input beyond its limits")
    if _decays_too_slowly(duty, point):
        return Defeat("decays too slowly", "lets L decay too slowly")
    if core.time == "step" and core.samples == 1:
        return _by_one_step(duty, point)
    if can_integrate(core):
        return _by_the_flow(duty, point, substeps)
    return None


def _falls_short(task: Task, rises: bool) -> Defeat:
    """The failure of an action that may be admissible."""
    if task.goal is None:
        return Defeat("leaves region", "leaves the certified region")
    if rises:
        return Defeat("rises", "raises L")
    return Defeat("falls too little", f"lowers L by less than {float(task.min_drop):g}")


def _decays_too_slowly(duty: Duty, point: Point) -> bool:
    """Under continuous feedback, the rate of L along the field is above -decay * L.

    That is the true rate of L only if the state moves as the field says: nothing switches there, and the state is
    neither on a limit, which may hold it still, nor on the seam of an angle.
    """
    core, task, action, *_ = duty
    if task.decay is None or core.time != "continuous":
        return False
    L = task.lyapunov or g.ZERO
    rate = derivative(L, dict(zip(core.symbols, core.closed(action, core.dynamics), strict=True)))
    ends = [end for s in core.states if s.saturate or s.periodic for end in g.atoms(s.contains())]
    moves_freely = g.all_of(differentiable(L), differentiable(rate), *(g.lt(end.args[0]) for end in ends))
    return exact.holds(g.all_of(moves_freely, g.lt(-rate, task.decay * L)), point) is True


def _by_one_step(duty: Duty, point: Point) -> Defeat | None:
    """For an action that is one step of a map: the very condition that a proof needs is false at `point`."""
    core, task, action, level, _ = duty
    delta, change = None if task.goal is None else task.min_drop, o.change_of(core, task, action)
    step = o.step_conditions(core, task, action, level, delta, task.lyapunov or g.ZERO, change)
    if exact.holds(step.descends, point) is not False:
        return None
    may_end_here = g.all_of(task.safe, g.any_of(task.goal or g.FALSE, core.in_range))
    if exact.holds(core.at(o.successor(core, action), [may_end_here])[0], point) is False:
        return Defeat("unsafe", "leaves the safe set or the ranges")
    return _falls_short(task, rises=exact.holds(g.lt(-change), point) is True)


def _by_the_flow(duty: Duty, point: Point, substeps: int) -> Defeat | None:
    """No path from `point` enters the goal, and each is either inadmissible or ends with L too high."""
    core, task, action, level, disturbances = duty
    states, constants_first = (
        np.array([exact.bounds(g.const(point[v.symbol])) for v in variables]).reshape(-1, 2)
        for variables in (core.states, sorted(disturbances, key=lambda w: not w.constant))
    )
    flow = ValidatedFlow(program(core, task, action, disturbances, derivative), substeps, refute=True)
    paths = flow.follow(states[None, :, 0], states[None, :, 1], constants_first)
    if paths.undecided[0]:
        return None
    if not len(paths.ends.source):
        return _FAULTS[Fault(int(paths.fault[0]))]
    c, least_change = o.level_of(task, level), paths.change.low[0]
    if task.goal is None:
        fails = c is not None and paths.after.low[0] > exact.bounds(c)[1]
    else:
        fails = least_change > -exact.float_below(task.min_drop)
    return _falls_short(task, rises=least_change > 0) if fails else None
