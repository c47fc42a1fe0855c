"""A CSV log of transitions: a column for each state, `action`, `next_<state>` for each state, and `goal`."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.storage import read_text

MAX_BYTES = 200_000_000
_EARLY_ROWS, _EARLY_CHARACTERS = 30, 100_000
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

Transition = tuple[list[float], int, list[float], bool]


def read_transitions(
    path: str | Path, states: Sequence[str], actions: Sequence[str], delimiter: str
) -> list[Transition]:
    """Every row of the log. An action is a name or an index; titles, other columns and empty rows are passed over."""
    columns = [*states, *(f"next_{name}" for name in states), "action", "goal"]
    with located(str(path)):
        header, rows = _table(read_text(path, MAX_BYTES), columns, delimiter)
        places, size, found = [header.index(name) for name in columns], len(states), []
        for line, row in rows:
            try:
                if len(row) <= max(places) or any(row[len(header) :]):
                    advice = " Write decimals with a point." * (len(row) > len(header))
                    raise ModelError(f"it has {len(row)} cells, and the header has {len(header)}.{advice}")
                *cells, action, goal = (row[place] for place in places)
                numbers = list(map(_number, columns, cells))
                action, goal = (_plain(action) if action not in actions else action), _plain(goal)
                if goal.lower() not in _TRUTH:
                    raise ModelError(f"goal is {goal!r}. Write 1 if the transition entered the goal, and else 0.")
                found.append((numbers[:size], action_index(action, actions), numbers[size:], _TRUTH[goal.lower()]))
            except ModelError as error:
                raise ModelError(f"line {line}: {error}") from None
        return found


def action_index(action: object, actions: Sequence[str]) -> int:
    """The index of an action, given by its name or its index."""
    text = str(action)
    if isinstance(action, str) and action in actions:
        return actions.index(action)
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) < len(actions):
        return int(text)
    raise ModelError(f"there is no action {text[:80]!r}. {suggest(text, actions)}")


def _table(text: str, columns: list[str], delimiter: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header and the rows below it. It is the early row that, split at some sign, has most of `columns`."""
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ModelError(f"delimiter={delimiter!r}: give the one character that is between the cells.")
    early = [
        (sign, line, _named(cells, columns))
        for sign in (delimiter, ";", "\t")
        for line, cells in islice(_rows(text[:_EARLY_CHARACTERS], sign), _EARLY_ROWS)
    ]
    sign, line, header = max(early, key=lambda row: len(set(row[2]) & set(columns)), default=(delimiter, 1, []))
    for name in columns:
        if header.count(name) != 1:
            advice = "If the cells are split by another sign, pass delimiter=." if len(header) == 1 else ""
            raise ModelError(
                f"line {line}: the header needs one column {name}, and has {header.count(name)}. "
                f"The columns are {', '.join(columns)}. {advice or suggest(name, set(header) - set(columns) or header)}"
            )
    return header, (row for row in _rows(text, sign) if row[0] > line)


def _named(cells: list[str], columns: list[str]) -> list[str]:
    """`cells`, with "Next X" spelled next_x if no cell has that very name."""
    loose = {name.lower(): name for name in columns if name not in cells}
    return [cell if cell in columns else loose.get(cell.lower().replace(" ", "_"), cell) for cell in cells]


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ModelError(f"line {reader.line_num}: not valid CSV ({error}).") from None


def _plain(cell: str) -> str:
    """A whole number without the point or the exponent that numpy and spreadsheets give it. Other text as it is."""
    try:
        return str(int(value)) if (value := float(cell)).is_integer() else cell
    except ValueError:
        return cell


def _number(column: str, cell: str) -> float:
    try:
        value = float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ModelError(f"{column} is {cell[:80]!r}. Write a finite number, with a point for decimals.")
    return value
