"""Laws and tests at the measured state, as exact arithmetic has them. The proof is about those, not about doubles.

Each is first enclosed in an interval of doubles, which nearly always settles it. If that leaves it open, a second,
thorough pass works in pairs of doubles and without fractions. What is open even then is reported so, never guessed.

A measurement may lie just outside of the certified region, as the double 0.1 lies above one tenth. It then stands for
a certified state within rounding of it, so a law must not jump between the two.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.graph import Expr
from safeagent.numeric.assembly import TRUTH, Code, Value
from safeagent.numeric.compile import evaluate
from safeagent.shield import memory as m
from safeagent.shield.double_double import DoubleDoubles, is_jump
from safeagent.shield.intervals import EPSILON, Interval, Intervals, Truth, size

# How far an input may be from its law, relative to its size plus that of its range, or plus 1 if that is less.
ROUGH = 2.0**-40  # Beyond this it is worked out again,
REFUSED = 2.0**-24  # and beyond this, which is coarser than float32, there is no input.
OPEN = 0.5  # In the memory, a test that is neither 1 nor 0.
_LONGEST = 2_000  # Operands. More are not written out in pairs of doubles, which take some 40 instructions for each.


@dataclass(frozen=True)
class Measurement:
    """Where a function finds its variables, and how they may differ from those of a certified state."""

    entries: Mapping[Expr, int]  # Each variable's place in the memory.
    rounded: Sequence[Expr]  # The states that rounding alone may have moved.
    rounding: Expr  # By this much, relative to their size.
    certified: Expr  # Where this holds, the measurement is itself a state that the proof covers.
    walls: Sequence[Expr]  # The comparisons that bound the certified region.


def work_out_tests(
    state: Measurement, jumps: Mapping[int, Expr], offers: Mapping[int, Expr], thorough: bool, code: Code,
    memory: Sequence[Value],
) -> dict[int, Value]:  # fmt: skip
    """Entries for `jumps` at the measurement itself, and for `offers` at the state that it stands for."""
    at = _Evaluation(code, state, memory, thorough)
    near = _Evaluation(code, state, memory, thorough, excused=offers.values())
    results, settled = {}, []
    for evaluation, roots in ((at, jumps), (near, offers)):
        for entry, root in roots.items():
            found = evaluation.enclosure(root)
            if isinstance(found, Truth):
                doubtful = found.possible.select(code.constant(OPEN), code.constant(0.0))
                results[entry] = found.sure.select(code.constant(1.0), doubtful)
                settled.append(found.sure | ~found.possible)
            else:
                results[entry] = found.low
                settled.append(found.low.equals(found.high))
    return results | {m.UNSETTLED: _unless_all(code, settled)}


def work_out_laws(
    state: Measurement, core: Core, entries: range, thorough: bool, code: Code, memory: Sequence[Value]
) -> dict[int, Value]:
    """The inputs of the action under way, within their limits. They are NaN if they cannot be vouched for."""
    laws = [as_measured(core, action.law) for action in core.actions]
    evaluation = _Evaluation(code, state, memory, thorough, excused=[law for row in laws for law in row])

    def of_action(choices: Sequence[Sequence[Value]]) -> Sequence[Value]:
        found = choices[-1]
        for action, own in enumerate(choices[:-1]):
            found = [memory[m.ACTION].equals(float(action)).select(a, b) for a, b in zip(own, found, strict=True)]
        return found

    values, closes = zip(
        *(of_action([evaluation.law(row[k], u) for row in laws]) for k, u in enumerate(core.inputs)), strict=True
    )
    inputs, close = _limited(core, values), reduce(operator.and_, closes)
    if switches := switches_on_inputs(core):
        # The plant may jump between a law's value and the double beside it. The double on the other side may do.
        closed = (as_measured(core, core.closed(action, switches)) for action in core.actions)
        meant = of_action([[end for switch in row for end in evaluation.enclosure(switch)] for row in closed])
        agreed = code.constant(False, TRUTH)
        for nudge in (0, EPSILON, -EPSILON) if thorough else (0,):
            tried = _limited(core, [value + size(value) * nudge for value in values])
            sent = dict(zip((u.symbol for u in core.inputs), tried, strict=True))
            plant = _Evaluation(code, state, memory, thorough, further=sent)
            found = [plant.enclosure(switch) for switch in switches]
            agrees = reduce(
                operator.and_, map(_is_narrow, map(Interval.hull, found, map(Interval, meant[::2], meant[1::2])))
            )
            inputs = [(agrees & ~agreed).select(new, old) for new, old in zip(tried, inputs, strict=True)]
            agreed = agreed | agrees
        close = close & agreed
    results = {entry: close.select(u, code.constant(math.nan)) for entry, u in zip(entries, inputs, strict=True)}
    return results | {m.UNSETTLED: _unless_all(code, [close])}


def as_measured(core: Core, expressions: Sequence[Expr]) -> list[Expr]:
    """Laws and their `when` read a state plus its sensor's error, which is what was measured."""
    return g.substitute(expressions, dict.fromkeys(core.law_errors, g.ZERO))


def switches_on_inputs(core: Core) -> list[Expr]:
    """The parts of the plant that jump at some value of one sample's inputs alone, as a dead band or a gear does.

    One that reads delayed inputs is given as it will be when the present ones get there.
    """
    inputs = [u.symbol for u in core.inputs]
    queued = dict(zip((x.symbol for x in core.states if x.delayed), itertools.cycle(inputs)))
    ages = {u: place // len(inputs) for place, u in enumerate([*inputs, *queued])}

    def switches(node: Expr) -> bool:
        read = set(g.variables(node.args[0])) if node.op in ("ite", "floor") else set()
        return bool(read) and read <= ages.keys() and len({ages[u] for u in read}) == 1

    found = filter(switches, g.order([*core.dynamics, *core.reset], switches))
    return g.substitute(list(found), queued | {w.symbol: middle_of(w) for w in (*core.disturbances, *core.noises)})


def middle_of(w: Variable) -> Expr:
    """A value in its range, or 0 if that has no middle."""
    middle = sum(w.box) / 2
    return g.const((middle // 1 if w.integer else middle) if math.isfinite(middle) else 0)


def doubles_within(u: Variable) -> tuple[float, float]:
    """The lowest and the highest double within an input's limits."""
    low = -math.inf if u.low is None else exact.bounds(u.low)[1]
    return low, math.inf if u.high is None else exact.bounds(u.high)[0]


def _limited(core: Core, values: Sequence[Value]) -> list[Value]:
    limits = map(doubles_within, core.inputs)
    return [value.at_least(low).at_most(high) for value, (low, high) in zip(values, limits, strict=True)]


def _is_narrow(x: Interval) -> Value:
    return x.high - x.low <= (size(x.low) + 1.0) * REFUSED


def _unless_all(code: Code, truths: list[Value]) -> Value:
    return reduce(operator.and_, truths, code.constant(True, TRUTH)).select(code.constant(0.0), code.constant(1.0))


class _Arithmetics:
    """Intervals and pairs of doubles over the same variables, some of which have a radius."""

    def __init__(self, code: Code, values: Mapping[Expr, Value], radii: Mapping[Expr, Value]) -> None:
        ends = {x: Interval(v - radii[x], v + radii[x]) if x in radii else Interval(v, v) for x, v in values.items()}
        self.coarse = Intervals(code, ends)
        self.fine = DoubleDoubles(code, {x: (value, radii.get(x)) for x, value in values.items()})

    def settle(self, jump: Expr, found: Interval | Truth) -> None:
        self.coarse.known[jump] = found
        self.fine.settle(jump, found)


class _Evaluation:
    """One pass. The jumps in the `excused` expressions are decided for all the states that the measurement may be."""

    def __init__(
        self,
        code: Code,
        state: Measurement,
        memory: Sequence[Value],
        thorough: bool,
        excused: Iterable[Expr] = (),
        further: Mapping[Expr, Value] | None = None,
    ) -> None:
        self._code, self._thorough = code, thorough
        self._values = {x: memory[entry] for x, entry in state.entries.items()} | dict(further or {})
        self._at = self._near = _Arithmetics(code, self._values, {})
        self._jumps: dict[Expr, Interval | Truth] = {}
        self._on_walls: dict[Expr, bool] = {}
        read = g.variables(*filter(is_jump, g.order(excused)))
        if rounded := [x for x in state.rounded if x in read]:
            (share,) = evaluate(code, [state.rounding], self._values, fast=False)
            if thorough:
                certified = _Evaluation(code, state, memory, thorough).enclosure(state.certified).sure
                share, self._on_walls = certified.select(code.constant(0.0), share), _on_walls(state.walls)
                self._excused = ~certified
            self._near = _Arithmetics(code, self._values, {x: size(self._values[x]) * share for x in rounded})

    def enclosure(self, root: Expr) -> Any:
        """An Interval for a number, and a Truth for a predicate."""
        for node in g.order([root], lambda node: node.constant or node in self._jumps):
            if is_jump(node) and not node.constant and node not in self._jumps:
                found = self._jumps[node] = self._decided(node)
                self._at.settle(node, found)
                self._near.settle(node, found)
        return self._at.coarse(root)

    def law(self, law: Expr, u: Variable) -> tuple[Value, Value]:
        """Its value, and whether that is close enough to the exact one. A whole number must be that very one."""
        if law.constant:
            return self._code.constant(exact.nearest(law)), self._code.constant(True, TRUTH)
        ends, short = self.enclosure(law), self._is_short(law, self._at)
        if self._thorough and short:
            ball = self._at.fine(law)
            value, ends = ball.high, ball.interval
        else:
            decided = {
                jump: found.possible if isinstance(found, Truth) else found.low
                for jump, found in (self._jumps if self._thorough else {}).items()
            }
            (value,) = evaluate(self._code, [law], self._values | decided, fast=False)
        share = 0.0 if law.integer else ROUGH if short and not self._thorough else REFUSED
        allowed = (size(value) + min(1.0, u.box[1] - u.box[0])) * share
        return value, (value - ends.low <= allowed) & (ends.high - value <= allowed) & (size(value) < math.inf)

    def _decided(self, jump: Expr) -> Interval | Truth:
        if not (self._thorough and self._is_short(jump, self._near)):
            found = self._near.coarse(jump)
        else:
            found = self._near.fine(jump)
            found = found if isinstance(found, Truth) else Interval(found.high, found.high + found.error)
        if isinstance(found, Truth) and (truth := self._on_walls.get(_normalised(jump))) is not None:
            if truth:
                return Truth(found.sure | (self._excused & found.possible), found.possible)
            return Truth(found.sure, found.sure | (found.possible & ~self._excused))
        return found

    def _is_short(self, root: Expr, arithmetics: _Arithmetics) -> bool:
        known = arithmetics.fine.known
        nodes = g.order([root], lambda node: node.constant or node in known or node in self._jumps)
        fresh = [node for node in nodes if node not in known and node not in self._jumps]
        return arithmetics.fine.operands + sum(len(node.args) for node in fresh) <= _LONGEST


def _normalised(atom: Expr) -> Expr:
    """The same comparison, scaled so that its first weight is 1 or -1."""
    first = next(iter(g.terms(atom.args[0])[1].values()))
    return g.atom(atom.op, atom.args[0] * (1 / abs(first)))


def _on_walls(walls: Iterable[Expr]) -> dict[Expr, bool]:
    """How each comparison with a wall comes out at a state on that wall, or just inside it if the wall is open."""
    found: dict[Expr, bool] = {}
    for wall in walls:
        offset, weights = g.terms(wall.args[0])
        gaps = [wall.args[0]]
        if [(term.op, weight > 0) for term, weight in weights.items()] == [("abs", True)]:
            ((term, weight),) = weights.items()
            gaps += [sign * weight * term.args[0] + offset for sign in (1, -1)]
        for gap in (gap for gap in gaps if not gap.constant):
            closed = wall.op == "le"
            truths = {g.le(gap): True, g.lt(gap): not closed, g.le(-gap): closed, g.lt(-gap): False}
            found |= {_normalised(atom): truth for atom, truth in truths.items()}
    return found
