"""What every kind of LL has: candidates, states and actions, a bound on the loss, and a file."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from safeagent.ll.candidates import Candidates
from safeagent.model.archive import read_archive, restore, write_archive
from safeagent.model.errors import ModelError, located

MAX_ACTIONS = 10_000
RULED_OUT = "LL has seen this action fail to descend here"  # The reason for an intervention.

Functions = Mapping[str, Any] | Sequence[Any]


class NoLyapunovFunction(RuntimeError):
    """Observed transitions have ruled out every candidate."""


class LossBound(NamedTuple):
    """Theorem 9.2. A trial's loss is the number of its actions beyond `steps`."""

    steps: int
    loss: int  # Over all trials together.
    long_trials: int  # How many trials that reach the goal can have any loss.


def require_upper(upper: float | None) -> None:
    if upper is not None and not 0 < upper < math.inf:
        raise ModelError(f"upper={upper}: give a positive bound on the candidates.")


class Learner(ABC):
    KIND: ClassVar[str]  # Of its file.
    delta: float | None

    def _set_up(
        self, candidates: Functions, actions: Any, delta: float | None, states: Sequence[Any], define: Any
    ) -> None:
        self.states = tuple(map(str, states))
        names = range(min(actions, MAX_ACTIONS + 1)) if isinstance(actions, int | np.integer) else actions
        if isinstance(names, str) or not isinstance(names, Sequence) or not 0 < len(names) <= MAX_ACTIONS:
            raise ModelError(f"actions={actions!r:.100}: give their number, up to {MAX_ACTIONS}, or a list of names.")
        if delta is not None and not 0 < delta < math.inf:
            raise ModelError(f"{delta=}: give the least drop that counts, a positive number.")
        self.actions = tuple(map(str, names))
        self.candidates, self.delta = Candidates(candidates, self.states, define), delta and float(delta)

    def _vector(self, state: Any) -> np.ndarray:
        vector = np.array(state if self.states else (), float, ndmin=1)
        if vector.shape != (len(self.states),) or not math.isfinite(vector.sum()):
            raise ModelError(f"a state is a finite number for each of {', '.join(self.states)}, and got {state}.")
        return vector

    def _offered(self, state: Any, offered: Any) -> np.ndarray:
        if not (mask := np.full(len(self.actions), offered, bool)).any():
            raise ModelError(f"no action is offered in the state {state}.")
        return mask

    @property
    @abstractmethod
    def witnesses(self) -> dict[str, np.ndarray]: ...

    def _ruled_out(self, name: str) -> str:
        state = ", ".join(f"{x}={value:.4g}" for x, value in zip(self.states, self.witnesses[name], strict=True))
        return f"ruled out{' at ' * bool(state)}{state}"

    def _none_left(self) -> NoLyapunovFunction:
        return NoLyapunovFunction(f"None of the candidates is a Lyapunov function for this plant.\n{self}")

    def _header(self) -> dict[str, Any]:
        return {
            "candidates": {name: self.candidates.texts.get(name) for name in self.candidates.names},
            "define": self.candidates.define,
            "actions": self.actions,
            "delta": self.delta,
            "states": self.states,
        }

    @abstractmethod
    def _arrays(self) -> dict[str, np.ndarray]:
        """All that has been learned, as views that `_restore` may write to."""

    @classmethod
    @abstractmethod
    def _from_header(cls, header: dict[str, Any], candidates: Functions, callables: dict[str, Any]) -> Learner: ...

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        restore(self._arrays(), arrays)

    def save(self, path: str | Path) -> None:
        """Write what has been learned, and the formulas. Callables cannot be saved: give them again to `load`."""
        write_archive(path, self.KIND, self._header(), self._arrays())

    @classmethod
    def load(cls, path: str | Path, candidates: Functions | None = None, **callables: Any) -> Self:
        """Read what `save` wrote. Pass those of `candidates`, `policies` and `bins` that were callables."""
        with located(str(path)):
            header, arrays = read_archive(path, cls.KIND)
            try:
                saved = header["candidates"]
                if candidates is None and None in saved.values():
                    raise ModelError("its candidates were callables, which a file cannot hold. Pass candidates= again.")
                ll = cls._from_header(header, candidates or saved, callables)
            except ModelError:
                raise
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise ModelError(f"its header is damaged, or does not go with these arguments ({error}).") from None
            if ll.candidates.names != tuple(saved):
                raise ModelError(f"it was saved with the candidates {', '.join(saved)}. Pass the same ones.")
            ll._restore(arrays)
            return cast(Self, ll)
