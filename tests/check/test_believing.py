"""No unchecked certificate steers anything, and the checker follows what the prover only just showed."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent import cli
from safeagent.certificate import Proof, Tree
from safeagent.check import checker, remembered
from safeagent.check.checker import confirmed_part, require_checked
from safeagent.gym import FormulationEnv, ShieldWrapper
from tests.check.test_check import FLOW, MAP, changed, with_cells, with_task


@pytest.fixture(autouse=True)
def forgetful(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remembered, "_checked", set())


def wrong_way(certificate):
    """The same, but that `right` is said to descend from x = 1.2, where it climbs. Also that cell."""
    cells = certificate.tasks[0].cells
    row = certificate.tasks[0].cell_of(np.array([[1.2]]))[0], 1
    forged = {"keeps": True, "least": 1.0, "most": np.inf}
    return with_cells(certificate, **{key: changed(getattr(cells, key), row, v) for key, v in forged.items()}), row


@pytest.fixture(params=[MAP, FLOW], ids=["map", "flow"])
def honest(request):
    return sa.verify(request.param, jobs=1, check=False).certificate


@pytest.mark.parametrize(
    "use",
    [
        sa.Shield,
        lambda forged: sa.train(forged.formulation, trials=1, shield=sa.Shield(forged)),
        lambda forged: ShieldWrapper(FormulationEnv(forged.formulation), sa.Shield(forged), check=False),
    ],
    ids=["shield", "train", "wrapper"],
)
def test_a_forgery_with_a_correct_checksum_steers_nothing(honest, use, tmp_path):
    wrong_way(honest)[0].save(tmp_path / "forged.cert")
    with pytest.raises(sa.InvalidCertificate, match="right does not do as stated"):
        use(sa.Certificate.load(tmp_path / "forged.cert"))


def test_a_forgery_is_not_exported(honest, tmp_path):
    for name, certificate in (("honest", honest), ("forged", wrong_way(honest)[0])):
        certificate.save(tmp_path / f"{name}.cert")
        code = cli.run(["export", str(tmp_path / f"{name}.cert"), "--c", str(tmp_path / f"{name}.c")])
        assert (code == 0) == (name == "honest") == (tmp_path / f"{name}.c").exists()


def test_a_certificate_is_checked_once_but_for_the_command(honest, monkeypatch, tmp_path):
    checks, real = [], checker._check
    monkeypatch.setattr(checker, "_check", lambda *arguments: checks.append(1) or real(*arguments))
    honest.save(tmp_path / "cert")
    require_checked(honest)
    remembered._checked.clear()  # As in another process.
    require_checked(sa.Certificate.load(tmp_path / "cert"))
    assert len(checks) == 1
    assert cli.run(["check", str(tmp_path / "cert")]) == 0 and len(checks) == 2


def test_a_certificate_that_is_changed_in_place_is_checked_again(honest):
    require_checked(honest)
    forged, _ = wrong_way(honest)
    for name in ("keeps", "least", "most"):
        getattr(honest.tasks[0].cells, name)[...] = getattr(forged.tasks[0].cells, name)
    with pytest.raises(sa.InvalidCertificate):
        require_checked(honest)


def test_a_row_that_the_proof_can_do_without_is_struck_out(honest):
    forged, row = wrong_way(honest)
    repaired = confirmed_part(forged, jobs=1)
    assert np.array_equal(repaired.tasks[0].cells.keeps, changed(honest.tasks[0].cells.keeps, row, False))
    sa.check_certificate(sa.Certificate.from_bytes(repaired.to_bytes()))


def test_a_row_that_the_proof_needs_is_not(honest):
    forged, (cell, _) = wrong_way(honest)
    only_that = with_cells(forged, keeps=changed(forged.tasks[0].cells.keeps, (cell, 0), False))
    with pytest.raises(sa.InvalidCertificate, match="without an action"):
        confirmed_part(only_that, jobs=1)


@pytest.mark.parametrize(("bound", "true"), [("0.2501", True), ("0.2499", False)])
def test_a_box_that_is_too_wide_is_cut_a_few_more_times(bound, true):
    formulation = sa.Formulation(state={"x": [0, 1]}, claims=[{"show": f"sin(x) - sin(x)**2 <= {bound}"}])
    certificate = sa.Certificate(formulation, (Proof("boxes", Tree.whole(np.zeros(1), np.ones(1))),))
    if true:
        sa.check_certificate(certificate)
    else:
        with pytest.raises(sa.InvalidCertificate, match="does not hold"):
            sa.check_certificate(certificate)


def test_what_only_a_shield_reads_is_checked_too():
    ruled = sa.Formulation(
        state={"x": [-1, 1]}, input={"u": [-9, 9]}, flow={"x": "u"}, task={}, actions={"home": {"u": "-x"}}
    )
    certificate = sa.verify(ruled, jobs=1).certificate
    assert certificate.tasks[0].ruled == (0,)
    for forged in (with_task(certificate, substeps=-1), with_task(certificate, top=Fraction(0))):
        with pytest.raises(sa.InvalidCertificate):
            sa.check_certificate(forged)
    with pytest.raises(sa.InvalidCertificate):
        sa.check_certificate(replace(certificate, own=certificate.tasks))
