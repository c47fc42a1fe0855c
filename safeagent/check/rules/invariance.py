"""Promises without end, in many states: an ellipsoid that returns into itself, after one sample or after many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from safeagent.certificate import InvalidCertificate, Tree
from safeagent.certificate.tube import Image, Returning
from safeagent.check.jobs import Job, require
from safeagent.check.rules import horizon
from safeagent.check.rules.horizon import carried, in_batches, require_admissible
from safeagent.check.rules.horizon_setting import MOST_SAMPLES, Leaf, Setting, is_fixed
from safeagent.check.rules.invariance_polytope import require_polytope_kept
from safeagent.check.rules.obligations import level_of
from safeagent.check.steps import matrices
from safeagent.check.tube.quadratic import congruent, is_definite, stays_below
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.graph import Expr

GENERATORS_OF_AN_IMAGE = 24
_LARGER = (
    1 + 2.0**-14
)  # The ball's image is this much larger than the ellipsoid, so that rounding can show it to hold it.


class Ellipsoid:
    """(x - centre)' P (x - centre) <= 1 in the states that can change, for every value of the others in their ranges.

    `matrix` is P, or the doubles nearest to it.
    """

    def __init__(self, setting: Setting, matrix: np.ndarray) -> None:
        size = len(setting.changing)
        require(matrix.shape == (size, size) and size and (matrix == matrix.T).all(), "the ellipsoid is malformed")
        require(is_definite(matrix, np.zeros_like(matrix)), "the ellipsoid's matrix is not positive definite")
        self.setting, self.matrix = setting, matrix
        # If R' P R - I is definite, the image of the unit ball under R holds the ellipsoid.
        self.axes = _LARGER * np.linalg.inv(np.linalg.cholesky(matrix)).T
        form, error = congruent(matrix, self.axes)
        require(is_definite(form - np.eye(size), 2 * error), "the ellipsoid is too flat for doubles")

    @cached_property
    def offsets(self) -> Function:
        setting = self.setting
        pairs = zip(setting.changing, setting.centre, strict=True)
        return Function([setting.symbols[row] - at for row, at in pairs], [], setting.symbols)

    @cached_property
    def states(self) -> Zonotope:
        """A set that holds the ellipsoid, with every parameter and unknown constant."""
        return self.states_for(*self.ranges)

    @property
    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the parameters and the unknown constants. The other sides of this box are zero."""
        low, high = np.array([v.box for v in self.setting.given]).T.copy()
        low[self.setting.changing] = high[self.setting.changing] = 0.0
        return low, high

    def states_for(self, low: np.ndarray, high: np.ndarray) -> Zonotope:
        """The same, with the parameters and the unknown constants that are in a box. Its other sides are not read."""
        setting, size, low, high = self.setting, len(self.axes), low.copy(), high.copy()
        low[setting.changing] = high[setting.changing] = 0.0
        others = Zonotope.box(low, high)
        ball = np.zeros((len(low), size))
        ball[setting.changing] = self.axes
        low, high = low.copy(), high.copy()
        low[setting.changing], high[setting.changing] = -np.inf, np.inf
        offsets = Zonotope(others.centre, np.hstack([ball, others.generators]), others.slack, low, high, size)
        placed = list(setting.symbols)
        for row, at in zip(setting.changing, setting.centre, strict=True):
            placed[row] += at
        return Function(placed, [], setting.symbols).on(offsets)

    def holds(self, states: Zonotope, slabs: Zonotope | None = None) -> bool:
        """Whether it surely holds all of `states`: see `stays_below` for `slabs`."""
        return stays_below(self.offsets.on(states), self.matrix, 1.0, slabs)


def returning_jobs(core: Core, proof: Returning) -> Iterator[Job]:
    """If admissible tubes lead each start into a set, and that set into itself, every run is admissible.

    The states that never change are the same at each return, so what the starts say of them still holds. They are in
    their ranges, since each start is. The model must not read the time, which does not return.
    """
    horizon.require_one_action_suffices(core)
    horizon.require_no_bound(proof)
    require(not core.promise.has_goal, "a set that returns proves only `remains`")
    require(core.clock is None and proof.level is None, "a set that returns has no clock and no level")
    require(1 <= proof.samples <= MOST_SAMPLES, "the set must return after at least one sample")
    setting = Setting(core, core.tasks[0], proof.centre)
    loop, ellipsoid = setting.loop(proof.action), Ellipsoid(setting, proof.matrix)

    def confirm(states_in: Callable[[np.ndarray, np.ndarray], Zonotope], batch: Sequence[Leaf]) -> None:
        tube = Tube(loop, proof.generators)
        for leaf in batch:
            require_admissible(carried(tube, states_in(leaf.low, leaf.high), leaf.samples, leaf.substeps))
            require(ellipsoid.holds(tube.now), "a tube does not end in the ellipsoid")

    least, most = ellipsoid.ranges
    tree = proof.constants or Tree.whole(least, most)
    boxes = zip(*tree.leaves(np.zeros(len(least), bool)), strict=True)
    require(((tree.low <= least) & (most <= tree.high)).all(), "the boxes do not cover the constants")
    for batch in in_batches([Leaf(low, high, proof.samples, proof.substeps) for low, high in boxes]):
        yield partial(confirm, ellipsoid.states_for, batch)
    for batch in in_batches(setting.leaves(proof.starts)):
        yield partial(confirm, lambda low, high: setting.states_in(Zonotope.box(low, high)), batch)


def level_set(core: Core, task: Task, level: Fraction | None) -> Ellipsoid | None:
    """L <= level as an ellipsoid, if L is a positive definite quadratic in the states that can change."""
    moving = [x for row, x in enumerate(core.symbols) if not is_fixed(core, row)]
    c, size = level_of(task, level), len(moving)
    terms = None if task.lyapunov is None or c is None else algebra.polynomial(task.lyapunov - c)
    if terms is None or not size or any(x.op != "var" for monomial in terms for x, _ in monomial):
        return None
    M = matrices.quadratic(terms, moving)
    if any(entry.op != "const" for row in M[:size] for entry in row[:size]):
        return None
    P = [[entry.data for entry in row[:size]] for row in M[:size]]
    try:  # With L - c = x' P x + 2 q' x + r, the centre is -P^-1 q, and L - c is r + q' centre there.
        centre: list[Expr] = [-g.total(zip(row, M[size], strict=False)) for row in matrices.inverse(P)]
        lowest = algebra.expanded(M[size][size] + g.total((1, q * at) for q, at in zip(M[size], centre, strict=False)))
        if lowest.op != "const" or lowest.data >= 0:
            return None
        setting = Setting(core, replace(task, starts=None), centre)  # Its facts then hold at every safe state in range.
        return Ellipsoid(setting, np.array([[float(p / -lowest.data) for p in row] for row in P]))
    except (InvalidCertificate, OverflowError):
        return None


def part_of(ellipsoid: Ellipsoid, low: np.ndarray, high: np.ndarray) -> tuple[Zonotope, Zonotope | None]:
    """The ellipsoid's states within a box, and the rows that the box cuts."""
    whole = ellipsoid.states
    part = whole._replace(low=np.maximum(low, whole.low), high=np.minimum(high, whole.high))
    cut = np.flatnonzero((part.low > whole.low) | (part.high < whole.high))
    return part, part.rows(cut) if len(cut) else None


def _is_empty(slabs: Zonotope) -> bool:
    """Whether no point is within the bounds: where one is, 0 <= -1 is false."""
    nearest = np.linalg.lstsq(slabs.generators, np.clip(slabs.centre, slabs.low, slabs.high) - slabs.centre)[0]
    if nearest @ nearest < 1:  # That looks like one, which saves the search below.
        return False
    zero = np.zeros(1)
    nothing = Zonotope(zero, np.zeros((1, slabs.generators.shape[1])), zero, zero, zero, slabs.round)
    return stays_below(nothing, np.zeros((1, 1)), -1.0, slabs)


def is_kept(ellipsoid: Ellipsoid, tube: Tube, substeps: int, part: Zonotope, slabs: Zonotope | None) -> bool:
    """Whether one sample is admissible from all of `part`, and ends in the ellipsoid. So it does if `part` is empty."""
    if (part.low > part.high).any():
        return True
    tube.begin(part)
    if tube.advance(1, substeps).fault == Fault.NONE and ellipsoid.holds(tube.now, slabs):
        return True
    return slabs is not None and _is_empty(slabs)


def image_jobs(core: Core, task: Task, level: Fraction | None, image: Image) -> Iterator[Job]:
    """If one sample is admissible from all of the certified region and ends in it, the action keeps.

    The region is the part of L <= level that is safe and in range. The tube sets out from all of L <= level, and tests
    that it ends safe and in range.
    """
    require(task.goal is None and task.decay is None and core.clock is None, "an image shows only that an action keeps")
    require(0 <= image.action < len(core.actions), "an image is about no action")
    if image.duals is not None:
        yield partial(require_polytope_kept, core, task, level, core.actions[image.action], image.duals)
        return
    require(core.time != "continuous", "under continuous feedback there is no sample to take the image of")
    ellipsoid = level_set(core, task, level)
    if ellipsoid is None or image.tree is None:
        raise InvalidCertificate("the level set is no ellipsoid.")
    whole, loop = ellipsoid.states, ellipsoid.setting.loop(image.action, wrap_all=True)
    low, high = image.tree.leaves(np.zeros(len(whole.centre), bool))
    require(
        ((image.tree.low <= whole.low) & (whole.high <= image.tree.high)).all(), "the boxes do not cover the region"
    )

    def confirm() -> None:
        tube = Tube(loop, GENERATORS_OF_AN_IMAGE)
        for part, slabs in map(partial(part_of, ellipsoid), low, high):
            require(is_kept(ellipsoid, tube, image.substeps, part, slabs), "the image may not be within the region")

    yield confirm
