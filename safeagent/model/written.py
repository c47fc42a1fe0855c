"""The user's own words for the parts of a formulation, for tools that write a changed one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Written:
    """Texts that may be pasted into other expressions, in brackets. What they mean is in the core model."""

    definitions: Mapping[str, Any]  # As under [define].
    ranges: Mapping[str, tuple[str | None, str | None]]  # For each state and input. None is infinite.
    laws: Mapping[str, Mapping[str, str]]  # For each action that has no `descend`, the law of each input.
    lyapunov: str | None
    candidates: Mapping[str, str]
    safe: str | None
    level: str | None
    givens: tuple[tuple[str, ...], ...]  # For each claim.
    duration: str | None
