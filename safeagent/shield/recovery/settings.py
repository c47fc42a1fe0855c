"""Which certificates a shield with `recovery=N` can run."""

from numbers import Integral
from typing import Any

from safeagent.certificate import Certificate, Descent, Ranks
from safeagent.certificate.plans import Plans
from safeagent.certificate.tube import LedToTable, Returning
from safeagent.check.rules.recovery import LONGEST, lasting_action
from safeagent.model.errors import ModelError

USUAL = 200  # Samples in a plan, where only recovery can run a certificate and the user named no number.


def horizon_of(certificate: Certificate, recovery: Any) -> int | None:
    """The most samples in a plan, or None for a plain shield. Raises ModelError for what recovery does not cover."""
    core, proof = certificate.formulation.core, certificate.tasks[0]
    hidden = [x.name for x in core.states if x.hidden]
    least = core.samples * (int(proof.lengths.max(initial=1)) if isinstance(proof, Plans) else 1)
    if recovery is None:
        if not hidden and not isinstance(proof, Returning | LedToTable | Plans):
            return None
        recovery = min(max(USUAL, least, proof.samples if isinstance(proof, Returning) else 0), LONGEST)
    if not isinstance(proof, Descent | Ranks | Returning | LedToTable | Plans):
        raise ModelError("recovery needs a set that is kept or leads to the goal, and this kind of proof has none.")
    if core.time == "continuous":
        raise ModelError(
            "a shield with recovery, or over a proof by tubes, plans sample by sample, and this proof is about "
            "continuous feedback. State the period of your control loop as [timing] period, and prove it again."
        )
    if core.promise.decays:
        raise ModelError('under "approaches" L must fall in every action, and a plan lets it rise. Leave recovery out.')
    if certificate.deviations is not None or certificate.risk is not None:
        raise ModelError("this proof holds only by chance, and a plan must be sure. Leave recovery out.")
    if core.setpoints and len(core.tasks) > 1 and any(x.sensor for x in core.states):
        raise ModelError(
            f'under "{core.promise.name}" no plan is made in the goal, so with a sensor nothing shows there that a '
            f"setpoint is right. Declare it under [parameter], or leave recovery out."
        )
    if hidden and (lasting_action(certificate) is None or core.setpoints):
        raise ModelError(
            f'{hidden[0]} is not measured. A shield can do without it only under "remains" with no setpoint, where one '
            f"action is proved on the whole region. Estimate it, and declare the error of the estimate under [sensor] "
            f"in place of measured = false."
        )
    if isinstance(recovery, bool) or not (isinstance(recovery, Integral) and least <= int(recovery) <= LONGEST):
        raise ModelError(
            f"recovery={recovery!r:.30}: give the most samples that a plan may take, a whole number from "
            f"{least} to {LONGEST:,}. The least is the length of "
            f"{'the longest plan in the proof' if isinstance(proof, Plans) else 'one action'}."
        )
    return int(recovery)
