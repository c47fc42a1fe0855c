"""LL and LL-E (Perkins 2002, chapter 9): steer any agent by the candidate Lyapunov functions not yet ruled out.

They need no model. They do need a deterministic plant with a goal, since one transition that fails to descend rules
a choice out for good. They bound the time lost (Theorem 9.2), and say nothing of safety.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeagent.ll import rule as ll_rule
from safeagent.ll.candidates import Candidates
from safeagent.ll.log import action_index, read_transitions
from safeagent.ll.settings import bins_of, read_ll_settings, require_states
from safeagent.model.archive import read_archive, restore, write_archive
from safeagent.model.errors import ModelError, located
from safeagent.model.formulation import Formulation

KIND = "safeagent LL record"
MAX_ENTRIES = 10**8
MAX_ACTIONS = 10_000
_USUAL_BINS = 6_400

Functions = Mapping[str, Any] | Sequence[Any]


class NoLyapunovFunction(RuntimeError):
    """Observed transitions have ruled out every candidate."""


class DoesNotApply(ModelError):
    """The formulation has no goal, or is not deterministic."""


class LossBound(NamedTuple):
    """Theorem 9.2. A trial's loss is the number of its actions beyond `steps`."""

    steps: int
    loss: int  # Over all trials together.
    long_trials: int  # How many trials that reach the goal can have any loss.


class LL:
    """Figure 9.1: learn which of some `policies`, functions from a state to an action, descend on which candidate.

    `candidates` are callables, or sympy expressions or text over the names in `states`. `actions` is their number, or
    their names. To descend is to enter the goal, or to lower the candidate by `delta`.

        ll.start()
        mask = ll.allowed(state)          # The agent chooses among these.
        ll.observe(state, action, next_state, goal=False)
    """

    def __init__(
        self, candidates: Functions, policies: Sequence[Callable[[Any], Any]], *,
        actions: int | Sequence[str], delta: float, states: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        if not policies or not all(map(callable, policies)):
            raise ModelError("policies: give a list of functions, each from a state to an action.")
        self.policies = tuple(policies)
        self._set_up(candidates, actions, delta, states, {})
        self._allocate(1, len(policies))

    def _set_up(self, candidates: Functions, actions: Any, delta: float, states: Sequence[Any], define: Any) -> None:
        self.states = tuple(map(str, states))
        names = range(min(actions, MAX_ACTIONS + 1)) if isinstance(actions, int | np.integer) else actions
        if isinstance(names, str) or not isinstance(names, Sequence) or not 0 < len(names) <= MAX_ACTIONS:
            raise ModelError(f"actions={actions!r:.100}: give their number, up to {MAX_ACTIONS}, or a list of names.")
        if not 0 < delta < math.inf:
            raise ModelError(f"{delta=}: give the least drop that counts, a positive number.")
        self.actions = tuple(map(str, names))
        self.candidates, self.delta = Candidates(candidates, self.states, define), float(delta)

    def _allocate(self, bins: int, options: int) -> None:
        if not 0 < bins * options * len(self.candidates.names) <= MAX_ENTRIES:
            raise ModelError(f"bins * actions * candidates must be from 1 to {MAX_ENTRIES}, and there are {bins} bins.")
        self.beliefs = ll_rule.new_beliefs(1, bins, options, len(self.candidates.names), len(self.states))

    def _place(self, state: Any, vector: np.ndarray) -> tuple[int, np.ndarray]:
        """The state's bin, and the action that each option takes there."""
        return 0, np.array([action_index(policy(state), self.actions) for policy in self.policies])

    def _vector(self, state: Any) -> np.ndarray:
        vector = np.array(state if self.states else (), float, ndmin=1)
        if vector.shape != (len(self.states),) or not math.isfinite(vector.sum()):
            raise ModelError(f"a state is a finite number for each of {', '.join(self.states)}, and got {state}.")
        return vector

    def start(self) -> None:
        """Begin a trial. One that reached the goal has done so already."""
        self.beliefs.active[:] = self.beliefs.live

    def allowed(self, state: Any, offered: Any = True) -> np.ndarray:
        """Booleans by action, never all false, and only among those `offered`. Raises NoLyapunovFunction."""
        vector, mask = self._vector(state), np.full(len(self.actions), offered, bool)
        if not mask.any():
            raise ModelError(f"no action is offered in the state {state}.")
        if not ll_rule.restrict(self.beliefs, 0, vector, *self._place(state, vector), mask):
            raise NoLyapunovFunction(f"None of the candidates is a Lyapunov function for this plant.\n{self}")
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
        if upper is not None and not 0 < upper < math.inf:
            raise ModelError(f"upper={upper}: give a positive bound on the candidates.")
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
        missing = {name: text for name, text in self.candidates.define.items() if name not in model.document.define}
        return model.replace(define=missing, task=task | ({} if np.isnan(peaks).any() else {"start": starts}))

    def __str__(self) -> str:
        lines = []
        for name, okay in zip(self.candidates.names, self.beliefs.okay[0].T, strict=True):
            if name in self.survivors:
                lines.append(f"{name}: survives, with {np.sum(~okay)} of {okay.size} choices ruled out")
            else:
                state = ", ".join(
                    f"{x}={value:.4g}" for x, value in zip(self.states, self.witnesses[name], strict=True)
                )
                lines.append(f"{name}: ruled out{' at ' * bool(state)}{state}")
        return "\n".join(lines)

    def _header(self) -> dict[str, Any]:
        return {
            "candidates": {name: self.candidates.texts.get(name) for name in self.candidates.names},
            "define": self.candidates.define,
            "actions": self.actions,
            "delta": self.delta,
            "states": self.states,
        }

    def save(self, path: str | Path) -> None:
        """Write what has been learned, and the formulas. Callables cannot be saved: give them again to `load`."""
        write_archive(path, KIND, self._header(), self.beliefs._asdict())

    @classmethod
    def load(cls, path: str | Path, candidates: Functions | None = None, **callables: Any) -> LL:
        """Read a saved LL or LLE. Pass those of `candidates`, `policies` and `bins` that were callables."""
        with located(str(path)):
            header, arrays = read_archive(path, KIND)
            try:
                saved = header["candidates"]
                if candidates is None and None in saved.values():
                    raise ModelError("its candidates were callables, which a file cannot hold. Pass candidates= again.")
                keys = {key: header[key] for key in ("actions", "delta", "states")} | callables
                if "bins" in header:
                    keys = {"bins": header["bins"], "define": header["define"]} | keys
                    ll: LL = LLE(candidates or saved, **keys)
                else:
                    ll = LL(candidates or saved, keys.pop("policies", ()), **keys)
            except ModelError:
                raise
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise ModelError(f"its header is damaged, or does not go with these arguments ({error}).") from None
            if ll.candidates.names != tuple(saved):
                raise ModelError(f"it was saved with the candidates {', '.join(saved)}. Pass the same ones.")
            restore(ll.beliefs._asdict(), arrays)
            return ll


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
        core, task, states = formulation.core, formulation.document.task, formulation.states
        if task is None or core.property != "reaches":
            raise DoesNotApply('LL bounds the time to a goal, so it needs a task with the property "reaches".')
        if core.noises or any(not w.constant for w in core.disturbances):
            raise DoesNotApply(
                "LL needs a deterministic plant, and this has noise, sensor error or a varying disturbance."
            )
        chosen = read_ll_settings(formulation.document.learning.get("ll", {}), settings)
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
        own = dict(task.candidates) if task.lyapunov is None else {"lyapunov": task.lyapunov}
        return LLE(
            own | chosen.candidates | Candidates.named(extra or {}), grid, actions=formulation.actions,
            delta=chosen.delta or float(core.tasks[0].min_drop), states=states, define=formulation.document.define,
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
