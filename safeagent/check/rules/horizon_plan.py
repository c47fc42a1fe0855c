"""Plans for the time that is left of a promise, verified while the loop runs.

A *plan* is one action of the menu, or inputs that are held for one sample, and then one policy until the end. It is
*verified* from a box, after so many samples, if its tube is admissible to the last sample or, with a goal, until that
is entered by then.

Theorem. If the true state is in the box, with its queued inputs within their limits, the plan keeps what is left of
the promise, and once its first part has run, its policy alone does. So a shield that begins with the proof's policy at
a start, and changes it only for a verified plan, keeps the promise and always has an action.
"""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate.tube import Horizon, TubeProof
from safeagent.check.rules.horizon import tube_for
from safeagent.check.rules.horizon_policy import Policy, by_guards, first_of, numbers_of_policies, policy_of
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import with_sloped_switches
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable, seen

Array = np.ndarray
First = int | Array  # An action of the menu, or inputs.


class Situation(NamedTuple):
    box: Array  # (states, 2), with the parameters. It holds the true state. Its row for the time is not read.
    done: int  # The samples that have passed,
    last_in_goal: int = 0  # and how many had when the state was last known to be in the goal.
    rounding: float = 0.0  # The relative error of measurements that pass through float32. Verifiers are made for one.


def most_substeps(proof: TubeProof) -> int:
    """That any of the proof's tubes from the starts takes in a sample."""
    return max((int(pieces.substeps[pieces.samples > 0].max(initial=1)) for pieces in proof.starts), default=1)


def _with_rounded_readings(core: Core, policy: Policy, rounding: float) -> Policy:
    """It reads measurements with this relative error, which may take one across a jump of a law, or across a seam."""
    readings, picks, most = {}, [], g.const(Fraction(rounding))
    states = [x for x in core.states if not (x.integer or x.clock)]
    for x in states:
        picks.append(pick := Variable(f"the rounding of {x.name}", -most, most))
        if x.periodic:
            readings[x.symbol] = x.symbol + Fraction(max(map(abs, x.box))) * pick.symbol
        else:
            readings |= {part: part + part * pick.symbol for part in (x.symbol, x.error.symbol)}
    action, angles = policy.action, [x for x in states if x.periodic]
    *law, when, defined = g.substitute(seen(angles, [*action.law, action.when, action.defined]), readings)
    return Policy(Action(action.name, tuple(law), when, defined), (*picks, *policy.picks))


def any_policy(core: Core, count: int, rounding: float) -> Policy:
    """Its last pick is the number of a policy. One more than those stands for the inputs in the picks before it."""
    policies = [policy_of(core, number) for number in range(count)]
    held = [replace(u, name=f"{u.name} as it is held") for u in core.inputs]
    choice = Variable("the policy", g.ZERO, g.const(count))
    actions = [*(p.action for p in policies), Action("held", tuple(g.clip(u.symbol, u.low, u.high) for u in held))]
    tests = [g.lt(choice.symbol - number - Fraction(1, 2)) for number in range(len(actions))]
    when = g.all_of(*(g.implies(g.equal(choice.symbol, g.const(k)), a.when) for k, a in enumerate(actions)))
    policy = Policy(first_of("planned", actions, tests, when), (*policies[-1].picks, *held, choice))
    return _with_rounded_readings(core, policy, rounding) if rounding else policy


class Started(NamedTuple):
    """The first part of a plan."""

    admissible: bool
    arrived: bool  # Every path has entered a goal at which the promise ends.
    expected: Array  # (samples, states, 2): boxes that hold every path after each of its samples.


class PlanTube:
    """A tube that can follow held inputs, and each of the first `policies` policies. Call it under `ieee`."""

    def __init__(self, setting: Setting, tube: Tube, policies: int, substeps: int) -> None:
        core = self._core = setting.core
        self.tube, self._policies, self._substeps = tube, policies, substeps
        self._constants = np.array([w.box for w in setting.given[len(core.states) :]], float).reshape(-1, 2)
        # The tube takes these for granted. Those on queued inputs and on the parameters' ranges are assumed.
        assumed = {part for x in core.states if x.delayed or x.parameter for part in g.conjuncts(x.contains())}
        self._facts = Function([], [g.all_of(*(set(setting.facts) - assumed))], setting.symbols)
        # Nobody vouches for a setpoint, which may be the shield's own guess. So its range is tested.
        chosen = {name for setpoint in core.setpoints for name in setpoint.states}
        self._least, self._most = np.array([x.box if x.name in chosen else (-np.inf, np.inf) for x in core.states]).T

    def states(self, now: Situation) -> Zonotope:
        box = np.vstack([now.box, self._constants])
        if self._core.clock:
            box[len(self._core.states) - 1] = exact.bounds(g.const(now.done * self._core.period))
        return Zonotope.box(*box.T)

    def assess(self, now: Situation) -> Outcome:
        """Whether the box may be admissible, or in the goal."""
        return self.tube.begin(self.states(now), now.done)

    def advance(self, part: First, samples: int) -> Outcome:
        loose = self.tube.ranges.copy()
        if isinstance(part, int):
            loose[-1] = part
        else:
            loose[-1], loose[-1 - len(part) : -1] = self._policies, part[:, None]
        return self.tube.advance(samples, self._substeps, loose)

    def start(self, now: Situation, first: First, most: int) -> Started:
        """Follow the first part of a plan, for no more than `most` samples."""
        core, tube, states = self._core, self.tube, self.states(now)
        length = max(0, min(core.samples if isinstance(first, int) else 1, most))
        expected = np.tile([-np.inf, np.inf], (length, len(core.states), 1))
        outcome = tube.begin(states, now.done)
        admissible = length > 0 and outcome.fault == Fault.NONE and bool(self._facts.on(states).low[0] == 1)
        admissible &= bool(((self._least <= now.box.T) & (self._most >= now.box.T)).all())
        for boxes in expected:
            if not (outcome := self.advance(first, 1)).samples:
                return Started(False, False, expected)
            states = tube.now
            boxes[:] = np.column_stack([states.low, states.high])[: len(boxes)]
            admissible &= outcome.fault == Fault.NONE
            if outcome.arrived:
                return Started(admissible, True, expected)
        return Started(admissible, False, expected)


class HorizonVerifier:
    """For a promise that ends after `end` samples. It has its own room to work in, so each thread needs one."""

    def __init__(self, core: Core, proof: Horizon, end: int, rounding: float) -> None:
        self.end, self._has_goal = end, core.promise.has_goal
        self.policies = range(by_guards(core) + (by_guards(core) in numbers_of_policies(core)))
        setting = Setting(core, replace(core.tasks[0], starts=None))
        loop = setting.loop_under(any_policy(core, len(self.policies), rounding))
        tube = tube_for(with_sloped_switches(loop) if proof.sloped else loop, proof)
        self._plans = PlanTube(setting, tube, len(self.policies), most_substeps(proof))

    def assess(self, now: Situation) -> Outcome:
        return self._plans.assess(now)

    def forecast(self, now: Situation, first: First) -> Array:
        """As `Started.expected`. This verifies nothing."""
        return self._plans.start(now, first, self.end - now.done).expected

    def verify(self, now: Situation, first: First, policy: int) -> Array | None:
        """The forecast if the plan is verified, and otherwise None."""
        admissible, arrived, expected = self._plans.start(now, first, self.end - now.done)
        if admissible and not arrived and (left := self.end - now.done - len(expected)):
            outcome = self._plans.advance(policy, left)
            admissible, arrived = outcome.fault == Fault.NONE, outcome.arrived
        return expected if admissible and (arrived or not self._has_goal) else None
