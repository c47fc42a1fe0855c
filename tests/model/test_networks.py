"""Networks from numpy and from ONNX, held against numpy and ONNX's own evaluator."""

import random
import sys
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import safeagent as sa
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.parse import Scope
from tests.model.test_inputs import damaged

POINT = np.array([[0.25, -0.5]])
_rng = np.random.default_rng(0)
A, B, C, D = (_rng.normal(size=shape) for shape in [(2, 3), 3, (2, 3), 2])
FIRST = ("Gemm", ["x", A, B], {})


def values(network):
    definitions = network.definitions("V")
    scope = Scope({"x0": g.const(Fraction(POINT[0, 0])), "x1": g.const(Fraction(POINT[0, 1]))}, definitions)
    return [exact.nearest(scope.number(key).value) for key in definitions if key.startswith("V")]


def model(*steps, dtype=np.float64, opset=20):
    """A chain in which "x" is the value before. Each step is the operation, its inputs and its attributes."""
    nodes, tensors = [], []
    for k, (kind, inputs, attributes) in enumerate(steps):
        names = []
        for given in inputs:
            if isinstance(given, str):
                names.append({"x": f"v{k}"}.get(given, given))
            else:
                array = np.array(given, np.int64 if kind in ("Reshape", "Squeeze") else dtype)
                tensors.append(numpy_helper.from_array(array, f"t{len(tensors)}"))
                names.append(tensors[-1].name)
        nodes.append(helper.make_node(kind, names, [f"v{k + 1}"], **attributes))
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = [[helper.make_tensor_value_info(*end)] for end in [("v0", element, [1, 2]), (f"v{k + 1}", element, None)]]
    return helper.make_model(
        helper.make_graph(nodes, "net", *ends, tensors), opset_imports=[helper.make_opsetid("", opset)]
    )


def read(tmp_path, chain, **options):
    onnx.save(chain, tmp_path / "net.onnx", **options)
    return sa.Network.from_onnx(tmp_path / "net.onnx")


def test_a_network_computes_what_numpy_does():
    network = sa.Network([A.T, C, [1, -2]], [B, D, [0]], ["relu", "sigmoid", "linear"])
    assert values(network) == pytest.approx(1 / (1 + np.exp(-(np.maximum(POINT @ A + B, 0) @ C.T + D))) @ [1, -2])


CHAINS = {
    "gemm": [FIRST, ("Tanh", ["x"], {}), ("Gemm", ["x", C, D], {"transB": 1, "alpha": 0.3, "beta": -2.0})],
    "matmul": [("MatMul", ["x", A], {}), ("Add", [B[None], "x"], {}), ("Sigmoid", ["x"], {}), ("Add", ["x", 1], {})],
    "normalised": [("Sub", ["x", D], {}), ("Div", ["x", [3, -0.7]], {}), ("Flatten", ["x"], {}), FIRST],
    "scaled": [FIRST, ("LeakyRelu", ["x"], {}), ("Mul", [-2.5, "x"], {}), ("Sub", [B, "x"], {}), ("Neg", ["x"], {})],
    "clipped": [FIRST, ("Clip", ["x", "", 0.2], {}), ("Clip", ["x", -0.1], {}), ("Squeeze", ["x", [0]], {})],
    "one bias": [("Gemm", ["x", A, [0.5]], {}), ("Relu", ["x"], {}), ("Reshape", ["x", [-1]], {})],
}


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-12), (np.float32, 1e-6), (np.float16, 1e-2)])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_computes_what_onnxs_evaluator_does(tmp_path, name, dtype, error):
    chain = model(*CHAINS[name], dtype=dtype)
    [expected] = ReferenceEvaluator(chain).run(None, {"v0": POINT.astype(dtype)})
    assert values(read(tmp_path, chain)) == pytest.approx(expected.ravel().tolist(), abs=error)


def test_constants_may_be_nodes_and_weights_may_be_in_a_file_beside_it_as_torch_writes_them(tmp_path):
    chain = model(("Gemm", ["x", "turned", "same"], {}))
    chain.graph.initializer.extend([numpy_helper.from_array(A.T, "a")])
    chain.graph.node.insert(0, helper.make_node("Transpose", ["a"], ["turned"]))
    chain.graph.node.insert(0, helper.make_node("Identity", ["b"], ["same"]))
    chain.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(B)))
    network = read(tmp_path, chain, save_as_external_data=True, location="net.onnx.data", size_threshold=0)
    assert values(network) == pytest.approx((POINT @ A + B)[0])

    (tmp_path / "m.toml").write_text('state.x = [0, 1]\nnetworks.V = "net.onnx"\nclaims = [{ show = "V_2(x, 1) < 9" }]')
    assert sa.verify(sa.load(tmp_path / "m.toml"))

    (tmp_path / "inner").mkdir()
    chain.graph.initializer[0].external_data[0].value = "../net.onnx.data"
    (tmp_path / "inner/net.onnx").write_bytes(chain.SerializeToString())
    with pytest.raises(sa.ModelError, match="cannot read its weights"):
        sa.Network.from_onnx(tmp_path / "inner/net.onnx")


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (model(FIRST, ("Elu", ["x"], {})), "Elu is not supported"),
        (model(("Gemm", ["x", A[:1]], {"transA": 1})), "Gemm is not supported"),
        (model(("MatMul", [[[2.0]], "x"], {})), "MatMul is not supported"),
        (model(FIRST, ("Add", ["x", B[:, None]], {})), "must be a number or a row"),
        (model(FIRST, ("Reshape", ["x", [3, 1]], {}), ("Add", ["x", B], {})), "one row of 3"),
        (model(FIRST, ("Tanh", ["x"], {}), ("Add", ["x", "v1"], {})), "one chain"),
        (model(FIRST, ("Cast", ["x"], {"to": onnx.TensorProto.INT32})), "Cast is not supported"),
        (model(("MatMul", ["x", A], {}), dtype=np.int32), "floating-point"),
        (model(FIRST, opset=6), "opset 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_would_be_misread_is_refused(tmp_path, chain, message):
    with pytest.raises(sa.ModelError, match=message):
        read(tmp_path, chain)


def test_a_damaged_file_is_read_or_refused(tmp_path):
    rng, files, refused = random.Random(0), [model(*steps).SerializeToString() for steps in CHAINS.values()], 0
    for _ in range(600):
        (tmp_path / "net.onnx").write_bytes(damaged(rng.choice(files), rng))
        try:
            sa.Network.from_onnx(tmp_path / "net.onnx").definitions("V")
        except sa.ModelError:
            refused += 1
    assert 300 < refused < 600


def test_one_network_cannot_take_the_names_of_another():
    networks = {"V": sa.Network([np.eye(2)]), "V_1": sa.Network([[1, 2]])}
    with pytest.raises(sa.ModelError, match="declared twice"):
        sa.Formulation(state={"x": [0, 1]}, networks=networks, claims=[{"show": "V_1(x, x) < 2"}])


def test_a_missing_extra_names_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(sa.ModelError, match=r'pip install "\.\[onnx\]"'):
        sa.Network.from_onnx("net.onnx")
