"""Lists of actions that lead to the goal, or into a small box, in a simulation. Nothing here bears on soundness.

Plans of different lengths are the rows of one array, padded with NO_ACTION.
"""

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.numeric import sampling
from safeagent.numeric.simulator import GOAL, HOLDING, INADMISSIBLE, Simulator
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.loops import Function, function

NO_ACTION = -1
_NUDGE = 1e-6  # For finite differences, as a share of `Plant.scale`.


class Moved(NamedTuple):
    states: np.ndarray
    admissible: np.ndarray
    arrived: np.ndarray


def padded(plans: list[np.ndarray]) -> np.ndarray:
    rows = np.full((len(plans), max(map(len, plans), default=0)), NO_ACTION, np.int8)
    for row, plan in zip(rows, plans, strict=True):
        row[: len(plan)] = plan
    return rows


class Plant:
    """The system with nothing uncertain, seen from `centre`. Its work is charged to `effort`."""

    def __init__(self, core: Core, centre: np.ndarray, effort: Effort) -> None:
        self.core, self.centre, self.effort, self.actions = core, centre, effort, len(core.actions)
        self._simulator, self.rng = Simulator(core), np.random.default_rng(0)
        self._spans = np.array([min(x.box[1] - x.box[0], 100) for x in core.states])
        self._angles = np.flatnonzero([x.periodic for x in core.states])
        nodes = len(g.order(core.dynamics)) * core.samples * self._simulator.substeps * (1 + 3 * (core.time != "step"))
        self._work = schedule.WORK_OF_A_SIMULATED_ACTION + nodes / 4
        # How far random actions move each state: the proportions of every box and distance here.
        states = np.tile(centre, (schedule.EXCURSIONS, 1))
        for _ in range(schedule.LENGTH_OF_AN_EXCURSION):
            states = self.step(states, self.rng.integers(self.actions, size=len(states))).states
        self.scale = np.fmax(self.offsets(states).std(0), schedule.LEAST_EXCURSION * self._spans + 1e-300)

    def step(self, states: np.ndarray, actions: np.ndarray | int) -> Moved:
        """`states` has any number of leading axes, over which `actions` is broadcast."""
        shape = states.shape[:-1]
        self.effort.allowance.spend(schedule.WORK_OF_A_SIMULATION + self._work * np.prod(shape))
        whole = np.broadcast_to(np.add(actions, HOLDING, dtype=np.int64), shape).ravel()
        ends, _, _, flags = self._simulator.run(states.reshape(-1, states.shape[-1]), whole)
        flags = flags.reshape(shape)
        return Moved(ends.reshape(states.shape), flags & INADMISSIBLE == 0, flags & GOAL > 0)

    def follow(self, clouds: np.ndarray, plans: np.ndarray) -> Moved:
        """Each cloud of (plans, points, states) along its plan, until all of it is in the goal."""
        clouds, admissible, arrived = clouds.copy(), np.ones(len(plans), bool), np.zeros(len(plans), bool)
        for actions in plans.T:
            if len(going := np.flatnonzero(admissible & ~arrived & (actions != NO_ACTION))):
                moved = self.step(clouds[going], actions[going, None])
                clouds[going], admissible[going], arrived[going] = (
                    moved.states, moved.admissible.all(1), moved.arrived.all(1),
                )  # fmt: skip
        return Moved(clouds, admissible, arrived & admissible)

    def offsets(self, states: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
        """From `origin` or else the centre, with angles going the short way round."""
        offsets = states - (self.centre if origin is None else origin)
        for k in self._angles:
            offsets[..., k] -= self._spans[k] * np.round(offsets[..., k] / self._spans[k])
        return offsets

    def distances(self, states: np.ndarray) -> np.ndarray:
        """Squared, from the centre, in units of `scale`."""
        scaled = self.offsets(states) / self.scale
        return np.asarray(np.einsum("...k,...k", scaled, scaled))

    def boxes(self, states: np.ndarray, size: float, shift: np.ndarray | float = 0.5) -> np.ndarray:
        """A number for each state's box in a grid, whose sides are `size` times the scale. Boxes seldom share one."""
        grid = np.floor(self.offsets(states) / (size * self.scale) + shift)
        return np.asarray(grid @ np.sqrt(2 + np.pi * np.arange(len(self.scale))))

    def clouds(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """(boxes, points, states): the middle of each box, and some of its corners."""
        shares = np.random.default_rng(0).integers(0, 2, (schedule.CORNERS_OF_A_CLOUD // 2, low.shape[1]))
        shares = np.vstack([np.full(low.shape[1], 0.5), shares, 1 - shares])
        return np.asarray(low[:, None] + shares * (high - low)[:, None])


def guides(plant: Plant) -> list[g.Expr]:
    """What a search may try to lower: the gap to the goal or, to gather speed first, nearness to the centre."""
    core, squares = plant.core, []
    for x, at, unit in zip(core.states, plant.centre.tolist(), plant.scale.tolist(), strict=True):
        square = (offset := x.symbol - Fraction(at)) ** 2
        if x.periodic:  # The square of the chord.
            turn = Fraction(2 * np.pi / (x.box[1] - x.box[0]))
            square = (2 - 2 * g.call("cos", offset * turn)) * (1 / turn**2)
        squares.append((-Fraction(unit**-2), square))
    return [sampling.margin(core.tasks[0].goal or g.FALSE), g.total(squares)]


class Beam:
    """A beam search for the goal. It keeps one state in each small box, and never comes back to a box."""

    def __init__(self, plant: Plant, guide: g.Expr) -> None:
        self.plant, self.guide, self._score = plant, guide, function([guide], plant.core.symbols)
        self.longest, core = schedule.LONGEST_PLAN, plant.core
        self._walls, self._goal = (
            function([sampling.margin(part) for part in (g.TRUE, *g.conjuncts(condition))], core.symbols)
            for condition in (g.all_of(core.tasks[0].safe, core.in_range), core.tasks[0].goal or g.FALSE)
        )

    def _blur(self, clouds: np.ndarray, margins: Function) -> np.ndarray:
        """The squared spread of each cloud: in units of the scale, and of each margin that its middle has."""
        spreads = self.plant.offsets(clouds[:, 1:], clouds[:, :1]) / self.plant.scale
        values = margins(clouds.reshape(-1, clouds.shape[2])).reshape(*clouds.shape[:2], -1)
        used = np.nan_to_num(values[:, 1:] / values[:, :1] - 1)
        return np.asarray(np.einsum("ijk,ijk->i", spreads, spreads) + np.einsum("ijk,ijk->i", used, used))

    def _survivors(self, clouds: np.ndarray, blurs: np.ndarray, shift: np.ndarray, visited: set[float]) -> np.ndarray:
        """The best by the guide that are in new boxes, less those of them that have spread most."""
        boxes = self.plant.boxes(clouds[:, 0], schedule.BOX_OF_A_BEAM, shift)
        order, kept = np.argsort(self._score(clouds[:, 0])[:, 0]), []
        for row, box in zip(order.tolist(), boxes[order].tolist(), strict=True):
            if box not in visited:
                visited.add(box)
                kept.append(row)
                if len(kept) >= schedule.WIDTH_OF_A_BEAM * schedule.CANDIDATES_FOR_A_PLACE:
                    break
        return np.array(kept, np.intp)[np.argsort(blurs[kept])[: schedule.WIDTH_OF_A_BEAM]]

    def plans(self, low: np.ndarray, high: np.ndarray, prefix: np.ndarray) -> list[np.ndarray]:
        """Plans that begin with `prefix`, and take a cloud in the box to the goal, all of it at once.

        Those along which the cloud spreads least come first, since a tube's error grows with the square of its width.
        Each call finds others.
        """
        plant, actions, plans = self.plant, np.arange(self.plant.actions, dtype=np.int8), prefix[None]
        clouds, admissible, _ = plant.follow(plant.clouds(low[None], high[None]), plans)
        clouds, plans = clouds[admissible], plans[admissible]
        blurs, shift, visited = np.zeros(1), plant.rng.random(len(low)), set[float]()
        found: list[tuple[float, np.ndarray]] = []
        longest = self.longest
        while len(plans) and plans.shape[1] < longest:
            plans = np.column_stack([plans.repeat(len(actions), 0), np.tile(actions, len(plans))])
            clouds, *each = plant.step(clouds.repeat(len(actions), 0), plans[:, -1:])
            admissible, arrived = np.all(each, axis=2)
            blurs = blurs.repeat(len(actions)) + self._blur(clouds, self._walls)
            if (done := admissible & arrived).any():
                found += zip(blurs[done] + self._blur(clouds[done], self._goal), plans[done], strict=True)
            longest = len(found[0][1]) + schedule.AFTER_THE_FIRST_PLAN if found else longest
            going = np.flatnonzero(admissible & ~arrived)
            going = going[self._survivors(clouds[going], blurs[going], shift, visited)]
            clouds, plans, blurs = clouds[going], plans[going], blurs[going]
        return [plan for _, plan in sorted(found, key=lambda pair: pair[0])[: schedule.PLANS_OF_A_SEARCH]]


class Homing:
    """Plans that end very near the centre, by meeting in the middle.

    States from which the centre is reached exactly are found backward, once. Each cell is then followed forward until
    it comes close to one of them.
    """

    def __init__(self, plant: Plant) -> None:
        self.plant = plant

    def _before(self, states: np.ndarray, action: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the action leads to `states` from, by Newton's method with the centre's slopes, and if so."""
        plant, nudges = self.plant, _NUDGE * self.plant.scale
        ends = plant.step(plant.centre + np.vstack([0 * nudges, np.diag(nudges)]), action).states
        inverse = np.linalg.pinv(np.nan_to_num(plant.offsets(ends[1:], ends[0]) / nudges[:, None]))
        before = plant.centre + plant.offsets(states, ends[0]) @ inverse
        for _ in range(schedule.STEPS_OF_AN_INVERSE):
            moved = plant.step(before, action)
            before = before - (error := plant.offsets(moved.states, states)) @ inverse
        return before, moved.admissible & (abs(error) < schedule.ERROR_OF_AN_INVERSE * plant.scale).all(1)

    @cached_property
    def _backward(self) -> tuple[KDTree, np.ndarray]:
        """States near the centre, in units of the scale, and the plan that takes each of them there."""
        plant, depths = self.plant, schedule.LONGEST_WAY_BACK
        states, plans = plant.centre[None], np.full((1, depths), NO_ACTION, np.int8)
        found, count, seen = [(states, plans)], 0, np.empty(0)
        for _ in range(depths):
            earlier = []
            for action in range(plant.actions):
                before, exact = self._before(states, action)
                earlier.append((before[exact], np.insert(plans[exact, :-1], 0, action, axis=1)))
            states, plans = map(np.concatenate, zip(*earlier, strict=True))
            boxes, new = np.unique(plant.boxes(states, schedule.BOX_ON_THE_WAY_BACK), return_index=True)
            new, seen = new[~np.isin(boxes, seen)], np.append(seen, boxes)
            nearest = new[np.argsort(plant.distances(states[new]))[: schedule.WIDTH_OF_THE_WAY_BACK]]
            states, plans, count = states[nearest], plans[nearest], count + len(nearest)
            found.append((states, plans))
            if not len(states) or count > schedule.STATES_ON_THE_WAY_BACK:
                break
        states, plans = map(np.concatenate, zip(*found, strict=True))
        return KDTree(plant.offsets(states) / plant.scale, balanced_tree=False), plans

    @property
    def resolution(self) -> float:
        """How far a state among those usually is from the nearest of them, in units of the scale."""
        tree = self._backward[0]
        first, second = np.random.default_rng(0).choice(tree.data, (2, schedule.EXCURSIONS))
        return float(np.median(tree.query(first / 2 + second / 2)[0]))

    def _reach(self, low: np.ndarray, high: np.ndarray, plans: np.ndarray) -> np.ndarray:
        """(plans, states): how far from the centre each plan leaves its box, to first order."""
        middle, size = low / 2 + high / 2, low.shape[1]
        clouds = middle[:, None] + np.eye(size + 1, size, -1) * (high - middle)[:, None]
        ends, admissible, _ = self.plant.follow(clouds, plans)
        reach = abs(self.plant.offsets(ends[:, 0])) + abs(self.plant.offsets(ends[:, 1:], ends[:, :1])).sum(1)
        return np.where(admissible[:, None], reach, np.inf)

    def _meetings(self, states: np.ndarray, plans: np.ndarray, within: float) -> tuple[np.ndarray, np.ndarray]:
        """For the (cells, paths) that have come to `states` by `plans`: some cells, each with a whole plan."""
        tree, back = self._backward
        self.plant.effort.allowance.spend(schedule.WORK_OF_A_MEETING * states[..., 0].size)
        scaled = np.nan_to_num(self.plant.offsets(states) / self.plant.scale)
        gaps, met = tree.query(scaled, distance_upper_bound=within)
        nearest = np.argsort(gaps, axis=1)[:, : schedule.MEETINGS_TRIED]
        cell, column = np.nonzero(np.take_along_axis(gaps, nearest, 1) < np.inf)
        path = nearest[cell, column]
        return cell, np.hstack([plans[cell, path], back[met[cell, path]]])

    def plans(self, low: np.ndarray, high: np.ndarray, radius: np.ndarray) -> dict[int, np.ndarray]:
        """For as many of the boxes as it can: a plan that seems to leave it within `radius` of the centre."""
        plant, actions, found = self.plant, np.arange(self.plant.actions, dtype=np.int8), {}
        left, within = np.arange(len(low)), float((radius / plant.scale).max())
        states, plans = (low / 2 + high / 2)[:, None], np.zeros((len(low), 1, 0), np.int8)
        for _ in range(schedule.LONGEST_WAY_OUT):
            last = np.broadcast_to(np.tile(actions, plans.shape[1]), (len(left), len(actions) * plans.shape[1]))
            plans = np.dstack([plans.repeat(len(actions), 1), last])
            states = plant.step(states.repeat(len(actions), 1), last).states
            nearest = np.argsort(plant.distances(states), axis=1)[:, : schedule.WIDTH_OF_THE_WAY_OUT, None]
            states, plans = np.take_along_axis(states, nearest, 1), np.take_along_axis(plans, nearest, 1)
            cell, whole = self._meetings(states, plans, within)
            shares = (self._reach(low[left[cell]], high[left[cell]], whole) / radius).max(1)
            for row in np.argsort(-shares)[np.count_nonzero(~(shares <= schedule.FILL_OF_A_TARGET)) :].tolist():
                found[int(left[cell[row]])] = whole[row][whole[row] != NO_ACTION]
            going = ~np.isin(left, list(found))
            left, states, plans = left[going], states[going], plans[going]
            if not len(left):
                break
        return found
