"""Proofs by tubes. They hold no sets but the first: the checker carries that through the samples again."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from safeagent.certificate.fields import Doubles, Exact, Graph, Integers
from safeagent.certificate.proof import TaskProof
from safeagent.certificate.ranks import Ranks
from safeagent.certificate.tree import Tree

NO_START = -1


@dataclass(frozen=True, eq=False)
class Pieces:
    """A start, cut into boxes over the states and then the unknown constants. A tube sets out from each."""

    tree: Tree
    samples: Integers  # For each leaf: how long its tube is, or NO_START if the start's condition fails throughout.
    substeps: Integers


@dataclass(frozen=True, eq=False, kw_only=True)
class TubeProof(TaskProof):
    """One action, taken again and again, leads from every start to where the tubes end."""

    action: int  # One past the last of the menu stands for the action that `when` offers at each sample.
    generators: int
    starts: tuple[Pieces, ...]  # One for each start of the task.


@dataclass(frozen=True, eq=False)
class Staircase:
    """Bounds on a law in a region, as steps along s = faces[0] @ x, and the line that a tube follows in its place."""

    faces: Doubles  # (faces, states). In the region, each of faces @ x is within its row of `bounds`.
    bounds: Doubles
    edges: Doubles  # The values of s between one step and the next.
    least: Doubles  # (steps, inputs), as is the next.
    most: Doubles
    # The rest are only hints.
    slope: Doubles  # Of each input along s.
    gain: Doubles  # (states, inputs): about how the dynamics depend on the inputs.
    growth: float  # About how s after a step of a map depends on s before it, with the inputs held.
    pivot: int  # The state that s replaces in the lemmas.


@dataclass(frozen=True, eq=False, kw_only=True)
class Horizon(TubeProof):
    """The tubes are admissible until they are in the goal or, with no goal, until the time that `within` states.

    With a goal, L counts the actions left: delta is 1, floor is 0, and top is the most that any tube takes.
    """

    method: Literal["horizon"] = "horizon"
    sloped: bool = False  # Switches are enclosed as suits a relay.
    trimmed: bool = False  # The tubes let go of the runs that have entered the goal.
    staircase: Staircase | None = None  # The tubes follow this, and the lemmas show that the law does.

    region_in_words: ClassVar[str | None] = "the tubes that set out from the starts"


@dataclass(frozen=True, eq=False, kw_only=True)
class Returning(TubeProof):
    """The tubes end in an ellipsoid, whose own tube is admissible and ends in it again after `samples` samples.

    The ellipsoid is (x - centre) @ matrix @ (x - centre) <= 1, where x is the states that can change. Its centre may
    depend on the others. Where it does, the starts' boxes are over x - centre.

    With a goal, the ellipsoid's tube lies in it, and L counts the actions left until the ellipsoid is entered.
    """

    method: Literal["returning"] = "returning"
    centre: Graph
    matrix: Doubles
    samples: int
    substeps: int
    # Boxes over the states and the unknown constants, cut only where nothing changes. Each has a tube of its own.
    constants: Tree | None = None
    stride: int = 1  # Under continuous feedback, a sample of these tubes is so many of the simulator's steps.

    region_in_words: ClassVar[str | None] = "the tubes of the starts, and of an ellipsoid that returns into itself"


@dataclass(frozen=True, eq=False, kw_only=True)
class LedToTable(TubeProof):
    """The tubes end in the cells that `table` certifies and keeps, which need not hold the starts."""

    method: Literal["led"] = "led"
    table: Ranks

    region_in_words: ClassVar[str | None] = "the tubes of the starts, and the cells of a table"


@dataclass(frozen=True, eq=False)
class Squares:
    """Evidence that the image of an ellipsoid, as polynomials over the unit ball, is within it.

    A row of `alone` is a quadratic, and a row of `inward` an affine function. Each is to be squared.
    """

    substeps: int
    weights: Doubles  # For the remainder of each state.
    alone: Doubles
    inward: Doubles  # These squares are multiplied by 1 - |e|**2.


@dataclass(frozen=True, eq=False)
class Image:
    """Evidence that one sample of an action takes the whole certified region into itself.

    If that is an ellipsoid, a tube sets out from its part in each leaf of `tree`. If it is a polytope, `duals` has a
    row for each thing to be shown, with a weight for each face.
    """

    action: int
    tree: Tree | None = None
    substeps: int = 1
    duals: Doubles | None = None
    squares: Squares | None = None  # With these, the tubes need only be admissible.
    held: bool = False  # For a map: the boxes of `tree` are over the disturbances too.
    euler: Exact | None = None  # Under continuous feedback the image is that of one Euler step of this length.
