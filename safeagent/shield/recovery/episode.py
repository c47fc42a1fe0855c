"""One run behind a shield with recovery.

At any time either the true state is certified, and the certificate's own rule decides as in a plain episode, or a plan
is kept that is verified for the true state. A proposal that neither allows gets a plan of its own, or is refused.
"""

from __future__ import annotations

import math
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.rules.recovery_tube import HELD, Ending
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.continuous import read_inputs
from safeagent.shield.episode import BREACH_UNIT, explain, report, require_finite
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import OUTSIDE, SINGLE, WHOLE_ACTION, Breach, Status
from safeagent.shield.record import Record
from safeagent.shield.recovery.planner import Origin, Plan, without_actions
from safeagent.shield.recovery.stepper import Stepper

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray
_PERHAPS = 0.5  # In memory[ARRIVED].


class RecoveryEpisode:
    """Made by `Shield.start`, with the interface of `Episode`. `plan` has the actions that it would fall back on."""

    @ieee()
    def __init__(
        self, shield: Shield, row: Array, rng: Any, record: Record, single: bool, step: float = 0, spent: float = 0
    ) -> None:
        self.shield, self.record, self._core = shield, record, shield.formulation.core
        self._laws = Stepper(shield.recoverer.laws)
        self._certificate = None if shield.plain is None else Stepper(shield.plain)
        self._counts = np.zeros(m.ALLOWED)
        self._ruling: Stepper | None = None  # The certificate, while the true state is certified.
        self._kept: Plan | None = None
        self._rng = np.random.default_rng(rng) if shield.freedom.probability is not None else None
        self.intervened = self.violated = self._waiting = False
        self._status = self._decisions = 0
        self._action, self._left, self._elapsed = HELD, 0, 0  # Of the action under way, if it is a plan's.
        self._inputs = self._expected = np.empty(0)
        self._before: Any = None
        self._executed: Any = None
        self._plans: dict[int, Plan | None] = {}  # From the present measurement, by their first action.
        sensing = shield.recoverer.sensing
        self._estimate = sensing.first_estimate
        self._memory[[m.ROUNDING, m.STEP, m.SPENT]] = SINGLE * single, step, spent
        whole = np.zeros(len(self._core.states))
        whole[sensing.told] = row
        record.episodes += 1
        self._toss()
        self._enter(whole)
        self._first_value = self._value(m.HIGHEST) if self._status < OUTSIDE else None

    def require_start(self) -> None:
        """Raise OutsideRegion unless an episode may begin with this one's first state."""
        if self._ruling is not None:
            self._ruling.shield.require_in_time(self._memory)
        self._require_promise()

    @property
    def _memory(self) -> Array:
        """Where the clock is kept."""
        return self._certificate.memory if self._certificate else self._counts

    @property
    def _row(self) -> Array:
        return (self._ruling or self._laws).row

    @property
    def state(self) -> Array:
        """The last state observed, with angles wrapped."""
        return self._row[self.shield.recoverer.sensing.told[: len(self.shield.states)]]

    @property
    def estimate(self) -> Array:
        """(states that are not measured, 2): bounds on each of them."""
        return self._estimate.copy()

    @property
    def parameters(self) -> Array:
        """The value of each of the shield's `parameters`. A setpoint is where the kept plan has put it."""
        return self._row[len(self._row) - len(self.shield.parameters) :].copy()

    @property
    def plan(self) -> list[int]:
        """The actions of the kept plan that have yet to start. After them the certificate takes over."""
        return [] if self._kept is None else self._kept.actions.tolist()

    @property
    def value(self) -> float:
        """That of the kept plan: L at its end plus δ for each action. With none it is L, and with no goal infinite."""
        return math.inf if (value := self._value()) is None else float(value)

    @property
    def status(self) -> Status:
        return Status(self._status)

    @property
    def done(self) -> bool:
        """The goal has been entered, and the task asks nothing more."""
        return self._status == Status.GOAL

    @property
    def perhaps_done(self) -> bool:
        """As `done`, or else a sensor has left it open."""
        return self._core.promise.ends_at_goal and bool(self._memory[m.ARRIVED])

    @property
    def action(self) -> int | None:
        """After `filter`: the action of the menu that is under way, or None if inputs are held."""
        action = int(self._memory[m.ACTION]) if self._ruling else self._action
        return None if action == HELD else action

    @property
    def step(self) -> int:
        """The actions started so far. Held inputs count by their share of an action, rounded up."""
        return int(self._memory[m.STEP] - self._memory[m.SAMPLES_HELD] // -self._core.samples)

    @property
    def spent(self) -> float:
        """How much of the budget has been charged."""
        return float(self._memory[m.SPENT])

    @property
    def step_bound(self) -> int | None:
        """How many actions, in all, reach the goal from this episode's first state. None if no bound is sure."""
        return None if self.violated or self._first_value is None else self.shield.bound_from(self._first_value)

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample. They are within their limits."""
        if not self._waiting:
            raise ModelError("no action is under way. Call `filter` first, before each sample.")
        inputs = self._ruling.inputs if self._ruling else self._inputs
        require_finite(self.shield, inputs.tolist(), self.state)
        return inputs.copy()

    @property
    def _refused(self) -> bool:
        return self.violated or self._status >= OUTSIDE

    def _require_promise(self) -> None:
        if self._refused:
            self.shield.require_fallback(self.state, self._status)

    # Plans.

    def _origin(self) -> Origin:
        row = self._row.copy()
        return Origin(row, self.shield.recoverer.sensing.box(row, self._memory[m.ROUNDING], self._estimate))

    def _value(self, bound: int = m.LOWEST) -> Fraction | None:
        """That of the kept plan, or under the certificate a bound on L. None if there is no goal."""
        clock = self.shield.recoverer.clock
        if clock.progress is None:
            return None
        if self._kept is not None:
            return clock.value(self._kept.end, len(self._kept.actions))
        value = float(self._memory[bound])
        if math.isfinite(value):
            return max(Fraction(value), clock.progress.floor)
        return clock.progress.floor if bound == m.LOWEST else None

    @property
    def _next(self) -> int | None:
        """The action that needs no new plan. None if the certificate rules."""
        if self._refused:
            return self.shield.fallback
        if self._left:
            return self._action
        if self._kept is None:
            return None
        return int(self._kept.actions[0]) if len(self._kept.actions) else self.shield.recoverer.lasting_action

    @property
    def _may_plan(self) -> bool:
        """Not within an action, and not in a goal, which is left to the certificate."""
        return self._status == Status.CERTIFIED and not self.violated and not self._memory[m.PHASE]

    def _plan_for(self, action: int) -> Plan | None:
        if action not in self._plans:
            recoverer, origin = self.shield.recoverer, self._origin()
            planner, ceiling = recoverer.planner, recoverer.clock.ceiling(self._memory, self._value(), False)
            origin = origin if planner.setpoints.read_by[action] else planner.moved(origin)
            self._plans[action] = planner.plan(origin, ceiling, action)
        return self._plans[action]

    def _keep(self, plan: Plan) -> None:
        self._kept, self._ruling = plan, None
        self._laws.resume(plan.row)

    def _adopt(self, plan: Plan) -> None:
        """Start the first action of a new plan, or its inputs."""
        clock, holds, kept = self.shield.recoverer.clock, plan.inputs is not None, self._value()
        clock.begin(self._memory, holds, kept, clock.value(plan.end, len(plan.actions), holds))
        self._keep(plan if holds else plan._replace(actions=plan.actions[1:]))
        self._expected, self._elapsed = plan.expected, 0
        if plan.inputs is not None:
            self._action, self._left, self._inputs = HELD, 1, plan.inputs
        else:
            self._action, self._left = int(plan.actions[0]), self._core.samples
            self._inputs = self._laws.law(self._action, plan.row)

    def _follow(self, action: int) -> None:
        """Go on with an action that needs no new plan."""
        recoverer = self.shield.recoverer
        if not self._left:
            recoverer.clock.begin(self._memory, False, None, None)
            self._action, self._left, self._elapsed = action, self._core.samples, 0
            if self._kept is not None:
                self._kept = self._kept._replace(actions=self._kept.actions[1:])
                self._expected = recoverer.planner.expect(self._origin().box, action)
        self._inputs = self._laws.law(action, self._row.copy())

    def _hand_over(self, row: Array) -> int:
        """Let the certificate rule, if it accepts the measurement. Returns the status that it finds."""
        assert self._certificate is not None
        if (status := self._certificate.resume(row) % BREACH_UNIT) < OUTSIDE:
            self._ruling, self._kept, self._status = self._certificate, None, status
        else:
            self._memory[m.PHASE] = 0
        return status

    def _enter(self, row: Array) -> None:
        """Find out what can be promised from a measurement, with nothing known of the past."""
        recoverer, self._ruling, self._kept, self._left = self.shield.recoverer, None, None, 0
        planner, sensing, progress = recoverer.planner, recoverer.sensing, recoverer.clock.progress
        self._laws.resume(row)
        row = self._row.copy()
        if self._certificate is not None and self._hand_over(row) < OUTSIDE and not self._may_plan:
            return
        # As in a plain episode, a first measurement that may come from a start is taken to. But what is a start depends
        # on the setpoints, and those may be the shield's own guess.
        trusting, accepted = not self._core.setpoints, self._ruling
        self._ruling = accepted if trusting else None
        if self._ruling is None:
            self._status = self._fault(row)
            if self._status != Status.UNCERTIFIED:
                return
        origin, ceiling = self._origin(), recoverer.clock.in_time(self.step)
        if (here := planner.assess(origin.box)).verified and (accepted or self._certificate is None):
            self._ruling, self._status = accepted, Status.CERTIFIED
            self._kept = None if accepted else without_actions(origin, here.value)
            return
        if self._ruling is not None and progress is not None:  # It may be a start, whose step bound must hold.
            ceiling = self._value()
        plan = planner.plan(origin, ceiling)
        if plan is None and (moved := planner.moved(origin)) is not origin:
            plan = planner.plan(moved, ceiling)
        if plan is None and self._ruling is None and recoverer.lasting_action is not None:
            is_start = sensing.is_start(row, self._memory[m.ROUNDING], self._estimate, surely=not trusting)
            plan = without_actions(origin, 0.0) if is_start else None
        if plan is not None:
            self._keep(plan)
            self._status = Status.CERTIFIED

    def _fault(self, row: Array) -> Status:
        """What is surely wrong with a measurement. UNCERTIFIED if nothing is."""
        recoverer = self.shield.recoverer
        sensing, rounding = recoverer.sensing, self._memory[m.ROUNDING]
        if not np.isfinite(row).all():
            return Status.NOT_FINITE
        # A setpoint that is not allowed may still be moved.
        box = recoverer.planner.moved(Origin(row, sensing.box(row, rounding, self._estimate))).box
        low, high = sensing.ranges.T
        angles = [k for k, x in enumerate(self._core.states) if x.periodic and not low[k] <= row[k] <= high[k]]
        if angles or (box[:, 0] > high).any() or (box[:, 1] < low).any() or (row[sensing.whole] % 1).any():
            return Status.OUT_OF_RANGE
        excluded = recoverer.planner.assess(box).ending == Ending.EXCLUDED
        return Status.UNSAFE if excluded else Status.UNCERTIFIED

    # Decisions.

    def _is_settled(self, action: int) -> bool:
        """Whether an action is allowed with no new plan."""
        if self._ruling is not None:
            return bool(self._ruling.allowed[action])
        return bool(self._laws.allowed[action]) if self.done and not self._refused else action == self._next

    @ieee()
    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one. This looks for a plan for each that needs one."""
        self._require_promise()
        may_plan = self._may_plan and not self._waiting
        actions = range(len(self.shield.actions))
        return np.array([self._is_settled(a) or (may_plan and self._plan_for(a) is not None) for a in actions])

    @ieee()
    def filter(self, proposal: Any) -> Any:
        """The action to execute, which starts now: the proposal if it is allowed, else that of the kept plan.

        An index or a name gives an index. A sequence of inputs, to be held for one sample, gives an array of inputs:
        a copy of the proposal, bit for bit, if it leaves the state recoverable, and else the nearest found that do.
        """
        if self._waiting:
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        self._require_promise()
        if type(proposal) is Array and not proposal.ndim:
            proposal = proposal[()]
        before, status = self._told(), self._status
        result: Any
        executed: Any
        if isinstance(proposal, (int, np.integer, str)):
            proposal = self.shield.index(proposal)
            executed = result = self._filter_action(proposal)
            changed = executed != proposal
        else:
            result, changed = self._filter_inputs(proposal)
            executed = result.tolist()
            if changed:
                require_finite(self.shield, executed, self.state)
                proposal = np.asarray(proposal).tolist()
        self._waiting, self.intervened, self._before, self._executed = True, changed, before, executed
        if changed or self._refused:
            self.record.add((*explain(self._refused, status), self._decisions, before, proposal, executed))
        self.record.steps += 1
        self._decisions += 1
        return result

    def _told(self) -> list[float]:
        told: list[float] = (self._ruling.row[: len(self.shield.states)] if self._ruling else self.state).tolist()
        return told

    def _filter_action(self, proposal: int) -> int:
        if not self._is_settled(proposal) and self._may_plan and (plan := self._plan_for(proposal)):
            self._adopt(plan)
        elif self._ruling is not None:
            return self._ruling.begin(proposal)
        else:
            self._follow(self._laws.begin(proposal) if (action := self._next) is None else action)
        return self._action

    def _filter_inputs(self, proposal: Any) -> tuple[Array, bool]:
        recoverer, ruling = self.shield.recoverer, self._ruling
        if not recoverer.takes_inputs:
            raise ModelError("these inputs drive a whole number, so a shield with recovery takes only named actions.")
        if ruling is not None:
            untouched = ruling.memory.copy()
            answer, changed = ruling.shield.held_inputs.filter(ruling.memory, proposal)
            if not changed or not self._may_plan:
                return answer, changed
            answered, ruling.memory[:] = ruling.memory.copy(), untouched
        given = read_inputs(self._core, proposal)
        single, planner = getattr(proposal, "dtype", None) == FLOAT32, recoverer.planner
        wanted = planner.legal(given, single)
        if self.done and not self._refused and np.isfinite(wanted).all():
            recoverer.clock.begin(self._memory, True, None, None)
            self._action, self._left, self._inputs = HELD, 1, wanted
            return wanted.astype(FLOAT32 if single else FLOAT64), bool((wanted != given).any())
        action = self._next
        if ruling is None:
            action = self._laws.begin(0) if action is None else action
            answer = self._laws.law(action, self._row.copy())
        plan = None
        if self._may_plan and (ruling is None or (answer != wanted).any()):
            ceiling = recoverer.clock.ceiling(self._memory, self._value(), True)
            plan = planner.nearest(planner.moved(self._origin()), ceiling, wanted, answer.astype(float), single)
        if plan is not None and plan.inputs is not None:
            distances = (((np.array([plan.inputs, answer]) - wanted) / planner.verifier.scales) ** 2).sum(axis=1)
            if not distances[1] < distances[0]:
                inputs = plan.inputs.astype(FLOAT32 if single else FLOAT64)
                self._start_inputs(plan, inputs)
                return inputs, bool((plan.inputs != given).any())
        if ruling is not None:
            ruling.memory[:] = answered
            return answer, True
        assert action is not None
        self._follow(action)
        exact = single and (answer.astype(FLOAT32) == answer).all()
        return answer.astype(FLOAT32) if exact else answer, bool((answer != given).any())

    def _start_inputs(self, plan: Plan, inputs: Array) -> None:
        """Under the certificate if it allows them, so that the same inputs lead to the same episode when proposed."""
        if (ruling := self._ruling) is not None:
            untouched = ruling.memory.copy()
            if not ruling.shield.held_inputs.filter(ruling.memory, inputs)[1]:
                return
            ruling.memory[:] = untouched
        self._adopt(plan)

    # Observations.

    def _toss(self) -> None:
        if self._rng is not None and self._memory[m.SAMPLES_HELD] % self._core.samples == 0:
            self._memory[m.COIN] = self._rng.random()

    @ieee()
    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples, and run the monitor.

        Raises Violation if the transition contradicts the model, and OutsideRegion if nothing is allowed.
        """
        shield, count = self.shield, len(self.shield.states)
        if not (type(state) is Array and state.shape == (count,) and state.dtype in (FLOAT64, FLOAT32)):
            state = shield.read(state, rows=False, singles=True)
            if len(state) > count and (state[count:] != self.parameters).any():
                raise ModelError("only the shield changes parameters in an episode. Start a new one for other values.")
            state = state[:count]
        if samples is not None and not ((type(samples) is int or isinstance(samples, Integral)) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        if self._kept is not None and not self._left:
            raise ModelError("`observe` was called twice in a row. Call `filter` in between.")
        self._toss()
        self._waiting, self._plans = False, {}
        if self._ruling is not None:
            breach, self._status = divmod(self._ruling.see(state, samples or WHOLE_ACTION), BREACH_UNIT)
            if not breach and self._status < OUTSIDE:
                return
            self._laws.resume(self._ruling.row)
        else:
            if state.itemsize == 4:
                self._memory[m.ROUNDING] = SINGLE
            row = self._row.copy()
            row[shield.recoverer.sensing.told[:count]] = state
            self._laws.resume(row)
            breach = self._advance(samples or self._left)
        if breach:
            self.violated, self._ruling, self._kept, self._left = True, None, None, 0
            code = BREACH_UNIT * breach + self._status
            report(shield, self.record, code, self._decisions - 1, self._before, self._executed, self.state.tolist())
        elif self._status >= OUTSIDE and not self.violated:
            self._enter(self._laws.row.copy())
        self._require_promise()

    def _advance(self, samples: int) -> int:
        """So many samples of a plan's action have passed. Returns the Breach, and sets the status."""
        recoverer, plan, row, left = self.shield.recoverer, self._kept, self._row.copy(), self._left
        sensing, rounding = recoverer.sensing, self._memory[m.ROUNDING]
        self._left, self._elapsed = max(left - samples, 0), self._elapsed + min(samples, left)
        if plan is None:  # Nothing is promised any more.
            self._left = 0
            return Breach.NONE
        ends, earlier = self._core.promise.ends_at_goal, bool(self._memory[m.ARRIVED])
        expected, finished = self._expected[self._elapsed - 1], not self._left and not len(plan.actions)
        self._estimate = sensing.estimate(expected)
        self._status = Status.RUNNING if self._left else Status.CERTIFIED
        if not np.isfinite(row).all():
            self._status = Status.NOT_FINITE
            return Breach.LEFT
        box = sensing.lenient_box(row, rounding, self._estimate)
        here = recoverer.planner.assess(box)
        breach = Breach.OVERRAN if samples > left else Breach.NONE
        # A plant that runs whole actions stops at the goal, which may be before the sample that was expected.
        stopped = ends and here.near_goal and min(samples, left) > 1
        if sensing.strays(row, rounding, expected) or (box[:, 0] > box[:, 1]).any():
            breach = breach or Breach.STRAYED
        if here.ending == Ending.EXCLUDED:
            self._status, breach = Status.UNSAFE, breach or Breach.LEFT
        if ends and here.near_goal:
            self._memory[m.ARRIVED] = _PERHAPS
        # Where the sensor left open whether the promise had ended, trouble is the evidence that it has.
        excused = ends and breach and (earlier or (stopped and breach == Breach.STRAYED))
        arrived = here.ending == Ending.ARRIVED or (finished and plan.end == -math.inf)
        if excused or (arrived and not breach):
            self._memory[m.ARRIVED], self._status, self._kept, self._left = 1, Status.GOAL, None, 0
            return Breach.NONE
        if breach or self._left or self._certificate is None:
            return breach
        value, kept = recoverer.clock.value(here.value, 0) if here.verified else None, self._value()
        if not finished and not (here.verified and (value is None or kept is None or value <= kept)):
            return Breach.NONE
        # Only the lasting action of a proof may end with the measurement still outside its table.
        if (status := self._hand_over(row)) >= OUTSIDE and finished and recoverer.lasting_action is None:
            self._status = status
            return Breach.LEFT
        return Breach.NONE
