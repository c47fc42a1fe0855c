"""Which plans are put to the tube, and which certificates this shield can run. Only `PlanVerifier` is believed."""

import threading
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from safeagent.certificate import Certificate
from safeagent.certificate.tube import Horizon
from safeagent.check.rules.horizon_plan import First, PlanVerifier
from safeagent.check.rules.horizon_policy import by_guards
from safeagent.check.rules.measurement import Sensing
from safeagent.check.tube.loop import Unsupported
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled
from safeagent.shield.continuous import limits, whole_inputs
from safeagent.shield.freedom import Freedom
from safeagent.shield.risk.values import Exactly

Array = np.ndarray

_BISECTIONS = 5


class Plan(NamedTuple):
    first: First
    policy: int
    expected: Array


def samples_promised(certificate: Certificate, freedom: Freedom, recovery: Any) -> int:
    """When the promise of a proof over a finite time ends. Raises ModelError for what its shield does not cover."""
    core, least = certificate.formulation.core, certificate.step_bound or 0
    if core.time == "continuous":
        raise ModelError(
            "this shield plans sample by sample, and the proof is about continuous feedback. State the period of your "
            "control loop as [timing] period, and prove it again."
        )
    if hidden := [x.name for x in core.states if x.hidden]:
        raise ModelError(
            f"{hidden[0]} is not measured, and this shield plans from each measurement. Estimate it, and declare the "
            f"error of the estimate under [sensor] in place of measured = false."
        )
    if freedom != Freedom(deadline=freedom.deadline) or recovery is not None:
        raise ModelError(
            "under a proof over a finite time, the agent's freedom is the time that is left. Leave out recovery, "
            "free_steps, budget and probability."
        )
    if freedom.deadline is None:
        return core.within_samples or least * core.samples
    if not core.promise.has_goal or freedom.deadline < least:
        promised = f"promises the goal only within {least} actions" if core.promise.has_goal else "has no goal"
        raise ModelError(f"deadline={freedom.deadline}: this certificate {promised}.")
    samples = int(freedom.deadline) * core.samples
    return min(samples, core.within_samples or samples)


class Planner(threading.local):
    """All that the episodes of one shield share. Each thread makes its own. In a *row*, the time is in samples."""

    def __init__(self, certificate: Certificate, samples: int, tolerance: Fraction) -> None:
        core, proof = certificate.formulation.core, certificate.tasks[0]
        assert isinstance(proof, Horizon)
        try:
            self.verifier = PlanVerifier(core, proof, samples)
        except Unsupported as error:
            raise ModelError(f"there is no shield for {core.name!r}. {error}") from None
        self.core, self.proved, self.sensing = core, proof.action, Sensing(core, tolerance)
        counted = {core.clock.symbol: core.clock.symbol * core.period} if core.clock else {}
        self._guards = Exactly(core, g.substitute([action.when for action in core.actions], counted))
        self._laws = [Exactly(core, g.substitute(action.law, counted)) for action in core.actions if core.inputs]
        angles = [y if x.periodic else x.symbol for x, y in zip(core.states, core.settle, strict=True)]
        self.wrapped, self._limits = Compiled(angles, core.symbols), limits(core.inputs)
        whole = whole_inputs(core)
        self.takes_inputs = whole is not None and not any(whole) and not any(u.integer for u in core.inputs)

    def offered(self, row: Array) -> Array:
        return self._guards(row[None])[0] == 1

    def actions_of(self, policy: int, row: Array) -> list[int]:
        """Those that the policy may take."""
        if policy != by_guards(self.core):
            return [policy]
        offered = np.flatnonzero(self.offered(row)).tolist() or [0]
        return offered if self.core.tasks[0].require == "all" else offered[:1]

    def law(self, action: int, row: Array) -> Array:
        return self._laws[action](row[None])[0].clip(*self._limits[:2]) if self._laws else np.empty(0)

    def legal(self, inputs: Array, single: bool) -> Array:
        """As doubles within their limits, which float32 holds exactly if they are `single`."""
        if not single:
            return inputs.clip(*self._limits[:2])
        return inputs.clip(*self._limits[2:]).astype(np.float32).astype(float)

    def plan(self, box: Array, done: int, first: First, likeliest: int) -> Plan | None:
        for policy in sorted(range(self.verifier.policies), key=lambda policy: policy != likeliest):
            if (found := self.verifier.follow(box, done, first, policy)).verified:
                return Plan(first, policy, found.expected)
        return None

    def nearest(self, box: Array, done: int, wanted: Array, safe: Array, single: bool, likeliest: int) -> Plan | None:
        """A plan that begins with the `legal` inputs `wanted`, or else with some on the line to the inputs `safe`."""
        if not np.isfinite(wanted).all():
            return None
        best = self.plan(box, done, wanted, likeliest)
        for _ in range(0 if best or not np.isfinite(safe).all() else _BISECTIONS):
            middle = self.legal(wanted / 2 + safe / 2, single)
            if plan := self.plan(box, done, middle, likeliest):
                best, safe = plan, middle
            else:
                wanted = middle
        return best
