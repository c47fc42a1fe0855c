"""The keys of a formulation file. Numbers that belong to the model are kept as text, so they stay exact."""

from decimal import Decimal
from fractions import Fraction
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from safeagent.model.errors import ModelError, suggest

FORMAT = 1
_MAX_FAULTS = 20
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
    if isinstance(value, str | Decimal | Fraction | Integral | float) or hasattr(value, "is_integer"):
        return str(value).replace("Infinity", "inf") if isinstance(value, Decimal) else str(value)
    advice = ", not a list. Join conditions with `and` or `or`; give each component a name" * isinstance(value, list)
    raise ValueError(f"expected a number, or an expression in quotes{advice}")


Text = Annotated[str, BeforeValidator(as_text)]
Pair = tuple[Text, Text]


def _as_range(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("a range is [low, high]: two entries, with a point for decimals")
    return value


def _as_point_or_range(value: Any) -> Any:
    return _as_range(value) if isinstance(value, list | tuple) else (value, value)


Span = Annotated[Pair, BeforeValidator(_as_range)]
Place = Annotated[Pair, BeforeValidator(_as_point_or_range)]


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
    range: Span

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        return {"range": data} if isinstance(data, list | tuple) else data


class State(Ranged):
    periodic: bool = False
    integer: bool = False
    saturate: bool = False
    stops: str | None = None  # The velocity that becomes zero when this position meets a limit.


class Uncertain(Ranged):
    integer: bool = False
    constant: bool = False


class Noise(Table):
    normal: Text | None = None  # The standard deviation.
    uniform: Span | None = None


class Timing(Table):
    period: Text | None = None
    duration: Text | None = None
    delay: Text = "0"


def _as_starts(value: Any) -> Any:
    return [value] if isinstance(value, dict | str | bool) else value


def _as_start(value: Any) -> Any:
    if not isinstance(value, dict | str | bool):
        raise ValueError("name the states, as in { x = 1, y = [0, 2] }, or give a condition")
    return value if isinstance(value, dict) else {"": value}  # A predicate goes under the empty name.


class Task(Table):
    lyapunov: Text | None = None
    candidates: dict[str, Text] = {}
    goal: Text | None = None
    safe: Text | None = None
    start: (
        Annotated[list[Annotated[dict[str, Place], BeforeValidator(_as_start)]], BeforeValidator(_as_starts)] | None
    ) = None
    level: Text | None = None
    require: Literal["some", "all"] = "some"
    min_drop: Text = "1e-9"
    property: str | None = None
    within: Text | None = None
    hold: Text | None = None
    decay: Text | None = None
    distance: Text | None = None


class Descend(Table):
    fallback: str
    rate: Text
    above: Text | None = None


class Action(Table):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Text] = Field(init=False)
    when: Text | None = None
    descend: Descend | None = None


class Cost(Table):
    rate: Text = "1"
    sample: Text = "0"
    terminal: Text = "0"
    discount: Text = "1"


class Claim(Table):
    name: str | None = None
    action: str | None = None
    given: Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])] = []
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


class Document(Table):
    format: Literal[1] = 1
    name: str = "unnamed"
    state: dict[str, State] = Field(min_length=1)
    input: dict[str, Ranged] = {}
    uncertain: dict[str, Uncertain] = {}
    noise: dict[str, Noise] = {}
    sensor: dict[str, Text] = {}
    actuator: dict[str, Text] = {}
    define: dict[str, Text] = {}
    flow: dict[str, Text] | None = None
    step: dict[str, Text] | None = None
    reset: dict[str, Text] = {}
    timing: Timing = Field(default_factory=Timing)
    task: Task | None = None
    actions: dict[str, Action] = {}
    cost: Cost = Field(default_factory=Cost)
    claims: list[Claim] = []
    simulation: Simulation = Field(default_factory=Simulation)
    search: Search = Field(default_factory=Search)
    learning: Annotated[dict[str, Any], BeforeValidator(_stated)] = {}  # The learners own these keys, and check them.


def explain(error: ValidationError) -> str:
    """All of a table's faults, each with its key."""
    faults = []
    for fault in error.errors()[:_MAX_FAULTS]:
        place = ".".join(str(part) for part in fault["loc"] if part != "")
        cause = _CAUSES.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {cause}" if place else cause)
    return "\n".join(faults)


def validate(data: dict[str, Any]) -> Document:
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise ModelError(f"format {version} is newer than this release reads ({FORMAT}). Upgrade safeagent.")
    try:
        return Document.model_validate(data)
    except ValidationError as error:
        raise ModelError(explain(error)) from None


def plain(document: Document) -> dict[str, Any]:
    """The document as a user would write it: short forms, and no defaults."""
    data = document.model_dump(mode="json", exclude_defaults=True)
    for section in ("state", "input", "uncertain"):
        for name, entry in data.get(section, {}).items():
            data[section][name] = entry["range"] if len(entry) == 1 else entry
    if starts := data.get("task", {}).get("start"):
        short = [{name: low if low == high else [low, high] for name, (low, high) in s.items()} for s in starts]
        data["task"]["start"] = [start.get("", start) for start in short]
    if "learning" in data:
        data["learning"] = document.learning
    return {"format": FORMAT} | {key: value for key, value in data.items() if value != {} or key == "task"}
