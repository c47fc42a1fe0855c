"""A task with arrays, parameters and a setpoint."""

import pickle
import subprocess
from functools import cache

import numpy as np
import pytest

import safeagent as sa
from safeagent.shield import OutsideRegion, Shield
from safeagent.shield.export import export_c
from tests.shield.test_export_c import FLAGS

TABLES = {
    "state": {"p": {"shape": [2], "range": [-2, 2]}},
    "input": {"u": {"shape": [2], "range": [-1, 1]}},
    "parameter": {"posts": {"shape": [2, 2], "range": [-1, 1]}},
    "setpoint": {
        "rest": {"shape": [2], "range": [-1, 1], "guess": "p", "when": "all(rest[0] <= q[0] - 0.5 for q in posts)"}
    },
    "step": {"p": "p + u"},
    "task": {"lyapunov": "(p[0] - rest[0])**2", "level": 0.01, "start": {"p": 0, "rest": 0, "posts": 1}},
    "actions": {"hold": {"u": "[(rest[0] - p[0]) / 4, 0]"}},
}
POSTS = {"posts": [[1, 1], [0.75, 0]]}


@cache
def shield():
    return Shield(sa.verify(sa.Formulation(**TABLES), timeout=20).certificate)


def test_a_state_is_certified_or_not_by_the_parameters_that_come_with_it():
    assert (shield().states, len(shield().parameters)) == (("p[0]", "p[1]"), 6)
    assert shield().certified([[0, 0], [0.9, 0.9], [0.3, 0]], POSTS).tolist() == [True, False, False]
    assert shield().certified({"p": [0.3, 0]}, {"posts": 1})
    assert [shield().certified([0, 0], POSTS | {"rest": [x, 0]}) for x in (0.05, 0.2)] == [True, False]
    assert shield().allowed(np.zeros(2), parameters=POSTS).tolist() == [True]
    with pytest.raises(OutsideRegion):
        shield().start([0, 0], parameters={"posts": 5})


def test_an_episode_keeps_its_parameters_and_is_told_only_the_state():
    p, episode = np.zeros(2), shield().start([0, 0], parameters=POSTS | {"rest": [0.06, 0]})
    episode.filter("hold")
    assert episode.inputs.tolist() == [0.015, 0]
    for _ in range(20):
        episode.observe(p := p + episode.inputs)
        episode.filter([1.0, 0.0])
    assert 0.155 < p[0] <= 0.16
    assert (episode.state.tolist(), episode.parameters.tolist()) == (p.tolist(), [1, 1, 0.75, 0, 0.06, 0])
    with pytest.raises(sa.ModelError, match="whole episode"):
        episode.observe([*p, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "parameters", [None, {}, {"posts": [1, 1, 1]}, POSTS | {"p": 0}, {"posts": "a"}, [1, 1, -1, 0]]
)
def test_parameters_that_are_missing_or_misshapen_are_bad_input(parameters):
    for call in (shield().start, shield().certified, shield().allowed):
        with pytest.raises(sa.ModelError, match="parameters"):
            call(np.zeros(2), parameters=parameters)


def test_c_takes_the_parameters_at_the_start(tmp_path):
    export_c(shield(), tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "shield.h"
        int main(void)
        {
            double p[SHIELD_STATES] = {0, 0}, given[SHIELD_PARAMETERS] = {1, 1, 0.75, 0, 0.06, 0}, u[SHIELD_INPUTS];
            shield_episode episode;
            if (shield_start(&episode, p, given) || shield_filter(&episode, 0, u) || u[0] != 0.015) return 1;
            if (shield_observe(&episode, u, 1) || shield_violated(&episode)) return 2;
            given[2] = -0.1;
            return shield_start(&episode, p, given) == SHIELD_UNSAFE ? 0 : 3;
        }
    """)
    subprocess.run(["cc", *FLAGS, "main.c", "shield.c", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 0


def test_a_state_that_is_not_measured_is_left_out():
    state = {"x": [-1, 1], "w": {"range": [-1, 1], "measured": False}}
    certificate = sa.verify(sa.Formulation(state=state, step={"x": "w / 2", "w": "x / 2"}, task={})).certificate
    assert Shield(certificate).states == ("x",) and Shield(certificate).start([0.5]).estimate.tolist() == [[-1, 1]]


@pytest.mark.parametrize("dynamics", [{"step": {"x": "x + u"}}, {"flow": {"x": "u"}, "timing": {"period": 1}}])
def test_held_inputs_allow_for_the_error_in_a_parameter(dynamics):
    formulation = sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-1, 1]},
        parameter={"wall": [1, 1.5]},
        sensor={"wall": 0.2},
        task={"safe": "-3 <= x <= wall + 0.1", "lyapunov": "x**2", "level": 4, "start": {"x": 0}},
        actions={"back": {"u": "-x / 4"}},
        **dynamics,
    )
    shield = Shield(sa.verify(formulation, jobs=1).certificate)
    for wall in (1.25, 1.5):  # The second is at the end of its range.
        (u,) = shield.start([0.9], parameters={"wall": wall}).filter([1.0])
        assert 0.75 * (wall - 1) < u <= wall - 1  # The true wall may be 0.2 nearer. A flow's enclosure is wider.


def test_a_guess_does_not_have_the_benefit_of_a_sensor():
    near = "(x - rest)**2 <= 0.0625"
    formulation = sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-1, 1]},
        parameter={"wall": [0, 1.5]},
        sensor={"wall": 0.2},
        setpoint={"rest": {"range": [-1, 1.2], "guess": "x", "when": "rest <= wall - 0.3"}},
        step={"x": "x + u"},
        task={"safe": "x <= wall", "lyapunov": "(x - rest)**2", "level": 0.0625, "start": near},
        actions={"hold": {"u": "(rest - x) / 2"}},
    )
    shield, seen = Shield(sa.verify(formulation, jobs=1).certificate), {"wall": 1.25}  # It may be at 1.05.
    assert shield.certified([[0.7], [0.9]], seen).tolist() == [True, False]
    assert pickle.loads(pickle.dumps(shield)).certified([0.9], seen | {"rest": 0.7})
    with pytest.raises(OutsideRegion, match="guess"):
        shield.start([0.9], parameters=seen)


def test_a_setpoint_among_the_states_is_not_dropped():
    with pytest.raises(sa.ModelError, match="rest is a setpoint"):
        shield().start({"p[0]": 0, "p[1]": 0, "rest": [0.05, 0]}, parameters=POSTS)
