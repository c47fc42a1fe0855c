"""The product agrees with the interpreter on random formulations, and each comparison can tell when it does not."""

import pytest

import safeagent as sa
from tests.reference import campaign
from tests.reference.generate.routes import ROUTES
from tests.reference.layers import LAYERS, Case, examine
from tests.reference.shrink import shrunk

FORMULATIONS = 300  # In each shard.
DOCK = {
    "state": {"x": [-1, 2]},
    "input": {"u": [-1, 1]},
    "step": {"x": "x + u"},
    "task": {"lyapunov": "x", "goal": "x <= 0", "start": {"x": [1, 2]}},
    "actions": {"back": {"u": -0.5}, "wait": {"u": 0}},
    "claims": [{"action": "back", "show": "next(x) < x"}],
}
DRIFTING = {"step": {"x": "x + u + 0.6"}}
SLOWER = {"step": {"x": "x + u + 0.01"}}


@pytest.mark.parametrize("shard", [0, 1])
def test_every_layer_agrees_with_the_interpreter(shard):
    def fail(number, case, result):
        case, result = shrunk(case, result, attempts=100)
        pytest.fail(f"Save this, and run python -m tests.reference on it:\n{campaign.as_file(case, result.failure)}")

    counts = campaign.run(FORMULATIONS, shard, fail)
    assert counts["refused"] < FORMULATIONS / 10
    assert counts["compared: the lowering at a point"] > 5 * counts["undecided: the lowering at a point"]
    assert counts["compared: a counterexample"] and counts["compared: an episode"]


def test_a_right_model_passes_every_layer():
    result = examine(Case(DOCK))
    assert result.failure is None
    assert all(result.counts[f"layer: {layer}"] for layer in LAYERS) and result.counts["compared: a violation"]
    timed = examine(Case(DOCK | {"task": {"within": 6, "goal": "x <= 0", "start": {"x": [1, 2]}}}))
    assert timed.failure is None and timed.counts["compared: a run behind a shield that plans"]


@pytest.mark.parametrize(
    ("layer", "product", "interpreter"),
    [
        ("lowering", {}, SLOWER),
        ("simulator", {}, SLOWER),
        ("verdict", {}, DRIFTING),
        ("verdict", DRIFTING, {}),
        ("shield", {}, SLOWER),
    ],
    ids=["lowering", "simulator", "a proof", "a counterexample", "shield"],
)
def test_a_layer_notices_that_the_product_has_another_model(layer, product, interpreter, monkeypatch):
    monkeypatch.setitem(ROUTES, "directly", lambda rng, tables: sa.Formulation(**(DOCK | product)))
    if layer == "shield":
        monkeypatch.setattr("tests.reference.layers.compare_verdict", lambda *_: None)
    result = examine(Case(DOCK | interpreter, layers={layer, "verdict"}))
    assert result.layer == layer and "Traceback" not in result.failure
