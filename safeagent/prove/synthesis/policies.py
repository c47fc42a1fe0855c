"""What `synthesize` does first for a law that is a network, and what it does under a deadline."""

from contextlib import suppress
from dataclasses import replace

from safeagent.certificate import Certificate
from safeagent.check.rules.horizon import actions_within
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.program import bounded_noise
from safeagent.check.steps import table
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.model.parse import NETWORK
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.synthesis.shares import is_small_for_a_table
from safeagent.prove.synthesis.tables import race, searches
from safeagent.prove.tasks import Findings, TaskProver
from safeagent.prove.tube import horizon
from safeagent.prove.tube import schedule as tubes
from safeagent.prove.tube.falsifier import Falsifier
from safeagent.prove.verification import over_a_finite_time

_SHORT_TURN = 2 * schedule.SECOND  # Of a table.


def runs_a_policy(formulation: Formulation) -> bool:
    """Whether there is a network and no choice, so that proofs are slow and one run can refute."""
    core, definitions = formulation.core, formulation.written.definitions
    return len(core.actions) == 1 and not core.noises and any(name.endswith(NETWORK) for name in definitions)


def falsify(core: Core, effort: Effort) -> None:
    """Raises Refutation if simulation finds a run that breaks the promise, and the checker confirms that.

    No finite run shows that a goal with no deadline is missed. If one seems to, a table looks for the trap.
    """
    samples = core.within_samples or tubes.SIMULATED_ACTIONS * core.samples
    with suppress(Undecided), horizon.within_reach():
        setting = Setting(core, core.tasks[0])
        falsifier = Falsifier(setting, min(samples, tubes.MOST_SIMULATED_SAMPLES))
        for start in setting.starts[: tubes.SIMULATED_STARTS]:
            falsifier.by_simulation(start, horizon.STEPS_OF_A_RUN, tubes.FIRST_GENERATIONS)
        if falsifier.some_stray and core.within is None and is_small_for_a_table(core):
            try:
                race(searches(core, bounded_noise(core, None), effort), _SHORT_TURN)
            except Refutation as found:
                raise replace(found, action=core.actions[0].name, run=[{}] * falsifier.samples) from None


def by_the_deadline(formulation: Formulation, effort: Effort, findings: Findings) -> Certificate:
    """Tubes, or a table whose step bound is low enough. Tubes blur at each switch, so those get a short first turn."""
    core = formulation.core
    if not (core.promise.has_goal and is_small_for_a_table(core)):
        return over_a_finite_time(formulation, effort, findings)
    switches = any(node.op == "ite" for action in core.actions for node in g.order(action.law))
    try:
        return Certificate(formulation, (), (horizon.prove_horizon(core, tubes.FIRST_TURN if switches else None),))
    except Undecided:
        work = schedule.PATIENCE if switches or runs_a_policy(formulation) else _SHORT_TURN
        if found := _table(formulation, effort, findings, work):
            return found
        if not switches:
            raise
    return over_a_finite_time(formulation, effort, findings)


def _table(formulation: Formulation, effort: Effort, findings: Findings, work: float) -> Certificate | None:
    core = formulation.core
    lemmas = TaskProver(core, table.motion(core), effort, findings).side_lemmas(None, None)
    rivals = searches(core, bounded_noise(core, None), effort)
    while (left := [each for each in rivals if not each.ended]) and sum(each.spent for each in rivals) < work:
        (search := min(left, key=lambda each: each.spent)).step()
        if search.best is not None and (search.best.top or 0) <= actions_within(core):
            return Certificate(formulation, (), (replace(search.proof(), lemmas=lemmas),))
    return None
