"""Expected descent of any function, for a flow, and arrival with probability one."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import safeagent as sa
from safeagent import report
from safeagent.certificate import Certificate, InvalidCertificate, Proof
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.risk.expectation import Binned
from safeagent.check.risk.formula import OneSample
from safeagent.check.risk.taylor import sample_of
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import difference
from tests.risk.problems import proved
from tests.risk.test_forgeries import assert_rejected


def sliding():
    """A sample moves x by far less than the noise does, and a parameter rules out a table."""
    return sa.Formulation(
        state={"x": [-6, 6]},
        parameter={"pull": [1, 1.2]},
        input={"u": [-1, 1]},
        noise={"z": {"normal": 0.05}},
        flow={"x": "pull * u + sin(x) / 5"},
        reset={"x": "x + z"},
        timing={"period": 0.01, "duration": 0.1},
        task={"lyapunov": "abs(x) + (x / 3)**10", "goal": "abs(x) <= 0.05", "start": {"x": 2}, "risk": 0.01},
        actions={"home": {"u": "-1 if x > 0 else 1"}},
    )


def test_the_expected_time_of_a_noisy_flow_is_bounded_closely():
    verdict = proved(sliding)
    assert verdict.certificate.tasks[0].edges is not None
    sa.check_certificate(Certificate.from_bytes(verdict.certificate.to_bytes()))
    # It is slowest with the least pull, which takes the integral of 1 / (1 - sin(x) / 5), or 2.3 s.
    assert 23 < verdict.expected_steps < 2.5 * 23


def test_a_flow_that_stalls_on_average_proves_nothing():
    assert not sa.verify(sliding().replace(flow={"x": "pull * u + 1.1 * sin(x)"}), jobs=1)


@pytest.mark.parametrize(
    ("message", "tables", "changes"),
    [
        ("drift", None, {"drift": lambda drift: 2 * drift}),
        ("drift", None, {"bonus": Fraction(0)}),
        ("drift", {"noise": {"z": {"normal": 0.2}}}, {}),
        ("drift", {"reset": {"x": "x + z + 0.005"}}, {}),
        ("more than the proof states", None, {"bonus": lambda bonus: 9 * bonus}),
        ("do not increase", None, {"edges": lambda edges: (edges[0][::-1],)}),
        ("do not match", None, {"edges": ()}),
        ("order", None, {"order": 0}),
        ("not smooth", {"flow": {"x": "pull * u + abs(sin(x)) / 5"}}, {}),
        ("varies", {"uncertain": {"w": [0, 1e-9]}, "flow": {"x": "pull * u + sin(x) / 5 + w"}}, {}),
        ("below the ceiling", {"task": {"safe": "abs(x) <= 5.99"}}, {}),
    ],
)
def test_binned_descent_is_held_to_each_hypothesis(message, tables, changes):
    assert_rejected(sliding, message, tables, **changes)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_the_taylor_polynomial_holds_the_flow_within_its_remainder(order):
    core = sa.Formulation(
        state={"x": [-2, 2], "v": [-2, 2]}, flow={"x": "v", "v": "-sin(x) - v**3"}, timing={"period": 0.02}, task={}
    ).core
    sample = sample_of(core, core.actions[0], (), order)
    for start in np.random.default_rng(order).uniform(-2, 2, (10, 2)):
        path = solve_ivp(lambda _, y: [y[1], -np.sin(y[0]) - y[1] ** 3], (0, 0.02), start, rtol=1e-12, atol=1e-14).y
        pinned = [
            replace(x, low=(at := g.const(Fraction(a))), high=at) for x, a in zip(core.states, start, strict=True)
        ]
        found = enclose_ranges([*sample.end, *sample.on_the_way], [*pinned, *sample.errors, *sample.travels])
        for (low, high), values in zip(found, [*path[:, -1], *path], strict=True):
            assert np.all((low - 1e-11 <= values) & (values <= high + 1e-11))
        assert found[0].high - found[0].low < 0.2 ** (order + 1)


def test_bins_bound_an_expectation_to_second_order():
    (noise,) = sliding().core.noises
    bins, value = Binned([noise], [[Fraction(k, 40) for k in range(-16, 17)]]), g.call("exp", 4 * noise.symbol)
    total, copies = bins.bound(value, value, [])
    (bound,) = enclose_ranges([total], copies)
    assert 0 < bound.high - np.exp(0.2**2 / 2) < 0.002
    assert float(bins.tail) == pytest.approx(2 * stats.norm.sf(8))


def test_a_thorough_difference_is_the_difference():
    x, rng = g.var("x"), np.random.default_rng(0)
    parts = [x**5, g.ONE / (x + 9), g.call("sqrt", x * x), g.call("exp", x), g.ite(g.lt(x), x**3, 2 * x)]
    for f in [*parts, g.extreme("max", x**3, -x), g.extreme("min", x**3, -x)]:
        for at, step in rng.integers(-2, 3, (12, 2)).tolist():
            plain, thorough = (difference(f, {x: g.const(step)}, way) for way in (False, True))
            assert exact.bounds(thorough, {x: Fraction(at)}) == pytest.approx(exact.bounds(plain, {x: Fraction(at)}))


def dragged(**tables):
    """Noise of any size moves q, which has limits. The speed w stays in its range only because of the drag."""
    return sa.Formulation(
        state={"q": {"range": [-1, 1], "saturate": True}, "w": [-3, 3]},
        noise={"z": {"normal": 1}},
        flow={"q": "-q * (1 + z)", "w": "q - w"},
        timing={"duration": 1},
        simulation={"step": 0.1},
        task={"lyapunov": "2 * q**2 + w**2", "goal": "q**2 + w**2 <= 0.01", "risk": 1e-9},
    ).replace(**tables)


def test_arrival_with_probability_one_is_a_risk_of_zero():
    verdict = proved(dragged)
    assert verdict.risk == 0 and "probability one" in str(verdict)
    assert sa.verify(dragged(task={"risk": None}), jobs=1).risk is None


@pytest.mark.parametrize(
    "tables",
    [{"flow": {"w": "q - w + max(z - 9, 0)"}}, {"noise": {"z": {"finite": [-3, 3]}}}],
    ids=["large noise leaves the range", "no draw is small"],
)
def test_small_noise_says_nothing_where_large_noise_does_harm(tables):
    assert not sa.verify(dragged(**tables), jobs=1)
    with pytest.raises(InvalidCertificate):
        sa.check_certificate(replace(proved(dragged).certificate, formulation=dragged(**tables)))


def test_a_risk_of_zero_has_the_ordinary_shield_and_a_report():
    assert sa.Shield(proved(dragged).certificate).allowed([0.5, 0.0]).all()
    assert "probability one" in report.report_html(proved(dragged))


@pytest.mark.parametrize("saturate", [False, True])
def test_under_a_risk_of_zero_an_input_of_the_agent_must_withstand_any_noise(saturate):
    """With u = 1, a draw of three deviations takes 0.9 past 1. That does no harm at a limit."""
    amplified = sa.Formulation(
        state={"x": {"range": [-1, 1], "saturate": saturate}},
        input={"u": [-1, 1]},
        noise={"z": {"normal": 0.3}},
        step={"x": "x / 2 + 0.45 * sin(z) + u * z / 4"},
        actions={"idle": {"u": 0}},
        task={"goal": "abs(x) <= 0.3", "lyapunov": "x**2"},
    )
    episode = sa.Shield(sa.verify(amplified, jobs=1).certificate).start([0.9])
    assert episode.filter(np.ones(1)).tolist() == [saturate]


def test_the_remainder_of_a_flow_may_depend_on_noise_that_its_polynomial_does_not_read():
    core = sa.Formulation(
        state={"x": [-1, 1], "y": [0, 1]},
        noise={"z": {"uniform": [-1, 1]}},
        flow={"x": "z * exp(-2 * y)", "y": "1"},
        timing={"period": 1},
        task={"lyapunov": "x**2", "risk": 0.5},
    ).core
    zero = Fraction(0)
    proof = ExpectedDescent(
        action=0, at_start=zero, ceiling=None, drift=zero, risk=0.5, expected_steps=None, reach=Fraction(8), order=2
    )
    sample = OneSample(core, proof)
    assert sample.taylor.end[0] is core.symbols[0] + sample.taylor.errors[0].symbol
    with pytest.raises(InvalidCertificate, match="noise in a flow"):
        sample.rises(proof)


def test_a_law_that_is_always_beyond_its_limits_makes_no_lemma_vacuous():
    greedy = sa.Formulation(
        state={"x": [-6, 6], "v": [-6, 6]},
        input={"u": [-1, 1]},
        noise={"z": {"normal": 0.05}},
        flow={"x": "v", "v": "u"},
        reset={"x": "x + z + 0 * sqrt(100 + x)"},  # So the lemma on admissibility reads the remainder of x.
        timing={"period": 0.01},
        task={"lyapunov": "x**2 + v**2", "start": {"x": 0.01, "v": 0}, "risk": 0.01},
        actions={"greedy": {"u": "5 + x**2 / 100"}},
    )
    lemmas = dict.fromkeys(("start 1", "not negative", "safe below the ceiling", "admissible", "drift 1"), Proof("z3"))
    forged = ExpectedDescent(
        action=0, at_start=Fraction(1, 100), ceiling=Fraction(4), drift=Fraction(0), risk=0.005, expected_steps=None,
        reach=Fraction(5), lemmas=lemmas,
    )  # fmt: skip
    with pytest.raises(InvalidCertificate, match="u has no admissible value"):
        sa.check_certificate(Certificate(greedy, (), (forged,)))


def test_a_disturbance_in_the_reset_of_a_flow_has_seen_the_draw():
    """If w takes the sign of y, then x gains 0.1 in each sample, and surely leaves its range."""
    watched = sa.Formulation(
        state={"x": [-2, 2], "y": [-1, 1]},
        parameter={"no_table": [0, 1]},
        noise={"z": {"finite": [-1, 1]}},
        uncertain={"w": [-1, 1]},
        flow={"x": 0, "y": "z / 10"},
        reset={"x": "x + w * y", "y": 0},
        timing={"period": 1},
        task={"start": {"x": 0, "y": 0}, "within": 25, "risk": 0.9, "lyapunov": "x**2 + 100 * y**2 * (1 + x**2)"},
    )
    assert not sa.verify(watched, jobs=1)
    assert sa.verify(watched.replace(uncertain={"w": {"range": [-1, 1], "constant": True}}), jobs=1).risk < 0.2
