"""How arrays, rationals, expressions and formulations are written in a certificate's JSON."""

import base64
import math
import zlib
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from safeagent.model import graph as g
from safeagent.model.formulation import Formulation


class InvalidCertificate(ValueError):
    """The certificate is damaged, is about something else, or does not prove what it says."""


def _pack(dtype: str, array: np.ndarray) -> dict[str, Any]:
    # The first bytes of all entries, then the second bytes, and so on: short mantissas then compress to nothing.
    planes = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).reshape(-1, np.dtype(dtype).itemsize).T
    return {"shape": list(array.shape), "data": base64.b64encode(zlib.compress(planes.tobytes())).decode()}


def entries(packed: dict[str, Any]) -> int | None:
    """How many numbers a packed array says that it holds. None if it is not one."""
    shape = packed.get("shape")
    sizes = isinstance(shape, list) and len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
    return math.prod(packed["shape"]) if sizes and "data" in packed else None


def _unpack(dtype: str, packed: dict[str, Any]) -> np.ndarray:
    count, width = entries(packed), np.dtype(dtype).itemsize
    if count is None:
        raise ValueError("an array needs its data, and a list of sizes as its shape")
    stream, rest = zlib.decompressobj(), base64.b64decode(packed["data"], validate=True)
    planes = np.empty((count, width), np.uint8)
    for plane in planes.T if count else ():  # One at a time, so that no second copy is held.
        if len(raw := stream.decompress(rest, count)) < count:
            raise ValueError("an array's data does not fit its shape")
        plane[:], rest = np.frombuffer(raw, np.uint8), stream.unconsumed_tail
    if stream.decompress(rest, 1) or not stream.eof:
        raise ValueError("an array's data does not fit its shape")
    array = (planes != 0 if dtype == "?" else planes.view(dtype)).reshape(packed["shape"])
    array.flags.writeable = False
    return array


def _rational(text: Any) -> Fraction:
    top, _, bottom = str(text).partition("/")
    return Fraction(int(top), int(bottom or 1))


def _numbers(rows: Any) -> tuple[g.Expr, ...]:
    roots = tuple(g.decode(rows))
    if any(root.op in g.PREDICATES for root in roots):  # No arithmetic has a meaning for x + true.
        raise ValueError("a condition stands where a number is needed")
    return roots


def _reader(read: Callable[[Any], Any]) -> PlainValidator:
    def checked(value: Any) -> Any:
        try:
            return read(value)
        except (TypeError, LookupError, ArithmeticError, AttributeError, RecursionError, zlib.error) as error:
            raise ValueError(f"malformed entry ({error})") from None

    return PlainValidator(checked)


Doubles = Annotated[np.ndarray, _reader(partial(_unpack, "<f8")), PlainSerializer(partial(_pack, "<f8"))]
Singles = Annotated[np.ndarray, _reader(partial(_unpack, "<f4")), PlainSerializer(partial(_pack, "<f4"))]
Integers = Annotated[np.ndarray, _reader(partial(_unpack, "<i4")), PlainSerializer(partial(_pack, "<i4"))]
Bytes = Annotated[np.ndarray, _reader(partial(_unpack, "i1")), PlainSerializer(partial(_pack, "i1"))]
Flags = Annotated[np.ndarray, _reader(partial(_unpack, "?")), PlainSerializer(partial(_pack, "?"))]
Exact = Annotated[Fraction, _reader(_rational), PlainSerializer(str)]
Graph = Annotated[tuple[g.Expr, ...], _reader(_numbers), PlainSerializer(g.encode)]
Embedded = Annotated[Formulation, _reader(lambda tables: Formulation(**tables)), PlainSerializer(Formulation.tables)]
