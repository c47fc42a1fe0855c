"""What an observation means: where the state is, whether it contradicts the proof, and what is allowed next.

The true state is certified by induction, so a measurement is accepted if it may come from a certified state. An action
is allowed only if it serves for every state that the measurement may come from.
"""

from fractions import Fraction
from functools import cached_property

from safeagent.model import graph as g
from safeagent.model.graph import FALSE, ONE, TRUE, ZERO, Expr
from safeagent.shield import memory as m
from safeagent.shield.error_bound import larger, size, smaller
from safeagent.shield.freedom import ANY, above
from safeagent.shield.memory import Breach, Status
from safeagent.shield.rule import HALF, HUGE, Rule, Update, bit, first, on, unless

LARGEST_WHOLE = 2**53 - 1  # A double beyond this may be the rounding of another whole number.


def observation(rule: Rule) -> Update:
    return _Observation(rule).update()


def without_episode(rule: Rule, observed: Update) -> Update:
    """The status and the mask of `observed`, in a memory that has only a clock, a budget and a state."""
    fresh = {rule[entry]: ZERO for entry in range(m.ALLOWED) if entry not in (m.STEP, m.SPENT, m.ROUNDING)}
    entries = [m.STATUS, *rule.layout.allowed]
    return dict(zip(entries, g.substitute([observed[entry] for entry in entries], fresh), strict=True))


def undecided(rule: Rule) -> Expr:
    """The measurements at which either of two tasks may apply, in the names of the states. FALSE if there are none."""
    if len(rule.proofs) < 2 or rule.goal is None or not rule.is_sensed(rule.goal):
        return FALSE
    case = _Observation(rule)
    both = g.all_of(case.in_range, *case.task_region(0), *case.task_region(1), case.perhaps, g.negate(case.entered))
    meanings = {rule[entry]: bit(jump) if g.is_atom(jump) else jump for entry, jump in rule.jumps.items()}
    meanings |= dict(zip(rule.state, rule.core.symbols, strict=True)) | {rule[m.ROUNDING]: g.const(m.SINGLE)}
    return g.substitute([both], meanings)[0]


class _Observation:
    """Each attribute is a graph over the memory."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.core = rule, rule.core
        self.ends, self.remains = rule.core.promise.ends_at_goal, rule.core.promise.keeps_goal
        self.finite = g.all_of(*(g.le(size(x), HUGE) for x in rule.state))
        self.offered = rule.offered
        self.arrived, self.promised = g.le(ONE, rule[m.ARRIVED]), on(rule[m.PROMISED])
        self.lowest, self.highest = (
            rule.here(rule.lenient.lowest(rule.value)),
            rule.here(rule.lenient.highest(rule.value)),
        )
        self.entered, self.perhaps, self.nearly, self.excused = self._goal()
        self.left = larger(rule[m.LEFT] - rule[m.ELAPSED], ZERO)
        stopped = g.all_of(self.entered, g.le(rule[m.PHASE])) if rule.stops_at_goal else FALSE
        self.running = g.all_of(on(self.left), unless(stopped))

    def _goal(self) -> tuple[Expr, Expr, Expr, Expr]:
        """Whether the goal is entered: surely, perhaps, but for rounding, and for all that the monitor can tell."""
        rule, goal = self.rule, self.rule.goal
        if goal is None:
            return (FALSE if rule.progress is None else g.equal(rule.cell_value(0), ZERO),) * 4
        surely = rule.near.surely(rule.exactly(goal, walls=False, surely=True))
        perhaps = rule.near.possibly(rule.exactly(goal, walls=False))
        nearly = rule.near.possibly(rule.exactly(goal, walls=True))
        if self.ends:  # A state that float32 rounded into the goal does not end the promise.
            surely, perhaps = g.all_of(surely, g.implies(on(rule[m.ROUNDING]), rule.wary.surely(goal))), nearly
        return rule.here(surely), rule.here(perhaps), rule.here(nearly), rule.here(rule.lenient.possibly(goal))

    def task_region(self, index: int) -> tuple[Expr, Expr]:
        """Whether the true state may be safe for a task, and whether it may be below its level."""
        rule = self.rule

        def possibly(predicate: Expr) -> Expr:
            return rule.here(rule.near.possibly(rule.exactly(predicate, walls=True)))

        below = rule.certified(index, rule.cell_value(0)) if rule.by_cells else possibly(rule.certified(index))
        return possibly(self.core.tasks[index].safe), below

    def _permits(self, table: int, required: Expr) -> list[Expr]:
        return [
            g.all_of(when, g.le(required, least))
            for when, least in zip(self.offered, self.rule.drops(table)[0], strict=True)
        ]

    @cached_property
    def phase(self) -> Expr:
        """The task that the next action must serve, as memory[PHASE]."""
        rule = self.rule
        if self.ends or rule.progress is None:
            return ZERO
        cases: list[tuple[Expr, Expr]] = [(self.running, rule[m.PHASE]), (self.entered, ONE)]
        if len(rule.proofs) > 1:
            # Each task has an action wherever it applies. So where one has none, the state belongs to the other.
            seeks, holds = (
                g.all_of(*self.task_region(task), g.any_of(*self._permits(task, required)))
                for task, required in enumerate([above(rule.progress.delta), ANY])
            )
            cases += [
                (g.all_of(self.arrived, *self.task_region(1)), ONE),
                (self.perhaps, first([(unless(holds), 0), (seeks, HALF)], 1)),
                (g.all_of(self.nearly, holds, unless(seeks)), ONE),
            ]
        return first(cases, ZERO)

    @cached_property
    def holding(self) -> Expr:
        return g.le(ONE, self.phase)

    @cached_property
    def clock(self) -> Update:
        """Under "returns" the clock and the budget start again in the goal."""
        again = self.holding if self.core.promise.returns_to_goal else FALSE
        return {entry: g.ite(again, ZERO, self.rule[entry]) for entry in (m.STEP, m.SAMPLES_HELD, m.SPENT)}

    def _required(self, actions: int, samples: int) -> Expr:
        """The least drop allowed to one more action, or to an input held for one more sample."""
        rule, progress = self.rule, self.rule.progress
        if progress is None:
            return ANY
        due = progress.delta * (actions + Fraction(samples, self.core.samples))
        end = rule.count(self.clock[m.STEP] + actions, self.clock[m.SAMPLES_HELD] + samples)
        coin = rule.coin(TRUE if samples else FALSE, self.clock[m.SAMPLES_HELD])
        highest = rule.here(rule.wary.highest(rule.value))
        return rule.freedom.required(progress, due, end, self.clock[m.SPENT], coin, highest)

    @cached_property
    def allowed(self) -> list[Expr]:
        """By the tables, for a certified state."""
        if not self.rule.proofs:
            return self.offered
        allowed = self._permits(0, self._required(1, 0))
        if len(self.rule.proofs) == 1:
            return allowed
        return [
            g.all_of(g.any_of(self.holding, seeks), g.any_of(g.le(self.phase), holds))
            for seeks, holds in zip(allowed, self._permits(1, ANY), strict=True)
        ]

    @cached_property
    def in_range(self) -> Expr:
        rule, states = self.rule, self.core.states
        counts = [x for x, state in zip(rule.state, states, strict=True) if state.integer]
        whole = [g.all_of(g.le(x, g.call("floor", x)), g.le(size(x), LARGEST_WHOLE)) for x in counts]
        ranges = [x.contains() if x.periodic else rule.near.possibly(x.contains()) for x in states]  # See `place`.
        return g.all_of(*map(rule.here, ranges), *whole) if rule.proofs else TRUE

    @cached_property
    def region(self) -> tuple[Expr, Expr]:
        """Whether the state is safe, and whether it is all that the proof promises at this moment."""
        if not self.rule.proofs:
            return TRUE, self.finite
        safe, below = self.task_region(0)
        if len(self.core.tasks) > 1:
            safe, below = (g.ite(self.holding, *pair) for pair in zip(self.task_region(1), (safe, below), strict=True))
        certified = g.all_of(self.in_range, below, g.any_of(*self.allowed))
        return safe, g.all_of(self.finite, safe, g.any_of(self.running, certified))

    @cached_property
    def broken_promise(self) -> Expr:
        rule, ended = self.rule, unless(self.running)
        measured = g.all_of(ended, unless(self.excused))
        escaped = g.all_of(self.arrived, unless(self.holding)) if self.remains else FALSE
        cases = [
            (g.all_of(g.lt(rule[m.LEFT], rule[m.ELAPSED]), g.lt(rule[m.ELAPSED], int(m.WHOLE_ACTION))), Breach.OVERRAN),
            (unless(self.region[1]), Breach.LEFT),
            (escaped, Breach.ESCAPED),
            (g.all_of(measured, g.lt(rule[m.CEILING], self.lowest)), Breach.ROSE),
            (g.all_of(measured, g.lt(self.highest, rule[m.FLOOR])), Breach.FELL),
        ]
        return g.ite(self.promised, first(cases, Breach.NONE), ZERO)

    @cached_property
    def strayed(self) -> Expr:
        """The state after one sample is outside the forecast."""
        rule, layout, gaps = self.rule, self.rule.layout, []
        for x, state, low, high in zip(
            rule.state, self.core.states, layout.read(layout.low), layout.read(layout.high), strict=True
        ):
            radius = rule.here(rule.lenient.radius(state.symbol))
            if state.periodic and state.low is not None and state.high is not None:
                period = state.high - state.low
                x = x - period * g.call("floor", (x - (low + high) / 2) / period + HALF)
            gaps += [g.lt(x + radius, low), g.lt(high, x - radius)]
        watched = g.all_of(on(rule[m.FORECAST]), unless(self.arrived) if self.ends else TRUE)
        return g.all_of(watched, g.le(smaller(rule[m.ELAPSED], rule[m.LEFT]), 1), g.any_of(*gaps))

    @cached_property
    def done(self) -> Expr:
        """The promise has ended. Where the sensor or rounding left that open, trouble is the evidence that it has."""
        if not self.ends:
            return FALSE
        (safe, inside), before = self.region, on(self.rule[m.ARRIVED])
        trouble = g.any_of(unless(inside), on(self.broken_promise))
        # An action from outside the goal lowers L. One that did not began in the goal, or has entered it.
        stalled = g.all_of(before, self.promised, unless(self.running), g.lt(self.rule[m.CEILING], self.lowest))
        fits = g.any_of(self.in_range, self.promised)  # An action may end out of range, if that is in the goal.
        now = g.all_of(safe, g.any_of(self.entered, g.all_of(self.perhaps, fits, g.any_of(trouble, stalled))))
        return g.all_of(self.finite, g.any_of(self.arrived, now, g.all_of(before, trouble)))

    @cached_property
    def status(self) -> Expr:
        safe, inside = self.region
        faults = [(self.finite, Status.NOT_FINITE), (self.in_range, Status.OUT_OF_RANGE), (safe, Status.UNSAFE)]
        fault = first([(unless(fine), status) for fine, status in faults], Status.UNCERTIFIED)
        within = first([(self.running, Status.RUNNING), (self.holding, Status.HOLDING)], Status.CERTIFIED)
        return first([(self.done, Status.GOAL), (inside, within)], fault)

    def update(self) -> Update:
        rule, done, running, inside = self.rule, self.done, self.running, self.region[1]
        breach = first([(self.strayed, Breach.STRAYED), (done, 0)], self.broken_promise) if rule.monitored else ZERO
        broken = larger(rule[m.BROKEN], bit(on(breach)))
        refused = g.any_of(unless(g.any_of(done, inside)), FALSE if rule.persist else on(broken))
        goes_on = g.all_of(running, inside, unless(done), TRUE if rule.persist else g.le(breach))  # Else the fallback.
        update = self.clock | {
            m.STATUS: self.status,
            m.BREACH: breach,
            m.BROKEN: broken,
            m.VALUE: rule.here(rule.value),
            m.LOWEST: self.lowest,
            m.HIGHEST: self.highest,
            m.PHASE: self.phase,
            m.REQUIRED: self._required(0, 1),
            m.LEFT: g.ite(goes_on, self.left, ZERO),
            m.PROMISED: bit(g.all_of(self.promised, goes_on)),
            m.FORECAST: ZERO,
        }
        if rule.progress is not None and rule.freedom.deadline is not None:
            in_time = g.le(self.lowest, rule.progress.floor + int(rule.freedom.deadline) * rule.progress.delta)
            seeks = g.all_of(g.equal(self.status, g.const(Status.CERTIFIED)), unless(self.nearly))
            update[m.TOO_FAR] = bit(g.all_of(seeks, unless(in_time)))
        if self.ends:
            open_ = g.all_of(self.finite, self.in_range, self.perhaps)
            update[m.ARRIVED] = first([(done, ONE), (open_, HALF)], rule[m.ARRIVED])
        elif self.remains:
            update[m.ARRIVED] = bit(g.all_of(self.holding, inside))
        for index, entry in enumerate(rule.layout.allowed):
            cases = [
                (refused, g.const(index == rule.fallback)),
                (done, bit(self.offered[index])),
                (running, bit(g.equal(rule[m.ACTION], g.const(index)))),
            ]
            update[entry] = first(cases, bit(self.allowed[index]))
        return update
