"""A dense layer as a loop over a table of weights. Written out, 90,000 weights took LLVM 20 s."""

from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from safeagent.numeric.assembly import REAL, Code, MachineCode, Value
from safeagent.numeric.vectormath import fused

_BLOCK = 8  # Rows that are summed side by side, so that no addition waits for the one before.


@singledispatch
def dense(
    code: Code, rows: np.ndarray, inputs: Sequence[Value], fast: bool, if_negative: Sequence[Value] = ()
) -> list[Value]:
    """For each row of weights, the sum of each times its input, added in that order.

    Given `if_negative`, a negative weight takes its input from there, as one end of an interval's sum needs.
    """
    padded = np.vstack([rows, np.zeros((-len(rows) % _BLOCK, rows.shape[1]))])
    table = code.table(padded.reshape(-1, _BLOCK, rows.shape[1]).swapaxes(1, 2))
    every = [*inputs, *if_negative]

    def write() -> str:
        given, outputs = code.array(len(every)), code.array(len(padded))
        for column, x in enumerate(every):
            code.lines.append(f"store {x}, {code.entry(given, column)}")
        loop = code.write(f"inttoptr i64 {_loop(code.width, fast, bool(if_negative)).address} to ptr")
        sizes = f"i64 {len(padded)}, i64 {len(inputs)}"
        code.lines.append(f"call void {loop}(ptr {table}, ptr {given}, ptr {outputs}, {sizes})")
        return outputs

    outputs = code.once(f"dense {fast} {table} {' '.join(x.name for x in every)}", write)
    return [code.pure(REAL, f"load {code.vector(REAL)}, {code.entry(outputs, row)}") for row in range(len(rows))]


_loops: dict[tuple[int, bool, bool], MachineCode] = {}  # Kept for good, since other code holds their addresses.


def _loop(width: int, fast: bool, by_sign: bool) -> MachineCode:
    """It is a function of its own, and so is optimised even when its caller is too long to be."""
    kind = (width, fast, by_sign)
    return _loops.get(kind) or _loops.setdefault(kind, _write_loop(*kind))


def _write_loop(width: int, fast: bool, by_sign: bool) -> MachineCode:
    """`%table` is (blocks, columns, rows in a block)."""
    code = Code("ptr %table, ptr %inputs, ptr %outputs, i64 %rows, i64 %columns", width)

    def numbers(first: str, index: str) -> list[Value]:
        start = code.write(f"getelementptr [{_BLOCK} x double], ptr {first}, i64 {index}")
        places = [code.write(f"getelementptr double, ptr {start}, i64 {k}") for k in range(_BLOCK)]
        return [code.spread(code.write(f"load double, ptr {place}"), REAL) for place in places]

    def given(index: str) -> Value:
        return Value(code, REAL, code.write(f"load {code.vector(REAL)}, {code.entry('%inputs', index)}"))

    with code.count("%rows", _BLOCK) as row:
        weights = code.write(f"getelementptr double, ptr %table, i64 {code.write(f'mul i64 {row}, %columns')}")
        totals = [code.slot(code.constant(-0.0)) for _ in range(_BLOCK)]  # Adding this changes no number.
        with code.count("%columns") as column:
            usual, other = given(column), given(code.write(f"add i64 {column}, %columns")) if by_sign else None
            for total, weight in zip(totals, numbers(weights, column), strict=True):
                x = usual if other is None else (weight < 0.0).select(other, usual)
                total.set(fused(x, weight, total.get()) if fast else total.get() + x * weight)
        for k, total in enumerate(totals):
            code.lines.append(f"store {total.get()}, {code.entry('%outputs', code.write(f'add i64 {row}, {k}'))}")
    return code.finish()
