"""One run behind the shield of a promise that ends. It keeps a policy that is proved for the rest of the time."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield.continuous import read_inputs
from safeagent.shield.episode import explain, report, require_finite
from safeagent.shield.horizon.planner import Plan
from safeagent.shield.machine import FLOAT32
from safeagent.shield.memory import BREACH_UNIT, OUTSIDE, SINGLE, Breach, Status
from safeagent.shield.record import OutsideRegion, Record

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


class HorizonEpisode:
    """Made by `Shield.start`, with the interface of `Episode`. `samples` counts those that have passed."""

    spent = 0.0

    @ieee()
    def __init__(
        self, shield: Shield, row: Array, rng: Any, record: Record, single: bool, step: float = 0, spent: float = 0
    ) -> None:
        self.shield, self.record, self._core = shield, record, shield.formulation.core
        self.intervened = self.violated = self.perhaps_done = self._waiting = False
        self.samples, self._rounding = int(step) * self._core.samples, SINGLE * single
        self.action: int | None = None  # After `filter`: that of the menu which is under way, or None for inputs.
        self._decisions = self._left = 0  # The samples left of the action under way.
        self._policy = shield.horizon.proved
        self._plans: dict[int, Plan | None] = {}  # From the present measurement, by their first action.
        self._expected = self._inputs = np.empty(0)
        self._before: Any = None
        self._executed: Any = None
        self._row = np.zeros(len(self._core.states))
        record.episodes += 1
        self.status = self._see(row)
        if self.status == Status.CERTIFIED and not (self._is_start or self._find_policy()):
            self.status = Status.UNCERTIFIED

    @property
    def state(self) -> Array:
        """The last state observed, with angles wrapped."""
        return self._row[: len(self.shield.states)].copy()

    @property
    def parameters(self) -> Array:
        return self._row[len(self.shield.states) :][: len(self.shield.parameters)].copy()

    @property
    def done(self) -> bool:
        """The goal has been entered or, if there is none, the time is up."""
        return self.status == Status.GOAL or self._is_over

    @property
    def step(self) -> int:
        """The actions started so far. Held inputs count by their share of an action, rounded up."""
        return -(-(self.samples + self._left) // self._core.samples)

    @property
    def step_bound(self) -> int | None:
        return None if self._refused else self.shield.step_bound

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample. They are within their limits."""
        if not self._waiting:
            raise ModelError("no action is under way. Call `filter` first, before each sample.")
        require_finite(self.shield, self._inputs.tolist(), self.state)
        return self._inputs.copy()

    @property
    def _is_over(self) -> bool:
        return self.status == Status.CERTIFIED and self.samples >= self.shield.horizon.verifier.samples

    @property
    def _refused(self) -> bool:
        return self.violated or self.status >= OUTSIDE

    def require_start(self) -> None:
        if self._refused:
            self.shield.require_fallback(self.state, self.status)

    def _require_promise(self) -> None:
        self.require_start()
        if self._is_over and self.shield.fallback is None:
            raise OutsideRegion(
                f"the promise has ended, after {self.samples} samples. End the episode, or declare an action for the "
                f"time after it with Shield(..., fallback=...)."
            )

    # Measurements.

    @property
    def _box(self) -> Array:
        return self.shield.horizon.sensing.box(self._row, self._rounding)

    def _see(self, measured: Array) -> Status:
        """Take a measurement. Returns what is sure of it, and CERTIFIED if nothing is."""
        planner, core = self.shield.horizon, self._core
        self._row[: len(measured)], self._plans = measured, {}
        if core.clock:
            self._row[-1] = self.samples
        if not np.isfinite(self._row).all():
            return Status.NOT_FINITE
        self._row = planner.wrapped(self._row[None])[0]
        box = planner.sensing.box(self._row, self._rounding, lenient=True)
        if (box[:, 0] > box[:, 1]).any() or (self._row[planner.sensing.whole] % 1).any():
            return Status.OUT_OF_RANGE
        here = planner.verifier.assess(box, self.samples)
        if here.certain:
            return Status.UNSAFE
        self.perhaps_done |= here.may_have_arrived
        arrived = here.may_have_arrived and planner.verifier.assess(self._box, self.samples).arrived
        return Status.GOAL if arrived else Status.RUNNING if self._left else Status.CERTIFIED

    @property
    def _is_start(self) -> bool:
        """As in any episode, a first measurement that may come from a start is taken to. A guessed setpoint is not."""
        sensing, surely = self.shield.horizon.sensing, bool(self._core.setpoints)
        return not self.samples and sensing.is_start(self._row, self._rounding, surely)

    def _find_policy(self) -> bool:
        """Keep one that is verified from here by itself."""
        verifier = self.shield.horizon.verifier
        for policy in range(verifier.policies):
            if verifier.follow(self._box, self.samples, policy, policy).verified:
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
        if self.status == Status.GOAL:
            return np.flatnonzero(planner.offered(self._row)).tolist() or [0]
        return [self.action] if self._left and self.action is not None else planner.actions_of(self._policy, self._row)

    @property
    def _may_plan(self) -> bool:
        return self.status == Status.CERTIFIED and not self.violated and not self._is_over

    def _plan_for(self, action: int) -> Plan | None:
        if action not in self._plans:
            self._plans[action] = self.shield.horizon.plan(self._box, self.samples, action, self._policy)
        return self._plans[action]

    @ieee()
    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one. This looks for a plan for each that needs one."""
        if not self._is_over:
            self._require_promise()
        settled, actions = self._settled, range(len(self.shield.actions))
        may_plan = self._may_plan and not self._waiting
        return np.array([a in settled or (may_plan and self._plan_for(a) is not None) for a in actions])

    def _adopt(self, plan: Plan) -> None:
        self._policy, self._expected = plan.policy, plan.expected
        if isinstance(plan.first, int):
            self.action, self._left = plan.first, self._core.samples
            self._inputs = self.shield.horizon.law(plan.first, self._row)
        else:
            self.action, self._left, self._inputs = None, 1, plan.first

    def _follow(self, action: int) -> None:
        """Start, or go on with, an action that needs no new plan."""
        if self._left:
            self.action, self._inputs = action, self.shield.horizon.law(action, self._row)
            return
        follow = self.shield.horizon.verifier.follow
        expected = follow(self._box, self.samples, action, None).expected if self._may_plan else np.empty(0)
        self._adopt(Plan(action, self._policy, expected))

    def _filter_action(self, proposal: int) -> int:
        settled = self._settled
        if proposal not in settled and self._may_plan and (plan := self._plan_for(proposal)):
            self._adopt(plan)
            return proposal
        self._follow(action := proposal if proposal in settled else settled[0])
        return action

    def _filter_inputs(self, proposal: Any) -> tuple[Array, bool]:
        planner, given = self.shield.horizon, read_inputs(self._core, proposal)
        if not planner.takes_inputs:
            raise ModelError("these inputs drive a whole number, so this shield takes only named actions.")
        single, action = getattr(proposal, "dtype", None) == FLOAT32, self._settled[0]
        wanted = planner.legal(given, single)
        plan = None
        if self.status == Status.GOAL and not self._refused and np.isfinite(wanted).all():
            plan = Plan(wanted, self._policy, np.empty(0))
        elif self._may_plan:
            safe = planner.law(action, self._row)
            plan = planner.nearest(self._box, self.samples, wanted, safe, single, self._policy)
        if plan is None:
            self._follow(action)
        else:
            self._adopt(plan)
        inputs = self._inputs.astype(FLOAT32 if single and plan else float)
        require_finite(self.shield, inputs.tolist(), self.state)
        return inputs, bool((inputs != given).any())

    @ieee()
    def filter(self, proposal: Any) -> Any:
        """The action to execute, which starts now: the proposal if it is allowed, else that of the kept policy.

        An index or a name gives an index. A sequence of inputs, to be held for one sample, gives an array of inputs:
        the proposal if a plan follows it, and else some on the line to the kept policy's.
        """
        if self._waiting:
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        self._require_promise()
        if type(proposal) is Array and not proposal.ndim:
            proposal = proposal[()]
        result: Any
        if isinstance(proposal, (int, np.integer, str)):
            proposal = self.shield.index(proposal)
            self._executed = result = self._filter_action(proposal)
            self.intervened = result != proposal
        else:
            result, self.intervened = self._filter_inputs(proposal)
            self._executed, proposal = result.tolist(), np.asarray(proposal).tolist()
        self._waiting, self._before = True, self.state.tolist()
        if self.intervened or self._refused:
            event = explain(self._refused, self.status)
            self.record.add((*event, self._decisions, self._before, proposal, self._executed))
        self.record.steps += 1
        self._decisions += 1
        return result

    # The monitor.

    @ieee()
    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples, and run the monitor.

        Raises Violation if the transition contradicts the model.
        """
        state, count = self.shield.read(state, rows=False, singles=True), len(self.shield.states)
        if len(state) > count and (state[count:] != self.parameters).any():
            raise ModelError("parameters do not change in an episode. Start a new one for other values.")
        if samples is not None and not (isinstance(samples, Integral) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        if not self._left:
            raise ModelError("`observe` was called twice in a row. Call `filter` in between.")
        passed, status, earlier = int(samples or self._left), self.status, self.perhaps_done
        promised = not (self._refused or self.done)
        breach = Breach.OVERRAN if passed > self._left else Breach.NONE
        self.samples, self._left, self._waiting = self.samples + passed, max(self._left - passed, 0), False
        self._rounding = max(self._rounding, SINGLE * (state.itemsize == 4))
        seen = self._see(state[:count])
        if not promised:
            self._left *= status == Status.GOAL
            return
        if breach := self._breach(breach, seen, passed, earlier):
            self.violated, self._left = True, 0
            transition = self._before, self._executed, self.state.tolist()
            report(self.shield, self.record, BREACH_UNIT * breach + self.status, self._decisions - 1, *transition)

    def _breach(self, breach: Breach, seen: Status, passed: int, perhaps_ended: bool) -> Breach:
        """What contradicts the plan in the last transition. This sets the status."""
        planner, ends = self.shield.horizon, self._core.promise.ends_at_goal
        expected, self._expected = self._expected[passed - 1 : passed], self._expected[passed:]
        over = self.samples >= planner.verifier.samples
        # A plant that runs whole actions stops at the goal, which may be before the sample that was expected.
        watched = len(expected) and seen != Status.NOT_FINITE and not (passed > 1 and self.perhaps_done)
        if watched and planner.sensing.strays(self._row, self._rounding, expected[0, : len(self.shield.states)]):
            breach = breach or Breach.STRAYED
        if seen >= OUTSIDE and self.samples <= planner.verifier.samples:
            breach = breach or Breach.LEFT
        if over and ends and not self.perhaps_done:
            breach = breach or Breach.STRAYED
        # Where the sensor left open whether the promise had ended, trouble is the evidence that it has.
        ended = seen == Status.GOAL or (over and ends)
        if (breach and perhaps_ended) or (ended and not breach):
            self.status, self._left = Status.GOAL, 0
            return Breach.NONE
        self.status = Status.CERTIFIED if over and not breach else seen
        return breach
