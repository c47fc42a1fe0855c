"""What a proof for small noise says about all noise (Perkins 2002, Definition 5.6 and Theorems 5.4 and 8.2)."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from flint import arb

from safeagent.certificate import Certificate, TaskProof
from safeagent.certificate.risk import RiskProof
from safeagent.check.jobs import require
from safeagent.check.rules.any_noise import any_noise_lemmas, covers_any_input
from safeagent.floating import arb_precision
from safeagent.model import exact
from safeagent.model.core import Core, Variable

_PRECISION = 128  # Bits.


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
        with arb_precision(_PRECISION):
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


def small_noise_may_suffice(core: Core, lemmas: Collection[str] = ()) -> bool:
    """Whether a proof for small noise can answer the question, if these of `any_noise_lemmas` are proved.

    Any draw may break a rate of decay, or a time limit. And only a normal or a uniform noise is surely often small.
    """
    if core.by_chance:
        return True
    plain = all(type(noise) is Variable for noise in core.noises)
    return plain and not core.promise.decays and core.within is None and _withstands_any_noise(core, lemmas)


def _withstands_any_noise(core: Core, lemmas: Collection[str]) -> bool:
    needed = any_noise_lemmas(core)
    return needed is not None and all(name in lemmas for name in needed)


def proves_what_is_asked(core: Core, proofs: Sequence[TaskProof], deviations: Fraction | None) -> bool:
    """Whether `proofs`, which hold for noise within `deviations`, prove the task under the noise as it is.

    They do if they are about all the noise, or if the task asks only what one action does with some probability.
    Otherwise (Theorem 5.4), suppose that every state is safe and a start, and that no noise can make an action
    inadmissible. Then every state is certified, so no noise leaves the region, and safety is sure. Suppose also that
    n descending actions reach the goal from every start. Each has small noise with probability p > 0, whatever came
    before, so k n actions miss the goal with probability at most (1 - p**n)**k, and it is reached with probability one.
    """
    if deviations is None or not proofs or core.by_chance:
        return True
    arrives = not core.promise.has_goal or proofs[0].steps_from(proofs[0].top) is not None
    return small_noise_may_suffice(core, proofs[0].lemmas) and arrives


def require_promise(core: Core, certificate: Certificate) -> None:
    """Raise InvalidCertificate unless the certificate's bound on the noise leaves its formulation's promise whole."""
    if any(isinstance(proof, RiskProof) for proof in (*certificate.tasks, *certificate.own)):
        require(core.risk is not None and not certificate.own, "the task states no risk, or is proved twice over")
        require(certificate.deviations is None, "a proof of a risk is about all the noise")
    require(certificate.deviations is None or certificate.deviations > 0, "the bound on the noise is not positive")
    require(
        proves_what_is_asked(core, certificate.tasks, certificate.deviations),
        "the task is proved only for small noise, which makes it neither sure nor reached with probability one",
    )


def deviations_for_inputs(certificate: Certificate) -> Fraction | None:
    """The noise for which a shield must show that an input keeps the guarantee, if no law gave it. None is all noise.

    Arrival with probability one needs every step to withstand any noise, and the lemmas may show that only of the laws.
    """
    core, deviations = certificate.formulation.core, certificate.deviations
    return deviations if deviations is not None and (core.by_chance or covers_any_input(core)) else None


def chance_of(certificate: Certificate) -> Chance | None:
    """None if the certificate's promise is sure."""
    core, k = certificate.formulation.core, certificate.deviations
    if k is None or not certificate.tasks:
        return None
    closed = _withstands_any_noise(core, () if core.by_chance else certificate.tasks[0].lemmas)
    if closed and not core.promise.has_goal and not core.promise.decays:
        return None
    with arb_precision(_PRECISION):
        draws = [
            (exact.ball(k) / arb(2).sqrt()).erf() if noise.deviation else exact.ball(min(k, 1)) for noise in core.noises
        ]
        log10_p = sum((draw.log() for draw in draws), arb(0)) * core.samples / arb(10).log()
        lowest = math.nextafter(float(log10_p.lower()), -math.inf)
    steps = certificate.tasks[0].steps_from(certificate.tasks[0].top)
    return Chance(lowest, steps, steps if closed else None)
