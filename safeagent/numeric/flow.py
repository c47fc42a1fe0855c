"""The validated flow: where an action can take every state of a box, and how L changes on the way."""

from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.rules.program import Program, Stage
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import LANES
from safeagent.model import graph as g
from safeagent.numeric import push as k
from safeagent.numeric import zonotope as z
from safeagent.numeric.enclose import enclose
from safeagent.numeric.tape import Tape, cost, record


class Outcome(NamedTuple):
    """For each box, over all of its states that start safe and in range. Bounds hold where `admissible` does."""

    admissible: np.ndarray
    doomed: np.ndarray  # A hint only: some path was seen to be inadmissible.
    whole: np.ndarray  # No switch cut the box, so what was seen of one path holds for all.
    touched: np.ndarray  # Some path may have entered the goal.
    # Over the paths that end outside the goal; low > high if there is none.
    change_low: np.ndarray
    change_high: np.ndarray
    after_low: np.ndarray
    after_high: np.ndarray
    end_low: np.ndarray  # (boxes, states), in the program's own coordinates.
    end_high: np.ndarray
    deepest: np.ndarray  # The least change in L at any sample.
    work: int
    pieces: np.ndarray  # If asked for, (boxes, k.MAX_PIECES, states, 2): the boxes whose hull is the end. NaN for none.


class Flow:
    """One action of one task, ready to be run on boxes of states."""

    def __init__(self, program: Program, substeps: int = 1) -> None:
        self.program, self.substeps = program, substeps
        self._inputs = [v.symbol for v in (*program.coordinates, *program.loose)]
        self._shape = z.layout(program.states, len(program.coordinates), len(program.loose), *program.epochs)
        self.rest = np.array([v.box for v in (*program.coordinates, *program.loose)[program.states :]]).reshape(-1, 2)
        self.rest[: len(program.law.targets)] = 0  # The law sets these before anything reads them.
        outside = [part for part in g.conjuncts(g.negate(program.goal)) if g.is_atom(part)]
        tests = [program.after, program.goal, program.in_range, program.remainder, program.lyapunov, *outside]
        self._field = self._record([*program.field, program.along, program.stays, program.allowed])
        self._tests, self._entry = self._record(tests), self._record(list(program.entry))
        self._law, self._jump = self._stage(program.law), self._stage(program.jump)
        others = cost(self._law.tape) + cost(self._jump.tape) + cost(self._tests)
        self.cost = program.samples * (others + substeps * (2 * cost(self._field) + self._shape.rows))  # For a box.
        steps = (float(program.period / Fraction(substeps)), substeps if program.field else 0, program.samples)
        self._model = (self._shape, self._law, self._field, self._jump, self._tests, *steps, np.array(program.fine))
        rows = k.room_rows(self._shape, self._law, self._field, self._jump, self._tests)
        self._parts = list(pairwise(accumulate(rows, initial=0)))
        self._rows = sum(rows)

    def _record(self, roots: list[g.Expr]) -> Tape:
        return record(roots, self._inputs)

    def _stage(self, stage: Stage) -> k.CompiledStage:
        parts = dict.fromkeys(part for branch in stage.branches for part in (*branch.guards, *branch.values))
        root = {part: index for index, part in enumerate(parts, 2)}
        count = len(stage.branches)
        guards = np.zeros((count, max((len(branch.guards) for branch in stage.branches), default=0)), np.int64)
        values = np.zeros((count, len(stage.targets)), np.int64)
        for index, branch in enumerate(stage.branches):
            guards[index, : len(branch.guards)] = [root[guard] for guard in branch.guards]
            values[index] = [root[value] for value in branch.values]
        targets, labels, wraps = (np.array(row, np.int64) for row in (stage.targets, stage.labels, stage.wraps))
        return k.CompiledStage(
            self._record([stage.require, stage.gain, *parts]), targets, guards, values, labels, wraps
        )

    def push(
        self, low: np.ndarray, high: np.ndarray, disturbances: np.ndarray | None = None, pieces: bool = False
    ) -> Outcome:
        """Run the action from each box, given as (boxes, states).

        `disturbances` is (constants then loose ones, 2), and narrows their ranges for this call.
        """
        program, rest = self.program, self.rest.copy()
        if disturbances is not None:
            rest[len(rest) - len(disturbances) :] = disturbances
        low, high = (
            np.ascontiguousarray(np.hstack([ends, np.broadcast_to(rest[:, side], (len(ends), len(rest)))]), float)
            for side, ends in enumerate((low, high))
        )
        if low.shape != high.shape or low.shape[1] != len(self._inputs):
            raise ValueError(f"each box needs {program.states} coordinates")
        fields = k.END + 2 * program.states
        budget.reserve(8 * (self._rows * LANES + len(low) * (fields + 2 * program.states * k.MAX_PIECES * pieces)))
        ends = np.full((len(low), k.MAX_PIECES * pieces, program.states, 2), np.nan)
        if program.entry:
            start = enclose(self._entry, low, high)
            low[:, : program.states], high[:, : program.states] = start.low.T, start.high.T
        memory = allocate(self._rows).ravel()
        room = k.Room._make(memory[first * LANES : last * LANES] for first, last in self._parts)
        found = np.ones((fields, -(-len(low) // LANES) * LANES))  # A box that is never reached has failed.
        k.push_boxes(*self._model, budget.alarm(), room, low, high, found, ends)
        budget.consult()
        work, found = int(found[k.STEPS, ::LANES].sum()) * LANES * self.cost // program.samples, found[:, : len(low)]
        flags = found[k.FAILED] == 0, found[k.DOOMED] > 0, found[k.CUT] == 0, found[k.TOUCHED] > 0
        bounds = found[k.CHANGE_LOW], found[k.CHANGE_HIGH], found[k.AFTER_LOW], found[k.AFTER_HIGH]
        return Outcome(*flags, *bounds, found[k.END :: 2].T, found[k.END + 1 :: 2].T, found[k.DEEPEST], work, ends)
