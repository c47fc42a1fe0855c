"""Limited look-ahead: repeated fixed-depth search (Perkins 2002, sections 4.1.3 and 7.2.3)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from safeagent.agents.search.callables import CallableSpace, SearchProblem
from safeagent.agents.search.descent import first_of_each, roll_out
from safeagent.agents.search.incumbent import TIE, Incumbent, Stopped
from safeagent.agents.search.recovering import RecoverySpace
from safeagent.agents.search.space import Array, Children, ModelSpace, Space
from safeagent.floating import ieee
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.numeric.simulator import stated_actions
from safeagent.shield.freedom import MAX_SETTING
from safeagent.shield.risk.shield import RiskShield
from safeagent.shield.shield import Shield

LEAVES = ("zero", "scaled", "rollout")
MAX_DEPTH = 64
MAX_TREE = 2_000_000
_USUAL_STEPS = 1000
_INCREMENT = 0.001  # Added at each rescaling, so that there are finitely many.


def open_space(problem: Any) -> Space:
    if isinstance(problem, Space):
        return problem
    if isinstance(problem, SearchProblem):
        return CallableSpace(problem)
    if isinstance(problem, Shield) and problem.recovery is not None:
        return RecoverySpace(problem)
    if isinstance(problem, Shield):
        return ModelSpace(problem.formulation, problem if problem.certificate else None)
    if isinstance(problem, Formulation):
        return ModelSpace(problem)
    if isinstance(problem, RiskShield):
        raise ModelError("search needs a model with no noise, and this shield is for a task with a risk.")
    raise ModelError(f"expected a Formulation, a Shield or a SearchProblem, and got {type(problem).__name__}.")


def step_limit(space: Space) -> int:
    """The most actions in a roll-out: as many as are stated, or else 1000, but no fewer than were proved enough."""
    if not isinstance(space, ModelSpace):
        return _USUAL_STEPS
    usual = stated_actions(space.core) or _USUAL_STEPS
    if space.shield is None or space.shield.certificate is None:
        return usual
    bounded = space.shield.freedom.free_steps < MAX_SETTING
    return max(usual, (space.shield if bounded else space.shield.certificate).step_bound or 0)


class _Layer(NamedTuple):
    """The nodes of one depth."""

    rows: Array
    costs: Array
    goal: Array
    paths: Array  # (nodes, depth): each action plus 1, then zeros. Sorting these gives the depth-first order.


class Lookahead:
    """An agent that looks `depth` actions ahead, and takes the first action towards the best leaf.

    `problem` is a Formulation, a Shield (which then prunes the tree) or a SearchProblem. A leaf is worth its cost plus:

        "zero"     nothing
        "scaled"   `scale` times the Lyapunov function, or times `guide`. The scale grows whenever a descending action
                   is seen to cost more than the scaled drop
        "rollout"  the cost of going on to the goal by quickest descent, or by `rollout`: the name of an action, or a
                   formulation with the same states whose first action is used

    Ties go to the first action. Noise and disturbances are taken to be nominal.
    """

    def __init__(
        self, problem: Any, depth: int = 2, leaf: str = "rollout", guide: Any = None, rollout: Any = None
    ) -> None:
        if leaf not in LEAVES:
            raise ModelError(f"there is no leaf value {leaf}. {suggest(str(leaf), LEAVES)}")
        if not (isinstance(depth, int | np.integer) and 1 <= depth <= MAX_DEPTH):
            raise ModelError(f"depth={depth!r}: give a whole number from 1 to {MAX_DEPTH}.")
        self.space = space = open_space(problem)
        self.depth, self.leaf, self.scale = depth, leaf, 1.0
        self._guide = (space.lyapunov or space.stated) if guide is None else space.estimate(guide)
        if self._guide is None and (leaf == "scaled" or (leaf == "rollout" and rollout is None)):
            raise ModelError(f'leaf="{leaf}" needs a Lyapunov function. State one, or give a guide or a rollout.')
        self.rollouts = space if rollout is None else _single_action(space, rollout)
        self._steps = step_limit(self.rollouts)
        proof = space.proof if isinstance(space, ModelSpace) and guide is None else None
        self._floor = min(float(proof.floor or 0), 0.0) if proof else 0.0
        self._delta = float(proof.delta or 0) / 2 if proof else -math.inf  # Half, to allow for the simulator's error.

    @ieee()
    def act(self, state: Any, step: int = 0, spent: float = 0.0, parameters: Mapping[Any, Any] | None = None) -> Any:
        """The action to take: its index, or for a SearchProblem the action itself.

        `step` and `spent` are the actions taken so far and the budget used, for a shield that grants freedom.
        `step` also gives the time. Behind a shield with recovery, pass its episode in place of all three.
        Raises ModelError if no action is admissible.
        """
        space = self.space
        root = (
            space.root(state, parameters, step, spent)
            if isinstance(space, ModelSpace)
            else space.root(state, parameters)
        )
        if (choice := self._choose(root, lambda: None)) is None:
            raise ModelError(f"no action is admissible from {space.state(root[0])}.")
        action = int(choice.action[0])
        return action if isinstance(space, ModelSpace) else space.label(root[0], action)

    def run(self, incumbent: Incumbent) -> None:
        """Act until the goal."""
        root, cost, path = incumbent.root, np.zeros(1), list[int]()
        while len(path) < incumbent.steps:
            if (choice := self._choose(root, incumbent.poll)) is None:
                raise Stopped("dead end")
            root, cost = choice.rows, cost + choice.cost
            path.append(int(choice.action[0]))
            if choice.goal[0]:
                incumbent.offer(cost, lambda _: path)
                return
        raise Stopped("steps")

    def _expand(self, rows: Array, check: Callable[[], None]) -> Children:
        parts, count = [], 0
        for first in range(0, len(rows), self.space.batch):
            check()
            part = self.space.expand(rows[first : first + self.space.batch])
            parts.append(part._replace(parent=part.parent + first))
            if (count := count + len(part.rows)) > MAX_TREE:
                raise ModelError(f"depth={self.depth}: the tree has more than {MAX_TREE} leaves. Look less far ahead.")
        return Children(*map(np.concatenate, zip(*parts, strict=True)))

    def _choose(self, root: Array, check: Callable[[], None]) -> Children | None:
        """The child of `root` to move to."""
        layer = _Layer(root, np.zeros(1), np.zeros(1, bool), np.zeros((1, self.depth), np.int32))
        leaves, ratios_seen, options = [], [], None
        for depth in range(self.depth):
            inner = _Layer(*(part[~layer.goal] for part in layer))
            if not len(inner.rows) or not len((children := self._expand(inner.rows, check)).rows):
                break  # Where every branch is a dead end, the deepest nodes stand in for leaves.
            options = options or children
            leaves.append(_Layer(*(part[layer.goal] for part in layer)))
            if self.leaf == "scaled":
                ratios_seen.append(self._cost_per_drop(inner, children))
            paths = inner.paths[children.parent]
            paths[:, depth] = children.action + 1
            layer = _Layer(children.rows, inner.costs[children.parent] + children.cost, children.goal, paths)
        if options is None:
            return None
        ends = _Layer(*map(np.concatenate, zip(*leaves, layer, strict=True)))
        if len(layer.paths) and not layer.paths[0, -1] and ends.goal.any():
            ends = _Layer(*(part[ends.goal] for part in ends))
        values = ends.costs + self._leaf_values(ends, ratios_seen, check)
        if values.min() == np.inf and self._guide is not None:  # No roll-out arrived.
            values = self._height(ends.rows, ends.goal)
        best = ends.paths[values <= values.min() + TIE * abs(values.min()), 0].min() - 1
        return options.only(np.flatnonzero(options.action == best))

    def _height(self, rows: Array, goal: Array) -> Array:
        assert self._guide is not None
        return np.where(goal, 0, np.fmax(self._guide(rows) - self._floor, 0))

    def _cost_per_drop(self, inner: _Layer, children: Children) -> tuple[Array, Array]:
        """The nodes whose first action descends, and the cost of that action for each unit of drop.

        With a certificate, "first" is among the actions that descend.
        """
        drops = self._height(inner.rows, inner.goal)[children.parent] - self._height(children.rows, children.goal)
        chosen = np.flatnonzero(children.goal | (drops >= self._delta))
        chosen = chosen[first_of_each(children.parent[chosen])]
        chosen = chosen[drops[chosen] > 0]
        return inner.paths[children.parent[chosen]], children.cost[chosen] / drops[chosen]

    def _leaf_values(self, ends: _Layer, ratios_seen: list[tuple[Array, Array]], check: Callable[[], None]) -> Array:
        values, open_ = np.zeros(len(ends.rows)), np.flatnonzero(~ends.goal)
        if self.leaf == "rollout":
            for first in range(0, len(open_), self.rollouts.batch):
                part = open_[first : first + self.rollouts.batch]
                guide = self._guide if self.rollouts is self.space else None
                values[part] = roll_out(self.rollouts, ends.rows[part], guide, self._steps, check)[0]
        elif self.leaf == "scaled":
            # Each leaf is valued with the scale that a depth-first traversal would have on reaching it.
            paths, ratios = map(np.concatenate, zip(*ratios_seen, (ends.paths, values), strict=True))
            order, scales = np.lexsort(paths.T[::-1]), []
            for ratio in ratios[order].tolist():
                self.scale = ratio + _INCREMENT if self.scale < ratio else self.scale
                scales.append(self.scale)
            values = np.array(scales)[order.argsort()[-len(values) :]] * self._height(ends.rows, ends.goal)
        return values


def _single_action(space: Space, rollout: Any) -> Space:
    if not isinstance(space, ModelSpace):
        raise ModelError("rollout: a SearchProblem rolls out by quickest descent. Give a guide instead.")
    if isinstance(rollout, Formulation):
        if rollout.core.names != space.core.names:
            raise ModelError(f"rollout: its states must be {', '.join(space.core.names)}, in that order.")
        if rollout.core.within_samples != space.core.within_samples:
            raise ModelError("rollout: its task.within must be that of the problem, and as many samples.")
        return ModelSpace(rollout, only=0)
    if rollout not in (menu := space.formulation.actions):
        raise ModelError(f"rollout: there is no action {rollout}. {suggest(str(rollout), menu)}")
    return ModelSpace(space.formulation, only=menu.index(rollout))
