"""How much an agent may do other than descend, and the bound on time that is left."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple

from safeagent.certificate import CellProof
from safeagent.certificate.plans import Plans
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.model.graph import FALSE, Expr
from safeagent.shield.error_bound import larger, smaller
from safeagent.shield.table import UNBOUNDED

MAX_SETTING = 10**15  # Counts up to this are exact as doubles.
ANY = g.const(2 * UNBOUNDED)  # A required drop that every action that keeps has.


class Progress(NamedTuple):
    """What a proof says of the way to the goal. A bound of None is infinite."""

    delta: Fraction
    floor: Fraction
    top: Fraction | None  # The highest L with which a run to the goal begins,
    highest: Fraction | None  # and the highest that it can meet.
    steps_from: Callable[[Fraction | None], int | None]


def progress_of(core: Core, proof: CellProof | Plans) -> Progress | None:
    """None if the first task, of which this is the proof, has no goal."""
    if proof.delta is None or proof.floor is None:
        return None
    all_start = core.tasks[0].starts is None and proof.uses_lyapunov  # Every safe state is a start.
    highest = proof.top if all_start else proof.highest
    top = highest if core.promise.returns_to_goal else proof.top
    return Progress(proof.delta, proof.floor, top, highest, proof.steps_from)


@dataclass(frozen=True)
class Freedom:
    """The parameters of one rule: an action is allowed if it keeps, and its proved drop is at least what is required.

    That is δ, less what `free_steps`, `budget` and `probability` grant, but never less than `deadline` needs.
    A deadline alone grants all that it can.
    """

    free_steps: int = 0
    budget: float | None = None
    deadline: int | None = None
    probability: float | None = None

    def __post_init__(self) -> None:
        for name, kind in {"free_steps": Integral, "budget": Real, "deadline": Integral, "probability": Real}.items():
            value: Any = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            fits = is_number and 0 <= value <= MAX_SETTING
            if not fits and (value is not None or name == "free_steps"):
                what = "a whole number" if kind is Integral else "a number"
                raise ModelError(f"{name}={value!r:.30}: give {what} from 0 to {MAX_SETTING:.0e}.")
        if self.probability is not None and not 0 < self.probability <= 1:
            raise ModelError(f"probability={self.probability}: the chance of a forced descent is above 0, up to 1.")

    @property
    def _by_chance(self) -> bool:
        return self.probability is not None and self.probability < 1

    def is_free(self, end: Expr, coin: Expr) -> Expr:
        """Whether an action that would end at the count `end` need not descend, and costs no budget."""
        if self.deadline is not None and self == Freedom(deadline=self.deadline):
            return g.TRUE
        lucky = g.le(g.const(float(self.probability or 1)), coin) if self._by_chance else FALSE
        return g.any_of(g.le(end, int(self.free_steps)) if self.free_steps else FALSE, lucky)

    def required(self, progress: Progress, due: Fraction, end: Expr, spent: Expr, coin: Expr, value: Expr) -> Expr:
        """The least drop allowed to an action that owes the drop `due`, from a state where L <= `value`."""
        least = owed = above(due)
        if self.budget:
            least = owed - larger(g.const(float(self.budget)) - spent, g.ZERO)
        least = g.ite(self.is_free(end, coin), ANY, least)
        if self.deadline is None:
            return least
        affordable = progress.floor + (int(self.deadline) - end) * progress.delta  # From here descent is still in time.
        needed = value - affordable
        if progress.highest is not None:
            needed = g.ite(g.le(g.const(progress.highest), affordable), ANY, needed)
        # A whole action that descends is as much in time as the state it starts from.
        return larger(least, smaller(needed, owed) if due == progress.delta else needed)

    def _with_budget(self, progress: Progress, value: Fraction | None) -> int | None:
        return progress.steps_from(None if value is None else value + Fraction(float(self.budget or 0)))

    def bound(self, progress: Progress, value: Fraction | None) -> int | None:
        """How many actions reach the goal from a state with L <= `value`, whatever the agent does."""
        steps = self._with_budget(progress, progress.highest if self.free_steps else value)
        granted = None if steps is None or self._by_chance else int(self.free_steps) + steps
        if self.deadline is None or (strict := progress.steps_from(value)) is None:
            return granted
        deadline = max(int(self.deadline), strict)
        return deadline if granted is None or self == Freedom(deadline=self.deadline) else min(deadline, granted)

    def tail(self, progress: Progress, steps: int) -> float:
        """A bound on the chance of not being in the goal after `steps` actions (Perkins 2002, Theorem 8.2)."""
        if (bound := self.bound(progress, progress.top)) is not None and steps >= bound:
            return 0.0
        run = self._with_budget(progress, progress.highest)
        if self.probability is None or not self._by_chance or not run:
            return 1.0
        # Any `run` forced descents in a row reach the goal.
        return math.exp(max(0, steps - self.free_steps) // run * math.log1p(-(float(self.probability) ** run)))


def above(number: Fraction) -> Expr:
    """The least double that is at least `number`."""
    return g.const(-exact.float_below(-number))
