"""One rigorous step of length h along x' = f(x, w), for every way in which w may vary within its box.

Theorem. Let X be a set and B a box such that X + [0, h] f(B) lies strictly inside B. Let F be the range of f on B,
and g an affine form, with its error, that encloses f there. Then every solution from x in X exists up to time h, stays
in B, and

    x(h)  lies in  x + h g(x + h/2 g(x + h/3 F)).

Proof. Up to the first time t at which a solution met the edge of B, it would lie in x + [0, t] f(B), strictly inside.
So it never does. Then x(h) - x is h times the mean of f along the path. Since g is affine, that mean lies in g at the
mean of the path. The mean of the path is x plus h/2 times a mean of f that weighs time t by h - t. Again that lies in
g at the mean of the path with the same weights, which is x plus h/3 times some mean of f, and that lies in F.

No derivative of f is needed, so this holds at kinks, and for Filippov's solutions where f jumps.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps import zonotope
from safeagent.check.steps.affine import Forms, evaluate
from safeagent.check.steps.intervals import EPS, TINY, down, middle_of, up
from safeagent.check.steps.tape import Tape
from safeagent.check.steps.zonotope import Zonotope
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, smaller, some, where

_TRIES = 5  # At finding B, and one more for each state, since a chain of integrators passes its margins along.
_MARGIN = 0.25  # Each try adds this much of a step's reach to the margin around B.


class Field(NamedTuple):
    tape: Tape
    moving: np.ndarray  # The states whose rate is not zero,
    rates: np.ndarray  # and the node of each one's rate.
    tally_rate: int  # The node of the rate of the last coordinate, which no rate reads. -1 if that is zero.
    h: float


@inline
def reach(field: Field, forms: Forms, z: Zonotope, i: int) -> Any:
    """X + [0, h] f(B), in the i-th moving state."""
    k, slowest, fastest = field.moving[i], forms.low[field.rates[i]], forms.high[field.rates[i]]
    return down(z.low[k] + down(field.h * smaller(slowest, 0.0))), up(z.high[k] + up(field.h * larger(fastest, 0.0)))


@inline
def enclose_paths(field: Field, forms: Forms, z: Zonotope, box: Zonotope, alive: Any) -> Any:
    """Look for B in the box of `box`, and say in which lanes it was found. `forms` are left on B."""
    enclosed = ~alive
    for attempt in range(_TRIES + len(z.low)):
        evaluate(field.tape, box.low, box.high, forms)
        enclosed = alive
        for i in range(len(field.moving)):
            low, high = reach(field, forms, z, i)
            enclosed &= (low > box.low[field.moving[i]]) & (high < box.high[field.moving[i]])
        if not some(alive & ~enclosed):
            break
        for i in range(len(field.moving)):
            k, (low, high) = field.moving[i], reach(field, forms, z, i)
            speed = larger(-forms.low[field.rates[i]], forms.high[field.rates[i]])
            margin = _MARGIN * field.h * speed * (1 + attempt) + 16 * (EPS * (abs(low) + abs(high)) + TINY)
            box.low[k] = where(enclosed, box.low[k], low - margin)
            box.high[k] = where(enclosed, box.high[k], high + margin)
    return enclosed


@subroutine
def advance(field: Field, forms: Forms, z: Zonotope, alive: Any, scratch: Zonotope, middle: Zonotope) -> Any:
    """Move the set on by one step. Returns the lanes in which the theorem applied; `forms` then hold on whole paths."""
    h = field.h
    inner = Zonotope(scratch.low, scratch.high, scratch.middle, scratch.slack, z.generators)
    for k in range(len(z.low)):
        inner.low[k], inner.high[k], inner.middle[k], inner.slack[k] = z.low[k], z.high[k], z.middle[k], z.slack[k]
    enclosed = enclose_paths(field, forms, z, inner, alive)

    for i in range(len(field.moving)):  # inner = x + h/3 F
        k, (rate, radius) = field.moving[i], middle_of(forms.low[field.rates[i]], forms.high[field.rates[i]])
        inner.middle[k] = z.middle[k] + h / 3 * rate
        inner.slack[k] = up(z.slack[k] + h / 3 * radius + EPS * (abs(z.middle[k]) + h * abs(rate)))
    zonotope.copy(z, middle)
    for i in range(len(field.moving)):  # middle = x + h/2 g(inner)
        zonotope.add_to_row(middle, field.moving[i], h / 2, forms, field.rates[i], inner)
    for i in range(len(field.moving)):  # x + h g(middle)
        zonotope.add(z, field.moving[i], h, forms, field.rates[i], middle)
    if field.tally_rate >= 0:
        zonotope.add(z, len(z.low) - 1, h, forms, field.tally_rate, middle)
    return enclosed
