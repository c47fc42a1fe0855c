"""Replay of `Ranks`: a Lyapunov function that is a table (Perkins 2002, Theorem 5.9).

A state may be measured in any cell within `slack` of it. So cells are widened by that, and so are their images.

Theorem. Suppose that the cells cover the ranges, and that

  1. every start lies in cells whose rank is from 0 to `top`, and a cell of rank 0 lies in the set that ends the task
     or is to be kept;
  2. every action that is said to keep is admissible from its cell, and ends in the goal or in cells whose rank is from
     0 to `after`;
  3. each state in a cell with a rank is offered an action whose `after` is below that rank, or 0 from rank 0.

Then such actions lead from any start to rank 0 within `top` actions, and stay there.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Ranks
from safeagent.check.jobs import Job, RowReplay, batches, require
from safeagent.check.rules.program import can_integrate, program
from safeagent.check.rules.resting import Rest, keep_in_place, rests_of, unmoved
from safeagent.check.steps.cells import some_offered
from safeagent.check.steps.covers import flow_pieces, joined, leaves, pieces_of, unconfirmed
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import Enclosure, Truth, work_of
from safeagent.check.steps.flow import MAX_SUBSTEPS, Ends, ValidatedFlow
from safeagent.check.steps.table import around, cell_tests, cells_of_starts, motion, require_margins, step_tests
from safeagent.model.core import Action, Core, Task, Variable

MAX_RANK = 2**24 - 1  # A shield holds ranks in single precision.


class _StepImage:
    """Where one step of a map leads. A held cell leads to held cells, and those are in the goal."""

    def __init__(self, core: Core, action: Action, disturbances: tuple[Variable, ...]) -> None:
        inputs = [v.symbol for v in (*core.states, *disturbances)]
        self._branches = [Enclosure(roots, inputs) for roots in step_tests(core, action)]
        self._disturbances = pieces_of(disturbances, ())[0]
        self.work = sum(work_of(branch.tape) for branch in self._branches)

    def of(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, Ends]:
        """Whether the action is admissible from each box, and where it ends outside the goal."""
        boxes, fine, ends = joined(low, high, self._disturbances), np.ones(len(low), bool), []
        for branch in self._branches:
            applies, admissible, enters, *successor = branch.on(*boxes)
            fine &= admissible.sure | ~applies.possible
            rows = np.flatnonzero(applies.possible & ~enters.sure)
            end_low, end_high = np.transpose(successor, (1, 2, 0))[:, rows]
            ends.append(Ends(end_low, end_high, rows))
        return fine, Ends(*map(np.concatenate, zip(*ends, strict=True)))


class _FlowImage:
    """Where any other action leads, by the validated flow."""

    def __init__(self, core: Core, action: Action, disturbances: tuple[Variable, ...], held: bool, steps: int) -> None:
        self._flow = ValidatedFlow(program(core, motion(core, held), action, disturbances, derivative), steps)
        self._disturbances = flow_pieces(disturbances, ())[0]
        self.work = self._flow.work

    def of(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, Ends]:
        paths = self._flow.follow(low, high, self._disturbances)
        return ~paths.undecided, paths.ends


class _Way(NamedTuple):
    """A way to follow an action: from any cell, or more exactly from the cells on some limits."""

    rest: Rest
    image: _StepImage | _FlowImage
    unmoved: list[int]


class RanksReplay(RowReplay):
    def __init__(self, core: Core, task: Task, proof: Ranks, disturbances: tuple[Variable, ...], strict: bool) -> None:
        super().__init__(core, proof, self._jobs, strict)
        self.core, self.proof, self.disturbances = core, proof, disturbances
        self._tests = Enclosure(cell_tests(core), [v.symbol for v in (*core.states, *disturbances)])
        self._images: dict[tuple[int, bool], list[_Way]] = {}  # By action, and whether the rank is 0.
        self._highest = np.empty(0)  # The highest rank under each node of the tree. No rank counts as infinite.

    def _jobs(self) -> Iterator[Job]:
        core, cells = self.core, self.proof.cells
        low, high = leaves(cells.tree, core.states)
        self._require_well_formed(len(low))
        self._highest = cells.tree.highest(np.where(cells.rank < 0, np.inf, cells.rank))
        on_limits = [] if cells.slack.any() else [rest for rest in rests_of(core) if rest.holds(low, high).any()]
        for a, action in enumerate(core.actions):
            for held in np.unique(cells.rank[cells.keeps[:, a]] == 0).tolist():
                self._images[a, held] = [self._image(rest, action, held) for rest in (Rest((), core), *on_limits)]
        work = work_of(self._tests.tape) + sum(images[0].image.work for images in self._images.values())
        yield partial(self._require_starts, low, high)
        ranked = np.flatnonzero(cells.rank >= 0)  # Nothing is said of the others.
        for part in batches(len(ranked), work):
            yield partial(self._check, ranked[part], low[ranked[part]], high[ranked[part]])

    def _require_well_formed(self, count: int) -> None:
        core, proof, cells, task = self.core, self.proof, self.proof.cells, self.core.tasks[0]
        fits = cells.rank.shape == (count,) and cells.keeps.shape == cells.after.shape == (count, len(core.actions))
        require(fits and (cells.after[cells.keeps] >= 0).all(), "the rows do not match the cells")
        require(max(cells.rank.max(), cells.after.max()) <= MAX_RANK, "a rank is too high")
        require(cells.axes is None and proof.level is None, "the rows do not suit a table")
        suits = task.decay is None and can_integrate(core) and 0 < proof.substeps <= MAX_SUBSTEPS
        require(suits, "no table suits the model")
        require_margins(core, cells.tree, cells.slack)
        counts = (proof.delta, proof.floor) == (1, 0) and proof.top is not None
        holds = proof.delta is proof.floor is proof.top is None and cells.rank.max() <= 0
        require(holds if task.goal is None else counts, "delta, floor, top or the ranks do not suit the task")

    def _require_starts(self, low: np.ndarray, high: np.ndarray) -> None:
        cells = self.proof.cells
        ranks = cells.rank[cells_of_starts(self.core, cells.tree, cells.slack, low, high)]
        require((ranks >= 0).all(), "a start is not certified")
        require(int(ranks.max(initial=0)) <= (self.proof.top or 0), "a start has a rank above the stated top")

    def _check(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        core, cells = self.core, self.proof.cells
        low, high, owner = around(core.states, cells.slack, low, high)
        rows, rank = rows[owner], cells.rank[rows[owner]]
        need, final, *whens = self._tests.on(*joined(low, high, pieces_of(self.disturbances, ())[0]))
        offered, needed = Truth(*np.transpose(whens, (1, 2, 0))), need.possible

        # The rest of hypothesis 1.
        require(final.sure[rank == 0].all(), "a cell of rank 0 is not inside the goal, or the set to be kept")

        for (a, held), ways in self._images.items():
            chosen = needed & cells.keeps[rows, a] & offered.possible[:, a] & ((rank == 0) == held)
            self._confirm_rows(a, ways, rows[chosen], low[chosen], high[chosen])

        # Hypothesis 3. From a goal that may be left again, any action that keeps will do.
        free = (rank == 0) & core.promise.returns_to_goal
        descends = (self.proof.descends[rows] | (cells.keeps[rows] & free[:, None])) & ~self.struck[rows]
        harmless = (descends | ~offered.possible)[needed]
        covered = some_offered(core, harmless, offered.sure[needed])
        require(covered.all(), "some certified states are left without an action")
        require(core.tasks[0].require == "some" or harmless.all(), "not every action descends")

    def _image(self, rest: Rest, action: Action, held: bool) -> _Way:
        core, exact = rest.core, self.proof.cells.slack == 0
        axes = [axis for axis in unmoved(core, action) if exact[axis]]
        if core.time == "step" and core.samples == 1:
            return _Way(rest, _StepImage(core, action, self.disturbances), axes)
        return _Way(rest, _FlowImage(core, action, self.disturbances, held, self.proof.substeps), axes)

    def _ends_low_enough(self, way: _Way, low: np.ndarray, high: np.ndarray, bound: np.ndarray) -> np.ndarray:
        """Whether the action is admissible from each box, and ends in the goal or in cells of at most that rank."""
        cells = self.proof.cells
        fine, ends = way.image.of(low, high)
        keep_in_place(self.core, way.unmoved, low[ends.source], high[ends.source], ends.low, ends.high)
        end_low, end_high, end = around(self.core.states, cells.slack, ends.low, ends.high)
        source = ends.source[end]
        too_high, _ = cells.tree.meeting(end_low, end_high, lambda box, node: self._highest[node] > bound[source[box]])
        fine[source[too_high]] = False
        return fine

    def _confirm_rows(self, a: int, ways: list[_Way], rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """Hypothesis 2, for one action. Any way that applies to a box may show it."""

        def holds(which: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
            fine, bound = np.zeros(len(which), bool), self.proof.cells.after[rows[which], a]
            for way in ways:
                if (tried := ~fine & way.rest.holds(low, high)).any():
                    fine[tried] = self._ends_low_enough(way, low[tried], high[tried], bound[tried])
            return fine

        for box in unconfirmed(holds, low, high, self.core.states):
            (admissible,), _ = ways[0].image.of(low[box][None], high[box][None])
            fault = "may end in a cell that is not certified, or is above the stated rank,"
            self.strike(rows[box], a, fault if admissible else "is not admissible", low[box], high[box])
