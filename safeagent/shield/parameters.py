"""The values of a task's parameters and setpoints, from a dict of numbers and arrays."""

from typing import Any, NamedTuple

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

Array = np.ndarray


class Given(NamedTuple):
    """The elements that have a value, in the order of `formulation.parameters`."""

    names: tuple[str, ...]
    values: Array  # (..., names)


class ParameterReader:
    """It finds where each element is once for each set of names and shapes, which is most of the work."""

    def __init__(self, formulation: Formulation) -> None:
        self._formulation = formulation
        self._layouts: dict[tuple[Any, ...], tuple[tuple[str, ...], Array]] = {}

    def __call__(self, given: Any, batch: tuple[int, ...] = ()) -> Given:
        """With a `batch` of (n,), each value has that leading axis."""
        try:
            arrays = {name: np.asarray(value, float) for name, value in given.items()}
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise ModelError(f"parameters must be a dict of numbers and arrays, and are {given!r:.200}.") from None
        shapes = tuple([(name, array.shape) for name, array in arrays.items()])
        if (layout := self._layouts.get((shapes, batch))) is None:
            layout = self._layouts[shapes, batch] = self._lay_out(shapes, batch)
        flat = [array.reshape(*batch, -1) for array in arrays.values()] or [np.empty((*batch, 0))]
        return Given(layout[0], np.concatenate(flat, -1).take(layout[1], -1))

    def _lay_out(self, shapes: tuple[Any, ...], batch: tuple[int, ...]) -> tuple[tuple[str, ...], Array]:
        """The elements, and where each is when the values are laid end to end."""
        places, end, known = {}, 0, self._formulation.parameters
        for name, shape in shapes:
            if shape[: len(batch)] != batch:
                raise ModelError(f"parameters.{name}: give a value for each of the {batch[0]} environments.")
            places[name] = end + np.arange(np.prod(shape[len(batch) :], dtype=int)).reshape(shape[len(batch) :])
            end += places[name].size
        found = self._formulation.elements("parameters", places)
        if unknown := [name for name in found if name not in known]:
            raise ModelError(f"parameters: {unknown[0]} is no [parameter] or [setpoint] of this task.")
        names = tuple(name for name in known if name in found)
        return names, np.array([found[name] for name in names], int)
