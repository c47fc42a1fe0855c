"""Branch and bound on one form of a pointwise obligation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof
from safeagent.check.rules.obligations import Obligation
from safeagent.model import graph as g
from safeagent.numeric.bisect import bisect, simplest_points
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.numeric.frontier import Frontier
from safeagent.numeric.tape import cost
from safeagent.prove import schedule
from safeagent.prove.effort import Effort


def _bound(tape: Tape, manner: tuple[Any, ...], low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """Whether some box lies wholly within the givens, and then the halves of the boxes that are open."""
    bounds = enclose(tape, low, high, blame=True)
    halves = bisect(low, high, bounds.low[1] == 0, np.ascontiguousarray(bounds.blame), *manner)
    return bounds.low[0].any(keepdims=True), *halves


class Boxes:
    """`ob` is the obligation after the steps that `hints` records."""

    def __init__(self, ob: Obligation, hints: Proof, lean: float = 0.0) -> None:
        self.ob, self.hints, self.frontier = ob, hints, Frontier(ob.variables, lean, schedule.WIDEST_LEVEL)
        self.tape = record([g.all_of(*ob.given), ob.statement], [v.symbol for v in ob.variables], given=ob.constraints)
        self.cost, self.spent = cost(self.tape), 0
        self.inhabited = False  # Some point is known to satisfy the givens.
        self.exhausted = False

    @property
    def proof(self) -> Proof | None:
        return None if len(self.frontier) else replace(self.hints, tree=self.frontier.tree())

    def original(self, points: np.ndarray) -> np.ndarray:
        """Points of this form, in the obligation's own variables."""
        return points if self.hints.axes is None else np.linalg.solve(self.hints.axes, points.T).T

    def advance(self, work: float, effort: Effort) -> Iterator[np.ndarray]:
        """Go on until `work` is spent in all, and yield any point that looks like a counterexample."""
        frontier = self.frontier
        while len(frontier) and not self.exhausted and self.spent + len(frontier) * self.cost <= work:
            bound = partial(_bound, self.tape, frontier.manner)
            parts = effort.map_boxes(bound, frontier.low, frontier.high, self.cost)
            inside, *halves = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            self.spent += (
                len(frontier) * self.cost
                + schedule.WORK_OF_A_LEVEL
                + schedule.WORK_OF_A_CUT * max(0, len(frontier) - schedule.WIDEST_LEVEL // 4)
            )
            self.inhabited |= bool(inside.any())
            frontier.accept(*halves)
            # The checker holds the corners of every leaf, which is far more than the tree takes here.
            too_large = frontier.nodes * 8 * (len(frontier.variables) + 1) > effort.memory
            self.exhausted = frontier.jammed or too_large or not budget.has_room(frontier.bytes_for_level())
            if len(frontier) and (frontier.depth % 4 == 0 or self.exhausted):
                yield from self.failures_among(self.sample(schedule.BOX_PROBES))
            if len(frontier) * self.cost > 10**6 and self.spent > 10**7:
                effort.progress(1 - frontier.share_left())

    def sample(self, count: int) -> np.ndarray:
        return self.frontier.middles(*self.frontier.open_boxes(count))

    def failures_among(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """One or two of these points of the form at which it fails, in the obligation's own variables."""
        bounds = enclose(self.tape, points, points)
        self.inhabited |= bool(bounds.low[0].any())
        yield from self.original(points[bounds.high[1] == 0][:2])

    def tight_points(self) -> np.ndarray:
        """Simple points of open boxes that rounding cannot clear, those nearest the origin first."""
        step = max(1, len(self.frontier) // 256) | 1
        low, high = self.frontier.low, self.frontier.high
        nearest = np.argsort(np.maximum(np.maximum(low, -high), 0).max(1, initial=0))[: int(step > 1)]
        rows = np.concatenate([nearest, np.arange(0, len(low), step)]).astype(int)
        points = simplest_points(low[rows], high[rows])
        points = points[enclose(self.tape, points, points).low[1] == 0]
        return np.array(sorted(set(map(tuple, points.tolist())), key=lambda p: (sum(map(abs, p)), p))[:6]).reshape(
            -1, low.shape[1]
        )

    def suspects(self) -> np.ndarray:
        """Points that only exact arithmetic can decide."""
        return self.original(self.tight_points())
