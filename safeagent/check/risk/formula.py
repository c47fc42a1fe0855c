"""A supermartingale that is a formula: the task's own Lyapunov function L (Kushner 1967, chapter 3).

Theorem. Suppose, for a map and one action, that

  1. L >= 0 everywhere, and L <= `at_start` on every start outside the goal;
  2. each state with L <= `ceiling` is safe, in range and below any stated level. With no ceiling, every state is;
  3. from each state that has neither failed nor arrived, the action is offered, within its limits and defined, and the
     expected value of L rises by at most `drift`, whatever the disturbances are.

Then L - n drift is a supermartingale until the run arrives or fails, and to fail it must pass the ceiling. It does that
within n steps with a probability of at most (at_start + n max(drift, 0)) / ceiling. If drift < 0, the run ends after
at most T = at_start / -drift steps on average, and so later than step n with a probability of at most T / (n + 1).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from safeagent.certificate import InvalidCertificate
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.jobs import Job, require
from safeagent.check.risk.distributions import MAX_REACH, power_mean
from safeagent.check.risk.promise import below_level, most_actions, require_bounds, require_supported, start_lemmas
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import within_limits
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable
from safeagent.model.graph import Expr


def expected(core: Core, value: Expr) -> Expr:
    """The expected value, over one sample's noise, of something that is a polynomial in it."""
    noises, terms = {z.symbol: z for z in core.noises}, algebra.polynomial(value)
    if terms is None:
        raise InvalidCertificate("the next value of the Lyapunov function is too large to expand.")
    parts = []
    for monomial, weight in terms.items():
        rest = [(factor, power) for factor, power in monomial if factor not in noises]
        means = [power_mean(noises[factor], power) for factor, power in monomial if factor in noises]
        parts.append((weight * math.prod(means), algebra.product(rest)))
    mean = g.total(parts)
    require(not noises.keys() & g.variables(mean), "the next value of L is not a polynomial in the noise")
    return mean


def function_of(core: Core) -> Expr:
    task = core.tasks[0]
    if task.lyapunov is None or task.defined is not g.TRUE:
        raise InvalidCertificate("there is no Lyapunov function that is defined everywhere.")
    require(core.time == "step" and core.samples == 1, "expected descent is proved for single steps of a map")
    return task.lyapunov


def anywhere(core: Core) -> tuple[Variable, ...]:
    """The states with no ranges, since noise may take them out of those."""
    return tuple(replace(x, low=None, high=None) for x in core.states)


def rise(core: Core, action: Action) -> Expr:
    L = function_of(core)
    return expected(core, core.at(o.successor(core, action), [L])[0] - L)


def going(core: Core) -> list[Expr]:
    """That a state in range has neither failed nor arrived."""
    task = core.tasks[0]
    return [task.safe, below_level(core), g.negate(task.goal or g.FALSE)]


def formula_lemmas(core: Core, proof: ExpectedDescent) -> dict[str, o.Obligation]:
    require(0 <= proof.action < len(core.actions), "there is no such action")
    task, L, action, states = core.tasks[0], function_of(core), core.actions[proof.action], anywhere(core)
    below = g.TRUE if proof.ceiling is None else g.le(L, proof.ceiling)
    defined = core.closed(action, [core.defined, *core.at(core.dynamics, [core.reset_defined])])
    lawful = g.all_of(action.when, within_limits(core, action), *defined)
    draws = (*core.states, *core.disturbances, *(Variable(z.name, z.low, z.high, z.integer) for z in core.noises))
    lemmas = start_lemmas(core) | {
        "not negative": o.obligation(states, [], g.le(-L)),
        "safe below the ceiling": o.obligation(states, [below], g.all_of(task.safe, core.in_range)),
        "admissible": o.obligation(draws, going(core), lawful),
        "drift": o.obligation(draws, going(core), g.le(rise(core, action), proof.drift)),
    }
    for number, start in enumerate(o.starts_of(core, task), 1):
        lemmas[f"height {number}"] = o.obligation(
            start.ranges, [start.condition, *going(core)], g.le(L, proof.at_start)
        )
    return lemmas


def bounds_of(core: Core, proof: ExpectedDescent) -> tuple[float, float | None]:
    """The risk and the expected steps, if the lemmas hold. The proof's own figures are not read."""
    task, limit, ceiling = core.tasks[0], core.within_samples, proof.ceiling
    require(proof.at_start >= 0 and (ceiling is None or ceiling > 0), "the ceiling or the start is not positive")
    kept = task.level is None or (ceiling is not None and exact.holds(g.le(g.const(ceiling), task.level)))
    require(kept, "the ceiling is above the stated level")
    require(proof.drift < 0 or not core.promise.has_goal, "L is not expected to fall")
    require(proof.drift <= 0 or limit is not None or ceiling is None, "L is expected to rise without end")
    risk = (proof.at_start + (limit or 0) * max(proof.drift, Fraction(0))) / ceiling if ceiling else Fraction(0)
    steps = [Fraction(limit)] if (limit := most_actions(core)) else []
    if core.promise.has_goal:
        steps.append(proof.at_start / -proof.drift)
        risk += steps[-1] / (limit + 1) if limit else 0
    return -exact.float_below(-risk), -exact.float_below(-min(steps)) if steps else None


def formula_jobs(core: Core, proof: ExpectedDescent) -> Iterator[Job]:
    def check() -> None:
        require_supported(core)
        require(core.tasks[0].require == "some" or len(core.actions) == 1, "the proof is about one action only")
        require(core.clock is None, "expected descent is not proved for a model that reads `time`")
        require(0 < proof.reach <= MAX_REACH, "the reach is out of range")
        require_bounds(core, proof, *bounds_of(core, proof))

    yield check
