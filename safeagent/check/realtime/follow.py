"""The tube of one plan, sample after sample: the law, the flow in several steps, the jump, and the tests."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from safeagent.check.realtime.flow import Flow, forget, step
from safeagent.check.realtime.forms import Forms, Stage, evaluate, evaluate_rows, present_set, set_interval, tighten
from safeagent.check.realtime.target import Target, value_in
from safeagent.check.realtime.zonotope import assign, name_slack, open_block
from safeagent.check.steps.intervals import INF, down, middle_of, up, widened
from safeagent.check.steps.tape import Op
from safeagent.compiling.jit import inline, lean_kernel, subroutine

Array = np.ndarray

HELD = -1  # In place of an action: given inputs, for one sample.
PROBE = 2.0**-24  # A held input is verified with this share of its range around it, which gives the sensitivities.
_AHEAD = 10  # A clearing reaches so many steps ahead,
_FIRST_CLEARING = 3  # and none is tried in the first few, since many tubes are no longer.
_PAUSE = 3  # After a costly test of the target has failed, so many actions go by without one.


# One side of a box on which a test is known to pass; the set's own bounds, while that is tried; its last centre; and,
# for the first side, how many steps to wait before the next try.
CLEARING = np.dtype([(name, np.float64) for name in ("low", "high", "own_low", "own_high", "last", "wait")])


class Ending(IntEnum):
    CERTIFIED = 0  # Every path is admissible, and then in the target,
    ARRIVED = 1  # or in the goal.
    SHORT = 2  # Every path is admissible as far as the actions go.
    FAULT = 3  # That was not shown.
    EXCLUDED = 4  # No state of the start is admissible.


class Result(NamedTuple):
    ending: int
    actions: int  # How many were begun.
    value: float  # At least L at the end. -inf in the goal, and inf unless the plan is verified.
    samples: int  # The work done.
    near_goal: bool  # The start may be in the goal.

    @property
    def verified(self) -> bool:
        return self.ending <= Ending.ARRIVED


class Assignment(NamedTuple):
    stage: Stage  # A value for each target, and that those are defined.
    targets: Array


class Menu(NamedTuple):
    """The first two have a row for each action, and make up its Stage."""

    spans: Array
    roots: Array  # The value of each input; that those are defined; and that it is offered and within the limits.
    inputs: Array  # Their rows.


class Sheet(NamedTuple):
    """A plan to follow, and what is written down on the way."""

    box: Array  # (states, 2), with the parameters and setpoints.
    rounding: Array  # One number: the relative error of the states that laws will read, if they pass through float32.
    inputs: Array
    actions: Array
    first: Array  # (samples, states, 2): boxes that hold every path after each sample of the first action.
    cuts: Array  # (gaps, 1 + inputs): the most that a gap reached at a fault, and its slope in units of `scales`.


class Model(NamedTuple):
    """The coordinates are the states that change, the unknown constants, and the inputs.

    The loose variables are the parameters, and what is uncertain.
    """

    forms: Forms
    menu: Menu
    flow: Flow
    between: Stage  # One condition.
    jump: Assignment
    after: Stage  # A condition, and the goal.
    entry: Stage  # The same for the start, and then the condition on the parameters.
    start: Stage  # That of the task's starts.
    gaps: Stage  # Values that are below zero on an admissible path. Only for `cuts`.
    target: Target
    ranges: Array  # Of each coordinate and loose variable.
    scales: Array  # For each input.
    sensors: Array  # A SENSOR for each state.
    own: int  # How many states change.
    substeps: int  # A map has none.
    samples: int  # In an action.
    clear: Array  # (2, coordinates) of CLEARING: for `between`, and for `after`.
    sheet: Sheet


@inline
def _prepare(model: Model) -> None:
    """The rows that are the same in every tube."""
    f = model.forms
    for row in range(len(f.nodes)):
        if row < len(f.set.about):
            f.gradients[row, row] = 1.0
        elif row < len(model.ranges):
            set_interval(f, row, model.ranges[row, 0], model.ranges[row, 1])
        elif f.nodes[row].op == Op.CONST:
            set_interval(f, row, f.nodes[row].low, f.nodes[row].high)


@subroutine
def place(model: Model, holds: bool) -> bool:
    """Let the set be the sheet's box, and its inputs if it `holds` them. False if that is empty or too large."""
    f, z, sheet = model.forms, model.forms.set, model.sheet
    given = len(z.about) - len(sheet.inputs)
    filled = True
    if not z.used[0]:
        _prepare(model)
    for k in range(model.own, len(sheet.box)):
        set_interval(f, len(z.about) + k - model.own, sheet.box[k, 0], sheet.box[k, 1])
        filled &= sheet.box[k, 0] <= sheet.box[k, 1]
    z.used[0] = 0
    open_block(z, 0)
    for row in range(len(z.about)):
        x, low, high = z.about[row], 0.0, 0.0
        if row < given:
            bounds = sheet.box[row] if row < model.own else model.ranges[row]
            low, high = bounds[0], bounds[1]
        elif holds:
            value, radius = sheet.inputs[row - given], PROBE * model.scales[row - given]
            low, high = down(value - radius), up(value + radius)
        x.low, x.high = widened(low, high)
        x.centre, x.slack = middle_of(x.low, x.high)
        x.reach = 0.0
        filled &= low <= high
    name_slack(z, 0, len(z.about))
    open_block(z, 0)
    forget(model.flow)
    for k in range(len(model.clear)):
        model.clear[k, 0].low, model.clear[k, 0].wait = INF, _FIRST_CLEARING
    return present_set(f) and filled


@subroutine
def decide(f: Forms, stage: Stage) -> None:
    """Evaluate conditions: on intervals alone, which is cheap, and with gradients if that leaves any of them open."""
    evaluate(f, stage, False)
    for k in range(len(stage.roots)):
        if f.about[stage.roots[k]].low < f.about[stage.roots[k]].high:
            evaluate(f, stage, True)
            return


@inline
def surely(f: Forms, stage: Stage, root: int) -> bool:
    return f.about[stage.roots[root]].low == 1.0


@inline
def possibly(f: Forms, stage: Stage, root: int) -> bool:
    return f.about[stage.roots[root]].high == 1.0


@subroutine
def _note_gaps(model: Model) -> None:
    f, z, cuts = model.forms, model.forms.set, model.sheet.cuts
    given = len(z.about) - len(model.scales)
    evaluate(f, model.gaps, True)
    for k in range(len(cuts)):
        root = model.gaps.roots[k]
        if f.about[root].high >= max(cuts[k, 0], 0.0):
            tighten(f, root)
        if f.about[root].high >= max(cuts[k, 0], 0.0):
            cuts[k, 0] = f.about[root].high
            for j in range(len(model.scales)):
                change = 0.0
                for row in range(len(z.about)):
                    change += f.gradients[root, row] * z.generators[row, given + j]
                cuts[k, 1 + j] = change / PROBE


@inline
def _shown(model: Model, condition: int, holds: bool) -> bool:
    shown = model.forms.about[condition].low == 1.0
    if holds and not shown:
        _note_gaps(model)
    return shown


@inline
def _widen(f: Forms, stage: Stage, box: Array) -> bool:
    """Try the test on a box that reaches some way ahead of the set. True if it passes there, and no goal is there."""
    for row in range(len(f.set.about)):
        x, side = f.about[row], box[row]
        side.own_low, side.own_high, move = x.low, x.high, x.centre - side.last
        margin = abs(move) + (x.high - x.low) / 2
        x.low, x.high = widened(x.low - margin + _AHEAD * min(move, 0.0), x.high + margin + _AHEAD * max(move, 0.0))
        side.low, side.high = x.low, x.high
    evaluate(f, stage, False)
    for row in range(len(f.set.about)):
        f.about[row].low, f.about[row].high = box[row].own_low, box[row].own_high
    passes = surely(f, stage, 0) and not (len(stage.roots) > 1 and possibly(f, stage, 1))
    if not passes:
        box[0].low, box[0].wait = INF, _AHEAD / 2
    return passes


@inline
def _is_within(f: Forms, box: Array) -> bool:
    within = True
    for row in range(len(f.set.about)):
        within &= (box[row].low <= f.about[row].low) & (f.about[row].high <= box[row].high)
    return within


@subroutine
def _admissible(model: Model, stage: Stage, box: Array, holds: bool) -> bool:
    """The first condition of a stage. If it is passed over, its roots are as they were on the box."""
    f = model.forms
    box[0].wait -= 1
    passes = _is_within(f, box) or (box[0].wait < 0 and _widen(f, stage, box) and _is_within(f, box))
    for row in range(len(f.set.about)):
        box[row].last = f.about[row].centre
    if passes:
        return True
    box[0].low = INF
    decide(f, stage)
    return _shown(model, stage.roots[0], holds)


@subroutine
def _apply(f: Forms, targets: Array, roots: Array, exactly: bool) -> None:
    for k in range(len(targets)):
        new, old = f.set.values[k], f.about[roots[k]]
        new.centre, new.spread, new.slack, new.low, new.high = old.centre, old.spread, old.slack, old.low, old.high
        new.source = roots[k]
    assign(f.set, targets, f.gradients, exactly)


@inline
def _present_rounded(model: Model) -> None:
    """Let the law read each state as it is measured. Rounding may take that across a jump of the law, or a seam."""
    rounding = model.sheet.rounding[0]
    for row in range(model.own if rounding > 0.0 else 0):
        x, sensor = model.forms.about[row], model.sensors[row]
        if sensor.rounded:
            error = up(rounding * (max(-x.low, x.high) + sensor.error))
            if sensor.periodic and not (sensor.low < down(x.low - error) and up(x.high + error) < sensor.high):
                error = up(error + (sensor.high - sensor.low))
            x.slack = up(x.slack + error)
            x.low, x.high = widened(down(x.low - error), up(x.high + error))


@inline
def _drive(model: Model, action: int, holds: bool, exactly: bool) -> tuple[bool, bool]:
    """Give the inputs the values of a law. Returns as `_sample` does."""
    f, menu, count = model.forms, model.menu, len(model.scales)
    roots = menu.roots[action]
    _present_rounded(model)
    evaluate_rows(f, menu.spans[action, 0], menu.spans[action, 1], True)
    _apply(f, menu.inputs, roots, exactly)
    name_slack(f.set, len(f.set.about) - count, len(f.set.about))
    return present_set(f) and f.about[roots[count]].low == 1.0, _shown(model, roots[count + 1], holds)


@subroutine
def _sample(model: Model, action: int, now: int, holds: bool) -> tuple[bool, bool]:
    """Returns whether the set still encloses every path, and whether those are admissible."""
    f, z, jump = model.forms, model.forms.set, model.jump
    given, exactly = len(z.about) - len(model.scales), now == 1  # The probe of a held input is small, and must last.
    enclosed = fine = True
    if action != HELD:
        enclosed, fine = _drive(model, action, holds, exactly)
    if not enclosed:
        return False, False
    for _ in range(model.substeps):
        if not step(model.flow, f, exactly):
            return False, False
        fine &= _admissible(model, model.between, model.clear[0], holds)
        if not present_set(f):
            return False, False
    evaluate(f, jump.stage, True)
    _apply(f, jump.targets, jump.stage.roots, exactly)
    open_block(z, now)
    name_slack(z, 0, given)
    if not (present_set(f) and surely(f, jump.stage, len(jump.targets))):
        return False, False
    return True, _admissible(model, model.after, model.clear[1], holds) and fine


@inline
def _begin(model: Model, holds: bool) -> bool:
    """Clear the sheet, and test the start."""
    sheet = model.sheet
    for sample in range(len(sheet.first)):
        for row in range(model.own):
            sheet.first[sample, row, 0], sheet.first[sample, row, 1] = -INF, INF
    for k in range(len(sheet.cuts)):
        sheet.cuts[k, 0] = -INF
    if not place(model, holds):
        return False
    decide(model.forms, model.entry)
    return True


@inline
def _standing(model: Model, faulty: bool, near_goal: bool) -> Result:
    """Of the plan with no actions."""
    if faulty:
        ending = Ending.FAULT.value if possibly(model.forms, model.entry, 0) else Ending.EXCLUDED.value
        return Result(ending, 0, INF, 0, near_goal)
    if surely(model.forms, model.entry, 1):
        return Result(Ending.ARRIVED.value, 0, -INF, 0, True)
    value = value_in(model.target, model.forms)[0]
    return Result(Ending.CERTIFIED.value if value < INF else Ending.SHORT.value, 0, value, 0, near_goal)


@lean_kernel
def follow_plan(model: Model, length: int, ceiling: float, fall: float) -> Result:
    """Follow the first `length` actions, until the tube is in the goal, or in the target at the end of an action.

    While actions are left, it goes on past the target if L is above `ceiling`, less `fall` for each sample so far. Only
    with no actions is the start itself tested against the target or the goal.

    After a fault it follows held inputs for as long as the fault lasts, to find how far each gap is exceeded.
    """
    f, sheet = model.forms, model.sheet
    holds = length > 0 and sheet.actions[0] == HELD
    if not _begin(model, holds):
        return Result(Ending.FAULT.value, 0, INF, 0, False)
    faulty, near_goal = not (surely(f, model.entry, 0) and surely(f, model.entry, 2)), possibly(f, model.entry, 1)
    if not length:
        return _standing(model, faulty, near_goal)
    done = pause = 0
    for number in range(length):
        action, fine = sheet.actions[number], True
        for sample in range(1 if action == HELD else model.samples):
            done += 1
            enclosed, fine = _sample(model, action, done, holds)
            if not enclosed:
                return Result(Ending.FAULT.value, number + 1, INF, done, near_goal)
            faulty |= not fine
            for row in range(model.own if number == 0 else 0):
                sheet.first[sample, row, 0], sheet.first[sample, row, 1] = f.set.about[row].low, f.set.about[row].high
            if surely(f, model.after, 1) and not faulty:
                return Result(Ending.ARRIVED.value, number + 1, -INF, done, near_goal)
        if faulty and (fine or not holds):
            return Result(Ending.FAULT.value, number + 1, INF, done, near_goal)
        pause, is_last = pause - 1, number == length - 1
        if not faulty and (pause < 0 or is_last):
            value, costly = value_in(model.target, f)
            if value < INF and (is_last or value <= ceiling - fall * done):
                return Result(Ending.CERTIFIED.value, number + 1, value, done, near_goal)
            pause = _PAUSE if costly else 0
    return Result(Ending.FAULT.value if faulty else Ending.SHORT.value, length, INF, done, near_goal)
