"""A Lyapunov function that is a table: each cell's rank counts the actions left (Perkins 2002, Theorem 5.9)."""

from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

import numpy as np

from safeagent.certificate.fields import Integers
from safeagent.certificate.proof import CellProof, Cells, Drops
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.graph import Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class RankCells(Cells):
    rank: Integers  # (cells): the number of actions that suffice, or -1 outside the certified region.
    after: Integers  # (cells, actions): the highest rank that an action that keeps can end in, with 0 for the goal.


@dataclass(frozen=True, eq=False, kw_only=True)
class Ranks(CellProof):
    """One table covers both tasks of a property that goes on in the goal: the cells of rank 0 are held."""

    method: Literal["table"] = "table"
    cells: RankCells

    region_in_words: ClassVar[str | None] = "the cells of a table"

    @property
    def cell_values(self) -> np.ndarray:
        return self.cells.rank

    def value(self, task: Task, cell_value: Expr) -> Expr | None:
        return cell_value

    def certified(self, task: Task, cell_value: Expr) -> Expr:
        return g.le(-cell_value)

    @property
    def highest(self) -> Fraction | None:
        return Fraction(int(self.cells.rank.max()))

    def drops(self, core: Core) -> Drops:
        rank, after = self.cells.rank, self.cells.after
        unbounded = np.full(after.shape, np.inf)
        if self.delta is None:
            return Drops(unbounded, unbounded)
        least = (np.maximum(rank, 1)[:, None] - after).astype(float)
        if not core.promise.ends_at_goal:  # Rank 0 is the goal, where the task goes on.
            least[rank == 0] = np.where((after[rank == 0] == 0) | core.promise.returns_to_goal, np.inf, -np.inf)
        return Drops(least, unbounded)

    def _descends(self) -> np.ndarray:
        """It ends at a lower rank or, from rank 0, stays there."""
        cells = self.cells
        return cells.keeps & (cells.after < np.maximum(cells.rank, 1)[:, None])
