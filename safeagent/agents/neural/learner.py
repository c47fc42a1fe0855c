"""The evaluator's TD(0) learning, as a state machine for a batch of runs, each with weights of its own.

All the arithmetic of a step is one compiled graph, which rewrites each run's row in place:

    weights | the state before | the state now | cost, discount, rate | each action's score

The value of the state before moves towards min(1, cost + discount * the value of the state now).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safeagent.agents import chance, driver
from safeagent.agents.curves import Trials
from safeagent.agents.driver import Batch, Course, Progress
from safeagent.agents.exchange import ARRIVED, FAILED, MOVED, NOTHING, STARTED, Exchange
from safeagent.agents.neural.lookahead import VALUE, Design, definitions, score
from safeagent.agents.world import Runs, World, in_words, incident
from safeagent.jit import lean_inline, lean_kernel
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
    cost, discount, rate = told = variables("told", 3)
    scores = variables("old", len(core.actions))
    names = {x.data[0]: x for x in (*weights, *core.symbols)}
    scope = Scope(names, definitions(core.states, design, [w.data[0] for w in weights]))
    now = scope.number(f"{VALUE}({', '.join(state.name for state in core.states)})").value
    (earlier,) = core.at(before, [now])
    step = rate * (g.extreme("min", g.ONE, cost + discount * now) - earlier)
    taught = [w + step * derivative(earlier, {w: g.ONE}) for w in weights]
    ahead = [scope.number(score(action)).value for action in range(len(scores))]
    outputs = [*taught, *core.symbols, *core.symbols, *told, *ahead]
    return Compiled(outputs, [*weights, *before, *core.symbols, *told, *scores], fast=True)


@lean_inline
def _respond(rule: Rule, memory: Memory, told: Exchange) -> None:
    rows, size = memory.rows, told.state.shape[1]
    now, lesson = rule.weights + size, rule.weights + 2 * size
    for run in range(len(rows)):
        event, cost, discount, rate = told.event[run], told.cost[run] * rule.unit, rule.discount, rule.rate
        if event == NOTHING:
            rate = 0.0
        elif event == STARTED:  # The row's state before is still the last trial's final one.
            cost, discount, rate = memory.ending[run], 0.0, rate if memory.ending[run] >= 0 else 0.0
        elif event in (ARRIVED, FAILED):
            cost, discount = cost if event == ARRIVED else 1.0, 0.0
        if event != NOTHING:
            memory.ending[run] = 0.0 if event == ARRIVED else 1.0 if event == FAILED else -1.0
            if event != STARTED and memory.noted[0] < len(memory.seen):
                _note(memory, told, run, rows[run, rule.weights : now])
            for i in range(size):
                x = told.state[run, i]
                rows[run, now + i] = x if abs(x) < 1e100 else 0.0  # A state that is not finite would spoil the weights.
        rows[run, lesson], rows[run, lesson + 1] = cost if abs(cost) < 1e100 else 1.0, discount
        rows[run, lesson + 2] = rate if told.learning[run] else 0.0
    if rule.address:
        call(rule.address, rows, rows, len(rows))
    for run in range(len(rows)):
        for i in range(0 if rule.address else size):
            rows[run, rule.weights + i] = rows[run, now + i]
        if told.event[run] in (STARTED, MOVED):
            exploration = rule.exploration if told.learning[run] else 0.0
            told.action[run] = chance.choose(rows[:, lesson + 3 :], told.mask, exploration, memory.stream, run)


@lean_inline
def _note(memory: Memory, told: Exchange, run: int, before: np.ndarray) -> None:
    row, size = memory.seen[memory.noted[0]], len(before)
    for i in range(size):
        row[i], row[size + i] = before[i], told.state[run, i]
    row[-3], row[-2], row[-1] = told.cost[run], told.action[run], told.event[run]
    memory.noted[0] += 1


@lean_kernel
def _go(
    course: Course, progress: Progress, beliefs: Beliefs, batch: Batch, told: Exchange,
    rule: Rule, memory: Memory, until: int, ticks: int,
) -> bool:  # fmt: skip
    for _ in range(ticks):
        if not driver.drive(course, progress, beliefs, batch, told, until):
            return True
        _respond(rule, memory, told)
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
            stream=chance.streams(world.seed, chance.LEARNER, range(count)),
            ending=np.full(count, -1.0),
            seen=np.zeros((notes, 2 * size + 3)),
            noted=np.zeros(1, np.int64),
        )

    @property
    def weights(self) -> np.ndarray:
        return self.memory.rows[:, : self.rule.weights].copy()

    def advance(self, steps: int) -> bool:
        """Take about this many steps in each run. True once all their trials are over."""
        runs, course = self.runs, self.world.course
        return _go(
            course, runs.progress, runs.beliefs, runs.batch, runs.told, self.rule, self.memory, self.trials, steps
        )

    def record(self) -> Trials:
        """The trials so far. Raises OutsideRegion if the shield has stopped a run."""
        progress, shield = self.runs.progress, self.world.shield
        for run in np.flatnonzero(progress.phase == driver.REFUSED):
            if event := incident(progress.incident[run]):
                raise Violation(in_words(shield, event), event)
            shield.require_fallback(self.runs.told.state[run], int(progress.memory[run, STATUS]))
        return Trials(np.where(progress.outcomes > 0, progress.costs, np.nan), progress.steps, progress.outcomes)

    def finish(self) -> None:
        while not self.advance(10_000):  # In slices, so that Ctrl-C is heard.
            pass
