"""What a task asks of a tube, and where the tubes set out from. Horizons and invariance share this."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safeagent.certificate.tube import NO_START, Pieces
from safeagent.check.jobs import require
from safeagent.check.rules.horizon_policy import Policy, policy_of
from safeagent.check.rules.obligations import assume, starts_of
from safeagent.check.rules.program import within_limits
from safeagent.check.tube.loop import Conditions, Loop, closed_loop
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Start, Task, Variable
from safeagent.model.functions import decide
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

MOST_SAMPLES = 1_000_000
_MOST_AXES_OF_A_DISTANCE = 3


class Leaf(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    samples: int
    substeps: int


def is_fixed(core: Core, row: int) -> bool:
    """Whether this state never changes: a parameter, whether or not it is declared as one."""
    x = core.symbols[row]
    still = core.dynamics[row] is (x if core.time == "step" else ZERO) and core.reset[row] is x
    return still and not any(state.stops == core.states[row].name for state in core.states)


def _upper_limits(node: Expr, most: Expr) -> Iterator[tuple[Expr, int, Expr]]:
    """What follows from node <= most for single variables, as (x, sign, bound) with sign * x <= bound."""
    offset, weights = g.terms(node)
    most = most - offset - g.total((weight, term) for term, weight in weights.items() if term.constant)
    weights = {term: weight for term, weight in weights.items() if not term.constant}
    unsigned = all(w > 0 and (t.op in ("sqrt", "abs") or (t.op == "pow" and t.data == 2)) for t, w in weights.items())
    for term, weight in weights.items() if unsigned or len(weights) == 1 else ():
        bound = most / abs(weight)
        if term.op == "var":
            yield term, 1 if weight > 0 else -1, bound
        elif unsigned and decide(g.le(-bound)) is TRUE and term.op == "sqrt":
            yield from _upper_limits(term.args[0], bound**2)
        elif unsigned and decide(g.le(-bound)) is TRUE:
            bound = g.call("sqrt", bound) if term.op == "pow" else bound
            yield from itertools.chain(_upper_limits(term.args[0], bound), _upper_limits(-term.args[0], bound))
        elif term.op == "max" and weight > 0:
            yield from itertools.chain(*(_upper_limits(arg, bound) for arg in term.args))


def _distance(atom: Expr) -> tuple[Expr, list[Expr]] | None:
    """(r, s) if the comparison says that the vector s is at least the constant r long, with or without a root."""
    offset, weights = g.terms(atom.args[0]) if g.is_atom(atom) else (Fraction(0), {})
    radius = g.call("sqrt", g.const(offset)) if offset > 0 else None
    if len(weights) == 1 and (root := next(iter(weights))).op == "sqrt" and weights[root] < 0:
        radius, (offset, weights) = g.const(-offset / weights[root]), g.terms(-root.args[0])
        radius = None if offset else radius
    squares = all(term.op == "pow" and term.data == 2 and weight == -1 for term, weight in weights.items())
    return (radius, [term.args[0] for term in weights]) if radius is not None and weights and squares else None


class Setting:
    """A task, with the states that can change measured from `centre`, which may read those that cannot.

    Boxes are over the states and the unknown constants. They bound x itself where its centre is a constant, and
    x - centre where that reads a parameter. A box that is cut says nothing of a state that is `tied` to the others.
    """

    def __init__(self, core: Core, task: Task, centre: Sequence[Expr] | None = None) -> None:
        self.core, self.task, self.starts = core, task, starts_of(core, task)
        self.given = (*core.states, *(w for w in core.disturbances if w.constant))
        self.symbols = [v.symbol for v in self.given]
        self.changing = [row for row in range(len(core.states)) if not is_fixed(core, row)]
        self.centre = [ZERO] * len(self.changing) if centre is None else list(centre)
        self._moving = {core.symbols[row] for row in self.changing}
        require(len(self.centre) == len(self.changing), "the centre does not fit the states")
        fixed = set(core.symbols) - self._moving
        require(all(map(g.is_affine, self.centre)) and fixed >= set(g.variables(*self.centre)), "the centre moves")
        pairs = zip(self.changing, self.centre, strict=True)
        self._shift = {core.symbols[row]: core.symbols[row] + at for row, at in pairs if not at.constant}

    @cached_property
    def facts(self) -> list[Expr]:
        """What holds at every start and, as long as the inputs keep their limits, for ever.

        A state that never changes stays in its range, and goes on satisfying what the starts say of such states alone.
        A delayed input stays in its range, which is the input's.
        """
        found: list[Expr] = []
        for row, state in enumerate(self.core.states if self.starts else ()):
            if (state.delayed or row not in self.changing) and all(_inside(s.ranges[row], state) for s in self.starts):
                found += g.conjuncts(state.contains())
        for part in g.conjuncts(self.starts[0].condition) if self.starts else ():
            if self._moving.isdisjoint(g.variables(part)) and all(
                part in g.conjuncts(s.condition) for s in self.starts
            ):
                found.append(part)
        return found

    @cached_property
    def tied(self) -> dict[Expr, Expr]:
        """States that the equations of every start give in terms of the others. No box lies along such a start."""
        found: dict[Expr, Expr] = {}
        common = set.intersection(*(set(g.conjuncts(s.condition)) for s in self.starts)) if self.starts else set()
        free = self._moving - set(self._shift) - {x.symbol for x in self.core.states if x.integer or x.clock}
        for part in g.conjuncts(self.starts[0].condition) if self.starts else ():
            if part.op == "le" and part in common and g.le(-part.args[0]) in common:
                (gap,) = g.substitute(part.args, found)
                for x, weight in reversed(g.terms(gap)[1].items()):
                    if x in free and not (value := x - gap / weight).constant and x not in g.variables(value):
                        found = dict(zip(found, g.substitute(list(found.values()), {x: value}), strict=True))
                        found[x] = value
                        break
        return found

    @cached_property
    def _placing(self) -> dict[Expr, Expr]:
        """From the coordinates of a box that is cut, to the states. A cut of a whole number skips the fractions."""
        whole = all(shifted.integer for x, shifted in self._shift.items() if x.integer)
        require(whole, "the centre of a whole number is not whole")
        return self._shift | dict(zip(self.tied, g.substitute(list(self.tied.values()), self._shift), strict=True))

    def _clear_of_obstacle(self, atom: Expr) -> Expr:
        """Something that implies `atom`, and that reads the parameters only through x - centre if that can be done.

        If it is known that |t| >= R, then |s| >= r follows from |s - t| <= R - r, by the triangle inequality.
        """
        if not self._shift or (wanted := _distance(atom)) is None or len(wanted[1]) > _MOST_AXES_OF_A_DISTANCE:
            return atom
        for known in filter(None, map(_distance, self.facts)):
            if len(known[1]) == len(wanted[1]):
                signs = itertools.product((1, -1), repeat=len(known[1]))
                for order, sign in itertools.product(itertools.permutations(known[1]), signs):
                    apart = [s - k * t for s, k, t in zip(wanted[1], sign, order, strict=True)]
                    if self._moving.issuperset(g.variables(*g.substitute(apart, self._shift))):
                        length = g.call("sqrt", g.total((1, part**2) for part in apart))
                        return g.atom(atom.op, length + wanted[0] - known[0])
        return atom

    def _simplified(self, predicate: Expr) -> Expr:
        """Given the facts, this implies `predicate`."""
        parts = [part for part in g.conjuncts(predicate) if part not in self.facts]
        return assume(self.facts, [g.all_of(*map(self._clear_of_obstacle, parts))])[0]

    def conditions(self, action: Action) -> Conditions:
        """If a tube passes these, the action is admissible from each of its states, for any number of samples."""
        core, goal = self.core, self.task.goal or FALSE
        safe, in_range = self._simplified(self.task.safe), self._simplified(core.in_range)
        # Under continuous feedback an action may end between the tube's samples.
        between = g.all_of(safe, in_range) if core.time == "continuous" else safe
        return Conditions(
            law=g.all_of(action.when, within_limits(core, action)),
            between=core.seen([between])[0],
            after=g.all_of(safe, TRUE if in_range is safe else g.any_of(goal, in_range)),
            goal=goal,
        )

    def loop(self, action: int, wrap_all: bool = False) -> Loop:
        """`action` numbers a policy."""
        return self.loop_under(policy_of(self.core, action), wrap_all)

    def loop_under(self, policy: Policy, wrap_all: bool = False) -> Loop:
        return closed_loop(policy.with_picks(self.core), policy.action, self.conditions(policy.action), wrap_all)

    def box_around(self, start: Start) -> tuple[np.ndarray, np.ndarray]:
        """A box that holds the start, with every value of the unknown constants."""
        return self._box(start, self._shift, start.condition)

    def box_to_cut(self, start: Start) -> tuple[np.ndarray, np.ndarray]:
        """The same, but unbounded along the states that are tied."""
        return self._box(start, self._placing, self._condition(start))

    def _condition(self, start: Start) -> Expr:
        return g.all_of(start.condition, *(x.contains() for x in start.ranges if x.symbol in self.tied))

    def _box(self, start: Start, placing: dict[Expr, Expr], condition: Expr) -> tuple[np.ndarray, np.ndarray]:
        variables = (*start.ranges, *self.given[len(start.ranges) :])
        low, high = np.array([(-np.inf, np.inf) if v.symbol in placing else v.box for v in variables]).T.copy()
        if self._shift:
            offsets = Function([2 * x - shifted for x, shifted in self._shift.items()], [], self.symbols)
            found = offsets.on(Zonotope.box(*np.array([v.box for v in variables]).T))
            rows = [self.symbols.index(x) for x in self._shift]
            low[rows], high[rows] = found.low, found.high
        (condition,) = g.substitute([condition], placing)
        for atom in filter(g.is_atom, g.conjuncts(condition)):
            for x, sign, bound in _upper_limits(atom.args[0], ZERO):
                row, most = self.symbols.index(x), exact.bounds(bound)[1]
                low[row], high[row] = (
                    (low[row], min(high[row], most)) if sign > 0 else (max(low[row], -most), high[row])
                )
        return low, np.maximum(low, high)

    @cached_property
    def _placed(self) -> Function:
        return Function(g.substitute(self.symbols, self._placing), [], self.symbols)

    def states_in(self, offsets: Zonotope) -> Zonotope:
        """The states of a set that is given as the boxes are, with no more generators than that has."""
        return self._placed.on(offsets, new_symbols=False) if self._placing else offsets

    def condition_of(self, start: Start) -> Function:
        """Its one row, on a box, says whether the start's condition holds there."""
        return Function([], g.substitute([self._condition(start)], self._placing), self.symbols)

    def require_starts_within_limits(self) -> None:
        """No tube tests this, since `in_range` leaves out the states that saturate or wrap."""
        pairs = (pair for start in self.starts for pair in zip(start.ranges, self.core.states, strict=True))
        require(all(_inside(part, x) for part, x in pairs if x.saturate or x.periodic), "a start is beyond a limit")

    def leaves(self, covers: Sequence[Pieces]) -> list[Leaf]:
        """Boxes that together hold every start."""
        require(len(covers) == len(self.starts), "the tubes do not match the starts")
        self.require_starts_within_limits()
        found = []
        for start, pieces in zip(self.starts, covers, strict=True):
            low, high = pieces.tree.leaves(np.array([v.integer for v in self.given]))
            least, most = self.box_to_cut(start)
            require(((pieces.tree.low <= least) & (most <= pieces.tree.high)).all(), "the boxes do not cover the start")
            require(pieces.samples.shape == pieces.substeps.shape == (len(low),), "the tubes do not match the boxes")
            require(
                ((pieces.samples >= NO_START) & (pieces.samples <= MOST_SAMPLES)).all(), "a tube has no such length"
            )
            condition = self.condition_of(start)
            for leaf in map(Leaf, low, high, pieces.samples.tolist(), pieces.substeps.tolist()):
                if leaf.samples == NO_START:
                    require(condition.on(Zonotope.box(leaf.low, leaf.high)).high[0] == 0, "a start has no tube")
                else:
                    found.append(leaf)
        return found


def _inside(part: Variable, whole: Variable) -> bool:
    """Whether one range surely lies within another."""
    ends = ((whole.low, part.low, 1), (whole.high, part.high, -1))
    return all(a is None or (b is not None and decide(g.le(sign * (a - b))) is TRUE) for a, b, sign in ends)
