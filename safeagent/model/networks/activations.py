"""The activations that are made of simpler functions, as ONNX and torch both define them."""

from typing import Any

from safeagent.model.networks.tensors import Tensor

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Tensor, slope: Any) -> Tensor:
    slope = x.lift(slope)
    return (slope <= 1).choose(x.apply("max", x * slope), x.apply("min", x * slope))


def elu(x: Tensor, alpha: float) -> Tensor:
    if alpha == 1:
        return x.apply("elu")
    return x.apply("relu") + (x.apply("min", 0).apply("exp") - 1) * alpha


def celu(x: Tensor, alpha: float) -> Tensor:
    return x.apply("relu") + (((x / alpha).apply("exp") - 1) * alpha).apply("min", 0)


def tanh_gelu(x: Tensor) -> Tensor:
    """x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2."""
    half_pi = x.lift(1).apply("asin")
    inner = (x + x * x * x * 44_715 / 1_000_000) / half_pi.apply("sqrt")
    return x * (inner.apply("tanh") + 1) / 2


def hard_swish(x: Tensor) -> Tensor:
    return x * (x / 6 + 0.5).clip(0, 1)


def softsign(x: Tensor) -> Tensor:
    return x / (x.apply("abs") + 1)


def mish(x: Tensor) -> Tensor:
    return x * x.apply("softplus").apply("tanh")


def standardized(x: Tensor, epsilon: float) -> Tensor:
    """Along the last axis, with mean 0 and variance 1."""
    centred = x - x.mean()[..., None]
    return centred / ((centred * centred).mean()[..., None] + epsilon).apply("sqrt")
