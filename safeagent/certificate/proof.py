"""What every kind of proof of a task can say for itself. Shields, reports and agents read proofs through this."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from safeagent.certificate.fields import Doubles, Exact, Flags, InvalidCertificate
from safeagent.certificate.pointwise import Proof
from safeagent.certificate.tree import Tree
from safeagent.model.core import Core, Task
from safeagent.model.graph import Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class TaskProof:
    """Evidence for a task, with the numbers from which its bound on time follows."""

    level: Exact | None = None  # Of the Lyapunov function L, around the certified region. None: no limit.
    delta: Exact | None = None  # The least drop in L over a descending action. None without a goal, as are:
    floor: Exact | None = None  # L > floor on certified states outside the goal.
    top: Exact | None = None  # L <= top on every start outside the goal. None if L is unbounded there.
    lemmas: dict[str, Proof] = field(default_factory=dict)  # For the pointwise obligations, by name.

    # Whether it uses the formulation's Lyapunov function, and so proves one task. If not, it proves all of them.
    uses_lyapunov: ClassVar[bool] = False
    region_in_words: ClassVar[str | None] = None  # None: the region is a level set of the formulation's function.

    def __post_init__(self) -> None:
        if self.delta is not None and self.delta <= 0:
            raise InvalidCertificate("delta is not positive.")

    def steps_from(self, value: Fraction | None) -> int | None:
        """How many descending actions reach the goal from a certified state with L <= value."""
        if value is None or self.delta is None or self.floor is None:
            return None
        return max(0, math.ceil((value - self.floor) / self.delta))


@dataclass(frozen=True, eq=False)
class Cells:
    """What each action does from each leaf of `tree`.

    Look up z = axes @ measured state (the state itself if `axes` is None), with angles wrapped and z clipped to
    the root box. The row found holds for every certified state within sensor error of the measurement: each leaf
    was proved with a margin of `slack`, which also covers the rounding of that product. A row says nothing about
    states outside the certified region, inside the goal or outside the task's `where`, nor about an action where
    its `when` is false.
    """

    tree: Tree
    slack: Doubles
    keeps: Flags  # (cells, actions): it is admissible, and ends in the goal or the certified region.
    axes: Doubles | None = field(default=None, kw_only=True)


class Drops(NamedTuple):
    """Bounds, as (cells, actions), on how far L falls over an action that keeps."""

    least: np.ndarray  # Unless it enters the goal. +inf: it surely does, or nothing is asked of it but to keep.
    most: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class CellProof(TaskProof, ABC):
    """A proof that says which actions are allowed in each cell of a tree, and so can be run as a shield."""

    cells: Cells
    substeps: int = 1  # Validated steps for each sample of a flow.

    def cell_of(self, states: np.ndarray) -> np.ndarray:
        """For each of (count, states) points, with its angles wrapped, the cell that it is looked up in."""
        z = states if self.cells.axes is None else states @ self.cells.axes.T
        point, leaf = self.cells.tree.meeting(z, z)
        cells = np.empty(len(z), np.int64)
        cells[point] = leaf
        return cells

    @property
    @abstractmethod
    def cell_values(self) -> np.ndarray:
        """One number for each cell, which `value` and `certified` may read."""

    @abstractmethod
    def value(self, task: Task, cell_value: Expr) -> Expr | None:
        """L at a state whose cell holds `cell_value`. None if there is no such function."""

    @abstractmethod
    def certified(self, task: Task, cell_value: Expr) -> Expr:
        """The condition that a safe state in range, whose cell holds `cell_value`, is in the certified region."""

    @property
    @abstractmethod
    def highest(self) -> Fraction | None:
        """A bound on L over the certified region, if there is one."""

    @abstractmethod
    def drops(self, core: Core) -> Drops: ...

    @abstractmethod
    def _descends(self) -> np.ndarray: ...

    @cached_property
    def descends(self) -> np.ndarray:
        """(cells, actions): the action enters the goal or lowers L by delta. With no goal: it keeps."""
        return self._descends()
