"""What can be promised from a first state, and the monitor."""

import numpy as np

from safeagent.check.realtime.follow import Ending, decide, follow_plan, place, possibly, surely
from safeagent.check.realtime.forms import Stage
from safeagent.check.realtime.sensing import MOST_SIDES, carry, cut_at_seams, fill_box, is_well_formed, strays
from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine
from safeagent.shield import memory as m
from safeagent.shield.memory import BREACH_UNIT, OUTSIDE, WHOLE_ACTION, Breach, Status
from safeagent.shield.recovery import keeping as k
from safeagent.shield.recovery.clock import Ceiling, actions_begun, rise, samples_left, value_of
from safeagent.shield.recovery.planner import attempt_action
from safeagent.shield.recovery.recovery import Recovery
from safeagent.shield.recovery.search import NO_ACTION
from safeagent.shield.recovery.state import ELAPSED, END, KEPT, LENGTH, NEXT, RULING, VIOLATED, fill

Array = np.ndarray
_PERHAPS = 0.5  # In memory[ARRIVED].


@subroutine
def _flaw(r: Recovery, row: Array) -> int:
    """The Status of a row that is no state at all. CERTIFIED if it may be one."""
    for j in range(len(row)):
        if not abs(row[j]) < INF:
            return Status.NOT_FINITE.value
    return Status.CERTIFIED.value if is_well_formed(r.sensors, row) else Status.OUT_OF_RANGE.value


@inline
def _fault(r: Recovery, memory: Array, run: Array) -> int:
    """What is surely wrong with a measurement. UNCERTIFIED if nothing is."""
    flaw, box = _flaw(r, k.row_of(r, memory)), r.planner.model.sheet.box
    if flaw >= OUTSIDE:
        return flaw
    k.set_out(r, r.planner, memory, run, True)  # A setpoint that is not allowed may still be moved.
    for j in range(len(box)):
        if box[j, 0] > r.sensors[j].high or box[j, 1] < r.sensors[j].low:
            return Status.OUT_OF_RANGE.value
    return Status.UNSAFE.value if k.assess(r).ending == Ending.EXCLUDED else Status.UNCERTIFIED.value


@subroutine
def _may_hold(r: Recovery, memory: Array, stage: Stage, root: int, lenient: bool) -> bool:
    """Whether a condition may hold in the box on the sheet, on some side of the seams. It cuts that box."""
    model = r.planner.model
    for sides in range(MOST_SIDES):
        if not cut_at_seams(model.sheet.box, r.sensors, k.row_of(r, memory), memory[m.ROUNDING], lenient, sides):
            break
        if place(model, False):
            decide(model.forms, stage)
            if possibly(model.forms, stage, root):
                return True
    return False


@subroutine
def _is_start(r: Recovery, memory: Array, trusting: bool) -> bool:
    """Whether the box on the sheet may hold a start or, unless `trusting`, holds nothing else."""
    model = r.planner.model
    if trusting:
        return _may_hold(r, memory, model.start, 0, False)
    if not place(model, False):
        return False
    decide(model.forms, model.start)
    return surely(model.forms, model.start, 0)


@inline
def _find_first_plan(r: Recovery, memory: Array, run: Array, trusting: bool) -> None:
    p, clock = r.planner, r.planner.clock
    spare = 0.0 if run[RULING] > 0 else INF  # What the certificate accepts may be a start, whose step bound must hold.
    ceiling = Ceiling(k.kept_value(r, memory, run), spare, samples_left(clock, actions_begun(clock, memory, 0, 0)))
    found = attempt_action(p, r.origin, NO_ACTION, ceiling)
    if found or (k.set_out(r, p, memory, run, True) and attempt_action(p, r.origin, NO_ACTION, ceiling)):
        k.keep(r, memory, run, p.tally[0].end, p.tally[0].length)
    elif run[RULING] == 0 and r.lasting != NO_ACTION:
        k.set_out(r, p, memory, run, False)
        if _is_start(r, memory, trusting):
            k.keep(r, memory, run, INF, 0)


@inline
def _doubts_goal(r: Recovery, memory: Array, run: Array, trusting: bool) -> bool:
    """The certificate takes an uncertified state that may be in the goal to be in it. That holds only for a start."""
    sensed = False
    for j in range(len(r.sensors)):
        sensed |= r.sensors[j].error > 0.0
    if not (sensed and memory[m.STATUS] == Status.GOAL.value):
        return False
    k.set_out(r, r.planner, memory, run, False)
    return k.assess(r).ending != Ending.ARRIVED and not _is_start(r, memory, trusting)


@inline
def _is_kept(r: Recovery, memory: Array, run: Array) -> bool:
    """Whether every state that fits the measurement is in what the certificate keeps in its goal."""
    k.set_out(r, r.keeper, memory, run, False)
    return follow_plan(r.keeper.model, np.int64(0), INF, 0.0).ending == Ending.CERTIFIED


@subroutine
def enter(r: Recovery, memory: Array, run: Array, first: bool) -> None:
    """Find out what can be promised from the measurement, with nothing known of the past."""
    run[RULING] = run[KEPT] = memory[m.LEFT] = 0.0
    k.see_laws(r, memory)
    accepted = len(r.certificate) > 0 and k.hand_over(r, memory, run) < OUTSIDE
    # As in a plain episode, a first measurement that may come from a start is taken to. But what is a start depends
    # on the setpoints, and those may be the shield's own guess. Nobody vouches for a later state.
    trusting = first and len(r.setpoints.columns) == 0
    if accepted and _doubts_goal(r, memory, run, trusting):
        accepted, memory[m.ARRIVED] = False, _PERHAPS
    if accepted and not k.may_plan(r, memory, run):
        if not (first or memory[m.STATUS] == Status.GOAL.value or _is_kept(r, memory, run)):
            run[RULING], memory[m.STATUS] = 0.0, Status.UNCERTIFIED.value
        return
    if not (accepted and trusting):
        run[RULING], memory[m.STATUS] = 0.0, _fault(r, memory, run)
        if memory[m.STATUS] != Status.UNCERTIFIED.value:
            return
    k.set_out(r, r.planner, memory, run, False)
    here = k.assess(r)
    if here.ending <= Ending.ARRIVED and accepted:
        run[RULING] = 1.0
    elif here.ending == Ending.ARRIVED and not len(r.certificate):
        memory[m.ARRIVED], memory[m.STATUS] = 1.0, Status.GOAL.value
    elif here.ending == Ending.CERTIFIED and not len(r.certificate):
        k.keep(r, memory, run, here.value, 0)
    elif not ((trusting or here.ending == Ending.SHORT) and k.keep_stored(r, memory, run)):  # It assumes the range.
        _find_first_plan(r, memory, run, trusting)
    if run[RULING] + run[KEPT] > 0:
        memory[m.STATUS] = Status.CERTIFIED.value


@inline
def _end_plan(r: Recovery, memory: Array, run: Array, value: float, finished: bool) -> int:
    """At the end of an action, hand over if the plan is finished, or if L is certified at no more than its value."""
    clock = r.planner.clock
    lower = not clock.has_goal or rise(clock, value_of(clock, value, 0), k.kept_value(r, memory, run)) <= 0.0
    if not (finished or (value < INF and lower)):
        return Breach.NONE.value
    status = k.hand_over(r, memory, run)
    if status >= OUTSIDE and finished and run[END] < INF:
        memory[m.STATUS] = status
        return Breach.LEFT.value
    return Breach.NONE.value


@inline
def _advance(r: Recovery, memory: Array, run: Array, samples: float) -> int:
    """So many samples of the kept plan's action have passed. Returns the Breach, and sets the status."""
    model, row, rounding, left = r.planner.model, k.row_of(r, memory), memory[m.ROUNDING], memory[m.LEFT]
    run[ELAPSED] += min(samples, left)
    memory[m.LEFT] = max(left - samples, 0.0)
    memory[m.STATUS] = Status.RUNNING.value if memory[m.LEFT] > 0 else Status.CERTIFIED.value
    flaw = _flaw(r, row)
    if flaw >= OUTSIDE:
        memory[m.STATUS] = flaw
        return Breach.LEFT.value
    first = r.places.expected + 2 * model.own * int(run[ELAPSED] - 1)
    finished = samples >= left and run[NEXT] == run[LENGTH]
    expected, box = run[first : first + 2 * model.own], model.sheet.box
    carry(run[r.places.estimate :], r.sensors, expected)
    fill_box(box, r.sensors, row, run[r.places.estimate :], rounding, True)
    here, breach = k.assess(r), Breach.NONE.value
    if here.ending == Ending.EXCLUDED:
        memory[m.STATUS], breach = Status.UNSAFE.value, Breach.LEFT.value
    for j in range(len(box)):
        breach = Breach.STRAYED.value if box[j, 0] > box[j, 1] else breach
    breach = Breach.STRAYED.value if strays(r.sensors, row, rounding, expected) else breach
    breach = Breach.OVERRAN.value if samples > left else breach
    # A plant that runs whole actions stops at the goal, which may be before the sample that was expected. And where
    # the sensor left open whether the promise had ended, trouble is the evidence that it has.
    near_goal = here.near_goal and _may_hold(r, memory, model.entry, 1, True)
    stopped = near_goal and min(samples, left) > 1 and breach == Breach.STRAYED
    arrived = here.ending == Ending.ARRIVED or (finished and run[END] == -INF)
    needs_stored = breach == Breach.NONE and finished and not arrived and len(r.stored.firsts) > 0
    if needs_stored and not k.keep_stored(r, memory, run):
        memory[m.STATUS], breach, stopped = Status.UNCERTIFIED.value, Breach.LEFT.value, near_goal
    excused = r.ends_at_goal and breach != Breach.NONE and (memory[m.ARRIVED] > 0 or stopped)
    if r.ends_at_goal and near_goal:
        memory[m.ARRIVED] = _PERHAPS
    if excused or (breach == Breach.NONE and arrived):
        memory[m.ARRIVED], memory[m.STATUS], run[KEPT], memory[m.LEFT] = 1.0, Status.GOAL.value, 0.0, 0.0
        return Breach.NONE.value
    if breach != Breach.NONE or memory[m.LEFT] > 0 or not len(r.certificate):
        return breach
    return _end_plan(r, memory, run, here.value, finished)


@subroutine
def conclude(r: Recovery, memory: Array, run: Array, breach: int) -> int:
    """From what the monitor found. Returns the Breach and its status, as `steps.see` does."""
    status = int(memory[m.STATUS])
    fill(run[r.places.mask : r.places.estimate], 0.0)
    if breach != Breach.NONE:
        run[VIOLATED], run[RULING], run[KEPT], memory[m.LEFT] = 1.0, 0.0, 0.0, 0.0
    # The bounds that the starts put on a hidden state hold for the first state only.
    may_enter = r.persists if run[VIOLATED] > 0 else r.measures_all
    if (status >= OUTSIDE or breach != Breach.NONE) and may_enter:
        enter(r, memory, run, False)
    memory[m.BREACH] = breach
    return status + BREACH_UNIT * breach


@inline
def observe(r: Recovery, memory: Array, run: Array, samples: float) -> int:
    """Run the monitor on the row, so many samples after the last, and `conclude`."""
    breach = Breach.NONE.value
    if run[RULING] > 0:
        k.look(r.certificate, memory, samples)
        breach = int(memory[m.BREACH])
    else:
        k.see_laws(r, memory)
        if run[KEPT] > 0:
            breach = _advance(r, memory, run, memory[m.LEFT] if samples == WHOLE_ACTION else samples)
        else:  # Nothing is promised any more.
            memory[m.LEFT] = 0.0
    return conclude(r, memory, run, breach)
