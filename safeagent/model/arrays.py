"""Vectors and matrices of expressions. numpy works out the shapes, on arrays of positions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.functions import Term, as_number

MAX_SIZE = 250_000
MAX_AXES = 4

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Array:
    """One term for each element, row by row. It has at least one axis."""

    shape: Shape
    items: tuple[Term, ...]


Value = Term | Array


def shape_of(value: Value) -> Shape:
    return value.shape if isinstance(value, Array) else ()


def items_of(value: Value) -> tuple[Term, ...]:
    return value.items if isinstance(value, Array) else (value,)


def shaped(shape: Shape, items: Sequence[Term]) -> Value:
    return Array(shape, tuple(items)) if shape else items[0]


def spelled(shape: Shape) -> str:
    """A shape, for a message."""
    return f"shape {list(shape)}" if shape else "one number (shape [])"


def element_names(name: str, shape: Shape) -> list[str]:
    return [f"{name}[{','.join(map(str, place))}]" for place in np.ndindex(shape)] if shape else [name]


def require_within_limits(shape: Shape) -> Shape:
    if math.prod(shape) > MAX_SIZE or len(shape) > MAX_AXES:
        raise ModelError(f"an array of {spelled(shape)} is beyond the limit of {MAX_SIZE} numbers or {MAX_AXES} axes.")
    return shape


def _positions(value: Value) -> np.ndarray:
    return np.arange(len(items_of(value))).reshape(shape_of(value))


def _gather(value: Value, positions: Any) -> Value:
    items, positions = items_of(value), np.asarray(positions)
    return shaped(require_within_limits(positions.shape), [items[k] for k in positions.ravel().tolist()])


def stack(rows: Sequence[Value]) -> Array:
    shapes = list(dict.fromkeys(map(shape_of, rows))) or [()]
    if len(shapes) > 1:
        raise ModelError(
            f"the entries of a list must be alike, and these have {spelled(shapes[0])} and {spelled(shapes[1])}."
        )
    return Array(require_within_limits((len(rows), *shapes[0])), tuple(item for row in rows for item in items_of(row)))


def rows(value: Value) -> list[Value]:
    if not isinstance(value, Array):
        raise ModelError("`for` runs over the rows of an array, and this is one number. For a count, write range(n).")
    return [_gather(value, row) for row in _positions(value)]


def transposed(value: Value) -> Value:
    return _gather(value, _positions(value).T)


def indexed(value: Value, index: tuple[Any, ...]) -> Value:
    if not isinstance(value, Array):
        raise ModelError("this is one number, so it takes no index. Declare an array with shape = [...].")
    try:
        return _gather(value, _positions(value)[index])
    except ModelError:
        raise
    except (IndexError, ValueError, OverflowError) as error:
        raise ModelError(f"no such part of an array of {spelled(value.shape)} ({error}). Count from 0.") from None


def common_shape(values: Sequence[Value]) -> Shape:
    shapes = list(dict.fromkeys(map(shape_of, values)))
    try:
        return require_within_limits(np.broadcast_shapes(*shapes))
    except ModelError:
        raise
    except ValueError:
        named = " and ".join(spelled(shape) for shape in shapes if shape)
        raise ModelError(f"{named} do not match, element by element. For a matrix product, write @.") from None


def spread(value: Value, shape: Shape) -> tuple[Term, ...]:
    """The elements of `value`, repeated to fill `shape`."""
    return items_of(value if shape_of(value) == shape else _gather(value, np.broadcast_to(_positions(value), shape)))


def lanes(value: Value, axis: int | None) -> tuple[Shape, list[tuple[Term, ...]]]:
    """The shape that a reduction along `axis` leaves, and the terms that go into each of its elements."""
    if axis is None:
        return (), [items_of(value)]
    shape = shape_of(value)
    if not -len(shape) <= axis < len(shape):
        raise ModelError(f"there is no axis {axis} in {spelled(shape)}. Count from 0.")
    positions, items = np.moveaxis(_positions(value), axis, -1), items_of(value)
    left = positions.shape[:-1]
    flat = positions.reshape(math.prod(left), shape[axis]).tolist()
    return left, [tuple(items[k] for k in lane) for lane in flat]


def product(left: Value, right: Value, charge: Callable[[int], None]) -> Value:
    """left @ right, for vectors and matrices. `charge` is told the work, before it is done."""
    a, b = shape_of(left), shape_of(right)
    if not (0 < len(a) <= 2 and 0 < len(b) <= 2 and a[-1] == b[0]):
        advice = "The last size of one must be the first of the other." if a and b else "To scale, write *."
        raise ModelError(f"@ cannot multiply {spelled(a)} by {spelled(b)}. {advice}")
    shape = require_within_limits(a[:-1] + b[1:])
    charge(math.prod(shape) * b[0])
    columns = lanes(right, 0)[1]
    return shaped(shape, [dot(row, column) for row in lanes(left, -1)[1] for column in columns])


def dot(left: Sequence[Term], right: Sequence[Term]) -> Term:
    parts = []
    for a, b in zip(left, right, strict=True):
        x, y = as_number(a).value, as_number(b).value
        parts.append((x.data, y) if x.op == "const" else (y.data, x) if y.op == "const" else (1, x * y))
    return Term(g.total(parts), g.all_of(*(term.defined for term in (*left, *right) if term.defined is not g.TRUE)))
