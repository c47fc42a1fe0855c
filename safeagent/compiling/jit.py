"""The one way a kernel is compiled, and kept on disk."""

import hashlib
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from pickle import loads
from typing import Any

import numba
from numba.core import config
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from safeagent.compiling import first_run
from safeagent.compiling.fingerprint import called_by, fingerprint
from safeagent.compiling.lean import expressions, functions, pipeline, values
from safeagent.compiling.lean.pipeline import Lean
from safeagent.floating import ieee

_STRICT = {"nopython": True, "fastmath": False, "error_model": "numpy"}
# With some forty arrays in tuples, counting references would be half of a learner's running time.
_LEAN = {"_nrt": False, "no_cfunc_wrapper": True}
_TRANSLATION = (values, expressions, functions, pipeline)
_DIGEST_BYTES = hashlib.sha256().digest_size


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with strict IEEE arithmetic, without the GIL, and keep the result on disk."""
    return _cached(_Kernel(function, targetoptions=_STRICT | {"nogil": True}))


def _cached(compiled: "_Kernel") -> "_Kernel":
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder can be written.
        compiled._cache = _Cache(compiled)
    return compiled


def lean_kernel(function: Callable[..., Any]) -> Any:
    """As `kernel`, but it counts no references to its arrays, and so cannot make or return one."""
    return _cached(_lean(function, nogil=True))


def summing_kernel(function: Callable[..., Any]) -> Any:
    """As `lean_kernel`, but its sums may be reordered and fused, so that they vectorise.

    It is for a loop that calls nothing, and whose error bound holds in any order.
    """
    compiled = lean_kernel(function)
    compiled.targetoptions.update(fastmath={"reassoc", "contract"})
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """A small function that is compiled into each kernel that calls it, so that their loops vectorise."""
    compiled = subroutine(function)
    compiled.targetoptions.update(forceinline=True)
    return compiled


def subroutine(function: Callable[..., Any]) -> Any:
    """A function that kernels call and do not inline. It allocates nothing, and Python cannot call it."""
    return _lean(function, no_cpython_wrapper=True, forceinline=False)


def _lean(function: Callable[..., Any], **options: bool) -> "_Kernel":
    functions.text_of(sys.modules[function.__module__])
    return _Kernel(function, targetoptions=_STRICT | _LEAN | options, pipeline_class=Lean)


class _Kernel(CPUDispatcher):
    """Compiled even under NUMBA_DISABLE_JIT, which is for the user's own functions: ours use vectors and addresses."""

    def add_overload(self, result: Any) -> None:
        if self.targetoptions.get("no_cpython_wrapper"):
            self.overloads[result.signature.args] = result
        else:
            super().add_overload(result)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock, ieee(), ExitStack() as stack:
            config.reload_config()
            stack.callback(setattr, config, "DISABLE_JIT", config.DISABLE_JIT)
            config.DISABLE_JIT = 0
            if first_run.is_under_way():
                first_run.reached(self.py_func)
            elif isinstance(self._cache, _Cache) and tuple(signature) not in self.overloads:
                entry = self._cache.path(signature, self.targetctx.codegen())
                if not entry.exists():
                    stack.enter_context(first_run.compiling(entry, [part.py_func for part in called_by(self)]))
            return super().compile(signature)


class _Cache(FunctionCache):
    """One file for each compiled form of a kernel, in the folder that numba chooses.

    numba's own entries go stale when a callee or a constant in another file changes, are run even if damaged, and
    share an index that two processes can mix up. Here a file's name covers all that was compiled in, and the file
    starts with a checksum. One that cannot be read or written costs only the time to compile.
    """

    def __init__(self, compiled: _Kernel) -> None:
        super().__init__(compiled.py_func)
        self._kernel = compiled
        self._paths: dict[Any, Path] = {}

    def path(self, signature: Any, codegen: Any) -> Path:
        if (key := tuple(signature)) not in self._paths:
            tools = (numba.__version__, sys.implementation.cache_tag, codegen.magic_tuple(), *_TRANSLATION)
            name = f"{self._kernel.__name__}-{fingerprint(self._kernel, key, tools)}.nbc"
            self._paths[key] = Path(self.cache_path, name)
        return self._paths[key]

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # All that stored code needs. To refresh the context would take most of a second.
        try:
            stored = self.path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return self._impl.rebuild(context, loads(payload)) if hashlib.sha256(payload).digest() == digest else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        path, payload = self.path(signature, result.codegen), dumps(self._impl.reduce(result))
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
