import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.numeric.compile import Compiled

x, y = g.var("x"), g.var("y")
EVERY_OPERATION = [
    3 * x - y / 7 + g.PI,
    x * y,
    x / y,
    x**5,
    *(g.call(op, x) for op in g.FUNCTIONS),
    g.extreme("min", x, y),
    g.extreme("max", x, g.const(Fraction(1, 2))),
    g.ite(g.any_of(g.lt(x, y), g.all_of(g.le(y, Fraction(1, 4)), g.le(x, Fraction(1, 2)))), x, -y),
]


def test_the_cases_cover_every_operation():
    assert {node.op for node in g.order(EVERY_OPERATION)} == set(g.OPERATIONS)


@pytest.mark.parametrize("fast", [False, True])
def test_each_operation_agrees_with_exact_arithmetic_alone_and_in_a_batch(fast):
    function, points = Compiled(EVERY_OPERATION, [x, y], fast), np.random.default_rng(0).uniform(0.01, 0.99, (21, 2))
    batch = function(points)
    for point, found in zip(points, batch, strict=True):
        at = {x: Fraction(point[0]), y: Fraction(point[1])}
        assert found == pytest.approx([exact.bounds(node, at)[0] for node in EVERY_OPERATION], rel=2e-15)
        assert function(point).tobytes() == found.tobytes()


def test_the_vector_functions_treat_special_values_as_numpy_does():
    names = ["sin", "cos", "exp", "tanh", "log"]
    points = np.array([0.0, -1.0, math.pi, np.inf, -np.inf, np.nan, 710.0, -740.0, -800.0, 5e-324])
    found = Compiled([g.call(name, x) for name in names], [x], fast=True)(points[:, None])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found.T, [getattr(np, name)(points) for name in names], rtol=1e-12)


def test_nan_passes_through_extremes_and_satisfies_no_comparison():
    function = Compiled([g.extreme("min", x, y), g.extreme("max", x, y), g.le(x, y), g.lt(y, x)], [x, y])
    for point in ([np.nan, 1], [1, np.nan]):
        np.testing.assert_array_equal(function(point), [np.nan, np.nan, 0, 0])


def test_a_whole_quotient_is_exact():
    assert Compiled([g.call("floor", x / y)], [x, y], fast=True)([49, 49])[0] == 1


def test_a_pickle_holds_no_address():
    function = Compiled([x * y], [x, y])
    assert function([2, 3])[0] == 6
    copy = pickle.loads(pickle.dumps(function))
    assert "address" not in vars(copy)
    assert copy([2, 4])[0] == 8


def test_a_row_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="rows of 2"):
        Compiled([x * y], [x, y])([1.0])


@pytest.mark.parametrize("fast", [False, True])
def test_a_dense_layer_gives_the_same_bits_in_a_loop_as_written_out(fast):
    rng, inputs = np.random.default_rng(0), [g.var(f"x{k}") for k in range(17)]
    weights = [[Fraction(int(w), 7) for w in row] for row in rng.choice([-9, -7, -2, 1, 7, 30], (19, 17))]
    rows = [g.total(zip(row, inputs, strict=True), k % 3) for k, row in enumerate(weights)]
    points = np.vstack([rng.normal(size=(8, 17)), np.zeros(17)])
    apart = np.hstack([Compiled(rows[k : k + 10], inputs, fast)(points) for k in (0, 10)])
    together = Compiled(rows, inputs, fast)
    assert together(points).tobytes() == apart.tobytes() and together(points[0]).tobytes() == apart[0].tobytes()
    assert apart == pytest.approx(points @ np.array(weights, float).T + np.arange(19) % 3)
