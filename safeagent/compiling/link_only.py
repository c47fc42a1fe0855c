"""A numba pipeline for functions that only kernels call, which stops before optimising and generating code.

numba does both for each function, together with a copy of all that it calls. So a function five calls deep is
compiled six times. Here it is compiled once, as part of the kernel that Python calls.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _NoEngine:
    """In place of the code generator, which numba asks to bind each function's Python environment."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def set_env(self, name: str, environment: Any) -> None:
        """These functions touch no Python object."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Unfinished(JITCodeLibrary):
    never_inline = False

    @property
    def codegen(self) -> Any:
        return _NoEngine(self._codegen)

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions if self.never_inline else ():
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """As numba does, which also sets up its passes anew for each function that is only declared."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        """Left to the kernel that links it."""

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class LinkOnly(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, args: Any, result: Any, flags: Any, locals: Any) -> None:
        library = _Unfinished(target.codegen(), "link only")
        library.never_inline = not flags.forceinline
        super().__init__(typing, target, library, args, result, flags, locals)
