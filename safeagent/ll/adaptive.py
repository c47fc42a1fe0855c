"""LL for candidates that are only nearly right, on a plant of which nothing is known.

LL-E rules a candidate out at the first bin in which no action descends. A real simulator has such bins for every
candidate: where a speed changes sign, at a wall, or wherever the formula is a little off. Here one candidate steers at
a time, and it is judged over several steps. It has a *setback* when it goes `patience` actions without a new low, or
when a trial ends short of the goal. The bins in which it found no descent are then split, and it is ruled out only
after `chances` setbacks.

The bound rests on the counting of setbacks alone. The bins and the choice of actions decide only how few there are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from safeagent.ll.base import Functions, Learner, LossBound, require_upper
from safeagent.ll.bins import Bins
from safeagent.ll.log import action_index
from safeagent.model.errors import ModelError

Array = np.ndarray

_SHARE = 0.1  # Unless it is given, δ is this share of a candidate's mean change in a step.
_STRICTER = 1.5  # After each setback, an action must lower the candidate by this factor more to be allowed.
_MOST_CHANCES = 1000


class Standing(NamedTuple):
    """Each array is by candidate."""

    delta: Array  # The least drop that makes a new low. Infinite until the scale of the candidate is known.
    change: Array  # The sum of its absolute changes, and
    changes: Array  # how many there were.
    arrivals: Array  # The trials that it steered to the goal.
    setbacks: Array
    lowest: Array  # Of the values seen outside the goal.
    highest: Array
    witness: Array  # (states): where it had its latest setback.


class AdaptiveLL(Learner):
    """As `LLE`, with no bins to choose, and with descent judged over up to `patience` actions.

    Without `delta`, each candidate gets one from its changes over the first `patience` actions, which are free.

        ll.start()
        mask = ll.allowed(state)
        ll.observe(state, action, next_state, goal=False, ended=False)
    """

    KIND = "safeagent adaptive LL record"
    patience: int
    chances: int
    bins: Bins
    standing: Standing

    def __init__(
        self, candidates: Functions, *, actions: int | Sequence[str], states: Sequence[Any], delta: float | None = None,
        patience: int = 200, chances: int = 100, define: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        if not (isinstance(patience, Integral) and patience >= 1):
            raise ModelError(f"{patience=}: give a number of actions, at least 1.")
        if not (isinstance(chances, Integral) and 1 <= chances <= _MOST_CHANCES):
            raise ModelError(f"{chances=}: give a number of setbacks, from 1 to {_MOST_CHANCES}.")
        if isinstance(states, str) or not len(states):
            raise ModelError("states: give a list with a name for each number of the state.")
        self._set_up(candidates, actions, delta, states, define or {})
        self.patience, self.chances, count = int(patience), int(chances), len(self.candidates.names)
        self.bins = Bins(len(self.states), len(self.actions), count)
        self.standing = Standing(
            delta=np.full(count, math.inf if delta is None else float(delta)),
            change=np.zeros(count),
            changes=np.zeros(count, np.int64),
            arrivals=np.zeros(count, np.int64),
            setbacks=np.zeros(count, np.int64),
            lowest=np.full(count, math.inf),
            highest=np.full(count, -math.inf),
            witness=np.full((count, len(self.states)), math.nan),
        )
        self.start()

    def start(self) -> None:
        """Begin a trial. One that was reported to have ended has done so already."""
        arrivals, setbacks = self.standing.arrivals, self.standing.setbacks
        promise = np.where(setbacks < self.chances, (arrivals + 1) / (arrivals + setbacks + 1), -1)
        self._leader = int(promise.argmax())
        self._low, self._waited = math.inf, 0  # The leader's latest new low, and the actions since.
        self._lacking: set[int] = set()  # The bins passed in which no action was known to descend on it.

    @property
    def leader(self) -> str:
        """The candidate that steers: the survivor with the best share of arrivals. One not yet tried counts as best."""
        self._require_survivor()
        return self.candidates.names[self._leader]

    def _require_survivor(self) -> None:
        if self.standing.setbacks[self._leader] >= self.chances:
            raise self._none_left()

    def _descending(self, leaf: int) -> Array:
        """By action: it has not been tried in this bin, or has always lowered the leader by enough."""
        needed = self.standing.delta[self._leader] * _STRICTER ** self.standing.setbacks[self._leader]
        descending: Array = self.bins.nodes.least[leaf, :, self._leader] >= (needed if needed < math.inf else -math.inf)
        return descending

    def allowed(self, state: Any, offered: Any = True) -> Array:
        """Booleans by action, among those `offered`: those that descend, or else the one that has done best here.

        Raises NoLyapunovFunction.
        """
        self._require_survivor()
        leaf, mask = self.bins.find(self._vector(state)), self._offered(state, offered)
        if (descending := mask & self._descending(leaf)).any():
            return descending
        choices, nodes = np.flatnonzero(mask), self.bins.nodes
        descending[choices[np.argmax(nodes.total[leaf, choices, self._leader] / nodes.tries[leaf, choices])]] = True
        return descending

    def observe(self, state: Any, action: int | str, next_state: Any, goal: bool = False, ended: bool = False) -> None:
        """Learn from one transition. It entered the goal if `goal`, and else cut the trial short if `ended`."""
        self._require_survivor()
        if goal:
            self.standing.arrivals[self._leader] += 1
            return self.start()
        here, there = self._vector(state), self._vector(next_state)
        before, after = self._values(state, here), self._values(next_state, there)
        leaf, drops = self.bins.find(here), before - after
        if not self._descending(leaf).any():
            self._lacking.add(leaf)
        self.bins.add(leaf, here, action_index(action, self.actions), np.fmax(drops, -math.inf))
        self._measure(drops)
        if self._stalls(before.item(self._leader), after.item(self._leader)) or ended:
            self.give_up(next_state)

    def _values(self, state: Any, vector: Array) -> Array:
        """The candidates at a state outside the goal, with NaN for one that has no finite value."""
        values = self.candidates(state, vector)
        values = np.where(np.isfinite(values), values, math.nan)
        np.fmin(self.standing.lowest, values, out=self.standing.lowest)
        np.fmax(self.standing.highest, values, out=self.standing.highest)
        return values

    def _measure(self, drops: Array) -> None:
        """Fix each δ that is still open, once its candidate has changed `patience` times."""
        delta, change, changes = self.standing.delta, self.standing.change, self.standing.changes
        if delta.max() < math.inf:
            return
        moved = np.isinf(delta) & (np.abs(drops) > 0)
        change[moved] += np.abs(drops[moved])
        changes[moved] += 1
        known = moved & (changes >= self.patience)
        delta[known] = np.maximum(_SHARE * change[known] / changes[known], math.ulp(0))

    def _stalls(self, before: float, after: float) -> bool:
        """Whether the leader has now gone `patience` actions without falling by δ below its latest new low."""
        if self._low == math.inf and not math.isnan(before):
            self._low = before
        self._waited += 1
        # Rounding never takes a difference that is short of δ beyond it, so the comparison is strict.
        if self._low < math.inf and self._low - after > self.standing.delta[self._leader]:
            self._low, self._waited = after, 0
        return self._waited >= self.patience

    def give_up(self, state: Any) -> None:
        """Count a setback at this state, as for a trial that ends there short of the goal."""
        self._require_survivor()
        self.standing.setbacks[self._leader] += 1
        self.standing.witness[self._leader] = self._vector(state)
        for leaf in sorted(self._lacking):
            self.bins.split(leaf, self._leader)
        self.start()

    @property
    def survivors(self) -> tuple[str, ...]:
        """The candidates with fewer setbacks than `chances`. That is evidence for them, and no proof."""
        return tuple(np.array(self.candidates.names)[self.standing.setbacks < self.chances].tolist())

    @property
    def witnesses(self) -> dict[str, Array]:
        """For each candidate that is ruled out, the state of its last setback."""
        pairs = zip(self.candidates.names, self.standing.witness.copy(), strict=True)
        return {name: state for name, state in pairs if name not in self.survivors}

    def bound(self, upper: float | None = None) -> LossBound:
        """The counterpart of Theorem 9.2, for candidates that lie in (0, upper] outside the goal.

        The leader makes at most ⌊upper / δ⌋ new lows, each within `patience` actions of the last. So within
        K = patience (⌊upper / δ⌋ + 1) actions the goal is entered or there is a setback, and there are at most
        N = candidates × chances of those. Hence all trials together lose at most K N actions, at most N - 1 reach the
        goal late, and at most N end short of it. That holds for any plant, even one with noise.

        Without `upper` it rests on the values seen so far, and so bounds the past, and a future that stays among them.
        """
        require_upper(upper)
        standing, lows = self.standing, [0]
        for delta, lowest, highest in zip(standing.delta, standing.lowest, standing.highest, strict=True):
            if upper is not None and delta == math.inf:
                raise ModelError("some δ is not known yet. Give delta=, or ask for the bound on what has been seen.")
            if delta < math.inf and (upper is not None or lowest < highest):
                span = Fraction(highest) - Fraction(lowest) if upper is None else Fraction(upper)
                lows.append(span // Fraction(delta))
        steps, setbacks = self.patience * (max(lows) + 1), len(self.candidates.names) * self.chances
        return LossBound(steps, steps * setbacks, setbacks - 1)

    def __str__(self) -> str:
        lines = []
        for k, name in enumerate(self.candidates.names):
            tally = f"{self.standing.arrivals[k]} arrivals, {self.standing.setbacks[k]} of {self.chances} setbacks"
            lines.append(f"{name}: {'survives' if name in self.survivors else self._ruled_out(name)}, after {tally}")
        return "\n".join(lines)

    def _header(self) -> dict[str, Any]:
        return super()._header() | {"patience": self.patience, "chances": self.chances, "nodes": self.bins.size}

    def _arrays(self) -> dict[str, Array]:
        return self.standing._asdict() | {f"bins {name}": array for name, array in self.bins.arrays().items()}

    @classmethod
    def _from_header(cls, header: dict[str, Any], candidates: Functions, callables: dict[str, Any]) -> AdaptiveLL:
        keys = ("actions", "states", "delta", "patience", "chances", "define")
        ll = cls(candidates, **{key: header[key] for key in keys}, **callables)
        ll.bins = Bins(len(ll.states), len(ll.actions), len(ll.candidates.names), header["nodes"])
        return ll

    def _restore(self, arrays: dict[str, Array]) -> None:
        super()._restore(arrays)
        self.bins.require_tree()
        self.start()
