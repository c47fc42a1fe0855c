"""Two more kinds of function for lean kernels."""

from collections.abc import Callable
from typing import Any

from numba import types

from safeagent.compiling.jit import subroutine


def procedure(function: Callable[..., Any]) -> Any:
    """A subroutine that is compiled once. numba otherwise makes a copy for each literal argument that it is given."""
    compiled = subroutine(function)
    template = compiled.get_call_template
    compiled.get_call_template = lambda arguments, named: template(tuple(map(types.unliteral, arguments)), named)
    return compiled


def view(function: Callable[..., Any]) -> Any:
    """A function that returns a part of an array. A lean kernel allows that only if numba itself inlines it."""
    compiled = subroutine(function)
    compiled.targetoptions.update(inline="always")
    return compiled
