"""A supermartingale that is a formula: the task's own Lyapunov function L (Kushner 1967, chapter 3).

Let W be L in the goal, and L + `bonus` outside it. Theorem. Suppose, for one action, that

  1. L is defined and at least 0 everywhere, and L <= `at_start` on every start outside the goal;
  2. each state with L <= `ceiling` is safe, in range and below any stated level, and so is the path of a sample from
     it. With no ceiling, every state is;
  3. from each such state outside the goal, the action is offered, within its limits and defined, and the expected
     value of W rises by at most `drift` in one sample, whatever the disturbances are.

Stop a run once it arrives, passes the ceiling, or draws noise that is in no bin; in the last case let W be 0. Then
W - n drift is a supermartingale, which begins at W0 = at_start + bonus at most. So the run passes the ceiling within n
samples with a probability of at most (W0 + n max(drift, 0)) / ceiling. If drift < 0, it stops after at most
T = W0 / -drift samples on average, and so later than sample n with a probability of at most T / (n + 1). Each sample
adds the chance of a draw that is in no bin. Nothing is known of a run after it has stopped, so both bounds count
passing the ceiling, or such a draw, as a failure.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from safeagent.certificate import InvalidCertificate
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.jobs import Job, require
from safeagent.check.risk.distributions import MAX_REACH
from safeagent.check.risk.expectation import Binned, by_moments
from safeagent.check.risk.promise import below_level, most_actions, require_bounds, require_supported, start_lemmas
from safeagent.check.risk.taylor import sample_of
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import within_limits
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import difference
from safeagent.model.core import Core, Variable, seen
from safeagent.model.graph import Expr

_MOST_SWITCHES = 5


def function_of(core: Core) -> Expr:
    if (L := core.tasks[0].lyapunov) is None:
        raise InvalidCertificate("there is no Lyapunov function.")
    return L


def anywhere(core: Core) -> tuple[Variable, ...]:
    """The states at the end of a sample. Noise may take all but these three kinds out of their ranges."""
    return tuple(x if x.periodic or x.saturate or x.parameter else replace(x, low=None, high=None) for x in core.states)


def below(core: Core, ceiling: Fraction | None) -> Expr:
    return g.TRUE if ceiling is None else g.le(function_of(core), ceiling)


def going(core: Core, ceiling: Fraction | None) -> list[Expr]:
    """That a run at a state in range has not stopped."""
    task = core.tasks[0]
    return [task.safe, below_level(core), g.negate(task.goal or g.FALSE), below(core, ceiling)]


def _cases(law: Sequence[Expr], given: list[Expr], switches: int) -> Iterator[tuple[list[Expr], list[Expr]]]:
    """The law on each side of its first few `if`s, with what is given there. The cases cover all that `given` does."""
    facts = g.conjuncts(g.all_of(*given))
    law = g.substitute(law, dict.fromkeys(facts, g.TRUE) | {g.negate(fact): g.FALSE for fact in facts})
    tests = [node.args[0] for node in g.order(law, lambda node: node.op == "ite") if node.op == "ite"]
    if not tests or not switches:
        yield law, given
        return
    for side, value in ((tests[0], g.TRUE), (g.negate(tests[0]), g.FALSE)):
        yield from _cases(g.substitute(law, {tests[0]: value}), [*given, side], switches - 1)


class Rise(NamedTuple):
    """Where the givens hold, the expected rise of W is at most the highest `value`."""

    variables: tuple[Variable, ...]
    given: list[Expr]
    value: Expr

    def at_most(self, drift: Fraction) -> o.Obligation:
        return o.obligation(self.variables, self.given, g.le(self.value, drift))


class OneSample:
    """One sample of a proof's action, for the draws that the proof follows."""

    def __init__(self, core: Core, proof: ExpectedDescent) -> None:
        require(0 <= proof.action < len(core.actions), "there is no such action")
        self.core, self.action = core, core.actions[proof.action]
        self.bins = None if proof.edges is None else Binned(core.noises, proof.edges)
        plain = tuple(Variable(z.name, z.low, z.high, z.integer) for z in core.noises)
        self.draws = plain if self.bins is None else self.bins.draws
        self.taylor = sample_of(core, self.action, self.draws, proof.order)

    def walls(self) -> Expr:
        """That the state is safe and in range, and that a flow's path from it is safe and meets no limit."""
        core, safe = self.core, self.core.tasks[0].safe
        clear = [x.contains() for x in core.states if x.saturate]
        path = core.at(self.taylor.on_the_way, [*core.seen([safe]), *clear]) if core.time != "step" else []
        return g.all_of(safe, core.in_range, *path)

    def lawful(self) -> Expr:
        core, action = self.core, self.action
        defined = core.closed(action, [core.defined, *core.at(self.taylor.end, [core.reset_defined])])
        return g.all_of(action.when, within_limits(core, action), *defined)

    def _changes(self) -> tuple[Expr, Expr]:
        """The change in L, and whether the sample ends in the goal. An angle is wrapped only if L can tell."""
        core, L = self.core, function_of(self.core)
        reset = core.at(self.taylor.end, core.reset)
        settled = core.at(reset, core.settle)
        ends = [
            unwrapped if x.periodic and seen([x], [L]) == [L] else wrapped
            for x, unwrapped, wrapped in zip(core.states, reset, settled, strict=True)
        ]
        step = {x: end - x for x, end in zip(core.symbols, ends, strict=True)}
        return difference(L, step, thorough=self.bins is not None), core.at(settled, [core.tasks[0].goal or g.FALSE])[0]

    def _mean_rise(self, bonus: Fraction) -> tuple[Expr, tuple[Variable, ...]]:
        """For given inputs: an expression whose highest value bounds the expected rise of W, and its variables.

        The masses of the bins are upper bounds, which is sound since W is not negative.
        """
        core, errors, (change, arrives) = self.core, self.taylor.errors, self._changes()
        noisy = bool({z.symbol for z in core.noises} & set(g.variables(*core.dynamics)))
        shared, own = ([], errors) if noisy else (errors, [])
        variables = (*core.states, *core.disturbances, *shared)
        if noisy and core.time != "step":  # By the time of [reset], a disturbance has seen what the draw did.
            own = [*own, *(w for w in core.disturbances if not w.constant and w.symbol in g.variables(*core.reset))]
        if self.bins is None:
            require(not own, "exact moments do not cover noise in a flow")
            return by_moments(change, core.noises), variables  # To arrive only lowers W further.
        (guide,) = g.substitute([change], {error.symbol: g.ZERO for error in errors})
        mean, copies = self.bins.bound(change - g.ite(arrives, g.const(bonus), g.ZERO), guide, own)
        return mean + (sum(self.bins.masses) - 1) * (function_of(core) + bonus), (*variables, *copies)

    def rises(self, proof: ExpectedDescent) -> dict[str, Rise]:
        """One for each branch of the law, since a mixture of two need not descend."""
        (rise, variables), inputs = self._mean_rise(proof.bonus), [u.symbol for u in self.core.inputs]
        cases = _cases(self.action.law, going(self.core, proof.ceiling), _MOST_SWITCHES)
        return {
            f"drift {number}": Rise(variables, given, g.substitute([rise], dict(zip(inputs, law, strict=True)))[0])
            for number, (law, given) in enumerate(cases, 1)
        }


def formula_lemmas(core: Core, proof: ExpectedDescent) -> dict[str, o.Obligation]:
    L, sample, states, running = function_of(core), OneSample(core, proof), anywhere(core), going(core, proof.ceiling)
    drawn = (*core.states, *core.disturbances, *sample.draws, *sample.taylor.errors)
    lemmas = start_lemmas(core) | {
        "not negative": o.obligation(states, [], g.all_of(core.tasks[0].defined, g.le(-L))),
        "safe below the ceiling": o.obligation(
            (*states, *sample.taylor.travels), [below(core, proof.ceiling)], sample.walls()
        ),
        "admissible": o.obligation(drawn, running, sample.lawful()),
    }
    lemmas |= {name: rise.at_most(proof.drift) for name, rise in sample.rises(proof).items()}
    for number, start in enumerate(o.starts_of(core, core.tasks[0]), 1):
        given = [start.condition, *going(core, None)]
        lemmas[f"height {number}"] = o.obligation(start.ranges, given, g.le(L, proof.at_start))
    return lemmas


def bounds_of(core: Core, proof: ExpectedDescent) -> tuple[float, float | None]:
    """The risk and the expected number of actions, if the lemmas hold. The proof's own figures are not read."""
    task, limit, ceiling, height = core.tasks[0], core.within_samples, proof.ceiling, proof.at_start + proof.bonus
    tail = Fraction(0) if proof.edges is None else Binned(core.noises, proof.edges).tail
    require(proof.at_start >= 0 and (ceiling is None or ceiling > 0), "the ceiling or the start is not positive")
    require(proof.bonus >= 0, "the bonus is negative")
    kept = task.level is None or (ceiling is not None and exact.holds(g.le(g.const(ceiling), task.level)))
    require(kept, "the ceiling is above the stated level")
    risk = (height + (limit or 0) * max(proof.drift, Fraction(0))) / ceiling if ceiling else Fraction(0)
    if not core.promise.has_goal:
        require(proof.drift <= 0 or limit is not None or ceiling is None, "L is expected to rise without end")
        require(tail == 0 or limit is not None, "in the end some draw is in no bin")
        return -exact.float_below(-risk - tail * (limit or 0)), most_actions(core)
    require(proof.drift < 0, "L is not expected to fall")
    samples = height / -proof.drift
    risk += tail * samples + (samples / (limit + 1) if limit else 0)
    actions = (samples + core.samples - 1) / core.samples  # The last may be cut short.
    return -exact.float_below(-risk), min(-exact.float_below(-actions), most_actions(core) or float("inf"))


def formula_jobs(core: Core, proof: ExpectedDescent) -> Iterator[Job]:
    def check() -> None:
        require_supported(core)
        require(core.tasks[0].require == "some" or len(core.actions) == 1, "the proof is about one action only")
        require(core.clock is None, "expected descent is not proved for a model that reads `time`")
        require(0 < proof.reach <= MAX_REACH and proof.substeps == 1, "the reach or the substeps are out of range")
        require_bounds(core, proof, *bounds_of(core, proof))

    yield check
