"""The values of a task's parameters, as an observation shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safeagent.gym.reading import Reader
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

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
        self._formulation, self._reader, self._batch = formulation, reader, batch
        self.observed = callable(reader)
        self.names: list[str] = []
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._places = np.empty(0, int)

    def __call__(self, observation: Any) -> Array:
        given = self._reader(observation) if callable(self._reader) else self._reader
        batch = self._batch if self.observed else ()
        try:
            arrays = {name: np.asarray(value, float) for name, value in given.items()}
        except (AttributeError, TypeError, ValueError):
            raise ModelError(f"parameters must be a dict of numbers and arrays, and are {given!r:.200}.") from None
        if wrong := [name for name, array in arrays.items() if array.shape[: len(batch)] != batch]:
            raise ModelError(f"parameters.{wrong[0]}: give a value for each of the {batch[0]} environments.")
        if (shapes := {name: array.shape[len(batch) :] for name, array in arrays.items()}) != self._shapes:
            self._lay_out(shapes)
        flat = np.concatenate([np.empty((*batch, 0)), *(arrays[n].reshape(*batch, -1) for n in self._shapes or ())], -1)
        return np.broadcast_to(flat[..., self._places], (*self._batch, len(self.names)))

    def _lay_out(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Find where each element is, when the values are laid end to end."""
        places, end = {}, 0
        for name, shape in shapes.items():
            places[name] = end + np.arange(np.prod(shape, dtype=int)).reshape(shape)
            end += places[name].size
        found = self._formulation.elements("parameters", places)
        if unknown := [name for name in found if name not in self._formulation.parameters]:
            raise ModelError(f"parameters: {unknown[0]} is no [parameter] or [setpoint] of this task.")
        self.names = [name for name in self._formulation.parameters if name in found]
        self._shapes, self._places = shapes, np.array([found[name] for name in self.names], int)


def after_the_states(formulation: Formulation, observation: Array) -> dict[str, Array]:
    """The parameters in an observation that lists them after the states."""
    return dict(zip(formulation.parameters, observation[..., len(formulation.states) :].T, strict=True))


def before_the_parameters(formulation: Formulation, observation: Array) -> Array:
    return observation[..., : len(formulation.states)]
