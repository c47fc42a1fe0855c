"""What a verdict promises, in plain sentences."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from safeagent.certificate import Certificate
from safeagent.certificate.risk import RiskProof
from safeagent.certificate.tube import TubeProof
from safeagent.certificate.wording import assumptions as assumptions
from safeagent.certificate.wording import box as box
from safeagent.certificate.wording import kept_set as kept_set
from safeagent.certificate.wording import percentage as percentage
from safeagent.check.rules.chance import chance_of
from safeagent.model.core import Core
from safeagent.prove.risk import wording as risk_wording


def point(values: Mapping[str, Fraction] | Mapping[str, float]) -> str:
    def spell(value: Fraction | float) -> str:
        short = isinstance(value, Fraction) and (value.denominator == 1 or not 1e-300 < abs(value) < 1e300)
        return str(value) if short else f"{float(value):.10g}"

    return ", ".join(f"{name} = {spell(value)}" for name, value in values.items())


def either(options: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


def promises(certificate: Certificate) -> list[str]:
    core = certificate.formulation.core
    lines = [f"The claim {claim.name!r} holds." for claim in core.claims]
    if not certificate.tasks:
        return lines
    task, proof = core.tasks[0], certificate.tasks[0]
    if isinstance(proof, RiskProof):
        return [*lines, *risk_wording.promises(core, proof)]
    if isinstance(proof, TubeProof):
        from safeagent.prove.tube import wording as tube_wording  # Tubes take a while to import.

        return [*lines, *tube_wording.promises(core, proof)]
    region = "the safe states in range" + ("" if proof.level is None else f" with L <= {float(proof.level):.7g}")
    region = proof.region_in_words or region
    who = "every action" if task.require == "all" and not certificate.own else "some action"
    chance = chance_of(certificate)
    if chance is not None:
        lines.append(
            f"This is no sure guarantee: what follows holds for each action with probability p, "
            f"and log10 p >= {chance.log10_p:.6g}."
        )
    lines.append(f"The certified region is {region}. It holds every start.")
    if task.goal is None:
        lines.append(f"From each certified state, {who} stays safe and in the region.")
        if task.decay is not None:
            factor = f"(1 - {float(task.decay):g})**steps" if core.time == "step" else f"exp(-{float(task.decay):g} t)"
            lines.append(f"L approaches zero: it is at most its first value times {factor}.")
        return lines
    nearer = f"lowers L by {float(proof.delta or 0):.4g}" if proof.uses_lyapunov else "comes one action nearer to it"
    lines.append(f"From each certified state, {who} stays safe and enters the goal or {nearer}.")
    if chance is not None:
        return [*lines, *chance.tail()]
    steps = certificate.step_bound
    bound = (
        "L is unbounded on the starts, so each has its own step bound"
        if steps is None
        else f"it takes at most {steps} actions"
    )
    return [*lines, f"The goal is reached: {bound}. {_afterwards(certificate)}"]


def _afterwards(certificate: Certificate) -> str:
    promise = certificate.formulation.core.promise
    if promise.returns_to_goal:
        return "From the goal some action keeps the state certified, so it returns to the goal for ever."
    if not promise.keeps_goal:
        return "The promise ends on entering the goal."
    if not certificate.tasks[0].uses_lyapunov or certificate.formulation.core.tasks[-1].level is not None:
        return (
            f"Here that means the set that is kept: {kept_set(certificate)}. On the way there, the state may pass "
            f"through the rest of the goal and leave it. From then on, some action always keeps it in the goal."
        )
    return "From then on, some action always keeps the state in the goal."


def survey(core: Core, shares: Mapping[str, float], failures: Mapping[str, Mapping[str, float]]) -> list[str]:
    verb = "keeps" if core.tasks and core.tasks[0].goal is None else "descends"
    lines = []
    for name, share in shares.items():
        example = f"; not from {point(failures[name])}" if name in failures else ""
        lines.append(f"Estimate: {name} {verb} on {share:.1%} of the region{example}.")
    return lines
