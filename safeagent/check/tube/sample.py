"""Sample after sample: the law, the flow in several steps, the jump, and the tests."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF
from safeagent.check.tube import flow
from safeagent.check.tube import forms as f
from safeagent.check.tube.evaluate import Formulas, evaluate
from safeagent.check.tube.flow import Field, Workspace
from safeagent.check.tube.forms import Forms
from safeagent.check.tube.merging import box_lonely, reduce
from safeagent.compiling.jit import inline, lean_kernel, subroutine

_SHARPENINGS = 3  # Each carries a rate's sign through one more integrator.


class Fault(IntEnum):
    NONE = 0
    LIMITS = 1  # The condition on the law,
    BETWEEN = 2  # that on the path,
    AFTER = 3  # or that on the state after the jump, was not shown. The set still encloses every path.
    LOST = 4  # The flow could not be enclosed, or something may be undefined. The set means nothing from here on.


class Assignment(NamedTuple):
    code: Formulas  # A value for each target; that those are defined; and a condition to be shown.
    targets: np.ndarray


class Stages(NamedTuple):
    law: Assignment
    field: Field
    between: Formulas  # One condition.
    jump: Assignment
    after: Formulas  # A condition, and the goal.


class Outcome(NamedTuple):
    samples: int  # How many were completed.
    fault: int
    certain: bool  # The condition at fault fails on every path.
    arrived: bool  # Every path is now in the goal.
    may_have_arrived: bool  # Some path may be.


class Truth(NamedTuple):
    surely: bool
    possibly: bool


SPAN = np.dtype([("low", np.float64), ("high", np.float64)])  # Of a coordinate, over a sample and at its end.


@inline
def _truth(code: Formulas, work: Workspace, root: int) -> Truth:
    form = work.nodes.about[code.tape.roots[root]]
    return Truth(form.low == 1.0, form.high == 1.0)


@subroutine
def _decide(code: Formulas, work: Workspace, source: Forms) -> None:
    """Evaluate conditions: on intervals alone, which is cheap, and with the terms if that leaves any of them open."""
    symbols = source.symbols[0]
    count = symbols.count
    for with_terms in (False, True):
        flow.load(code, work, source, with_terms)
        evaluate(code, work.nodes, work.operands, work.room if with_terms else 0)
        symbols.count, decided = count, True
        for root in range(len(code.tape.roots)):
            truth = _truth(code, work, root)
            decided &= truth.surely == truth.possibly
        if decided:
            return


@subroutine
def _tidy(work: Workspace, generators: int) -> None:
    """Merge generators if there are too many, and give each coordinate's slack one of its own."""
    reduce(work.now, generators, work.choices)
    for row in range(len(work.now.about)):
        f.name_slack(work.now, row, work.now.terms.shape[1])


@subroutine
def _assign(stage: Assignment, work: Workspace) -> tuple[bool, Truth]:
    """Give the targets their values, all at once. Returns whether those are surely defined, and the condition."""
    first, count = work.now.symbols[0].count, len(stage.targets)
    flow.load(stage.code, work, work.now, True)
    evaluate(stage.code, work.nodes, work.operands, work.room)
    for k in range(count):
        f.copy(work.now, stage.targets[k], work.nodes, stage.code.tape.roots[k])
    box_lonely(work.now, first, work.choices)
    return _truth(stage.code, work, count).surely, _truth(stage.code, work, count + 1)


@inline
def _worse(fault: int, certain: bool, condition: int, truth: Truth) -> tuple[int, bool]:
    """The first condition that surely fails, or failing that the first that is open."""
    if truth.surely or certain or (truth.possibly and fault != Fault.NONE):
        return fault, certain
    return condition, not truth.possibly


@inline
def _cover(spans: np.ndarray, forms: Forms) -> None:
    for row in range(len(spans)):
        spans[row].low = min(spans[row].low, forms.about[row].low)
        spans[row].high = max(spans[row].high, forms.about[row].high)


@subroutine
def _sample(stages: Stages, work: Workspace, h: float, substeps: int, generators: int, spans: np.ndarray) -> Outcome:
    lost = Outcome(0, Fault.LOST.value, False, False, True)
    defined, truth = _assign(stages.law, work)
    fault, certain = _worse(Fault.NONE.value, False, Fault.LIMITS.value, truth)
    if certain:
        return Outcome(0, fault, True, False, False)
    if not defined:
        return lost
    for span in spans:
        span.low, span.high = INF, -INF
    for _ in range(substeps):
        _tidy(work, generators)
        if not flow.step(stages.field, work, h):
            return Outcome(0, fault, True, False, False) if certain else lost
        _cover(spans, work.between)
        _decide(stages.between, work, work.between)
        for _ in range(_SHARPENINGS):
            if not _truth(stages.between, work, 0).surely:
                flow.sharpen(stages.field, work, h)
                _decide(stages.between, work, work.between)
        fault, certain = _worse(fault, certain, Fault.BETWEEN.value, _truth(stages.between, work, 0))
    if not _assign(stages.jump, work)[0]:
        return Outcome(0, fault, True, False, False) if certain else lost
    _tidy(work, generators)
    _cover(spans, work.now)
    _decide(stages.after, work, work.now)
    fault, certain = _worse(fault, certain, Fault.AFTER.value, _truth(stages.after, work, 0))
    goal = _truth(stages.after, work, 1)
    return Outcome(1, fault, certain, goal.surely, goal.possibly)


@lean_kernel
def follow(stages: Stages, work: Workspace, h: float, substeps: int, generators: int, spans: np.ndarray) -> Outcome:
    """Carry the set through a sample for each row of `spans`, until there is a fault or every path is in the goal.

    A map has no substeps. With no rows, this tests the set as it stands.
    """
    if not len(spans):
        _decide(stages.after, work, work.now)
        fault, certain = _worse(Fault.NONE.value, False, Fault.AFTER.value, _truth(stages.after, work, 0))
        goal = _truth(stages.after, work, 1)
        return Outcome(0, fault, certain, goal.surely, goal.possibly)
    done = 0
    while True:
        last = _sample(stages, work, h, substeps, generators, spans[done])
        done += last.samples
        if last.fault != Fault.NONE or last.arrived or done == len(spans):
            return Outcome(done, last.fault, last.certain, last.arrived, last.may_have_arrived)
