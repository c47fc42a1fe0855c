"""The columns of a log, from a CSV file as people save it, or from a table in memory."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.budget import consult
from safeagent.model.errors import ModelError, suggest
from safeagent.model.storage import read_text

MAX_BYTES = 200_000_000
_DELIMITERS = ",;\t| "
_MOST_TITLE_ROWS = 100
_NEXT = ("next_{}", "{}_next")
_TIME = ("time", "t", "timestamp", "step", "timestep")
_EPISODE = ("episode", "episode_id", "run", "trial", "trajectory")
_ENDS = ("done", "terminated", "truncated", "terminal")
_EMPTY = ("", "nan", "None", "<NA>")  # In a file, and as a table in memory holds it.
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_UNIT = re.compile(r"\s*(?:\([^()]*\)|\[(?![\d, ]+\])[^\[\]]*\])$")  # As in "x (m)" or "x [m]", but not "p[0]".
_NUMERAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+$)")  # But for what a spreadsheet shows in place of a number.
_SUMMARY = re.compile(r"(?:(?:sub|grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d\d:\d\d")
_OTHER_MARK = str.maketrans(",.", ".,")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Columns:
    """The cells of a log, as text, under its headings. Messages name a row by `row_word` and its number."""

    def __init__(
        self,
        headings: Sequence[str],
        rows: dict[int, Sequence[str]],
        row_word: str,
        states: Sequence[str],
        inputs: Sequence[str],
    ) -> None:
        self._headings, self._row_word = headings, row_word
        self._numbers, self._cells, self.rows = list(rows), list(rows.values()), len(rows)
        self._variables = [*states, *inputs]
        for name in self._variables:
            if _column(headings, name) is None:
                raise ModelError(f"there is no column {name}. {suggest(name, headings)}")
        following = {x: self._present([form.format(x) for form in _NEXT]) for x in states}
        self.next_states = [names[0] for names in following.values() if names]
        if self.next_states and (missing := [x for x in states if not following[x]]):
            raise ModelError(f"there is a column {self.next_states[0]}, and none called next_{missing[0]}.")
        self.time = next(iter(self._present(_TIME)), None)

    def _present(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that head a column, other than a state's or an input's."""
        taken = {None, *(_column(self._headings, name) for name in self._variables)}
        return [name for name in names if _column(self._headings, name) not in taken]

    def _texts(self, name: str) -> list[str]:
        column = _column(self._headings, name)
        assert column is not None
        return [cells[column] if column < len(cells) else "" for cells in self._cells]

    def _fault(self, name: str, row: int, advice: str) -> ModelError:
        return ModelError(f"{self._row_word} {self._numbers[row]}: {name} is {self._texts(name)[row]!r:.40}. {advice}")

    @cached_property
    def episodes(self) -> np.ndarray | None:
        """Each row's episode. One that is left empty goes on with the episode above."""
        if not (names := self._present(_EPISODE)):
            return None
        texts = np.array(self._texts(names[0]))
        return np.asarray(texts[np.maximum.accumulate(np.arange(self.rows) * ~np.isin(texts, _EMPTY))])

    @cached_property
    def ends(self) -> np.ndarray:
        """Whether each row is marked as the last of its episode."""
        ends = np.zeros(self.rows, bool)
        for name in self._present(_ENDS):
            for row, text in enumerate(self._texts(name)):
                flag = _FLAGS.get(text.lower())
                if flag is None and not _NUMERAL.fullmatch(text.replace(",", ".")):
                    raise self._fault(name, row, "Write 1 or 0, or true or false.")
                ends[row] |= float(text.replace(",", ".")) != 0 if flag is None else flag
        return ends

    @cached_property
    def _decimal_comma(self) -> bool:
        """Whether some number shows that the comma is the decimal mark, as 1,234 alone does not."""
        texts = (text for name in [*self._variables, *self.next_states] for text in self._texts(name) if "," in text)
        return any(
            _NUMERAL.fullmatch(text.replace(",", ".")) and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts
        )

    def times(self) -> np.ndarray:
        """The column of time, which holds numbers, or else ISO dates or times of day."""
        assert self.time is not None
        texts, seconds = self._texts(self.time), np.empty(self.rows)
        if not re.search(r"\d[-:/]\d|\.\d+\.", texts[0]):
            return self.matrix([self.time], np.arange(self.rows))[:, 0]
        for row, text in enumerate(texts):
            try:
                seconds[row] = (_moment(text) - _moment(texts[0])).total_seconds()
            except (ValueError, TypeError):
                raise self._fault(
                    self.time, row, "Write every time alike: 2024-03-01 14:30:05.25, or 14:30:05.25, or in seconds."
                ) from None
        return seconds

    def matrix(self, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
        matrix = np.empty((len(rows), len(names)))
        for k, name in enumerate(names):
            consult()
            written = list(map(self._texts(name).__getitem__, rows.tolist()))
            texts = [text.translate(_OTHER_MARK) for text in written] if self._decimal_comma else written
            matrix[:, k] = [float(text) if _NUMERAL.fullmatch(text) else math.nan for text in texts]
            for place in np.flatnonzero(~np.isfinite(matrix[:, k])):
                advice = "Expected a finite number such as -1234.5, with no unit or separator."
                if self._decimal_comma and "." in written[place]:
                    advice = "Other numbers have a decimal comma. Use one mark, and no separators."
                raise self._fault(name, rows[place], advice)
        return matrix


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(f"2000-01-01 {text}" if _TIME_OF_DAY.match(text) else text)


def _column(headings: Sequence[str], name: str) -> int | None:
    """The column headed `name`, exactly or else but for its case, its spaces and a unit."""
    for spell in (str, _without_unit, lambda text: _without_unit(text).casefold().replace(" ", "_")):
        found = [k for k, heading in enumerate(headings) if spell(heading) == spell(name)]
        if len(found) > 1:
            raise ModelError(f"two columns are called {name}. Rename one of them.")
        if found:
            return found[0]
    return None


def _without_unit(heading: str) -> str:
    return unicodedata.normalize("NFKC", _UNIT.sub("", heading[:200]))


def _cleaned(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-").strip()


def table_columns(table: Any, states: Sequence[str], inputs: Sequence[str]) -> Columns:
    """From a mapping of names to columns, such as a dict, a pandas DataFrame or what numpy.load gives."""
    columns = {str(key): np.asarray(table[key]) for key in table}
    if len({column.shape[:1] for column in columns.values()}) != 1 or not all(c.ndim for c in columns.values()):
        raise ModelError("the table's columns must all have one length.")
    cells = [[_cleaned(str(c)) for c in (v.ravel() if v.size == len(v) else v).tolist()] for v in columns.values()]
    return Columns(list(columns), dict(enumerate(zip(*cells, strict=True))), "row", states, inputs)


def read_csv(path: Any, states: Sequence[str], inputs: Sequence[str]) -> Columns:
    """The headings are the first row that names the most states and inputs, under any of the usual delimiters."""
    text, names = read_text(path, MAX_BYTES), [*states, *inputs]
    best: tuple[int, str, int, list[str]] = (0, "", 0, [])
    for delimiter in _DELIMITERS:
        for line, cells in itertools.islice(_rows(text, delimiter, strict=False), _MOST_TITLE_ROWS):
            headings = _headings(cells, delimiter)
            named = sum(place is not None for place in _places(headings, names))
            best = max(best, (named, delimiter, line, headings), key=lambda choice: choice[0])
    named, delimiter, start, headings = best
    if not named:
        raise ModelError(f"no row names the columns. Put a row with {', '.join(names)} above the numbers.")
    rows: dict[int, Sequence[str]] = {}
    for line, cells in _rows(text, delimiter, strict=True):
        if line <= start or (words := _headings(cells, delimiter)) == headings:
            continue
        if not any(_NUMERAL.fullmatch(cell.replace(",", ".")) for cell in cells):
            if None not in (places := _places(words, names)) and (rows or places != _places(headings, names)):
                raise ModelError(f"lines {start} and {line} name the columns differently. Keep one row of headings.")
            if not rows:  # A row of units.
                continue
        if _COMMENT.match(cells[0]):
            continue
        if any(cells[len(headings) :]):
            raise ModelError(
                f"line {line} has more cells than there are headings. If commas separate the cells, "
                "write decimals with a point."
            )
        if delimiter == " " and sum(map(bool, cells)) < sum(map(bool, headings)):
            raise ModelError(
                f"line {line} has fewer cells than line {start} has headings, and spaces do not show which is missing. "
                "Write each heading as one word and fill every cell, or separate the cells with commas."
            )
        rows[line] = cells
    while _ends_in_totals(rows):
        rows.popitem()
    return Columns(headings, rows, "line", states, inputs)


def _places(headings: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Where each name is among the distinct headings."""
    return [_column(list(dict.fromkeys(headings)), name) for name in names]


def _ends_in_totals(rows: dict[int, Sequence[str]]) -> bool:
    """Whether the last row is a spreadsheet's summary. A word such as "mean" that an earlier row has too is data."""
    upward = reversed(rows.values())
    labels = set(filter(_SUMMARY.fullmatch, next(upward, ())))
    return bool(labels) and all(map(labels.isdisjoint, upward))


def _headings(cells: list[str], delimiter: str) -> list[str]:
    """numpy.savetxt writes # before them."""
    first = cells[0].removeprefix("#").strip()
    return [first, *cells[1:]] if first or delimiter != " " else cells[1:]


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            consult()
            if any(cells := list(map(_cleaned, row))):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise ModelError(f"line {reader.line_num} is not CSV ({error}). Look for a quote left open.") from None
