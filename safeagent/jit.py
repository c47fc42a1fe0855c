"""The one way a kernel is compiled."""

import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba


@cache
def _sources(name: str) -> frozenset[int]:
    """Checksums of a module, and of every module of compiled code that it draws on."""
    module = sys.modules[name]
    homes = {
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        for value in vars(module).values()
    }
    rooms = ("safeagent.check.", "safeagent.numeric.", "safeagent.ll.", "safeagent.shield.", "safeagent.agents.")
    used = [_sources(home) for home in homes if isinstance(home, str) and home.startswith(rooms) and home != name]
    return frozenset({zlib.crc32(Path(module.__file__ or "").read_bytes())}).union(*used)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with strict IEEE arithmetic, without the GIL, and keep the result on disk."""
    options = {"nogil": True, "fastmath": False, "error_model": "numpy"}
    # numba notices a change only in the kernel's own file. The name of its cache entry covers its callees' files.
    function.__qualname__ += f"_{sum(_sources(function.__module__)):x}"
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A small scalar function that kernels call. It is compiled into them, so that their loops vectorise."""
    return numba.njit(fastmath=False, error_model="numpy", forceinline=True)(function)
