"""Kernels that allocate nothing, and so need not count references to their arrays.

With some forty arrays in tuples, that counting was half of a learner's running time and of its compile time.
"""

from collections.abc import Callable
from typing import Any

from safeagent.jit import inline, kernel


def lean_kernel(function: Callable[..., Any]) -> Any:
    """As `kernel`. It cannot make or return an array."""
    compiled = kernel(function)
    compiled.targetoptions.update(_nrt=False, no_cfunc_wrapper=True)
    return compiled


def lean_inline(function: Callable[..., Any]) -> Any:
    """As `inline`, for lean kernels alone: Python cannot call it."""
    compiled = inline(function)
    compiled.targetoptions.update(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)
    return compiled
