"""Find the squares which show that the polynomial image of an ellipsoid lies within it.

The semidefinite program has thousands of unknowns in twelve states, and needs only three digits. So it is solved by
Douglas-Rachford splitting, each round of which costs one eigendecomposition of the Gram matrix.
"""

from contextlib import suppress

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from safeagent import budget
from safeagent.certificate.tube import Squares
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.rules.invariance_squares import MOST_SUBSTEPS, PolynomialImage, image_of, is_inside, room_left
from safeagent.check.tube.loop import Loop, Unsupported
from safeagent.check.tube.polynomials import DEGREE, MOST_VARIABLES, Model, Monomials
from safeagent.prove.tube import schedule

_PULL = 0.1  # Of the objective, in each round.
_OVERSHOOT = 1.7
_TEST_EVERY, _SETTLING = 10, 100  # Rounds.
_WEIGHT_ROUNDS = 60
_SMALL = 1e-12


def _weights(image: PolynomialImage) -> tuple[np.ndarray, float]:
    """Weights that lose least where the linear part is longest, and the square of that part's length there."""
    size, m = len(image.errors), image.errors[0].monomials
    whitened, pulls = (np.array([x.terms[0, 1 : size + 1] for x in part]) for part in (image.whitened, image.pulls))
    slacks = np.array([d.centre for d in image.errors])
    forms = np.array([(d.terms[0] * m.weights)[m.raised[:, 1 : size + 1]] for d in image.errors])
    squares = forms * (2 * slacks + np.linalg.norm(forms, 2, axis=(1, 2)))[:, None, None]
    worst = np.eye(size) / size  # A mixture of directions, which Frank and Wolfe's method moves.
    for round_ in range(_WEIGHT_ROUNDS):
        weights = np.sqrt((slacks**2 + (squares * worst).sum((1, 2))) / (((pulls @ worst) * pulls).sum(1) + _SMALL))
        weights += _SMALL
        length = whitened.T @ whitened + pulls.T @ (weights[:, None] * pulls) + np.tensordot(1 / weights, squares, 1)
        direction = np.linalg.eigh(length)[1][:, -1]
        worst += (np.outer(direction, direction) - worst) * 2 / (round_ + 3)
    return weights, float(((whitened @ direction) ** 2).sum() + 2 * slacks @ abs(pulls @ direction))


def _gram_map(m: Monomials, degree: int) -> sparse.csr_array:
    """From a flat Gram matrix to its polynomial. The basis is scaled so that no direction is special."""
    count = m.first[degree + 1]
    kept = (m.left < count) & (m.right < count)
    left, right = m.left[kept], m.right[kept]
    scales = 1 / np.sqrt(m.weights[left] * m.weights[right])
    return sparse.csr_array((scales, (m.product[kept], left * count + right)), shape=(m.count, count**2))


def _inward_map(m: Monomials) -> sparse.csr_array:
    """From a polynomial to its product with 1 - |e|**2."""
    inward = np.eye(1, m.count)[0]
    inward[m.product[(m.left == m.right) & (m.left > 0) & (m.left <= m.variables)]] = -1
    return sparse.csr_array((inward[m.left], (m.product, m.right)), shape=(m.count, m.count))


def _root(flat: np.ndarray) -> np.ndarray:
    """Rows whose Gram matrix is the nearest that is positive semidefinite."""
    values, vectors = np.linalg.eigh(flat.reshape(-1, round(len(flat) ** 0.5)))
    return (vectors[:, values > 0] * np.sqrt(values[values > 0])).T


def _split(room: Model) -> list[np.ndarray] | None:
    """The rows of s and of t, such that room - s - (1 - |e|**2) t is nearly a positive constant."""
    m, norm = room.monomials, sparse.diags_array(np.sqrt(room.monomials.weights))
    blocks = [_gram_map(m, DEGREE // 2), _inward_map(m) @ _gram_map(m, DEGREE // 2 - 1)]
    whole, wanted = (norm @ sparse.hstack(blocks)).tocsr(), norm @ room.terms[0]
    constant, rest = whole[[0]].toarray()[0], whole[1:]
    solve, back = splu((rest @ rest.T).tocsc()).solve, rest.T.tocsr()
    point = np.zeros(len(constant))
    for round_ in range(1, schedule.ROUNDS_FOR_SQUARES):
        budget.consult()
        matching = point - _PULL * constant
        matching -= back @ solve(rest @ matching - wanted[1:])
        roots = [_root(part) for part in np.split(2 * matching - point, [blocks[0].shape[1]])]
        definite = np.concatenate([(root.T @ root).ravel() for root in roots])
        point += _OVERSHOOT * (definite - matching)
        if round_ % _TEST_EVERY == 0:
            left = wanted - whole @ definite
            margin, error = left[0] - room.remainder, np.sqrt(np.add.reduceat(left**2, m.first[1:-1])).sum()
            if margin > 1.1 * error:
                return [root / np.sqrt(m.weights[: root.shape[1]]) for root in roots]
            if round_ >= _SETTLING and margin < -schedule.CLEARLY_SHORT * error:
                return None
    return None


def _squares(image: PolynomialImage, substeps: int) -> Squares | None:
    weights, length = _weights(image)
    if length >= 1 or (rows := _split(room_left(image, weights))) is None:
        return None
    evidence = Squares(substeps, weights, *rows)
    return evidence if is_inside(image, evidence) else None


def find_squares(ellipsoid: Ellipsoid, loop: Loop) -> Squares | None:
    """A flow takes twice the steps for as long as that halves the remainder."""
    substeps, last = 1, np.inf
    while len(ellipsoid.axes) <= MOST_VARIABLES and substeps <= (MOST_SUBSTEPS if loop.flows else 1):
        with suppress(Unsupported):
            image = image_of(ellipsoid, loop, substeps)
            if not image.square_of_errors < last / 4:
                return None
            if evidence := _squares(image, substeps):
                return evidence
            last = image.square_of_errors
        substeps *= 2
    return None
