"""A set of states, and the room that the kernels need to carry it along a loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.steps.intervals import INF
from safeagent.check.tube import forms as f
from safeagent.check.tube.evaluate import Formulas, Operands, evaluate, formulas
from safeagent.check.tube.flow import MOTION, Workspace
from safeagent.check.tube.forms import MOST_TERMS, SYMBOLS, Forms, new_forms
from safeagent.check.tube.loop import Loop, Unsupported
from safeagent.check.tube.merging import new_choices
from safeagent.check.tube.response import new_response
from safeagent.check.tube.sample import SPAN, Fault, Outcome, follow
from safeagent.compiling.jit import lean_kernel
from safeagent.model.graph import Expr

MOST_GENERATORS = 2000
MOST_SUBSTEPS = 4096
_MOST_NEW_SYMBOLS = 600  # For the errors of one law or field. Those beyond it stay slack.
_MOST_NUMBERS = 100_000_000
_STEPS_BETWEEN_CONSULTS = 256


class Zonotope(NamedTuple):
    """Points as forms.py encloses them: centre + generators @ e +- slack, from `low` to `high`.

    The first `round` entries of e lie in the unit ball, so this may also be an ellipsoid, or the sum of the two.
    """

    centre: np.ndarray
    generators: np.ndarray  # (coordinates, symbols)
    slack: np.ndarray
    low: np.ndarray
    high: np.ndarray
    round: int = 0

    @staticmethod
    def box(low: np.ndarray, high: np.ndarray) -> "Zonotope":
        """With a generator for each side that has a finite width above zero, in their order."""
        with np.errstate(invalid="ignore", over="ignore"):
            bounded = np.isfinite(high - low)
            centre = np.where(bounded, low / 2 + high / 2, 0.0)
        radius = np.where(bounded & (low == high) & (low == centre), 0.0, INF)
        wide = bounded & (radius > 0)
        radius[wide] = np.nextafter(np.maximum(high - centre, centre - low)[wide], INF)
        return Zonotope(centre, np.diag(radius)[:, wide], np.where(bounded, 0.0, INF), low, high)

    def rows(self, chosen: np.ndarray | slice) -> "Zonotope":
        centre, generators, slack, low, high = (np.asarray(part)[chosen] for part in self[:-1])
        return Zonotope(centre, generators, slack, low, high, self.round)


@lean_kernel
def _place(forms: Forms, start: Zonotope, rows: int) -> None:
    """The first `rows` of `forms` become `start`, and after that zero."""
    symbols, count = forms.symbols[0], start.generators.shape[1]
    symbols.round, symbols.kept, symbols.count = start.round, count, count
    for row in range(rows):
        f.set_interval(forms, row, 0.0, 0.0)
    for row in range(len(start.centre)):
        for j in range(count):
            if start.generators[row, j] != 0.0:
                forms.terms[row, j], forms.about[row].width = start.generators[row, j], j + 1
        f.finish(forms, row, start.centre[row], start.slack[row], start.low[row], start.high[row])


@lean_kernel
def _evaluate(code: Formulas, forms: Forms, operands: Operands, room: int) -> None:
    evaluate(code, forms, operands, room)


def _begin(forms: Forms, start: Zonotope, size: int, rows: int, most_symbols: int) -> None:
    """Kernels do not check their indices, so the shapes are checked here."""
    centre, generators, slack, low, high = (np.array(part, float, order="C") for part in start[:-1])
    fits = centre.shape == slack.shape == low.shape == high.shape == generators.shape[:1] == (size,)
    if not (fits and 0 <= start.round <= generators.shape[1] <= most_symbols):
        raise ValueError("the set does not fit the model")
    _place(forms, Zonotope(centre, generators, slack, low, high, int(start.round)), rows)


def _read(forms: Forms, rows: np.ndarray) -> Zonotope:
    about, symbols = forms.about[rows], forms.symbols[0]
    terms = forms.terms[rows, : symbols["count"]]
    return Zonotope(about["centre"], terms, about["slack"], about["low"], about["high"], int(symbols["round"]))


def _room_for(codes: Sequence[Formulas], least: int, spare: int) -> tuple[Forms, Operands, int]:
    """Rows for the nodes of any of `codes`, room for a sum, and how many symbols may be in use."""
    room = least + min(_MOST_NEW_SYMBOLS, sum(int(code.shared.sum()) for code in codes))
    rows, columns = max(len(code.tape.nodes) for code in codes), room + spare
    longest = max(spare, *(int((code.tape.nodes["last"] - code.tape.nodes["first"]).max(initial=0)) for code in codes))
    if max(longest + 2, columns) > MOST_TERMS or rows * columns > _MOST_NUMBERS:
        raise Unsupported("The model is too large for a tube.")
    operands = Operands(np.zeros(longest, np.int64), np.zeros(longest))
    return new_forms(rows, columns, np.zeros(1, SYMBOLS)), operands, room


class Tube:
    """After `begin` and any number of calls of `advance`, `now` encloses the state of every path from the start.

    `generators` is how many it may keep besides those of the start. More is tighter, and slower.
    """

    def __init__(self, loop: Loop, generators: int) -> None:
        if not 1 <= generators <= MOST_GENERATORS:
            raise Unsupported(f"A tube keeps from 1 to {MOST_GENERATORS} generators.")
        self.loop, self.generators = loop, int(generators)
        stages, rows, moving = loop.stages, loop.coordinates, len(loop.stages.field.moving)
        codes = (stages.law.code, stages.field.code, stages.between, stages.jump.code, stages.after)
        nodes, operands, room = _room_for(codes, generators + 3 * rows, rows)
        columns = nodes.terms.shape[1]
        budget.reserve(nodes.terms.nbytes)
        now, between, rates, shifts = (new_forms(n, columns, nodes.symbols) for n in (rows, rows, moving, moving))
        self.ranges = np.array([w.box for w in loop.loose], float).reshape(-1, 2)
        self.work = Workspace(
            now, self.ranges.copy(), nodes, between, rates, shifts, np.zeros(moving, MOTION), new_response(moving),
            operands, new_choices(rows, columns), room,
        )  # fmt: skip
        self._spans: list[np.ndarray] = []

    def begin(self, start: Zonotope, samples: int = 0) -> Outcome:
        """Start afresh, from a set of the loop's `given`, and test it as if so many samples had just ended."""
        _begin(self.work.now, start, len(self.loop.given), self.loop.coordinates, self.loop.coordinates)
        if samples and self.loop.reads_the_time:
            count = self.work.now.about[-1]
            count["centre"] = count["low"] = count["high"] = samples
            count["size"] = samples + 1
        self.work.motion.fill(0)
        self._spans = []
        return self._follow(0, 1)

    def resume(self, points: Zonotope) -> None:
        """Go on from another set of all the coordinates, whose first symbols stay those of the start."""
        symbols, rows = self.work.now.symbols[0], self.loop.coordinates
        kept = symbols["kept"]
        _begin(self.work.now, points, rows, rows, self.work.room)
        symbols["kept"] = kept

    def advance(self, samples: int, substeps: int, loose: np.ndarray | None = None) -> Outcome:
        """Go on for so many samples, at least one, or until there is a fault or every path is in the goal.

        A flow takes `substeps` steps in each. `loose`, as (variables, 2), bounds the loose variables in these samples.
        """
        if samples < 1 or not 1 <= substeps <= MOST_SUBSTEPS:
            raise Unsupported(f"A tube takes at least one sample, of 1 to {MOST_SUBSTEPS} steps.")
        self.work.loose[:] = self.ranges if loose is None else loose
        done = 0
        while True:
            budget.consult()
            outcome = self._follow(min(samples - done, max(1, _STEPS_BETWEEN_CONSULTS // substeps)), substeps)
            done += outcome.samples
            if done == samples or outcome.fault != Fault.NONE or outcome.arrived:
                return outcome._replace(samples=done)

    def _follow(self, samples: int, substeps: int) -> Outcome:
        loop, spans = self.loop, np.empty((samples, self.loop.coordinates), SPAN)
        h, steps = float(loop.period / int(substeps)), int(substeps) if loop.flows else 0
        outcome: Outcome = follow(loop.stages, self.work, h, steps, self.generators, spans)
        self._spans.append(spans[: outcome.samples, : len(loop.given)])
        return outcome

    @property
    def now(self) -> Zonotope:
        return _read(self.work.now, np.arange(len(self.loop.given)))

    @property
    def whole(self) -> Zonotope:
        """As `now`, with all the coordinates."""
        return _read(self.work.now, np.arange(self.loop.coordinates))

    @property
    def spans(self) -> np.ndarray:
        """(samples, given), with the fields "low" and "high": bounds that hold throughout each sample so far."""
        return np.concatenate(self._spans)


class Function:
    """Expressions, to be enclosed on sets. A condition's row is [1, 1] if it surely holds, and [0, 0] if it cannot."""

    def __init__(self, values: Sequence[Expr], conditions: Sequence[Expr], inputs: Sequence[Expr]) -> None:
        self._code = formulas(values, conditions, inputs)

    def on(self, points: Zonotope, new_symbols: bool = True) -> Zonotope:
        """The first generators of the result are those of `points`. Without `new_symbols`, it has no others."""
        tape = self._code.tape
        nodes, operands, room = _room_for([self._code], points.generators.shape[1], 1)
        _begin(nodes, points, tape.inputs, tape.inputs, room)
        _evaluate(self._code, nodes, operands, room if new_symbols else 0)
        return _read(nodes, tape.roots)
