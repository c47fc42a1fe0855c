"""Kernels that allocate nothing."""

from safeagent.jit import lean_inline as lean_inline
from safeagent.jit import lean_kernel as lean_kernel
