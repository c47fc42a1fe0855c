"""Find an ellipsoid that returns into itself, as large as the tube allows, and lead the starts into it."""

import itertools
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate import InvalidCertificate, Tree
from safeagent.certificate.tube import Pieces, Returning
from safeagent.check.rules.horizon import actions_to_goal, require_policy
from safeagent.check.rules.horizon_policy import numbers_of_policies, policy_of
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import settings_for
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Core, Start
from safeagent.prove.outcomes import Undecided
from safeagent.prove.tube import advice, linear, schedule
from safeagent.prove.tube.falsifier import Falsifier
from safeagent.prove.tube.horizon import within_reach
from safeagent.prove.tube.splitting import Box, Splitter, Stuck
from safeagent.prove.tube.trials import Runner, Trial, substeps_for

_FIRST_SIZE = 0.999
_PROBED_SAMPLES = 8


class Found(NamedTuple):
    ellipsoid: Ellipsoid
    size: float
    samples: int
    substeps: int
    constants: Tree


class _Search:
    """Ellipsoids between two shapes: the largest that is admissible, and what the disturbances fill."""

    def __init__(self, setting: Setting, runner: Runner, near: linear.Linear, admissible: np.ndarray) -> None:
        self.setting, self.runner, self.most = setting, runner, near.samples
        root = np.linalg.cholesky(admissible)
        disturbed = np.linalg.solve(root, np.linalg.solve(root, linear.around_disturbances(near)).T)
        self._needed, axes = np.linalg.eigh(disturbed)
        self._rows = np.linalg.solve(root.T, axes)

    def ellipsoid(self, size: float, around: float) -> Ellipsoid:
        """The admissible one times `size`, but in no direction less than `around` times what the disturbances need."""
        rows = self._rows / np.sqrt(np.maximum(size**2, around**2 * self._needed))
        matrix = rows @ rows.T
        return Ellipsoid(self.setting, (matrix + matrix.T) / 2)

    def _constants(self, ellipsoid: Ellipsoid, depth: int) -> tuple[Tree, list[Box]]:
        """What the dynamics read and never changes, halved so many times, along each side in turn."""
        boxes = [root := Box(*ellipsoid.ranges)]
        read = set(g.variables(*self.setting.core.dynamics))
        axes = [axis for axis in root.open_axes if self.setting.symbols[axis] in read]
        for level in range(depth if axes else 0):
            boxes = [half for box in boxes for half in box.cut(axes[level % len(axes)])]
        return root.tree()

    def _attempt(self, size: float, around: float, depth: int, substeps: int) -> Found | None:
        """All boxes of the constants must be back at the same sample, so they go round until none needs longer."""
        try:
            candidate = self.ellipsoid(size, around)
        except InvalidCertificate:  # It is too flat.
            return None
        (tree, boxes), samples, agreed = self._constants(candidate, depth), 1, 0
        for box in itertools.cycle(boxes):
            states = candidate.states_for(box.low, box.high)
            trial = self.runner.until(states, candidate.holds_with_room, samples, self.most, substeps)
            if not trial.succeeded or self.runner.exhausted:
                break
            samples, agreed = trial.outcome.samples, 1 + agreed * (trial.outcome.samples == samples)
            if agreed == len(boxes):
                return Found(candidate, size, samples, substeps, tree)
        return None

    def _largest(self, depth: int, substeps: int, least: float) -> Found | None:
        """The first of ever smaller ellipsoids that returns, and then one a little larger if there is one."""
        sizes = [_FIRST_SIZE * schedule.SHRINKING**step for step in range(schedule.SIZES)]
        for around, size in itertools.product(schedule.AROUND_DISTURBANCES[: 1 + self._needed.any()], sizes):
            if size > least and (found := self._attempt(size, around, depth, substeps)):
                for step in range(1, 1 + schedule.BISECTIONS * (size < _FIRST_SIZE)):
                    found = (
                        self._attempt(found.size / schedule.SHRINKING ** (0.5**step), around, depth, substeps) or found
                    )
                return found
        return None

    def run(self, free: Runner) -> Found | None:
        """An unknown constant times a state is an error that does not shrink with the set, but does with its range."""
        small = self.ellipsoid(schedule.SHRINKING**3, 1)
        substeps, found = substeps_for(free, small.states, _PROBED_SAMPLES), None
        for depth in schedule.CUTS_OF_CONSTANTS if len(self._constants(small, 1)[1]) > 1 else [0]:
            finer = self._largest(depth, substeps, found.size if found else 0.0)
            if found and not finer:
                break
            found = finer
        return found


def _lead_in(core: Core, setting: Setting, start: Start, runner: Runner, found: Found, most: int) -> Pieces:
    def attempt(states: Zonotope, substeps: int) -> Trial:
        return runner.until(states, found.ellipsoid.holds_with_room, 0, most, substeps)

    splitter = Splitter(setting, start, runner, attempt)
    splitter.root.substeps = found.substeps
    try:
        while splitter.open:
            splitter.deepen()
    except Stuck as stuck:
        samples = min(most, 2 * stuck.trial.outcome.samples + 2) * setting.core.period // core.period
        falsifier = Falsifier(Setting(core, core.tasks[0]), max(1, min(samples, schedule.LONGEST_RETURN)))
        falsifier.from_point(start, splitter.states(stuck.box.middle, stuck.box.middle).centre, stuck.box.substeps)
        raise advice.undecided(splitter, stuck, "may not have entered the ellipsoid that returns") from None
    return splitter.pieces()


def _attracting(core: Core, index: int) -> tuple[linear.Linear, int]:
    """The linearised loop, and the stride of its samples."""
    plain, name = settings_for(core, None).leading, policy_of(core, index).action.name
    if (near := linear.linearised(plain, linear.free_runner(plain, index))) is None:
        raise Undecided(f"No equilibrium was found under {name}.", "Add an action that settles the state.")
    if near.radius >= 1 - 1e-9:
        held = f" Its inputs are held for {float(core.period):g}: if it is stable unsampled, shorten timing.period."
        raise Undecided(
            f"Under {name} the equilibrium does not attract: a sample multiplies one mode by {near.radius:.4g}.",
            "Add an action that settles the state." + held * (core.time == "sampled" and bool(core.inputs)),
        )
    if core.time == "continuous" and core.within is None and near.stride > 1:
        longer = settings_for(core, None, near.stride).leading
        if coarse := linear.linearised(longer, linear.free_runner(longer, index)):
            return coarse, near.stride
    return near, 1


def _under(core: Core, index: int) -> tuple[Returning, float]:
    action, (near, stride) = policy_of(core, index).action, _attracting(core, index)
    leading, kept = stays = settings_for(core, near.centre, stride)
    admissible = linear.largest_admissible(near, *linear.walls(kept, action, near))
    if admissible is None:
        raise Undecided(
            f"Under {action.name}, even from its equilibrium, the linearised loop can be pushed past a limit.",
            "Narrow the ranges of what is uncertain, or widen the limits.",
        )
    runner = Runner.of(kept.loop(index), near.samples, schedule.RETURNING_WORK)
    found = _Search(kept, runner, near, admissible).run(linear.free_runner(kept, index))
    if found is None:
        raise Undecided(
            f"No ellipsoid around the equilibrium of {action.name} was seen to return into itself.",
            "The equilibrium may be unsafe or on a switch; or the disturbances fill a set on which the error of "
            "linearising grows faster than the loop contracts. Narrow their ranges.",
        )
    runner = Runner(Tube(stays.leading_loop(index), runner.tube.generators), schedule.RETURNING_WORK)
    starts = tuple(_lead_in(core, leading, start, runner, found, 2 * near.samples) for start in leading.starts)
    proof = Returning(
        action=index, generators=runner.tube.generators, starts=starts, centre=near.centre, stride=stride,
        matrix=found.ellipsoid.matrix, samples=found.samples, substeps=found.substeps, constants=found.constants,
    )  # fmt: skip
    if core.promise.has_goal:
        longest = stride * max(0, *(int(pieces.samples.max()) for pieces in starts))
        proof = replace(proof, delta=Fraction(1), floor=Fraction(0), top=Fraction(actions_to_goal(core, longest)))
    return proof, linear.volume_of(proof.matrix)


def find_returning(core: Core) -> tuple[Returning, float]:
    """A proof of a promise without end under the first policy that has one, and its ellipsoid's volume.

    Raises Refutation or Undecided.
    """
    failures = []
    with within_reach():
        require_policy(core, next(iter(numbers_of_policies(core)), 0))
        setting = Setting(core, core.tasks[0])
        if core.promise.ends_at_goal or core.clock or not setting.changing or not setting.starts:
            raise Undecided("A set that returns proves a promise without end, where nothing reads the time.", "")
        for index in numbers_of_policies(core):
            try:
                return _under(core, index)
            except Undecided as failure:
                failures.append(failure)
            except np.linalg.LinAlgError:
                failures.append(Undecided("The linearised loop is too nearly singular for doubles.", "Rescale it."))
    raise failures[0]
