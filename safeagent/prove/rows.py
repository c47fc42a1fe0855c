"""The rows of a proof by descent: whether each action keeps from a cell, and how far it lowers L."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import near_seams, program, within_limits
from safeagent.check.steps import cells, covers
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import derivative
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.tape import cost
from safeagent.prove.images import FlowImage, StepImage, one_step, room


def lawful(core: Core, action: Action) -> g.Expr:
    """The law and the dynamics under it are defined, and the inputs are within their limits."""
    return g.all_of(within_limits(core, action), *core.closed(action, [core.defined]))


def unread(core: Core) -> np.ndarray:
    """For each state, whether it is a parameter on which nothing that is proved depends. No cell is cut along it."""
    parameters = np.array([state.parameter for state in core.states])
    if not parameters.any():
        return parameters
    ranges = set(g.conjuncts(core.in_range))
    roots = [
        y for state, *ys in zip(core.states, core.dynamics, core.reset, strict=True) if not state.parameter for y in ys
    ]
    roots += [part for action in core.actions for part in (*action.law, action.when, action.defined)]
    for task in core.tasks:
        conditions = g.all_of(core.defined, core.reset_defined, task.safe, task.defined, task.goal or g.TRUE)
        roots += [task.lyapunov or g.ZERO, *(part for part in g.conjuncts(conditions) if part not in ranges)]
    read = set(g.variables(*roots))
    return parameters & [state.symbol not in read for state in core.states]


def dimension(core: Core) -> int:
    """The number of states along which cells may have to be cut."""
    return int((~unread(core)).sum())


@dataclass(frozen=True, eq=False)
class Setting:
    """A task, and every choice that its rows depend on."""

    core: Core
    task: Task
    disturbances: tuple[Variable, ...]
    level: Fraction | None
    delta: Fraction | None = None
    axes: np.ndarray | None = None
    shards: int = 1
    substeps: int = 1
    parts: tuple[int, ...] = ()
    ruled: tuple[int, ...] = ()
    shear: bool = False

    @property
    def one_step(self) -> bool:
        return one_step(self.core)

    @cached_property
    def frame(self) -> cells.Frame:
        return cells.frame(self.core, self.task, self.level, self.axes)


class Rows(NamedTuple):
    """By box, or by (box, action). The fields from `doomed` on are hints."""

    needed: np.ndarray
    offered: np.ndarray  # Surely.
    withheld: np.ndarray  # Surely not offered.
    keeps: np.ndarray
    enough: np.ndarray  # It descends by the setting's delta, even if `least` does not show it.
    least: np.ndarray
    most: np.ndarray
    doomed: np.ndarray  # It does not keep.
    best: np.ndarray  # It lowers L by no more than this.
    value: np.ndarray  # The least L.
    blame: np.ndarray  # (box, axis)
    work: np.ndarray

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        return parts[0] if len(parts) == 1 else Rows(*map(np.concatenate, zip(*parts, strict=True)))

    @staticmethod
    def shared(shards: Sequence["Rows"]) -> "Rows":
        """What holds on all shards of each box that need an action."""
        if len(shards) == 1:
            return shards[0]
        each: Any = Rows(*map(np.array, zip(*shards, strict=True)))
        needed, where = each.needed.any(0), each.needed[..., None]
        return Rows(
            needed, each.offered.all(0, where=where), each.withheld.all(0, where=where),
            each.keeps.all(0, where=where) & needed[:, None], each.enough.all(0, where=where),
            each.least.min(0, where=where, initial=np.inf), each.most.max(0, where=where, initial=-np.inf),
            each.doomed.any(0, where=where), each.best.min(0, where=where, initial=np.inf),
            each.value.min(0), each.blame.sum(0), each.work.sum(0),
        )  # fmt: skip


class DescentImage:
    """Finds the rows of cells. `cost` is the work for one cell, and `actions` the order in which they are tried."""

    def __init__(self, setting: Setting) -> None:
        core, task, view = setting.core, setting.task, setting.frame
        self.setting, self.actions = setting, [a for a in range(len(core.actions)) if a not in setting.ruled]
        inputs = [v.symbol for v in (*view.variables, *setting.disturbances)]
        whens = g.substitute(near_seams(core, [action.when for action in core.actions]), view.back)
        self._region = record([view.need, view.lyapunov, *whens], inputs)
        self._whole = covers.pieces_of(setting.disturbances, ())[0]
        self.cost = float(cost(self._region))
        if setting.one_step:
            roots = cells.step_roots(core, task, view, setting.axes, setting.level, setting.delta)
            fine = [g.all_of(whens[a], roots[4 * a + 1]) for a in range(len(whens))]
            focus = g.any_of(g.negate(view.need), (g.all_of if task.require == "all" else g.any_of)(*fine))
            groups = [roots[4 * a : 4 * a + 4] for a in self.actions]
            self._step = StepImage(groups, inputs, focus, view.constraints)
            self._pieces = covers.pieces_of(setting.disturbances, setting.parts)
            self.cost += self._step.cost * len(self._pieces)
        else:
            plans = [program(core, task, core.actions[a], setting.disturbances) for a in self.actions]
            plans = [cells.flow_of(core, plan, view, setting.axes, setting.shear, derivative) for plan in plans]
            self._flows = FlowImage(dict(zip(self.actions, plans, strict=True)), setting.substeps)
            level = o.level_of(task, setting.level)
            self._level = np.inf if level is None else exact.bounds(level)[0]
            L = view.lyapunov if setting.axes is None else task.lyapunov or g.ZERO
            self._level = np.inf if cells.never_above(core, L, self._level) else self._level
            self._pieces = covers.flow_pieces(setting.disturbances, setting.parts)
            self.cost += self._flows.cost * len(self._pieces)

    @np.errstate(all="ignore")
    def __call__(
        self,
        low: np.ndarray,
        high: np.ndarray,
        values: np.ndarray | None = None,
        wanted: np.ndarray | None = None,
        enough: float | None = None,
    ) -> Rows:
        """The rows of these boxes, under all disturbances or under the given `values` of them.

        A flow is run only for the (box, action) pairs that are `wanted`, in the order of `self.actions`, and with
        `enough` only until one of them fails to lower L by that much.
        """
        setting, count = self.setting, len(low)
        region = enclose(self._region, *covers.joined(low, high, self._whole))
        shape, needed = (count, len(setting.core.actions)), region.high[0] > 0
        rows = Rows(
            needed, region.low[2:].T > 0, region.high[2:].T == 0, np.ones(shape, bool), np.ones(shape, bool),
            np.full(shape, np.inf), np.full(shape, -np.inf), np.zeros(shape, bool), np.full(shape, np.inf),
            region.low[1], np.zeros(low.shape), np.zeros(count),
        )  # fmt: skip
        pieces = self._pieces
        if values is not None:
            order = sorted(
                range(len(values)), key=lambda k: not setting.one_step and not setting.disturbances[k].constant
            )
            pieces = [np.column_stack([values[order], values[order]])]
        for rest in pieces if self.actions else ():
            if setting.one_step:
                self._by_enclosure(rows, np.flatnonzero(needed), low, high, rest)
            else:
                run = needed[:, None] & ~rows.withheld & (True if wanted is None else wanted)
                self._by_flow(rows, run, low, high, rest, region.high[1], enough)
        ruled = list(setting.ruled)
        rows.least[:, ruled], rows.most[:, ruled] = -np.inf, np.inf
        rows.keeps[~needed] = False
        return rows

    def of_cells(
        self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray | None = None, enough: float | None = None
    ) -> Rows:
        """The rows of these boxes with their margins, which is what a shield needs."""
        view = self.setting.frame
        shards = covers.shards_of(
            view.slack, self.setting.shards, *covers.with_margin(view.variables, view.slack, low, high)
        )
        return Rows.shared([self(*shard, wanted=wanted, enough=enough) for shard in shards])

    @cached_property
    def _gains(self) -> np.ndarray:
        """How far a change in each state moves the end of an action, measured by the ranges. This guides the cuts."""
        core, view = self.setting.core, self.setting.frame
        if self.setting.axes is not None:  # The ranges of such axes are far wider than the region.
            points = sampling.sample(core.states, o.in_need(core, self.setting.task, self.setting.level), 64)
            return 1 / np.ptp(points @ self.setting.axes.T, axis=0) if len(points) > 1 else np.ones(len(core.states))
        widths = np.array([s.box[1] - s.box[0] for s in core.states])
        scale = np.where(np.isfinite(widths) & (widths > 0), widths, 1.0)
        still = np.array(
            [f is (x if core.time == "step" else g.ZERO) for x, f in zip(core.symbols, core.dynamics, strict=True)]
        )
        if not still.any():
            return 1 / scale
        # A state that never moves, such as a parameter, matters only through the others.
        points, n = sampling.sample(core.states, view.need, 16), len(scale)
        moved = (points[:, None] + 1e-6 * np.vstack([np.zeros(n), np.diag(scale)])).reshape(-1, n)
        flow, rest = self._flows.flows[min(self.actions)], self._pieces[0].mean(1, keepdims=True).repeat(2, 1)
        ends = flow.push(moved, moved, rest).end_low.reshape(-1, n + 1, n)
        effects = (abs(ends[:, 1:] - ends[:, :1]) / scale / 1e-6)[..., ~still].max(2, initial=0)
        effects = effects[np.isfinite(effects).all(1)]
        gains = np.where(still, np.clip(2 * np.median(effects, 0), 1 / 128, 1) if len(effects) else 1, 1)
        return gains * ~unread(core) / scale

    def _by_enclosure(
        self, rows: Rows, chosen: np.ndarray, low: np.ndarray, high: np.ndarray, rest: np.ndarray
    ) -> None:
        least, most, blame = self._step(low[chosen], high[chosen], rest)
        for a, (keeps, descends, enters, change_low), highs in zip(self.actions, least, most, strict=True):
            rows.keeps[chosen, a] &= keeps > 0
            rows.doomed[chosen, a] |= highs[0] == 0
            rows.enough[chosen, a] &= descends > 0
            if self.setting.task.goal is not None:
                rows.least[chosen, a] = np.minimum(rows.least[chosen, a], np.where(enters > 0, np.inf, -highs[3]))
                rows.most[chosen, a] = np.maximum(rows.most[chosen, a], -change_low)
                rows.best[chosen, a] = np.minimum(rows.best[chosen, a], np.where(highs[2] > 0, np.inf, -change_low))
        rows.blame[chosen] += blame
        rows.work[chosen] += self._step.cost

    def _by_flow(
        self,
        rows: Rows,
        wanted: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        rest: np.ndarray,
        highest: np.ndarray,
        enough: float | None,
    ) -> None:
        c, followed = self._level, np.zeros_like(wanted)
        for a, chosen, found in self._flows(low, high, rest, wanted, self.actions):
            followed[chosen, a] = True
            spread, spare = room(found.change_low, found.change_high), room(found.after_low, found.after_high)
            after = found.after_high + np.minimum(spread, spare)
            change = np.fmin(
                found.change_high + spread, after + spare + 1e-13 * abs(after.clip(-1e300)) - rows.value[chosen]
            )
            below = (change <= 0) | (
                np.minimum(after, np.nextafter(highest[chosen] + change, np.inf)) <= c - 1e-14 * min(abs(c), 1e300)
            )
            rows.keeps[chosen, a] &= found.admissible & below
            rows.least[chosen, a] = np.minimum(rows.least[chosen, a], -change)
            rows.most[chosen, a] = np.maximum(
                rows.most[chosen, a], np.fmin(-found.deepest + spread + abs(found.deepest) / 16, np.inf)
            )
            ended = found.admissible & ~found.touched
            alike = found.whole | (low[chosen] == high[chosen]).all(1)
            rows.doomed[chosen, a] |= (found.doomed & alike & ~found.touched) | (ended & (found.after_low > c))
            rows.best[chosen, a] = np.minimum(rows.best[chosen, a], np.where(ended, -found.change_low, np.inf))
            rows.work[chosen] += found.work / len(chosen)
            rows.blame[chosen] = (high - low)[chosen] * self._gains
            if enough is not None:  # This box will be cut whatever the other actions do.
                wanted[chosen[~(rows.keeps[chosen, a] & (-change >= enough))]] = False
        rows.keeps[:, self.actions] &= followed[:, self.actions]
        rows.enough[:, self.actions] = False
