"""Graph nodes laid out as arrays, for the kernels to interpret. Nothing is compiled for a model."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr

(CONST, VAR, SUM, MUL, MIN, MAX, ITE, LE, LT, AND, OR) = range(11)
(POW, INV, SQRT, EXP, LOG, SIN, COS, TANH, ATAN, ASIN, ABS, FLOOR, ERF) = range(11, 24)
_CODES = {
    "mul": MUL, "min": MIN, "max": MAX, "ite": ITE, "le": LE, "lt": LT, "and": AND, "or": OR, "pow": POW, "inv": INV,
    "sqrt": SQRT, "exp": EXP, "log": LOG, "sin": SIN, "cos": COS, "tanh": TANH, "atan": ATAN, "asin": ASIN, "abs": ABS,
    "floor": FLOOR, "erf": ERF,
}  # fmt: skip

# Endpoints and weights are zero or at least TINY in size, so no product of two of them underflows.
TINY = 2.0**-500

# The columns of `Tape.code`: arguments are args[FIRST:LAST], and EXTRA is an exponent, an input's number, or for a
# comparison the number of constraints that may help to decide it.
OP, FIRST, LAST, EXTRA, WHOLE = range(5)


class Tape(NamedTuple):
    code: np.ndarray  # (nodes, 5)
    numbers: np.ndarray  # (nodes, 3): bounds on a constant or an offset, and the relative rounding error of a sum.
    args: np.ndarray
    weights: np.ndarray
    roots: np.ndarray
    constraints: np.ndarray  # Nodes that are taken to be <= 0.
    symbols: int  # The first this many inputs have a slope in every affine form; the others are plain intervals.


def _is_power_of_two(weight: float, exactly: Fraction) -> bool:
    return exactly.numerator.bit_count() == 1 and exactly.denominator.bit_count() == 1 and weight != 0


def record(
    roots: Sequence[Expr], inputs: Sequence[Expr], symbols: int | None = None, given: Sequence[Expr] = ()
) -> Tape:
    """A tape that encloses `roots` as functions of `inputs`.

    The comparisons in `given` may be assumed when the comparisons among `roots` are decided, except in themselves.
    """
    budget.consult()
    code: list[tuple[int, int, int, int, bool]] = []
    numbers: list[tuple[float, float, float]] = []
    args: list[int] = []
    weights: list[float] = []
    slot: dict[Expr, int] = {}

    def emit(op: int, operands: list[int], extra: int = 0, whole: bool = False, ends: Expr | None = None) -> int:
        code.append((op, len(args), len(args) + len(operands), extra, whole))
        numbers.append((0.0, 0.0, 0.0) if ends is None else (*exact.bounds(ends), 0.0))
        args.extend(operands)
        weights.extend([1.0] * len(operands))
        return len(code) - 1

    def emit_sum(node: Expr) -> int:
        offset, ratios = node.data
        operands, factors = [slot[arg] for arg in node.args], []
        for position, ratio in enumerate(ratios):
            top, bottom = ratio.as_integer_ratio()
            if abs(top.bit_length() - bottom.bit_length()) < 490:
                factors.append(top / bottom)
            else:
                operands[position] = emit(MUL, [operands[position], emit(CONST, [], ends=g.const(ratio))])
                factors.append(1.0)
        index = emit(SUM, operands, whole=node.integer)
        weights[-len(factors) :] = factors
        # One addition of two exact terms has the right sign, and errs only relative to its result.
        one_addition = len(factors) + bool(offset) <= 2 and all(map(_is_power_of_two, factors, ratios))
        low, high = (exact.float_below(offset), -exact.float_below(-offset)) if offset else (0.0, 0.0)
        numbers[index] = (low, high, 0.0 if one_addition else (len(factors) + 3) * 2.0**-50)
        return index

    def is_number(node: Expr) -> bool:
        return node.constant and node.op not in g.PREDICATES

    for number, variable in enumerate(inputs):
        slot[variable] = emit(VAR, [], number, variable.integer)
    helped = set(g.atoms(*(root for root in roots if root.op in g.PREDICATES))) - set(g.order(given)) if given else ()
    for node in g.order([*given, *roots], is_number):
        if node in slot:
            continue
        if is_number(node):
            slot[node] = emit(CONST, [], ends=node)
        elif node.op == "var":
            raise ValueError(f"{node.data[0]} is not among the inputs")
        elif node.op == "sum":
            budget.consult()
            slot[node] = emit_sum(node)
        elif node.op not in _CODES:
            raise NotImplementedError(f"the prover's arithmetic has no entry for {node.op}")
        else:
            extra = node.data if node.op == "pow" else len(given) if node in helped else 0
            slot[node] = emit(_CODES[node.op], [slot[arg] for arg in node.args], extra, node.integer)
    return Tape(
        np.array(code, np.int64).reshape(-1, 5),
        np.array(numbers).reshape(-1, 3),
        np.array(args, np.int64),
        np.array(weights),
        np.array([slot[root] for root in roots], np.int64),
        np.array([slot[atom.args[0]] for atom in given], np.int64),
        len(inputs) if symbols is None else symbols,
    )


def cost(tape: Tape) -> int:
    """Roughly the nanoseconds one box takes. Work is counted in these, never read from a clock."""
    return int((len(tape.code) * 12 + len(tape.args) * 3) * (tape.symbols + 6) // 128 + 20)
