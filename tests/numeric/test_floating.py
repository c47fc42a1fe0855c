"""Bounds are rigorous in whatever floating-point mode the caller left the thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import flint
import pytest

from safeagent import floating
from safeagent.floating import WrongFloatingMode, arb_precision, ieee, is_ieee
from tests.floating_modes import MODES, current_mode, in_mode


@pytest.mark.parametrize("mode", MODES)
def test_the_guard_sets_the_default_mode_and_restores_the_callers(mode):
    default = current_mode()
    with in_mode(mode):
        found = current_mode()
        assert found != default and not is_ieee()
        with ieee(), ThreadPoolExecutor(1) as pool:
            assert current_mode() == pool.submit(current_mode).result() == default
        assert current_mode() == found
        assert ieee()(current_mode)() == default
        with pytest.raises(ZeroDivisionError):
            ieee()(divmod)(1, 0)
        assert current_mode() == found


def test_a_mode_that_cannot_be_reset_is_refused(monkeypatch):
    monkeypatch.setattr(floating, "is_ieee", lambda: False)
    with pytest.raises(WrongFloatingMode, match="set_flush_denormal"), ieee():
        pytest.fail("The block ran.")


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="generator"):
        ieee()(lambda: (yield))


def test_threads_do_not_see_each_others_arb_precision():
    before, seen = flint.ctx.prec, []

    def work():
        with arb_precision(300):
            seen.append(flint.ctx.prec)

    with arb_precision(100):
        other = threading.Thread(target=work)
        other.start()
        other.join(0.05)
        seen.append(flint.ctx.prec)
    other.join()
    assert seen == [100, 300] and flint.ctx.prec == before
