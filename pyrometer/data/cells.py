"""From rows of text cells to a table: find the header, name the columns, and type those of numbers."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyrometer.data.numbers import Mark, is_blank, parse_number, shown_mark
from pyrometer.errors import InputError

Row = tuple[int, list[str]]  # a line's number and its cells
MOST_CELLS = 200_000_000
MOST_COLUMNS = 100_000
_PREAMBLE = 30  # rows within which the header must come
_CHUNK = 1_000_000  # cells held as Python strings at once
_CHUNK_ROWS = 500  # more would outlive Python's young collections, and set off full ones
_CONTENT = re.compile(r"[^\s-]|-\s+-")  # more than a rule of dashes
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|合计|总计", re.IGNORECASE)


def check_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"it is past the limit of {MOST_CELLS:,} cells and {MOST_COLUMNS:,} columns. Use a part of it."
        )


def tabulate(rows: Iterator[Row], mark: Mark | None, *, ragged: bool = False) -> pd.DataFrame:
    """The table in `rows`. `mark` is the decimal mark to assume if no number shows it.

    A spreadsheet's rows are `ragged`: they end at their last value. In a text file a short row is a fault.
    """
    rows = (row for row in rows if any(map(_CONTENT.search, row[1])))
    top = list(islice(rows, _PREAMBLE))
    if not top:
        raise InputError("it is empty.")
    start = _header([cells for _, cells in top])
    names = [name.strip() for name in top[start][1]]
    named = max(i for i, name in enumerate(names) if name) + 1
    if all(parse_number(name) is not None for name in names):
        raise InputError(f"line {top[start][0]} holds only numbers. Add a header that names the columns.")
    if ragged:
        names += [""] * (max(len(cells) for _, cells in top) - len(names))
    texts = _columns(chain(top[start + 1 :], rows), len(names), 0 if ragged else named)
    used = {i: text for i, text in enumerate(texts) if names[i] or pc.any(pc.not_equal(text, "")).as_py()}
    labels = [names[i] or f"column {i + 1}" for i in used]
    check_names(labels)
    _refuse_totals(texts)
    table = pd.DataFrame(_typed(dict(zip(labels, used.values(), strict=True)), mark))
    if 0 in used and not names[0]:  # row labels, as pandas and R write them
        table = table.set_index(labels[0]).rename_axis(None)
        if table.index.equals(pd.RangeIndex(1, len(table) + 1)):  # R counts from 1, and errors add 1 to a label
            return table.reset_index(drop=True)
    return table


def check_names(names: list[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the table has more than one column called {twice[0]!r}. Rename or remove one.")


def _header(rows: list[list[str]]) -> int:
    """The row with the most words, down to the first that spans the table. Titles and notes are narrower."""
    spans = [sum(bool(cell.strip()) for cell in cells[1:]) for cells in rows]
    above = rows[: spans.index(max(spans)) + 1]
    words = [sum(not re.match(r"\s*($|[-+($€£]?\.?\d)", cell) for cell in cells) for cells in above]
    words = [count + (not cells[0].strip()) for count, cells in zip(words, above, strict=True)]
    return max(range(len(above)), key=lambda i: (words[i], spans[i]))


def _columns(rows: Iterator[Row], width: int, fewest: int) -> list[pa.ChunkedArray]:
    chunks, count = [], 0
    while block := list(islice(rows, min(_CHUNK // width, _CHUNK_ROWS))):
        check_size(count := count + len(block), width)
        for line, cells in block:
            if len(cells) == width:
                continue
            if len(cells) < fewest or any(map(str.strip, cells[width:])):
                raise InputError(
                    f"line {line} has {len(cells)} cells where the header has {width}. Complete or remove "
                    "the line, and put quotes around any cell that holds the separator."
                )
            cells[:] = (cells + [""] * width)[:width]
        transposed = zip(*(cells for _, cells in block), strict=True)
        chunks.append([pa.array(cells, pa.string()) for cells in transposed])
    if not chunks:
        raise InputError("it has a header and no rows.")
    return [pc.utf8_trim_whitespace(pa.chunked_array(parts)) for parts in zip(*chunks, strict=True)]


def _refuse_totals(texts: list[pa.ChunkedArray]) -> None:
    first = next((text for text in texts if text[-1].as_py()), texts[0])
    last = first[-1].as_py()
    if len(first) > 2 and _TOTAL.fullmatch(last) and pc.index(first, last).as_py() == len(first) - 1:
        raise InputError(f"its last row starts with {last!r}, so it is a row of totals. Remove it.")


def _typed(texts: dict[str, pa.ChunkedArray], assumed: Mark | None) -> dict[str, np.ndarray | pd.Series]:
    distinct = {name: pc.unique(text) for name, text in texts.items()}
    marks = {name: shown_mark(values[:1000].to_pylist()) for name, values in distinct.items()}
    shown = Counter(filter(None, marks.values()))
    usual = shown.most_common(1)[0][0] if shown else assumed
    typed: dict[str, np.ndarray | pd.Series] = {}
    for name, text in texts.items():
        numbers = _numbers(name, distinct[name], marks[name], usual)
        if numbers is None:
            typed[name] = pc.if_else(pc.equal(text, ""), None, text).to_pandas()
        else:
            typed[name] = numbers[pc.index_in(text, distinct[name]).to_numpy()]
    return typed


def _numbers(name: str, distinct: pa.Array, mark: Mark | None, usual: Mark | None) -> np.ndarray | None:
    """The values of a column's distinct cells. None if it is text, or ids that numbers would spoil."""

    def every(pattern: str) -> bool:
        return pc.all(pc.match_substring_regex(distinct, f"^({pattern})$")).as_py()

    if every(r"0|-?[1-9]\d{0,17}"):
        return pc.cast(distinct, pa.int64()).to_numpy()
    if pc.any(pc.match_substring_regex(distinct, r"^(0\d+|\d{16,})$")).as_py():
        return None
    if mark == "." and every(r"|-?\d+\.?\d*([eE][-+]?\d+)?"):
        numbers = pc.cast(pc.if_else(pc.equal(distinct, ""), "nan", distinct), pa.float64()).to_numpy()
    else:
        cells = distinct.to_pylist()
        if (words := [cell for cell in cells if cell and not cell.isdigit()]) and all(map(is_blank, words)):
            return None  # "None", "N/A" or "?", alone or beside codes, may be a category
        if all(parse_number(cells[0], each) is None for each in (".", ",")):
            return None
        mark = mark or shown_mark(cells) or usual
        parsed = [parse_number(cell, mark or ".") for cell in cells]
        if None in parsed:
            return None
        if not mark and (unclear := [cell for cell in cells if re.search(r"\d[.,]\d", cell)]):
            raise InputError(
                f"column {name!r} has {unclear[0]!r}, and no number in the file shows whether that mark is "
                "for decimals or thousands. Save it as plain numbers, or as CSV with commas between cells."
            )
        numbers = np.array(parsed, float)
    return numbers
