"""Arrays whose entries are lanes, so that a kernel can write `forms.low[node]` and mean LANES numbers.

`allocate` makes a numpy array with a last axis of LANES. Inside a kernel, `in_lanes` sees such an array, or a named
tuple of them, without that axis. Fewer indices than axes give a view. No bounds are checked.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from safeagent.compiling.lanes import LANES, MASK, VECTOR

_CACHE_LINE = 64
_STORED = {VECTOR: VECTOR.llvm, MASK: ir.VectorType(ir.IntType(8), LANES)}


def allocate(*shape: int, dtype: type = float) -> np.ndarray:
    """Zeros, of doubles or of flags, that begin on a cache line."""
    size = math.prod(shape) * LANES * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(*shape, LANES)


def in_blocks(rows: np.ndarray) -> np.ndarray:
    """A (count, columns) array as blocks of LANES rows, one in each lane. The last row fills what is left over."""
    count, columns = rows.shape
    blocks = allocate(-(-count // LANES), columns)
    padded = np.concatenate([rows, rows[-1:].repeat(-count % LANES, axis=0)])
    blocks[...] = padded.reshape(len(blocks), LANES, columns).transpose(0, 2, 1)
    return blocks


class _LaneArray(types.Type):
    def __init__(self, entry: Any, axes: int) -> None:
        self.entry, self.axes = entry, axes
        super().__init__(f"LaneArray({entry}, {axes})")


@register_model(_LaneArray)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [("data", types.voidptr), ("shape", types.UniTuple(types.intp, kind.axes))])


def _view(builder: Any, data: Any, shape: list[Any]) -> Any:
    return cgutils.pack_struct(builder, [builder.bitcast(data, cgutils.voidptr_t), cgutils.pack_array(builder, shape)])


def _data_and_shape(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, list[Any]]:
    """Of a lane array, or of a numpy array."""
    model = context.data_model_manager[kind]
    return model.get(builder, value, "data"), cgutils.unpack_tuple(builder, model.get(builder, value, "shape"))


def _type_in_lanes(given: Any) -> Any:
    if isinstance(given, types.BaseNamedTuple):
        return types.BaseTuple.from_types([_type_in_lanes(part) for part in given], given.instance_class)
    if not (isinstance(given, types.Array) and given.layout == "C" and given.ndim > 1):
        raise TypeError(f"{given} was not made by allocate")
    return _LaneArray({types.float64: VECTOR, types.boolean: MASK}[given.dtype], given.ndim - 1)


def _value_in_lanes(context: Any, builder: Any, given: Any, value: Any) -> Any:
    kind = _type_in_lanes(given)
    if isinstance(given, types.BaseNamedTuple):
        parts = zip(given, cgutils.unpack_tuple(builder, value), strict=True)
        return context.make_tuple(builder, kind, [_value_in_lanes(context, builder, *part) for part in parts])
    data, shape = _data_and_shape(context, builder, given, value)
    return _view(builder, data, shape[:-1])


@intrinsic
def in_lanes(typing: Any, given: Any) -> Any:
    """The caller keeps the arrays alive."""
    return _type_in_lanes(given)(given), lambda context, builder, _, args: _value_in_lanes(
        context, builder, given, args[0]
    )


def _entry_type(array: Any, index: Any) -> Any:
    indices = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not isinstance(array, _LaneArray) or not all(isinstance(each, types.Integer) for each in indices):
        return None
    left = array.axes - len(indices)
    return array.entry if left == 0 else _LaneArray(array.entry, left) if left > 0 else None


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, list[Any]]:
    """The address of array[index], and the shape that is left."""
    kind, index_type = signature.args[:2]
    data, shape = _data_and_shape(context, builder, kind, args[0])
    several = isinstance(index_type, types.BaseTuple)
    given = zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True) if several else [(args[1], index_type)]
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in given]
    offset = indices[0]
    for axis in range(1, kind.axes):
        offset = builder.mul(offset, shape[axis])
        offset = builder.add(offset, indices[axis]) if axis < len(indices) else offset
    return builder.gep(builder.bitcast(data, _STORED[kind.entry].as_pointer()), [offset]), shape[len(indices) :]


type_callable(operator.getitem)(lambda context: _entry_type)
type_callable(len)(lambda context: lambda array: types.intp if isinstance(array, _LaneArray) else None)


@type_callable(operator.setitem)
def _assignment_type(context: Any) -> Any:
    return lambda array, index, value: types.none if _entry_type(array, index) in _STORED else None


@lower_builtin(operator.getitem, _LaneArray, types.Any)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, shape = _locate(context, builder, signature, args)
    if shape:
        return _view(builder, address, shape)
    stored = builder.load(address, align=1)
    return stored if signature.return_type == VECTOR else builder.icmp_unsigned("!=", stored, stored.type(None))


@lower_builtin(operator.setitem, _LaneArray, types.Any, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    entry = signature.args[0].entry
    value = context.cast(builder, args[2], signature.args[2], entry)
    stored = value if entry == VECTOR else builder.zext(value, _STORED[MASK])
    builder.store(stored, _locate(context, builder, signature, args)[0], align=1)
    return context.get_dummy_value()


@lower_builtin(len, _LaneArray)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _data_and_shape(context, builder, signature.args[0], args[0])[1][0]
