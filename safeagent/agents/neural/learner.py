"""The evaluator's TD(0) learning, as a state machine for a batch of runs, each with weights of its own.

All the arithmetic of a step is one compiled graph, which rewrites each run's row in place:

    weights | the state before | the state now | cost, discount, rate | each action's score

The value of the state before moves towards min(1, cost + discount * the value of the state now).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.agents import driver, streams
from safeagent.agents.curves import Trials
from safeagent.agents.driver import Progress, Setup
from safeagent.agents.exchange import ARRIVED, FAILED, MOVED, NOTHING, STARTED, Exchange
from safeagent.agents.neural.lookahead import VALUE, Design, definitions, score
from safeagent.agents.transitions import Batch
from safeagent.agents.world import Runs, World, in_words, incident
from safeagent.compiling.jit import inline, lean_kernel
from safeagent.ll.rule import Beliefs
from safeagent.model import graph as g
from safeagent.model.calculus import derivative
from safeagent.model.core import Core
from safeagent.model.parse import Scope
from safeagent.numeric.compile import Compiled, call
from safeagent.shield import Violation
from safeagent.shield.memory import STATUS


class Rule(NamedTuple):
    address: int  # Of the compiled step. 0 before there is a model: all actions then score alike.
    weights: int
    unit: float
    discount: float
    rate: float
    exploration: float


class Memory(NamedTuple):
    rows: np.ndarray
    stream: np.ndarray
    ending: np.ndarray  # The value, 0 or 1, that the last trial's final state has yet to be taught. Otherwise -1.
    seen: np.ndarray  # The first transitions of all runs, as rows (state, next state, cost, action, event),
    noted: np.ndarray  # and how many there are.


def compile_step(core: Core, design: Design) -> Compiled:
    def variables(label: str, count: int) -> list[g.Expr]:
        return [g.var(f"net_{label}{k}") for k in range(count)]

    weights, before = variables("weight", design.weights), variables("before", len(core.states))
    cost, discount, rate = terms = variables("term", 3)
    scores = variables("old", len(core.actions))
    names = {x.data[0]: x for x in (*weights, *core.symbols)}
    scope = Scope(names, definitions(core.states, design, [w.data[0] for w in weights]))
    now = scope.number(f"{VALUE}({', '.join(state.name for state in core.states)})").value
    (earlier,) = core.at(before, [now])
    step = rate * (g.extreme("min", g.ONE, cost + discount * now) - earlier)
    taught = [w + step * derivative(earlier, {w: g.ONE}) for w in weights]
    ahead = [scope.number(score(action)).value for action in range(len(scores))]
    outputs = [*taught, *core.symbols, *core.symbols, *terms, *ahead]
    return Compiled(outputs, [*weights, *before, *core.symbols, *terms, *scores], fast=True)


@inline
def _respond(rule: Rule, memory: Memory, exchange: Exchange) -> None:
    rows, size = memory.rows, exchange.state.shape[1]
    now, target = rule.weights + size, rule.weights + 2 * size
    for run in range(len(rows)):
        event, cost, discount, rate = exchange.event[run], exchange.cost[run] * rule.unit, rule.discount, rule.rate
        if event == NOTHING:
            rate = 0.0
        elif event == STARTED:  # The row's state before is still the last trial's final one.
            cost, discount, rate = memory.ending[run], 0.0, rate if memory.ending[run] >= 0 else 0.0
        elif event in (ARRIVED, FAILED):
            cost, discount = cost if event == ARRIVED else 1.0, 0.0
        if event != NOTHING:
            memory.ending[run] = 0.0 if event == ARRIVED else 1.0 if event == FAILED else -1.0
            if event != STARTED and memory.noted[0] < len(memory.seen):
                _note(memory, exchange, run, rows[run, rule.weights : now])
            for i in range(size):
                x = exchange.state[run, i]
                rows[run, now + i] = x if abs(x) < 1e100 else 0.0  # A state that is not finite would spoil the weights.
        rows[run, target], rows[run, target + 1] = cost if abs(cost) < 1e100 else 1.0, discount
        rows[run, target + 2] = rate if exchange.learning[run] else 0.0
    if rule.address:
        call(rule.address, rows, rows, len(rows))
    for run in range(len(rows)):
        for i in range(0 if rule.address else size):
            rows[run, rule.weights + i] = rows[run, now + i]
        if exchange.event[run] in (STARTED, MOVED):
            exploration = rule.exploration if exchange.learning[run] else 0.0
            exchange.action[run] = streams.choose(rows[:, target + 3 :], exchange.mask, exploration, memory.stream, run)


@inline
def _note(memory: Memory, exchange: Exchange, run: int, before: np.ndarray) -> None:
    row, size = memory.seen[memory.noted[0]], len(before)
    for i in range(size):
        row[i], row[size + i] = before[i], exchange.state[run, i]
    row[-3], row[-2], row[-1] = exchange.cost[run], exchange.action[run], exchange.event[run]
    memory.noted[0] += 1


@lean_kernel
def _go(
    setup: Setup, progress: Progress, beliefs: Beliefs, batch: Batch, exchange: Exchange,
    rule: Rule, memory: Memory, until: int, ticks: int,
) -> bool:  # fmt: skip
    for _ in range(ticks):
        if not driver.drive(setup, progress, beliefs, batch, exchange, until):
            return True
        _respond(rule, memory, exchange)
    return False


class Learners:
    """A run for each row of `weights`, of at most `trials` trials. They note their first `notes` transitions."""

    def __init__(
        self, world: World, rule: Rule, weights: np.ndarray, trials: int, learning: bool, notes: int = 0
    ) -> None:
        count, size = len(weights), len(world.plant.states)
        self.world, self.rule, self.trials = world, rule, trials
        self.runs = Runs(world, range(count), trials, [learning])
        self.memory = Memory(
            rows=np.hstack([weights, np.zeros((count, 2 * size + 3 + len(world.plant.actions)))]),
            stream=streams.new(world.seed, streams.LEARNER, range(count)),
            ending=np.full(count, -1.0),
            seen=np.zeros((notes, 2 * size + 3)),
            noted=np.zeros(1, np.int64),
        )

    @property
    def weights(self) -> np.ndarray:
        return self.memory.rows[:, : self.rule.weights].copy()

    def advance(self, steps: int) -> bool:
        """Take about this many steps in each run. True once all their trials are over."""
        budget.consult()
        return self.runs.advance(_go, steps, self.rule, self.memory, self.trials)

    def record(self) -> Trials:
        """The trials so far. Raises OutsideRegion if the shield has stopped a run."""
        progress, shield = self.runs.progress, self.world.shield
        for run in np.flatnonzero(progress.phase == driver.REFUSED):
            if event := incident(progress.incident[run]):
                raise Violation(in_words(shield, event), event)
            shield.require_fallback(self.runs.exchange.state[run], int(progress.memory[run, STATUS]))
        return Trials(np.where(progress.outcomes > 0, progress.costs, np.nan), progress.steps, progress.outcomes)

    def finish(self) -> None:
        while not self.advance(10_000):  # In slices, so that Ctrl-C is heard.
            pass
