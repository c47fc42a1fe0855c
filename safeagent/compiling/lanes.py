"""A numba type for LANES doubles at once, so that a kernel reads like scalar code and always uses SIMD.

Arithmetic, comparisons, `abs`, and `& | ~` on masks work as on numpy arrays, with plain numbers broadcast. Every
operation is one IEEE operation, never fused or reordered, so results do not depend on the processor. The functions
at the end also take plain numbers, and then give a plain number.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

LANES = 16


class LanesType(types.Type):
    def __init__(self, name: str, scalar: Any, element: Any) -> None:
        self.scalar, self.llvm = scalar, ir.VectorType(element, LANES)
        super().__init__(name)

    def unify(self, context: Any, other: Any) -> Any:
        """A variable that starts as a plain number may go on as lanes."""
        return self if isinstance(other, types.Boolean if self == MASK else types.Float) else None


VECTOR, MASK = LanesType("Vector", types.float64, ir.DoubleType()), LanesType("Mask", types.boolean, ir.IntType(1))


@register_model(LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


@lower_cast(types.Number, LanesType)
@lower_cast(types.Boolean, LanesType)
def _broadcast(context: Any, builder: Any, given: Any, kind: Any, value: Any) -> Any:
    first = builder.insert_element(kind.llvm(None), context.cast(builder, value, given, kind.scalar), ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


_KINDS = {"v": VECTOR, "m": MASK}
_PLAIN = {"v": types.Number, "m": types.Boolean, "a": types.Array, "i": types.Integer}


def _define(function: Any, kinds: str, result: Any, emit: Callable[..., Any], always_lanes: bool = False) -> Any:
    """Teach numba `function`. Its arguments are v: vector or number, m: mask or flag, a: flat array, i: index."""
    ours = function.__module__ == __name__

    def in_lanes(args: Any) -> bool:
        return always_lanes or any(isinstance(arg, LanesType) for arg in args)

    def typer(*args: Any) -> Any:
        if not all(arg == _KINDS.get(k) or isinstance(arg, _PLAIN[k]) for k, arg in zip(kinds, args, strict=True)):
            return None
        return result if in_lanes(args) else getattr(result, "scalar", result) if ours else None

    typers = [lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)]
    type_callable(function)(lambda context: typers[len(kinds) - 1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = []
        for kind, given, value in zip(kinds, signature.args, args, strict=True):
            if kind == "a":
                value = context.data_model_manager[given].get(builder, value, "data")
            elif kind in _KINDS:
                wanted = _KINDS[kind] if in_lanes(signature.args) else _KINDS[kind].scalar
                value = context.cast(builder, value, given, wanted)
            values.append(value)
        emitted = emit(builder, *values)
        return context.get_dummy_value() if result is types.none else emitted

    if ours:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    else:
        mixed = [(LanesType, _PLAIN[kinds[0]]), (_PLAIN[kinds[0]], LanesType)] if len(kinds) == 2 else []
        for classes in [(LanesType,) * len(kinds), *mixed]:
            lower_builtin(function, *classes)(lower)
    return function


def _new(kinds: str, result: Any, emit: Callable[..., Any], always_lanes: bool = False) -> Any:
    def only_in_kernels(*args: Any) -> Any:
        raise TypeError("lanes exist only inside kernels")

    return _define(only_in_kernels, kinds, result, emit, always_lanes)


def _is_vector(x: Any) -> bool:
    return isinstance(x.type, ir.VectorType)


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any) -> Any:
        full_name = f"llvm.{name}.{f'v{LANES}' if _is_vector(x) else ''}f64"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), full_name)
        return builder.call(function, [x])

    return emit


def _address(builder: Any, data: Any, row: Any) -> Any:
    return builder.gep(builder.bitcast(data, VECTOR.llvm.as_pointer()), [row])


def _prefetch(builder: Any, data: Any, first: Any, count: Any) -> None:
    """Its two ends, for reading, into every level of the cache for data."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[ir.IntType(32)] * 3])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for index in (first, builder.add(first, builder.sub(count, count.type(1)))):
        address = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)
        builder.call(function, [address, *map(ir.IntType(32), (0, 3, 1))])


def _word(like: Any, value: int) -> Any:
    return ir.VectorType(ir.IntType(64), LANES)([value] * LANES) if _is_vector(like) else ir.IntType(64)(value)


def _power_of_two(builder: Any, k: Any) -> Any:
    biased = builder.add(builder.fptosi(k, _word(k, 0).type), _word(k, 1023))
    return builder.bitcast(builder.shl(biased, _word(k, 52)), k.type)


def _exponent(builder: Any, x: Any) -> Any:
    biased = builder.lshr(builder.bitcast(x, _word(x, 0).type), _word(x, 52))
    return builder.sitofp(builder.sub(biased, _word(x, 1023)), x.type)


def _some(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0)) if _is_vector(mask) else mask


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), "vv", VECTOR, getattr(ir.IRBuilder, _method))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), "vv", MASK, lambda b, x, y, sign=_sign: b.fcmp_ordered(sign, x, y))
_define(operator.ne, "vv", MASK, lambda b, x, y: b.fcmp_unordered("!=", x, y))
for _function, _method in {"and_": "and_", "iand": "and_", "or_": "or_", "ior": "or_"}.items():
    _define(getattr(operator, _function), "mm", MASK, getattr(ir.IRBuilder, _method))
_define(operator.invert, "m", MASK, ir.IRBuilder.not_)
_define(operator.neg, "v", VECTOR, ir.IRBuilder.fneg)
_define(abs, "v", VECTOR, _llvm("fabs"))

# load(array, row) and store(array, row, x) see a contiguous array of doubles as rows of LANES, and check no bounds.
load = _new("ai", VECTOR, lambda b, data, row: b.load(_address(b, data, row), align=8), always_lanes=True)
store = _new("aiv", types.none, lambda b, data, row, x: b.store(x, _address(b, data, row), align=8), always_lanes=True)
# prefetch(array, first, count) is only a hint, that these few entries of a contiguous array will soon be read.
prefetch = _new("aii", types.none, _prefetch)
spread = _new("v", VECTOR, lambda b, x: x, always_lanes=True)
filled = _new("vv", VECTOR, lambda b, like, value: value)  # The second argument, in lanes if the first is.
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
