"""Tubes from as much of the starts as they can serve, largest boxes first."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate
from safeagent.certificate.tube import Pieces, Returning
from safeagent.check.rules.horizon import actions_to_goal, require_an_end, require_policy
from safeagent.check.rules.horizon_policy import numbers_of_policies
from safeagent.check.rules.horizon_setting import Setting, is_fixed
from safeagent.check.rules.invariance import settings_for
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.steps.volumes import Blocks
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.share import nested
from safeagent.prove.share import schedule as sharing
from safeagent.prove.share.narrowing import Narrowing, worth_naming
from safeagent.prove.share.search import Question
from safeagent.prove.tube import horizon, schedule
from safeagent.prove.tube.returning import find_returning
from safeagent.prove.tube.splitting import FINER_STEPS, Box, Splitter, Stuck, pieces_below
from safeagent.prove.tube.trials import Runner, Trial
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

    def __init__(
        self, question: Question, setting: Setting, runner: Runner, attempt: Callable[[Zonotope, int], Trial],
        substeps: int = 1,
    ) -> None:  # fmt: skip
        """`setting` has a start for each of the narrowing's roots."""
        pairs = zip(question.narrowing.roots, setting.starts, strict=True)
        splitters = {entry: Splitter(setting, start, runner, attempt) for entry, start in pairs}
        self._question, self._splitters, self._space = question, splitters, question.narrowing.space
        self._numbers, self._open = itertools.count(), list[_Open]()
        self._conditions = {k: each.setting.condition_of(self._space.starts[k]) for k, each in splitters.items()}
        self._rng = np.random.default_rng(0)
        self._usual: dict[int, int] = {}  # The axis that was best at each depth.
        self._probing = self.proved = self._worth = self._excluded = 0.0
        volumes = {k: float(root.volumes(self._space.scale)[0]) for k, root in question.narrowing.roots.items()}
        for k, splitter in splitters.items():
            splitter.root.substeps = substeps
            volume = volumes[k] / sum(volumes.values())
            self._add(_Open(-volume, 0, k, splitter.root, volume, 0, ()))

    def _add(self, entry: _Open) -> None:
        self._worth -= entry.lack_of_worth
        heapq.heappush(self._open, entry._replace(number=next(self._numbers)))

    def grow(self) -> None:
        """Until the share is enough, little is left to gain, it takes too many boxes to name, or time is up."""
        with suppress(budget.OutOfTime):
            self._grow()

    def _grow(self) -> None:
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
                at_a_wall = trial.outcome.fault in (Fault.BETWEEN, Fault.AFTER)
                sides = self._sides(at)
                too_thin = at_a_wall and sides[move] * sharing.FLATTEST_AT_A_WALL <= sides.max()
                return self._halve(at, None if too_thin else move, at.volume)
            elif len(at.constants) < sharing.MOST_CUTS_OF_CONSTANTS:
                at = at._replace(constants=(*at.constants, move))
            else:
                return self._halve(at, None, -at.lack_of_worth * sharing.DOUBT_OF_A_FAILING_MIDDLE)

    def _sides(self, at: _Open) -> np.ndarray:
        """For each state, as parts of the root's sides. They are 0 where no cut is possible."""
        box, root, sides = at.box, self._splitters[at.entry].root, np.zeros(self._space.axes)
        axes = [axis for axis in box.open_axes if axis < len(sides)]
        sides[axes] = (box.high - box.low)[axes] / (root.high - root.low)[axes]
        return sides

    def _halve(self, at: _Open, axis: int | None, worth: float) -> None:
        """With no axis, across the side that was cut least."""
        box, sides = at.box, self._sides(at)
        if not sides.any() or at.depth >= schedule.DEEPEST:
            return
        axis = int(sides.argmax()) if axis is None else axis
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

    def narrowed(self) -> tuple[Formulation, tuple[Pieces, ...]]:
        """With the boxes that are proved as its starts, and the tubes of each. Raises Undecided if there is none."""
        found, space = self._whole_boxes(), self._space
        ends = (Blocks(box.low[None, : space.axes], box.high[None, : space.axes]) for _, box in found)
        boxes = Blocks.joined(ends, space.axes)
        sides = np.where(space.whole, boxes.high - boxes.low + 1, boxes.high - boxes.low)
        kept = worth_naming((sides / space.scale).prod(1))
        formulation = self._question.narrowing.to([found[row][0] for row in kept], boxes.rows(kept))
        return formulation, tuple(pieces_below(found[row][1]) for row in kept)


def _core_of_boxes(narrowing: Narrowing) -> Core:
    """With a box for each start, as any narrowed one has. What a condition says of the parameters is then not known."""
    roots = Blocks.joined(narrowing.roots.values(), narrowing.space.axes)
    return narrowing.to(list(narrowing.roots), narrowing.space.states(roots)).core


def by_tubes(question: Question) -> Verdict:
    """For a promise that ends: at a time, or at the goal. Each policy has its part of the time."""
    core, tried = _core_of_boxes(question.narrowing), []
    with horizon.within_reach(), budget.limited(budget.seconds_left(sharing.SEARCHING)):
        require_an_end(core)
        policies, setting, samples = numbers_of_policies(core), Setting(core, core.tasks[0]), horizon.samples_of(core)
        require_policy(core, next(iter(policies), 0))
        for done, action in enumerate(policies):
            with budget.limited(budget.seconds_left(1 / (len(policies) - done))):
                runner = horizon.runner_for(setting, action, samples, None)
                cover = PartialCover(question, setting, runner, horizon.attempt_by(setting, runner, samples))
                cover.grow()
            tried.append((cover, action, runner))
            if cover.proved >= question.enough:
                break
    cover, action, runner = max(tried, key=lambda found: found[0].proved)
    narrowed, starts = cover.narrowed()
    return question.complete(Certificate(narrowed, (), (horizon.proof_of(narrowed.core, action, runner, starts),)))


def _returning_for_a_seed(question: Question) -> Returning:
    for family in nested.seeds(question.narrowing):
        with suppress(Undecided, Refutation):
            return find_returning(family(sharing.SIZE_OF_A_SEED).core)[0]
    raise Undecided("No set that returns was found.")


def by_a_returning_set(question: Question) -> Verdict:
    """For a promise without end: the starts that tubes lead into a set that was found for a few."""
    core = question.narrowing.core
    if core.noises or any(is_fixed(core, row) for row in range(len(core.states))):
        raise Undecided("The set would be for the parameters of those few alone.")
    with horizon.within_reach(), budget.limited(budget.seconds_left(sharing.SEARCHING)):
        proof = _returning_for_a_seed(question)
        stays = settings_for(_core_of_boxes(question.narrowing), proof.centre, proof.stride)
        runner = Runner(Tube(stays.leading_loop(proof.action), proof.generators))
        has_arrived = Ellipsoid(stays.kept, proof.matrix).holds_with_room
        most = sharing.RETURNS_TO_LEAD_IN * max(proof.samples, schedule.SHORT_TUBE)

        def attempt(states: Zonotope, substeps: int) -> Trial:
            return runner.until(states, has_arrived, 0, most, substeps)

        cover = PartialCover(question, stays.leading, runner, attempt, proof.substeps)
        cover.grow()
    narrowed, starts = cover.narrowed()
    proof = replace(proof, starts=starts)
    if narrowed.core.promise.has_goal:
        longest = proof.stride * max(int(pieces.samples.max()) for pieces in starts)
        proof = replace(proof, top=Fraction(actions_to_goal(narrowed.core, longest)))
    return question.complete(Certificate(narrowed, (), (proof,)))
