"""The state-space search of Perkins (2002, chapter 7).

An algorithm sees a problem only as a Space, which it asks for the children of many nodes at once. The simulator
answers for a formulation, a lane for each child, and Python functions answer for a SearchProblem.
"""

from safeagent.agents.search.callables import SearchProblem
from safeagent.agents.search.lookahead import Lookahead
from safeagent.agents.search.plan import Plan

__all__ = ["Lookahead", "Plan", "SearchProblem"]
