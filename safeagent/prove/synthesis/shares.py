"""What `synthesize` can do for a share of the starts: a table that misses some, or a function found for a few."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate, Ranks
from safeagent.check.rules.horizon import actions_within
from safeagent.check.rules.program import bounded_noise, can_integrate
from safeagent.check.steps import table
from safeagent.check.steps.volumes import Blocks
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.prove.outcomes import Undecided
from safeagent.prove.rows import dimension
from safeagent.prove.schedule import MOST_TABLE_STATES
from safeagent.prove.share import nested, schedule
from safeagent.prove.share.choice import share_by_tubes
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question, ShareMethod
from safeagent.prove.synthesis.refinement import Progress, Round
from safeagent.prove.synthesis.tables import TableSearch, searches
from safeagent.prove.tasks import Findings, TaskProver
from safeagent.prove.verdict import Proved, Verdict


@dataclass(eq=False)
class _ShareRound(Round):
    """Cells are cut where the volume of the starts that are missed goes."""

    narrowing: Narrowing

    @cached_property
    def missed(self) -> np.ndarray:
        return (self.rank < 0) | (self.rank > actions_within(self.narrowing.core))

    @cached_property
    def mass(self) -> np.ndarray:
        """About what share of the starts each cell holds. It is taken to be full of them, within their hull."""
        space, cells, found = self.narrowing.space, self.cells, np.zeros(len(self.cells))
        hull, rows = space.states(space.outer), cells.flags.start
        least, most, plain = hull.low.min(0), hull.high.max(0), ~space.whole | space.integer
        sides = np.minimum(cells.high[rows], most) - np.maximum(cells.low[rows], least) + space.integer
        found[rows] = (sides.clip(min=0) / space.scale)[:, plain].prod(1)
        return found / (found.sum() or 1)

    @property
    def share(self) -> float:
        return float(1 - self.mass[self.missed].sum())

    def _flow(self) -> np.ndarray:
        """How much of the missed starts passes each cell, if it spreads evenly over the missed cells that follow."""
        from scipy.sparse import csr_array  # scipy takes a while to import.

        graph, count, rows = self.game.graph, len(self.cells), np.flatnonzero(self.missed)
        firsts = graph.forward[:: self.game.degrees.shape[1]]
        links = csr_array((np.ones(len(graph.targets), np.float32), graph.targets, firsts), (count, count))[rows][
            :, rows
        ]
        ways, moving, passed = np.maximum(links.sum(1), 1), self.mass[rows].astype(np.float32), np.zeros(count)
        for _ in range(schedule.FLOW_STEPS):
            budget.consult()
            passed[rows] += moving
            moving = (moving / ways) @ links
        return passed

    def _purposes(self, earlier: Progress) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        found = bool(self.progress.held or self.progress.region)
        if found:
            passed = self._flow()
            yield (passed > 0) & ~self.game.hopeless, passed**schedule.WEIGHT_OF_FLOW * self.cells.sizes, 2
        if not found or len(self.cells) < schedule.CELLS_FOR_ALL_PURPOSES or (self.missed & (self.rank >= 0)).any():
            yield from super()._purposes(earlier)


class _Tables:
    """Rival searches, which take turns."""

    def __init__(self, question: Question) -> None:
        self.question, core = question, question.narrowing.core
        self._rivals = searches(core, bounded_noise(core, None), question.effort)
        self._rounds: dict[TableSearch, _ShareRound] = {}
        self._history: dict[TableSearch, list[tuple[int, float]]] = {search: [] for search in self._rivals}

    def grow(self, aim: float) -> bool:
        """Until one certifies about that share. False if they stop growing, or time is up, before then."""
        with suppress(budget.OutOfBudget):
            while rivals := [search for search in self._rivals if not search.ended]:
                (search := min(rivals, key=lambda each: each.spent)).step()
                if (last := search.last) is None:
                    continue
                now = _ShareRound(last.cells, last.game, last.lag, self.question.narrowing)
                search.last = self._rounds[search] = now
                self.question.effort.progress(now.share)
                if now.share >= min(1, aim):
                    return now.share < 1
                self._history[search].append((len(now.cells), now.share))
                before = max(
                    (share for cells, share in self._history[search] if 4 * cells <= len(now.cells)), default=0
                )
                if before > 0 and now.share < before * (1 + schedule.CLOSE_ENOUGH):
                    break
        return False

    @property
    def best(self) -> tuple[TableSearch, _ShareRound]:
        if not self._rounds:
            raise Undecided("No table was begun.")
        return max(self._rounds.items(), key=lambda pair: pair[1].share)

    def narrowed(self) -> Formulation:
        """With the safe starts that are measured only in cells with a rank, which under `within` is low enough."""
        (search, last), narrowing = self.best, self.question.narrowing
        if not (missed := last.cells.flags.start & last.missed).any():
            return narrowing.formulation
        core, size = narrowing.core, np.abs(narrowing.space.states(narrowing.space.outer)).max((0, 1))
        margin = 2 * search.image.slack + schedule.MARGIN * size + np.finfo(float).tiny
        low, high, _ = table.around(core.states, margin, last.cells.low[missed], last.cells.high[missed])
        return narrowing.avoiding(Blocks(low, high), g.all_of(core.tasks[0].safe, core.in_range))

    def proof(self) -> Ranks:
        search, last = self.best
        search.best, top = last, last.rank[last.cells.flags.start & ~last.missed].max(initial=0)
        proof, promise = search.proof(), search.core.promise
        cells, most = proof.cells, math.inf if promise.returns_to_goal else actions_within(search.core)
        keeps = cells.keeps & (cells.after <= most) & (cells.rank <= most)[:, None]  # A shield falls back beyond that.
        rank, after = np.where(cells.rank <= most, cells.rank, -1), np.where(keeps, cells.after, -1)
        cells = replace(cells, keeps=keeps, rank=rank, after=after)
        return replace(proof, cells=cells, top=Fraction(int(top)) if promise.has_goal else None)


def is_small_for_a_table(core: Core) -> bool:
    few = dimension(core) - sum(state.delayed for state in core.states) < MOST_TABLE_STATES
    return few and can_integrate(core) and core.clock is None and not core.noises


def by_table(question: Question) -> Verdict:
    """Boxes cannot name all that a table certifies. If they fall short of enough, the table aims higher."""
    tables, aim, space = _Tables(question), question.enough + schedule.LOST_TO_BOXES, question.narrowing.space
    deadline = time.monotonic() + (budget.seconds_left(schedule.SEARCHING) or math.inf)
    while True:
        with budget.limited(deadline - time.monotonic()):
            may_go_on = tables.grow(aim)
        formulation = tables.narrowed()
        if not may_go_on or (lacking := question.enough - space.measure(formulation.core).at_least) <= 0:
            break
        aim = tables.best[1].share + lacking + schedule.LOST_TO_BOXES
    core, proof = formulation.core, tables.proof()
    del tables  # The check needs the memory.
    lemmas = TaskProver(core, table.motion(core), question.effort, Findings()).side_lemmas(None, None)
    return question.complete(Certificate(formulation, (), (replace(proof, lemmas=lemmas),)))


def by_a_function(question: Question) -> Verdict:
    """Find a function for a few starts, whose region is as large as can be, and then take all the starts in that."""
    verdict = None
    for tried, family in enumerate(nested.seeds(question.narrowing)):
        with budget.limited(budget.seconds_left(1 / (1 + schedule.SEEDS - tried))):
            if isinstance(verdict := question.prove(family(schedule.SIZE_OF_A_SEED)), Proved):
                break
    if not (isinstance(verdict, Proved) and verdict.certificate.tasks[0].uses_lyapunov):
        raise Undecided("No function was found.")
    start = question.narrowing.formulation.tables()["task"].get("start")
    found = Narrowing(verdict.certificate.formulation.replace(task={"start": start}))
    return nested.by_levels(replace(question, narrowing=found, prove=question.verify))


def share_methods(core: Core, method: str) -> list[ShareMethod]:
    """Those that apply, likeliest first. `method` is that of `synthesize`."""
    if core.risk is not None or core.by_chance:
        return [nested.by_boxes]
    if method != "auto" and core.within is None:
        return [by_table if method == "table" else by_a_function]
    tables: list[ShareMethod] = [by_table] * is_small_for_a_table(core)
    if core.within is not None:
        return [*tables, share_by_tubes] if core.promise.has_goal else [share_by_tubes, *tables, nested.by_boxes]
    found = [by_a_function, *tables] if core.time == "continuous" else [*tables, by_a_function]
    return [*found, share_by_tubes, nested.by_boxes]
