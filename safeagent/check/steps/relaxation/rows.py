"""Room for what is known of the counterexamples in LANES cases at once. There is no arithmetic here.

Write a box as x_k = centre_k + radius_k t_k, with every |t_k| <= 1. At a counterexample each row is >= 0:

    value + slopes . t + t . bends . t

The first rows bound the conditions of a circuit, and have symmetric bends. The others are linear, or all zero.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps.relaxation.circuit import Circuit
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import LANES, some, where

MOST_LINEAR_ROWS = 16  # Further ones are left out, which asks no less.


class Rows(NamedTuple):
    value: Any
    slopes: Any  # (rows, inputs)
    bends: Any  # (conditions, inputs, inputs)
    used: Any  # (1,): how many rows each lane has.


def rows_for(circuit: Circuit) -> Rows:
    curved, n = len(circuit.conditions), circuit.inputs
    count = curved + MOST_LINEAR_ROWS
    return Rows(allocate(count), allocate(count, n), allocate(curved, n, n), allocate(1))


@subroutine
def clear(rows: Rows) -> None:
    rows.used[0] = float(len(rows.bends))
    for row in range(len(rows.value)):
        rows.value[row] = 0.0
        for i in range(len(rows.slopes[row])):
            rows.slopes[row, i] = 0.0
            for j in range(len(rows.slopes[row]) if row < len(rows.bends) else 0):
                rows.bends[row, i, j] = 0.0


@subroutine
def append(rows: Rows, wanted: Any, value: Any, slopes: Any) -> None:
    """Add a linear row, in the lanes where it is `wanted`."""
    for row in range(len(rows.bends), len(rows.value) if some(wanted) else 0):
        here = wanted & (rows.used[0] == row)
        if some(here):
            rows.value[row] = where(here, value, rows.value[row])
            for k in range(len(slopes)):
                rows.slopes[row, k] = where(here, slopes[k], rows.slopes[row, k])
    rows.used[0] = rows.used[0] + where(wanted, 1.0, 0.0)


@subroutine
def keep_only(rows: Rows, row: int, kept: Any) -> None:
    """In the other lanes, the row of this condition becomes 1 >= 0."""
    rows.value[row] = where(kept, rows.value[row], 1.0)
    for i in range(len(rows.slopes[row])):
        rows.slopes[row, i] = where(kept, rows.slopes[row, i], 0.0)
        for j in range(len(rows.slopes[row])):
            rows.bends[row, i, j] = where(kept, rows.bends[row, i, j], 0.0)


@inline
def count_of(rows: Rows) -> int:
    """How many rows some lane has."""
    count = len(rows.bends)
    while count < len(rows.value) and some(rows.used[0] > count):
        count += 1
    return count


@inline
def spread_sides(sides: np.ndarray, splits: np.ndarray, block: int) -> None:
    """Fill `sides`, as (gates, LANES), with -1, 0 or 1 for the cases of a block. Spare lanes repeat the last case."""
    for gate in range(len(sides)):
        for lane in range(LANES):
            sides[gate, lane] = 0.0
    for lane in range(LANES):
        for place in range(splits.shape[1]):
            split = splits[min(block * LANES + lane, len(splits) - 1), place]
            if split:
                sides[abs(split), lane] = 1.0 if split > 0 else -1.0
