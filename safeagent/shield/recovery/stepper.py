"""The compiled rule of a plain shield, as an episode with recovery drives it. Call it under `ieee`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.shield import memory as m
from safeagent.shield.episode import entry_points

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray
_LASTING = [m.STEP, m.SPENT, m.ARRIVED, m.COIN, m.ROUNDING, m.SAMPLES_HELD]


class Stepper:
    def __init__(self, shield: Shield, memory: Array | None = None) -> None:
        self.shield, self.memory = shield, shield.memory() if memory is None else memory
        layout, self._tables = shield.rule.layout, shield.tables
        self.allowed, self.row, self.inputs = (
            self.memory[entries.start : entries.stop] for entries in (layout.allowed, layout.state, layout.inputs)
        )
        self._see, self._begin = entry_points()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.shield, self.memory)

    def see(self, state: Array, samples: float) -> int:
        """A Status, plus BREACH_UNIT times a Breach. `state` is a vector of doubles or singles."""
        return self._see[state.itemsize](self._tables, self.memory, state, samples)

    def resume(self, row: Array) -> int:
        """As `see`, with nothing known of the past but the clock."""
        lasting = self.memory[_LASTING]
        self.memory[: m.ALLOWED] = 0
        self.memory[_LASTING] = lasting
        return self.see(row, m.WHOLE_ACTION)

    def begin(self, proposal: int) -> int:
        """Start the proposal if it is allowed, and else the allowed action that descends most."""
        return self._begin(self._tables, self.memory, proposal)

    def law(self, action: int, row: Array) -> Array:
        """The inputs of an action's law, whether or not it is allowed."""
        self.resume(row)
        self.allowed[action] = 1
        self.begin(action)
        return self.inputs.copy()
