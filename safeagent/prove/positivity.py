"""Sums of squares for a polynomial obligation: found by a semidefinite program, and rounded to exact evidence."""

import math
from contextlib import suppress

import numpy as np

from safeagent.certificate import InvalidCertificate, Proof
from safeagent.certificate.pointwise import Positivity, SumOfSquares
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.positivity import check_positivity, degree_of, hypotheses
from safeagent.check.steps.squares import last_option
from safeagent.model import graph as g
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.prove import schedule
from safeagent.prove.polynomials import Given, Gram, gram_size, monomials, require_nonnegative
from safeagent.prove.semidefinite import Program

_LEAST_ROOM, _MOST_ROOM = 1e-8, 1e-3  # The least eigenvalue of s_0, where the gap is about 1.
_BITS = 40  # That are kept of each number.


def _values(tape: Tape, points: np.ndarray) -> np.ndarray:
    bounds = enclose(tape, points, points)
    return np.array((bounds.low + bounds.high) / 2)


def _short(numbers: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(numbers)
    return np.array(np.ldexp(np.round(mantissas * 2.0**_BITS), exponents - _BITS))


def _axes(ob: Obligation, gaps: list[g.Expr]) -> tuple[np.ndarray, np.ndarray]:
    """An origin and axes in which the states that matter are about the unit ball: a given ellipsoid, or the ranges."""
    low, high = np.nan_to_num(np.array([v.box for v in ob.variables]), posinf=1, neginf=-1).T
    sizes, count = np.where(high > low, (high - low) / 2, 1.0), len(low)
    middle = np.where((low <= 0) & (high >= 0), 0.0, (low + high) / 2)
    space, quadratic = monomials(count, 2), [gap for gap in gaps if degree_of(gap) == 2]
    tape = record(quadratic, [v.symbol for v in ob.variables], 0)
    for weights in _values(tape, middle + space.nodes * sizes) @ space.fit.T if quadratic else ():
        matrix = np.zeros((count, count))
        matrix[tuple(np.transpose(space.products[count + 1 :]))] = weights[count + 1 :] / 2
        matrix += matrix.T
        if (read := abs(matrix.diagonal()) > 1e-13 * abs(matrix).max()).sum() < min(count, 2):
            continue
        block, slopes = matrix[np.ix_(read, read)], weights[1 : count + 1][read]
        if np.linalg.eigvalsh(block)[0] > 0:
            centre, axes = np.zeros(count), np.eye(count)
            centre[read] = -np.linalg.solve(block, slopes) / 2
            if (depth := -weights[0] - slopes @ centre[read] / 2) > 0:
                axes[np.ix_(read, read)] = np.linalg.inv(np.linalg.cholesky(block / depth)).T
                origin = middle + sizes * centre
                return _short(np.where(abs(origin) > 1e-7 * sizes, origin, 0.0)), _short(sizes[:, None] * axes)
    return _short(middle), _short(np.diag(sizes))


def _rounded(gram: Gram, solution: np.ndarray, less: float, scale: float, hypothesis: int | None) -> SumOfSquares:
    sizes, directions = np.linalg.eigh(gram.matrix.at(solution))
    kept = sizes - less > 1e-12
    factor = np.sqrt((sizes - less)[kept] * scale)[:, None] * directions.T[kept]
    exponents = [np.bincount(product, minlength=gram.basis.count) for product in gram.basis.products]
    return SumOfSquares(hypothesis, np.array(exponents, np.int32), _short(factor))


def _solved(
    ob: Obligation, known: dict[int, g.Expr], degree: int, origin: np.ndarray, axes: np.ndarray
) -> Positivity | None:
    """If the gap is zero at an origin that the hypotheses allow, every square must vanish there too."""
    count, program = len(origin), Program()
    tape = record([last_option(ob).args[0], *known.values()], [v.symbol for v in ob.variables], 0)
    values = _values(tape, origin + np.vstack([np.zeros(count), monomials(count, degree).nodes]) @ axes.T)
    scales = abs(values).max(1) + 1e-300
    gap, *others = values / scales[:, None]
    tight = abs(gap[0]) < 1e-12 and all(other[0] <= 0 for other in others)
    degrees = dict(zip(known, (int(degree_of(each)) for each in known.values()), strict=True))
    used = [(j, k) for j, k in enumerate(known) if degrees[k] + 2 * tight <= degree]
    room = program.array()
    program.require_nonnegative(_MOST_ROOM - room)
    givens = [Given(others[j][1:], degrees[k]) for j, k in used]
    first, *multipliers = require_nonnegative(
        program, monomials(count, degree, 2 * tight), 0 * room - gap[1:], givens, room
    )
    traces = sum(gram.matrix.trace() for gram in multipliers)
    solution = program.minimise(schedule.PRICE_OF_A_MULTIPLIER * traces - room, 1e-10)
    if solution is None or room.at(solution) < _LEAST_ROOM:
        return None
    terms = [_rounded(first, solution, float(room.at(solution)) * 0.9, scales[0], None)]
    terms += [
        _rounded(gram, solution, 0, scales[0] / scales[j + 1], k)
        for gram, (j, k) in zip(multipliers, used, strict=True)
    ]
    return Positivity(origin, axes, tuple(term for term in terms if len(term.factor)))


class SumsOfSquares:
    """The degrees that are still to be tried for an obligation: the least that could do, and the next."""

    def __init__(self, ob: Obligation) -> None:
        self.ob, shown = ob, last_option(ob)
        self._known: dict[int, g.Expr] = {}
        self._degrees: list[int] = []
        if ob.variables and g.is_atom(shown) and (own := degree_of(shown.args[0])) < math.inf:
            self._known = {k: gap for k, gap in enumerate(hypotheses(ob)) if degree_of(gap) < math.inf}
            least = 2 * math.ceil(max(own, 2, *map(degree_of, self._known.values())) / 2)
            self._degrees = [least, least + 2]

    def attempt(self, largest: int) -> Proof | None:
        """As far as matrices of size `largest`."""
        ob = self.ob
        while self._degrees and gram_size(len(ob.variables), self._degrees[0]) <= largest:
            evidence = _solved(ob, self._known, self._degrees.pop(0), *_axes(ob, list(self._known.values())))
            with suppress(InvalidCertificate):
                check_positivity(ob, evidence)
                return Proof("positivity", positivity=evidence)
        return None
