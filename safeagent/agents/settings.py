"""The keys of a formulation's [learning] table."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, ValidationError

from safeagent.ll.settings import Bins, LLSettings, Ranges
from safeagent.model.archive import MAX_BYTES
from safeagent.model.document import Table, explain
from safeagent.model.errors import ModelError

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[FiniteFloat, Field(gt=0)]


class NeuralSettings(Table):
    """[learning.neural]: Riedmiller's controller."""

    hidden: int = Field(default=8, ge=1, le=64)
    rate: Positive = 0.1
    exploration: Share = 0.2
    scales: dict[str, Positive] = {}  # The evaluator reads state / scale.
    trials: int = Field(default=30_000, ge=1, le=10**7)
    steps: int = Field(default=1_500_000, ge=1, le=10**12)
    population: int = Field(default=8, ge=1, le=256)
    rounds: int = Field(default=20, ge=1, le=10_000)
    validation: int = Field(default=4_096, ge=1, le=16_384)
    model_hidden: int = Field(default=10, ge=1, le=256)
    transitions: int = Field(default=2_000, ge=10, le=10**6)
    epochs: int = Field(default=1_000, ge=1, le=10**6)


class Settings(Table):
    algorithm: Literal["sarsa", "q"] = "q"
    trace_decay: Share | None = None
    exploration: Share = 0.1
    step_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    step_decay: Literal["updates", "visits", "none"] = "visits"
    least_step: Share | None = None
    discount: Share | None = None
    failure_cost: FiniteFloat | None = None
    layers: int | None = Field(default=None, ge=1, le=256)
    bins: Bins | None = None
    ranges: Ranges = {}
    capacity: int = Field(default=2**18, ge=2**8, le=2**24)
    ll: LLSettings = Field(default_factory=LLSettings)
    neural: NeuralSettings = Field(default_factory=NeuralSettings)


def read_settings(*tables: Mapping[str, Any] | None) -> Settings:
    """The settings in these tables, of which the later ones prevail, key by key."""
    merged: dict[str, Any] = {}
    for table in tables:
        for key, value in (table or {}).items():
            nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = {**merged[key], **value} if nested else value
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        raise ModelError(f"learning: {explain(error)}") from None


def require_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ModelError(f"{name}={value!r}: give a whole number, at least {least}.")
    return int(value)


def require_memory(needed: int) -> None:
    if needed > MAX_BYTES:
        raise ModelError(
            f"this needs {needed // 10**9} GB, and the limit is {MAX_BYTES // 10**9}. Ask for fewer runs or trials, "
            f"or lower learning.capacity."
        )
