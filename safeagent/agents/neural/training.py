"""Training a neural controller: observe the plant, fit its model, learn evaluators, and keep the best.

TD learning of a network does not settle: good weights come and go. So several evaluators learn side by side, in
rounds. After each round their checkpoints compete on validation starts, which learning never uses, and half of the
evaluators go on from the winners. At the end the winners of all rounds compete on many more.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from safeagent.agents import streams
from safeagent.agents.curves import Trials
from safeagent.agents.exchange import ARRIVED
from safeagent.agents.neural import plant
from safeagent.agents.neural.controller import NeuralController, require_plain
from safeagent.agents.neural.learner import Learners, Rule, compile_step
from safeagent.agents.neural.lookahead import Design
from safeagent.agents.settings import NeuralSettings
from safeagent.agents.world import World
from safeagent.ll.settings import require_states
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled

_LANES = 16
_CHECKPOINTS = 4  # Of each evaluator in a round. Each is the mean of its weights at
_AVERAGED = 16  # this many moments, which is steadier than any one of them.
_SCREENING = 64  # The starts that decide a round.
_FIRST_STARTS = 16  # Each stage of a selection has four times the starts of the last,
_KEPT, _FINALISTS = 1 / 3, 8  # and this share of its checkpoints, but at least this many.


@dataclass(frozen=True, eq=False)
class NeuralTraining:
    """The controller, and what it took. The counts cover every trial made: observation, learning and validation."""

    controller: NeuralController
    learning: Trials  # A row for each evaluator.
    validation: Trials  # The controller's, in the last round of selection.
    model_error: float  # RMS, as a share of the deviation of each state's change.
    failures: int
    violations: int
    trials: int
    steps: int
    seconds: float


class _Trainer:
    def __init__(self, world: World, settings: NeuralSettings) -> None:
        require_states("learning.neural.scales", settings.scales, world.plant.states)
        self.world, self.settings, self.core = world, settings, world.plant.core
        self.rng = streams.generator(world.seed, streams.WEIGHTS)
        self._validation = replace(world, seed=int(self.rng.integers(2**32))).setup.starts
        self.counts: Counter[str] = Counter()

    def record(self, learners: Learners) -> Trials:
        progress, made = learners.runs.progress, learners.record()
        self.counts.update(
            failures=int(made.failed.sum()),
            violations=int(progress.violations.sum()),
            trials=int(progress.trial.sum()),
            steps=int(made.steps.sum()),
        )
        return made

    def design(self) -> tuple[Design, float]:
        """Act at random, and fit the model to what happens."""
        settings, states = self.settings, self.core.states
        wanted, blind = 4 * settings.transitions, Rule(0, 0, 0.0, 0.0, 0.0, 1.0)
        learners = Learners(self.world, blind, np.empty((_LANES, 0)), wanted // _LANES + 1, True, wanted)
        while learners.memory.noted[0] < wanted and not learners.advance(100):
            pass
        self.record(learners)
        seen = learners.memory.seen[: learners.memory.noted[0]]
        seen = seen[np.isfinite(seen).all(axis=1)]
        whole = seen[:, -1] != ARRIVED  # The others were cut short at the goal, and include its cost.
        seen = self.rng.permutation(seen[whole if whole.any() else ~whole, :-1])[: settings.transitions]
        if not len(seen):
            raise ModelError("no action leads from a start to a finite state, so there is no plant to model.")
        model, error = plant.fit(states, seen, len(self.core.actions), settings.model_hidden, settings.epochs, self.rng)
        features = plant.features(states, seen[:, : len(states)])
        names = [state.name for state in states for _ in range(1 + state.periodic)]
        given = np.array([settings.scales.get(name, 0.0) for name in names])
        scale = np.where(given > 0, given, plant.spread_of(features))
        unit = 1 / ((self.world.horizon + 1) * (abs(seen[:, -2]).mean() or 1))  # A time-out is just short of a failure.
        return Design(model, np.where(given > 0, 0, features.mean(axis=0)), scale, unit, settings.hidden), error

    def training_world(self) -> World:
        """The world to learn in. If the starts surround the goal they are drawn towards it, for early successes."""
        starts, goal = self.world.setup.starts, self.core.tasks[0].goal
        assert goal is not None
        middle, arrived = (starts.min(axis=0) + starts.max(axis=0)) / 2, Compiled([goal], self.core.symbols)
        if self.world.setup.stride >= 0 or not arrived(middle)[0] or any(state.integer for state in self.core.states):
            return self.world
        nearer = middle + self.rng.random((len(starts), 1)) * (starts - middle)
        usable = (arrived(nearer)[:, 0] == 0) & self.world.shield.certified(nearer)
        return replace(self.world, starts=np.where(usable[:, None], nearer, starts))

    def learn(self, rule: Rule, progress: Callable[[float], None]) -> tuple[np.ndarray, Trials]:
        """The best checkpoints of every round, and the learning trials."""
        settings, count = self.settings, self.settings.population
        learners = Learners(
            self.training_world(), rule, self.rng.uniform(-0.5, 0.5, (count, rule.weights)), settings.trials, True
        )
        steps = -(-settings.steps // (settings.rounds * _CHECKPOINTS * _AVERAGED))
        best, finalists = learners.weights[:0], []
        for number in range(1, settings.rounds + 1):
            checkpoints, over = [best], False
            for _ in range(_CHECKPOINTS):
                passed = []
                for _ in range(_AVERAGED):
                    over = learners.advance(steps)
                    passed.append(learners.weights)
                checkpoints.append(np.mean(passed, axis=0))
            best = self.select(rule, np.vstack(checkpoints), _SCREENING)[0][: -(-count // 2)]
            finalists.append(best)
            learners.memory.rows[count - len(best) :, : rule.weights] = best
            progress(0.9 * number / settings.rounds)
            if over:
                break
        return np.vstack(finalists), self.record(learners)

    def select(self, rule: Rule, checkpoints: np.ndarray, most: int) -> tuple[np.ndarray, Trials]:
        """The best checkpoints in order, and their trials, by successive halving on up to `most` fresh starts.

        Most successes come first, then fewest failures, then least cost.
        """
        pool = self._validation
        most = most if self.world.simulator.uncertain else min(most, len(pool))
        world = replace(
            self.world, seed=int(self.rng.integers(2**32)), starts=self.rng.permutation(pool)[:most], stride=0
        )
        checkpoints, count = np.unique(checkpoints, axis=0), _FIRST_STARTS
        while True:
            learners = Learners(world, rule, checkpoints, min(count, most), False)
            learners.finish()
            made = self.record(learners)
            order = np.lexsort([made.costs.mean(axis=1), made.failed.sum(axis=1), -made.arrived.sum(axis=1)])
            if count >= most:
                return checkpoints[order], Trials(made.costs[order], made.steps[order], made.outcomes[order])
            checkpoints, count = checkpoints[order[: max(_FINALISTS, int(len(order) * _KEPT))]], 4 * count


def train(world: World, settings: NeuralSettings, progress: Callable[[float], None] | None = None) -> NeuralTraining:
    began, core, report = time.perf_counter(), world.plant.core, progress or (lambda share: None)
    if not core.promise.ends_at_goal:
        raise ModelError(
            'the neural controller learns to reach a goal, so it needs a task with the property "reaches".'
        )
    require_plain(world.plant)
    trainer = _Trainer(world, settings)
    design, error = trainer.design()
    step = compile_step(core, design)
    rule = Rule(step.batch_address, design.weights, design.unit, world.discount, settings.rate, settings.exploration)
    checkpoints, learning = trainer.learn(rule, report)
    weights, validation = trainer.select(rule, checkpoints, settings.validation)
    report(1.0)
    controller = NeuralController.of(world.plant, design, weights[0])
    return NeuralTraining(
        controller, learning, validation, error, **trainer.counts, seconds=time.perf_counter() - began
    )
