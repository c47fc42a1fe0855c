"""A supermartingale that is a table (Kushner 1967, chapter 3).

Give a run the value 1 once it has failed, 0 once it has arrived, and V(x) while it is going. Let Q(x, a) bound the
expected value after the action a. The *policy* takes an offered action with the least Q.

Theorem. If Q(x, a) <= V(x) for each action that the policy may take, or else V(x) = 1, then the value is a
supermartingale between 0 and 1, stopped where it is 1. So the run fails with a probability of at most V(start).

  - Under `within`, V depends on the number of samples left. With none left it is 1 if there is a goal, and else 0.
  - With a goal and no `within`, V >= LEAST. Each Q is above the true expectation by a fixed factor, so the expected
    value then falls by a fixed amount with each action. Since it cannot fall for ever, a run surely ends, or comes to
    where V is 1. So V bounds the chance of never arriving too.

Likewise, if T >= 1 + the expected T after each of the policy's actions, where T is 0 once a run has ended, then T
bounds the expected number of actions (Foster's criterion).
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate.risk import RiskTable
from safeagent.check.jobs import Job, require
from safeagent.check.risk.chain import Chain
from safeagent.check.risk.distributions import LEAST
from safeagent.check.risk.promise import most_actions, require_bounds, require_supported
from safeagent.check.rules import obligations as o
from safeagent.check.steps.cells import some_offered
from safeagent.check.steps.enclosure import Enclosure, up
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core


class Stage(NamedTuple):
    """The tables for one action of a run, by source."""

    risks: np.ndarray  # V.
    after: np.ndarray  # Q, as (actions, sources).
    taken: np.ndarray  # The actions that the policy may take, as (actions, sources).


class Bellman:
    """One action of value iteration on a chain."""

    def __init__(self, chain: Chain) -> None:
        self.chain, self.core = chain, chain.core
        self._actions = list(range(len(self.core.actions)))
        sure, possible = chain.offered
        self._covered = some_offered(self.core, possible.T, sure.T)  # Some action is offered at each state.
        self._always = bool(sure.all())
        self._blurs = len(self._actions) > 1 and any(axis.blur for axis in chain.grid.axes)

    def _through(self, table: np.ndarray, failed: float | None, samples: int) -> np.ndarray:
        """(actions, sources): the expected value after this many samples. With no `failed`, a lower bound."""
        chain, highest = self.chain, max(failed or 0.0, table.max(initial=0.0))

        def sample(table: np.ndarray, actions: list[int]) -> np.ndarray:
            return chain.at_least(table, actions) if failed is None else chain.at_most(table, failed, highest, actions)

        after = sample(table, self._actions)
        for action in self._actions:
            for _ in range(samples - 1):
                (after[action],) = sample(after[action], [action])
        return after

    def near(self, tables: np.ndarray) -> np.ndarray:
        """For tables as (count, sources): the highest entry over the sources within sensor error of each slot."""
        whole = np.zeros((len(tables), self.chain.grid.size), tables.dtype)
        whole[:, self.chain.sources] = tables
        return self.chain.grid.blurred(whole)

    def _policy(self, after: np.ndarray) -> np.ndarray:
        """The choice is by the slot of the measurement. Where no action is surely offered, it may be any that is."""
        sure, possible = self.chain.offered
        if self.core.tasks[0].require == "all":
            return possible
        costs = after if self._always else np.where(sure, after, np.inf)
        costs = self.near(costs) if self._blurs else costs
        least, earlier = costs.min(0), np.zeros(costs.shape[1], bool)
        taken = costs == least
        for row in taken:  # The first of the best.
            row &= ~earlier
            earlier |= row
        if not self._always:
            taken |= least == np.inf
        return possible & (self.chain.grid.blurred(taken)[:, self.chain.sources] if self._blurs else taken)

    def stage(self, risks: np.ndarray, samples: int) -> Stage:
        """The tables for an action of this many samples, after which `risks` holds."""
        after = self._through(risks, 1.0, samples).clip(max=1.0)
        taken = self._policy(after)
        return Stage(np.where(self._covered, (after * taken).max(0), 1.0), after, taken)

    def steps(self, steps: np.ndarray, taken: np.ndarray, samples: int) -> np.ndarray:
        """A bound on the expected number of actions, if `steps` is one after the first."""
        return np.asarray(up(1 + (self._through(steps, 0.0, samples) * taken).max(0)))

    def least_risks(self, risks: np.ndarray, samples: int) -> np.ndarray:
        """A lower bound on the risk under any policy, if `risks` is one after the first action.

        Under require = "all" the policy is the worst, so any action that is surely offered will do.
        """
        after, (sure, possible) = self._through(risks, None, samples), self.chain.offered
        least = np.where(possible, after, 1.0).min(0)
        return np.asarray(np.maximum(least, (after * sure).max(0)) if self.core.tasks[0].require == "all" else least)

    def never_arriving(self, most: int) -> np.ndarray:
        """With no time limit: 1 for each source from which the promise surely fails, as far as `most` sweeps show.

        With a goal, those are the sources from which no run arrives. With none, suppose that from every source each
        policy fails within n actions with a probability of at least p > 0. Then it lasts for k n of them with a
        probability of at most (1 - p)**k, and so not for ever.
        """
        found = np.zeros(len(self.chain.sources), bool)
        for _ in range(most):
            if self.core.promise.has_goal:
                more = self.chain.may_succeed(found, self._actions).any(0)
            else:
                more = self.least_risks(found.astype(float), self.core.samples) > 0
            if not (more & ~found).any():
                return (~found if self.core.promise.has_goal else found & found.all()).astype(float)
            found |= more
        return np.zeros(len(found))

    def at_the_end(self) -> np.ndarray:
        """The risk when no time is left."""
        return np.full(len(self.chain.sources), float(self.core.promise.has_goal))

    def stages(self) -> Iterator[tuple[int, Stage]]:
        """Under `within`: the samples and the tables of each action, from the last to the first."""
        risks = self.at_the_end()
        for samples in lengths(self.core):
            yield samples, (stage := self.stage(risks, samples))
            risks = stage.risks


def lengths(core: Core) -> Iterator[int]:
    """The samples of each action within the time limit, from the last to the first. The last may be cut short."""
    whole, rest = divmod(core.within_samples or 0, core.samples)
    yield from [rest] * (rest > 0)
    yield from (core.samples for _ in range(whole))


def starting(chain: Chain) -> np.ndarray:
    """For each source, whether it may hold a start. That every start is safe and in range is a lemma."""
    core, found = chain.core, np.zeros(chain.grid.size, bool)
    for start in o.starts_of(core, core.tasks[0]):
        low, high = np.array([v.box for v in start.ranges], float).T
        slots = chain.grid.meeting(low, high)
        if start.condition is not g.TRUE:
            (condition,) = Enclosure([start.condition], core.symbols).on(*chain.grid.boxes(slots))
            slots = slots[condition.possible]
        found[slots] = True
    return np.asarray(found[chain.sources])


def bounds_within(bellman: Bellman, count_steps: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Under `within`: by source, the risk and the expected number of actions."""
    risks, steps = bellman.at_the_end(), np.zeros(len(bellman.chain.sources))
    for samples, stage in bellman.stages():
        risks = stage.risks
        steps = bellman.steps(steps, stage.taken, samples) if count_steps else steps
    return risks, steps if count_steps else None


def _bounds_for_ever(bellman: Bellman, proof: RiskTable) -> tuple[np.ndarray, np.ndarray | None]:
    core, risks, steps = bellman.core, proof.risks, proof.steps
    shape = bellman.chain.sources.shape
    if risks is None or risks.shape != shape or (steps is not None and steps.shape != shape):
        raise ValueError("the tables do not match the cells")
    positive = (risks >= LEAST) & (risks <= 1)
    require((positive if core.promise.has_goal else positive | (risks == 0)).all(), "a risk is out of range")
    stage = bellman.stage(risks, core.samples)
    require((stage.risks <= risks).all(), "the table of risks is not a supermartingale")
    if steps is not None:
        require(((steps >= 1) & (steps <= 1 / LEAST)).all(), "a number of steps is out of range")
        require((bellman.steps(steps, stage.taken, core.samples) <= steps).all(), "the steps do not fall by one")
    return risks, steps


def chain_of(core: Core, proof: RiskTable) -> Chain:
    return Chain(core, proof.cells, proof.bins, proof.reach, proof.substeps)


def table_jobs(core: Core, proof: RiskTable) -> Iterator[Job]:
    def check() -> None:
        require_supported(core)
        bellman, most = Bellman(chain_of(core, proof)), most_actions(core)
        if most is None:
            risks, steps = _bounds_for_ever(bellman, proof)
        else:
            require(proof.risks is None and proof.steps is None, "under `within` the tables are not given")
            risks, steps = bounds_within(bellman, proof.expected_steps is not None and proof.expected_steps < most)
        starts = starting(bellman.chain)
        require_bounds(
            core, proof, risks[starts].max(initial=0), most if steps is None else steps[starts].max(initial=0)
        )

    yield check


def least_risks_within(bellman: Bellman) -> np.ndarray:
    """Under `within`: by source, a lower bound on the risk from each going state, whatever the policy."""
    risks = bellman.at_the_end()
    for samples in lengths(bellman.core):
        risks = bellman.least_risks(risks, samples)
    return risks


def least_risk_at(chain: Chain, risks: np.ndarray, point: dict[g.Expr, Fraction]) -> float:
    """The lower bound at one going state."""
    low, high = np.array([exact.bounds(g.const(point[x])) for x in chain.core.symbols]).T
    near = np.isin(chain.sources, chain.grid.meeting(low, high))
    return float(risks[near].min()) if near.any() else 0.0
