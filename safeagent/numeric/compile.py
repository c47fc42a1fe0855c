"""From the expression graph to machine code, for Python and for cached kernels.

    f = Compiled([x * y, g.le(x, y)], [x, y])
    f(np.array([2.0, 3.0]))          # array([6., 1.]): a predicate is 1 or 0. (n, 2) gives (n, 2).

    @kernel
    def use(address, point, out):    # Pass f.address, and keep f alive meanwhile.
        call(address, point, out)    # Or call(f.batch_address, points, outs, n).

An address is valid in one process only. Pickle the Compiled, which compiles itself again, and never the number.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from safeagent import budget
from safeagent.compiling.jit import kernel
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr
from safeagent.numeric import vectormath
from safeagent.numeric.assembly import REAL, TRUTH, Code, MachineCode, Value, register_lanes
from safeagent.numeric.dense import dense

_DENSE = 16  # The fewest rows, and terms in each, that are summed in a loop.
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "inv": lambda x: x.like(1) / x,
    "abs": operator.methodcaller("call", "fabs"),
    "erf": operator.methodcaller("call_library", "erf"),
    **{
        op: operator.methodcaller("call", op)
        for op in ("sqrt", "exp", "log", "sin", "cos", "tanh", "atan", "asin", "floor")
    },
}


def evaluate(code: Code, roots: Sequence[Expr], known: Mapping[Expr, Value], fast: bool = True) -> list[Value]:
    """Write the instructions that compute `roots` from the `known` variables. See Compiled for `fast`."""
    values, nodes = dict(known), g.order(roots, lambda node: node.constant or node in known)
    layers = dense_layers([node for node in nodes if node not in known])
    for node in nodes:
        if node in values:
            continue
        budget.consult()
        if node.op in g.PREDICATES and node.constant:
            values[node] = code.constant(bool(exact.holds(node)), TRUTH)
        elif node.constant:
            values[node] = code.constant(exact.nearest(node))
        elif g.is_atom(node) and (gap := cleared(node.args[0])) is not node.args[0]:
            values[node] = evaluate(code, [g.atom(node.op, gap)], values, fast)[0]
        elif node.op == "sum" and (layer := layers.get(node.args)):
            inputs = [code.constant(1.0), *(values[arg] for arg in node.args)]
            values.update(zip(layer, dense(code, weights_of(layer), inputs, fast), strict=True))
        else:
            values[node] = _operation(node, values, fast)
    return [values[root] for root in roots]


def dense_layers(nodes: Sequence[Expr]) -> dict[tuple[Expr, ...], list[Expr]]:
    """By their terms, the sums that have the same ones, where there are enough weights for a loop to pay."""
    sums: dict[tuple[Expr, ...], list[Expr]] = {}
    for node in nodes:
        if node.op == "sum" and not node.constant:
            sums.setdefault(node.args, []).append(node)
    return {terms: rows for terms, rows in sums.items() if min(len(terms), len(rows)) >= _DENSE}


def weights_of(layer: Sequence[Expr]) -> np.ndarray:
    """For each of these sums, a row of its offset and its weights."""
    return np.array([_numbers(row) for row in layer])


def cleared(gap: Expr) -> Expr:
    """A positive multiple of `gap` that is whole, if it has one. Its sign is exact, unlike that of 3 * 0.1 - 0.3."""

    def visit(node: Expr, parts: list[tuple[int, Expr]]) -> tuple[int, Expr]:
        """A scale, which is 0 if none will do, and the node times that."""
        if node.op == "const":
            return node.data.denominator, g.const(node.data.numerator)
        if not parts or not all(own for own, _ in parts):
            return int(node.integer), node
        offset, weights = node.data if node.op == "sum" else (Fraction(0), [Fraction(1)] * len(parts))
        weights = [weight / own for weight, (own, _) in zip(weights, parts, strict=True)]
        if (scale := math.lcm(offset.denominator, *(weight.denominator for weight in weights))) >= 2**24:
            return 0, node
        terms = [scale * weight * part for weight, (_, part) in zip(weights, parts, strict=True)]
        return scale, sum(terms, g.const(scale * offset)) if node.op == "sum" else g.build(node.op, None, terms)

    scale, whole = g.fold([gap], visit, lambda node: node.integer or node.op not in ("sum", "abs", "min", "max"))[0]
    return whole if scale else gap


def _operation(node: Expr, values: Mapping[Expr, Value], fast: bool) -> Value:
    if node.op == "var":
        raise KeyError(f"{node.data[0]} is not among the variables")
    x, *others = args = [values[arg] for arg in node.args]
    match node.op:
        case "sum":
            return _sum(node, args, fast)
        case "mul":
            for top, bottom in (node.args, node.args[::-1]):
                if bottom.op == "inv" and not bottom.constant and bottom.args[0] in values:
                    return values[top] / values[bottom.args[0]]  # 49 * (1 / 49) would be below 1.
            return x * others[0]
        case "pow":
            result = x
            for bit in bin(node.data)[3:]:
                result = result * result * x if bit == "1" else result * result
            return result
        case "min" | "max":
            x, y = args[::-1] if node.args[0].constant else args
            return y.equals(y).select(x.at_most(y) if node.op == "min" else x.at_least(y), y)
        case "ite":
            return x.select(*others)
        case "le" | "lt":
            return x <= 0 if node.op == "le" else x < 0
        case "and" | "or":
            return reduce(operator.and_ if node.op == "and" else operator.or_, args)
    if fast and node.op in vectormath.FUNCTIONS:
        return vectormath.FUNCTIONS[node.op](x)
    if node.op not in _FUNCTIONS:
        raise NotImplementedError(f"the compiler has no operation {node.op!r}")
    return _FUNCTIONS[node.op](x)


def _sum(node: Expr, args: Sequence[Value], fast: bool) -> Value:
    offset, *weights = _numbers(node)
    total = args[0].like(offset) if offset else None
    for weight, x in zip(weights, args, strict=True):
        if total is None:
            total = x * weight
        else:
            total = vectormath.fused(x, weight, total) if fast and abs(weight) != 1 else total + x * weight
    assert total is not None
    return total


def _numbers(node: Expr) -> list[float]:
    """A sum's offset and weights. No offset is -0.0, since adding that changes no number, not even the sign of zero."""
    return [_nearest(node.data[0]) or -0.0, *map(_nearest, node.data[1])]


def _nearest(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _as_number(value: Value) -> Value:
    return value.cast("uitofp", REAL) if value.kind == TRUTH else value


@intrinsic
def call(context: Any, address: Any, *arguments: Any) -> Any:
    """In a kernel, call the machine code at `address`. Arguments are C-contiguous arrays, and integers."""
    if not all(isinstance(kind, types.Integer) or getattr(kind, "layout", None) == "C" for kind in arguments):
        return None

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        passed = []
        for index, kind in enumerate(arguments):
            value = builder.extract_value(values[1], index)
            if isinstance(kind, types.Array):
                passed.append(context.make_array(kind)(context, builder, value).data)
            else:
                passed.append(context.cast(builder, value, kind, types.int64))
        function = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), passed)

    return types.void(types.int64, types.StarArgTuple.from_types(arguments)), write


@kernel
def _at_point(address: int, point: np.ndarray, outputs: int) -> np.ndarray:
    out = np.empty(outputs)
    call(address, point, out)
    return out


@kernel
def _at_points(address: int, points: np.ndarray, outputs: int) -> np.ndarray:
    out = np.empty((len(points), outputs))
    call(address, points, out, len(points))
    return out


class Compiled:
    """`outputs` as a function of `variables`, in double precision. Each form is compiled on first use.

    By default every operation is rounded as in C without contraction: a sum runs from its offset through its terms
    in order, and elementary functions are the C library's. With `fast`, sums are fused and the functions are those
    of `vectormath`. Either way a point gives the same bits alone as anywhere in a batch.

    NaN passes through min and max, and satisfies no comparison. Where an output is undefined its value means
    nothing, so compile its `defined` predicate too.
    """

    def __init__(self, outputs: Sequence[Expr], variables: Sequence[Expr], fast: bool = False) -> None:
        self.outputs, self.variables, self.fast = tuple(outputs), tuple(variables), fast

    @cached_property
    def _single(self) -> MachineCode:
        code = Code("ptr %point, ptr %out", 1)

        def place(array: str, index: int) -> str:
            return f"ptr {code.write(f'getelementptr double, ptr {array}, i64 {index}')}, align 8"

        point = {
            x: Value(code, REAL, code.write(f"load {code.vector(REAL)}, {place('%point', index)}"))
            for index, x in enumerate(self.variables)
        }
        for index, value in enumerate(evaluate(code, self.outputs, point, self.fast)):
            code.lines.append(f"store {_as_number(value)}, {place('%out', index)}")
        return code.finish()

    @cached_property
    def _batch(self) -> MachineCode:
        code = Code("ptr %points, ptr %outs, i64 %n", register_lanes())
        with code.rows("%n") as rows:
            point = {x: rows.load("%points", REAL, j, len(self.variables)) for j, x in enumerate(self.variables)}
            for j, value in enumerate(evaluate(code, self.outputs, point, self.fast)):
                rows.store("%outs", _as_number(value), j, len(self.outputs))
        return code.finish()

    @cached_property
    def address(self) -> int:
        """For `call(address, point, out)`, with float64 arrays. Nothing checks their lengths."""
        return self._single.address

    @cached_property
    def batch_address(self) -> int:
        """For `call(address, points, outs, n)`, which fills the first n rows of `outs`."""
        return self._batch.address

    def __call__(self, points: Any) -> np.ndarray:
        """The outputs at one point, or at each row of a matrix."""
        points = np.ascontiguousarray(points, np.float64)
        if points.ndim > 2 or points.shape[-1] != len(self.variables):
            raise ValueError(f"expected rows of {len(self.variables)} numbers, and got the shape {points.shape}")
        if points.ndim == 1:
            return _at_point(self.address, points, len(self.outputs))
        return _at_points(self.batch_address, points, len(self.outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.outputs, self.variables, self.fast)
