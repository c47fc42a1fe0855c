"""Writing LLVM functions whose every value is a vector of lanes, and turning them into machine code."""

from __future__ import annotations

import hashlib
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache

import llvmlite.binding as llvm
import numpy as np

REAL, WHOLE, TRUTH = "double", "i64", "i1"
_LONGEST = 10_000  # Instructions. Optimising more takes minutes, and leaves a wide network's code no faster.
_ASSEMBLING = threading.Lock()
_SUFFIX = {REAL: "f64", WHOLE: "i64", TRUTH: "i1"}
_COMPARISONS = {
    REAL: {"<": "fcmp olt", "<=": "fcmp ole", "==": "fcmp oeq"},  # All are false for NaN.
    WHOLE: {"<": "icmp slt", "<=": "icmp sle", "==": "icmp eq"},
}


@dataclass(frozen=True)
class Value:
    """One number or truth for each lane. Operators write the instruction of the same meaning."""

    code: Code
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.code.vector(self.kind)} {self.name}"

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.kind)

    def _apply(self, instruction: str, other: Operand, kind: str | None = None) -> Value:
        return self.code.pure(kind or self.kind, f"{instruction} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> Value:
        return self._apply("fadd" if self.kind == REAL else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("fsub" if self.kind == REAL else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("fmul" if self.kind == REAL else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("fdiv", other)

    def __neg__(self) -> Value:
        return self.code.pure(REAL, f"fneg {self}")

    def __and__(self, other: Operand) -> Value:
        return self._apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._apply("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._apply("xor", other)

    def __invert__(self) -> Value:
        return self ^ True

    def __lshift__(self, other: Operand) -> Value:
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._apply("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._apply(_COMPARISONS[self.kind]["<"], other, TRUTH)

    def __le__(self, other: Operand) -> Value:
        return self._apply(_COMPARISONS[self.kind]["<="], other, TRUTH)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def equals(self, other: Operand) -> Value:
        return self._apply(_COMPARISONS[self.kind]["=="], other, TRUTH)

    def select(self, then: Value, otherwise: Operand) -> Value:
        return self.code.pure(then.kind, f"select {self}, {then}, {then.like(otherwise)}")

    def cast(self, instruction: str, kind: str) -> Value:
        return self.code.pure(kind, f"{instruction} {self} to {self.code.vector(kind)}")

    def call(self, function: str, *others: Operand) -> Value:
        """One of LLVM's intrinsic functions of reals, such as "sqrt" or "fmuladd"."""
        code, arguments = self.code, [self, *map(self.like, others)]
        vector = code.vector(REAL)
        name = code.declare(vector, f"llvm.{function}.v{code.width}f64", [vector] * len(arguments))
        return code.pure(REAL, f"call {vector} {name}({', '.join(map(str, arguments))})")

    def call_library(self, function: str) -> Value:
        """A function of the C library that LLVM has no intrinsic for, lane by lane."""
        code, result = self.code, self
        name = code.declare(REAL, function, [REAL])
        for lane in range(code.width):
            argument = code.write(f"extractelement {self}, i64 {lane}")
            value = code.write(f"call {REAL} {name}({REAL} {argument})")
            result = code.pure(REAL, f"insertelement {result}, {REAL} {value}, i64 {lane}")
        return result

    def at_most(self, limit: Operand) -> Value:
        """The lesser of the two. A NaN on the left stays."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).select(self.like(limit), self)


Operand = Value | float


@dataclass(frozen=True)
class Slot:
    """A value that changes as a loop runs."""

    code: Code
    kind: str
    name: str

    def get(self) -> Value:
        return Value(self.code, self.kind, self.code.write(f"load {self.code.vector(self.kind)}, ptr {self.name}"))

    def set(self, value: Value) -> None:
        self.code.lines.append(f"store {value}, ptr {self.name}")


class Code:
    """A function being written. `parameters` is its signature in LLVM's words, such as "ptr %x, i64 %n"."""

    def __init__(self, parameters: str, width: int) -> None:
        self.parameters, self.width = parameters, width
        self.lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, None] = {}
        self._known: dict[str, str] = {}

    def vector(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def write(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def pure(self, kind: str, instruction: str) -> Value:
        """An instruction without side effects, which is therefore written only once."""
        return Value(self, kind, self.once(instruction, lambda: self.write(instruction)))

    def once(self, key: str, write: Callable[[], str]) -> str:
        """The name that `write` gives. It is not called if the code has surely been through it, for this `key`."""
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def declare(self, result: str, name: str, parameters: list[str]) -> str:
        self._declarations[f"declare {result} @{name}({', '.join(parameters)})"] = None
        return f"@{name}"

    def constant(self, number: float, kind: str = REAL) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if kind == REAL else str(int(number))
        return Value(self, kind, f"splat ({kind} {text})")

    def spread(self, scalar: str, kind: str = WHOLE) -> Value:
        """A scalar, such as a parameter, in every lane."""
        first = self.pure(kind, f"insertelement {self.vector(kind)} poison, {kind} {scalar}, i64 0")
        return self.pure(kind, f"shufflevector {first}, {first}, {self.vector('i32')} zeroinitializer")

    def table(self, numbers: np.ndarray) -> str:
        """The name of a constant array of these doubles."""
        data = np.ascontiguousarray(numbers, np.float64).tobytes()
        name, text = f"@table.{hashlib.sha256(data).hexdigest()}", "\\" + data.hex("\\")
        self._declarations[f'{name} = private constant [{len(data)} x i8] c"{text}", align 8'] = None
        return name

    def array(self, length: int) -> str:
        """The name of room for so many values, on the stack."""
        name = f"%s{len(self._slots)}"
        self._slots.append(f"{name} = alloca [{length} x {self.vector(REAL)}]")
        return name

    def entry(self, array: str, index: int | str) -> str:
        """Where an `array` keeps a value, for a load or a store."""
        return f"ptr {self.pure('ptr', f'getelementptr {self.vector(REAL)}, ptr {array}, i64 {index}').name}"

    def slot(self, value: Value) -> Slot:
        slot = Slot(self, value.kind, f"%s{len(self._slots)}")
        self._slots.append(f"{slot.name} = alloca {self.vector(value.kind)}")
        slot.set(value)
        return slot

    def return_if(self, address: str) -> None:
        """Leave the function at once if the integer at this address, which another thread may set, is not zero."""
        flag = self.write(f"load volatile i64, ptr {address}")
        raised, label = self.write(f"icmp ne i64 {flag}, 0"), f"leave{len(self.lines)}"
        self.lines += [f"br i1 {raised}, label %{label}, label %{label}.not", f"{label}:", "ret void", f"{label}.not:"]

    def _some(self, truth: Value) -> str:
        some = self.declare(TRUTH, f"llvm.vector.reduce.or.v{self.width}i1", [self.vector(TRUTH)])
        return self.write(f"call i1 {some}({truth})")

    @contextmanager
    def if_some(self, truth: Value) -> Iterator[None]:
        """Run the body, in all lanes, only if `truth` holds in one. It passes its results on in slots."""
        taken, label, known = self._some(truth), f"if{len(self.lines)}", dict(self._known)
        self.lines += [f"br i1 {taken}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        self._known = known

    @contextmanager
    def repeat(self, running: Slot) -> Iterator[None]:
        """Repeat the body for as long as `running` is true in some lane."""
        label, known = f"loop{len(self.lines)}", dict(self._known)
        self.lines += [f"br label %{label}", f"{label}:"]
        again = self._some(running.get())
        self.lines += [f"br i1 {again}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield
        self.lines += [f"br label %{label}", f"{label}.end:"]
        self._known = known

    @contextmanager
    def count(self, limit: str, stride: int = 1) -> Iterator[str]:
        """Run the body for each scalar in range(0, limit, stride)."""
        label, known = f"count{len(self.lines)}", dict(self._known)
        self._slots.append(f"%{label}.index = alloca i64")
        self.lines += [f"store i64 0, ptr %{label}.index", f"br label %{label}", f"{label}:"]
        index = self.write(f"load i64, ptr %{label}.index")
        again = self.write(f"icmp slt i64 {index}, {limit}")
        self.lines += [f"br i1 {again}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield index
        following = self.write(f"add i64 {index}, {stride}")
        self.lines += [f"store i64 {following}, ptr %{label}.index", f"br label %{label}", f"{label}.end:"]
        self._known = known

    @contextmanager
    def rows(self, count: str) -> Iterator[Rows]:
        """Run the body on `count` rows of some arrays, a row in each lane."""
        with self.count(count, self.width) as first:
            lanes = Value(self, WHOLE, f"<{', '.join(f'i64 {lane}' for lane in range(self.width))}>")
            # Spare lanes repeat the last row, so they need no mask and cannot prolong a loop.
            yield Rows((self.spread(first) + lanes).at_most(self.spread(count) - 1))

    def finish(self) -> MachineCode:
        head = f'define void @run({self.parameters}) nounwind "prefer-vector-width"="512" {{'
        # Threads that race to compile one function must get one MachineCode, or the loser's address would dangle.
        with _ASSEMBLING:
            return _assemble("\n".join([*self._declarations, head, *self._slots, *self.lines, "ret void", "}"]))


@dataclass(frozen=True)
class Rows:
    """Access to each lane's row in C-contiguous arrays of 8-byte items."""

    index: Value

    def _places(self, array: str, column: int, columns: int) -> tuple[Code, Value, Value]:
        code = self.index.code
        places = code.pure("ptr", f"getelementptr i64, ptr {array}, {self.index * columns + column}")
        return code, places, code.constant(True, TRUTH)

    def load(self, array: str, kind: str = REAL, column: int = 0, columns: int = 1) -> Value:
        code, places, every = self._places(array, column, columns)
        vector, name = code.vector(kind), f"llvm.masked.gather.v{code.width}{_SUFFIX[kind]}.v{code.width}p0"
        gather = code.declare(vector, name, [code.vector("ptr"), "i32", code.vector(TRUTH), vector])
        return Value(code, kind, code.write(f"call {vector} {gather}({places}, i32 8, {every}, {vector} poison)"))

    def store(self, array: str, value: Value, column: int = 0, columns: int = 1) -> None:
        code, places, every = self._places(array, column, columns)
        name = f"llvm.masked.scatter.v{code.width}{_SUFFIX[value.kind]}.v{code.width}p0"
        scatter = code.declare("void", name, [code.vector(value.kind), code.vector("ptr"), "i32", code.vector(TRUTH)])
        code.lines.append(f"call void {scatter}({value}, {places}, i32 8, {every})")


@dataclass(frozen=True)
class MachineCode:
    """A function at `address`, which is valid in this process for as long as this object lives."""

    engine: llvm.ExecutionEngine
    address: int


@cache
def processor() -> tuple[str, llvm.FeatureMap]:
    """The name and the features of the processor that code is made for."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features()


def register_lanes() -> int:
    """How many doubles one of this processor's vector registers holds."""
    features = processor()[1]
    return 8 if features.get("avx512f") else 4 if features.get("avx") else 2


def has_fma() -> bool:
    """Whether the processor multiplies and adds with one rounding. Only x86 lists this, since only there may it not."""
    return bool(processor()[1].get("fma", True))


@lru_cache(maxsize=64)
def _assemble(text: str) -> MachineCode:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    level = 2 if text.count("\n") < _LONGEST else 0
    name, features = processor()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=name, features=features.flatten(), opt=level, jit=True
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return MachineCode(engine, engine.get_function_address("run"))
