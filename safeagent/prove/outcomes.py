"""How an attempt on a task ends, if not with a proof."""

from dataclasses import dataclass, field
from fractions import Fraction

from safeagent.model.graph import Expr
from safeagent.prove.verdict import Boxes


@dataclass(eq=False)
class Refutation(Exception):
    point: dict[Expr, Fraction]
    reason: str
    action: str | None = None
    disturbances: dict[str, dict[str, Fraction]] = field(default_factory=dict)


@dataclass(eq=False)
class Undecided(Exception):
    reason: str
    advice: str
    region: Boxes | None = None


TIGHT = (
    "It may hold with no margin there, or fail on a very thin set. Give it room: a wider goal, a lower level or "
    "smaller ranges. If the region is large, allow more time with --timeout."
)
BLURRED = (
    "From some single states no action could be shown to work, nor to fail.",
    "Simulate from there. If it works, uncertainty or switching blurs the proof: shorten `duration` or widen the goal. "
    "If a state touches a limit past which the flow is undefined, such as a root's, give it `saturate = true`.",
)
TOO_NOISY = (
    "From some state no action could be shown to work, however small the noise.",
    "Verify it with the noise removed, to see the state that fails.",
)
