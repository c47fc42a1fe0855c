"""The values of a function, and numba's operations on them."""

from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils


class Known(NamedTuple):
    """A Python object that is the same in every call: a number, a tuple of them, a module or a function."""

    value: Any


class Value(NamedTuple):
    kind: Any  # Its numba type.
    code: Any  # The LLVM value,
    stored: bool = False  # or the address of that. Nothing changes it there.


Term = Known | Value


def is_compound(code_type: Any) -> bool:
    """Tuples and arrays are passed by their address. Word by word, a call would cost more than a small function."""
    return isinstance(code_type, ir.Aggregate)


def begin(function: Any) -> Any:
    """A builder, past a first block that is left to the places on the stack, which numba adds at that block's end.

    A place that came after an inlined call would be taken at run time. LLVM may then misalign the vectors of a call.
    """
    builder, body = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    return builder


@cache
def _typed(typing: Any, function: Any, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """numba's type for `function`, and its signature for these arguments."""
    own = function if isinstance(function, types.Type) else typing.resolve_value_type(function)
    if (signature := typing.resolve_function_type(own, kinds, {})) is None:
        raise TypeError(f"{function} does not take {kinds}")
    return own, signature


class Operations:
    """Writes instructions with `builder`, in numba's target `context`."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.typing, self.builder = context, context.typing_context, builder

    def value(self, term: Term) -> Value:
        if isinstance(term, Value):
            return term
        constant = int(term.value) if isinstance(term.value, IntEnum) else term.value
        kind = self.typing.resolve_value_type(constant)
        return Value(kind, self.context.get_constant_generic(self.builder, kind, constant))

    def kind(self, term: Term) -> Any:
        if isinstance(term, Value):
            return term.kind
        return types.int64 if isinstance(term.value, IntEnum) else self.typing.resolve_value_type(term.value)

    def code(self, term: Term, kind: Any = None) -> Any:
        """As an LLVM value, converted to `kind`."""
        value = self.value(term)
        code = self.builder.load(value.code) if value.stored else value.code
        return code if kind is None or kind == value.kind else self.context.cast(self.builder, code, value.kind, kind)

    def address(self, term: Term) -> Any:
        value = self.value(term)
        if value.stored:
            return value.code
        place = cgutils.alloca_once(self.builder, value.code.type)
        self.builder.store(value.code, place)
        return place

    def result(self, kind: Any, code: Any) -> Term:
        """What an operation gave. A named tuple is stored here, once, and not at each call that is given it."""
        if kind == types.none:
            return Known(None)
        value = Value(types.unliteral(kind), code)
        return Value(value.kind, self.address(value), True) if isinstance(kind, types.BaseNamedTuple) else value

    def at(self, kind: Any, address: Any) -> Value:
        stored = is_compound(self.context.get_value_type(kind))
        return Value(kind, address if stored else self.builder.load(address), stored)

    def apply(self, function: Any, *arguments: Term, receiver: Term | None = None) -> Term:
        """Any function that numba knows, such as `operator.add`, or a method of `receiver`."""
        own, signature = _typed(self.typing, function, tuple(map(self.kind, arguments)))
        wanted = signature.args
        if wanted and isinstance(wanted[-1], types.StarArgTuple | types.StarArgUniTuple):
            arguments = (*arguments[: len(wanted) - 1], self.pack(arguments[len(wanted) - 1 :]))
        codes = [self.code(*pair) for pair in zip(arguments, wanted, strict=True)]
        codes = codes if receiver is None else [self.code(receiver), *codes]
        return self.result(signature.return_type, self.context.get_function(own, signature)(self.builder, codes))

    def truth(self, term: Term) -> Any:
        return self.code(term if self.kind(term) == types.boolean else self.apply(bool, term))

    def pack(self, parts: tuple[Term, ...], named: type | None = None) -> Term:
        kind = types.BaseTuple.from_types([self.kind(part) for part in parts], named)
        return self.result(kind, self.context.make_tuple(self.builder, kind, [self.code(part) for part in parts]))

    def part(self, whole: Term, index: int) -> Term:
        """Of a tuple."""
        if isinstance(whole, Known):
            return Known(whole.value[index])
        index = range(len(whole.kind))[index]
        if whole.stored:
            return self.at(whole.kind[index], cgutils.gep_inbounds(self.builder, whole.code, 0, index))
        return Value(whole.kind[index], self.builder.extract_value(whole.code, index))

    def attribute(self, owner: Term, name: str) -> Term:
        if isinstance(owner, Known):
            return Known(getattr(owner.value, name))
        if isinstance(owner.kind, types.BaseNamedTuple):
            return self.part(owner, owner.kind.fields.index(name))
        if (kind := self.typing.resolve_getattr(owner.kind, name)) is None:
            raise AttributeError(f"{owner.kind} has no {name}")
        write = self.context.get_getattr(owner.kind, name)
        return self.result(kind, write(self.context, self.builder, owner.kind, self.code(owner), name))

    def set_attribute(self, owner: Term, name: str, new: Term) -> None:
        signature = self.typing.resolve_setattr(self.kind(owner), name, self.kind(new))
        codes = [self.code(*pair) for pair in zip((owner, new), signature.args, strict=True)]
        self.context.get_setattr(name, signature)(self.builder, codes)
