"""Show that the task is lost from some start, whatever the agent does.

What is uncertain is fixed at one value. Then either every sequence of actions from the start soon fails, or the start's
cell loses even when the agent picks the next cell of each image as well as the action. Then every true path loses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import compress

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import program
from safeagent.check.steps import table
from safeagent.check.steps.covers import flow_pieces, joined
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import Enclosure
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import PROMISES, Core, Variable
from safeagent.numeric import sampling
from safeagent.numeric.cellgraph import Graph
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.images import StepImage, one_step
from safeagent.prove.outcomes import Refutation
from safeagent.prove.pointwise import exact_point
from safeagent.prove.synthesis.games import Game
from safeagent.prove.synthesis.partition import Partition, mapped
from safeagent.prove.synthesis.refinement import Round
from safeagent.prove.synthesis.table_image import FOR_SOME_STATE, Ends, Flags, TableImage


class _CornerImage(TableImage):
    """Follows only some corners of each cell. If those are not lost, there is no use in the slow proof."""

    def __init__(self, core: Core, disturbances: tuple[Variable, ...], substeps: int) -> None:
        super().__init__(core, disturbances, substeps)
        self._corners = np.unique(np.random.default_rng(0).integers(0, 2, (16, len(core.states))), axis=0)
        self.cost *= len(self._corners)

    def _by_flow(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, flags: Flags) -> Iterator[Ends]:
        alive, escapes = np.zeros_like(wanted), np.zeros_like(wanted)
        for corner in self._corners:
            points = np.where(corner, high, low)
            yield from super()._by_flow(points, points, wanted, flags)
            alive, escapes = alive | flags.keeps & wanted, escapes | flags.keeps & flags.escapes
        flags.doomed[:], flags.escapes[:] = ~alive, escapes


class _CheckedStep(StepImage):
    def __init__(self, groups: Sequence[Sequence[g.Expr]], inputs: Sequence[g.Expr]) -> None:
        super().__init__(groups, inputs)
        self._checked = Enclosure([root for group in groups for root in group], inputs)

    def __call__(self, low: np.ndarray, high: np.ndarray, disturbances: np.ndarray) -> tuple[np.ndarray, ...]:
        found = np.array(self._checked.on(*joined(low, high, disturbances)), float)
        least, most = np.moveaxis(found.reshape(self._groups, self._roots // self._groups, 2, len(low)), 2, 0)
        return least, most, np.zeros_like(low)


class _CheckedImage(TableImage):
    """The prover's arithmetic only suggests that a start is lost. The checker's shows it."""

    step_image = _CheckedStep

    @cached_property
    def _checked(self) -> list[ValidatedFlow]:
        core = self.core
        plans = (program(core, table.motion(core), action, self.disturbances, derivative) for action in core.actions)
        return [ValidatedFlow(plan, self.substeps, refute=True) for plan in plans]

    def _by_flow(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, flags: Flags) -> Iterator[Ends]:
        for a, flow in enumerate(self._checked):
            paths = flow.follow(low, high, flow_pieces(self.disturbances, ())[0])
            flags.doomed[:, a], flags.escapes[:, a] = ~wanted[:, a], wanted[:, a] & paths.undecided
            ends, left = paths.ends, (wanted[:, a] & ~paths.undecided)[paths.ends.source]
            yield Ends(ends.low[left], ends.high[left], ends.source[left] * wanted.shape[1] + a)


def _starts_in(core: Core, cells: Partition, among: np.ndarray) -> Iterator[tuple[int, dict[g.Expr, Fraction]]]:
    """Some of these cells, each with an exact start in it that needs an action."""
    need, found = o.in_need(core, table.motion(core), None), np.flatnonzero(among & cells.flags.start)
    for cell in np.random.default_rng(0).permutation(found)[:32]:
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
                yield int(cell), point
                break


def _explored(image: TableImage, cells: Partition, new: np.ndarray, effort: Effort) -> Game | None:
    """The game on the cells that the cells `new` may lead to, with new images. None if it is too large to hold."""

    def graph(ends: Ends) -> Graph | None:
        return replace(cells, ends=ends.take(np.argsort(ends.rows))).graph(effort.memory // 24)

    flags = Flags(*(np.full_like(column, name in FOR_SOME_STATE) for name, column in cells.flags._asdict().items()))
    seen, promise = np.zeros(len(cells), bool), image.core.promise
    parts: list[Ends] = []
    while len(new):
        found, ends = mapped(image, cells.low[new], cells.high[new], new, effort)
        for column, rows in zip(flags, found, strict=True):
            column[new] = rows
        seen[new], parts = True, [*parts, ends]
        if seen.all() or (promise.ends_at_goal and found.escapes.any()):  # The rest cannot then show it lost.
            break
        if (step := graph(ends)) is None:
            return None
        new = np.unique(step.targets[~seen[step.targets]])
    return (whole := graph(Ends.joined(parts))) and Game(promise, flags, whole, np.empty(0, np.int64))


def _dead_ends(image: TableImage, starts: Sequence[dict[g.Expr, Fraction]], effort: Effort) -> np.ndarray:
    """From which of the starts every sequence of actions soon fails. In the prover's flow this is only a hint."""
    low, high = (
        sign * np.array([[exact.float_below(sign * x) for x in s.values()] for s in starts]) for sign in (1, -1)
    )
    lost, owner, hinted = np.ones(len(starts), bool), np.arange(len(starts)), type(image) is TableImage
    for _ in range(schedule.LONGEST_SEQUENCE):
        flags, ends = mapped(image, low, high, np.arange(len(low)), effort)
        lost[owner[(_pessimistic(flags, image.core) if hinted else flags).escapes.any(1)]] = False
        owner = owner[ends.rows // len(image.core.actions)]
        lost &= np.bincount(owner, minlength=len(lost)) <= schedule.MOST_SEQUENCES
        low, high, owner = (column[lost[owner]] for column in (ends.low, ends.high, owner))
        if not len(owner):
            break
    lost[owner] = False
    return lost


def _pessimistic(flags: Flags, core: Core) -> Flags:
    """The prover's flow drops a box once part of it fails. For a hint, count all of it as failing."""
    return flags if one_step(core) else flags._replace(doomed=~flags.keeps, escapes=flags.escapes & flags.keeps)


def _suspects(game: Game, core: Core) -> np.ndarray:
    """The cells that seem to be lost."""
    return Game(game.promise, _pessimistic(game.flags, core), game.graph, np.empty(0, np.int64)).hopeless


def _lost_soon(now: Round, image: TableImage, effort: Effort) -> dict[g.Expr, Fraction] | None:
    core = image.core
    if not (starts := [start for _, start in _starts_in(core, now.cells, now.rank < 0)]):
        return None
    starts = list(compress(starts, _dead_ends(image, starts, effort)))
    if starts:
        starts = list(
            compress(starts, _dead_ends(_CheckedImage(core, image.disturbances, image.substeps), starts, effort))
        )
    return next(iter(starts), None)


def _lost_on_cells(now: Round, image: TableImage, effort: Effort) -> dict[g.Expr, Fraction] | None:
    core, cells = image.core, now.cells
    if not image.disturbances and not (_suspects(now.game, core) & cells.flags.start).any():
        return None
    game = _explored(image, cells, np.arange(len(cells)), effort)
    if game is None or (found := next(_starts_in(core, cells, _suspects(game, core)), None)) is None:
        return None
    for kind in (_CheckedImage,) if one_step(core) else (_CornerImage, _CheckedImage):
        game = _explored(kind(core, image.disturbances, image.substeps), cells, np.array(found[:1]), effort)
        if game is None or not game.hopeless[found[0]]:
            return None
    return found[1]


def _fixed(disturbances: tuple[Variable, ...]) -> Iterator[tuple[dict[g.Expr, Fraction], tuple[Variable, ...]]]:
    """Some extreme values of what is uncertain, and the ranges that hold only those."""
    for values in np.unique(sampling.corners(disturbances, 4), axis=0):
        chosen = exact_point(disturbances, values)
        if exact.holds(g.all_of(*(w.contains() for w in disturbances)), chosen):
            points = (g.const(chosen[w.symbol]) for w in disturbances)
            yield chosen, tuple(replace(w, low=x, high=x) for w, x in zip(disturbances, points, strict=True))


def _reason(core: Core, uncertain: bool) -> str:
    """Unless the promise ends at the goal, a level of the task's own function is part of what is asked."""
    task, promise = core.tasks[0], core.promise
    own_level = core.tasks[-1].level is not None and core.tasks[-1].goal is None
    goal = "the part of the goal below the stated level" if own_level else "the goal"
    if promise.returns_to_goal:
        aim = f"keeps returning to {goal} safely"
    elif promise.has_goal:
        aim = f"reaches {goal} safely" + " and stays in it" * promise.keeps_goal
    else:
        aim = "stays safe and below the level for ever" if own_level else "stays safe for ever"
    under = " with these uncertain values" * uncertain
    so = "Another function or level may do." if own_level else "No Lyapunov function exists."
    hint = " With no `start`, every safe state is one. Name a start to get the largest region around it."
    return f"From this start, no sequence of the actions {aim}{under}. {so}" + hint * (task.starts is None)


def refute(now: Round, image: TableImage, effort: Effort) -> None:
    """Raise a Refutation if these cells show that a start is lost."""
    core = image.core
    if core.by_chance:
        return
    if core.tasks[0].goal is not None and (core.samples > 1 or core.time == "continuous"):
        # An action may stop on entering the goal, where a table goes on.
        core = replace(core, promise=PROMISES["reaches"])
    # Noise can take any values for a while, but it does not keep them for ever. So it can only refute safety.
    for lost in (_lost_soon,) if core.noises and core.promise.has_goal else (_lost_soon, _lost_on_cells):
        for chosen, fixed in _fixed(image.disturbances):
            if start := lost(now, TableImage(core, fixed, image.substeps), effort):
                raise Refutation("start", start | chosen, _reason(core, bool(chosen)))
