"""Branch and bound with bounds that are passed backward, on one form of a pointwise obligation.

A case costs ten times what a box of `boxes.py` does. On networks, and in many variables, far fewer are needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof, Tree
from safeagent.certificate.cases import Cases, CaseTree
from safeagent.certificate.file import MAX_ENTRIES
from safeagent.check.pipeline import Pipeline
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.relaxation.circuit import Circuit, OutOfScale, circuit_for
from safeagent.compiling.lanes import LANES
from safeagent.model import graph as g
from safeagent.numeric.bisect import simplest_points
from safeagent.numeric.relaxation.branching import Decisions, cost, decide
from safeagent.numeric.relaxation.growing import GrowingTree
from safeagent.prove import schedule
from safeagent.prove.boxes import Boxes
from safeagent.prove.effort import Effort
from safeagent.prove.networks import twins_in
from safeagent.prove.verdict import Boxes as Region


def applies(ob: Obligation) -> bool:
    return len(ob.variables) <= schedule.MOST_VARIABLES_TO_RELAX and all(
        not v.integer and np.isfinite(v.box[1] - v.box[0]) for v in ob.variables
    )


def _decided(circuit: Circuit, scale: np.ndarray, cases: Cases) -> Decisions:
    """With only a few suspects, from the deepest cases that stay open."""
    found = decide(circuit, scale, cases)
    return found._replace(suspects=found.suspects[found.moves >= 0][: schedule.BOX_PROBES])


def _batch(waiting: int, under_way: int, each: int) -> int:
    """How many cases to send off now. While few wait, batches shrink so that several are still under way."""
    full = min(schedule.WORK_OF_A_BATCH // each + LANES, schedule.LARGEST_BATCH)
    least = min(2 * schedule.LONGEST_CHUNK // each + LANES, full)
    wanted = min(max(least, waiting // max(schedule.FEWEST_BATCHES - under_way, 1)), full)
    if under_way >= schedule.MOST_BATCHES or waiting < (full if under_way >= schedule.FEWEST_BATCHES else wanted):
        return 0 if under_way else waiting
    return wanted // LANES * LANES


class Relaxation:
    """It proves what `form` states, one conjunct after another."""

    def __init__(self, form: Boxes) -> None:
        self.form, self.spent, self.exhausted = form, 0, False
        self._shows, self._twins = g.conjuncts(form.ob.show), twins_in(form.ob)
        self._trees: list[CaseTree | Tree] = []
        self._circuit: Circuit | None = None
        self.growing = GrowingTree(*form.frontier.root)

    @property
    def proof(self) -> Proof | None:
        if len(self._trees) < len(self._shows):
            return None
        return replace(self.form.hints, method="relaxation", trees=tuple(self._trees), twins=self._twins)

    def advance(self, work: float, effort: Effort) -> Iterator[np.ndarray]:
        """Go on until `work` is spent in all, and yield any point that looks like a counterexample."""
        while len(self._trees) < len(self._shows) and not self.exhausted and self.spent < work:
            show = self._shows[len(self._trees)]
            if self._circuit is None and len(self._shows) > 1:
                # A conjunct may have no margin, as where a ReLU is zero. Only intervals can show that.
                boxes = Boxes(self.form.ob._replace(show=show), self.form.hints)
                yield from boxes.advance(schedule.FIRST_TURN_IN_THE_PLANE, effort)
                self.spent += boxes.spent
                if not len(boxes.frontier):
                    self._trees.append(boxes.frontier.tree())
                    continue
            try:
                circuit = self._circuit or circuit_for(self.form.ob, show, self._twins)
            except OutOfScale:
                self.exhausted = True
                return
            self._circuit = circuit
            yield from self._grow(circuit, work, effort)
            if self.growing.complete:
                self._trees.append(self.growing.tree())
                self._circuit, self.growing = None, GrowingTree(*self.form.frontier.root)

    def undecided(self) -> Region:
        """Boxes with the same hull as the open cases. While a later conjunct waits, that is the whole of the ranges."""
        names, waiting = tuple(v.name for v in self.form.ob.variables), len(self._shows) - len(self._trees) - 1
        left = [Cases.whole(*self.form.frontier.root)] * (waiting != 0) + self.growing.open_cases()
        low, high = np.array([(part.low.min(0), part.high.max(0)) for part in left]).swapaxes(0, 1)
        return Region(names, low, high, 1.0 if waiting else self.growing.share_left())

    def tight_points(self) -> np.ndarray:
        """The simplest point around which the search is deepest, where the claim may have no margin."""
        low, high, _ = self.growing.deepest()
        return simplest_points(low.min(axis=0, keepdims=True), high.max(axis=0, keepdims=True))

    def _grow(self, circuit: Circuit, work: float, effort: Effort) -> Iterator[np.ndarray]:
        """The batches depend on neither the executor nor the clock, and so nor does the tree."""
        growing, each, shown = self.growing, cost(circuit), self.spent
        with Pipeline[Decisions](effort.executor) as pipeline:
            while True:
                while (
                    self.spent < work and not self.exhausted and (size := _batch(growing.waiting, len(pipeline), each))
                ):
                    cases = growing.take(size)
                    effort.allowance.spend(price := max(len(cases.low), LANES) * each)
                    self.spent += price + schedule.WORK_OF_A_LEVEL
                    pipeline.add(partial(_decided, circuit, growing.scale, cases), price >= schedule.LONGEST_CHUNK)
                if not pipeline:
                    return
                moves, clips, suspects = pipeline.take()
                growing.settle(moves, clips)
                self.exhausted |= bool(growing.jammed) or self._too_large(circuit, effort)
                yield from self.form.failures_among(suspects)
                if self.spent > shown + schedule.WORK_BETWEEN_REPORTS:
                    shown = self.spent
                    effort.progress(1 - growing.share_left())

    def _too_large(self, circuit: Circuit, effort: Effort) -> bool:
        """For a certificate, or for the memory, which must hold the tree twice over as it is put together."""
        nodes = self.growing.nodes + sum(map(len, self._trees))
        size = nodes * (4 + circuit.inputs)
        return nodes * (1 + circuit.inputs) > MAX_ENTRIES or 4 * size > effort.memory or not budget.has_room(size)
