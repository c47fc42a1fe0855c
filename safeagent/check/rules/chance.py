"""What a proof for small noise says about all noise (Perkins 2002, Definition 5.6 and Theorems 5.4 and 8.2)."""

import math
from dataclasses import dataclass

from flint import arb

from safeagent.certificate.evidence import Certificate
from safeagent.check.rules.program import within_limits
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core


@dataclass(frozen=True)
class Chance:
    """Each certified action does as proved with probability p, at least, whatever came before."""

    log10_p: float  # Rounded down.
    steps: int | None  # This many such actions in a row reach the goal from a start.
    retries: int | None  # The same from anywhere, if no noise can take the state out of the certified region.

    def log10_miss(self, actions: int) -> float:
        """log10 of a bound on the probability that the goal is not reached within this many actions."""
        run = self.retries or self.steps
        if not run:
            return 0.0
        tries = actions // run if self.retries else min(1, actions // run)
        miss = (-(arb(self.log10_p) * run * arb(10).log()).exp()).log1p() / arb(10).log() * tries
        return min(0.0, math.nextafter(float(miss.upper()), 0.0)) if miss.is_finite() else 0.0

    def tail(self) -> list[str]:
        if self.retries:
            return [
                f"No noise leaves the region, so the goal is reached with probability one: the chance of missing it "
                f"for {self.retries} k actions is at most (1 - q)**k, "
                f"where log10 q >= {self.retries * self.log10_p:.6g}."
            ]
        if self.steps is None:
            return []
        return [
            f"The goal is reached within {self.steps} actions with probability q, where log10 q >= "
            f"{self.steps * self.log10_p:.6g}. Larger noise may leave the region or the safe set."
        ]


def _withstands_any_noise(core: Core) -> bool:
    """Whether every state is a start, and every action ends in one, whatever the noise."""
    task = core.tasks[0]
    needed = [task.safe, core.in_range, core.defined, core.reset_defined]
    if core.samples > 1 or core.time == "continuous":  # The law is then applied at states that were never proved.
        needed += [within_limits(core, action) for action in core.actions]
    may_escape = core.time != "step" and any(state.low is None or state.high is None for state in core.states)
    return task.starts is None and g.all_of(*needed) is g.TRUE and not may_escape


def chance_of(certificate: Certificate) -> Chance | None:
    """None if the certificate's promise is sure."""
    core, k = certificate.formulation.core, certificate.deviations
    if k is None or not certificate.tasks:
        return None
    draws = [
        (exact.ball(k) / arb(2).sqrt()).erf() if noise.deviation else exact.ball(min(k, 1)) for noise in core.noises
    ]
    log10_p = sum((draw.log() for draw in draws), arb(0)) * core.samples / arb(10).log()
    proof = certificate.tasks[0]
    steps, closed = proof.steps_from(proof.top), proof.method != "table" and _withstands_any_noise(core)
    return Chance(math.nextafter(float(log10_p.lower()), -math.inf), steps, steps if closed else None)
