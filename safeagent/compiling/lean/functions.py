"""The statements of a function, and the functions that it calls. Each is written once for given types of arguments."""

import ast
import builtins
import inspect
import operator
from collections import ChainMap
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import RETCODE_OK, errcode_t, excinfo_ptr_t

from safeagent.compiling import first_run
from safeagent.compiling.lean.expressions import RESULT, Expressions, Path
from safeagent.compiling.lean.values import Known, Operations, Term, Value, begin, is_compound


class Source(NamedTuple):
    function: FunctionType
    inline: bool


class Written(NamedTuple):
    """As in numba, it takes a place for its result and one for an exception, and returns a status."""

    function: Any
    result: Any  # A numba type.
    raises: bool


class Loop(NamedTuple):
    repeats: list[Path]
    leaves: list[Path]


class _Widened(Exception):
    """A loop gave a variable a wider type than it came in with, so the function must be written again."""


@cache
def text_of(module: ModuleType) -> str:
    """Ask for it on import. An upgrade may replace the file before a kernel is first used."""
    return inspect.getsource(module)


@cache
def _definitions(module: ModuleType) -> dict[int, ast.FunctionDef]:
    """By the line on which each begins."""
    found = (node for node in ast.walk(ast.parse(text_of(module))) if isinstance(node, ast.FunctionDef))
    return {min([node.lineno, *(line.lineno for line in node.decorator_list)]): node for node in found}


class Unit:
    """One LLVM module. `source_of` says which callees are written into it. It gives None for those left to numba."""

    def __init__(self, context: Any, module: Any, source_of: Callable[[Any], Source | None]) -> None:
        self.context, self.module, self.source_of = context, module, source_of
        self._written: dict[tuple[Source, tuple[Any, ...]], Written] = {}

    def function(self, source: Source, kinds: tuple[Any, ...]) -> Written:
        if (source, kinds) not in self._written:
            first_run.reached(source.function)
            self._written[source, kinds] = self._write(source, kinds)
        return self._written[source, kinds]

    def _write(self, source: Source, kinds: tuple[Any, ...]) -> Written:
        own = [self.context.get_value_type(kind) for kind in kinds]
        passed = [each.as_pointer() if is_compound(each) else each for each in own]
        signature = ir.FunctionType(errcode_t, [cgutils.voidptr_t, excinfo_ptr_t.as_pointer(), *passed])
        function = ir.Function(self.module, signature, self.module.get_unique_name(f"lean.{source.function.__name__}"))
        function.linkage = "internal"
        function.attributes.add("alwaysinline" if source.inline else "noinline")
        for argument, each in zip(function.args[2:], own, strict=True):
            if is_compound(each) and not source.inline:  # So that its fields are read before a loop, and not in it.
                argument.add_attribute("noalias")
                argument.attributes.dereferenceable = self.context.get_abi_sizeof(each)
        carried: dict[tuple[ast.stmt, str], Any] = {}
        python: Any = source.function  # To mypy, a field that holds a function is a method.
        while True:
            try:
                return _Function(self, python, function, kinds, carried).write()
            except _Widened:
                function.blocks.clear()

    def call(self, caller: Operations, source: Source, arguments: list[Term]) -> Term:
        builder, context = caller.builder, self.context
        written = self.function(source, tuple(map(caller.kind, arguments)))
        compound = [is_compound(context.get_value_type(caller.kind(term))) for term in arguments]
        passed = [caller.address(x) if own else caller.code(x) for x, own in zip(arguments, compound, strict=True)]
        place = cgutils.alloca_once(builder, context.get_value_type(written.result))
        places = [builder.bitcast(place, cgutils.voidptr_t), builder.function.args[1]]
        status = builder.call(written.function, [*places, *passed])
        if written.raises:
            with builder.if_then(builder.icmp_signed("!=", status, RETCODE_OK), likely=False):
                builder.ret(status)
        return Known(None) if written.result == types.none else caller.at(written.result, place)


class _Function(Expressions):
    """`carried` has, by loop and variable, each type that an earlier try found to be wider than it came in with."""

    def __init__(
        self, unit: Unit, source: FunctionType, function: Any, kinds: tuple[Any, ...], carried: dict[Any, Any]
    ) -> None:
        super().__init__(unit.context, begin(function))
        self._unit, self._source, self._carried = unit, source, carried
        self._tree = _definitions(inspect.getmodule(source))[source.__code__.co_firstlineno]
        self._loops: list[Loop] = []
        self._returns: list[Path] = []
        cells = zip(source.__code__.co_freevars, source.__closure__ or (), strict=True)
        names = ChainMap({name: cell.cell_contents for name, cell in cells}, source.__globals__, vars(builtins))
        self.scope = {name: names[name] for name in (*source.__code__.co_names, *names.maps[0]) if name in names}
        for name in source.__code__.co_varnames:  # An unset variable must not be taken for a global.
            self.scope.pop(name, None)
        given = zip(self._tree.args.args, kinds, function.args[2:], strict=True)
        self.variables = {
            name.arg: Value(kind, code, is_compound(self.context.get_value_type(kind))) for name, kind, code in given
        }

    def write(self) -> Written:
        if self._block(self._tree.body):
            self._statement(ast.Return())
        raises = any(isinstance(block.terminator, ir.Ret) for block in self.builder.function.blocks)
        result = self.value(self.joined_result(self._returns))
        if result.kind != types.none:
            code = self.code(result)
            self.builder.store(code, self.builder.bitcast(self.builder.function.args[0], code.type.as_pointer()))
        self.builder.ret(RETCODE_OK)
        return Written(self.builder.function, result.kind, raises)

    def call(self, function: Any, arguments: list[Term]) -> Term:
        source = self._unit.source_of(function)
        return self.apply(function, *arguments) if source is None else self._unit.call(self, source, arguments)

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether the path goes on after them."""
        for node in statements:
            try:
                if not self._statement(node):
                    return False
            except Exception as error:
                error.add_note(f"in {self._source.__code__.co_filename}, line {node.lineno}")
                raise
        return True

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, term in zip(targets, [self.term(value) for value in values], strict=True):
                    self._assign(target, term)
            case ast.Assign(targets, value):
                term = self.term(value)
                for target in targets:
                    self._assign(target, term)
            case ast.AnnAssign(target, _, value):
                self._assign(target, self.term(value))
            case ast.AugAssign(target, sign, value):
                read, write = self._place(target)
                if isinstance(self.kind(old := read()), types.Array):
                    raise NotImplementedError("a lean kernel has no arithmetic on whole arrays")
                write(self.operate(sign, old, self.term(value)))
            case ast.Expr(value):
                self.term(value)
            case ast.If(test, then, otherwise):
                sides = zip(self.fork(self.term(test)), (then, otherwise), strict=True)
                return self.join([self.here() for paths, side in sides if self.join(paths) and self._block(side)])
            case ast.While(test, body, []):
                return self._loop(node, lambda: self.term(test), lambda: self._block(body))
            case ast.For(_, _, _, []):
                return self._for(node)
            case ast.Continue() | ast.Break():
                loop = self._loops[-1]
                (loop.leaves if isinstance(node, ast.Break) else loop.repeats).append(self.here())
                return False
            case ast.Return(value):
                term = self.term(value)
                self._returns.append(Path(self.builder.block, {RESULT: term}))
                return False
            case ast.Raise(ast.Call(ast.Name(name), [ast.Constant(message)], [])):
                self.context.call_conv.return_user_exc(self.builder, self.scope[name], (message,))
                return False
            case _:
                raise NotImplementedError(f"a lean kernel cannot have {ast.unparse(node)}")
        return True

    def _place(self, target: ast.expr) -> tuple[Callable[[], Term], Callable[[Term], object]]:
        """How to read it, and how to write it."""
        match target:
            case ast.Name(name):
                return lambda: self.variables[name], lambda new: self.variables.update({name: new})
            case ast.Attribute(value, name):
                owner = self.term(value)
                return lambda: self.attribute(owner, name), lambda new: self.set_attribute(owner, name, new)
            case ast.Subscript(value, position):
                whole, index = self.term(value), self.term(position)
                return lambda: self.item(whole, index), lambda new: self.apply(operator.setitem, whole, index, new)
        raise NotImplementedError(f"a lean kernel cannot assign to {ast.unparse(target)}")

    def _assign(self, target: ast.expr, term: Term) -> None:
        if not isinstance(target, ast.Tuple):
            self._place(target)[1](term)
        elif isinstance(kind := self.kind(term), types.BaseTuple) and len(kind) == len(target.elts):
            for index, element in enumerate(target.elts):
                self._assign(element, self.part(term, index))
        else:
            raise TypeError(f"{kind} does not unpack into {ast.unparse(target)}")

    def _for(self, node: ast.For) -> bool:
        counter = f"the counter of {id(node)}"
        bounds, element = self._counted(node.iter)
        kind = self.typing.resolve_function_type(range, tuple(map(self.kind, bounds)), {}).return_type.dtype
        first, last, step = (Value(kind, self.code(bound, kind)) for bound in bounds)
        beyond = ast.Gt() if isinstance(bounds[2], Known) and bounds[2].value < 0 else ast.Lt()
        self.variables[counter] = first

        def body() -> bool:
            index = self.variables[counter]
            following = self.builder.add(self.code(index), step.code, flags=["nsw" if kind.signed else "nuw"])
            self.variables[counter] = Value(kind, following)
            self._assign(node.target, element(index))
            return self._block(node.body)

        return self._loop(node, lambda: self.operate(beyond, self.variables[counter], last), body, counter)

    def _counted(self, source: ast.expr) -> tuple[list[Term], Callable[[Term], Term]]:
        """The start, stop and step of a counter, and what a loop over `source` gets at each count."""
        if isinstance(source, ast.Call) and ast.unparse(source.func) == "range":
            given = [self.term(bound) for bound in source.args]
            if given[2:] and not isinstance(given[2], Known):
                raise NotImplementedError("the step of a range must be a constant")
            return [*(given if given[1:] else [Known(0), *given]), Known(1)][:3], lambda index: index
        whole = self.value(self.term(source))
        bounds = [Known(0), self.apply(len, whole), Known(1)]
        if not isinstance(whole.kind, types.UniTuple):
            return bounds, lambda index: self.item(whole, index)
        kind, start = whole.kind.dtype, self.address(whole)
        return bounds, lambda index: self.at(kind, cgutils.gep_inbounds(self.builder, start, 0, self.code(index)))

    def _loop(self, node: ast.stmt, test: Callable[[], Term], body: Callable[[], bool], *counters: str) -> bool:
        stores = (part for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        changed = {*counters, *(part.id for part in stores)}
        before, head = self.here(), self.builder.append_basic_block()
        kinds = {
            name: self._carried.get((node, name), self.kind(term))
            for name, term in before.variables.items()
            if name in changed
        }
        kinds = {name: kind for name, kind in kinds.items() if kind is not None}
        phis = self.enter(head, kinds, {name: term for name, term in before.variables.items() if name not in changed})
        goes_on, ends = self.fork(test())
        self._loops.append(loop := Loop([before], ends))
        if self.join(goes_on) and body():
            loop.repeats.append(self.here())
        self._loops.pop()
        for name, kind in kinds.items():
            ends_of_turns = [self.kind(path.variables[name]) for path in loop.repeats if name in path.variables]
            wide = self.typing.unify_types(kind, *ends_of_turns) if len(ends_of_turns) == len(loop.repeats) else None
            if wide != kind:
                self._carried[node, name] = wide
                raise _Widened
        for path in loop.repeats:
            self.lead(path, head, kinds, phis)
        return self.join(loop.leaves)
