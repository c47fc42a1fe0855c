"""Named tuples that a kernel gets by their address.

numba passes a tuple word by word, so with dozens of arrays in it a call costs more than a small function does, to run
and to compile. In a kernel a Pinned reads like the tuple itself. Its fields are numbers, contiguous arrays, and more
named tuples. Only the contents of the arrays can change.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox

_WORD = ir.IntType(64)


class _PinnedType(types.Type):
    def __init__(self, title: str, fields: dict[str, Any]) -> None:
        self.fields, self.places, self.words = fields, {}, 0
        for name, kind in fields.items():
            self.places[name] = self.words
            self.words += kind.words if isinstance(kind, _PinnedType) else 1 + getattr(kind, "ndim", 0)
        super().__init__(f"{title}({', '.join(f'{name}: {kind}' for name, kind in fields.items())})")

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "pinned", (zlib.crc32(self.name.encode()),)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        fields = {name: _type_of(field) for name, field in value._asdict().items()}  # type: ignore[attr-defined]
        return _PinnedType(type(value).__name__, fields)
    if not isinstance(value, np.ndarray):
        return {float: types.float64, int: types.int64, bool: types.boolean}[type(value)]
    if not value.flags.c_contiguous:
        raise ValueError("only a contiguous array can be pinned")
    return types.Array(numba.from_dtype(value.dtype), value.ndim, "C")


def _words(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for field in value:
            yield from _words(field)
    elif isinstance(value, np.ndarray):
        yield from (value.ctypes.data, *value.shape)
    else:
        yield int(np.float64(value).view(np.int64)) if isinstance(value, float) else int(value)


class Pinned:
    """It keeps `fields` alive. The address is valid in this process only, so never pickle one."""

    def __init__(self, fields: Any) -> None:
        self.fields, self._numba_type_ = fields, _type_of(fields)
        self._words = np.array(list(_words(fields)), np.int64)
        self.address = self._words.ctypes.data


@register_model(_PinnedType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(_PinnedType)
def _unbox(kind: Any, pinned: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(pinned, "address")
    pointer = c.builder.inttoptr(c.pyapi.long_as_longlong(address), _WORD.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _PinnedType

    def generic_resolve(self, kind: _PinnedType, name: str) -> Any:
        return kind.fields.get(name)


@lower_getattr_generic(_PinnedType)
def _field(context: Any, builder: Any, kind: _PinnedType, pointer: Any, name: str) -> Any:
    field, place = kind.fields[name], builder.gep(pointer, [_WORD(kind.places[name])])

    def word(offset: int) -> Any:
        loaded = builder.load(builder.gep(place, [_WORD(offset)]))
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    if isinstance(field, _PinnedType):
        return place
    if field == types.float64:
        return builder.bitcast(word(0), ir.DoubleType())
    if not isinstance(field, types.Array):
        return context.cast(builder, word(0), types.int64, field)
    array, item = context.make_array(field)(context, builder), context.get_data_type(field.dtype)
    shape, strides = [word(1 + axis) for axis in range(field.ndim)], [_WORD(context.get_abi_sizeof(item))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(length, strides[0]))
    data = builder.inttoptr(word(0), array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()
