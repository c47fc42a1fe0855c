"""Which kind of proof is tried for a risk."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.certificate import Certificate
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskTable
from safeagent.check.risk.distributions import MAX_REACH
from safeagent.check.risk.grid import why_no_grid
from safeagent.check.risk.promise import starting_task, sure_to_leave, why_unsupported
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.prove import noise
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.risk import schedule
from safeagent.prove.risk.formula import best_formula
from safeagent.prove.risk.linear import best_linear
from safeagent.prove.risk.refuting import going_starts
from safeagent.prove.risk.tables import TableSearch
from safeagent.prove.risk.wording import rounded
from safeagent.prove.tasks import Findings, TaskProver


@np.errstate(all="ignore")
def prove_risk(formulation: Formulation, effort: Effort, findings: Findings, only_table: bool = False) -> Certificate:
    """A certificate without the claims. Raises Refutation or Undecided.

    Where no risk is proved, a proof that is sure, or holds with probability one, may still be found.
    """
    core = formulation.core
    assert core.risk is not None
    lemmas = TaskProver(core, starting_task(core), effort, findings).side_lemmas(None, None)
    if (state := sure_to_leave(core)) is not None and (start := next(going_starts(core), None)) is not None:
        raise Refutation(
            "risk",
            start,
            f"Gaussian noise takes {state.name} out of its range in the end, with probability one, whatever is done. "
            f"Say how long the promise lasts, with task.within.",
        )
    try:
        proof = _best(core, effort, only_table)
    except Undecided:
        if core.tasks[0].lyapunov is not None and core.promise.has_goal and core.within is None and not only_table:
            with suppress(Refutation, Undecided):  # That the function fails refutes no risk.
                return Certificate(formulation, (), *noise.prove_tasks(core, effort, Findings()))
        raise
    short = rounded(proof.risk)  # It must leave the shield's monitor some of the risk.
    risk = short if short < float(core.risk) else proof.risk
    return Certificate(formulation, (), (replace(proof, risk=risk, lemmas=lemmas | proof.lemmas),))


def _best(core: Core, effort: Effort, only_table: bool) -> RiskTable | NearlyLinear | ExpectedDescent:
    """A table where one is cheap, since a shield can run it. Otherwise whatever succeeds first."""
    assert core.risk is not None
    if (fault := why_unsupported(core)) is not None:
        raise Undecided(f"No risk can be proved here: {fault}.", "See what `risk` covers, in the manual.")
    needed = math.sqrt(-2 * math.log(schedule.TAIL_SHARE * core.risk))
    reach = Fraction(min(MAX_REACH, max(schedule.LEAST_REACH, round(needed))))
    no_grid = why_no_grid(core)
    tables = None if no_grid else TableSearch(core, reach, effort)
    few = sum(not state.integer for state in core.states) <= 2
    if tables and few and (table := tables.run(schedule.WORK_ON_A_TIGHT_BOUND)):
        return table
    linear = None if only_table else best_linear(core, reach)
    if linear is not None and linear.risk <= core.risk:
        return linear
    formula, why_no_formula = None, ""
    if core.tasks[0].lyapunov is not None and not only_table:
        try:
            formula = best_formula(core, reach, effort)
        except Undecided as failure:
            why_no_formula = f" {failure.reason}"
    if formula is not None and formula.risk <= core.risk:
        return formula
    if tables and (table := tables.run(schedule.MOST_WORK)):
        return table
    least = min([proof.risk for proof in (linear, formula) if proof] + [tables.least_proved if tables else 1.0])
    reason = (
        f"The least risk that was proved is {rounded(least):.3g}." if least < 0.999 else "No risk below 1 was proved."
    )
    if tables is None:
        reason += f" No table covers this model, since {no_grid}."
        advice = (
            "Without a table, one action must keep the loop nearly linear, or make task.lyapunov fall on average. "
            "Allow a higher risk, narrow the starts, or model fewer states."
        )
    else:
        if tables.most_refuted > 0:
            reason += f" From some start the risk is at least {rounded(tables.most_refuted, upward=False):.3g}."
        advice = "Allow a higher risk, or narrow the ranges of the states, so that the cells are finer."
    raise Undecided(reason + why_no_formula, advice)
