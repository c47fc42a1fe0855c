"""Find an ellipsoid that returns into itself, as large as the tube allows, and lead the starts into it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import InvalidCertificate
from safeagent.certificate.tube import Pieces, Returning
from safeagent.check.rules.horizon import require_one_action_suffices
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import Ellipsoid
from safeagent.check.tube.tube import Zonotope
from safeagent.model.core import Core, Start
from safeagent.prove.outcomes import Undecided
from safeagent.prove.tube import advice, linear, schedule
from safeagent.prove.tube.falsifier import Falsifier
from safeagent.prove.tube.horizon import within_reach
from safeagent.prove.tube.splitting import Splitter, Stuck
from safeagent.prove.tube.trials import Runner, Trial, substeps_for

_ROOM = 0.98  # A set is put to the checker's test only if no point of it is seen beyond this share of the ellipsoid.
_CLIMBS = 6
_FIRST_SIZE = 0.999
_PROBED_SAMPLES = 8


class Found(NamedTuple):
    ellipsoid: Ellipsoid
    samples: int
    substeps: int


def _is_inside(ellipsoid: Ellipsoid, states: Zonotope) -> bool:
    """The checker's test, unless a short climb finds a point that is too far out."""
    offsets, inverse = ellipsoid.offsets.on(states), np.linalg.inv(ellipsoid.axes)
    centre, generators = inverse @ offsets.centre, inverse @ np.hstack([offsets.generators, np.diag(offsets.slack)])
    if not np.isfinite(generators).all():
        return False
    ball, box = generators[:, : states.round], generators[:, states.round :]
    point = np.linalg.eigh(generators @ generators.T)[1][:, -1]
    point *= 1 if point @ centre >= 0 else -1
    for _ in range(_CLIMBS):
        toward = point @ ball
        point = centre + ball @ toward / (np.linalg.norm(toward) or 1.0) + box @ np.sign(point @ box)
    return bool(np.linalg.norm(point) < _ROOM) and ellipsoid.holds(states)


def _returning(
    setting: Setting, runner: Runner, free: Runner, shapes: tuple[np.ndarray, np.ndarray], most: int
) -> Found | None:
    """The first of ever smaller ellipsoids that returns, and then one a little larger if there is one."""
    admissible, disturbed = shapes

    def ellipsoid(size: float, around: float) -> Ellipsoid:
        """Of the largest admissible one times `size`, but not much less than the disturbances need in any direction."""
        root = np.linalg.cholesky(admissible)
        inner = np.linalg.solve(root, np.linalg.solve(root, disturbed).T)
        needed, axes = np.linalg.eigh(inner)
        inverse = np.linalg.solve(root.T, axes) / np.sqrt(np.maximum(size**2, around**2 * needed))
        matrix = inverse @ inverse.T
        return Ellipsoid(setting, (matrix + matrix.T) / 2)

    def attempt(size: float, around: float) -> Found | None:
        try:
            candidate = ellipsoid(size, around)
        except InvalidCertificate:  # It is too flat.
            return None
        trial = runner.until(candidate.states, partial(_is_inside, candidate), 1, most, substeps)
        return Found(candidate, trial.outcome.samples, substeps) if trial.succeeded else None

    substeps = substeps_for(free, ellipsoid(schedule.SHRINKING**3, 1).states, _PROBED_SAMPLES)
    for around in schedule.AROUND_DISTURBANCES[: 2 if disturbed.any() else 1]:
        for step in range(schedule.SIZES):
            size = _FIRST_SIZE * schedule.SHRINKING**step
            if found := attempt(size, around):
                factor = 1 / schedule.SHRINKING
                for _ in range(schedule.BISECTIONS if step else 0):
                    factor = math.sqrt(factor)
                    if larger := attempt(size * factor, around):
                        found, size = larger, size * factor
                return found
    return None


def _lead_in(setting: Setting, start: Start, runner: Runner, found: Found, most: int) -> Pieces:
    def attempt(states: Zonotope, substeps: int) -> Trial:
        return runner.until(states, partial(_is_inside, found.ellipsoid), 0, most, substeps)

    splitter = Splitter(setting, start, runner, attempt)
    splitter.root.substeps = found.substeps
    try:
        while splitter.open:
            splitter.deepen()
    except Stuck as stuck:
        falsifier = Falsifier(
            Setting(setting.core, setting.task), max(1, min(most, 2 * stuck.trial.outcome.samples + 2))
        )
        falsifier.from_point(start, splitter.states(stuck.box.middle, stuck.box.middle).centre, stuck.box.substeps)
        raise advice.undecided(splitter, stuck, "may not have entered the ellipsoid that returns") from None
    return splitter.pieces()


def _under(core: Core, index: int) -> tuple[Returning, float]:
    plain, action = Setting(core, core.tasks[0]), core.actions[index]
    free = linear.free_runner(plain, action)
    if (near := linear.linearised(plain, free)) is None:
        raise Undecided(f"No equilibrium was found under {action.name}.", "Add an action that settles the state.")
    if near.radius >= 1 - 1e-9:
        held = f" Its inputs are held for {float(core.period):g}: if it is stable unsampled, shorten timing.period."
        raise Undecided(
            f"Under {action.name} the equilibrium does not attract: a sample multiplies one mode by {near.radius:.4g}.",
            "Add an action that settles the state." + held * (core.time == "sampled" and bool(core.inputs)),
        )
    setting = Setting(core, core.tasks[0], near.centre)
    admissible = linear.largest_admissible(near, *linear.walls(setting, action, near))
    if admissible is None:
        raise Undecided(
            f"Under {action.name}, even from its equilibrium, the linearised loop can be pushed past a limit.",
            "Narrow the ranges of what is uncertain, or widen the limits.",
        )
    runner = Runner.of(setting.loop(index), schedule.RETURNING_WORK)
    found = _returning(setting, runner, free, (admissible, linear.around_disturbances(near)), near.samples)
    if found is None:
        raise Undecided(
            f"No ellipsoid around the equilibrium of {action.name} was seen to return into itself.",
            "The equilibrium may be unsafe or on a switch; or the disturbances fill a set on which the error of "
            "linearising grows faster than the loop contracts. Narrow their ranges.",
        )
    starts = tuple(_lead_in(setting, start, runner, found, 2 * near.samples) for start in setting.starts)
    proof = Returning(
        action=index, generators=runner.tube.generators, starts=starts, centre=near.centre,
        matrix=found.ellipsoid.matrix, samples=found.samples, substeps=found.substeps,
    )  # fmt: skip
    half = len(proof.matrix) / 2
    return proof, float(np.exp(half * np.log(np.pi) - math.lgamma(half + 1) - np.linalg.slogdet(proof.matrix)[1] / 2))


def find_returning(core: Core) -> tuple[Returning, float]:
    """A proof of `remains` under the first action that has one, and its ellipsoid's volume.

    Raises Refutation or Undecided.
    """
    failures = []
    with within_reach():
        require_one_action_suffices(core)
        setting = Setting(core, core.tasks[0])
        if core.promise.has_goal or core.clock or not setting.changing or not setting.starts:
            raise Undecided("A set that returns proves only `remains`, for a model that does not read the time.", "")
        for index in range(len(core.actions)):
            try:
                return _under(core, index)
            except Undecided as failure:
                failures.append(failure)
    raise failures[0]
