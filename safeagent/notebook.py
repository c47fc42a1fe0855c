"""How a notebook shows a verdict."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayed:
    """The report draws verdicts, so they cannot import it. The package's top level, above both, sets `draw`."""

    draw: ClassVar[Callable[[Any], str]]

    def _repr_html_(self) -> str:
        return Displayed.draw(self)
