"""What the actions do from single states: a first guess at delta, estimates to report, and counterexamples."""

from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.refutation import Defeat, defeats, needs_action
from safeagent.check.rules import obligations as o
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.program import program
from safeagent.check.rules.shear import sheared
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.core import Action
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import diagnosis, rewrite, schedule
from safeagent.prove.extremes import decimal_above
from safeagent.prove.outcomes import Refutation
from safeagent.prove.pointwise import exact_point
from safeagent.prove.rows import DescentImage, Rows, Setting, lawful


def drops(setting: Setting, rows: Rows) -> np.ndarray:
    """(boxes, actions): the drop that each action is sure of, where it is offered. With no goal, 1 if it keeps."""
    sure = np.where(rows.enough, np.maximum(rows.least, float(setting.delta or 0)), rows.least)
    return np.where(rows.keeps & ~rows.withheld, 1.0 if setting.task.goal is None else sure, -np.inf)


def needed_drop(setting: Setting, rows: Rows) -> np.ndarray:
    """For each box, the drop that the task can count on."""
    each = drops(setting, rows)
    if setting.task.require == "all":
        return np.minimum(each.max(1), np.where(rows.withheld, np.inf, each).min(1))
    return each.max(1)


def short_delta(value: float, setting: Setting) -> Fraction:
    """A number of three digits, at most `value`, unless that is below min_drop."""
    return max(-decimal_above(-min(value, 1e30), 3), setting.task.min_drop) if value > 0 else setting.task.min_drop


class Survey:
    """Samples of the states that need an action, drawn when they are first asked for."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._need = g.all_of(setting.task.defined, o.in_need(setting.core, setting.task, setting.level))

    @cached_property
    def uniform(self) -> np.ndarray:
        count = schedule.SAMPLES_OF_A_MAP if self._setting.one_step else schedule.SAMPLES_OF_A_FLOW
        return sampling.sample(self._setting.core.states, self._need, count)

    @cached_property
    def points(self) -> np.ndarray:
        """The uniform ones, then the corners of the ranges, then some near the lowest L."""
        core, points = self._setting.core, self.uniform
        tape = record([self._need, self._setting.task.lyapunov or g.ZERO], core.symbols)
        extra = sampling.corners(core.states, 64)
        if len(points):
            centres = np.vstack([extra, points])
            centre = centres[np.argmin(enclose(tape, centres, centres).high[1])]
            extra = np.vstack([extra, sampling.toward(points, centre, np.array([s.integer for s in core.states]))])
        return np.vstack([points, extra[enclose(tape, extra, extra).low[0] > 0]])

    def estimates(self, setting: Setting, seen: "Seen") -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Each action's share of the region, among the samples that were decided, and the state where it does worst."""
        shares, failures, core, count = {}, {}, setting.core, len(self.uniform)
        for a, action in enumerate(core.actions if count else ()):
            works = (seen.least[:, a] >= float(setting.delta or 1)) | (a in setting.ruled)
            fails = ~works & (seen.most[:, a] < float(setting.delta or 1))
            if 2 * (decided := (works | fails)[:count].sum()) >= count:
                shares[action.name] = float(works[:count].sum() / decided)
            if fails.any():
                worst = self.points[np.argmin(np.where(fails, seen.most[:, a], np.inf))].tolist()
                failures[action.name] = {state.name: x for state, x in zip(core.states, worst, strict=True)}
        return shares, failures


class Seen(NamedTuple):
    """By (point, action): bounds on the drop under the worst disturbance, as `drops` counts it."""

    least: np.ndarray
    most: np.ndarray


def seen_from(image: DescentImage, points: np.ndarray, rows: Rows) -> Seen:
    """From the rows of these points. An action that they do not prove is tried under a few extreme disturbances."""
    setting = image.setting

    def most(rows: Rows) -> np.ndarray:
        return np.where(rows.doomed | rows.withheld, -np.inf, np.inf if setting.task.goal is None else rows.best)

    seen = Seen(drops(setting, rows), most(rows))
    doubtful = (seen.least <= 0) & (seen.most > 0)
    doubtful[:, list(setting.ruled)] = False
    chosen = np.flatnonzero(doubtful.any(1))
    for values in sampling.corners(setting.disturbances, 4)[:-1] if len(chosen) else ():
        tried = image(points[chosen], points[chosen], values, doubtful[chosen])
        seen.most[chosen] = np.minimum(seen.most[chosen], most(tried))
    return seen


def first_delta(setting: Setting, rows: Rows) -> Fraction:
    """A little over half of what the samples allow, and low enough for each action that always seems to descend."""
    needed = needed_drop(setting, rows)
    lowest = needed[needed > 0].min(initial=np.inf)
    if lowest == np.inf:  # Every action seen enters the goal.
        return short_delta(np.abs(rows.value).max(initial=0) or 1.0, setting)
    everywhere = drops(setting, rows).min(0)
    return short_delta(schedule.DELTA_SHARE * everywhere[everywhere > lowest / 8].min(initial=lowest), setting)


def with_fine_steps(setting: Setting, points: np.ndarray) -> Setting:
    """The setting with enough validated steps that, from single states, the error is small beside the change in L."""
    if setting.core.time == "step" or not len(points):
        return setting
    points, still = points[:: max(1, len(points) // 32)], sampling.corners(setting.disturbances, 1)[-1]
    previous = np.inf
    while setting.substeps < schedule.MOST_FIRST_SUBSTEPS:
        rows = DescentImage(setting)(points, points, still)
        with np.errstate(invalid="ignore"):
            blur = np.where(
                rows.keeps, np.nan_to_num((rows.best - rows.least) / (abs(rows.least) + 1e-300), posinf=0), 1.0
            )
        blurred = float((blur > schedule.SHARP_DROP)[~rows.doomed & ~rows.withheld].sum()) / rows.keeps.size
        stalled = blurred > 0.9 * previous and (blurred < 0.5 or setting.substeps >= 16)
        if blurred <= 0.1 or stalled or rows.doomed.all(1).mean() > 0.1:
            break
        setting, previous = replace(setting, substeps=setting.substeps * 2), blurred
    return setting


def _gains(first: Setting, second: Setting, *boxes: tuple[np.ndarray, np.ndarray]) -> bool:
    """Whether the second setting clearly beats the first, each on its own boxes, given as middles and radii."""
    old, new = (
        drops(setting, DescentImage(setting)(middle - radius, middle + radius)).clip(0)
        for setting, (middle, radius) in zip((first, second), boxes, strict=True)
    )
    return bool((new > schedule.CLEAR_GAIN * old).sum() > 2 * (old > schedule.CLEAR_GAIN * new).sum())


def with_best_shear(setting: Setting, points: np.ndarray, width: Any = None) -> Setting:
    """The setting with the shear, if boxes of this width around these states gain by it."""
    core = setting.core
    if setting.one_step or setting.shear or setting.axes is not None or not len(points):
        return setting
    switching = (action for action in core.actions if uses(action.law, "ite", "floor"))
    plans = (program(core, setting.task, action, setting.disturbances) for action in switching)
    if not any(sheared(core, plan).entry for plan in plans):
        return setting
    width = np.ptp(points, axis=0) / 512 if width is None else width
    boxes, other = (points, width / 2 * [not state.integer for state in core.states]), replace(setting, shear=True)
    return other if _gains(setting, other, boxes, boxes) else setting


def with_best_axes(setting: Setting, points: np.ndarray) -> Setting:
    """The setting with cells along the axes of L, if it has any. `points` is a uniform sample of the region.

    A flow gets them from three states up, if boxes of the same volume gain by it.
    """
    core, L = setting.core, setting.task.lyapunov
    if L is None or not (setting.one_step or (len(core.states) > 2 and len(points) > 1)):
        return setting
    axes = rewrite.own_axes([L], core.states, points, schedule.SKEW_FOR_OWN_AXES if setting.one_step else np.inf)
    other = replace(setting, axes=axes, shear=False)
    if axes is None or setting.one_step:
        return setting if axes is None else other
    turned = points @ axes.T
    radius, across = np.ptp(points, axis=0) / 64, np.ptp(turned, axis=0)
    across *= (abs(np.linalg.det(axes)) * radius.prod() / across.prod()) ** (1 / len(axes))
    return other if _gains(setting, other, (points, radius), (turned, across)) else setting


def _unlawful(setting: Setting, points: np.ndarray, options: np.ndarray) -> np.ndarray:
    """By (option, point, action): the action is undefined or beyond its limits at once, under these disturbances."""
    core, view = setting.core, setting.frame
    tests = g.substitute([lawful(core, action) for action in core.actions], view.back)
    tape = record(tests, [v.symbol for v in (*view.variables, *setting.disturbances)], 0)
    full = (np.hstack([points, np.tile(values, (len(points), 1))]) for values in options)
    return np.array([enclose(tape, each, each).high.T == 0 for each in full])


def refute(
    image: DescentImage, points: np.ndarray, sure_level: Fraction | None, tries: int, only_safety: bool = False
) -> None:
    """Raise a Refutation if the checker confirms that the task fails at one of `points`, given in the image's frame.

    States with L <= `sure_level` are surely certified. With `only_safety`, an action that is admissible does not fail.
    """
    setting = image.setting
    core, task, options = setting.core, setting.task, sampling.corners(setting.disturbances, 16)
    found = [image(points, points, values) for values in options]
    least = -np.inf if task.goal is None or only_safety else float(task.min_drop)
    weak = np.array([rows.best < least for rows in found])
    hopeless = weak | np.array([rows.doomed | rows.withheld for rows in found]) | _unlawful(setting, points, options)
    unsure = np.array([drops(setting, rows) < float(task.min_drop) for rows in found])
    offered = ~found[0].withheld if task.require == "all" else np.zeros_like(found[0].withheld)

    def sunk(fails: Any) -> np.ndarray:
        return fails.any(0).all(1) | (fails.any(0) & offered).any(1)

    likely = np.flatnonzero(sunk(hopeless))
    order = [
        *likely[np.argsort(found[0].value[likely], kind="stable")],
        *np.flatnonzero(sunk(unsure) & ~sunk(hopeless))[: 8 * setting.one_step],
    ]
    if task.decay is not None and not setting.one_step:  # The rows know nothing of a rate of decay.
        order = list(range(len(points)))
    for index in order[:tries]:
        state = points[index] if setting.axes is None else np.linalg.solve(setting.axes, points[index])
        point = exact_point(core.states, state)
        if not needs_action(core, task, sure_level, point):
            continue
        failed: list[tuple[Action, Defeat, diagnosis.Point]] = []
        disturbances = {}
        measured: dict[g.Expr, Fraction] = {}  # One measurement decides what is offered, for all the actions.
        for a in np.argsort(~(hopeless[:, index].any(0) & offered[index]), kind="stable"):
            action = core.actions[a]
            values = exact_point(
                setting.disturbances, options[np.argmax(2 * hopeless[:, index, a] + unsure[:, index, a])]
            )
            measured = measured or {e: values[e] for e in g.variables(*(b.when for b in core.actions)) if e in values}
            values |= measured
            duty = Duty(core, task, action, setting.level, setting.disturbances)
            defeat = defeats(duty, point | values, setting.substeps)
            if defeat is None or (only_safety and not defeat.inadmissible):
                break
            failed.append((action, defeat, point | values))
            disturbances[action.name] = {x.data[0]: v for x, v in values.items()}
            if len(failed) == len(core.actions) or (task.require == "all" and defeat.kind != "not offered"):
                reason, kinds = diagnosis.defeated(core, task, failed), tuple(each[1] for each in failed)
                undefined = any(each.kind == "undefined" for each in kinds)
                raise Refutation("actions", point | values, reason, action.name, disturbances, kinds, None, undefined)


def refute_closely(setting: Setting, points: np.ndarray, sure_level: Fraction | None) -> None:
    """`refute` with ever shorter steps, since a thin unsafe set shows only if a step ends in it."""
    while setting.core.time != "step" and 4 * setting.substeps <= _most_substeps(setting):
        setting = replace(setting, substeps=4 * setting.substeps)
        refute(DescentImage(setting), points, sure_level, 1)


def _most_substeps(setting: Setting) -> int:
    return min(schedule.MOST_SUBSTEPS, schedule.MOST_STEPS_IN_AN_ACTION // setting.core.samples)


def refinements(setting: Setting) -> list[Setting]:
    """The next finer setting in each respect that has one: shards, the parts of each disturbance, and steps."""
    core, found = setting.core, []
    measured = sum(state.sensor > 0 for state in core.states)
    if measured and (2 * setting.shards) ** measured <= schedule.MOST_SHARDS:
        found.append(replace(setting, shards=2 * setting.shards))
    parts = setting.parts or (1,) * len(setting.disturbances)
    for k, w in enumerate(setting.disturbances if 2 * np.prod(parts) <= schedule.MOST_PARTS else ()):
        if w.box[0] < w.box[1] and np.isfinite(w.box).all() and (setting.one_step or w.constant):
            found.append(replace(setting, parts=(*parts[:k], 2 * parts[k], *parts[k + 1 :])))
    if core.time != "step" and 2 * setting.substeps <= _most_substeps(setting):
        found.append(replace(setting, substeps=2 * setting.substeps))
    return found


def finer(setting: Setting, points: np.ndarray) -> Setting | None:
    """A setting under which more of these single states get their action. None if refining does not help."""

    def merit(option: Setting) -> tuple[int, float]:
        """How many work, and how sharply the others are seen."""
        rows = DescentImage(option).of_cells(points, points)
        blur = np.minimum(np.nan_to_num(rows.most - rows.least, nan=0, neginf=0), 1e30)[rows.keeps]
        works = needed_drop(option, rows) >= float(option.delta or 1)
        return int(works.sum()), float(rows.keeps.sum() - blur.sum() / (1 + blur.sum()))

    best, most, idle = None, merit(setting)[0], 0
    while idle < 4 and most < 0.75 * len(points) and (options := refinements(setting)):
        merits = [merit(option) for option in options]
        setting, idle = options[merits.index(max(merits))], idle + 1
        if max(merits)[0] > most:
            best, most, idle = setting, max(merits)[0], 0
    return best
