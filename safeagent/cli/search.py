"""`safeagent search`."""

import itertools
import math
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from safeagent import searching
from safeagent.agents.search import Plan
from safeagent.agents.search.run import Settings
from safeagent.certificate import Certificate
from safeagent.certify import NotProved, certify
from safeagent.cli import common
from safeagent.cli.simulate import Duration, Out, Start, read_start, with_duration
from safeagent.model.errors import ModelError, located
from safeagent.model.formulation import Formulation
from safeagent.numeric.trajectory import require_suffix
from safeagent.shield.shield import Shield

_ADVICE = {
    "time": "The time ran out. Raise --timeout, allow a --gap, or lengthen the --duration.",
    "memory": "The memory ran out. Raise --memory, or try --algorithm idastar, which needs little.",
    "steps": "The goal was not reached within [simulation] horizon.",
    "dead end": "It came to a state where no action is admissible.",
    "interrupt": "It was interrupted.",
}


def search(
    file: common.File,
    *,
    algorithm: str = "astar",
    duration: Duration = None,
    start: Start = None,
    heuristic: str = "auto",
    depth: int = 2,
    guide: str | None = None,
    rollout: str | None = None,
    prove: common.Flag = False,
    certificate: Path | None = None,
    shield: common.Flag = False,
    free_steps: common.FreeSteps = None,
    budget: common.Budget = None,
    deadline: common.Deadline = None,
    recovery: common.Recovery = None,
    timeout: float = 60,
    memory: float = 1000,
    gap: float = 0,
    out: Out = None,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Find the cheapest plan. Exits 0 with a plan, 1 if there is none, and 3 if none was found.

    Args:
        algorithm: Optimal: astar, uniform-cost, dfbnb, idastar, anytime. Quick: best-first, quickest-descent,
            rfds-zero, rfds-scaled, rfds-rollout.
        heuristic: auto, zero, lyapunov, stated or cells. Each is derived or proved to be admissible.
        depth: How many actions the rfds algorithms look ahead.
        guide: An expression for the quick algorithms to follow, in place of the formulation's own.
        rollout: The action that rfds-rollout finishes with. By default, quickest descent.
        prove: Prove the formulation first, to learn whether the search must end.
        certificate: Use this certificate, and do not prove it again.
        shield: Search only what the shield allows. The next four options imply this.
        timeout: Seconds, after which the best plan so far is returned.
        memory: Megabytes for the nodes.
        gap: Stop once the plan is within this share of the optimum, such as 0.01.
    """
    started = time.monotonic()
    if not 1 <= memory <= 100_000:
        raise ModelError(f"--memory {memory:g}: give megabytes, from 1 to 100000.")
    settings = Settings(algorithm, heuristic, depth, guide, rollout, timeout, memory * 1e6, gap)
    for path in out or ():
        require_suffix(path)
    values = read_start(start)[0]
    formulation = with_duration(common.open_formulation(file, set_, define), duration)
    freedom: dict[str, Any] = {"free_steps": free_steps, "budget": budget, "deadline": deadline, "recovery": recovery}
    freedom = {key: value for key, value in freedom.items() if value is not None}
    problem: Any = formulation
    with located(file):
        searching.require_deterministic(formulation)
        if certificate is not None:
            problem = searching.adopt(Certificate.load(certificate), formulation)
        elif prove or shield or freedom:
            problem = _certificate(formulation, timeout)
        problem = Shield(problem, **freedom) if shield or freedom else problem
        with common.progress_bar("closing the gap") as draw:
            plan = searching.search(
                problem,
                start=values,
                announce=lambda text: print(text, file=sys.stderr if json else sys.stdout, flush=True),
                progress=lambda lower, cost: draw(max(0, lower / cost) if 0 < cost < math.inf else 0),
                **vars(replace(settings, timeout=max(0, timeout - (time.monotonic() - started)))),
            )
    for path in out or () if plan else ():
        plan.save(path)
    if json:
        common.emit(plan.to_dict() | {"seconds": time.monotonic() - started})
    else:
        _describe(plan, isinstance(problem, Shield))
    return 0 if plan else common.REFUTED if plan.lower_bound == math.inf else common.UNKNOWN


def _certificate(formulation: Formulation, timeout: float) -> Certificate:
    try:
        return certify(formulation, timeout)
    except NotProved as error:
        raise ModelError(
            f"there is no certificate to search behind: the verdict is {error.verdict.status}. See why with "
            f"`safeagent verify` or `safeagent synthesize`, or search without a shield."
        ) from None


def _describe(plan: Plan, shielded: bool) -> None:
    if start := plan.start:
        print(f"start      {', '.join(f'{name} = {value:.6g}' for name, value in start.items())}")
    if plan:
        runs = [(name, len(list(run))) for name, run in itertools.groupby(plan.actions)]
        steps = ", ".join(name if count == 1 else f"{count} × {name}" for name, count in runs)
        print(f"plan       {steps or 'none is needed: the start is in the goal'}")
    if plan.optimal:
        print(f"cost       {plan.cost:.6g}, optimal{' among the plans that the shield allows' * shielded}")
    elif plan.lower_bound == math.inf:
        print("There is no plan: no admissible actions lead from this start to the goal.")
    else:
        bound = f"; no plan costs less than {plan.lower_bound:.6g}" if plan.lower_bound > 0 else ""
        print(f"cost       {plan.cost:.6g}, not proved optimal{bound}" if plan else f"No plan was found{bound}.")
    if plan.rests_on:
        print(f"That it is optimal rests on {plan.rests_on}.")
    print(f"heuristic  {plan.heuristic}")
    print(f"search     {plan.algorithm}, {plan.expansions:,} expansions, {plan.seconds:.2f} s")
    if plan.stopped in _ADVICE:
        print(_ADVICE[plan.stopped])
