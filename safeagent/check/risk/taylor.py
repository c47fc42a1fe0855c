"""One sample of a flow as a map with a bounded error, by Taylor's theorem.

Take a box that holds the ranges. If it also holds every state in range plus [0, period] times the field on the box,
then no path from those states leaves it within a sample (Picard). Each state then ends at its Taylor polynomial, give
or take period**(k + 1) / (k + 1)! times the largest derivative of order k + 1 on the box (Lagrange).

The field is taken as if nothing saturated, so this is the true path only while it stays within such limits.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import down, enclose_ranges, up
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.core import Action, Core, Variable, apparent
from safeagent.model.graph import Expr

MAX_ORDER = 6
_PICARD_TRIES, _INFLATION = 8, 1.25


class Sample(NamedTuple):
    """Before [reset], a sample from a state in range ends at `end`, for some value of `errors`.

    Each point of its path is `on_the_way` for some value of `travels`. Both still read the inputs.
    """

    end: list[Expr]
    errors: list[Variable]
    on_the_way: list[Expr]
    travels: list[Variable]


def _between(name: str, low: float, high: float) -> Variable:
    require(math.isfinite(low) and math.isfinite(high), "the flow is not bounded on the ranges")
    require(low <= high, f"{name} has no admissible value")  # Any lemma would hold on an empty range.
    return Variable(name, g.const(Fraction(low)), g.const(Fraction(high)))


def _held(core: Core, action: Action, draws: tuple[Variable, ...]) -> list[Variable]:
    """What stays constant through a sample. An action that asks for more than an input's limits is not admissible."""
    laws = enclose_ranges(action.law, (*core.states, *core.disturbances))
    inputs = [
        _between(u.name, np.fmax(law.low, u.box[0]), np.fmin(law.high, u.box[1]))
        for u, law in zip(core.inputs, laws, strict=True)
    ]
    return [*inputs, *core.disturbances, *draws]


def _picard(core: Core, field: list[Expr], held: list[Variable]) -> tuple[list[Variable], list[Variable]]:
    """A box that no path leaves, and how far each state may travel in it."""
    (low, high), period = np.array([x.box for x in core.states]).T, up(float(core.period))
    back, forth = np.zeros((2, len(core.states)))
    for _ in range(_PICARD_TRIES):
        box = list(map(_between, core.names, down(low + back), up(high + forth)))
        slowest, fastest = np.array(enclose_ranges(field, [*box, *held])).T
        least, most = down(period * slowest.clip(max=0)), up(period * fastest.clip(min=0))
        if inside := bool(np.all((back <= least) & (most <= forth))):
            break
        back, forth = _INFLATION * least, _INFLATION * most
    require(inside, "the period is too long for a Taylor polynomial of the flow")
    return box, [_between(f"travel of {name}", *ends) for name, *ends in zip(core.names, least, most, strict=True)]


def sample_of(core: Core, action: Action, draws: tuple[Variable, ...], order: int) -> Sample:
    """For noise within the ranges of `draws`. A map is its own polynomial, and has no path."""
    if core.time == "step":
        return Sample(list(core.dynamics), [], list(core.symbols), [])
    unclipped = {value: x for x, value in apparent([x for x in core.states if x.saturate]).items()}
    *field, defined = g.substitute([*core.dynamics, core.defined], unclipped)
    varying = {w.symbol for w in core.disturbances if not w.constant}
    require(not uses(field, "abs", "min", "max", "ite", "floor"), "the field of the flow is not smooth")
    require(not varying & set(g.variables(*field)), "the flow reads a disturbance that varies within a sample")
    require(0 < order <= MAX_ORDER, "the order is out of range")
    held = _held(core, action, draws)
    box, travels = _picard(core, field, held)
    require(enclose_ranges([defined], [*box, *held])[0].sure, "the flow may be undefined near the ranges")

    rates = dict(zip(core.symbols, field, strict=True))
    end, term = list(core.symbols), [core.period * rate for rate in field]
    for k in range(2, order + 2):
        end = [x + part for x, part in zip(end, term, strict=True)]
        term = [core.period / k * derivative(part, rates) for part in term]
    errors = [
        _between(f"remainder of {name}", *bounds)
        for name, bounds in zip(core.names, enclose_ranges(term, [*box, *held]), strict=True)
    ]
    return Sample(
        [x + (error.symbol if part is not g.ZERO else 0) for x, error, part in zip(end, errors, term, strict=True)],
        errors,
        [x + (way.symbol if rate is not g.ZERO else 0) for (x, rate), way in zip(rates.items(), travels, strict=True)],
        travels,
    )
