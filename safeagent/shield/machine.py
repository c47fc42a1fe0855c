"""The rule's functions as machine code, and kernels called without the cost of dispatch or allocation."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from safeagent.model.graph import Expr
from safeagent.numeric.assembly import REAL, Code, MachineCode, Value
from safeagent.numeric.compile import evaluate
from safeagent.shield.rule import Update


def assemble(update: Update, variables: Sequence[Expr]) -> MachineCode:
    """For `call(address, memory)`. All reads come first, and the entries that do not change are not touched."""
    code = Code("ptr %memory", 1)
    places = [code.write(f"getelementptr double, ptr %memory, i64 {entry}") for entry in range(len(variables))]
    known = {
        x: Value(code, REAL, code.write(f"load {code.vector(REAL)}, ptr {place}, align 8"))
        for x, place in zip(variables, places, strict=True)
    }
    for entry, value in zip(update, evaluate(code, list(update.values()), known, fast=False), strict=True):
        code.lines.append(f"store {value}, ptr {places[entry]}, align 8")
    return code.finish()


class Room(threading.local):
    """Scratch memory for kernels that allocate nothing. Each thread has its own."""

    def __init__(self, size: int) -> None:
        self.array = np.zeros(size)


def entry_point(kernel: Any, *examples: Any) -> Callable[..., Any]:
    """`kernel`, for arguments of exactly these types. Working the types out on each call took 0.1 µs an array."""
    function: Callable[..., Any] = kernel.compile(tuple(map(numba.typeof, examples)))
    return function
