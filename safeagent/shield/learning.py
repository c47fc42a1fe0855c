"""A shield and LL joined: the proof steers while the plant agrees with it, and LL-E once it does not."""

from __future__ import annotations

import copy
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.certificate import Certificate
from safeagent.ll.base import RULED_OUT, Functions
from safeagent.ll.learner import LLE, DoesNotApply
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled
from safeagent.shield.episode import Episode
from safeagent.shield.memory import Status
from safeagent.shield.record import OutsideRegion, Record, Violation

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield


class LearningShield:
    """`shield`, until its monitor first sees a violation. From then on, in every episode, `ll` narrows the choice.

    LL bounds the time lost (Theorem 9.2), and promises nothing about safety. Its candidates are the certificate's own
    function, those in [learning.ll], and `candidates`; an LLE, such as a saved one, may be given in their place.
    If the task has no goal or the plant has noise, `ll` is None, and a violation raises or turns to the fallback.
    Unlike a Shield this changes as it learns, so give each plant its own.
    """

    def __init__(self, shield: Shield, candidates: Functions | LLE = (), **settings: Any) -> None:
        self.formulation, self.record = shield.formulation, shield.record
        self.actions, self.states, self.certificate = shield.actions, shield.states, shield.certificate
        self.covered = shield.certificate is not None  # The plant has not contradicted the proof.
        self.shield = self._given = shield
        self.ll = None
        if shield.has_horizon:
            raise ModelError("LL has no clock, so it does not join the shield of these tubes. Drop `candidates`.")
        if self.formulation.parameters:
            raise ModelError("LL learns what descends on one plant, so it takes no task with parameters or setpoints.")
        try:
            own = LLE.of(self.formulation, () if isinstance(candidates, LLE) else candidates, **settings)
        except DoesNotApply:
            if not self.covered:
                raise
            return
        self.ll = candidates if isinstance(candidates, LLE) else own
        if (self.ll.states, self.ll.actions) != (self.states, self.actions):
            raise ModelError("this LL has other states or actions than the shield's formulation.")
        self._follow(shield)
        core = self.formulation.core
        self._open, self._goal = (
            shield.unrestricted(self.formulation),
            Compiled([core.tasks[0].goal or g.FALSE], core.symbols),
        )

    def _follow(self, shield: Shield) -> None:
        self.shield, self._given, self.certificate = copy.copy(shield), shield, shield.certificate
        if self.ll is not None:  # One that raises, so that neither fallback nor stale table acts for LL.
            self.shield.fallback, self.shield.on_violation = None, "stop"

    def with_certificate(self, certificate: Certificate) -> LearningShield:
        """This same shield, with all that it has learned, from now on over another certificate for its plant."""
        self._follow(self._given.with_certificate(certificate))
        return self

    @property
    def recovery(self) -> int | None:
        return self.shield.recovery

    @property
    def stops_at_goal(self) -> bool:
        return self.shield.stops_at_goal

    def read(self, state: Any, rows: bool = True, singles: bool = False) -> np.ndarray:
        return self.shield.read(state, rows, singles)

    @property
    def step_bound(self) -> int | None:
        """The shield's, while the proof covers the plant. After that see `ll.bound()`."""
        return self.shield.step_bound if self.covered else None

    def allowed(self, state: Any, step: int = 0, spent: float = 0.0) -> np.ndarray:
        """Booleans by action. Under LL these are the choices at the start of a trial."""
        if self.covered or self.ll is None:
            return self._given.allowed(state, step, spent)
        ll, states = self.ll, self.shield.read(state)
        masks = [
            np.any([np.zeros(len(self.actions), bool), *ll.okay(x).values()], axis=0) for x in np.atleast_2d(states)
        ]
        return self._open.allowed(states) & np.reshape(masks, (*states.shape[:-1], -1))

    def start(
        self, state: Any, rng: Any = None, record: Record | None = None, single: bool = False, parameters: Any = None
    ) -> Any:
        state = self.shield.with_parameters(self.read(state, False, True), parameters)
        # A start outside the certified region is no violation, so the shield's own answer to that stands.
        with suppress(OutsideRegion):
            if self.ll is not None:
                return LearningEpisode(self, self.ll, state, rng, record or self.record, single)
        return self._given.start(state, rng, record, single)


class LearningEpisode:
    """An Episode that outlives a violation. LL raises NoLyapunovFunction if it rules out every candidate."""

    def __init__(self, owner: LearningShield, ll: LLE, state: Any, rng: Any, record: Record, single: bool) -> None:
        self.shield, self.ll, self.record = owner, ll, record
        self._proved = owner.covered
        self._inner: Episode = (owner.shield if owner.covered else owner._open).start(state, rng, record, single)
        self.violated = self.intervened = self._arrived = False
        self.step, self._elapsed = 0, 0  # The actions begun, and the samples of the latest that have passed.
        self._origin, self._action = self._inner.state, -1
        ll.start()

    @property
    def state(self) -> np.ndarray:
        return self._inner.state

    @property
    def action(self) -> int | None:
        return self._inner.action

    @property
    def inputs(self) -> np.ndarray:
        return self._inner.inputs

    @property
    def step_bound(self) -> int | None:
        return self._inner.step_bound if self._proved else None

    @property
    def status(self) -> Status:
        """Under LL no state is certified."""
        status = Status.GOAL if self._arrived else self._inner.status
        return Status.UNCERTIFIED if status == Status.CERTIFIED and not self._proved else status

    @property
    def done(self) -> bool:
        return self.status == Status.GOAL

    def allowed(self) -> np.ndarray:
        offered = self._inner.allowed()
        return offered if self._proved or self._elapsed or self.done else self.ll.allowed(self.state, offered)

    def filter(self, proposal: Any) -> Any:
        """The action to execute: the proposal if it is allowed, and else one that is."""
        chosen = proposal
        if np.ndim(proposal) and not self._proved:
            raise ModelError("LL chooses among the formulation's actions. Propose one of those, and not inputs.")
        if not self._proved and not self._elapsed and not (mask := self.allowed())[self._inner.shield.index(proposal)]:
            chosen = int(mask.argmax())
            self.record.add(("intervention", RULED_OUT, self.step, self.state.tolist(), proposal, chosen))
        action = self._inner.filter(chosen)
        self.intervened = self._inner.intervened or chosen is not proposal
        if not self._elapsed:
            self._origin, self._action, self.step = self.state, -1 if np.ndim(action) else action, self.step + 1
        return action

    def observe(self, state: Any, samples: int | None = None) -> None:
        whole = self.shield.formulation.core.samples
        try:
            self._inner.observe(state, samples)
            self._elapsed = self._elapsed + (samples or 1) if self._inner.status == Status.RUNNING else 0
        except Violation as violation:
            self._hand_over(violation)
            if self._action >= 0 and samples is not None and self._elapsed + samples < whole:
                self._origin, self._action = self.state, -1  # The action was cut short, so it shows nothing.
            self._elapsed = 0
        if not self._proved and not self.done:
            self._arrived = bool(self.shield._goal(self.state)[0])
            if self._action >= 0 and not self._elapsed:
                self.ll.observe(self._origin, self._action, self.state, self._arrived)

    def _hand_over(self, violation: Violation) -> None:
        self.violated, self._proved, self.shield.covered = True, False, False
        self._inner = self.shield._open.start(violation.next_state, record=self.record)
        self.record.episodes -= 1  # It is the same episode.
        self.ll.start()
        warnings.warn(
            f"{violation.reason}, so the proof of {self.shield.formulation.name!r} no longer covers this plant. "
            f"Going on under LL, which bounds the time lost and promises nothing about safety.",
            RuntimeWarning,
            stacklevel=3,
        )
