"""The system in plain floating point, for fitting: its equilibrium, its linearisation, and where actions lead."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.core import Core, Start, Task, Variable
from safeagent.numeric import sampling
from safeagent.numeric.bisect import simplest_points
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.numeric.sampling import margin
from safeagent.numeric.simulator import HOLDING, Simulator
from safeagent.prove import schedule
from safeagent.prove.images import one_step
from safeagent.prove.rows import lawful

Function = Callable[[np.ndarray], np.ndarray]


def _values(tape: Tape, points: np.ndarray) -> np.ndarray:
    return enclose(tape, points, points).high.T


def function(roots: Sequence[g.Expr], inputs: Sequence[g.Expr]) -> Function:
    """From (points, inputs) to (points, roots)."""
    return partial(_values, record(roots, inputs, 0))


def for_fitting(core: Core) -> Core:
    """`core` with no parameters among its states: the system takes them as disturbances, and the task at their middles.

    One function is then fitted for all their values. The prover still decides for each of them.
    """
    parameters = tuple(state for state in core.states if state.parameter)
    own = len(core.states) - len(parameters)
    middles = {v.symbol: g.const(x) for v, x in zip(parameters, sampling.corners(parameters, 1)[-1], strict=True)}

    def nominal(node: Any) -> Any:
        return node and g.substitute([node], middles)[0]

    def starts(task: Task) -> tuple[Start, ...] | None:
        return task.starts and tuple(Start(start.ranges[:own], nominal(start.condition)) for start in task.starts)

    return replace(
        core,
        states=core.states[:own],
        dynamics=core.dynamics[:own],
        reset=core.reset[:own],
        disturbances=(*core.disturbances, *(replace(v, parameter=False, constant=True) for v in parameters)),
        tasks=tuple(replace(t, safe=nominal(t.safe), goal=nominal(t.goal), starts=starts(t)) for t in core.tasks),
        candidates={name: nominal(term) for name, term in core.candidates.items()},
    )


def short(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """With six digits, and zero for what is nothing beside `scale`."""
    rounded = np.array([float(f"{x:.6g}") for x in values.ravel()]).reshape(values.shape)
    return np.where(abs(values) < 1e-7 * scale, 0.0, rounded)


class Linear(NamedTuple):
    """(x - centre)' form (x - centre) falls near the centre, by at least `rate` of itself in an action."""

    centre: np.ndarray
    form: np.ndarray
    rate: float
    inputs: np.ndarray  # For a regulator: the inputs are these, less gain @ (x - centre).
    gain: np.ndarray


def spans(variables: Sequence[Variable]) -> np.ndarray:
    widths = np.array([v.box[1] - v.box[0] for v in variables]) / 2
    return np.where(np.isfinite(widths) & (widths > 0), widths, 1.0)


def middle_of_target(core: Core) -> np.ndarray | None:
    """The origin if it is inside the goal, or a round point in the goal's middle or, with none, the first start's."""
    task, start = core.tasks[0], o.starts_of(core, core.tasks[0])[0]
    around_zero = 1e-6 * np.vstack([np.diag(spans(core.states)), -np.diag(spans(core.states))])
    if task.goal and function([g.all_of(task.goal, core.in_range)], core.symbols)(around_zero).all():
        return np.zeros(len(core.states))
    points = sampling.sample(*((core.states, task.goal) if task.goal else (start.ranges, start.condition)), 256)
    if not len(points) and task.goal:  # Too small to be hit.
        points = sampling.corners(core.states, 0)[-1:]
    return simplest_points(*np.quantile(points, [0.3, 0.7], axis=0)[:, None].copy())[0] if len(points) else None


def start_points(core: Core) -> np.ndarray:
    """Samples of the starts, with the corners of those that are boxes."""
    found = []
    for start in o.starts_of(core, core.tasks[0]):
        found.append(sampling.sample(start.ranges, start.condition, 128))
        found += [sampling.corners(start.ranges, 256)] if start.condition is g.TRUE else []
    return np.vstack(found)


def equilibrium(
    core: Core, loop: Sequence[g.Expr], free: Sequence[Variable], guess: np.ndarray
) -> tuple[np.ndarray, ...]:
    """An equilibrium in the `free` variables near `guess`, and the Jacobian of the field or the step there."""
    others = bounded_noise(core, Fraction(1))
    still, sizes = sampling.corners(others, 1)[-1], spans(free)
    drift = [y - x for x, y in zip(core.symbols, loop, strict=True)] if core.time == "step" else loop
    f = function(drift, [v.symbol for v in (*free, *others)])

    def at(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(f(np.hstack([points, np.tile(still, (len(points), 1))])), posinf=1e30, neginf=-1e30)

    def jacobian(x: np.ndarray) -> np.ndarray:
        return (at(x + np.diag(1e-6 * sizes)) - at(x - np.diag(1e-6 * sizes))).T / (2e-6 * sizes)

    point = guess
    if abs(at(guess[None])).max() > 1e-100:
        point = optimize.least_squares(lambda x: at(x[None])[0], guess, jacobian, x_scale=sizes, gtol=1e-14).x
    point = short(point, sizes)
    slopes = jacobian(point)
    if (abs(at(point[None])[0]) > 1e-4 * (abs(slopes) @ sizes) + 1e-100).any():
        raise linalg.LinAlgError("no equilibrium")
    return point, slopes


def _sampled(core: Core, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A and B of one sample, from the Jacobian in states and inputs."""
    n, square = len(slopes), np.pad(slopes, ((0, slopes.shape[1] - len(slopes)), (0, 0)))
    step = np.eye(len(square)) + square if core.time == "step" else linalg.expm(float(core.period) * square)
    return step[:n, :n], step[:n, n:]


def _rate(core: Core, step: np.ndarray) -> float:
    if not (radius := float(abs(linalg.eigvals(step)).max())) < 1 - 1e-9:
        raise linalg.LinAlgError("not stable")
    return (
        -2 * core.samples * np.log(max(radius, 1e-3)) if core.time == "continuous" else 1 - radius ** (2 * core.samples)
    )


def onward(core: Core) -> Sequence[g.Expr]:
    return core.at(core.dynamics, core.reset) if core.time == "step" else core.dynamics


def regulator(core: Core, guess: np.ndarray) -> Linear | None:
    """The linear-quadratic regulator, with each state and input weighted by its range (Bryson's rule)."""
    n, weights = len(core.states), [np.diag(spans(variables) ** -2.0) for variables in (core.states, core.inputs)]
    try:
        idle = sampling.corners(core.inputs, 1)[-1]
        point, slopes = equilibrium(core, onward(core), (*core.states, *core.inputs), np.append(guess, idle))
        A, B = _sampled(core, slopes)
        P = linalg.solve_discrete_are(A, B, *weights)
        K = linalg.solve(weights[1] + B.T @ P @ B, B.T @ P @ A)
        return Linear(point[:n], P, _rate(core, A - B @ K), point[n:], K)
    except (linalg.LinAlgError, ValueError):
        return None


def stabilised(core: Core, guess: np.ndarray) -> Linear | None:
    """The solution of Lyapunov's equation for the first action that has a stable equilibrium in the goal."""
    in_goal, weights = function([core.tasks[0].goal or g.TRUE], core.symbols), np.diag(spans(core.states) ** -2.0)
    for action in core.actions:
        try:
            point, slopes = equilibrium(core, core.closed(action, onward(core)), core.states, guess)
            rate = _rate(core, A := _sampled(core, slopes)[0])
        except (linalg.LinAlgError, ValueError):
            continue
        if in_goal(point[None])[0, 0]:
            continuous = core.time == "continuous"
            P = (
                linalg.solve_continuous_lyapunov(slopes.T, -weights)
                if continuous
                else linalg.solve_discrete_lyapunov(A.T, weights)
            )
            return Linear(point, P, rate, np.empty(0), np.empty(0))
    return None


def unshaped(core: Core, guess: np.ndarray) -> Linear:
    """Where the linearisation says nothing: a ball in the proportions of the ranges."""
    return Linear(guess, np.diag(spans(core.states) ** -2.0), 0.01, np.empty(0), np.empty(0))


class Loops:
    """What each action does from many states, under the extremes of what is uncertain."""

    def __init__(self, core: Core, linear: Linear, by_rate: bool) -> None:
        self.core, self.centre, task = core, linear.centre, core.tasks[0]
        others = bounded_noise(core, Fraction(1))
        self._extremes, inputs = sampling.corners(others, 4), [v.symbol for v in (*core.states, *others)]
        self._extremes = self._extremes[:-1] if others else self._extremes
        self._names = [v.name for v in others]
        walls = g.all_of(task.safe, *(state.contains() for state in core.states))
        usable = [g.all_of(a.when, lawful(core, a)) for a in core.actions]
        self._walls, self._lawful = self._margins([walls], inputs), self._margins(usable, inputs)
        self.in_goal = function([task.goal or g.FALSE], core.symbols)
        # The change in L over an action is `gain` times its change between a state and its `ends`.
        self.gain, self._simulator = 1.0, None
        if by_rate:
            self.gain = max(linear.rate, 1.0) / schedule.INSTANT
            step = core.duration * Fraction(1 / self.gain)
            loops = [
                [x + step * f for x, f in zip(core.symbols, core.closed(a, core.dynamics), strict=True)]
                for a in core.actions
            ]
        else:
            loops = [core.closed(action, onward(core)) for action in core.actions]
            self._simulator = None if one_step(core) else Simulator(core)
        self._ends = function([y for loop in loops for y in loop], inputs)

    def _margins(self, predicates: list[g.Expr], inputs: list[g.Expr]) -> Function:
        """Numbers that are positive where the predicates fail, in units of their size at the centre."""
        atoms = g.atoms(*predicates)
        here = np.append(self.centre, self._extremes.mean(0))[None]
        sizes = abs(function([g.ONE, *(atom.args[0] for atom in atoms)], inputs)(here)[0, 1:])
        scaled = {
            a: g.le(a.args[0] * Fraction(1 / size))
            for a, size in zip(atoms, sizes, strict=True)
            if 1e-9 < size < np.inf
        }
        return function([margin(p) for p in g.substitute(predicates, scaled)], inputs)

    def _disturbed(self, points: np.ndarray) -> list[np.ndarray]:
        return [np.hstack([points, np.tile(values, (len(points), 1))]) for values in self._extremes]

    def walls(self, points: np.ndarray) -> np.ndarray:
        return self._walls(self._disturbed(points)[0])[:, 0]

    def unlawful(self, points: np.ndarray) -> np.ndarray:
        """(points, actions): positive where an action is not offered, or its law is beyond its limits."""
        return np.max([self._lawful(full) for full in self._disturbed(points)], axis=0)

    def ends(self, points: np.ndarray) -> np.ndarray:
        """(extremes, points, actions, states)."""
        actions, found = len(self.core.actions), []
        for full in self._disturbed(points):
            if self._simulator is None:
                found.append(self._ends(full))
            else:
                chosen, named = (
                    np.tile(np.arange(actions), len(points)),
                    dict(zip(self._names, full[0, points.shape[1] :], strict=True)),
                )
                uncertain = np.tile([named.get(w.name, 0.0) for w in self._simulator.uncertain], (len(chosen), 1))
                found.append(self._simulator.run(points.repeat(actions, 0), chosen + HOLDING, uncertain).states)
        return np.reshape(found, (len(found), len(points), actions, points.shape[1]))
