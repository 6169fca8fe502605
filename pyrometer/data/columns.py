"""Finding a column by a loosely typed name, and reading it as numbers, dates, yes/no or ids.

Each reader takes a Series and returns a NumPy array, or raises an `InputError` that names the column, the
row and the value: `as_numbers(column(table, "Sale price"))`.
"""

import re
import unicodedata
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrometer.data import dates
from pyrometer.data.numbers import is_blank, parse_number, shown_mark
from pyrometer.errors import InputError, unknown

Kind = Literal["number", "date", "yes_no", "category", "empty"]
_JUDGED = 2000  # cells from which a column's kind is told
_RESPELLED = 200  # levels among which a number's spelling is looked for
_FLOATS = (float, np.floating)
_ID_NAME = re.compile(r"(?i:(^|[ _.])id$|^index$)|[a-z]I[dD]$|^Unnamed: 0")

_YES = ("yes", "y", "true", "t", "ja", "oui", "si", "sí", "wahr", "vrai", "是")
_NO = ("no", "n", "false", "f", "nein", "non", "falsch", "faux", "否")
_ANSWERS = dict.fromkeys((*_YES, "1"), 1.0) | dict.fromkeys((*_NO, "0"), 0.0)


@lru_cache(maxsize=65_536)
def loose(name: Hashable) -> str:
    """A column's name without its case, spaces and separators."""
    return re.sub(r"[\s_.\-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def find_column(table: pd.DataFrame, name: Hashable) -> Any:
    """The label of the column called `name`, exactly or else but for case, spaces and separators."""
    if not isinstance(name, Hashable):
        raise InputError(f"Give one column's name here, not {name!r}.")
    if name in table.columns:
        return name
    found = [label for label in table.columns if loose(label) == loose(name)]
    if len(found) > 1:
        raise InputError(f"{name!r} could mean any of the columns {found}. Give one exact name.")
    if not found:
        raise unknown("column", name, table.columns)
    return found[0]


def _places(table: pd.DataFrame, labels: pd.Index) -> np.ndarray:
    """The position of `find_column` for each label."""
    places = table.columns.get_indexer(labels)
    if (places < 0).any():
        spelled: dict[str, int] = {}
        for place, key in enumerate(map(loose, table.columns)):
            spelled[key] = -1 if key in spelled else place
        places = np.where(places < 0, [spelled.get(loose(label), -1) for label in labels], places)
        for missing in np.flatnonzero(places < 0):
            places[missing] = table.columns.get_loc(find_column(table, labels[missing]))
    return places


def names(option: str | Iterable[str] | None) -> tuple[str, ...]:
    """An option that lists columns, where one bare name is a list of one."""
    if option is None:
        return ()
    return (option,) if isinstance(option, str) or not isinstance(option, Iterable) else tuple(option)


def has_column(table: pd.DataFrame, name: Hashable) -> bool:
    exact = isinstance(name, Hashable) and name in table.columns
    return exact or any(loose(label) == loose(str(name)) for label in table.columns)


def column(table: pd.DataFrame, name: Hashable) -> pd.Series:
    return table[find_column(table, name)]


def refuse(values: pd.Series, bad: np.ndarray, fault: str, fix: str) -> None:
    """Raise on the first row where `bad` holds, if there is one. Rows count from 1, below the header."""
    if not bad.any():
        return
    first, count = int(bad.argmax()), int(bad.sum())
    cell = values.iloc[first]
    shown = "an empty cell" if pd.isna(cell) or cell == "" else repr(str(cell)[:60])
    more = f" ({count - 1:,} more like it)" if count > 1 else ""
    # A share of a table keeps the table's row numbers.
    row = values.index[first] + 1 if values.index.dtype.kind == "i" else first + 1
    raise InputError(f"Column {values.name!r} has {shown} in row {row:,}{more}, {fault}. {fix}")


def as_numbers(values: pd.Series, *, empty: bool = False) -> np.ndarray:
    """Finite floats, with durations in days. Empty cells are NaN if `empty`, and an error if not."""
    if values.dtype.kind in "biuf":
        numbers = values.to_numpy(float, na_value=np.nan)
    elif values.dtype.kind == "m":
        numbers = values.dt.total_seconds().to_numpy(float, na_value=np.nan) / dates.DAY
    else:
        codes, texts = _distinct(values)
        parsed = _parse_numbers(texts)
        bad = np.array([number is None for number in parsed])
        refuse(values, bad[codes], "which is not a number", "Correct it or leave it empty.")
        numbers = np.array(parsed, float)[codes]
    refuse(values, np.isinf(numbers), "which is infinite", "Correct it or remove the row.")
    return _filled(values, numbers, empty, "a number")


def number_columns(table: pd.DataFrame, labels: pd.Index) -> np.ndarray:
    """`as_numbers` of many columns, as (row, column) and NaN where empty, with no pass through pandas for each."""
    part = table.take(_places(table, labels), axis=1)
    codes, dtypes = pd.factorize(part.dtypes.to_numpy())
    plain = np.array([isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes], bool)[codes]
    values = np.zeros(part.shape, order="F")
    values[:, plain] = (part if plain.all() else part.iloc[:, plain]).to_numpy(float)
    for place in np.flatnonzero(~plain | np.isinf(values).any(0)):
        values[:, place] = as_numbers(part.iloc[:, place], empty=True)
    return values


def as_yes_no(values: pd.Series, *, empty: bool = False) -> np.ndarray:
    """1.0 for yes, true or 1, and 0.0 for no, false or 0."""
    codes, texts = _distinct(values)
    answers = np.array([np.nan if is_blank(text) else _answer(text) for text in texts])[codes]
    refuse(values, answers < 0, "which is neither yes nor no", "Write yes/no, true/false or 1/0.")
    return _filled(values, answers, empty, "yes or no")


def as_ids(values: pd.Series, *, empty: bool = False) -> np.ndarray:
    """Strings, so that 7, 7.0 and " 7" are one id and "007" another. Empty cells are "" if `empty`."""
    codes, texts = id_codes(values)
    ids = texts[codes]
    if not empty:
        refuse(values, ids == "", "where an id is needed", "Fill it in or remove the row.")
    return ids


def id_codes(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """`as_ids` as `names[codes]`, with no string made twice. Names may repeat, and "" is always the last."""
    codes, texts = _distinct(values)
    return codes, np.array(texts, object)


def respelled(values: pd.Series, names: np.ndarray, levels: Sequence[str], known: Container[str]) -> np.ndarray:
    """The `names` of `id_codes`, as the sorted `levels` spell them. `known` holds the levels, for look-up.

    A column typed as numbers has lost its spelling. So where 7 is no level, it stands for 007 or 7.0 or $7.
    """
    if values.dtype.kind not in "iuf" or all(name in known for name in names[:-1]):
        return names
    first = levels[:_RESPELLED]
    widths = sorted({len(level) for level in first if is_padded(level)})
    numbers = {level: parse_number(level) for level in first if level and not level.isdigit()}
    spellings = {_text(number): level for level, number in numbers.items() if number is not None}
    if not widths and not spellings:
        return names

    def spelled(name: str) -> str:
        padded = (each for each in map(name.zfill, widths) if each in known)
        return name if not name or name in known else next(padded, spellings.get(name, name))

    return np.array([spelled(name) for name in names], object)


def is_padded(text: str) -> bool:
    """Whether text is digits with a leading zero, and so a code."""
    return len(text) > 1 and text.startswith("0") and text.isdigit()


def is_named_as_id(name: Hashable) -> bool:
    """Whether a column is called as ids are, or as pandas calls its row labels."""
    return bool(_ID_NAME.search(str(name).strip()))


def as_dates(values: pd.Series, *, empty: bool = False, day_first: bool | None = None) -> np.ndarray:
    """Days since 1970, in UTC. `day_first` settles 01/02/2024 where no other date in the column does."""
    if values.dtype.kind == "M":
        return _filled(values, dates.days_of(pd.DatetimeIndex(values)), empty, "a date")
    if len(values) > _JUDGED and (days := dates.plain_dates(values)) is not None:
        return days
    codes, texts = _distinct(values)
    shown = dates.shown_order(texts)
    day_first = day_first if shown is None else shown
    if day_first is None:
        unclear = np.array([dates.is_unclear(text) for text in texts])
        refuse(values, unclear[codes], "which could be day or month first", "Write dates as 2024-02-01.")
    days = dates.parse_dates(texts, bool(day_first))
    bad = np.isnan(days) & np.array([not is_blank(text) for text in texts])
    refuse(values, bad[codes], "which is not a date", "Write dates as 2024-02-01.")
    return _filled(values, days[codes], empty, "a date")


def date_order(values: pd.Series) -> bool | None:
    """Whether the column's dates put the day before the month. None if they do not show it."""
    return None if values.dtype.kind == "M" else dates.shown_order(_distinct(values)[1])


def as_times(values: pd.Series) -> np.ndarray:
    """Dates or numbers, as floats that put the rows in time order."""
    return as_dates(values) if kind_of(values) == "date" else as_numbers(values)


def kind_of(values: pd.Series) -> Kind:
    """What most of a column's cells hold, so that one bad cell is an error and not a change of kind.

    Whole numbers named as ids are categories: as numbers, they would give away the order of a sorted table.
    """
    if values.isna().all():
        return "empty"
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    numbered = values.dtype.kind in "iuf" and is_named_as_id(values.name)
    if numbered and all(float(each).is_integer() for each in values.dropna().unique()):
        return "category"
    if values.dtype.kind in "biufmM":
        return "yes_no" if values.dtype.kind == "b" else "date" if values.dtype.kind == "M" else "number"
    codes, texts = _distinct(values)
    counts = np.bincount(codes % len(texts), minlength=len(texts))
    if not any(text for text, count in zip(texts, counts, strict=True) if count):
        return "empty"
    judged = np.flatnonzero([not is_blank(text) for text in texts])
    counts = counts[judged]
    if len(judged) > _JUDGED:  # evenly over the rows, so that one common word cannot outvote many rare numbers
        rows = np.linspace(1, counts.sum(), _JUDGED)
        places, counts = np.unique(np.searchsorted(counts.cumsum(), rows), return_counts=True)
        judged = judged[places]
    texts = [texts[i] for i in judged]
    if {_ANSWERS.get(text.casefold()) for text in texts} == {0.0, 1.0} and not all(map(str.isdigit, texts)):
        return "yes_no"
    numbers = [number is not None for number in _parse_numbers(texts)]
    if counts[numbers].sum() > counts.sum() / 2:
        ids = is_named_as_id(values.name) and not any("." in text or "," in text for text in texts)
        return "category" if ids or any(map(is_padded, texts)) else "number"
    dated = [dates.is_date(text) for text in texts]
    return "date" if counts[dated].sum() > counts.sum() / 2 else "category"


def _distinct(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the column's distinct texts, of which the last is "" for an empty cell."""
    if len(values) == 1 and isinstance(cell := values.array[0], str):  # factorising would triple one row's time
        return np.zeros(1, int), [_text(cell), ""]
    try:
        codes, distinct = values.array.factorize()
    except (TypeError, NotImplementedError) as error:
        raise InputError(f"Column {values.name!r} holds lists or records. Give one value a cell.") from error
    return codes, [*map(_text, distinct.tolist()), ""]


def _text(cell: object) -> str:
    if isinstance(cell, _FLOATS) and cell.is_integer():
        return str(int(cell))
    text = unicodedata.normalize("NFC", str(cell)).strip()
    return text.capitalize() if text.lower() in ("true", "false") else text


def _parse_numbers(texts: list[str]) -> list[float | None]:
    mark = shown_mark(texts) or "."
    return [parse_number(text, mark) for text in texts]


def _answer(text: str) -> float:
    number = parse_number(text)
    return number if number in (0, 1) else _ANSWERS.get(text.casefold(), -1.0)


def _filled(values: pd.Series, read: np.ndarray, empty: bool, wanted: str) -> np.ndarray:
    if not empty:
        refuse(values, np.isnan(read), f"where {wanted} is needed", "Fill it in or remove the row.")
    return read
