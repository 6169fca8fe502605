"""Ratings files with no header, as MovieLens and MovieTweetings publish them."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from pyrometer.data.tables import read_table
from pyrometer.errors import InputError


def read_ratings(source: Any, names: list[str]) -> pd.DataFrame:
    """Any table; or `user::item::rating::time` in a `.dat` file; or the same with tabs in `u.data`.

    `names` are given to the user, item and rating of a file with no header.
    """
    suffixes = {suffix.lower() for suffix in Path(source).suffixes} if isinstance(source, str | PathLike) else set()
    if not suffixes & {".dat", ".data", ".base", ".test"} or suffixes & {".csv", ".tsv", ".parquet", ".xlsx"}:
        return read_table(source)
    layout = [*names, "time"]
    separator, step = (":", 2) if ".dat" in suffixes else ("\t", 1)
    try:
        # Ids are read as categories, which keeps their leading zeros and makes each string once.
        table = pd.read_csv(
            Path(source).expanduser(), sep=separator, header=None, dtype={0: "category", step: "category"},
            keep_default_na=False, na_values=[""], low_memory=False,
        )  # fmt: skip
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}") from None
    fields = table.iloc[:, ::step]
    if not 2 <= fields.shape[1] <= len(layout) or (step == 2 and table.iloc[:, 1::2].notna().any(axis=None)):
        raise InputError(f"{source} is not laid out as {(separator * step).join(layout)!r}. Name a table .csv.")
    return fields.set_axis(layout[: fields.shape[1]], axis=1)
