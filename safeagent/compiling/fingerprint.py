"""A digest of everything that is compiled into a kernel, from whichever module it comes.

Constants count by their values, so a kernel does not depend on the file that computed them. Functions and classes of
the package count with the whole of their file, which may also teach numba how to compile them.
"""

import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

_CONSTANTS = (int, float, complex, str, bytes, tuple, np.generic, np.ndarray)


def fingerprint(kernel: Dispatcher, *more: Any) -> str:
    """Changes with `kernel`, with whatever it calls or reads, and with `more`, such as the types of its arguments."""
    return _walk(kernel, more, {})


def called_by(kernel: Dispatcher) -> list[Any]:
    """The compiled functions that `kernel` may call, and itself."""
    seen: dict[Any, int] = {}
    _walk(kernel, (), seen)
    return [value for value in seen if isinstance(value, Dispatcher)]


def _walk(kernel: Dispatcher, more: tuple[Any, ...], seen: dict[Any, int]) -> str:
    packages = {"safeagent", kernel.py_func.__module__.partition(".")[0]}
    digest, waiting = hashlib.sha256(), [kernel, more]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Dispatcher | _Intrinsic | FunctionType | ModuleType | type):
            if value in seen:
                digest.update(b"again %d;" % seen[value])
                continue
            seen[value] = len(seen)
        label, parts = _describe(value, packages)
        digest.update(f"{len(label)} {label} {len(parts)};".encode())
        waiting += parts
    return digest.hexdigest()[:32]


def _describe(value: Any, packages: set[str]) -> tuple[str, list[Any]]:
    """A text for `value` itself, which is the same in every process, and the values that it is made of."""
    match value:
        case Dispatcher():
            return _source(value.py_func.__module__), [value.targetoptions, *_used_by(value.py_func, packages)]
        case _Intrinsic():
            return _source(value._defn.__module__), _used_by(value._defn, packages)
        case FunctionType() | type() if _is_ours(value, packages):
            # numba compiles such a function, or the operators of such a class, as its module has told it to.
            own = _used_by(value, packages) if isinstance(value, FunctionType) else [getattr(value, "_fields", None)]
            return value.__qualname__, [sys.modules[value.__module__], *own]
        case ModuleType() if _is_ours(value, packages):
            public = [item for name, item in vars(value).items() if not name.startswith("__")]
            return _source(value.__name__), [item for item in public if isinstance(item, (*_CONSTANTS, Dispatcher))]
        case CodeType():
            return value.co_code.hex(), [value.co_names, value.co_consts]
        case types.BaseTuple():
            return "tuple type", [getattr(value, "instance_class", None), *value.types]
        case tuple() | list():
            return repr(getattr(value, "_fields", None)), list(value)
        case dict():
            return "dict", list(value.items())
        case set() | frozenset():
            return "set", sorted(value, key=repr)
        case np.ndarray():
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}", []
        case types.Type():
            return value.name, [type(value)]
    if callable(value) and hasattr(value, "__name__"):
        return f"{getattr(value, '__module__', None)}.{value.__name__}", []
    return (value.__name__ if isinstance(value, ModuleType) else repr(value)), []


def _is_ours(value: FunctionType | ModuleType | type, packages: set[str]) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return module in sys.modules and module.partition(".")[0] in packages


def _used_by(function: Any, packages: set[str]) -> list[Any]:
    """A function's code, defaults and closure, the globals that it names, and what it names inside of those."""
    names = list(dict.fromkeys(_names(function.__code__)))
    used = [function.__code__, function.__defaults__, [cell.cell_contents for cell in function.__closure__ or ()]]
    scopes, opened = [function.__globals__], set[Any]()
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if isinstance(value, ModuleType | type) and value not in opened and _is_ours(value, packages):
                opened.add(value)
                scopes.append(vars(value))
            used.append(value.__name__ if isinstance(value, ModuleType) else value)
    return used


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@cache
def _source(module: str) -> str:
    path = getattr(sys.modules[module], "__file__", None)
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path else module
