"""The keys of [learning.ll], and the grids over states that LL-E and tile coding are given by."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, ValidationError

from safeagent.model.document import Table, Text, explain
from safeagent.model.errors import ModelError, suggest


def _increasing(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] < ends[1]:
        raise ValueError("a range is [low, high], with low below high")
    return ends


def _by_state(bins: Any) -> Any:
    return bins if isinstance(bins, Mapping) else {"": bins}  # One count for all goes under the empty name.


Bins = Annotated[dict[str, Annotated[int, Field(ge=1, le=10**6)]], BeforeValidator(_by_state)]
Ranges = dict[str, Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_increasing)]]


class LLSettings(Table):
    candidates: dict[str, Text] = {}
    delta: Annotated[FiniteFloat, Field(gt=0)] | None = None
    bins: Bins | None = None
    ranges: Ranges = {}
    in_tests: bool = True  # Whether LL goes on learning in test trials. Its bound needs that.


def read_ll_settings(table: Any, overrides: Mapping[str, Any]) -> LLSettings:
    try:
        return LLSettings.model_validate({**table, **overrides} if isinstance(table, Mapping) else table)
    except ValidationError as error:
        raise ModelError(f"learning.ll: {explain(error)}") from None


def require_states(key: str, given: Mapping[str, Any] | None, states: Sequence[str]) -> None:
    for name in given or ():
        if name and name not in states:
            raise ModelError(f"{key}.{name}: there is no such state. {suggest(name, states)}")


def bins_of(bins: Mapping[str, int] | None, state: str) -> int | None:
    return None if bins is None else bins.get(state, bins.get(""))
