"""Tubes from as much of the starts as they can serve, largest boxes first."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate
from safeagent.certificate.tube import Pieces
from safeagent.check.rules.horizon import require_an_end, require_policy
from safeagent.check.rules.horizon_policy import numbers_of_policies
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.steps.volumes import Blocks
from safeagent.check.tube.tube import Zonotope
from safeagent.prove.share import schedule as sharing
from safeagent.prove.share.narrowing import worth_naming
from safeagent.prove.share.search import Question
from safeagent.prove.tube import horizon, schedule
from safeagent.prove.tube.splitting import FINER_STEPS, Box, Splitter, Stuck, pieces_below
from safeagent.prove.verdict import Verdict


class _Open(NamedTuple):
    """A box of states that has not been tried. They sort by their worth: the volume, less for each failing middle."""

    lack_of_worth: float
    number: int
    entry: int  # Of the task's starts.
    box: Box
    volume: float
    depth: int
    constants: tuple[int, ...]  # The axes of unknown constants along which it is cut when it is tried.


class PartialCover:
    """A box counts only with all values of the unknown constants. So those are cut last, below the leaves."""

    def __init__(self, question: Question, splitters: dict[int, Splitter]) -> None:
        self._question, self._splitters, self._space = question, splitters, question.narrowing.space
        self._numbers, self._open = itertools.count(), list[_Open]()
        self._conditions = {k: each.setting.condition_of(self._space.starts[k]) for k, each in splitters.items()}
        self._rng = np.random.default_rng(0)
        self._usual: dict[int, int] = {}  # The axis that was best at each depth.
        self._probing = self.proved = self._worth = self._excluded = 0.0
        volumes = {k: float(root.volumes(self._space.scale)[0]) for k, root in question.narrowing.roots.items()}
        for k, splitter in splitters.items():
            volume = volumes[k] / sum(volumes.values())
            self._add(_Open(-volume, 0, k, splitter.root, volume, 0, ()))

    def _add(self, entry: _Open) -> None:
        self._worth -= entry.lack_of_worth
        heapq.heappush(self._open, entry._replace(number=next(self._numbers)))

    def grow(self) -> None:
        """Until the share is enough, there is little left to gain, or it takes too many boxes to name."""
        for tried in itertools.count(1):
            enough = self.proved > (self._question.enough + sharing.LEAST_SHARE) * (1 - self._excluded)
            if enough or not self._open or self._worth < max(sharing.LEAST_SHARE, sharing.CLOSE_ENOUGH * self.proved):
                return
            if tried % sharing.MOST_BOXES == 0 and len(self._whole_boxes()) > sharing.MOST_BOXES:
                return
            budget.consult()
            self._worth += self._open[0].lack_of_worth
            self._try(heapq.heappop(self._open))
            self._question.effort.progress(min(1.0, self.proved))

    def _try(self, at: _Open) -> None:
        splitter, box = self._splitters[at.entry], at.box
        truth = self._conditions[at.entry].on(Zonotope.box(box.low, box.high))
        if truth.high[0] == 0:
            self._excluded += at.volume
        elif truth.low[0] == 0:
            self._halve(at, None, -at.lack_of_worth)
        elif not self._succeeds_at(splitter, box, box.middle):
            self._halve(at, None, -at.lack_of_worth * sharing.DOUBT_OF_A_FAILING_MIDDLE)
        else:
            with suppress(Stuck):
                self._prove_or_halve(splitter, at)

    def _succeeds_at(self, splitter: Splitter, box: Box, point: np.ndarray) -> bool:
        point = np.where([v.integer for v in splitter.setting.given], np.floor(point), point)
        return splitter.attempt(splitter.states(point, point), max(box.substeps, horizon.STEPS_OF_A_RUN)).succeeded

    def _has_a_failing_corner(self, splitter: Splitter, box: Box) -> bool:
        """Of two opposite ones. If so, no narrower tube will help, but only a smaller box."""
        side = self._rng.random(len(box.low)) < 0.5
        return not all(self._succeeds_at(splitter, box, np.where(s, box.low, box.high)) for s in (side, ~side))

    def _prove_or_halve(self, splitter: Splitter, at: _Open) -> None:
        box, given = at.box, splitter.setting.given
        while True:
            leaves = [whole := Box(box.low, box.high, box.substeps)]
            for axis in at.constants:
                leaves = [half for leaf in leaves for half in leaf.cut(axis, given[axis].integer)]
            for leaf in leaves:
                if not (trial := splitter.attempt(splitter.states(leaf.low, leaf.high), box.substeps)).succeeded:
                    break
                leaf.samples = trial.outcome.samples
            else:
                box.samples, box.axis, box.children = whole.samples, whole.axis, whole.children
                self.proved += at.volume
                return
            if self._has_a_failing_corner(splitter, box):
                return self._halve(at, None, at.volume)
            move, before = self._usual.get(at.depth), splitter.runner.work
            if move not in box.open_axes or self._probing < schedule.PROBING_SHARE * before:
                move = splitter.best_move(leaf, trial)
                self._probing += splitter.runner.work - before
            if move == FINER_STEPS:
                box.substeps *= 2
            elif move < self._space.axes:
                self._usual[at.depth] = move
                return self._halve(at, move, at.volume)
            elif len(at.constants) < sharing.MOST_CUTS_OF_CONSTANTS:
                at = at._replace(constants=(*at.constants, move))
            else:
                return self._halve(at, None, -at.lack_of_worth * sharing.DOUBT_OF_A_FAILING_MIDDLE)

    def _halve(self, at: _Open, axis: int | None, worth: float) -> None:
        """With no axis, across the side that was cut least."""
        box, root = at.box, self._splitters[at.entry].root
        axes = [axis for axis in box.open_axes if axis < self._space.axes]
        if not axes or at.depth >= schedule.DEEPEST:
            return
        if axis is None:
            axis = axes[int(np.argmax((box.high - box.low)[axes] / (root.high - root.low)[axes]))]
        whole = bool(self._space.integer[axis])
        for half in box.cut(axis, whole):
            part = (half.high[axis] - half.low[axis] + whole) / (box.high[axis] - box.low[axis] + whole)
            self._add(at._replace(lack_of_worth=-worth * part, box=half, volume=at.volume * part, depth=at.depth + 1))

    def _whole_boxes(self) -> list[tuple[int, Box]]:
        """The largest boxes that are proved throughout, each with its entry of the starts."""

        def below(box: Box) -> list[Box]:
            found = [each for child in box.children for each in below(child)]
            return [box] if box.samples is not None or (found and found == box.children) else found

        return [(k, box) for k, splitter in self._splitters.items() for box in below(splitter.root)]

    def narrowed(self) -> tuple[list[int], Blocks, tuple[Pieces, ...]]:
        """The entry, the states and the tubes of each box that is kept."""
        found, space = self._whole_boxes(), self._space
        ends = (Blocks(box.low[None, : space.axes], box.high[None, : space.axes]) for _, box in found)
        boxes = Blocks.joined(ends, space.axes)
        sides = np.where(space.whole, boxes.high - boxes.low + 1, boxes.high - boxes.low)
        kept = worth_naming((sides / space.scale).prod(1))
        return [found[row][0] for row in kept], boxes.rows(kept), tuple(pieces_below(found[row][1]) for row in kept)


def _covers(question: Question) -> Iterator[tuple[PartialCover, int, Splitter]]:
    """For each action: a cover that has had its part of the time."""
    narrowing, space = question.narrowing, question.narrowing.space
    roots = Blocks.joined(narrowing.roots.values(), space.axes)
    core = narrowing.to(list(narrowing.roots), space.states(roots)).core  # What a start says of constants is lost.
    require_an_end(core)
    policies = numbers_of_policies(core)
    require_policy(core, next(iter(policies), 0))
    setting, samples = Setting(core, core.tasks[0]), horizon.samples_of(core)
    for done, action in enumerate(policies):
        with budget.limited(budget.seconds_left(1 / (len(policies) - done))):
            runner = horizon.runner_for(setting, action, samples, None)
            attempt = horizon.attempt_by(setting, runner, samples)
            pairs = zip(narrowing.roots, setting.starts, strict=True)
            splitters = {k: Splitter(setting, start, runner, attempt) for k, start in pairs}
            cover = PartialCover(question, splitters)
            with suppress(budget.OutOfTime):
                cover.grow()
        yield cover, action, next(iter(splitters.values()))
        if cover.proved >= question.enough:
            return


def by_tubes(question: Question) -> Verdict:
    """For a promise that ends: at a time, or at the goal."""
    with horizon.within_reach():
        with budget.limited(budget.seconds_left(sharing.SEARCHING)):
            cover, action, splitter = max(_covers(question), key=lambda found: found[0].proved)
        entries, boxes, starts = cover.narrowed()
        narrowed = question.narrowing.to(entries, boxes)
        proof = horizon.proof_of(narrowed.core, action, splitter.runner, starts)
    return question.complete(Certificate(narrowed, (), (proof,)))
