"""The one way a kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with strict IEEE arithmetic, without the GIL, and keep the result on disk.

    numba notices a change only in the kernel's own file, so after editing a callee elsewhere, touch the caller.
    """
    options = {"nogil": True, "fastmath": False, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A small scalar function that kernels call. It is compiled into them, so that their loops vectorise."""
    return numba.njit(fastmath=False, error_model="numpy", forceinline=True)(function)
