"""Hypothesis strategies for a formulation.

Each takes a formulation, its path or built-in name, a verdict or a certificate, and reads it only when first drawn
from. States come as `State` tuples, and shrink toward zero and toward few digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from safeagent.check.rules.program import bounded_noise
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.numeric.sampling import ends_of, nominal
from safeagent.regions import Regions, Subject, regions_of
from safeagent.testing import adversaries
from safeagent.testing.pools import Pool, Pools, of_states, tightest
from safeagent.testing.values import State, named

__all__ = [
    "action_sequences",
    "agents",
    "boundary_states",
    "certified_states",
    "disturbances",
    "inputs",
    "start_states",
    "states",
    "tightest_states",
]

Mixture = Sequence[tuple[int, Sequence[Pool]]]  # Each kind of pool, with its weight.

DEVIATIONS = 4  # How far Gaussian noise is drawn, if no certificate says.
_SLOTS = 120


def states(subject: Subject, *, action: str | None = None) -> SearchStrategy[State]:
    """Any state in range. Most fall in the rare branches of the laws and the dynamics, or beside a boundary.

    With `action`, the other actions' branches are left out, so that each of its own is visited more often.
    """

    def build(regions: Regions) -> SearchStrategy[State]:
        pools = of_states(regions, action=regions.action_index(action))
        return drawn_from(pools, usual_mixture(pools))

    return _lazily(subject, build)


def certified_states(subject: Subject, *, action: str | None = None) -> SearchStrategy[State]:
    """As `states`, within the certified region and outside the goal: where the promise applies.

    With no certificate, this is the region that a proof would have to certify.
    """

    def build(regions: Regions) -> SearchStrategy[State]:
        pools = of_states(regions, certified=True, action=regions.action_index(action))
        return drawn_from(pools, [*usual_mixture(pools), (2, tightest(regions, pools))])

    return _lazily(subject, build)


def boundary_states(subject: Subject, *, certified: bool = False) -> SearchStrategy[State]:
    """States on either side of a guard, or of the edge of the goal, the safe set or the region, down to one double.

    With `certified`, only the certified ones outside the goal.
    """

    def build(regions: Regions) -> SearchStrategy[State]:
        pools = of_states(regions, certified)
        return drawn_from(pools, [(1, pools.edges or pools.landmarks)])

    return _lazily(subject, build)


def tightest_states(subject: Subject) -> SearchStrategy[State]:
    """Certified states where the proof had least room: its smallest cells, and those with the least drop in L."""

    def build(regions: Regions) -> SearchStrategy[State]:
        if regions.proof is None:
            raise ModelError("tightest_states needs a proof of a task. Pass a proved verdict or its certificate.")
        pools = of_states(regions, certified=True)
        return drawn_from(pools, [(1, tightest(regions, pools))])

    return _lazily(subject, build)


def start_states(subject: Subject) -> SearchStrategy[State]:
    """The starts of the task, with their edges and corners."""

    def build(regions: Regions) -> SearchStrategy[State]:
        if not regions.task.starts:
            pools = of_states(regions, domain=regions.task.safe)
            return drawn_from(pools, usual_mixture(pools))
        each = [Pools(start.ranges, start.condition) for start in regions.task.starts]
        found = [drawn_from(pools, usual_mixture(pools)) for pools in each if pools.uniform]
        return st.one_of(found or [drawn_from(each[0], [])])

    return _lazily(subject, build)


def disturbances(subject: Subject) -> SearchStrategy[dict[str, float]]:
    """A value for each disturbance, sensor error and noise, for `simulate(..., uncertain=...)`.

    Half are at an end of their range, and they shrink to its middle. Noise stays within what the certificate covers,
    or else within four deviations.
    """

    def build(regions: Regions) -> SearchStrategy[dict[str, float]]:
        return st.fixed_dictionaries({w.name: within(w) for w in uncertain_values(regions)})

    return _lazily(subject, build)


def inputs(subject: Subject) -> SearchStrategy[State]:
    """A value for each input, within its limits and often at one."""

    def build(regions: Regions) -> SearchStrategy[State]:
        names = [u.name for u in regions.core.inputs]
        return st.tuples(*map(within, regions.core.inputs)).map(lambda values: named(names, values))

    return _lazily(subject, build)


def action_sequences(subject: Subject, *, min_size: int = 1, max_size: int = 50) -> SearchStrategy[list[str]]:
    """Lists of action names, often with one action held for a long run."""

    def build(regions: Regions) -> SearchStrategy[list[str]]:
        names = st.sampled_from(_menu(regions))
        runs = st.lists(st.tuples(names, st.integers(1, max(max_size, 1))), min_size=1, max_size=4)
        held = runs.map(lambda pairs: [name for name, count in pairs for _ in range(count)])
        fitted = held.map(lambda run: (run + run[-1:] * (min_size - len(run)))[:max_size])
        return st.lists(names, min_size=min_size, max_size=max_size) | fitted

    return _lazily(subject, build)


def agents(subject: Subject) -> SearchStrategy[Callable[..., int]]:
    """Adversaries, called as `agent(state, allowed=None, step=0)` for the index of an action.

    They repeat a few actions, defy the mask, choose at random, or look ahead for the most harm.
    """

    def build(regions: Regions) -> SearchStrategy[Callable[..., int]]:
        count = len(_menu(regions))
        index = st.integers(0, count - 1)
        return st.one_of(
            st.builds(adversaries.Defiant, index),
            st.builds(adversaries.Cycle, st.lists(index, min_size=1, max_size=8).map(tuple)),
            st.builds(adversaries.Random, st.just(count), st.integers(0, 2**16)),
            st.sampled_from([adversaries.Climber(regions, False), adversaries.Climber(regions, True)]),
        )

    return _lazily(subject, build)


def own_settings(**changes: Any) -> settings:
    """The user's profile, less what makes no sense for a plant: limits on time, and blame for lines of this package."""
    phases = [phase for phase in settings().phases if phase is not Phase.explain]
    checks = list(HealthCheck)
    return settings(deadline=None, phases=phases, report_multiple_bugs=False, suppress_health_check=checks, **changes)


def _lazily(subject: Subject, build: Callable[[Regions], SearchStrategy[Any]]) -> SearchStrategy[Any]:
    return st.deferred(lambda: build(regions_of(subject)))


def _menu(regions: Regions) -> tuple[str, ...]:
    if not regions.core.actions:
        raise ModelError(f"{regions.core.name!r} has no actions. Add [actions].")
    return regions.formulation.actions


def uncertain_values(regions: Regions) -> list[Variable]:
    """The disturbances, and each noise with a range."""
    proved = regions.certificate.deviations if regions.certificate else None
    return [*bounded_noise(regions.core, proved or Fraction(DEVIATIONS))]


def within(variable: Variable) -> SearchStrategy[float]:
    (low, high), middle = ends_of(variable), nominal(variable)
    low, high = middle - 1000 if low == -math.inf else low, middle + 1000 if high == math.inf else high

    def value(share: float) -> float:
        number = min(max(middle + abs(share) * ((high if share > 0 else low) - middle), low), high)
        return float(round(number)) if variable.integer else number

    return (st.sampled_from([0.0, 1.0, -1.0]) | st.integers(-1000, 1000).map(lambda n: n / 1000)).map(value)


def usual_mixture(pools: Pools) -> Mixture:
    return [(2, pools.uniform), (1, pools.landmarks), (2, pools.common), (12, pools.rare), (3, pools.edges)]


def drawn_from(pools: Pools, mixture: Mixture) -> SearchStrategy[State]:
    total = sum(weight for weight, kind in mixture if kind)
    if not total:
        raise ModelError("no such state was found: the set is empty, or too thin to sample. Give states of your own.")
    slots = [
        pool for weight, kind in mixture for pool in kind for _ in range(-(-_SLOTS * weight // (total * len(kind))))
    ]

    def state(choices: tuple[Pool, bytes]) -> State:
        pool, (place, fine, nudge, *digits) = choices
        point = pool.points[(256 * place + fine) * len(pool.points) >> 16]
        # A double has about 16 digits, so most draws leave the point as it is.
        return named(pools.names, pools.changed(pool, point, nudge, [byte // 2 for byte in digits]))

    # Bytes, since Hypothesis spends most of its examples on copying like draws over each other, all in one pool.
    # With a list of integers it missed a given stall band of MEA in a third of its runs.
    size = 3 + len(pools.names)
    return st.tuples(st.sampled_from(slots), st.binary(min_size=size, max_size=size)).map(state)
