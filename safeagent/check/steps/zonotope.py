"""A set of points, in each of LANES lanes: those of a box that also lie in a zonotope.

Coordinate k of such a point satisfies both

    low[k] <= x_k <= high[k]    and    |x_k - middle[k] - generators[k] . t| <= slack[k],

for one t, with every |t_j| <= 1, that all coordinates share. The box is cheap to evaluate on, and the zonotope
remembers how the coordinates depend on each other. A row of the zonotope that holds a NaN says nothing.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.affine import Forms
from safeagent.check.steps.intervals import EPS, INF, TINY, down, middle_of, up
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import larger, smaller, some, spread, where

_STALE = 1.3  # A row that is this much wider than the box is replaced by it.
_WORTH_SHORTENING = 0.9  # A generator is shortened only to less than this share.


class Zonotope(NamedTuple):
    low: Any
    high: Any
    middle: Any
    slack: Any
    generators: Any


def zonotopes(count: int, coordinates: int, generators: int) -> Zonotope:
    """Room for several, of which `one_of` picks one."""
    low, high, middle, slack = allocate(4, count, coordinates)
    return Zonotope(low, high, middle, slack, allocate(count, coordinates, generators))


@inline
def one_of(sets: Zonotope, index: int) -> Zonotope:
    return Zonotope(sets.low[index], sets.high[index], sets.middle[index], sets.slack[index], sets.generators[index])


@subroutine
def copy_row(source: Zonotope, i: int, target: Zonotope, k: int) -> None:
    target.low[k], target.high[k] = source.low[i], source.high[i]
    target.middle[k], target.slack[k] = source.middle[i], source.slack[i]
    old, new = source.generators[i], target.generators[k]
    for j in range(len(new)):
        new[j] = old[j]


@inline
def copy(source: Zonotope, target: Zonotope) -> None:
    for k in range(len(source.low)):
        copy_row(source, k, target, k)


@subroutine
def take_lanes(source: Zonotope, target: Zonotope, lanes: Any) -> None:
    """Copy only these lanes."""
    for k in range(len(source.low)):
        target.low[k] = where(lanes, source.low[k], target.low[k])
        target.high[k] = where(lanes, source.high[k], target.high[k])
        target.middle[k] = where(lanes, source.middle[k], target.middle[k])
        target.slack[k] = where(lanes, source.slack[k], target.slack[k])
        for j in range(len(source.generators[k])):
            target.generators[k, j] = where(lanes, source.generators[k, j], target.generators[k, j])


@inline
def radius_of(z: Zonotope, k: int) -> Any:
    """How far row k reaches from its middle, rounded up."""
    generators, total = z.generators[k], z.slack[k]
    for j in range(len(generators)):
        total += abs(generators[j])
    return total * (1 + EPS * (len(generators) + 2))


@inline
def narrow(z: Zonotope, k: int, low: Any, high: Any) -> None:
    """Coordinate k is known to lie in [low, high]. Its side of the box becomes what its row reaches of that."""
    radius = radius_of(z, k)
    z.low[k], z.high[k] = larger(low, down(z.middle[k] - radius)), smaller(high, up(z.middle[k] + radius))


@inline
def is_inhabited(z: Zonotope) -> Any:
    """False in the lanes whose box is empty."""
    found = z.low[0] <= z.high[0]
    for k in range(1, len(z.low)):
        found &= z.low[k] <= z.high[k]
    return found


@subroutine
def forget(z: Zonotope, k: int, lanes: Any, own_generator: bool) -> None:
    """In these lanes, row k becomes its side of the box: as generator k, which no other row may use, or as slack."""
    middle, radius = middle_of(z.low[k], z.high[k])
    z.middle[k] = where(lanes, middle, z.middle[k])
    z.slack[k] = where(lanes, spread(0.0) if own_generator else radius, z.slack[k])
    generators = z.generators[k]
    for j in range(len(generators)):
        generators[j] = where(lanes, radius if own_generator and j == k else spread(0.0), generators[j])


@inline
def restart(z: Zonotope, lanes: Any, lasting: int) -> None:
    """In these lanes, the set becomes its box, in which each of the first `lasting` coordinates has a generator."""
    for k in range(len(z.low)):
        forget(z, k, lanes, k < lasting)


@inline
def refresh(z: Zonotope, k: int) -> None:
    """Forget row k where it has become much wider than the box."""
    stale = ~(radius_of(z, k) <= _STALE * middle_of(z.low[k], z.high[k])[1])
    if some(stale):
        forget(z, k, stale, False)


@inline
def clear(z: Zonotope, k: int) -> None:
    """Coordinate k becomes zero."""
    z.low[k] = z.high[k] = z.middle[k] = z.slack[k] = 0.0
    for j in range(len(z.generators[k])):
        z.generators[k, j] = 0.0


@subroutine
def add_to_row(target: Zonotope, k: int, factor: float, forms: Forms, f: int, source: Zonotope) -> None:
    """Add to row k of `target` a factor times the affine form of node f, taken at the zonotope of `source`.

    The form is affine in t_i = (x_i - centre_i) / radius_i, and each x_i is affine in the generators. `size`
    bounds the sum of the sizes of all that is added, and so its rounding. TINY covers a `gain` that underflows.
    """
    inputs, row = len(forms.slopes[f]), target.generators[k]
    size = abs(target.middle[k]) + radius_of(target, k) + abs(factor) * forms.size[f]
    middle, slack = target.middle[k] + factor * forms.centre[f], target.slack[k] + abs(factor) * forms.error[f]
    for i in range(inputs):
        reads = forms.slopes[f, i] != 0.0
        if some(reads):
            radius, generators = forms.slopes[i, i], source.generators[i]
            gain, offset = factor * (forms.slopes[f, i] / radius), source.middle[i] - forms.centre[i]
            extent = abs(offset) + source.slack[i]
            for j in range(len(row)):
                row[j] += where(reads, gain * generators[j], 0.0)
                extent += abs(generators[j])
            middle += where(reads, gain * offset, 0.0)
            slack += where(reads, abs(gain) * source.slack[i] + TINY * (1.0 + abs(factor)) * (radius + extent), 0.0)
            size += where(reads, abs(gain) * extent, 0.0)
    target.middle[k], target.slack[k] = middle, slack + EPS * (1 + inputs / 4) * size + TINY


@subroutine
def add(target: Zonotope, k: int, factor: float, forms: Forms, f: int, source: Zonotope) -> None:
    """Add a factor times node f to coordinate k of `target`: to its row as `add_to_row` does, and to its box."""
    least, most = (forms.low[f], forms.high[f]) if factor > 0 else (forms.high[f], forms.low[f])
    low, high = down(target.low[k] + down(factor * least)), up(target.high[k] + up(factor * most))
    add_to_row(target, k, factor, forms, f, source)
    narrow(target, k, low, high)


@subroutine
def assign(target: Zonotope, k: int, forms: Forms, f: int, source: Zonotope) -> None:
    """Coordinate k of `target` becomes node f, taken at `source`."""
    clear(target, k)
    add_to_row(target, k, 1.0, forms, f, source)
    narrow(target, k, forms.low[f], forms.high[f])


@subroutine
def renew_generators(z: Zonotope, states: int, first: int, last: int, fresh: int) -> None:
    """Turn the generators from `first` to before `last` into slack. Then each state's slack becomes a generator.

    Those are numbered from `fresh`, and must be zero by then.
    """
    for k in range(len(z.low)):
        generators, slack = z.generators[k], z.slack[k]
        for j in range(first, last):
            slack += abs(generators[j])
            generators[j] = 0.0
        z.slack[k] = slack * (1 + EPS * (last - first))
    for k in range(states):
        z.generators[k, fresh + k], z.slack[k] = z.slack[k], 0.0


@inline
def _contract_box(z: Zonotope, forms: Forms, gap: int, lasting: int) -> None:
    """Where gap <= 0, each term slope_k t_k is at most what the others leave: spare - |slope_k|."""
    spare = forms.error[gap] + forms.reach[gap] - forms.centre[gap]
    spare += EPS * (len(forms.slopes[gap]) + 2) * forms.size[gap]
    for k in range(lasting):
        slope, centre = forms.slopes[gap, k], forms.centre[k]
        extent = (up(spare / abs(slope)) - (1 - EPS)) * forms.slopes[k, k] + EPS * abs(centre) + TINY
        z.low[k] = where(slope < 0.0, larger(down(centre - extent), z.low[k]), z.low[k])
        z.high[k] = where(slope > 0.0, smaller(up(centre + extent), z.high[k]), z.high[k])


@inline
def _shorten(z: Zonotope, j: int, share: Any, from_above: Any) -> None:
    """t_j is known to lie in this share of its range, at one end. Make that its whole range."""
    shift = where(from_above, share - 1.0, 1.0 - share)
    for k in range(len(z.low)):
        generator = z.generators[k, j]
        z.slack[k] = where(share < 1.0, up(z.slack[k] + EPS * (abs(z.middle[k]) + abs(generator)) + TINY), z.slack[k])
        z.middle[k] += generator * shift
        z.generators[k, j] = generator * share


@subroutine
def cut(z: Zonotope, forms: Forms, gap: int, lasting: int, scratch: Zonotope) -> None:
    """Shrink the set toward its points with gap <= 0, none of which is lost. Only `lasting` coordinates are cut.

    The same bound that narrows the box in each coordinate narrows the zonotope in each t_j: on the zonotope, the gap's
    term slope_j t_j is at most spare - |slope_j|, which leaves t_j the share spare / (2 |slope_j|) of its range. With a
    negative `spare`, no point is left.
    """
    _contract_box(z, forms, gap, lasting)
    row = len(scratch.low) - 1
    assign(scratch, row, forms, gap, z)
    spare = up(radius_of(scratch, row) - scratch.middle[row])
    for j in range(len(scratch.generators[row])):
        slope = scratch.generators[row, j]
        share = up(spare / (2.0 * abs(slope))) + TINY
        shortened = (share < _WORTH_SHORTENING) & (spare >= 0.0) & (forms.high[gap] > 0.0)
        if some(shortened):
            _shorten(z, j, where(shortened, share, 1.0), slope > 0.0)
    for k in range(len(z.low)):
        narrow(z, k, where(spare < 0.0, INF, z.low[k]), z.high[k])
