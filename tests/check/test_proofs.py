"""Everything in proofs/ is accepted by the checker, or refuted as its folder says."""

from pathlib import Path

import numpy as np
import pytest

import safeagent as sa
from safeagent.check.rules.chance import chance_of

PROOFS = Path(__file__).parents[2] / "proofs"


def sources(folder):
    return pytest.mark.parametrize(
        "path", sorted([*folder.glob("*.toml"), *folder.glob("*.py")]), ids=lambda path: path.stem
    )


@sources(PROOFS)
def test_the_stored_certificate_proves_the_file(path):
    sa.check_certificate(path.with_suffix(".cert"), sa.load(path), jobs=1)


@sources(PROOFS / "refuted")
def test_it_is_refuted(path):
    assert sa.verify(sa.load(path)).status == "refuted"


def test_the_free_arm_is_proved_without_fl4_which_climbs():
    verdict = sa.verify(sa.load("arm-free"))
    assert 0 in verdict.certificate.tasks[0].ruled and 3 not in verdict.certificate.tasks[0].ruled
    states = sa.simulate(verdict.formulation, "FL4", verdict.failures["FL4"], repeat=1).states[[0, -1]]
    q, w = states[:, :3], states[:, 3:]
    assert np.diff((np.sqrt(2.01) * (q**2 + w**2) + 2 * q * w).sum(1)) > 0


@pytest.mark.parametrize(
    ("name", "start", "function"),
    [
        ("theorem-6-2", [3.0, 0.0], lambda x: abs(np.cos(x[0]) + x[1] ** 2 / 2 - 1)),
        ("theorem-6-4", [1, 2, 3, 0, 0, 0], lambda x: np.sqrt(2.01) * x @ x + 2 * x[:3] @ x[3:]),
    ],
)
def test_the_proved_chance_of_descent_is_not_above_the_observed_one(name, start, function):
    certificate = sa.Certificate.load(PROOFS / f"{name}.cert")
    ends = [sa.simulate(certificate.formulation, start=start, repeat=1, seed=seed).states for seed in range(40)]
    observed = np.mean([function(path[0]) - function(path[-1]) >= certificate.delta for path in ends])
    assert observed > 0 and chance_of(certificate).log10_p <= np.log10(observed)
