"""A proved risk, held against simulation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binom

from safeagent import budget
from safeagent.model.errors import ModelError
from safeagent.numeric.starts import start_states
from safeagent.numeric.stepping import INPUT_LIMIT, UNDEFINED, UNSAFE
from safeagent.regions import Subject, regions_of
from safeagent.shield.memory import OUTSIDE, Status
from safeagent.shield.record import Record
from safeagent.shield.risk.episodes import RiskEpisodes
from safeagent.shield.risk.shield import RiskShield

__all__ = ["assert_within_risk", "simulate_risk"]

Array = np.ndarray
# From (n, states) measurements and the number of actions so far in each episode, to n proposals.
Agent = Callable[[Array, Array], Array]

_SIGNIFICANCE = 1e-6
_BATCH = 50_000
_FAULTS = UNSAFE | UNDEFINED | INPUT_LIMIT


class Trials(NamedTuple):
    """Estimates, from simulated episodes."""

    episodes: int
    failures: int
    unfinished: int
    alarms: int  # Episodes in which the monitor saw a violation.
    mean_steps: float
    mean_cost: float
    interventions: int


def simulate_risk(
    subject: Subject | RiskShield, agent: Agent | None = None, *, episodes: int = 10_000, max_steps: int = 10_000,
    seed: Any = 0,
) -> Trials:  # fmt: skip
    """Run `agent`, by default one that acts at random, behind the shield from random starts, on the model itself."""
    if not isinstance(subject, RiskShield):
        certificate = regions_of(subject).certificate
        if certificate is None or certificate.risk is None:
            raise ModelError("this needs the verdict or the certificate of a task with a `risk`.")
        subject = RiskShield(certificate, on_violation="continue")
    if episodes < 1 or max_steps < 1:
        raise ModelError(f"episodes={episodes} and max_steps={max_steps}: give at least 1 for each.")
    shield, rng = subject, np.random.default_rng(seed)
    agent = agent or (lambda states, steps: rng.integers(len(shield.actions), size=len(states)))
    counts = [min(_BATCH, episodes - done) for done in range(0, episodes, _BATCH)]
    failures, unfinished, alarms, steps, cost, changed = np.sum(
        [_batch(shield, agent, count, max_steps, rng) for count in counts], axis=0
    ).tolist()
    return Trials(
        episodes, int(failures), int(unfinished), int(alarms), steps / episodes, cost / episodes, int(changed)
    )


def _batch(shield: RiskShield, agent: Agent, count: int, max_steps: int, rng: np.random.Generator) -> list[float]:
    regions = regions_of(shield.certificate)
    simulator, core = regions.simulator, regions.core
    states, uncertain = start_states(core, rng, count), simulator.draw(rng, count)
    sensed = {
        k: [w.name for w in simulator.uncertain].index(x.error.name) for k, x in enumerate(core.states) if x.sensor
    }

    def measured() -> Array:
        """The law then reads this same measurement."""
        seen = states.copy()
        for k, column in sensed.items():
            uncertain[:, column] = rng.uniform(-1, 1, count) * float(core.states[k].sensor)
            seen[:, k] += uncertain[:, column]
        return seen

    run, live = RiskEpisodes(shield, count, Record(capacity=0)), np.arange(count)
    run.start(measured(), live)
    failed, cost, proposals = np.zeros(count, bool), 0.0, np.zeros(count, int)
    live = live[~regions.in_goal(states)]
    for _ in range(max_steps * core.samples):
        if not len(live := live[run.statuses[live] < Status.GOAL]):
            break
        budget.consult()
        choosing = live[run.statuses[live] != Status.RUNNING]
        proposals[live] = run.actions[live]
        proposals[choosing] = agent(run.states[choosing], run.steps[choosing])
        executed, _ = run.filter(proposals, live)
        seeds = rng.integers(2**63, size=len(live), dtype=np.uint64)
        outcome = simulator.run(states[live], executed[live], uncertain[live], seeds, samples=1)
        states[live], cost = outcome.states, cost + outcome.costs.sum()
        run.observe(measured(), live, 1)
        arrived = regions.in_goal(states[live])
        failed[live] = (outcome.flags & _FAULTS > 0) | (~arrived & (run.statuses[live] >= OUTSIDE))
        live = live[~failed[live] & ~arrived]
    unfinished = (run.statuses[live] < Status.GOAL).sum()
    return [failed.sum(), unfinished, run.violated.sum(), run.steps.sum(), cost, run.record.interventions]


def assert_within_risk(subject: Subject | RiskShield, agent: Agent | None = None, **settings: Any) -> Trials:
    """Fail if `simulate_risk` sees more failures than the task's risk explains, but for one time in a million."""
    __tracebackhide__ = True
    formulation = subject.formulation if isinstance(subject, RiskShield) else regions_of(subject).formulation
    risk = float(formulation.core.risk or 0)
    trials = simulate_risk(subject, agent, **settings)
    if not risk**trials.episodes < _SIGNIFICANCE:
        raise ModelError(f"episodes={trials.episodes}: a risk of {risk:.3g} explains that all of them fail. Give more.")
    if binom.sf(trials.failures - 1, trials.episodes, risk) < _SIGNIFICANCE:
        raise AssertionError(f"{trials.failures:,} of {trials.episodes:,} episodes failed, and the risk is {risk:.3g}.")
    ends = formulation.core.promise.ends_at_goal or formulation.core.within is not None
    if ends and binom.sf(trials.failures + trials.unfinished - 1, trials.episodes, risk) < _SIGNIFICANCE:
        raise ModelError(f"{trials.unfinished:,} episodes had not ended, and might yet fail. To see, raise max_steps.")
    return trials
