"""A problem given as plain Python functions."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from sys import getsizeof
from typing import Any

import numpy as np

from safeagent.agents.search.space import Array, Children, Estimate, Space
from safeagent.model.errors import ModelError


@dataclass(frozen=True)
class SearchProblem:
    """States are hashable values, lists or numpy arrays. Nothing is proved about these functions.

    successors(state)              (action, next state) pairs, or a mapping of them. The same on every call
    goal(state)                    whether a plan ends there
    cost(state, action, after)     never negative; 1 by default
    lyapunov(state)                for quickest descent, scaled look-ahead and roll-outs
    heuristic(state)               an estimate of the cost to go
    """

    start: Any
    successors: Callable[[Any], Iterable[tuple[Any, Any]] | Mapping[Any, Any]]
    goal: Callable[[Any], Any]
    cost: Callable[[Any, Any, Any], float] | None = None
    lyapunov: Callable[[Any], float] | None = None
    heuristic: Callable[[Any], float] | None = None


_OVERHEAD = 150  # The bytes it takes to number a state.


class CallableSpace(Space):
    """A row is a state's number, and an action is its place among that state's successors."""

    batch = 64

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self._numbers: dict[Hashable, int] = {}
        self._states: list[Any] = []
        self.lyapunov = None if problem.lyapunov is None else self.estimate(problem.lyapunov)
        self.stated = None if problem.heuristic is None else self.estimate(problem.heuristic)

    def _number(self, state: Any) -> int:
        key = state.tobytes() if isinstance(state, np.ndarray) else tuple(state) if isinstance(state, list) else state
        try:
            number = self._numbers.setdefault(key, len(self._states))
        except TypeError:
            raise ModelError(f"a state must be hashable, a list or an array, and got {state!r:.80}.") from None
        if number == len(self._states):
            self._states.append(state)
            self.bytes += _OVERHEAD + 2 * getsizeof(key)
        return number

    def _moves(self, state: Any) -> list[tuple[Any, Any]]:
        moves = self.problem.successors(state)
        pairs = list(moves.items() if isinstance(moves, Mapping) else moves)
        if pairs and not (isinstance(pairs[0], tuple | list) and len(pairs[0]) == 2):
            raise ModelError(f"successors must give (action, next state) pairs, and gave {pairs[0]!r:.80}.")
        return pairs

    def _at(self, rows: Array) -> list[Any]:
        return [self._states[int(number)] for number in rows[:, 0].tolist()]

    def root(self, start: Any, parameters: Mapping[Any, Any] | None = None) -> Array:
        if parameters:
            raise ModelError(
                "parameters: only a formulation has these. A SearchProblem's functions can hold their own."
            )
        return np.array([[self._number(self.problem.start if start is None else start)]], float)

    def in_goal(self, rows: Array) -> Array:
        return np.array([bool(self.problem.goal(state)) for state in self._at(rows)])

    def _children(self, rows: Array) -> Children:
        cost, goal, found = self.problem.cost, self.problem.goal, []
        for parent, state in enumerate(self._at(rows)):
            for place, (action, after) in enumerate(self._moves(state)):
                price = 1 if cost is None else cost(state, action, after)
                if price < 0:
                    raise ModelError(
                        f"the action {action!r} costs {price} from {state!r:.80}. No cost may be negative."
                    )
                found.append((parent, place, self._number(after), price, bool(goal(after))))
        self.effort += len(found)
        parents, places, numbers, costs, goals = np.array(found, float).reshape(-1, 5).T.copy()
        return Children(parents.astype(np.int64), places.astype(np.int64), numbers[:, None], costs, goals > 0)

    def estimate(self, function: Any) -> Estimate:
        if not callable(function):
            raise ModelError(f"guide: expected a function of the state, and got {function!r:.80}.")
        return lambda rows: np.array([function(state) for state in self._at(rows)], float)

    def state(self, row: Array) -> Any:
        return self._states[int(row[0])]

    def label(self, row: Array, action: int) -> Any:
        return self._moves(self.state(row))[action][0]
