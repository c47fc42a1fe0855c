"""From a transition back to the bins that its draws of noise may have been in."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate.risk import NearlyLinear, RiskProof
from safeagent.check.risk.distributions import Bins, bins_of, moments
from safeagent.check.risk.linearised import Loop
from safeagent.check.risk.moves import Outcome, image_of, joint_bins, split_noise
from safeagent.model import exact
from safeagent.model.core import Core
from safeagent.model.errors import ModelError

Array = np.ndarray

_BINS = 64  # For a noise that can be solved for.
_MOST_JOINT_BINS, _MOST_BINS = 200, 32  # For those that must be tried, together and each.
_MOST_BOXES = 65_536  # At once.
_LEAST_REACH, _TAIL_SHARE = 8, 1e-9  # In deviations; and about the share of the risk that one draw's tails may take.


class Draws(NamedTuple):
    """By transition: whether no draws explain it, and otherwise, by noise, the first and last bin that may."""

    strayed: Array
    first: Array
    last: Array


def _bins_met(bins: Bins, low: Array, high: Array) -> tuple[Array, Array]:
    first = np.searchsorted(bins.high, low).clip(max=len(bins.low) - 1)
    return first, np.maximum(first, np.searchsorted(bins.low, high, "right") - 1)


def _reach_of(core: Core) -> Fraction:
    """A normal draw beyond so many deviations is taken for a move that the model cannot make."""
    assert core.risk is not None
    return Fraction(max(_LEAST_REACH, round(math.sqrt(-2 * math.log(_TAIL_SHARE * core.risk)))))


class ByImages:
    """A noise that is added to a state is what is left of that state. Each bin of any other is tried."""

    def __init__(self, core: Core, proof: RiskProof, tolerance: float) -> None:
        (calm, self._added), reach = split_noise(core), _reach_of(core)
        count = max(2, min(_MOST_BINS, int(_MOST_JOINT_BINS ** (1 / max(1, len(calm.noises))))))
        self.bins = [bins_of(z, count, reach) for z in calm.noises]
        if math.prod(len(own.low) for own in self.bins) > _MOST_BOXES:
            raise ModelError("the monitor cannot follow so many noises, unless each is simply added to one state.")
        self._numbers = np.array(list(np.ndindex(*(len(own.low) for own in self.bins))), int)  # Of each joint bin.
        self._joint = joint_bins(calm.noises, count, reach)
        added = [bins_of(each.noise, _BINS, reach) for each in self._added]
        self.bins += added
        self._images = [image_of(calm, action, proof.substeps, self._added) for action in calm.actions]
        self._states, self._tolerance = core.states, tolerance
        self._sensor = np.array([float(x.sensor) for x in core.states])
        # How far each added noise moves its state, and how far all of them do.
        ends = [(own.low[0], own.high[-1]) for own in added]
        self._moves = [np.sort(float(each.weight) * np.array(own)) for each, own in zip(self._added, ends, strict=True)]
        self._reach = np.zeros((2, len(core.states)))
        for each, move in zip(self._added, self._moves, strict=True):
            self._reach[:, each.axis] += move

    def draws(self, before: Array, actions: Array, after: Array) -> Draws:
        found = Draws(np.zeros(len(before), bool), *np.zeros((2, len(before), len(self.bins)), int))
        size = max(1, _MOST_BOXES // len(self._numbers))
        for action in np.unique(actions).tolist():
            alike = np.flatnonzero(actions == action)
            for rows in (alike[start : start + size] for start in range(0, len(alike), size)):
                for whole, part in zip(found, self._under(action, before[rows], after[rows]), strict=True):
                    whole[rows] = part
        return found

    def _under(self, action: int, before: Array, after: Array) -> Draws:
        count, joint = len(before), len(self._numbers)
        row, chosen = np.divmod(np.arange(count * joint), joint)
        room = self._sensor + self._tolerance * (1 + abs(before)) * [not x.integer for x in self._states]
        low, high = (before - room)[row], (before + room)[row]
        outcome, ends = self._images[action].of(
            np.hstack([low, self._joint.low[chosen]]), np.hstack([high, self._joint.high[chosen]])
        )
        least, most = self._left_over(after[row[ends.source]], ends.low, ends.high)
        fits = ((least <= self._reach[1]) & (most >= self._reach[0])).all(1)
        # A sample that is not known to be admissible may have ended anywhere.
        anywhere = np.full((len(open_ := np.flatnonzero(outcome != Outcome.ADMISSIBLE)), before.shape[1]), np.inf)
        source = np.concatenate([ends.source[fits], open_])
        least, most = np.vstack([least[fits], -anywhere]), np.vstack([most[fits], anywhere])

        spans = [(column, column) for column in self._numbers[chosen[source]].T]
        for (_, k, weight), move, bins in zip(self._added, self._moves, self.bins[len(spans) :], strict=True):
            others = self._reach[:, k] - move
            z = np.array([least[:, k] - others[1], most[:, k] - others[0]]) / float(weight)
            spans.append(_bins_met(bins, z.min(0), z.max(0)))
        first, last = np.full((len(spans), count), np.iinfo(int).max), np.zeros((len(spans), count), int)
        for k, (own_first, own_last) in enumerate(spans):
            np.minimum.at(first[k], row[source], own_first)
            np.maximum.at(last[k], row[source], own_last)
        return Draws(np.bincount(row[source], minlength=count) == 0, np.minimum(first, last).T, last.T)

    def _left_over(self, after: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """Bounds on what was added to an end within `low` and `high`, to give the state that was measured."""
        room = self._sensor + self._tolerance * (1 + abs(after))
        least, most = after - room - high, after + room - low
        for k, state in enumerate(self._states):
            bottom, top = state.box
            if state.saturate:  # From the limit, nothing is known of how far past it the state was.
                least[after[:, k] - room[:, k] <= bottom, k] = -np.inf
                most[after[:, k] + room[:, k] >= top, k] = np.inf
                least[(after[:, k] + room[:, k] < bottom) | (after[:, k] - room[:, k] > top), k] = np.inf  # None fits.
            elif state.periodic:  # Take every number of turns that the added noise allows.
                period = top - bottom
                fewest = np.ceil((self._reach[0, k] - most[:, k]) / period)
                turns = np.floor((self._reach[1, k] - least[:, k]) / period)
                least[:, k], most[:, k] = least[:, k] + fewest * period, most[:, k] + turns * period
        return least, most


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
        self._tolerance = tolerance

    def draws(self, before: Array, actions: Array, after: Array) -> Draws:
        left = after - before @ self._A.T - self._step.centre
        rooms = [self._sensor + self._tolerance * (1 + abs(x)) for x in (before, after)]
        error = self._step.radius + rooms[0] @ abs(self._A).T + rooms[1]
        z, doubt = left @ self._inverse.T, error @ abs(self._inverse).T + self._unseen
        strayed = (abs(left - z @ self._B.T) > error + doubt @ abs(self._B).T).any(1)
        low, high = z + self._means - doubt, z + self._means + doubt
        strayed |= ((high < [own.low[0] for own in self.bins]) | (low > [own.high[-1] for own in self.bins])).any(1)
        first, last = np.transpose([_bins_met(*each) for each in zip(self.bins, low.T, high.T, strict=True)], (1, 2, 0))
        return Draws(strayed, first, last)
