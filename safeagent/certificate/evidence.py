"""A formulation, with the evidence for all that it states."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from pydantic import Field

from safeagent.certificate import file
from safeagent.certificate.descent import Descent
from safeagent.certificate.fields import Embedded, Exact, InvalidCertificate
from safeagent.certificate.plans import Plans
from safeagent.certificate.pointwise import Proof
from safeagent.certificate.ranks import Ranks
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear, RiskProof, RiskTable
from safeagent.certificate.tube import Horizon, LedToTable, Returning
from safeagent.model.formulation import Formulation
from safeagent.model.storage import write_atomically

# Every kind of TaskProof.
AnyProof = Annotated[
    Descent | Ranks | Horizon | Returning | RiskTable | NearlyLinear | ExpectedDescent | LedToTable | Plans,
    Field(discriminator="method"),
]


@dataclass(frozen=True, eq=False)
class Certificate:
    """A formulation and the proof of its claims and its task. `safeagent.check_certificate` confirms one."""

    formulation: Embedded
    claims: tuple[Proof, ...] = ()
    # One for each task of the core model. A table covers both tasks of "reaches_and_remains": rank 0 is held.
    tasks: tuple[AnyProof, ...] = ()
    # With Gaussian noise the tasks are proved for draws within this many deviations, so they hold only by chance.
    deviations: Exact | None = None
    # Beside a table: the proof of the formulation's own Lyapunov function. That one then answers for require = "all",
    # and the table counts the best actions.
    own: tuple[Descent, ...] = ()

    @property
    def delta(self) -> Fraction | None:
        """The least drop in L over a descending action. None without a goal."""
        return self.tasks[0].delta if self.tasks else None

    @property
    def level(self) -> Fraction | None:
        return self.tasks[0].level if self.tasks else None

    @property
    def step_bound(self) -> int | None:
        """How many descending actions reach the goal from any start. None if there is no sure, finite bound."""
        return self.tasks[0].steps_from(self.tasks[0].top) if self.tasks and self.deviations is None else None

    @property
    def risk(self) -> float | None:
        """If the task has a risk: a bound on the chance that the promise fails, under the proof's own policy."""
        return next((proof.risk for proof in self.tasks if isinstance(proof, RiskProof)), None)

    @property
    def expected_steps(self) -> float | None:
        """With a risk: any known bound on the expected number of actions until the promise is kept or fails."""
        return next((proof.expected_steps for proof in self.tasks if isinstance(proof, RiskProof)), None)

    def require_about(self, formulation: Formulation) -> None:
        """Raise InvalidCertificate unless this proves `formulation`, as loaded with its overrides."""
        if not self.formulation.answers(formulation):
            raise InvalidCertificate(
                f"this certificate was proved for another formulation than {formulation.name!r}: "
                f"{self.formulation.difference(formulation)}. Prove the present one again."
            )

    def digest(self) -> str:
        """A hash of all that it holds now. Unlike `to_bytes`, it compresses nothing."""
        return file.digest(self)

    def to_bytes(self) -> bytes:
        return file.dumps(self)

    def save(self, path: str | Path) -> None:
        """Write one JSON file. The same certificate always gives the same bytes."""
        write_atomically(path, self.to_bytes())

    @staticmethod
    def from_bytes(data: str | bytes) -> Certificate:
        return file.loads(data, Certificate)

    @staticmethod
    def load(path: str | Path) -> Certificate:
        """Read a certificate. This runs no code from the file, and detects damage, but does not check the proof."""
        return file.load(path, Certificate)
