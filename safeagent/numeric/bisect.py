"""Cutting boxes in two."""

import math

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel

_FINEST = 2.0**-48  # Relative to its position, a narrower box is all rounding error.
_MOST_AXES = 128  # A tree names an axis in one signed byte, so later ones are never cut.


@inline
def simplest(low: float, high: float) -> float:
    """The number in [low, high] with the shortest binary form."""
    if low <= 0.0 <= high:
        return 0.0
    unit = 2.0 ** math.ceil(math.log2(max(high - low, 1e-300)) + 1)
    while np.ceil(low / unit) * unit > high and unit > 1e-305:
        unit /= 2
    return min(max(np.ceil(low / unit) * unit, low), high)


@inline
def _cut(low: float, high: float, whole: bool, lean: float) -> float:
    if high - low == np.inf:  # Outward in ever longer strides.
        near = 0.0 if low < 0.0 < high else low if high == np.inf else high
        return near if low < near < high else near + max(1.0, 3 * abs(near)) * (1 if high == np.inf else -1)
    if whole:
        return np.floor(low / 2 + high / 2)
    width = high - low
    return simplest(low + (0.4375 + lean) * width, low + (0.5625 + lean) * width)


def bisect(
    low: np.ndarray,
    high: np.ndarray,
    chosen: np.ndarray,
    blame: np.ndarray,
    scale: np.ndarray,
    whole: np.ndarray,
    lean: float,
) -> tuple[np.ndarray, ...]:
    """Cut each chosen box along the axis with most blame, at a short number near the middle, moved by `lean` at 0.

    An axis that is far wider than that one, measured by `scale`, goes first if it has any blame at all.
    Returns each box's axis (-1 if not chosen, -2 if too small to cut), the cuts, and the children's corners.
    """
    (count, size), most = low.shape, np.count_nonzero(chosen)
    axes, cuts, (lower, upper) = np.full(count, -1, np.int8), np.empty(most), np.empty((2, 2 * most, size))
    made = _bisect(low, high, chosen, blame, scale, whole, lean, axes, cuts, lower, upper)
    return axes, cuts[:made], lower[: 2 * made], upper[: 2 * made]


@lean_kernel
def _bisect(
    low: np.ndarray, high: np.ndarray, chosen: np.ndarray, blame: np.ndarray, scale: np.ndarray, whole: np.ndarray,
    lean: float, axes: np.ndarray, cuts: np.ndarray, lower: np.ndarray, upper: np.ndarray,
) -> int:  # fmt: skip
    """Returns how many cuts it made."""
    (count, size), made = low.shape, 0
    for box in range(count):
        if not chosen[box]:
            continue
        best, widest, most, width_of_best, greatest = -2, -2, -1.0, 0.0, -1.0
        for k in range(min(size, _MOST_AXES)):
            a, b = low[box, k], high[box, k]
            near = max(a, -b, 0.0)
            if b - a > (0.0 if whole[k] else max(_FINEST * near, 1e-140)) and near < (2.0**48 if whole[k] else 1e30):
                width = (b - a) / scale[k] if b - a < np.inf else 1 / (1 + near)
                share = blame[k, box] if blame[k, box] < np.inf else 1e300 * width / (1 + width)
                if share > most or (share == most and width > width_of_best):
                    best, most, width_of_best = k, share, width
                if share > 0 and width > greatest:
                    widest, greatest = k, width
        axis = axes[box] = widest if greatest > 256 * width_of_best else best
        if axis >= 0:
            a, b = low[box, axis], high[box, axis]
            cut = _cut(a, b, whole[axis], 0.0)
            cut = cuts[made] = _cut(a, b, whole[axis], lean) if cut == 0.0 else cut
            for k in range(size):
                lower[2 * made, k] = lower[2 * made + 1, k] = low[box, k]
                upper[2 * made, k] = upper[2 * made + 1, k] = high[box, k]
            upper[2 * made, axis], lower[2 * made + 1, axis] = cut, cut + whole[axis]
            made += 1
    return made


def simplest_points(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The simplest point of each box. Equalities and poles tend to sit at such points."""
    _simplest_points(low, high, points := np.empty_like(low))
    return points


@lean_kernel
def _simplest_points(low: np.ndarray, high: np.ndarray, points: np.ndarray) -> None:
    for box in range(len(low)):
        for k in range(low.shape[1]):
            points[box, k] = simplest(max(low[box, k], -1e300), min(high[box, k], 1e300))
