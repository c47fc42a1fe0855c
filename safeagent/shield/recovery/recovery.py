"""What a shield with `recovery=N` holds, and which certificates it can run."""

from __future__ import annotations

import threading
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

from safeagent.certificate import Certificate, Descent, Ranks, TaskProof
from safeagent.certificate.tube import LedToTable, Returning
from safeagent.check.rules.recovery import certified_set
from safeagent.check.tube.loop import Unsupported
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.shield.continuous import whole_inputs
from safeagent.shield.freedom import Freedom, progress_of
from safeagent.shield.recovery.clock import Clock
from safeagent.shield.recovery.planner import Planner
from safeagent.shield.recovery.sensing import Sensing

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

LONGEST = 100_000
USUAL = 200  # Samples in a plan, where only recovery can run a certificate and the user named no number.
_GENERATORS_PER_STATE, _FEWEST_GENERATORS = 8, 16


def proof_of_region(certificate: Certificate) -> TaskProof:
    """The proof in whose certified set plans end."""
    proof = certificate.tasks[0]
    return proof.table if isinstance(proof, LedToTable) else proof


def lasting_action(certificate: Certificate) -> int | None:
    """An action that is proved admissible for ever from the starts, or until a table takes over, whatever is measured.

    The shield takes it where it cannot look up a cell: under a proof by tubes, and if a state is not measured.
    """
    core, proof = certificate.formulation.core, certificate.tasks[0]
    if isinstance(proof, Returning | LedToTable):
        return proof.action
    if core.promise.has_goal or not any(x.hidden for x in core.states):
        return None
    if len(core.actions) == 1:  # Each certified state has an action that keeps.
        return 0
    ruled = proof.ruled if isinstance(proof, Descent) else ()
    return next((a for a in ruled if core.actions[a].when is g.TRUE), None)


def horizon_of(certificate: Certificate, recovery: Any) -> int | None:
    """The most samples in a plan, or None for a plain shield. Raises ModelError for what recovery does not cover."""
    core, proof = certificate.formulation.core, certificate.tasks[0]
    hidden = [x.name for x in core.states if x.hidden]
    if recovery is None:
        if not hidden and not isinstance(proof, Returning | LedToTable):
            return None
        recovery = min(max(USUAL, core.samples, proof.samples if isinstance(proof, Returning) else 0), LONGEST)
    if not isinstance(proof, Descent | Ranks | Returning | LedToTable):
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
    if hidden and (lasting_action(certificate) is None or isinstance(proof, LedToTable) or core.setpoints):
        raise ModelError(
            f'{hidden[0]} is not measured. A shield can do without it only under "remains" with no setpoint, where one '
            f"action is proved on the whole region. Estimate it, and declare the error of the estimate under [sensor] "
            f"in place of measured = false."
        )
    if isinstance(recovery, bool) or not (isinstance(recovery, Integral) and core.samples <= int(recovery) <= LONGEST):
        raise ModelError(
            f"recovery={recovery!r:.30}: give the most samples that a plan may take, a whole number from "
            f"{core.samples} to {LONGEST:,}."
        )
    return int(recovery)


class Recovery(threading.local):
    """All that the episodes of one shield share. Each thread makes its own, since a planner writes as it works."""

    def __init__(
        self, certificate: Certificate, freedom: Freedom, most: int, tolerance: Fraction, laws: Shield
    ) -> None:
        self.laws = laws  # It allows everything, and works out the inputs of a law.
        core, proof = certificate.formulation.core, proof_of_region(certificate)
        self.lasting_action, self.sensing = lasting_action(certificate), Sensing(core, tolerance)
        progress = progress_of(core, proof) if isinstance(proof, Descent | Ranks) else None
        self.clock = Clock(freedom, progress, core.samples)
        whole = whole_inputs(core)
        self.takes_inputs = whole is not None and not any(whole) and not any(u.integer for u in core.inputs)
        moving = sum(not x.parameter for x in core.states)
        generators = max(_FEWEST_GENERATORS, _GENERATORS_PER_STATE * moving)
        assert isinstance(proof, Descent | Ranks | Returning)
        try:
            self.planner = Planner(core, certified_set(core, proof), self.clock, most, proof.substeps, generators)
        except Unsupported as error:
            raise ModelError(f"there is no recovery for {core.name!r}. {error}") from None
