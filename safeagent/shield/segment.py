"""The kernels that filter continuous inputs, by a search along a segment that always has an answer.

The segment runs from the proposal to what the nearest allowed action would apply. LANES points on it are checked at
once, rigorously, from the present state, and then LANES more where failing turns to passing. If none passes, that
action is run, and the certificate covers it.
"""

import math
from typing import NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate, in_lanes
from safeagent.compiling.lanes import LANES
from safeagent.numeric.compile import call
from safeagent.shield.kernels import (
    ACTIONS,
    AXIS_BITS,
    AXIS_MASK,
    COUNT,
    FIRST_TABLE,
    STATES,
    act,
    drive,
    hold,
    real,
)
from safeagent.shield.memory import ALLOWED, BROKEN, DROP, PHASE, REQUIRED, ROUNDING, STATUS, VALUE, Status
from safeagent.shield.table import UNBOUNDED

Array = np.ndarray

ROUNDS = 2
# The rows of `lanes`, each LANES long: for each phase whether the input keeps, whether it surely enters the goal, the
# most that L changes by, and then a low and a high row for each state at the end. They are the tape's roots too.
KEEPS, ENTERS, CHANGE, END = 0, 2, 3, 4
# The rows of `line`, each with an entry for each input. The candidates follow.
NEAR, FAR, BEST, CANDIDATES = range(4)
# The columns of `Setup.geometry`. The axes of the table follow.
SENSOR, SEAM_LOW, SEAM_HIGH, AXES = range(4)
_HOLDING, _GOAL = int(Status.HOLDING), int(Status.GOAL)
_STACK = 64
WHOLE = 4  # The last row of `Setup.limits`.
UNCHANGED, CHANGED, WRONG_MODE = range(3)  # What became of a proposal. With the last, nothing was done.


class Setup(NamedTuple):
    laws: int  # The address of a function from a memory to every action's inputs.
    # (5, inputs): the lowest and highest doubles within the limits, the same for singles, and 1 if it must be whole.
    limits: Array
    geometry: Array  # (states, AXES + states). Only an angle has finite seams.
    loose: Array  # (disturbances, 2)
    least_rank: int  # What any state outside the goal counts as, or -1 if L is a formula.
    held_rank: int  # The highest rank that may follow a state in the goal.
    persist: bool


class Scratch(NamedTuple):
    """Room for one search at a time."""

    line: Array
    lanes: Array
    box: Array  # (2, variables, LANES): the low and the high ends of the states, the inputs and the disturbances.
    proposal: Array
    laws: Array
    corners: Array  # (2, states)
    stack: Array


def new_scratch(tables: Array, setup: Setup) -> Scratch:
    states, inputs = int(tables[STATES]), setup.limits.shape[1]
    return Scratch(
        line=np.zeros((CANDIDATES + LANES, inputs)),
        lanes=allocate(END + 2 * states),
        box=allocate(2, states + inputs + len(setup.loose)),
        proposal=np.zeros(inputs),
        laws=np.zeros(tables[ACTIONS] * inputs),
        corners=np.zeros((2, states)),
        stack=np.zeros(_STACK, np.int64),
    )


@inline
def _radius(setup: Setup, memory: Array, k: int, size: float) -> float:
    """Bounds the difference between a state and its measurement, with room for the rounding of adding it."""
    return (setup.geometry[k, SENSOR] + (memory[ROUNDING] + 2.0**-48) * size) * (1 + 2.0**-20)


@inline
def _trusted(setup: Setup, memory: Array) -> bool:
    return setup.persist or memory[BROKEN] == 0


@inline
def _fit(setup: Setup, single: bool, k: int, value: float) -> float:
    value = min(max(value, setup.limits[2 * single, k]), setup.limits[2 * single + 1, k])
    return float(np.float32(value)) if single else value


@subroutine
def aim(tables: Array, setup: Setup, memory: Array, scratch: Scratch, single: bool, inputs: Array, tried: int) -> int:
    """Set the ends of the segment, and return the action at its far end, or -1 if all are among the bits of `tried`.

    `inputs` is the proposal, in which a NaN proposes nothing.
    """
    proposal, laws, line = scratch.proposal, scratch.laws, scratch.line
    count, nearest, least = len(proposal), -1, math.inf
    for k in range(count):
        proposal[k] = inputs[k]
    call(setup.laws, memory, laws)
    for action in range(tables[ACTIONS]):
        if memory[ALLOWED + action] > 0 and not tried >> action & 1:
            distance = 0.0
            for k in range(count):
                if not math.isnan(proposal[k]):
                    distance += (_fit(setup, single, k, proposal[k]) - laws[action * count + k]) ** 2
            if nearest < 0 or distance < least:
                nearest, least = action, distance
    for k in range(count):
        law = laws[max(nearest, 0) * count + k]
        line[FAR, k] = _fit(setup, single, k, law) if math.isfinite(law) else law
        line[NEAR, k] = line[FAR, k] if math.isnan(proposal[k]) else _fit(setup, single, k, proposal[k])
        line[BEST, k] = line[NEAR, k]
    free = (memory[STATUS] == _GOAL and _trusted(setup, memory)) or tables[COUNT] == 0
    memory[DROP] = math.inf if free else -math.inf
    return nearest


@inline
def searches(setup: Setup, memory: Array) -> bool:
    """Whether there is a guarantee to keep, and one task that says what keeps it."""
    undecided = memory[DROP] == -math.inf and memory[STATUS] <= _HOLDING and memory[PHASE] != 0.5
    return undecided and _trusted(setup, memory)


@subroutine
def lay(tables: Array, setup: Setup, memory: Array, scratch: Scratch, single: bool) -> None:
    """Spread the candidates over the segment, and write each one's box."""
    states, count, line, box = tables[STATES], len(scratch.proposal), scratch.line, scratch.box
    corners = in_lanes(box)
    for k in range(states):
        x = memory[ALLOWED + tables[ACTIONS] + k]
        radius = _radius(setup, memory, k, abs(x)) if setup.geometry[k, SENSOR] >= 0 else 0.0
        first, last = setup.geometry[k, SEAM_LOW], setup.geometry[k, SEAM_HIGH]
        across = radius > 2.0**-30 and (x - radius < first or x + radius > last)  # And by more than rounding.
        corners[0, k], corners[1, k] = (first, last) if across else (x - radius, x + radius)
    for k in range(len(setup.loose)):
        corners[0, states + count + k], corners[1, states + count + k] = setup.loose[k, 0], setup.loose[k, 1]
    for k in range(count):
        near, far = line[NEAR, k], line[FAR, k]
        for lane in range(LANES):
            share = lane / (LANES - 1)
            u = near if lane == 0 or near == far else _fit(setup, single, k, near * (1 - share) + far * share)
            if setup.limits[WHOLE, k]:
                u = min(max(np.rint(u), np.ceil(setup.limits[0, k])), np.floor(setup.limits[1, k]))
                u = u if setup.limits[0, k] <= u and abs(u) <= 2.0**24 else math.nan  # float32 holds it too.
            rounded = float(np.float32(u)) if memory[ROUNDING] else u  # A plant in float32 may round what it is sent.
            if rounded < setup.limits[0, k] or rounded > setup.limits[1, k]:  # As 0.1 does, past a limit of 0.1.
                u = _fit(setup, False, k, _fit(setup, True, k, u))
                rounded = float(np.float32(u)) if memory[ROUNDING] else u
            line[CANDIDATES + lane, k] = u
            box[0, states + k, lane], box[1, states + k, lane] = min(u, rounded), max(u, rounded)


@inline
def _enclosing(tables: Array, node: int, low: Array, high: Array) -> int:
    """The deepest node, from this one down, that holds all of a box."""
    link = tables[node + 1]
    while link >= 0:
        axis, cut = np.uint64(link & AXIS_MASK), real(tables, node)
        beyond = low[axis] > cut
        if not (beyond | (high[axis] <= cut)):
            break
        node = (link >> AXIS_BITS) + 2 * beyond
        link = tables[np.uint64(node + 1)]
    return node


@inline
def _highest_rank(tables: Array, root: int, low: Array, high: Array, stack: Array) -> float:
    """Over the cells that meet a box. It is -1 if one of them is not certified, or if they are too many to tell."""
    stack[0], depth, highest = root, 1, 0.0
    while depth:
        depth -= 1
        link = tables[_enclosing(tables, stack[depth], low, high) + 1]
        if link < 0 and real(tables, ~link) >= 0:
            highest = max(highest, real(tables, ~link))
        elif link < 0 or depth + 2 > _STACK:
            return -1.0
        else:
            stack[depth], stack[depth + 1] = link >> AXIS_BITS, (link >> AXIS_BITS) + 2
            depth += 2
    return highest


@inline
def _measured(setup: Setup, memory: Array, scratch: Scratch, start: int, stop: int) -> tuple[Array, Array]:
    """A box that holds whatever point the next observation can look up, after any of these candidates."""
    geometry, lanes = setup.geometry, scratch.lanes
    low, high = scratch.corners[0], scratch.corners[1]
    for j in range(len(low)):
        low[j] = high[j] = 0.0
    for k in range(len(low)):
        a, b = math.inf, -math.inf
        for lane in range(start, stop):
            a, b = min(a, lanes[END + 2 * k, lane]), max(b, lanes[END + 2 * k + 1, lane])
        radius = _radius(setup, memory, k, max(-a, b)) if geometry[k, SENSOR] >= 0 else 0.0
        a, b = a - radius, b + radius
        first, last = geometry[k, SEAM_LOW], geometry[k, SEAM_HIGH]
        if not (a >= first and b <= last):  # An angle past its seam. The radius covers the rounding of one turn.
            turn = last - first if a < first else first - last
            a, b = (a + turn, b + turn) if a + turn >= first and b + turn <= last else (first, last)
        for j in range(len(low)):
            weight = geometry[j, AXES + k]
            if weight != 0:
                pad = 0.0 if weight == 1 and j == k else 2.0**-44 * abs(weight) * max(-a, b)
                low[j] += min(weight * a, weight * b) - pad
                high[j] += max(weight * a, weight * b) + pad
    return low, high


@inline
def _drop(tables: Array, setup: Setup, memory: Array, scratch: Scratch, lane: int, root: int) -> float:
    """The least drop of a candidate, as in a Table. All that it can lead to lies under the node `root`."""
    phase, lanes = int(memory[PHASE]), scratch.lanes
    if not lanes[KEEPS + phase, lane] > 0:
        return -math.inf
    if phase == 0 and lanes[ENTERS, lane] > 0:
        return math.inf
    if setup.least_rank < 0:
        return math.inf if phase else max(-lanes[CHANGE, lane], UNBOUNDED)
    low, high = _measured(setup, memory, scratch, lane, lane + 1)
    after = _highest_rank(tables, root, low, high, scratch.stack)
    if after < 0 or (phase and after > setup.held_rank):
        return -math.inf
    return math.inf if phase else memory[VALUE] - max(after, setup.least_rank)


@subroutine
def choose(tables: Array, setup: Setup, memory: Array, scratch: Scratch) -> bool:
    """Bisect for a candidate that keeps the guarantee, and narrow the segment. True if a nearer one may too."""
    line, root = scratch.line, tables[FIRST_TABLE + 2]
    # The proposal comes first. In a later round the near end is known to fail, and the far end to pass.
    bad, known = (0, LANES - 1) if memory[DROP] > -math.inf else (-1, LANES)
    good = known
    while bad + 1 < good:
        lane = (bad + good + 1) // 2 if bad >= 0 else 0
        if lane == LANES // 2 and setup.least_rank >= 0:  # The way down that all candidates share is gone once.
            low, high = _measured(setup, memory, scratch, np.int64(1), np.int64(LANES))
            root = _enclosing(tables, root, low, high)
        drop = _drop(tables, setup, memory, scratch, lane, root)
        passes = drop >= memory[REQUIRED]
        for k in range(line.shape[1]):
            passes &= math.isfinite(line[CANDIDATES + lane, k])
        if passes:
            good, memory[DROP] = lane, drop
        else:
            bad = lane
    for k in range(line.shape[1] if good < known else 0):
        line[BEST, k] = line[FAR, k] = line[CANDIDATES + good, k]
        line[NEAR, k] = line[CANDIDATES + max(bad, 0), k]
    return 0 < good < known


@subroutine
def finish(tables: Array, setup: Setup, memory: Array, scratch: Scratch, single: bool, action: int, out: Array) -> bool:
    """Start the best candidate, or else the action. Returns whether the inputs differ from the proposal."""
    first, changed = ALLOWED + tables[ACTIONS] + tables[STATES], False
    held, proposal, line = memory[DROP] > -math.inf, scratch.proposal, scratch.line
    for k in range(len(proposal)):
        memory[first + k] = line[BEST, k]
        held &= math.isfinite(line[BEST, k])
    if held:
        hold(tables, memory)
    else:
        act(tables, memory, action)
    drive(tables, memory)
    for k in range(len(proposal)):
        out[k] = _fit(setup, single, k, memory[first + k]) if math.isfinite(memory[first + k]) else math.nan
        changed |= out[k] != proposal[k]
    return changed
