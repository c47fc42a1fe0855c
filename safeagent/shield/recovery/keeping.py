"""The kept plan, and the handover to the certificate. For `memory` and `run`, see state.py.

At any time either the true state is certified, and the certificate's own rule decides as in a plain episode, or a plan
is kept that is verified for the true state, or nothing is promised.
"""

import numpy as np

from safeagent.check.realtime.follow import HELD, Result, follow_plan
from safeagent.check.realtime.sensing import fill_box
from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine
from safeagent.shield import kernels
from safeagent.shield import memory as m
from safeagent.shield.memory import OUTSIDE, WHOLE_ACTION, Status
from safeagent.shield.recovery.clock import (
    Value,
    actions_begun,
    count_action,
    least_value,
    rise,
    samples_left,
    value_of,
)
from safeagent.shield.recovery.planner import Planner, read_first
from safeagent.shield.recovery.recovery import Recovery
from safeagent.shield.recovery.setpoints import move
from safeagent.shield.recovery.state import ELAPSED, END, KEPT, LENGTH, NEXT, PLANS, RULING, VIOLATED, WORK, copy, fill
from safeagent.shield.recovery.stored import fetch

Array = np.ndarray


@subroutine
def look(tables: Array, memory: Array, samples: float) -> int:
    return kernels.look(tables, memory, samples)


@subroutine
def begin(tables: Array, memory: Array, proposal: int) -> int:
    """Start an action under the rule of a plain shield or, for HELD, the inputs in the memory."""
    if proposal == HELD:
        kernels.hold(tables, memory)
    else:
        kernels.act(tables, memory, proposal)
    kernels.drive(tables, memory)
    return int(memory[m.ACTION])


@inline
def row_of(r: Recovery, memory: Array) -> Array:
    return memory[r.places.row : r.places.inputs]


@inline
def inputs_of(r: Recovery, memory: Array) -> Array:
    return memory[r.places.inputs : r.places.after_inputs]


@inline
def is_refused(r: Recovery, memory: Array, run: Array) -> bool:
    return memory[m.STATUS] >= OUTSIDE or (run[VIOLATED] > 0 and not r.persists)


@inline
def may_plan(r: Recovery, memory: Array, run: Array) -> bool:
    """Not within an action, and not in a goal, which is left to the certificate."""
    return memory[m.STATUS] == Status.CERTIFIED.value and memory[m.PHASE] == 0 and not is_refused(r, memory, run)


@subroutine
def see_laws(r: Recovery, memory: Array) -> None:
    """Wrap the angles of the row, and leave it in the scratch memory, where the actions that it offers are allowed."""
    fill(r.scratch[: m.ALLOWED], 0.0)
    copy(row_of(r, r.scratch), row_of(r, memory))
    look(r.laws, r.scratch, WHOLE_ACTION)
    copy(row_of(r, memory), row_of(r, r.scratch))


@subroutine
def work_out_law(r: Recovery, memory: Array, action: int) -> None:
    """Its inputs, whether or not it is allowed."""
    see_laws(r, memory)
    r.scratch[m.ALLOWED + action] = 1.0
    begin(r.laws, r.scratch, action)
    copy(inputs_of(r, memory), inputs_of(r, r.scratch))


@subroutine
def set_out(r: Recovery, p: Planner, memory: Array, run: Array, moves: bool) -> bool:
    """Let plans start from the measurement. If it `moves` the setpoints, returns whether new ones were found."""
    copy(r.origin, row_of(r, memory))
    moved = moves and move(r.setpoints, r.origin)
    fill_box(p.model.sheet.box, r.sensors, r.origin, run[r.places.estimate :], memory[m.ROUNDING], False)
    p.model.sheet.rounding[0] = memory[m.ROUNDING]
    return moved


@subroutine
def assess(r: Recovery) -> Result:
    """The plan with no actions, from the box on the sheet."""
    return follow_plan(r.planner.model, np.int64(0), INF, 0.0)


@subroutine
def kept_value(r: Recovery, memory: Array, run: Array) -> Value:
    """That of the kept plan, or under the certificate a lower bound."""
    clock = r.planner.clock
    if run[KEPT] > 0:
        return value_of(clock, run[END], int(run[LENGTH] - run[NEXT]) * clock.samples)
    return least_value(clock, memory[m.LOWEST])


@subroutine
def keep(r: Recovery, memory: Array, run: Array, end: float, length: int) -> None:
    """The planner's plan, or with no actions that from a state where the certificate has taken over."""
    run[RULING], run[KEPT], run[END], run[NEXT], run[LENGTH] = 0.0, 1.0, end, 0.0, length
    run[PLANS] += 1
    copy(run[r.places.actions :], r.planner.actions[:length])
    copy(row_of(r, memory), r.origin)


@subroutine
def keep_stored(r: Recovery, memory: Array, run: Array) -> bool:
    """The certificate's own plan for the measurement, if it has one that meets the deadline."""
    clock = r.planner.clock
    rank, length = fetch(r.stored, row_of(r, memory), r.planner.actions)
    if rank < 0 or rank * clock.samples > samples_left(clock, actions_begun(clock, memory, 0, 0)):
        return False
    copy(r.origin, row_of(r, memory))
    keep(r, memory, run, float(rank - length), length)
    run[PLANS] -= 1  # That counts the plans that a log must show.
    return True


@subroutine
def adopt(r: Recovery, memory: Array, run: Array, holds: bool) -> None:
    """Keep the planner's plan, and start its first action, or its inputs."""
    p, clock, plan = r.planner, r.planner.clock, r.planner.tally[0]
    value = value_of(clock, plan.end, plan.length * clock.samples + int(holds))
    count_action(clock, memory, holds, rise(clock, value, kept_value(r, memory, run)))
    keep(r, memory, run, plan.end, plan.length)
    copy(run[r.places.expected : r.places.actions], p.first)
    run[NEXT], run[ELAPSED] = int(not holds), 0.0
    memory[m.ACTION], memory[m.LEFT] = HELD if holds else p.actions[0], 1 if holds else clock.samples
    if holds:
        copy(inputs_of(r, memory), p.inputs)
    else:
        work_out_law(r, memory, int(p.actions[0]))


@subroutine
def follow(r: Recovery, memory: Array, run: Array, action: int) -> None:
    """Go on with an action that needs no new plan. Its tube is for the monitor, and for the estimate."""
    model = r.planner.model
    if memory[m.LEFT] == 0:
        count_action(r.planner.clock, memory, False, 0.0)
        memory[m.ACTION], memory[m.LEFT], run[ELAPSED] = action, model.samples, 0.0
        if run[KEPT] > 0:
            run[NEXT], model.sheet.actions[0] = min(run[NEXT] + 1, run[LENGTH]), action
            set_out(r, r.planner, memory, run, False)
            run[WORK] += follow_plan(model, np.int64(1), INF, 0.0).samples
            read_first(model, run[r.places.expected :])
    work_out_law(r, memory, action)


@subroutine
def hand_over(r: Recovery, memory: Array, run: Array) -> int:
    """Let the certificate rule, if it accepts the measurement. Returns the status that it finds."""
    fresh = r.scratch[: len(memory)]
    copy(fresh, memory)
    fill(fresh[m.ROUNDING + 1 : m.ALLOWED], 0.0)  # Nothing is known of the past but the clock.
    fresh[m.SAMPLES_HELD] = memory[m.SAMPLES_HELD]
    status = look(r.certificate, fresh, WHOLE_ACTION)
    if status < OUTSIDE:
        copy(memory, fresh)
        run[RULING], run[KEPT] = 1.0, 0.0
    else:
        memory[m.ARRIVED], memory[m.PHASE] = fresh[m.ARRIVED], 0.0
    return status
