"""What the kernels keep of one episode: one array of doubles, which starts as zeros, and which its caller owns.

Its first part, `memory`, is that of a plain episode (shield/memory.py). The certificate's rule works on it while the
true state is certified. Under a plan, the same entries hold the clock, the status, the action, the state and the
inputs. The rest, `run`, has the entries named here, and then the vectors that `Places` locates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from safeagent.compiling.jit import subroutine
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import Expr
from safeagent.numeric.assembly import Code, Value
from safeagent.numeric.compile import evaluate
from safeagent.shield.memory import Layout
from safeagent.shield.program import Function
from safeagent.shield.rule import Update, bit

Array = np.ndarray

RULING = 0  # 1 while the certificate rules,
KEPT = 1  # and 1 while a plan is kept.
VIOLATED = 2
END = 3  # At least L at the end of the kept plan, or -inf if that is in the goal. inf for a start's lasting action.
NEXT, LENGTH = 4, 5  # Its actions that have yet to start are those from the one up to the other.
ELAPSED = 6  # The samples of the action under way that have been observed.
PLANS = 7  # How many have been kept so far.
WORK = 8  # The samples that tubes have computed so far.
ANSWER = 9  # To the last request.
_VECTORS = 10

# Makes a function on so many entries callable, and returns what `call` needs for it.
Link = Callable[[Function, int], int]


class Places(NamedTuple):
    """Where vectors begin. Each but the last ends where the next begins."""

    row: int  # In `memory`: the measurement, with the parameters and setpoints,
    inputs: int
    after_inputs: int
    run: int  # and its end.
    given: int  # In `run`: a state or inputs from the caller.
    mask: int  # By action, 1 if it is allowed from this measurement, -1 if not, and 0 if that was not yet asked.
    estimate: int  # See check/realtime/sensing.py.
    expected: int  # The Sheet's `first`, for the action under way.
    actions: int
    size: int  # Of `memory` and `run` together.


def places_of(core: Core, layout: Layout, most: int) -> Places:
    states, own = len(core.states), sum(not x.parameter for x in core.states)
    lengths = [_VECTORS, max(states, len(core.inputs)), len(core.actions), 2 * states, 2 * own * core.samples]
    starts = np.cumsum(lengths).tolist()
    size = layout.size + starts[-1] + most // core.samples + 1
    return Places(layout.state.start, layout.inputs.start, layout.inputs.stop, layout.size, *starts, size)  # type: ignore[call-arg]


def link_graphs(link: Link, variables: Sequence[Expr], update: Update) -> int:
    """The function that reads `variables` from the first entries, and writes `update`. A predicate gives 1 or 0."""

    def write(code: Code, memory: Sequence[Value]) -> dict[int, Value]:
        roots = [bit(root) if root.op in g.PREDICATES else root for root in update.values()]
        return dict(zip(update, evaluate(code, roots, dict(zip(variables, memory, strict=False)), False), strict=True))

    return link(write, max(len(variables), 1 + max(update, default=0)))


@subroutine
def copy(target: Array, source: Array) -> None:
    """As far as the shorter goes."""
    for k in range(min(len(target), len(source))):
        target[k] = source[k]


@subroutine
def fill(target: Array, value: float) -> None:
    for k in range(len(target)):
        target[k] = value
