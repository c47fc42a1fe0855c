"""The tube of one plan, as a single kernel that allocates nothing."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from safeagent.check.rules.recovery_sets import Target, value_in
from safeagent.check.steps.intervals import INF, down, middle_of, up
from safeagent.check.tube import flow
from safeagent.check.tube import forms as f
from safeagent.check.tube.evaluate import Formulas, evaluate
from safeagent.check.tube.flow import Workspace
from safeagent.check.tube.forms import Forms
from safeagent.check.tube.sample import Fault, Stages, follow
from safeagent.compiling.jit import lean_inline, lean_kernel, subroutine

HELD = -1  # In place of an action: given inputs, for one sample.
_PAUSE = 3  # After a costly test of the target has failed, so many actions go by without one.


class Ending(IntEnum):
    CERTIFIED = 0  # Every path is admissible, and then in the target,
    ARRIVED = 1  # or in the goal.
    SHORT = 2  # Every path is admissible as far as the actions go.
    FAULT = 3  # That was not shown.
    EXCLUDED = 4  # No state of the start is admissible.


class Model(NamedTuple):
    stages: Stages  # Their last loose variable says which action is under way.
    target: Target
    fixed: Formulas  # The condition on the parameters.
    gaps: Formulas  # Values that are below zero on an admissible path. Only for `cuts`.
    h: float
    substeps: int
    generators: int
    samples: int  # In an action.


class Sheet(NamedTuple):
    """A plan for the kernel to follow, and what it writes down on the way."""

    start: np.ndarray  # (states and unknown constants, 2): a box.
    inputs: np.ndarray  # (inputs, 2): a value to hold and a radius around it.
    actions: np.ndarray
    first: np.ndarray  # (samples, states, 2): boxes that hold every path after each sample of the first action.
    cuts: np.ndarray  # (gaps, 1 + inputs): the most that a gap reached at a fault, and its change over each radius.
    spans: np.ndarray  # One row, for `follow`.


@lean_inline
def _set(forms: Forms, row: int, middle: float, radius: float, low: float, high: float) -> None:
    """A coordinate with a symbol of its own."""
    symbols = forms.symbols[0]
    forms.terms[row, symbols.count] = radius
    symbols.count += 1
    symbols.kept = forms.about[row].width = symbols.count
    f.finish(forms, row, middle, 0.0, low, high)


@lean_inline
def _place(work: Workspace, sheet: Sheet, holds: bool) -> None:
    """The first symbols are those of the held inputs, if there are any."""
    now, symbols, given = work.now, work.now.symbols[0], len(sheet.start)
    symbols.round = symbols.kept = symbols.count = 0
    for row in range(len(now.about)):
        f.set_interval(now, row, 0.0, 0.0)
    for k in range(len(sheet.inputs) if holds else 0):
        value, radius = sheet.inputs[k, 0], sheet.inputs[k, 1]
        _set(now, given + k, value, radius, down(value - radius), up(value + radius))
    for row in range(given):
        low, high = sheet.start[row, 0], sheet.start[row, 1]
        middle, radius = middle_of(low, high)
        if low < high and radius < INF:
            _set(now, row, middle, radius, low, high)
        else:
            f.set_interval(now, row, low, high)
    for motion in work.motion:
        motion.low = motion.high = 0.0
    for sample in range(len(sheet.first)):
        for row in range(sheet.first.shape[1]):
            sheet.first[sample, row, 0], sheet.first[sample, row, 1] = -INF, INF
    for cut in range(len(sheet.cuts)):
        sheet.cuts[cut, 0] = -INF


@subroutine
def _note_gaps(code: Formulas, work: Workspace, source: Forms, cuts: np.ndarray) -> None:
    flow.load(code, work, source, True)
    evaluate(code, work.nodes, work.operands, 0)
    for k in range(len(cuts)):
        row = code.tape.roots[k]
        if work.nodes.about[row].high > cuts[k, 0]:
            cuts[k, 0] = work.nodes.about[row].high
            for j in range(1, cuts.shape[1]):
                cuts[k, j] = work.nodes.terms[row, j - 1]


@lean_kernel
def follow_plan(
    model: Model, work: Workspace, sheet: Sheet, length: int, ceiling: float, fall: float
) -> tuple[int, int, float, int, bool]:
    """Follow the first `length` actions, until the tube is in the goal, or in the target at the end of an action.

    It goes on past the target while L is above `ceiling`, less `fall` for each sample so far. Only with no actions is
    the start itself tested against the target or the goal. Returns an Ending, the actions begun, a bound on L, the
    samples computed, and whether the start may be in the goal.

    After a fault it follows held inputs for as long as the fault lasts, to find how far each gap is exceeded.
    """
    holds = length > 0 and sheet.actions[0] == HELD
    _place(work, sheet, holds)
    flow.load(model.fixed, work, work.now, False)
    evaluate(model.fixed, work.nodes, work.operands, 0)
    fixed = work.nodes.about[model.fixed.tape.roots[0]].low == 1.0
    outcome = follow(model.stages, work, model.h, model.substeps, model.generators, sheet.spans[:0])
    faulty, near_goal = outcome.fault != Fault.NONE or not fixed, outcome.may_have_arrived
    if not length:
        if faulty:
            return Ending.EXCLUDED.value if outcome.certain else Ending.FAULT.value, 0, INF, 0, near_goal
        if outcome.arrived:
            return Ending.ARRIVED.value, 0, -INF, 0, True
        value = value_in(model.target, work)[0]
        return Ending.CERTIFIED.value if value < INF else Ending.SHORT.value, 0, value, 0, near_goal
    done = pause = 0
    for number in range(length):
        action = sheet.actions[number]
        work.loose[-1, 0] = work.loose[-1, 1] = action
        for sample in range(1 if action == HELD else model.samples):
            outcome = follow(model.stages, work, model.h, model.substeps, model.generators, sheet.spans)
            done += 1
            if outcome.fault == Fault.LOST:
                return Ending.FAULT.value, number + 1, INF, done, near_goal
            if outcome.fault != Fault.NONE:
                faulty = True
                if holds:
                    _note_gaps(model.gaps, work, work.now, sheet.cuts)
                    if model.substeps and outcome.samples:
                        _note_gaps(model.gaps, work, work.between, sheet.cuts)
            if not outcome.samples:
                return Ending.FAULT.value, number + 1, INF, done, near_goal
            for row in range(sheet.first.shape[1] if number == 0 else 0):
                form = work.now.about[row]
                sheet.first[sample, row, 0], sheet.first[sample, row, 1] = form.low, form.high
            if outcome.arrived and not faulty:
                return Ending.ARRIVED.value, number + 1, -INF, done, near_goal
        if faulty and not (holds and outcome.fault != Fault.NONE):
            return Ending.FAULT.value, number + 1, INF, done, near_goal
        pause -= 1
        if not faulty and (pause < 0 or number == length - 1):
            value, costly = value_in(model.target, work)
            if value < INF and value <= ceiling - fall * done:
                return Ending.CERTIFIED.value, number + 1, value, done, near_goal
            pause = _PAUSE if costly else 0
    return Ending.FAULT.value if faulty else Ending.SHORT.value, length, INF, done, near_goal
