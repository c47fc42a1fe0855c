"""The validated flow: where an action takes every state of a box, and how L changes on the way.

`ode.py` has the theorem for one step, `sample.py` the order of a sample, and `zonotope.py` and `pieces.py` the sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.rules import program
from safeagent.check.rules.program import Program
from safeagent.check.steps import sample
from safeagent.check.steps.affine import forms_for
from safeagent.check.steps.covers import joined
from safeagent.check.steps.enclosure import WORK_PER_CALL, Bounds, Enclosure, work_of
from safeagent.check.steps.ode import Field
from safeagent.check.steps.pieces import MOST_PIECES, Pieces, slots
from safeagent.check.steps.sample import AGES, Outcome, Sample, Scratch
from safeagent.check.steps.tape import record
from safeagent.check.steps.zonotope import zonotopes
from safeagent.compiling.jit import lean_kernel
from safeagent.compiling.lane_arrays import allocate, in_blocks, in_lanes
from safeagent.compiling.lanes import LANES
from safeagent.model import graph as g
from safeagent.model.branches import Branch
from safeagent.model.graph import ZERO, Expr

MAX_SUBSTEPS = 4096


class Ends(NamedTuple):
    """Boxes of states, in the program's coordinates, that hold the end of every path that has not entered the goal."""

    low: np.ndarray
    high: np.ndarray
    source: np.ndarray  # The box that each came from.


class Paths(NamedTuple):
    """For each box, what its paths do, if they start safe and in range. Nothing is known where it is `undecided`.

    Elsewhere every path is admissible or, in a refutation, none enters the goal and `ends` holds the admissible ones.
    """

    undecided: np.ndarray
    fault: np.ndarray  # In a refutation: a `sample.Fault` that some paths surely have.
    change: Bounds  # In L, over the paths that end outside the goal; low > high if there is none.
    after: Bounds  # L at their ends.
    deepest: np.ndarray  # The least change in L at any sample.
    ends: Ends


class Memory(NamedTuple):
    boxes: Bounds
    current: Pieces
    held: Pieces
    scratch: Scratch
    found: Outcome
    ends: Bounds  # (blocks, slots, states)
    ended: Any  # (blocks, slots)


@lean_kernel
def follow_blocks(
    plan: Sample, arrays: Memory, block: int, done: int, used: int, allowance: int
) -> tuple[int, int, int]:
    """Go on from a block of which `done` samples have left `used` pieces, for `allowance` samples of a piece."""
    memory = in_lanes(arrays)
    current, found = memory.current, memory.found
    while block < len(memory.ended) and allowance > 0:
        if done == 0:
            low, high = memory.boxes.low[block], memory.boxes.high[block]
            sample.begin(plan, low, high, current, memory.scratch.forms)
            used = 1
        allowance -= used
        used = sample.run(plan, done, current, used, memory.held, memory.scratch, found, block)
        done += 1
        if done == plan.shape.samples or used == 0:
            for slot in range(used):
                memory.ended[block, slot] = current.alive[slot]
                for k in range(plan.shape.states):
                    memory.ends.low[block, slot, k] = current.sets.low[slot, k]
                    memory.ends.high[block, slot, k] = current.sets.high[slot, k]
            block, done = block + 1, 0
    return block, done, used


def _stage(stage: program.Stage, inputs: Sequence[Expr]) -> sample.Stage:
    if not stage.branches:  # It changes nothing.
        stage = stage._replace(targets=(), branches=(Branch((), ()),), labels=(0,), wraps=(0,))
    branches = stage.branches
    assert all(len(branch.values) == len(stage.targets) for branch in branches)  # Kernels check no index.
    guards = list(dict.fromkeys(guard for branch in branches for guard in branch.guards))
    conditions = record([stage.require, stage.gain, *guards], inputs)
    required, gain, *nodes = conditions.roots.tolist()
    node_of, table = dict(zip(guards, nodes, strict=True)), np.full((len(branches), len(guards)), -1)
    for row, branch in zip(table, branches, strict=True):
        own = [node_of[guard] for guard in dict.fromkeys(branch.guards) if g.is_atom(guard)]
        row[: len(own)] = own
    return sample.Stage(
        conditions=conditions,
        required=required,
        gain=-1 if stage.gain is ZERO else gain,
        guards=np.ascontiguousarray(table[:, (table >= 0).any(0)]),
        values=record([value for branch in branches for value in branch.values], inputs),
        targets=np.array(stage.targets, np.int64),
        labels=np.array(stage.labels, np.int64),
        wraps=np.array(stage.wraps, np.int64),
    )


def _flow(plan: Program, substeps: int, refute: bool, inputs: Sequence[Expr]) -> sample.Flow:
    *rates, tally_rate = plan.field or [ZERO]
    moving = [k for k, rate in enumerate(rates) if rate is not ZERO]
    tests = (g.TRUE, g.TRUE, plan.allowed, plan.interrupts) if refute else (plan.along, plan.stays, g.TRUE, g.TRUE)
    tape = record([*tests, tally_rate, *(rates[k] for k in moving)], inputs)
    along, stays, allowed, interrupts, tally, *nodes = tape.roots.tolist()
    h = float(plan.period / substeps)
    field = Field(tape, np.array(moving, np.int64), np.array(nodes, np.int64), -1 if tally_rate is ZERO else tally, h)
    return sample.Flow(field, substeps if plan.field else 0, along, stays, allowed, interrupts)


def _tests(plan: Program, inputs: Sequence[Expr]) -> sample.Tests:
    outside = [part for part in g.conjuncts(g.negate(plan.goal)) if g.is_atom(part)]
    tape = record([plan.after, plan.goal, plan.in_range, plan.remainder, plan.lyapunov, *outside], inputs)
    after, goal, in_range, remainder, lyapunov, *nodes = tape.roots.tolist()
    return sample.Tests(tape, after, goal, in_range, remainder, lyapunov, np.array(nodes, np.int64))


class ValidatedFlow:
    """One action, ready to be followed from boxes. With `refute`, it looks for paths that surely fail."""

    def __init__(self, plan: Program, substeps: int, refute: bool = False) -> None:
        self.program, self._inputs = plan, [v.symbol for v in (*plan.coordinates, *plan.loose)]
        inputs, (epochs, epoch) = self._inputs, plan.epochs
        self._generators = len(plan.coordinates) + (AGES + epochs) * plan.states
        self._entry = Enclosure(plan.entry, inputs)
        self.sample = Sample(
            sample.Shape(plan.states, len(plan.coordinates), epoch, plan.samples, refute),
            _stage(plan.law, inputs),
            _flow(plan, substeps, refute, inputs),
            _stage(plan.jump, inputs),
            _tests(plan, inputs),
        )
        law, jump, flow = self.sample.law, self.sample.jump, self.sample.flow
        self._tapes = (
            flow.field.tape,
            law.conditions,
            law.values,
            jump.conditions,
            jump.values,
            self.sample.tests.tape,
        )
        sets = 10 * len(inputs) * self._generators
        self._each = sum(map(work_of, self._tapes)) + sets + flow.substeps * (2 * work_of(flow.field.tape) + sets)
        self.work = self._each * plan.samples  # Roughly, for one box.

    def follow(self, low: np.ndarray, high: np.ndarray, disturbances: np.ndarray) -> Paths:
        """From boxes of states, given as (boxes, states), under one box of the constant and then the varying
        disturbances, given as (disturbances, 2)."""
        plan, count = self.program, len(low)
        unset = np.zeros((len(self._inputs) - plan.states - len(disturbances), 2))  # The law sets the held inputs.
        low, high = joined(low, high, np.vstack([unset, disturbances]))
        for k, start in enumerate(self._entry.on(low, high) if plan.entry else ()):
            low[:, k], high[:, k] = start
        memory, position = self.memory(low, high), (0, 0, 0)
        while position[0] < len(memory.ended):
            budget.consult()
            position = follow_blocks(self.sample, memory, *position, 1 + WORK_PER_CALL // (LANES * self._each))

        found = Outcome._make(column.reshape(-1)[:count] for column in memory.found)
        block, slot, lane = np.nonzero(memory.ended)
        wanted = (source := block * LANES + lane) < count
        end_low, end_high = (corner[block[wanted], slot[wanted], :, lane[wanted]] for corner in memory.ends)
        change, after = Bounds(found.change_low, found.change_high), Bounds(found.after_low, found.after_high)
        ends = Ends(end_low, end_high, source[wanted])
        return Paths(found.undecided, found.fault, change, after, found.deepest, ends)

    @np.errstate(invalid="ignore")
    def memory(self, low: np.ndarray, high: np.ndarray) -> Memory:
        """For `follow_blocks`, from boxes of all the coordinates and then the varying disturbances."""
        plan, boxes = self.program, Bounds(in_blocks(low), in_blocks(high))
        blocks, shape = len(boxes.low), (len(self._inputs) + 1, self._generators)
        fault, change_low, change_high, after_low, after_high, deepest = allocate(6, blocks)
        change_low[:] = after_low[:] = deepest[:] = np.inf
        change_high[:] = after_high[:] = -np.inf
        undecided, small = allocate(2, blocks, dtype=bool)
        small[:] = ((boxes.high - boxes.low)[:, : plan.states] <= np.array(plan.fine)[:, None]).all(1)
        return Memory(
            boxes=boxes,
            current=slots(*shape),
            held=slots(*shape),
            scratch=Scratch(forms_for(*self._tapes), forms_for(*self._tapes), zonotopes(2, *shape)),
            found=Outcome(undecided, fault, change_low, change_high, after_low, after_high, deepest, small),
            ends=Bounds(*allocate(2, blocks, MOST_PIECES, plan.states)),
            ended=allocate(blocks, MOST_PIECES, dtype=bool),
        )
