"""What a proof of a risk promises, in plain sentences."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskProof, RiskTable
from safeagent.model.core import Core
from safeagent.prove.risk import schedule


def rounded(value: float, upward: bool = True) -> float:
    """A short decimal on that side of `value`, as a double."""
    return float(Context(schedule.DIGITS, ROUND_CEILING if upward else ROUND_FLOOR).plus(Decimal(repr(float(value)))))


def promises(core: Core, proof: RiskProof) -> list[str]:
    task = core.tasks[0]
    span = None if core.within is None else f"{float(core.within):g}" + " steps" * (core.time == "step")
    if task.goal is None:
        promise = "stays safe " + (f"for {span}" if span else "for ever")
    else:
        promise = "enters the goal" + (f" within {span}" if span else "") + ", and is safe until then"
    if isinstance(proof, NearlyLinear | ExpectedDescent):
        who = f"Under {core.actions[proof.action].name}"
    else:
        who = "Whichever actions are taken" if task.require == "all" else "Under the best actions that were found"
    lines = [
        f"{who}, from every start the state {promise}, except with a probability of at most {rounded(proof.risk):.3g}. "
        f"The task allows {float(core.risk or 0):.3g}."
    ]
    if isinstance(proof, ExpectedDescent) and proof.ceiling is not None:
        lines.append(f"To end a sample with L above {float(proof.ceiling):.6g} counts as a failure too.")
    elif task.level is not None:
        lines.append("To be above the stated level of L at the end of a sample counts as a failure too.")
    if isinstance(proof, ExpectedDescent):
        from safeagent.check.risk.expectation import Binned  # Every verdict imports this module, and few need that.

        if proof.edges is not None and (tail := float(Binned(core.noises, proof.edges).tail)):
            lines.append(f"A draw beyond the proof's bins, about one in {1 / tail:.0e}, counts as a failure.")
        bonus = f", if entering the goal counts as a drop of {float(proof.bonus):g}" * (proof.bonus > 0)
        lines.append(f"In each sample, the expected value of L changes by at most {float(proof.drift):+.4g}{bonus}.")
    elif task.lyapunov is not None and task.level is None:
        lines.append("The proof has no need of the Lyapunov function, and says nothing about it.")
    if task.goal is not None and proof.expected_steps is not None:
        lines.append(f"On average it takes at most {rounded(proof.expected_steps):g} actions to arrive or to fail.")
    if isinstance(proof, RiskTable):
        lines.append(f"The evidence is a supermartingale on {math.prod(proof.cells):,} cells.")
    return lines
