"""A trained neural controller: to run, to test, to save, and to hand to the prover."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.agents.curves import Trials
from safeagent.agents.neural.learner import Learners, Rule
from safeagent.agents.neural.lookahead import Design, definitions, number, score
from safeagent.agents.neural.loop import close_loop
from safeagent.agents.settings import require_count
from safeagent.agents.world import World
from safeagent.model import graph as g
from safeagent.model.archive import read_archive, write_archive
from safeagent.model.errors import ModelError, located
from safeagent.model.formulation import Formulation
from safeagent.model.parse import Scope
from safeagent.numeric.compile import Compiled
from safeagent.shield import Shield

KIND = "safeagent neural controller"
_LANES = 16


def require_plain(formulation: Formulation) -> None:
    if others := [x.name for x in formulation.core.states if x.parameter or x.clock or x.hidden]:
        raise ModelError(
            f"the neural controller reads only measured states, and {others[0]} is not one. Give a parameter's value "
            f"under [define], or learn with `train`."
        )


class NeuralController:
    """Takes the action whose predicted cost, plus the value of its predicted successor, is least.

    `networks` holds the model and the evaluator as definitions over the states of `formulation`.
    """

    def __init__(self, formulation: Formulation, networks: Mapping[str, str]) -> None:
        self.formulation, self.networks = formulation, dict(networks)
        require_plain(formulation)
        core = formulation.core
        scope = Scope({state.name: state.symbol for state in core.states}, self.networks)
        self._scores = [scope.number(score(action)).value for action in range(len(core.actions))]

    @staticmethod
    def of(formulation: Formulation, design: Design, weights: np.ndarray) -> NeuralController:
        return NeuralController(formulation, definitions(formulation.core.states, design, list(map(number, weights))))

    @cached_property
    def _compiled(self) -> Compiled:
        return Compiled(self._scores, self.formulation.core.symbols, fast=True)

    def scores(self, state: Any) -> np.ndarray:
        """By action, from 0 for the goal to 1 for a failure. (n, d) states give (n, actions)."""
        return self._compiled(Shield.unrestricted(self.formulation).read(state))

    def act(self, state: Any, mask: Any = True) -> Any:
        """The first allowed action of least score, for a state or for each row of states."""
        scores = self.scores(state)
        if np.isnan(scores).any() or not np.broadcast_to(mask, scores.shape).any(axis=-1).all():
            raise ModelError(f"the state must be finite, and the mask must allow something. Got {state} and {mask}.")
        return np.where(mask, scores, np.inf).argmin(axis=-1)

    def evaluate(
        self, starts: Any = 1_000, *, seed: int = 0, shield: Shield | None = None, plant: Formulation | None = None
    ) -> Trials:
        """One greedy trial from each row of `starts`, or from that many of the task's, in a (1, n) Trials."""
        real = plant or self.formulation
        self._require_alike(real)
        return evaluate(real, starts, seed=seed, shield=shield, scores=self._scores)

    def to_formulation(self, question: Formulation | None = None, guard: float | None = None) -> Formulation:
        """The loop of the real plant and this controller, as a formulation with one action, for `verify`.

        The plant and the task are those of `question`, by default the ones it learned on. With a `guard`, it chooses
        only among the actions that end at L <= guard, and where there is none it takes the one that ends lowest.
        """
        question = question or self.formulation
        self._require_alike(question)
        return close_loop(question, self.networks, guard)

    def _require_alike(self, other: Formulation) -> None:
        if (other.states, other.actions) != (self.formulation.states, self.formulation.actions):
            raise ModelError(f"{other.name} must have the controller's states and actions, in the same order.")

    def save(self, path: str | Path) -> None:
        """Write the controller to a file that runs no code."""
        write_archive(path, KIND, {"formulation": self.formulation.tables(), "networks": self.networks}, {})

    @staticmethod
    def load(path: str | Path) -> NeuralController:
        with located(str(path)):
            header, _ = read_archive(path, KIND)
            try:
                return NeuralController(Formulation(**header["formulation"]), header["networks"])
            except (LookupError, TypeError, AttributeError) as error:
                raise ModelError(f"its header is damaged ({error}). Save it again.") from None


def evaluate(
    plant: Formulation,
    starts: Any = 1_000,
    *,
    seed: int = 0,
    shield: Shield | None = None,
    scores: Sequence[g.Expr] = (),
) -> Trials:
    """As `NeuralController.evaluate`, for any scores of the actions. With none, each choice is random.

    That makes a baseline, and tests a formulation whose one action is a controller of another kind.
    """
    require_plain(plant)
    world = World(shield or Shield.unrestricted(plant), plant, require_count("seed", seed, 0))
    count = require_count("starts", starts if np.ndim(starts) == 0 else len(np.atleast_2d(starts)))
    rows = world.test_starts(count) if np.ndim(starts) == 0 else np.atleast_2d(world.shield.read(starts))
    size, actions = len(plant.core.states), len(plant.actions)
    blanks = [g.var(f"blank {k}") for k in range(size + 3 + actions)]
    row = [*blanks[:size], *plant.core.symbols, *blanks[size:]]  # A learner's, with no weights.
    step = Compiled([*row[:-actions], *(scores or [g.ZERO] * actions)], row, fast=True)
    lanes = min(_LANES, count)
    each, rule = -(-count // lanes), Rule(step.batch_address, 0, 0.0, 0.0, 0.0, 0.0)
    learners = Learners(replace(world, starts=rows, stride=each), rule, np.empty((lanes, 0)), each, False)
    learners.finish()
    made = learners.record()
    return Trials(*(array.reshape(1, -1)[:, :count] for array in (made.costs, made.steps, made.outcomes)))
