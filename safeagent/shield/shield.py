"""The shield: what a certificate allows in each state."""

from __future__ import annotations

from dataclasses import asdict, replace
from fractions import Fraction
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, cast

import numpy as np

from safeagent.certificate import CellProof, Certificate, Descent, Ranks
from safeagent.certificate.plans import Plans
from safeagent.certificate.tube import Horizon
from safeagent.check.checker import require_checked
from safeagent.check.rules.recovery import proof_of_region
from safeagent.check.steps.enclosure import Enclosure, down, up
from safeagent.floating import ieee
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield import memory as m
from safeagent.shield.compiled import CompiledRule
from safeagent.shield.episode import Episode
from safeagent.shield.freedom import Freedom, Progress, progress_of
from safeagent.shield.horizon.episode import HorizonEpisode
from safeagent.shield.horizon.planner import Planner
from safeagent.shield.horizon.settings import ONLY_IN_EPISODES, follows_a_policy, longest_plan, step_bound_of
from safeagent.shield.learning import LearningShield
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import OUTSIDE, REASONS, Status
from safeagent.shield.record import OutsideRegion, Record
from safeagent.shield.recovery.clock import height_of
from safeagent.shield.recovery.episode import RecoveryEpisode
from safeagent.shield.recovery.kernel import Recoverer
from safeagent.shield.recovery.log import EpisodeLog, PlanLog
from safeagent.shield.recovery.queries import first_masks, recoverable
from safeagent.shield.recovery.recovery import Settings
from safeagent.shield.recovery.settings import horizon_of
from safeagent.shield.requirements import (
    deadline_of,
    require_deadline,
    require_handover,
    require_monitor,
    require_runnable,
)
from safeagent.shield.risk.shield import RiskShield
from safeagent.shield.rule import Rule

Array = np.ndarray


class Shield(CompiledRule):
    """Allows only actions that the certificate proves to keep the guarantee. It never changes, and it pickles.

    By default an action must descend. These grant freedom, alone or together, and `step_bound` tells what is left:

        free_steps   any action that keeps, for this many actions
        budget       an action whose worst charge, max(0, δ - drop), fits what is left of this
        probability  descent is forced with this chance, and otherwise any action that keeps: see `chance_late`
        deadline     an action after which the goal can still be reached by this action. It caps the other three

    With `recovery=N` it also allows whatever leaves the state recoverable: where a plan of at most N samples is
    verified, at run time, to lead safely back to the certified region. A proof by tubes, or a hidden state, implies it.

    Outside the certified region the shield raises OutsideRegion, unless `fallback` names an action to use there.
    When the monitor sees a transition that contradicts the certificate, the episode raises Violation, or turns to the
    fallback for good. With on_violation="continue" it warns, and goes on by the tables, which then promise nothing.
    With `candidates` for a Lyapunov function it goes on under LL: see `LearningShield`.

    `tolerance` is how far the monitor lets the plant be from the proved system, relative to 1 + |x|; by default
    [simulation] tolerance, or 1e-9 for a map and 1e-6 for a flow. The certificate is checked first, once. One that is
    not valid raises InvalidCertificate, and so does one about another model than `formulation`, if that is given.
    """

    recovery: int | None = None
    plain: Shield | None = None  # Under recovery: the certificate's own shield, if it has cells to look up.
    log: PlanLog | None = None  # Within `log_plans`.
    _progress: Progress | None = None

    def __new__(cls, *arguments: Any, candidates: Any = None, **settings: Any) -> Any:
        proved = arguments[0] if arguments else settings.get("certificate")
        if isinstance(proved, Certificate) and proved.risk is not None:
            return RiskShield(*arguments, candidates=candidates, **settings)
        if candidates is None:
            return super().__new__(cls)
        return LearningShield(cls(*arguments, **settings), candidates)

    @ieee()
    def __init__(
        self,
        certificate: Certificate,
        *,
        recovery: int | None = None,
        free_steps: int = 0,
        budget: float | None = None,
        deadline: int | None = None,
        probability: float | None = None,
        fallback: int | str | None = None,
        on_violation: Literal["stop", "continue"] = "stop",
        tolerance: float | None = None,
        formulation: Formulation | None = None,
        candidates: Any = None,
    ) -> None:
        require_runnable(certificate, formulation)
        require_monitor(on_violation, tolerance)
        self.certificate, freedom = certificate, Freedom(free_steps, budget, deadline, probability)
        freedom = replace(freedom, deadline=deadline_of(certificate, deadline))
        if self.has_horizon:
            self.recovery = longest_plan(certificate, freedom, recovery)
        else:
            self.recovery = horizon_of(certificate, recovery)
        self._prepare(certificate.formulation, freedom, fallback, on_violation, tolerance)
        require_checked(certificate)
        if self.recovery is None:
            self._require_progress()
        else:
            self._prepare_recovery(certificate, self.recovery)

    def _prepare_recovery(self, certificate: Certificate, most: int) -> None:
        if self.has_horizon:
            if self.on_violation == "continue":
                raise ModelError('after a violation no plan holds, so this shield cannot "continue". Give a fallback.')
            return
        core, proof = self.formulation.core, proof_of_region(certificate.tasks[0])
        self.states = tuple(x.name for x in core.states if x.name in self.states and not x.hidden)
        if any(x.hidden for x in core.states) and self.fallback is not None:
            raise ModelError("under a fallback nothing bounds a state that is not measured. Leave the fallback out.")
        if isinstance(proof, Plans) and (own := progress_of(core, proof)):
            self._progress = own._replace(highest=max(proof.highest, Fraction(most // core.samples)))
        if not isinstance(proof, Descent | Ranks) or any(x.hidden for x in core.states):
            require_deadline(self.freedom.deadline, self._progress)
            return
        plain = self.plain = Shield.__new__(Shield)
        plain.certificate = replace(certificate, tasks=(proof, *certificate.tasks[1:]))
        plain._prepare(self.formulation, self.freedom, None, "stop", self.tolerance)
        plain._require_progress()
        progress = self._progress = plain._progress
        if progress is not None and progress.highest is not None:  # A plan's value may be this much above it.
            highest = progress.floor + Fraction(height_of(progress)) + most // core.samples * progress.delta
            self._progress = progress._replace(highest=highest)
        if self._progress is not None and core.setpoints:
            self._progress = self._progress._replace(top=self._highest_first_plan(self._progress))

    def _highest_first_plan(self, progress: Progress) -> Fraction | None:
        """With a setpoint, a start that is not surely certified takes any plan that meets the deadline."""
        deadline = self.freedom.deadline
        in_time = None if deadline is None else progress.floor + int(deadline) * progress.delta
        return min((limit for limit in (progress.highest, in_time) if limit is not None), default=None)

    def _require_progress(self) -> None:
        self._progress = progress_of(self.formulation.core, self.rule.proofs[0])
        require_handover(self.rule, self.describe)
        require_deadline(self.freedom.deadline, self._progress)

    @classmethod
    def unrestricted(cls, formulation: Formulation) -> Shield:
        """No shield, behind the same interface: every offered action is allowed, and nothing is promised."""
        shield: Shield = cls.__new__(cls)
        shield.certificate = None
        shield._prepare(formulation, Freedom(), None, "continue", 0.0)
        return shield

    def with_certificate(self, certificate: Certificate) -> Shield:
        """A shield with these settings over another certificate."""
        return Shield(certificate, **self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """As plain numbers and text, so that `Shield(certificate, **settings)` is this shield again."""
        numbers = asdict(self.freedom) | {"tolerance": self.tolerance}
        plain = {
            name: x if x is None else int(x) if isinstance(x, Integral) else float(x) for name, x in numbers.items()
        }
        ends = self.certificate is not None and isinstance(self.certificate.tasks[0], Horizon)
        plain |= {} if self.recovery is None or ends else {"recovery": self.recovery}
        return plain | {"fallback": self.fallback, "on_violation": self.on_violation}

    def _prepare(
        self,
        formulation: Formulation,
        freedom: Freedom,
        fallback: int | str | None,
        on_violation: str,
        tolerance: float | None,
    ) -> None:
        self.freedom, self.on_violation, self.tolerance = freedom, on_violation, tolerance
        super().__init__(formulation)
        self.fallback = None if fallback is None else self.index(fallback)
        self.record = Record()  # What its episodes in this process did, unless they were given their own.

    def __getstate__(self) -> dict[str, Any]:
        compiled = [name for name in vars(self) if isinstance(getattr(Shield, name, None), cached_property)]
        return {name: value for name, value in vars(self).items() if name not in compiled} | {
            "record": Record(),
            "log": None,
        }

    def __deepcopy__(self, memo: Any) -> Shield:
        return self

    @property
    def sure(self) -> bool:
        """False if nothing is proved, or if the proof holds only for noise within some deviations."""
        return self.certificate is not None and self.certificate.deviations is None

    @property
    def has_horizon(self) -> bool:
        """Whether each plan follows a policy, for at most `recovery` samples: see `shield.horizon`."""
        return self.certificate is not None and follows_a_policy(self.certificate)

    @property
    def stops_at_goal(self) -> bool:
        """Whether an action ends on entering the goal. Under a table for a task that goes on there, it runs in full."""
        if self.has_horizon:
            return self.formulation.core.promise.ends_at_goal
        return self.rule.stops_at_goal if self.recovery is None else self.plain is None or self.plain.stops_at_goal

    @property
    def step_bound(self) -> int | None:
        """How many actions reach the goal from any start, whatever the agent does. None if no bound is sure.

        Under "returns" it also bounds each later stay outside the goal.
        """
        if self.certificate is not None and self.has_horizon:
            return step_bound_of(self.certificate, self.freedom.deadline)
        return self.bound_from(self._progress.top) if self._progress else None

    def bound_from(self, value: Fraction | None) -> int | None:
        """As `step_bound`, from the certified states with L <= `value`."""
        if self._progress is None or not self.sure:
            return None
        known = [limit for limit in (value, self._progress.highest) if limit is not None]
        return self.freedom.bound(self._progress, min(known, default=None))

    def chance_late(self, steps: int) -> float:
        """A bound on the chance that the goal is not reached from a start within `steps` actions."""
        return self.freedom.tail(self._progress, steps) if self._progress and self.sure else 1.0

    @property
    def _allowance(self) -> Fraction:
        """The monitor's tolerance."""
        core = self.formulation.core
        usual = m.usual_tolerance(core)
        return Fraction(float(usual if self.tolerance is None else self.tolerance))

    @property
    def recovery_settings(self) -> Settings:
        assert self.certificate is not None and self.recovery is not None
        if self.has_horizon:
            raise ModelError(ONLY_IN_EPISODES)
        given = (self.certificate, self.recovery, self.freedom, self.fallback, self.on_violation == "continue")
        return Settings(*given, self._allowance, self.plain, Shield.unrestricted(self.formulation))

    @cached_property
    def recoverer(self) -> Recoverer:
        """Everything that an episode with recovery needs, compiled."""
        return Recoverer(self.recovery_settings)

    @cached_property
    @ieee()
    def horizon(self) -> Planner:
        """The same, if it `has_horizon`."""
        assert self.certificate is not None and self.recovery is not None
        return Planner(self.certificate, self.recovery, self.step_bound, self._allowance)

    @property
    def episode_with_plans(self) -> type[HorizonEpisode | RecoveryEpisode]:
        return HorizonEpisode if self.has_horizon else RecoveryEpisode

    @cached_property
    @ieee()
    def rule(self) -> Rule:
        core, tolerance = self.formulation.core, self._allowance
        if self.recovery is not None:
            raise ModelError(
                "a shield with recovery, which a proof by tubes always has, runs through `start` or a Gymnasium "
                "wrapper. It has no tables for C, or for the built-in learners and search. For those, leave recovery "
                "out, with a proof by a Lyapunov function or a table."
            )
        proofs = cast(tuple[CellProof, ...], self.certificate.tasks if self.certificate else ())
        return Rule(core, proofs, self.freedom, self.fallback, self.on_violation == "continue", self.sure, tolerance)

    def allowed(self, state: Any, step: int = 0, spent: float = 0.0, parameters: Any = None) -> Array:
        """Booleans by action, after `step` actions that used `spent` of the budget. (n, d) states give (n, actions).

        Under `probability` these are the actions of a forced descent. Raises OutsideRegion, unless there is a fallback.
        """
        if self.recovery is not None:
            return first_masks(self, *self._rows(state, parameters), step, spent)
        double, of_singles, tables, known = self._one_mask
        if type(state) is Array and state.ndim == 1 and parameters is None:
            look = double if state.dtype is FLOAT64 else of_singles if state.dtype is FLOAT32 else None
            if look and (bits := look(tables, state, step, spent)):
                return known[bits].copy()
        state, single = self._rows(state, parameters)
        if bits := self._mask_bits(state, single, step, spent):
            return known[bits].copy()
        if not (step >= 0 and spent >= 0):
            raise ModelError(f"step={step} and spent={spent} cannot be negative.")
        masks, outside = self._masks(state, single, float(step), float(spent))
        if outside >= 0:
            self.require_fallback(np.atleast_2d(state)[outside // 8], outside % 8)
            masks[..., self.fallback] |= ~masks.any(axis=-1)
        return masks

    def certified(self, state: Any, parameters: Any = None) -> Any:
        """Whether the shield allows some action in a state, or in each of (n, d) states, with no fallback.

        Under recovery: whether the state is recoverable.
        """
        if self.recovery is not None:
            return recoverable(self, *self._rows(state, parameters))
        state, single = self._rows(state, parameters)
        return np.True_ if self._mask_bits(state, single, 0, 0) else self._masks(state, single, 0, 0)[0].any(axis=-1)

    @cached_property
    @ieee()
    def _guess_test(self) -> Enclosure | None:
        """What the certified region asks of a setpoint, as far as a sensor can cast doubt on it."""
        core = self.formulation.core
        if self.certificate is None or self.recovery is not None:  # Recovery verifies each setpoint by a plan.
            return None
        chosen = {g.var(name) for setpoint in core.setpoints for name in setpoint.states}
        asked = g.conjuncts(g.all_of(core.tasks[0].safe, self.rule.certified(0)))
        parts = [part for part in asked if self.rule.is_sensed(part) and not chosen.isdisjoint(g.variables(part))]
        return Enclosure(core.seen([g.all_of(*parts)]), core.symbols) if parts else None

    def _in_doubt(self, rows: Array) -> Array:
        """The user vouches for a start, but nobody does for a guess. So it must suit every state that fits the row."""
        if self._guess_test is None:
            return super()._in_doubt(rows)
        errors = up(np.array([float(x.sensor) for x in self.formulation.core.states]))
        return ~self._guess_test.on(down(rows - errors), up(rows + errors))[0].sure

    def _rows(self, state: Any, parameters: Any) -> tuple[Array, bool]:
        """The state with the parameters, and whether it came as float32."""
        state = self.read(state, singles=True)
        plain = parameters is None and not self.parameters
        return state if plain else self.with_parameters(state, parameters), state.itemsize == 4

    def require_fallback(self, state: Any, status: int) -> None:
        """Where the guarantee does not apply, raise OutsideRegion, unless the user declared what to do."""
        if self.fallback is not None:
            return
        if status < OUTSIDE:
            raise OutsideRegion("the monitor saw a violation in this episode, so the guarantee no longer applies.")
        reason = REASONS[Status(status).name]
        if status == Status.NOT_FINITE and self.parameters and np.isfinite(state[: len(self.states)]).all():
            reason = "a parameter is not finite, or a setpoint's guess is not certified for all that the sensors allow"
        if self.recovery is not None and status == Status.UNCERTIFIED:
            aim = "keeps the promise" if self.has_horizon else "leads safely to the certified region"
            reason = f"no plan of at most {self.recovery} samples is found that {aim}"
        raise OutsideRegion(
            f"at {self.describe(state)} {reason}, so the guarantee does not apply. "
            f"Start from a certified state, or declare an action for this case with Shield(..., fallback=...)."
        )

    def require_in_time(self, memory: Array) -> None:
        """Raise OutsideRegion if the first state of an episode is too far from the goal for the deadline."""
        if memory[m.TOO_FAR] > 0 and self._progress is not None:
            raise OutsideRegion(
                f"from {self.describe(memory[self.rule.layout.state])} the goal is promised only within "
                f"{self._progress.steps_from(Fraction(memory[m.LOWEST]))} actions, and the deadline is "
                f"{self.freedom.deadline}. Begin at one of the task's starts, or raise the deadline."
            )

    def start(
        self, state: Any, rng: Any = None, record: Record | None = None, single: bool = False, parameters: Any = None
    ) -> Any:
        """An episode from `state`. `rng`, a seed or a Generator, is read only under `probability`.

        `parameters` gives each [parameter] and [setpoint] by name. They hold for the whole episode.
        The first call compiles all that an episode can need, so that nothing is compiled in its loop.
        `single` says that the states will have passed through float32, as does any state of that type.
        """
        state = self.read(state, rows=False, singles=True)
        row = state if parameters is None and not self.parameters else self.with_parameters(state, parameters)
        record, single = record or self.record, single or state.itemsize == 4
        if self.recovery is None:
            return Episode(self, row, rng, record, single)
        episode = self.episode_with_plans(self, row, rng, record, single)
        episode.require_start()
        if self.log is not None and isinstance(episode, RecoveryEpisode):
            episode.log_to(EpisodeLog(self.log))
        return episode

    def __repr__(self) -> str:
        return f"<Shield for {self.formulation.name!r}: {self.freedom}, step_bound={self.step_bound}>"
