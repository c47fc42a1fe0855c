"""One sample of a `Program` on the pieces of LANES boxes: the law, the flow, the jump, and the tests.

A piece is a set of points (states, held inputs, unknown constants, varying disturbances, tally). Every path that is
still running lies in some piece. A varying disturbance may take a new value at any moment, so it has no generator,
and is never cut. A path stops once it has entered the goal.

To prove, each condition of admissibility must surely hold on every piece, or the box is undecided. To refute, a
piece is dropped where a condition surely fails, and the box is undecided if a path may enter the goal.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps import ode, pieces, zonotope
from safeagent.check.steps.affine import Forms, evaluate
from safeagent.check.steps.intervals import INF
from safeagent.check.steps.ode import Field
from safeagent.check.steps.pieces import JUMP, LAW, Pieces
from safeagent.check.steps.tape import Tape
from safeagent.check.steps.zonotope import Zonotope, one_of
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, smaller, some, where

AGES = 4  # For how many steps an error stays a generator.


class Fault(IntEnum):
    """Why paths were seen to be inadmissible."""

    NONE = 0
    UNDEFINED = 1  # Or an input is beyond its limits.
    UNSAFE = 2
    OUT_OF_RANGE = 3


class Stage(NamedTuple):
    """A `program.Stage` on tapes. Fields that are numbers name nodes."""

    conditions: Tape
    required: int
    gain: int  # -1 if the tally gains nothing.
    guards: np.ndarray  # (branches, most guards), padded with -1.
    values: Tape  # Its roots are, branch after branch, a value for each target.
    targets: np.ndarray
    labels: np.ndarray
    wraps: np.ndarray


class Flow(NamedTuple):
    field: Field
    substeps: int  # 0 for a map.
    along: int  # These name nodes of the field's tape. The `Program` says what each is.
    stays: int
    allowed: int
    interrupts: int


class Tests(NamedTuple):
    tape: Tape
    after: int
    goal: int
    in_range: int
    remainder: int
    lyapunov: int
    outside: np.ndarray  # Comparisons that hold outside the goal.


class Shape(NamedTuple):
    states: int
    lasting: int  # The coordinates before the varying disturbances. Each has a generator.
    epoch: int  # See `Program.epochs`.
    samples: int
    refute: bool


class Outcome(NamedTuple):
    """By block of boxes. The bounds are over the paths that end outside the goal, with low > high if there is none."""

    undecided: Any
    fault: Any
    change_low: Any  # In L.
    change_high: Any
    after_low: Any  # L at the end.
    after_high: Any
    deepest: Any  # The least change in L at any sample, on any path.
    small: Any  # The box is so small that its pieces are hardly ever merged.


class Scratch(NamedTuple):
    forms: Forms
    more_forms: Forms
    sets: Zonotope  # Two of them.


@inline
def _require(shape: Shape, found: Outcome, block: int, alive: Any, sure: Any, possible: Any, fault: int) -> Any:
    """Judge a condition of admissibility, and return the lanes that go on."""
    if shape.refute:
        found.fault[block] = where(alive & ~possible, fault, found.fault[block])
        return alive & possible & ~found.undecided[block]
    found.undecided[block] |= alive & ~sure
    return alive & ~found.undecided[block]


@subroutine
def _keep_where(
    tape: Tape, comparison: int, forms: Forms, z: Zonotope, alive: Any, lasting: int, spare: Zonotope
) -> Any:
    """Cut a piece down to where a comparison may hold, and return the lanes in which something is left."""
    alive &= forms.possible[comparison]
    gap = tape.operands[tape.nodes[comparison].first].node
    if some(alive & (forms.high[gap] > 0.0)):
        zonotope.cut(z, forms, gap, lasting, spare)
        alive &= zonotope.is_inhabited(z)
    return alive


@inline
def _assign(stage: Stage, branch: int, z: Zonotope, forms: Forms, new: Zonotope) -> None:
    """Give the targets the values of a branch, all at once."""
    count = len(stage.targets)
    if count:
        evaluate(stage.values, z.low, z.high, forms)
    for i in range(count):
        zonotope.assign(new, i, forms, stage.values.roots[branch * count + i], z)
    for i in range(count):
        zonotope.copy_row(new, i, z, stage.targets[i])


@subroutine
def _apply(
    stage: Stage,
    which: int,
    shape: Shape,
    sample: int,
    source: Pieces,
    count: int,
    target: Pieces,
    scratch: Scratch,
    found: Outcome,
    block: int,
) -> Any:
    """Cut each of `count` pieces by the branches of a stage, which cover every point. Returns the new count."""
    forms, spare, used = scratch.forms, one_of(scratch.sets, 0), np.int64(0)
    for slot in range(count):
        z, alive = one_of(source.sets, slot), source.alive[slot]
        if not some(alive):
            continue
        evaluate(stage.conditions, z.low, z.high, forms)
        sure, possible = forms.sure[stage.required], forms.possible[stage.required]
        alive = _require(shape, found, block, alive, sure, possible, Fault.UNDEFINED.value)
        if stage.gain >= 0:
            zonotope.add(z, len(z.low) - 1, 1.0, forms, stage.gain, z)
        for branch in range(len(stage.labels)):
            lanes = alive
            for i in range(stage.guards.shape[1]):
                if stage.guards[branch, i] >= 0:
                    lanes &= forms.possible[stage.guards[branch, i]]
            if not some(lanes):
                continue
            part = one_of(target.sets, used)
            zonotope.copy(z, part)
            pieces.copy_history(source.history, slot, target.history, used, lanes)
            for i in range(stage.guards.shape[1]):
                if stage.guards[branch, i] >= 0:
                    lanes = _keep_where(
                        stage.conditions, stage.guards[branch, i], forms, part, lanes, shape.lasting, spare
                    )
            _assign(stage, branch, part, scratch.more_forms, spare)
            label, wraps = stage.labels[branch], stage.wraps[branch]
            pieces.note_branch(target.history, used, which, label, wraps, sample, found.small[block])
            target.alive[used], target.in_range[used] = lanes & zonotope.is_inhabited(part), source.in_range[slot]
            used = pieces.settle(target, used, shape.lasting)
    return used


@inline
def _age(shape: Shape, z: Zonotope, turn: int, between_samples: bool) -> None:
    """Make each state's error a generator, in place of the oldest ones. After an epoch, in place of all that age.

    After the `lasting` generators come AGES groups that take turns, and then one group for each epoch, with a generator
    for each state in every group. Whichever are chosen, the set only grows.
    """
    n, first = shape.states, shape.lasting
    if between_samples and turn and turn % shape.epoch == 0:  # This epoch's generators are still zero.
        zonotope.renew_generators(z, n, first, first + AGES * n, first + (AGES + turn // shape.epoch - 1) * n)
    else:
        oldest = first + turn % AGES * n
        zonotope.renew_generators(z, n, oldest, oldest + n, oldest)


@subroutine
def _flow(
    flow: Flow, shape: Shape, sample: int, held: Pieces, slot: int, scratch: Scratch, found: Outcome, block: int
) -> None:
    """Carry one piece through the flow of a sample.

    A proof judges `along` on the box around whole paths. A refutation judges `allowed` where each step ends.
    """
    z, alive, forms = one_of(held.sets, slot), held.alive[slot], scratch.forms
    for substep in range(flow.substeps):
        if not some(alive):
            break
        if substep:
            _age(shape, z, sample + 1, False)
        enclosed = ode.advance(flow.field, forms, z, alive, one_of(scratch.sets, 0), one_of(scratch.sets, 1))
        found.undecided[block] |= alive & ~enclosed
        held.in_range[slot] &= forms.sure[flow.stays]
        sure = forms.sure[flow.along]
        if shape.refute:  # A path that is undefined somewhere fails anyway, so the step may assume that it is not.
            found.undecided[block] |= alive & forms.possible[flow.interrupts]
            evaluate(flow.field.tape, z.low, z.high, forms)
        alive = _require(shape, found, block, alive, sure, forms.possible[flow.allowed], Fault.UNSAFE.value)
        alive &= zonotope.is_inhabited(z)
    held.alive[slot] = alive


@subroutine
def _test(
    tests: Tests, shape: Shape, last: bool, current: Pieces, slot: int, scratch: Scratch, found: Outcome, block: int
) -> None:
    """The end of a sample, for one piece. What has entered the goal stops here."""
    z, alive, forms = one_of(current.sets, slot), current.alive[slot], scratch.forms
    measured, spare, tally = one_of(scratch.sets, 0), one_of(scratch.sets, 1), len(z.low) - 1
    evaluate(tests.tape, z.low, z.high, forms)
    alive = _require(
        shape, found, block, alive, forms.sure[tests.after], forms.possible[tests.after], Fault.UNSAFE.value
    )
    if shape.refute:
        found.undecided[block] |= alive & forms.possible[tests.goal]

    change, level = tally, tally - 1  # The rows of `measured` that get the change in L, and L.
    zonotope.copy_row(z, tally, measured, change)
    zonotope.add(measured, change, 1.0, forms, tests.remainder, z)
    found.deepest[block] = smaller(where(alive, measured.low[change], INF), found.deepest[block])
    if last:
        zonotope.assign(measured, level, forms, tests.lyapunov, z)

    alive &= ~forms.sure[tests.goal]
    for i in range(len(tests.outside)):
        alive = _keep_where(tests.tape, tests.outside[i], forms, z, alive, shape.lasting, spare)
    if last:
        sure, possible = forms.sure[tests.in_range] | current.in_range[slot], forms.possible[tests.in_range]
        alive = _require(shape, found, block, alive, sure, possible, Fault.OUT_OF_RANGE.value)
        found.change_low[block] = smaller(where(alive, measured.low[change], INF), found.change_low[block])
        found.change_high[block] = larger(where(alive, measured.high[change], -INF), found.change_high[block])
        found.after_low[block] = smaller(where(alive, measured.low[level], INF), found.after_low[block])
        found.after_high[block] = larger(where(alive, measured.high[level], -INF), found.after_high[block])
    current.alive[slot] = alive


class Sample(NamedTuple):
    shape: Shape
    law: Stage
    flow: Flow
    jump: Stage
    tests: Tests


@inline
def begin(plan: Sample, low: Any, high: Any, current: Pieces, forms: Forms) -> None:
    """Put a block of boxes in the first slot. The tally starts at minus the remainder, so the change in L is zero."""
    slot = 0
    z, tally = one_of(current.sets, slot), len(low)
    current.alive[slot], current.in_range[slot] = True, plan.flow.substeps > 0
    for k in range(tally):
        z.low[k], z.high[k] = larger(low[k], -INF), smaller(high[k], INF)  # A NaN is no bound.
    zonotope.restart(z, current.alive[slot], plan.shape.lasting)
    zonotope.clear(z, tally)
    evaluate(plan.tests.tape, z.low, z.high, forms)
    zonotope.add(z, tally, -1.0, forms, plan.tests.remainder, z)
    pieces.begin_history(current.history, slot)


@inline
def run(
    plan: Sample, sample: int, current: Pieces, used: int, held: Pieces, scratch: Scratch, found: Outcome, block: int
) -> int:
    """Carry the `used` pieces of `current` through one sample, and return how many there are then."""
    shape = plan.shape
    for slot in range(used):
        z = one_of(current.sets, slot)
        for k in range(shape.states):
            zonotope.refresh(z, k)
        _age(shape, z, sample, True)
    used = _apply(plan.law, np.int64(LAW), shape, sample, current, used, held, scratch, found, block)
    for slot in range(used):
        _flow(plan.flow, shape, sample, held, slot, scratch, found, block)
    used = _apply(plan.jump, np.int64(JUMP), shape, sample, held, used, current, scratch, found, block)
    for slot in range(used):
        _test(plan.tests, shape, sample == shape.samples - 1, current, slot, scratch, found, block)
    return used
