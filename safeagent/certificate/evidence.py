"""What a certificate states, and the hints that let the checker confirm it without searching."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from safeagent.certificate.fields import Doubles, Embedded, Exact, Flags, Graph, Integers, InvalidCertificate, Singles
from safeagent.certificate.tree import Tree
from safeagent.model.formulation import Formulation


def single_above(number: Fraction) -> float:
    single = np.float32(float(min(number, Fraction(10**38))))
    return float(
        single if float(single) >= number else np.nextafter(single, np.float32(np.inf)) if number < 10**38 else np.inf
    )


@dataclass(frozen=True)
class Equilibrium:
    """A point at which a gap and its gradient vanish, and a box around it on which its Hessian is definite."""

    point: dict[str, Exact]
    radius: dict[str, Exact]


@dataclass(frozen=True, eq=False)
class Proof:
    """Evidence for one pointwise obligation.

    "boxes"     the obligation holds on each leaf of `tree`, by one affine form for each comparison
    "definite"  with `multipliers`, its gap is a negative semidefinite quadratic form
    "squares"   with `multipliers`, and less some squares, it is a smaller obligation, which `inner` proves
    "z3"        z3 finds no counterexample; the checker asks it again, and says so
    """

    method: Literal["boxes", "definite", "squares", "z3"]
    tree: Tree | None = None
    axes: Doubles | None = None  # The tree divides z = axes @ x.
    rewrites: Graph = ()  # In pairs: an expression, and an identical one to enclose in its place.
    multipliers: tuple[tuple[int, Exact], ...] = ()  # Which given comparison, and its weight.
    equilibrium: Equilibrium | None = None
    ellipsoid: int | None = None  # A given that confines the variables, whose ranges are cut to it first.
    parameters: tuple[str, ...] = ()  # Variables that count as coefficients of the quadratic form.
    squares: Graph = ()  # A, S, B, T with gap = A - S, the ellipsoid's gap = B + T, and sums of squares S and T.
    inner: Proof | None = None

    @property
    def trusts_z3(self) -> bool:
        return self.method == "z3" or (self.inner is not None and self.inner.trusts_z3)


@dataclass(frozen=True, eq=False)
class Cells:
    """What each action does from each leaf of `tree`.

    Look up z = axes @ measured state (the state itself if `axes` is None), with angles wrapped and z clipped to
    the root box. The row found holds for every certified state within sensor error of the measurement: each leaf
    was proved with a margin of `slack`, which also covers the rounding of that product. A row says nothing about
    states outside the certified region, inside the goal or outside the task's `where`, nor about an action where
    its `when` is false.
    """

    tree: Tree
    slack: Doubles
    keeps: Flags  # (cells, actions)
    # With a goal and a formula for L, as (cells, actions): L falls by at least `least` unless the action enters
    # the goal, which is certain where it is +inf, and by at most `most`. They hold where the action keeps.
    least: Singles | None = None
    most: Singles | None = None
    # With a table for L: `rank` (cells) is the number of actions that suffice, or -1 outside the certified region,
    # and `after` (cells, actions) is the highest rank an action that keeps can end in, with 0 for the goal.
    rank: Integers | None = None
    after: Integers | None = None
    axes: Doubles | None = None


@dataclass(frozen=True, eq=False)
class TaskProof:
    """Evidence for one task of the core model. The certified region is: safe, in range, and L <= level."""

    method: Literal["map", "flow", "table"]
    cells: Cells
    level: Exact | None = None  # None: no limit.
    delta: Exact | None = None  # The fields from here to `top` belong to tasks with a goal.
    floor: Exact | None = None  # L > floor on certified states outside the goal.
    top: Exact | None = None  # L <= top on every start outside the goal. None if L is unbounded there.
    lemmas: dict[str, Proof] = field(default_factory=dict)
    ruled: tuple[int, ...] = ()  # Actions that lemmas prove on the whole region. The cells prove the others.
    shards: int = 1  # Into how many pieces a cell is cut, with its margin, along each axis that has one.
    substeps: int = 1  # Validated steps for each sample of a flow.
    parts: tuple[int, ...] = ()  # Into how many pieces the range of each disturbance is cut.
    shear: bool = False  # The flow is followed in the coordinates of check/rules/shear.py.

    def __post_init__(self) -> None:
        if self.delta is not None and self.delta <= 0:
            raise InvalidCertificate("delta is not positive.")

    @cached_property
    def descends(self) -> np.ndarray:
        """(cells, actions): the action enters the goal or lowers L by delta. With no goal: it keeps."""
        cells = self.cells
        if cells.rank is not None and cells.after is not None:
            return cells.keeps & (cells.after < np.maximum(cells.rank, 1)[:, None])
        if cells.least is None or self.delta is None:
            return cells.keeps
        return cells.keeps & (cells.least >= self.least_delta)

    @property
    def least_delta(self) -> float:
        """What stands for delta in `Cells.least`: the first single-precision number that is no less."""
        return single_above(self.delta or Fraction(0))

    def steps_from(self, value: Fraction | None) -> int | None:
        """How many descending actions reach the goal from a certified state with L <= value."""
        if value is None or self.delta is None or self.floor is None:
            return None
        return max(0, math.ceil((value - self.floor) / self.delta))


@dataclass(frozen=True, eq=False)
class Certificate:
    """A formulation and the proof of its claims and its task. `safeagent.check_certificate` confirms one."""

    formulation: Embedded
    claims: tuple[Proof, ...] = ()
    # One for each task of the core model. A table covers both tasks of "reaches_and_remains": rank 0 is held.
    tasks: tuple[TaskProof, ...] = ()
    # With Gaussian noise the tasks are proved for draws within this many deviations, so they hold only by chance.
    deviations: Exact | None = None
    # Beside a table: the proof of the formulation's own Lyapunov function. That one then answers for require = "all",
    # and the table counts the best actions.
    own: tuple[TaskProof, ...] = ()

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

    def require_about(self, formulation: Formulation) -> None:
        """Raise InvalidCertificate unless this proves `formulation`, as loaded with its overrides."""
        if not self.formulation.answers(formulation):
            raise InvalidCertificate(
                f"this certificate was proved for another formulation than {formulation.name!r}: "
                f"{self.formulation.difference(formulation)}. Prove the present one again."
            )

    def to_bytes(self) -> bytes:
        from safeagent.certificate.file import dumps

        return dumps(self)

    def save(self, path: str | Path) -> None:
        from safeagent.certificate.file import save

        save(self, path)

    @staticmethod
    def load(path: str | Path) -> Certificate:
        """Read a certificate. This runs no code from the file, and detects damage, but does not check the proof."""
        from safeagent.certificate.file import load

        return load(path)
