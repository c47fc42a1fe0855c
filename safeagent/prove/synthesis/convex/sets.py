"""The starts and the walls as convex programs can use them: points, half-spaces and quadratic inequalities."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.model import graph as g
from safeagent.model.core import Core, Start
from safeagent.numeric import sampling
from safeagent.prove import rewrite
from safeagent.prove.polynomials import Given, Monomials, unit_vectors
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial
from safeagent.prove.synthesis.convex.loop import Loop


class Piece(NamedTuple):
    """The states at which each of some polynomials of degree 1 or 2 is at most 0."""

    gaps: Callable[[np.ndarray], np.ndarray]
    degrees: tuple[int, ...]

    def givens(self, frame: Frame, space: Monomials) -> list[Given]:
        values = self.gaps(frame.states(space.nodes)).T
        return [Given(gap / abs(gap).max(), degree) for gap, degree in zip(values, self.degrees, strict=True)]

    def normal(self, frame: Frame) -> np.ndarray:
        """Of a half-space that does not hold the centre: the vector a for which it is a @ z >= 1."""
        at_centre, *others = self.gaps(frame.states(np.eye(len(frame.axes) + 1, len(frame.axes), -1)))[:, 0]
        return np.array((at_centre - np.array(others)) / at_centre)


def _piece(core: Core, condition: g.Expr) -> Piece | None:
    """None unless the condition is a conjunction of linear and quadratic comparisons of the states."""
    atoms = g.conjuncts(condition)
    if not atoms or not all(map(g.is_atom, atoms)) or not set(g.variables(condition)) <= set(core.symbols):
        return None
    gaps = [atom.args[0] for atom in atoms]
    if any(not g.is_affine(gap) and rewrite.quadratic_part(gap, core.symbols) is None for gap in gaps):
        return None
    return Piece(loops.function(gaps, core.symbols), tuple(2 - g.is_affine(gap) for gap in gaps))


def _plain(predicate: g.Expr) -> g.Expr:
    """The same condition, with |a| <= b and its negation as two comparisons, and a norm compared by its square."""

    def opened(atom: g.Expr) -> g.Expr:
        offset, weights = g.terms(atom.args[0])
        for term, weight in weights.items():
            if term.op == "abs":
                both = (g.atom(atom.op, atom.args[0] + weight * (sign * term.args[0] - term)) for sign in (1, -1))
                return _plain((g.all_of if weight > 0 else g.any_of)(*both))
            if term.op == "sqrt" and len(weights) == 1 and offset * weight < 0:
                return g.atom(atom.op, weight * (term.args[0] - (offset / weight) ** 2))
        return atom

    few = sum(node.op == "abs" for atom in g.atoms(predicate) for node in g.terms(atom.args[0])[1]) <= 64
    return g.substitute([predicate], {atom: opened(atom) for atom in g.atoms(predicate) if few})[0]


def _alternatives(predicate: g.Expr) -> tuple[g.Expr, ...]:
    return predicate.args if predicate.op == "or" else (predicate,)


class Walls:
    """Where the region must not go. Half-spaces and obstacles are known exactly, and the rest only along rays.

    Without `exact`, the half-spaces and obstacles are left for a barrier to go around.
    """

    def __init__(self, loop: Loop, exact: bool = True) -> None:
        core = loop.core
        allowed = _plain(g.all_of(core.tasks[0].safe, *(state.contains() for state in core.states), loop.allowed))
        pieces = {part: _piece(core, g.negate(part)) for part in g.conjuncts(allowed)}
        known = [piece for piece in pieces.values() if piece and exact]
        self.planes = [piece for piece in known if piece.degrees == (1,)]
        self.obstacles = [piece for piece in known if piece.degrees != (1,)]
        kept = g.all_of(*(part for part, piece in pieces.items() if exact or not piece))
        self._allowed = loop.function([g.ite(kept, g.ZERO, g.ONE)])

    def block(self, states: np.ndarray) -> np.ndarray:
        return self._allowed(states)[:, 0] != 0


class Starts:
    """Points and pieces that together cover the starts, as far as a fit needs."""

    def __init__(self, core: Core) -> None:
        self.pieces: list[Piece] = []
        self.points = np.vstack([np.empty((0, len(core.states))), *self._take_apart(core)])

    def _take_apart(self, core: Core) -> Iterator[np.ndarray]:
        starts = o.starts_of(core, core.tasks[0])
        for start in starts:
            if start.condition is g.TRUE:
                yield _around_box(start, schedule.START_POINTS // len(starts))
                continue
            for part in _alternatives(_plain(start.condition)):
                piece = _piece(core, part)
                if piece is None or 2 not in piece.degrees:
                    piece = _piece(core, g.all_of(part, *(x.contains() for x in start.ranges)))
                if piece is None:
                    yield sampling.sample(start.ranges, part, schedule.START_POINTS)
                else:
                    self.pieces.append(piece)

    def level_of(self, V: Polynomial) -> float:
        """A rough estimate of the highest V on the starts, from points of its frame. Infinite if those miss a piece."""
        rays = unit_vectors(schedule.START_POINTS, V.basis.count, np.random.default_rng(0))
        states = V.frame.states(np.vstack([radius * rays for radius in np.geomspace(1e-3, 2, 12)]))
        inside = [states[(piece.gaps(states) <= 0).all(1)] for piece in self.pieces]
        return float(V.at(np.vstack([self.points, *inside])).max(initial=0)) if all(map(len, inside)) else np.inf

    @property
    def is_one_point(self) -> bool:
        return not self.pieces and len(np.unique(self.points, axis=0)) == 1


def _around_box(start: Start, count: int) -> np.ndarray:
    """Its corners, and some points between them, since a set of higher degree need not be convex."""
    corners = np.unique(sampling.corners(start.ranges, max(count, 16)), axis=0)
    pairs = np.random.default_rng(0).choice(corners, (2, count // 8))
    return np.unique(np.vstack([corners, pairs.mean(0), 0.75 * pairs[0] + 0.25 * pairs[1]]), axis=0)
