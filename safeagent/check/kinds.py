"""How each kind of proof is checked. A new kind needs one entry in `KINDS`, and a proof of any other is refused."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safeagent.certificate import Descent, InvalidCertificate, Ranks, TaskProof
from safeagent.certificate.plans import Plans
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskTable
from safeagent.certificate.tube import Horizon, LedToTable, Returning
from safeagent.check.jobs import Job, Replay
from safeagent.check.risk.formula import formula_jobs, formula_lemmas
from safeagent.check.risk.linear import linear_jobs
from safeagent.check.risk.promise import start_lemmas
from safeagent.check.risk.table import table_jobs
from safeagent.check.rules.descent import descent_lemmas
from safeagent.check.rules.horizon import horizon_jobs, horizon_lemmas
from safeagent.check.rules.invariance import returning_jobs
from safeagent.check.rules.invariance_table import led_jobs
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.plans import plans_jobs
from safeagent.check.steps.descent import DescentReplay
from safeagent.check.steps.ranks import RanksReplay
from safeagent.check.steps.table import start_conditions
from safeagent.model.core import Core, Task, Variable

Disturbances = tuple[Variable, ...]  # With each noise as one more, cut to the certificate's `deviations`.


class Kind(NamedTuple):
    """A proof is valid if each of its lemmas is proved, and each job of its replay returns."""

    lemmas: Callable[[Core, Task, Any, Disturbances], dict[str, Obligation]]
    replay: Callable[[Core, Task, Any, Disturbances, bool], Replay]


def _by_jobs(jobs: Callable[[Core, Any], Iterator[Job]]) -> Kind:
    """A kind that has no lemmas, and no rows that could be struck out."""
    return Kind(lambda *_: {}, lambda core, task, proof, *_: Replay(proof, lambda: jobs(core, proof)))


KINDS: dict[type[TaskProof], Kind] = {
    Descent: Kind(descent_lemmas, DescentReplay),
    Ranks: Kind(lambda core, *_: start_conditions(core), RanksReplay),
    Horizon: _by_jobs(horizon_jobs)._replace(lemmas=lambda core, task, proof, _: horizon_lemmas(core, proof)),
    Returning: _by_jobs(returning_jobs),
    RiskTable: _by_jobs(table_jobs)._replace(lemmas=lambda core, *_: start_lemmas(core)),
    ExpectedDescent: _by_jobs(formula_jobs)._replace(lemmas=lambda core, task, proof, _: formula_lemmas(core, proof)),
    NearlyLinear: _by_jobs(linear_jobs)._replace(lemmas=lambda core, *_: start_lemmas(core)),
    LedToTable: _by_jobs(led_jobs),
    Plans: _by_jobs(plans_jobs)._replace(lemmas=lambda core, *_: start_conditions(core)),
}


def kind_of(proof: TaskProof) -> Kind:
    if type(proof) not in KINDS:
        raise InvalidCertificate("this kind of proof is not known.")
    return KINDS[type(proof)]
