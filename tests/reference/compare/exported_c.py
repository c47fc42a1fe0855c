"""The exported C, compiled and put in front of the interpreter as the Python shield is."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import safeagent as sa
from safeagent.shield import Status
from safeagent.shield.export import export_c
from safeagent.shield.record import Event
from tests.reference.compare.shield import compare_episodes, states_to_try
from tests.reference.compare.trial import expect

FLAGS = ["-std=c99", "-O0", "-Wall", "-Werror", "-shared", "-fPIC"]
NO_ACTION = -1


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def state_and_parameters(system, row):
    return [address(row), address(row[-len(system.parameters) :])][: 1 + bool(system.parameters)]


class EpisodeInC:
    """As much of an episode's interface as the comparison uses."""

    def __init__(self, library, size, system, row):
        inputs = 0 if system.kind == "continuous" else len(system.inputs)  # Such a law is not held.
        self.library, self.memory, self.inputs = library, np.zeros(size, np.uint8), np.zeros(inputs)
        self._to_fill = address(self.inputs) if inputs else None
        self._note(library.shield_start(address(self.memory), *state_and_parameters(system, row)))

    def _note(self, status):
        if self.library.shield_violated(address(self.memory)):
            raise sa.Violation("in C", Event("violation", "in C", 0, ()))
        if status >= Status.NOT_FINITE:
            raise sa.OutsideRegion(f"in C: {Status(status).name}")
        self.done = status == Status.GOAL

    def filter(self, proposal):
        if (action := self.library.shield_filter(address(self.memory), proposal, self._to_fill)) == NO_ACTION:
            raise sa.OutsideRegion("in C: no action")
        return action

    def observe(self, state, samples=0):
        self._note(self.library.shield_observe(address(self.memory), address(state), ctypes.c_long(samples)))


def compare_c(promise, shield):
    trial = promise.trial
    with tempfile.TemporaryDirectory() as folder:
        size = export_c(shield, folder).episode_bytes
        built = subprocess.run(["cc", *FLAGS, "shield.c", "-lm", "-o", "shield.so"], cwd=folder, capture_output=True)
        expect(built.returncode == 0, "the C does not compile", errors=built.stderr.decode()[:1000])
        library = ctypes.CDLL(str(Path(folder) / "shield.so"))
    for state in states_to_try(promise, 20):
        measured, mask = trial.vector(state), np.zeros(len(shield.actions), np.uint8)
        library.shield_mask(*state_and_parameters(trial.system, measured), ctypes.c_ulong(0), address(mask))
        right = shield.allowed(measured) if shield.certified(measured) else np.zeros_like(mask)
        expect(np.all(mask == right), "the masks of C and Python differ", state=state, in_c=mask, in_python=right)
    compare_episodes(
        promise, lambda state: EpisodeInC(library, size, trial.system, state), shield.step_bound, held_inputs=False
    )
