"""BLAS on one thread. Our matrices are small, and numpy's and scipy's threads wait for each other on a busy machine."""

import sys
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries(with_scipy: bool) -> ThreadpoolController:
    """Finding them takes milliseconds, so it is done once before scipy has brought its own, and once after."""
    return ThreadpoolController()


def one_blas_thread(with_scipy: bool = True) -> AbstractContextManager[Any]:
    """Only a BLAS that is loaded can be limited. A block that will not import scipy saves the time to load that."""
    if with_scipy:
        import scipy.linalg  # noqa: F401

    limit: AbstractContextManager[Any] = _libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
    return limit
