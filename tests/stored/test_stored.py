"""Files that earlier releases wrote, in a folder for each format. They are never written again."""

from pathlib import Path

import numpy as np
import pytest

import safeagent as sa

FIRST = Path(__file__).parent / "1"
CERTIFICATES = sorted(FIRST.glob("*.cert"))


@pytest.mark.parametrize("path", CERTIFICATES, ids=lambda path: path.stem)
def test_a_stored_certificate_still_proves_its_stored_formulation(path):
    formulation = sa.load(path.with_suffix(".toml"))
    if formulation.core.noises:  # What was proved of noise is now asked for by name.
        formulation = formulation.replace(task={"property": f"{formulation.core.promise.name}_by_chance"})
    certificate = sa.check_certificate(path, against=formulation, jobs=1).certificate
    assert sa.Certificate.from_bytes(certificate.to_bytes()).digest() == certificate.digest()


def test_a_stored_proof_for_small_noise_does_not_pass_for_a_sure_one():
    with pytest.raises(sa.InvalidCertificate, match="only for small noise"):
        sa.check_certificate(FIRST / "noise.cert", against=sa.load(FIRST / "noise.toml"))


def test_a_stored_proof_of_arrival_with_probability_one_still_proves_that():
    assert sa.check_certificate(FIRST / "probability-one.cert", against=sa.load(FIRST / "probability-one.toml"))


def test_the_stored_certificates_use_every_step():
    certificates = [sa.Certificate.load(path) for path in CERTIFICATES]
    tasks = [task for each in certificates for task in each.tasks]
    proofs = [proof for each in certificates for proof in each.claims]
    proofs += [proof for task in tasks for proof in task.lemmas.values()]
    assert {proof.method for proof in proofs} == {"boxes", "definite", "squares", "z3"}
    assert {task.method for task in tasks} == {"map", "flow", "table"}
    for hint in ("axes", "equilibrium", "ellipsoid"):
        assert any(getattr(proof, hint) is not None for proof in proofs)
    descents = [task for task in tasks if task.uses_lyapunov]
    assert any(task.shear for task in descents) and any(task.shards > 1 for task in descents)
    ruled = [each for each in certificates if any(task.uses_lyapunov and task.ruled for task in each.tasks)]
    assert {each.formulation.core.time for each in ruled} == {"step", "sampled", "continuous"}


def test_stored_trees_of_cases_still_name_the_gates_that_they_split():
    certificate = sa.check_certificate(FIRST.with_name("2") / "relaxation.cert", jobs=1).certificate
    assert all(proof.method == "relaxation" and proof.trees for proof in certificate.claims)


def test_a_stored_agent_keeps_what_it_learned_and_goes_on():
    agent = sa.Agent.load(FIRST / "agent.zip")
    fresh = sa.Agent([("level", 0.0, 1.0)], actions=2)
    for _ in range(20):
        fresh.begin([0.5])
        fresh.step(1.0, [0.6], mask=[True, False])
        fresh.end(1.0, [0.7], "goal")
    assert agent.trials == 20 and np.array_equal(agent.values([0.5]), fresh.values([0.5])) and agent.values([0.5]).any()
    assert agent.begin([0.5]) == fresh.begin([0.5])


def test_a_stored_training_goes_on_behind_its_shield():
    training = sa.Training.load(FIRST / "training.zip")
    assert training.trials == 20 and training.shield is not None
    training = training.resume(5)
    assert training.trials == 25 and training.timeouts == training.failures == 0


def test_a_stored_ll_remembers_what_it_ruled_out():
    candidates = {"up": "10 - x", "down": "1 + x", "middle": lambda state: 1 + abs(state[0] - 5)}
    ll = sa.LL.load(FIRST / "line.ll", candidates)
    assert ll.survivors == ("up",) and ll.allowed([4]).tolist() == [False, True]
