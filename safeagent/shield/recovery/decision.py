"""Masks, and what becomes of a proposal. One that is not allowed as things stand needs a plan of its own."""

import numpy as np

from safeagent.check.realtime.follow import HELD
from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine
from safeagent.shield import memory as m
from safeagent.shield.memory import Status
from safeagent.shield.recovery import keeping as k
from safeagent.shield.recovery.clock import Ceiling, ceiling_over, count_action
from safeagent.shield.recovery.planner import (
    MOST_TAILS,
    Planner,
    attempt_action,
    attempt_nearby,
    attempt_wanted,
    distance,
    make_legal,
)
from safeagent.shield.recovery.recovery import Recovery
from safeagent.shield.recovery.state import KEPT, LENGTH, NEXT, RULING, WORK, copy

Array = np.ndarray


@inline
def _has_ended(r: Recovery, memory: Array, run: Array) -> bool:
    return memory[m.STATUS] == Status.GOAL.value and not k.is_refused(r, memory, run)


@subroutine
def _next_action(r: Recovery, memory: Array, run: Array, proposal: int) -> int:
    """The one that needs no new plan, unless the certificate rules."""
    if k.is_refused(r, memory, run):
        return r.fallback
    if _has_ended(r, memory, run):
        k.see_laws(r, memory)
        return k.begin(r.laws, r.scratch, proposal)
    if memory[m.LEFT] > 0:
        return int(memory[m.ACTION])
    return int(run[r.places.actions + int(run[NEXT])]) if run[KEPT] > 0 and run[NEXT] < run[LENGTH] else r.lasting


@subroutine
def _is_settled(r: Recovery, memory: Array, run: Array, action: int) -> bool:
    """Whether an action is allowed with no new plan."""
    return memory[m.ALLOWED + action] > 0 if run[RULING] > 0 else _next_action(r, memory, run, action) == action


@subroutine
def _ceiling(r: Recovery, p: Planner, memory: Array, run: Array, holds: bool) -> Ceiling:
    return ceiling_over(p.clock, memory, k.kept_value(r, memory, run), holds)


@subroutine
def _plan_for(r: Recovery, memory: Array, run: Array, action: int) -> bool:
    p, known = r.planner, run[r.places.mask :]
    if known[action] < 0 or not k.may_plan(r, memory, run):
        return False
    k.set_out(r, p, memory, run, not r.setpoints.read_by[action])
    found = attempt_action(p, r.origin, action, _ceiling(r, p, memory, run, False))
    known[action] = 1.0 if found else -1.0
    run[WORK] += MOST_TAILS * p.most - p.tally[0].left
    return found


@inline
def is_allowed(r: Recovery, memory: Array, run: Array, action: int, begun: bool) -> bool:
    """Once an action has `begun`, no plan is looked for until the next observation."""
    if _is_settled(r, memory, run, action):
        return True
    return not begun and (run[r.places.mask + action] > 0 or _plan_for(r, memory, run, action))


@inline
def filter_action(r: Recovery, memory: Array, run: Array, proposal: int) -> int:
    """Start the proposal if it is allowed, and else what the certificate or the kept plan would do. Returns that."""
    named = 0 <= proposal < len(r.setpoints.read_by)
    if named and not _is_settled(r, memory, run, proposal) and _plan_for(r, memory, run, proposal):
        k.adopt(r, memory, run, False)
    elif run[RULING] > 0:
        k.begin(r.certificate, memory, proposal if named else len(r.setpoints.read_by))
    else:
        k.follow(r, memory, run, _next_action(r, memory, run, max(proposal, 0)))
    return int(memory[m.ACTION])


@inline
def _nearest_law(r: Recovery, p: Planner, memory: Array, run: Array) -> int:
    """Of the actions that need no new plan, the one whose inputs are nearest to those wanted. They go to `safe`."""
    if run[RULING] == 0:
        action = _next_action(r, memory, run, 0)
        k.work_out_law(r, memory, action)
        copy(p.safe, k.inputs_of(r, memory))
        return action
    best, least = len(r.setpoints.read_by), INF
    for action in range(len(r.setpoints.read_by) + 1):  # The last stands for the one that descends most.
        if memory[m.ALLOWED + action] > 0 if action < len(r.setpoints.read_by) else least == INF:
            copy(r.scratch, memory)
            k.begin(r.certificate, r.scratch, action)
            away = distance(p, k.inputs_of(r, r.scratch))
            if away < least or action == len(r.setpoints.read_by):
                best, least = action, away
                copy(p.safe, k.inputs_of(r, r.scratch))
    return best


@subroutine
def _hold(r: Recovery, memory: Array, run: Array, inputs: Array) -> None:
    """Start inputs in the goal, where they need no plan."""
    copy(k.inputs_of(r, memory), inputs)
    if run[RULING] > 0:
        memory[m.DROP] = 0.0
        k.begin(r.certificate, memory, HELD)
    else:
        count_action(r.planner.clock, memory, True, 0.0)
        memory[m.ACTION], memory[m.LEFT] = HELD, 1.0


@inline
def filter_inputs(r: Recovery, memory: Array, run: Array, single: bool) -> int:
    """Start the given inputs if they leave the state recoverable, or else the nearest found that do, or a law.

    Returns the action, which is HELD unless it is a law.
    """
    holding = run[RULING] > 0 and memory[m.STATUS] == Status.HOLDING.value
    p = r.keeper if holding else r.planner
    copy(p.wanted, run[r.places.given :])
    finite = make_legal(p, p.wanted, single)
    if finite and _has_ended(r, memory, run):
        _hold(r, memory, run, p.wanted)
        return HELD
    tries, found, action = finite and (holding or k.may_plan(r, memory, run)), False, HELD
    ceiling = _ceiling(r, p, memory, run, True)
    if tries:
        k.set_out(r, p, memory, run, not holding)
        found = attempt_wanted(p, r.origin, ceiling)
    if not found:
        action = _nearest_law(r, p, memory, run)
        usual = int(run[KEPT] * (run[LENGTH] - run[NEXT])) * p.model.samples
        found = tries and distance(p, p.safe) != 0.0 and attempt_nearby(p, r.origin, ceiling, single, usual)
    run[WORK] += p.allowance - p.tally[0].left if tries else 0
    if found and holding:
        _hold(r, memory, run, p.inputs)
    elif found:
        k.adopt(r, memory, run, True)
    elif run[RULING] > 0:
        k.begin(r.certificate, memory, action)
    else:
        k.follow(r, memory, run, action)
    return int(memory[m.ACTION])
