"""Functions, barriers and laws from convex programs."""

import math
import tomllib

import numpy as np
import pytest

import safeagent as sa
from safeagent.prove.synthesis.methods import Methods

SQUARE = {"x": [-3, 3], "y": [-3, 3]}
NEAR = "x**2 + y**2 <= 0.01"
STARTS = {"x": [-0.7, 0.7], "y": [-0.7, 0.7]}
PUSHED = sa.Formulation(
    state={"x": [-2, 2], "v": [-1, 1]},
    input={"u": [-1, 1]},
    flow={"x": "v", "v": "u"},
    timing={"period": 0.25},
    task={"goal": "abs(x - 1) <= 0.3 and abs(v) <= 0.4", "start": {"x": [0, 0.5], "v": 0}},
    claims=[{"show": "x <= 2"}],
)


@pytest.fixture
def convex_alone(monkeypatch):
    for dear in ("barrier", "template", "tubes", "table"):
        monkeypatch.setattr(Methods, dear, lambda *_, **__: None)


def proved(formulation, **options):
    verdict = sa.synthesize(formulation, jobs=1, **options)
    assert verdict
    sa.check_certificate(sa.Certificate.from_bytes(verdict.certificate.to_bytes()), formulation, jobs=1)
    return verdict


def plane(flow, start=STARTS, **tables):
    task = {"goal": NEAR, "start": start} | tables.pop("task", {})
    return sa.Formulation(state=SQUARE, flow=dict(zip("xy", flow, strict=True)), task=task, **tables)


def test_a_stiff_system_gets_the_largest_disc(convex_alone):
    assert proved(plane(["y - x", "-4000 * y"])).volume == pytest.approx(9 * math.pi, rel=0.03)


def test_units_do_not_matter(convex_alone):
    plain = proved(plane(["y", "-x - y - x**3"], task={"goal": "abs(x) <= 0.1 and abs(y) <= 0.1"}))
    scaled = sa.Formulation(
        state={"x": [-3e-4, 3e-4], "y": [-3e4, 3e4]},
        flow={"x": "1e-8 * y", "y": "-1e8 * x - y - 1e16 * x**3"},
        task={"goal": "abs(x) <= 1e-5 and abs(y) <= 1e3", "start": {"x": [-7e-5, 7e-5], "y": [-7e3, 7e3]}},
    )
    assert proved(scaled).volume == pytest.approx(plain.volume, rel=0.02)


def switched(gain):
    """Its joint spectral radius is 3.9174 / gain, and a quadratic shows no less than 3.98 (Parrilo and Jadbabaie)."""
    return sa.Formulation(
        state={"x": [-10, 10], "y": [-10, 10]},
        uncertain={"m": {"range": [0, 1], "integer": True}},
        step={"x": f"(3*x + 3*y if m == 1 else -x - y) / {gain}", "y": f"(y - 2*x if m == 1 else -4*x) / {gain}"},
        task={"goal": NEAR, "start": STARTS},
    )


def test_a_switched_system_with_no_quadratic_gets_a_quartic(convex_alone):
    assert "x**4" in proved(switched(3.96)).keys["task"]["lyapunov"]
    assert not sa.synthesize(switched(3.9), degree=4, jobs=1)


def test_one_function_serves_every_value_of_an_uncertain_constant(convex_alone):
    assert proved(plane(["y", "-k * x - 1.5 * y"], uncertain={"k": {"range": [0.5, 3], "constant": True}}))


def test_a_loop_that_is_stable_only_by_its_cubic_term(convex_alone):
    assert proved(plane(["-x**3", "x**2 - y"], task={"goal": "x**2 + y**2 <= 0.04"}))


def test_a_barrier_goes_around_obstacles_that_face_the_starts(convex_alone):
    safe = "norm([x - 0.5, y - 0.5]) > 0.2 and not (-0.7 <= x <= -0.4 and 0.4 <= y <= 0.7)"
    verdict = proved(plane(["x * y - x", "-y"], start="(x + 0.9)**2 + (y + 0.9)**2 <= 0.5", task={"safe": safe}))
    assert verdict.keys["task"]["lyapunov"].startswith("max(")
    in_the_way = verdict.formulation.replace(task={"safe": "norm([x + 0.2, y + 0.3]) > 0.05"})
    assert sa.verify(in_the_way, jobs=1).status == "refuted"


def test_a_thin_ellipsoid_in_six_states_passes_an_obstacle(convex_alone):
    names, weights = [f"x{k}" for k in range(6)], np.poly([-1, -1, -2, -2, -3, -3])[:0:-1]
    last = " ".join(f"- {weight} * {x}" for weight, x in zip(weights, names, strict=True))
    chain = sa.Formulation(
        state={x: [-2000, 2000] for x in names},
        flow=dict(zip(names, [*names[1:], last], strict=True)),
        task={"start": {x: [0.9, 1.1] for x in names}, "safe": " or ".join(f"{x} < -2.2 or {x} > -1.8" for x in names)},
    )
    assert any(lemma.method == "positivity" for lemma in proved(chain).certificate.tasks[0].lemmas.values())


def test_the_region_is_grown_only_on_request(convex_alone):
    oscillator = plane(["-y", "x + (x**2 - 1) * y"])
    assert 6 < proved(oscillator).volume < 7 < 9 < proved(oscillator, refine=0.3).volume < 13.72


def test_with_no_actions_a_regulator_is_designed(convex_alone):
    verdict = proved(PUSHED)
    assert verdict.formulation.actions == ("regulate",)
    assert sa.verify(PUSHED.replace(**tomllib.loads(verdict.toml)), jobs=1)


def test_a_regulator_is_found_where_the_tangent_cannot_be_stabilised(convex_alone):
    assert proved(plane(["y**3", "u"], input={"u": [-60, 60]}, task={"goal": "x**2 + y**2 <= 0.09"}))


def test_the_law_is_nonlinear_where_no_linear_one_fits(convex_alone):
    # The rate is x (x**2 + u), so u must be below -x**2 on both sides of zero.
    tables = {"state": {"x": [-3, 3]}, "input": {"u": [-60, 60]}, "flow": {"x": "x**3 + x * u"}}
    verdict = proved(sa.Formulation(**tables, task={"goal": "abs(x) <= 0.1", "start": {"x": [-2, 2]}}))
    assert "x**2" in verdict.keys["actions"]["regulate"]["u"]


def test_a_table_with_no_actions_gets_a_grid_of_held_inputs():
    verdict = proved(PUSHED, method="table", refine=0)
    assert verdict.method == "table" and len(verdict.formulation.actions) == 3 and list(verdict.keys) == ["actions"]


def test_a_menu_that_fails_refutes_nothing():
    # Only an input near 0.3 holds the state, and no grid has one.
    tables = {"state": {"x": [-0.01, 0.01]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u - 0.3"}}
    narrow = sa.Formulation(**tables, task={"start": {"x": 0}})
    assert sa.synthesize(narrow, method="table", jobs=1).status == "unknown"
    assert proved(narrow, refine=0)


def test_a_task_with_no_actions_is_not_verified_and_has_no_proof_as_it_stands():
    with pytest.raises(sa.ModelError, match="synthesize"):
        sa.verify(PUSHED)
    tasks = sa.synthesize(PUSHED.replace(claims=None), jobs=1).certificate.tasks
    with pytest.raises(sa.InvalidCertificate, match="no action"):
        sa.check_certificate(sa.Certificate(PUSHED.replace(claims=None), (), tasks))
