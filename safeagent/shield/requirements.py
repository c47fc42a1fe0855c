"""What a certificate and the settings must satisfy before a shield is made. Each function raises ModelError."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from safeagent.certificate import Certificate, Ranks
from safeagent.certificate.tube import Horizon
from safeagent.check.rules.handover import gap_in_handover
from safeagent.check.rules.horizon import actions_within
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield.freedom import Progress
from safeagent.shield.observation import undecided
from safeagent.shield.rule import Rule


def require_runnable(certificate: Any, formulation: Formulation | None) -> None:
    """It proves a task, of `formulation` if that is given, in a form that a shield can run."""
    if not isinstance(certificate, Certificate):
        raise ModelError(
            f"a shield needs a Certificate, and got {type(certificate).__name__}. Pass `verdict.certificate` of "
            f"a proved verdict, or `Certificate.load(path)`."
        )
    if formulation is not None:
        certificate.require_about(formulation)
    if not certificate.tasks:
        raise ModelError("this certificate proves only claims. A shield needs a formulation with a [task].")
    core = certificate.formulation.core
    proof = certificate.tasks[0]
    if not isinstance(proof, Horizon) and (
        core.clock or (actions_within(core) < math.inf and not isinstance(proof, Ranks))
    ):
        raise ModelError("a shield has a clock only under a proof by tubes. Prove the task without `within`.")


def deadline_of(certificate: Certificate, deadline: int | None) -> int | None:
    """The one that is given. Under a table, `within` is a deadline too, and no later one can be granted."""
    most = actions_within(certificate.formulation.core) if isinstance(certificate.tasks[0], Ranks) else math.inf
    return int(most) if most < math.inf and (deadline is None or deadline > most) else deadline


def require_monitor(on_violation: str, tolerance: float | None) -> None:
    if on_violation not in ("stop", "continue"):
        raise ModelError(f'on_violation={on_violation!r}: give "stop" or "continue".')
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ModelError(f"tolerance={tolerance!r}: give a finite number that is not negative.")


def require_deadline(deadline: int | None, progress: Progress | None) -> None:
    """There is a goal, which the proof reaches in time from every start."""
    if deadline is None:
        return
    if progress is None:
        raise ModelError(f"deadline={deadline}: this task has no goal. Leave the deadline out.")
    if (least := progress.steps_from(progress.top)) is not None and deadline < least:
        raise ModelError(
            f"deadline={deadline}: this certificate promises the goal only within {least} actions. Give at least "
            f"that, or get a tighter bound from `safeagent synthesize`."
        )


def require_handover(rule: Rule, describe: Callable[[Any], str]) -> None:
    """Where a sensor leaves open whether the goal was entered, some action is proved for both cases."""
    if (band := undecided(rule)) is g.FALSE:
        return
    core, advice = rule.core, "`safeagent synthesize` gives a certificate that covers this."
    opening = f'"{core.promise.name}" goes on in the goal, and the sensor can leave open whether that was entered.'
    if core.samples > 1:
        raise ModelError(
            f"{opening} An action of {core.samples} samples would then run on past where its proof stops. Make "
            f"timing.duration one sample, and prove it again. Or {advice}"
        )
    if (point := gap_in_handover(core, rule.proofs[0], rule.proofs[1], band)) is not None:
        raise ModelError(
            f"{opening} Near {describe(point)} no action is proved both to descend from outside it and to "
            f"keep from inside. Add one that does both, and prove it again. Or {advice}"
        )
