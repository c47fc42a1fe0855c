"""`safeagent.search`: where search meets the prover and the shield."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from safeagent import budget
from safeagent.agents.search import Plan, SearchProblem
from safeagent.agents.search.lookahead import open_space
from safeagent.agents.search.recovering import RecoverySpace
from safeagent.agents.search.run import Search, Settings
from safeagent.agents.search.space import ModelSpace, Space
from safeagent.certificate import CellProof, Certificate
from safeagent.check.checker import require_checked
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield.freedom import MAX_SETTING
from safeagent.shield.shield import Shield

_TIME_TO_PREPARE = 1.0  # Seconds. Even the shortest search then says which theorem applies.


@ieee()
def search(
    problem: Formulation | Certificate | Shield | SearchProblem,
    algorithm: str = "astar",
    *,
    start: Any = None,
    parameters: Mapping[Any, Any] | None = None,
    heuristic: str = "auto",
    depth: int = 2,
    guide: Any = None,
    rollout: Any = None,
    timeout: float = 60,
    memory: float = 1e9,
    gap: float = 0,
    announce: Callable[[str], None] | None = None,
    progress: Callable[[float, float], None] | None = None,
) -> Plan:
    """The cheapest way from `start` to the goal of a deterministic problem, or the best found within the limits.

    `start` and `parameters` are as for `simulate`. Under `task.within`, only a plan that arrives by then counts.
    What `problem` is decides what prunes the tree, and what can be promised:

        Formulation     every action that the simulator finds admissible
        Certificate     the same, and the certificate shows that the search ends
        Shield          only what the shield allows, so every algorithm ends within its bound
        SearchProblem   plain Python functions

    "astar", "uniform-cost", "dfbnb", "idastar" and "anytime" are optimal. They use `heuristic`: "zero", "lyapunov",
    "stated", "cells", or by default whichever pay. "best-first" and "quickest-descent" follow `guide`, an expression
    or function of the state, which is by default the problem's own. "rfds-zero", "rfds-scaled" and "rfds-rollout" look
    `depth` actions ahead: see Lookahead.

    After `timeout` seconds, at `memory` bytes or on Ctrl-C, the result is the best plan so far and a lower bound.
    With `gap`, the search stops once the plan is known to be within that share of the optimum. `announce` is told
    which theorem applies before the search starts, and `progress` the lower bound and the best cost as it runs.
    """
    started = time.monotonic()
    settings = Settings(algorithm, heuristic, depth, guide, rollout, timeout, memory, gap)
    try:
        with budget.limited(max(timeout, _TIME_TO_PREPARE)):
            space = _space(problem, algorithm)
            ready = Search(space, space.root(start, parameters), settings)
    except budget.OutOfBudget as limit:
        return Plan.unstarted(algorithm, limit.resource, time.monotonic() - started)
    if announce is not None:
        announce(ready.guarantee.text)
    return ready.run(started, progress)


def _space(problem: Any, algorithm: str) -> Space:
    if isinstance(problem, Certificate) and problem.tasks and not isinstance(problem.tasks[0], CellProof):
        require_checked(problem)
        space: Space = ModelSpace(problem.formulation)  # A proof without cells says nothing of other plans.
    elif isinstance(problem, Certificate):
        # Look-ahead commits to its actions, so it must stay where the certificate applies.
        shield = Shield(problem, free_steps=MAX_SETTING)
        space = ModelSpace(problem.formulation, shield, prunes=algorithm.startswith("rfds-"))
    else:
        space = open_space(problem)
    if isinstance(space, ModelSpace):
        require_deterministic(space.formulation)
    if isinstance(space, RecoverySpace) and space.core.setpoints:
        raise ModelError(
            f"a plan lists only actions, and a shield with recovery moves {space.core.setpoints[0].name} between them. "
            f"Declare it under [parameter], or act step by step with safeagent.Lookahead."
        )
    return space


def require_deterministic(formulation: Formulation) -> None:
    core = formulation.core
    if varying := [w.name for w in (*core.disturbances, *core.noises) if w.low is None or w.low is not w.high]:
        raise ModelError(
            f"a plan needs a deterministic model, and {varying[0]} is uncertain. Make it a constant under [define], "
            f"learn a policy with `safeagent train`, or plan afresh at each step with safeagent.Lookahead."
        )


def adopt(certificate: Certificate, formulation: Formulation) -> Certificate:
    """The certificate with the costs and search settings of `formulation`, on which its proof does not depend."""
    certificate.require_about(formulation)
    mine, theirs = certificate.formulation.tables(), formulation.tables()
    define = mine.get("define", {}) | theirs.get("define", {})
    merged = replace(certificate, formulation=Formulation(**theirs | {"task": mine["task"], "define": define}))
    certificate.require_about(merged.formulation)
    return merged
