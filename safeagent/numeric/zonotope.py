"""A set of states, on LANES cells at once: the points of a box that also lie in a zonotope.

The box keeps what guards and signs tell. The zonotope, centre + generators @ t + error with every |t_j| <= 1,
keeps the correlations, such as that of a held input with the state it was computed from. Fresh error becomes
generators at each step, and only after AGES samples, when the dynamics have shrunk it, is it boxed again.

A piece is a flat array of rows. It starts with the box in the layout that `affine.run` reads, so that it can be
passed as one. The last coordinate is the tally of its `Program`. A loose disturbance may take a new value at any
moment, so it has no generator, and no guard ever narrows it.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, load, smaller, some, spread, store, where
from safeagent.numeric.affine import CENTRE, EPS, ERROR, HIGH, LOW, REACH, SLOPE, down, middle_of, up
from safeagent.numeric.tape import TINY

AGES = 4
STALE = 1.3
MIDDLE, SLACK, GENERATORS = range(3)


class Layout(NamedTuple):
    states: int
    lasting: int  # States, held inputs and constants. Loose disturbances follow, and then the tally.
    tally: int  # Every coordinate before it has a slope in the affine forms.
    generators: int  # One for each lasting coordinate, then AGES and one for each epoch, for each state.
    epoch: int  # Its length in samples.
    alive: int  # The row that is 1 in lanes where the piece is not empty.
    ranged: int  # 1 if it has stayed in range.
    key: int  # Pieces of one cell are merged if this is equal.
    rows: int


def layout(states: int, lasting: int, loose: int, epochs: int, epoch: int) -> Layout:
    count, generators = lasting + loose + 1, lasting + (AGES + epochs) * states
    alive = count * (2 + GENERATORS + generators)
    return Layout(states, lasting, count - 1, generators, epoch, alive, alive + 1, alive + 2, alive + 3)


@inline
def form(shape: Layout, k: int) -> int:
    """The first row of coordinate k in the zonotope."""
    return 2 * (shape.tally + 1) + k * (GENERATORS + shape.generators)


@inline
def copy(source: np.ndarray, start: int, target: np.ndarray, to: int, rows: int) -> None:
    for k in range(rows):
        store(target, to + k, load(source, start + k))


@inline
def _radius(shape: Layout, piece: np.ndarray, k: int) -> Any:
    radius = load(piece, form(shape, k) + SLACK)
    for j in range(shape.generators):
        radius += abs(load(piece, form(shape, k) + GENERATORS + j))
    return radius * (1 + EPS * shape.generators)


@subroutine
def add_image(
    shape: Layout, work: np.ndarray, node: int, step: float, source: np.ndarray, target: np.ndarray, k: int
) -> None:
    """Add `step` times the affine form of `node`, taken at the zonotope of `source`, to coordinate k of `target`."""
    row, stride = form(shape, k), SLOPE + shape.tally
    centre, error = load(work, node + CENTRE), load(work, node + ERROR)
    size = abs(centre) + error + load(work, node + REACH)
    before = abs(load(target, row + MIDDLE)) + _radius(shape, target, k)
    for i in range(shape.tally):
        slope, origin = load(work, node + SLOPE + i), form(shape, i)
        used = abs(slope) > 0.0
        if not some(used):
            continue
        gain = where(used, slope / load(work, i * stride + REACH), 0.0)
        offset, extent = load(source, origin + MIDDLE) - load(work, i * stride + CENTRE), load(source, origin + SLACK)
        centre += gain * offset
        error += abs(gain) * extent
        for j in range(GENERATORS, GENERATORS + shape.generators):
            store(target, row + j, load(target, row + j) + (step * gain) * load(source, origin + j))
            extent += abs(load(source, origin + j))
        size += (abs(gain) + TINY) * (abs(offset) + extent)
        error += TINY * load(work, i * stride + REACH)
    store(target, row + MIDDLE, load(target, row + MIDDLE) + step * centre)
    rounding = EPS * (1 + shape.tally / 4) * (before + abs(step) * size) + TINY
    store(target, row + SLACK, load(target, row + SLACK) + abs(step) * error + rounding)


@inline
def set_interval(shape: Layout, piece: np.ndarray, k: int, low: Any, high: Any) -> None:
    """Make coordinate k any number in [low, high], unrelated to the others."""
    middle, radius = middle_of(low, high)
    for j in range(GENERATORS, GENERATORS + shape.generators):
        store(piece, form(shape, k) + j, 0.0)
    store(piece, form(shape, k) + MIDDLE, middle)
    store(piece, form(shape, k) + SLACK, radius)
    store(piece, 2 * k, low)
    store(piece, 2 * k + 1, high)


@subroutine
def narrow(shape: Layout, piece: np.ndarray, k: int, low: Any, high: Any) -> None:
    """Set the box of coordinate k to the part of [low, high] that the zonotope allows."""
    middle, radius = load(piece, form(shape, k) + MIDDLE), _radius(shape, piece, k)
    low, high = larger(down(middle - radius), low), smaller(up(middle + radius), high)
    store(piece, 2 * k, low)
    store(piece, 2 * k + 1, high)
    store(piece, shape.alive, where(low > high, 0.0, load(piece, shape.alive)))


@subroutine
def contract(shape: Layout, work: np.ndarray, gap: int, piece: np.ndarray) -> None:
    """Shrink the box to the points where the node `gap` may be <= 0."""
    stride, reach, error = SLOPE + shape.tally, load(work, gap + REACH), load(work, gap + ERROR)
    spare = error + reach - load(work, gap + CENTRE)
    spare += EPS * (shape.tally + 2) * (error + reach + abs(load(work, gap + CENTRE)))
    # slope * t_i <= spare - |slope|, as the other terms sum to at least |slope| - reach.
    for i in range(shape.lasting):
        slope = load(work, gap + SLOPE + i)
        middle, radius = load(work, i * stride + CENTRE), load(work, i * stride + REACH)
        extent = (up(spare / abs(slope)) - (1.0 - EPS)) * radius + EPS * abs(middle) + TINY
        low = where(slope < 0.0, larger(down(middle - extent), load(piece, 2 * i)), load(piece, 2 * i))
        high = where(slope > 0.0, smaller(up(middle + extent), load(piece, 2 * i + 1)), load(piece, 2 * i + 1))
        store(piece, 2 * i, low)
        store(piece, 2 * i + 1, high)
        store(piece, shape.alive, where(low > high, 0.0, load(piece, shape.alive)))


@subroutine
def restrict(shape: Layout, work: np.ndarray, gap: int, piece: np.ndarray, scratch: np.ndarray) -> None:
    """Shrink the zonotope, and with it the box, to the values of t for which the node `gap` may be <= 0."""
    zero, at = spread(0.0), form(shape, shape.tally)
    set_interval(shape, scratch, shape.tally, zero, zero)
    add_image(shape, work, gap, 1.0, piece, scratch, shape.tally)
    spare = up(_radius(shape, scratch, shape.tally) - load(scratch, at + MIDDLE))
    store(piece, shape.alive, where(spare < 0.0, 0.0, load(piece, shape.alive)))
    for j in range(GENERATORS, GENERATORS + shape.generators):
        slope = load(scratch, at + j)
        length = smaller(up(spare / (2.0 * abs(slope))), 1.0)  # t_j keeps this share of its range, at one end.
        cut = (length < 0.9) & (load(piece, shape.alive) > 0.0)
        if not some(cut):
            continue
        shift, length = where(cut, where(slope > 0.0, length - 1.0, 1.0 - length), 0.0), where(cut, length, 1.0)
        for k in range(shape.tally + 1):
            row = form(shape, k)
            middle, generator = load(piece, row + MIDDLE), load(piece, row + j)
            store(piece, row + MIDDLE, where(cut, middle + shift * generator, middle))
            store(piece, row + j, length * generator)
            rounding = where(cut, EPS * (abs(middle) + abs(generator) + load(piece, row + SLACK)) + TINY, 0.0)
            store(piece, row + SLACK, load(piece, row + SLACK) + rounding)
    for k in range(shape.tally + 1):
        narrow(shape, piece, k, load(piece, 2 * k), load(piece, 2 * k + 1))


@subroutine
def refresh(shape: Layout, piece: np.ndarray) -> None:
    """A state whose box has been cut to much less than the zonotope starts afresh from that box."""
    for k in range(shape.states):
        middle, radius = middle_of(load(piece, 2 * k), load(piece, 2 * k + 1))
        stale = ~(_radius(shape, piece, k) <= STALE * radius)
        if some(stale):
            for j in range(GENERATORS + shape.generators):
                fresh = middle if j == MIDDLE else radius if j == SLACK else spread(0.0)
                store(piece, form(shape, k) + j, where(stale, fresh, load(piece, form(shape, k) + j)))


@subroutine
def age(shape: Layout, piece: np.ndarray, turn: int, between: bool) -> None:
    """Box the oldest generators, and put each state's error in their place.

    Between samples at the end of an epoch, box all the ageing ones into that epoch's own, which are zero until then.
    """
    first, boxed = GENERATORS + shape.lasting + (turn % AGES) * shape.states, shape.states
    target = first
    if between and turn and turn % shape.epoch == 0:
        first, boxed = GENERATORS + shape.lasting, AGES * shape.states
        target = first + (AGES + turn // shape.epoch - 1) * shape.states
    for k in range(shape.tally + 1):
        row = form(shape, k)
        slack = load(piece, row + SLACK)
        for j in range(first, first + boxed):
            slack += abs(load(piece, row + j))
            store(piece, row + j, 0.0)
        store(piece, row + SLACK, 0.0)
        store(piece, row + (target + k if k < shape.states else SLACK), slack * (1 + EPS * boxed))


@subroutine
def merge(shape: Layout, piece: np.ndarray, lanes: np.ndarray, bank: np.ndarray, start: int) -> None:
    """Add some lanes of `piece` to the piece at row `start` of `bank`. Of two that meet, only their box is kept."""
    new = load(lanes, 0) > 0.0
    both = new & (load(bank, start + shape.alive) > 0.0)
    fresh = new & ~both
    if some(fresh):
        for row in range(shape.rows):
            store(bank, start + row, where(fresh, load(piece, row), load(bank, start + row)))
    if not some(both):
        return
    for k in range(shape.tally + 1):
        low, high = load(bank, start + 2 * k), load(bank, start + 2 * k + 1)
        low, high = (
            where(both, smaller(load(piece, 2 * k), low), low),
            where(both, larger(load(piece, 2 * k + 1), high), high),
        )
        store(bank, start + 2 * k, low)
        store(bank, start + 2 * k + 1, high)
        middle, radius = middle_of(low, high)
        own = GENERATORS + k if k < shape.lasting else SLACK
        for j in range(GENERATORS + shape.generators):
            row, value = start + form(shape, k) + j, middle if j == MIDDLE else radius if j == own else spread(0.0)
            store(bank, row, where(both, value, load(bank, row)))
    ranged = load(bank, start + shape.ranged)
    store(bank, start + shape.ranged, where(both, smaller(load(piece, shape.ranged), ranged), ranged))


@subroutine
def measure(shape: Layout, work: np.ndarray, node: int, piece: np.ndarray, scratch: np.ndarray, tally: bool) -> Any:
    """Bounds on `node` over the piece, with the tally added if asked."""
    k, zero = shape.tally, spread(0.0)
    set_interval(shape, scratch, k, zero, zero)
    low, high = load(work, node + LOW), load(work, node + HIGH)
    if tally:
        copy(piece, form(shape, k), scratch, form(shape, k), GENERATORS + shape.generators)
        low, high = down(low + load(piece, 2 * k)), up(high + load(piece, 2 * k + 1))
    add_image(shape, work, node, 1.0, piece, scratch, k)
    narrow(shape, scratch, k, low, high)
    return load(scratch, 2 * k), load(scratch, 2 * k + 1)
