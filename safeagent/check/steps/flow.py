"""The validated flow, in numpy. docs/checker.md derives the step.

A piece is a set of points (coordinates, loose disturbances, tally): those of a box that also lie in a zonotope,
middle + generators @ t + slack with every |t_j| <= 1. Arrays hold one piece in each column.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.rules.program import Program, Stage
from safeagent.check.steps.arithmetic import EPS, TINY, Form, down, enclose, middle_of, up
from safeagent.model import graph as g
from safeagent.model.graph import Expr

AGES = 4  # For how many samples an error stays a generator.
STALE = 1.3  # A zonotope that is this much wider than the box is replaced by it.
CROWD = 256  # A small cell with more pieces than this is treated as a large one.
MIDDLE, SLACK, GENERATORS = range(3)


class Pieces(NamedTuple):
    tags: np.ndarray  # The cell; the last label and a hash of the switches, of the law and of the jump; the wraps.
    low: np.ndarray
    high: np.ndarray
    zonotope: np.ndarray  # (coordinates, 2 + generators, pieces)
    ranged: np.ndarray  # The path has stayed within the ranges.

    def take(self, chosen: Any) -> "Pieces":
        index = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Pieces(*(array.take(index, -1) for array in self))


def _hull(row: np.ndarray, low: Any, high: Any) -> tuple[Any, Any]:
    radius = abs(row[SLACK:]).sum(0) * (1 + EPS * len(row))
    return np.fmax(low, down(row[MIDDLE] - radius)), np.fmin(high, up(row[MIDDLE] + radius))


def _boxed(low: np.ndarray, high: np.ndarray, columns: int, lasting: int = 0) -> np.ndarray:
    """A box as a zonotope, in which each of the first `lasting` coordinates has a generator."""
    zonotope = np.zeros((len(low), columns, low.shape[1]))
    zonotope[:, MIDDLE], zonotope[:, SLACK] = middle_of(low, high)
    for k in range(lasting):
        zonotope[k, GENERATORS + k], zonotope[k, SLACK] = zonotope[k, SLACK], 0
    return zonotope


class Run:
    """One action from boxes of coordinates. With `refute`, it looks for paths that surely fail, not surely succeed.

    Afterwards `broken` marks the cells that are not shown to be admissible (with `refute`: not shown to fail), and
    `pieces`, `change` and `after` describe what is left outside the goal.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, program: Program, substeps: int, low: np.ndarray, high: np.ndarray, refute: bool = False
    ) -> None:
        self.program, self.refute, self.broken = program, refute, np.zeros(len(low), bool)
        self.fault = ""
        self.inputs = [v.symbol for v in (*program.coordinates, *program.loose)]
        self.lasting, self.deepest = len(program.coordinates), np.full(len(low), np.inf)
        low, high = (np.vstack([ends.T, np.zeros(len(ends))]) for ends in (low, high))
        for k, x in enumerate(self._enclose(program.entry, low.copy(), high.copy())[0] if program.entry else ()):
            low[k], high[k] = x.low, x.high
        self.small = np.less_equal((high - low)[: program.states].T, program.fine).all(1)
        epochs, self.epoch = program.epochs
        # A loose disturbance has no generator, since it may change at any moment.
        zonotope = _boxed(low, high, GENERATORS + self.lasting + (AGES + epochs) * program.states, self.lasting)
        tags = np.zeros((6, low.shape[1]), int)
        tags[0], tags[1::2] = np.arange(low.shape[1]), -1
        p = self.pieces = Pieces(tags, low, high, zonotope, np.full(low.shape[1], bool(program.field)))
        (start,), scale = self._enclose([-program.remainder], p.low, p.high)
        self._assign(p, -1, self._image(start, scale, 1, p.zonotope, 0 * p.zonotope[-1]), start.low, start.high)
        for sample in range(program.samples):
            self._refresh()
            self._age(sample, True)
            self._branch(program.law, 1, sample)
            for substep in range(substeps if program.field else 0):
                if substep:
                    self._age(sample + 1, False)
                self._advance(float(program.period / substeps))
            self._branch(program.jump, 3, sample)
            self._test(sample == program.samples - 1)
            if not self.pieces.tags.size:
                break

    def _enclose(self, roots: Sequence[Expr], low: np.ndarray, high: np.ndarray) -> tuple[list[Any], list[Form]]:
        """The roots on a box, and the forms of its inputs, which give the scale of the slopes."""
        values = enclose([*roots, *self.inputs], self.inputs, low, high, len(self.inputs))
        return values[: len(roots)], values[len(roots) :]

    def _image(self, f: Form, scale: list[Form], step: float, source: np.ndarray, base: np.ndarray) -> np.ndarray:
        """base + step * (the affine form f, taken at the zonotope `source`)."""
        row, size = np.zeros_like(base), f.size
        row[MIDDLE], row[SLACK] = f.centre, f.error
        for k, x in enumerate(scale):
            if f.slopes[k].any():
                gain, moved = np.where(f.slopes[k] != 0, f.slopes[k] / x.slopes[k], 0), source[k].copy()
                moved[MIDDLE] -= x.centre
                term = gain * moved
                term[SLACK] = abs(term[SLACK]) + TINY * x.slopes[k]
                row, size = row + term, size + (abs(gain) + TINY) * abs(moved).sum(0)
        row = base + step * row
        row[SLACK] += EPS * (1 + len(scale) / 4) * (abs(base).sum(0) + step * size) + TINY
        return row

    def _assign(self, p: Pieces, k: int, row: np.ndarray, low: Any, high: Any) -> None:
        p.zonotope[k], (p.low[k], p.high[k]) = row, _hull(row, low, high)

    def _add(self, p: Pieces, k: int, f: Form, scale: list[Form], step: float, source: np.ndarray) -> None:
        ends = down(p.low[k] + down(step * f.low)), up(p.high[k] + up(step * f.high))
        self._assign(p, k, self._image(f, scale, step, source, p.zonotope[k]), *ends)

    def _settle(self, p: Pieces, sure: Any, possible: Any, fault: str) -> np.ndarray:
        """Judge a condition of admissibility, and say which pieces go on."""
        if not self.refute:
            self.broken[p.tags[0, ~sure]] = True
            return ~self.broken[p.tags[0]] & (p.low <= p.high).all(0)
        self.fault = self.fault if possible.all() else fault
        return possible & (p.low <= p.high).all(0)

    def _guard(self, p: Pieces, gap: Form, scale: list[Form]) -> None:
        """Shrink each box, and the range of each t_j, to where gap <= 0 is possible."""
        reach = abs(gap.slopes).sum(0)
        spare = gap.error + reach - gap.centre + EPS * (len(scale) + 2) * gap.size
        for k, (slope, x) in enumerate(zip(gap.slopes, scale[: self.lasting], strict=False)):
            extent = (up(spare / abs(slope)) - (1 - EPS)) * x.slopes[k] + EPS * abs(x.centre) + TINY
            p.low[k] = np.where(slope < 0, np.fmax(p.low[k], down(x.centre - extent)), p.low[k])
            p.high[k] = np.where(slope > 0, np.fmin(p.high[k], up(x.centre + extent)), p.high[k])
        row = self._image(gap, scale, 1, p.zonotope, np.zeros_like(p.zonotope[0]))
        spare = up(abs(row[SLACK:]).sum(0) * (1 + EPS * len(row)) - row[MIDDLE])
        length = up(spare / (2 * abs(row[GENERATORS:])))  # t_j keeps this share of its range, at one end.
        length = np.where((length < 0.9) & (spare >= 0) & (gap.high > 0), length, 1)
        size, generators = abs(p.zonotope).sum(1), p.zonotope[:, GENERATORS:]
        p.zonotope[:, MIDDLE] += (generators * np.where(row[GENERATORS:] > 0, length - 1, 1 - length)).sum(1)
        p.zonotope[:, SLACK] += (EPS * size + TINY) * (length < 1).sum(0)
        generators *= length
        p.low[:], p.high[:] = _hull(p.zonotope.swapaxes(0, 1), np.where(spare < 0, np.inf, p.low), p.high)

    def _within(
        self, p: Pieces, guards: Sequence[Expr], values: dict[Expr, Any], scale: list[Form], keep: Any
    ) -> Pieces:
        keep = np.all([keep, *(values[guard].possible for guard in guards)], axis=0)
        part, gaps = p.take(keep), [values[guard.args[0]] for guard in guards]
        cutting = [gap for gap in gaps if (gap.high[keep] > 0).any()]
        scale = [Form(*(a[..., keep] for a in x)) for x in scale] if cutting else []
        for gap in cutting:
            self._guard(part, Form(*(a[..., keep] for a in gap)), scale)
        return part.take((part.low <= part.high).all(0)) if cutting else part

    def _branch(self, stage: Stage, tag: int, sample: int) -> None:
        if not stage.branches:
            return
        p, guards = self.pieces, [guard for branch in stage.branches for guard in branch.guards]
        roots = list(dict.fromkeys([stage.require, stage.gain, *guards, *(guard.args[0] for guard in guards)]))
        found, scale = self._enclose(roots, p.low, p.high)
        if stage.gain is not g.ZERO:
            self._add(p, -1, found[1], scale, 1, p.zonotope)
        fault, parts = "is undefined, or asks for an input beyond its limits", []
        keep = self._settle(p, found[0].sure, found[0].possible, fault)
        for branch, label, wraps in zip(stage.branches, stage.labels, stage.wraps, strict=True):
            parts.append(part := self._within(p, branch.guards, dict(zip(roots, found, strict=True)), scale, keep))
            if part.tags.size:
                forms, narrowed = self._enclose(branch.values, part.low, part.high)
                rows = [self._image(f, narrowed, 1, part.zonotope, np.zeros_like(part.zonotope[0])) for f in forms]
                for k, row, f in zip(stage.targets, rows, forms, strict=True):
                    self._assign(part, k, row, f.low, f.high)
                old = part.tags[tag + 1]
                new = np.where(self.small[part.tags[0]], (131 * old + sample + 1) % 2**18, (old + 1) % 4)
                part.tags[tag + 1] = np.where(part.tags[tag] == label, old, new)
                part.tags[tag], part.tags[5] = label, part.tags[5] ^ wraps
        p = Pieces(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
        self.small &= np.bincount(p.tags[0], minlength=len(self.small)) <= CROWD
        p.tags[2:5:2, ~self.small[p.tags[0]]] %= 4
        order = np.lexsort(p.tags)
        p = p.take(order[np.all(p.low[:, order] <= p.high[:, order], 0)])
        # Pieces with equal tags become the box around them.
        first = np.flatnonzero(np.diff(p.tags, prepend=-2).any(0))
        merged, several = p.take(first), np.diff(first, append=p.tags.shape[1]) > 1
        if several.any():
            merged.low[:], merged.high[:] = np.minimum.reduceat(p.low, first, 1), np.maximum.reduceat(p.high, first, 1)
            merged.ranged[:] = np.logical_and.reduceat(p.ranged, first)
            hull = merged.low[:, several], merged.high[:, several]
            merged.zonotope[..., several] = _boxed(*hull, p.zonotope.shape[1], self.lasting)
        self.pieces = merged

    def _refresh(self) -> None:
        zonotope, n = self.pieces.zonotope, self.program.states
        fresh = _boxed(self.pieces.low[:n], self.pieces.high[:n], zonotope.shape[1])
        current = abs(zonotope[:n, SLACK:]).sum(1) <= STALE * fresh[:, SLACK]
        zonotope[:n] = np.where(current[:, None], zonotope[:n], fresh)

    def _age(self, turn: int, between: bool) -> None:
        """Box the oldest generators, or after an epoch all that age, and make each state's error a generator."""
        zonotope, n = self.pieces.zonotope, self.program.states
        ageing = GENERATORS + self.lasting
        target = ageing + turn % AGES * n
        boxed = slice(target, target + n)
        if between and turn and turn % self.epoch == 0:  # This epoch's generators are still zero.
            boxed, target = slice(ageing, ageing + AGES * n), ageing + (AGES + turn // self.epoch - 1) * n
        zonotope[:, SLACK] += abs(zonotope[:, boxed]).sum(1)
        zonotope[:, SLACK] *= 1 + EPS * (boxed.stop - boxed.start)
        zonotope[:, boxed] = 0
        for k in range(n):
            zonotope[k, target + k], zonotope[k, SLACK] = zonotope[k, SLACK], 0

    def _advance(self, h: float) -> None:
        program, p, n = self.program, self.pieces, self.program.states
        moving = [k for k in range(n) if program.field[k] is not g.ZERO]
        goal = program.interrupts if self.refute else g.FALSE
        low, high = p.low.copy(), p.high.copy()
        for attempt in range(5 + n):  # No solution leaves a box B if x + [0, h] f(B) is strictly inside it.
            (*f, along, stays, entered), scale = self._enclose(
                [*program.field, program.along, program.stays, goal], low, high
            )
            slow, fast = (np.reshape([f[k][side] for k in moving], (len(moving), low.shape[1])) for side in (0, 1))
            least, most = (
                down(p.low[moving] + down(h * np.minimum(slow, 0))),
                up(p.high[moving] + up(h * np.maximum(fast, 0))),
            )
            enclosed = ((least > low[moving]) & (most < high[moving])).all(0)
            if enclosed.all():
                break
            pad = 0.25 * h * np.maximum(-slow, fast) * (1 + attempt) + 16 * EPS * (abs(least) + abs(most)) + 16 * TINY
            low[moving], high[moving] = (
                np.where(enclosed, low[moving], least - pad),
                np.where(enclosed, high[moving], most + pad),
            )
        first, second = p.zonotope.copy(), p.zonotope.copy()
        for k in moving:
            middle, radius = middle_of(f[k].low, f[k].high)
            first[k, SLACK] = up(first[k, SLACK] + h / 3 * radius + EPS * (abs(first[k, MIDDLE]) + h * abs(middle)))
            first[k, MIDDLE] += h / 3 * middle
        for k in moving:
            second[k] = self._image(f[k], scale, h / 2, first, second[k])
        for k in [*moving, -1] if program.field[-1] is not g.ZERO else moving:
            self._add(p, k, f[k], scale, h, second)
        p.ranged[:] &= stays.sure
        if self.refute:  # A path that is undefined somewhere fails anyway, so the enclosure may assume it is not.
            self.broken[p.tags[0, ~enclosed | entered.possible]] = True
            along = self._enclose([program.allowed], p.low, p.high)[0][0]
        self.pieces = p.take(self._settle(p, enclosed & along.sure, along.possible, "leaves the safe set"))

    def _test(self, last: bool) -> None:
        program, p = self.program, self.pieces
        outside = [part for part in g.conjuncts(g.negate(program.goal)) if g.is_atom(part)]
        roots = [
            program.after,
            program.goal,
            program.in_range,
            program.remainder,
            *outside,
            *(a.args[0] for a in outside),
        ]
        found, scale = self._enclose(roots, p.low, p.high)
        after, goal, in_range, remainder = found[:4]
        keep = self._settle(p, after.sure, after.possible, "leaves the safe set")
        if self.refute:
            self.broken[p.tags[0, keep & goal.possible]] = True
        ends = down(remainder.low + p.low[-1]), up(remainder.high + p.high[-1])
        change = _hull(self._image(remainder, scale, 1, p.zonotope, p.zonotope[-1]), *ends)
        np.minimum.at(self.deepest, p.tags[0], change[0])
        if last:  # Carry what was measured on each piece through the cut that follows.
            (L,), _ = self._enclose([program.lyapunov], p.low, p.high)
            level = _hull(self._image(L, scale, 1, p.zonotope, np.zeros_like(p.zonotope[0])), L.low, L.high)
            p = p._replace(tags=np.vstack([p.tags, np.arange(len(keep))]))
        p = self.pieces = self._within(p, outside, dict(zip(roots, found, strict=True)), scale, keep & ~goal.sure)
        if last:
            left = p.tags[-1]
            keep = self._settle(p, in_range.sure[left] | p.ranged, in_range.possible[left], "ends outside the ranges")
            self.pieces, self.change, self.after = (
                p.take(keep),
                np.array(change)[:, left[keep]],
                np.array(level)[:, left[keep]],
            )
        else:
            self.change = self.after = np.empty((2, 0))

    def by_cell(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hull, for each cell, of intervals on its pieces. It is [inf, -inf] where none is left."""
        least, most = np.full(len(self.broken), np.inf), np.full(len(self.broken), -np.inf)
        np.minimum.at(least, self.pieces.tags[0], low)
        np.maximum.at(most, self.pieces.tags[0], high)
        return least, most
