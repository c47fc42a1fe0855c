"""Cut the region into cells until each has the action it needs, and on for a while, so that more are allowed."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from safeagent import budget
from safeagent.certificate import DropCells
from safeagent.certificate.descent import single_above
from safeagent.check.steps.cells import some_offered
from safeagent.compiling.lanes import LANES
from safeagent.model.core import Variable
from safeagent.numeric.bisect import simplest_points
from safeagent.numeric.frontier import Frontier
from safeagent.prove import diagnosis, schedule, survey
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Undecided
from safeagent.prove.rows import DescentImage, Rows, Setting, dimension, unread
from safeagent.prove.verdict import Boxes

_BYTES_PER_ROW = 60


@dataclass(eq=False)
class TooCoarse(Exception):
    """Smaller cells will not help, as when single states are neither proved nor refuted. `setting` may, if given."""

    setting: Setting | None


def _coarse(values: np.ndarray) -> np.ndarray:
    """Rounded down to single precision with eight bits, which compress well."""
    mantissa, exponent = np.frexp(np.clip(values, -1e38, 1e38))
    rounded = np.where(
        abs(values) < 1e-37, np.where(values < 0, -(2.0**-120), 0), np.ldexp(np.floor(mantissa * 256), exponent - 8)
    )
    return np.where(values < -1e38, -np.inf, np.where(values == np.inf, np.inf, rounded)).astype(np.float32)


def _bound(image: DescentImage, enough: float | None, low: np.ndarray, high: np.ndarray) -> Rows:
    """Columns past the coordinates say which actions are wanted, so that they are shared out with their boxes."""
    n = high.shape[1]
    return image.of_cells(low[:, :n], high, low[:, n:] > 0, enough)


class CellSearch:
    """`sure_level` is a level that is surely no higher than the task's. With `shrink`, a failure lowers the level."""

    def __init__(self, setting: Setting, sure_level: Fraction | None, effort: Effort, shrink: bool = False) -> None:
        self.setting, self.sure_level, self.effort, self.shrink = setting, sure_level, effort, shrink
        self.image, self.frontier = DescentImage(setting), Frontier(setting.frame.variables, last=unread(setting.core))
        self.spent, self._optional, self._failed_probes, self._relaxed = 0.0, 0.0, 0, schedule.WORK_BEFORE_DELTA_YIELDS
        self._dimension = dimension(setting.core)
        self._leaves: list[tuple[np.ndarray, ...]] = []
        self._wanted = np.ones((1, len(setting.core.actions)), bool)
        self._open, self._cost, self._crowd, self._most = np.ones(1, bool), 0.0, schedule.CELL_PROBES, 1
        self.seen = self._minimised = np.inf  # The least drop seen from a single state.

    def undecided(self) -> Boxes:
        frontier, axes = self.frontier, self.setting.axes
        low, high = frontier.outline(schedule.REPORTED_BOXES)
        if not frontier.jammed and len(self._open) == len(frontier) <= schedule.REPORTED_BOXES:
            low, high = low[self._open], high[self._open]
        if axes is not None:
            back = np.linalg.inv(axes)
            middle, radius = (low + high) @ back.T / 2, (high - low) @ abs(back).T / 2
            low, high = middle - radius, middle + radius
        return Boxes(tuple(state.name for state in self.setting.core.states), low, high)

    @property
    def converging(self) -> bool:
        """The open cells are far fewer than they once were, so the end is probably near."""
        return 4 * len(self.frontier) < self._most

    def advance(self, work: float) -> bool:
        """Go on until done, or until `work` is spent in all. Raises Refutation, Undecided or TooCoarse."""
        self.effort.stuck.append(self)
        while len(self.frontier) and self.spent < work:
            self._level()
        self.effort.stuck.pop()
        return not len(self.frontier)

    def under(self, disturbances: tuple[Variable, ...]) -> "CellSearch":
        """This search, to go on under smaller disturbances. What it has proved holds for those too."""
        self.setting, self.spent = replace(self.setting, disturbances=disturbances), 0.0
        self.image, self.seen, self._minimised = DescentImage(self.setting), np.inf, np.inf
        return self

    def _descends(self, rows: Rows) -> np.ndarray:
        delta = self.setting.delta
        return rows.keeps if delta is None else rows.keeps & (rows.enough | (rows.least >= single_above(delta)))

    def _covered(self, rows: Rows) -> np.ndarray:
        setting, descends = self.setting, self._descends(rows)
        covered = np.True_ if setting.ruled else some_offered(setting.core, descends & ~rows.withheld, rows.offered)
        return ~rows.needed | (
            covered & (descends | rows.withheld).all(1) if setting.task.require == "all" else covered
        )

    def _level(self) -> None:
        frontier, self._most = self.frontier, max(self._most, len(self.frontier))
        boxes = np.hstack([frontier.low, self._wanted])
        enough = float(self.setting.delta or -np.inf) if self.setting.task.require == "all" else None
        image, cost = partial(_bound, self.image, enough), self._cost or self.image.cost
        rows = Rows.joined(self.effort.map_boxes(image, boxes, frontier.high, cost))
        self._cost = float(rows.work.mean())
        if enough is not None and not self.setting.one_step:  # The action that fails most goes first.
            tried = (rows.least < np.inf).sum(0)
            self.image.actions.sort(key=lambda a: self._descends(rows)[:, a].sum() / max(1, tried[a]))
        self.spent += rows.work.sum() + schedule.WORK_OF_A_CELL_LEVEL
        if (open_ := ~self._covered(rows)).any() and (
            self.setting.one_step or self._failed_probes or frontier.depth % 2 == 0
        ):
            self._probe(rows, open_)
            open_ = ~self._covered(rows) if not self.shrink else open_
        # An action is in doubt if a smaller cell might allow it, to keep or to descend.
        threshold = -np.inf if self.setting.delta is None else float(self.setting.delta)
        doubt = ~rows.doomed & ~rows.withheld & (~rows.keeps | (~self._descends(rows) & (rows.best > threshold)))
        optional = (
            rows.needed & ~open_ & (doubt & self._wanted).any(1) & np.isfinite(frontier.high - frontier.low).all(1)
        )
        price = 2 * rows.work[optional].sum() + schedule.WORK_OF_A_CELL_LEVEL
        generous = (
            self._optional + price < self.effort.optional
            and frontier.nodes + 2 * optional.sum() < schedule.MOST_OPTIONAL_CELLS
        )
        self._optional = (
            self._optional + price
            if generous and frontier.depth < schedule.OPTIONAL_CUTS_PER_AXIS * self._dimension
            else np.inf
        )
        leaf = frontier.split(open_ | (optional & (self._optional < np.inf)), rows.blame.T, open_)
        if frontier.jammed:
            raise Undecided("Cells shrank to the size of rounding errors without a decision.", region=self.undecided())
        self._leaves.append(tuple(column[leaf] for column in (rows.keeps, rows.enough, rows.least, rows.most)))
        self._wanted, self._open = (
            (self._wanted & (~rows.doomed | open_[:, None]))[~leaf].repeat(2, 0),
            open_[~leaf].repeat(2),
        )
        each = _BYTES_PER_ROW * self._wanted.shape[1]
        if frontier.bytes_needed(each) > self.effort.memory or not budget.has_room(frontier.bytes_for_level(each)):
            raise Undecided("The cells no longer fit in the memory allowed.", region=self.undecided())
        self.effort.progress(1 - frontier.share_left())

    def _probe(self, rows: Rows, open_: np.ndarray) -> None:
        """Look at single states of the open cells, to learn whether delta is too high or the task is false."""
        setting, frontier, chosen = self.setting, self.frontier, np.flatnonzero(open_)
        best = np.where(rows.doomed | rows.withheld, -np.inf, rows.best + np.where(rows.keeps, rows.least, rows.best))
        promise = (best.min(1) if setting.task.require == "all" else best.max(1))[chosen]
        worst = chosen[np.argsort(rows.value[chosen] if self.shrink else promise, kind="stable")[:16]]
        picked = np.concatenate([worst, chosen[:: max(1, len(chosen) // (schedule.CELL_PROBES - 16)) | 1]])[
            : schedule.CELL_PROBES
        ]
        points = frontier.middles(frontier.low[picked], frontier.high[picked])
        if len(chosen) > self._crowd and not self.shrink:  # The hard cells tell best which coordinates suit.
            self._crowd, width = 8 * len(chosen), np.nan_to_num((frontier.high - frontier.low)[picked], posinf=0)
            if (other := survey.with_best_shear(setting, points, width / 8)) is not setting:
                raise TooCoarse(other)
        if frontier.depth % 4 == 0:
            points = np.vstack([points, simplest_points(frontier.low[picked], frontier.high[picked])])
        found, drop = self._measure(points)
        if self.setting.delta is not None and not self.shrink and 0 < drop.min() < self._minimised / 3:
            width = (frontier.high - frontier.low)[np.resize(picked, len(points))[drop.argmin()]]
            points = np.vstack([points, self._minimise_drop(points[drop.argmin()], drop.min(), width)])
            found, drop = self._measure(points)
        failing = drop < (float(setting.task.min_drop) if setting.delta else 1)
        if setting.delta is not None:
            self.seen = min(self.seen, drop[~failing].min(initial=np.inf))
            target = min(schedule.DELTA_SHARE * self.seen, float(setting.delta))
            lower = target / (2 if self.spent < 2 * schedule.WORK_BEFORE_DELTA_YIELDS else 4)
            slow = self.spent > self._relaxed and rows.work.sum() > self.spent / 6
            if slow and (survey.needed_drop(setting, rows)[open_] >= lower).mean() > 0.2:
                target, self._relaxed = lower, 2 * self.spent  # A smaller delta is better than none.
            if target < setting.delta and setting.delta > setting.task.min_drop:
                self._change(delta=survey.short_delta(target, setting))
        if any(s.sensor for s in setting.core.states) and setting.shards < 4:
            sharp = self.image(points, points)
            dull = (drop < survey.needed_drop(setting, sharp) / 8)[sharp.needed].sum() > len(points) / 4
            if dull and (options := survey.refinements(setting)) and options[0].shards > setting.shards:
                raise TooCoarse(options[0])
        if not failing.any():
            self._failed_probes = 0
        elif self.shrink:
            lowest = found.value[failing].min()
            self._change(level=Fraction(f"{lowest - 4e-4 * abs(lowest):.7g}"))
        elif setting.core.noises:
            raise diagnosis.too_noisy(self.undecided())
        else:
            self._failed_probes += 1
            if setting.one_step or self._failed_probes.bit_count() == 1:
                survey.refute(self.image, points[failing], self.sure_level, 4 if setting.one_step else 1)
            hopeless = self._failed_probes >= schedule.FAILED_PROBES_TO_GIVE_UP and failing.mean() > 0.5
            if hopeless or self._failed_probes == schedule.FAILED_PROBES_TO_REFINE:
                better = survey.finer(self.setting, points[failing])
                if better is None and hopeless:
                    survey.refute_closely(self.setting, points[failing], self.sure_level)
                if better is not None or hopeless:
                    raise TooCoarse(better)

    def _measure(self, points: np.ndarray) -> tuple[Rows, np.ndarray]:
        found = self.image.of_cells(points, points)
        self.spent += found.work.sum()
        return found, np.where(found.needed, survey.needed_drop(self.setting, found), np.inf)

    def _minimise_drop(self, point: np.ndarray, drop: float, width: np.ndarray) -> np.ndarray:
        """A nearby state with a smaller drop, by random search in a shrinking box."""
        rng, root, idle, width = np.random.default_rng(0), self.frontier.root, 0, np.minimum(width, self.frontier.scale)
        pace = 2 / max(2, len(point))  # In more dimensions, fewer tries are better by luck.
        while idle * pace < 5 and drop >= float(self.setting.task.min_drop) / 4:
            near = np.clip(point + width * rng.uniform(-1, 1, (LANES, len(point))), *root)
            near = np.where(self.frontier.whole, np.round(near), near)
            drops = self._measure(near)[1]
            idle = 0 if drops.min() < 0.9 * drop else idle + 1
            width = width * (0.8 if drops.min() < drop else 0.5) ** pace
            point, drop = (near[drops.argmin()], drops.min()) if drops.min() < drop else (point, drop)
        self._minimised = drop
        return point

    def _change(self, **changes: Fraction) -> None:
        self.setting = replace(self.setting, **changes)  # type: ignore[arg-type]
        if self.setting.one_step or "level" in changes:
            self.image = DescentImage(self.setting)

    def finish(self) -> tuple[DropCells, Fraction | None]:
        """The cells, and the delta that they prove."""
        keeps, enough, least, most = (np.concatenate(column) for column in zip(*self._leaves, strict=True))
        setting, delta = self.setting, self.setting.delta
        cells = DropCells(self.frontier.tree(), setting.frame.slack, keeps, axes=setting.axes)
        if delta is None:
            return cells, None
        allowed = keeps & (enough | (least >= single_above(delta)))
        if 0 < (attained := _coarse(least[allowed]).min(initial=np.inf)) < np.inf:  # Every allowed action does better.
            delta = max(delta, survey.short_delta(float(attained), setting))
        lower = np.where(allowed, np.maximum(_coarse(least), np.float32(single_above(delta))), _coarse(least))
        blank = np.float32(np.inf)
        return replace(cells, least=np.where(keeps, lower, -blank), most=np.where(keeps, -_coarse(-most), blank)), delta
