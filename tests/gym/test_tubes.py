"""A proof by tubes, behind a wrapper."""

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate.tube import Returning
from safeagent.gym import FormulationEnv, ShieldWrapper

# Too many states for a table.
SWARM = sa.Formulation(
    state={name: {"shape": [7], "range": [-2, 2]} for name in "xv"},
    input={"u": {"shape": [7], "range": [-9, 9]}},
    step={"x": "x + v / 2", "v": "v + u / 2"},
    task={"safe": "all(abs(x) <= 1)", "start": {"x": [-0.01, 0.01], "v": 0}},
    actions={"hold": {"u": "-x - 2 * v"}},
)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_rounding_to_float32_is_covered_by_another_tube():
    shield = sa.Shield(sa.synthesize(SWARM, jobs=1).certificate)
    singles = gymnasium.wrappers.DtypeObservation(FormulationEnv(SWARM, continuous=True), np.float32)
    env = ShieldWrapper(singles, shield)
    proved = env.shield.certificate
    assert isinstance(proved.tasks[0], Returning) and all(x.sensor for x in proved.formulation.core.states)
    env.reset(seed=0)
    assert not any(env.step(np.ones(7))[4]["failed"] for _ in range(5))
