"""Two settings that every rigorous bound rests on, and that belong to the process rather than to us.

The floating-point mode is a thread's own, and a new thread inherits it. `torch.set_flush_denormal(True)` changes it,
and so does loading a library that was built with `-ffast-math`. Arb's precision is one setting for the whole process.
"""

import ctypes
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Read, and not written as literals, so that Python can neither fold the probe nor parse it in a wrong mode.
_LEAST_NORMAL = sys.float_info.min
_UNDER_HALF_ULP = sys.float_info.epsilon / 4
_OVER_HALF_ULP = 3 * _UNDER_HALF_ULP
_FENV_BYTES = 128  # Room for any C library's fenv_t. The largest has 32.

_arb_lock = threading.RLock()


class WrongFloatingMode(RuntimeError):
    """The thread does not compute as IEEE 754 does by default, and could not be made to."""


def is_ieee() -> bool:
    """Whether this thread keeps subnormal numbers, as results and as operands, and rounds to nearest."""
    return _LEAST_NORMAL * 0.5 * 2.0 == _LEAST_NORMAL and 1.0 + _UNDER_HALF_ULP == 1.0 < 1.0 + _OVER_HALF_ULP


@functools.cache
def _fenv() -> tuple[ctypes.CDLL, Any]:
    """The C library, and its FE_DFL_ENV: the address of a constant on macOS, and -1 in glibc and musl."""
    if sys.platform not in ("linux", "darwin"):
        raise _refusal()
    library = ctypes.CDLL(None)  # Python itself links the C mathematics library.
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)


def _refusal() -> WrongFloatingMode:
    return WrongFloatingMode(
        "This thread flushes tiny numbers to zero or does not round to nearest, and its mode could not be reset, "
        "so no bound would be rigorous. Undo the call that changed it, such as torch.set_flush_denormal(True), "
        "or use safeagent in a process of its own."
    )


class ieee:
    """Compute in IEEE 754's default mode: `with ieee():` around a block, or `@ieee()` on a function.

    A thread that was in another mode is put back into it afterwards. Threads that start inside inherit the default
    mode; work that is handed to an older thread needs a guard of its own. Raises WrongFloatingMode if the mode
    cannot be had.
    """

    __slots__ = ("_found",)

    def __enter__(self) -> None:
        self._found: Any = None
        if is_ieee():
            return
        library, default = _fenv()
        found = ctypes.create_string_buffer(_FENV_BYTES)
        if library.fegetenv(found):
            raise _refusal()
        library.fesetenv(default)
        if not is_ieee():
            library.fesetenv(found)
            raise _refusal()
        self._found = found

    def __exit__(self, *_: object) -> None:
        if self._found is not None:
            _fenv()[0].fesetenv(self._found)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if inspect.isgeneratorfunction(inspect.unwrap(function)):
            raise TypeError(f"{function.__name__} is a generator, which runs after its call. Guard what it computes.")

        @functools.wraps(function)
        def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if is_ieee():
                return function(*arguments, **keywords)
            with ieee():
                return function(*arguments, **keywords)

        return guarded


@contextmanager
def arb_precision(bits: int) -> Iterator[None]:
    """Have Arb work to this many bits, one thread at a time, and then put the user's setting back.

    A thread that is not ours can still change it meanwhile. Balls then grow or shrink and stay rigorous, so whoever
    turns a ball into doubles must round outward without assuming a precision.
    """
    from flint import ctx

    with _arb_lock, ctx.workprec(bits):
        yield
