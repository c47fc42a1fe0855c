"""Each distribution, as it is read, enclosed and simulated, against scipy's."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import safeagent as sa
from safeagent.check.risk.distributions import bins_of, mean_between, moments
from safeagent.numeric.simulator import Simulator
from tests.risk.problems import leaky

CONTINUOUS = [
    ({"normal": 0.5}, stats.norm(0, 0.5)),
    ({"normal": 0.5, "truncate": [-0.25, 1]}, stats.truncnorm(-0.5, 2, 0, 0.5)),
    ({"uniform": [-1, "pi"]}, stats.uniform(-1, 1 + np.pi)),
    ({"triangular": [-1, 0.5, 1]}, stats.triang(0.75, -1, 2)),
    ({"triangular": [0, 0, 1]}, stats.triang(0, 0, 1)),
]


def drawing(entry):
    return leaky("0.5", noise={"z": entry}, step={"x": "z"}).core


def simulated(core):
    seeds = np.random.default_rng(0).integers(2**63, size=20_000, dtype=np.uint64)
    return Simulator(core).run(np.zeros((len(seeds), 1)), 0, seeds=seeds).states[:, 0]


@pytest.mark.parametrize(("entry", "truth"), [*CONTINUOUS, ({"triangular": [0, 1, 1]}, stats.triang(1, 0, 1))])
def test_the_mean_of_a_bin_is_that_of_the_distribution(entry, truth):
    for low, high in ((-2, 0.25), (0.125, 0.75), (0.5, 4)):
        mean, error = mean_between(drawing(entry).noises[0], Fraction(low), Fraction(high))
        ends = np.clip([low, high], *truth.support())
        assert mean == pytest.approx(truth.expect(lb=ends[0], ub=ends[1], conditional=True)) and error < 1e-15


@pytest.mark.parametrize(("entry", "truth"), CONTINUOUS)
def test_bins_moments_and_draws_follow_the_distribution(entry, truth):
    core = drawing(entry)
    bins = bins_of(core.noises[0], 40, Fraction(8))
    mass = np.where(bins.low < 0, truth.cdf(bins.high) - truth.cdf(bins.low), truth.sf(bins.low) - truth.sf(bins.high))
    assert (bins.least < bins.most).all()
    assert bins.least == pytest.approx(mass, rel=1e-9, abs=0)
    assert bins.most == pytest.approx(mass, rel=1e-9, abs=0)
    assert sum(map(Fraction, bins.least)) <= 1 <= sum(map(Fraction, [*bins.most, bins.tail]))
    assert bins.tail == pytest.approx(truth.cdf(bins.low[0]) + truth.sf(bins.high[-1]), rel=1e-9, abs=1e-30)
    mean, _, variance = moments(core.noises[0])
    assert mean == pytest.approx(truth.mean())
    assert variance >= truth.var() * (1 - 1e-12)
    assert stats.kstest(simulated(core), truth.cdf).pvalue > 1e-3


def test_finite_noise_takes_each_value_as_often_as_its_weight_says():
    core = drawing({"finite": [0.5, -1, 2], "weights": [1, 2, 5]})
    values, counts = np.unique(simulated(core), return_counts=True)
    assert values.tolist() == [-1, 0.5, 2]
    assert stats.chisquare(counts, np.array([2, 1, 5]) / 8 * counts.sum()).pvalue > 1e-3
    assert bins_of(core.noises[0], 7, Fraction(8)).most == pytest.approx([2 / 8, 1 / 8, 5 / 8])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"task": {"risk": 1}}, "probability below 1"),
        ({"task": {"risk": 0}}, "probability below 1"),
        ({"task": {"property": "remains_by_chance", "within": None}}, "Remove one of the two"),
        ({"noise": None, "step": {"x": "x"}}, "there is none"),
        ({"noise": {"z": {"finite": [1, 2]}}, "task": {"risk": None}}, "only a proof of task.risk"),
        ({"noise": {"z": {"finite": [1, 2], "weights": [1]}}}, "a positive weight for each"),
        ({"noise": {"z": {"finite": [1, 1]}}}, "listed twice"),
        ({"noise": {"z": {"finite": []}}}, "list from 1"),
        ({"noise": {"z": {"triangular": [0, 2, 1]}}}, "increasing order"),
        ({"noise": {"z": {"normal": 1, "truncate": [1, 2]}}}, "around zero"),
        ({"noise": {"z": {"uniform": [0, 1], "truncate": [0, 1]}}}, "belongs with normal"),
        ({"noise": {"z": {"normal": 1, "finite": [1]}}}, "give either"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused(tables, message):
    with pytest.raises(sa.ModelError, match=message):
        leaky("0.5", **tables)


def test_the_risk_and_the_distribution_are_part_of_the_question(tmp_path):
    entries = [entry for entry, _ in CONTINUOUS] + [{"finite": [0, 1]}, {"finite": [0, 1], "weights": [1, 2]}]
    every = [leaky("0.5", noise={"z": entry}) for entry in entries] + [leaky("0.4"), leaky("0.5"), leaky(None)]
    assert len({each.fingerprint for each in every}) == len(every)
    for each in every:
        each.save(tmp_path / "saved.toml")
        assert sa.load(tmp_path / "saved.toml").fingerprint == each.fingerprint
