"""Sequences of actions that reach the certified set in a simulation with no disturbance: a beam search."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate import Ranks
from safeagent.check.realtime.follow import HELD
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.recovery import CertifiedSet, gap_of
from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, ONE, ZERO, Expr
from safeagent.numeric.compile import call
from safeagent.shield.exact_values import middle_of
from safeagent.shield.recovery.state import Link, copy, link_graphs
from safeagent.shield.recovery.stored import NO_CELLS, RankedCells, cell_of, ranked_cells

Array = np.ndarray

WIDTH = 12  # Of the beam.
NO_ACTION = -2  # As the first: the search chooses that too. As the only one: it chooses among all.
_DEEP = 0.8  # Of the ball's squared radius, within which a simulated state counts as certified.
_STAY = 3  # The search ends once its best state has been certified for so many actions.
_IN_GOAL = -(2.0**1000)  # The score there.
_LOOKAHEAD, _WARY = 3, 1  # A state that would be unsafe after so many samples at its rate scores this share more.
_ALIKE = 1e-3  # Two states whose scores differ by less than this share of them take one place in the beam.

# A node is these, and then the states and the inputs.
_ADMISSIBLE, _INSIDE, _SCORE, _ROW = range(4)


class Search(NamedTuple):
    laws: Array  # By action, a function on a node that sets its inputs. With one action there is no search, and none.
    move: int  # That for one step of a flow,
    settle: int  # and for the end of a sample.
    substeps: int
    samples: int
    cells: RankedCells
    nodes: Array  # (2, WIDTH, node): the beam, and the next.
    trial: Array  # A node.
    parents: Array  # (depth, WIDTH), as are the actions that led there.
    actions: Array
    found: Array  # The best sequence.


@inline
def _apply(function: int, trial: Array) -> bool:
    call(function, trial)
    return trial[_ADMISSIBLE] > 0


@inline
def _look_up(s: Search, node: Array) -> None:
    """A state in a certified cell scores below zero: by its rank first, and then by its distance."""
    rank, distance = s.cells.ranks[cell_of(s.cells, node[_ROW:])], node[_SCORE]
    if rank < 0:
        node[_INSIDE] = 0.0
    else:
        node[_SCORE] = -1 / (1 + rank + distance / (1 + distance))


@subroutine
def _act(s: Search, trial: Array, action: int) -> bool:
    """Take `trial` through an action. False if that is not admissible."""
    for _ in range(1 if action == HELD else s.samples):
        if action != HELD and not _apply(s.laws[action], trial):
            return False
        for _ in range(s.substeps):
            if not _apply(s.move, trial):
                return False
        if not _apply(s.settle, trial):
            return False
        if trial[_SCORE] == _IN_GOAL:
            return True
    if len(s.cells.axes):
        _look_up(s, trial)
    return trial[_SCORE] < INF


@inline
def _insert(s: Search, depth: int, count: int, parent: int, action: int) -> int:
    """Put `trial` in its place in the next beam, which is sorted and holds `count` nodes. Returns the new count."""
    nodes, score, place = s.nodes[(depth + 1) % 2], s.trial[_SCORE], 0
    while place < count and nodes[place, _SCORE] <= score:
        place += 1
    if place == WIDTH or (place and score - nodes[place - 1, _SCORE] < _ALIKE * abs(score)):
        return count
    for k in range(min(count, WIDTH - 1), place, -1):
        copy(nodes[k], nodes[k - 1])
        s.parents[depth, k], s.actions[depth, k] = s.parents[depth, k - 1], s.actions[depth, k - 1]
    copy(nodes[place], s.trial)
    s.parents[depth, place], s.actions[depth, place] = parent, action
    return min(count + 1, WIDTH)


@subroutine
def search(s: Search, row: Array, inputs: Array, first: int, only: int) -> tuple[int, int]:
    """What follows `first`. Returns the length of `found`, and when it was first certified: -1 for never."""
    copy(s.trial[_ROW:], row)
    copy(s.trial[_ROW + len(row) :], inputs)
    if first != NO_ACTION and not _act(s, s.trial, first):
        return 0, -1
    copy(s.nodes[0, 0], s.trial)
    count, length, stayed, entered = 1, 0, 0, 0 if first != NO_ACTION and s.trial[_INSIDE] > 0 else -1
    for depth in range(len(s.found)):
        grown = 0
        for parent in range(count):
            for action in range(max(only, 0), len(s.laws) if only == NO_ACTION else only + 1):
                copy(s.trial, s.nodes[depth % 2, parent])
                if _act(s, s.trial, action):
                    grown = _insert(s, depth, grown, parent, action)
        count = grown
        if not count:
            break
        best = s.nodes[(depth + 1) % 2, 0]
        length, stayed = depth + 1, stayed + 1 if best[_INSIDE] > 0 else 0
        entered = length if stayed and entered < 0 else entered
        if stayed == _STAY or best[_SCORE] == _IN_GOAL:
            break
    place = 0
    for depth in range(length - 1, -1, -1):
        s.found[depth], place = s.actions[depth, place], s.parents[depth, place]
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


def _score(core: Core, target: CertifiedSet) -> tuple[Expr, Expr]:
    """Whether a state counts as certified, and what is lower the nearer it is to that."""
    task = core.tasks[0]
    if target.ball:
        squares = g.total((1, part**2) for part in target.ball)
        return g.le(squares, g.const(_DEEP)), squares
    if target.guide is not None:
        return target.condition, target.guide
    if target.table is not None:
        return target.condition, _distance_to(core, target.table)
    return target.condition, target.value if task.goal is not None else task.lyapunov or gap_of(target.condition)


def _simulation(core: Core, target: CertifiedSet, substeps: int, link: Link) -> list[int]:
    """`move`, `settle` and the `laws`."""
    task, states, inputs = core.tasks[0], list(core.symbols), [u.symbol for u in core.inputs]
    calm = {w.symbol: middle_of(w) for w in (*core.disturbances, *core.noises)}
    node = [*(g.var(f"node {k}") for k in range(_ROW)), *states, *inputs]  # No user's name has a space.

    def function(*outputs: Expr) -> int:
        return link_graphs(link, node, dict(enumerate(g.substitute(outputs, calm))))

    goal, (inside, score) = task.goal or FALSE, _score(core, target)
    ends, avoids = (goal, g.TRUE) if core.promise.ends_at_goal else (FALSE, g.negate(goal))
    admissible = g.all_of(task.safe, g.any_of(ends, core.in_range), avoids)
    after = core.at(core.at(core.dynamics if core.time == "step" else states, core.reset), core.settle)
    rates = [y - x if core.time == "step" else core.period * y for x, y in zip(states, core.dynamics, strict=True)]
    (clear,) = core.at([x + _LOOKAHEAD * rate for x, rate in zip(states, rates, strict=True)], [task.safe])
    lowest = g.ite(ends, g.const(_IN_GOAL), g.ite(g.any_of(clear, inside), score, score + _WARY * g.call("abs", score)))
    moved = states if core.time == "step" else _runge_kutta(core, substeps)
    return [
        function(*core.at(moved, core.seen([task.safe])), ZERO, ZERO, *moved),
        function(*core.at(after, [admissible, g.any_of(ends, inside), lowest]), *after),
        *(function(g.all_of(a.when, within_limits(core, a)), ZERO, ONE, *states, *a.law) for a in core.actions),
    ]


def new_search(core: Core, target: CertifiedSet, most: int, substeps: int, link: Link) -> Search:
    several = len(core.actions) > 1
    move, settle, *laws = _simulation(core, target, substeps, link) if several else (0, 0)
    table, depth = target.table if several else None, several * (most // core.samples)
    size = _ROW + len(core.states) + len(core.inputs)
    return Search(
        laws=np.array(laws, np.int64),
        move=move,
        settle=settle,
        substeps=substeps * (core.time != "step"),
        samples=core.samples,
        cells=NO_CELLS if table is None else ranked_cells(table.cells.tree, table.cells.rank),
        nodes=np.zeros((2, WIDTH, size)),
        trial=np.zeros(size),
        parents=np.zeros((depth, WIDTH), np.int64),
        actions=np.zeros((depth, WIDTH), np.int64),
        found=np.zeros(depth, np.int64),
    )
