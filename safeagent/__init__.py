"""Hand a system to a learning or searching agent, with a proof that it stays safe and reaches its goal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safeagent.certificate import Certificate as Certificate
    from safeagent.certificate import InvalidCertificate as InvalidCertificate
    from safeagent.loading import load as load
    from safeagent.model.errors import ModelError as ModelError
    from safeagent.model.formulation import Formulation as Formulation

# Names load on first use, so that the checker and the pytest plugin start without numba.
_HOMES = {
    "Certificate": "certificate",
    "InvalidCertificate": "certificate",
    "verify": "prove.verification",
    "largest_level": "prove.levels",
    "Verdict": "prove.verdict",
    "Proved": "prove.verdict",
    "Refuted": "prove.verdict",
    "Unknown": "prove.verdict",
    "check_certificate": "check.checker",
    "synthesize": "prove.synthesis",
    "Shield": "shield",
    "from_mechanics": "model.ecosystem",
    "from_control": "model.ecosystem",
    "simulate": "numeric.trajectory",
    "Trajectory": "numeric.trajectory",
    "search": "searching",
    "Plan": "agents.search",
    "SearchProblem": "agents.search",
    "Lookahead": "agents.search",
    "train": "training",
    "Network": "model.networks",
    "OutsideRegion": "shield",
    "Violation": "shield",
    "NotProved": "training",
    "Training": "agents.runs",
    "Agent": "agents.agent",
    "LL": "shield.ll",
    "LLE": "shield.ll",
    "NoLyapunovFunction": "shield.ll",
    "LearningShield": "shield.ll_shield",
    "train_neural": "training",
    "NeuralController": "agents.neural.controller",
    "FiniteProblem": "agents.finite",
    "Stopped": "training",
    "load": "loading",
    "ModelError": "model.errors",
    "Formulation": "model.formulation",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'safeagent' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"safeagent.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
