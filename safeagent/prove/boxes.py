"""Branch and bound on one form of a pointwise obligation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from safeagent.certificate import Proof
from safeagent.check.obligations import Obligation
from safeagent.model import graph as g
from safeagent.numeric.bisect import simplest_points
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.numeric.tape import cost
from safeagent.prove.effort import Effort
from safeagent.prove.frontier import Frontier

_LEVEL = 60_000  # The work of one level, apart from its boxes.
_PROBES = 64


def _judge(tape: Tape, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which boxes are open, which lie wholly within the givens, and the blame of each axis."""
    bounds = enclose(tape, low, high, blame=True)
    return bounds.low[1] == 0, bounds.low[0].any(), bounds.blame


class Boxes:
    """`ob` is the obligation after the steps that `hints` records."""

    def __init__(self, ob: Obligation, hints: Proof, lean: float = 0.0) -> None:
        self.ob, self.hints, self.frontier = ob, hints, Frontier(ob.variables, lean)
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
            parts = effort.map_boxes(partial(_judge, self.tape), frontier.low, frontier.high, self.cost)
            open_, inside, blame = (
                parts[0] if len(parts) == 1 else (np.hstack(column) for column in zip(*parts, strict=True))
            )
            self.spent += len(frontier) * self.cost + _LEVEL
            self.inhabited |= bool(inside.any())
            frontier.split(open_, blame)
            self.exhausted = frontier.jammed or frontier.bytes_needed() > effort.memory / 4
            if len(frontier) and (frontier.depth % 4 == 0 or self.exhausted):
                yield from self._probe()
            if len(frontier) * self.cost > 10**7:
                effort.progress(1 - frontier.share_left())

    def sample(self, count: int) -> np.ndarray:
        return self.frontier.middles(slice(None, None, max(1, len(self.frontier) // count) | 1))

    def _probe(self) -> Iterator[np.ndarray]:
        points = self.sample(_PROBES)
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
        """Points that only exact arithmetic can judge."""
        return self.original(self.tight_points())
