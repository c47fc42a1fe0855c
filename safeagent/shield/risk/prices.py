"""What each action costs of the risk.

With V and Q as in `check/risk/table.py`, an episode's budget is V(x) plus a *spare* part, which starts as the stated
risk less V(start). An action has the price Q(x, a) - V(x), is allowed if the spare part covers that, and is paid from
it. The expected budget after the action is then at most Q + spare - price, which is the budget before. A run that has
failed has a budget of at least 1, so whatever the agent does, it fails with no more than the stated risk (Ville's
inequality). The policy's own action has no price, so some action is always allowed.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskProof, RiskTable
from safeagent.check.risk.grid import Axis
from safeagent.check.risk.table import Bellman, Stage, chain_of
from safeagent.check.rules.obligations import starts_of
from safeagent.check.rules.program import near_seams
from safeagent.check.steps.enclosure import up
from safeagent.check.steps.intervals import EPS
from safeagent.compiling.jit import lean_kernel
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.shield.risk.values import WithinError

Array = np.ndarray


def _exact_cell(axis: Axis, value: float, first: int, last: int) -> int:
    """The cell of a real state that is so near an edge that it may be any from `first` to `last`."""
    state, x = axis.state, g.const(Fraction(value))
    assert state.low is not None and state.high is not None
    if axis.saturates and exact.holds(g.le(x, state.low)):
        return -1
    if x is state.high:
        return axis.cells - (not axis.saturates)
    return first + sum(bool(exact.holds(g.le(state.low + k * axis.width, x))) for k in range(first + 1, last + 1))


def _slots_along(axis: Axis, values: Array) -> Array:
    first, last = axis.span(*(np.rint(values) if axis.state.integer else values,) * 2)
    if len(doubtful := np.flatnonzero((first != last) & (last - first <= 2))):
        _, one, which = np.unique(values[doubtful], return_index=True, return_inverse=True)
        cells = [_exact_cell(axis, float(values[row]), int(first[row]), int(last[row])) for row in doubtful[one]]
        first[doubtful] = np.array(cells)[which]
    return axis.slot_of(first)


@lean_kernel
def _plain_slots(axes: Array, states: Array, slots: Array) -> bool:
    """The slot of each state that is in range and clear of the edges of its cell, or else -1. Says if all are so.

    Each row of `axes` is where the first cell begins, its width, the cells, the slots, and the doubt in cells.
    """
    plain = True
    for row in range(len(states)):
        slot = 0
        for k in range(len(axes)):
            place, cells, doubt = (states[row, k] - axes[k, 0]) / axes[k, 1], axes[k, 2], axes[k, 4]
            if not (0 < place < cells and doubt < place - np.floor(place) < 1 - doubt):
                slot, plain = -1, False
                break
            slot = slot * int(axes[k, 3]) + int(place) + (axes[k, 3] > cells)
        slots[row] = slot
    return plain


def _plain_axis(axis: Axis) -> tuple[float, ...]:
    """The doubt is far more than the rounding of the first two numbers, and of a place that is found from them."""
    (low, high), width = axis.state.box, exact.nearest(axis.width)
    return (
        low - axis.state.integer / 2,
        width,
        axis.cells,
        axis.slots,
        64 * EPS * (abs(low) + abs(high) + width) / width,
    )


def _fits_a_start(core: Core) -> Callable[[Array], Array]:
    """Whether some state within sensor error of a measurement may be a start."""
    starts = (g.all_of(s.condition, *(v.contains() for v in s.ranges)) for s in starts_of(core, core.tasks[0]))
    test = WithinError(core, near_seams(core, [g.any_of(*starts)]))
    return lambda states: test(states)[:, 0] != 0


class TablePrices:
    """Prices by the slot of the measurement. Each holds for every state within sensor error of it."""

    def __init__(self, core: Core, proof: RiskTable) -> None:
        bellman = Bellman(chain := chain_of(core, proof))
        self._grid, self.samples = chain.grid, core.within_samples
        self._axes = np.array([_plain_axis(axis) for axis in chain.grid.axes])

        def prices(stage: Stage) -> Array:
            budget.reserve(40 * len(core.actions) * chain.grid.size)
            price = bellman.near(up(stage.after - stage.risks) * chain.offered.possible).T
            single = price.astype(np.float32)
            return np.where(single < price, np.nextafter(single, np.float32(np.inf)), single)

        if proof.risks is not None:
            stage = bellman.stage(proof.risks, core.samples)._replace(risks=proof.risks)
            self._prices = prices(stage)[None]
        else:
            count = -(-(self.samples or 0) // core.samples)
            self._prices = np.empty((count, chain.grid.size, len(core.actions)), np.float32)
            for done, (_, stage) in enumerate(bellman.stages(), 1):
                self._prices[count - done] = prices(stage)
        (self._risks,) = bellman.near(stage.risks[None])
        self._fits_a_start, self._at_a_start = _fits_a_start(core), proof.risk
        self._blurs = any(x.sensor for x in core.states)

    def _slots(self, states: Array) -> Array:
        slots = np.empty(len(states), np.int64)
        if not _plain_slots(
            self._axes, np.ascontiguousarray(states, float).reshape(len(states), len(self._axes)), slots
        ):
            columns = zip(self._grid.axes, states[slots < 0].T, strict=True)
            slots[slots < 0] = np.ravel_multi_index([_slots_along(*each) for each in columns], self._grid.shape)
        return slots

    def risk_from(self, states: Array) -> Array:
        """For going states, as (count, states): the risk of an episode that begins there.

        A measurement that fits a start is taken to be of one.
        """
        risks = np.asarray(self._risks[self._slots(states)])
        return np.where(self._fits_a_start(states), risks.clip(max=self._at_a_start), risks) if self._blurs else risks

    def of(self, states: Array, steps: Array) -> Array:
        """(count, actions): the prices after this many actions."""
        return np.asarray(self._prices[np.minimum(steps, len(self._prices) - 1), self._slots(states)])


class OneAction:
    """The proof is about one action, from the starts. Nothing else has a finite price."""

    def __init__(self, core: Core, proof: NearlyLinear | ExpectedDescent) -> None:
        self.samples = proof.samples if isinstance(proof, NearlyLinear) else core.within_samples
        self._fits_a_start, self._at_a_start = _fits_a_start(core), proof.risk
        self._prices = np.where(np.arange(len(core.actions)) == proof.action, 0.0, np.inf)[None].astype(np.float32)

    def risk_from(self, states: Array) -> Array:
        return np.where(self._fits_a_start(states), self._at_a_start, 1.0)

    def of(self, states: Array, steps: Array) -> Array:
        return self._prices.repeat(len(states), 0)


def prices_of(core: Core, proof: RiskProof) -> TablePrices | OneAction:
    if isinstance(proof, RiskTable):
        return TablePrices(core, proof)
    assert isinstance(proof, NearlyLinear | ExpectedDescent)
    return OneAction(core, proof)
