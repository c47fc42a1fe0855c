"""Which certificates this shield runs, and how long its plans are."""

from numbers import Integral
from typing import Any

from safeagent.certificate import Certificate
from safeagent.certificate.tube import Horizon, Returning
from safeagent.check.rules.horizon import actions_to_goal
from safeagent.check.rules.horizon_policy import by_guards
from safeagent.check.rules.horizon_setting import MOST_SAMPLES
from safeagent.model.errors import ModelError
from safeagent.shield.freedom import Freedom
from safeagent.shield.recovery.settings import USUAL

ONLY_IN_EPISODES = (
    "a shield over a finite time, or over tubes that follow `when` or stay in a goal, runs only through `start` or a "
    "Gymnasium wrapper."
)


def follows_a_policy(certificate: Certificate) -> bool:
    """Recovery, which is quicker, runs the ellipsoids that one action keeps for ever, with no goal."""
    core, proof = certificate.formulation.core, certificate.tasks[0]
    if isinstance(proof, Returning):
        return core.promise.has_goal or core.within is not None or proof.action == by_guards(core)
    return isinstance(proof, Horizon)


def step_bound_of(certificate: Certificate, deadline: int | None) -> int | None:
    """The deadline or, with none, all the time that the task gives, or else that the proof needs."""
    core = certificate.formulation.core
    if not core.promise.has_goal:
        return None
    limits = [deadline, None if core.within_samples is None else actions_to_goal(core, core.within_samples)]
    return min((int(limit) for limit in limits if limit is not None), default=certificate.step_bound)


def longest_plan(certificate: Certificate, freedom: Freedom, recovery: Any) -> int:
    """In samples. A promise that ends does so then. Raises ModelError for what this shield does not cover."""
    core, proof = certificate.formulation.core, certificate.tasks[0]
    _require_measured_samples(certificate)
    _require_freedom(certificate, freedom)
    if isinstance(proof, Horizon):
        if recovery is not None:
            raise ModelError("under a proof over a finite time, each plan lasts to its end. Leave recovery out.")
        samples = (step_bound_of(certificate, freedom.deadline) or 0) * core.samples
        return min(samples, core.within_samples or samples) if core.promise.has_goal else core.within_samples or 0
    assert isinstance(proof, Returning)
    if recovery is None:
        return max(USUAL, core.samples, 2 * proof.samples, (certificate.step_bound or 0) * core.samples)
    if (
        isinstance(recovery, bool)
        or not isinstance(recovery, Integral)
        or not core.samples <= int(recovery) <= MOST_SAMPLES
    ):
        raise ModelError(
            f"recovery={recovery!r:.30}: give the most samples that a plan may take, a whole number from "
            f"{core.samples} to {MOST_SAMPLES:,}."
        )
    return int(recovery)


def _require_measured_samples(certificate: Certificate) -> None:
    core = certificate.formulation.core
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


def _require_freedom(certificate: Certificate, freedom: Freedom) -> None:
    core, least, deadline = certificate.formulation.core, certificate.step_bound or 0, freedom.deadline
    if freedom != Freedom(deadline=deadline):
        raise ModelError(
            "under these tubes, the agent's freedom is the time that is left. Leave out free_steps, budget and "
            "probability. With a goal, a later deadline gives more."
        )
    if deadline is not None and (not core.promise.has_goal or deadline < least):
        promised = f"promises the goal only within {least} actions" if core.promise.has_goal else "has no goal"
        raise ModelError(f"deadline={deadline}: this certificate {promised}.")
    if deadline is not None and core.within is None and deadline * core.samples > MOST_SAMPLES:
        raise ModelError(f"deadline={deadline}: a tube is at most {MOST_SAMPLES:,} samples long. Give an earlier one.")
