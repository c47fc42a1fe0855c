"""Rigorous bounds on expressions over many boxes: the checker's arithmetic, as Python calls it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.steps.affine import Forms, evaluate, forms_for
from safeagent.check.steps.intervals import EPS
from safeagent.check.steps.tape import Tape, record
from safeagent.compiling.jit import lean_kernel
from safeagent.compiling.lane_arrays import allocate, in_blocks, in_lanes
from safeagent.compiling.lanes import LANES
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr

WORK_PER_CALL = 50_000_000  # Steps of arithmetic between two looks at the budget: a few hundredths of a second.


class Bounds(NamedTuple):
    """For each box, low <= f <= high wherever f is defined."""

    low: np.ndarray
    high: np.ndarray


class Truth(NamedTuple):
    """For each box, whether a predicate holds on all of it, and whether it may hold somewhere."""

    sure: np.ndarray
    possible: np.ndarray


def down(x: Any) -> Any:
    """As `intervals.down`, for numpy."""
    return np.fmax(x - EPS * abs(x), -np.inf)


def up(x: Any) -> Any:
    return np.fmin(x + EPS * abs(x), np.inf)


def work_of(tape: Tape) -> int:
    """Roughly how many steps of arithmetic one box takes."""
    return (4 * len(tape.nodes) + len(tape.operands)) * (tape.inputs + 6) + 1


@lean_kernel
def _enclose(tape: Tape, forms: Forms, boxes: Bounds, first: int, last: int, bounds: Bounds, truths: Truth) -> None:
    """What is known of each root on these blocks of boxes. Only one of `bounds` and `truths` has a meaning."""
    known, (low, high), found, decided = in_lanes(forms), in_lanes(boxes), in_lanes(bounds), in_lanes(truths)
    for block in range(first, last):
        evaluate(tape, low[block], high[block], known)
        for row in range(len(tape.roots)):
            root = tape.roots[row]
            found.low[row, block], found.high[row, block] = known.low[root], known.high[root]
            decided.sure[row, block], decided.possible[row, block] = known.sure[root], known.possible[root]


class Enclosure:
    """Expressions as functions of `inputs`. What it finds holds at the points where every comparison `given` does."""

    def __init__(self, roots: Sequence[Expr], inputs: Sequence[Expr], given: Sequence[Expr] = ()) -> None:
        self.roots, self.tape = roots, record(roots, inputs, given)

    def on(self, low: np.ndarray, high: np.ndarray, forms: Forms | None = None) -> list[Any]:
        """Bounds or a Truth for each root, on boxes given as (boxes, inputs). `forms` is left with the last block."""
        tape, count = self.tape, len(low)
        if not low.shape == high.shape == (count, tape.inputs):
            raise ValueError(f"each box needs {tape.inputs} coordinates")
        boxes, forms = Bounds(in_blocks(low), in_blocks(high)), forms or forms_for(tape)
        blocks = len(boxes.low)
        bounds = Bounds(*allocate(2, len(self.roots), blocks))
        truths = Truth(*allocate(2, len(self.roots), blocks, dtype=bool))
        step = 1 + WORK_PER_CALL // (LANES * work_of(tape))
        for first in range(0, blocks, step):
            budget.consult()
            _enclose(tape, forms, boxes, first, min(first + step, blocks), bounds, truths)
        kinds: list[Any] = [truths if root.op in g.PREDICATES else bounds for root in self.roots]
        return [kind._make(part[row].reshape(-1)[:count] for part in kind) for row, kind in enumerate(kinds)]


def enclose_ranges(roots: Sequence[Expr], variables: Sequence[Variable]) -> list[Any]:
    """Bounds or a Truth for each root, as plain numbers, on the one box of the ranges of `variables`."""
    low, high = np.array([v.box for v in variables], float).reshape(-1, 2).T
    found = Enclosure(roots, [v.symbol for v in variables]).on(low[None], high[None])
    return [type(each)(each[0].item(), each[1].item()) for each in found]
