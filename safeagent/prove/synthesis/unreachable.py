"""Show that the task is lost from some start, whatever the agent does.

What is uncertain is fixed at one value. If the start's cell loses even when the agent picks the next cell of each
image as well as the action, then every true path from it loses.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.check import obligations as o
from safeagent.check import table
from safeagent.check.cells import flow_pieces, joined
from safeagent.check.derivative import derivative
from safeagent.check.flow import Run
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.program import program
from safeagent.prove import sampling
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation
from safeagent.prove.pointwise import exact_point
from safeagent.prove.synthesis.games import Game
from safeagent.prove.synthesis.images import FOR_SOME_STATE, Ends, Flags, Mapper, one_step
from safeagent.prove.synthesis.partition import Partition, mapped
from safeagent.prove.synthesis.refinement import Round

_LOST = {
    "reaches": "reaches the goal safely",
    "returns": "reaches the goal safely",
    "reaches_and_remains": "reaches the goal safely and stays in it",
    "remains": "stays safe for ever",
}


class _Confirmer(Mapper):
    """The compiled flow only hints that an action fails. The checker's flow shows it."""

    def _by_flow(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, flags: Flags) -> Iterator[Ends]:
        for a, action in enumerate(self.core.actions):
            plan = program(self.core, table.motion(self.core), action, self.disturbances, derivative)
            rest = np.vstack([np.zeros((len(plan.law.targets), 2)), *flow_pieces(self.disturbances, ())])
            run = Run(plan, self.substeps, *joined(low, high, rest), refute=True)
            flags.doomed[:, a], flags.escapes[:, a] = ~wanted[:, a], wanted[:, a] & run.broken
            left = run.pieces.take((wanted[:, a] & ~run.broken)[run.pieces.tags[0]])
            yield Ends(left.low[: plan.states].T, left.high[: plan.states].T, left.tags[0] * wanted.shape[1] + a)


def _start_in(core: Core, cells: Partition, among: np.ndarray) -> tuple[int, dict[g.Expr, Fraction]] | None:
    """One of these cells, and an exact start in it that needs an action."""
    need, found = o.in_need(core, table.motion(core), None), np.flatnonzero(among & cells.flags.start)
    for cell in found[np.argsort(-cells.sizes[found], kind="stable")[:32]]:
        low, high = cells.low[cell], cells.high[cell]
        for start in o.starts_of(core, core.tasks[0]):
            a, b = np.array([v.box for v in start.ranges]).T
            middle = np.clip(
                np.nan_to_num(np.maximum(low, a) / 2 + np.minimum(high, b) / 2, posinf=0, neginf=0), low, high
            )
            point = exact_point(start.ranges, middle)
            inside = all(
                x <= value <= y for x, value, y in zip(low.tolist(), point.values(), high.tolist(), strict=True)
            )
            if inside and exact.holds(g.all_of(need, start.condition, *(v.contains() for v in start.ranges)), point):
                return int(cell), point
    return None


def _game(mapper: Mapper, cells: Partition, among: np.ndarray, effort: Effort) -> Game | None:
    """The game with new images for the cells `among`. Nothing is known of the others."""
    new, ends = mapped(mapper, cells.low[among], cells.high[among], np.flatnonzero(among), effort)
    flags = Flags(*(np.full_like(column, name in FOR_SOME_STATE) for name, column in cells.flags._asdict().items()))
    for column, rows in zip(flags, new, strict=True):
        column[among] = rows
    graph = replace(cells, ends=ends.take(np.argsort(ends.rows))).graph(effort.memory // 24)
    return graph and Game(mapper.core.property or "", flags, graph, np.empty(0, np.int64))


def _reachable(game: Game, cell: int) -> np.ndarray:
    found, new, actions = np.zeros(len(game.degrees), bool), np.array([cell]), game.degrees.shape[1]
    while len(new):
        found[new] = True
        first, last = game.graph.forward[new * actions], game.graph.forward[(new + 1) * actions]
        edges = np.arange((last - first).sum()) + np.repeat(last - np.cumsum(last - first), last - first)
        new = np.unique(game.graph.targets[edges])
        new = new[~found[new]]
    return found


def refute(now: Round, mapper: Mapper, effort: Effort) -> float:
    """Raise a Refutation if these cells show that a start is lost. Otherwise, return the work that was done."""
    core, cells, work = mapper.core, now.cells, 0.0
    if core.noises:
        return work
    if core.tasks[0].goal is not None and (core.samples > 1 or core.time == "continuous"):
        core = replace(core, property="reaches")  # An action may stop on entering the goal, where a table goes on.
    varies = any(w.box[1] - w.box[0] > 1e-6 for w in mapper.disturbances)
    for values in sampling.corners(mapper.disturbances, 4)[0 if varies else -1 :]:
        if not varies and not (now.game.hopeless & cells.flags.start).any():
            break
        chosen = exact_point(mapper.disturbances, values)
        if not exact.holds(g.all_of(*(w.contains() for w in mapper.disturbances)), chosen):
            continue
        fixed = tuple(
            replace(w, low=g.const(chosen[w.symbol]), high=g.const(chosen[w.symbol])) for w in mapper.disturbances
        )
        game = _game(Mapper(core, fixed, mapper.substeps), cells, np.ones(len(cells), bool), effort)
        work += len(cells) * (mapper.cost + 500 * len(core.actions))
        if game is None or (found := _start_in(core, cells, game.hopeless)) is None:
            continue
        if not one_step(core):
            among = _reachable(game, found[0])
            game = _game(_Confirmer(core, fixed, mapper.substeps), cells, among, effort)
            work += 20 * among.sum() * mapper.cost
        if game is not None and game.hopeless[found[0]]:
            under = " with these uncertain values" * bool(chosen)
            reason = (
                f"From this start, no sequence of the actions {_LOST[game.kind]}{under}. No Lyapunov function exists."
            )
            if core.tasks[0].starts is None:
                reason += " With no `start`, every safe state is one. Name a start to get the largest region around it."
            raise Refutation(found[1] | chosen, reason)
    return work
