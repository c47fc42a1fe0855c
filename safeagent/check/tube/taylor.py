"""One sample of a loop on Taylor models. It costs far more than the tube, and keeps the bends that the tube bounds.

As in evaluate.py, a value means nothing where it is undefined. A tube must show that it is defined.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import Enclosure
from safeagent.check.steps.pointwise import smooth
from safeagent.check.steps.tape import Op, Tape
from safeagent.check.tube.loop import Loop, Unsupported
from safeagent.check.tube.polynomials import Model, Monomials, above, total
from safeagent.check.tube.sample import Assignment
from safeagent.model import graph as g

_TERMS_OF_A_SERIES = 8
_NEGLIGIBLE = 1e-7  # As a share of a function's range: the series stops at a term that is below this.
_PIECES = 16  # Of the argument's range, on which derivatives are bounded.
_ORDER_IN_TIME = 5
_GUESSES = 10
_SHARED_MARGIN = 2.0**-10  # A guess is twice the last bound, and this share of the largest one.

Truth = tuple[bool, bool]  # Surely, and possibly.


@cache
def _derivatives(op: Op, exponent: int) -> Enclosure:
    """The function's Taylor coefficients, and whether it is smooth."""
    x = g.var("x")
    series = [x**exponent if op == Op.POW else g.ONE / x if op == Op.INV else g.call(op.name.lower(), x)]
    for k in range(1, _TERMS_OF_A_SERIES + 1):
        series.append(derivative(series[-1], {x: g.ONE}) / k)
    return Enclosure([*series, smooth(series[0])], [x])


def _function(op: Op, exponent: int, x: Model) -> Model:
    """Taylor's series about the centre of x, with Lagrange's remainder."""
    m, (low, high) = x.monomials, x.bounds
    if not high - low < math.inf:
        return m.model([], math.inf)
    edges = np.clip(np.linspace(low, high, _PIECES + 1), low, high)
    *series, regular = _derivatives(op, exponent).on(
        np.append(x.centre, edges[:-1])[:, None], np.append(x.centre, edges[1:])[:, None]
    )
    if not regular.sure.all():
        return m.interval(series[0].low.min(), series[0].high.max())
    offset, radius = total([(1, x), (-1, m.model([x.centre]))]), above(max(high - x.centre, x.centre - low))
    parts, power, reach = [], m.model([1]), 1.0
    for k in range(_TERMS_OF_A_SERIES):
        power, reach = (power * offset if k else power), above(reach * radius)
        coefficient = m.interval(series[k].low[0], series[k].high[0])
        parts += [(coefficient.centre, power), (coefficient.remainder, m.model([], power.size + power.remainder))]
        rest = above(float(np.maximum(-series[k + 1].low, series[k + 1].high).max()) * reach)
        if rest < _NEGLIGIBLE * (series[0].high.max() - series[0].low.min()):
            break
    return total([*parts, (1, m.model([], rest))])


def _extreme(sign: int, a: Model, b: Model) -> Model:
    """The larger or, with a negative sign, the smaller. The chord is that of evaluate.py."""
    least, most = total([(sign, a), (-sign, b)]).bounds
    if least >= 0 or most <= 0:
        return a if least >= 0 else b
    if not most - least < math.inf:
        return a.monomials.model([], math.inf)
    t = most / (most - least)
    return total([(t, a), (1 - t, b), (sign, a.monomials.interval(0, above(max(-t * least, (1 - t) * most))))])


def _choice(condition: Truth, a: Model, b: Model) -> Model:
    """If it is open, this encloses all that lies between the two."""
    surely, possibly = condition
    if surely or not possibly:
        return a if surely else b
    low, high = total([(0.5, a), (-0.5, b)]).bounds
    return total([(0.5, a), (0.5, b), (1, a.monomials.model([], max(-low, high)))])


def values_of(tape: Tape, count: int, inputs: Sequence[Model]) -> list[Model]:
    """The first `count` roots of a tape."""
    m, found = inputs[0].monomials, list(inputs)
    truths: dict[int, Truth] = {}
    for node in tape.nodes[tape.inputs : max(tape.roots[:count], default=0) + 1]:
        op, operands = Op(node["op"]), tape.operands[node["first"] : node["last"]]
        args, value = [found[k] for k in operands["node"]], m.model([], math.inf)
        if op in (Op.CONST, Op.SUM):
            value = total([(1, m.interval(node["low"], node["high"])), *zip(operands["weight"], args, strict=True)])
        elif op in (Op.LE, Op.LT):
            truths[len(found)] = args[0].bounds[1] < 0, not args[0].bounds[0] > 0
        elif op in (Op.AND, Op.OR):
            combine, parts = all if op == Op.AND else any, [truths[k] for k in operands["node"]]
            truths[len(found)] = combine(part[0] for part in parts), combine(part[1] for part in parts)
        elif op == Op.ITE:
            value = _choice(truths[operands["node"][0]], args[1], args[2])
        elif op == Op.MUL:
            value = args[0] * args[1]
        elif op in (Op.MIN, Op.MAX):
            value = _extreme(1 if op == Op.MAX else -1, *args)
        elif op == Op.ABS:
            value = _extreme(1, args[0], total([(-1, args[0])]))
        else:
            value = _function(op, int(node["exponent"]), args[0])
        found.append(value)
    return [found[root] for root in tape.roots[:count]]


def _replaced(models: list[Model], rows: np.ndarray, new: Sequence[Model]) -> list[Model]:
    changes = dict(zip(rows.tolist(), new, strict=True))
    return [changes.get(row, x) for row, x in enumerate(models)]


def _assigned(stage: Assignment, models: list[Model]) -> list[Model]:
    return _replaced(models, stage.targets, values_of(stage.code.tape, len(stage.targets), models))


def _with_polynomial(p: Model, x: Model) -> Model:
    """What x encloses, around the polynomial of p."""
    gap = total([(1, x), (-1, p)])
    return replace(gap, terms=p.terms, slack=above(gap.slack + gap.size))


def _step(loop: Loop, models: list[Model], h: float) -> list[Model]:
    """Picard's iteration gives polynomials p, and a guess bounds the distance of a path from them.

    While it does, the path is its start plus the integral of the field on those models. If that is strictly within the
    guess, no path can be the first to reach its edge. One more iteration sheds most of the guess.
    """
    field = loop.stages.field

    def picard(path: Sequence[Model]) -> list[Model]:
        rates = values_of(field.code.tape, len(path), _replaced(models, field.moving, path))
        return [total([(1, models[row]), (h, rate.integral())]) for row, rate in zip(field.moving, rates, strict=True)]

    path = [models[row] for row in field.moving]
    for _ in range(_ORDER_IN_TIME):
        path = [x.within(0.0) for x in picard(path)]
    guess = np.zeros(len(path))
    for _ in range(_GUESSES):
        image = picard([p.within(margin) for p, margin in zip(path, guess, strict=True)])
        image = list(map(_with_polynomial, path, image))
        distances = np.array([x.remainder for x in image])
        if (distances < guess).all():
            return _replaced(models, field.moving, [x.at_the_end() for x in picard(image)])
        if not np.isfinite(distances).all():
            break
        guess = 2 * distances + _SHARED_MARGIN * distances.max()
    raise Unsupported("The flow could not be enclosed by polynomials.")


@np.errstate(all="ignore")
def after_a_sample(loop: Loop, start: Sequence[Model], substeps: int) -> list[Model]:
    """Models of the loop's `given`, one sample after `start`. The loop must not read the time. Raises Unsupported."""
    m: Monomials = start[0].monomials
    held = [m.model([])] * (loop.coordinates - len(start))
    models = _assigned(loop.stages.law, [*start, *held, *(m.interval(*w.box) for w in loop.loose)])
    for _ in range(substeps if len(loop.stages.field.moving) else 0):
        models = _step(loop, models, float(loop.period / substeps))
    return _assigned(loop.stages.jump, models)[: len(start)]
