"""The papers' problems and Gymnasium's, as ordinary formulations."""

from importlib import import_module

from safeagent.model.formulation import Formulation

# Each built-in name, and the module whose function of that name (with underscores) builds it.
NAMES: dict[str, str] = {}


def build(name: str) -> Formulation:
    formulation: Formulation = getattr(import_module(f"{__name__}.{NAMES[name]}"), name.replace("-", "_"))()
    return formulation
