"""A table whose cells each hold a plan: a list of actions that leads to the goal, or to cells of a lower rank."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from safeagent.certificate.fields import Bytes, Doubles, Graph, Integers
from safeagent.certificate.proof import TaskProof
from safeagent.certificate.tree import Tree


@dataclass(frozen=True, eq=False, kw_only=True)
class Plans(TaskProof):
    """A measurement is looked up in `tree`. The plan found holds for every state within `slack` of its cell.

    L counts the actions left: delta is 1, floor is 0, and top is the highest rank on a start.
    """

    method: Literal["plans"] = "plans"
    tree: Tree
    slack: Doubles
    rank: Integers  # By cell: the number of actions that suffice, or -1 if it has no plan.
    lengths: Integers  # By cell: the actions in its plan.
    actions: Bytes  # The plans, one after another.
    generators: int
    substeps: int
    guide: Graph  # One function of the state, which is low on the way to the goal. Nothing rests on it.

    region_in_words: ClassVar[str | None] = "the cells of a table of plans, and the tubes of those"

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths, dtype=np.int64)

    def plan(self, cell: int) -> np.ndarray:
        return self.actions[self._ends[cell] - self.lengths[cell] : self._ends[cell]].astype(np.int64)

    def plan_from(self, measurement: np.ndarray) -> np.ndarray:
        """With its angles wrapped. The plan is empty if its cell has no rank."""
        (cell,) = self.tree.meeting(measurement[None], measurement[None])[1]
        return self.plan(cell)

    @property
    def highest(self) -> Fraction:
        return Fraction(int(self.rank.max()))
