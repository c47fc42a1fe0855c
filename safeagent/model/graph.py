"""The exact expression graph that every room shares.

Equal expressions are one object, so `is` compares them. Each arithmetic is a table over these operations:

    const (data: a Fraction)    pi    var (data: name, integer?)
    sum (data: offset, weights; one row of an affine layer)    mul    pow (data: a whole number >= 2)
    inv sqrt exp log sin cos tanh atan asin erf abs floor    min max    ite (condition, then, otherwise)
    le lt (the argument is <= 0, < 0)    and or (with no arguments: true, false)

Predicates hold no negation. A node's value means nothing where it is undefined; the parser records those
places separately, which leaves the constructors free to cancel terms.
"""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from safeagent.budget import consult
from safeagent.model.errors import ModelError

Rational = int | Fraction
T = TypeVar("T")

FUNCTIONS = ("inv", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan", "asin", "abs", "floor", "erf")
PREDICATES = ("le", "lt", "and", "or")
# An operation's place here goes into the order of terms, on which stored certificates rest. Add new ones at the end.
OPERATIONS = (
    "const", "pi", "var", "sum", "mul", "pow",
    "inv", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan", "asin", "abs", "floor",
    "min", "max", "ite", *PREDICATES, "erf",
)  # fmt: skip
MAX_BITS = 20_000
MAX_POWER = 1_000
_BETWEEN_CONSULTS = 64  # Nodes visited between two looks at the budget.

_CODE = {op: code for code, op in enumerate(OPERATIONS)}
_NOTHING, _UNIT = Fraction(0), Fraction(1)
_by_key, _is_constant = attrgetter("key"), attrgetter("constant")
_nodes: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_adding = threading.RLock()  # Two threads that build one expression at once must get one node.


class Expr:
    """A node. Build one with the functions below or with + - * / and **."""

    __slots__ = ("__weakref__", "args", "constant", "data", "integer", "key", "op")
    op: str
    args: tuple[Expr, ...]
    data: Any
    key: int  # Orders terms. It depends on structure alone, so every process builds the same graph.
    constant: bool  # Reads no variable.
    integer: bool  # Takes only whole values.

    def __add__(self, other: Expr | Rational) -> Expr:
        return total([(1, self), (1, other)]) if isinstance(other, Expr) else total([(1, self)], Fraction(other))

    def __sub__(self, other: Expr | Rational) -> Expr:
        return total([(1, self), (-1, lift(other))])

    def __rsub__(self, other: Rational) -> Expr:
        return total([(-1, self)], other)

    def __neg__(self) -> Expr:
        if self.op != "sum" or len(self.args) == 1:
            return total([(-1, self)])
        data = (-self.data[0], tuple([-weight for weight in self.data[1]]))  # The terms are in order already.
        return _node("sum", self.args, data, _spell((data[0], *data[1])), self.integer)

    def __mul__(self, other: Expr | Rational) -> Expr:
        return multiply(self, other) if isinstance(other, Expr) else total([(Fraction(other), self)])

    def __truediv__(self, other: Expr | Rational) -> Expr:
        return multiply(self, call("inv", lift(other)))

    def __pow__(self, exponent: int) -> Expr:
        return power(self, exponent)

    __radd__ = __add__
    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (encode([self]),)

    def __repr__(self) -> str:
        return f"<{self.op} {self.data[0] if self.op == 'var' else self.data if self.op == 'const' else self.key}>"


def _node(op: str, args: tuple[Expr, ...], data: Any = None, tag: tuple[int, ...] = (), integer: bool = False) -> Expr:
    """The one node with this content. `tag` spells `data` in whole numbers, which hash fast and alike everywhere."""
    identity = (op, args, data if op == "var" else tag)
    if (node := _nodes.get(identity)) is None:
        node = Expr()
        node.op, node.args, node.data, node.integer = op, args, data, integer
        node.key = hash((_CODE[op], tag, *map(_by_key, args)))
        node.constant = op != "var" and all(map(_is_constant, args))
        with _adding:
            node = _nodes.setdefault(identity, node)
    return node


def _spell(numbers: Iterable[Fraction]) -> tuple[int, ...]:
    tag: list[int] = []
    for number in numbers:
        top, bottom = number.as_integer_ratio()
        if top.bit_length() + bottom.bit_length() > MAX_BITS:
            raise ModelError(f"a constant needs more than {MAX_BITS} bits. Rescale the model.")
        tag += (2 * top, bottom)  # Doubled because Python hashes -1 like -2.
    return tuple(tag)


def const(value: Rational | float) -> Expr:
    """An exact number. A float stands for its binary value."""
    value = value if type(value) is Fraction else Fraction(value)
    return _node("const", (), value, _spell([value]), value.denominator == 1)


def lift(value: Expr | Rational) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def var(name: str, integer: bool = False) -> Expr:
    return _node("var", (), (name, integer), (zlib.crc32(name.encode()),), integer)


ZERO, ONE, PI = const(0), const(1), _node("pi", ())
TRUE, FALSE = _node("and", ()), _node("or", ())


def terms(node: Expr) -> tuple[Fraction, dict[Expr, Fraction]]:
    """Any number as offset + sum of weight * term, where no term is a sum or a rational."""
    if node.op == "sum":
        return node.data[0], dict(zip(node.args, node.data[1], strict=True))
    return (node.data, {}) if node.op == "const" else (_NOTHING, {node: _UNIT})


def total(parts: Iterable[tuple[Rational, Expr]], offset: Rational = _NOTHING) -> Expr:
    """offset + the sum of weight * part, with like terms gathered."""
    weights: dict[Expr, Any] = {}
    for scale, part in parts:
        plain = type(scale) is int and scale == 1
        if part.op not in ("sum", "const"):
            weight = _UNIT if plain else scale if type(scale) is Fraction else Fraction(scale)
            weights[part] = weights[part] + weight if part in weights else weight
            continue
        shift, inner = part.data if part.op == "sum" else (part.data, ())
        if shift:
            shift = shift if plain else scale * shift
            offset = offset + shift if offset else shift
        for term, weight in zip(part.args, inner, strict=True):
            weight = weight if plain else weight * scale
            weights[term] = weights[term] + weight if term in weights else weight
    args = tuple(sorted([term for term, weight in weights.items() if weight], key=_by_key))
    if not args:
        return const(offset)
    if len(args) == 1 and not offset and weights[args[0]] == 1:
        return args[0]
    data = (offset if type(offset) is Fraction else Fraction(offset), tuple([weights[term] for term in args]))
    tag = _spell((data[0], *data[1]))
    return _node("sum", args, data, tag, all(term.integer for term in args) and set(tag[1::2]) == {1})


def _unscaled(node: Expr) -> tuple[Fraction, Expr]:
    if node.op == "sum" and len(node.args) == 1 and not node.data[0]:
        return node.data[1][0], node.args[0]
    return (node.data, ONE) if node.op == "const" else (_UNIT, node)


def multiply(left: Expr, right: Expr) -> Expr:
    (p, a), (q, b) = _unscaled(left), _unscaled(right)
    (base, m), (other, n) = [(x.args[0], x.data) if x.op == "pow" else (x, 1) for x in (a, b)]
    if a is ONE or b is ONE:
        product = b if a is ONE else a
    elif base is other:
        product = power(base, m + n)
    else:
        product = _node("mul", (a, b) if a.key <= b.key else (b, a), integer=a.integer and b.integer)
    scale = q if p is _UNIT else p if q is _UNIT else p * q
    return product if scale is _UNIT else total([(scale, product)])


def power(base: Expr, exponent: int) -> Expr:
    if abs(exponent) > MAX_POWER:
        raise ModelError(f"an exponent is beyond the limit of {MAX_POWER}.")
    if exponent < 0:
        return call("inv", power(base, -exponent))
    if exponent < 2:
        return base if exponent else ONE
    scale, base = _unscaled(base)
    if base.op == "pow":
        raised = power(base.args[0], base.data * exponent)
    elif base.op == "sqrt" and exponent % 2 == 0:
        raised = power(base.args[0], exponent // 2)
    else:
        raised = ONE if base is ONE else _node("pow", (base,), exponent, (exponent,), base.integer)
    if scale is _UNIT:
        return raised
    if exponent * max(abs(scale.numerator), scale.denominator).bit_length() > 2 * MAX_BITS:
        raise ModelError(f"a constant needs more than {MAX_BITS} bits. Rescale the model.")
    return total([(scale**exponent, raised)])


def _rational_root(x: Fraction) -> Fraction | None:
    root = Fraction(math.isqrt(abs(x.numerator)), math.isqrt(x.denominator))
    return root if root * root == x else None


def _only_at(point: int, value: int) -> Callable[[Fraction], int | None]:
    return lambda x: value if x == point else None


_RATIONAL_VALUES: dict[str, Callable[[Fraction], Rational | None]] = {
    "inv": lambda x: 1 / x if x else None,
    "sqrt": _rational_root,
    "exp": _only_at(0, 1),
    "log": _only_at(1, 0),
    "sin": _only_at(0, 0),
    "cos": _only_at(0, 1),
    "tanh": _only_at(0, 0),
    "atan": _only_at(0, 0),
    "asin": _only_at(0, 0),
    "abs": abs,
    "floor": math.floor,
    "erf": _only_at(0, 0),
}


def rational_value(op: str, x: Fraction) -> Rational | None:
    """One of FUNCTIONS at `x`, if that is a rational."""
    return _RATIONAL_VALUES[op](x)


def call(op: str, x: Expr) -> Expr:
    """One of FUNCTIONS, applied to `x`."""
    if op not in FUNCTIONS:
        raise ValueError(f"unknown function {op!r}")
    if x.op == "const" and (value := rational_value(op, x.data)) is not None:
        return const(value)
    scale, inner = _unscaled(x)
    if op in ("sin", "cos") and inner is PI and (2 * scale).denominator == 1:
        return const((0, 1, 0, -1)[(int(2 * scale) + (op == "cos")) % 4])
    if op == "floor":
        offset, weights = terms(x)
        if x.integer:
            return x
        if all(term.integer for term in weights):
            # x is a multiple of 1/n. Half a step more has the same floor, and rounding cannot blur it.
            n = math.lcm(*(weight.denominator for weight in weights.values()))
            x = total([(w, term) for term, w in weights.items()], Fraction(2 * math.floor(offset * n) + 1, 2 * n))
    return _node(op, (x,), integer=op == "floor" or (op == "abs" and x.integer))


def extreme(op: str, a: Expr, b: Expr) -> Expr:
    """The "min" or the "max" of two numbers."""
    if a.op == b.op == "const" or a is b:
        return a if a is b or (a.data < b.data) == (op == "min") else b
    return _node(op, tuple(sorted((a, b), key=_by_key)), integer=a.integer and b.integer)


def clip(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else extreme("max", x, low)
    return x if high is None else extreme("min", x, high)


def ite(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or condition is FALSE or then is otherwise:
        return otherwise if condition is FALSE else then
    if then.op in PREDICATES:
        if FALSE in (then, otherwise):
            return all_of(condition, then) if otherwise is FALSE else all_of(negate(condition), otherwise)
        # In this form, a box that leaves the condition undecided still satisfies it if both sides hold.
        return all_of(implies(condition, then), any_of(condition, otherwise))
    return _node("ite", (condition, then, otherwise), integer=then.integer and otherwise.integer)


def atom(op: str, gap: Expr) -> Expr:
    """gap <= 0 ("le") or gap < 0 ("lt")."""
    if gap.op == "const":
        return TRUE if gap.data < 0 or (gap.data == 0 and op == "le") else FALSE
    return _node(op, (gap,))


def le(a: Expr, b: Expr | Rational = ZERO) -> Expr:
    return atom("le", a if b is ZERO else a - b)


def lt(a: Expr, b: Expr | Rational = ZERO) -> Expr:
    return atom("lt", a if b is ZERO else a - b)


def equal(a: Expr, b: Expr) -> Expr:
    return all_of(le(a, b), le(b, a))


def _connect(op: str, parts: Iterable[Expr], decisive: Expr) -> Expr:
    args = dict.fromkeys(chain.from_iterable(part.args if part.op == op else (part,) for part in parts))
    if decisive in args:
        return decisive
    return next(iter(args)) if len(args) == 1 else _node(op, tuple(args))


def all_of(*parts: Expr) -> Expr:
    return _connect("and", parts, FALSE)


def any_of(*parts: Expr) -> Expr:
    return _connect("or", parts, TRUE)


def negate(predicate: Expr) -> Expr:
    def flipped(node: Expr, args: list[Expr]) -> Expr:
        if node.op in ("le", "lt"):
            return atom("lt" if node.op == "le" else "le", -node.args[0])
        return any_of(*args) if node.op == "and" else all_of(*args)

    return flipped(predicate, []) if is_atom(predicate) else fold([predicate], flipped, is_atom)[0]


def implies(condition: Expr, consequence: Expr) -> Expr:
    return TRUE if consequence is TRUE else any_of(negate(condition), consequence)


def is_atom(node: Expr) -> bool:
    return node.op in ("le", "lt")


def is_affine(node: Expr) -> bool:
    return all(term.op == "var" or term.constant for term in terms(node)[1])


def conjuncts(predicate: Expr) -> tuple[Expr, ...]:
    return predicate.args if predicate.op == "and" else (predicate,)


def atoms(*predicates: Expr) -> list[Expr]:
    """The comparisons that `predicates` join by and/or."""
    return [node for node in order(predicates, is_atom) if is_atom(node)]


def order(roots: Iterable[Expr], leaf: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node under `roots`, arguments first, without looking inside a `leaf`."""
    consult()
    done: dict[Expr, None] = {}
    waiting: list[tuple[Expr, Iterator[Expr]]] = []  # Each open node, and those that come after it.
    nodes, next_look = iter(roots), _BETWEEN_CONSULTS
    while True:
        for node in nodes:
            if node in done:
                continue
            if node.args and (leaf is None or not leaf(node)):
                waiting.append((node, nodes))
                nodes = iter(node.args)
                break
            done[node] = None
        else:
            if not waiting:
                return list(done)
            node, nodes = waiting.pop()
            done[node] = None
            if len(done) >= next_look:
                next_look = len(done) + _BETWEEN_CONSULTS
                consult()


def fold(
    roots: Sequence[Expr], visit: Callable[[Expr, list[T]], T], leaf: Callable[[Expr], bool] | None = None
) -> list[T]:
    """Evaluate `roots` from the bottom up, each shared node once. A `leaf` is visited with no arguments."""
    value: dict[Expr, T] = {}
    for node in order(roots, leaf):
        value[node] = visit(node, [] if leaf is not None and leaf(node) else [value[arg] for arg in node.args])
        if not len(value) % _BETWEEN_CONSULTS:
            consult()
    return [value[root] for root in roots]


def build(op: str, data: Any, args: Sequence[Expr]) -> Expr:
    """The node with this operation, data and arguments, simplified."""
    match op:
        case "const":
            return const(data)
        case "pi":
            return PI
        case "var":
            return var(*data)
        case "sum":
            return total(zip(data[1], args, strict=True), data[0])
        case "mul":
            return multiply(*args)
        case "pow":
            return power(args[0], data)
        case "min" | "max":
            return extreme(op, *args)
        case "ite":
            return ite(*args)
        case "le" | "lt":
            return atom(op, *args)
        case "and" | "or":
            return all_of(*args) if op == "and" else any_of(*args)
    return call(op, *args)


def substitute(roots: Sequence[Expr], replacement: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace nodes, all at once."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if node in replacement:
            return replacement[node]
        return node if tuple(args) == node.args else build(node.op, node.data, args)

    return fold(roots, visit, replacement.__contains__) if replacement else list(roots)


def with_gaps(predicate: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    """`predicate`, with the gap of each comparison rewritten."""
    return substitute([predicate], {a: atom(a.op, rewrite(a.args[0])) for a in atoms(predicate)})[0]


def variables(*roots: Expr) -> list[Expr]:
    return [node for node in order(roots) if node.op == "var"]


def encode(roots: Sequence[Expr]) -> list[Any]:
    """`roots` as plain JSON: rows of [operation, data, arguments], and the rows that are the roots."""
    index = {node: row for row, node in enumerate(order(roots))}

    def data(node: Expr) -> Any:
        if node.op in ("sum", "const"):
            numbers = [node.data] if node.op == "const" else [node.data[0], *node.data[1]]
            return [f"{number.numerator:x}/{number.denominator:x}" for number in numbers]
        return list(node.data) if node.op == "var" else node.data

    return [[[node.op, data(node), [index[arg] for arg in node.args]] for node in index], [index[r] for r in roots]]


def decode(encoded: Sequence[Any]) -> list[Expr]:
    """The inverse of `encode`. Malformed rows raise ValueError, TypeError, LookupError or ArithmeticError."""
    nodes: list[Expr] = []
    for op, data, rows in encoded[0]:
        args = [nodes[row] for row in rows]
        wanted = [op in ("and", "or") or (op == "ite" and i == 0) for i in range(len(args))]
        if op not in _CODE or wanted != [arg.op in PREDICATES for arg in args]:
            raise ValueError(f"malformed operation {op!r}")
        if op in ("sum", "const"):
            first, *rest = [Fraction(*(int(part, 16) for part in str(text).split("/"))) for text in data]
            data = first if op == "const" else (first, rest)
        elif op in ("pow", "var"):
            data = int(data) if op == "pow" else (str(data[0]), bool(data[1]))
        nodes.append(build(op, data, args))
    return [nodes[row] for row in encoded[1]]


def _unpickle(encoded: Sequence[Any]) -> Expr:
    return decode(encoded)[0]
