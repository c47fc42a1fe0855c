"""The names of a formulation, and expressions in them, read into the graph. Nothing is ever evaluated as Python."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from safeagent.budget import consult
from safeagent.model import arrays, syntax
from safeagent.model import graph as g
from safeagent.model.arrays import Array, Value
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.expression import (
    NODE,
    Local,
    Visitor,
    elementwise,
    in_definition,
    is_sum,
    one_condition,
    one_number,
    reduction,
    size,
)
from safeagent.model.functions import BUILT_IN, REDUCTIONS, Term, as_number, as_predicate, choose, weighted_sum
from safeagent.model.graph import TRUE, Expr
from safeagent.model.networks import Network
from safeagent.model.networks.layers import Evaluation
from safeagent.model.syntax import identifier as identifier

# Calls, generators and arrays can make a short text stand for an endless graph, so their work is charged for.
# A larger formulation may spend more.
MAX_WORK = 400_000
_WORK_PER_CHARACTER = 6
_WORK_PER_VARIABLE = 500
_CALLS_PER_NETWORK = 200
_TERMS_PER_WORK = 16  # Of a definition's sum, or of the condition on its domain, which are copied when it is read.
_MAX_OPEN = 16  # Definitions on Python's stack at once.
_CHAIN = 6  # So many open definitions are taken for the end of a long chain.

NETWORK = "(...)"  # Among the definitions, a network's table stands under its name and this.
FUNCTIONS = (*BUILT_IN, "where", *(name for name in REDUCTIONS if name not in BUILT_IN))

_PLAIN = {"0": Term(g.ZERO), "1": Term(g.ONE)}  # What most keys default to.
_CONSTANTS = {"pi": g.PI, "π": g.PI, "true": g.TRUE, "false": g.FALSE}
_FOREIGN = {
    "e": "Write exp(1).",
    "t": "The time since the start is `time`.",
    "inf": "inf may only be a bound of a range.",
    "ln": "Write log.",
    "pow": "Write a ** b.",
    "sat": "Write clip(x, low, high).",
    "log10": "Write log(x) / log(10).",
    "dot": "Write a @ b.",
    "transpose": "Write A.T.",
    "T": "Write a transpose as A.T.",
    "array": "Write the list alone: [a, b].",
    "Matrix": "Write the list of rows alone: [[a, b], [c, d]].",
    "range": "range may only follow `for ... in`.",
    "zip": "zip may only follow `for ... in`.",
}

Source = str | list[Any]  # An expression, or nested lists of them.
Call = tuple[str, tuple[Value, ...]]


class Operation(NamedTuple):
    """Something that was written and does not always have a value."""

    text: str
    fractional_power: bool


class _Postponed(Exception):
    """Calls at the end of a long chain of definitions. They are made first, and the chain is then tried again."""


class Scope:
    """The names of one formulation. Definitions are read on first use, so they may come in any order.

    `variables` has each element of an array under its own name, such as p[0], row by row. `usual` holds names that,
    like pi, have their meaning only if the user has given them no other. `assumed` has, for the name of a function or
    of an argument, the condition on its value outside which a call is undefined.
    """

    def __init__(
        self,
        variables: Mapping[str, Expr],
        definitions: Mapping[str, Any],
        usual: Mapping[str, Expr] | None = None,
        assumed: Mapping[str, Callable[[Expr], Expr]] | None = None,
    ) -> None:
        self.operators: dict[str, Callable[[Term], Term]] = {}  # rate and next, once there are dynamics.
        self.domains: dict[Expr, Operation] = {}  # By the condition that each needs, in the order of reading.
        self._constants = _CONSTANTS | dict(usual or {})
        self._assumed = assumed or {}
        self._names = _gathered(variables)
        self._definitions: dict[str, tuple[tuple[str, ...], Source]] = {}
        self._networks: dict[str, tuple[Network, int | None]] = {}  # With the one output that the name stands for.
        self._evaluations: dict[tuple[Network, tuple[Term, ...]], Evaluation] = {}
        self._trees: dict[str, syntax.Tree | syntax.Row] = {}
        self._values: dict[Call, Value] = {}
        self._units: dict[tuple[tuple[str, Value], ...], dict[str, Value]] = {}  # What the rows of a layer share.
        self._open: list[str] = []
        self._summed: set[str] = set()  # The definitions that were read as part of a longer sum.
        self._work_left = MAX_WORK + _WORK_PER_VARIABLE * len(variables)
        for key, source in definitions.items():
            if not isinstance(source, Mapping):
                with located(f"define.{key}"):
                    name, parameters = syntax.signature(key)
                    self._require_new(name)
                    self._definitions[name] = (parameters, source)
                    self._allow_for(source)
        for key, source in definitions.items():
            if isinstance(source, Mapping):
                with located(f"networks.{key.removesuffix(NETWORK)}"):
                    self._add_network(identifier(key.removesuffix(NETWORK)), Network.from_table(source))

    def _require_new(self, name: str) -> None:
        if name in self._names or name in self._definitions or name in self._networks:
            raise ModelError(f"{name} is declared twice. Rename one of them.")

    def _add_network(self, name: str, network: Network) -> None:
        self._work_left += _CALLS_PER_NETWORK * network.size
        outputs = [f"{name}_{k + 1}" for k in range(network.outputs)] if network.outputs > 1 else [name]
        for k, output in enumerate(outputs):
            self._require_new(output)
            self._networks[output] = (network, k)
        self._networks.setdefault(name, (network, None))

    def _allow_for(self, source: Source) -> None:
        self._work_left += _WORK_PER_CHARACTER * len(str(source))

    def number(self, source: Source) -> Term:
        return one_number(self.value(source))

    def predicate(self, source: Source) -> Term:
        return one_condition(self.value(source))

    def term(self, text: str) -> Term:
        """A number or a condition."""
        value = self.value(text)
        return value if isinstance(value, Term) else one_number(value)

    def value(self, source: Source) -> Value:
        if isinstance(source, str) and source in _PLAIN:
            return _PLAIN[source]
        self._allow_for(source)
        waiting: dict[Call, None] = {}
        while True:
            try:
                if not waiting:
                    return self._evaluate(source, {})
                self._expand(*next(reversed(waiting)))
                waiting.popitem()
            except _Postponed as postponed:
                if (call := postponed.args[0]) in waiting:
                    raise ModelError(f"circular definition: {call[0]} needs itself, through many others.") from None
                waiting[call] = None
            except RecursionError:
                self._open.clear()
                raise ModelError("an expression is nested too deeply. Name its parts under [define].") from None

    def arguments(self, text: str) -> list[Term]:
        """The numbers that a network is given in a call with these arguments."""
        return [as_number(item) for part in syntax.arguments(text) for item in arrays.items_of(self.value(part))]

    def require_valid_definitions(self) -> None:
        """Even those that nothing uses. One that takes arguments must at least be well formed."""
        for name, (parameters, source) in self._definitions.items():
            if parameters:
                with located(f"define.{name}"):
                    self._require_readable(source)
            elif (name, ()) not in self._values and name not in self._summed:
                self.value(name)

    def _require_readable(self, source: Source) -> None:
        if isinstance(source, list):
            for entry in source:
                self._require_readable(entry)
        elif source not in self._trees:
            syntax.read(source)

    def declares(self, name: str) -> bool:
        """Whether `name` is a variable, or a definition that takes no arguments."""
        return name in self._names or (name in self._definitions and not self._definitions[name][0])

    def defines_function(self, name: str) -> bool:
        return name in self._networks or (name in self._definitions and bool(self._definitions[name][0]))

    def running_sum(self, name: str) -> syntax.Tree | None:
        """The tree of `name`, if that is a sum in a chain, whose terms the sum that reads it may take as its own.

        Building every partial sum would take quadratic time. One that is needed again is built after all.
        """
        if len(self._open) < _CHAIN or name in self._open or name in self._summed or (name, ()) in self._values:
            return None
        parameters, source = self._definitions.get(name, ((), None))
        if parameters or not isinstance(source, str):
            return None
        try:
            tree = self._trees[source] = self._trees.get(source) or syntax.read(source)
        except ModelError as error:
            raise in_definition(name, error) from None
        return tree if isinstance(tree, syntax.Tree) and is_sum(tree.root) else None

    def note_read(self, definitions: Collection[str]) -> None:
        self._summed.update(definitions)

    def charge(self, work: int) -> None:
        consult()
        self._work_left -= work
        if self._work_left < 0:
            raise ModelError(
                "with every call written out, this is beyond the limit of size. "
                "Nest definitions with arguments, generators, rate() and next() less deeply, or use smaller arrays."
            )

    def note_domain(self, condition: Expr, text: str, fractional_power: bool = False) -> None:
        self.domains.setdefault(condition, Operation(text, fractional_power))

    def lookup(self, name: str, local: Local) -> Value:
        name = name.removeprefix(syntax.ESCAPE)
        if name in local or name in self._names:
            return local.get(name) or self._names[name]
        if name in self._definitions:
            return self._expand(name, ())
        if name in self._constants:
            return Term(self._constants[name])
        if name in FUNCTIONS or name in self._networks:
            raise ModelError(f"{name} is a function. Write {name}(...).")
        raise _unknown("name", name, [*self._definitions, *local, *self._names, "pi"])

    def call(self, name: str, args: tuple[Value, ...], local: Local, text: str) -> Value:
        name = name.removeprefix(syntax.ESCAPE)
        if name in self._definitions and (self._definitions[name][0] or not self._is_supplied(name)):
            return self._expand(name, args)
        if name in self._networks:
            return self._with_assumptions(self._network(name, args), {}, name)
        if name in REDUCTIONS and (len(args) == 1 or name not in BUILT_IN):
            _require_count(name, 1, args)
            return reduction(self, name, args[0])
        if name == "where":
            _require_count(name, 3, args)
            return elementwise(self, lambda test, a, b: choose(as_predicate(test), a, b), args)
        if name in BUILT_IN:
            count, function = BUILT_IN[name]
            _require_count(name, max(len(args), 2) if name in REDUCTIONS else count, args)
            return elementwise(self, lambda *terms: self._applied(function, terms, text), args)
        if name in self.operators:
            _require_count(name, 1, args)
            return elementwise(self, lambda term: self._operated(name, term, text), args)
        if name in ("rate", "next"):
            raise ModelError("rate(e) needs [flow] and next(e) needs [step], and the dynamics cannot use them.")
        if isinstance(local.get(name) or self._names.get(name), Array):
            raise ModelError(f"{name} is an array. Its first element is {name}[0].")
        if name in local or name in self._names or name in self._constants:
            raise ModelError(f"{name} is not a function. Write {name} alone, or {name} * (...) for a product.")
        raise _unknown("function", name, [*self._definitions, *self._networks, *FUNCTIONS])

    def _is_supplied(self, name: str) -> bool:
        return name in FUNCTIONS or name in self._networks

    def _applied(self, function: Callable[..., Term], terms: tuple[Term, ...], text: str) -> Term:
        value, defined = function(*map(as_number, terms))
        if defined is not TRUE:
            self.note_domain(defined, text)
        return Term(value, g.all_of(*(term.defined for term in terms), defined))

    def _operated(self, name: str, term: Term, text: str) -> Term:
        if (name, (term,)) not in self._values:
            self.charge(size(*term))
            value, defined = self.operators[name](as_number(term))
            if defined is not TRUE:
                self.note_domain(defined, text)
            self._values[name, (term,)] = Term(value, defined)
        return one_number(self._values[name, (term,)])

    def _network(self, name: str, args: tuple[Value, ...]) -> Value:
        network, output = self._networks[name]
        terms = tuple(as_number(item) for arg in args for item in arrays.items_of(arg))
        if len(terms) != network.inputs:
            raise ModelError(f"{name} takes {network.inputs} numbers, and was given {len(terms)}.")
        if (network, terms) not in self._evaluations:
            self.charge(network.size)
            self._evaluations[network, terms] = network.at(terms)
        evaluation = self._evaluations[network, terms]
        with located(name):
            if output is not None:
                return evaluation.output(output)
            return Array((network.outputs,), tuple(map(evaluation.output, range(network.outputs))))

    def _expand(self, name: str, args: tuple[Value, ...]) -> Value:
        if (known := self._values.get((name, args))) is not None:
            return known
        parameters, source = self._definitions[name]
        _require_count(name, len(parameters), args)
        if name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise ModelError(f"circular definition: {cycle}. Define one of them without the others.")
        if len(self._open) >= _MAX_OPEN:
            raise _Postponed((name, args))
        consult()
        self._open.append(name)
        try:
            local = dict(zip(parameters, args, strict=True))
            value = self._evaluate(source, local)
            if isinstance(value, Term) and not parameters:
                self.charge((len(value.value.args) + len(value.defined.args)) // _TERMS_PER_WORK)
        except ModelError as error:
            raise in_definition(name, error) from None
        finally:
            del self._open[-1:]
        self._values[name, args] = value = self._with_assumptions(value, local, name) if args else value
        return value

    def _with_assumptions(self, result: Value, arguments: Local, name: str) -> Value:
        """The result of a call, left undefined where it or an argument is not as [assume] says."""
        assumed = [(key, value) for key, value in (*arguments.items(), (name, result)) if key in self._assumed]
        if not assumed:
            return result
        holds = g.all_of(
            *(self._assumed[k](as_number(t).value) for k, value in assumed for t in arrays.items_of(value))
        )
        self.note_domain(holds, f"{name}(...), by what is assumed of {assumed[0][0]},")
        return elementwise(self, lambda term: Term(term.value, g.all_of(term.defined, holds)), [result])

    def _evaluate(self, source: Source, local: Local) -> Value:
        if isinstance(source, list):
            return arrays.stack([self._evaluate(entry, local) for entry in source])
        tree = self._trees.get(source) or syntax.read(source)
        if local:
            self._trees[source] = tree
        if isinstance(tree, syntax.Tree):
            return Visitor(self, tree.text, local).value(tree.root)
        return self._row(tree, source, local)

    def _row(self, row: syntax.Row, text: str, local: Local) -> Value:
        if row.function is None and len(row.terms) == 1 and not row.terms[0][1]:
            return Term(g.const(row.terms[0][0]))
        units = self._units.setdefault(tuple(local.items()), {"": Term(g.ONE)})
        for _, unit in row.terms:
            if unit not in units:
                name, *inner = re.findall(r"\w+", unit)
                args = tuple(self.lookup(arg, local) for arg in inner)
                units[unit] = self.call(name, args, local, unit) if args else self.lookup(name, local)
        weights, values = [weight for weight, _ in row.terms], [units[unit] for _, unit in row.terms]
        if local:
            sums = [v.value for v in values if isinstance(v, Term) and v.value.op == "sum"]
            self.charge(len(values) + sum(len(node.args) for node in sums) + 4 * NODE)
        total = elementwise(self, lambda *terms: weighted_sum(weights, terms), values)
        return total if row.function is None else self.call(row.function, (total,), local, text)


def _gathered(variables: Mapping[str, Expr]) -> dict[str, Value]:
    """`variables`, with the elements of each array put together under its name."""
    groups: dict[str, list[tuple[str, Term]]] = defaultdict(list)
    for element, node in variables.items():
        name, _, index = element.partition("[")
        groups[name].append((index, Term(node)))
    found = {}
    for name, members in groups.items():
        shape = tuple(int(place) + 1 for place in re.findall(r"\d+", members[-1][0]))
        if math.prod(shape) != len(members):
            raise ModelError(f"some elements of {name} are missing. Give all of them, row by row.")
        found[name] = arrays.shaped(shape, [term for _, term in members])
    return found


def _unknown(kind: str, name: str, known: list[str]) -> ModelError:
    return ModelError(f"unknown {kind} {name:.80}. {_FOREIGN.get(name) or suggest(name, known)}")


def _require_count(name: str, count: int, args: tuple[Value, ...]) -> None:
    if len(args) != count:
        product = "" if count else f" For a product, write {name} * (...)."
        raise ModelError(f"{name} takes {count} argument{'s' * (count != 1)}, and was given {len(args)}.{product}")
