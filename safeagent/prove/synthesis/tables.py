"""A counting Lyapunov function, by backward reachability on cells that are cut where it pays (Theorem 5.9)."""

import itertools
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate import RankCells, Ranks
from safeagent.model.core import Core, Variable
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule, wording
from safeagent.prove.effort import Effort, OutOfWork
from safeagent.prove.outcomes import Undecided
from safeagent.prove.synthesis import sliding, unreachable
from safeagent.prove.synthesis.games import Game, covers_of
from safeagent.prove.synthesis.partition import Partition
from safeagent.prove.synthesis.refinement import Progress, Round
from safeagent.prove.synthesis.seeding import first_cells, shapes
from safeagent.prove.synthesis.standing import StandingImage, may_stand_still
from safeagent.prove.synthesis.table_image import TableImage, fine_enough
from safeagent.prove.verdict import Boxes


class TableSearch:
    """The state of the search, so that it can be given more work later."""

    def __init__(self, image: TableImage, shape: np.ndarray, effort: Effort) -> None:
        core, self.image, self.effort, self.spent = image.core, image, effort, 0.0
        self.core, self._shape, self._covers = core, shape, covers_of(core)
        self._lag = -(-sum(state.delayed for state in core.states) // max(1, len(core.inputs) * core.samples))
        self._every = core.tasks[0].require == "all"
        self._history, self._next_refutation = [Progress(0, 0, 0)], 0
        self.last: Round | None = None
        self.best: Round | None = None
        self.ended = ""  # Why no more cells can be cut.

    @property
    def usual_refinement(self) -> float:
        return schedule.WORK_ON_A_STEP_BOUND if self.core.promise.has_goal else schedule.WORK_ON_A_REGION

    def undecided(self) -> Boxes:
        """The starts that are not certified."""
        names = tuple(state.name for state in self.core.states)
        if self.last is None:
            return Boxes(names, *np.array([state.box for state in self.core.states]).T[:, None])
        left = self.last.cells.flags.start & (self.last.rank < 0)
        return Boxes(names, self.last.cells.low[left], self.last.cells.high[left])

    def advance(self) -> None:
        """One more round toward certifying every start. Raises Refutation."""
        self.effort.stuck.append(self)
        self.step()
        if self.last and self.last.top is None and (len(self.last.cells) >= self._next_refutation or self.ended):
            self._next_refutation = 4 * len(self.last.cells)
            part = self.effort.limited_to(schedule.PLATEAU + 2 * self.spent)
            with suppress(OutOfWork, budget.OutOfMemory):
                unreachable.refute(self.last, self.image, part)
            self.spent += part.allowance.spent
        self.effort.stuck.pop()

    def improve(self, work: float | None, effort: Effort) -> None:
        """Spend up to `work` more on a lower bound and a larger region. Running out of budget loses nothing."""
        first, self.effort, work = self.spent, effort, self.usual_refinement if work is None else work
        with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(schedule.improving(effort.check))):
            while not self.ended and self.spent < first + work:
                self.step()
                self.effort.progress(min(1.0, (self.spent - first) / work))
        self.last = None

    def _first_cells(self) -> Partition | None:
        return first_cells(self.image, self._shape, self.effort)

    def step(self) -> None:
        """One more round: cut some cells, and play the game on them."""
        budget.consult()
        if self.last is None:
            if (first := self._first_cells()) is None:
                self.ended = "No set of voxels can be kept."
                return
            cells = first
        else:
            budget.reserve(schedule.ROUND_PER_PARTITION * self.last.cells.bytes)
            earlier = [past for past in self._history if 2 * past.cells <= len(self.last.cells)][-1]
            chosen = self.last.worth_cutting(earlier if self.spent > schedule.PLATEAU else self._history[0])
            cells = self.last.cells.split(chosen, self.image, self.effort)
            if cells is self.last.cells:
                self.ended = "Smaller cells would not help."
                return
            self.spent += 2 * len(chosen) * self.image.cost
        flags = cells.flags
        room = self.effort.memory // 3 - cells.bytes  # The best round and the last are still alive.
        if room < 0 or (graph := cells.graph(room // 8)) is None:
            self.ended = "The cells no longer fit in the memory allowed."
            return
        self.spent += schedule.work_of_a_round(len(graph.targets), flags.keeps.size)
        now = Round(cells, Game(self.core.promise, flags, graph, self._covers, self._every), self._lag)
        self._history.append(now.progress)
        self.last = now
        if now.top is None:
            self.effort.progress(float((now.rank[flags.start] >= 0).mean()))
        elif self.best is None or now.top <= (self.best.top or 0):
            self.best = now

    @property
    def share(self) -> float:
        """Of the ranges, that is certified."""
        return self._history[-1].region

    def failure(self) -> Undecided:
        less = ["fewer starts", *["a wider goal"] * self.core.promise.has_goal, "narrower ranges", "longer actions"]
        return Undecided(
            f"{self.ended or 'The work allowed ran out.'} Cells certify about {self.share:.2%} of the ranges, but not "
            f"every start, and no start was shown to be out of reach.",
            f"Allow more with --timeout or --memory, or ask for less: {wording.either(less)}.",
            self.undecided(),
        )

    def volume(self) -> float | None:
        """An estimate of the volume of the certified region, from one state of each cell. None if it is unbounded."""
        assert self.best is not None
        won, whole = self.best.rank >= 0, np.array([state.integer for state in self.core.states])
        low, high = self.best.cells.low[won], self.best.cells.high[won]
        points = sampling.in_boxes(low, high, whole, np.random.default_rng(0))
        safe = enclose(record([self.core.tasks[0].safe], self.core.symbols, 0), points, points).high[0] > 0
        volume = float((high - low + whole)[safe].prod(1).sum())
        return volume if np.isfinite(volume) else None

    @property
    def spreads_everywhere(self) -> bool:
        """Whether the image of a cell meets much of the table. The next rounds are then dear, and gain nothing."""
        return self.last is not None and self.last.game.degrees.mean() > schedule.WIDE_IMAGE * len(self.last.cells)

    @property
    def is_blurred_by_sensors(self) -> bool:
        """Whether the cells of the starts that it misses are already narrower than a sensor's error."""
        missed = self.undecided()
        return len(missed) > 0 and bool((np.median(missed.high - missed.low, axis=0) < self.image.slack).any())

    def proof(self) -> Ranks:
        """Of the best round or, if no round has certified every start, of the last."""
        found = self.best or self.last
        assert found is not None
        flags, game, order = found.cells.flags, found.game, found.cells.by_leaf
        rank, after = game.solution
        keeps = (after >= 0) & (flags.needed & (rank >= 0))[:, None]
        after = np.where(keeps, after, -1)
        cells = RankCells(found.cells.tree, self.image.slack, keeps[order], rank=rank[order], after=after[order])
        proof = Ranks(cells=cells, substeps=self.image.substeps)
        top = Fraction(int(rank[flags.start].max(initial=0)))
        return replace(proof, delta=Fraction(1), floor=Fraction(0), top=top) if game.promise.has_goal else proof


class CarvedSearch(TableSearch):
    """It begins with the cells that `sliding` carves, which already hold nearly all that can be kept."""

    @property
    def usual_refinement(self) -> float:
        return 0

    def _first_cells(self) -> Partition | None:
        self.spent += schedule.WORK_OF_A_GRID
        return sliding.carved_cells(self.image, self._shape, self.effort)


def searches(core: Core, disturbances: tuple[Variable, ...], effort: Effort) -> list[TableSearch]:
    """One for each shape of cell and kind of image that is worth trying. They share the memory."""
    image = fine_enough(core, disturbances)
    images = [image, StandingImage(core, disturbances, image.substeps)] if may_stand_still(core) else [image]
    pairs = list(itertools.product(images, shapes(image)))
    share = replace(effort, memory=effort.memory // len(pairs))
    found = [TableSearch(image, shape, replace(share)) for image, shape in pairs]
    if sliding.applies(core):  # It has few cells, so it can afford shorter steps, which pass closer to a wall.
        found.insert(0, CarvedSearch(image.finer(2), pairs[0][1], share))
    return found


def race(rivals: list[TableSearch], work: float) -> TableSearch | None:
    """The first to certify every start, before they have spent `work` between them. Raises Refutation."""
    while not (winners := [rival for rival in rivals if rival.best]):
        if not (left := [rival for rival in rivals if not rival.ended]) or sum(each.spent for each in rivals) >= work:
            return None
        min(left, key=lambda rival: rival.spent).advance()
    return winners[0]
