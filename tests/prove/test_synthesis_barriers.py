"""Barriers that need no equilibrium."""

import tomllib
from functools import cache

import pytest

import safeagent as sa

# Braking at no less than 4 stops the train within v**2 / 8, so the area that can be kept is the integral of that.
TRAIN = sa.Formulation(
    state={"x": [0, 100], "v": {"range": [0, 20], "saturate": True}},
    input={"a": [-5, 1]},
    uncertain={"slope": [-1, 1]},
    flow={"x": "v", "v": "a + slope"},
    task={"safe": "x <= 90", "start": {"x": 10, "v": 15}},
    actions={"brake": {"a": -5}},
)
KERNEL = 90 * 20 - 20**3 / 24


@cache
def train():
    return sa.synthesize(TRAIN, refine=0, jobs=1)


def test_a_barrier_holds_nearly_all_that_braking_can_keep():
    assert train().method == "template" and train().checked
    assert train().volume == pytest.approx(KERNEL, rel=0.06)
    shield = sa.Shield(train().certificate)
    assert shield.certified([35, 19.9]) and not shield.certified([41, 19.9])  # It needs 49.5 to stop.


def test_the_same_barrier_is_not_proved_on_a_steeper_slope():
    steeper = TRAIN.replace(uncertain={"slope": [-1, 2]}, **tomllib.loads(train().toml))
    assert sa.verify(steeper, jobs=1).status == "refuted"


def test_a_safe_set_that_is_kept_whole_needs_no_barrier():
    """The field is tangent to both edges of the ring."""
    ring = sa.Formulation(
        state={"x": [-2, 2], "y": [-2, 2]}, flow={"x": "-y", "y": "x"}, task={"safe": "1 <= x**2 + y**2 <= 2"}
    )
    assert sa.synthesize(ring, jobs=1).method == "safe set"
    assert sa.synthesize(ring.replace(flow={"y": "x + y / 10"}), jobs=1).status == "refuted"
