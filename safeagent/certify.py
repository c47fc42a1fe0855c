"""From a formulation to a checked certificate, for whatever needs one to run behind."""

from safeagent.certificate import Certificate
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.prove.synthesis import synthesize
from safeagent.prove.verdict import Proved, Verdict
from safeagent.prove.verification import verify


class NotProved(RuntimeError):
    """There is no certificate. `verdict` is the refutation, or says what was left undecided."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"{verdict}\nWith no proof there is no shield. Mend the formulation, or go on without one.")
        self.verdict = verdict


def certify(
    formulation: Formulation, timeout: float | None = None, *, table: bool = False, jobs: int | None = None
) -> Certificate:
    """A certificate for the task, which the checker has confirmed. Raises NotProved if none is found.

    A task with a Lyapunov function is verified, and a goal without one is synthesized. A safe set without one is
    verified as it stands, and failing that a part of it is synthesized. Inputs with no actions get their laws by
    synthesis, so read the actions from the certificate's formulation. With `table`, the certificate is always a
    table. `timeout` is in seconds, for each of these attempts.
    """
    core = formulation.core
    if not core.tasks:
        raise ModelError("there is nothing to certify without a [task]. Add one, with a goal or a safe set.")
    task = core.tasks[0]
    if table:
        verdict = synthesize(formulation, timeout, jobs=jobs, method="table")
    elif not core.actions:
        verdict = synthesize(formulation, timeout, jobs=jobs)
    elif task.lyapunov is not None or core.candidates or core.within is not None or core.risk is not None:
        verdict = verify(formulation, timeout, jobs=jobs)
    elif task.goal is not None:
        verdict = synthesize(formulation, timeout, jobs=jobs)
    else:
        verdict = verify(formulation, timeout, jobs=jobs)
        # With no `start`, every safe state is one, so no part of the set will do.
        if not verdict and task.starts is not None:
            verdict = synthesize(formulation, timeout, jobs=jobs)
    if not isinstance(verdict, Proved):
        raise NotProved(verdict)
    return verdict.certificate
