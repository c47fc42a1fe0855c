"""Confirm a counterexample, in the same arithmetic that confirms a proof."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import can_integrate, program, within_limits
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.check.steps.sample import Fault
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task, Variable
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
    whole = all(point[v.symbol].denominator == 1 for v in variables if v.integer)
    return whole and exact.holds(g.all_of(predicate, *(v.contains() for v in variables)), point) is True


def refutes(ob: Obligation, point: Point) -> bool:
    return satisfies(ob.variables, point, g.negate(ob.statement))


def needs_action(core: Core, task: Task, level: Fraction | None, point: Point) -> bool:
    return satisfies(core.states, point, g.all_of(task.defined, o.in_need(core, task, level)))


def defeats(
    core: Core,
    task: Task,
    action: Action,
    level: Fraction | None,
    disturbances: tuple[Variable, ...],
    point: Point,
    substeps: int,
) -> Defeat | None:
    """Why `action` surely fails from `point`, which also holds a value for each disturbance. None if it may not.

    `level` may be any number at or above the true one.
    """
    if not satisfies(disturbances, point, g.TRUE):
        return None
    if exact.holds(action.when, point) is False:
        return Defeat("not offered", "is not offered")
    if exact.holds(g.all_of(action.defined, *core.closed(action, [core.defined])), point) is False:
        return Defeat("undefined", "is undefined")
    if exact.holds(within_limits(core, action), point) is False:
        return Defeat("beyond limits", "asks for an input beyond its limits")
    delta, rises = None if task.goal is None else task.min_drop, Defeat("rises", "raises L")
    too_little = (
        Defeat("leaves region", "leaves the certified region")
        if delta is None
        else Defeat("falls too little", f"lowers L by less than {float(delta):g}")
    )
    if task.decay is not None and core.time == "continuous":
        L = task.lyapunov or g.ZERO
        rate = derivative(L, dict(zip(core.symbols, core.closed(action, core.dynamics), strict=True)))
        if exact.holds(g.lt(-rate, task.decay * L), point) and not any(n.op == "ite" for n in g.order([rate])):
            return Defeat("decays too slowly", "lets L decay too slowly")
    if core.time == "step" and core.samples == 1:
        step = o.step_conditions(
            core, task, action, level, delta, task.lyapunov or g.ZERO, o.change_of(core, task, action)
        )
        if exact.holds(step.descends, point) is not False:
            return None
        after = core.at(o.successor(core, action), [g.all_of(task.safe, g.any_of(task.goal or g.FALSE, core.in_range))])
        if exact.holds(after[0], point) is False:
            return Defeat("unsafe", "leaves the safe set or the ranges")
        return rises if delta and exact.holds(g.lt(-o.change_of(core, task, action)), point) else too_little
    if not can_integrate(core):
        return None
    plan = program(core, task, action, disturbances, derivative)
    states, rest = (
        np.array([exact.bounds(g.const(point[v.symbol])) for v in variables]).reshape(-1, 2)
        for variables in (core.states, sorted(disturbances, key=lambda w: not w.constant))
    )
    paths = ValidatedFlow(plan, substeps, refute=True).follow(states[None, :, 0], states[None, :, 1], rest)
    if paths.undecided[0]:
        return None
    if not len(paths.ends.source):
        return _FAULTS[Fault(int(paths.fault[0]))]
    c, change, after = o.level_of(task, level), paths.change.low[0], paths.after.low[0]
    fails = change > -exact.float_below(delta) if delta else after > (np.inf if c is None else exact.bounds(c)[1])
    return None if not fails else rises if delta and change > 0 else too_little
