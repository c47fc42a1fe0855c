"""Plans that lead back into an ellipsoid that returns, verified while the loop runs.

A *plan* is a first part as in horizon_plan.py, and then the proof's policy for ever. Its tube must be admissible until
it is in the ellipsoid, from where the proof shows that the policy is, and that it stays in the goal if there is one.
A plan *stays* if its tube is in that goal all along, and otherwise it *leads*. With a step bound of `lead` samples:

    reaches_and_remains   Until `lead`, a plan is in the ellipsoid by then. One that leads departs from the policy only
                          at samples where the state is outside the goal. From `lead` on, every plan stays.
    returns               A plan that leads is in the ellipsoid at most `lead` after the state was last in the goal.

Theorem. Let the true state be in each box, with its parameters and queued inputs in their ranges. A shield that begins
with the policy at a start, and departs from it only for such a plan, keeps the promise and always has an action.

Proof. What is left of a plan is still one. Under reaches_and_remains, the ellipsoid is thus entered by `lead`. Once the
state is in its tube, the kept plan stays in the goal, so no plan that leads can take its place.
"""

import math

import numpy as np

from safeagent.certificate.tube import Returning
from safeagent.check.rules.horizon_plan import First, PlanTube, Situation, any_policy, most_substeps
from safeagent.check.rules.horizon_policy import policy_of
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import settings_for
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Function, Tube
from safeagent.model.core import Core, seen
from safeagent.model.graph import FALSE

Array = np.ndarray


class ReturnVerifier:
    """For plans of at most `longest` samples. It has its own room to work in, so each thread needs one."""

    end = math.inf

    def __init__(self, core: Core, proof: Returning, longest: int, lead: int, rounding: float) -> None:
        self._promise, self._longest, self._lead = core.promise, longest, lead
        self.policies, stays = [proof.action], settings_for(core, proof.centre)
        count, substeps = max(len(core.actions), proof.action + 1), max(proof.substeps, most_substeps(proof))
        # Past a seam, the ellipsoid holds no true state if the law reads that seam. Rounded readings hide that it does.
        action = policy_of(core, proof.action).action
        read, angles = [*action.law, action.when, action.defined], [x for x in core.states if x.periodic]
        wrap_all = stays.goal_reads_seams or (rounding > 0 and seen(angles, read) != read)

        def plan_tube(setting: Setting) -> PlanTube:
            loop = setting.loop_under(any_policy(core, count, rounding), wrap_all)
            return PlanTube(setting, Tube(loop, proof.generators), count, substeps)

        self._staying = plan_tube(stays.kept)
        self._leading = plan_tube(stays.leading) if core.promise.has_goal else self._staying
        self._ellipsoid = Ellipsoid(stays.kept, proof.matrix)
        self._goal = Function([], [core.tasks[0].goal or FALSE], stays.kept.symbols)

    def assess(self, now: Situation) -> Outcome:
        """Whether the box may be admissible, or in the goal."""
        goal = self._goal.on(self._leading.states(now))
        return self._leading.assess(now)._replace(arrived=goal.low[0] == 1, may_have_arrived=goal.high[0] == 1)

    def forecast(self, now: Situation, first: First) -> Array:
        """As `Started.expected`. This verifies nothing."""
        return self._leading.start(now, first, self._longest).expected

    def verify(self, now: Situation, first: First, policy: int) -> Array | None:
        """The forecast if the plan is verified, and otherwise None."""
        keeps, latest = self._promise.keeps_goal, now.done + self._longest
        due = self._lead if keeps else now.last_in_goal + self._lead
        staying = self._returned(self._staying, now, first, min(due, latest) if keeps and now.done < due else latest)
        if staying is not None or not self._promise.has_goal:
            return staying
        expected = self._returned(self._leading, now, first, min(due, latest))
        if expected is None or not keeps or (isinstance(first, int) and first == policy):
            return expected
        departures = (now._replace(box=box) for box in (now.box, *expected[:-1]))
        return None if any(self.assess(each).may_have_arrived for each in departures) else expected

    def _returned(self, plans: PlanTube, now: Situation, first: First, due: int) -> Array | None:
        """The forecast, if the tube is admissible until it is in the ellipsoid, which it is by the sample `due`.

        That test is dear, so it is made ever more rarely.
        """
        admissible, _, expected = plans.start(now, first, self._longest)
        passed, left = len(expected), due - now.done - len(expected)
        while admissible and left >= 0:
            if self._ellipsoid.holds_with_room(plans.tube.now):
                return expected
            samples = min(left, passed // 2 + 1)
            admissible = samples > 0 and plans.advance(self.policies[0], samples).fault == Fault.NONE
            passed, left = passed + samples, left - samples
        return None
