"""The three answers, each with its own evidence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar, Literal

import numpy as np

from safeagent.certificate import Certificate
from safeagent.model.formulation import Formulation
from safeagent.notebook import Displayed
from safeagent.prove import wording

# What a counterexample breaks: a claim, a condition on a start or on L, what the actions must do from there, or the
# promise itself, on a whole run from a start, or with more than the stated risk.
Fault = Literal["claim", "start", "function", "actions", "run", "risk"]
INTERRUPT = "interrupt"


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes in the named variables, as (boxes, variables) corners."""

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    share: float | None = None  # Of an undecided region: an estimate of its share of the volume of the ranges.

    def __len__(self) -> int:
        return len(self.low)

    def hull(self) -> dict[str, tuple[float, float]]:
        ends = zip(self.names, self.low.min(0, initial=np.inf), self.high.max(0, initial=-np.inf), strict=True)
        return {name: (float(low), float(high)) for name, low, high in ends}


@dataclass(frozen=True, eq=False, repr=False)
class Share:
    """A proof for some of the starts. Its certificate is about the formulation with `start` narrowed to `proved`."""

    certificate: Certificate
    at_least: float
    """A proved share of the volume of the starts, over the coordinates that vary among them."""
    proved: Boxes
    """The starts that are proved, as boxes with the corners `low` and `high`."""
    rest: Boxes
    """These hold the other starts, but for some that have no volume. Nothing is promised of those."""
    checked: bool = True  # False only if the caller asked for no check.

    def __repr__(self) -> str:
        return f"<Share: at least {wording.percentage(self.at_least)} of the starts>"

    def explanation(self) -> list[str]:
        boxes = "one box" if len(self.proved) == 1 else f"{len(self.proved):,} boxes"
        lines = [f"Proved for at least {wording.percentage(self.at_least)} of the starts, by volume, in {boxes}."]
        lines += [f"The other starts lie within {wording.box(self.rest.hull())}."] if self.rest else []
        proof = Proved(formulation=self.certificate.formulation, certificate=self.certificate, checked=self.checked)
        return [*lines, "With `start` narrowed to that share:", *(f"  {line}" for line in proof.explanation())]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Verdict(Displayed):
    """Only a proof is true, so `assert verify(f)` fails on Unknown too."""

    status: ClassVar[str]
    """One of "proved", "refuted" and "unknown"."""
    formulation: Formulation
    """What it is about, with any function and laws that were found."""
    seconds: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)
    """By action, an estimate of the share of the region where it descends, or keeps. Only decided samples count."""
    failures: dict[str, dict[str, float]] = field(default_factory=dict)
    """By action, a sampled state from which it does not."""
    largest_level: float | None = None
    """The highest level that might hold. It is an estimate, unless `sa.largest_level` proved it."""
    level_is_proved: bool = False
    candidates: dict[str, Verdict] = field(default_factory=dict)
    """A verdict for each of the task's `candidates`."""
    share_sought: bool = False
    share: Share | None = None
    """The largest share of the starts that was proved, if one was asked for."""

    def __bool__(self) -> bool:
        return isinstance(self, Proved)

    def __str__(self) -> str:
        return "\n".join([f"{self.status}: {self.formulation.name}", *(f"  {line}" for line in self.explanation())])

    __repr__ = __str__

    def explanation(self) -> list[str]:
        """The verdict in plain sentences."""
        lines = [f"candidate {name}: {verdict.status}" for name, verdict in self.candidates.items()]
        lines += wording.survey(self.formulation.core, self.shares, self.failures)
        if self.largest_level is not None and self.level_is_proved:
            lines.append(f"The highest level that was proved is {self.largest_level:.7g}.")
        elif self.largest_level is not None:
            lines.append(f"Estimate: no level above {self.largest_level:.6g} can be certified.")
        if self.share_sought and not self:
            lines += self.share.explanation() if self.share else ["No share of the starts was proved either."]
        return lines


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Proved(Verdict):
    """The claims and the task hold. `certificate` is the evidence, and is what a Shield is made from."""

    status: ClassVar[str] = "proved"
    certificate: Certificate
    checked: bool = True
    """False only if the caller asked for no check."""

    @property
    def delta(self) -> float | None:
        """With a goal: the least drop in L that was proved for one action."""
        return None if self.certificate.delta is None else float(self.certificate.delta)

    @property
    def step_bound(self) -> int | None:
        """With a goal that is sure: how many actions reach it from any start."""
        return self.certificate.step_bound

    @property
    def risk(self) -> float | None:
        """If the task states a risk: the least one that was proved. It is 0 for a proof that needs no risk."""
        return None if self.formulation.core.risk is None else self.certificate.risk or 0.0

    @property
    def expected_steps(self) -> float | None:
        """With a risk: a proved bound on the expected number of actions until the goal, a failure or the time limit."""
        return self.certificate.expected_steps

    @property
    def assumptions(self) -> list[str]:
        """What must be true of the real system for the proof to apply, in sentences."""
        return wording.assumptions(self.certificate.formulation.core)

    def explanation(self) -> list[str]:
        assumed = [f"Assumes: {line}" for line in self.assumptions]
        unchecked = ["Not checked: this rests on the prover's word until `safeagent check` confirms it."]
        return [*wording.promises(self.certificate), *super().explanation(), *assumed, *unchecked * (not self.checked)]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Refuted(Verdict):
    """The violation at `counterexample` was confirmed by the checker's arithmetic."""

    status: ClassVar[str] = "refuted"
    counterexample: dict[str, Fraction]
    """Every state, and the uncertain values that matter."""
    reason: str
    """What goes wrong there, in words."""
    fault: Fault = "actions"
    """The same for a program to read: "claim", "start", "function", "actions", "run" or "risk"."""
    action: str | None = None
    """One that fails there."""
    disturbances: dict[str, dict[str, Fraction]] = field(default_factory=dict)
    """By action, the uncertain values that defeat it."""
    run: Sequence[dict[str, Fraction]] = ()
    """For the fault "run": the disturbances in each sample until the failure."""

    @property
    def state(self) -> tuple[Fraction, ...]:
        """The states, and after them any parameters, setpoints and the time."""
        return tuple(self.counterexample[name] for name in self.formulation.core.names)

    @property
    def trajectory(self) -> object:
        """A simulation of the failing action from the counterexample. None if there is no such action."""
        from safeagent.numeric.trajectory import simulate

        if self.action is None or not self.formulation.core.dynamics:
            return None
        core, values = self.formulation.core, self.counterexample | self.disturbances.get(self.action, {})
        stated = {w.name for w in (*core.uncertain, *core.noises)}
        start = {name: float(values[name]) for name in core.names}
        uncertain: dict[str, Any] = {name: float(value) for name, value in values.items() if name in stated}
        if self.run:
            uncertain |= {name: [float(row[name]) for row in self.run] for name in self.run[0] if name in stated}
        actions = max(1, math.ceil(len(self.run) / core.samples))
        return simulate(self.formulation, self.action, start, repeat=actions, uncertain=uncertain)

    def explanation(self) -> list[str]:
        return [f"At {wording.point(self.counterexample)}", self.reason, *super().explanation()]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Unknown(Verdict):
    """Nothing was decided. `reason` says why, `undecided` where, and `advice` what to try."""

    status: ClassVar[str] = "unknown"
    reason: str
    advice: str
    undecided: Boxes | None = None
    stopped: str | None = None
    """If it was cut short, by what: "time", "memory", "work" or "interrupt"."""

    @property
    def interrupted(self) -> bool:
        return self.stopped == INTERRUPT

    def explanation(self) -> list[str]:
        where = [f"Undecided within {wording.box(self.undecided.hull())}."] if self.undecided else []
        if self.undecided and self.undecided.share is not None:
            where.append(f"Estimate: {100 * self.undecided.share:.3g} % of the volume of the ranges is undecided.")
        return [self.reason, *where, self.advice, *super().explanation()]
