"""The rule's functions as machine code, and kernels called without the cost of dispatch or allocation."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from safeagent.compiling.jit import lean_kernel
from safeagent.numeric.assembly import REAL, Code, MachineCode, Value
from safeagent.shield.program import Function

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOATS: frozenset[np.dtype[Any]] = frozenset([FLOAT32, FLOAT64])


def assemble(function: Function, entries: int, width: int = 1) -> MachineCode:
    """For `call(address, memory)`. All reads come first, and the entries that do not change are not touched.

    With a `width`, the memory is (entries, width): so many memories side by side.
    """
    code = Code("ptr %memory", width)
    places = [code.write(f"getelementptr double, ptr %memory, i64 {entry * width}") for entry in range(entries)]
    memory = [Value(code, REAL, code.write(f"load {code.vector(REAL)}, ptr {place}, align 8")) for place in places]
    for entry, value in function(code, memory).items():
        code.lines.append(f"store {value}, ptr {places[entry]}, align 8")
    return code.finish()


@intrinsic
def stack(context: Any, count: Any) -> Any:
    """In a kernel, an array of so many doubles, unset, which lasts until it returns."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, size = context.make_array(signature.return_type)(context, builder), context.get_constant(types.intp, 8)
        data = builder.alloca(context.get_value_type(types.float64), values[0])
        data.align = 64  # So that the stack stays aligned for the widest vectors that a call passes on it.
        context.populate_array(array, data=data, shape=values, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return types.float64[::1](types.intp), write


def brief_kernel(function: Callable[..., Any]) -> Any:
    """As `lean_kernel`, for work so short that letting go of the GIL would add a good part to it."""
    compiled = lean_kernel(function)
    compiled.targetoptions.update(nogil=False)
    return compiled


def entry_point(kernel: Any, *examples: Any) -> Callable[..., Any]:
    """`kernel`, for arguments of exactly these types. Working the types out on each call took 0.1 µs an array.

    Nothing checks them, so an array of another type or number of dimensions would be misread.
    """
    function: Callable[..., Any] = kernel.compile(tuple(map(numba.typeof, examples)))
    return function


def any_vector(dtype: np.dtype[Any]) -> np.ndarray:
    """An example for `entry_point` that stands for a vector of any layout."""
    return np.empty(4, dtype)[::2]
