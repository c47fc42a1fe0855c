"""Episodes with recovery on random formulations, held to the reference interpreter."""

import safeagent as sa
from tests.reference import campaign, layers
from tests.reference.compare.shield import compare_episodes


def test_episodes_with_recovery_agree_with_the_interpreter(monkeypatch):
    planned, failures = [], []

    def compare(promise, plain):
        core = plain.formulation.core
        if core.time == "continuous" or core.promise.decays or not plain.sure:
            return
        shield = sa.Shield(plain.certificate, **plain.settings | {"recovery": 12 * core.samples})
        compare_episodes(
            promise, lambda seen: shield.start(seen, rng=0), shield.step_bound, shield.recoverer.takes_inputs
        )
        planned.append(shield.recoverer.recovery.planner.tally["length"][0] > 0)

    monkeypatch.setattr(layers, "compare_shield", compare)
    campaign.run(60, 1, lambda _, case, result: failures.append(result.failure), shares={"verdict": 100, "shield": 100})
    assert not failures and any(planned)
