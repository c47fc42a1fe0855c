"""What has to be shown, derived from the formulation alone. The prover reads its work from here too."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from safeagent.check.jobs import require
from safeagent.check.rules.program import within_limits
from safeagent.model import graph as g
from safeagent.model.calculus import difference
from safeagent.model.core import Action, Claim, Core, Start, Task, Variable
from safeagent.model.functions import decide
from safeagent.model.graph import TRUE, ZERO, Expr
from safeagent.model.noise import Finite


class Obligation(NamedTuple):
    """For all values of `variables` in their ranges: if every `given` holds, `show` does."""

    variables: tuple[Variable, ...]
    given: tuple[Expr, ...]
    show: Expr

    @property
    def constraints(self) -> list[Expr]:
        """The givens that are single comparisons. A proof refers to them by their place in this list."""
        return [part for part in self.given if g.is_atom(part)]

    def with_option(self, index: int | None) -> "Obligation":
        """It is enough to show that one of the `constraints` fails or, counting on, one alternative of `show`."""
        if index is None:
            return self
        constraints = self.constraints
        options = [*constraints, *(self.show.args if self.show.op == "or" else ())]
        require(0 <= index < len(options), "there is no such option")
        return self._replace(show=g.negate(options[index]) if index < len(constraints) else options[index])

    @property
    def statement(self) -> Expr:
        return g.any_of(g.negate(g.all_of(*self.given)), self.show)


def _outline(atom: Expr) -> tuple[frozenset[Expr], int]:
    """Equal gaps have equal outlines. To compare these spares building negations, which is slow."""
    offset, weights = g.terms(atom.args[0])
    return frozenset(weights), offset.numerator


def assume(facts: Sequence[Expr], predicates: Sequence[Expr]) -> list[Expr]:
    """`predicates`, less the comparisons that `facts` settle as they stand. Rounding could never settle those."""
    nodes = g.order(predicates)
    known: dict[Expr, Expr] = {}
    compared = {_outline(node) for node in nodes if g.is_atom(node)}
    for fact in filter(g.is_atom, facts):  # A fact gap <= 0 or gap < 0 settles itself, gap <= 0, and their negations.
        terms, offset = _outline(fact)
        if (terms, offset) in compared:
            known |= {fact: TRUE, g.le(fact.args[0]): TRUE}
        if (terms, -offset) in compared:
            known |= {g.negate(fact): g.FALSE, g.lt(-fact.args[0]): g.FALSE}
    if known:
        nodes = g.order(predicates := g.substitute(predicates, known))
    return g.substitute(predicates, {node: decide(node) for node in nodes if node.constant and g.is_atom(node)})


def obligation(variables: Sequence[Variable], given: Sequence[Expr], show: Expr) -> Obligation:
    """An obligation in its simplest form: fixed variables replaced, plain facts used, unused variables dropped."""
    if show is TRUE:
        return Obligation((), (), TRUE)
    fixed = {v.symbol: v.low for v in variables if v.low is not None and v.low is v.high}
    ranges = [part for v in variables for part in g.conjuncts(v.contains())]
    condition, show = assume(ranges, g.substitute([g.all_of(*given), show], fixed))
    show = TRUE if condition is g.FALSE else assume(g.conjuncts(condition), [show])[0]
    used = set(g.variables(condition, show))
    given = g.conjuncts(condition)
    return Obligation(tuple(narrowed(v, given) for v in variables if v.symbol in used), given, show)


def narrowed(v: Variable, given: Sequence[Expr]) -> Variable:
    """The range of `v`, cut by the givens that compare it with a number inside it."""
    for part in () if v.integer else filter(g.is_atom, given):
        if _only_term(part) is v.symbol:
            offset, weights = g.terms(part.args[0])
            bound = g.const(-offset / weights[v.symbol])
            if bound not in (v.low, v.high) and _in_order(v.low, bound) and _in_order(bound, v.high):
                v = replace(v, high=bound) if weights[v.symbol] > 0 else replace(v, low=bound)
    return v


def _only_term(atom: Expr) -> Expr:
    """What a comparison compares with a rational number. If that is a sum of several terms, its whole gap."""
    (gap,) = atom.args
    return gap.args[0] if gap.op == "sum" and len(gap.args) == 1 else gap


def _in_order(low: Expr | None, high: Expr | None) -> bool:
    """Whether surely low <= high. None is an infinite end."""
    if low is None or high is None:
        return True
    return bool(low.data <= high.data) if low.op == high.op == "const" else decide(g.le(low, high)) is TRUE


def weighted(ob: Obligation, gap: Expr, multipliers: Sequence[tuple[int, Fraction]]) -> Expr:
    """Something that is at least `gap` wherever the givens hold."""
    constraints = ob.constraints
    require(all(0 <= k < len(constraints) and m > 0 for k, m in multipliers), "a multiplier is not valid")
    return g.total([(1, gap), *((-m, constraints[k].args[0]) for k, m in multipliers)])


def for_claim(core: Core, claim: Claim) -> Obligation:
    """A claim is about every value that a disturbance or a noise can take."""
    variables = (*core.states, *core.disturbances, *core.noises, *claim.variables)
    read = g.variables(claim.show, *claim.given)
    listed = [z for z in variables if isinstance(z, Finite) and z.symbol in read]
    drawn = [g.any_of(*(g.equal(z.symbol, g.const(value)) for value in z.values)) for z in listed]
    return obligation(variables, [*claim.given, *drawn], claim.show)


def level_of(task: Task, level: Fraction | None) -> Expr | None:
    """The stated level, or else the one that the prover chose."""
    return None if task.lyapunov is None else task.level or (None if level is None else g.const(level))


def region(core: Core, task: Task, level: Fraction | None) -> Expr:
    """The certified region."""
    c = level_of(task, level)
    return g.all_of(core.in_range, task.safe, TRUE if c is None or task.lyapunov is None else g.le(task.lyapunov, c))


def in_need(core: Core, task: Task, level: Fraction | None) -> Expr:
    """The certified states that need an action."""
    inside = region(core, task, level)
    return g.all_of(inside, *assume(g.conjuncts(inside), [task.where, g.negate(task.goal or g.FALSE)]))


def starts_of(core: Core, task: Task) -> tuple[Start, ...]:
    return (Start(core.states, task.safe),) if task.starts is None else task.starts


def side_conditions(
    core: Core, task: Task, level: Fraction | None, floor: Fraction | None, top: Fraction | None
) -> dict[str, Obligation]:
    """Everything a task asks, apart from what its actions must do.

    Each start is safe, in range, and in the goal or certified, with L <= top outside the goal. L is defined outside
    the goal, and above `floor` where an action is needed. With a rate of decay, 0 <= distance <= L on the region.
    """
    L, goal, found = task.lyapunov or ZERO, task.goal or g.FALSE, {}
    for number, start in enumerate(starts_of(core, task), 1):
        inside = g.all_of(task.safe, *(state.contains() for state in core.states))
        certified = g.all_of(task.defined, region(core, task, level))
        found[f"start {number}"] = obligation(
            start.ranges, [start.condition], g.all_of(inside, g.any_of(goal, certified))
        )
        if top is not None:
            found[f"top {number}"] = obligation(start.ranges, [start.condition, g.negate(goal)], g.le(L, top))
    found["defined"] = obligation(core.states, [task.safe, g.negate(goal)], task.defined)
    if floor is not None:
        found["floor"] = obligation(core.states, [in_need(core, task, level)], g.lt(g.const(floor), L))
    if task.decay is not None:
        distance = task.distance or ZERO
        found["distance"] = obligation(core.states, [region(core, task, level)], g.le(distance, L))
        found["sign"] = obligation(core.states, [region(core, task, level)], g.le(-distance))
    return found


class Step(NamedTuple):
    """One step of a map under an action, from a certified state where it is offered."""

    keeps: Expr
    descends: Expr
    enters: Expr  # The goal.


def successor(core: Core, action: Action) -> list[Expr]:
    """The state after one step of a map: the law, the dynamics, [reset], then wrapping and saturation."""
    return core.closed(action, core.at(core.at(core.dynamics, core.reset), core.settle))


def _one_step_on(core: Core, action: Action) -> dict[Expr, Expr]:
    """What to put for each state, and for each test of an end of its range, to speak of the next step.

    `contains` decides such a test exactly for a value that was clipped. A delayed input is in range because the input
    was within its limits.
    """
    after = successor(core, action)
    moved = dict(zip(core.symbols, after, strict=True))
    for state, value in zip(core.states, after, strict=True):
        for one_end in (replace(state, high=None), replace(state, low=None)):
            if g.is_atom(test := one_end.contains()):
                moved[test] = TRUE if state.delayed else one_end.contains(value)
    return moved


def step_conditions(
    core: Core, task: Task, action: Action, level: Fraction | None, delta: Fraction | None, L: Expr, change: Expr
) -> Step:
    """`L` and `change` stand for the Lyapunov function and its change, in whatever form suits the caller."""
    moved, c = _one_step_on(core, action), level_of(task, level)
    safe, enters, in_range = g.substitute([task.safe, task.goal or g.FALSE, core.in_range], moved)
    defined = core.closed(action, [core.defined, *core.at(core.dynamics, [core.reset_defined])])
    admissible = g.all_of(within_limits(core, action), *defined, safe, g.any_of(enters, in_range))
    # Since L <= c, each of these gives L + change <= c. They lose different amounts to wide boxes.
    below = TRUE if c is None else g.any_of(g.le(change), g.le(change + L - c), g.le(change + (L - c) / 8))
    if task.decay is not None:
        below = g.le(change + task.decay * L)  # L >= 0 is a side condition.
    keeps = g.all_of(admissible, g.any_of(enters, below))
    descends = keeps if delta is None else g.all_of(admissible, g.any_of(enters, g.le(change, -delta)))
    return Step(keeps, descends, enters)


def change_of(core: Core, task: Task, action: Action) -> Expr:
    """L after one step of a map, less L before it."""
    step = {x: y - x for x, y in zip(core.symbols, successor(core, action), strict=True)}
    return difference(task.lyapunov or ZERO, step)
