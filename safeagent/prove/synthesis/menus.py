"""Menus of held inputs, for a system that has inputs and no actions."""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.actions import MAX_ACTIONS
from safeagent.model.core import Core, Variable
from safeagent.prove import schedule

_INWARD = 1e-6  # As a share of a range: how far a level stays from an end that no decimal states.


def _levels(u: Variable, count: int) -> list[float]:
    """Evenly spaced from end to end, as decimals that are within the limits."""
    low, high = u.box
    levels = []
    for x in np.linspace(low, high, count):
        level = float(f"{x:.12g}") if abs(x) > _INWARD * (high - low) else 0.0
        inside = exact.holds(u.contains(g.const(Fraction(repr(level)))), {})
        levels.append(level if inside else float(f"{level + _INWARD * (high + low - 2 * level):.12g}"))
    return sorted(set(levels))


def _points(inputs: tuple[Variable, ...], count: int) -> list[tuple[float, ...]]:
    """Every combination of the levels. If those are too many: the middle, and each input away from it alone."""
    levels = [_levels(u, count) for u in inputs]
    if math.prod(map(len, levels)) <= schedule.MOST_HELD_INPUTS:
        return list(itertools.product(*levels))
    middle = tuple(each[len(each) // 2] for each in levels)
    return sorted({(*middle[:k], x, *middle[k + 1 :]) for k, each in enumerate(levels) for x in each})


def _law(core: Core, point: tuple[float, ...]) -> dict[str, Any]:
    """As a file states it, with an array of inputs under its one name."""
    values: dict[str, list[float]] = {}
    for u, x in zip(core.inputs, point, strict=True):
        values.setdefault(u.name.partition("[")[0], []).append(x)
    shapes = dict(core.shapes)
    return {name: np.reshape(elements, shapes.get(name, ())).tolist() for name, elements in values.items()}


def held_inputs(core: Core) -> list[dict[str, Any]]:
    """Keys that each add a menu, from the coarsest. There are none if an input is unbounded.

    The actions are in ascending order, as a Discrete environment numbers its pushes.
    """
    if not core.inputs or not np.isfinite([u.box for u in core.inputs]).all():
        return []
    grids = dict.fromkeys(tuple(_points(core.inputs, count)) for count in schedule.LEVELS_OF_AN_INPUT)
    return [_menu(core, grid) for grid in grids if len(grid) <= schedule.MOST_HELD_INPUTS]


def evenly_spaced(core: Core, count: int) -> dict[str, Any] | None:
    """The keys of a menu of so many levels, if there is just one input and it is bounded."""
    if len(core.inputs) != 1 or not np.isfinite(core.inputs[0].box).all() or not 1 < count <= MAX_ACTIONS:
        return None
    return _menu(core, [(level,) for level in _levels(core.inputs[0], count)])


def _menu(core: Core, points: Iterable[tuple[float, ...]]) -> dict[str, Any]:
    return {"actions": {"hold " + " ".join(f"{x:.12g}" for x in point): _law(core, point) for point in points}}
