"""Calls that an executor works on, whose results are taken in the order in which they were asked for."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

import numpy as np

from safeagent import budget
from safeagent.floating import ieee

T = TypeVar("T")


def _guarded(call: Callable[[], T]) -> T:
    """Another thread or process has its own floating-point mode."""
    with ieee(), np.errstate(all="ignore"):
        return call()


class Pipeline(Generic[T]):
    """Without an executor, a call is made when its result is taken. Leaving the block cancels what is left."""

    def __init__(self, executor: Executor | None) -> None:
        self._executor = executor
        self._waiting: deque[Future[T] | Callable[[], T]] = deque()

    def __enter__(self) -> "Pipeline[T]":
        return self

    def __exit__(self, *_: object) -> None:
        for waiting in self._waiting:
            if not callable(waiting):
                waiting.cancel()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, call: Callable[[], T], worth_sending: bool = True) -> None:
        if self._executor is None or not worth_sending:
            self._waiting.append(call)
        else:
            self._waiting.append(self._executor.submit(budget.carried(_guarded), call))

    def take(self) -> T:
        budget.consult()
        try:
            first = self._waiting[0]
            result = first() if callable(first) else first.result(budget.seconds_left())
        except TimeoutError:  # The executor is busy with other work.
            raise budget.OutOfTime from None
        self._waiting.popleft()
        return result
