"""The kernels of a shield with recovery, and their data, as parts for the templates of its C."""

from typing import Any

import numpy as np

from safeagent.check.realtime.follow import HELD
from safeagent.compiling.lanes import LANES
from safeagent.shield import kernels
from safeagent.shield.c_code import Body, statements
from safeagent.shield.c_kernels.data import Data
from safeagent.shield.c_kernels.functions import Printer
from safeagent.shield.c_kernels.kinds import REAL, WHOLE, Term, View, kind_of
from safeagent.shield.c_kernels.primitives import LANE_TYPES
from safeagent.shield.compiled import CompiledRule
from safeagent.shield.memory import BREACH_UNIT, WRONG_MODE
from safeagent.shield.program import Function
from safeagent.shield.recovery import state
from safeagent.shield.recovery.kernel import OUT_OF_TURN, Request, serve
from safeagent.shield.recovery.recovery import Settings, new_recovery
from safeagent.shield.recovery.search import NO_ACTION


def printed_parts(settings: Settings, prefix: str) -> dict[str, Any]:
    """Where compiled kernels hold the address of a model's function, these hold its number, from 1."""
    functions: list[Body] = []

    def link(function: Function, entries: int) -> int:
        functions.append(statements(function, entries))
        return len(functions)

    def tables_of(shield: CompiledRule) -> np.ndarray:
        (program, steps), layout = shield.program, shield.rule.layout
        numbers = [link(own, layout.size) if own and own is not program.mask else 0 for own in program]
        return kernels.pack(numbers, steps, layout, shield.cells)

    recovery, printer = new_recovery(settings, link, tables_of), Printer(prefix)
    kinds = {"&w->root": kind_of(recovery), "state": View(REAL, 1), "request": WHOLE, "number": REAL}
    entrance = printer.call(serve, [Term(*argument) for argument in kinds.items()])
    return {
        "recovery": recovery, "at": recovery.places, "s": state, "functions": functions, "printer": printer,
        "data": Data(recovery, printer.types), "entrance": entrance.code, "lane_types": LANE_TYPES,
        "root": printer.types.stored(kind_of(recovery)), "vector": printer.types.stored(View(REAL, 1)),
        "takes_inputs": settings.takes_inputs, "Request": Request, "HELD": HELD, "NO_ACTION": NO_ACTION,
        "BREACH_UNIT": BREACH_UNIT, "WRONG_MODE": WRONG_MODE, "OUT_OF_TURN": OUT_OF_TURN, "LANES": LANES,
    }  # fmt: skip
