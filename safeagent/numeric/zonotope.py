"""A set of states, on LANES cells at once: the points of a box that also lie in a zonotope.

The box keeps what guards and signs tell. The zonotope, centre + generators @ t + error with every |t_j| <= 1,
keeps the correlations, such as that of a held input with the state it was computed from. Fresh error becomes
generators at each step, and only after AGES steps, when the dynamics have shrunk it, is it boxed again.

A piece is a flat array of rows. It starts with the box in the layout that `affine.run` reads, so that it can be
passed as one. The last coordinate is the tally of model/program.py.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.numeric.affine import CENTRE, EPS, ERROR, HIGH, INF, LOW, REACH, SLOPE, down, middle_of, up
from safeagent.numeric.jit import inline, kernel
from safeagent.numeric.lanes import larger, load, smaller, some, spread, store, where
from safeagent.numeric.tape import TINY

AGES = 4
MIDDLE, SLACK, GENERATORS = range(3)


class Layout(NamedTuple):
    states: int
    symbols: int  # States, held inputs and constants. Loose disturbances follow, and then the tally.
    tally: int
    generators: int  # One for each symbol, then AGES for each state.
    alive: int  # The row that is 1 in lanes where the piece is not empty. The next is 1 if it has stayed in range.
    rows: int


def layout(states: int, symbols: int, loose: int) -> Layout:
    count, generators = symbols + loose + 1, symbols + AGES * states
    alive = count * (2 + GENERATORS + generators)
    return Layout(states, symbols, count - 1, generators, alive, alive + 2)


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


@kernel
def add_image(
    shape: Layout, work: np.ndarray, node: int, step: float, source: np.ndarray, target: np.ndarray, k: int
) -> None:
    """Add `step` times the affine form of `node`, taken at the zonotope of `source`, to coordinate k of `target`."""
    row, stride = form(shape, k), SLOPE + shape.symbols
    centre, error = load(work, node + CENTRE), load(work, node + ERROR)
    size = abs(centre) + error + load(work, node + REACH)
    before = abs(load(target, row + MIDDLE)) + _radius(shape, target, k)
    for i in range(shape.symbols):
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
    rounding = EPS * (1 + shape.symbols / 4) * (before + abs(step) * size) + TINY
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


@kernel
def narrow(shape: Layout, piece: np.ndarray, k: int, low: Any, high: Any) -> None:
    """Set the box of coordinate k to the part of [low, high] that the zonotope allows."""
    middle, radius = load(piece, form(shape, k) + MIDDLE), _radius(shape, piece, k)
    low, high = larger(down(middle - radius), low), smaller(up(middle + radius), high)
    store(piece, 2 * k, low)
    store(piece, 2 * k + 1, high)
    store(piece, shape.alive, where(low > high, 0.0, load(piece, shape.alive)))


@kernel
def contract(shape: Layout, work: np.ndarray, gap: int, piece: np.ndarray) -> None:
    """Shrink the box to the points where the node `gap` may be <= 0."""
    if not some(load(work, gap + HIGH) > 0.0):
        return
    stride, reach, error = SLOPE + shape.symbols, load(work, gap + REACH), load(work, gap + ERROR)
    spare = error + reach - load(work, gap + CENTRE)
    spare += EPS * (shape.symbols + 2) * (error + reach + abs(load(work, gap + CENTRE)))
    for i in range(
        shape.symbols
    ):  # slope * t_i <= spare - |slope|, as the other terms sum to at least |slope| - reach.
        slope, middle, radius = (
            load(work, gap + SLOPE + i),
            load(work, i * stride + CENTRE),
            load(work, i * stride + REACH),
        )
        extent = (up(spare / abs(slope)) - (1.0 - EPS)) * radius + EPS * abs(middle) + TINY
        low = where(slope < 0.0, larger(down(middle - extent), load(piece, 2 * i)), load(piece, 2 * i))
        high = where(slope > 0.0, smaller(up(middle + extent), load(piece, 2 * i + 1)), load(piece, 2 * i + 1))
        store(piece, 2 * i, low)
        store(piece, 2 * i + 1, high)
        store(piece, shape.alive, where(low > high, 0.0, load(piece, shape.alive)))


@kernel
def age(shape: Layout, piece: np.ndarray, turn: int) -> None:
    """Box the oldest generators, and put each state's error in their place."""
    oldest = GENERATORS + shape.symbols + (turn % AGES) * shape.states
    for k in range(shape.tally + 1):
        row = form(shape, k)
        slack = load(piece, row + SLACK)
        for j in range(shape.states):
            slack += abs(load(piece, row + oldest + j))
            store(piece, row + oldest + j, 0.0)
        store(piece, row + SLACK, 0.0)
        store(piece, row + (oldest + k if k < shape.states else SLACK), slack * (1 + EPS * shape.states))


@kernel
def merge(shape: Layout, piece: np.ndarray, bank: np.ndarray, start: int) -> None:
    """Add `piece` to the one at row `start` of `bank`. Where both are alive, only the box around them is kept."""
    new, old = load(piece, shape.alive) > 0.0, load(bank, start + shape.alive) > 0.0
    both = new & old
    for k in range(shape.tally + 1):
        low = smaller(where(new, load(piece, 2 * k), INF), where(old, load(bank, start + 2 * k), INF))
        high = larger(where(new, load(piece, 2 * k + 1), -INF), where(old, load(bank, start + 2 * k + 1), -INF))
        store(bank, start + 2 * k, where(new | old, low, 0.0))
        store(bank, start + 2 * k + 1, where(new | old, high, 0.0))
        middle, radius = middle_of(low, high)
        for j in range(GENERATORS + shape.generators):
            row = form(shape, k) + j
            boxed = middle if j == MIDDLE else radius if j == SLACK else spread(0.0)
            store(bank, start + row, where(both, boxed, where(new, load(piece, row), load(bank, start + row))))
    ranged = smaller(
        where(new, load(piece, shape.alive + 1), 1.0), where(old, load(bank, start + shape.alive + 1), 1.0)
    )
    store(bank, start + shape.alive + 1, ranged)
    store(bank, start + shape.alive, where(new | old, 1.0, 0.0))


@kernel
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
