"""The shield and its monitor, as functions from an episode's memory to the entries that change.

    place   from the measured state to the points to look up
    judge   from the state and the rows found to a status, a breach and the actions allowed
    act     from a proposal to the action taken, the clock, the budget, and what the action promises

They are graphs, which the compiler and the C export both print. Every test asks for evidence in the positive, and
is used through `ite`, so that NaN passes none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from safeagent.certificate import TaskProof
from safeagent.check.obligations import level_of
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, ONE, TRUE, ZERO, Expr
from safeagent.shield import memory as m
from safeagent.shield.doubt import ROUNDOFF, Doubt, larger, size, smaller
from safeagent.shield.freedom import ANY, Descent, Freedom, above, descent_of
from safeagent.shield.memory import Breach, Layout, Status

Update = dict[int, Expr]

HUGE = g.const(2.0**1000)
MAX_TURNS = 2**16  # Wrapping an angle from further away would round it by more than the cells' margin.
_HALF = g.const(Fraction(1, 2))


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
        errors = {g.var(f"{state.name} error"): ZERO for state in self.core.states if state.sensor}
        return g.substitute([expression], errors | dict(zip(self.core.symbols, self.state, strict=True)))[0]

    def radii(self, roundings: int, tolerance: Fraction = Fraction(0)) -> dict[Expr, Expr]:
        """How far each true state may be from the measured one."""
        relative = roundings * (self[m.ROUNDING] + ROUNDOFF) + tolerance
        return {
            state.symbol: ZERO if state.integer else relative * size(state.symbol) + (state.sensor + tolerance)
            for state in self.core.states
        }

    @cached_property
    def _near(self) -> Doubt:
        return Doubt(self.radii(1), jumps=False)

    @cached_property
    def _sensed(self) -> Doubt:
        return Doubt(self.radii(0), jumps=True, roundoff=Fraction(0))

    @cached_property
    def lenient(self) -> Doubt:
        """The monitor's doubt. A plant that computes in float32 rounds several times in a step."""
        return Doubt(self.radii(8, self.tolerance), jumps=True)

    @cached_property
    def descent(self) -> Descent | None:
        return descent_of(self.core, self.proofs[0]) if self.proofs else None

    @cached_property
    def _rank(self) -> Expr | None:
        return self[self.layout.rows[0][0]] if self.proofs and self.proofs[0].cells.rank is not None else None

    def _drops(self, table: int) -> tuple[list[Expr], list[Expr]]:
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

    def _region(self, index: int) -> tuple[Expr, Expr]:
        """Whether the true state may be safe for a task, and whether it may be below its level."""
        task, proof = self.core.tasks[index], self.proofs[index]
        safe = self.here(self._near.possibly(task.safe))
        if proof.cells.rank is not None:
            return safe, g.le(-self[self.layout.rows[index][0]])
        if task.lyapunov is None:
            return safe, TRUE
        level = level_of(task, proof.level)
        below = TRUE if level is None else g.le(task.lyapunov, level)
        return safe, self.here(self._near.possibly(g.all_of(task.defined, below)))

    @cached_property
    def _value(self) -> Expr:
        """L, or the rank. Outside the goal of a plain task no rank counts as less than 1."""
        if self._rank is not None:
            return larger(self._rank, ONE) if self.core.property == "reaches" else self._rank
        return ZERO if self.descent is None or (L := self.core.tasks[0].lyapunov) is None else L

    def _goal(self) -> tuple[Expr, Expr, Expr]:
        """Whether the goal is surely entered, whether it may be, and whether the monitor takes it that it may be."""
        if self.descent is None or (goal := self.core.tasks[0].goal) is None:
            return FALSE, FALSE, FALSE
        if self._rank is not None and len(self.proofs) < len(self.core.tasks):
            return (g.equal(self._rank, ZERO),) * 3
        open_ = self._near if self.core.property == "reaches" else Doubt(self.radii(0), False, Fraction(0))
        return (
            self.here(self._sensed.surely(goal)),
            self.here(open_.possibly(goal)),
            self.here(self.lenient.possibly(goal)),
        )

    def _end(self, step: Expr, held: Expr) -> Expr:
        """The clock in whole actions. Held inputs count by their share of one, rounded up."""
        return step + 1 + g.call("floor", (held - _HALF) / self.core.samples)

    def _required(self, step: Expr, held: Expr, spent: Expr) -> tuple[Expr, Expr]:
        """The least drop allowed to an action, and to an input held for one sample."""
        descent = self.descent
        if descent is None:
            return ANY, ANY
        value = self.here(self._value + Doubt(self.radii(1), jumps=True).radius(self._value))
        common = (spent, self[m.COIN], value)
        return (
            self.freedom.required(descent, descent.delta, self._end(step + 1, held), *common),
            self.freedom.required(descent, descent.delta / self.core.samples, self._end(step, held + 1), *common),
        )

    def _in_range(self) -> Expr:
        whole = [g.le(x, g.call("floor", x)) for x, s in zip(self.state, self.core.states, strict=True) if s.integer]
        ranges = g.all_of(*(state.contains() for state in self.core.states))
        return g.all_of(self.here(self._near.possibly(ranges)), *whole) if self.proofs else TRUE

    def _strayed(self) -> Expr:
        gaps = []
        for x, state, expected, spread in zip(
            self.state, self.core.states, self.layout.expected, self.layout.spread, strict=True
        ):
            gap = x - self[expected]
            if state.periodic and state.low is not None and state.high is not None:
                period = state.high - state.low
                gap = gap - period * g.call("floor", gap / period + _HALF)
            gaps.append(g.lt(self[spread] + self.here(self.lenient.radius(state.symbol)), size(gap)))
        return g.all_of(on(self[m.FORECAST]), g.le(smaller(self[m.ELAPSED], self[m.LEFT]), 1), g.any_of(*gaps))

    def judge(self) -> Update:
        core, ends = self.core, self.core.property == "reaches"
        entered, perhaps, excused = self._goal()
        arrived = g.le(ONE, self[m.ARRIVED])
        left = larger(self[m.LEFT] - self[m.ELAPSED], ZERO)
        # Entering the goal ends an action. A table that goes on there knows only whole actions.
        stopped = FALSE if self._rank is not None and not ends else g.all_of(entered, g.le(self[m.PHASE]))
        running = g.all_of(on(left), unless(stopped))
        holding = FALSE if ends else g.any_of(entered, arrived)
        phase = g.ite(running, self[m.PHASE], first([(holding, ONE), (FALSE if ends else perhaps, _HALF)], ZERO))
        holding = g.le(ONE, phase)
        step, held, spent = (
            g.ite(holding if core.property == "returns" else FALSE, ZERO, self[entry])
            for entry in (m.STEP, m.SAMPLES_HELD, m.SPENT)
        )

        required, required_held = self._required(step, held, spent)
        offered = [self.here(action.when) for action in core.actions]
        allowed, safe, below = offered, TRUE, TRUE
        if self.proofs:
            safe, below = self._region(0)
            permits = [g.le(required, least) for least in self._drops(0)[0]]
            if len(self.proofs) > 1:
                safe, below = (g.ite(holding, *pair) for pair in zip(self._region(1), (safe, below), strict=True))
                permits = [
                    g.all_of(g.any_of(holding, permit), g.any_of(g.le(phase), g.le(ANY, least)))
                    for permit, least in zip(permits, self._drops(1)[0], strict=True)
                ]
            elif len(core.tasks) > 1:
                below = g.all_of(below, g.any_of(entered, unless(holding)))
            allowed = [g.all_of(*pair) for pair in zip(offered, permits, strict=True)]
        finite, in_range = g.all_of(*(g.le(size(x), HUGE) for x in self.state)), self._in_range()
        covered = g.all_of(below, g.any_of(*allowed)) if self.proofs else TRUE
        inside = g.all_of(finite, safe, g.any_of(running, g.all_of(in_range, covered)))

        promised = on(self[m.PROMISED])
        value, radius = self.here(self._value), self.here(self.lenient.radius(self._value))
        measured = g.all_of(promised, unless(g.any_of(running, excused)))
        breach = first(
            [
                (g.all_of(promised, unless(inside)), Breach.LEFT),
                (g.all_of(measured, g.lt(self[m.CEILING], value - radius)), Breach.ROSE),
                (g.all_of(measured, g.lt(value + radius, self[m.FLOOR])), Breach.FELL),
            ],
            Breach.NONE,
        )
        done = FALSE
        if ends:
            # Where the sensor leaves it open whether the goal was entered, trouble is the evidence that it was.
            trouble = g.any_of(unless(inside), on(breach))
            now = g.all_of(safe, g.any_of(entered, g.all_of(perhaps, in_range, trouble)))
            done = g.all_of(finite, g.any_of(arrived, now, g.all_of(on(self[m.ARRIVED]), trouble)))
        breach = first(
            [(g.all_of(self._strayed(), unless(arrived if ends else FALSE)), Breach.STRAYED), (done, 0)], breach
        )
        breach = breach if self.monitored else ZERO
        broken = larger(self[m.BROKEN], bit(on(breach)))

        fault = first([(unless(finite), Status.NOT_FINITE), (unless(in_range), Status.OUT_OF_RANGE)], Status.UNSAFE)
        fault = g.ite(g.all_of(finite, in_range, safe), g.const(Status.UNCERTIFIED), fault)
        status = first(
            [(done, Status.GOAL), (unless(inside), fault), (running, Status.RUNNING), (holding, Status.HOLDING)],
            Status.CERTIFIED,
        )
        refused = g.any_of(g.le(g.const(m.OUTSIDE), status), FALSE if self.persist else on(broken))
        update = {
            m.STEP: step,
            m.SAMPLES_HELD: held,
            m.SPENT: spent,
            m.STATUS: status,
            m.BREACH: breach,
            m.BROKEN: broken,
            m.VALUE: value,
            m.LOWEST: value - radius,
            m.HIGHEST: value + radius,
            m.PHASE: phase,
            m.REQUIRED: required_held,
            m.LEFT: g.ite(g.equal(status, g.const(Status.RUNNING)), left, ZERO),
            m.PROMISED: bit(g.all_of(promised, running, unless(g.any_of(refused, done)))),
            m.FORECAST: ZERO,
        }
        if ends:
            update[m.ARRIVED] = first([(done, ONE), (g.all_of(finite, in_range, perhaps), _HALF)], self[m.ARRIVED])
        elif core.property == "reaches_and_remains":
            update[m.ARRIVED] = g.ite(g.all_of(holding, inside), ONE, self[m.ARRIVED])
        for index, entry in enumerate(self.layout.allowed):
            same = g.equal(self[m.ACTION], g.const(index))
            cases = [(refused, g.const(index == self.fallback)), (done, bit(offered[index])), (running, bit(same))]
            update[entry] = first(cases, bit(allowed[index]))
        return update

    def glance(self, judge: Update) -> Update:
        """The status and the mask of `judge`, in a memory that has only a clock, a budget and a state."""
        fresh = {self[entry]: ZERO for entry in range(m.ALLOWED) if entry not in (m.STEP, m.SPENT, m.ROUNDING)}
        entries = [m.STATUS, *self.layout.allowed]
        return dict(zip(entries, g.substitute([judge[entry] for entry in entries], fresh), strict=True))

    def act(self) -> Update:
        """Take the proposal if it is allowed, or else the allowed action with the greatest drop. One must exist."""
        core, proposal = self.core, self[m.PROPOSAL]
        allowed = self.layout.read(self.layout.allowed)
        least, most = self._drops(0) if self.proofs else ([ZERO] * len(allowed),) * 2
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
        if self.descent is not None:
            seeking = g.le(self[m.PHASE])
            update[m.CEILING] = g.ite(seeking, self[m.HIGHEST] - drop, HUGE)
            update[m.FLOOR] = g.ite(g.all_of(seeking, unless(holds)), self[m.LOWEST] - pick(action, most), -HUGE)
            if self.freedom.budget:
                due = g.ite(holds, above(self.descent.delta / core.samples), above(self.descent.delta))
                free = g.any_of(self.freedom.is_free(self._end(step, held), self[m.COIN]), g.le(ONE, self[m.PHASE]))
                update[m.SPENT] = self[m.SPENT] + g.ite(free, ZERO, larger(due - drop, ZERO))
        return {entry: g.ite(on(self[m.LEFT]), self[entry], value) for entry, value in update.items()}
