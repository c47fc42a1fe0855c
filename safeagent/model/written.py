"""The user's own words for the parts of a formulation, for tools that write a changed one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safeagent.model import arrays, document
from safeagent.model.core import Core
from safeagent.model.reader import Reader


@dataclass(frozen=True)
class Written:
    """Texts that may be pasted into other expressions, in brackets. What they mean is in the core model."""

    definitions: Mapping[str, Any]  # As under [define], and the networks: all that a Scope needs.
    ranges: Mapping[str, tuple[str | None, str | None]]  # For each element of [state] and [input]. None is infinite.
    laws: Mapping[str, Mapping[str, str]]  # For each action that has no `descend`, the law of each input.
    lyapunov: str | None
    candidates: Mapping[str, str]
    safe: str | None
    level: str | None
    givens: tuple[tuple[str, ...], ...]  # For each claim.
    duration: str | None


def as_written(core: Core, read: Reader) -> Written:
    doc, task = read.doc, read.doc.task or document.Task()
    variables, inputs = {x.name: x for x in (*core.states, *core.inputs)}, {u.name for u in core.inputs}
    ranges = {}
    for declared, entry in (*doc.state.items(), *doc.input.items()):
        for k, name in enumerate(read.elements(declared)):
            ends = zip((variables[name].low, variables[name].high), entry.ends, strict=True)
            low, high = (None if end is None else _element(read, text, k, "[" in name) for end, text in ends)
            ranges[name] = (low, high)
    laws = {
        action: {
            name: _element(read, source, k, bool(shape))
            for _, names, shape, source in read.assignments(action, entry.laws, inputs, "input")
            for k, name in enumerate(names)
        }
        for action, entry in doc.actions.items()
        if entry.descend is None
    }
    givens = tuple(tuple(claim.given) for claim in doc.claims)
    return Written(
        read.definitions,
        ranges,
        laws,
        task.lyapunov,
        task.candidates,
        task.safe,
        task.level,
        givens,
        doc.timing.duration,
    )


def _element(read: Reader, source: document.Source, place: int, of_array: bool) -> str:
    """The text of the element at `place`, counted row by row."""
    if isinstance(source, list):
        each = _size(read, source[0])
        return _element(read, source[place // each], place % each, each > 1)
    shape = arrays.shape_of(read.scope.value(source)) if of_array else ()
    return arrays.element_names(f"({source}\n)" if "#" in source else f"({source})", shape)[place] if shape else source


def _size(read: Reader, source: document.Source) -> int:
    if isinstance(source, list):
        return len(source) * _size(read, source[0])
    return len(arrays.items_of(read.bound(source)))
