"""The expressions of docs/format.md: Python's syntax, with exact numbers and numpy's arrays."""

import ast
import keyword
import operator
import re
import unicodedata
from fractions import Fraction
from functools import lru_cache, partial, reduce
from itertools import combinations

import numpy as np
from flint import arb, fmpq

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undefined

IN_PRINT = {"−": "-", "×": "*", "·": "*", "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "π": "pi", "^": "**"}
IN_PRINT |= {"²": "**2", "³": "**3"}
FREE_KEYWORDS = set(keyword.kwlist) - {"and", "or", "not", "if", "else", "for", "in", "True", "False"}
STEEP = {"sqrt": [0], "cbrt": [0], "norm": [0], "asin": [-1, 1], "acos": [-1, 1], "acosh": [1]}  # Infinite slopes.
MISSING = object()  # An element that is undefined.
COMPARISONS = {ast.Lt: (-1,), ast.LtE: (-1, 0), ast.Eq: (0,), ast.NotEq: (-1, 1), ast.GtE: (0, 1), ast.Gt: (1,)}


def spelled(name):
    """The one spelling of a name, as Python has it."""
    return unicodedata.normalize("NFKC", name)


@lru_cache(4096)
def _parse(text):
    text = re.sub("#.*", "", text).translate(str.maketrans(IN_PRINT))
    text = re.sub(rf"\b({'|'.join(FREE_KEYWORDS)})\b", r"\1__", " ".join(text.split()))
    tree = ast.parse(text, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = node.id.removesuffix("__")
        if isinstance(node, ast.Constant) and not isinstance(node.value, bool):
            node.number = a.exact(Fraction(text.encode()[node.col_offset : node.end_col_offset].decode()))
    return tree


def parse(entry):
    """The syntax tree of an entry of a table: text, a number, or a list of those."""
    if isinstance(entry, list | tuple):
        return ast.List([parse(element) for element in entry])
    return _parse(str(entry))


def attempt(function, *arguments):
    """The value, or MISSING. Each element of an array is defined or not by itself."""
    try:
        return function(*arguments)
    except Undefined:
        return MISSING


def elementwise(function, *arguments):
    if np.ndarray in map(type, arguments):
        return np.frompyfunc(partial(attempt, elementwise, function), len(arguments), 1)(*map(boxed, arguments))
    return function(*map(as_number, arguments))


def product(left, right):
    """numpy's `@`, for vectors and matrices."""
    if right.ndim == 2:
        return np.array([product(left, column) for column in right.T], object).T
    if left.ndim == 2:
        return np.array([product(row, right) for row in left], object)
    return attempt(total, elementwise(operator.mul, left, right))


def boxed(value):
    return np.asarray(value, object)


def defined(value):
    if value is MISSING:
        raise Undefined
    return value


def as_number(value):
    """A condition used as a number is 1 or 0."""
    return fmpq(int(value)) if type(value) is bool else defined(value)


def total(values):
    return reduce(lambda left, right: elementwise(operator.add, left, right), values, a.ZERO)


class Sides(list):
    """The side of each jump that an evaluation took, by which two evaluations are told to lie across one."""

    on_a_jump = False  # Of the expression, or of its slope to infinity.
    on_a_kink = False


class Scope:
    """What the names mean at one moment.

    With `rounding`, each fraction is widened by that share, which leaves undecided whatever doubles might get wrong.
    """

    def __init__(self, definitions, values, rounding=0.0, sides=None):
        self.definitions, self.values, self.rounding = definitions, values, rounding
        self.sides, self._known = Sides() if sides is None else sides, {}

    def number(self, entry):
        return self.numbers(parse(entry), {})

    def numbers(self, node, bound):
        """A number, or an array of them that are all defined."""
        value = self.value(node, bound)
        return np.frompyfunc(as_number, 1, 1)(value) if type(value) is np.ndarray else as_number(value)

    def holds(self, entry):
        return self.truth(parse(entry), {})

    def satisfies(self, entry):
        """A state where a condition is undefined does not satisfy it."""
        try:
            return self.holds(entry)
        except Undefined:
            return False

    def value(self, node, bound):
        """`bound` gives, for each argument of a definition, its expression and what that in turn has bound."""
        return defined(getattr(self, type(node).__name__)(node, bound))

    def truth(self, node, bound):
        value = self.value(node, bound)
        return value if type(value) is bool else self.side(self.sign(value) != 0)

    def sign(self, x):
        self.sides.on_a_jump |= x == 0
        return a.sign(x)

    def side(self, taken):
        self.sides.append(taken)
        return taken

    def rounded(self, x):
        return x * a.ball(1, self.rounding) if self.rounding else x

    def lookup(self, name):
        if name in self.values:
            return self.values[name]
        if name not in self._known:
            is_pi = name == "pi" and name not in self.definitions
            self._known[name] = self.rounded(arb.pi()) if is_pi else self.value(self.definitions[name], {})
        return self._known[name]

    def Constant(self, node, bound):
        if isinstance(node.value, bool):
            return node.value
        return node.number if node.number.q == 1 else self.rounded(node.number)

    def Name(self, node, bound):
        return self.value(*bound[node.id]) if node.id in bound else self.lookup(node.id)

    def List(self, node, bound):
        return np.array([attempt(self.value, element, bound) for element in node.elts], object)

    def ListComp(self, node, bound):
        return np.array([attempt(self.value, node.elt, each) for each in self.rows(node, bound)], object)

    def Attribute(self, node, bound):
        assert node.attr == "T"
        return self.value(node.value, bound).T

    def Subscript(self, node, bound):
        def index(part):
            if isinstance(part, ast.Tuple):
                return tuple(map(index, part.elts))
            if isinstance(part, ast.Slice):
                return slice(*(end and index(end) for end in (part.lower, part.upper, part.step)))
            return boxed(self.value(part, bound)).astype(int)[()]

        return self.value(node.value, bound)[index(node.slice)]

    def UnaryOp(self, node, bound):
        if isinstance(node.op, ast.Not):
            return not self.truth(node.operand, bound)
        return elementwise(
            operator.neg if isinstance(node.op, ast.USub) else operator.pos, self.value(node.operand, bound)
        )

    def BoolOp(self, node, bound):
        return (all if isinstance(node.op, ast.And) else any)(self.truth(part, bound) for part in node.values)

    def IfExp(self, node, bound):
        return self.value(node.body if self.truth(node.test, bound) else node.orelse, bound)

    def Compare(self, node, bound):
        left, result = self.value(node.left, bound), True
        for relation, term in zip(node.ops, node.comparators, strict=True):
            right, signs = self.value(term, bound), COMPARISONS[type(relation)]
            holds = elementwise(lambda x, y, signs=signs: self.side(self.sign(x - y) in signs), left, right)
            result = holds if result is True else elementwise(lambda p, q: p * q == 1, result, holds)
            if result is False:
                break
            left = right
        return result

    def BinOp(self, node, bound):
        left, right = self.value(node.left, bound), self.value(node.right, bound)
        match node.op:
            case ast.Add():
                return elementwise(operator.add, left, right)
            case ast.Sub():
                return elementwise(operator.sub, left, right)
            case ast.Mult():
                return elementwise(operator.mul, left, right)
            case ast.Div():
                return elementwise(lambda x, y: self.rounded(a.divide(x, y)), left, right)
            case ast.FloorDiv():
                return elementwise(lambda x, y: self.floor(a.divide(x, y)), left, right)
            case ast.Mod():
                return elementwise(lambda x, y: x - y * self.floor(a.divide(x, y)), left, right)
            case ast.Pow():
                self.note_steep(left, [] if type(right) is fmpq and right.q == 1 else [0])
                return elementwise(a.power, left, right)
            case ast.MatMult():
                return product(left, right)
        raise NotImplementedError(node.op)

    def note_steep(self, argument, places):
        self.sides.on_a_jump |= any(x == place for x in boxed(argument).flat for place in places)

    def floor(self, x):
        self.sides.on_a_jump |= x == a.floor(x)
        return self.side(a.floor(x))

    def wrap(self, x, low, high):
        return x - (high - low) * self.floor((x - low) / (high - low))

    def atan2(self, y, x):
        angle = a.atan2(y, x)
        self.sides.on_a_jump |= x < 0 and y == 0
        self.side(x < 0 and y < 0 and abs(y) < abs(x))  # It jumps across the negative axis.
        return self.rounded(angle)

    def Call(self, node, bound):
        name = node.func.id
        if name in self.definitions:
            return self.definitions[name].call(self, node.args, bound)
        if name in ("rate", "next"):
            return getattr(self, name)(node.args[0], bound)
        if isinstance(node.args[0], ast.GeneratorExp):
            return self.reduce(name, (self.value(node.args[0].elt, each) for each in self.rows(node.args[0], bound)))
        if name == "where":
            test, *branches = (boxed(attempt(self.value, argument, bound)) for argument in node.args)
            return np.frompyfunc(lambda c, x, y: c if c is MISSING else x if c else y, 3, 1)(test, *branches)
        arguments = [self.value(argument, bound) for argument in node.args]
        if name == "range":
            return np.array([fmpq(k) for k in range(*map(int, arguments))], object)
        for axis in node.keywords:
            lines = np.moveaxis(arguments[0], int(self.value(axis.value, bound)), -1)
            return np.array([attempt(self.reduce, name, line) for line in lines], object)
        if name in ("abs", "min", "max", "clip", "relu"):
            numbers = [a.ZERO, *(x for argument in arguments for x in boxed(argument).flat if x is not MISSING)]
            self.sides.on_a_kink |= any(x == y for x, y in combinations(map(as_number, numbers), 2))
        if name in STEEP:
            self.note_steep(arguments[0], STEEP[name])
        if name in ("sum", "all", "any", "norm", "min", "max"):
            return self.reduce(name, arguments if len(arguments) > 1 else boxed(arguments[0]).flat)
        if name in a.CONTINUOUS:
            return elementwise(a.CONTINUOUS[name], *arguments)
        jumping = {
            "sign": lambda x: fmpq(self.side(self.sign(x))),
            "floor": self.floor,
            "ceil": lambda x: -self.floor(-x),
            "wrap": lambda x: self.wrap(x, -arb.pi(), arb.pi()),
            "atan2": self.atan2,
        }
        return elementwise(jumping[name], *arguments)

    def rows(self, generator, bound):
        """What is bound in each turn of a generator."""
        (clause,) = generator.generators
        zipped = isinstance(clause.target, ast.Tuple)
        names, arrays = (clause.target.elts, clause.iter.args) if zipped else ([clause.target], [clause.iter])
        for k in range(len(self.value(arrays[0], bound))):
            each = bound | {
                x.id: (ast.Subscript(array, parse(k)), bound) for x, array in zip(names, arrays, strict=True)
            }
            if all(self.truth(test, each) for test in clause.ifs):
                yield each

    def reduce(self, name, values):
        values = map(defined, values)
        if name in ("all", "any"):
            return (all if name == "all" else any)(values)
        if name in ("min", "max"):
            return reduce(lambda x, y: elementwise(a.smaller if name == "min" else a.larger, x, y), values)
        return total(values) if name == "sum" else a.sqrt(total(as_number(x) * as_number(x) for x in values))


class Function:
    """A definition with arguments. It is written out where it is called."""

    def __init__(self, parameters, body):
        self.parameters, self.body = parameters, body

    def call(self, scope, arguments, bound):
        return scope.value(self.body, {p: (node, bound) for p, node in zip(self.parameters, arguments, strict=True)})


class Layers:
    """A dense network, whose weights stand for their exact binary values. Its last layer is linear."""

    def __init__(self, weights, biases, activation, output):
        to_exact = np.frompyfunc(a.exact, 1, 1)
        self.layers = [(to_exact(np.array(w)), to_exact(np.array(b))) for w, b in zip(weights, biases, strict=True)]
        self.activation, self.output = a.CONTINUOUS[activation], output

    def call(self, scope, arguments, bound):
        signal = np.concatenate([boxed(scope.numbers(node, bound)).ravel() for node in arguments])
        for depth, (weights, biases) in enumerate(self.layers):
            signal = weights @ elementwise(self.activation if depth else operator.pos, signal) + biases
        return signal[self.output]


def read_definitions(tables):
    definitions = {}
    for key, entry in tables.get("define", {}).items():
        head = parse(key)
        if isinstance(head, ast.Call):
            definitions[head.func.id] = Function([argument.id for argument in head.args], parse(entry))
        else:
            definitions[head.id] = parse(entry)
    for name, network in tables.get("networks", {}).items():
        outputs = len(network["biases"][-1])
        for k in range(outputs):
            definitions[f"{spelled(name)}_{k + 1}"] = Layers(**network, output=k)
        definitions[spelled(name)] = Layers(**network, output=0 if outputs == 1 else slice(None))
    return definitions
