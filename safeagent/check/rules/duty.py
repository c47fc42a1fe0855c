"""What is asked of one action: the subject of each rule that proves it, and of each counterexample to it."""

from fractions import Fraction
from typing import NamedTuple

from safeagent.model.core import Action, Core, Task, Variable


class Duty(NamedTuple):
    """`action` is to serve `task` from each certified state, for all values of the `disturbances`."""

    core: Core
    task: Task
    action: Action
    level: Fraction | None  # The one that the prover chose, unless the task states its own.
    disturbances: tuple[Variable, ...]

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (*self.core.states, *self.disturbances)
