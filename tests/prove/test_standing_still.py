"""Tables in which the state comes to rest on a limit, or is left where it is."""

from dataclasses import replace

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Tree


def car(sign=1, brake=-1, **tables):
    """It cannot reverse, and must stop before a wall at 10, or with the sign -1 at -10."""
    return sa.Formulation(
        state={"x": sorted([-sign, 11 * sign]), "v": {"range": sorted([0, 3 * sign]), "saturate": True}},
        input={"a": [-1, 1]},
        task={"safe": f"{sign} * x <= 10", "start": {"x": 0, "v": sign}},
        actions={"brake": {"a": brake * sign}, "go": {"a": sign}},
        **tables or {"flow": {"x": "v", "v": "a"}, "timing": {"period": 0.1}},
    )


@pytest.mark.parametrize("sign", [1, -1], ids=["at its lower limit", "at its upper limit"])
def test_a_car_that_stands_before_a_wall_keeps_nearly_all_of_its_kernel(sign):
    verdict = sa.synthesize(car(sign), method="table", refine=0.3, jobs=1)
    assert 0.9 * 28.5 < verdict.volume < 28.6  # The kernel is x + v**2 / 2 <= 10.
    x, v = 0.0, 1.0
    episode = sa.Shield(verdict.certificate).start([0, sign])
    for _ in range(120):
        episode.filter("go")
        a = sign * episode.inputs[0]
        moving = 0.1 if a > 0 else min(0.1, v)
        cruising = max(0.0, 0.1 - (3 - v)) if a > 0 else 0.0
        x, v = x + v * moving + a * (moving**2 - cruising**2) / 2, float(np.clip(v + 0.1 * a, 0, 3))
        episode.observe([sign * x, sign * v])
        assert x <= 10
    assert x > 9


def test_a_map_may_stand_still_too():
    assert sa.synthesize(car(step={"x": "x + 0.1 * v", "v": "v + 0.1 * a"}), method="table", refine=0, jobs=1)


@pytest.mark.parametrize(
    "change",
    [{"flow": {"x": "v + 1e-9"}}, {"flow": {"v": "a + 1.001 * (1 - min(1000 * v, 1))"}}],
    ids=["it creeps", "it comes off its limit"],
)
def test_a_car_that_never_quite_stands_is_not_held(change):
    certificate = sa.synthesize(car(), method="table", refine=0, jobs=1).certificate
    with pytest.raises(sa.InvalidCertificate, match="brake"):
        sa.check_certificate(replace(certificate, formulation=car().replace(**change)), jobs=1)


def test_a_cut_at_the_top_of_whole_numbers_would_hide_one():
    tree = Tree(np.zeros(1), np.ones(1), np.array([0, -1, -1], np.int8), np.ones(1))
    assert tree.meeting(np.ones((1, 1)), np.ones((1, 1)))[1].tolist() == [1]
    with pytest.raises(sa.InvalidCertificate):
        tree.leaves(np.array([True]))
