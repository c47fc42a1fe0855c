"""Controllers as people write them in torch, through both of its exporters. The newer one needs onnxscript."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from torch import nn
from torch.nn import functional

import safeagent as sa
from tests.importers.doubles import network_values

pytestmark = pytest.mark.filterwarnings("ignore")


class Controller(nn.Module):
    def __init__(self, law):
        super().__init__()
        self.law, self.first, self.second = law, nn.Linear(4, 6), nn.Linear(6, 2)
        self.norms = nn.Sequential(nn.BatchNorm1d(6), nn.LayerNorm(6), nn.PReLU(6), nn.Dropout())
        self.conv, self.P = (
            nn.Conv1d(1, 2, 3, padding=1),
            nn.Parameter(torch.randn(4, 4)),
        )
        self.scaled = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))

    def forward(self, x):
        return self.law(self, x)


def assigned(net, x):
    u = torch.zeros_like(x)
    u[:, 0] = x[:, 1]
    u[:, 1:3] = net.second(net.first(x))
    return u


def every_activation(net, x):
    names = "silu gelu elu selu celu softplus mish hardswish hardsigmoid softsign relu6 hardtanh logsigmoid tanhshrink"
    h = net.first(x)
    return torch.cat(
        [*(getattr(functional, name)(h) for name in names.split()), functional.gelu(h, approximate="tanh")], 1
    )


def gaussian_head(net, x):
    mean, log_std = net.first(x).chunk(2, dim=-1)
    return torch.cat([2 * mean.tanh(), log_std.clamp(-5, 2).exp()], -1).squeeze(0)


def features(net, x):
    a, b, c, d = x.unbind(-1)
    angle = torch.remainder(a + torch.pi, 2 * torch.pi) - torch.pi
    return torch.stack([angle, torch.atan2(b, c), torch.where(d > 0, d.sqrt(), -d), b.sign() * b**2, c.cos()], -1)


def lyapunov(net, x):
    offset = net.second(net.first(x).relu()) - net.second(net.first(torch.zeros_like(x)).relu())
    quadratic = torch.einsum("bi,ij,bj->b", x, net.P.T @ net.P + 0.1 * torch.eye(4), x)
    return offset.abs().sum(1) + quadratic + x.norm(dim=1) + (x @ net.P).norm(p=1, dim=-1) + x.amax(1) + x.var(1)


def dueling(net, x):
    advantage = net.first(x)
    values = net.second(advantage)[:, :1] + advantage - advantage.mean(1, keepdim=True)
    best, index = values.max(1)
    return torch.stack([best, torch.linspace(-1, 1, 6)[index], values.softmax(1)[:, 0], values.log_softmax(1)[:, 1]], 1)


LAWS = {
    "assigned": assigned,
    "activations": every_activation,
    "gaussian head": gaussian_head,
    "features": features,
    "lyapunov": lyapunov,
    "dueling": dueling,
    "norms": lambda net, x: net.second(net.norms(net.first(x))) + net.scaled(functional.normalize(x)),
    "conv": lambda net, x: net.conv(x[:, None]).flatten(1) * x.repeat(1, 2),
    "guarded": lambda net, x: torch.nan_to_num(net.first(x)).flip(1).cumsum(1).view(x.size(0), 2, 3).permute(0, 2, 1),
}


def assert_exports(tmp_path, module, width, dynamo, batch=1, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.onnx.export(module.eval(), (torch.randn(batch, width),), tmp_path / "net.onnx", dynamo=dynamo, **options)
    points = torch.randn(50, 1, width)
    with torch.no_grad():
        outputs = [module(point) for point in points]
    expected = [np.hstack([*map(np.ravel, each if isinstance(each, tuple) else [each])]) for each in outputs]
    network = sa.Network.from_onnx(tmp_path / "net.onnx")
    assert network_values(network, points[:, 0].numpy()) == pytest.approx(np.array(expected), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", LAWS)
def test_an_exported_controller_computes_what_torch_does(tmp_path, name, dynamo):
    torch.manual_seed(0)
    assert_exports(tmp_path, Controller(LAWS[name]), 4, dynamo)


class Recipe(nn.Module):
    """The wrapper that Stable-Baselines3's manual gives for export."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize(
    ("learner", "env"),
    [(PPO, "Pendulum-v1"), (PPO, "Acrobot-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1"), (DQN, "CartPole-v1")],
)
def test_an_exported_policy_computes_what_torch_does(tmp_path, learner, env, dynamo):
    torch.distributions.Distribution.set_default_validate_args(False)  # The newer exporter cannot trace those checks.
    model = learner("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]})
    assert_exports(tmp_path, Recipe(model.policy), model.observation_space.shape[0], dynamo)


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", ["guarded", "lyapunov", "conv"])
def test_the_example_may_be_a_batch(tmp_path, name, dynamo):
    torch.manual_seed(0)
    assert_exports(tmp_path, Controller(LAWS[name]), 4, dynamo, batch=5)
