"""A plant, its shield and LL, made ready for the compiled driver."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.agents import driver, streams
from safeagent.agents.driver import Progress, Setup
from safeagent.agents.exchange import Exchange, new_exchange
from safeagent.agents.relay import Relay, for_simulator
from safeagent.agents.tiles import Axis
from safeagent.agents.transitions import new_batch
from safeagent.ll.learner import LLE, DoesNotApply
from safeagent.ll.rule import Beliefs, new_beliefs
from safeagent.ll.settings import LLSettings
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import Simulator, samples_within, stated_actions
from safeagent.numeric.starts import point_starts, start_states
from safeagent.shield import Breach, Event, Shield, Status
from safeagent.shield.memory import REASONS

USUAL_HORIZON = 1_000  # Actions.
_POOL = 1 << 14  # Where the start is a set, trials draw from this many of its states.
_FEW_STARTS = 64
_WORTH_CACHING = 8  # Steps of a map in an action.


def _physics(core: Core) -> tuple[Any, ...]:
    variables = core.states, core.inputs, core.disturbances, core.noises
    return core.dynamics, core.reset, core.actions, variables, core.period, core.tasks[0].safe


@lru_cache(maxsize=8)
def _simulator(plant: Formulation, rows: int | None) -> Simulator:
    return Simulator(plant.core, rows=rows)


@dataclass(frozen=True, eq=False)
class World:
    """`shield` guards `plant`, which need not be the model that it was proved for. It pickles.

    With `ll`, LL-E takes over at the first violation, or at once if the shield is unrestricted.
    """

    shield: Shield
    plant: Formulation
    seed: int = 0
    ll: LLSettings | None = None
    starts: np.ndarray | None = field(default=None, repr=False)  # In place of the task's.
    stride: int = -1  # How those are taken: see Setup.
    rows: int | None = None  # How many runs share the simulator. This changes only its speed.

    def __post_init__(self) -> None:
        model = self.shield.formulation
        if not model.core.tasks or not self.plant.core.tasks:
            raise ModelError("there is nothing to learn without a [task]. Add one, with a goal or a safe set.")
        if (self.plant.core.names, self.plant.actions) != (model.core.names, model.actions):
            raise ModelError("the plant must have the states and the actions of the model, in the same order.")
        if self.shield.certificate is not None and self.plant.core.samples != model.core.samples:
            raise ModelError("the plant's actions must last as many samples as the model's. Change both, with --set.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @cached_property
    def simulator(self) -> Simulator:
        return _simulator(self.plant, self.rows)

    @property
    def axes(self) -> list[Axis]:
        """One for each of `core.names`. A state that is not measured has a single tile, so no learner can see it."""
        return [Axis(x.name, *((0.0, 0.0) if x.hidden else x.box), x.integer) for x in self.plant.core.states]

    @property
    def horizon(self) -> int:
        """How many actions a trial may last. A proved bound is not cut short unless the user says so."""
        return stated_actions(self.plant.core) or max(USUAL_HORIZON, self.shield.step_bound or 0)

    @property
    def repeats(self) -> bool:
        """Whether transitions will come again, and cost more to simulate than to look up."""
        core = self.plant.core
        dear = core.time != "step" or core.samples >= _WORTH_CACHING
        starts = self._listed if self.starts is None else len(self.starts)
        return dear and not (core.disturbances or core.noises) and 0 < starts <= _FEW_STARTS

    @property
    def _listed(self) -> int:
        """How many starts the task has, if each is a single state. Otherwise 0."""
        listed = len(point_starts(self.plant.core))
        return listed if listed == len(self.plant.core.tasks[0].starts or ()) else 0

    @property
    def discount(self) -> float:
        """The task's own. A task without an end needs one below 1, or its values would be infinite."""
        core = self.plant.core
        return float(core.cost.discount) if core.cost.discount < 1 or core.promise.ends_at_goal else 0.99

    @cached_property
    def fresh_ll(self) -> LLE | None:
        if self.ll is None:
            return None
        try:
            return LLE.of(self.shield.formulation, **dict(self.ll))
        except DoesNotApply as reason:
            if self.shield.certificate is None:
                raise
            warnings.warn(f"{reason} So a violation stops the run, or turns it to the fallback.", stacklevel=2)
            return None

    @cached_property
    def offered(self) -> Shield:
        """The shield that allows whatever is offered."""
        return Shield.unrestricted(self.plant)

    @cached_property
    def relayed(self) -> Shield | None:
        """Under recovery, the shield that a `Relay` runs."""
        return None if self.shield.recovery is None else for_simulator(self.shield, self.simulator)

    @cached_property
    def setup(self) -> Setup:
        core, promise, ll = self.plant.core, self.plant.core.promise, self.fresh_ll
        rng = streams.generator(self.seed, streams.STARTS)
        starts, stride = self._starts(rng)
        conditional = any(action.when is not g.TRUE for action in core.actions)
        mismatched = self.shield.sure and _physics(core) != _physics(self.shield.formulation.core)
        none = np.empty(0, np.int64)
        return Setup(
            simulator=self.simulator.handle,
            lanes=self.rows or 1,
            shield=none if self.shield.certificate is None or self.relayed else self.shield.tables,
            offered=self.offered.tables if conditional else none,
            conditional=conditional,
            starts=starts,
            constants=self.simulator.draw(rng, len(starts)).astype(float),
            stride=stride,
            samples=core.samples,
            horizon=min(self.horizon * core.samples, samples_within(core)),
            goal=driver.ENDS if promise.ends_at_goal else driver.RETURNS if promise.returns_to_goal else driver.REMAINS,
            whole=core.samples > 1 and self.shield.certificate is not None and not self.shield.stops_at_goal,
            mismatched=mismatched,
            forecast=mismatched and core.samples == 1,
            stops=self.shield.fallback is None and self.shield.on_violation == "stop",
            coin=self.shield.freedom.probability is not None,
            candidates=ll.candidates.compiled.address if ll else 0,
            grid=ll.grid if ll else np.empty((0, 3)),
            takes=ll.takes if ll else none,
            delta=ll.delta if ll else 0.0,
            ll_in_tests=self.ll is not None and self.ll.in_tests,
        )

    def _starts(self, rng: np.random.Generator) -> tuple[np.ndarray, int]:
        core = self.plant.core
        if self.starts is not None:
            return np.ascontiguousarray(self.starts, float), self.stride
        if not (listed := self._listed):
            return self._draw(rng, _POOL), -1
        repeats = -(-_POOL // listed) if any(w.constant for w in core.disturbances) else 1
        return self._draw(rng, listed * repeats), 0

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The task's starts, less those with nothing left to do."""
        core, starts = self.plant.core, start_states(self.plant.core, rng, count)
        if core.promise.ends_at_goal and (goal := core.tasks[0].goal) is not None:
            starts = starts[Compiled([goal], core.symbols, fast=True)(starts)[:, 0] == 0]
        if not len(starts):
            raise ModelError("task.start: every start is in the goal already, so there is nothing to learn.")
        return starts

    def test_starts(self, count: int) -> np.ndarray:
        """Starts of the task, from a stream that no training reads."""
        return np.resize(
            self._draw(streams.generator(self.seed, streams.TESTS), 2 * count + 64), (count, len(self.axes))
        )


def incident(row: np.ndarray) -> Event | None:
    """The first violation that a run's monitor saw. Its `step` counts the run's earlier trials."""
    if not (kind := int(row[driver.KIND])):
        return None
    if kind == driver.ON_THE_WAY:
        reason = "on the way it was unsafe, undefined or beyond an input's limit"
    else:
        reason = REASONS[Status(int(row[driver.STATUS])).name if kind == Breach.LEFT else Breach(kind).name]
    before, after = row[driver.STATES :].reshape(2, -1).tolist()
    return Event("violation", reason, int(row[driver.TRIAL]), before, None, int(row[driver.ACTION]), after)


def in_words(shield: Shield, event: Event) -> str:
    return (
        f"{shield.actions[event.executed]} led from {shield.describe(event.state)} to "
        f"{shield.describe(event.next_state)}, and {event.reason}. The proof does not cover this plant."
    )


class Runs:
    """The state of some runs in a world. Trials follow the pattern `learns`, and there is room for `trials` in all."""

    def __init__(self, world: World, numbers: Sequence[int], trials: int, learns: Sequence[bool]) -> None:
        count, size, ll = len(numbers), len(world.plant.core.states), world.fresh_ll
        bins, options, candidates = ll.beliefs.okay.shape[1:] if ll else (0, 0, 0)

        def zeros(*shape: int, kind: Any = float) -> np.ndarray:
            return np.zeros((count, *shape), kind)

        self.beliefs: Beliefs = new_beliefs(count, bins, options, candidates, size)
        self.exchange: Exchange = new_exchange(count, size, len(world.plant.actions))
        self.progress = Progress(
            phase=zeros(kind=np.int64),
            trial=zeros(kind=np.int64),
            trusted=np.full(count, world.shield.certificate is not None),
            stream=streams.new(world.seed, streams.WORLD, numbers),
            noise=streams.new(world.seed, streams.NOISE, numbers),
            violations=zeros(kind=np.int64),
            incident=zeros(driver.STATES + 2 * size),
            costs=zeros(trials),
            steps=zeros(trials, kind=np.int64),
            outcomes=zeros(trials, kind=np.uint8),
            learns=np.tile(np.array(learns, bool), (count, 1)),
            memory=(world.offered if world.relayed else world.shield).memory(count),
            uncertain=zeros(len(world.simulator.uncertain)),
            clock=zeros(kind=np.int64),
            holding=zeros(kind=bool),
            last=zeros(size),
            before=zeros(candidates),
            after=zeros(candidates),
        )
        self.batch = new_batch(count, size, len(world.simulator.uncertain), world.repeats)
        self._world, self.relay = world, None
        if world.relayed is not None:
            shields = world.shield, world.relayed, world.simulator, world.offered.rule.layout
            self.relay = Relay(*shields, world.seed, numbers, self.progress, self.exchange.state)

    def advance(self, kernel: Callable[..., bool], ticks: int, *learner: Any) -> bool:
        """Call a kernel that lets the driver and a learner take so many turns. True once all trials are over."""
        setup, arrays = self._world.setup, (self.progress, self.beliefs, self.batch, self.exchange)
        if self.relay is None:
            return kernel(setup, *arrays, *learner, ticks)
        setup, over = setup._replace(shield=self.relay.tables), False
        while ticks and not over:
            budget.consult()
            over, ticks = kernel(setup, *arrays, *learner, 1), ticks - 1
            self.relay.raise_error()
        return over

    def lasting(self) -> Mapping[str, np.ndarray]:
        """The arrays that carry these runs from one trial to the next."""
        kept = {name: getattr(self.progress, name) for name in driver.LASTING}
        return kept | {f"ll_{name}": array for name, array in self.beliefs._asdict().items()}
