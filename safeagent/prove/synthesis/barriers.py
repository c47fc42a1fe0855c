"""A barrier that needs no equilibrium: a polynomial L such that one action keeps the safe states with L <= 0.

The prover needs L > 0 wherever the field may cross a wall, and L falling wherever L = 0. The second condition moves
with L. So it is asked as rate(L) <= m L, which implies it for any multiplier m, and m is taken from the previous L.
Each round is then a linear program on samples (Prajna and Jadbabaie, 2004), and the samples that fail are kept.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from safeagent import budget
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis import formulas, loops
from safeagent.prove.synthesis.formulas import Answer
from safeagent.prove.synthesis.kernel import Flow, Motions
from safeagent.prove.verdict import Proved


class Polynomials:
    """The products of up to `degree` coordinates. An angle enters by its cosine and sine."""

    def __init__(self, core: Core, flow: Flow, degree: int) -> None:
        origin = loops.short(np.where(flow.low * flow.high <= 0, 0, (flow.low + flow.high) / 2), 0)
        reach = np.maximum(flow.high - origin, origin - flow.low)
        coordinates: list[tuple[g.Expr, str, float]] = []
        for state, text, c, r in zip(
            core.states, formulas.written_offsets(core.names, origin), origin, reach, strict=True
        ):
            if not state.periodic:
                coordinates.append((state.symbol - g.const(c), text, r))
            elif core.seen([wave := g.call("cos", state.symbol)]) == [wave]:
                coordinates += [(g.call(op, state.symbol), f"{op}({state.name})", 1.0) for op in ("cos", "sin")]
        nodes, self._texts, sizes = zip(*coordinates, strict=True)
        self._coordinates, self._sizes = loops.function(nodes, core.symbols), np.array(sizes)
        products = (p for d in range(degree + 1) for p in combinations_with_replacement(range(len(nodes)), d))
        sines = [k for k, node in enumerate(nodes) if node.op == "sin"]  # The square of one adds nothing.
        self.products = [p for p in products if all(p.count(k) < 2 for k in sines)]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        coordinates = (self._coordinates(points) / self._sizes).T
        columns: dict[tuple[int, ...], np.ndarray] = {(): np.ones(len(points))}
        for product in self.products[1:]:
            columns[product] = columns[product[:-1]] * coordinates[product[-1]]
        return np.array(list(columns.values())).T

    def written(self, weights: np.ndarray) -> str:
        weights = loops.short(weights, abs(weights).max()) / [self._sizes[list(p)].prod() for p in self.products]
        terms = [formulas.written_product(self._texts[k] for k in product) for product in self.products[1:]]
        return formulas.written_sum(weights[1:], terms, weights[0])


class Kernel:
    """Samples of the safe states, with the peak of the gaps on their paths. Those above zero are lost."""

    def __init__(self, flow: Flow, states: tuple[Variable, ...], starts: np.ndarray) -> None:
        self.flow, self.starts = flow, starts
        uniform, count = flow.uniform(schedule.BARRIER_SAMPLES), schedule.BARRIER_SAMPLES
        points = np.vstack([uniform, sampling.corners(states, count), flow.on_faces(count // 2)])
        safe = flow.gaps(points).max(1) <= 0
        self.points, self._uniform = points[safe], int(safe[:count].sum())
        self.peaks = flow.peaks(self.points)
        self.volume = self.volume_of(self.peaks)

    def volume_of(self, values: np.ndarray) -> float:
        """Of the safe states at which a function with these values on the samples is not positive."""
        return float((values[: self._uniform] <= 0).sum() / schedule.BARRIER_SAMPLES * self.flow.span.prod())

    def exits(self) -> np.ndarray:
        """New states on the walls that must be left out."""
        flow, found = self.flow, []
        for k, may_touch in enumerate(flow.may_touch):
            points = flow.zeros(flow.wall(k), flow.on_faces(4 * schedule.BARRIER_SAMPLES))
            # A state that moves freely must leave the wall with room to spare. One at rest may stay on it.
            for resting, least in ((0.0, schedule.BARRIER_INWARD), (0.5, 0.0)):
                on_wall = flow.motions(points, resting)
                found.append(on_wall.points[(flow.slope(flow.wall(k), on_wall) > -least) | ~may_touch])
        return flow.rng.permutation(np.unique(np.vstack(found), axis=0))


class Conditions(NamedTuple):
    """rows @ weights <= bounds. Each unit by which a row fails costs `price`."""

    rows: np.ndarray
    bounds: np.ndarray
    price: float


def _cheapest(cost: np.ndarray, conditions: list[Conditions]) -> np.ndarray | None:
    rows = np.vstack([each.rows for each in conditions])
    prices = np.concatenate([np.full(len(each.rows), each.price) for each in conditions])
    bounds, unit = np.concatenate([each.bounds for each in conditions]), sparse.identity(len(cost))
    # The dual has one equation for each weight, which is far quicker to solve. Its multipliers are the weights.
    dual = optimize.linprog(
        np.append(bounds, np.full(2 * len(cost), schedule.BARRIER_LARGEST_WEIGHT)),
        A_eq=sparse.hstack([rows.T, unit, -unit]),
        b_eq=-cost,
        bounds=np.column_stack([np.zeros(len(rows) + 2 * len(cost)), np.append(prices, [np.inf] * 2 * len(cost))]),
        options={"presolve": False},
    )
    return dual.eqlin.marginals if dual.success else None


class BarrierFit:
    """L must fall by `margin` for each unit of length of a path, which leaves the prover room."""

    def __init__(self, kernel: Kernel, exits: np.ndarray, terms: Polynomials, margin: float) -> None:
        self.kernel, self.terms, self._margin = kernel, terms, margin
        flow, some = kernel.flow, slice(-schedule.BARRIER_ROWS, None)
        self._exits, self._bulk = terms(exits), flow.motions(kernel.points[some])
        self._hard, self.weights = self._bulk.take(np.arange(0)), np.zeros(len(terms.products))
        lost, columns = kernel.peaks > 0, terms(kernel.points)
        self._lost = Conditions(-columns[lost], -kernel.peaks[lost], 1.0)
        nearness = np.exp(-kernel.peaks[lost] / schedule.BARRIER_NEAR)
        self._cost = nearness @ columns[lost] / nearness.sum()
        kept = columns[~lost][: schedule.BARRIER_ROWS]
        depths = np.maximum(kernel.peaks, flow.gaps(kernel.points).max(1))[~lost][: len(kept)]
        self._kept = Conditions(kept, np.maximum(depths, -schedule.BARRIER_NEAR), 1 / max(1, len(kept)))
        self._starts = Conditions(terms(kernel.starts), np.full(len(kernel.starts), -schedule.BARRIER_ROOM), 1.0)
        # Where several states rest at once, L can seldom fall. So its zeros must pass outside such harmless corners.
        corners = columns[(flow.at_limits(kernel.points).sum(1) > 1) & (kernel.peaks <= -schedule.BARRIER_DEPTH)]
        self._corners = Conditions(corners, np.full(len(corners), -2 * schedule.BARRIER_ROOM), 1.0)
        self._first = kernel.peaks[some].repeat(len(self._bulk.points) // len(kernel.points[some]))

    def value(self, points: np.ndarray) -> np.ndarray:
        return self.terms(points) @ self.weights

    @property
    def volume(self) -> float:
        return self.kernel.volume_of(self.value(self.kernel.points))

    def _falling(self, motions: Motions, multipliers: np.ndarray, price: float) -> Conditions:
        rows = self.kernel.flow.slope(self.terms, motions) - multipliers[:, None] * self.terms(motions.points)
        return Conditions(rows, -self._margin * np.asarray(motions.directions.any(1)), price)

    def _mend(self) -> float:
        """Keep the worst of new states at which L = 0. Returns by how much they fail, as a share of the margin."""
        flow, hard = self.kernel.flow, self._hard.points
        scatter = flow.span * flow.rng.normal(0, schedule.BARRIER_NEAR, hard.shape)
        near = np.clip(hard + scatter * ((flow.low < hard) & (hard < flow.high)), flow.low, flow.high)
        edge = flow.motions(flow.zeros(self.value, np.vstack([flow.on_faces(schedule.BARRIER_SAMPLES // 2), near])))
        excess = (flow.slope(self.value, edge) / self._margin + 1) * edge.directions.any(1)
        self._hard = self._hard.joined(edge.take(np.argsort(-excess)[: schedule.BARRIER_NEW_ROWS]))
        return float(excess.max(initial=0))

    def run(self) -> bool:
        """Whether the samples no longer fail."""
        previous, room = self._first, schedule.BARRIER_ROOM
        for number, firmness in enumerate(schedule.BARRIER_FIRMNESS):
            budget.consult()
            exits = self._exits[np.argsort(self._exits @ self.weights, kind="stable")[: schedule.BARRIER_SAMPLES]]
            conditions = [
                self._falling(self._bulk, firmness * previous, schedule.BARRIER_PRICE / len(previous)),
                self._falling(self._hard, firmness * self.value(self._hard.points), 1.0),
                Conditions(-exits, np.full(len(exits), -room), 1.0),
                self._lost,
                self._kept,
                self._corners,
                self._starts,
            ]
            if (weights := _cheapest(self._cost, conditions)) is None:
                return False
            self.weights = weights
            previous = self.value(self._bulk.points)
            holds = (self._exits @ weights > room / 2).all() and (self._starts.rows @ weights < -room / 2).all()
            if self._mend() < 0.5 and holds and number >= schedule.BARRIER_FEWEST_ROUNDS:
                return True
        return False


def applies(core: Core) -> bool:
    """Invariance of a flow in a few bounded real states, which one action is enough for."""
    task, states = core.tasks[0], core.states
    plain = all(
        np.isfinite(s.box).all() and s.box[0] < s.box[1] and not (s.integer or s.stops or s.delayed) for s in states
    )
    flows = core.time != "step" and core.reset == core.symbols and not core.noises and core.clock is None
    one_action = task.require == "some" or len(core.actions) == 1
    few = len(states) <= schedule.MOST_BARRIER_STATES and not any(state.parameter for state in states)
    return plain and flows and few and one_action and bool(task.starts) and not core.promise.has_goal


def _kernels(core: Core) -> list[Kernel]:
    """For each action that seems to keep the starts, and that the rules can treat as a field. The largest is first."""
    starts, found = loops.start_points(core), []
    for action in core.actions if len(starts) else ():
        if core.time == "continuous" or all(law.constant for law in action.law):
            flow = Flow(core, action)
            if flow.peaks(starts).max() <= 0:
                found.append(Kernel(flow, core.states, starts))
    return sorted((each for each in found if each.volume and (each.peaks > 0).any()), key=lambda each: -each.volume)


def _fits(core: Core, kernel: Kernel) -> Iterator[BarrierFit]:
    """For each margin, the largest set. A higher degree is harder to prove, so it must gain something."""
    exits = kernel.exits()
    for margin in schedule.BARRIER_MARGINS:
        best = None
        for terms in (Polynomials(core, kernel.flow, degree) for degree in schedule.BARRIER_DEGREES):
            least = schedule.WORTH_A_DEGREE * best.volume if best else 0
            if len(terms.products) > schedule.USUAL_TERMS or least > kernel.volume:
                break
            if (fit := BarrierFit(kernel, exits, terms, margin)).run() and fit.volume > least:
                best = fit
        if best is not None:
            yield best


def find_barrier(formulation: Formulation, effort: Effort) -> Answer | None:
    """A proved barrier for a task to which this `applies`, under the action that seems to keep most."""
    formulation, kernels = formulation.replace(claims=None), _kernels(formulation.core)
    for fit in _fits(formulation.core, kernels[0]) if kernels else ():
        tables = {"task": {"lyapunov": fit.terms.written(fit.weights), "level": 0}}
        verdict = formulas.try_to_prove(formulation, tables, effort, schedule.WORK_PER_BARRIER)
        if isinstance(verdict, Proved):
            return Answer(verdict.certificate, tables, fit.volume)
    return None
