"""How an attempt ends, if not with a proof."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from safeagent.check.refutation import Defeat
from safeagent.model.graph import Expr
from safeagent.prove.verdict import Boxes, Fault


@dataclass(eq=False)
class Refutation(Exception):
    fault: Fault
    point: dict[Expr, Fraction]
    reason: str
    action: str | None = None
    disturbances: dict[str, dict[str, Fraction]] = field(default_factory=dict)
    defeats: tuple[Defeat, ...] = ()  # How each action fails.
    claim: str | None = None
    undefined: bool = False  # Something that is needed has no value there.
    run: Sequence[dict[str, Fraction]] = ()


@dataclass(eq=False)
class Undecided(Exception):
    reason: str
    advice: str | None = None  # None: the usual advice on a property that is tight, in the formulation's own terms.
    region: Boxes | None = None
