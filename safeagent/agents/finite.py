"""Exact answers for finite problems: value iteration, policy iteration and the linear program.

All three solve Bellman's equation V(s) = min over a of cost(s, a) + discount * sum of P(s' | s, a) V(s').
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse.linalg import MatrixRankWarning, spsolve

from safeagent import budget
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import INADMISSIBLE, Simulator
from safeagent.shield import Shield

MAX_TRANSITIONS = 10**7


class FiniteProblem:
    """A Markov decision problem whose costs are to be minimised.

    `transitions[s, a, t]` is the probability that action a leads from s to t; what a row lacks of 1 is the
    probability of reaching the goal. A sparse matrix with the row s * actions + a will do as well.
    `costs[s, a]` is the expected cost, and infinite for an action that is not allowed.
    Without a discount, every way of avoiding the goal for ever must cost infinitely much.
    """

    def __init__(self, transitions: Any, costs: Any, discount: float = 1.0, states: np.ndarray | None = None) -> None:
        self.costs = np.array(costs, float, ndmin=2)
        count = len(self.costs)
        if not sparse.issparse(transitions) and np.shape(transitions) == (*self.costs.shape, count):
            transitions = np.reshape(transitions, (-1, count))
        if self.costs.ndim != 2 or np.shape(transitions) != (self.costs.size, count):
            raise ModelError(
                f"costs has the shape {self.costs.shape} and transitions {np.shape(transitions)}. "
                "They must be (states, actions) and (states, actions, states)."
            )
        self.transitions = sparse.csr_array(transitions, dtype=float)
        self.transitions.eliminate_zeros()
        self.discount, self.states = float(discount), states
        if not (np.all(self.transitions.data >= 0) and np.all(self.transitions.sum(axis=1) <= 1 + 1e-9)):
            raise ModelError("transitions: probabilities cannot be negative, or add up to more than 1.")
        if not np.all(self.costs > -np.inf) or not 0 <= discount <= 1:
            raise ModelError(f"costs must be numbers or inf, and discount={discount} must lie in [0, 1].")

    @staticmethod
    def of(formulation: Formulation, shield: Shield | None = None) -> FiniteProblem:
        """A formulation whose states and disturbances are all whole numbers, with disturbances uniformly random.

        `states` lists every state in range, in the order of the values. An action is allowed if it is always admissible
        and, given a `shield`, if that allows it at the start of a trial.
        """
        core, simulator = formulation.core, Simulator(formulation.core)
        variables, actions = (*core.states, *simulator.uncertain), len(core.actions)
        promise = core.promise
        plain = (
            core.tasks and core.within is None and (promise.ends_at_goal or not (promise.has_goal or promise.decays))
        )
        if not plain or core.within is not None or not all(v.integer and not v.constant for v in variables):
            raise ModelError(
                'a finite problem has the property "reaches" or "remains", no `within`, and only integer states and '
                "integer disturbances."
            )
        if formulation.parameters:
            raise ModelError("a finite problem has no [parameter] or [setpoint]. Give the value under [define].")
        size = actions * math.prod(v.box[1] - v.box[0] + 1 for v in variables)
        if not size <= MAX_TRANSITIONS or (simulator.uncertain and core.samples > 1):
            raise ModelError(f"it may have {MAX_TRANSITIONS} transitions, each with one draw of the disturbances.")
        states, draws = _every(core.states), _every(simulator.uncertain)
        rows = np.arange(len(states) * actions).repeat(len(draws))
        outcome = simulator.run(states[rows // actions], rows % actions, np.tile(draws, (len(rows) // len(draws), 1)))
        costs = np.where(outcome.flags & INADMISSIBLE, np.inf, outcome.costs).reshape(len(states), actions, -1).mean(2)
        if shield is not None:
            inside = shield.certified(states)
            costs[~inside], costs[inside] = np.inf, np.where(shield.allowed(states[inside]), costs[inside], np.inf)
        arrived = Compiled([core.tasks[0].goal or g.FALSE], core.symbols)(states)[:, 0] > 0
        costs[arrived] = 0
        going = (outcome.flags == 0) & ~arrived[rows // actions]
        ends = np.ravel_multi_index(
            (outcome.states[going] - states[0]).astype(int).T, (states[-1] - states[0] + 1).astype(int)
        )
        chances = sparse.coo_array((np.full(len(ends), 1 / len(draws)), (rows[going], ends)), (costs.size, len(states)))
        return FiniteProblem(chances, costs, float(core.cost.discount), states)

    def action_values(self, values: np.ndarray) -> np.ndarray:
        ahead = self.transitions @ values if self.discount else np.zeros(self.costs.size)
        return self.costs + self.discount * ahead.reshape(self.costs.shape)

    def evaluate(self, policy: np.ndarray, among: np.ndarray) -> np.ndarray:
        """The cost of a policy from the states `among`, which it never leaves but for the goal. Infinite elsewhere."""
        inside = np.flatnonzero(among)
        rows = inside * self.costs.shape[1] + policy[inside]
        system = sparse.eye_array(len(inside)) - self.discount * self.transitions[rows][:, inside]
        values = np.full(len(self.costs), np.inf)
        with warnings.catch_warnings(action="ignore", category=MatrixRankWarning):  # The values are then NaN.
            values[inside] = spsolve(system.tocsc(), self.costs.ravel()[rows]) if len(inside) else []
        return values

    def proper_policy(self) -> tuple[np.ndarray, np.ndarray]:
        """The states of finite value, and a policy whose cost is finite from all of them."""
        shape = self.costs.shape
        exits = (self.transitions.sum(axis=1) < 1 - 1e-12).reshape(shape) | (self.discount < 1)
        finite, policy = np.ones(shape[0], bool), np.zeros(shape[0], int)
        while True:
            usable = np.isfinite(self.action_values(np.where(finite, 0, np.inf)))
            reached = np.zeros(shape[0], bool)
            while (
                closer := usable & ~reached[:, None] & (exits | (self.transitions @ reached > 0).reshape(shape))
            ).any():
                found = closer.any(axis=1)
                policy[found] = closer[found].argmax(axis=1)
                reached |= found
            if np.array_equal(reached, finite):
                return finite, policy
            finite = reached


def _every(variables: Sequence[Variable]) -> np.ndarray:
    return np.array(list(itertools.product(*(np.arange(v.box[0], v.box[1] + 1) for v in variables))), float)


@dataclass(frozen=True, eq=False)
class Solution:
    values: np.ndarray  # The least expected cost from each state; infinite where no policy has a finite one.
    policy: np.ndarray


def _greedy(problem: FiniteProblem, values: np.ndarray) -> Solution:
    return Solution(values, problem.action_values(values).argmin(axis=1))


def value_iteration(problem: FiniteProblem, tolerance: float = 1e-12, sweeps: int = 1_000_000) -> Solution:
    """Apply Bellman's equation until no value changes by more than `tolerance`, relative to the largest."""
    finite, policy = problem.proper_policy()
    values = problem.evaluate(policy, finite)
    for _ in range(sweeps):
        budget.consult()
        before, values = values[finite], problem.action_values(values).min(axis=1)
        if np.all(abs(values[finite] - before) <= tolerance * abs(before).max(initial=1)):
            return _greedy(problem, values)
    raise ModelError(f"the values still change after {sweeps} sweeps. Look for a cycle of negative cost.")


def policy_iteration(problem: FiniteProblem) -> Solution:
    """Improve a policy that reaches the goal until no action is better than its own."""
    finite, policy = problem.proper_policy()
    while True:
        values = problem.evaluate(policy, finite)
        if not np.isfinite(values[finite]).all():
            raise ModelError("a policy gains by never reaching the goal. Look for a cycle of negative cost.")
        options = problem.action_values(values)
        better = options.min(axis=1) < values - 1e-12 * abs(values[finite]).max(initial=1)
        if not better.any():
            return Solution(values, policy)
        policy = np.where(better, options.argmin(axis=1), policy)


def linear_program(problem: FiniteProblem) -> Solution:
    """The largest V with V(s) <= cost(s, a) + discount * E V(s') for every allowed action."""
    finite, _ = problem.proper_policy()
    values = np.where(finite, 0.0, np.inf)
    if not finite.any():
        return _greedy(problem, values)
    rows = np.flatnonzero(np.isfinite(problem.action_values(values)))
    own = sparse.eye_array(len(finite), format="csr")[rows // problem.costs.shape[1]]
    gaps = (own - problem.discount * problem.transitions[rows])[:, np.flatnonzero(finite)]
    answer = linprog(-np.ones(gaps.shape[1]), A_ub=gaps, b_ub=problem.costs.ravel()[rows], bounds=(None, None))
    if not answer.success:
        raise ModelError(f"the linear program has no solution ({answer.message}). Look for a cycle of negative cost.")
    values[finite] = answer.x
    return _greedy(problem, values)
