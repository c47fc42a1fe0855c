"""The name `time`. It becomes a state only if something other than a claim reads it."""

from dataclasses import replace

from safeagent.model import graph as g
from safeagent.model.core import Claim, Core, Start, Task, Variable
from safeagent.model.errors import ModelError
from safeagent.model.graph import Expr


def with_clock(core: Core, time: Expr) -> Core:
    """`core`, in which `time` is still free, with that variable declared wherever it is read."""
    clock = Variable(time.data[0], g.ZERO, None if core.within is None else g.const(core.within), time.integer)
    readers = [key for key, parts in _parts(core).items() if time in g.variables(*parts)]
    if not readers:
        return replace(core, claims=tuple(_over_time(claim, clock) for claim in core.claims))
    if core.tasks and core.within is None:
        raise ModelError(
            f"{readers[0]}: this reads `time`, which needs task.within to say how long the promise lasts. "
            f"For a promise with no end, declare a periodic state whose rate is 1."
        )
    clock = replace(clock, clock=True)
    tick = [time + 1 if core.time == "step" else g.ONE] if core.dynamics else []
    return replace(
        core,
        states=(*core.states, clock),
        dynamics=(*core.dynamics, *tick),
        reset=(*core.reset, time),
        tasks=tuple(_from_zero(task, core, clock) for task in core.tasks),
    )


def _over_time(claim: Claim, clock: Variable) -> Claim:
    reads = clock.symbol in g.variables(*claim.given, claim.show)
    return replace(claim, variables=(*claim.variables, clock)) if reads else claim


def _from_zero(task: Task, core: Core, clock: Variable) -> Task:
    starts = (Start(core.states, task.safe),) if task.starts is None else task.starts
    zero = replace(clock, high=g.ZERO)
    return replace(task, starts=tuple(Start((*start.ranges, zero), start.condition) for start in starts))


def _parts(core: Core) -> dict[str, list[Expr]]:
    """Every expression of the model but the claims, by the table that it comes from."""
    tasks = [part for t in core.tasks for part in (t.safe, t.goal, t.lyapunov, t.defined, t.distance)]
    tasks += [start.condition for task in core.tasks for start in task.starts or ()]
    return {
        "step" if core.time == "step" else "flow": [*core.dynamics, core.defined],
        "reset": [*core.reset, core.reset_defined],
        "actions": [part for action in core.actions for part in (*action.law, action.when, action.defined)],
        "task": [part for part in (*tasks, *core.candidates.values()) if part is not None],
        "setpoint": [part for setpoint in core.setpoints for part in setpoint.guess],
        "cost": [core.cost.rate, core.cost.sample, core.cost.terminal],
        "search": [] if core.heuristic is None else [core.heuristic],
    }
