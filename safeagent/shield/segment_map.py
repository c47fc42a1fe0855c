"""The search of segment.py where the model is a map: each round of candidates goes through its affine forms."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.affine import Forms, evaluate, forms_for
from safeagent.check.steps.tape import Tape
from safeagent.compiling.jit import lean_kernel
from safeagent.compiling.lane_arrays import in_lanes
from safeagent.compiling.lanes import where
from safeagent.compiling.pinned import Pinned
from safeagent.shield import segment
from safeagent.shield.kernels import rounds_as_usual
from safeagent.shield.machine import brief_kernel, entry_point
from safeagent.shield.segment import CHANGE, END, Scratch, Setup

Array = np.ndarray


class _Map(NamedTuple):
    tables: Array
    setup: Setup
    scratch: Scratch
    tape: Tape
    forms: Forms


@brief_kernel
def _filter(on: _Map, memory: Array, inputs: Array, single: bool) -> int:
    """The whole search. `inputs` is the proposal, and becomes the result."""
    tables, setup, scratch, t, f = on.tables, on.setup, on.scratch, on.tape, on.forms
    if not rounds_as_usual(tables):
        return segment.WRONG_MODE
    action = segment.aim(tables, setup, memory, scratch, single, inputs, np.int64(0))
    box, found = in_lanes(scratch.box), in_lanes(scratch.lanes)
    tape = Tape(t.nodes, t.operands, t.roots, t.constraints, t.inputs)  # As the checker has compiled `evaluate`.
    forms = in_lanes(Forms(f.low, f.high, f.centre, f.error, f.slopes, f.reach, f.size, f.sure, f.possible))
    for _ in range(segment.ROUNDS if segment.searches(setup, memory) else 0):
        segment.lay(tables, setup, memory, scratch, single)
        evaluate(tape, box[0], box[1], forms)
        for row in range(CHANGE):
            found[row] = where(forms.sure[tape.roots[row]], 1.0, 0.0)
        found[CHANGE] = forms.high[tape.roots[CHANGE]]
        for k in range(len(tape.roots) - END):
            found[END + 2 * k], found[END + 2 * k + 1] = forms.low[tape.roots[END + k]], forms.high[tape.roots[END + k]]
        if not segment.choose(tables, setup, memory, scratch):
            break
    changed = segment.finish(tables, setup, memory, scratch, single, action, inputs)
    return segment.CHANGED if changed else segment.UNCHANGED


@lean_kernel
def _filter_rows(on: _Map, memories: Array, inputs: Array, single: bool, rows: Array) -> None:
    for row in rows:
        _filter(on, memories[row], inputs[row], single)


class MapSearch(threading.local):
    """Each thread has its own room to work in. Without `slopes`, the affine forms are plain intervals."""

    def __init__(self, tables: Array, setup: Setup, tape: Tape, slopes: bool) -> None:
        forms = forms_for(tape) if slopes else forms_for(tape._replace(inputs=0))
        on = Pinned(_Map(tables, setup, segment.new_scratch(tables, setup), tape, forms))
        self.filter = partial(entry_point(_filter, on, np.empty(0), np.empty(0), False), on)
        self.filter_rows = partial(_filter_rows, on)
