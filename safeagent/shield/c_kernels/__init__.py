"""Kernels as C99, printed from the Python that numba compiles, so that each is written once and both round alike.

kinds        the types of values, and their declarations
primitives   what numba and `safeagent.compiling` provide, in C
expressions  the expressions of a kernel
functions    its statements, and the functions that it calls
data         a named tuple of arrays, as constants and a workspace

They take the part of Python that allocation-free kernels use, and raise NotImplementedError on anything else. Two
things are asked of the source: no index is negative, and no expression has two parts whose order matters.
"""
