"""A numba type for LANES doubles at once, so that a kernel reads like scalar code and always uses SIMD.

Arithmetic, comparisons, `abs`, and `& | ~` on masks work as on numpy arrays, with plain numbers broadcast. Every
operation is one IEEE operation, never fused or reordered, so results do not depend on the processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


VECTOR, MASK = _Lanes("Vector"), _Lanes("Mask")
_DOUBLES, _BITS, _WORDS = (ir.VectorType(t, LANES) for t in (ir.DoubleType(), ir.IntType(1), ir.IntType(64)))


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _DOUBLES if kind == VECTOR else _BITS)


def _define(function: Any, kinds: str, result: Any, emit: Callable[..., Any]) -> Any:
    """Teach numba `function`. Its arguments are v: vector or number, m: mask, a: flat array, i: index."""
    accepted = {"v": (_Lanes, types.Number), "m": (_Lanes,), "a": (types.Array,), "i": (types.Integer,)}

    def typer(*args: Any) -> Any:
        fits = all(
            isinstance(arg, accepted[kind]) and (arg == MASK) == (kind == "m")
            for kind, arg in zip(kinds, args, strict=True)
        )
        ours = function.__module__ == __name__ or any(isinstance(arg, _Lanes) for arg in args)
        return result if fits and ours else None

    typers = [lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)]
    type_callable(function)(lambda context: typers[len(kinds) - 1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = []
        for kind, given, value in zip(kinds, signature.args, args, strict=True):
            if kind == "a":
                value = context.make_array(given)(context, builder, value).data
            elif kind == "v" and given != VECTOR:
                number = context.cast(builder, value, given, types.float64)
                first = builder.insert_element(_DOUBLES(None), number, ir.IntType(32)(0))
                value = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
            values.append(value)
        emitted = emit(builder, *values)
        return context.get_dummy_value() if result is types.none else emitted

    if function.__module__ == __name__:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    else:
        mixed = [(_Lanes, types.Number), (types.Number, _Lanes)] if kinds == "vv" else []
        for classes in [(_Lanes,) * len(kinds), *mixed]:
            lower_builtin(function, *classes)(lower)
    return function


def _new(kinds: str, result: Any, emit: Callable[..., Any]) -> Any:
    def only_in_kernels(*args: Any) -> Any:
        raise TypeError("lanes exist only inside kernels")

    return _define(only_in_kernels, kinds, result, emit)


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any) -> Any:
        kind = ir.FunctionType(_DOUBLES, [_DOUBLES])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64"), [x])

    return emit


def _address(builder: Any, data: Any, row: Any) -> Any:
    return builder.gep(builder.bitcast(data, _DOUBLES.as_pointer()), [row])


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _power_of_two(builder: Any, k: Any) -> Any:
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(k, _WORDS), _words(1023)), _words(52)), _DOUBLES)


def _exponent(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.sub(builder.lshr(builder.bitcast(x, _WORDS), _words(52)), _words(1023)), _DOUBLES)


def _some(builder: Any, mask: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), "vv", VECTOR, getattr(ir.IRBuilder, _method))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), "vv", MASK, lambda b, x, y, sign=_sign: b.fcmp_ordered(sign, x, y))
_define(operator.and_, "mm", MASK, ir.IRBuilder.and_)
_define(operator.or_, "mm", MASK, ir.IRBuilder.or_)
_define(operator.invert, "m", MASK, ir.IRBuilder.not_)
_define(operator.neg, "v", VECTOR, ir.IRBuilder.fneg)
_define(abs, "v", VECTOR, _llvm("fabs"))

# load(array, row) and store(array, row, x) see a contiguous array of doubles as rows of LANES, and check no bounds.
load = _new("ai", VECTOR, lambda b, data, row: b.load(_address(b, data, row), align=8))
store = _new("aiv", types.none, lambda b, data, row, x: b.store(x, _address(b, data, row), align=8))
spread = _new("v", VECTOR, lambda b, x: x)
where = _new("mvv", VECTOR, ir.IRBuilder.select)
some = _new("m", types.boolean, _some)
# larger(x, y) and smaller(x, y) give y if either is NaN.
larger = _new("vv", VECTOR, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
smaller = _new("vv", VECTOR, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
sqrt = _new("v", VECTOR, _llvm("sqrt"))
floor = _new("v", VECTOR, _llvm("floor"))
ceil = _new("v", VECTOR, _llvm("ceil"))
power_of_two = _new("v", VECTOR, _power_of_two)  # For whole k with |k| <= 1022.
exponent = _new("v", VECTOR, _exponent)  # floor(log2(x)), for normal x > 0.
