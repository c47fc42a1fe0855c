"""Hand a system to a learning or searching agent, with a proof that it stays safe and reaches its goal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safeagent.floating import ieee
from safeagent.notebook import Displayed

if TYPE_CHECKING:
    from safeagent.agents.agent import Agent as Agent
    from safeagent.agents.finite import FiniteProblem as FiniteProblem
    from safeagent.agents.neural.controller import NeuralController as NeuralController
    from safeagent.agents.runs import Training as Training
    from safeagent.agents.search import Lookahead as Lookahead
    from safeagent.agents.search import Plan as Plan
    from safeagent.agents.search import SearchProblem as SearchProblem
    from safeagent.certificate import Certificate as Certificate
    from safeagent.certificate import InvalidCertificate as InvalidCertificate
    from safeagent.certify import NotProved as NotProved
    from safeagent.check.checker import check_certificate as check_certificate
    from safeagent.check.share import check_share as check_share
    from safeagent.importers.fit import fit_model as fit_model
    from safeagent.importers.mujoco import from_mujoco as from_mujoco
    from safeagent.importers.sb3 import from_sb3 as from_sb3
    from safeagent.ll.adaptive import AdaptiveLL as AdaptiveLL
    from safeagent.ll.base import NoLyapunovFunction as NoLyapunovFunction
    from safeagent.ll.learner import LL as LL
    from safeagent.ll.learner import LLE as LLE
    from safeagent.loading import load as load
    from safeagent.model.ecosystem import from_control as from_control
    from safeagent.model.ecosystem import from_mechanics as from_mechanics
    from safeagent.model.errors import ModelError as ModelError
    from safeagent.model.formulation import Formulation as Formulation
    from safeagent.model.networks import Network as Network
    from safeagent.numeric.trajectory import Trajectory as Trajectory
    from safeagent.numeric.trajectory import simulate as simulate
    from safeagent.policies import close_loop as close_loop
    from safeagent.policies import verify_policy as verify_policy
    from safeagent.prove.levels import largest_level as largest_level
    from safeagent.prove.synthesis import synthesize as synthesize
    from safeagent.prove.verdict import Proved as Proved
    from safeagent.prove.verdict import Refuted as Refuted
    from safeagent.prove.verdict import Share as Share
    from safeagent.prove.verdict import Unknown as Unknown
    from safeagent.prove.verdict import Verdict as Verdict
    from safeagent.prove.verification import verify as verify
    from safeagent.searching import search as search
    from safeagent.shield import OutsideRegion as OutsideRegion
    from safeagent.shield import Shield as Shield
    from safeagent.shield import Violation as Violation
    from safeagent.shield.learning import LearningShield as LearningShield
    from safeagent.shield.recovery.log import log_plans as log_plans
    from safeagent.training import Stopped as Stopped
    from safeagent.training import train as train
    from safeagent.training import train_neural as train_neural

# Names load on first use, so that a command loads only its own rooms, and the pytest plugin none.
_HOMES = {
    "Agent": "agents.agent",
    "FiniteProblem": "agents.finite",
    "NeuralController": "agents.neural.controller",
    "Training": "agents.runs",
    "Lookahead": "agents.search",
    "Plan": "agents.search",
    "SearchProblem": "agents.search",
    "Certificate": "certificate",
    "InvalidCertificate": "certificate",
    "check_certificate": "check.checker",
    "check_share": "check.share",
    "fit_model": "importers.fit",
    "from_mujoco": "importers.mujoco",
    "from_sb3": "importers.sb3",
    "load": "loading",
    "from_control": "model.ecosystem",
    "from_mechanics": "model.ecosystem",
    "ModelError": "model.errors",
    "Formulation": "model.formulation",
    "Network": "model.networks",
    "Trajectory": "numeric.trajectory",
    "simulate": "numeric.trajectory",
    "close_loop": "policies",
    "verify_policy": "policies",
    "largest_level": "prove.levels",
    "synthesize": "prove.synthesis",
    "Proved": "prove.verdict",
    "Refuted": "prove.verdict",
    "Share": "prove.verdict",
    "Unknown": "prove.verdict",
    "Verdict": "prove.verdict",
    "verify": "prove.verification",
    "search": "searching",
    "OutsideRegion": "shield",
    "Shield": "shield",
    "Violation": "shield",
    "AdaptiveLL": "ll.adaptive",
    "LL": "ll.learner",
    "LLE": "ll.learner",
    "NoLyapunovFunction": "ll.base",
    "LearningShield": "shield.learning",
    "log_plans": "shield.recovery.log",
    "NotProved": "certify",
    "Stopped": "training",
    "train": "training",
    "train_neural": "training",
}
__all__ = sorted(_HOMES)


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'safeagent' has no attribute {name!r}")
    with ieee():  # Python reads the numbers in a module in whatever floating-point mode it finds.
        value = globals()[name] = getattr(import_module(f"safeagent.{_HOMES[name]}"), name)
    return value


def _summary_html(verdict: "Verdict") -> str:
    from safeagent.report import summary_html

    return summary_html(verdict)


Displayed.draw = _summary_html

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
