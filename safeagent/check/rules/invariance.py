"""Promises without end, in many states: an ellipsoid that returns into itself, after one sample or after many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import InvalidCertificate, Tree
from safeagent.certificate.tube import Image, Returning
from safeagent.check.jobs import Job, require
from safeagent.check.rules import horizon
from safeagent.check.rules.horizon import carried, in_batches, require_admissible
from safeagent.check.rules.horizon_setting import MOST_SAMPLES, Leaf, Setting, is_fixed
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.rules.invariance_polytope import require_polytope_kept
from safeagent.check.rules.invariance_squares import image_of, is_inside
from safeagent.check.rules.obligations import level_of, starts_of
from safeagent.check.steps import matrices
from safeagent.check.tube.loop import Loop, at_stride
from safeagent.check.tube.quadratic import stays_below
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.graph import Expr

GENERATORS_OF_AN_IMAGE = 24


class Stays(NamedTuple):
    """What is asked of the tubes from the starts, and of that from the ellipsoid. Neither ends at a goal."""

    leading: Setting
    kept: Setting

    @property
    def goal_reads_seams(self) -> bool:
        """If so, no angle may run on past its seam on the way to the goal."""
        goal = self.kept.task.safe
        return goal is not self.leading.task.safe and self.kept.core.seen([goal]) != [goal]

    def leading_loop(self, action: int) -> Loop:
        return self.leading.loop(action, self.goal_reads_seams)


def settings_for(core: Core, centre: Sequence[Expr] | None, stride: int = 1) -> Stays:
    """Where the promise goes on in a goal, the ellipsoid's tube must lie in that."""
    core, last = at_stride(core, stride), core.tasks[-1]
    leading = replace(core.tasks[0], goal=None, starts=starts_of(core, core.tasks[0]))
    kept = replace(leading, safe=g.all_of(last.safe, last.where))
    return Stays(Setting(core, leading, centre), Setting(core, kept, centre))


def returning_jobs(core: Core, proof: Returning) -> Iterator[Job]:
    """If admissible tubes lead each start into a set, and that set into itself, every run is admissible.

    If the set's tube lies in the goal, a run that has entered the set stays in the goal.

    The states that never change are the same at each return, so what the starts say of them still holds. They are in
    their ranges, since each start is. The model must not read the time, which does not return.
    """
    horizon.require_policy(core, proof.action)
    require(not core.promise.ends_at_goal, "a set that returns does not prove `reaches`")
    require(core.clock is None and proof.level is None, "a set that returns has no clock and no level")
    require(1 <= proof.samples <= MOST_SAMPLES, "the set must return after at least one sample")
    leading, kept = stays = settings_for(core, proof.centre, proof.stride)
    ellipsoid, leaves = Ellipsoid(kept, proof.matrix), leading.leaves(proof.starts)
    if core.promise.has_goal:
        require(core.within is None, "a set that returns says nothing of a deadline")
        horizon.require_bound(core, proof, proof.stride * max((leaf.samples for leaf in leaves), default=0))
    else:
        horizon.require_no_bound(proof)

    def confirm(loop: Loop, states_in: Callable[[np.ndarray, np.ndarray], Zonotope], batch: Sequence[Leaf]) -> None:
        tube = Tube(loop, proof.generators)
        for leaf in batch:
            require_admissible(carried(tube, states_in(leaf.low, leaf.high), leaf.samples, leaf.substeps))
            require(ellipsoid.holds(tube.now), "a tube does not end in the ellipsoid")

    least, most = ellipsoid.ranges
    tree = proof.constants or Tree.whole(least, most)
    boxes = zip(*tree.leaves(np.zeros(len(least), bool)), strict=True)
    require(((tree.low <= least) & (most <= tree.high)).all(), "the boxes do not cover the constants")
    loop = kept.loop(proof.action)
    for batch in in_batches([Leaf(low, high, proof.samples, proof.substeps) for low, high in boxes]):
        yield partial(confirm, loop, ellipsoid.states_for, batch)
    loop = stays.leading_loop(proof.action) if core.promise.has_goal else loop
    for batch in in_batches(leaves):
        yield partial(confirm, loop, lambda low, high: leading.states_in(Zonotope.box(low, high)), batch)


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
    least, most = ellipsoid.ranges
    uncut = ((low <= least) & (most <= high))[least < most].all()
    whole = ellipsoid.states if uncut else ellipsoid.states_for(low, high)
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


def is_kept(ellipsoid: Ellipsoid | None, tube: Tube, substeps: int, part: Zonotope, slabs: Zonotope | None) -> bool:
    """Whether one sample is admissible from all of `part`, and ends in the ellipsoid if there is one.

    So it does if `part` is empty.
    """
    if (part.low > part.high).any():
        return True
    tube.begin(part)
    if tube.advance(1, substeps).fault == Fault.NONE and (ellipsoid is None or ellipsoid.holds(tube.now, slabs)):
        return True
    return slabs is not None and _is_empty(slabs)


def with_held_disturbances(core: Core) -> Core:
    """Over one step of a map, each disturbance is an unknown constant, whose range may then be cut."""
    require(core.time == "step", "within a sample of a flow, a disturbance may vary")
    return replace(core, disturbances=tuple(replace(w, constant=True) for w in core.disturbances))


def euler_map(core: Core, task: Task, length: Fraction | None) -> Core:
    """Under continuous feedback: the map from x to x + length f(x), which is offered only at safe states in range.

    If it takes a neighbourhood of an ellipsoid into that ellipsoid, then just outside it the field points strictly
    inward. So no solution, of Filippov's either, can leave it, and each is safe.
    """
    plain = core.reset == core.symbols and core.reset_defined is g.TRUE
    plain &= not any(x.saturate or x.periodic or x.integer for x in core.states)
    require(plain, "under continuous feedback, an image covers no reset, limit, angle or whole number")
    require(length is not None and length > 0, "under continuous feedback, an image needs the length of its step")
    moved = tuple(x + g.const(length or 0) * rate for x, rate in zip(core.symbols, core.dynamics, strict=True))
    actions = tuple(replace(a, when=g.all_of(a.when, task.safe, core.in_range)) for a in core.actions)
    return replace(core, time="step", dynamics=moved, actions=actions, period=Fraction(1), samples=1)


def image_jobs(core: Core, task: Task, level: Fraction | None, image: Image) -> Iterator[Job]:
    """If one sample is admissible from all of the certified region and ends in it, the action keeps.

    The region is the part of L <= level that is safe and in range. The tube sets out from all of L <= level, and tests
    that it ends safe and in range. That it ends in the ellipsoid is shown by the tube too, or else by squares.
    """
    require(task.goal is None and task.decay is None and core.clock is None, "an image shows only that an action keeps")
    require(0 <= image.action < len(core.actions), "an image is about no action")
    if image.duals is not None:
        yield partial(require_polytope_kept, core, task, level, core.actions[image.action], image.duals)
        return
    if core.time == "continuous":
        core = euler_map(core, task, image.euler)
    ellipsoid = level_set(with_held_disturbances(core) if image.held else core, task, level)
    if ellipsoid is None or image.tree is None:
        raise InvalidCertificate("the level set is no ellipsoid.")
    whole, loop = ellipsoid.states, ellipsoid.setting.loop(image.action, wrap_all=True)
    low, high = image.tree.leaves(np.zeros(len(whole.centre), bool))
    require(
        ((image.tree.low <= whole.low) & (whole.high <= image.tree.high)).all(), "the boxes do not cover the region"
    )

    def confirm() -> None:
        tube, target = Tube(loop, GENERATORS_OF_AN_IMAGE), None if image.squares else ellipsoid
        for part, slabs in map(partial(part_of, ellipsoid), low, high):
            require(is_kept(target, tube, image.substeps, part, slabs), "the image may not be within the region")
        if squares := image.squares:
            inside = is_inside(image_of(ellipsoid, loop, squares.substeps), squares)
            require(inside, "the squares do not show that the image is within the region")

    yield confirm
