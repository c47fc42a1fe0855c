"""The tree behind a shield with recovery. What it allows depends on the plan that it keeps, so a node is an episode."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.agents.relay import for_simulator
from safeagent.agents.search.space import Array, Children, ModelSpace
from safeagent.model.errors import ModelError
from safeagent.numeric.simulator import GOAL, INADMISSIBLE
from safeagent.numeric.starts import read_state
from safeagent.shield import OutsideRegion, Record, Shield

_EPISODE_BYTES = 4096  # About, with its key.
_WORK_PER_ACTION = 2e5  # In about nanoseconds: to find a plan, and to copy an episode.
_BATCH = 16


class RecoverySpace(ModelSpace):
    """A row has a value for each of `core.names`, and then the number of its episode."""

    def __init__(self, shield: Shield) -> None:
        super().__init__(shield.formulation, shield)
        self.batch = min(self.batch, _BATCH)
        self.work_per_expansion += _WORK_PER_ACTION * len(shield.actions)
        # A plan cannot count on luck, so every toss forces descent.
        self._strict = for_simulator(shield, self.simulator, probability=shield.freedom.probability and 1)
        self._episodes: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def root(self, start: Any, parameters: Mapping[Any, Any] | None = None, step: int = 0, spent: float = 0.0) -> Array:
        """`start` may also be an episode of the shield, between two actions. Earlier rows lose their meaning."""
        if hasattr(start, "plan"):
            episode = copy.deepcopy(start, {id(start.record): Record(0)})
        elif self._remembers and (step or spent):
            raise ModelError("with recovery, what is allowed depends on the plan that is kept. Pass the episode.")
        else:
            try:
                episode = self._strict.start(read_state(self.formulation, start, parameters), record=Record(0))
            except OutsideRegion:
                raise ModelError("start: the shield finds no plan that recovers from it. Give another start.") from None
        self._episodes, self._numbers, self.bytes = [], {}, 0
        return self._row(episode)[None]

    def _row(self, episode: Any) -> Array:
        """Episodes that agree in all that decides their future share a number."""
        state = np.concatenate([episode.state, episode.parameters])
        used = (min(episode.step, self._last_step), episode.spent) if self._remembers else ()
        key = state.tobytes(), used, tuple(episode.plan), episode.value
        if (number := self._numbers.setdefault(key, len(self._episodes))) == len(self._episodes):
            self._episodes.append(episode)
            self.bytes += _EPISODE_BYTES
        return np.append(state, number)

    def certified_value(self, rows: Array) -> Array:
        """The value of the kept plan, or else the certificate's L."""
        return np.array([self._episodes[int(number)].value for number in rows[:, -1]], float)

    def _children(self, rows: Array) -> Children:
        begun = []
        for parent, number in enumerate(rows[:, -1].astype(int)):
            budget.consult()
            for action in np.flatnonzero(self._episodes[number].allowed()).tolist():
                episode = copy.deepcopy(self._episodes[number])
                begun.append((parent, episode.filter(action), episode))
        parents, actions = np.array([own[:2] for own in begun], np.int64).reshape(-1, 2).T
        starts = np.array([[*own.state, *own.parameters] for *_, own in begun])  # A setpoint may have moved.
        ends, costs, samples, flags = self.simulator.run(starts.reshape(-1, self._states), actions)
        self.effort += int(samples.sum()) * float(self.core.period)
        kept = [k for k, own in enumerate(begun) if not flags[k] & INADMISSIBLE and _goes_on(own[2], ends[k])]
        after = np.array([self._row(begun[k][2]) for k in kept]).reshape(-1, rows.shape[1])
        return Children(parents[kept], actions[kept], after, costs[kept], flags[kept] & GOAL > 0)


def _goes_on(episode: Any, end: Array) -> bool:
    """Show the episode where its action ended. False if the simulator's error has taken it beyond the promise."""
    try:
        episode.observe(end[: len(episode.state)])
    except OutsideRegion:
        return False
    return not episode.violated
