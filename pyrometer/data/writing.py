"""Tables to files, with text that stays text in a spreadsheet."""

import os
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa

from pyrometer.data.files import PathLike, atomic
from pyrometer.data.tables import PARQUET
from pyrometer.errors import InputError

MOST_SHEET_ROWS = 2**20 - 1  # Excel's own limit, less the header
_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # what starts a formula in a spreadsheet (OWASP, CSV injection)


def write_table(table: pd.DataFrame, path: PathLike | TextIO) -> None:
    """Write the columns, whole or not at all, as Parquet, Excel, TSV or (perhaps compressed) CSV.

    In a CSV or TSV, text that a spreadsheet would run as a formula gets an apostrophe before it. An open
    stream gets CSV.
    """
    if not isinstance(path, str | os.PathLike):
        _inert_table(table).to_csv(path, index=False, lineterminator="\n")
        return
    suffixes = [suffix.lower() for suffix in Path(path).suffixes] or [""]
    if suffixes[-1] == ".xlsx" and len(table) > MOST_SHEET_ROWS:
        raise InputError(f"Cannot write {path}: {len(table):,} rows are too many for Excel. Write .csv or .parquet.")
    with atomic(path) as temporary:
        if suffixes[-1] in PARQUET:
            try:
                table.to_parquet(temporary, index=False)
            except pa.ArrowException as error:
                raise InputError(f"Cannot write {path}: {error}. Give each column one type.") from error
        elif suffixes[-1] == ".xlsx":
            _write_excel(table, temporary)
        else:
            separator = "\t" if ".tsv" in suffixes else ","
            _inert_table(table).to_csv(temporary, sep=separator, index=False, lineterminator="\r\n")


def _write_excel(table: pd.DataFrame, path: Path) -> None:
    with path.open("wb") as stream, pd.ExcelWriter(stream, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type == "f":  # openpyxl takes any text that starts with "=" for a formula
                    cell.data_type = "s"


def _inert_table(table: pd.DataFrame) -> pd.DataFrame:
    inert = table.apply(lambda cells: cells if cells.dtype.kind in "biufM" else cells.map(_inert))
    return inert.rename(columns=_inert)


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA) else cell
