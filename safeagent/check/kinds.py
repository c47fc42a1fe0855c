"""How each kind of proof is checked. A new kind needs one entry here, and a proof of any other is refused.

Each family is imported when a proof of it is first seen, so that a command loads only the arithmetic that it needs.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safeagent.certificate import Descent, InvalidCertificate, Ranks, TaskProof
from safeagent.certificate.plans import Plans
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskProof, RiskTable
from safeagent.certificate.tube import Horizon, LedToTable, Returning
from safeagent.check.jobs import Job, Replay
from safeagent.check.rules.obligations import Obligation
from safeagent.model.core import Core, Task, Variable

Disturbances = tuple[Variable, ...]  # With each noise as one more, cut to the certificate's `deviations`.


class Kind(NamedTuple):
    """A proof is valid if each of its lemmas is proved, and each job of its replay returns."""

    lemmas: Callable[[Core, Task, Any, Disturbances], dict[str, Obligation]]
    replay: Callable[[Core, Task, Any, Disturbances, bool], Replay]


def _by_jobs(
    jobs: Callable[[Core, Any], Iterator[Job]], lemmas: Callable[[Core, Any], dict[str, Obligation]] = lambda *_: {}
) -> Kind:
    """A kind that has no rows that could be struck out."""
    return Kind(
        lambda core, task, proof, _: lemmas(core, proof),
        lambda core, task, proof, *_: Replay(proof, lambda: jobs(core, proof)),
    )


def _by_descent() -> dict[type[TaskProof], Kind]:
    from safeagent.check.rules.descent import descent_lemmas
    from safeagent.check.steps.descent import DescentReplay

    return {Descent: Kind(descent_lemmas, DescentReplay)}


def _by_ranks() -> dict[type[TaskProof], Kind]:
    from safeagent.check.steps.ranks import RanksReplay
    from safeagent.check.steps.table import start_conditions

    return {Ranks: Kind(lambda core, *_: start_conditions(core), RanksReplay)}


def _by_tubes() -> dict[type[TaskProof], Kind]:
    from safeagent.check.rules.horizon import horizon_jobs, horizon_lemmas
    from safeagent.check.rules.invariance import returning_jobs
    from safeagent.check.rules.invariance_table import led_jobs
    from safeagent.check.rules.plans import plans_jobs
    from safeagent.check.steps.table import start_conditions

    return {
        Horizon: _by_jobs(horizon_jobs, horizon_lemmas),
        Returning: _by_jobs(returning_jobs),
        LedToTable: _by_jobs(led_jobs),
        Plans: _by_jobs(plans_jobs, lambda core, _: start_conditions(core)),
    }


def _with_a_risk() -> dict[type[TaskProof], Kind]:
    from safeagent.check.risk.formula import formula_jobs, formula_lemmas
    from safeagent.check.risk.linear import linear_jobs
    from safeagent.check.risk.promise import start_lemmas
    from safeagent.check.risk.table import table_jobs

    return {
        RiskTable: _by_jobs(table_jobs, lambda core, _: start_lemmas(core)),
        ExpectedDescent: _by_jobs(formula_jobs, formula_lemmas),
        NearlyLinear: _by_jobs(linear_jobs, lambda core, _: start_lemmas(core)),
    }


def kind_of(proof: TaskProof) -> Kind:
    for family in (_with_a_risk,) if isinstance(proof, RiskProof) else (_by_descent, _by_ranks, _by_tubes):
        if kind := family().get(type(proof)):
            return kind
    raise InvalidCertificate("this kind of proof is not known.")
