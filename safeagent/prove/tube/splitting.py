"""Cut a start into boxes until the tube from each succeeds, always along the side that helps most."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from safeagent import budget
from safeagent.certificate import Tree
from safeagent.certificate.tube import NO_START, Pieces
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Zonotope
from safeagent.model.core import Start
from safeagent.prove.tube import schedule
from safeagent.prove.tube.trials import Runner, Trial, relative

_MOST_AXES = 127  # A tree names an axis in one signed byte.
FINER_STEPS = -1  # In place of an axis.


@dataclass(eq=False)
class Box:
    """A node of a tree that is being grown."""

    low: np.ndarray
    high: np.ndarray
    substeps: int = 1
    samples: int | None = None  # Of its tube, once that has succeeded.
    axis: int = -1
    children: list[Box] = field(default_factory=list)

    @property
    def middle(self) -> np.ndarray:
        return Zonotope.box(self.low, self.high).centre

    @property
    def open_axes(self) -> list[int]:
        middle = self.middle
        return np.flatnonzero(
            ((self.low < middle) & (middle < self.high) & (self.high - self.low < np.inf))[:_MOST_AXES]
        ).tolist()

    def halves(self, axis: int, integer: bool = False) -> list[Box]:
        first, second = (Box(self.low.copy(), self.high.copy(), self.substeps) for _ in range(2))
        cut = np.floor(self.middle[axis]) if integer else self.middle[axis]
        first.high[axis], second.low[axis] = cut, cut + integer
        return [first, second]

    def cut(self, axis: int, integer: bool = False) -> list[Box]:
        self.axis, self.children = axis, self.halves(axis, integer)
        return self.children

    def tree(self) -> tuple[Tree, list[Box]]:
        """The tree below this box, and its leaves in their order."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        cuts = np.array([node.children[0].high[node.axis] for node in nodes if node.children], float)
        axes = np.array([node.axis for node in nodes], np.int8)
        return Tree(self.low, self.high, axes, cuts), [node for node in nodes if not node.children]


def pieces_below(box: Box) -> Pieces:
    tree, leaves = box.tree()
    samples, substeps = np.array([(leaf.samples, leaf.substeps) for leaf in leaves], np.int32).T
    return Pieces(tree, samples.copy(), substeps.copy())


@dataclass(eq=False)
class Stuck(Exception):
    """No cut helps the tube from `box`, or the work ran out."""

    box: Box
    trial: Trial
    at_a_point: bool  # The tube fails even from the box's middle alone.


class Splitter:
    """Boxes are taken depth by depth, since those of one depth are alike: what helps one is tried on the others."""

    def __init__(
        self, setting: Setting, start: Start, runner: Runner, attempt: Callable[[Zonotope, int], Trial]
    ) -> None:
        self.setting, self.runner, self.attempt = setting, runner, attempt
        self.root = Box(*setting.box_to_cut(start))
        self.open = [self.root]
        self.depth, self.share = 0, 0.0  # The share is of the root, and is done.
        self._condition, self._probing = setting.condition_of(start), 0.0
        self.last: tuple[Box, Trial] | None = None
        self.before_probing: Callable[[], None] | None = None  # Called once, if the root fails.

    def states(self, low: np.ndarray, high: np.ndarray) -> Zonotope:
        return self.setting.states_in(Zonotope.box(low, high))

    def pieces(self) -> Pieces:
        return pieces_below(self.root)

    def deepen(self) -> None:
        """Try the open boxes, and cut those that fail. Raises Stuck."""
        following: list[Box] = []
        failed, axis, substeps, proved = 0, None, 1, False
        # In a scattered order, so that the first few speak for all.
        for index in np.random.default_rng(self.depth).permutation(len(self.open)):
            budget.consult()
            self.runner.count_call()
            box = self.open[index]
            box.substeps = max(box.substeps, substeps)
            if self._condition.on(Zonotope.box(box.low, box.high)).high[0] == 0:
                box.samples, self.share = NO_START, self.share + 0.5**self.depth
                continue
            if proved or failed < schedule.HOPELESS_AFTER or axis not in box.open_axes:
                axis, substeps = self._settle(box, axis), box.substeps
            if box.samples is None and axis is not None:
                following, failed = following + box.cut(axis, self.setting.given[axis].integer), failed + 1
            else:
                proved, self.share = True, self.share + 0.5**self.depth
        self.open, self.depth = following, self.depth + 1

    def _settle(self, box: Box, usual: int | None) -> int | None:
        """Prove `box`, with more steps if those help most, or else return the axis to cut."""
        while not (trial := self.attempt(self.states(box.low, box.high), box.substeps)).succeeded:
            is_first, self.last = self.last is None, (box, trial)
            if is_first and self.before_probing:
                self.before_probing()
            if trial.outcome.certain or (is_first and len(box.open_axes) > schedule.FEW_AXES):
                self._require_middle(box)
            if self.depth >= schedule.DEEPEST or self.runner.exhausted:
                raise Stuck(box, trial, False)
            if usual in box.open_axes and self._probing > schedule.PROBING_SHARE * self.runner.work:
                return usual
            before = self.runner.work
            choice = self.best_move(box, trial)
            if choice != FINER_STEPS and self.depth:
                self._require_middle(box)
            self._probing += self.runner.work - before
            if choice != FINER_STEPS:
                return choice
            box.substeps *= 2
        box.samples = trial.outcome.samples
        return usual

    def best_move(self, box: Box, trial: Trial) -> int:
        """The cut, or the doubling of the steps, that leaves the narrowest set where the tube failed."""
        runner, samples = self.runner, max(1, trial.outcome.samples - (trial.outcome.fault != Fault.NONE))
        finer = runner.tube.loop.flows and box.substeps < schedule.MOST_SUBSTEPS
        if finer and trial.outcome.fault == Fault.BETWEEN and box.substeps < 2 ** (1 + self.depth // 2):
            return FINER_STEPS  # The widths at the samples do not show how wide the tube is between them.

        def widths(part: Box) -> np.ndarray:
            return runner.widths(self.states(part.low, part.high), samples, part.substeps)

        def score(*parts: Box) -> float:
            return relative(np.mean([widths(part) for part in parts], axis=0)[rows], before[rows])

        before, axes = widths(box), box.open_axes
        rows = self._widest(before) if len(axes) > schedule.FEW_AXES else np.arange(len(before))
        scores = {FINER_STEPS: score(Box(box.low, box.high, 2 * box.substeps))} if finer else {}
        while len(box.open_axes) > schedule.FEW_AXES and len(axes) > schedule.SHORTLIST:
            axes = min(axes[: len(axes) // 2], axes[len(axes) // 2 :], key=lambda some: score(self._pinned(box, some)))
        scores |= {axis: score(*box.halves(axis, self.setting.given[axis].integer)) for axis in axes}
        if not scores:
            raise Stuck(box, trial, True)
        best = min(scores, key=scores.__getitem__)
        if scores[best] > schedule.SETTLED and box.open_axes and not (best == FINER_STEPS and np.isinf(before).any()):
            self._require_middle(box)
            sides = (box.high - box.low)[box.open_axes] / (self.root.high - self.root.low)[box.open_axes]
            return box.open_axes[int(np.argmax(sides))]  # Nothing stands out, so the side that was cut least.
        return best

    def _widest(self, widths: np.ndarray) -> np.ndarray:
        """The coordinates that fill most of their ranges. In a mean over very many, no one cut would show."""
        ranges = np.array([v.box[1] - v.box[0] for v in self.setting.given])
        ranges = np.where((ranges > 0) & (ranges < np.inf), ranges, 1.0)
        changing = np.isin(np.arange(len(widths)), self.setting.changing)
        return np.argsort(np.where(changing, -widths / ranges, 0.0))[: schedule.SHORTLIST]

    def _pinned(self, box: Box, axes: list[int] | slice) -> Box:
        """`box`, with those sides shrunk to their middles."""
        low, high, whole = box.low.copy(), box.high.copy(), [v.integer for v in self.setting.given]
        low[axes] = high[axes] = np.where(whole, np.floor(box.middle), box.middle)[axes]
        return Box(low, high, box.substeps)

    def _require_middle(self, box: Box) -> None:
        """If the tube fails from the middle of a box, and that is a start, no cutting will do."""
        middle = self._pinned(box, slice(None)).low
        if self._condition.on(Zonotope.box(middle, middle)).low[0] == 1:
            factors = (1, 8, 64) if len(box.open_axes) <= schedule.FEW_AXES else (1, 8)
            for substeps in sorted({min(k * box.substeps, schedule.MOST_SUBSTEPS) for k in factors}):
                trial = self.attempt(self.states(middle, middle), substeps)
                if trial.succeeded:
                    return
                if trial.outcome.certain or not self.runner.tube.loop.flows:
                    break
            raise Stuck(Box(middle, middle, substeps), trial, True)
