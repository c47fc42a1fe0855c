"""A lean kernel as numba's dispatcher wants it: a library of code, with a description of its entry."""

from typing import Any

from llvmlite import binding
from numba.core import typing
from numba.core.bytecode import FunctionIdentity
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, compile_result
from numba.core.environment import Environment
from numba.core.funcdesc import PythonFunctionDescriptor

from safeagent.compiling.lean.functions import Source, Unit
from safeagent.compiling.lean.values import Operations, begin


class _Library(JITCodeLibrary):
    """numba optimises three times over, to prune the counting of references. A lean kernel counts none."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = False  # It took a fifth of the time to compile, and made no kernel faster.
        options.loop_vectorization, options.slp_vectorization = True, False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _LinkOnly(_Library):
    """For a function that Python cannot call. The kernel that links it will optimise it, and make its code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _source_of(callee: Any) -> Source | None:
    """A function whose sums may be reordered is compiled apart, since that setting holds for a whole module."""
    if (
        getattr(getattr(callee, "_compiler", None), "pipeline_class", None) is not Lean
        or callee.targetoptions["fastmath"]
    ):
        return None
    return Source(callee.py_func, bool(callee.targetoptions.get("forceinline")))


class Lean(CompilerBase):
    def compile_extra(self, function: Any) -> Any:
        context, flags, kinds = self.state.targetctx, self.state.flags, tuple(self.state.args)
        library = (_LinkOnly if flags.no_cpython_wrapper else _Library)(context.codegen(), function.__qualname__)
        library.enable_object_caching()
        unit = Unit(context, library.create_ir_module(function.__qualname__), _source_of)
        source = Source(function, inline=True)
        with context.push_code_library(library):
            result = unit.function(source, kinds).result
            if context.data_model_manager[result].contains_nrt_meminfo():
                raise TypeError(f"{function.__name__} counts no references, so only lean code can get an array from it")
            identity = FunctionIdentity.from_function(function)
            entry = PythonFunctionDescriptor(
                native=True, modname=identity.modname, qualname=identity.func_qualname, doc="",
                unique_name=identity.unique_name, uid=identity.unique_id, mangler=context.mangler,
                args=identity.arg_names, kws=(), argtypes=kinds, restype=result, typemap=None, calltypes=None,
                inline=flags.forceinline,
            )  # fmt: skip
            _write_entry(unit, source, entry)
            context.post_lowering(unit.module, library)
            library.add_ir_module(unit.module)
            environment = Environment.from_fndesc(entry)
            if flags.no_cpython_wrapper:
                library.finalize()
                handle: Any = object()
            else:
                context.create_cpython_wrapper(library, entry, environment, None, release_gil=flags.release_gil)
                handle = context.get_executable(library, entry, environment)
        context.insert_user_function(handle, entry, [library])
        return compile_result(
            typing_context=self.state.typingctx, target_context=context, entry_point=handle, library=library,
            signature=typing.signature(result, *kinds), objectmode=False, lifted=(), fndesc=entry,
            environment=environment, metadata={}, reload_init=[], type_annotation="",
        )  # fmt: skip


def _write_entry(unit: Unit, source: Source, entry: Any) -> None:
    """The function in numba's own calling convention."""
    context, convention = unit.context, unit.context.call_conv
    context.declare_env_global(unit.module, context.get_env_name(entry))
    function = context.declare_function(unit.module, entry)
    caller = Operations(context, begin(function))
    codes = convention.decode_arguments(caller.builder, entry.argtypes, function)
    result = unit.call(caller, source, list(map(caller.result, entry.argtypes, codes)))
    convention.return_value(
        caller.builder, context.get_return_value(caller.builder, entry.restype, caller.code(result))
    )
