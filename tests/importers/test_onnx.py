"""ONNX graphs, written here in ONNX's text syntax and held against its own evaluator."""

import math
import random
import re
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import safeagent as sa
from safeagent.model import graph as g
from safeagent.model.functions import Term
from safeagent.model.networks.onnx_graph.file import OPERATORS
from tests.importers.doubles import network_values
from tests.model.test_inputs import damaged

_rng = np.random.default_rng(0)


def model(body, inputs="float[N,3] x", outputs="float[] y", opset=20, dtype=np.float32, functions=""):
    """In `body`, W_3_4 is a random constant of the shape (3, 4), P_3 a positive one, and <1, 2> a list of integers."""
    constants = {}
    for name in sorted(set(re.findall(r"\b[WP](?:_\d+)*[a-z]?\b", body))):
        values = _rng.normal(size=[int(size) for size in re.findall(r"\d+", name)])
        constants[name] = np.array(values if name[0] == "W" else abs(values) + 0.1, dtype)

    def listed(match):
        constants[name := f"list{len(constants)}"] = np.array(match[1].split(","), np.int64)
        return name

    body = re.sub(r"<([-\d, ]+)>", listed, body).replace(";", "\n")
    imports = f'["" : {opset}, "ai.onnx.ml" : 2, "own" : 1]'
    graph = onnx.parser.parse_model(
        f"<ir_version: 9, opset_import: {imports}> net ({inputs}) => ({outputs}) {{ {body} }} {functions}"
    )
    graph.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return graph


def read(tmp_path, graph, outputs=None, **options):
    onnx.save(graph, tmp_path / "net.onnx", **options)
    return sa.Network.from_onnx(tmp_path / "net.onnx", outputs)


def evaluated(graph, points, dtype=np.float32):
    shapes = {v.name: [axis.dim_value or 1 for axis in v.type.tensor_type.shape.dim] for v in graph.graph.input}
    evaluator, rows = ReferenceEvaluator(graph), []
    for point in points.astype(dtype):
        parts = np.split(point, np.cumsum([math.prod(shape) for shape in shapes.values()]))
        feed = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=False)}
        with np.errstate(all="ignore"):
            rows.append(np.concatenate([np.ravel(output) for output in evaluator.run(None, feed)]))
    return np.array(rows, float)


def assert_agrees(tmp_path, graph, dtype=np.float32, error=2e-5):
    network = read(tmp_path, graph)
    points = np.random.default_rng(1).normal(size=(12, network.inputs)).astype(dtype)
    points[:4] = np.round(2 * points[:4]) / 2  # Ties, halves and zeros.
    expected = evaluated(graph, points, dtype)
    expected[~np.isfinite(expected)] = np.nan
    assert np.isfinite(expected).any()
    for version in (network, sa.Network.from_table(network.table())):
        assert network_values(version, points) == pytest.approx(expected, rel=error, abs=error, nan_ok=True)


UNARY = """Abs Sign Floor Ceil Round Sqrt Exp Log Erf Relu Sigmoid Softplus Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
Asinh Acosh Atanh Neg Reciprocal LeakyRelu ThresholdedRelu Elu Celu Selu Gelu HardSigmoid HardSwish Softsign Mish
Softmax LogSoftmax Identity Dropout Flatten Squeeze Transpose"""
REDUCTIONS = "Sum Min Max Prod L1 L2 SumSquare Mean LogSum LogSumExp"
GRID, IMAGE = "float[2,3] x", "float[1,2,3,4] x"
GRAPHS = {
    **{name: model(f"y = {name}(x)") for name in UNARY.split()},
    **{name: model(f"y = {name}(x, z)", "float[2,1] x, float[3] z") for name in ("Add", "Sub", "Mul", "Div", "Mean")},
    **{f"Reduce{name}": model(f"y = Reduce{name}<keepdims=0>(x, <0>)", GRID) for name in REDUCTIONS.split()},
    **{
        name: model(f"y = {name}(x, z)", "float[3] x, float[3] z")
        for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Min", "Max", "Sum")
    },
    "gemm": model("a = Gemm(x, W_3_4, W_4); b = Tanh(a); y = Gemm<transB=1, alpha=0.3, beta=-2.0>(b, W_2_4, W_1_2)"),
    "gemm of a column": model("y = Gemm<transA=1>(W_3_2, x, W_2_1)", "float[3,1] x"),
    "matrix on the left": model("y = MatMul(W_2_3, x)", "float[3,1] x"),
    "vectors": model("a = MatMul(x, W_3_3); y = MatMul(a, x)", "float[3] x"),
    "stacked matrices": model("a = Reshape(x, <2, 2, 1>); y = MatMul(W_2_3_2, a)", "float[1,4] x"),
    "reshaped": model("a = Reshape(x, <2, -1>); b = MatMul(a, W_2_3); y = Reshape(b, <0, 3, 1>)", "float[1,4] x"),
    "computed weights": model("w = Mul(W_3_2, P_2); t = Transpose(w); y = Gemm<transB=1>(x, t)"),
    "residual": model("a = MatMul(x, W_3_3); b = Relu(a); c = Add(b, x); y = Concat<axis=1>(c, W_1_2, b)"),
    "two outputs": model("a = Sin(x); y, z = Split<axis=1>(a, <1, 2>)", outputs="float[] z, float[] y"),
    "uneven split": model("z, y = Split<axis=-1, num_outputs=2>(x)", outputs="float[] y, float[] z"),
    "sequences": model(
        "n = Squeeze(<2>); s = SplitToSequence<axis=1>(x, n); i = Squeeze(<-1>); y = SequenceAt(s, i); "
        "t = SplitToSequence<axis=1, keepdims=0>(x); z = SequenceAt(t, i)",
        outputs="float[] y, float[] z",
    ),
    "pooled": model("y = GlobalAveragePool(x)", IMAGE),
    "old split": model("z, y = Split<axis=1, split=[2, 1]>(x)", opset=11),
    "slice": model("y = Slice(x, <-1, 1>, <-9, 9>, <3, 2>, <-2, 1>)", IMAGE),
    "old slice": model("y = Slice<starts=[1], ends=[9], axes=[1]>(x)", opset=9),
    "old axes": model("a = Unsqueeze<axes=[0, 3]>(x); b = Squeeze<axes=[1]>(a); y = ReduceMax<axes=[1]>(b)", opset=11),
    "old clip": model("y = Clip<min=-0.5>(x)", opset=9),
    "old pad": model("y = Pad<pads=[0, 1, 0, 2], value=1.5>(x)", opset=9),
    "clip": model('a = Clip(x, "", P); i = Constant<value_float=-inf>(); y = Clip(a, i)'),
    "limits by element": model("n = Neg(P_3); a = Max(x, n); y = Min(a, P_3, x)"),
    "pad": model("y = Pad(x, <1, 0, 0, 2>, W)"),
    "powers": model("t = Constant<value_floats=[2.0, -1.0, 0.5]>(); y = Pow(x, t)"),
    "remainder": model("y = Mod<fmod=1>(x, W_3)"),
    "whole numbers": model("a = Mul(x, P); i = Cast<to=7>(a); m = Mod(i, <3>); d = Div(i, <-2>); y = Add(m, d)"),
    "slopes": model("a = PRelu(x, W_3); y = LeakyRelu<alpha=3.0>(a)"),
    "alphas": model("a = Elu<alpha=0.4>(x); y = Celu<alpha=2.0>(a)"),
    "tanh gelu": model('y = Gelu<approximate="tanh">(x)'),
    "swish": model("y = Swish<alpha=1.5>(x)", opset=24),
    "logic": model("a = Less(x, W_3); b = Cast<to=9>(x); c = Xor(a, b); d = Not(a); e = And(b, d); y = Or(c, e)"),
    "guarded root": model("a = Greater(x, P); b = Sqrt(x); c = Where(a, b, x); d = CastLike(a, x); y = Add(c, d)"),
    "conv as dense": model(
        "a = Sub(x, W_1_1_1_3); b = Conv(a, W_4_1_1_3, W_4); y = Conv(b, W_2_4_1_1)", "float[1,1,1,3] x"
    ),
    "conv": model("y = Conv<pads=[1, 0, 0, 2], strides=[2, 1], dilations=[1, 2]>(x, W_3_2_2_2, W_3)", IMAGE),
    "einsum": model('a = Einsum<equation="bi,oij,bj->bo">(x, W_2_3_3, x); y = Einsum<equation="ji,ki">(W_3_2, a)'),
    "batch norm": model("y = BatchNormalization<epsilon=0.1>(x, W_2, W_2a, W_2b, P_2)", IMAGE),
    "instance norm": model("y = InstanceNormalization(x, W_2, W_2a)", IMAGE),
    "layer norm": model("y = LayerNormalization<epsilon=0.01>(x, W_3, W_3a)"),
    "rms norm": model("y = RMSNormalization(x, W_3)", opset=23),
    "scaler": model("y = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0]>(x)"),
    "softmax across": model("y = Softmax<axis=0>(x)", GRID),
    "argmax": model("y = ArgMax<keepdims=0>(x)", GRID),
    "last argmin": model("y = ArgMin<select_last_index=1>(x)", "float[4,2] x"),
    "argmax across a softmax": model("a = Softmax(x); b = Tile(a, <1, 1>); y = ArgMax(a)", GRID),
    "chosen row": model("i = ArgMax<axis=1, keepdims=0>(x); y = Gather(W_3_2, i)"),
    "chosen column": model("i = ArgMin<axis=1>(x); y = Gather<axis=1>(W_2_3_2, i)", GRID),
    "chosen element": model("i = ArgMax(x); s = Sin(x); y = GatherElements(s, i)", GRID),
    "fixed elements": model("i = Reshape(<2, 0>, <2, 1>); a = GatherElements<axis=1>(x, i); y = Gather(a, <-1>)", GRID),
    "one hot": model("i = ArgMax<axis=1, keepdims=0>(x); d = Squeeze(<3>); y = OneHot(i, d, W_2)"),
    "assigned": model("i = Reshape(<0, 2>, <1, 2>); a = GatherND(x, i); b = Exp(a); y = ScatterND(W_1_3, i, b)"),
    "scattered": model(
        "i = Reshape(<2, -3>, <1, 2>); a = Gather<axis=1>(x, <0, 1>); y = ScatterElements<axis=1>(x, i, a)"
    ),
    "chosen place": model("i = ArgMax(x); j = Reshape(i, <1, 3>); y = GatherND(W_2_2_2_4, j)", GRID),
    "shapes": model(
        "s = Shape(x); o = ConstantOfShape<value=float[1] {2}>(s); a = Expand(P, s); n = Size(x); "
        "i = Squeeze(<0>); j = Squeeze(<2>); r = Range(i, n, j); b = Sum(x, o, a); y = Gather<axis=1>(b, r)"
    ),
    "if": model(
        "s = ReduceSum<keepdims=0>(x); c = Less(s, W); y = If(c) <then_branch = a () => (float[] t) { t = Sin(x) }, "
        "else_branch = b () => (float[] e) { e = Mul(x, W_3) }>"
    ),
    "function": model(
        "y = own.Twice(x)", functions='<domain: "own", opset_import: ["" : 20]> Twice (a) => (b) { b = Add(a, a) }'
    ),
    "running sums": model("i = Squeeze(<1>); a = CumSum(x, i); y = CumSum<exclusive=1, reverse=1>(a, i)"),
    "unit length": model("a = LpNormalization(x); y = Add(a, W_3)"),
    "triangle": model("e = EyeLike<k=1>(x); a = Trilu<upper=0>(x); y = Add(a, e)", GRID),
    "finite": model("a = IsNaN(x); b = IsInf(x); c = Or(a, b); y = Where(c, W, x)"),
    "regressor": model(
        "y = ai.onnx.ml.LinearRegressor<targets=2, coefficients=[1.0, 2.0, 3.0, 0.5, 0.0, -1.0], "
        "intercepts=[1.0, 2.0]>(x)"
    ),
    "a late row that differs": model("k = Squeeze(<-1>); y = Trilu(x, k)", "float[4,3] x"),
    "rows that differ": model("y = Mul(x, W_2_1)", GRID),
    "rows that mix": model("m = ReduceMean(x, <0>); y = Sub(x, m)", GRID),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_computes_what_onnxs_evaluator_does(tmp_path, name):
    assert_agrees(tmp_path, GRAPHS[name])


def test_every_operator_is_in_some_graph_above():
    nodes = [node for graph in GRAPHS.values() for node in graph.graph.node]
    assert set(OPERATORS) <= {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes}


@pytest.mark.parametrize(("element", "dtype", "error"), [("double", np.float64, 1e-12), ("float16", np.float16, 1e-2)])
def test_weights_may_have_16_or_64_bits(tmp_path, element, dtype, error):
    graph = model("a = Gemm(x, W_3_4, W_4); y = Sigmoid(a)", f"{element}[1,3] x", f"{element}[] y", dtype=dtype)
    assert_agrees(tmp_path, graph, dtype, error)


def test_the_first_opsets_broadcast_from_an_axis_and_flatten_before_a_product_or_a_softmax(tmp_path):
    body = "a = Add<broadcast=1, axis=1>(x, W_2); b = Softmax(a); y = Gemm<broadcast=1>(b, W_4_1, W_1)"
    graph = model(body, "float[1,2,2] x", opset=6)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    x = np.array([0.1, 0.2, -0.3, 0.4])
    powers = np.exp(x + np.repeat(weights["W_2"], 2))
    expected = powers / powers.sum() @ weights["W_4_1"] + weights["W_1"]
    assert network_values(read(tmp_path, graph), [x])[0] == pytest.approx(expected)


@pytest.mark.parametrize("declared", ["float[8,3] x", "float[500000,3] x", "float[N,M] x", "float[N] x", "float[] x"])
def test_a_network_takes_one_sample_whatever_batch_it_was_exported_with(tmp_path, declared):
    graph = model("a = Gemm(x, W_3_4, W_4); y = Tanh(a)")
    points = _rng.normal(size=(5, 3))
    expected = evaluated(graph, points)
    graph.graph.input[0].CopyFrom(model("y = Neg(x)", declared).graph.input[0])
    assert network_values(read(tmp_path, graph), points) == pytest.approx(expected, abs=1e-5)


def test_a_batch_may_be_written_into_the_graph(tmp_path):
    network = read(tmp_path, model("a = Reshape(x, <5, 3, 1>); y = ReduceSum(a, <1>)", "float[5,3] x"))
    assert network_values(network, [[1, 2, 4]]).tolist() == [[7]]


def test_the_choice_of_a_softmax_policy_compares_its_logits_alone(tmp_path):
    network = read(
        tmp_path, model("l = ReduceLogSumExp(x); a = Sub(x, l); p = Softmax(a); y = ArgMax<axis=1>(p)", "float[1,2] x")
    )
    a, b = g.var("a"), g.var("b")
    assert network.at([Term(a), Term(b)]).output(0) == Term(g.ite(g.le(b, a), g.ZERO, g.ONE))


def test_an_index_out_of_range_is_undefined(tmp_path):
    network = read(tmp_path, model("y = Gather(W_3, x)", "int64[1] x"))
    assert np.isnan(network_values(network, [[2], [-3], [3], [-4], [0.5]])).ravel().tolist() == [0, 0, 1, 1, 1]


def test_only_what_feeds_the_outputs_in_use_is_read(tmp_path):
    graph = model("r = RandomNormalLike(x); s = Add(x, r); y = ReduceSum(x)", outputs="float[N,3] s, float[N,1] y")
    whole = read(tmp_path, graph)
    assert network_values(whole, [[1, 2, 3]], [3]) == network_values(read(tmp_path, graph, "y"), [[1, 2, 3]]) == 6
    tables = {"state": {"x": [0, 1]}, "networks": {"K": whole}}
    assert sa.verify(sa.Formulation(**tables, claims=[{"show": "K_4(x, x, x) <= 3.5"}]))
    with pytest.raises(sa.ModelError, match="the output s cannot be read: the operator RandomNormalLike"):
        sa.Formulation(**tables, claims=[{"show": "K_1(x, x, x) <= 3.5"}])
    with pytest.raises(sa.ModelError, match=r"no output Y\. Did you mean y"):
        read(tmp_path, graph, ["Y"])


def test_outputs_after_one_of_unknown_size_are_not_misnumbered(tmp_path):
    with pytest.raises(sa.ModelError, match=r"give outputs = \['y'\]"):
        read(tmp_path, model("s = NonZero(x); y = Neg(x)", outputs="int64[] s, float[] y"))


def test_weights_may_be_in_a_file_beside_it_as_torch_writes_them(tmp_path):
    graph = model("y = Gemm(x, W_3_2, W_2)")
    expected = evaluated(graph, np.eye(3))
    network = read(tmp_path, graph, save_as_external_data=True, location="net.onnx.data", size_threshold=0)
    assert network_values(network, np.eye(3)) == pytest.approx(expected, abs=1e-6)

    (tmp_path / "inner").mkdir()
    graph.graph.initializer[0].external_data[0].value = "../net.onnx.data"
    (tmp_path / "inner/net.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(sa.ModelError, match="cannot read its weights"):
        sa.Network.from_onnx(tmp_path / "inner/net.onnx")


def test_a_gelu_network_is_proved_and_its_false_twin_is_refuted(tmp_path):
    graph = model("a = Gemm(x, W_2_4, W_4); b = Gelu(a); y = Gemm(b, W_4_1)", "float[1,2] x")
    onnx.save(graph, tmp_path / "net.onnx")
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2).astype(np.float32)
    highest = ReferenceEvaluator(graph).run(None, {"x": grid})[0].max()
    text = 'state = { x = [-1, 1], y = [-1, 1] }\nnetworks.V = "net.onnx"\nclaims = [{ show = "V(x, y) <= %f" }]'
    for bound, status in ((highest + 0.05, "proved"), (highest - 0.05, "refuted")):
        (tmp_path / "m.toml").write_text(text % bound)
        assert sa.verify(sa.load(tmp_path / "m.toml")).status == status


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (model("y = GRU(x, W_1_3_3, W_1_3_1)"), "the operator GRU is not supported"),
        (model("y = Relu(x)", opset=99), "it has opset 99"),
        (model("y = own.Relu(x)"), "the operator own.Relu is not supported"),
        (model("y = Relu<leak=0.1>(x)"), "it has the attribute leak"),
        (model("y = Conv<group=2>(x, W_2_1_1_1)", IMAGE), "group = 2"),
        (model('y = Pad<mode="edge">(x, <0, 1, 0, 1>)'), "mode = edge"),
        (model("y = BatchNormalization<training_mode=1>(x, W_3, W_3, W_3, P_3)"), "training_mode = 1"),
        (model("t = Cast<to=9>(P); y = Dropout(x, P, t)"), "while training"),
        (model("y = Cast<to=3>(x)"), "INT8"),
        (model("y = MatMul(x, W_3_2)", "int8[1,3] x", dtype=np.int8), "floating-point or whole"),
        (model("i = Cast<to=7>(x); y = ReduceMean(i)"), "rounds whole numbers"),
        (model("i = Cast<to=7>(x); y = Reshape(x, i)"), "shape must be constant"),
        (model("i = Constant<value_float=inf>(); y = Add(x, i)"), "not finite"),
        (model("y = MatMul(x, W_4_2)"), r"\(1, 3\) and \(4, 2\)"),
        (model("y = Tile(x, <100000, 100000>)"), "limits of a network"),
        (model("y = Expand(x, <1000000000, 3>)"), "limits of a network"),
        (model("y = Neg(x)", "float[1,3,224,224] x"), "limits of a network"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_would_be_misread_is_refused_by_name(tmp_path, graph, message):
    with pytest.raises(sa.ModelError, match=message):
        read(tmp_path, graph)


def test_a_damaged_file_is_read_or_refused(tmp_path):
    rng, files, refused = random.Random(0), [graph.SerializeToString() for graph in GRAPHS.values()], 0
    for _ in range(500):
        (tmp_path / "net.onnx").write_bytes(damaged(rng.choice(files), rng))
        try:
            network = sa.Network.from_onnx(tmp_path / "net.onnx")
            network_values(sa.Network.from_table(network.table()), np.ones((1, network.inputs)))
        except sa.ModelError:
            refused += 1
    assert 250 < refused < 500


def test_a_missing_extra_names_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(sa.ModelError, match=r'pip install "\.\[onnx\]"'):
        sa.Network.from_onnx("net.onnx")
