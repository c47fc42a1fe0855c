"""Points of a set. They start simulations, guide a search and feed estimates; they prove nothing."""

import math
from collections.abc import Sequence

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.noise import Finite
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.frontier import Frontier

_FAR = 10
_MOST_BOXES = 2048
_MOST_LEVELS = 60


def nominal(variable: Variable) -> float:
    """The middle of a range, or else its point nearest to zero. For finite noise, the likeliest value."""
    if isinstance(variable, Finite):
        return float(variable.values[variable.probabilities.index(max(variable.probabilities))])
    low, high = ends_of(variable)
    middle = low / 2 + high / 2 if math.isfinite(high - low) else min(max(0.0, low), high)
    return float(math.floor(middle)) if variable.integer else middle


def ends_of(variable: Variable) -> tuple[float, float]:
    """The doubles nearest to the ends of a range."""
    if variable.integer or variable.low is None or variable.high is None:
        return variable.box
    return exact.nearest(variable.low), exact.nearest(variable.high)


def scatter(variables: tuple[Variable, ...], rng: np.random.Generator, n: int) -> np.ndarray:
    """n rows of draws: uniform but for Gaussian and finite noise. An infinite end is _FAR from the nominal value."""
    rows = np.empty((n, len(variables)))
    for j, variable in enumerate(variables):
        if isinstance(variable, Finite):
            rows[:, j] = rng.choice(np.array(variable.values, float), n, p=np.array(variable.probabilities, float))
            continue
        (low, high), middle = ends_of(variable), nominal(variable)
        low, high = (middle - _FAR if math.isinf(low) else low), (middle + _FAR if math.isinf(high) else high)
        share = rng.random(n)
        values = np.floor(low + share * (high - low + 1)) if variable.integer else low * (1 - share) + high * share
        deviation = variable.deviation
        rows[:, j] = np.clip(values, low, high) if deviation is None else rng.normal(0, float(deviation), n)
    return rows


def margin(predicate: g.Expr) -> g.Expr:
    """A number that is negative where `predicate` holds with room to spare, and positive where it fails."""

    def visit(node: g.Expr, args: list[g.Expr]) -> g.Expr:
        if g.is_atom(node) or not args:
            return node.args[0] if node.args else g.const(-1 if node is g.TRUE else 1)
        result = args[0]
        for arg in args[1:]:
            result = g.extreme("max" if node.op == "and" else "min", result, arg)
        return result

    return g.fold([predicate], visit, g.is_atom)[0]


def in_boxes(low: np.ndarray, high: np.ndarray, whole: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One point in each box. An infinite side is sampled at all scales up to a thousand."""
    reach = 10 ** rng.uniform(-1, 3, (len(low), 1))
    low, high = (
        np.where(np.isinf(low), np.minimum(high, 0) - reach, low),
        np.where(np.isinf(high), np.maximum(low, 0) + reach, high),
    )
    points = low + rng.random(low.shape) * (high - low + whole)
    return np.where(whole, np.floor(points), points)


def sample(
    variables: Sequence[Variable], predicate: g.Expr, count: int, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Up to `count` points that satisfy `predicate`, about uniform on finite ranges. With no `rng` they never vary."""
    rng, frontier = rng or np.random.default_rng(0), Frontier(variables)
    tape, found, kept = record([predicate], [v.symbol for v in variables]), [], []
    low, high = frontier.low, frontier.high
    for attempt in range(4):
        volumes = (
            np.minimum((high - low + frontier.whole) / frontier.scale, 1e3)[
                :, frontier.root[1] > frontier.root[0]
            ].prod(1)
            + 1e-300
        )
        rows = rng.choice(len(low), 4 ** (attempt + 1) * count // 2, p=volumes / volumes.sum())
        points = in_boxes(low[rows], high[rows], frontier.whole, rng)
        found.append(points[enclose(tape, points, points).low[0] > 0])
        if sum(map(len, found)) >= count:
            break
        while 0 < len(frontier) < _MOST_BOXES and frontier.depth < 200 and not frontier.jammed:  # Close in on the set.
            bounds = enclose(tape, frontier.low, frontier.high, blame=True)
            kept.append((frontier.low[bounds.low[0] > 0], frontier.high[bounds.low[0] > 0]))
            frontier.split(bounds.low[0] < bounds.high[0], bounds.blame)
        low, high = (np.vstack(side) for side in zip(*kept, (frontier.low, frontier.high), strict=True))
        if not len(low):
            break
    if sum(map(len, found)) < count / 2 and len(low) and len(variables) > 2:
        found.append(_by_annealing(variables, predicate, count, rng))
    return np.vstack(found)[:count]


def _by_annealing(variables: Sequence[Variable], predicate: g.Expr, count: int, rng: np.random.Generator) -> np.ndarray:
    """For a set that fills too little of its boxes: a crowd walks at random within ever lower levels of its margin."""
    tape, whole = (
        record([margin(predicate), predicate], [v.symbol for v in variables], 0),
        np.array([v.integer for v in variables]),
    )
    low, high = np.array([v.box for v in variables]).T
    crowd = in_boxes(low[None].repeat(size := max(count, 256), 0), high[None].repeat(size, 0), whole, rng)
    for _ in range(_MOST_LEVELS):
        values = enclose(tape, crowd, crowd).high[0]
        level = max(np.sort(values)[size // 4], 0.0)
        crowd = rng.choice(crowd[values <= level], size)
        for _ in range(8):  # The difference of two walkers is a step that suits the shape of the set.
            moved = crowd + (rng.permutation(crowd) - rng.permutation(crowd)) / np.sqrt(len(low))
            moved = np.where(whole, np.round(moved), moved)
            fits = (enclose(tape, moved, moved).high[0] <= level) & ((low <= moved) & (moved <= high)).all(1)
            crowd = np.where(fits[:, None], moved, crowd)
        if level == 0:
            break
    return crowd[enclose(tape, crowd, crowd).low[1] > 0]


def toward(points: np.ndarray, centre: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """`points` drawn toward `centre` by factors from 1 to a thousand, where uniform samples never fall."""
    drawn = centre + (points - centre) * 10 ** np.random.default_rng(1).uniform(-3, 0, (len(points), 1))
    return np.where(whole, np.round(drawn), drawn)


def corners(variables: Sequence[Variable], most: int) -> np.ndarray:
    """The corners of the ranges, or `most` of them, and their middle."""
    box = np.nan_to_num(np.array([v.box for v in variables]).reshape(-1, 2), posinf=1e3, neginf=-1e3)
    n = len(box)
    picks = (
        (np.arange(2**n)[:, None] >> np.arange(n)) & 1
        if 2**n <= most
        else np.random.default_rng(2).integers(0, 2, (most, n))
    )
    middle = np.where([v.integer for v in variables], np.floor(box.mean(1)), box.mean(1))
    return np.vstack([box[np.arange(n), picks], middle]) if n else np.empty((1, 0))
