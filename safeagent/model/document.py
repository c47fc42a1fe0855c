"""The keys of a formulation file. Numbers that belong to the model are kept as text, so they stay exact."""

import re
from decimal import Decimal
from fractions import Fraction
from numbers import Integral
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from safeagent.model.errors import ModelError, suggest

# Format 2 added tables and keys to format 1 and changed none, so an older file is read as it stands.
FORMAT = 2
_NUMERAL = re.compile(r"-?(?:0|[1-9]\d{0,99})(?:\.\d{1,999})?(?:[eE][+-]?\d{1,4})?", re.ASCII)
_MAX_FAULTS = 20
_FOR_ARRAYS = "For the elements of an array one by one, write { low = [...], high = [...] }"
_CAUSES = {
    "missing": "this key is required",
    "too_short": "this table needs an entry",
    "model_type": "expected a table such as { u = 0 }, or [low, high] where a range is meant",
    "dict_type": "expected a table of name = value lines, under a heading in single brackets",
    "list_type": "expected a list. Head each claim with [[claims]], in double brackets",
    "string_type": "expected text in quotes",
}


def as_text(value: Any) -> str:
    """A number or an expression as the text of an expression. A float stands for its shortest decimal."""
    if isinstance(value, np.floating):  # What str gives for these depends on numpy's print options.
        value = Decimal(np.format_float_scientific(value, trim="-"))
        value = repr(float(value)) if Decimal(repr(float(value))) == value else value
    if isinstance(value, str | Decimal | Fraction | Integral | float) or hasattr(value, "is_integer"):
        text = str(value).replace("Infinity", "inf") if isinstance(value, Decimal) else str(value)
        return str(Decimal(text) or 0).lower() if _NUMERAL.fullmatch(text) else text  # One form, however it is saved.
    advice = ", not a list. Join conditions with `and` or `or`" * isinstance(value, list)
    raise ValueError(f"expected a number, or an expression in quotes{advice}")


def is_numeral(text: str) -> bool:
    """Whether TOML reads `text`, with no quotes, as the number that it spells."""
    return text in ("inf", "-inf") or _NUMERAL.fullmatch(text) is not None


def _as_source(value: Any) -> Any:
    if isinstance(value, list) and not value:
        raise ValueError("an array needs at least one entry")
    return [_as_source(item) for item in value] if isinstance(value, list) else as_text(value)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Text = Annotated[str, BeforeValidator(as_text)]
Source = Annotated[Any, BeforeValidator(_as_source)]  # A Text, or nested lists of them.
Sizes = Annotated[list[Text], BeforeValidator(_as_list)]
Pair = tuple[Text, Text]


def _as_range(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"a range is [low, high]: two entries, with a point for decimals. {_FOR_ARRAYS}")
    if any(isinstance(end, list) for end in value):
        raise ValueError(f"a range is [low, high], with one number for each. {_FOR_ARRAYS}")
    return value


Span = Annotated[Pair, BeforeValidator(_as_range)]


class Table(BaseModel):
    """A table of the file, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            known = cls.model_fields
            if unknown := [str(key) for key in data if key not in known][:_MAX_FAULTS]:
                raise ValueError(" ".join(f"unknown key {key:.80}. {suggest(key, known)}" for key in unknown))
        return data


class Ranged(Table):
    shape: Sizes | None = None
    range: Span | None = None
    low: Source = None
    high: Source = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        return {"range": data} if isinstance(data, list | tuple) else data

    @model_validator(mode="after")
    def _one_range(self) -> Self:
        if not (self.range is None) == (self.low is not None) == (self.high is not None):
            raise ValueError("give either range = [low, high], or both low and high")
        return self

    @property
    def ends(self) -> tuple[Source, Source]:
        return self.range or (self.low, self.high)


class State(Ranged):
    periodic: bool = False
    integer: bool = False
    saturate: bool = False
    stops: str | None = None  # The velocity that becomes zero when this position meets a limit.
    measured: bool = True


class Uncertain(Ranged):
    integer: bool = False
    constant: bool = False
    rounding: bool = False
    coverage: Text | None = None  # These three are for a range that was fitted to data.
    confidence: Text | None = None
    samples: Text | None = None


class Parameter(Ranged):
    integer: bool = False


class Setpoint(Ranged):
    when: Text | None = None
    guess: Source = None


class Noise(Table):
    shape: Sizes | None = None
    normal: Source = None  # The standard deviation.
    uniform: Annotated[Ranged, BeforeValidator(lambda v: v if isinstance(v, dict) else _as_range(v))] | None = None
    truncate: Span | None = None  # With `normal`.
    triangular: Sizes | None = None  # Low, mode and high.
    finite: Sizes | None = None  # The values,
    weights: Sizes | None = None  # which by default are equally likely.


class Timing(Table):
    period: Text | None = None
    duration: Text | None = None
    delay: Text = "0"


def _as_starts(value: Any) -> Any:
    return [value] if isinstance(value, dict | str | bool) else value


def _as_start(value: Any) -> Any:
    if not isinstance(value, dict | str | bool):
        raise ValueError("name the states, as in { x = 1, y = [0, 2] }, or give a condition")
    if isinstance(value, dict) and "" in value:
        raise ValueError("a state needs a name")
    places = value if isinstance(value, dict) else {"": value}  # A predicate goes under the empty name.
    return {name: p if isinstance(p, dict | list | tuple) else (p, p) for name, p in places.items()}


class Task(Table):
    lyapunov: Text | None = None
    candidates: dict[str, Text] = {}
    goal: Text | None = None
    safe: Text | None = None
    start: (
        Annotated[list[Annotated[dict[str, Ranged], BeforeValidator(_as_start)]], BeforeValidator(_as_starts)] | None
    ) = None
    level: Text | None = None
    require: Literal["some", "all"] = "some"
    min_drop: Text = "1e-9"
    property: str | None = None
    within: Text | None = None
    risk: Text | None = None
    hold: Text | None = None
    decay: Text | None = None
    distance: Text | None = None


class Descend(Table):
    fallback: str
    rate: Text
    above: Text | None = None


class Action(Table):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Source] = Field(init=False)
    when: Text | None = None
    descend: Descend | None = None

    @property
    def laws(self) -> dict[str, Source]:
        return self.model_extra or {}


class Cost(Table):
    rate: Text = "1"
    sample: Text = "0"
    terminal: Text = "0"
    discount: Text = "1"


class Claim(Table):
    name: str | None = None
    action: str | None = None
    given: Annotated[list[Text], BeforeValidator(_as_list)] = []
    show: Text


class Simulation(Table):
    step: Text | None = None
    tolerance: Text | None = None
    horizon: Text | None = None


class Search(Table):
    heuristic: Text | None = None


def _stated(value: Any) -> Any:
    """`value` without the keys that are None, which a file cannot hold."""
    return {key: _stated(item) for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _as_network(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError('give name = "file.onnx" in a file, or a safeagent.Network in Python')
    return value


class Document(Table):
    name: str = "unnamed"
    state: dict[str, State] = Field(min_length=1)
    input: dict[str, Ranged] = {}
    uncertain: dict[str, Uncertain] = {}
    noise: dict[str, Noise] = {}
    parameter: dict[str, Parameter] = {}
    setpoint: dict[str, Setpoint] = {}
    sensor: dict[str, Source] = {}
    actuator: dict[str, Source] = {}
    assume: dict[str, Annotated[list[str], BeforeValidator(_as_list)]] = {}
    define: dict[str, Source] = {}
    flow: dict[str, Source] | None = None
    step: dict[str, Source] | None = None
    reset: dict[str, Source] = {}
    timing: Timing = Field(default_factory=Timing)
    task: Task | None = None
    actions: dict[str, Action] = {}
    cost: Cost = Field(default_factory=Cost)
    claims: list[Claim] = []
    simulation: Simulation = Field(default_factory=Simulation)
    search: Search = Field(default_factory=Search)
    learning: Annotated[dict[str, Any], BeforeValidator(_stated)] = {}  # The learners own these keys, and check them.
    networks: dict[str, Annotated[dict[str, Any], BeforeValidator(_as_network)]] = {}  # As `Network.table` has them.


def explain(error: ValidationError) -> str:
    """All of a table's faults, each with its key."""
    faults = []
    for fault in error.errors()[:_MAX_FAULTS]:
        place = ".".join(str(part) for part in fault["loc"] if part != "")
        cause = _CAUSES.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {cause}" if place else cause)
    return "\n".join(faults)


def validate(data: dict[str, Any]) -> Document:
    if type(version := data.get("format", FORMAT)) is not int or version < 1:
        raise ModelError(f"format: expected a whole number from 1 to {FORMAT}.")
    if version > FORMAT:
        raise ModelError(f"format {version} is newer than this release reads ({FORMAT}). Upgrade safeagent.")
    try:
        return Document.model_validate({key: table for key, table in data.items() if key != "format"})
    except ValidationError as error:
        raise ModelError(explain(error)) from None


def plain(document: Document) -> dict[str, Any]:
    """The document as a user would write it: short forms, and no defaults."""
    data = document.model_dump(mode="json", exclude_defaults=True)
    for section in ("state", "input", "uncertain", "parameter", "setpoint"):
        data[section] = {name: _short(entry) for name, entry in data.get(section, {}).items()}
    for entry in data.get("noise", {}).values():
        entry.update({"uniform": _short(entry["uniform"])} if "uniform" in entry else {})
    if starts := data.get("task", {}).get("start"):
        short = [{name: _point(_short(entry)) for name, entry in start.items()} for start in starts]
        data["task"]["start"] = [start.get("", start) for start in short]
    if "learning" in data:
        data["learning"] = document.learning
    stated = [key for key in Document.model_fields if data.get(key, {}) != {} or (key == "task" and key in data)]
    return {"format": FORMAT} | {key: data[key] for key in stated}


def _short(entry: dict[str, Any]) -> Any:
    return entry["range"] if list(entry) == ["range"] else entry


def _point(entry: Any) -> Any:
    return entry[0] if isinstance(entry, list) and entry[0] == entry[1] else entry
