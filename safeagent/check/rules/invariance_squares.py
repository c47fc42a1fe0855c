"""One sample takes an ellipsoid into itself: its image as polynomials, and squares that bound their length."""

import math
from typing import NamedTuple

import numpy as np

from safeagent.certificate.tube import Squares
from safeagent.check.jobs import require
from safeagent.check.rules.invariance_ellipsoid import LARGER, Ellipsoid
from safeagent.check.tube.evaluate import formulas
from safeagent.check.tube.loop import Loop
from safeagent.check.tube.polynomials import DEGREE, MOST_VARIABLES, Model, Monomials, above, total
from safeagent.check.tube.taylor import after_a_sample, values_of

MOST_SUBSTEPS = 16


class PolynomialImage(NamedTuple):
    """The image is in the ellipsoid where |R (p + d)| <= 1, for polynomials p and any d with |d[j]| <= errors[j]."""

    whitened: list[Model]  # R p
    pulls: list[Model]  # R' R p
    errors: list[Model]
    square_of_errors: float  # At least |R d|**2.


def image_of(ellipsoid: Ellipsoid, loop: Loop, substeps: int) -> PolynomialImage:
    """Over the unit ball, which stands for the ellipsoid. Raises Unsupported."""
    states, size, root = ellipsoid.states, len(ellipsoid.axes), ellipsoid.root(LARGER)
    require(size <= MOST_VARIABLES and 1 <= substeps <= MOST_SUBSTEPS, "the polynomials would be too large")
    monomials = Monomials(size)
    start = [
        monomials.model([centre, *row[:size]], above(abs(row[size:]).sum() + slack))
        for centre, row, slack in zip(states.centre, states.generators, states.slack, strict=True)
    ]
    code = formulas(ellipsoid.from_centre, [], ellipsoid.setting.symbols)
    offsets = values_of(code.tape, size, after_a_sample(loop, start, substeps))
    errors, largest = [x.error for x in offsets], np.array([x.remainder for x in offsets])
    whitened = [total(zip(row, (x.within(0.0) for x in offsets), strict=True)) for row in root]
    pulls = [total(zip(column, whitened, strict=True)) for column in root.T]
    return PolynomialImage(whitened, pulls, errors, above(float(((abs(root) @ largest) ** 2).sum())))


def room_left(image: PolynomialImage, weights: np.ndarray) -> Model:
    """At most 1 - |R (p + d)|**2, since 2 d q <= d**2 / w + w q**2 for any weight w > 0."""
    require(weights.shape == (len(image.errors),) and (weights > 0).all(), "the weights of the errors are malformed")
    spare = 1 - above(image.square_of_errors + math.ulp(1.0))
    room = total(
        [
            (1, image.whitened[0].monomials.model([spare])),
            *((-1, y * y) for y in image.whitened),
            *((-1 / w, d * d) for w, d in zip(weights, image.errors, strict=True)),
            *((-w, q * q) for w, q in zip(weights, image.pulls, strict=True)),
        ]
    )
    return total([(1, room.within(0.0)), (-1, room.error)])


def _sum_of_squares(monomials: Monomials, rows: np.ndarray, degree: int) -> Model:
    count = monomials.first[degree + 1]
    require(rows.ndim == 2 and len(rows) <= rows.shape[1] == count, "the squares are malformed")
    return total([(1, monomials.model([])), *((1, x * x) for x in map(monomials.model, rows))])


@np.errstate(all="ignore")
def is_inside(image: PolynomialImage, evidence: Squares) -> bool:
    """For sums of squares s and t, s + (1 - |e|**2) t is not negative on the unit ball. Nor is anything above that."""
    room = room_left(image, evidence.weights)
    m = room.monomials
    variables = np.eye(m.variables, m.variables + 1, 1)
    inward = total([(1, m.model([1])), (-1, _sum_of_squares(m, variables, 1))])
    s, t = _sum_of_squares(m, evidence.alone, DEGREE // 2), _sum_of_squares(m, evidence.inward, DEGREE // 2 - 1)
    return total([(1, room), (-1, s), (-1, inward * t)]).bounds[0] > 0
