"""`synthesize`: the methods take turns, and the first proof is the answer."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

from safeagent.certificate import Certificate
from safeagent.check import table
from safeagent.model.formulation import Formulation
from safeagent.model.program import bounded_noise
from safeagent.prove.effort import MILLISECOND, Stopped
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.synthesis.tables import TableSearch
from safeagent.prove.tasks import Findings, TaskProver, completed
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict
from safeagent.prove.verification import attempting


def synthesize(
    formulation: Formulation, timeout: float | None = None, *, jobs: int | Executor | None = None, method: str = "auto",
    memory: float = 2e9, progress: Callable[[float], None] | None = None,
) -> Verdict:  # fmt: skip
    """Find a Lyapunov function for the task of `formulation`, and prove it."""
    began = time.perf_counter()
    with attempting(formulation, timeout, jobs, "auto", memory, progress) as effort:
        core = formulation.core
        try:
            lemmas = TaskProver(core, table.motion(core), replace(effort, method="boxes"), Findings()).side_lemmas(
                None, None
            )
            search = TableSearch(core, bounded_noise(core, None), effort)
            if not search.cover(effort.patience):
                raise search.failure()
            search.improve(5000 * MILLISECOND)
            assert not core.claims
            certificate = Certificate(formulation, (), (replace(search.proof(), lemmas=lemmas),))
            return Proved(formulation=formulation, certificate=certificate, seconds=time.perf_counter() - began)
        except Refutation as found:
            values = {x.data[0]: value for x, value in completed(core.states, found.point).items()}
            return Refuted(formulation=formulation, counterexample=values, reason=found.reason)
        except Undecided as open_:
            return Unknown(formulation=formulation, reason=open_.reason, advice=open_.advice, undecided=open_.region)
        except Stopped:
            return Unknown(formulation=formulation, reason="Time ran out.", advice="Allow more time.")
