"""From a transition back to the bins that its draws of noise may have been in."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate.risk import NearlyLinear, RiskProof
from safeagent.check.risk.distributions import bins_of, moments
from safeagent.check.risk.linearised import Loop
from safeagent.check.risk.moves import FlowImage, Outcome, joint_bins, split_noise, step_of
from safeagent.compiling.jit import inline, lean_kernel
from safeagent.model import exact
from safeagent.model.core import Action, Core
from safeagent.model.errors import ModelError
from safeagent.numeric.assembly import Code, Value
from safeagent.shield.intervals import Interval, Intervals
from safeagent.shield.machine import stack
from safeagent.shield.risk.values import ByRows

Array = np.ndarray

_BINS = 64  # For a noise that can be solved for.
_MOST_JOINT_BINS, _MOST_BINS = 200, 32  # For those that must be tried, together and each.
_MOST_BOXES = 65_536  # At once.
_LEAST_REACH, _TAIL_SHARE = 8, 1e-9  # In deviations; and about the share of the risk that one draw's tails may take.


class Draws(NamedTuple):
    """By transition: whether no draws explain it, and otherwise, by noise, an interval that meets each bin that may."""

    strayed: Array
    low: Array
    high: Array


def _reach_of(core: Core) -> Fraction:
    """A normal draw beyond so many deviations is taken for a move that the model cannot make."""
    assert core.risk is not None
    return Fraction(max(_LEAST_REACH, round(math.sqrt(-2 * math.log(_TAIL_SHARE * core.risk)))))


class _StepEnds:
    """Where one step of a map ends, in compiled intervals."""

    def __init__(self, calm: Core, action: Action) -> None:
        self._core, self._roots = calm, step_of(calm, action)
        self._ends = ByRows(self._enclosed, 2 * len(calm.states + calm.noises), 2 * len(calm.states))

    def _enclosed(self, code: Code, box: Sequence[Value]) -> list[Value]:
        core, half = self._core, len(box) // 2
        known = {w.symbol: Interval(*map(code.constant, w.box)) for w in core.disturbances}
        known |= {v.symbol: Interval(box[k], box[half + k]) for k, v in enumerate(core.states + core.noises)}
        admissible, *ends = map(Intervals(code, known), self._roots)
        return [admissible.sure.select(end[side], math.nan) for side in (0, 1) for end in ends]

    def __call__(self, boxes: Array) -> tuple[Array, Array]:
        """Boxes around the ends of the sample, and which of `boxes` each is from. A box is its two corners in a row.

        A sample that is not known to be admissible may have ended anywhere, and has NaN.
        """
        return self._ends(boxes)[0], np.arange(len(boxes))


class _FlowEnds:
    """The same for a flow."""

    def __init__(self, calm: Core, action: Action, substeps: int) -> None:
        self._image = FlowImage(calm, action, substeps, refutes=False)

    def __call__(self, boxes: Array) -> tuple[Array, Array]:
        outcome, ends = self._image.of(*np.hsplit(boxes, 2))
        unknown = np.flatnonzero(outcome != Outcome.ADMISSIBLE)
        known = np.hstack([ends.low, ends.high])
        return np.vstack([known, np.full((len(unknown), known.shape[1]), np.nan)]), np.append(ends.source, unknown)


class _States(NamedTuple):
    """What the monitor knows of each state."""

    sensor: Array
    tolerance: float
    whole: Array
    saturates: Array
    periodic: Array
    ranges: Array  # (states, 2)
    reach: Array  # (states, 2): how far the added noises may move it, together.


class _Noises(NamedTuple):
    """The joint bins of the noises that are tried, as (bins, noises), and then what is known of each added noise."""

    low: Array
    high: Array
    axes: Array
    weights: Array
    others: Array  # (added, 2): how far the other added noises may move the same state.


@lean_kernel
def _fill_boxes(states: _States, noises: _Noises, before: Array, boxes: Array) -> None:
    """For each measurement and each joint bin: the true states that fit, and the draws."""
    count, half, joint = before.shape[1], boxes.shape[1] // 2, len(noises.low)
    for box in range(len(boxes)):
        for k in range(count):
            x = before[box // joint, k]
            room = states.sensor[k] + (0.0 if states.whole[k] else states.tolerance * (1 + abs(x)))
            boxes[box, k], boxes[box, half + k] = x - room, x + room
        for k in range(count, half):
            boxes[box, k] = noises.low[box % joint, k - count]
            boxes[box, half + k] = noises.high[box % joint, k - count]


@inline
def _left_over(states: _States, k: int, x: float, low: float, high: float) -> tuple[float, float]:
    """Bounds on what was added to an end between `low` and `high`, to give the state that was measured as x."""
    if not low <= high:
        return -math.inf, math.inf
    room, bottom, top = states.sensor[k] + states.tolerance * (1 + abs(x)), states.ranges[k, 0], states.ranges[k, 1]
    least, most = x - room - high, x + room - low
    if states.saturates[k]:  # From the limit, nothing is known of how far past it the state was.
        if x + room < bottom or x - room > top:
            return math.inf, -math.inf
        return -math.inf if x - room <= bottom else least, math.inf if x + room >= top else most
    if states.periodic[k]:  # Take every number of turns that the added noise allows.
        turn = top - bottom
        fewest, turns = np.ceil((states.reach[k, 0] - most) / turn), np.floor((states.reach[k, 1] - least) / turn)
        return least + fewest * turn, most + turns * turn
    return least, most


@inline
def _include(draws: Draws, row: int, noise: int, value: float) -> None:
    draws.low[row, noise], draws.high[row, noise] = (
        min(draws.low[row, noise], value),
        max(draws.high[row, noise], value),
    )


@lean_kernel
def _explain(states: _States, noises: _Noises, after: Array, ends: Array, sources: Array, draws: Draws) -> None:
    """The draws that lead from any of the `ends` to the state that was measured."""
    count, (joint, tried) = after.shape[1], noises.low.shape
    least, most = stack(count), stack(count)
    for row in range(len(after)):
        draws.strayed[row] = True
        for z in range(draws.low.shape[1]):
            draws.low[row, z], draws.high[row, z] = math.inf, -math.inf
    for end in range(len(ends)):
        row, own, fits = sources[end] // joint, sources[end] % joint, True
        for k in range(count):
            least[k], most[k] = _left_over(states, k, after[row, k], ends[end, k], ends[end, count + k])
            fits = fits and least[k] <= states.reach[k, 1] and most[k] >= states.reach[k, 0]
        if not fits:
            continue
        draws.strayed[row] = False
        for z in range(tried):
            _include(draws, row, z, noises.low[own, z] / 2 + noises.high[own, z] / 2)
        for z in range(len(noises.axes)):
            _include(draws, row, tried + z, (least[noises.axes[z]] - noises.others[z, 1]) / noises.weights[z])
            _include(draws, row, tried + z, (most[noises.axes[z]] - noises.others[z, 0]) / noises.weights[z])


class ByImages:
    """A noise that is added to a state is what is left of that state. Each bin of any other is tried."""

    def __init__(self, core: Core, proof: RiskProof, tolerance: float) -> None:
        (calm, added), reach = split_noise(core), _reach_of(core)
        count = max(2, min(_MOST_BINS, int(_MOST_JOINT_BINS ** (1 / max(1, len(calm.noises))))))
        self.bins = [bins_of(z, count, reach) for z in calm.noises]
        if math.prod(len(own.low) for own in self.bins) > _MOST_BOXES:
            raise ModelError("the monitor cannot follow so many noises, unless each is simply added to one state.")
        self._ends = [
            _StepEnds(calm, action) if calm.time == "step" else _FlowEnds(calm, action, proof.substeps)
            for action in calm.actions
        ]
        axes, weights = np.array([each.axis for each in added], int), np.array([each.weight for each in added], float)
        moves, together = np.zeros((len(added), 2)), np.zeros((len(core.states), 2))
        for (noise, axis, weight), move in zip(added, moves, strict=True):
            self.bins.append(bins := bins_of(noise, _BINS, reach))
            move[:] = sorted([float(weight) * bins.low[0], float(weight) * bins.high[-1]])
            together[axis] += move
        joint = joint_bins(calm.noises, count, reach)
        self._noises = _Noises(joint.low, joint.high, axes, weights, together[axes] - moves)
        self._states = _States(
            sensor=np.array([x.sensor for x in core.states], float),
            tolerance=tolerance,
            whole=np.array([x.integer for x in core.states]),
            saturates=np.array([x.saturate for x in core.states]),
            periodic=np.array([x.periodic for x in core.states]),
            ranges=np.array([x.box for x in core.states], float),
            reach=together,
        )

    def _unset(self, count: int) -> Draws:
        return Draws(np.empty(count, bool), np.empty((count, len(self.bins))), np.empty((count, len(self.bins))))

    def draws(self, before: Array, actions: Array, after: Array) -> Draws:
        size, taken = max(1, _MOST_BOXES // len(self._noises.low)), set(actions.tolist())
        if len(taken) == 1 and len(before) <= size:
            return self._under(taken.pop(), before, after)
        found = self._unset(len(before))
        for action in taken:
            alike = np.flatnonzero(actions == action)
            for rows in (alike[start : start + size] for start in range(0, len(alike), size)):
                for whole, part in zip(found, self._under(action, before[rows], after[rows]), strict=True):
                    whole[rows] = part
        return found

    def _under(self, action: int, before: Array, after: Array) -> Draws:
        (joint, tried), found = self._noises.low.shape, self._unset(len(before))
        boxes = np.empty((len(before) * joint, 2 * (before.shape[1] + tried)))
        _fill_boxes(self._states, self._noises, before, boxes)
        _explain(self._states, self._noises, after, *self._ends[action](boxes), found)
        return found


class ByLeastSquares:
    """From x' = A x + B z + a, within a known error. That holds but for an event whose chance is within the risk."""

    def __init__(self, core: Core, proof: NearlyLinear, tolerance: float) -> None:
        loop = Loop(core, core.actions[proof.action], proof.low, proof.high, proof.reach, proof.substeps)
        self.bins = [bins_of(z, _BINS, proof.reach) for z in core.noises]
        self._step, n = loop.successor, len(core.states)
        self._A, self._B = np.hsplit(self._step.matrix, [n])
        self._inverse, self._means = np.linalg.pinv(self._B), np.array([moments(z).mean for z in core.noises])
        self._unseen = abs(np.eye(len(core.noises)) - self._inverse @ self._B) @ loop.size[n:]
        self._sensor = np.array([-exact.float_below(Fraction(-x.sensor)) for x in core.states])
        self._tolerance, self._sizes = tolerance, [abs(matrix).T for matrix in (self._A, self._B, self._inverse)]
        self._least, self._most = np.array([(own.low[0], own.high[-1]) for own in self.bins]).T

    def draws(self, before: Array, actions: Array, after: Array) -> Draws:
        left, (A, B, inverse) = after - before @ self._A.T - self._step.centre, self._sizes
        rooms = [self._sensor + self._tolerance * (1 + abs(x)) for x in (before, after)]
        error = self._step.radius + rooms[0] @ A + rooms[1]
        z, doubt = left @ self._inverse.T, error @ inverse + self._unseen
        strayed = (abs(left - z @ self._B.T) > error + doubt @ B).any(1)
        low, high = z + self._means - doubt, z + self._means + doubt
        return Draws(strayed | ((high < self._least) | (low > self._most)).any(1), low, high)
