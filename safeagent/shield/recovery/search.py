"""Sequences of actions that reach the certified set in a simulation with no disturbance: a beam search."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate import Ranks
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.recovery import CertifiedSet, gap_of
from safeagent.check.rules.recovery_tube import HELD
from safeagent.compiling.jit import lean_inline, lean_kernel, subroutine
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, ONE, ZERO, Expr
from safeagent.numeric.compile import Compiled, call
from safeagent.shield.exact_values import middle_of
from safeagent.shield.machine import entry_point

Array = np.ndarray

WIDTH = 12  # Of the beam.
NO_ACTION = -2  # As the first: the search chooses that too. As the only one: it chooses among all.
_DEEP = 0.8  # Of the ball's squared radius, within which a simulated state counts as certified.
_STAY = 3  # The search ends once its best state has been certified for so many actions.
_IN_GOAL = -(2.0**1000)  # The score there.
_LOOKAHEAD, _WARY = 3, 1  # A state that would be unsafe after so many samples at its rate scores this share more.
_ALIKE = 1e-3  # Two states whose scores differ by less than this share of them take one place in the beam.

# A node is the states and the inputs, and then:
_ADMISSIBLE, _INSIDE, _SCORE = -3, -2, -1


class Simulation(NamedTuple):
    """The addresses of functions from a node to a node."""

    laws: Array  # By action: it sets the inputs.
    move: int  # One step of a flow.
    settle: int  # The end of a sample.
    substeps: int
    samples: int
    axes: Array  # The tree of a table and the rank at each of its nodes, or empty.
    cuts: Array
    numbers: Array
    ranks: Array


class Beam(NamedTuple):
    nodes: Array  # (2, WIDTH, node): the beam, and the next.
    trial: Array  # (2, node)
    parents: Array  # (depth, WIDTH), as are the actions that led there.
    actions: Array
    found: Array  # The best sequence.


@lean_inline
def _copy(target: Array, source: Array) -> None:
    for k in range(len(target)):
        target[k] = source[k]


@lean_inline
def _apply(address: int, trial: Array) -> bool:
    call(address, trial[0], trial[1])
    _copy(trial[0], trial[1])
    return trial[0, _ADMISSIBLE] > 0


@lean_inline
def _look_up(s: Simulation, node: Array) -> None:
    """A state in a certified cell scores below zero: by its rank first, and then by its distance."""
    branch = np.int64(0)
    while s.axes[branch] >= 0:
        number = s.numbers[branch]
        branch = 2 * number + (2 if node[s.axes[branch]] > s.cuts[number] else 1)
    rank, distance = s.ranks[s.numbers[branch]], node[_SCORE]
    if rank < 0:
        node[_INSIDE] = 0.0
    else:
        node[_SCORE] = -1 / (1 + rank + distance / (1 + distance))


@subroutine
def _act(s: Simulation, trial: Array, action: int) -> bool:
    """Take trial[0] through an action. False if that is not admissible."""
    for _ in range(1 if action == HELD else s.samples):
        if action != HELD and not _apply(s.laws[action], trial):
            return False
        for _ in range(s.substeps):
            if not _apply(s.move, trial):
                return False
        if not _apply(s.settle, trial):
            return False
        if trial[0, _SCORE] == _IN_GOAL:
            return True
    if len(s.axes):
        _look_up(s, trial[0])
    return trial[0, _SCORE] < np.inf


@lean_inline
def _insert(beam: Beam, depth: int, count: int, parent: int, action: int) -> int:
    """Put trial[0] in its place in the next beam, which is sorted and holds `count` nodes. Returns the new count."""
    nodes, score, place = beam.nodes[(depth + 1) % 2], beam.trial[0, _SCORE], 0
    while place < count and nodes[place, _SCORE] <= score:
        place += 1
    if place == WIDTH or (place and score - nodes[place - 1, _SCORE] < _ALIKE * abs(score)):
        return count
    for k in range(min(count, WIDTH - 1), place, -1):
        _copy(nodes[k], nodes[k - 1])
        beam.parents[depth, k], beam.actions[depth, k] = beam.parents[depth, k - 1], beam.actions[depth, k - 1]
    _copy(nodes[place], beam.trial[0])
    beam.parents[depth, place], beam.actions[depth, place] = parent, action
    return min(count + 1, WIDTH)


@lean_kernel
def _search(s: Simulation, beam: Beam, first: int, only: int, most: int) -> tuple[int, int]:
    """From trial[0], after `first`. Returns the length of `found`, and when it was first certified: -1 for never."""
    if first != NO_ACTION and not _act(s, beam.trial, first):
        return 0, -1
    _copy(beam.nodes[0, 0], beam.trial[0])
    count, length, stayed, entered = 1, 0, 0, 0 if first != NO_ACTION and beam.trial[0, _INSIDE] > 0 else -1
    for depth in range(most):
        grown = 0
        for parent in range(count):
            for action in range(max(only, 0), len(s.laws) if only == NO_ACTION else only + 1):
                _copy(beam.trial[0], beam.nodes[depth % 2, parent])
                if _act(s, beam.trial, action):
                    grown = _insert(beam, depth, grown, parent, action)
        if not (count := grown):
            break
        best = beam.nodes[(depth + 1) % 2, 0]
        length, stayed = depth + 1, stayed + 1 if best[_INSIDE] > 0 else 0
        entered = length if stayed and entered < 0 else entered
        if stayed == _STAY or best[_SCORE] == _IN_GOAL:
            break
    place = 0
    for depth in range(length - 1, -1, -1):
        beam.found[depth], place = beam.actions[depth, place], beam.parents[depth, place]
    return length, entered


def _distance_to(core: Core, table: Ranks) -> Expr:
    """The squared distance from the mean of the certified cells, in units of their spread along each state."""
    low, high = (corner[table.cells.rank >= 0] for corner in table.cells.tree.leaves())
    with np.errstate(all="ignore"):
        middles = np.nan_to_num(low / 2 + high / 2, posinf=0, neginf=0)
        spreads = middles.std(axis=0) + np.nan_to_num(high - low, posinf=1).mean(axis=0)
    columns = zip(core.symbols, middles.mean(axis=0).tolist(), spreads.tolist(), strict=True)
    return g.total((1, ((x - g.const(mean)) * g.const(1 / spread)) ** 2) for x, mean, spread in columns if spread > 0)


def _runge_kutta(core: Core, substeps: int) -> list[Expr]:
    h, rates = core.period / substeps, [list(core.dynamics)]
    for share in (h / 2, h / 2, h):
        rates.append(core.at([x + share * k for x, k in zip(core.symbols, rates[-1], strict=True)], core.dynamics))
    return [x + h / 6 * (a + 2 * b + 2 * c + d) for x, a, b, c, d in zip(core.symbols, *rates, strict=True)]


class Search:
    """It has its own room to work in, so each thread needs one."""

    def __init__(self, core: Core, target: CertifiedSet, most: int, substeps: int) -> None:
        task, states, inputs = core.tasks[0], list(core.symbols), [u.symbol for u in core.inputs]
        calm = {w.symbol: middle_of(w) for w in (*core.disturbances, *core.noises)}

        def function(*outputs: Expr) -> Compiled:
            return Compiled(g.substitute(outputs, calm), [*states, *inputs], fast=True)

        goal, inside, score = task.goal or FALSE, target.condition, target.value
        ends, avoids = (goal, g.TRUE) if core.promise.ends_at_goal else (FALSE, g.negate(goal))
        if target.ball:
            score = g.total((1, part**2) for part in target.ball)
            inside = g.le(score, g.const(_DEEP))
        elif target.table is not None:
            score = _distance_to(core, target.table)
        elif task.goal is None:
            score = task.lyapunov or gap_of(inside)
        admissible = g.all_of(task.safe, g.any_of(ends, core.in_range), avoids)
        after = core.at(core.at(core.dynamics if core.time == "step" else states, core.reset), core.settle)
        rates = [y - x if core.time == "step" else core.period * y for x, y in zip(states, core.dynamics, strict=True)]
        (clear,) = core.at([x + _LOOKAHEAD * rate for x, rate in zip(states, rates, strict=True)], [task.safe])
        lowest = g.ite(
            ends, g.const(_IN_GOAL), g.ite(g.any_of(clear, inside), score, score + _WARY * g.call("abs", score))
        )
        flows = core.time != "step"
        moved = _runge_kutta(core, substeps) if flows else states
        self._functions = [
            function(*moved, *inputs, *core.at(moved, core.seen([task.safe])), ZERO, ZERO),
            function(*after, *inputs, *core.at(after, [admissible, g.any_of(ends, inside), lowest])),
            *(function(*states, *a.law, g.all_of(a.when, within_limits(core, a)), ZERO, ONE) for a in core.actions),
        ]
        move, settle, *laws = (own.address for own in self._functions)
        tree = [np.zeros(0, kind) for kind in (np.int64, float, np.int64, np.int64)]
        if (table := target.table) is not None:
            parts = (table.cells.tree.axes, table.cells.tree.thresholds, table.cells.tree.ranks, table.cells.rank)
            tree = [np.array(part, empty.dtype) for part, empty in zip(parts, tree, strict=True)]
        self._simulation = Simulation(np.array(laws, np.int64), move, settle, substeps * flows, core.samples, *tree)
        self._depth, size = most // core.samples, len(states) + len(inputs) + 3
        parents, actions = np.zeros((2, self._depth, WIDTH), np.int64)
        found = np.zeros(self._depth, np.int64)
        self._beam = Beam(np.zeros((2, WIDTH, size)), np.zeros((2, size)), parents, actions, found)
        self._search = entry_point(_search, self._simulation, self._beam, 0, 0, 0)

    def run(self, row: Array, first: int, inputs: Array | None, only: int = NO_ACTION) -> tuple[Array, int] | None:
        """The actions that follow `first`, and after how many the simulation was certified. None if it never was."""
        trial = self._beam.trial[0]
        trial[: len(row)] = row
        if inputs is not None:
            trial[len(row) : _ADMISSIBLE] = inputs
        length, entered = self._search(self._simulation, self._beam, first, only, self._depth)
        return None if entered < 0 else (self._beam.found[:length].copy(), entered)
