"""What a shield with recovery says of states outside of any episode: what an episode that began there would."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent import budget
from safeagent.model.errors import ModelError
from safeagent.shield.memory import OUTSIDE
from safeagent.shield.record import Record

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


class _Forced(np.random.Generator):
    """Every toss forces descent."""

    def random(self, *_: Any, **__: Any) -> Any:
        return 0.0


def _episode(shield: Shield, row: Array, single: bool, step: float = 0, spent: float = 0) -> Any:
    budget.consult()
    forced = None if shield.freedom.probability is None else _Forced(np.random.PCG64(0))
    return shield.episode_with_plans(shield, row, forced, Record(0), single, step, spent)


def recoverable(shield: Shield, rows: Array, single: bool) -> Any:
    found = [_episode(shield, row, single).status < OUTSIDE for row in np.atleast_2d(rows)]
    return np.array(found, bool).reshape(rows.shape[:-1])[()]


def first_masks(shield: Shield, rows: Array, single: bool, step: float, spent: float) -> Array:
    if not (step >= 0 and spent >= 0):
        raise ModelError(f"step={step} and spent={spent} cannot be negative.")
    masks = [_episode(shield, row, single, step, spent).allowed() for row in np.atleast_2d(rows)]
    return np.array(masks, bool).reshape(*rows.shape[:-1], len(shield.actions))
