"""Proofs that a promise fails with no more than some probability."""

from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

from safeagent.certificate.fields import Doubles, Exact
from safeagent.certificate.proof import TaskProof


@dataclass(frozen=True, eq=False, kw_only=True)
class RiskProof(TaskProof):
    """The two bounds hold from every start, under the proof's own policy, whatever the disturbances do."""

    risk: float
    expected_steps: float | None  # Actions until the goal, a failure or the end of `within`. None: no bound.
    reach: Exact  # Gaussian noise is followed for this many deviations. A larger draw counts as a failure.
    substeps: int = 1  # For each sample of a flow.


@dataclass(frozen=True, eq=False, kw_only=True)
class RiskTable(RiskProof):
    """A supermartingale that is constant on each cell of an even grid.

    Under `within` there is a table for each action that is left, and the checker works them out again from the last.
    Otherwise there is one, which is given.
    """

    method: Literal["risk table"] = "risk table"
    cells: tuple[int, ...]  # Into how many the range of each state is cut.
    bins: int  # Into how many each continuous noise is cut, unless it is simply added to a state.
    risks: Doubles | None = None
    steps: Doubles | None = None

    region_in_words: ClassVar[str | None] = "the cells of a table of risks"


@dataclass(frozen=True, eq=False, kw_only=True)
class NearlyLinear(RiskProof):
    """One action, taken for `samples` samples, keeps the loop in a box where it is linear but for a small remainder."""

    method: Literal["nearly linear"] = "nearly linear"
    action: int
    samples: int
    low: Doubles  # The box, over the states and then the inputs.
    high: Doubles

    region_in_words: ClassVar[str | None] = "the runs that set out from the starts"


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpectedDescent(RiskProof):
    """Under one action, the task's own L, plus `bonus` outside the goal, is a supermartingale but for `drift`."""

    method: Literal["expected descent"] = "expected descent"
    action: int
    at_start: Exact  # L is at most this on the starts.
    ceiling: Exact | None  # Up to this value of L the state is safe. None: it always is.
    drift: Exact  # In each sample.
    bonus: Exact = Fraction(0)
    edges: tuple[tuple[Exact, ...], ...] | None = None  # Of the bins of each noise. None: its exact moments serve.
    order: int = 1  # Of the Taylor polynomial of a flow.

    region_in_words: ClassVar[str | None] = "the runs that set out from the starts"
