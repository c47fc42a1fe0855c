"""The one budget of time and memory. Whoever starts a job sets it, and every long loop consults it.

Budgets nest, and an inner one never allows more than the one around it.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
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
    deadline: float = math.inf  # On the monotonic clock.
    ceiling: float = math.inf  # On the resident bytes of the process.
    next_look: float = 0.0
    flag: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    timer: threading.Timer | None = None

    def expire(self) -> None:
        self.deadline, self.flag[0] = -math.inf, 1


_UNLIMITED = _Limits()
_current = ContextVar("budget", default=_UNLIMITED)
_timer_lock = threading.Lock()
helpers: set[int] = set()  # The numbers of child processes whose memory counts as ours.


def resident() -> int:
    """The bytes of memory that this process and its helpers hold."""
    import psutil

    total = psutil.Process().memory_info().rss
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
        outer.deadline if seconds is None else min(outer.deadline, time.monotonic() + seconds),
        outer.ceiling if memory is None else min(outer.ceiling, resident() + (1 - _HEADROOM) * memory),
        outer.next_look if memory is None else time.monotonic() + _LOOK_EVERY,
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
    return None if deadline == math.inf else share * min(max(0.0, deadline - time.monotonic()), _LONGEST_WAIT)


def consult() -> None:
    """Raise OutOfBudget if the job must stop. A loop calls this at least every few hundredths of a second."""
    if (limits := _current.get()) is _UNLIMITED:
        return
    if (now := time.monotonic()) >= limits.deadline:
        raise OutOfTime
    if now >= limits.next_look and limits.ceiling < math.inf:
        if resident() > limits.ceiling:
            raise OutOfMemory
        limits.next_look = now + _LOOK_EVERY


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
        if limits.timer is None and (left := seconds_left()) is not None:
            limits.timer = threading.Timer(left, limits.expire)
            limits.timer.daemon = True
            limits.timer.start()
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
        return _carried_for, (self._function, self._limits.deadline - time.monotonic())


def _carried_for(function: Callable[..., T], seconds: float) -> Callable[..., T]:
    def call(*arguments: Any) -> T:
        with limited(None if seconds == math.inf else seconds):
            return function(*arguments)

    return call
