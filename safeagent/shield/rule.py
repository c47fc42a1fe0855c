"""A certificate and its settings, as graphs over an episode's memory. See program.py for the functions made of them.

Every test asks for evidence in the positive, and is used through `ite`, so that NaN passes none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from safeagent.certificate import CellProof
from safeagent.check.realtime.sensing import MAX_TURNS
from safeagent.check.rules.obligations import assume
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, ONE, TRUE, ZERO, Expr
from safeagent.numeric.compile import cleared
from safeagent.shield import memory as m
from safeagent.shield.double_double import is_jump
from safeagent.shield.error_bound import ROUNDOFF, ErrorBound, larger, size
from safeagent.shield.exact_values import OPEN, Measurement, as_measured
from safeagent.shield.freedom import ANY, Freedom, Progress, above, progress_of
from safeagent.shield.memory import Layout, Status

Update = dict[int, Expr]

HUGE = g.const(2.0**1000)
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
    proofs: tuple[CellProof, ...]
    freedom: Freedom
    fallback: int | None
    persist: bool  # Keep to the tables after a breach.
    monitored: bool  # False for a proof that holds only by chance, which no single transition contradicts.
    tolerance: Fraction  # How far the plant may be from the proved system after an action, relative to 1 + |x|.

    @cached_property
    def layout(self) -> Layout:
        core, tests = self.core, len(self._jumps) + len(self._offers)
        return Layout(len(core.states), len(core.inputs), len(core.actions), len(self.proofs), tests)

    def __getitem__(self, entry: int) -> Expr:
        return self.layout.variables[entry]

    @cached_property
    def state(self) -> list[Expr]:
        return self.layout.read(self.layout.state)

    def here(self, expression: Expr) -> Expr:
        """An expression of the model at the measured state, as doubles compute it."""
        (measured,) = as_measured(self.core, self.sharpened([expression]))
        return g.substitute([measured], dict(zip(self.core.symbols, self.state, strict=True)))[0]

    def sharpened(self, roots: list[Expr]) -> list[Expr]:
        """With comparisons of whole numbers made exact now, since the memory does not say which numbers are whole."""

        def visit(node: Expr, args: list[Expr]) -> Expr:
            return g.build(node.op, node.data, [cleared(*args)] if g.is_atom(node) else args) if args else node

        return g.fold(roots, visit) if any(state.integer for state in self.core.states) else roots

    def _error_bound(
        self, roundings: int, tolerance: Fraction = Fraction(0), reach: ErrorBound | None = None
    ) -> ErrorBound:
        """How far each true state may be from the measured one."""
        relative, states = roundings * (self[m.ROUNDING] + ROUNDOFF) + tolerance, self.core.states
        radii = {x.symbol: ZERO if x.integer else relative * size(x.symbol) + (x.sensor + tolerance) for x in states}
        return ErrorBound(radii, ROUNDOFF * bool(roundings), [x for x in states if x.periodic], reach)

    @cached_property
    def near(self) -> ErrorBound:
        """What excuses a state: sensor error, and rounding that crosses no jump."""
        return self._error_bound(1, reach=self._error_bound(0))

    @cached_property
    def wary(self) -> ErrorBound:
        """All that sensor error and rounding can hide."""
        return self._error_bound(1)

    @cached_property
    def lenient(self) -> ErrorBound:
        """What the monitor excuses. A plant that computes in float32 rounds several times in a step."""
        return self._error_bound(8, self.tolerance)

    @cached_property
    def progress(self) -> Progress | None:
        return progress_of(self.core, self.proofs[0]) if self.proofs else None

    @cached_property
    def by_cells(self) -> bool:
        """Whether L is a number in each cell, which then also says where the goal is kept. If not, it is a formula."""
        return bool(self.proofs) and not self.proofs[0].uses_lyapunov

    @property
    def substeps(self) -> int:
        return max((proof.substeps for proof in self.proofs), default=1)

    @property
    def stops_at_goal(self) -> bool:
        return not self.by_cells or len(self.core.tasks) == 1

    def cell_value(self, table: int) -> Expr:
        return self[self.layout.rows[table][0]]

    def certified(self, index: int, cell_value: Expr = ZERO) -> Expr:
        """What a safe state in range needs besides, to be in a task's certified region."""
        task = self.core.tasks[index]
        if self.by_cells:
            return self.proofs[0].certified(task, cell_value)
        return TRUE if task.lyapunov is None else g.all_of(task.defined, self.proofs[index].certified(task, cell_value))

    @cached_property
    def goal(self) -> Expr | None:
        """The goal, where the shield has to test for it."""
        core = self.core
        if self.progress is None or (goal := core.tasks[0].goal) is None:
            return None
        if core.promise.ends_at_goal:
            return goal
        # The true state is safe, and ends each action in range. A measurement casts no doubt on that.
        known = g.all_of(core.tasks[0].safe, core.in_range if core.samples == 1 else TRUE)
        return None if self.by_cells else assume(g.conjuncts(known), [goal])[0]

    def is_sensed(self, expression: Expr) -> bool:
        """Whether it reads a state that a sensor measures with an error."""
        return not {x.symbol for x in self.core.states if x.sensor}.isdisjoint(g.variables(expression))

    def _outermost_jumps(self, root: Expr, walls: bool) -> list[Expr]:
        """The jumps in `root` that no sensor blurs. With `walls`, its own comparisons of real states are left out."""

        def is_exact(node: Expr) -> bool:
            return is_jump(node) and not node.constant and not self.is_sensed(node)

        roots = [root]
        if walls and root.op in g.PREDICATES:
            roots = [a if all(x.integer for x in g.variables(a)) else a.args[0] for a in g.atoms(root)]
        return list(filter(is_exact, g.order(roots, is_exact)))

    @cached_property
    def _jumps(self) -> list[Expr]:
        """The jumps that are worked out exactly, since doubles could take the wrong side of one."""
        found = [] if self.goal is None else [*self._outermost_jumps(self.goal, False)]
        regions = [] if self.goal is None else [self.goal]
        for index, task in enumerate(self.core.tasks if self.proofs else ()):
            regions += [task.safe, self.certified(index)]
        return list(dict.fromkeys(found + [jump for root in regions for jump in self._outermost_jumps(root, True)]))

    @cached_property
    def _offers(self) -> list[Expr]:
        whens = as_measured(self.core, [action.when for action in self.core.actions])
        return list(dict.fromkeys(when for when in whens if when.args))

    @cached_property
    def jumps(self) -> dict[int, Expr]:
        return dict(zip(self.layout.tests, self._jumps, strict=False))

    @cached_property
    def offers(self) -> dict[int, Expr]:
        return dict(zip(self.layout.tests[len(self._jumps) :], self._offers, strict=True))

    @cached_property
    def offered(self) -> list[Expr]:
        """By action, whether its `when` surely holds."""
        found = {when: g.le(ONE, self[entry]) for entry, when in self.offers.items()}
        return [found.get(when, when) for when in as_measured(self.core, [action.when for action in self.core.actions])]

    def exactly(self, root: Expr, *, walls: bool, surely: bool = False) -> Expr:
        """`root` with its jumps read from the memory. A comparison that was left open holds, but not `surely`."""
        entries, least = {jump: entry for entry, jump in self.jumps.items()}, g.const(OPEN * (1.5 if surely else 0.5))
        found = {jump: self[entries[jump]] for jump in self._outermost_jumps(root, walls)}
        return g.substitute([root], {jump: g.le(least, x) if g.is_atom(jump) else x for jump, x in found.items()})[0]

    def measurement(self, acting: bool) -> Measurement:
        """For the tests, which come before the state is assessed, or for the laws, which come after."""
        core, entries = self.core, dict(zip(self.core.symbols, self.layout.state, strict=True))
        entries |= {self[entry]: entry for entry in (m.ROUNDING, m.ARRIVED, m.STATUS)}
        if not self.proofs:
            return Measurement(entries, (), ZERO, TRUE, ())
        running = g.equal(self[m.STATUS], g.const(Status.RUNNING)) if acting else FALSE
        regions, walls = [], []
        for index, task in enumerate(core.tasks):
            always, at_ends = (
                [part for part in g.conjuncts(whole) if not self.is_sensed(part)]
                for whole in (task.safe, g.all_of(*(x.contains() for x in core.states), self.certified(index)))
            )
            regions.append(g.all_of(*always, g.any_of(running, g.all_of(*at_ends))))
            walls += [part for part in (*always, *at_ends) if g.is_atom(part) and not part.constant]
        certified = g.any_of(regions[0], regions[-1] if self.goal is None else g.all_of(core.tasks[0].safe, self.goal))
        if core.promise.keeps_goal:
            certified = g.ite(g.le(ONE, self[m.ARRIVED]), regions[-1], certified)
        # Where nothing is promised, the measurement stands for itself.
        unpromised = g.le(g.const(Status.GOAL), self[m.STATUS]) if acting else FALSE
        ended = g.le(ONE, self[m.ARRIVED]) if core.promise.ends_at_goal else FALSE
        certified = g.any_of(certified, unpromised, ended)
        rounded = [x.symbol for x in core.states if not x.integer and not x.sensor]
        return Measurement(entries, rounded, 8 * (self[m.ROUNDING] + ROUNDOFF), certified, walls)

    @cached_property
    def holdable(self) -> list[bool]:
        """By action, whether its proof covers holding its inputs from one sample to the next."""
        core = self.core
        if core.time != "continuous" or not self.proofs:
            return [True] * len(core.actions)
        return [not core.promise.has_goal and all(u.constant for u in action.law) for action in core.actions]

    def drops(self, table: int) -> tuple[list[Expr], list[Expr]]:
        row, count = self.layout.read(self.layout.rows[table]), len(self.core.actions)
        return row[1 : 1 + count], row[1 + count :]

    def place(self) -> Update:
        """The state with its angles wrapped, and the point to look up in each table."""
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
        if self.progress is None and not self.by_cells:
            return ZERO
        value = self.proofs[0].value(self.core.tasks[0], self.cell_value(0)) or ZERO
        return larger(value, ONE) if self.by_cells and self.core.promise.ends_at_goal else value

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
        if self.progress is not None:
            seeking = g.le(self[m.PHASE])
            update[m.CEILING] = g.ite(seeking, self[m.HIGHEST] - drop, HUGE)
            update[m.FLOOR] = g.ite(g.all_of(seeking, unless(holds)), self[m.LOWEST] - pick(action, most), -HUGE)
            if self.freedom.budget:
                due = g.ite(holds, above(self.progress.delta / core.samples), above(self.progress.delta))
                free = g.any_of(self.freedom.is_free(self.count(step, held), coin), g.le(ONE, self[m.PHASE]))
                update[m.SPENT] = self[m.SPENT] + g.ite(free, ZERO, larger(due - drop, ZERO))
        return {entry: g.ite(on(self[m.LEFT]), self[entry], value) for entry, value in update.items()}
