"""Bounds are rigorous in whatever floating-point mode the caller left the thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import flint
import pytest

import safeagent as sa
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


# Each is false, and would look true if tiny numbers were taken for zero.
FALSE_CLAIMS = [
    ("x * exp(-720) <= 0", [1, 2]),
    ("sin(x) * 1e-310 <= 0", [1, 2]),
    ("exp(x) <= 0", [-740, -720]),
    ("sin(x) <= 0", ["1e-310", "2e-310"]),
    ("sin(x) * exp(-720) * exp(700) * exp(30) <= 1", [1, 2]),
    ("tanh(x) * 1e300 * 1e20 <= 1", ["1e-310", "2e-310"]),
    ("log(x) <= -800", ["1e-310", "2e-310"]),
]
SERVO = {
    "state": {"x": [-1, 1]},
    "input": {"u": [-5, 5]},
    "flow": {"x": "sin(x) / 10 + u"},
    "timing": {"period": "0.1", "duration": "0.5"},
    "actions": {"firm": {"u": "-2 * x"}, "soft": {"u": "-x"}},
    "task": {"lyapunov": "x**2", "goal": "x**2 <= 0.01", "start": {"x": "0.3"}},
}


def claim(show, ends):
    return sa.Formulation(state={"x": ends}, claims=[{"name": "c", "show": show}])


def work():
    """What each layer makes of one formulation."""
    servo = sa.Formulation(**SERVO)
    certificate = sa.verify(servo, jobs=1).certificate
    sa.check_certificate(certificate, jobs=1)
    episode, run = sa.Shield(certificate).start([0.25]), sa.simulate(servo, "firm")
    plan, training = sa.search(servo, heuristic="lyapunov"), sa.train(servo, 3, shield=certificate, jobs=1)
    return certificate.to_bytes(), episode.filter(1), run.rows.tobytes(), plan.costs, training.test.costs.tobytes()


usual_work = cache(work)


@pytest.mark.parametrize("mode", MODES)
def test_no_false_claim_is_proved_in_any_mode(mode):
    with in_mode(mode):
        verdicts = [sa.verify(claim(*each), timeout=10, jobs=1, check=False) for each in FALSE_CLAIMS]
    assert [verdict.status for verdict in verdicts] == ["refuted"] * len(FALSE_CLAIMS)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode in ("flush", "up")])
def test_results_have_the_same_bits_in_any_mode(mode):
    with in_mode(mode):
        found, left = work(), current_mode()
    assert found == usual_work() and left != current_mode()


@pytest.mark.parametrize("bits", [2, 500])
def test_results_have_the_same_bits_at_any_arb_precision(bits):
    expected = usual_work()
    with flint.ctx.workprec(bits):
        assert work() == expected and flint.ctx.prec == bits
        assert not sa.verify(claim("exp(x) <= 2.718281828459045", [0, 1]), timeout=10, jobs=1)
