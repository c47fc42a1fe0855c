"""The shield in Gymnasium, and any formulation as an environment."""

from safeagent.gym.environment import FormulationEnv
from safeagent.gym.learning import LLWrapper
from safeagent.gym.stock import make, make_vec
from safeagent.gym.vector import VectorShieldWrapper
from safeagent.gym.wrapper import ShieldWrapper

__all__ = ["FormulationEnv", "LLWrapper", "ShieldWrapper", "VectorShieldWrapper", "make", "make_vec"]
