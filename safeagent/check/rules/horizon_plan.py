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

from safeagent.certificate.tube import Horizon
from safeagent.check.rules.horizon import tube_for
from safeagent.check.rules.horizon_policy import Policy, by_guards, first_of, numbers_of_policies, policy_of
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import with_sloped_switches
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable

Array = np.ndarray
First = int | Array  # An action of the menu, or inputs.


class Followed(NamedTuple):
    verified: bool
    expected: Array  # (samples, states, 2): boxes that hold every path after each sample of the first part.


def _any_policy(core: Core, count: int) -> Policy:
    """Its last pick is the number of a policy. One more than those stands for the inputs in the picks before it."""
    policies = [policy_of(core, number) for number in range(count)]
    held = [replace(u, name=f"{u.name} as it is held") for u in core.inputs]
    choice = Variable("the policy", g.ZERO, g.const(count))
    actions = [*(p.action for p in policies), Action("held", tuple(g.clip(u.symbol, u.low, u.high) for u in held))]
    tests = [g.lt(choice.symbol - number - Fraction(1, 2)) for number in range(len(actions))]
    when = g.all_of(*(g.implies(g.equal(choice.symbol, g.const(k)), a.when) for k, a in enumerate(actions)))
    return Policy(first_of("planned", actions, tests, when), (*policies[-1].picks, *held, choice))


class PlanVerifier:
    """For a promise that ends after `samples`. It has its own room to work in, so each thread needs one.

    A box is (states, 2), with the parameters. Its row for the time is not read. Call this under `ieee`.
    """

    def __init__(self, core: Core, proof: Horizon, samples: int) -> None:
        self.core, self.samples = core, samples
        self.policies = by_guards(core) + (by_guards(core) in numbers_of_policies(core))  # How many.
        setting = Setting(core, replace(core.tasks[0], starts=None))
        loop = setting.loop_under(_any_policy(core, self.policies))
        self._tube = tube_for(with_sloped_switches(loop) if proof.sloped else loop, proof)
        self._substeps = max(int(pieces.substeps.max()) for pieces in proof.starts)
        self._constants = np.array([w.box for w in loop.given[len(core.states) :]], float).reshape(-1, 2)
        # The tube takes these for granted. Those on queued inputs and on the parameters' ranges are assumed.
        assumed = {part for x in core.states if x.delayed or x.parameter for part in g.conjuncts(x.contains())}
        self._facts = Function([], [g.all_of(*(set(setting.facts) - assumed))], setting.symbols)

    def _start(self, box: Array, done: int) -> Zonotope:
        box = np.vstack([box, self._constants])
        if self.core.clock:
            box[len(self.core.states) - 1] = exact.bounds(g.const(done * self.core.period))
        return Zonotope.box(*box.T)

    def assess(self, box: Array, done: int) -> Outcome:
        """Whether the box may be admissible, or in the goal."""
        return self._tube.begin(self._start(box, done), done)

    def _advance(self, part: First, samples: int) -> Outcome:
        loose = self._tube.ranges.copy()
        if isinstance(part, int):
            loose[-1] = part
        else:
            loose[-1], loose[-1 - len(part) : -1] = self.policies, part[:, None]
        return self._tube.advance(samples, self._substeps, loose)

    def follow(self, box: Array, done: int, first: First, policy: int | None) -> Followed:
        """With no policy, only the first part is followed, and nothing is verified."""
        core, tube, start = self.core, self._tube, self._start(box, done)
        length = min(core.samples if isinstance(first, int) else 1, self.samples - done)
        expected = np.tile([-np.inf, np.inf], (length, len(core.states), 1))
        outcome = tube.begin(start, done)
        admissible = length > 0 and outcome.fault == Fault.NONE and self._facts.on(start).low[0] == 1
        for boxes in expected:
            if not (outcome := self._advance(first, 1)).samples:
                return Followed(False, expected)
            boxes[:] = np.column_stack([tube.now.low, tube.now.high])[: len(boxes)]
            admissible &= outcome.fault == Fault.NONE
            if outcome.arrived:
                return Followed(bool(admissible), expected)
        if not admissible or policy is None:
            return Followed(False, expected)
        if left := self.samples - done - length:
            outcome = self._advance(policy, left)
        return Followed(outcome.fault == Fault.NONE and (outcome.arrived or not core.promise.has_goal), expected)
