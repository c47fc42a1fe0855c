"""A shield with recovery behind the interface of `shield.kernels`, so that the compiled driver runs it as any other.

Such a shield has no tables to look up. The addresses in the relay's tables lead back into Python, where each run has
an episode. That costs a few microseconds a step, which is little beside a plan.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.agents import streams
from safeagent.agents.driver import Progress
from safeagent.model.errors import ModelError
from safeagent.numeric.simulator import Simulator
from safeagent.shield import Breach, OutsideRegion, Record, Shield, Status, Violation, kernels
from safeagent.shield import memory as m
from safeagent.shield.horizon.settings import ONLY_IN_EPISODES
from safeagent.shield.memory import Layout, usual_tolerance
from safeagent.shield.program import Program

Array = np.ndarray
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def for_simulator(shield: Shield, simulator: Simulator, **changes: Any) -> Shield:
    """One that raises where nothing is promised. Unless a tolerance was set, it excuses the simulator's error."""
    if shield.has_horizon:
        raise ModelError(ONLY_IN_EPISODES)
    settings: dict[str, Any] = shield.settings | {"fallback": None, "on_violation": "stop"} | changes
    if shield.tolerance is None and simulator.tolerance > float(usual_tolerance(shield.formulation.core)):
        settings["tolerance"] = simulator.tolerance
    assert shield.certificate is not None
    return shield if settings == shield.settings else Shield(shield.certificate, **settings)


class Relay:
    """Answers for the runs with these `numbers`, whose memories have this `layout` and whose true states are `states`.

    `strict` is `shield`, made `for_simulator`. The relay measures each state, and has the simulator's laws read that
    same measurement. It also moves the simulator's setpoints to where the shield has put them.
    """

    def __init__(
        self, shield: Shield, strict: Shield, simulator: Simulator, layout: Layout,
        seed: int, numbers: Sequence[int], progress: Progress, states: Array,
    ) -> None:  # fmt: skip
        self._shield, self._strict, self._layout, self._seed, self._numbers = shield, strict, layout, seed, numbers
        self._progress, self._states = progress, states
        self._episodes: list[Any] = [None] * len(numbers)  # None: nothing is promised.
        self._rngs: list[Any] = [None] * len(numbers)
        self._error: BaseException | None = None
        core, uncertain = simulator.core, [w.name for w in simulator.uncertain]
        self._told = np.flatnonzero([not x.hidden for x in core.states])
        self._setpoints = [core.names.index(name) for setpoint in core.setpoints for name in setpoint.states]
        self._sensors = [(k, uncertain.index(x.error.name), x) for k, x in enumerate(core.states) if x.sensor]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("tables", "_callbacks")}

    @cached_property
    def _callbacks(self) -> dict[str, Any]:
        answers = {"place": lambda run, memory: None, "observe": self._observe, "act": self._act}
        return {name: _CALLBACK(self._callback(answer)) for name, answer in answers.items()}

    @cached_property
    def tables(self) -> Array:
        """In place of `Shield.tables`. Call `raise_error` after each kernel that has used them."""
        addresses = [ctypes.cast(self._callbacks.get(name, 0), ctypes.c_void_p).value or 0 for name in Program._fields]
        return kernels.pack(addresses, 0, self._layout, [])

    def _callback(self, answer: Callable[[int, Array], None]) -> Callable[[int], None]:
        memories = self._progress.memory
        first, stride = memories.ctypes.data, memories.strides[0]

        def callback(address: int) -> None:
            run = (address - first) // stride
            try:
                answer(run, memories[run])
            except BaseException as error:  # It cannot pass through the kernel.
                self._error = self._error or error

        return callback

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _measure(self, run: int, first: bool) -> Array:
        """The states that the shield is told, and then the parameters, which are measured once in a trial."""
        measured, errors = self._states[run].copy(), self._progress.uncertain[run]
        for k, column, x in self._sensors:
            if first or not x.parameter:
                errors[column] = self._rngs[run].uniform(-1, 1) * float(x.sensor)
            measured[k] += errors[column]
        return measured[self._told]

    def _observe(self, run: int, memory: Array) -> None:
        shield, first, memory[m.BREACH] = self._shield, not memory[m.STEP], Breach.NONE
        if first:
            rng = streams.generator(self._seed, streams.RELAY, self._numbers[run], int(self._progress.trial[run]))
            self._episodes[run], self._rngs[run] = None, rng
        elif memory[m.ELAPSED] < shield.formulation.core.samples:
            return  # The trial has ended within an action.
        row = self._measure(run, first)
        if self._episodes[run] is not None:
            self._monitor(run, memory, row[: len(shield.states)])
        if self._episodes[run] is None and (shield.on_violation == "continue" or not memory[m.BROKEN]):
            try:
                self._episodes[run] = self._strict.start(row, self._rngs[run], Record(0))
            except OutsideRegion:
                memory[m.STATUS] = memory[m.STATUS] if memory[m.STATUS] >= m.OUTSIDE else Status.UNCERTIFIED
        if (episode := self._episodes[run]) is None:
            memory[self._layout.allowed] = np.arange(len(shield.actions)) == shield.fallback
        else:
            memory[self._layout.allowed], memory[m.STATUS] = episode.allowed(), episode.status

    def _monitor(self, run: int, memory: Array, state: Array) -> None:
        episode = self._episodes[run]
        try:
            episode.observe(state)
        except OutsideRegion as error:
            self._episodes[run], memory[m.STATUS] = None, episode.status
            if isinstance(error, Violation):
                memory[m.BREACH], memory[m.BROKEN] = Breach.LEFT if episode.status >= m.OUTSIDE else Breach.STRAYED, 1

    def _act(self, run: int, memory: Array) -> None:
        episode = self._episodes[run]
        memory[m.STEP], memory[m.PROMISED] = memory[m.STEP] + 1, episode is not None
        if episode is None:
            memory[m.ACTION] = self._shield.fallback
            return
        memory[m.ACTION] = episode.filter(int(memory[m.PROPOSAL]))
        for k in self._setpoints:  # The parameters come last.
            self._states[run, k] = episode.parameters[k - self._states.shape[1]]
