"""A table of plans. Only the starts are cut into cells, and a tube takes each cell to the goal by a plan of its own.

Where that would take too many cells, the starts are gathered first. Boxes are nested around their centre. The innermost
has the plans to the goal, and the cells of each shell have plans that end in the box inside it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import InvalidCertificate, Tree
from safeagent.certificate.plans import Plans
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.plans import along_plan, planned_loop, require_plannable
from safeagent.check.steps.table import around
from safeagent.check.tube.loop import Unsupported
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.prove import schedule
from safeagent.prove.effort import Effort, OutOfWork
from safeagent.prove.outcomes import Undecided
from safeagent.prove.synthesis.steering import Beam, Homing, Plant, guides, padded
from safeagent.prove.synthesis.table_image import margin

_MOST_ACTIONS = 127  # A plan names each in one signed byte.
_NO_PLAN = np.zeros(0, np.int8)


@dataclass(eq=False)
class Cell:
    """A node of the tree that is being grown."""

    low: np.ndarray
    high: np.ndarray
    axis: int = -1
    children: tuple[Cell, ...] = ()
    plan: np.ndarray = field(default_factory=_NO_PLAN.copy)
    rank: int = -1

    def cut(self, axis: int, at: float) -> tuple[Cell, ...]:
        first, second = (Cell(self.low.copy(), self.high.copy()) for _ in range(2))
        first.high[axis] = second.low[axis] = at
        self.axis, self.children = axis, (first, second)
        return self.children

    def carve(self, low: np.ndarray, high: np.ndarray) -> tuple[Cell, list[Cell]]:
        """Its part within a box, and the slabs around that."""
        inner, slabs = self, []
        for axis in range(len(low)):
            if inner.low[axis] < low[axis]:
                below, inner = inner.cut(axis, low[axis])
                slabs.append(below)
            if high[axis] < inner.high[axis]:
                inner, above = inner.cut(axis, high[axis])
                slabs.append(above)
        return inner, slabs

    def dice(self, widths: np.ndarray) -> Iterator[Cell]:
        """Equal parts, of about these widths or less."""
        counts = np.ceil((self.high - self.low) / widths - schedule.WIDER_THAN_ASKED)
        if counts[axis := int(counts.argmax())] <= 1:
            yield self
            return
        share = counts[axis] // 2 / counts[axis]
        for part in self.cut(axis, self.low[axis] + share * (self.high[axis] - self.low[axis])):
            yield from part.dice(widths)

    def nodes(self) -> list[Cell]:
        """Level by level."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes

    @property
    def highest(self) -> int:
        return max(node.rank for node in self.nodes())


class Shell(NamedTuple):
    inner: Cell  # The box inside it.
    radii: np.ndarray  # Of its cells.


def applies(core: Core) -> bool:
    try:
        require_plannable(core)
    except InvalidCertificate:
        return False
    real = not any(x.integer or x.delayed or x.box[0] == x.box[1] for x in core.states)
    return real and 1 < len(core.actions) <= _MOST_ACTIONS and bool(core.tasks[0].starts)


class PlanSearch:
    """Raises Undecided where it finds no way on, and OutOfWork."""

    def __init__(self, core: Core, effort: Effort) -> None:
        self.core, self.substeps, self.effort, self.slack = core, 1, effort, margin(core)
        self.root, setting = Cell(*np.array([x.box for x in core.states]).T.copy()), Setting(core, core.tasks[0])
        self._tube = Tube(planned_loop(core), schedule.GENERATORS_OF_A_PLAN * len(core.states))
        self._constants = np.reshape([w.box for w in setting.given[len(core.states) :]], (-1, 2)).T
        # Each start as its condition, and a box around every measurement of it.
        boxes = np.array([setting.box_around(start) for start in setting.starts])[..., : len(core.states)]
        self._starts = boxes + 2 * np.array([-self.slack, self.slack])
        self._conditions = [setting.condition_of(start) for start in setting.starts]
        self.low, self.high = self._starts[:, 0].min(0), self._starts[:, 1].max(0)
        if not np.isfinite(self.high - self.low).all():
            raise Undecided("A table of plans needs bounded starts.")
        self.plant = Plant(core, boxes[0].mean(0), effort)
        self._size_of_starts = float(((self.high - self.low) / 2 / self.plant.scale).max())
        self._beams, self._homing = [Beam(self.plant, guide) for guide in guides(self.plant)], Homing(self.plant)
        self._library: list[np.ndarray] = []  # Plans to the goal that have served a cell.

    @property
    def _work(self) -> float:
        """For the tube of one action."""
        stages = self._tube.loop.stages
        nodes = len(stages.jump.code.tape.nodes) + 3 * self.substeps * len(stages.field.code.tape.nodes)
        return self.core.samples * (schedule.WORK_OF_A_TUBE_STEP + schedule.WORK_OF_A_TUBE_NODE * nodes)

    def _has_start(self, cell: Cell) -> bool:
        low, high = cell.low - 2 * self.slack, cell.high + 2 * self.slack
        box = Zonotope.box(np.append(low, self._constants[0]), np.append(high, self._constants[1]))
        meets = ((self._starts[:, 0] <= cell.high) & (cell.low <= self._starts[:, 1])).all(1)
        return any(self._conditions[k].on(box).high[0] > 0 for k in np.flatnonzero(meets))

    def _leads(self, cell: Cell, plan: np.ndarray, target: Cell | None = None) -> bool:
        """Whether the tube from the cell, and a little more, ends in the goal or in the `target`."""
        size, room = len(cell.low), self.slack + schedule.ROOM_FOR_THE_CHECKER * (cell.high - cell.low)
        for low, high, _ in zip(*around(self.core.states, room, cell.low[None], cell.high[None]), strict=True):
            self.effort.allowance.spend(len(plan) * self._work)
            outcome = along_plan(self._tube, low, high, plan, self.core.samples, self.substeps)
            if outcome.fault != Fault.NONE or not (outcome.arrived or target):
                return False
            if target and not outcome.arrived:
                end = self._tube.now
                if ((end.low[:size] - room < target.low) | ~(end.high[:size] + room < target.high)).any():
                    return False
        return True

    def _halves(self, cell: Cell, radii: np.ndarray) -> tuple[Cell, ...]:
        """Across the side that is longest beside the `radii` that were expected to do."""
        sides = (cell.high - cell.low) / (2 * radii)
        if sides[axis := int(sides.argmax())] < schedule.SMALLEST_PART_OF_A_CELL:
            raise Undecided("From some starts, no plan was found that a tube can follow.")
        return cell.cut(axis, cell.low[axis] / 2 + cell.high[axis] / 2)

    def _around_centre(self, size: float) -> Cell:
        """A box in the proportions of the plant's scale, within the ranges."""
        radius = np.maximum(size * self.plant.scale, 2 * self.slack)
        return Cell(*np.clip([self.plant.centre - radius, self.plant.centre + radius], self.root.low, self.root.high))

    def _largest_size(self, plan: np.ndarray, least: float) -> float:
        """Of a box around the centre that the plan takes to the goal, if that is clearly more than `least`."""
        size, most = least * schedule.STEP_IN_SIZE, 2 * self._size_of_starts
        if not self._leads(self._around_centre(size), plan):
            return least
        while most > size * schedule.STEP_IN_SIZE:
            middle = (size * most) ** 0.5
            size, most = (middle, most) if self._leads(self._around_centre(middle), plan) else (size, middle)
        return size

    def _choose_substeps(self, plan: np.ndarray) -> None:
        """The fewest with which the plan serves a box nearly as large as with any."""
        sizes = {}
        for substeps in schedule.SUBSTEPS_OF_A_PLAN:
            self.substeps = substeps
            sizes[substeps] = self._largest_size(plan, schedule.SMALLEST_CELL_OF_A_PLAN)
        self.substeps = next(n for n, size in sizes.items() if size * schedule.STEP_IN_SIZE**2 >= max(sizes.values()))

    def _prefix(self, plan: np.ndarray) -> np.ndarray:
        return plan[: int(len(plan) * self.plant.rng.choice(schedule.SHARES_OF_A_PREFIX))]

    def _search(self, size: float, boldness: float, prefix: np.ndarray) -> float:
        """From the centre. Returns the size of the largest box that a plan now serves, which was `size`.

        A cloud that is larger than that, by the `boldness`, keeps further from the walls.
        """
        box = self._around_centre(size * (self._size_of_starts / size) ** boldness)
        for beam in list(self._beams):
            plans = beam.plans(box.low, box.high, prefix)
            if not plans and not self._library:
                self._beams.remove(beam)
            elif self._tube.loop.flows and not self._library:
                self._choose_substeps(plans[0])
            for plan in plans:
                if (larger := self._largest_size(plan, size)) > size:
                    size, self._beams, self._library = larger, [beam], [plan, *self._library]
                    beam.longest = round(schedule.LONGEST_DETOUR * len(plan))
        return size

    def _first_plans(self) -> float:
        """Choose a guide, and plans from the centre: afresh, and then by other endings of the best. As `_search`."""
        size = schedule.SMALLEST_CELL_OF_A_PLAN
        for turn, boldness in enumerate((*schedule.FRESH_SEARCHES, *[0] * schedule.SEARCHES_FOR_AN_ENDING)):
            fresh = turn < len(schedule.FRESH_SEARCHES)
            if not self._beams or not (fresh or self._library):
                raise Undecided("No plan was found that a tube can follow from the middle of the starts to the goal.")
            size = self._search(size, boldness, _NO_PLAN if fresh else self._prefix(self._library[0]))
            if self._library and self._cells_needed(size * self.plant.scale) <= schedule.FEW_PLANS:
                break
        return size

    def _widest(self, size: float) -> np.ndarray:
        """The radii of a box that the best plan serves: the starts', cut down where they most move the plan's end."""
        plant, plan, least = self.plant, self._library[0], size * self.plant.scale
        nudged = plant.centre + np.eye(len(least) + 1, len(least), -1) * least
        ends = plant.follow(nudged[None], plan[None]).states[0]
        slopes = np.linalg.norm(plant.offsets(ends[1:], ends[0]) / plant.scale, axis=1) / least
        radii = np.maximum((self.high - self.low) / 2, least)
        while (radii > least).any() and not self._leads(Cell(plant.centre - radii, plant.centre + radii), plan):
            radii[np.argmax(radii * np.fmax(slopes, schedule.LEAST_SLOPE / plant.scale))] /= schedule.STEP_IN_SIZE**2
        return radii

    def _plans_for(self, cell: Cell, radii: np.ndarray) -> Iterator[np.ndarray]:
        """Those that have served other cells and seem to suit this one. New ones if none does, or the cell is small."""
        known, cloud = self._library[: schedule.PLANS_REMEMBERED], self.plant.clouds(cell.low[None], cell.high[None])
        yield known[0]  # The last cell was a neighbour, and one tube costs less than simulating them all.
        likely = np.flatnonzero(self.plant.follow(cloud.repeat(len(known), 0), padded(known)).arrived)
        yield from (known[k] for k in likely[: schedule.PLANS_TRIED] if k)
        if not len(likely) or ((cell.high - cell.low) / (2 * radii)).prod() < schedule.SMALL_CELL_OF_A_PLAN:
            search = partial(self._beams[0].plans, cloud[0, 0] - radii, cloud[0, 0] + radii)
            yield from search(self._prefix(known[0])) or search(_NO_PLAN)

    def _to_goal(self, cells: list[Cell], radii: np.ndarray) -> None:
        """Give each cell, or its parts, a plan to the goal. Cells of these `radii` are expected to have one."""
        while cells:
            cell = cells.pop()
            plan = next((plan for plan in self._plans_for(cell, radii) if self._leads(cell, plan)), None)
            if plan is None:
                cells += self._halves(cell, radii)
            else:
                cell.plan, cell.rank = plan, len(plan)
                self._library = [plan, *(other for other in self._library if other is not plan)]

    def _to_box(self, cells: list[Cell], radii: np.ndarray, target: Cell) -> None:
        """Give each cell, or its parts, a plan that ends in `target`, all of which has plans."""
        room, rank = np.minimum(self.plant.centre - target.low, target.high - self.plant.centre), target.highest
        while cells:
            batch, cells = cells[-schedule.CELLS_STEERED_AT_ONCE :], cells[: -schedule.CELLS_STEERED_AT_ONCE]
            low, high = np.array([(cell.low - self.slack, cell.high + self.slack) for cell in batch]).swapaxes(0, 1)
            plans = self._homing.plans(low, high, room)
            for k, cell in enumerate(batch):
                if k in plans and self._leads(cell, plans[k], target):
                    cell.plan, cell.rank = plans[k], rank + len(plans[k])
                else:
                    cells += self._halves(cell, radii)

    def _cells_needed(self, radii: np.ndarray) -> float:
        """For the starts."""
        return float(np.ceil((self.high - self.low) / (2 * radii) - schedule.WIDER_THAN_ASKED).clip(1).prod())

    def _can_gather(self) -> bool:
        """Whether the states near the centre can be brought back to it at all."""
        box = self._around_centre(schedule.ROOMY_TARGET * self._homing.resolution)
        points = self.plant.clouds(box.low[None], box.high[None])[0]
        return len(self._homing.plans(points, points, (box.high - box.low) / 4)) == len(points)

    def _shells(self, size: float) -> Iterator[Shell]:
        """From the inside out, given the size of a box that one plan takes to the goal."""
        size *= max(1, round(self._homing.resolution / size))
        while True:
            across = 2 if size > schedule.ROOMY_TARGET * self._homing.resolution else 3
            yield (shell := Shell(self._around_centre(size), size / across * self.plant.scale))
            if self._cells_needed(shell.radii) <= 2 * (across + 2) ** len(self.low):  # It reaches to the starts.
                return
            size *= (across + 2) / across

    def _diced(self, slabs: list[Cell], radii: np.ndarray, only_starts: bool) -> list[Cell]:
        count = sum(np.ceil((slab.high - slab.low) / (2 * radii)).prod() for slab in slabs)
        self.effort.allowance.spend(count * schedule.WORK_OF_A_SIMULATION)  # So that too many are never made.
        cells = [cell for slab in slabs for cell in slab.dice(2 * radii)]
        return list(filter(self._has_start, cells)) if only_starts else cells

    def run(self) -> Plans:
        radii = self._widest(size := self._first_plans())
        gather = self._cells_needed(radii) > schedule.CELLS_NOT_WORTH_GATHERING and self._can_gather()
        shells, radii = (list(self._shells(size)), size * self.plant.scale) if gather else ([], radii)
        low = np.min([self.low, *(shell.inner.low for shell in shells)], axis=0)
        high = np.max([self.high, *(shell.inner.high for shell in shells)], axis=0)
        inner, carved = self.root.carve(low, high)[0], []
        for shell in reversed(shells):
            inner, slabs = inner.carve(shell.inner.low, shell.inner.high)
            carved.append((inner, slabs))
        self._to_goal(self._diced([inner], radii, only_starts=not shells), radii)
        for shell, (target, slabs) in zip(shells, reversed(carved), strict=True):
            self._to_box(self._diced(slabs, shell.radii, only_starts=shell is shells[-1]), shell.radii, target)
        return self._proof()

    def _proof(self) -> Plans:
        nodes = self.root.nodes()
        cuts = np.array([node.children[0].high[node.axis] for node in nodes if node.children], float)
        leaves = [node for node in nodes if not node.children]
        return Plans(
            tree=Tree(self.root.low, self.root.high, np.array([node.axis for node in nodes], np.int8), cuts),
            slack=self.slack,
            rank=np.array([leaf.rank for leaf in leaves], np.int32),
            lengths=np.array([len(leaf.plan) for leaf in leaves], np.int32),
            actions=np.concatenate([leaf.plan for leaf in leaves]).astype(np.int8),
            generators=self._tube.generators,
            substeps=self.substeps,
            guide=(self._beams[0].guide,),
            delta=Fraction(1),
            floor=Fraction(0),
            top=Fraction(max(self.root.highest, 0)),
        )


def find_plans(core: Core, effort: Effort, work: float) -> Plans:
    """For a task to which this `applies`. The lemmas about the starts are left to the caller. Raises Undecided."""
    try:
        return PlanSearch(core, effort.limited_to(work)).run()
    except (Unsupported, ModelError) as refusal:  # The second is the simulator's, of a very stiff flow.
        raise Undecided(str(refusal)) from None
    except OutOfWork:
        raise Undecided("The work allowed ran out before every start had a plan.") from None
