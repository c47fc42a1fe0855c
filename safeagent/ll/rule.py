"""The rule of LL and LL-E (Perkins 2002, Figures 9.1 and 9.2), as kernels over a batch of runs.

Both keep a table okay[bin, option, candidate]: every transition seen from this bin under this option has descended
on this candidate. `takes[option]` is the action that an option takes in the present state. LL has one bin, and its
options are the policies. LL-E has many, and its options are the actions themselves.
"""

import math
from typing import NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel


class Beliefs(NamedTuple):
    """What LL has learned. Each array has a leading axis of runs."""

    okay: np.ndarray  # (bins, options, candidates)
    live: np.ndarray  # (candidates): some option is okay in every bin.
    active: np.ndarray  # (candidates): live, and descended on at every step since this set was last filled.
    extent: np.ndarray  # (candidates, 2): the lowest and highest value seen outside the goal.
    peak: np.ndarray  # (candidates, states): where it was highest.
    witness: np.ndarray  # (candidates, states): where its last option failed.


def new_beliefs(runs: int, bins: int, options: int, candidates: int, states: int) -> Beliefs:
    return Beliefs(
        okay=np.ones((runs, bins, options, candidates), bool),
        live=np.ones((runs, candidates), bool),
        active=np.ones((runs, candidates), bool),
        extent=np.tile([np.inf, -np.inf], (runs, candidates, 1)),
        peak=np.full((runs, candidates, states), np.nan),
        witness=np.full((runs, candidates, states), np.nan),
    )


@lean_kernel
def bin_of(grid: np.ndarray, state: np.ndarray) -> int:
    """The bin of a state, in a grid with a row (low, high, count) for each axis. The outer bins have no end."""
    index = 0
    for i in range(len(grid)):
        place = (state[i] - grid[i, 0]) / (grid[i, 1] - grid[i, 0]) * grid[i, 2]
        index = index * int(grid[i, 2]) + (int(min(place, grid[i, 2] - 1)) if place > 0 else 0)
    return index


@inline
def refill(beliefs: Beliefs, run: int) -> None:
    """Make every live candidate active, as at the start of a trial."""
    for c in range(beliefs.live.shape[1]):
        beliefs.active[run, c] = beliefs.live[run, c]


@lean_kernel
def restrict(beliefs: Beliefs, run: int, state: np.ndarray, where: int, takes: np.ndarray, mask: np.ndarray) -> bool:
    """Narrow `mask`, the actions on offer, to those of an active candidate. False if no candidate is left."""
    okay, live, active = beliefs.okay, beliefs.live, beliefs.active
    steering = False
    for c in range(live.shape[1]):
        if live[run, c]:
            served = False
            for option in range(len(takes)):
                served |= okay[run, where, option, c] and mask[takes[option]]
            if not served:  # Whatever might descend on it is not offered here.
                _rule_out(beliefs, run, c, state)
            steering |= active[run, c]
    if not steering:
        refill(beliefs, run)
    found = False
    for action in range(len(mask)):
        wanted = False
        for option in range(len(takes)):
            if takes[option] == action:
                for c in range(live.shape[1]):
                    wanted |= active[run, c] and okay[run, where, option, c]
        mask[action] &= wanted
        found |= mask[action]
    return found


@lean_kernel
def update(
    beliefs: Beliefs, run: int, state: np.ndarray, where: int, takes: np.ndarray, action: int,
    before: np.ndarray, after: np.ndarray, delta: float,
) -> None:  # fmt: skip
    """Learn from a transition that did not enter the goal. `before` and `after` are the candidates' values."""
    okay, extent = beliefs.okay, beliefs.extent
    steering = False
    for c in range(len(before)):
        if not beliefs.live[run, c]:
            continue
        finite = math.isfinite(before[c] - after[c])
        if finite:
            if before[c] > extent[run, c, 1]:
                extent[run, c, 1] = before[c]
                for i in range(len(state)):
                    beliefs.peak[run, c, i] = state[i]
            extent[run, c, 0] = min(extent[run, c, 0], min(before[c], after[c]))
        if not (finite and before[c] - after[c] >= delta):
            beliefs.active[run, c] = served = False
            for option in range(len(takes)):
                okay[run, where, option, c] &= takes[option] != action
                served |= okay[run, where, option, c]
            if not served:
                _rule_out(beliefs, run, c, state)
        steering |= beliefs.active[run, c]
    if not steering:
        refill(beliefs, run)


@inline
def _rule_out(beliefs: Beliefs, run: int, c: int, state: np.ndarray) -> None:
    beliefs.live[run, c] = beliefs.active[run, c] = False
    for i in range(len(state)):
        beliefs.witness[run, c, i] = state[i]
