"""The sets of a task, asked about one point at a time: for pictures and for tests, never for proofs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from safeagent import budget
from safeagent.certificate import CellProof, Certificate
from safeagent.certificate.risk import RiskProof, RiskTable
from safeagent.certificate.tube import TubeProof
from safeagent.check.rules import obligations as o
from safeagent.loading import load
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Task
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import Simulator, nominal, scatter
from safeagent.numeric.starts import start_states
from safeagent.prove.verdict import Proved, Verdict
from safeagent.shield.risk.prices import OneAction, TablePrices, prices_of

Array = np.ndarray
Subject = Verdict | Certificate | Formulation | str | Path

_HITS, _BATCH, _MOST_DRAWS = 10_000, 1 << 16, 1 << 25
_NO_TASK = Task(g.TRUE, None, None, g.TRUE, None, None, "some", Fraction(1))


class Regions:
    """With a certificate, `certified` is the proved region. Without one it is the region that a proof would need.

    A point has a value for each of `core.names`. A proof by tubes certifies the starts, and has no cells.
    """

    def __init__(self, subject: Certificate | Formulation) -> None:
        self.certificate = subject if isinstance(subject, Certificate) else None
        self.formulation: Formulation = subject if isinstance(subject, Formulation) else subject.formulation
        self.core = self.formulation.core
        self.task = self.core.tasks[0] if self.core.tasks else _NO_TASK
        first = next(iter(self.certificate.tasks), None) if self.certificate else None
        self.proof = first if isinstance(first, CellProof) else None
        self.by_table = self.proof is not None and not self.proof.uses_lyapunov
        self.by_tubes = isinstance(first, TubeProof)
        self.risky = first if isinstance(first, RiskProof) else None
        self.from_starts = self.by_tubes or (self.risky is not None and not isinstance(first, RiskTable))
        self._compiled: dict[tuple[g.Expr, ...], Compiled] = {}

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.core)

    @cached_property
    def level(self) -> Fraction | None:
        """The proved level, or the stated one, or else an estimate of the highest L on the starts."""
        task = self.task
        if task.lyapunov is None or self.by_table or self.by_tubes or (self.risky and task.level is None):
            return None
        if self.proof is not None:
            return self.proof.level
        if task.level is not None:
            return Fraction(exact.nearest(task.level))
        found = [np.empty((0, len(self.core.states)))]
        for start in task.starts or ():
            points = np.vstack(
                [sampling.sample(start.ranges, start.condition, 512), sampling.corners(start.ranges, 64)]
            )
            found.append(points[self.holds(g.all_of(start.condition, task.defined), points)])
        values = self.values([task.lyapunov], np.vstack(found))
        values = values[np.isfinite(values)]
        return Fraction(values.max() + 1e-12 * abs(values.max())) if len(values) else None

    @cached_property
    def predicate(self) -> g.Expr:
        """The certified region. A table certifies only some cells of this."""
        if self.from_starts:
            starts = o.starts_of(self.core, self.task)
            return g.any_of(*(g.all_of(*(x.contains() for x in start.ranges), start.condition) for start in starts))
        task = replace(self.task, lyapunov=None, defined=g.TRUE) if self.by_table else self.task
        return g.all_of(task.defined, o.region(self.core, task, self.level))

    def action_index(self, name: str | None) -> int | None:
        if name is not None and name not in self.formulation.actions:
            raise ModelError(f"there is no action {name}. {suggest(str(name), self.formulation.actions)}")
        return None if name is None else self.formulation.actions.index(name)

    def nominal(self, expressions: Sequence[g.Expr], but: Sequence[str] = ()) -> list[g.Expr]:
        """`expressions` with each input and uncertain value, but for those named, in the middle of its range."""
        others = (*self.core.inputs, *self.core.disturbances, *self.core.noises)
        return g.substitute(expressions, {w.symbol: g.const(nominal(w)) for w in others if w.name not in but})

    def values(self, expressions: list[g.Expr], points: Array) -> Array:
        """(points, expressions), with a predicate as 1 or 0. What is uncertain takes its nominal value."""
        key = tuple(expressions)
        if key not in self._compiled:
            self._compiled[key] = Compiled(self.nominal(expressions), self.core.symbols)
        return self._compiled[key](np.atleast_2d(points))

    def holds(self, predicate: g.Expr, points: Array) -> Array:
        return self.values([predicate], points)[:, 0] > 0

    def in_goal(self, points: Array) -> Array:
        return self.holds(self.task.goal or g.FALSE, points)

    def certified(self, points: Array) -> Array:
        inside = self.holds(self.predicate, points)
        if self.risky is not None:
            return inside & (self.risk(points) <= float(self.core.risk or 0))
        return inside & (self.height(points) >= 0) if self.by_table else inside

    @cached_property
    def _prices(self) -> TablePrices | OneAction:
        assert self.risky is not None
        return prices_of(self.core, self.risky)

    def risk(self, points: Array) -> Array:
        """For a proof of a risk: a bound on that of an episode from each safe point in range."""
        return np.where(self.in_goal(points), 0.0, self._prices.risk_from(np.atleast_2d(points)))

    def height(self, points: Array) -> Array:
        """L at each point, or a table's rank. NaN where there is none."""
        if self.proof is not None and self.by_table:
            rank = self.proof.cell_values[self.cell_of(points)]
            return np.where(rank >= 0, rank, np.nan)
        if self.task.lyapunov is None:
            return np.full(len(points), np.nan)
        value, defined = self.values([self.task.lyapunov, self.task.defined], points).T
        return np.where((defined > 0) & np.isfinite(value), value, np.nan)

    def cell_of(self, points: Array) -> Array:
        """For each point, its row of the certificate's cells."""
        assert self.proof is not None
        return self.proof.cell_of(np.atleast_2d(points))

    def share(self) -> float:
        """An estimate of the share of the declared ranges that is certified, the same every time."""
        if not self.core.tasks or not np.isfinite([x.box for x in self.core.states]).all():
            raise ModelError("the share of the ranges that is certified needs a [task], and finite ranges.")
        rng, hits, tried = np.random.default_rng(0), 0, 0
        while hits < _HITS and tried < _MOST_DRAWS:
            budget.consult()
            hits, tried = hits + int(self.certified(scatter(self.core.states, rng, _BATCH)).sum()), tried + _BATCH
        return hits / tried

    def sample(self, count: int) -> Array:
        """Up to `count` certified states outside the goal, spread evenly, and the same every time."""
        if self.from_starts:
            points = start_states(self.core, np.random.default_rng(0), count)
            return points[~self.in_goal(points)]
        need = g.all_of(self.predicate, g.negate(self.task.goal or g.FALSE))
        points = sampling.sample(self.core.states, need, count * (16 if self.by_table else 1))
        return points[self.certified(points)][:count]


_kept = lru_cache(maxsize=8)(Regions)


def regions_of(subject: Subject) -> Regions:
    """The last few are kept, with what they have compiled. A path is read anew each time."""
    subject = load(subject) if isinstance(subject, str | Path) else subject
    if isinstance(subject, Verdict):
        subject = subject.certificate if isinstance(subject, Proved) else subject.formulation
    if not isinstance(subject, Certificate | Formulation):
        raise ModelError(
            f"expected a verdict, a certificate, a formulation or its path, and got {type(subject).__name__}."
        )
    return _kept(subject)
