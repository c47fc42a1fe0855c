"""Points worth testing, by kind. A band that holds one state in ten thousand gets as many as any other branch."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from safeagent.certificate.proof import CellProof
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.numeric import sampling
from safeagent.numeric.compile import Compiled
from safeagent.numeric.sampling import nominal
from safeagent.numeric.simulator import GOAL
from safeagent.regions import Regions
from safeagent.shield.continuous import limits

Array = np.ndarray
Test = Callable[[Array], Array]

_UNIFORM, _EACH, _FEW, _EDGES = 1024, 64, 32, 16
_MOST_BRANCHES = 96
_MOST_NODES = 50_000
_RARE = 0.01  # A branch with less of the volume than this is rare.
_DIGITS = 16


@dataclass(frozen=True, eq=False)
class Pool:
    """Points, the simplest first. A point may be changed in any way after which it `belongs`."""

    points: Array
    belongs: Test
    spread: Array  # How far a point may be nudged along each axis.


def ways(predicate: g.Expr) -> Iterator[g.Expr]:
    """Conditions that each make `predicate` true by one alternative of an `or`, and by no other."""
    parts = predicate.args
    choices = [k for k, part in enumerate(parts) if predicate.op == "or" or part.op == "or"]
    if g.is_atom(predicate) or not choices:
        yield predicate
        return
    for k in choices:
        others = [g.negate(part) if predicate.op == "or" else part for part in (*parts[:k], *parts[k + 1 :])]
        yield from (g.all_of(way, *others) for way in ways(parts[k]))


def branches(roots: Sequence[g.Expr]) -> Iterator[g.Expr]:
    """A condition for each way through each choice in `roots`, the outermost choices first."""
    queue, seen = deque((root, g.TRUE) for root in roots), set[tuple[g.Expr, g.Expr]]()
    while queue and len(seen) < _MOST_NODES:
        node, reached = entry = queue.popleft()
        if node.constant or entry in seen:
            continue
        seen.add(entry)
        contexts = [reached] * len(node.args)
        if node.op in ("ite", "min", "max", "abs"):
            test = node.args[0] if node.op == "ite" else g.le(*node.args)
            sides = test, g.negate(test)
            yield from (g.all_of(reached, way) for side in sides for way in ways(side))
            if node.op == "ite":
                contexts[1:] = [g.all_of(reached, side) for side in sides]
        queue.extend(zip(node.args, contexts, strict=True))


def _pinned(condition: g.Expr) -> dict[g.Expr, g.Expr]:
    """The variables that `condition` sets equal to a constant. No random point would."""
    parts, found = g.conjuncts(condition), {}
    for gap in (part.args[0] for part in parts if part.op == "le" and g.le(-part.args[0]) in parts):
        weights, variables = g.terms(gap)[1], g.variables(gap)
        if len(variables) == 1 and g.is_affine(gap):
            found[variables[0]] = g.const(exact.nearest(variables[0] - gap / weights[variables[0]]))
    return found


class Pools:
    """The points of `variables` that satisfy `domain`, and `accept` if that is given.

    `expressions` have the branches to visit, and `sets` further boundaries.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        domain: g.Expr = g.TRUE,
        expressions: Sequence[g.Expr] = (),
        sets: Sequence[g.Expr] = (),
        accept: Test | None = None,
    ) -> None:
        self.variables, self.names, self._domain, self._accept = variables, [v.name for v in variables], domain, accept
        self._symbols = [v.symbol for v in variables]
        self._whole = np.array([v.integer for v in variables], bool)
        self._low, self._high = np.where(self._whole, np.array([v.box for v in variables]).T, limits((*variables,))[:2])
        self._low, self._high = np.minimum(self._low, self._high), np.maximum(self._low, self._high)
        self._simplest = np.clip(0.0, self._low, self._high)
        found = itertools.chain(branches(expressions), *(ways(side) for s in sets for side in (s, g.negate(s))))
        conditions = dict.fromkeys(itertools.islice(found, 4 * _MOST_BRANCHES))
        self._conditions = [each for each in conditions if not each.constant][:_MOST_BRANCHES]
        self._truths = Compiled([domain, *self._conditions], self._symbols)

    def belongs(self, points: Array, column: int = 0) -> Array:
        truths = self._truths(points) > 0
        inside = truths[:, 0] & truths[:, column] & ((self._low <= points) & (points <= self._high)).all(1)
        return inside if self._accept is None else inside & self._accept(points)

    def pool(self, points: Array, column: int = 0, nudged: bool = False) -> list[Pool]:
        """A pool of those `points` that belong, in a list that is empty if none does."""
        points = np.clip(np.where(self._whole, np.round(points), points), self._low, self._high)
        points = np.unique(points[self.belongs(points, column)], axis=0)
        if not len(points):
            return []
        spread = np.ptp(points, axis=0)
        order = np.argsort((np.abs(points - self._simplest) / (spread + (spread == 0))).sum(1), kind="stable")
        return [Pool(points[order], partial(self.belongs, column=column), spread * nudged / 16)]

    def _sample(self, condition: g.Expr, count: int) -> Array:
        pins = _pinned(condition)
        points = sampling.sample(self.variables, g.substitute([g.all_of(self._domain, condition)], pins)[0], count)
        for symbol, value in pins.items():
            points[:, self._symbols.index(symbol)] = float(value.data)
        return points

    @cached_property
    def uniform(self) -> list[Pool]:
        points = self._sample(g.TRUE, _UNIFORM)
        if self._accept is not None and self._accept(points).sum() < len(points) / 2:
            points = self._sample(g.TRUE, 8 * _UNIFORM)
        return self.pool(points, nudged=True)

    @cached_property
    def landmarks(self) -> list[Pool]:
        """Points with some coordinates at zero, or at the middle or an end of their range."""
        rng, points = np.random.default_rng(0), self._uniform_points[:_UNIFORM]
        marks = np.array([self._simplest, [nominal(v) for v in self.variables], self._low, self._high])
        marked = np.take_along_axis(marks, rng.integers(0, 4, points.shape), 0)
        return self.pool(np.where((rng.random(points.shape) < 0.6) & np.isfinite(marked), marked, points))

    @property
    def _uniform_points(self) -> Array:
        points = self.uniform[0].points if self.uniform else np.empty((0, len(self.variables)))
        return np.random.default_rng(0).permutation(points)

    @cached_property
    def _branches(self) -> dict[int, Pool]:
        columns = enumerate(self._conditions, 1)
        return {k: pool for k, each in columns for pool in self.pool(self._sample(each, _EACH), k, nudged=True)}

    @cached_property
    def _shares(self) -> Array:
        return self._truths(self._uniform_points).sum(0) / max(len(self._uniform_points), 1)

    @property
    def rare(self) -> list[Pool]:
        return [pool for column, pool in self._branches.items() if self._shares[column] < _RARE]

    @property
    def common(self) -> list[Pool]:
        return [pool for column, pool in self._branches.items() if self._shares[column] >= _RARE]

    @cached_property
    def edges(self) -> list[Pool]:
        """For each branch and for the domain: points on both sides of its boundary, from one double away upward."""
        rng, groups = np.random.default_rng(0), {0: self.uniform[0], **self._branches} if self.uniform else {}
        if not groups:
            return []
        columns = np.repeat(list(groups), _EDGES)
        inner = np.vstack([rng.choice(pool.points, _EDGES) for pool in groups.values()])
        anywhere = sampling.sample(self.variables, g.TRUE, len(inner))
        outer = np.where(rng.random(inner.shape) < 0.7, anywhere, inner)

        def inside(points: Array) -> Array:
            return np.where(
                columns > 0, self._truths(points)[np.arange(len(points)), columns] > 0, self.belongs(points)
            )

        crossing, span = ~inside(outer), outer - inner
        for _ in range(64):
            middle = np.where(self._whole, np.floor(inner / 2 + outer / 2), inner / 2 + outer / 2)
            within = inside(middle)[:, None]
            inner, outer = np.where(within, middle, inner), np.where(within, outer, middle)
        away = span * 10 ** rng.uniform(-9, -2, (len(span), 1))
        near = np.stack([inner, outer, inner - away, outer + away], 1)
        return [p for k in groups for p in self.pool(near[crossing & (columns == k)].reshape(-1, len(self.variables)))]

    def changed(self, pool: Pool, point: Array, nudge: int, digits: Sequence[int]) -> Array:
        """`point`, moved at random unless `nudge` is 0, and then rounded as far as `digits` and the pool permit.

        No digits stand for zero, or for the end of the range that is nearest to it.
        """
        point = point.copy()
        if nudge:
            moved = point + pool.spread * np.random.default_rng(nudge).uniform(-1, 1, len(point))
            moved = np.where(self._whole, np.round(moved), moved)
            point = moved if pool.belongs(moved[None])[0] else point
        for j, least in enumerate(digits):
            if least < _DIGITS:
                rounded = [self._simplest[j], *(float(f"{point[j]:.{n}g}") for n in range(1, _DIGITS))][least:]
                trials = np.tile(point, (len(rounded), 1))
                trials[:, j] = rounded
                point = next(iter(trials[pool.belongs(trials)]), point)
        return point


def of_states(
    regions: Regions,
    certified: bool = False,
    action: int | None = None,
    domain: g.Expr = g.TRUE,
    accept: Test | None = None,
) -> Pools:
    """Pools of states in range, or of certified ones outside the goal, for the guards of one action or of all."""
    core, task = regions.core, regions.task
    actions = core.actions if action is None else [core.actions[action]]
    expressions = [*(u for each in actions for u in each.law), *core.dynamics, *core.reset]
    sets = [*(each.when for each in actions), task.goal or g.FALSE, task.safe, regions.predicate]
    sets += [given for claim in core.claims for given in claim.given]
    if certified:
        domain = g.all_of(domain, regions.predicate, g.negate(task.goal or g.FALSE))
        accept = regions.certified
    return Pools(core.states, regions.nominal([domain])[0], regions.nominal(expressions), regions.nominal(sets), accept)


def tightest(regions: Regions, pools: Pools) -> list[Pool]:
    """The middles of the certificate's smallest cells, and the states from which its best action does least."""
    if not isinstance(regions.proof, CellProof) or not pools.uniform:
        return []
    cells = regions.proof.cells
    low, high = cells.tree.leaves(None if cells.axes is not None else np.array([x.integer for x in pools.variables]))
    with np.errstate(all="ignore"):
        order = np.argsort(np.log(high - low + 1e-300).sum(1), kind="stable")
        middles = (low / 2 + high / 2)[order]
    middles = middles[np.isfinite(middles).all(1)]
    middles = middles if cells.axes is None else np.linalg.solve(cells.axes, middles.T).T
    middles = middles[pools.belongs(middles)]
    points = np.vstack([middles[:_UNIFORM], *(pool.points for pool in (*pools.uniform, *pools.edges))])
    worst = points[np.lexsort([-regions.height(points), _margin(regions, regions.proof, points)])]
    chosen = [*pools.pool(worst[:_FEW]), *pools.pool(middles[: min(_EACH, len(middles) // 10)])]
    return [Pool(pool.points, partial(_close_to, pool), pool.spread) for pool in chosen]


def _margin(regions: Regions, proof: CellProof, points: Array) -> Array:
    """In simulation, the best that a proved action does: its drop in L or, with no goal, how low it ends."""
    before = 0.0 if regions.task.goal is None else regions.height(points)
    best, proved = np.full(len(points), -np.inf), proof.descends[regions.cell_of(points)]
    for index in range(len(regions.core.actions)):
        ends, _, _, flags = regions.simulator.run(points, index)
        gain = np.where(flags & GOAL, np.inf, before - regions.height(ends))
        best = np.fmax(best, np.where(proved[:, index], gain, -np.inf))
    return best


def _close_to(pool: Pool, points: Array) -> Array:
    """Rounding may not take a tight point far from all the others."""
    gaps = np.abs(points[:, None] - pool.points)
    return pool.belongs(points) & (gaps <= np.abs(pool.points) / 100).all(2).any(1)
