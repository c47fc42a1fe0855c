"""The post-image of cells: the one place where the prover takes cells through actions.

`rows.py` reads the result for what happens to L, and `synthesis/table_image.py` for where the states go.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from safeagent.check.rules.program import Program
from safeagent.check.steps.covers import joined
from safeagent.model.core import Core
from safeagent.model.graph import Expr
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.flow import Flow, Outcome
from safeagent.numeric.tape import cost
from safeagent.prove import schedule


def one_step(core: Core) -> bool:
    """Whether an action is one step of a map, which needs one enclosure and no flow."""
    return core.time == "step" and core.samples == 1


def room(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """What is added to a flow's bounds, so that the checker can repeat them."""
    return np.asarray(np.nan_to_num((high - low) * schedule.ROOM_FOR_THE_CHECKER, nan=0, neginf=0, posinf=0))


class StepImage:
    """Groups of expressions about one step of a map, all of one length, enclosed together.

    `focus` is a predicate whose doubt tells which side of a cell to cut. `given` may be assumed.
    """

    def __init__(
        self, groups: Sequence[Sequence[Expr]], inputs: Sequence[Expr], focus: Expr | None = None,
        given: Sequence[Expr] = (),
    ) -> None:  # fmt: skip
        roots = [root for group in groups for root in group]
        self._groups, self._roots, self._focused = len(groups), len(roots), focus is not None
        self._tape = record(roots if focus is None else [*roots, focus], inputs, given=given)
        self.cost = cost(self._tape)

    def __call__(self, low: np.ndarray, high: np.ndarray, disturbances: np.ndarray) -> tuple[np.ndarray, ...]:
        """Lower and upper bounds as (groups, expressions, cells), and the blame of each side as (cells, sides)."""
        found = enclose(self._tape, *joined(low, high, disturbances), blame=self._focused)
        shape = (self._groups, self._roots // max(1, self._groups), len(low))
        least, most = (ends[: self._roots].reshape(shape) for ends in (found.low, found.high))
        return least, most, found.blame[: low.shape[1]].T


class FlowImage:
    """The validated flows of some actions, by number. `cost` is the work for one cell."""

    def __init__(self, programs: Mapping[int, Program], substeps: int) -> None:
        self.flows = {a: Flow(program, substeps) for a, program in programs.items()}
        self.cost = sum(flow.cost for flow in self.flows.values())

    def __call__(
        self, low: np.ndarray, high: np.ndarray, disturbances: np.ndarray, wanted: np.ndarray,
        order: Sequence[int] | None = None, pieces: bool = False,
    ) -> Iterator[tuple[int, np.ndarray, Outcome]]:  # fmt: skip
        """For each action in turn: the cells for which it is `wanted` by then, and what it does from those."""
        for a in self.flows if order is None else order:
            if len(cells := np.flatnonzero(wanted[:, a])):
                yield a, cells, self.flows[a].push(low[cells], high[cells], disturbances, pieces)
