"""Dates as people write them, read as days since 1970 in UTC."""

import re

import numpy as np
import pandas as pd

DAY = 86_400  # seconds
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ISO = r"\d{4}-\d\d-\d\d(?:[ T][\d:.+Z-]+)?"
_YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(?:\d{4}|\d\d)\b")
_DATE = re.compile(
    rf"\d{{4}}([/.-])\d\d?\1\d\d?|\d{{4}}-\d\d$|(?:19|20)\d{{6}}(?:T|$)|\d\d?([/.-])\d\d?\2(?:\d{{4}}|\d\d)\b"
    rf"|(?:[a-z]+, )?(?:\d\d?[ -]{_MONTH}[ ,-]+\d\d|{_MONTH} (?:\d\d?,? )?\d{{4}})",
    re.IGNORECASE,
)


def is_date(text: str) -> bool:
    return bool(_DATE.match(_respelled(text)))


def is_unclear(text: str) -> bool:
    """Whether it would be another date with its day and month swapped."""
    return bool((parts := _YEAR_LAST.match(text)) and int(parts[1]) != int(parts[3]))


def parse_dates(texts: list[str], day_first: bool) -> np.ndarray:
    """NaN for what is no date."""
    written = [_year_first(_respelled(text), day_first) if is_date(text) else None for text in texts]
    days = _parsed(written, "ISO8601")
    if others := [i for i, text in enumerate(written) if text and np.isnan(days[i])]:
        days[others] = _parsed([written[i] for i in others], "mixed")
    return days


def plain_dates(cells: pd.Series) -> np.ndarray | None:
    """The days of a column that holds only ISO timestamps, which need no look at each; None for any other."""
    if not cells.astype("string").str.fullmatch(_ISO).fillna(False).all():
        return None
    days = _parsed(cells, "ISO8601")
    return None if np.isnan(days).any() else days


def _parsed(texts: pd.Series | list[str | None], form: str) -> np.ndarray:
    return days_of(pd.DatetimeIndex(pd.to_datetime(texts, format=form, utc=True, errors="coerce")))


def _respelled(text: str) -> str:
    return re.sub(r"^(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3", text)


def shown_order(texts: list[str]) -> bool | None:
    """Whether these dates put the day before the month. None if they do not show it."""
    for parts in filter(None, map(_YEAR_LAST.match, texts)):
        if int(parts[1]) > 12 or parts[2] == ".":
            return True
        if int(parts[3]) > 12:
            return False
    return None


def _year_first(text: str, day_first: bool) -> str:
    """One order for the whole column, since pandas would swap day and month cell by cell to fit."""
    if not (parts := _YEAR_LAST.match(text)):
        return text
    day, month = (parts[1], parts[3]) if day_first else (parts[3], parts[1])
    year = int(parts[0].rpartition(parts[2])[2])
    year += 0 if year > 99 else 2000 if year < 69 else 1900  # POSIX's pivot
    return f"{year}-{month:0>2}-{day:0>2}{text[parts.end() :]}" if int(month) <= 12 else "?"


def days_of(stamps: pd.DatetimeIndex) -> np.ndarray:
    utc = stamps.tz_convert(None) if stamps.tz else stamps
    return (utc.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(DAY, "s")
