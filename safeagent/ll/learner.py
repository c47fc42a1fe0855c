"""LL and LL-E (Perkins 2002, chapter 9): steer any agent by the candidate Lyapunov functions not yet ruled out.

They need no model. They do need a deterministic plant with a goal, since one transition that fails to descend rules
a choice out for good. They bound the time lost (Theorem 9.2), and say nothing of safety.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.ll import rule as ll_rule
from safeagent.ll.base import Functions, Learner, LossBound, require_upper
from safeagent.ll.base import NoLyapunovFunction as NoLyapunovFunction
from safeagent.ll.candidates import Candidates
from safeagent.ll.log import action_index, read_transitions
from safeagent.ll.settings import bins_of, read_ll_settings, require_states
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

MAX_ENTRIES = 10**8
_USUAL_BINS = 6_400


class DoesNotApply(ModelError):
    """The formulation has no goal, or is not deterministic."""


class LL(Learner):
    """Figure 9.1: learn which of some `policies`, functions from a state to an action, descend on which candidate.

    `candidates` are callables, or sympy expressions or text over the names in `states`. `actions` is their number, or
    their names. To descend is to enter the goal, or to lower the candidate by `delta`.

        ll.start()
        mask = ll.allowed(state)          # The agent chooses among these.
        ll.observe(state, action, next_state, goal=False)
    """

    KIND = "safeagent LL record"
    delta: float

    def __init__(
        self, candidates: Functions, policies: Sequence[Callable[[Any], Any]], *,
        actions: int | Sequence[str], delta: float, states: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        if not policies or not all(map(callable, policies)):
            raise ModelError("policies: give a list of functions, each from a state to an action.")
        self.policies = tuple(policies)
        self._set_up(candidates, actions, delta, states, {})
        self._allocate(1, len(policies))

    def _allocate(self, bins: int, options: int) -> None:
        if self.delta is None:
            raise ModelError("delta=None: give the least drop that counts, a positive number.")
        if not 0 < bins * options * len(self.candidates.names) <= MAX_ENTRIES:
            raise ModelError(f"bins * actions * candidates must be from 1 to {MAX_ENTRIES}, and there are {bins} bins.")
        self.beliefs = ll_rule.new_beliefs(1, bins, options, len(self.candidates.names), len(self.states))

    def _place(self, state: Any, vector: np.ndarray) -> tuple[int, np.ndarray]:
        """The state's bin, and the action that each option takes there."""
        return 0, np.array([action_index(policy(state), self.actions) for policy in self.policies])

    def start(self) -> None:
        """Begin a trial. One that reached the goal has done so already."""
        self.beliefs.active[:] = self.beliefs.live

    def allowed(self, state: Any, offered: Any = True) -> np.ndarray:
        """Booleans by action, never all false, and only among those `offered`. Raises NoLyapunovFunction."""
        vector, mask = self._vector(state), self._offered(state, offered)
        if not ll_rule.restrict(self.beliefs, 0, vector, *self._place(state, vector), mask):
            raise self._none_left()
        return mask

    def observe(self, state: Any, action: int | str, next_state: Any, goal: bool = False) -> None:
        """Learn from one transition, which entered the goal if `goal`. Any action may be reported."""
        if goal:
            return self.start()
        here, there = self._vector(state), self._vector(next_state)
        values = self.candidates(state, here), self.candidates(next_state, there)
        index = action_index(action, self.actions)
        ll_rule.update(self.beliefs, 0, here, *self._place(state, here), index, *values, self.delta)

    def feed(self, path: str | Path, delimiter: str = ",") -> int:
        """Learn from a CSV log, and return its number of transitions. A log with a fault changes nothing."""
        if not self.states:
            raise ModelError("to read a log, LL needs the names of the states. Pass states=[...].")
        transitions = read_transitions(path, self.states, self.actions, delimiter)
        for state, action, next_state, goal in transitions:
            self.observe(np.array(state), action, np.array(next_state), goal)
        self.start()
        return len(transitions)

    @property
    def survivors(self) -> tuple[str, ...]:
        """The candidates not yet ruled out. That is evidence for them, and no proof."""
        return tuple(name for name, live in zip(self.candidates.names, self.beliefs.live[0], strict=True) if live)

    @property
    def witnesses(self) -> dict[str, np.ndarray]:
        """For each candidate that is ruled out, the state where its last hope failed."""
        pairs = zip(self.candidates.names, self.beliefs.witness[0].copy(), strict=True)
        return {name: state for name, state in pairs if name not in self.survivors}

    def okay(self, state: Any) -> dict[str, np.ndarray]:
        """For each survivor, booleans by action: it may still descend from this state."""
        where, takes = self._place(state, self._vector(state))
        table = dict(zip(self.candidates.names, self.beliefs.okay[0, where].T, strict=True))
        return {name: np.isin(np.arange(len(self.actions)), takes[table[name]]) for name in self.survivors}

    def bound(self, upper: float | None = None) -> LossBound:
        """Theorem 9.2, for candidates that lie in (0, upper] outside the goal.

        Without `upper` it rests on the values seen so far, and so bounds the past, and a future that stays among them.
        """
        require_upper(upper)
        span = np.diff(self.beliefs.extent[0]).max(initial=0)
        ratio = Fraction(span if upper is None else upper) / Fraction(self.delta)
        steps = math.floor(ratio) + 1 if upper is None else math.ceil(ratio)
        # A candidate falls when one bin runs out of options, so it can lose only this many. For LL that is all of them.
        _, bins, options, candidates = self.beliefs.okay.shape
        choices = candidates * (bins * (options - 1) + 1)
        return LossBound(steps, steps * (choices - 1) + 1, choices - 1)

    def to_formulation(self, model: Formulation) -> Formulation:
        """`model` with the survivors as its candidates and observed states as its starts, ready for `verify`.

        The starts are where each survivor was highest, so its certified region holds every state observed.
        """
        names = [name for name in self.survivors if name in self.candidates.texts]
        if model.states != self.states or not names:
            raise ModelError(f"this needs a surviving formula, and a model with the states {', '.join(self.states)}.")
        peaks = self.beliefs.peak[0, [self.candidates.names.index(name) for name in names]]
        starts = [dict(zip(self.states, peak.tolist(), strict=True)) for peak in np.unique(peaks, axis=0)]
        task = {"lyapunov": None, "level": None, "candidates": {name: self.candidates.texts[name] for name in names}}
        known = model.written.definitions
        missing = {name: text for name, text in self.candidates.define.items() if name not in known}
        return model.replace(define=missing, task=task | ({} if np.isnan(peaks).any() else {"start": starts}))

    def __str__(self) -> str:
        lines = []
        for name, okay in zip(self.candidates.names, self.beliefs.okay[0].T, strict=True):
            survives = f"survives, with {np.sum(~okay)} of {okay.size} choices ruled out"
            lines.append(f"{name}: {survives if name in self.survivors else self._ruled_out(name)}")
        return "\n".join(lines)

    def _arrays(self) -> dict[str, np.ndarray]:
        return self.beliefs._asdict()

    @classmethod
    def _from_header(cls, header: dict[str, Any], candidates: Functions, callables: dict[str, Any]) -> LL:
        """A file of this kind holds an LL or an LLE."""
        keys = {key: header[key] for key in ("actions", "delta", "states")} | callables
        if "bins" in header:
            return LLE(candidates, **{"bins": header["bins"], "define": header["define"]} | keys)
        return LL(candidates, keys.pop("policies", ()), **keys)


class LLE(LL):
    """Figure 9.2: LL over every policy that gives each bin of states one action, without listing them.

    `bins` has a (low, high, count) for each of `states`, and the outer bins have no end. Or it is a pair: a function
    from a state to its bin, and the number of bins. Formulas may use the definitions in `define`.
    """

    def __init__(
        self, candidates: Functions, bins: Any, *,
        actions: int | Sequence[str], delta: float, states: Sequence[Any] = (), define: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(bins, Sequence | np.ndarray) or not len(bins):
            raise ModelError("bins: give (low, high, count) for each state, or (function, number of bins).")
        self.bin_function = bins[0] if callable(bins[0]) else None
        self.grid = np.empty((0, 3)) if self.bin_function else _grid(bins, len(states) or len(bins))
        self._set_up(candidates, actions, delta, states or [f"x{i}" for i in range(len(self.grid))], define or {})
        self._allocate(bins[1] if self.bin_function else math.prod(map(int, self.grid[:, 2])), len(self.actions))
        self.takes = np.arange(len(self.actions))

    @staticmethod
    def of(formulation: Formulation, extra: Functions | None = None, **settings: Any) -> LLE:
        """LL-E for a formulation's states and actions, with the settings of its [learning.ll] unless overridden.

        The candidates are the task's own functions, those in [learning.ll], and `extra`.
        """
        core, written, states = formulation.core, formulation.written, formulation.states
        if not core.promise.ends_at_goal:
            raise DoesNotApply('LL bounds the time to a goal, so it needs a task with the property "reaches".')
        if formulation.parameters or core.clock:
            raise DoesNotApply("LL learns what descends on one plant, so it takes no parameters, setpoints or `time`.")
        if core.noises or any(not w.constant for w in core.disturbances):
            raise DoesNotApply(
                "LL needs a deterministic plant, and this has noise, sensor error or a varying disturbance."
            )
        chosen = read_ll_settings(formulation.learning.get("ll", {}), settings)
        require_states("learning.ll.bins", chosen.bins, states)
        require_states("learning.ll.ranges", chosen.ranges, states)
        grid = []
        for state in core.states:
            low, high = chosen.ranges.get(state.name, state.box)
            if math.isinf(high - low):
                raise ModelError(f"{state.name} has an endless range. Give LL a finite one, in learning.ll.ranges.")
            count = bins_of(chosen.bins, state.name) or max(2, round(_USUAL_BINS ** (1 / len(states))))
            exact = (state.integer and high - low < count) or low == high
            grid.append((low - 0.5, high + 0.5, high - low + 1) if exact else (low, high, count))
        own = dict(written.candidates) if written.lyapunov is None else {"lyapunov": written.lyapunov}
        return LLE(
            own | chosen.candidates | Candidates.named(extra or {}), grid, actions=formulation.actions,
            delta=chosen.delta or float(core.tasks[0].min_drop), states=states, define=written.definitions,
        )  # fmt: skip

    def _place(self, state: Any, vector: np.ndarray) -> tuple[int, np.ndarray]:
        where = int(self.bin_function(state) if self.bin_function else ll_rule.bin_of(self.grid, vector))
        if not 0 <= where < self.beliefs.okay.shape[1]:
            raise ModelError(f"the bin of {state} is {where}, and must be from 0 to {self.beliefs.okay.shape[1] - 1}.")
        return where, self.takes

    def _header(self) -> dict[str, Any]:
        return super()._header() | {"bins": self.grid.tolist()}


def _grid(bins: Any, states: int) -> np.ndarray:
    try:
        grid = np.array(bins, float).reshape(states, 3)
    except (ValueError, TypeError):
        grid = np.full((1, 3), np.nan)
    low, high, count = grid.T
    if not (np.isfinite(grid).all() and np.all((low < high) & (count >= 1) & (count % 1 == 0))):
        raise ModelError(f"bins={bins}: give (low, high, count) for each of the {states} states, with low < high.")
    return grid
