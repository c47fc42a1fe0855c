"""Tile coding (Albus's CMAC): a state falls in one tile of each of several shifted grids. A table is one grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent.agents import streams
from safeagent.agents.settings import Settings
from safeagent.compiling.jit import inline
from safeagent.ll.settings import bins_of, require_states

_ENDLESS = 1e30  # Gymnasium writes a missing bound as the largest float32.


class Axis(NamedTuple):
    name: str
    low: float
    high: float
    integer: bool = False


class Tiling(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray  # Tiles in a unit.
    squashed: np.ndarray  # An endless axis is read as x / (1 + |x|).
    shifted: np.ndarray  # Whether the layers' grids differ along this axis.
    strides: np.ndarray  # For each axis, and then for the layer.
    layers: int
    size: int
    hashed: bool  # There are more tiles than `size`, so some share their weights.


def make_tiling(axes: Sequence[Axis], settings: Settings) -> Tiling:
    names = [axis.name for axis in axes]
    require_states("learning.ranges", settings.ranges, names)
    require_states("learning.bins", settings.bins, names)
    low, high = np.array([settings.ranges.get(axis.name, (axis.low, axis.high)) for axis in axes], float).T.copy()
    squashed = np.maximum(-low, high) > _ENDLESS
    for ends in (low, high):
        limited = np.clip(ends[squashed], -_ENDLESS, _ENDLESS)
        ends[squashed] = limited / (1 + abs(limited))
    whole = np.array([axis.integer for axis in axes]) & ~squashed
    usual = {1: 32, 2: 24, 3: 12, 4: 8}.get(len(axes), 5)
    tabular = whole.all() and math.prod((high - low + 1).tolist()) <= settings.capacity
    asked = [bins_of(settings.bins, name) or (math.inf if tabular else usual) for name in names]
    exact = whole & (high - low < asked) | (high == low)  # Each value has a tile of its own.
    bins = np.where(exact, high - low, asked)
    layers = settings.layers or (1 if exact.all() else 10 if len(axes) <= 4 else 20)
    counts = [int(count) + 1 for count in bins]
    size = layers * math.prod(counts)
    if size <= settings.capacity:
        strides = np.cumprod([1, *counts]).astype(np.uint64)
    else:
        strides = streams.new(0, streams.WEIGHTS, range(len(axes) + 1))
    scale = np.where(exact, 1.0, bins / np.where(exact, 1.0, high - low))
    shifted = ~exact & (layers > 1)
    return Tiling(
        low, high, scale, squashed, shifted, strides, layers, min(size, settings.capacity), size > settings.capacity
    )


def draw_offsets(tiling: Tiling, rng: np.random.Generator) -> np.ndarray:
    """A row for each axis, so that `locate` takes the layers side by side. At 6 states that is 34 ns, down from 59."""
    return (rng.random((tiling.layers, len(tiling.low))) * tiling.shifted).T.copy()


@inline
def locate(tiling: Tiling, offsets: np.ndarray, states: np.ndarray, tiles: np.ndarray, run: int) -> None:
    """Fill tiles[run] with the tile of states[run] in each layer. Any numbers at all give tiles that exist."""
    for layer in range(tiling.layers):
        tiles[run, layer] = np.uint64(layer) * tiling.strides[-1]
    for i in range(len(tiling.low)):
        x = states[run, i] / (1 + abs(states[run, i])) if tiling.squashed[i] else states[run, i]
        place = (min(x, tiling.high[i]) - tiling.low[i]) * tiling.scale[i] if x > tiling.low[i] else 0.0
        stride = tiling.strides[i]
        for layer in range(tiling.layers):
            tiles[run, layer] += np.uint64(np.int64(place + offsets[run, i, layer])) * stride
    for layer in range(tiling.layers):
        if tiling.hashed:
            share = streams.scramble(tiles[run, layer]) >> np.uint64(32)
            tiles[run, layer] = share * np.uint64(tiling.size) >> np.uint64(32)
        tiles[run, layer] = min(tiles[run, layer], np.uint64(tiling.size - 1))
