"""Replay of a run with recovery. Its log is lines of JSON: a Header, and then a Decision for each action that began.

The replay follows the induction in recovery.py. Each decision must be one of these:

    the first of a new plan    which is verified again, from a box that is worked out again from the measurement;
    the next of the kept plan  with the setpoints that it was verified for. A table of plans refills it;
    the certificate's          a named action, once no plan is left or the measurement is surely certified.

Unless the certificate's table decided, the next measurement must lie in the tube of that action. Which actions that
table allows, and the step bounds, are not replayed. A log says what was measured, and cannot show that it was.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from safeagent import budget
from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.certificate.plans import Plans
from safeagent.check.jobs import require
from safeagent.check.realtime.sensing import SINGLE
from safeagent.check.rules.measurement import Sensing
from safeagent.check.rules.recovery import (
    LONGEST,
    Verifier,
    certified_set,
    kept_set,
    lasting_action,
    proof_of_region,
)
from safeagent.check.tube.loop import Unsupported
from safeagent.floating import ieee
from safeagent.model.errors import ModelError

Array = np.ndarray
FORMAT = 1


class UnreadableLog(ModelError):
    """The file is no log of plans that this version can read."""


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


Line = TypeVar("Line", bound=_Line)


class Header(_Line):
    format: int
    model: str  # Its name. The plans are verified for whichever certificate is given.
    recovery: Annotated[int, Field(ge=1, le=LONGEST)]
    tolerance: Annotated[float, Field(ge=0)]  # The monitor's. No plan rests on it.


class Decision(_Line):
    episode: int
    state: list[float]  # As measured, with the parameters and setpoints.
    single: bool = False  # It has passed through float32.
    action: int | None = None  # What began: this,
    inputs: list[float] | None = None  # or these for one sample, which always begin a new plan.
    plan: list[tuple[int, Annotated[int, Field(ge=1)]]] = []  # The actions of a new one, and how often each is taken.


class Replayed(NamedTuple):
    episodes: int
    decisions: int
    plans: int
    by_certificate: int  # Decisions.


@dataclass
class _Episode:
    estimate: Array
    row: Array
    kept: deque[int] | None = None  # None until a plan has been verified.
    expected: Array | None = None  # After the action under way, if its tube is known.


class _Replay:
    def __init__(self, certificate: Certificate, header: Header) -> None:
        core = self.core = certificate.formulation.core
        proof, self.most = proof_of_region(certificate.tasks[0]), header.recovery
        self.verifier = Verifier(core, certified_set(core, proof), self.most, proof.substeps)
        self.keeper = None
        if len(core.tasks) > 1:
            last = proof_of_region(certificate.tasks[-1])
            self.keeper = Verifier(core, kept_set(core, certificate.tasks), 1, last.substeps, task=1)
        self.sensing, self.lasting = Sensing(core, Fraction(header.tolerance)), lasting_action(certificate)
        self.stored = proof if isinstance(proof, Plans) else None
        self.has_table = not self.stored and (self.lasting is None or proof is not certificate.tasks[0])
        self.parameters = np.array([x.parameter for x in core.states])
        chosen = {name for setpoint in core.setpoints for name in setpoint.states}
        self.fixed = self.parameters & [x.name not in chosen for x in core.states]
        self.episodes = dict[int, _Episode]()
        self.plans = self.by_certificate = 0

    def take(self, decision: Decision) -> None:
        row, rounding = np.array(decision.state, float), SINGLE * decision.single
        require(len(row) == len(self.core.states), "the state does not fit the model")
        require((decision.action is None) != (decision.inputs is None), "either an action or inputs must begin")
        require(decision.action is None or 0 <= decision.action < len(self.core.actions), "there is no such action")
        episode = self.episodes.setdefault(decision.episode, _Episode(self.sensing.first_estimate.copy(), row))
        is_new = decision.inputs is not None or bool(decision.plan)
        unchanged = self.fixed if is_new else self.parameters
        require((row == episode.row)[unchanged].all(), "a parameter has changed, or a setpoint without a new plan")
        if episode.expected is not None:
            require(not self.sensing.strays(row, rounding, episode.expected), "the last action cannot lead here")
            self.sensing.carry(episode.estimate, episode.expected)
        box = self.sensing.box(row, rounding, episode.estimate)
        episode.row, episode.expected = row, None
        (self._new_plan if is_new else self._no_plan)(episode, decision, box)

    def _new_plan(self, episode: _Episode, decision: Decision, box: Array) -> None:
        inputs, held = None if decision.inputs is None else np.array(decision.inputs, float), decision.action is None
        require(inputs is None or len(inputs) == len(self.core.inputs), "the inputs do not fit the model")
        samples = held + self.core.samples * sum(count for _, count in decision.plan)
        require(samples <= self.most, "the plan is too long")
        actions = [action for action, count in decision.plan for _ in range(count)]
        require(held or actions[0] == decision.action, "the action is not the first of its plan")
        if (result := self.verifier.verify(box, actions, inputs)).verified:
            if not self.has_table:  # Where the tube ends the certificate takes over, so the rest is no plan.
                del actions[result.actions - held :]
            episode.expected = self.verifier.sheet.first[0 if held else -1].copy()
        else:
            keeps = not actions and self.keeper is not None and self.keeper.verify(box, (), inputs).verified
            require(keeps, "the plan is not verified")
        episode.kept = deque(actions[not held :])
        self.plans += 1

    def _no_plan(self, episode: _Episode, decision: Decision, box: Array) -> None:
        assert decision.action is not None
        certified = self.verifier.verify(box).verified
        if self.stored and not episode.kept:
            episode.kept = deque(self.stored.plan_from(episode.row).tolist())
        if episode.kept and not (self.has_table and certified and episode.kept[0] != decision.action):
            require(episode.kept.popleft() == decision.action, "the action is not the next of the kept plan")
            if self.has_table and certified:  # The shield may have handed over, and the table have chosen the same.
                episode.kept.clear()
                return
        else:
            require(self.has_table or decision.action == self.lasting, "the action is not the certificate's")
            if episode.kept is None and not certified:
                require(self.sensing.is_start(episode.row, SINGLE * decision.single, False), "there is no plan yet")
            episode.kept = deque()
            self.by_certificate += 1
            if self.has_table:
                return
        self.verifier.verify(box, [decision.action])
        episode.expected = self.verifier.sheet.first[-1].copy()


def _read(kind: type[Line], text: str, number: int) -> Line:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"{part}: " for part in fault["loc"][:1])
        raise UnreadableLog(f"line {number} is not from a log of plans: {where:.60}{fault['msg']}.") from None


@ieee()
def replay(certificate: Certificate, lines: Iterable[str]) -> Replayed:
    """For a certificate that has been checked. Raises InvalidCertificate, or UnreadableLog."""
    numbered, count = ((number, text) for number, text in enumerate(lines, 1) if text.strip()), 0
    number, text = next(numbered, (1, ""))
    if (header := _read(Header, text, number)).format != FORMAT:
        raise UnreadableLog(
            f"this log has format {header.format}, and this version of safeagent reads format {FORMAT}."
        )
    require(certificate.tasks and header.model == certificate.formulation.name, "the log is about another model")
    try:
        state = _Replay(certificate, header)
    except Unsupported as error:
        raise InvalidCertificate(f"this certificate has no plans. {error}") from None
    for number, text in numbered:
        budget.consult()
        decision, count = _read(Decision, text, number), count + 1
        try:
            state.take(decision)
        except (InvalidCertificate, ValueError) as error:
            raise InvalidCertificate(f"at line {number} of the log, {error}") from None
    return Replayed(len(state.episodes), count, state.plans, state.by_certificate)
