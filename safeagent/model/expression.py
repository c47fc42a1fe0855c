"""What the tree of an expression means: numbers, conditions and arrays of them, and where each is defined."""

import ast
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, Protocol, TypeGuard

from safeagent.model import arrays, syntax
from safeagent.model import graph as g
from safeagent.model.arrays import Array, Value
from safeagent.model.errors import ModelError
from safeagent.model.functions import (
    REDUCTIONS,
    Term,
    as_number,
    as_predicate,
    both,
    choose,
    compare,
    conjunction,
    decide,
    disjunction,
    divide,
    raise_to,
    remainder,
    weighted_sum,
)
from safeagent.model.graph import TRUE, Expr

NODE = 4  # The work that one operation counts for. Each of its arguments counts for 1.

Local = Mapping[str, Value]  # The arguments of a definition, and the variables of generators.

_BINARY: dict[type, Callable[[Expr, Expr], Term]] = {
    ast.Mult: lambda a, b: Term(g.multiply(a, b)),
    ast.Div: divide,
    ast.Pow: raise_to,
    ast.Mod: remainder,
    ast.FloorDiv: lambda a, b: Term(g.call("floor", a / b), divide(a, b).defined),
}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.LtE: lambda a, b: compare("le", a, b),
    ast.Lt: lambda a, b: compare("lt", a, b),
    ast.GtE: lambda a, b: compare("le", b, a),
    ast.Gt: lambda a, b: compare("lt", b, a),
    ast.Eq: lambda a, b: g.all_of(compare("le", a, b), compare("le", b, a)),
    ast.NotEq: lambda a, b: g.any_of(compare("lt", b, a), compare("lt", a, b)),
}
_SIGNED_ENTRY = re.compile(rb"[\w.)] +[+-][\w.(]")


class Names(Protocol):
    """What an expression needs of its scope."""

    def lookup(self, name: str, local: Local) -> Value: ...
    def call(self, name: str, args: tuple[Value, ...], local: Local, text: str) -> Value: ...
    def defines_function(self, name: str) -> bool: ...
    def running_sum(self, name: str) -> syntax.Tree | None: ...
    def note_read(self, definitions: Collection[str]) -> None: ...
    def charge(self, work: int) -> None: ...
    def note_domain(self, condition: Expr, text: str, fractional_power: bool = False) -> None: ...


def is_sum(node: ast.expr) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def in_definition(name: str | None, error: ModelError) -> ModelError:
    """`error`, with the innermost definition that it arose in."""
    return error if name is None or str(error).startswith("in define.") else ModelError(f"in define.{name}: {error}")


def size(*roots: Expr) -> int:
    return sum(NODE + len(node.args) for node in g.order(roots))


def elementwise(names: Names, function: Callable[..., Term], values: Sequence[Value]) -> Value:
    """`function` of terms, applied with numpy's broadcasting."""
    if not any(isinstance(value, Array) for value in values):
        return function(*values)
    shape = arrays.common_shape(values)
    names.charge(math.prod(shape) * (NODE + len(values)))
    columns = [arrays.spread(value, shape) for value in values]
    return Array(shape, tuple(function(*terms) for terms in zip(*columns, strict=True)))


def reduction(names: Names, name: str, value: Value, axis: int | None = None) -> Value:
    shape, lanes = arrays.lanes(value, axis)
    names.charge(sum(NODE + len(lane) for lane in lanes))
    return arrays.shaped(shape, [REDUCTIONS[name](lane) for lane in lanes])


def _only(value: Value, wanted: str, advice: str) -> Term:
    if len(items := arrays.items_of(value)) != 1:
        raise ModelError(
            f"found {arrays.spelled(arrays.shape_of(value))} where one {wanted} (shape []) is needed. {advice}"
        )
    return items[0]


def one_number(value: Value) -> Term:
    return as_number(_only(value, "number", "Take an element, as in x[0], or use sum, norm or @."))


def one_condition(value: Value) -> Term:
    return as_predicate(_only(value, "condition", "Write all(...) or any(...) around a comparison of arrays."))


class Visitor:
    """Evaluates the parts of one tree."""

    def __init__(self, names: Names, text: bytes, local: Local) -> None:
        self._names, self._text, self._local = names, text, local

    def value(self, node: ast.expr) -> Value:
        if (rule := _RULES.get(type(node))) is None:
            raise self._refusal(node)
        found = rule(self, node)
        if self._local and isinstance(found, Term):  # Inside a call or a generator, which may be repeated.
            value, defined = found  # A constant such as sqrt(2) may be evaluated in full, to see where it is defined.
            self._names.charge(size(value) if value.constant else NODE + len(value.args) + len(defined.args))
        return found

    def _source(self, node: ast.expr) -> str:
        return self._text[node.col_offset : node.end_col_offset].decode().replace(syntax.ESCAPE, "")

    def _refusal(self, node: ast.expr) -> ModelError:
        found = self._source(node)[:80]
        return ModelError(f"{found!r} is not allowed. {syntax.advice(found)}")

    def _name(self, node: ast.Name) -> Value:
        return self._names.lookup(node.id, self._local)

    def _constant(self, node: ast.Constant) -> Value:
        if isinstance(node.value, bool):
            return Term(TRUE if node.value else g.FALSE)
        if isinstance(node.value, int | float):
            return Term(g.const(syntax.decimal(self._source(node))))
        raise self._refusal(node)

    def _binary(self, node: ast.BinOp) -> Value:
        if is_sum(node):
            return self._sum(node)
        if isinstance(node.op, ast.MatMult):
            return arrays.product(self.value(node.left), self.value(node.right), self._names.charge)
        if type(node.op) not in _BINARY:
            raise self._refusal(node)

        def apply(*terms: Term) -> Term:
            left, right = map(as_number, terms)
            result = _BINARY[type(node.op)](left.value, right.value)
            if result.defined is not TRUE:
                fractional = isinstance(node.op, ast.Pow) and not right.value.integer
                self._names.note_domain(result.defined, self._source(node), fractional)
            if left.defined is TRUE and right.defined is TRUE:
                return result
            return Term(result.value, g.all_of(left.defined, right.defined, result.defined))

        return elementwise(self._names, apply, [self.value(node.left), self.value(node.right)])

    def _sum(self, node: ast.expr) -> Value:
        """A long sum is a deep tree, so this walks down it without recursion, and on through any running sums."""
        weights: list[g.Rational] = []
        values: list[Value] = []
        passed: set[str] = set()
        waiting: list[tuple[g.Rational, ast.expr, Visitor, str | None]] = [(1, node, self, None)]
        while waiting:
            weight, node, visitor, definition = waiting.pop()
            name = node.id if isinstance(node, ast.Name) and node.id not in visitor._local else None
            try:
                if is_sum(node):
                    signed = ((weight, node.left), (weight if isinstance(node.op, ast.Add) else -weight, node.right))
                    waiting += [(*visitor._weighed(*part), visitor, definition) for part in signed]
                elif name and name not in passed and (tree := self._names.running_sum(name)):
                    passed.add(name)
                    waiting.append((weight, tree.root, Visitor(self._names, tree.text, {}), name))
                else:
                    weights.append(weight)
                    values.append(visitor.value(node))
            except ModelError as error:
                raise in_definition(definition, error) from None
        self._names.note_read(passed)
        return elementwise(self._names, lambda *terms: weighted_sum(weights, terms), values)

    def _weighed(self, sign: g.Rational, node: ast.expr) -> tuple[g.Rational, ast.expr]:
        """A term of a sum, with any leading number taken as its weight. That saves two nodes."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            number = node.left
            if isinstance(number, ast.Constant) and type(number.value) in (int, float):
                return sign * syntax.decimal(self._source(number)), node.right
        return sign, node

    def _unary(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Invert):
            raise self._refusal(node)
        operand = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            inner = one_condition(operand)
            return Term(g.negate(inner.value), inner.defined)
        sign = -1 if isinstance(node.op, ast.USub) else 1
        return elementwise(self._names, lambda term: weighted_sum([sign], [term]), [operand])

    def _comparison(self, node: ast.Compare) -> Value:
        if not all(type(op) in _COMPARISONS for op in node.ops):
            raise self._refusal(node)

        def apply(*terms: Term) -> Term:
            links = [
                Term(decide(_COMPARISONS[type(op)](a.value, b.value)), g.all_of(a.defined, b.defined))
                for op, (a, b) in zip(node.ops, pairwise(map(as_number, terms)), strict=True)
            ]
            return reduce(both, links)

        return elementwise(self._names, apply, list(map(self.value, (node.left, *node.comparators))))

    def _logic(self, node: ast.BoolOp) -> Value:
        tests = list(map(one_condition, map(self.value, node.values)))
        return conjunction(tests) if isinstance(node.op, ast.And) else disjunction(tests)

    def _choice(self, node: ast.IfExp) -> Value:
        test = one_condition(self.value(node.test))
        return elementwise(self._names, partial(choose, test), [self.value(node.body), self.value(node.orelse)])

    def _call(self, node: ast.Call) -> Value:
        if not isinstance(node.func, ast.Name):
            raise self._refusal(node)
        name = node.func.id
        if name in REDUCTIONS and len(node.args) == 1 and not self._names.defines_function(name):
            return self._reduction(name, node)
        if node.keywords:
            raise self._refusal(node)
        if name in ("min", "max"):
            _refuse_decimal_comma(node.args, self._text)
        return self._names.call(name, tuple(map(self.value, node.args)), self._local, self._source(node))

    def _reduction(self, name: str, node: ast.Call) -> Value:
        over_rows = isinstance(node.args[0], ast.GeneratorExp)
        if [keyword.arg for keyword in node.keywords] not in ([], [] if over_rows else ["axis"]):
            raise ModelError(f"{name} takes a generator, or an array and perhaps `axis`, as in {name}(A, axis=1).")
        value = self.value(node.args[0])
        axis = self._whole(node.keywords[0].value) if node.keywords else None
        if over_rows and name in ("min", "max") and len(shape := arrays.shape_of(value)) > 1:
            raise ModelError(f"{name} over a generator compares numbers, and these have {arrays.spelled(shape[1:])}.")
        return reduction(self._names, name, value, 0 if over_rows and name == "sum" else axis)

    def _list(self, node: ast.List) -> Value:
        first = node.elts[0] if len(node.elts) == 1 else None
        if isinstance(first, ast.BinOp) and _SIGNED_ENTRY.search(
            self._text, node.col_offset, first.right.col_offset + 1
        ):
            raise ModelError(f"{self._source(node)[:80]} is one entry. For several, put commas between them.")
        entries = [self.value(entry) for entry in node.elts]
        self._names.charge(sum(len(arrays.items_of(entry)) for entry in entries))
        return arrays.stack(entries)

    def _attribute(self, node: ast.Attribute) -> Value:
        if node.attr != "T":
            raise self._refusal(node)
        return self._charged(arrays.transposed(self.value(node.value)))

    def _subscript(self, node: ast.Subscript) -> Value:
        if isinstance(node.value, ast.List) and self._text[node.value.end_col_offset :].startswith(b" "):
            raise ModelError(f"{self._source(node)[:80]} would be an index. Put commas between the rows.")
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        value, index = self.value(node.value), tuple(map(self._index, parts))
        try:
            return self._charged(arrays.indexed(value, index))
        except ModelError as error:
            raise ModelError(f"{self._source(node)[:80]}: {error}") from None

    def _charged(self, value: Value) -> Value:
        self._names.charge(len(arrays.items_of(value)))
        return value

    def _index(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Slice):
            return slice(*(part and self._whole(part) for part in (node.lower, node.upper, node.step)))
        return [self._whole(entry) for entry in node.elts] if isinstance(node, ast.List) else self._whole(node)

    def _whole(self, node: ast.expr) -> int:
        match self.value(node):
            case Term(value, defined) if value.op == "const" and value.integer and defined is TRUE:
                return int(value.data)
        raise ModelError(
            f"{self._source(node)[:80]} must be a whole number that is constant. To choose by the state, use `if`."
        )

    def _generator(self, node: ast.GeneratorExp | ast.ListComp) -> Value:
        entries = [self._charged(inner.value(node.elt)) for inner in self._rounds(node.generators)]
        return arrays.stack(entries)

    def _rounds(self, clauses: Sequence[ast.comprehension]) -> Iterator["Visitor"]:
        """A visitor for each round of the `for` clauses, with their variables bound."""
        if not clauses:
            yield self
            return
        for row in self._rows(clauses[0].iter):
            self._names.charge(NODE)
            inner = Visitor(self._names, self._text, {**self._local, **self._bound(clauses[0].target, row)})
            if all(inner._passes(test) for test in clauses[0].ifs):
                yield from inner._rounds(clauses[1:])

    def _passes(self, test: ast.expr) -> bool:
        value, defined = one_condition(self.value(test))
        if value not in (TRUE, g.FALSE) or defined is not TRUE:
            raise ModelError(
                f"the filter {self._source(test)[:80]} must be constant. Put it in the entry: `a if c else b`."
            )
        return value is TRUE

    def _rows(self, node: ast.expr) -> Sequence[Any]:
        """What `for` runs over: values or, from zip, lists of them."""
        called = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
        if not isinstance(node, ast.Call) or called not in ("range", "zip") or self._names.defines_function(called):
            return arrays.rows(self._charged(self.value(node)))
        if node.keywords or not node.args:
            raise self._refusal(node)
        if called == "zip":
            columns = [self._rows(arg) for arg in node.args]
            if len(lengths := sorted(set(map(len, columns)))) > 1:
                raise ModelError(f"zip needs arrays with as many rows, and got {lengths[0]} and {lengths[-1]}.")
            return [list(row) for row in zip(*columns, strict=True)]
        ends = [self._whole(arg) for arg in node.args]
        if len(ends) > 3 or ends[2:] == [0] or max(map(abs, ends)) > arrays.MAX_SIZE:
            raise ModelError(
                f"range takes a stop, or a start, a stop and a step, up to the limit of {arrays.MAX_SIZE}."
            )
        self._names.charge(len(range(*ends)))
        return [Term(g.const(k)) for k in range(*ends)]

    def _bound(self, target: ast.expr, row: Any) -> dict[str, Value]:
        if isinstance(target, ast.Name) and not isinstance(row, list):
            return {target.id.removeprefix(syntax.ESCAPE): row}
        parts = row if isinstance(row, list) else arrays.rows(row) if isinstance(row, Array) else [row]
        if not isinstance(target, ast.Tuple) or len(target.elts) != len(parts):
            raise ModelError(f"`for {self._source(target)[:80]}` needs a name for each of the {len(parts)} in a row.")
        return {
            k: v for inner, part in zip(target.elts, parts, strict=True) for k, v in self._bound(inner, part).items()
        }


_RULES: dict[type, Callable[[Visitor, Any], Value]] = {
    ast.Name: Visitor._name,
    ast.Constant: Visitor._constant,
    ast.BinOp: Visitor._binary,
    ast.UnaryOp: Visitor._unary,
    ast.Compare: Visitor._comparison,
    ast.BoolOp: Visitor._logic,
    ast.IfExp: Visitor._choice,
    ast.Call: Visitor._call,
    ast.List: Visitor._list,
    ast.Attribute: Visitor._attribute,
    ast.Subscript: Visitor._subscript,
    ast.GeneratorExp: Visitor._generator,
    ast.ListComp: Visitor._generator,
}


def _refuse_decimal_comma(args: list[ast.expr], text: bytes) -> None:
    """max(x, 0,5) is valid Python, and is not what its writer means."""
    for left, right in pairwise(args) if len(args) > 2 else ():
        if re.fullmatch(rb"-?\d+,\d+", found := text[left.col_offset : right.end_col_offset]):
            raise ModelError(f"{found.decode()} is two arguments. For one, write a point; for two, add a space.")
