"""One run behind a shield whose plans follow a policy. It keeps a policy that is proved for the rest of the promise."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.rules.horizon_plan import Situation
from safeagent.check.rules.horizon_setting import MOST_SAMPLES
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.continuous import read_inputs
from safeagent.shield.episode import BaseEpisode
from safeagent.shield.horizon.planner import Plan
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import BREACH_UNIT, HELD, OUTSIDE, SINGLE, WHOLE_ACTION, Breach, Status
from safeagent.shield.record import OutsideRegion, Record

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


class HorizonEpisode(BaseEpisode):
    """Made by `Shield.start`, and used as any `Episode`. `samples` counts those that have passed."""

    _ATTACHED = (*BaseEpisode._ATTACHED, "_timed_row", "_core")

    @ieee()
    def __init__(
        self, shield: Shield, row: Array, rng: Any, record: Record, single: bool, step: float = 0, spent: float = 0
    ) -> None:
        core = shield.formulation.core
        super().__init__(shield, np.zeros(m.ALLOWED + len(core.states) + len(core.inputs)), rng, record, single)
        self.samples = math.ceil(min(step, MOST_SAMPLES + 1)) * core.samples
        self._last_in_goal = self._left = 0  # The samples left of the action under way.
        self._policy, self._expected = shield.horizon.proved, np.empty(0)
        self._memory[m.ACTION] = HELD
        status = self._measure(row)
        if status <= Status.HOLDING and not (self._is_start or self._find_policy()):
            status = Status.UNCERTIFIED
        self._memory[m.STATUS] = status
        self._conclude(status)

    def _attach(self) -> None:
        core = self._core = self.shield.formulation.core
        self._timed_row, self._inputs = np.split(self._memory[m.ALLOWED :], [len(core.states)])
        self._row = self._timed_row[: len(core.states) - bool(core.clock)]
        self._listed = self._row[: len(self.shield.states)].tolist
        self._see = dict.fromkeys([FLOAT32.itemsize, FLOAT64.itemsize], self._observe)
        self._begin, self._hold = self._filter_action, self._filter_inputs

    @property
    def _ruling_tables(self) -> None:
        return None

    @property
    def done(self) -> bool:
        """The promise has ended: its goal has been entered or, if there is none, its time is up."""
        return self._status == Status.GOAL or self._is_over

    @property
    def step(self) -> int:
        """The actions started so far. Held inputs count by their share of an action, rounded up."""
        return -(-(self.samples + self._left) // self._core.samples)

    @property
    def step_bound(self) -> int | None:
        return None if self._refused else self.shield.step_bound

    @property
    def _is_over(self) -> bool:
        return self._status == Status.CERTIFIED and self.samples >= self.shield.horizon.end

    def require_start(self) -> None:
        self._require_promise()

    def _require_time(self) -> None:
        if self._is_over and self.shield.fallback is None:
            raise OutsideRegion(
                f"the promise has ended, after {self.samples} samples. End the episode, or declare an action for the "
                f"time after it with Shield(..., fallback=...)."
            )

    # Measurements.

    @property
    def _rounding(self) -> float:
        return float(self._memory[m.ROUNDING])

    @property
    def _now(self) -> Situation:
        """The monitor excuses a measurement a little beyond a limit. The box then reaches from one to the other."""
        box = self.shield.horizon.sensing.box(self._timed_row, self._rounding)
        return Situation(np.sort(box), self.samples, self._last_in_goal, self._rounding)

    def _measure(self, measured: Array) -> Status:
        """Take a measurement. Returns what is sure of it, and CERTIFIED if nothing is."""
        planner, row = self.shield.horizon, self._timed_row
        self._plans: dict[int, Plan | None] = {}  # From this measurement, by their first action.
        row[: len(measured)], row[len(self._row) :] = measured, self.samples
        if not np.isfinite(row).all():
            return Status.NOT_FINITE
        if not planner.can_wrap(row):
            return Status.OUT_OF_RANGE
        row[:] = planner.wrapped(row[None])[0]
        box = planner.sensing.box(row, self._rounding, lenient=True)
        if (box[:, 0] > box[:, 1]).any() or (row[planner.sensing.whole] % 1).any():
            return Status.OUT_OF_RANGE
        excused = planner.assess(row, self._rounding, self.samples, lenient=True)
        if all(piece.certain for piece in excused):
            return Status.UNSAFE
        near = any(piece.may_have_arrived for piece in excused)
        in_goal = near and all(piece.arrived for piece in planner.assess(row, self._rounding, self.samples))
        if self._core.promise.ends_at_goal:
            self._memory[m.ARRIVED] = near or self.perhaps_done
            if in_goal:
                return Status.GOAL
        self._last_in_goal = self.samples if in_goal else self._last_in_goal
        return Status.RUNNING if self._left else Status.HOLDING if in_goal else Status.CERTIFIED

    @property
    def _is_start(self) -> bool:
        """As in any episode, a first measurement that may come from a start is taken to. A guessed setpoint is not."""
        sensing, surely = self.shield.horizon.sensing, bool(self._core.setpoints)
        return not self.samples and sensing.is_start(self._timed_row, self._rounding, surely)

    def _find_policy(self) -> bool:
        """Keep one that is verified from here by itself."""
        planner = self.shield.horizon
        for policy in planner.policies:
            if planner.verify(self._now, policy, policy) is not None:
                self._policy = policy
                return True
        return False

    # Decisions.

    @property
    def _settled(self) -> list[int]:
        """The actions that need no new plan. The first is taken in place of a proposal that is refused."""
        planner, fallback = self.shield.horizon, self.shield.fallback
        if fallback is not None and (self._refused or self._is_over):
            return [fallback]
        if self._status == Status.GOAL:
            return np.flatnonzero(planner.offered(self._timed_row)).tolist() or [0]
        if self._left and self.action is not None:
            return [self.action]
        return planner.actions_of(self._policy, self._timed_row)

    @property
    def _may_plan(self) -> bool:
        return self._status <= Status.HOLDING and not self.violated and not self._is_over

    def _plan_for(self, action: int) -> Plan | None:
        if action not in self._plans:
            self._plans[action] = self.shield.horizon.plan(self._now, action, self._policy)
        return self._plans[action]

    @ieee()
    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one. This looks for a plan for each that needs one."""
        self._require_promise()
        settled, actions = self._settled, range(len(self.shield.actions))
        may_plan = self._may_plan and not self._waiting
        return np.array([a in settled or (may_plan and self._plan_for(a) is not None) for a in actions])

    def _adopt(self, plan: Plan) -> None:
        self._policy, self._expected = plan.policy, plan.expected
        if isinstance(plan.first, int):
            self._left = self._core.samples
            self._apply(plan.first)
        else:
            self._memory[m.ACTION], self._left, self._inputs[:] = HELD, 1, plan.first

    def _apply(self, action: int) -> None:
        self._memory[m.ACTION], self._inputs[:] = action, self.shield.horizon.law(action, self._timed_row)

    def _follow(self, action: int) -> None:
        """Start, or go on with, an action that needs no new plan."""
        if self._left:
            self._apply(action)
        else:
            expected = self.shield.horizon.forecast(self._now, action) if self._may_plan else np.empty(0)
            self._adopt(Plan(action, self._policy, expected))

    @ieee()
    def _filter_action(self, proposal: int) -> int:
        self._require_time()
        settled = self._settled
        if proposal not in settled and self._may_plan and (plan := self._plan_for(proposal)):
            self._adopt(plan)
            return proposal
        self._follow(action := proposal if proposal in settled else settled[0])
        return action

    @ieee()
    def _filter_inputs(self, proposal: Any) -> tuple[Array, bool]:
        """The proposal if a plan follows it, and else some inputs on the line to those of the kept policy."""
        self._require_time()
        planner, given = self.shield.horizon, read_inputs(self._core, proposal)
        if not planner.takes_inputs:
            raise ModelError("these inputs drive a whole number, so this shield takes only named actions.")
        single, action = getattr(proposal, "dtype", None) == FLOAT32, self._settled[0]
        wanted = planner.legal(given, single)
        plan = None
        if self._status == Status.GOAL and not self._refused and np.isfinite(wanted).all():
            plan = Plan(wanted, self._policy, np.empty(0))
        elif self._may_plan:
            plan = planner.nearest(self._now, wanted, planner.law(action, self._timed_row), single, self._policy)
        if plan is None:
            self._follow(action)
        else:
            self._adopt(plan)
        inputs = self._inputs.astype(FLOAT32 if single and plan else float)
        return inputs, bool((inputs != given).any())

    # The monitor.

    @ieee()
    def _observe(self, state: Array, samples: float) -> int:
        if not self._left:
            raise ModelError("`observe` was called twice in a row. Call `filter` in between.")
        passed = self._left if samples == WHOLE_ACTION else int(samples)
        promised, perhaps_ended = not (self._refused or self.done), self.perhaps_done
        breach = Breach.OVERRAN if passed > self._left else Breach.NONE
        self.samples, self._left = self.samples + passed, max(self._left - passed, 0)
        self._memory[m.ROUNDING] = max(self._rounding, SINGLE * (state.itemsize == 4))
        seen = self._measure(state)
        if not promised:
            self._left *= self._status == Status.GOAL
            return self._status
        breach = breach or self._breach(seen, passed)
        over = self.samples >= self.shield.horizon.end
        ended = seen == Status.GOAL or (over and self._core.promise.ends_at_goal)
        # Where the sensor left open whether the promise had ended, trouble is the evidence that it has.
        if perhaps_ended if breach else ended:
            seen, breach = Status.GOAL, Breach.NONE
        elif over and not breach:
            seen = Status.CERTIFIED
        self._memory[m.STATUS], self._left = seen, 0 if breach or seen == Status.GOAL else self._left
        return BREACH_UNIT * breach + seen

    def _breach(self, seen: Status, passed: int) -> Breach:
        """What contradicts the plan in the last transition."""
        planner = self.shield.horizon
        expected, self._expected = self._expected[passed - 1 : passed], self._expected[passed:]
        # A plant that runs whole actions stops at the goal, which may be before the sample that was expected.
        watched = len(expected) and seen != Status.NOT_FINITE and not (passed > 1 and self.perhaps_done)
        if watched and planner.sensing.strays(self._timed_row, self._rounding, expected[0, : len(self.shield.states)]):
            return Breach.STRAYED
        if seen >= OUTSIDE and self.samples <= planner.end:
            return Breach.LEFT
        late = self.samples >= planner.end and self._core.promise.ends_at_goal and not self.perhaps_done
        return Breach.STRAYED if late else Breach.NONE
