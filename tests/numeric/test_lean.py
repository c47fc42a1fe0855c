"""The front end of lean kernels, against numba's own. The checker's kernels pass through it."""

import importlib
import itertools
import math
from typing import NamedTuple

import numba
import numpy as np
import pytest

from safeagent.compiling.jit import inline, lean_kernel, subroutine

NUMBERS = [-math.inf, -2.5, -0.0, 0.0, 5e-324, 0.1, 1.0, 3.0, 1e308, math.inf, math.nan]


class Span(NamedTuple):
    low: float
    high: float


def unfused(a, b, n):
    return a * b + 0.1, (a + b) - b, a / b, a - a, n // 2, n % 3, -a


def comparisons(a, b, n):
    return a < b <= 1.0, not a >= b, a != a, n in (0, 3), min(a, b), max(a, b)


def short_circuits(a, b, n):
    return a > 0.0 and (b > 0.0 or n > 1), a or b, a and b, n if a < b else b


def constant_truths(a, b, n):
    known = True
    return ~known, known & (a < b), not known


def widened_in_a_loop(a, b, n):
    total, last = 0, 0
    for _ in range(n):
        last = total
        total += a
    return total, last


def swapped_in_a_loop(a, b, n):
    old = new = Span(a, b)
    for i in range(n):
        old = new
        new = Span(new.high, new.low + i)
        a, b = b, a
    return old.low, old.high, new.low, new.high, a


def ways_out(a, b, n):
    i, seen = -1, 0
    for i in range(n, -2, -2):
        n += 1
        if i == 3:
            continue
        while seen < 7:
            seen += 2
            if a < seen:
                break
        if b > i:
            return i, -seen
        i += 10
    return i, seen


def over_a_tuple(a, b, n):
    total = 0.0
    for span in (Span(a, b), Span(b, 1.0)):
        total = total * 2 + span.high - span[0]
    return total


@pytest.mark.parametrize(
    "function",
    [
        unfused,
        comparisons,
        short_circuits,
        constant_truths,
        widened_in_a_loop,
        swapped_in_a_loop,
        ways_out,
        over_a_tuple,
    ],
)
def test_a_lean_kernel_gives_what_numba_gives(function):
    ours, theirs = lean_kernel(function), numba.njit(error_model="numpy")(function)
    for arguments in itertools.product(NUMBERS, NUMBERS, range(-1, 6)):
        assert repr(ours(*arguments)) == repr(theirs(*arguments)), arguments


@subroutine
def doubled(first, second):
    first[0] *= 2.0
    return Span(first[0], second[0])


@inline
def positive(x):
    if not x > 0.0:
        raise ValueError("not positive")
    return x


@lean_kernel
def doubling(x, n):
    before = after = doubled(x, x)
    for _ in range(n):
        before = after
        after = doubled(x, x)
    return before.low, positive(after.high)


def test_a_result_outlives_the_next_call_and_arrays_may_be_the_same():
    assert doubling(np.array([1.0]), 3) == (8.0, 16.0)


def test_an_error_in_a_callee_reaches_python():
    with pytest.raises(ValueError, match="not positive"):
        doubling(np.array([-1.0]), 1)


def set_on_one_path(x):
    if x[0] > 0:
        NUMBERS = 1.0
    return NUMBERS


def with_a_list(x):
    return [x[0]][0]


def with_a_varying_step(x):
    for i in range(0, 4, len(x)):
        x[0] = i


def with_an_else(x):
    for i in range(2):
        x[0] = i
    else:
        x[0] = 5


def on_a_whole_array(x):
    x += 1.0


def returning_an_array(x):
    return x[1:]


@pytest.mark.parametrize(
    "function", [set_on_one_path, with_a_list, with_a_varying_step, with_an_else, on_a_whole_array, returning_an_array]
)
def test_what_it_cannot_translate_is_refused(function):
    with pytest.raises((NotImplementedError, KeyError, TypeError)):
        lean_kernel(function)(np.ones(2))


def test_a_kernel_is_the_one_that_was_imported_though_its_file_is_replaced(tmp_path, monkeypatch):
    text = "from safeagent.compiling.jit import lean_kernel\n@lean_kernel\ndef f(x):\n    return x + {}\n"
    (tmp_path / "upgraded.py").write_text(text.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("upgraded")
    (tmp_path / "upgraded.py").write_text(text.format(1000))
    assert module.f(1) == 2


@inline
def _with_a_loop(x):
    while x > 1.0:
        x = math.sqrt(x) - 1.0
    return x


@subroutine
def _width(span):
    return span.high - span.low


@inline
def _calls_after_a_call(x):
    return _width(Span(_with_a_loop(x), x))


def test_every_place_on_the_stack_is_fixed_before_a_kernel_runs():
    """One that is taken at run time crashed processors with AVX2, on a misaligned vector."""

    def total(xs):
        found = 0.0
        for x in xs:
            found += _calls_after_a_call(_with_a_loop(x) + x - 1.0)
        return found

    kernel = lean_kernel(total)
    kernel._cache = numba.core.caching.NullCache()
    assert kernel(np.array([1.0, 4.0])) == 3.0
    assert "stacksave" not in kernel.inspect_llvm(kernel.signatures[0])
