"""Replay of a run with recovery. Its log is lines of JSON: a Header, and then a Decision for each action that began.

The replay follows the induction in recovery.py. Each decision must be one of these:

    the first of a new plan    which is verified again, from a box that is worked out again from the measurement;
    the next of the kept plan  with the setpoints that it was verified for. A table of plans refills it;
    the certificate's          once the state is certified, an action that keeps in the cell of the measurement.

The next measurement must lie in the tube of what began, but for the header's tolerance. The step bounds are not
replayed, nor which task applies where a sensor leaves open whether a goal that is kept was entered. A log says what was
measured, and cannot show that it was.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from safeagent import budget
from safeagent.certificate import CellProof, Certificate, InvalidCertificate
from safeagent.certificate.plans import Plans
from safeagent.check.jobs import require
from safeagent.check.realtime.follow import Ending
from safeagent.check.realtime.sensing import SINGLE, is_well_formed
from safeagent.check.rules.measurement import Sensing
from safeagent.check.rules.recovery import (
    LONGEST,
    Verifier,
    certified_set,
    kept_set,
    lasting_action,
    minds_rounding,
    proof_of_region,
)
from safeagent.check.steps.enclosure import Enclosure
from safeagent.check.tube.loop import Unsupported
from safeagent.floating import ieee
from safeagent.model import graph as g
from safeagent.model.core import Core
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

    @property
    def rounding(self) -> float:
        return SINGLE * self.single


class Replayed(NamedTuple):
    episodes: int
    decisions: int
    plans: int
    by_certificate: int  # Decisions.
    tolerance: float  # The header's.


@dataclass
class _Episode:
    estimate: Array
    row: Array
    expected: Array  # Bounds on the next state.
    kept: deque[int] = field(default_factory=deque)
    doubles_only: bool = False  # The kept plan does not cover a state that has passed through float32.
    certified: bool = False  # The certificate's rule applies to the true state.
    from_start: bool = False  # It began at a start, has taken only the lasting action, and has met no table.


class _Tables:
    """The actions that a certificate's cells allow."""

    def __init__(self, core: Core, proofs: Sequence[CellProof]) -> None:
        self.proofs, exact = proofs, {x.error.symbol: g.ZERO for x in core.states if x.sensor}
        self.offers = Enclosure(g.substitute([action.when for action in core.actions], exact), core.symbols)
        self.goal = Enclosure([core.tasks[0].goal or g.FALSE], core.symbols)

    def take_over(self, row: Array) -> bool:
        """From a tube that leads into the cells, whose action is proved no further."""
        return bool(self.proofs[0].cell_values[self.proofs[0].cell_of(row[None])[0]] >= 0)

    def allow(self, action: int, row: Array, box: Array) -> bool:
        """A second table is for the goal. Where the box leaves open whether the state is in that, either serves."""
        proofs, point = self.proofs, row[None]
        if len(proofs) > 1:
            (goal,) = self.goal.on(*box.T[:, None])
            proofs = proofs[int(goal.sure[0]) : 1 + int(goal.possible[0])]
        cells = [(proof, proof.cell_of(point)[0]) for proof in proofs]
        keeps = any(proof.cells.keeps[cell, action] and proof.cell_values[cell] >= 0 for proof, cell in cells)
        return keeps and bool(self.offers.on(point, point)[action].possible[0])


class _Replay:
    def __init__(self, certificate: Certificate, header: Header) -> None:
        core = self.core = certificate.formulation.core
        proofs, self.most = list(map(proof_of_region, certificate.tasks)), header.recovery
        self.verifier = Verifier(core, certified_set(core, proofs[0]), self.most, proofs[0].substeps)
        self.keeper = None
        if len(core.tasks) > 1:
            self.keeper = Verifier(core, kept_set(core, certificate.tasks), 1, proofs[-1].substeps, task=1)
        self.sensing, self.lasting = Sensing(core, Fraction(header.tolerance)), lasting_action(certificate)
        self.minds_rounding = minds_rounding(core)
        self.stored = proofs[0] if isinstance(proofs[0], Plans) else None
        tables = [proof for proof in proofs if isinstance(proof, CellProof)]
        self.tables = _Tables(core, tables) if tables and not any(x.hidden for x in core.states) else None
        self.parameters = np.array([x.parameter for x in core.states])
        chosen = {name for setpoint in core.setpoints for name in setpoint.states}
        self.fixed = self.parameters & [x.name not in chosen for x in core.states]
        self.episodes = dict[int, _Episode]()
        self.plans = self.by_certificate = 0

    def take(self, decision: Decision) -> None:
        row, rounding = np.array(decision.state, float), decision.rounding
        fits = len(row) == len(self.core.states) and is_well_formed(self.sensing.sensors, row)
        require(fits, "the state does not fit the model")
        require((decision.action is None) != (decision.inputs is None), "either an action or inputs must begin")
        require(decision.action is None or 0 <= decision.action < len(self.core.actions), "there is no such action")
        is_new = decision.inputs is not None or bool(decision.plan)
        if (episode := self.episodes.get(decision.episode)) is None:
            low, high = self.sensing.box(row, rounding).T
            require((low <= high).all(), "the state or a parameter is out of range")
            episode = self.episodes[decision.episode] = _Episode(self.sensing.first_estimate.copy(), row, np.empty(0))
            surely = bool(self.core.setpoints)  # Nobody vouches for a setpoint that the shield may have guessed.
            episode.certified = episode.from_start = not is_new and self.sensing.is_start(row, rounding, surely)
        unchanged = self.fixed if is_new else self.parameters
        require((row == episode.row)[unchanged].all(), "a parameter has changed, or a setpoint without a new plan")
        require(not self.sensing.strays(row, rounding, episode.expected), "the last action cannot lead here")
        self.sensing.carry(episode.estimate, episode.expected)
        episode.row, box = row, self.sensing.box(row, rounding, episode.estimate)
        (self._new_plan if is_new else self._no_plan)(episode, decision, box)

    def _after(self, verifier: Verifier, held: bool) -> Array:
        """From its last tube. Where the promise goes on in the goal, an action may stop there at any of its samples."""
        first = verifier.sheet.first
        ends = first[:1] if held else first[-1:] if self.keeper is None else first
        return np.column_stack([ends[..., 0].min(axis=0), ends[..., 1].max(axis=0)])

    def _new_plan(self, episode: _Episode, decision: Decision, box: Array) -> None:
        inputs, held = None if decision.inputs is None else np.array(decision.inputs, float), decision.action is None
        require(inputs is None or len(inputs) == len(self.core.inputs), "the inputs do not fit the model")
        samples = held + self.core.samples * sum(count for _, count in decision.plan)
        require(samples <= self.most, "the plan is too long")
        actions = [action for action, count in decision.plan for _ in range(count)]
        require(held or actions[0] == decision.action, "the action is not the first of its plan")
        for verifier in [self.verifier] if actions or self.keeper is None else [self.verifier, self.keeper]:
            if (result := verifier.verify(box, actions, inputs, decision.rounding, whole=True)).verified:
                break
        require(result.verified, "the plan is not verified")
        episode.expected, episode.kept = self._after(verifier, held), deque(actions[not held : result.actions - held])
        episode.certified, episode.from_start = not episode.kept, False
        episode.doubles_only = self.minds_rounding and not decision.single
        self.plans += 1

    def _is_certificates(self, episode: _Episode, action: int, box: Array) -> bool:
        if self.tables is None:
            return action == self.lasting
        return (episode.from_start and action == self.lasting) or self.tables.allow(action, episode.row, box)

    def _no_plan(self, episode: _Episode, decision: Decision, box: Array) -> None:
        """The log does not say when the shield handed over. So an action that suits both readings keeps both open."""
        action = decision.action
        assert action is not None
        if episode.doubles_only and decision.single:
            episode.kept.clear()
        if self.stored and not episode.kept:
            require(self.verifier.verify(box).ending != Ending.EXCLUDED, "the state is unsafe, or out of range")
            episode.kept, episode.doubles_only = deque(self.stored.plan_from(episode.row).tolist()), False
        episode.from_start = episode.from_start and not (self.tables and self.tables.take_over(episode.row))
        certified = episode.certified or any(own.verify(box).verified for own in (self.verifier, self.keeper) if own)
        by_certificate = certified and self._is_certificates(episode, action, box)
        if episode.kept and episode.kept[0] == action:
            episode.kept.popleft()
        else:
            require(by_certificate or not episode.kept, "the action is not the next of the kept plan")
            require(certified, "there is no plan yet")
            require(by_certificate, "the action is not the certificate's")
            episode.kept.clear()
        episode.certified = by_certificate or not episode.kept
        episode.from_start &= action == self.lasting
        self.by_certificate += by_certificate
        self.verifier.verify(box, [action], rounding=decision.rounding)
        episode.expected = self._after(self.verifier, False)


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
    return Replayed(len(state.episodes), count, state.plans, state.by_certificate, header.tolerance)
