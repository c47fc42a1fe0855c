"""A set of coordinates: centre + generators @ e +- slack, for e in a cube. Rounding is as in check/tube/forms.py.

The generators come in blocks, with a column for each coordinate. The first block is the start. Each later one began as
the slack of one sample. What a coordinate's slack has become after some samples is nearly a mean of what it becomes a
little sooner and a little later. So a block is dropped by merging it, column by column, into those two neighbours, as
in check/tube/merging.py. Any choice of block and of weights is sound.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF, down, up, widened
from safeagent.check.tube.forms import BLUR, TINY, above
from safeagent.compiling import rows
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import LANES, larger, load, spread, sqrt, store, where

Array = np.ndarray

_HARM_OF_BOXING = 2.0  # Beside that of lengthening a generator by as much.
_NEARLY_PARALLEL = 1e-9
_YOUNG = 20  # Blocks of about this many samples are kept twice as far apart as new ones.
_NEGLIGIBLE = 1e-4  # A term below this share of a value is not worth multiplying out.

COORDINATE = np.dtype(
    [
        ("centre", np.float64),
        ("reach", np.float64),  # At least the sum of the sizes of its generators' entries.
        ("slack", np.float64),
        ("low", np.float64),
        ("high", np.float64),
    ]
)
VALUE = np.dtype(  # A new one for a coordinate: centre + gradient @ (the coordinates less their centres) +- slack.
    [
        ("centre", np.float64),
        ("spread", np.float64),  # At least the most that the sizes of the terms of that product add up to.
        ("slack", np.float64),
        ("low", np.float64),
        ("high", np.float64),
        ("source", np.int64),  # Which row is its gradient.
        ("end", np.uint64),  # Of its TERMs.
    ]
)
TERM = np.dtype([("row", np.uint64), ("weight", np.float64)])  # Where a row of generators begins, in lanes.
BLOCK = np.dtype([("place", np.int64), ("born", np.int64)])


class Zonotope(NamedTuple):
    about: Array  # A COORDINATE for each row,
    generators: Array  # and its entries, block after block.
    blocks: Array  # A BLOCK for each in use, from the oldest.
    used: Array  # How many are, as one number.
    width: int  # Of a block: the coordinates, padded.
    values: Array  # Room for a VALUE for each row,
    terms: Array  # for their TERMs,
    lanes: Array  # and twice for lanes.
    sizes: Array


def new_zonotope(coordinates: int, blocks: int) -> Zonotope:
    width = rows.padded(coordinates)
    generators = rows.new_rows(coordinates, blocks * width)
    return Zonotope(
        np.zeros(coordinates, COORDINATE), generators, np.zeros(blocks, BLOCK), np.zeros(1, np.int64), width,
        np.zeros(coordinates, VALUE), np.zeros(coordinates**2 + 1, TERM), rows.new_rows(coordinates, LANES),
        rows.new_rows(coordinates, LANES),
    )  # fmt: skip


@inline
def in_use(z: Zonotope) -> int:
    """How many columns of `generators` are."""
    return z.used[0] * z.width


@inline
def _gather(z: Zonotope, count: int, gradients: Array, negligible: float) -> None:
    """List the terms of each value. Those that are a `negligible` share of it become slack, as does the rows' own."""
    listed, lanes = np.uint64(0), z.generators.shape[1] // LANES
    for k in range(count):
        value = z.values[k]
        gradient, slack, least = gradients[value.source], value.slack + BLUR * value.spread, negligible * value.spread
        for row in range(len(z.about)):
            weight, x = gradient[row], z.about[row]
            z.terms[listed].row, z.terms[listed].weight = row * lanes, weight
            if weight != 0.0:
                kept = abs(weight) * x.reach > least
                slack += abs(weight) * (x.slack if kept else x.slack + x.reach)
                listed += np.uint64(kept)
        value.slack, value.end = above(slack), listed


@subroutine
def assign(z: Zonotope, targets: Array, gradients: Array, exactly: bool) -> None:
    """Give coordinates their `values`, all at once. Unless it is done `exactly`, small terms are boxed."""
    count, lanes = len(targets), z.generators.shape[1] // LANES
    _gather(z, count, gradients, 0.0 if exactly else _NEGLIGIBLE)
    for k in range(count):
        store(z.sizes, k, spread(0.0))
    for column in range(in_use(z) // LANES):  # Outermost, so that the rows being read stay in the cache.
        first = np.uint64(0)
        for k in range(count):
            sums = spread(0.0)
            for j in range(first, z.values[k].end):
                sums = sums + z.terms[j].weight * load(z.generators, z.terms[j].row + np.uint64(column))
            first = z.values[k].end
            store(z.lanes, k, sums)
        for k in range(count):
            store(z.generators, targets[k] * lanes + column, load(z.lanes, k))
            store(z.sizes, k, load(z.sizes, k) + abs(load(z.lanes, k)))
    for k in range(count):
        x, value = z.about[targets[k]], z.values[k]
        x.centre, x.reach, x.slack = value.centre, above(rows.total(load(z.sizes, k))), value.slack
        radius = up(x.reach + x.slack)
        x.low, x.high = widened(max(down(x.centre - radius), value.low), min(up(x.centre + radius), value.high))


@subroutine
def name_slack(z: Zonotope, first: int, last: int) -> None:
    """Move the slack of these rows to their own columns of the newest block, which must be unused."""
    start = z.blocks[z.used[0] - 1].place * z.width
    for row in range(first, last):
        x = z.about[row]
        z.generators[row, start + row] = x.slack
        x.reach, x.slack = up(x.reach + x.slack), 0.0


class _Products(NamedTuple):
    """Of a generator g and its neighbours k and m, with each row in units of its own reach."""

    gg: Any
    gk: Any
    gm: Any
    kk: Any
    km: Any
    mm: Any


@inline
def _better(p: _Products, a: Any, b: Any, best: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """The weights for g = a k + b m + rest that enlarge the set less, and by how much: these, or the `best` so far."""
    rest = p.gg + a * (a * p.kk + 2.0 * (b * p.km - p.gk)) + b * (b * p.mm - 2.0 * p.gm)
    harm = abs(a) * sqrt(p.kk) + abs(b) * sqrt(p.mm) + _HARM_OF_BOXING * sqrt(larger(rest, 0.0))
    less = harm < best[2]
    return where(less, a, best[0]), where(less, b, best[1]), where(less, harm, best[2])


@inline
def _weights(z: Zonotope, dropped: int, older: int, younger: int) -> tuple[Any, Any]:
    """By least squares: on both neighbours, on one, or on none."""
    gg = gk = gm = kk = km = mm = spread(0.0)
    for row in range(len(z.about)):
        entries, scale = z.generators[row], 1 / (z.about[row].reach + TINY)
        g, k, m = scale * load(entries, dropped), scale * load(entries, older), scale * load(entries, younger)
        gg, gk, gm, kk, km, mm = gg + g * g, gk + g * k, gm + g * m, kk + k * k, km + k * m, mm + m * m
    p, zero = _Products(gg, gk, gm, kk, km, mm), spread(0.0)
    best = _better(p, gk / kk, zero, (zero, zero, _HARM_OF_BOXING * sqrt(gg)))
    best = _better(p, zero, gm / mm, best)
    inverse = 1.0 / ((1 + _NEARLY_PARALLEL) * kk * mm - km * km)
    best = _better(p, (gk * mm - gm * km) * inverse, (gm * kk - gk * km) * inverse, best)
    return best[0], best[1]


@inline
def _merge(z: Zonotope, dropped: int, older: int, younger: int) -> None:
    """For these lanes of each row: g = a k + b m + rest. So k and m grow, and the rest becomes slack."""
    a, b = _weights(z, dropped, older, younger)
    for row in range(len(z.about)):
        entries, x = z.generators[row], z.about[row]
        g, k, m = load(entries, dropped), load(entries, older), load(entries, younger)
        longer_k, longer_m = (1.0 + abs(a)) * k, (1.0 + abs(b)) * m
        rounding = BLUR * (abs(g) + abs(longer_k) + abs(longer_m))
        x.slack = above(x.slack + rows.total(abs(g - a * k - b * m) + rounding))
        x.reach = above(x.reach + rows.total(abs(a * k) + abs(b * m) - abs(g) + rounding) + BLUR * x.reach)
        store(entries, older, longer_k)
        store(entries, younger, longer_m)


@inline
def _drop_block(z: Zonotope, now: int) -> int:
    """Merge the one whose neighbours are nearest in age, beside its own age. Returns its place."""
    blocks, best, least = z.blocks, 2, INF
    for k in range(2, len(blocks) - 1):
        gap = (blocks[k + 1].born - blocks[k - 1].born) / (now - blocks[k].born + _YOUNG)
        if gap < least:
            best, least = k, gap
    place, lanes = blocks[best].place, z.width // LANES
    for k in range(lanes):
        _merge(z, place * lanes + k, blocks[best - 1].place * lanes + k, blocks[best + 1].place * lanes + k)
    for k in range(best, len(blocks) - 1):
        blocks[k].place, blocks[k].born = blocks[k + 1].place, blocks[k + 1].born
    z.used[0] -= 1
    return place


@subroutine
def open_block(z: Zonotope, now: int) -> None:
    """Add a block of zeros, at the sample `now`."""
    place = _drop_block(z, now) if z.used[0] == len(z.blocks) else z.used[0]
    z.blocks[z.used[0]].place, z.blocks[z.used[0]].born = place, now
    z.used[0] += 1
    for row in range(len(z.about)):
        rows.clear(z.generators[row][place * z.width : (place + 1) * z.width])
