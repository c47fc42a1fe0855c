"""The five properties of Perkins (2002, chapter 3), as checks on one recorded trajectory.

A record is a `Trajectory`, or rows of states together with their `subject`: a formulation, its path, a verdict or a
certificate. Rows are one sample apart, unless `times` says otherwise, and every limit is a time. `safe` and `goal`,
as expressions, replace the task's. A row goes on with any parameters and setpoints, and those after the task's
`within` are passed over. A finite record can break a property that speaks of all time, but never prove it.
"""

from __future__ import annotations

from fractions import Fraction
from typing import Any, NoReturn

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import apparent
from safeagent.model.errors import ModelError
from safeagent.numeric.trajectory import Trajectory
from safeagent.regions import Subject, regions_of
from safeagent.testing.values import in_order, named

__all__ = [
    "assert_approaches",
    "assert_property",
    "assert_reaches",
    "assert_reaches_and_remains",
    "assert_remains",
    "assert_returns",
]

Array = np.ndarray
_SLACK = 1e-9  # For the rounding of times.
_FAULTS = ("unsafe", "input limit", "undefined", "out of range", "not offered")


class _Record:
    def __init__(
        self, trajectory: Any, subject: Subject | None, times: Any, safe: str | None, goal: str | None
    ) -> None:
        self.run = trajectory if isinstance(trajectory, Trajectory) else None
        if subject is None and self.run is None:
            raise ModelError("rows of states need their formulation. Pass it as the second argument.")
        self.regions = regions = regions_of(trajectory.formulation if subject is None else subject)
        core = regions.core
        names = core.names[:-1] if core.clock else core.names
        rows = trajectory.rows[:, : len(names)] if self.run else trajectory
        if not (isinstance(rows, np.ndarray) and rows.shape[1:] == (len(names),)):
            rows = [in_order(names, row, "each row of the trajectory") for row in rows]
        self.rows = np.array(rows, float).reshape(-1, len(names))
        usual = self.run.times if self.run else np.arange(len(rows)) * float(core.period)
        self.times = np.array(usual if times is None else times, float)
        timed = len(rows) and self.times.shape == (len(rows),) and np.isfinite(self.times).all()
        if not timed or (np.diff(self.times) < 0).any():
            raise ModelError("a trajectory needs at least one row, and one time for each row, in order.")
        self.times -= self.times[0]
        if core.clock:
            self.rows = np.column_stack([self.rows, self.times])
        self._length = len(self.rows)
        if core.within is not None:  # Nothing is promised of what comes later.
            covered = self.times <= float(core.within) * (1 + _SLACK)
            if covered.sum() == 1 < len(covered):
                raise ModelError(
                    f"only the first row is within the task's time of {float(core.within):g}. Check times."
                )
            self.rows, self.times = self.rows[covered], self.times[covered]
        wrapped = apparent([x for x in core.states if x.periodic])
        turned = regions.values([wrapped.get(x, x) for x in core.symbols], self.rows)
        low, high = np.array([x.box for x in core.states]).T
        self.states = np.where((low <= self.rows) & (self.rows <= high), self.rows, turned)
        self._safe, self._goal = (
            self._read("safe", safe, regions.task.safe if core.tasks else core.in_range),
            self._read("goal", goal, regions.task.goal),
        )
        self._own_safe = safe is None

    def _read(self, key: str, text: str | None, usual: Any) -> Any:
        if text is None:
            return usual
        return g.all_of(*reversed(self.regions.formulation.reader().predicate(key, text)))

    def fail(self, row: int, what: str) -> NoReturn:
        __tracebackhide__ = True
        core, lines = self.regions.core, [f"The trajectory of {self.regions.core.name!r} {what}."]
        heights = self.regions.height(self.states)
        for k in range(max(row - 1, 0), row + 1):
            height = "" if np.isnan(heights[k]) else f", L = {heights[k]:.9g}"
            lines.append(f"  row {k}, time {self.times[k]:.9g}: {named(core.names, self.rows[k])}{height}")
        if self.run and self.run.actions and row:
            lines.append(
                f"  under the action {self.run.actions[min((row - 1) // core.samples, len(self.run.actions) - 1)]}"
            )
        raise AssertionError("\n".join(lines))

    def require(self, good: Array, what: str) -> None:
        __tracebackhide__ = True
        if not good.all():
            self.fail(int(np.argmin(good)), what)

    def require_safe(self, rows: int | None = None) -> None:
        """In the first `rows` rows, and between them if a simulation saw that."""
        __tracebackhide__ = True
        self.require((np.isfinite(self.rows).all(1) & self.regions.holds(self._safe, self.states))[:rows], "is unsafe")
        if self.run and self._own_safe and self.run.outcome in _FAULTS and (rows or len(self.rows)) == self._length:
            self.fail(len(self.rows) - 1, f"ends in an action with a fault: {self.run.outcome}")

    def in_goal(self) -> Array:
        if self._goal is None:
            raise ModelError('this task has no goal. Give one, as in goal="abs(x) <= 0.1".')
        inside = self.regions.holds(self._goal, self.states)
        # The simulator rounds a little differently, and has the last word on where it stopped.
        stopped = self.run is not None and self.run.outcome == "goal" and len(inside) == self._length
        inside[-1] |= stopped and self._goal is self.regions.task.goal
        return inside

    def require_by(self, row: int, within: float | None, what: str) -> None:
        __tracebackhide__ = True
        if within is not None and not self.times[row] <= within * (1 + _SLACK):
            self.fail(row, f"{what} only at time {self.times[row]:.9g}, and the limit is {within:.9g}")


def assert_remains(
    trajectory: Any, subject: Subject | None = None, *, safe: str | None = None, times: Any = None
) -> None:
    """Every state is safe."""
    __tracebackhide__ = True
    _Record(trajectory, subject, times, safe, None).require_safe()


def assert_reaches(
    trajectory: Any, subject: Subject | None = None, *, within: float | None = None, goal: str | None = None,
    safe: str | None = None, times: Any = None,
) -> None:  # fmt: skip
    """Some state is in the goal, no later than `within`, and every state up to it is safe."""
    __tracebackhide__ = True
    record = _Record(trajectory, subject, times, safe, goal)
    inside = record.in_goal()
    first = int(inside.argmax()) if inside.any() else len(inside) - 1
    record.require_safe(first + 1)
    if not inside.any():
        record.fail(first, "ends without reaching the goal")
    record.require_by(first, within, "reaches the goal")


def assert_reaches_and_remains(
    trajectory: Any, subject: Subject | None = None, *, within: float | None = None, goal: str | None = None,
    safe: str | None = None, times: Any = None,
) -> None:  # fmt: skip
    """Every state is safe, and from some time no later than `within`, every state is in the goal.

    If the task itself asks for this, the stay must begin on first entering the goal at the level to be held.
    """
    __tracebackhide__ = True
    record = _Record(trajectory, subject, times, safe, goal)
    inside, core = record.in_goal(), record.regions.core
    record.require_safe()
    if core.promise.keeps_goal and goal is None:
        arrived = np.logical_or.accumulate(inside)
        record.require(~arrived | inside | record.regions.holds(core.tasks[1].safe, record.states), "leaves the goal")
        inside = arrived
    if not inside[-1]:
        left = len(inside) - int(inside[::-1].argmax())
        record.fail(*((left, "leaves the goal for good") if inside.any() else (left - 1, "never reaches the goal")))
    record.require_by(int(np.flatnonzero(np.r_[True, ~inside])[-1]), within, "stays in the goal from here on, but")


def assert_returns(
    trajectory: Any, subject: Subject | None = None, *, every: float, goal: str | None = None,
    safe: str | None = None, times: Any = None,
) -> None:  # fmt: skip
    """Every state is safe, some state is in the goal, and no absence from it lasts longer than `every`.

    An absence runs from the first row outside the goal to the next row inside, or to the end of the record.
    """
    __tracebackhide__ = True
    record = _Record(trajectory, subject, times, safe, goal)
    inside = record.in_goal()
    record.require_safe()
    was_inside = np.r_[True, inside[:-1]]
    away = record.times - np.maximum.accumulate(np.where(was_inside, record.times, 0))
    record.require(away <= every * (1 + _SLACK), f"stays out of the goal for longer than {every:.9g}")
    if not inside.any():
        record.fail(len(inside) - 1, "ends without visiting the goal")


def assert_approaches(
    trajectory: Any, subject: Subject | None = None, *, decay: float | None = None, tolerance: float = 1e-6,
    safe: str | None = None, times: Any = None,
) -> None:  # fmt: skip
    """Every state is safe, and L is at most its first value times exp(-decay t), or (1 - decay)**t for a map.

    `decay` is the task's by default. `tolerance` is relative to the first value of L.
    """
    __tracebackhide__ = True
    record = _Record(trajectory, subject, times, safe, None)
    task = record.regions.task
    rate, by_steps = float(task.decay or 0) if decay is None else decay, record.regions.core.time == "step"
    if task.lyapunov is None or not 0 < rate <= (1 if by_steps else np.inf):
        raise ModelError("this needs task.lyapunov, and a positive decay, which for a map is at most 1.")
    if not 0 <= tolerance < 1:
        raise ModelError(f"tolerance={tolerance}: give a share of the first value of L, from 0 to below 1.")
    record.require_safe()
    height = record.regions.values([task.lyapunov], record.states)[:, 0]
    bound = height[0] * ((1 - rate) ** record.times if by_steps else np.exp(-rate * record.times))
    if not (good := np.abs(height) <= bound + tolerance * abs(height[0])).all():
        row = int(np.argmin(good))
        record.fail(row, f"does not approach at the rate {rate:.9g}: L should be between 0 and {bound[row]:.9g}")


def assert_property(
    trajectory: Any, subject: Subject | None = None, *, actions: int | None = None, times: Any = None
) -> None:
    """The property that the task asks for. Under "remains", the state also keeps to the task's level of L.

    `actions` is the most actions that the goal may take. By default it is the certificate's bound from the first
    state, which holds for descending actions: behind a shield with more freedom, pass that shield's `step_bound`.
    """
    __tracebackhide__ = True
    record = _Record(trajectory, subject, times, None, None)
    regions, core, proof = record.regions, record.regions.core, record.regions.proof
    if not core.tasks:
        raise ModelError(f"{core.name!r} has no [task], so it asks for no property.")
    if actions is None and proof is not None and regions.certificate and regions.certificate.deviations is None:
        heights = regions.height(record.states[: None if core.promise.returns_to_goal else 1])
        if np.isfinite(heights).any():
            actions = proof.steps_from(Fraction(np.nanmax(heights)))
    limit = None if actions is None else actions * float(core.duration)
    if core.promise.ends_at_goal:
        assert_reaches(trajectory, subject, within=limit, times=times)
    elif core.promise.keeps_goal:
        assert_reaches_and_remains(trajectory, subject, within=limit, times=times)
    elif core.promise.returns_to_goal:  # The action under way when the goal is left runs to its end.
        assert_returns(
            trajectory, subject, every=np.inf if limit is None else limit + float(core.duration), times=times
        )
    elif core.promise.decays:
        assert_approaches(trajectory, subject, times=times)
    else:
        record.require_safe()
        if regions.level is not None and regions.task.level is not None:  # L may rise within an action.
            level, turns = exact.nearest(regions.task.level), record.times / float(core.duration)
            between = np.abs(turns - np.round(turns)) > _SLACK
            below = regions.height(record.states) <= level + _SLACK * abs(level)
            record.require(between | below, f"rises above the level {level:.9g}")
