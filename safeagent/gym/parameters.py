"""The values of a task's parameters, as an observation shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safeagent.gym.reading import Reader
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield.parameters import ParameterReader

Array = np.ndarray


class Parameters:
    """Turns what `reader` gives, a dict of numbers and arrays, into a vector with an entry for each of `names`.

    `batch` is () for one environment. For a vector of n it is (n,), and each value has that leading axis.
    """

    def __init__(self, formulation: Formulation, reader: Reader | Mapping[str, Any], batch: tuple[int, ...]) -> None:
        if not callable(reader) and not isinstance(reader, Mapping):
            raise ModelError(
                f"parameters={reader!r:.100}: give a dict by name, or a function from an observation to one."
            )
        self._read, self._reader, self._batch = ParameterReader(formulation), reader, batch
        self.observed = callable(reader)
        self.names: tuple[str, ...] = ()

    def __call__(self, observation: Any) -> Array:
        if callable(self._reader):
            self.names, values = self._read(self._reader(observation), self._batch)
            return values
        self.names, values = self._read(self._reader)
        return np.broadcast_to(values, (*self._batch, len(values)))


def after_the_states(formulation: Formulation, observation: Array) -> dict[str, Array]:
    """The parameters in an observation that lists them after the states."""
    return dict(zip(formulation.parameters, observation[..., len(formulation.states) :].T, strict=True))


def before_the_parameters(formulation: Formulation, observation: Array) -> Array:
    return observation[..., : len(formulation.states)]
