"""Episodes with recovery, run in Python and again in the exported C, whose answers must be the same bit for bit."""

import subprocess
from pathlib import Path
from typing import Any

import numpy as np

import safeagent as sa
from safeagent.shield.export import export_c

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-DSHIELD_CHECK_BOUNDS"]
START, OBSERVE, ALLOWED, ACTION, INPUTS = range(5)

# A request is its kind, a number and a vector. An answer is a number, the inputs and the parameters.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
#include "shield.h"
int main(void)
{
    static shield_workspace w;
    shield_episode episode;
    double in[2 + SHIELD_STATES + SHIELD_PARAMETERS + SHIELD_INPUTS], out[1 + SHIELD_INPUTS + SHIELD_PARAMETERS];
    shield_prepare(&w);
    while (fread(in, sizeof in, 1, stdin)) {
        memset(out, 0, sizeof out);
        if (in[0] == 1) out[0] = shield_observe(&w, &episode, in + 2, (long)in[1]);
        if (in[0] == 2) out[0] = shield_allowed(&w, &episode, (int)in[1]);
        if (in[0] == 3) out[0] = shield_filter(&w, &episode, (int)in[1], out + 1);
        if (in[0] == 4) out[0] = shield_filter_inputs(&w, &episode, in + 2, out + 1);
#if SHIELD_PARAMETERS
        if (in[0] == 0) out[0] = shield_start(&w, &episode, in + 2, in + 2 + SHIELD_STATES);
        memcpy(out + 1 + SHIELD_INPUTS, shield_parameters(&episode), SHIELD_PARAMETERS * sizeof *out);
#else
        if (in[0] == 0) out[0] = shield_start(&w, &episode, in + 2);
#endif
        fwrite(out, sizeof out, 1, stdout);
    }
    return 0;
}
"""


class Recorded:
    """The calls of an episode, and of each later one that `start` begins, written down with their answers."""

    def __init__(self, shield: sa.Shield) -> None:
        self.shield, self._inputs = shield, len(shield.formulation.core.inputs)
        self.requests: list[np.ndarray] = []
        self.answers: list[np.ndarray] = []

    def note(self, kind: int, number: float, vector: Any, answer: float) -> None:
        request = np.zeros(2 + len(self.shield.states) + len(self.shield.parameters) + self._inputs)
        request[: 2 + len(vector)] = kind, number, *vector
        inputs = self.episode.inputs if kind >= ACTION else np.zeros(self._inputs)
        self.requests.append(request)
        self.answers.append(np.r_[answer, inputs, self.episode.parameters])

    def start(self, state: Any, parameters: dict[str, Any] | None = None) -> None:
        self.episode = self.shield.start(state, parameters=parameters)
        given = self.shield.formulation.elements("parameters", parameters or {})
        self.note(
            START, 0, [*state, *(given.get(name, np.nan) for name in self.shield.parameters)], self.episode.status
        )

    def observe(self, state: Any) -> None:
        self.episode.observe(state, 1)
        self.note(OBSERVE, 1, state, self.episode.status)

    def allowed(self) -> None:
        for action, allowed in enumerate(self.episode.allowed()):
            self.note(ALLOWED, action, [], allowed)

    def decided(self, proposal: Any) -> np.ndarray:
        """After the episode has filtered it. Returns the inputs."""
        action = -1 if self.episode.action is None else self.episode.action
        self.note(*((ACTION, proposal, []) if np.ndim(proposal) == 0 else (INPUTS, 0, proposal)), action)
        return self.episode.inputs

    def filter(self, proposal: Any) -> np.ndarray:
        self.episode.filter(proposal)
        return self.decided(proposal)

    def differences(self, folder: Path, flags: list[str], calls: int | None = None) -> int:
        """Of the first so many calls, how many the C answers otherwise. Raises if a sanitizer objects."""
        export_c(self.shield, folder)
        (folder / "main.c").write_text(DRIVER)
        subprocess.run(["cc", *STRICT, *flags, "main.c", "shield.c", "-lm", "-o", "main"], cwd=folder, check=True)
        requests, answers = np.array(self.requests[:calls]), np.array(self.answers[:calls])
        options = {"ASAN_OPTIONS": "detect_leaks=0"}  # There is no heap, and that check needs ptrace.
        done = subprocess.run(
            folder / "main", input=requests.tobytes(), stdout=subprocess.PIPE, env=options, check=True
        )
        return int((np.frombuffer(done.stdout).reshape(answers.shape) != answers).any(axis=1).sum())
