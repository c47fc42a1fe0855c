"""All that a task asks apart from what its actions do: a level that holds the starts, and bounds on L."""

from dataclasses import replace
from fractions import Fraction

from safeagent.certificate import Proof
from safeagent.check.refutation import needs_action
from safeagent.check.rules import obligations as o
from safeagent.check.rules.obligations import Obligation
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.errors import ModelError
from safeagent.prove import diagnosis, schedule
from safeagent.prove.effort import Effort
from safeagent.prove.emptiness import is_empty
from safeagent.prove.extremes import decimal_above, upper_bound
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.pointwise import Attempt, Counterexample, completed

_FAULTS = {
    "defined": "The Lyapunov function is undefined at this safe state. Leave such states out of `safe`.",
    "distance": "The distance is greater than L at this certified state.",
    "sign": "L, or the distance, is negative at this certified state.",
}


class SideConditions:
    """Those of `obligations.side_conditions`. A method that the user forces applies only to the actions."""

    def __init__(self, core: Core, task: Task, effort: Effort) -> None:
        self.core, self.task, self.effort = core, task, replace(effort, method="auto")
        self.starts = o.starts_of(core, task)
        self._proved: dict[Obligation, Proof] = {}
        if self.starts and all(is_empty(Obligation(s.ranges, (s.condition,), g.FALSE), effort) for s in self.starts):
            what = "no state is safe" if task.starts is None else "no state in range satisfies it"
            raise ModelError(f"task.start: there is no start, since {what}. Check the conditions and the ranges.")
        self.level, self.sure_level = self._level()

    def _level(self) -> tuple[Fraction | None, Fraction | None]:
        """The level to prove, and one that is surely no higher than the task's own."""
        task = self.task
        if task.level is not None:
            return (task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[1])), None
        if task.lyapunov is None or not task.starts:
            return None, None
        bound = upper_bound([(s.ranges, [s.condition, task.defined]) for s in self.starts], task.lyapunov, self.effort)
        return bound.value, Fraction(-(10**300)) if bound.seen is None else bound.seen

    def tight_level(self) -> Fraction | None:
        """A lower level that provably holds every start. A region that just fits has no room for the rounded one."""
        if self.sure_level is None or self.level is None or self.core.noises:
            return None
        for level in (self.sure_level, decimal_above(self.sure_level, 6)):
            sides = o.side_conditions(self.core, self.task, level, None, None)
            attempts = (Attempt(ob, self.effort) for name, ob in sides.items() if name.startswith("start"))
            short = level < self.level and level.denominator <= 10**15
            if short and all(isinstance(attempt.decide(schedule.WORK_ON_A_GUESS), Proof) for attempt in attempts):
                return level
        return None

    def floor_and_top(self) -> tuple[Fraction | None, Fraction | None]:
        """Proved bounds on L outside the goal: below it on the region, and above it on the starts."""
        core, task, L = self.core, self.task, self.task.lyapunov
        if task.goal is None or L is None:
            return None, None
        need = [o.in_need(core, task, self.level)]
        floor: Fraction | None = Fraction(0)
        positive = o.obligation(core.states, need, g.lt(-L))
        if isinstance(proof := Attempt(positive, self.effort).decide(schedule.WORK_ON_A_ZERO_FLOOR), Proof):
            self._proved[positive] = proof
        else:
            depth = upper_bound([(core.states, need)], -L, self.effort, 4, g.lt).value
            floor = None if depth is None else -depth
        if task.level is None and task.starts:
            return floor, self.level
        sets = [(s.ranges, [s.condition, g.negate(task.goal)]) for s in self.starts]
        top, seen = upper_bound(sets, L, self.effort, 1 if self.effort.proposed else 4)
        if top is not None and seen is not None and not self.effort.proposed:  # A round number is often the exact one.
            obligations = [o.obligation(*pair, g.le(L, round_ := decimal_above(seen, 4))) for pair in sets]
            if all(
                isinstance(Attempt(ob, self.effort).decide(schedule.WORK_ON_A_ROUND_TOP), Proof) for ob in obligations
            ):
                top = round_
        return floor, top

    def lemmas(self, floor: Fraction | None, top: Fraction | None) -> dict[str, Proof]:
        """Their proofs, by name. Raises Refutation or Undecided."""
        lemmas = {}
        for name, ob in o.side_conditions(self.core, self.task, self.level, floor, top).items():
            attempt = Attempt(ob, self.effort)
            result = self._proved.get(ob) or attempt.decide()
            if isinstance(result, Counterexample):
                self._refute(name, result)
            if not isinstance(result, Proof):
                raise Undecided(f"The condition {name!r} was not decided.", region=attempt.undecided())
            if ob.show is not g.TRUE:
                lemmas[name] = self._proved[ob] = result
        return lemmas

    def _refute(self, name: str, found: Counterexample) -> None:
        """Raise a Refutation, unless the condition is only about a bound or a level that the prover chose."""
        core, task, (kind, _, number) = self.core, self.task, name.partition(" ")
        if kind == "start":
            point = completed(self.starts[int(number) - 1].ranges, found.point)
            undefined = exact.holds(task.defined, point) is False
            raise Refutation("start", point, diagnosis.bad_start(core, task, self.level, point), undefined=undefined)
        point = completed(core.states, found.point)
        if kind == "defined":
            raise Refutation("function", point, _FAULTS[kind], undefined=True)
        if kind in _FAULTS and needs_action(core, task, self.sure_level, point):
            raise Refutation("function", point, _FAULTS[kind])
