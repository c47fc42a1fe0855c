"""Descent on the formulation's own Lyapunov function, shown by rules on the whole region or cell by cell."""

from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

import numpy as np

from safeagent.certificate.fields import Singles
from safeagent.certificate.proof import CellProof, Cells, Drops
from safeagent.certificate.tube import Image
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.graph import Expr


def single_above(number: Fraction) -> float:
    """The first single-precision number that is no less than `number`."""
    if number > float(np.finfo(np.float32).max):
        return np.inf
    nearest = np.float32(float(number))
    return float(nearest if float(nearest) >= number else np.nextafter(nearest, np.float32(np.inf)))


@dataclass(frozen=True, eq=False)
class DropCells(Cells):
    """With a goal, the `Drops` of each action that keeps."""

    least: Singles | None = None
    most: Singles | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Descent(CellProof):
    """The certified region is: safe, in range, and L <= level."""

    method: Literal["map", "flow"]  # The cells are proved by one enclosure of a map, or by the validated flow.
    cells: DropCells
    ruled: tuple[int, ...] = ()  # Actions that lemmas prove on the whole region. The cells prove the others.
    images: tuple[Image, ...] = ()  # For ruled actions that need no lemmas.
    barriers: tuple[int, ...] = ()  # Ruled actions whose lemmas are those of check/rules/barrier.py.
    shards: int = 1  # Into how many pieces a cell is cut, with its margin, along each axis that has one.
    parts: tuple[int, ...] = ()  # Into how many pieces the range of each disturbance is cut.
    shear: bool = False  # The flow is followed in the coordinates of check/rules/shear.py.

    uses_lyapunov: ClassVar[bool] = True

    @property
    def least_delta(self) -> float:
        """What stands for delta in `DropCells.least`, which is in single precision. It means a drop of delta."""
        return single_above(self.delta or Fraction(0))

    @property
    def cell_values(self) -> np.ndarray:
        return np.zeros(len(self.cells.keeps))

    def value(self, task: Task, cell_value: Expr) -> Expr | None:
        return task.lyapunov

    def certified(self, task: Task, cell_value: Expr) -> Expr:
        level = task.level or (None if self.level is None else g.const(self.level))
        return g.TRUE if task.lyapunov is None or level is None else g.le(task.lyapunov, level)

    @property
    def highest(self) -> Fraction | None:
        return self.level

    def drops(self, core: Core) -> Drops:
        cells, unbounded = self.cells, np.full(self.cells.keeps.shape, np.inf)
        return Drops(unbounded if cells.least is None else cells.least, unbounded if cells.most is None else cells.most)

    def _descends(self) -> np.ndarray:
        cells = self.cells
        return cells.keeps if cells.least is None else cells.keeps & (cells.least >= self.least_delta)
