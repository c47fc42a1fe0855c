"""The papers' problems and Gymnasium's, as ordinary formulations."""

from importlib import import_module

from safeagent.model.formulation import Formulation

# Each built-in name, and the module whose function of that name (with underscores) builds it.
NAMES = {
    "pendulum-descending": "pendulum",
    "pendulum-mixed": "pendulum",
    "pendulum-torques": "pendulum",
    "pendulum-lqr": "pendulum",
    "pendulum-noisy-descending": "pendulum",
    "pendulum-noisy-mixed": "pendulum",
    "pendulum-noisy-torques": "pendulum",
    "pendulum-unknown-length": "pendulum",
    "arm-free": "arm",
    "arm-descending": "arm",
    "arm-noisy-free": "arm",
    "arm-noisy-descending": "arm",
    "cart-pole": "cart_pole",
    "cart-pole-safe": "cart_pole",
    "gym-acrobot": "classic_control",
    "gym-cartpole": "classic_control",
    "gym-mountain-car": "classic_control",
    "gym-mountain-car-continuous": "classic_control",
    "gym-pendulum": "classic_control",
}


def build(name: str) -> Formulation:
    formulation: Formulation = getattr(import_module(f"{__name__}.{NAMES[name]}"), name.replace("-", "_"))()
    return formulation
