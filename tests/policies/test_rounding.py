"""A policy's rounding. ONNX's own evaluator, which computes in the file's format, stands for the hardware."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

import safeagent as sa
from safeagent.policies.rounding import rounded
from tests.importers.doubles import network_values
from tests.importers.test_onnx import evaluated, model, read

LINE = sa.Formulation(
    state={"x": [-2, 2]}, input={"u": [-3, 3]}, step={"x": "x + u"}, task={"start": {"x": [0.5, 1]}, "within": 1}
)
HIDDEN = "a = MatMul(x, W_3_32); b = Add(a, W_32); h = {}; s = Gemm(h, W_32_3, W_3)"


def bounded(network, precision="float32"):
    ends = np.full(network.inputs, 2.0)
    return rounded(network, -ends, ends, ends < 0, precision, [(-np.inf, np.inf)] * network.outputs)


def with_errors(network, points, errors):
    return network_values(network, np.hstack([points, np.tile(errors, (len(points), 1))]))


@pytest.mark.parametrize(
    "hidden",
    [
        *(f"{name}(b)" for name in ("Relu", "Tanh", "Sigmoid", "Elu", "Softplus", "Gelu", "LeakyRelu", "Sin", "Abs")),
        *("Div(b, P_32)", "Mul(b, b)", "Softsign(b)", "Min(b, W_32a)"),
    ],
)
def test_the_bound_holds_what_float32_computes_and_is_small(hidden, tmp_path):
    graph = model(f"{HIDDEN.format(hidden)}; y = Identity(s)")
    perturbed, errors = bounded(read(tmp_path, graph))
    points = np.random.default_rng(0).uniform(-2, 2, (20, 3))
    computed = evaluated(graph, points)
    assert (abs(computed - with_errors(perturbed, points, np.zeros(3))) <= errors).all()
    assert max(errors) < 1e-3 * abs(computed).max()


def test_a_file_in_float16_gets_the_bound_of_float16(tmp_path):
    graph = model("y = Gemm(x, W_3_3, W_3)", "float16[N,3] x", "float16[] y", dtype=np.float16)
    network, points = read(tmp_path, graph), np.random.default_rng(0).uniform(-2, 2, (20, 3))
    missed = abs(evaluated(graph, points, np.float16) - network_values(network, points)).max(0)
    assert (bounded(network)[1] < missed).all() and (missed <= bounded(network, network.precision)[1]).all()


def test_an_input_in_float16_counts_even_if_it_is_widened_at_once(tmp_path):
    assert read(tmp_path, model("y = Cast <to = 1> (x)", "float16[N,3] x")).precision == "float16"


def test_each_choice_that_float32_makes_near_a_tie_is_made_for_some_errors(tmp_path):
    graph = model("a = Add(x, P_3); s = Sub(a, P_3); y = ArgMax <axis = 1> (s)", outputs="int64[] y")
    network = read(tmp_path, graph)
    perturbed, errors = bounded(network)
    points = np.random.default_rng(0).uniform(0, 1e-7, (40, 3))
    computed = evaluated(graph, points)
    corners = itertools.product(*((-error, error) for error in errors))
    assert (computed != network_values(network, points)).any()
    assert np.any([with_errors(perturbed, points, corner) == computed for corner in corners], axis=0).all()
    assert all(with_errors(perturbed, np.eye(3), np.negative(errors)).ravel() == [0, 1, 2])


def test_a_policy_that_arrives_only_in_exact_arithmetic_is_not_proved():
    large, x = np.float32(2**20), np.float32(0.56)
    assert abs(x + (large - (x + large))) > 0.05
    policy = sa.Network([[[1.0]], [[-1.0]]], [[large], [large]], "relu")
    assert sa.verify_policy(policy, LINE, goal="abs(x) <= 0.05", precision="exact")
    verdict = sa.verify_policy(policy, LINE, goal="abs(x) <= 0.05")
    assert verdict.status == "unknown" and "rounding" in verdict.reason
    assert sa.verify_policy(sa.Network([[[-1.0]]]), LINE, goal="abs(x) <= 1e-5")


def test_a_proof_in_exact_arithmetic_is_rejected_for_the_loop_that_rounds():
    policy, goal = sa.Network([[[-1.0]]]), "abs(x) <= 1e-9"
    certificate = sa.verify_policy(policy, LINE, goal=goal, precision="exact").certificate
    with pytest.raises(sa.InvalidCertificate):
        sa.check_certificate(replace(certificate, formulation=sa.close_loop(policy, LINE, goal=goal)))


def test_an_error_takes_no_saturated_policy_past_its_limit():
    policy = sa.Network([[[-100.0]]], activation=["tanh"])
    assert sa.verify_policy(policy, LINE.replace(input={"u": [-1, 1]}), goal="x <= 0.1")


def test_nothing_is_proved_beyond_where_the_rounding_is_bounded():
    endless, policy = LINE.replace(state={"x": ["-inf", "inf"]}), sa.Network([[[-1e-3]]])
    assert sa.verify_policy(policy, endless, safe="x >= 0")
    assert sa.verify_policy(policy, endless, safe="x >= 0", start={"x": 1000}).status == "unknown"


def test_the_bound_is_not_kept_for_a_range_that_is_widened_afterwards():
    loop = sa.close_loop(sa.Network([[[-1.0]]]), LINE.replace(input={"u": [-2e7, 2e7]}), goal="abs(x) <= 1e-3")
    assert sa.verify(loop.replace(state={"x": [-2e7, 2e7]}))
    assert not sa.verify(loop.replace(state={"x": [-2e7, 2e7]}, task={"start": {"x": 10_000_000.5}}))


def test_a_value_may_differ_from_its_cast_to_a_narrower_float(tmp_path):
    graph = model("h = Cast <to = 10> (x); w = Cast <to = 1> (h); y = Less(x, w)", "float[1,1] x", "bool[] y")
    network, point = read(tmp_path, graph), np.array([[0.9999]])
    perturbed, errors = bounded(network, network.precision)
    assert evaluated(graph, point).all() and not network_values(network, point).any()
    assert with_errors(perturbed, point, [0, *errors[1:]]).all()


def test_a_weight_that_overflows_has_no_bound():
    with pytest.raises(sa.ModelError, match="overflow"):
        bounded(sa.Network([[[1e-3]], [[1e5]]], activation="linear"), "float16")


def test_nothing_is_refuted_by_a_limit_that_holds_only_where_the_rounding_is_bounded():
    endless, policy = LINE.replace(state={"x": ["-inf", "inf"]}), sa.Network([[[-1e-3]]], activation=["tanh"])
    assert sa.verify_policy(policy, endless, action="output", goal="x <= 999.5", start={"x": 1000}).status == "unknown"


def test_a_policy_whose_rounding_has_no_bound_is_refused(tmp_path):
    onnx.save(model("y = Reciprocal(x)", "float[1,1] x"), tmp_path / "pole.onnx")
    with pytest.raises(sa.ModelError, match='precision="exact"'):
        sa.close_loop(tmp_path / "pole.onnx", LINE)


def test_only_laws_and_claims_read_a_rounding_error_and_the_shield_takes_it_as_zero():
    rounding = {"e": {"range": [-0.1, 0.1], "rounding": True}}
    loop = LINE.replace(uncertain=rounding, actions={"law": {"u": "-x + e"}}, task={"goal": "abs(x) <= 0.11"})
    assert sa.verify(loop.replace(task={"goal": "abs(x) <= 0.09"})).status == "refuted"
    episode = sa.Shield(sa.verify(loop).certificate).start([0.75])
    episode.filter("law")
    assert episode.inputs[0] == -0.75
    with pytest.raises(sa.ModelError, match="reads the rounding error e"):
        loop.replace(step={"x": "x + u + e"})
    with pytest.raises(sa.ModelError, match="holds 0"):
        loop.replace(uncertain={"e": {"range": [0.1, 0.2], "rounding": True}})
