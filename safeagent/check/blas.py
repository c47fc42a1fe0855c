"""BLAS on one thread. Our matrices are small, and numpy's and scipy's threads wait for each other on a busy machine."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  # Its BLAS must be loaded to be found.
from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)  # Finding them takes milliseconds.


def one_blas_thread() -> AbstractContextManager[Any]:
    limit: AbstractContextManager[Any] = _libraries().limit(limits=1, user_api="blas")
    return limit
