"""A shield's rule as machine code and tables. Each part is made on first use, and is valid in one process only."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.certificate import Certificate
from safeagent.check.rules.chance import deviations_for_inputs
from safeagent.floating import ieee
from safeagent.numeric.assembly import MachineCode
from safeagent.shield import kernels
from safeagent.shield import memory as m
from safeagent.shield.blocks import BLOCK, WIDTH
from safeagent.shield.continuous import HeldInputs
from safeagent.shield.machine import FLOAT32, FLOAT64, any_vector, assemble, entry_point
from safeagent.shield.masks import fill_masks, mask_bits
from safeagent.shield.memory import SINGLE
from safeagent.shield.program import Program, program
from safeagent.shield.reading import StateReader
from safeagent.shield.rule import Rule
from safeagent.shield.table import Table, tabulate

Array = np.ndarray
_MOST_MASKS = 1024


class _Masks(dict[int, Array]):
    """From bits to booleans by action. `lru_cache` would add a tenth to `Shield.allowed`."""

    def __init__(self, actions: int) -> None:
        self._places = np.arange(actions)

    def __missing__(self, bits: int) -> Array:
        if len(self) >= _MOST_MASKS:
            self.clear()
        return self.setdefault(bits, bits >> self._places & 1 > 0)


class CompiledRule(StateReader, ABC):
    """The part of a `Shield` that episodes and kernels run."""

    certificate: Certificate | None

    @cached_property
    @abstractmethod
    def rule(self) -> Rule: ...

    @cached_property
    @ieee()
    def program(self) -> tuple[Program, int]:
        return program(self.rule)

    @cached_property
    @ieee()
    def cells(self) -> list[Table]:
        return [tabulate(proof, self.formulation.core) for proof in self.rule.proofs]

    @ieee()
    def _assembled(self, names: Container[str], width: int) -> tuple[list[MachineCode | None], Array]:
        """The machine code of these functions, which must be kept alive, and the addresses of all."""
        code = [
            assemble(function, self.rule.layout.size, width) if function and name in names else None
            for name, function in self.program[0]._asdict().items()
        ]
        return code, np.array([own.address if own else 0 for own in code], np.int64)

    @cached_property
    def _code(self) -> tuple[list[MachineCode | None], Array]:
        return self._assembled(Program._fields, 1)

    @cached_property
    def _wide_code(self) -> tuple[list[MachineCode | None], Array]:
        return self._assembled(("place", "test", "retest", "mask"), WIDTH)

    @cached_property
    def wide_step(self) -> tuple[list[MachineCode | None], Array]:
        """For `passing`, which leaves to others whatever must be worked out thoroughly."""
        return self._assembled(set(Program._fields) - {"retest", "relaw", "mask"}, WIDTH)

    @cached_property
    def _one_mask(self) -> tuple[Callable[..., int], Callable[..., int], Array, dict[int, Array]]:
        double, single = (entry_point(mask_bits, self.tables, any_vector(t), 0.0, 0.0) for t in (FLOAT64, FLOAT32))
        return double, single, self.tables, _Masks(len(self.actions))

    @cached_property
    def tables(self) -> Array:
        """For the functions of `safeagent.shield.kernels`. It is valid in this process, while the shield lives."""
        return kernels.pack(self._code[1].tolist(), self.program[1], self.rule.layout, self.cells)

    @cached_property
    @ieee()
    def held_inputs(self) -> HeldInputs:
        """Everything that `filter` needs for inputs, compiled. An episode asks for it before its loop begins."""
        return HeldInputs(self.rule, self.tables, deviations_for_inputs(self.certificate) if self.certificate else None)

    def memory(self, episodes: int | None = None) -> Array:
        """A fresh memory for the kernels, or a row for each of several episodes."""
        return np.zeros(self.rule.layout.size if episodes is None else (episodes, self.rule.layout.size))

    def tosses(self, memory: Array) -> Any:
        """Whether a memory, or each of several, is due a new coin. Held inputs share one for the time of an action."""
        return memory[..., m.SAMPLES_HELD] % self.formulation.core.samples == 0

    def _mask_bits(self, state: Array, single: bool, step: float, spent: float) -> int:
        """As `mask_bits`, and 0 for several states."""
        if state.ndim > 1 or single != (state.itemsize == 4):
            return 0
        for_doubles, for_singles, _, _ = self._one_mask
        return (for_singles if single else for_doubles)(self.tables, state, step, spent)

    @ieee()
    def _masks(self, states: Array, single: bool, step: float, spent: float) -> tuple[Array, int]:
        masks = np.empty((*states.shape[:-1], len(self.actions)), bool)
        memories, paths = np.zeros((BLOCK // WIDTH, self.rule.layout.size, WIDTH)), np.empty((2, BLOCK), np.int64)
        memories[:, m.STEP], memories[:, m.SPENT] = step, spent
        memories[:, m.ROUNDING] = SINGLE * single
        flat = states.astype(float, copy=False).ravel()
        return masks, fill_masks(self.tables, self._wide_code[1], memories.ravel(), paths, flat, masks.ravel())
