"""Which plans are put to the tube. Only the verifier is believed."""

import threading
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Certificate
from safeagent.certificate.tube import Horizon, Returning
from safeagent.check.realtime.sensing import MAX_TURNS
from safeagent.check.rules.horizon_plan import First, HorizonVerifier, Situation
from safeagent.check.rules.horizon_policy import by_guards
from safeagent.check.rules.invariance_plan import ReturnVerifier
from safeagent.check.rules.measurement import Sensing
from safeagent.check.tube.loop import Unsupported
from safeagent.check.tube.sample import Outcome
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled
from safeagent.shield.continuous import limits, whole_inputs
from safeagent.shield.risk.values import Exactly

Array = np.ndarray

_BISECTIONS = 5


class Plan(NamedTuple):
    first: First
    policy: int
    expected: Array


def _new_verifier(
    core: Core, proof: Horizon | Returning, longest: int, step_bound: int | None, rounding: float
) -> HorizonVerifier | ReturnVerifier:
    try:
        if isinstance(proof, Horizon):
            return HorizonVerifier(core, proof, longest, rounding)
        return ReturnVerifier(core, proof, longest, (step_bound or 0) * core.samples, rounding)
    except Unsupported as error:
        raise ModelError(f"there is no shield for {core.name!r}. {error}") from None


class Planner(threading.local):
    """All that the episodes of one shield share. Each thread makes its own. In a *row*, the time is in samples."""

    def __init__(self, certificate: Certificate, longest: int, step_bound: int | None, tolerance: Fraction) -> None:
        core, proof = certificate.formulation.core, certificate.tasks[0]
        assert isinstance(proof, Horizon | Returning)
        self._verifier_for = cache(partial(_new_verifier, core, proof, longest, step_bound))
        self._exact = self._verifier_for(0.0)
        self.end, self.policies = self._exact.end, self._exact.policies
        self.core, self.proved, self.sensing = core, proof.action, Sensing(core, tolerance)
        counted = {core.clock.symbol: core.clock.symbol * core.period} if core.clock else {}
        self._guards = Exactly(core, g.substitute([action.when for action in core.actions], counted))
        self._laws = [Exactly(core, g.substitute(action.law, counted)) for action in core.actions if core.inputs]
        angles = [y if x.periodic else x.symbol for x, y in zip(core.states, core.settle, strict=True)]
        self.wrapped, self._limits = Compiled(angles, core.symbols), limits(core.inputs)
        whole = whole_inputs(core)
        self.takes_inputs = whole is not None and not any(whole) and not any(u.integer for u in core.inputs)

    def can_wrap(self, row: Array) -> bool:
        """Whether each angle is so near its range that the sensors' error covers the rounding of wrapping it."""
        sensors = self.sensing.sensors[periodic := self.sensing.sensors["periodic"]]
        return bool((abs(row[periodic] - sensors["low"]) <= MAX_TURNS * (sensors["high"] - sensors["low"])).all())

    def assess(self, row: Array, rounding: float, done: int, lenient: bool = False) -> list[Outcome]:
        """One for each of some boxes that together hold every state that fits the measurement."""
        pieces = self.sensing.pieces(row, rounding, lenient)
        boxes = pieces if len(pieces) else [self.sensing.box(row, rounding, lenient=lenient)]
        return [self._exact.assess(Situation(np.sort(box), done)) for box in boxes]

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

    def verify(self, now: Situation, first: First, policy: int) -> Array | None:
        return self._verifier_for(now.rounding).verify(now, first, policy)

    def forecast(self, now: Situation, first: First) -> Array:
        return self._verifier_for(now.rounding).forecast(now, first)

    def plan(self, now: Situation, first: First, likeliest: int) -> Plan | None:
        for policy in sorted(self.policies, key=lambda policy: policy != likeliest):
            if (expected := self.verify(now, first, policy)) is not None:
                return Plan(first, policy, expected)
        return None

    def nearest(self, now: Situation, wanted: Array, safe: Array, single: bool, likeliest: int) -> Plan | None:
        """A plan that begins with the `legal` inputs `wanted`, or else with some on the line to the inputs `safe`."""
        if not np.isfinite(wanted).all():
            return None
        best = self.plan(now, wanted, likeliest)
        for _ in range(0 if best or not np.isfinite(safe).all() else _BISECTIONS):
            middle = self.legal(wanted / 2 + safe / 2, single)
            if plan := self.plan(now, middle, likeliest):
                best, safe = plan, middle
            else:
                wanted = middle
        return best
