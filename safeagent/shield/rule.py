"""The shield and its monitor, as functions from an episode's memory to the entries that change.

    place   from the measured state to the points to look up
    judge   from the state and the rows found to a status, a breach and the actions allowed (judge.py)
    act     from a proposal to the action taken, the clock, the budget, and what the action promises
    drive   from the action to its inputs, and to where the model says that they lead (forecast.py)

They are graphs, which the compiler and the C export both print. Every test asks for evidence in the positive, and
is used through `ite`, so that NaN passes none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from safeagent.certificate import TaskProof
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, ONE, TRUE, ZERO, Expr
from safeagent.numeric.compile import cleared
from safeagent.shield import memory as m
from safeagent.shield.doubt import ROUNDOFF, Doubt, larger, size
from safeagent.shield.freedom import ANY, Descent, Freedom, above, descent_of
from safeagent.shield.memory import Layout, Status

Update = dict[int, Expr]

HUGE = g.const(2.0**1000)
MAX_TURNS = 2**16  # Wrapping an angle from further away would round it by more than the cells' margin.
HALF = g.const(Fraction(1, 2))


def bit(predicate: Expr) -> Expr:
    return g.ite(predicate, ONE, ZERO)


def on(number: Expr) -> Expr:
    return g.lt(-number)


def unless(predicate: Expr) -> Expr:
    """True wherever `predicate` is not, also for NaN."""
    return g.le(bit(predicate))


def pick(index: Expr, choices: Sequence[Expr]) -> Expr:
    """choices[index], for a whole index in range."""
    return first([(g.le(index, k), choice) for k, choice in enumerate(choices[:-1])], choices[-1])


def first(cases: Sequence[tuple[Expr, Expr | int]], otherwise: Expr | int) -> Expr:
    """The value of the first case whose condition holds."""
    result = g.lift(otherwise)
    for condition, value in reversed(cases):
        result = g.ite(condition, g.lift(value), result)
    return result


@dataclass(frozen=True, eq=False)
class Rule:
    """With no `proofs` this is no shield: it allows whatever is offered, and monitors nothing."""

    core: Core
    proofs: tuple[TaskProof, ...]
    freedom: Freedom
    fallback: int | None
    persist: bool  # Keep to the tables after a breach.
    monitored: bool  # False for a proof that holds only by chance, which no single transition contradicts.
    tolerance: Fraction  # How far the plant may be from the proved system after an action, relative to 1 + |x|.

    @cached_property
    def layout(self) -> Layout:
        return Layout(len(self.core.states), len(self.core.inputs), len(self.core.actions), len(self.proofs))

    def __getitem__(self, entry: int) -> Expr:
        return self.layout.variables[entry]

    @cached_property
    def state(self) -> list[Expr]:
        return self.layout.read(self.layout.state)

    def here(self, expression: Expr) -> Expr:
        """An expression of the model at the measured state, which is all that a law or its `when` reads."""
        errors = {state.error.symbol: ZERO for state in self.core.states if state.sensor}
        return g.substitute(
            self.sharpened([expression]), errors | dict(zip(self.core.symbols, self.state, strict=True))
        )[0]

    def sharpened(self, roots: list[Expr]) -> list[Expr]:
        """With comparisons of whole numbers made exact now, since the memory does not say which numbers are whole."""

        def visit(node: Expr, args: list[Expr]) -> Expr:
            return g.build(node.op, node.data, [cleared(*args)] if g.is_atom(node) else args) if args else node

        return g.fold(roots, visit) if any(state.integer for state in self.core.states) else roots

    def _doubt(self, roundings: int, tolerance: Fraction = Fraction(0), reach: Doubt | None = None) -> Doubt:
        """How far each true state may be from the measured one."""
        relative, states = roundings * (self[m.ROUNDING] + ROUNDOFF) + tolerance, self.core.states
        radii = {x.symbol: ZERO if x.integer else relative * size(x.symbol) + (x.sensor + tolerance) for x in states}
        return Doubt(radii, ROUNDOFF * bool(roundings), [x for x in states if x.periodic], reach)

    @cached_property
    def sensed(self) -> Doubt:
        """Sensor error alone. With none, the computed value decides."""
        return self._doubt(0)

    @cached_property
    def near(self) -> Doubt:
        """What excuses a state: sensor error, and rounding that crosses no jump."""
        return self._doubt(1, reach=self.sensed)

    @cached_property
    def wary(self) -> Doubt:
        """All that sensor error and rounding can hide."""
        return self._doubt(1)

    @cached_property
    def lenient(self) -> Doubt:
        """The monitor's doubt. A plant that computes in float32 rounds several times in a step."""
        return self._doubt(8, self.tolerance)

    @cached_property
    def descent(self) -> Descent | None:
        return descent_of(self.core, self.proofs[0]) if self.proofs else None

    @cached_property
    def rank(self) -> Expr | None:
        return self[self.layout.rows[0][0]] if self.proofs and self.proofs[0].cells.rank is not None else None

    @property
    def stops_at_goal(self) -> bool:
        return self.rank is None or len(self.core.tasks) == 1

    def drops(self, table: int) -> tuple[list[Expr], list[Expr]]:
        row, count = self.layout.read(self.layout.rows[table]), len(self.core.actions)
        return row[1 : 1 + count], row[1 + count :]

    def place(self) -> Update:
        core, point = self.core, []
        for x, state, settled in zip(self.state, core.states, core.settle, strict=True):
            if state.periodic and state.low is not None and state.high is not None:
                # An angle too large to wrap stays as it is, and so out of range.
                near = g.le(size(x - state.low), MAX_TURNS * (state.high - state.low))
                x = g.ite(near, g.clip(self.here(settled), state.low, state.high), x)
            point.append(x)
        update = dict(zip(self.layout.state, point, strict=True))
        for entries, proof in zip(self.layout.points, self.proofs, strict=True):
            axes = proof.cells.axes
            turned = point if axes is None else [g.total(zip(map(Fraction, row), point, strict=True)) for row in axes]
            update |= dict(zip(entries, turned, strict=True))
        return update

    @cached_property
    def value(self) -> Expr:
        """L, or the rank. Outside the goal of a plain task no rank counts as less than 1."""
        if self.rank is not None:
            return larger(self.rank, ONE) if self.core.property == "reaches" else self.rank
        return ZERO if self.descent is None or (L := self.core.tasks[0].lyapunov) is None else L

    def count(self, step: Expr, held: Expr) -> Expr:
        """The clock in whole actions. Held inputs count by their share of one, rounded up."""
        return step + 1 + g.call("floor", (held - HALF) / self.core.samples)

    def coin(self, holds: Expr, held: Expr) -> Expr:
        """One toss serves for the time of one action. An action that starts among held inputs forfeits it."""
        samples = self.core.samples
        between = g.lt(samples * g.call("floor", (held + HALF) / samples), held) if samples > 1 else FALSE
        return g.ite(g.all_of(unless(holds), between), ZERO, self[m.COIN])

    def act(self) -> Update:
        """Take the proposal if it is allowed, or else the allowed action with the greatest drop. One must exist."""
        core, proposal = self.core, self[m.PROPOSAL]
        allowed = self.layout.read(self.layout.allowed)
        least, most = self.drops(0) if self.proofs else ([ZERO] * len(allowed),) * 2
        best, record = ZERO, -HUGE
        for index, (may, drop) in enumerate(zip(allowed, least, strict=True)):
            better = g.all_of(on(may), g.lt(record, larger(drop, ANY)))
            best, record = g.ite(better, g.const(index), best), g.ite(better, larger(drop, ANY), record)
        holds = g.equal(proposal, g.const(m.HELD))
        known = g.all_of(g.le(-proposal), g.le(proposal, len(allowed) - 1), on(pick(proposal, allowed)))
        action = g.ite(g.any_of(holds, known), proposal, best)
        drop = g.ite(holds, self[m.DROP], pick(action, least))
        step, held = self[m.STEP] + 1 - bit(holds), self[m.SAMPLES_HELD] + bit(holds)
        trusted = TRUE if self.persist or self.fallback is None else g.le(self[m.BROKEN])
        update = {
            m.ACTION: action,
            m.STEP: step,
            m.SAMPLES_HELD: held,
            m.LEFT: g.ite(holds, ONE, g.const(core.samples)),
            m.PROMISED: bit(g.all_of(g.le(self[m.STATUS], Status.HOLDING), trusted)),
            m.CEILING: HUGE,
            m.FLOOR: -HUGE,
        }
        coin = self.coin(holds, self[m.SAMPLES_HELD])
        if self.freedom.probability is not None:
            update[m.COIN] = coin
        if self.descent is not None:
            seeking = g.le(self[m.PHASE])
            update[m.CEILING] = g.ite(seeking, self[m.HIGHEST] - drop, HUGE)
            update[m.FLOOR] = g.ite(g.all_of(seeking, unless(holds)), self[m.LOWEST] - pick(action, most), -HUGE)
            if self.freedom.budget:
                due = g.ite(holds, above(self.descent.delta / core.samples), above(self.descent.delta))
                free = g.any_of(self.freedom.is_free(self.count(step, held), coin), g.le(ONE, self[m.PHASE]))
                update[m.SPENT] = self[m.SPENT] + g.ite(free, ZERO, larger(due - drop, ZERO))
        return {entry: g.ite(on(self[m.LEFT]), self[entry], value) for entry, value in update.items()}
