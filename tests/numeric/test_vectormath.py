"""The accuracy that `vectormath` states, against mpmath, with and without a fused multiply-add."""

import math
import platform
from fractions import Fraction

import llvmlite.binding as llvm
import mpmath
import numpy as np
import pytest

from safeagent.model import graph as g
from safeagent.numeric import assembly
from safeagent.numeric.compile import Compiled


@pytest.fixture(params=["this processor", "no FMA"])
def processor(request, monkeypatch):
    if request.param == "no FMA":
        if platform.machine() != "x86_64":
            pytest.skip("Only x86 comes without it.")
        monkeypatch.setattr(assembly, "processor", lambda: ("x86-64", llvm.FeatureMap(fma=False)))
    assembly._assemble.cache_clear()
    yield
    assembly._assemble.cache_clear()


def hardest_angles():
    """Doubles next to multiples of pi / 2, among them the nearest of each size, from continued fractions."""
    with mpmath.workprec(300):
        quarter = Fraction(int(mpmath.pi * 2**250), 2**251)
    multiples = list(range(1, 200))
    for exponent in range(1, 50):
        in_ulps = quarter * 2 ** (52 - exponent)
        for unit in (1, 2):
            multiples.append(unit * (unit * in_ulps).limit_denominator(2**exponent).denominator)
    angles = np.array([float(n * quarter) for n in multiples])
    angles = np.concatenate([angles, np.nextafter(angles, 0), np.nextafter(angles, np.inf)])
    return angles[angles <= 1e15]


def arguments(name, count=1500):
    rng = np.random.default_rng(0)
    if name == "log":
        near_one = 1 + rng.uniform(-1, 1, count) * 10 ** rng.uniform(-16, -0.3, count)
        return np.concatenate([near_one, rng.uniform(0.5, 3, count), 10 ** rng.uniform(-323, 308, count)])
    top = {"sin": 1e15, "cos": 1e15, "exp": 709.7, "tanh": 30}[name]
    sizes = [rng.uniform(0, 4, count), rng.uniform(0, top, count), 10 ** rng.uniform(-20, math.log10(top), count)]
    sizes = np.concatenate([*sizes, [1e-310], hardest_angles() if name in ("sin", "cos") else []])
    return np.append(sizes * rng.choice([-1, 1], len(sizes)), rng.uniform(-746, -700, 100))


def worst_error(name, points, values):
    """In ulps, but for cos, where it is absolute."""
    with mpmath.workprec(120):
        truths = map(getattr(mpmath, name), points.tolist())
        return max(
            abs(value - truth) / (1 if name == "cos" else math.ulp(float(truth)))
            for value, truth in zip(values.tolist(), truths, strict=True)
        )


@pytest.mark.parametrize(("name", "bound"), [("sin", 4), ("exp", 4), ("log", 4), ("tanh", 4), ("cos", 5e-16)])
def test_each_function_is_as_accurate_as_stated(processor, name, bound):
    x, points = g.var("x"), arguments(name)
    values = Compiled([g.call(name, x)], [x], fast=True)(points[:, None])[:, 0]
    if name in ("sin", "cos") and not assembly.has_fma():
        assert values.tolist() == list(map(getattr(math, name), points))
    else:
        assert worst_error(name, points, values) <= bound


def test_sin_and_cos_of_huge_angles_are_never_beyond_one(processor):
    x, points = g.var("x"), 10 ** np.random.default_rng(0).uniform(15, 308, (2000, 1))
    assert not np.any(abs(Compiled([g.call("sin", x), g.call("cos", x)], [x], fast=True)(points)) > 1)
