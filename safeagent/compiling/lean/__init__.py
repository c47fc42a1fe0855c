"""A quick way into numba for lean kernels, which allocate nothing.

numba takes each function through some thirty passes over its bytecode, and then has LLVM optimise it together with a
copy of all that it calls. The kernels of one proof have 250 functions, and that took 28 s. Here a kernel's syntax tree
is walked once, and LLVM sees the whole kernel once. What each operation means is still numba's to say: its type, its
conversions and its code all come from numba's tables.

values       the values of a function, and numba's operations on them
expressions  its expressions
functions    its statements, and the functions that it calls
pipeline     the result as numba's dispatcher wants it

Any syntax that is not listed there raises NotImplementedError. A variable must be set on every path that leads to a
use of it.
"""
