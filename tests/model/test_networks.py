"""Networks from numpy's arrays, and the form in which they are stored."""

import base64
import json
import random
import zlib
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.model import graph as g
from safeagent.model.functions import Term
from tests.importers.doubles import network_values
from tests.model.test_inputs import damaged

_rng = np.random.default_rng(0)
POINTS = _rng.normal(size=(20, 2))
A, B, C, D = (_rng.normal(size=shape) for shape in [(2, 3), 3, (2, 3), 2])
NETWORK = sa.Network([A.T, C, [1, -2]], [B, D, [0]], ["relu", "sigmoid", "linear"])


def test_a_network_computes_what_numpy_does():
    expected = 1 / (1 + np.exp(-(np.maximum(POINTS @ A + B, 0) @ C.T + D))) @ [1, -2]
    assert network_values(NETWORK, POINTS)[:, 0] == pytest.approx(expected)


def test_a_weight_stands_for_its_binary_value():
    product = sa.Network([[0.1]]).at([Term(g.const(10))]).output(0).value
    assert product.data == 10 * Fraction(0.1) != 1


def test_a_network_is_the_same_problem_as_its_neurons_written_out():
    """The first release stored networks so, and its certificates must match the files that they were proved for."""
    weights, bias = np.float32([0.3, -0.7]), np.float32(0.1)
    neuron = "tanh({} * a + {} * b + {})".format(*(Decimal(float(number)) for number in (*weights, bias)))
    tables = {"state": {"x": [0, 1]}, "claims": [{"show": "V(sqrt(x), x) < 1"}]}
    written = sa.Formulation(**tables, define={"V(a, b)": neuron})
    assert written.answers(sa.Formulation(**tables, networks={"V": sa.Network([weights], [bias], ["tanh"])}))


def test_a_network_is_undefined_where_an_argument_is():
    x = g.var("x")
    assert NETWORK.at([Term(x), Term(g.call("sqrt", x), g.le(-x))]).output(0).defined is g.le(-x)


def test_one_network_cannot_take_the_names_of_another():
    networks = {"V": sa.Network([np.eye(2)]), "V_1": sa.Network([[1, 2]])}
    with pytest.raises(sa.ModelError, match="declared twice"):
        sa.Formulation(state={"x": [0, 1]}, networks=networks, claims=[{"show": "V_1(x, x) < 2"}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one matrix, one bias"),
        (([A.T, A.T],), "layer 2 takes 2 inputs, and is given 3"),
        (([A], [B]), r"Give it as \(outputs, inputs\)"),
        (([A, [np.nan, 1]],), "layer 2 has a weight that is not finite"),
        (([A, C.T], None, "rleu"), "Did you mean relu"),
        (([np.ones((1001, 1000))],), "limits of a network"),
    ],
)
def test_bad_layers_are_refused(arguments, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.Network(*arguments)


def test_wide_linear_layers_are_refused_before_they_are_multiplied_out():
    network = sa.Network([np.ones((300, 300))] * 2 + [np.ones(300)], activation="linear")
    with pytest.raises(sa.ModelError, match="no activation between them"):
        network.at([Term(g.var(f"x{k}")) for k in range(300)]).output(0)


@pytest.mark.parametrize(("dtype", "bytes_each"), [(np.float32, 6), (np.float64, 12)])
def test_a_stored_network_is_small_and_is_the_very_same_function(dtype, bytes_each):
    weights = [_rng.normal(size=shape).astype(dtype) for shape in [(64, 2), (64, 64), (1, 64)]]
    network, arguments = sa.Network(weights), [Term(g.var("x")), Term(g.var("y"))]
    table = json.loads(json.dumps(network.table()))
    assert len(table["layers"]) < bytes_each * sum(matrix.size for matrix in weights)
    assert sa.Network.from_table(table).at(arguments).output(0) == network.at(arguments).output(0)


def stored(data):
    return NETWORK.table() | {"layers": base64.b64encode(zlib.compress(data)).decode()}


CONTENT = zlib.decompress(base64.b64decode(NETWORK.table()["layers"]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (NETWORK.table() | {"inputs": 3}, "inputs = 2"),
        (NETWORK.table() | {"layers": NETWORK.table()["layers"][:-8]}, "cut short"),
        (stored(CONTENT.replace(b'"format":1', b'"format":2')), "Upgrade safeagent"),
        (stored(CONTENT.replace(b"[0,1]", b"[0,2]")), "reads a later unit"),
        (stored(CONTENT.replace(b"[0,1]", b"[0,-1]")), "reads a later unit"),
        (stored(CONTENT.replace(b"relu", b"eval")), "damaged"),
        (stored(CONTENT + bytes(8)), "left over"),
        (stored(CONTENT[:-8] + np.float64("nan").tobytes()), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stored_network_that_was_changed_is_refused(table, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.Network.from_table(table)


def test_a_damaged_stored_network_is_read_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        try:
            network_values(sa.Network.from_table(stored(damaged(CONTENT, rng))), POINTS)
        except sa.ModelError:
            refused += 1
    assert 150 < refused < 300
