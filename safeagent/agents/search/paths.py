"""Boxes that hold whole paths of a flow, by the checker's enclosure (see `check/steps/ode.py`)."""

from collections.abc import Sequence

import numpy as np

from safeagent import budget
from safeagent.check.steps import ode
from safeagent.check.steps.affine import Forms, evaluate, forms_for
from safeagent.check.steps.enclosure import Bounds
from safeagent.check.steps.intervals import INF
from safeagent.check.steps.tape import record
from safeagent.check.steps.zonotope import Zonotope, one_of, zonotopes
from safeagent.compiling.jit import lean_kernel
from safeagent.compiling.lane_arrays import in_blocks, in_lanes
from safeagent.compiling.lanes import some, where
from safeagent.model.graph import ZERO, Expr


class PathBounds:
    """The flow whose first `variables` have these `rates`, for a time. The other variables are held."""

    def __init__(self, rates: Sequence[Expr], variables: Sequence[Expr], time: float) -> None:
        moving = [k for k, rate in enumerate(rates) if rate is not ZERO]
        tape = record([rates[k] for k in moving], variables)
        self.field = ode.Field(tape, np.array(moving, np.int64), tape.roots.astype(np.int64), -1, time)

    def on(self, low: np.ndarray, high: np.ndarray) -> Bounds:
        """For each of the (boxes, variables), a box that no solution from it leaves. It may be endless."""
        budget.consult()
        boxes = Bounds(in_blocks(low), in_blocks(high))
        _widen(self.field, forms_for(self.field.tape), zonotopes(2, low.shape[1], 0), boxes)
        return Bounds(*(side.swapaxes(1, 2).reshape(-1, low.shape[1])[: len(low)] for side in boxes))


@lean_kernel
def _widen(field: ode.Field, room: Forms, sets: Zonotope, arrays: Bounds) -> None:
    """Replace each box X by X + [0, h] f(B), for a B that holds it.

    A side of B may be infinite here, as it may not in a proof: a solution that escapes is no part of any plan.
    """
    forms, boxes = in_lanes(room), in_lanes(arrays)
    start, wider = one_of(in_lanes(sets), 0), one_of(in_lanes(sets), 1)
    for block in range(len(boxes.low)):
        low, high = boxes.low[block], boxes.high[block]
        for k in range(len(low)):
            start.low[k], start.high[k], wider.low[k], wider.high[k] = low[k], high[k], low[k], high[k]
        enclosed = low[0] <= high[0]
        if some(enclosed & ~ode.enclose_paths(field, forms, start, wider, enclosed)):
            evaluate(field.tape, wider.low, wider.high, forms)
        for i in range(len(field.moving)):
            k = field.moving[i]
            low[k], high[k] = ode.reach(field, forms, start, i)
            enclosed &= (low[k] > wider.low[k]) | (wider.low[k] == -INF)
            enclosed &= (high[k] < wider.high[k]) | (wider.high[k] == INF)
        for k in field.moving:
            low[k], high[k] = where(enclosed, low[k], -INF), where(enclosed, high[k], INF)
