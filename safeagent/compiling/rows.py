"""Rows of doubles that are padded with zeros to whole lanes.

Each sum is taken in one fixed order, so its bits are the same on every processor, and in exported C.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from safeagent.compiling.jit import inline
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import LANES, VECTOR, load, spread, store

Array = np.ndarray


def padded(length: int) -> int:
    return max(1, -(-length // LANES)) * LANES


def new_rows(*shape: int) -> Array:
    """Zeros, whose last axis is padded."""
    return allocate(*shape[:-1], padded(shape[-1]) // LANES).reshape(*shape[:-1], padded(shape[-1]))


@intrinsic
def total(context: Any, lanes: Any) -> Any:
    """The sum of the lanes: the upper half is added to the lower, again and again."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, half = values[0], LANES // 2
        while half:
            picks = (ir.VectorType(ir.IntType(32), half)(list(range(k, k + half))) for k in (0, half))
            x, half = builder.fadd(*(builder.shuffle_vector(x, x, pick) for pick in picks)), half // 2
        return builder.extract_element(x, ir.IntType(32)(0))

    return types.float64(VECTOR), write


@inline
def dot(a: Array, b: Array) -> float:
    """Over the length of `a`."""
    sums = load(a, 0) * load(b, 0)
    for k in range(1, len(a) // LANES):
        sums = sums + load(a, k) * load(b, k)
    return total(sums)


@inline
def dot_sizes(a: Array, b: Array) -> float:
    """abs(a) @ b"""
    sums = abs(load(a, 0)) * load(b, 0)
    for k in range(1, len(a) // LANES):
        sums = sums + abs(load(a, k)) * load(b, k)
    return total(sums)


@inline
def sum_sizes(a: Array) -> float:
    sums = abs(load(a, 0))
    for k in range(1, len(a) // LANES):
        sums = sums + abs(load(a, k))
    return total(sums)


@inline
def clear(a: Array) -> None:
    for k in range(len(a) // LANES):
        store(a, k, spread(0.0))


@inline
def copy(result: Array, a: Array) -> None:
    for k in range(len(result) // LANES):
        store(result, k, load(a, k))


@inline
def blend(result: Array, p: float, a: Array, q: float, b: Array) -> None:
    """result = p a + q b"""
    for k in range(len(result) // LANES):
        store(result, k, p * load(a, k) + q * load(b, k))


@inline
def multiply(result: Array, weights: Array, matrix: Array, picked: Array) -> float:
    """result = weights @ matrix, for as many columns as `result` has. Returns the sum of its sizes.

    Most weights are zero, and are skipped. `picked` is room for the indices of the others.
    """
    count = 0
    for j in range(len(matrix)):
        picked[count] = j
        count += weights[j] != 0.0
    sizes = spread(0.0)
    for k in range(len(result) // LANES):
        sums = spread(0.0)
        for j in range(count):
            sums = sums + weights[np.uint64(picked[j])] * load(matrix[np.uint64(picked[j])], k)
        store(result, k, sums)
        sizes = sizes + abs(sums)
    return total(sizes)
