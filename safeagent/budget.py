"""The one budget of time and memory. Whoever starts a job sets it, and every long loop consults it.

Budgets nest, and an inner one never allows more than the one around it.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

T = TypeVar("T")

_LOOK_EVERY = 0.02  # Seconds between readings of the process's memory.
_HEADROOM = 0.1  # The share of the memory that is kept for what is allocated between two readings.
_LONGEST_WAIT = threading.TIMEOUT_MAX / 2
_TRIFLE = 2**20  # Bytes that are not worth a reading.


class OutOfBudget(Exception):
    """The job must stop, since its `resource` ran out."""

    resource: ClassVar[str]

    def __str__(self) -> str:
        return f"{self.resource.capitalize()} ran out."


class OutOfTime(OutOfBudget):
    resource = "time"


class OutOfMemory(OutOfBudget):
    resource = "memory"


@dataclass(eq=False)
class _Limits:
    deadline: float = math.inf  # On the clock of `now`.
    ceiling: float = math.inf  # On the resident bytes of the process.
    next_look: float = 0.0
    flag: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    timer: threading.Timer | None = None

    def expire(self) -> None:
        self.deadline, self.flag[0] = -math.inf, 1

    def set_timer(self) -> None:
        """It is set again when it rings, since the clock may have stood still."""
        if (left := self.deadline - now()) <= 0:
            return self.expire()
        self.timer = threading.Timer(min(max(left, _LOOK_EVERY), _LONGEST_WAIT), self.set_timer)
        self.timer.daemon = True
        self.timer.start()


@dataclass
class _Clock:
    lost: float = 0.0  # The seconds for which it has stood still.
    stopped_at: float | None = None


_clock = _Clock()
_UNLIMITED = _Limits()
_current = ContextVar("budget", default=_UNLIMITED)
_timer_lock = threading.Lock()
helpers: set[int] = set()  # The numbers of child processes whose memory counts as ours.


def now() -> float:
    """Seconds on the clock of all budgets."""
    stopped_at = _clock.stopped_at
    return time.monotonic() - _clock.lost if stopped_at is None else stopped_at


@contextmanager
def clock_stopped() -> Iterator[None]:
    """While kernels are compiled, so that the first run on a machine gives the same answer as the next."""
    if _clock.stopped_at is not None:
        yield
        return
    _clock.stopped_at = stopped_at = now()
    try:
        yield
    finally:
        _clock.lost = time.monotonic() - stopped_at
        _clock.stopped_at = None


@cache
def _process(number: int) -> Any:
    """To make one takes as long as to read it."""
    import psutil

    return psutil.Process(number)


def resident() -> int:
    """The bytes of memory that this process and its helpers hold."""
    import psutil

    total = _process(os.getpid()).memory_info().rss
    for number in tuple(helpers):
        with suppress(psutil.NoSuchProcess):
            total += psutil.Process(number).memory_info().rss
    return int(total)


@contextmanager
def limited(seconds: float | None = None, memory: float | None = None) -> Iterator[None]:
    """Within this block `consult` raises after `seconds`, or before the process has grown by `memory` bytes.

    Work that was `carried` to other threads is stopped when the block ends.
    """
    outer = _current.get()
    limits = _Limits(
        outer.deadline if seconds is None else min(outer.deadline, now() + seconds),
        outer.ceiling if memory is None else min(outer.ceiling, resident() + (1 - _HEADROOM) * memory),
        outer.next_look if memory is None else now() + _LOOK_EVERY,
    )
    token = _current.set(limits)
    try:
        yield
    finally:
        _current.reset(token)
        limits.expire()
        if limits.timer is not None:
            limits.timer.cancel()


@contextmanager
def lifted() -> Iterator[None]:
    """No budget, for the moment that it takes to put an answer into words."""
    token = _current.set(_UNLIMITED)
    try:
        yield
    finally:
        _current.reset(token)


def seconds_left(share: float = 1) -> float | None:
    """That share of the time that is left. None if there is no limit."""
    deadline = _current.get().deadline
    return None if deadline == math.inf else share * min(max(0.0, deadline - now()), _LONGEST_WAIT)


def consult() -> None:
    """Raise OutOfBudget if the job must stop. A loop calls this at least every few hundredths of a second."""
    if (limits := _current.get()) is _UNLIMITED:
        return
    if (present := now()) >= limits.deadline:
        raise OutOfTime
    if present >= limits.next_look and limits.ceiling < math.inf:
        if resident() > limits.ceiling:
            raise OutOfMemory
        limits.next_look = present + _LOOK_EVERY


def has_room(size: float) -> bool:
    """Whether `size` more bytes fit in the budget."""
    ceiling = _current.get().ceiling
    return size < _TRIFLE or ceiling == math.inf or resident() + size <= ceiling


def reserve(size: float) -> None:
    """As `consult`, and also raise unless `size` more bytes fit. Call it before a large allocation."""
    consult()
    if not has_room(size):
        raise OutOfMemory


def alarm() -> np.ndarray:
    """For a long kernel, which cannot `consult`: one integer that turns from 0 to 1 when time runs out.

    The kernel returns as soon as it sees that. Its caller must then `consult` before it reads the result.
    """
    limits = _current.get()
    with _timer_lock:
        if limits.timer is None and limits.deadline < math.inf:
            limits.set_timer()
    return limits.flag


class carried(Generic[T]):
    """`function`, to be called under the present budget by another thread, or by an executor's process."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function, self._limits = function, _current.get()

    def __call__(self, *arguments: Any) -> T:
        token = _current.set(self._limits)
        try:
            return self._function(*arguments)
        finally:
            _current.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has its own clock and its own memory, so only the time that is left goes there."""
        return _carried_for, (self._function, self._limits.deadline - now())


def _carried_for(function: Callable[..., T], seconds: float) -> Callable[..., T]:
    def call(*arguments: Any) -> T:
        with limited(None if seconds == math.inf else seconds):
            return function(*arguments)

    return call
