"""Interval and affine arithmetic with outward rounding, on LANES boxes at once.

Write a box as x = middle + radius * t with every |t_k| <= 1. Each node f gets an interval and an affine form:

    LOW <= f <= HIGH    and    |f - CENTRE - sum of SLOPE_k t_k| <= ERROR

at every point of the box where f is defined. Each tightens the other. For a predicate, LOW is 1 if it surely holds
and HIGH is 1 if it may. Neither bound is ever NaN, LOW is never +inf, and HIGH is never -inf.
"""

import math
from typing import Any

import numpy as np

from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import ceil, floor, larger, load, smaller, some, spread, sqrt, store, where
from safeagent.numeric import elementary
from safeagent.numeric import tape as t
from safeagent.numeric.tape import EXTRA, FIRST, LAST, OP, TINY, WHOLE, Tape

# The rows of a node. REACH is the sum of its slopes' sizes; GAIN bounds a function's derivative, to choose splits.
LOW, HIGH, CENTRE, ERROR, REACH, GAIN, SLOPE = range(7)
EPS = 2.0**-48  # 32 roundings.
INF = math.inf


@inline
def down(x: Any) -> Any:
    """At most any number that a few roundings without underflow turned into `x`. NaN and +inf give -inf."""
    return larger(x - EPS * abs(x), -INF)


@inline
def up(x: Any) -> Any:
    return smaller(x + EPS * abs(x), INF)


@inline
def middle_of(low: Any, high: Any) -> Any:
    """The middle of an interval and a radius that covers it: 0 and inf if it is unbounded."""
    middle = 0.5 * low + 0.5 * high
    middle = where(abs(middle) < INF, middle, 0.0)
    return middle, up(larger(high - middle, middle - low))


@inline
def _flushed(low: Any, high: Any) -> Any:
    low, high = where(low < INF, low, -INF), where(high > -INF, high, INF)
    low = where(abs(low) < TINY, where(low < 0.0, -TINY, 0.0), low)
    return low, where(abs(high) < TINY, where(high > 0.0, TINY, 0.0), high)


@inline
def _size(work: Any, node: int) -> Any:
    return abs(load(work, node + CENTRE)) + load(work, node + REACH) + load(work, node + ERROR)


@inline
def _product(a: Any, b: Any) -> Any:
    product = a * b
    return where(product == product, product, 0.0)  # 0 * inf: the factors stand for real numbers.


@inline
def _power(x: Any, n: int) -> Any:
    """x**n, to a relative error of n roundings, or an absolute one of TINY / 2 if it underflows."""
    result = spread(1.0)
    while n:
        if n & 1:
            result = result * x
        x, n = x * x, n >> 1
    return result


@inline
def _sine(a: Any, b: Any) -> Any:
    at_a, at_b = elementary.sin(a), elementary.sin(b)
    slack = elementary.ERROR * (1.0 + larger(abs(a), abs(b)))
    first, last = a * (0.5 / math.pi) - slack, b * (0.5 / math.pi) + slack  # In turns.
    low = where(floor(last + 0.25) < first + 0.25, larger(smaller(at_a, at_b) - slack, -1.0), -1.0)
    high = where(floor(last - 0.25) < first - 0.25, smaller(larger(at_a, at_b) + slack, 1.0), 1.0)
    return at_a, at_b, slack, low, high


@inline
def function_on(op: int, n: int, a: Any, b: Any) -> Any:
    """f at a and b to within `slack`, its range on [a, b], and bounds on f''. NaN or inf anywhere spoils the form."""
    zero = spread(0.0)
    slack, least, most = zero, spread(-INF), spread(INF)
    if op == t.POW:
        at_a, at_b = _power(a, n), _power(b, n)
        slack = EPS * n * larger(abs(at_a), abs(at_b)) + TINY
        low, high = smaller(at_a, at_b), larger(at_a, at_b)
        low, high = low - EPS * n * abs(low), high + EPS * n * abs(high)
        bend_a, bend_b = n * (n - 1) * _power(a, n - 2), n * (n - 1) * _power(b, n - 2)
        least, most = smaller(bend_a, bend_b) * (1 + EPS * n), larger(bend_a, bend_b) * (1 + EPS * n)
        if n & 1:
            low, high = where(a < 0.0, low - TINY, low), where(b > 0.0, high + TINY, high)
        else:
            low, least = where((a < 0.0) & (b > 0.0), 0.0, larger(low, 0.0)), zero
            high = where(b - a + abs(a) > 0.0, high + TINY, high)
    elif op in (t.SIN, t.COS):
        shift = 0.0 if op == t.SIN else math.pi / 2
        at_a, at_b, slack, low, high = _sine(a + shift, b + shift)
        least, most = -high, -low
    elif op == t.TANH:
        at_a, at_b, slack = elementary.tanh(a), elementary.tanh(b), spread(elementary.ERROR)
        low, high = larger(at_a - slack, where(a < 0.0, -1.0, 0.0)), smaller(at_b + slack, where(b > 0.0, 1.0, 0.0))
        # tanh'' = 2 (y**3 - y) at y = tanh x, with extremes of size 0.76980... at y = +-0.57735...
        bend_a, bend_b = 2.0 * (low * low - 1.0) * low, 2.0 * (high * high - 1.0) * high
        least = where((low < 0.5774) & (high > 0.5773), -0.77, smaller(bend_a, bend_b) - EPS)
        most = where((low < -0.5773) & (high > -0.5774), 0.77, larger(bend_a, bend_b) + EPS)
    elif op == t.EXP:
        at_a, at_b = elementary.exp(a), where(b < 700.0, elementary.exp(b), INF)
        low, high = at_a * (1 - 2 * elementary.ERROR), at_b * (1 + 2 * elementary.ERROR)
        # Below -700 these are no lower bounds, but both are under TINY and will be flushed.
        slack, least, most = 2 * elementary.ERROR * high + TINY, zero, high + TINY
    elif op == t.INV:
        at_a, at_b = 1.0 / a, 1.0 / b
        low = where((a < 0.0) & (b >= 0.0), -INF, where(b > 0.0, larger(down(at_b) - TINY, 0.0), down(at_b) - TINY))
        high = where((a <= 0.0) & (b > 0.0), INF, where(a < 0.0, smaller(up(at_a) + TINY, 0.0), up(at_a) + TINY))
        least = where(a > 0.0, 0.0, where(b < 0.0, 2.0 * at_b * at_b * at_b - TINY, -INF))
        most = where(b < 0.0, 0.0, where(a > 0.0, 2.0 * at_a * at_a * at_a + TINY, INF))
    elif op == t.SQRT:
        at_a, at_b = sqrt(larger(a, 0.0)), sqrt(larger(b, 0.0))
        low, high, least, most = down(at_a), up(at_b), where(a > 0.0, -0.25 / (a * at_a) - TINY, -INF), zero
    elif op == t.LOG:
        at_a = where(a > 0.0, elementary.log(smaller(larger(a, TINY), 1e300)), -INF)
        at_b = where(b < 1e300, elementary.log(smaller(larger(b, TINY), 1e300)), INF)
        slack = elementary.ERROR * (2.0 + abs(at_a) + abs(at_b))
        low, high = at_a - elementary.ERROR * (2.0 + abs(at_a)), at_b + elementary.ERROR * (2.0 + abs(at_b))
        least, most = -1.0 / (a * a) - TINY, zero
    elif op == t.ATAN:
        at_a, at_b, slack = elementary.atan(a), elementary.atan(b), spread(elementary.ERROR)
        low, high, least, most = at_a - slack, at_b + slack, where(b > 0.0, -0.65, 0.0), where(a < 0.0, 0.65, 0.0)
    elif op == t.ASIN:
        c, d = smaller(larger(a, -1.0), 1.0), smaller(larger(b, -1.0), 1.0)
        at_a, at_b, slack = elementary.asin(c), elementary.asin(d), spread(elementary.ERROR)
        low, high = at_a - slack, at_b + slack
        least, most = c / _power(sqrt((1.0 - c) * (1.0 + c)), 3), d / _power(sqrt((1.0 - d) * (1.0 + d)), 3)
        least = where((a > -1.0) & (b < 1.0), least, -INF)
    elif op == t.ABS:
        at_a, at_b, kinked = abs(a), abs(b), (a < 0.0) & (b > 0.0)
        low, high = where(kinked, 0.0, smaller(at_a, at_b)), larger(at_a, at_b)
        least, most = zero, where(kinked, -16.0 * (a / (b - a)) * (b / (b - a)) / (b - a) + TINY, 0.0)  # Same sag.
    elif op == t.ERF:
        at_a, at_b, slack = elementary.erf(a), elementary.erf(b), spread(elementary.ERF_ERROR)
        low, high = larger(at_a - slack, where(a < 0.0, -1.0, 0.0)), smaller(at_b + slack, where(b > 0.0, 1.0, 0.0))
        # erf'' has its extremes, of size 0.96788..., at x = +-0.70710...
        bend_a, bend_b = elementary.erf_bend(a), elementary.erf_bend(b)
        least = where((a < 0.7072) & (b > 0.7071), -0.968, smaller(bend_a, bend_b) - slack)
        most = where((a < -0.7071) & (b > -0.7072), 0.968, larger(bend_a, bend_b) + slack)
    elif op == t.FLOOR:
        at_a, at_b = floor(a), floor(b)
        low, high = at_a, at_b
    else:
        raise NotImplementedError("the prover's arithmetic has no entry for this operation")
    return at_a, at_b, slack, low, high, least, most


@inline
def _helped(work: Any, gap: int, constraint: int, symbols: int) -> Any:
    """An upper bound on `gap` where `constraint` <= 0: the best gap - m * constraint over multipliers m >= 0."""
    best = spread(INF)
    size, other = _size(work, gap), _size(work, constraint)
    for k in range(symbols):  # The bound is convex and piecewise linear in m, with a corner where a slope cancels.
        m = larger(load(work, gap + SLOPE + k) / load(work, constraint + SLOPE + k), 0.0)
        bound = load(work, gap + CENTRE) + load(work, gap + ERROR)
        bound += m * (load(work, constraint + ERROR) - load(work, constraint + CENTRE))
        for j in range(symbols):
            bound += abs(load(work, gap + SLOPE + j) - m * load(work, constraint + SLOPE + j))
        best = smaller(bound + (EPS * (symbols + 1) * (size + m * other) + TINY), best)
    return best


def workspace_rows(tape: Tape) -> int:
    return len(tape.code) * (SLOPE + tape.symbols)


@inline
def row(tape: Tape, root: int) -> int:
    """Where a root's rows begin in the workspace."""
    return tape.roots[root] * (SLOPE + tape.symbols)


@subroutine
def run(tape: Tape, box: np.ndarray, work: np.ndarray) -> None:
    """Enclose every node. Rows 2k and 2k + 1 of `box` bound input k.

    An input's own form gives the scale: its CENTRE is the middle, and its slope the radius, or 0 if it is unbounded.
    """
    code, numbers, args, weights, _, constraints, symbols = tape
    stride, zero = SLOPE + symbols, spread(0.0)
    for index in range(len(code)):
        op, first, last, node = code[index, OP], code[index, FIRST], code[index, LAST], index * stride
        x = args[first] * stride if last > first else 0
        y = args[last - 1] * stride if last > first else 0
        # Every numeric case leaves the new slopes as p * (slopes of x) + q * (slopes of y), unless it stores them.
        p, q, stored = zero, zero, False
        if op <= t.VAR:
            if op == t.VAR:
                low, high = load(box, 2 * code[index, EXTRA]), load(box, 2 * code[index, EXTRA] + 1)
            else:
                low, high = spread(numbers[index, 0]), spread(numbers[index, 1])
            low, high = _flushed(low, high)
            centre, error = middle_of(low, high)
            reach = where(error < INF, error, 0.0) if op == t.VAR and code[index, EXTRA] < symbols else zero
            for k in range(symbols):
                store(work, node + SLOPE + k, reach if k == code[index, EXTRA] else zero)
            store(work, node + LOW, low)
            store(work, node + HIGH, high)
            store(work, node + CENTRE, centre)
            store(work, node + ERROR, error - reach)
            store(work, node + REACH, reach)
            continue
        if t.LE <= op <= t.OR:
            if op <= t.LT:
                low, high = load(work, x + LOW), load(work, x + HIGH)
                for c in range(code[index, EXTRA]):
                    if some((low <= 0.0) & (high >= 0.0)):
                        high = smaller(_helped(work, x, constraints[c] * stride, symbols), high)
                sure = high <= 0.0 if op == t.LE else high < 0.0
                possible = low <= 0.0 if op == t.LE else low < 0.0
                low, high = where(sure, 1.0, 0.0), where(sure | possible, 1.0, 0.0)
            else:
                low = high = spread(1.0 if op == t.AND else 0.0)
                for j in range(first, last):
                    a, b = load(work, args[j] * stride + LOW), load(work, args[j] * stride + HIGH)
                    low, high = (
                        (smaller(a, low), smaller(b, high)) if op == t.AND else (larger(a, low), larger(b, high))
                    )
            store(work, node + LOW, low)
            store(work, node + HIGH, high)
            continue
        if op == t.SUM:
            low, high, stored = spread(numbers[index, 0]), spread(numbers[index, 1]), True
            centre, error = middle_of(low, high)
            below, above, size = abs(low), abs(high), abs(centre)
            for j in range(first, last):
                term, weight = args[j] * stride, weights[j]
                flip = 1 if weight < 0 else 0
                a, b = weight * load(work, term + LOW + flip), weight * load(work, term + HIGH - flip)
                low, high, below, above = low + a, high + b, below + abs(a), above + abs(b)
                centre += weight * load(work, term + CENTRE)
                error += abs(weight) * load(work, term + ERROR)
                size += abs(weight) * _size(work, term)
            for k in range(symbols):
                slope = zero
                for j in range(first, last):
                    slope += weights[j] * load(work, args[j] * stride + SLOPE + k)
                store(work, node + SLOPE + k, slope)
            low, high = down(low - numbers[index, 2] * below), up(high + numbers[index, 2] * above)
            error += (numbers[index, 2] + EPS) * size
        elif op == t.MUL:
            a, b, c, d = load(work, x + LOW), load(work, x + HIGH), load(work, y + LOW), load(work, y + HIGH)
            ac, ad, bc, bd = _product(a, c), _product(a, d), _product(b, c), _product(b, d)
            low, high = down(smaller(smaller(ac, ad), smaller(bc, bd))), up(larger(larger(ac, ad), larger(bc, bd)))
            q, p, error_x, error_y = (
                load(work, x + CENTRE),
                load(work, y + CENTRE),
                load(work, x + ERROR),
                load(work, y + ERROR),
            )
            centre = p * q
            error = (
                abs(q) * error_y
                + abs(p) * error_x
                + (load(work, x + REACH) + error_x) * (load(work, y + REACH) + error_y)
            )
            for k in range(symbols):  # t_k**2 lies in [0, 1], which is half as wide as [-1, 1].
                square = 0.5 * load(work, x + SLOPE + k) * load(work, y + SLOPE + k)
                centre, error = centre + square, error - abs(square)
            error += EPS * (symbols + 1) * _size(work, x) * _size(work, y)
        elif op <= t.ITE:
            a, b, c, d = load(work, x + LOW), load(work, x + HIGH), load(work, y + LOW), load(work, y + HIGH)
            if op == t.ITE:
                yes, no, x = a > 0.0, b < 1.0, args[first + 1] * stride
                a, b = load(work, x + LOW), load(work, x + HIGH)
                low, high = where(yes, a, where(no, c, smaller(a, c))), where(yes, b, where(no, d, larger(b, d)))
                p, lift, sag = where(yes, 1.0, 0.0), zero, where(yes | no, 0.0, INF)
            else:
                # With x - y in [-below, above], max(x, y) lies at most p * below under p x + q y + p * below.
                middle, width = (
                    load(work, x + CENTRE) - load(work, y + CENTRE),
                    load(work, x + ERROR) + load(work, y + ERROR),
                )
                for k in range(symbols):
                    width += abs(load(work, x + SLOPE + k) - load(work, y + SLOPE + k))
                width += EPS * (symbols + 1) * (_size(work, x) + _size(work, y))
                above, below = (
                    larger(smaller(middle + width, up(b - c)), 0.0),
                    larger(smaller(width - middle, up(d - a)), 0.0),
                )
                p = where(below > 0.0, above / (above + below), 1.0)
                sag = 0.5 * up(p * below) + EPS * (above + below)
                if op == t.MAX:
                    low, high, lift = larger(a, c), larger(b, d), sag
                else:
                    low, high, lift, p = smaller(a, c), smaller(b, d), -sag, 1.0 - p
            q = 1.0 - p
            centre = p * load(work, x + CENTRE) + q * load(work, y + CENTRE) + lift
            error = _product(p, load(work, x + ERROR)) + _product(q, load(work, y + ERROR)) + up(sag)
            size = _size(work, x) + _size(work, y) if op != t.ITE else where(p > 0.0, _size(work, x), _size(work, y))
            error += EPS * size
        else:
            # f differs from its chord over [a, b] by -f''/2 (x - a)(b - x), and that product is at most (b - a)**2 / 4.
            a, b = load(work, x + LOW), load(work, x + HIGH)
            at_a, at_b, slack, low, high, least, most = function_on(op, code[index, EXTRA], a, b)
            p, span = where(b > a, (at_b - at_a) / (b - a), 0.0), (b - a) * (b - a) * 0.0625
            rise, sag = larger(0.0, -least) * span, larger(0.0, most) * span
            centre = at_a + p * (load(work, x + CENTRE) - a) + (rise - sag)
            error = abs(p) * load(work, x + ERROR) + (rise + sag) * (1 + 4 * EPS) + slack
            error += EPS * (abs(at_a) + abs(at_b) + abs(p) * (_size(work, x) + abs(a) + abs(b)))
            error += TINY * (b - a)  # In case p underflowed.
            gain = smaller(abs(p) + 8.0 * (rise + sag) / (b - a), 2.0 * (high - low) / (b - a))
            store(work, node + GAIN, where(gain < 1e100, gain, where(b > a, 1e100, 0.0)))

        reach = zero
        for k in range(symbols):
            if stored:
                slope = load(work, node + SLOPE + k)
            else:
                slope = p * load(work, x + SLOPE + k) + q * load(work, y + SLOPE + k)
                store(work, node + SLOPE + k, slope)
            reach += abs(slope)
        error, reach = error + TINY, reach * (1 + EPS * symbols)
        width = (reach + error) + EPS * (abs(centre) + reach + error)
        usable = abs(centre) + width < INF
        low, high = where(usable, larger(centre - width, low), low), where(usable, smaller(centre + width, high), high)
        low, high = _flushed(low, high)
        if code[index, WHOLE]:
            low, high = ceil(low), floor(high)
        middle, radius = middle_of(low, high)
        worse = ~(usable & (error <= 1.01 * radius))
        if some(worse):  # The interval is the better form.
            centre, error, reach = where(worse, middle, centre), where(worse, radius, error), where(worse, 0.0, reach)
            for k in range(symbols):
                store(work, node + SLOPE + k, where(worse, 0.0, load(work, node + SLOPE + k)))
        store(work, node + LOW, low)
        store(work, node + HIGH, high)
        store(work, node + CENTRE, centre)
        store(work, node + ERROR, error)
        store(work, node + REACH, reach)
