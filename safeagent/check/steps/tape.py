"""Expressions laid out as arrays, for the checker's kernels to interpret. Nothing is compiled for a model."""

from collections.abc import Sequence
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr

Op = IntEnum(
    "Op", "CONST VAR SUM MUL MIN MAX ITE LE LT AND OR POW INV SQRT EXP LOG SIN COS TANH ATAN ASIN ERF ABS FLOOR"
)

NODE = np.dtype(
    [
        ("op", np.int64),
        ("first", np.int64),  # Its operands are operands[first:last].
        ("last", np.int64),
        ("exponent", np.int64),  # Of a power.
        ("low", np.float64),  # Bounds on a constant, or on the offset of a sum.
        ("high", np.float64),
        ("whole", np.bool_),  # It takes only whole values.
        ("one_addition", np.bool_),  # A sum of at most two exact terms. Rounding keeps the sign of that.
        ("assumes", np.bool_),  # A comparison that may be decided with the help of the constraints.
    ],
    align=True,
)
# A weight is the double nearest to the true one, and within a factor of 2**_WEIGHT_BITS of 1. Outside sums it is 1.
OPERAND = np.dtype([("node", np.int64), ("weight", np.float64)], align=True)
_WEIGHT_BITS = 490


class Tape(NamedTuple):
    """Each node comes after its operands. The first nodes are the inputs, in their order."""

    nodes: np.ndarray
    operands: np.ndarray
    roots: np.ndarray
    constraints: np.ndarray  # Nodes that are taken to be <= 0.
    inputs: int


def is_number(node: Expr) -> bool:
    return node.constant and node.op not in g.PREDICATES


def _is_power_of_two(number: Fraction) -> bool:
    return number.numerator.bit_count() == 1 == number.denominator.bit_count()


class _Recorder:
    def __init__(self) -> None:
        self.nodes: list[tuple[int, int, int, int, float, float, bool, bool, bool]] = []
        self.operands: list[tuple[int, float]] = []
        self.place: dict[Expr, int] = {}

    def add(
        self,
        op: int,
        operands: Sequence[tuple[int, float]] = (),
        exponent: int = 0,
        bounds: tuple[float, float] = (0.0, 0.0),
        whole: bool = False,
        one_addition: bool = False,
        assumes: bool = False,
    ) -> int:
        first = len(self.operands)
        self.operands += operands
        self.nodes.append((op, first, len(self.operands), exponent, *bounds, whole, one_addition, assumes))
        return len(self.nodes) - 1

    def term(self, weight: Fraction, node: int) -> tuple[int, float]:
        """A weight that is too large or too small for a double becomes a product with a constant."""
        top, bottom = weight.as_integer_ratio()
        if abs(top.bit_length() - bottom.bit_length()) < _WEIGHT_BITS:
            return node, top / bottom
        factor = self.add(Op.CONST, bounds=exact.bounds(g.const(weight)))
        return self.add(Op.MUL, [(node, 1.0), (factor, 1.0)]), 1.0

    def sum(self, node: Expr) -> int:
        offset, weights = node.data
        terms = [self.term(weight, self.place[arg]) for weight, arg in zip(weights, node.args, strict=True)]
        one_addition = len(weights) + bool(offset) <= 2 and all(map(_is_power_of_two, weights))
        bounds = (exact.float_below(offset), -exact.float_below(-offset)) if offset else (0.0, 0.0)
        return self.add(Op.SUM, terms, bounds=bounds, whole=node.integer, one_addition=one_addition)

    def node(self, node: Expr, assumes: bool) -> int:
        if is_number(node):
            return self.add(Op.CONST, bounds=exact.bounds(node))
        if node.op == "var":
            raise ValueError(f"{node.data[0]} is not among the inputs")
        if node.op == "sum":
            return self.sum(node)
        operands = [(self.place[arg], 1.0) for arg in node.args]
        return self.add(Op[node.op.upper()], operands, node.data or 0, whole=node.integer, assumes=assumes)


def record(roots: Sequence[Expr], inputs: Sequence[Expr], given: Sequence[Expr] = ()) -> Tape:
    """A tape of `roots` as functions of `inputs`.

    The comparisons that predicates among `roots` are made of may assume those in `given`, unless they are part of one.
    """
    tape = _Recorder()
    for variable in inputs:
        tape.place[variable] = tape.add(Op.VAR, whole=variable.integer)
    predicates = [root for root in roots if root.op in g.PREDICATES]
    helped = set(g.atoms(*predicates)) - set(g.order(given)) if given else set()
    for node in g.order([*given, *roots], is_number):
        if node not in tape.place:
            tape.place[node] = tape.node(node, node in helped)
    return Tape(
        np.array(tape.nodes, NODE),
        np.array(tape.operands, OPERAND),
        np.array([tape.place[root] for root in roots], np.int64),
        np.array([tape.place[comparison.args[0]] for comparison in given], np.int64),
        len(inputs),
    )
