"""The system under one law, in floating point, at the extremes of what is uncertain."""

import copy
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from safeagent.check.rules.program import bounded_noise
from safeagent.check.steps.positivity import degree_of
from safeagent.model import graph as g
from safeagent.model.core import Action, Core
from safeagent.numeric import sampling
from safeagent.prove.polynomials import gram_size
from safeagent.prove.rows import lawful
from safeagent.prove.schedule import SMALL_GRAM_MATRIX
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial

_COMPLEX_STEP = 1e-30  # The imaginary part of p(z + i h v) / h is the slope of a polynomial along v, with no loss.
_DOUBT = 1e-7  # Relative to a Jacobian, a rate that cannot be told from zero.


class Law(NamedTuple):
    """A law that is being designed: the inputs are idle + feedback, clipped to their limits."""

    idle: np.ndarray
    feedback: Polynomial


class Loop:
    """`law` is one of the actions, or one to design. `centre` is the equilibrium that it is to hold."""

    def __init__(self, core: Core, law: Action | Law, centre: np.ndarray) -> None:
        self.core, self.law, self.centre = core, law, centre
        others = bounded_noise(core, Fraction(1))
        self.extremes = np.unique(sampling.corners(others, schedule.EXTREMES)[: -1 if others else 1], axis=0)
        self._inputs = [v.symbol for v in (*core.states, *others, *core.inputs)]
        self._dynamics = loops.function(loops.onward(core), self._inputs)
        self._reset = loops.function(core.reset, self._inputs) if core.time == "sampled" else None
        self._own_law = loops.function(law.law, self._inputs) if isinstance(law, Action) and law.law else None
        self.in_goal = loops.function([core.tasks[0].goal or g.FALSE], core.symbols)
        self.limits = np.array([u.box for u in core.inputs]).reshape(-1, 2).T
        self.allowed = g.all_of(law.when, lawful(core, law)) if isinstance(law, Action) else g.TRUE
        self._drifts = np.zeros((len(self.extremes), len(centre)))
        self._substeps = self._needed_substeps() if core.time == "sampled" else 0

    @cached_property
    def is_easy_to_prove(self) -> bool:
        """Whether boxes, or a small sum of squares, settle the change in a quadratic even with little room."""
        core = self.core
        field = core.closed(self.law, core.dynamics) if isinstance(self.law, Action) else core.dynamics
        degree = max(map(degree_of, field))
        degree = degree + 1 if core.time == "continuous" else 2 * degree
        by_squares = degree < np.inf and gram_size(len(core.states), int(degree)) <= SMALL_GRAM_MATRIX
        return core.time != "sampled" and (len(core.states) <= schedule.FEW_STATES or by_squares)

    def under(self, law: Law) -> "Loop":
        other = copy.copy(self)
        other.law = law
        return other

    def without_drift(self) -> "Loop":
        """The same, less the constant push that each extreme gives at the centre, which is then at rest."""
        other = copy.copy(self)
        other._drifts = np.vstack(list(self._moves(self.centre[None], 0)))
        return other

    def function(self, roots: list[g.Expr]) -> Callable[[np.ndarray], np.ndarray]:
        """From states to the highest value of each root over the extremes."""
        each = loops.function(roots, self._inputs)
        return lambda states: np.max([each(full) for full in self._rows(states)], axis=0)

    def _rows(self, states: np.ndarray) -> Iterator[np.ndarray]:
        for values in self.extremes:
            full = np.zeros((len(states), len(self._inputs)))
            full[:, : states.shape[1]], full[:, states.shape[1] : states.shape[1] + len(values)] = states, values
            yield full

    def _needed_substeps(self) -> int:
        """Of Runge-Kutta steps in a sample, for the fastest mode at the centre."""
        n, steps = len(self.centre), 1e-6 * loops.spans(self.core.states)
        rates = self._dynamics(next(self._rows(self.centre + np.vstack([np.diag(steps), np.zeros(n)]))))
        fastest = abs(np.linalg.eigvals(np.nan_to_num((rates[:n] - rates[n]) / steps[:, None]))).max()
        return int(np.clip(np.ceil(2 * fastest * float(self.core.period)), 1, schedule.MOST_SUBSTEPS))

    def _moves(self, states: np.ndarray, nudge: np.ndarray | float) -> Iterator[np.ndarray]:
        """For each extreme: the velocity under continuous feedback, and otherwise the move in one sample."""
        n, first_input = states.shape[1], len(self._inputs) - len(self.core.inputs)
        for full in self._rows(states):
            if isinstance(self.law, Law):
                full[:, first_input:] = np.clip(self.law.idle + self.law.feedback.at(states) + nudge, *self.limits)
            elif self._own_law is not None:
                full[:, first_input:] = self._own_law(full)
            if self._reset is None:
                yield self._dynamics(full) - states * (self.core.time == "step")
                continue
            step = float(self.core.period) / self._substeps
            for _ in range(self._substeps):
                start, slopes = full[:, :n].copy(), []
                for share in (0.5, 0.5, 1.0, 0.0):
                    slopes.append(self._dynamics(full))
                    full[:, :n] = start + share * step * slopes[-1]
                full[:, :n] += step * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6
            yield self._reset(full) - states

    def changes(
        self, function: Callable[[np.ndarray], np.ndarray], frame: Frame, z: np.ndarray, nudge: np.ndarray | float = 0
    ) -> np.ndarray:
        """By (extreme, point, ...): the rate of a polynomial in z, or its change in a sample.

        `nudge` is added to a designed law's inputs. Where the system is undefined the result is not finite.
        """
        moves = (np.array(list(self._moves(frame.states(z), nudge))) - self._drifts[:, None]) @ frame.inverse.T
        if self.core.time == "continuous":
            return np.array([function(z + 1j * _COMPLEX_STEP * move).imag for move in moves]) / _COMPLEX_STEP
        return np.array([function(z + move) for move in moves]) - function(z)

    @property
    def ranges(self) -> Frame:
        """The frame in which the ranges are about the unit box."""
        return Frame(self.centre, np.diag(loops.spans(self.core.states)))

    def jacobians(self, frame: Frame, reach: float = 1e-6) -> np.ndarray:
        """By extreme: of the velocity, or of the move in a sample. With a longer `reach` they are secants."""
        steps = reach * np.eye(n := len(self.centre))
        moves = self.changes(lambda z: z, frame, np.vstack([steps, -steps]))
        return (moves[:, :n] - moves[:, n:]).swapaxes(1, 2) / (2 * reach)

    def is_stable(self, jacobian: np.ndarray) -> bool:
        return self.growth_rate(jacobian) < -_DOUBT * max(abs(jacobian).max(), 1e-2)

    def is_unstable(self, jacobian: np.ndarray) -> bool:
        return self.growth_rate(jacobian) > _DOUBT * max(abs(jacobian).max(), 1e-2)

    def growth_rate(self, jacobian: np.ndarray) -> float:
        """Of the linearisation's slowest mode. It is negative if that is stable."""
        modes = np.linalg.eigvals(jacobian)
        return float(modes.real.max() if self.core.time == "continuous" else abs(1 + modes).max() - 1)

    def lyapunov_matrix(self, jacobian: np.ndarray) -> np.ndarray:
        """The solution of Lyapunov's equation, shifted so that z' P z falls at a share of the slowest rate."""
        unit, shift = np.eye(len(jacobian)), self.growth_rate(jacobian) * schedule.SHIFT
        if self.core.time == "continuous":
            return np.array(linalg.solve_continuous_lyapunov((jacobian - shift * unit).T, -unit))
        return np.array(linalg.solve_discrete_lyapunov((unit + jacobian).T / (1 + shift), unit))
