"""CSV files as spreadsheets save them, by way of pandas."""

import io
import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from curvoco.base import checks

_TARGET_NAMES = ("class", "label", "target", "y")
_NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
_TIMESTAMP = r"\d+([-/:.T ]\d+)+"
_TRUTHS = {"false": "0", "true": "1"}
_MISSING = r"(?i)#.*[!?]|#?n/?a|[-.?]|[-+]?inf|nan|none|null"
_MAX_CELLS_PER_CHARACTER, _MAX_TITLES, _MAX_LISTED_COLUMNS = 16, 100, 40


def read_csv(
    text: str,
    two_class: bool,
    target: Any,
    drop: list[Any] | None,
    header: bool | None,
    decimal: str | None,
) -> tuple[np.ndarray, np.ndarray]:
    cells = _without_titles(_cells(text))
    _check_lengths(cells)
    if header is None:
        header = _has_header(cells, target)
    names = {place: f"column {place + 1}" for place in cells.columns}
    if checks.flag("header", header):
        names, cells = cells.iloc[0].to_dict(), cells.iloc[1:]
    if cells.empty:
        raise ValueError("there is a header, but no row of data")
    dropped = {_place("column in drop", name, names, header) for name in drop or ()}
    kept = [place for place in names if place not in dropped]
    if len(kept) < 2:
        raise ValueError("there must be a column of targets and at least one of features")
    chosen = None if target is None else _place("target", target, names, header)
    if chosen in dropped:
        raise ValueError("target is among the columns in drop")
    mark = _decimal_mark(cells[kept], decimal)
    columns = {place: _numbers(cells[place], names[place], mark) for place in kept}
    if unnamed := [place for place in kept if not names[place]]:
        raise ValueError(
            f"column {unnamed[0] + 1} has no name in the header. Name it, or if it "
            f"only numbers the rows, leave it out with drop=[{unnamed[0]}]"
        )
    targets = columns.pop(_infer_target(columns, names, two_class) if chosen is None else chosen)
    return np.column_stack(list(columns.values())), targets


def _cells(text: str) -> pd.DataFrame:
    """The cells as text, by line and column from 0, without the empty lines and columns."""
    text = re.sub(r"\A(\s*)# +", r"\1", text)  # NumPy writes its header as a comment
    text = text.replace("\N{MINUS SIGN}", "-")
    lines = text.split("\n")
    filled = [line for line in lines if line.strip(" \t;,")]
    if not filled:
        raise ValueError("the file is empty")
    # Names, titles and notes may hold any mark, so the separator is one that most late rows have.
    sample = [re.sub(r'"[^"]*"', "x", line).strip() for line in filled[len(filled) // 3 :][-200:]]
    common = (mark for mark in ";\t,|" if 2 * sum(mark in line for line in sample) > len(sample))
    separator = next(common, None)
    width = 1 + max(line.count(separator) if separator else len(line.split()) for line in filled)
    if width * len(lines) > _MAX_CELLS_PER_CHARACTER * len(text) + 10**6:
        raise ValueError(f"the rows differ in length: the longest has {width} cells")
    options: dict[str, Any] = {"dtype": object, "na_filter": False, "skip_blank_lines": False}
    options |= {"sep": separator or r"\s+", "skipinitialspace": True, "names": range(width)}
    try:
        cells = pd.read_csv(io.StringIO(text), header=None, index_col=False, **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"this is not a table: {error}") from None
    if '"' in text:
        _check_quotes(cells, separator or " ")
    cells = cells.apply(lambda column: column.str.strip())
    used = cells.ne("")
    return cells.loc[used.any(axis=1), used.any(axis=0)]


def _check_quotes(cells: pd.DataFrame, separator: str) -> None:
    """A stray quote would swallow the rows up to the next one."""
    pattern = rf"\n.*{re.escape(separator)}"
    swallowing = cells.apply(lambda column: column.str.contains(pattern)).any(axis=1)
    if swallowing.any():
        line = int(swallowing.idxmax()) + 1
        raise ValueError(f"line {line} opens a quote that runs on over what look like further rows")


def _is_value(cell: str) -> bool:
    return _is_numeric(cell) or re.fullmatch(_MISSING, cell) is not None


def _is_numeric(cell: str) -> bool:
    return _is_number(cell) or cell.casefold() in _TRUTHS


def _is_number(cell: str) -> bool:
    return re.fullmatch(_NUMBER, cell) is not None


def _is_timestamp(cell: str) -> bool:
    return re.fullmatch(_TIMESTAMP, cell) is not None and not _is_number(cell)


def _without_titles(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the lines above a header that are shorter than it, and begin with text."""
    longest = 0
    for start, row in enumerate(cells.iloc[:_MAX_TITLES].to_numpy()):
        filled = [cell for cell in row if cell]
        if _is_numeric(filled[0]):
            break
        if len(filled) > longest > 0 and not any(map(_is_value, filled)):
            cells = cells.iloc[start:]
            return _without_titles(cells.loc[:, cells.ne("").any(axis=0)])
        longest = max(longest, len(filled))
    return cells


def _check_lengths(cells: pd.DataFrame) -> None:
    beyond = cells.loc[:, cells.iloc[0].ne("").iloc[::-1].idxmax() + 1 :].ne("").any(axis=1)
    if beyond.any():
        raise ValueError(
            f"line {int(beyond.idxmax()) + 1} has more cells than line {cells.index[0] + 1}. Is "
            "one missing there, is that line a title, or is a decimal comma splitting a number?"
        )


def _has_header(cells: pd.DataFrame, target: Any) -> bool:
    first = cells.iloc[0]
    if isinstance(target, str) or not any(map(_is_value, first)):
        return True
    # These are the names that pandas gives to columns that have none.
    counting = list(first) == [str(i) for i in range(len(first))]
    counting &= len(first) > 2 or not all(map(str.isdecimal, cells.iloc[:100].to_numpy().ravel()))
    is_data = [
        all(map(_is_timestamp, cells[index].iloc[:2])) or _is_numeric(cell)
        for index, cell in first.items()
        if cell
    ]
    if all(is_data) and not counting:
        return False
    raise ValueError(
        f"line {int(str(first.name)) + 1}, {checks.shown(list(first))}, could be names or data. "
        "Pass header=True or header=False"
    )


def _place(what: str, column: Any, names: dict[int, str], named: bool) -> int:
    """Places count the empty columns too, as the user sees them; negative ones do not."""
    if not isinstance(column, str):
        place = checks.whole(what, column, -len(names), max(names))
        if place >= 0 and place not in names:
            raise ValueError(f"the {what} is at place {place}, counting from 0, which is empty")
        return place if place >= 0 else list(names)[place]
    if not named:
        raise ValueError(f"the file has no header, so give the {what} by its place from 0")
    name = checks.one_of(what, column, names.values())
    first, *others = (place for place, own in names.items() if own == name)
    if others:
        raise ValueError(f"the header has {name!r} more than once")
    return first


def _infer_target(columns: dict[int, np.ndarray], names: dict[int, str], two_class: bool) -> int:
    """The only column named as a target, or else the only one that could hold two classes."""
    folded = {index: names[index].casefold() for index in columns}
    candidates = [index for index, name in folded.items() if name in _TARGET_NAMES]
    # After an x and before another column, a y may be a coordinate.
    is_coordinate = ("x", "y") in itertools.pairwise(list(folded.values())[:-1])
    if len(candidates) == 1 and not is_coordinate:
        return candidates[0]
    if two_class:
        candidates = [index for index, values in columns.items() if len(np.unique(values)) == 2]
        if len(candidates) == 1:
            return candidates[0]
    listed = [f"{index}: {checks.shown(names[index])}" for index in columns]
    if len(listed) > _MAX_LISTED_COLUMNS:
        listed[_MAX_LISTED_COLUMNS // 2 : -_MAX_LISTED_COLUMNS // 2] = ["..."]
    raise ValueError(
        "cannot tell which column is the target. Pass target= with a name or an index, or "
        f"target=-1 for the last. The columns are {', '.join(listed)}"
    )


def _decimal_mark(cells: pd.DataFrame, decimal: str | None) -> str:
    if decimal is not None:
        return checks.one_of("decimal", decimal, [".", ","])
    values = cells.to_numpy().ravel()
    commas = [cell for cell in values if "," in cell and _is_number(cell)]
    certain = not all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    return "," if certain and not any("." in cell for cell in values) else "."


def _numbers(column: pd.Series, name: str, mark: str) -> np.ndarray:
    if column.iloc[0].casefold() in _TRUTHS:
        column = column.map(lambda cell: _TRUTHS.get(cell.casefold(), cell))
    cells = column if mark == "." else column.str.replace(".", "?").str.replace(",", ".")
    try:
        values = cells.to_numpy(object).astype(float)
        if np.isfinite(values).all() and "_" not in "".join(cells):
            return values
    except ValueError:
        pass
    line = next(
        line
        for line, cell in cells.items()
        if "," in cell or not _is_number(cell) or not np.isfinite(float(cell))
    )
    cell, advice = column[line], ""
    if _is_number(cell) and "," in cell:
        advice = ". If its comma is a decimal mark pass decimal=',', and else remove it"
    elif not any(map(_is_number, column)):
        advice = ". Leave a column of text out with drop=, or turn it into numbers"
    found = f"{checks.shown(cell)} is not a finite number" if cell else "the cell is empty"
    where = name if name.startswith("column ") else f"column {name!r}"
    raise ValueError(f"line {int(str(line)) + 1}, {where}: {found}{advice}")
