"""The shield for a certificate with a risk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from safeagent.certificate import Certificate
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskProof
from safeagent.check.checker import require_checked
from safeagent.check.risk.formula import below
from safeagent.check.risk.promise import below_level
from safeagent.check.steps.enclosure import down
from safeagent.floating import ieee
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield.continuous import limits
from safeagent.shield.exact_values import REFUSED, switches_on_inputs
from safeagent.shield.intervals import EPSILON
from safeagent.shield.machine import FLOAT64
from safeagent.shield.memory import OUTSIDE, REASONS, Status, usual_tolerance
from safeagent.shield.reading import StateReader
from safeagent.shield.record import OutsideRegion, Record
from safeagent.shield.requirements import require_monitor
from safeagent.shield.risk.betting import Bets
from safeagent.shield.risk.draws import ByImages, ByLeastSquares
from safeagent.shield.risk.episodes import RiskEpisode, RiskEpisodes
from safeagent.shield.risk.ledger import classify
from safeagent.shield.risk.prices import OneAction, TablePrices, prices_of
from safeagent.shield.risk.values import Exactly, WithinError

Array = np.ndarray

_USUAL_FALSE_ALARMS, _SHARE_FOR_ALARMS = 1e-6, 0.01  # The second is of the risk that the proof leaves.


def _false_alarms(asked: Any, left: float | None) -> float:
    """The rate of the monitor. If an alarm ends the episode, it is paid from the risk that the proof has `left`."""
    if asked is None:
        return _USUAL_FALSE_ALARMS if left is None else min(_USUAL_FALSE_ALARMS, _SHARE_FOR_ALARMS * left)
    if not (isinstance(asked, Real) and 0 < float(asked) < 1):
        raise ModelError(f"false_alarms={asked!r}: give a probability between 0 and 1.")
    if left is not None and float(asked) > left:
        raise ModelError(
            f"false_alarms={asked!r}: an alarm ends the episode, so it counts toward the risk, and the proof leaves "
            f'only {left:.3g} of that. Give less, or pass on_violation="continue".'
        )
    return float(asked)


class RiskShield(StateReader):
    """What `Shield(certificate)` gives for a task with a risk. Behind it, any agent fails with at most that chance.

    Each episode may spend what the task allows beyond the proof's own risk, on actions that are not the safest. The
    monitor raises Violation on a transition that the model cannot make, or once the noise has been too unlike its
    stated distribution. For a plant that is the model, an episode has such an alarm with a chance of at most
    `false_alarms`, plus that of a normal draw beyond eight or more deviations. Unless `on_violation` is "continue", an
    alarm ends the episode, so `false_alarms` is paid from the risk. By default it is 1e-6, or a hundredth of what the
    proof leaves if that is less. The other settings are those of `Shield`.
    """

    sure, stops_at_goal, step_bound = False, True, None

    certificate: Certificate
    record: Record
    risk: float  # The stated one.
    false_alarms: float
    fallback: int | None
    on_violation: str
    prices: TablePrices | OneAction
    inverse: ByImages | ByLeastSquares
    bets: Bets
    offered: Exactly  # The `when` of each action.
    _tests: WithinError | Exactly
    _asked: dict[str, Any]  # The settings whose defaults depend on the certificate.
    _for_alarms: float  # The part of the risk that is set aside.
    _whole: Array  # Whether each state is an integer.
    _angles: list[tuple[int, float, float]]  # The index and the range of each periodic state.
    _saturation: Array  # The lowest and highest measurement of each state that its limits allow.
    _laws: list[Exactly]
    _input_limits: Array
    _meant: list[Exactly]  # By action: the plant's jumps under the exact law, if it has any that the inputs decide.
    _switches: Exactly  # The same, at a state followed by inputs.

    @ieee()
    def __init__(
        self,
        certificate: Certificate,
        *,
        false_alarms: float | None = None,
        fallback: int | str | None = None,
        on_violation: Literal["stop", "continue"] = "stop",
        tolerance: float | None = None,
        formulation: Formulation | None = None,
        **others: Any,
    ) -> None:
        if formulation is not None:
            certificate.require_about(formulation)
        super().__init__(certificate.formulation)
        core, proof = self.formulation.core, certificate.tasks[0]
        if given := [
            name for name, value in others.items() if value is not None and (name, value) != ("free_steps", 0)
        ]:
            raise ModelError(f"{given[0]}: under a risk, the agent's freedom is the risk left to spend. Leave it out.")
        require_monitor(on_violation, tolerance)
        if untold := [x.name for x in core.states if x.hidden or x.parameter or x.clock]:
            raise ModelError(f"a shield for a risk takes only measured states, and {untold[0]} is not one.")
        require_checked(certificate)
        assert isinstance(proof, RiskProof) and core.risk is not None
        self.certificate, self.record = certificate, Record()
        self.on_violation, self.tolerance, self._asked = on_violation, tolerance, {"false_alarms": false_alarms}
        self.fallback = None if fallback is None else self.index(fallback)
        self.risk, stops = exact.float_below(core.risk), on_violation == "stop"
        self.false_alarms = _false_alarms(false_alarms, float(down(self.risk - proof.risk)) if stops else None)
        self._for_alarms = self.false_alarms * stops

        room = float(usual_tolerance(core) if tolerance is None else tolerance) + 1e-12  # Its own rounding too.
        self.prices = prices_of(core, proof)
        self.inverse = (
            ByLeastSquares(core, proof, room) if isinstance(proof, NearlyLinear) else ByImages(core, proof, room)
        )
        self.bets = Bets(self.inverse.bins)

        task, sensor = core.tasks[0], np.array([float(x.sensor) for x in core.states])
        limited = np.array([x.box if x.saturate else (-np.inf, np.inf) for x in core.states]).T
        self._saturation = limited + np.array([[-1], [1]]) * (sensor + room * (1 + abs(limited)))
        self._whole = np.array([x.integer for x in core.states])
        self._angles = [(k, *x.box) for k, x in enumerate(core.states) if x.periodic]
        low_enough = g.all_of(
            below_level(core), below(core, proof.ceiling if isinstance(proof, ExpectedDescent) else None)
        )
        tests = [task.safe, task.goal or g.FALSE, core.in_range, low_enough]
        self._tests = WithinError(core, core.seen(tests)) if sensor.any() else Exactly(core, tests)
        self.offered = Exactly(core, [action.when for action in core.actions])
        self._laws = [Exactly(core, action.law) for action in core.actions if core.inputs]
        self._input_limits, switches = limits(core.inputs)[:2], switches_on_inputs(core)
        self._meant = [Exactly(core, core.closed(action, switches)) for action in core.actions if switches]
        self._switches = Exactly(replace(core, states=(*core.states, *core.inputs)), switches)

    @property
    def settings(self) -> dict[str, Any]:
        """So that `Shield(certificate, **settings)` is this shield again."""
        return self._asked | {name: getattr(self, name) for name in ("fallback", "on_violation", "tolerance")}

    def with_certificate(self, certificate: Certificate) -> RiskShield:
        return RiskShield(certificate, **self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RiskShield, **self.settings), (self.certificate,)

    def __deepcopy__(self, memo: Any) -> RiskShield:
        return self

    def read(self, state: Any, rows: bool = True, singles: bool = False) -> Array:
        array = super().read(state, rows, singles)
        if type(state) is Array and state.dtype is FLOAT64:
            return array
        given = np.asarray(self._by_name(state) if isinstance(state, Mapping) else state).dtype
        exactly = (x.name for x in self.formulation.core.states if not (x.sensor or x.integer or x.delayed))
        if given.kind == "f" and given.itemsize < FLOAT64.itemsize and (name := next(exactly, None)):
            raise ModelError(
                f"this state is rounded to {given}, and the risk is proved for an exact {name}. Pass float64, or "
                f"declare the rounding under [sensor] and prove it again."
            )
        return array

    def wrapped(self, states: Array) -> Array:
        """A copy of (count, states) measurements, with the angles in range."""
        states = states.copy()
        for k, low, high in self._angles:
            column = states[:, k]
            if (past := np.isfinite(column) & ((column < low) | (column > high))).any():
                column[past] = low + (column[past] - low) % (high - low)
        return states

    def statuses_at(self, states: Array) -> Array:
        """For each measurement, the Status that is sure. Where a sensor leaves it open, the run is taken to go on."""
        statuses = np.empty(len(states), np.int64)
        classify(states, self._tests(states), self._whole, self._saturation, statuses)
        return statuses

    def beginning(self, states: Array) -> tuple[Array, Array]:
        """The Status and the spare risk of episodes that begin in these states."""
        statuses, spare = self.statuses_at(states), np.zeros(len(states))
        going = statuses == Status.CERTIFIED
        spare[going] = down(down(self.risk - self.prices.risk_from(states[going])) - self._for_alarms)
        statuses[spare < 0] = Status.UNCERTIFIED
        return statuses, spare

    def inputs_at(self, states: Array, actions: Array) -> Array:
        """What the laws of these actions give."""
        laws = np.empty((len(states), len(self.formulation.core.inputs)))
        for action in set(actions.tolist()) if self._laws else ():
            own = actions == action
            laws[own] = self._laws[action](states[own])
        if not (finite := np.isfinite(laws)).all():
            raise OutsideRegion(f"the action's law has no value at {self.describe(states[finite.all(1).argmin()])}.")
        laws = np.minimum(np.maximum(laws, self._input_limits[0]), self._input_limits[1])
        for action in set(actions.tolist()) if self._meant else ():
            own = actions == action
            laws[own] = self._as_meant(states[own], laws[own], self._meant[action](states[own]))
        return laws

    def _as_meant(self, states: Array, laws: Array, meant: Array) -> Array:
        """The plant may jump between a law's value and the double beside it. The double on the other side may do."""
        inputs, wrong = laws.copy(), np.ones(len(laws), bool)
        for nudge in (0, EPSILON, -EPSILON):
            inputs[wrong] = (laws + abs(laws) * nudge).clip(*self._input_limits)[wrong]
            found = self._switches(np.hstack([states, inputs]))
            unused = np.isnan(found) & np.isnan(meant)  # As on a branch that the plant does not take here.
            if not (wrong := ~(unused | (abs(found - meant) <= REFUSED * (1 + abs(meant)))).all(1)).any():
                return inputs
        raise OutsideRegion(
            f"at {self.describe(states[wrong.argmax()])} no double was found on the same side as the action's law of a "
            f"jump in the plant."
        )

    def require_fallback(self, state: Any, status: int, under_way: bool) -> None:
        """Where the guarantee does not apply, raise OutsideRegion, unless the user declared what to do."""
        if self.fallback is not None:
            return
        if status < OUTSIDE:
            raise OutsideRegion("the monitor saw a violation in this episode, so the guarantee no longer applies.")
        cause = REASONS[Status(status).name]
        if status == Status.UNCERTIFIED:
            cause = (
                "time is up, L is too high, or no action is covered" if under_way else "the stated risk is not proved"
            )
        advice = "This episode has failed, as the risk allows: end it" if under_way else "Begin at one of the starts"
        raise OutsideRegion(
            f"at {self.describe(state)} {cause}, so the guarantee does not apply. {advice}, or declare an action for "
            f"this case with Shield(..., fallback=...)."
        )

    @ieee()
    def allowed(self, state: Any, step: int = 0, spent: float = 0.0, parameters: Any = None) -> Array:
        """Booleans by action, for the first of an episode."""
        if step or spent:
            raise ModelError("under a risk, later actions depend on what the episode has left. Ask `episode.allowed`.")
        states = self.with_parameters(self.read(state), parameters)
        episodes = RiskEpisodes(self, len(np.atleast_2d(states)), Record())
        episodes.start(np.atleast_2d(states), np.arange(len(episodes.states)))
        return episodes.allowed().reshape(*states.shape[:-1], -1)

    @ieee()
    def certified(self, state: Any, parameters: Any = None) -> Any:
        """Whether an episode may begin in a state, or in each of (n, d) states."""
        states = self.with_parameters(self.read(state), parameters)
        return (self.beginning(self.wrapped(np.atleast_2d(states)))[0] < OUTSIDE).reshape(states.shape[:-1])[()]

    def start(
        self, state: Any, rng: Any = None, record: Record | None = None, single: bool = False, parameters: Any = None
    ) -> RiskEpisode:
        """An episode from `state`. Raises OutsideRegion if the stated risk is not proved from there."""
        return RiskEpisode(self, self.with_parameters(self.read(state, rows=False), parameters), record or self.record)

    def start_many(self, states: Any) -> RiskEpisodes:
        """Episodes side by side, from (n, d) states."""
        states = np.atleast_2d(self.read(states))
        episodes = RiskEpisodes(self, len(states), self.record)
        episodes.start(states, np.arange(len(states)))
        return episodes

    def __repr__(self) -> str:
        return f"<Shield for {self.formulation.name!r}: risk={self.risk:.3g}>"
