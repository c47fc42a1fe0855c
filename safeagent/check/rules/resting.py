"""Standing still: what can be said exactly of a state that rests on a limit, or that an action does not move.

Enclosures are a little wider than the truth. So without this, a cell that maps onto itself would seem to touch its
neighbour, that one the next, and no table could hold a car that stands before a wall.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.core import Action, Core
from safeagent.model.graph import ZERO

_MOST_AT_ONCE = 2  # States that rest on a limit together.


class Limit(NamedTuple):
    axis: int
    sign: int  # The direction in which it is met.
    value: float


class Rest(NamedTuple):
    """Some states are exactly on a limit. From there, an action that is admissible in `core` acts as it does there."""

    limits: tuple[Limit, ...]
    core: Core

    def holds(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Which boxes lie on all of its limits."""
        found = np.ones(len(low), bool)
        for axis, _, value in self.limits:
            found &= (low[:, axis] == value) & (high[:, axis] == value)
        return found


def limits_of(core: Core) -> list[Limit]:
    """The limits that are doubles, of the states that only the dynamics can take off them.

    A flow carries a state past its limit, which only [reset] can see. So that must not read the state.
    """
    if core.time == "continuous" or (core.time == "step" and core.samples > 1):
        return []
    stopped, found = {state.stops for state in core.states}, []
    jumps = [after for x, after in zip(core.symbols, core.reset, strict=True) if after is not x]
    read_unclipped = g.variables(*jumps, core.reset_defined) if core.time == "sampled" else []
    for axis, state in enumerate(core.states):
        plain = state.saturate and not state.stops and state.name not in stopped and not state.integer
        continuous = core.time == "step" or not uses([core.dynamics[axis]], "ite", "floor")
        if plain and continuous and core.reset[axis] is state.symbol and state.symbol not in read_unclipped:
            ends = zip((-1, 1), (state.low, state.high), state.box, strict=True)
            found += [Limit(axis, sign, value) for sign, end, value in ends if end and end is g.const(value)]
    return found


def _resting_on(core: Core, limits: tuple[Limit, ...]) -> Rest:
    """The model with these states replaced by their limits.

    For one step of a map that changes nothing. Under a flow, a state whose rate is continuous and points strictly
    outward on its limit cannot come off it. So the flow is the same while each rate does, which joins `defined`.
    """
    values = {core.symbols[axis]: g.const(value) for axis, _, value in limits}
    *dynamics, defined = g.substitute([*core.dynamics, core.defined], values)
    for axis, sign, _ in limits if core.time == "sampled" else ():
        defined, dynamics[axis] = g.all_of(defined, g.lt(-sign * dynamics[axis])), ZERO
    return Rest(limits, replace(core, dynamics=tuple(dynamics), defined=defined))


def rests_of(core: Core) -> list[Rest]:
    """Every way for a few states to rest, with fewer states first."""
    sets = [some for count in range(_MOST_AT_ONCE) for some in itertools.combinations(limits_of(core), count + 1)]
    return [_resting_on(core, some) for some in sets if len({limit.axis for limit in some}) == len(some)]


def unmoved(core: Core, action: Action) -> list[int]:
    """The states that the action leaves exactly as they are, if they start in range."""
    stopped = {state.stops for state in core.states}
    changes, resets = core.closed(action, core.dynamics), core.closed(action, core.reset)
    return [
        axis
        for axis, (state, change, reset) in enumerate(zip(core.states, changes, resets, strict=True))
        if change is (state.symbol if core.time == "step" else ZERO)
        and reset is state.symbol
        and not (state.periodic or state.integer or state.name in stopped)
    ]


def keep_in_place(
    core: Core, axes: list[int], low: np.ndarray, high: np.ndarray, end_low: np.ndarray, end_high: np.ndarray
) -> None:
    """Set the ends of cells to the cells themselves, along axes that are `unmoved` and have no margin.

    A state on a cut is looked up below it, so a cell's own states are above its lower edge unless that is an end of
    the range. No cut lies between that edge and the next double, which can therefore stand for them in a lookup.
    """
    for axis in axes:
        least, most = core.states[axis].box
        on_a_cut = (least < low[:, axis]) & (low[:, axis] < high[:, axis]) & (np.nextafter(low[:, axis], most) < most)
        end_low[:, axis] = np.where(on_a_cut, np.nextafter(low[:, axis], np.inf), low[:, axis])
        end_high[:, axis] = high[:, axis]
