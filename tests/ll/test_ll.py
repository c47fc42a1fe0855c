import contextlib
import itertools
import json
import math
from functools import cache

import numpy as np
import pytest
import sympy as sp
from hypothesis import given
from hypothesis import strategies as st

import safeagent as sa
from safeagent import cli
from safeagent.numeric.simulator import GOAL, Simulator
from safeagent.shield import Violation
from safeagent.training import Stopped

# The model says that `right` raises x. On a plant with sign = -1 the motor is wired the other way.
LINE = {
    "state": {"x": {"range": [0, 9], "integer": True, "saturate": True}},
    "input": {"u": [-1, 1]},
    "define": {"sign": 1},
    "step": {"x": "x + sign * u"},
    "task": {"lyapunov": "9 - x", "goal": "x == 9", "start": {"x": 4}, "level": 9, "min_drop": 1},
    "actions": {"left": {"u": -1}, "right": {"u": 1}},
}


@cache
def certificate(name):
    return sa.verify(sa.Formulation(**LINE) if name == "line" else sa.load(name)).certificate


class Problem:
    """A random deterministic problem. State 0 is the goal, and the candidates lie in (0, 4]."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.size = int(rng.integers(2, 7))
        self.next = rng.integers(self.size, size=(self.size, 2))
        self.values = rng.integers(1, 5, (rng.integers(1, 4), self.size))
        self.bins = rng.integers(3, size=self.size)
        self.candidates = [row.__getitem__ for row in self.values]
        self.every_policy = [np.array(choice)[self.bins] for choice in itertools.product(range(2), repeat=3)]

    def start(self):
        return int(self.rng.integers(1, self.size))

    def descends(self, values, s, a):
        return self.next[s, a] == 0 or values[s] - values[self.next[s, a]] >= 1

    def explicit(self, policies):
        return sa.LL(self.candidates, [p.__getitem__ for p in policies], actions=2, delta=1)

    def efficient(self):
        return sa.LLE(self.candidates, (self.bins.__getitem__, 3), actions=2, delta=1)


@given(seed=st.integers(0, 10**6), efficient=st.booleans())
def test_an_agent_that_shuns_the_goal_never_exceeds_the_bound_of_theorem_9_2(seed, efficient):
    problem, lengths = Problem(seed), []
    policies = problem.every_policy if efficient else problem.rng.integers(2, size=(3, problem.size))
    ll = problem.efficient() if efficient else problem.explicit(policies)
    pairs, bound = len(problem.values) * len(policies), ll.bound(4)
    with contextlib.suppress(sa.NoLyapunovFunction):
        for _ in range(30):
            state = problem.start()
            lengths.append(0)
            while state and lengths[-1] <= 4 * pairs:
                allowed = problem.rng.permutation(np.flatnonzero(ll.allowed(state)))
                action = max(allowed, key=lambda a, state=state: problem.next[state, a] != 0)
                ll.observe(state, action, after := int(problem.next[state, action]), goal=after == 0)
                state, lengths[-1] = after, lengths[-1] + 1
    assert bound.steps == 4 and sum(max(n - 4, 0) for n in lengths) <= bound.loss <= 4 * (pairs - 1) + 1
    assert sum(n > 4 for n in lengths[: None if ll.survivors else -1]) <= bound.long_trials
    for name, values in zip(ll.candidates.names, problem.values, strict=True):
        true = any(all(problem.descends(values, s, p[s]) for s in range(1, problem.size)) for p in policies)
        assert name in ll.survivors or not true


@given(seed=st.integers(0, 10**6))
def test_ll_and_lle_allow_what_figure_9_1_does(seed):
    problem = Problem(seed)
    both, state = (problem.explicit(problem.every_policy), problem.efficient()), problem.start()
    pairs = set(itertools.product(range(len(problem.values)), range(8)))
    active = {c for c, _ in pairs}
    for _ in range(30):
        if not pairs:
            break
        acts = {problem.every_policy[p][state] for c, p in pairs if c in active}
        assert all(set(np.flatnonzero(ll.allowed(state))) == acts for ll in both)
        action = problem.rng.choice(sorted(acts))
        after = int(problem.next[state, action])
        for ll in both:
            ll.observe(state, action, after, goal=after == 0)
        failed = {c for c, values in enumerate(problem.values) if not problem.descends(values, state, action)}
        pairs = {(c, p) for c, p in pairs if c not in failed or problem.every_policy[p][state] != action}
        active = (active - failed if after else set()) or {c for c, _ in pairs}
        state = after or problem.start()
    assert all(bool(ll.survivors) == bool(pairs) for ll in both)


def line_ll():
    x = sp.Symbol("x")
    return sa.LLE(
        {"up": 9 - x, "flat": "1", "root": "sqrt(x - 5)"},
        [(0, 10, 2)],
        actions=["left", "right"],
        delta=0.1,
        states=[x],
    )


LOG = "x,action,next_x,goal\n4,left,3,0\n3,right,4,0\n8,1,9,1\n"


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG.replace(",1", ",1.0e+00"),
        "\ufeff" + LOG.replace("\n", "\r\n\r\n"),
        LOG.replace(",", " , ").replace(" 0", " FALSE"),
    ],
)
def test_a_log_rules_out_what_failed_or_was_undefined_and_a_file_keeps_that(text, tmp_path):
    (tmp_path / "log.csv").write_bytes(text.encode())
    fed = line_ll()
    assert fed.feed(tmp_path / "log.csv") == 3
    fed.save(tmp_path / "ll")
    for ll in (fed, sa.LL.load(tmp_path / "ll")):
        assert ll.survivors == ("up",) and ll.witnesses["flat"] == [3] and "root: ruled out at x=3" in str(ll)
        assert ll.allowed([2]).tolist() == ll.okay([2])["up"].tolist() == [False, True] and ll.allowed([7]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace(",", "|"), "delimiter"),
        (LOG.replace("next_x", "nxt_x"), "Did you mean nxt_x"),
        (LOG + "2,jump,3,0\n", "line 5: there is no action 'jump'"),
        (LOG + "nan,left,3,0\n", "line 5: x is 'nan'"),
        (LOG + "2,5,left,3,0\n", "line 5: it has 5 cells"),
        (LOG + "2,left,3,\n", "line 5: goal"),
    ],
)
def test_a_faulty_log_is_named_and_changes_nothing(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(sa.ModelError, match=message):
        (ll := line_ll()).feed(tmp_path / "log.csv")
    assert ll.beliefs.okay.all()


@pytest.mark.parametrize("actions", [0, 10**9, "left", 2.5])
def test_a_senseless_menu_is_refused_before_it_is_built(actions):
    with pytest.raises(sa.ModelError, match="give their number"):
        sa.LLE(["x0"], [(0, 1, 2)], actions=actions, delta=1)


def test_callables_must_be_given_again_to_load(tmp_path):
    ll = sa.LL([abs], policies := [lambda s: 0, lambda s: 1], actions=2, delta=1)
    ll.observe(3, 0, 4)
    ll.save(tmp_path / "ll")
    with pytest.raises(sa.ModelError, match="candidates= again"):
        sa.LL.load(tmp_path / "ll")
    assert sa.LL.load(tmp_path / "ll", [abs], policies=policies).allowed(3).tolist() == [False, True]


def test_lle_has_at_least_30_times_fewer_time_outs_than_the_same_actions_unrestricted():
    options = {"trials": 300, "runs": 16, "shield": False, "plant": {"length": 2.4}}
    free, steered = (sa.train("pendulum-unknown-length", ll=ll, **options) for ll in (False, True))
    assert free.timeouts >= 30 * max(steered.timeouts, 1)
    for run in range(steered.runs):
        assert all(abs(float(name.split()[1]) - 2.4) < 0.7 for name in steered.ll(run).survivors)


def test_on_a_longer_pendulum_the_monitor_speaks_in_the_first_trial_and_the_agent_swings_up(capsys):
    words = ["train", "pendulum-unknown-length", "--plant", "length=2", "--trials", "50", "--json"]
    assert cli.run([*words, "--ll"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["violations"], result["first_violation_trial"], result["timeouts"]) == (1, 1, 0)
    assert "length 2" in result["survivors"][0] and result["step_bound"] is None


def test_on_the_right_pendulum_the_monitor_is_silent():
    shield = sa.Shield(certificate("pendulum-unknown-length"), free_steps=10)
    training = sa.train(shield.formulation, 200, runs=16, shield=shield, ll=True, exploration=0.5)
    assert training.violations == training.timeouts == 0 and training.steps > 100_000


def test_without_ll_a_violation_stops_the_run_or_turns_to_the_fallback():
    line = sa.Formulation(**LINE)
    with pytest.raises(Stopped, match="right led from x = 4 to x = 3") as stop:
        sa.train(line, 5, shield=certificate("line"), plant={"sign": -1})
    assert stop.value.training.steps == 1
    with pytest.warns(RuntimeWarning):
        training = sa.train(line, 5, shield=sa.Shield(certificate("line"), fallback="left"), plant={"sign": -1})
    assert training.test.steps.tolist() == [[7] * 5]


def test_a_plant_that_is_unsafe_only_within_an_action_is_a_violation_too():
    whole = {"range": [0, 8], "integer": True}
    model = sa.Formulation(
        state={"x": whole, "y": whole},
        define={"bump": 0},
        step={"x": "x + 1", "y": "bump if x % 2 == 0 else 0"},
        timing={"duration": 2},
        task={"lyapunov": "8 - x", "goal": "x >= 8", "safe": "y <= 1", "start": {"x": 0, "y": 0}},
    )
    proof = sa.verify(model).certificate
    assert sa.train(model, 5, shield=proof, plant={"bump": 1}).violations == 0
    with pytest.raises(Stopped, match="to x = 2, y = 0, and on the way it was unsafe") as stop:
        sa.train(model, 5, shield=proof, plant={"bump": 2})
    assert stop.value.training.steps == stop.value.training.violations == 1
    with pytest.warns(RuntimeWarning, match="does not cover this plant"):
        assert sa.train(model, 5, shield=proof, plant={"bump": 2}, fallback=0).failures == 10


def test_a_plant_that_no_candidate_fits_is_a_clear_outcome():
    with pytest.raises(Stopped, match="none of the candidates is a Lyapunov function"):
        sa.train(sa.Formulation(**LINE), 5, shield=False, ll=True, plant={"sign": 0})


def episode_length(shield, plant, start, samples=None):
    """An agent that always proposes the last action, unless that is MEA."""
    simulator, state, episode = Simulator(plant.core), np.array(start, float), shield.start(start)
    while not episode.done:
        outcome = simulator.run(state, episode.filter(1), samples=samples)
        episode.observe(state := outcome.states[0], samples)
        assert episode.done == bool(outcome.flags[0] & GOAL) and episode.step < 500
    return episode.step, episode.violated


def test_a_learning_shield_carries_on_under_ll_and_hands_its_findings_to_verify():
    shield, plant = sa.Shield(certificate("line"), candidates=["x + 1"]), sa.Formulation(**LINE).define({"sign": -1})
    with pytest.warns(RuntimeWarning, match="no longer covers"):
        assert episode_length(shield, plant, [4])[1]
    lengths = [episode_length(shield, plant, [4])[0] for _ in range(9)]
    assert shield.record.violations == 1 and shield.step_bound is None and lengths[-1] == 5
    assert sum(max(n - 10, 0) for n in lengths) <= shield.ll.bound(10).loss
    assert shield.ll.survivors == ("lyapunov",) and sa.verify(shield.ll.to_formulation(plant))


@pytest.mark.parametrize("samples", [None, 25])
def test_a_learning_shield_swings_up_the_longer_pendulum(samples):
    shield = sa.Shield(certificate("pendulum-unknown-length"), candidates=[])
    plant = shield.formulation.define({"length": 2})
    with pytest.warns(RuntimeWarning, match="no longer covers"):
        assert episode_length(shield, plant, [math.pi, 0], samples)[1]
    assert "length 2" in shield.ll.survivors


def test_where_ll_does_not_apply_a_violation_raises_or_uses_the_fallback():
    held = sa.Formulation(**LINE).replace(task={"goal": None, "lyapunov": None, "level": None, "safe": "x <= 7"})
    proof = sa.verify(held).certificate
    episode = sa.Shield(proof, candidates=["x"]).start([4])
    episode.filter("left")
    with pytest.raises(Violation):
        episode.observe([8])
    episode = sa.Shield(proof, candidates=["x"], fallback="left").start([4])
    episode.filter("left")
    with pytest.warns(RuntimeWarning):
        episode.observe([8])
    assert episode.filter("right") == 0
    noisy = sa.Formulation(**LINE).replace(uncertain={"w": {"range": [0, 1], "integer": True}}, step={"x": "x + u * w"})
    with pytest.raises(sa.ModelError, match="deterministic"):
        sa.train(noisy, shield=False, ll=True)
