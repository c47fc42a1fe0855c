"""Affine forms over many boxes, in numpy with outward rounding. Elementary functions come from Arb.

On a box x = middle + radius * t, |t_k| <= 1, a Form promises low <= f <= high and
|f - centre - slopes . t| <= error wherever f is defined. A Truth says where a predicate surely and possibly holds.
Even where f is undefined, low <= high, so that a switch on it always takes some branch.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flint import arb

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr

EPS = 2.0**-50  # Eight roundings.
TINY = 2.0**-510  # Bounds are zero or at least this large, so that their products cannot underflow.


class Form(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    error: np.ndarray
    slopes: np.ndarray  # (symbols, boxes)

    @property
    def size(self) -> np.ndarray:
        return abs(self.centre) + abs(self.slopes).sum(0) + self.error


class Truth(NamedTuple):
    sure: np.ndarray
    possible: np.ndarray


def down(x: Any) -> Any:
    return np.fmax(x - EPS * abs(x), -np.inf)  # fmax turns NaN, and so +inf, into -inf.


def up(x: Any) -> Any:
    return np.fmin(x + EPS * abs(x), np.inf)


def middle_of(low: Any, high: Any) -> tuple[Any, Any]:
    middle = np.where(np.isfinite(high - low), low / 2 + high / 2, 0.0)
    return middle, up(np.maximum(high - middle, middle - low))


def _flush(low: Any) -> Any:
    size = abs(low)
    if size.min(initial=1) >= TINY and size.max(initial=1) < np.inf:
        return low.copy()
    return np.where(size < TINY, np.where(low < 0, -TINY, 0.0), np.where(low < np.inf, low, -np.inf))


def interval(low: Any, high: Any, symbols: int) -> Form:
    low, high = _flush(low), 0.0 - _flush(-high)
    return Form(low, high, *middle_of(low, high), np.zeros((symbols, len(low))))


def _combine(parts: tuple[Any, ...], whole: bool) -> Form:
    """Tighten the interval by the form, and fall back on the interval where the form is the worse of the two."""
    low, high, centre, error, slopes = parts
    error = up(error) + TINY
    width = (abs(slopes).sum(0) + error) * (1 + EPS * (len(slopes) + 1))
    usable = np.isfinite(centre + width)
    low = np.where(usable, np.fmax(low, down(centre - width)), low)
    high = np.where(usable, np.fmin(high, up(centre + width)), high)
    plain = interval(np.ceil(low), np.floor(high), 0) if whole else interval(low, high, 0)
    keep = usable & (error <= 1.01 * plain.error)
    return Form(
        *plain[:2], np.where(keep, centre, plain.centre), np.where(keep, error, plain.error), np.where(keep, slopes, 0)
    )


@lru_cache(4096)
def _terms(node: Expr) -> tuple[Form, list[float | Expr], bool]:
    """A sum's offset; its weights, as doubles unless they are extreme; and whether it adds just two exact terms."""
    offset, ratios = node.data
    weights = [float(ratio) if 2.0**-500 < abs(ratio) < 2.0**500 else g.const(ratio) for ratio in ratios]
    plain = len(ratios) + bool(offset) <= 2 and all(
        r.numerator.bit_count() * r.denominator.bit_count() == 1 for r in ratios
    )
    return _number(g.const(offset)), weights, plain


def _sum(node: Expr, args: list[Form]) -> tuple[Any, ...]:
    (low, high, centre, error, slopes), weights, plain = _terms(node)
    below, above, size = abs(low), abs(high), abs(centre)
    for weight, x in zip(weights, args, strict=True):
        if isinstance(weight, Expr):
            x = _combine(_product(x, _constant(weight, x)), False)
            weight = 1.0
        a, b = (weight * x.low, weight * x.high) if weight > 0 else (weight * x.high, weight * x.low)
        low, high, below, above = low + a, high + b, below + abs(a), above + abs(b)
        centre, slopes = centre + weight * x.centre, slopes + weight * x.slopes
        error, size = error + abs(weight) * x.error, size + abs(weight) * x.size
    rounding = (len(args) + 3) * 2.0**-52
    if not plain:
        low, high = low - rounding * below, high + rounding * above
    return down(low), up(high), centre, error + rounding * size, slopes[: len(args[0].slopes)]


def _product(x: Form, y: Form) -> tuple[Any, ...]:
    corners = np.array([a * b for a in x[:2] for b in y[:2]])
    corners[np.isnan(corners)] = 0  # 0 * inf, whose factors stand for real numbers.
    squares = x.slopes * y.slopes / 2  # Each t_k**2 is 1/2 +- 1/2.
    spread = (abs(x.slopes).sum(0) + x.error) * (abs(y.slopes).sum(0) + y.error) - abs(squares).sum(0)
    error = abs(x.centre) * y.error + abs(y.centre) * x.error + spread + EPS * (len(squares) + 2) * x.size * y.size
    slopes = x.centre * y.slopes + y.centre * x.slopes
    return down(corners.min(0)), up(corners.max(0)), x.centre * y.centre + squares.sum(0), error, slopes


def _negative(x: Form) -> Form:
    return Form(-x.high, -x.low, -x.centre, x.error, -x.slopes)


def _maximum(x: Form, y: Form) -> tuple[Any, ...]:
    """With x - y in [-below, above] and p = above / (above + below), max(x, y) - p x - (1 - p) y is in [0, p below]."""
    rounding = EPS * (len(x.slopes) + 2) * (x.size + y.size)
    width = abs(x.slopes - y.slopes).sum(0) + x.error + y.error + rounding
    above = np.maximum(np.fmin(x.centre - y.centre + width, up(x.high - y.low)), 0)
    below = np.maximum(np.fmin(y.centre - x.centre + width, up(y.high - x.low)), 0)
    p = np.where(below > 0, above / (above + below), 1.0)
    sag = np.maximum(p * below, (1 - p) * above) / 2
    error = p * x.error + (1 - p) * y.error + sag + EPS * (x.size + y.size + sag)
    centre, slopes = p * x.centre + (1 - p) * y.centre + sag, p * x.slopes + (1 - p) * y.slopes
    return np.maximum(x.low, y.low), np.maximum(x.high, y.high), centre, error, slopes


def _values(op: str, n: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on f at each of the doubles x."""
    if op in ("abs", "floor"):
        return (y := getattr(np, op)(x)), y
    if op in ("pow", "inv", "sqrt"):  # IEEE rounds each of these operations correctly.
        y = np.prod([x] * n, axis=0) if op == "pow" else 1 / x if op == "inv" else np.sqrt(x)
        pad = EPS * max(n, 1) * abs(y) + TINY * (x != 0)
        sign = np.sign(x) if op != "pow" or n % 2 else 1
        low, high = np.where(y == np.inf, 1e300, y - pad), np.where(y == -np.inf, -1e300, y + pad)
        return np.fmax(low, np.where(sign < 0, -np.inf, 0)), np.fmin(high, np.where(sign < 0, 0, np.inf))
    points, index = np.unique(x, return_inverse=True)
    balls = list(map(getattr(arb, op), map(arb, np.clip(points, -1e300, 1e300).tolist())))
    y, radius = (np.array(list(map(float, parts)))[index] for parts in (balls, map(arb.rad, balls)))
    pad = up(radius) + EPS * abs(y) + TINY * (radius > 0)
    return np.where(x < -1e300, -np.inf, down(y - pad)), np.where(x > 1e300, np.inf, up(y + pad))


def _function(op: str, n: int, x: Form) -> tuple[Any, ...]:
    """f differs from its chord over [a, b] by -f''/2 (x - a)(b - x), and that product is at most (b - a)**2 / 4."""
    least, most = {"sqrt": (0, np.inf), "log": (0, np.inf), "asin": (-1, 1)}.get(op, (-np.inf, np.inf))
    # Adding zero turns -0.0, which min may give, into 0.0. Dividing by it would put a pole on the wrong side.
    a, b = np.clip(x.low, least, most) + 0.0, np.clip(x.high, least, most) + 0.0
    if op == "exp":
        a, b = np.minimum(a, 705), np.maximum(b, -705)
    (a_low, a_high), (b_low, b_high) = _values(op, n, a), _values(op, n, b)
    low, high, across = np.minimum(a_low, b_low), np.maximum(a_high, b_high), (a < 0) & (b > 0)
    if op in ("exp", "log", "sqrt", "tanh", "atan", "asin", "floor"):  # These increase.
        low, high = a_low, b_high
    bend: Any = (-np.inf, np.inf)  # Bounds on f''. Only their parts below and above zero matter.
    if op in ("sin", "cos"):
        turns = np.array([a, b]) / (2 * np.pi) + (op == "cos") / 4
        first, last = turns[0] - EPS * (1 + abs(turns[0])), turns[1] + EPS * (1 + abs(turns[1]))
        low = np.where(np.floor(last + 0.25) < first + 0.25, np.maximum(low, -1), -1)
        high = np.where(np.floor(last - 0.25) < first - 0.25, np.minimum(high, 1), 1)
        bend = (-high, -low)
    elif op == "pow":
        low = np.where(across & (n % 2 == 0), 0, low)
        ends = [n * (n - 1) * np.prod([np.ones_like(a)] + [end] * (n - 2), axis=0) * (1 + EPS * n) for end in (a, b)]
        bend = (np.minimum(*ends), np.maximum(*ends))
    elif op == "abs":
        low, bend = np.where(across, 0, low), (0, np.where(across, -16 * (a / (b - a)) * (b / (b - a)) / (b - a), 0))
    elif op == "inv":
        low = np.where((a < 0) & (b >= 0), -np.inf, b_low)
        high = np.where((a <= 0) & (b > 0), np.inf, a_high)
        bend = (
            np.where(a > 0, 0, np.where(b < 0, 2 * low**3, -np.inf)),
            np.where(b < 0, 0, np.where(a > 0, 2 * high**3, np.inf)),
        )
    elif op == "tanh":  # tanh'' = 2 (y**3 - y) at y = tanh x, and its extremes are +-0.76980... at y = -+0.57735...
        low, high = np.maximum(low, np.where(a < 0, -1, 0)), np.minimum(high, np.where(b > 0, 1, 0))
        ends = [2 * (y * y - 1) * y for y in (low, high)]
        bend = (
            np.where((low < 0.5774) & (high > 0.5773), -0.77, np.minimum(*ends) - 2 * EPS),
            np.where((low < -0.5773) & (high > -0.5774), 0.77, np.maximum(*ends) + 2 * EPS),
        )
    elif op == "exp":
        low, bend = np.maximum(low, 0), (0, high)
    elif op in ("sqrt", "log"):
        bend = (-1 / (a * a) if op == "log" else -0.25 / (a * a_low), 0)
    elif op == "atan":
        low, high = np.maximum(low, -np.pi / 2 - EPS), np.minimum(high, np.pi / 2 + EPS)
        bend = (np.where(b > 0, -0.65, 0), np.where(a < 0, 0.65, 0))
    elif op == "asin":
        bend = tuple(np.where((a > -1) & (b < 1), y / np.sqrt((1 - y) * (1 + y)) ** 3, np.nan) for y in (a, b))
    rise, sag = (
        (np.maximum(side, 0) * (1 + 2 * EPS) + TINY * (side != 0)) * (b - a) ** 2 / 16 for side in (-bend[0], bend[1])
    )
    p = np.where(b > a, (b_low - a_low) / (b - a), 0)
    error = abs(p) * x.error + rise + sag + np.maximum(a_high - a_low, b_high - b_low) + TINY * (b - a)
    error += EPS * (abs(a_low) + abs(b_low) + abs(p) * (x.size + abs(a) + abs(b)) + rise + sag)
    return low, high, a_low + p * (x.centre - a) + rise - sag, error, p * x.slopes


@lru_cache(4096)
def _number(node: Expr) -> Form:
    low, high = np.array(exact.bounds(node))[:, None]
    return interval(low, high, 1)


def _constant(node: Expr, like: Form) -> Form:
    return Form._make([*(part.repeat(len(like.low)) for part in _number(node)[:4]), np.zeros_like(like.slopes)])


def _upper(x: Form, known: Sequence[Form]) -> np.ndarray:
    """An upper bound on x where each known form h is <= 0: x <= x - m h for any m >= 0."""
    best = x.high
    for h in known:
        for m in np.fmax(x.slopes / h.slopes, 0):
            bound = x.centre - m * h.centre + abs(x.slopes - m * h.slopes).sum(0) + x.error + m * h.error
            best = np.fmin(best, bound + (EPS * (len(x.slopes) + 2) * (x.size + m * h.size) + TINY))
    return best


def _visit(node: Expr, args: list[Any], known: Sequence[Form]) -> Form | Truth:
    if node.op in ("le", "lt"):
        low, high = args[0].low, _upper(args[0], known)
        sure = high <= 0 if node.op == "le" else high < 0
        return Truth(sure, sure | (low <= 0 if node.op == "le" else low < 0))
    if node.op in ("and", "or"):
        return Truth(*(np.all if node.op == "and" else np.any)(args, axis=0))
    if node.op == "ite":
        (yes, maybe), x, y = args
        either = interval(np.minimum(x.low, y.low), np.maximum(x.high, y.high), len(x.slopes))
        return Form(*(np.where(yes, a, np.where(maybe, c, b)) for a, b, c in zip(x, y, either, strict=True)))
    if node.op == "min":
        return _negative(_combine(_maximum(*map(_negative, args)), node.integer))
    if node.op in ("sum", "mul", "max"):
        parts = _sum(node, args) if node.op == "sum" else _product(*args) if node.op == "mul" else _maximum(*args)
        return _combine(parts, node.integer)
    return _combine(_function(node.op, node.data or 0, args[0]), node.integer)


@np.errstate(all="ignore")
def enclose(
    roots: Sequence[Expr],
    inputs: Sequence[Expr],
    low: np.ndarray,
    high: np.ndarray,
    symbols: int,
    given: Sequence[Expr] = (),
) -> list[Any]:
    """A Form or a Truth for each root, on boxes given as (inputs, boxes). The first `symbols` inputs get slopes.

    The results hold at the points where every comparison in `given` does.
    """
    count = low.shape[1]
    blank = interval(np.zeros(count), np.zeros(count), symbols)
    value: dict[Expr, Any] = {g.TRUE: Truth(*np.ones((2, count), bool)), g.FALSE: Truth(*np.zeros((2, count), bool))}
    for k, variable in enumerate(inputs):
        form = value[variable] = interval(low[k], high[k], symbols)
        if k < symbols:
            form.slopes[k] = np.where(form.error < np.inf, form.error, 0)
            form.error[:] -= form.slopes[k]
    helped = set(g.atoms(*(root for root in roots if root.op in g.PREDICATES))) - set(g.order(given))
    for node in g.order([*given, *roots], lambda node: node.constant and node.op not in g.PREDICATES):
        if node in value:
            continue
        if node.constant and node.op not in g.PREDICATES:
            value[node] = _constant(node, blank)
        else:
            known = [value[atom.args[0]] for atom in given] if node in helped else []
            value[node] = _visit(node, [value[arg] for arg in node.args], known)
    return [value[root] for root in roots]
