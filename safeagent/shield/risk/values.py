"""Laws and tests at many measured states, as exact arithmetic has them. The proof is about those.

Compiled intervals settle nearly all of them, and only the rest are worked out with care.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.check.steps.enclosure import Enclosure, down, up
from safeagent.compiling.jit import lean_kernel
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.numeric.assembly import Code, MachineCode, Value
from safeagent.numeric.compile import call, evaluate
from safeagent.shield.exact_values import REFUSED, ROUGH, as_measured
from safeagent.shield.intervals import EPSILON, Interval, Intervals, Truth, size
from safeagent.shield.machine import assemble, stack

Array = np.ndarray


@lean_kernel
def _by_rows(address: int, given: Array, found: Array) -> bool:
    count, has_nan = given.shape[1], False
    memory = stack(count + found.shape[1])
    for row in range(len(given)):
        for k in range(count):
            memory[k] = given[row, k]
        call(address, memory)
        for k in range(found.shape[1]):
            found[row, k] = memory[count + k]
            has_nan = has_nan or math.isnan(found[row, k])
    return has_nan


class ByRows:
    """A function of so many numbers that gives so many, compiled on first use."""

    def __init__(self, function: Callable[[Code, Sequence[Value]], list[Value]], takes: int, gives: int) -> None:
        self._function, self._takes, self._gives = function, takes, gives

    @cached_property
    def _code(self) -> MachineCode:
        def stored(code: Code, memory: Sequence[Value]) -> dict[int, Value]:
            return dict(enumerate(self._function(code, memory[: self._takes]), self._takes))

        return assemble(stored, self._takes + self._gives)

    def __call__(self, rows: Array) -> tuple[Array, bool]:
        """Its results for each row, and whether any is NaN."""
        if rows.shape[1:] != (self._takes,):
            raise ValueError(f"expected rows of {self._takes} numbers, and got the shape {rows.shape}")
        found = np.empty((len(rows), self._gives))
        return found, _by_rows(self._code.address, np.ascontiguousarray(rows, float), found)

    def __reduce__(self) -> tuple[Any, ...]:
        return ByRows, (self._function, self._takes, self._gives)


def _as_number(code: Code, truth: Truth) -> Value:
    return truth.sure.select(code.constant(1.0), truth.possible.select(code.constant(math.nan), 0.0))


def _at(root: g.Expr, point: dict[g.Expr, Fraction]) -> float:
    if root.op in g.PREDICATES:
        return math.nan if (truth := exact.holds(root, point)) is None else float(truth)
    low, high = exact.bounds(root, point)
    return low if high - low <= REFUSED * (1 + min(abs(low), abs(high))) < math.inf else math.nan


class Exactly:
    """Doubles give each value where its interval vouches for them. Elsewhere, as at a jump, rationals or balls do."""

    def __init__(self, core: Core, roots: Sequence[g.Expr]) -> None:
        self._roots, self._symbols = as_measured(core, roots), core.symbols
        self._quickly = ByRows(self._vouched_for, len(core.states), len(roots))

    def _vouched_for(self, code: Code, state: Sequence[Value]) -> list[Value]:
        point = dict(zip(self._symbols, state, strict=True))
        enclose = Intervals(code, {x: Interval(value, value) for x, value in point.items()})
        numbers = [root for root in self._roots if root.op not in g.PREDICATES]
        found = {root: _as_number(code, enclose(root)) for root in self._roots if root.op in g.PREDICATES}
        for root, value in zip(numbers, evaluate(code, numbers, point, fast=False), strict=True):
            (low, high), allowed = enclose(root), (size(value) + 1.0) * ROUGH
            found[root] = ((high - value < allowed) & (value - low < allowed)).select(value, math.nan)
        return [found[root] for root in self._roots]

    def __call__(self, states: Array) -> Array:
        """(states, roots), with a predicate as 1 or 0. NaN stands for what has no value, or cannot be settled."""
        values, unsettled = self._quickly(states)
        for root, column in zip(self._roots, values.T, strict=True) if unsettled else ():
            if len(rows := np.flatnonzero(np.isnan(column) & np.isfinite(states).all(1))):
                points, which = np.unique(states[rows], axis=0, return_inverse=True)
                exactly = [_at(root, dict(zip(self._symbols, map(Fraction, x), strict=True))) for x in points.tolist()]
                column[rows] = np.array(exactly)[which.ravel()]
        return values


class WithinError:
    """Predicates on all the states that are within sensor error of a measurement, or within rounding of that."""

    def __init__(self, core: Core, roots: Sequence[g.Expr]) -> None:
        self._roots, self._symbols = roots, core.symbols
        self._sensor = up(np.array([float(x.sensor) for x in core.states]))
        self._quickly = ByRows(self._by_intervals, len(core.states), len(roots))
        self._affine = Enclosure(roots, core.symbols)

    def _by_intervals(self, code: Code, state: Sequence[Value]) -> list[Value]:
        box = [Interval(x - e, x + e).widened(2 * EPSILON) for x, e in zip(state, self._sensor.tolist(), strict=True)]
        enclose = Intervals(code, dict(zip(self._symbols, box, strict=True)))
        return [_as_number(code, enclose(root)) for root in self._roots]

    def __call__(self, states: Array) -> Array:
        """(states, roots): 1 if it holds at all of them, 0 if at none, and otherwise NaN."""
        values, unsettled = self._quickly(states)
        if unsettled:
            rows = np.flatnonzero(np.isnan(values).any(1))
            with np.errstate(all="ignore"):
                found = self._affine.on(down(states[rows] - self._sensor), up(states[rows] + self._sensor))
            for column, (sure, possible) in zip(values.T, found, strict=True):
                column[rows[sure]], column[rows[~possible]] = 1, 0
        return values
