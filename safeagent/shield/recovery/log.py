"""The plans of a run, written so that `safeagent check` can verify them again. See check/rules/recovery_log.py."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from safeagent.check.realtime.follow import HELD
from safeagent.check.rules.recovery_log import FORMAT, Decision, Header
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.recovery import state as s

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield


class PlanLog:
    """A file that any number of episodes write to, until it is closed."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._lock, self.numbers = file, threading.Lock(), itertools.count()

    def write(self, line: Header | Decision) -> None:
        with self._lock:
            if not self._file.closed:
                self._file.write(line.model_dump_json(exclude_defaults=True) + "\n")


class EpisodeLog:
    """It covers an episode for as long as the promise does. One that regains the promise counts as another."""

    def __init__(self, log: PlanLog) -> None:
        self._log, self._number, self._plans = log, next(log.numbers), 0.0

    def decided(self, memory: np.ndarray, at: s.Places, status: int) -> None:
        """After `filter`, in a state of this status."""
        run, action = memory[at.run :], int(memory[m.ACTION])
        is_new, self._plans = run[s.PLANS] != self._plans, run[s.PLANS]
        if status >= m.Status.GOAL or run[s.VIOLATED]:
            self._number = next(self._log.numbers)
        elif status != m.Status.RUNNING:
            actions = run[at.actions :][: int(run[s.LENGTH]) * is_new].astype(int).tolist()
            decision = Decision(
                episode=self._number,
                state=memory[at.row : at.inputs].tolist(),
                single=bool(memory[m.ROUNDING]),
                action=None if action == HELD else action,
                inputs=memory[at.inputs : at.after_inputs].tolist() if action == HELD else None,
                plan=[(own, len(list(group))) for own, group in itertools.groupby(actions)],
            )
            self._log.write(decision)


@contextmanager
def log_plans(shield: Shield, path: str | Path) -> Iterator[None]:
    """Write each decision of the episodes that start within this block, with its plan. A copy of one is not logged."""
    if getattr(shield, "recovery", None) is None or shield.log is not None:
        raise ModelError("only a Shield with recovery has plans to log, and it writes one log at a time.")
    settings = shield.recovery_settings
    with Path(path).open("w", encoding="utf-8") as file:
        shield.log = PlanLog(file)
        name, tolerance = shield.formulation.name, float(settings.tolerance)
        shield.log.write(Header(format=FORMAT, model=name, recovery=settings.most, tolerance=tolerance))
        try:
            yield
        finally:
            shield.log = None
