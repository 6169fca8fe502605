"""Tables from files as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeAlias

import pandas as pd

from pyrometer.data.cells import Row, check_names, check_size, tabulate
from pyrometer.data.files import PathLike, reading
from pyrometer.errors import InputError

Source: TypeAlias = pd.DataFrame | PathLike
MOST_BYTES = 2**30  # of a text file or a workbook, once unpacked
MOST_PARQUET_BYTES = 2**32
PARQUET = (".parquet", ".pq")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "gb18030")


def read_table(source: Source) -> pd.DataFrame:
    """A DataFrame as it is, or the table in a CSV, TSV (also compressed), Parquet or Excel file.

    A file's column becomes numbers only if all its cells are numbers and none has leading zeros. Any other
    column stays text, for `pyrometer.data.columns` to read as what it is used for.
    """
    if isinstance(source, pd.DataFrame):
        if not source.columns.is_unique:
            with reading("the DataFrame"):
                check_names([str(name) for name in source.columns])
        if source.empty:
            raise InputError("The table has no rows.")
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A table is a DataFrame or the path of a file, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    with reading(path):
        return read_table(_READERS.get(path.suffix.lower(), _read_text)(path))


def _check_bytes(size: int, most: int) -> None:
    if size > most:
        raise InputError(f"it unpacks to more than {most / 2**30:g} GiB, the limit for its format. Use a part of it.")


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise InputError(f"it holds {len(names)} files. Unpack it and name the table.")
        return archive.open(names[0])


_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _read_text(path: Path) -> pd.DataFrame:
    import chardet
    import clevercsv

    _check_bytes(path.stat().st_size, MOST_BYTES)
    with _OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))(path) as file:
        raw = file.read(MOST_BYTES + 1)
    _check_bytes(len(raw), MOST_BYTES)
    encoding = chardet.detect(raw or b" ", max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError("it is not text. Save it as CSV, Parquet (.parquet) or Excel (.xlsx).")
    with io.TextIOWrapper(io.BytesIO(raw), encoding, newline="") as text:
        sample = "".join(text.readlines(2**15))[: 2**17]
        if "\0" in sample:
            raise InputError("it has NUL characters, so it is damaged or is not text. Export it again.")
        dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
        separator = (dialect and dialect.delimiter) or ","
        text.seek(0)
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            # Where the comma is the decimal mark, spreadsheets put semicolons between cells.
            return tabulate(((reader.line_num, cells) for cells in reader), None if separator == ";" else ".")
        except csv.Error as error:
            raise InputError(f"line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet as pq

    with path.open("rb") as stream, pq.ParquetFile(stream) as file:
        about = file.metadata
        check_size(about.num_rows, about.num_columns)
        _check_bytes(sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)), MOST_PARQUET_BYTES)
        return file.read().to_pandas(self_destruct=True, split_blocks=True)


def _read_excel(path: Path) -> pd.DataFrame:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()), MOST_BYTES)
    with path.open("rb") as stream:
        try:
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
            return tabulate(_sheet_rows(next(filter(_holds_table, visible), visible[0])), None, ragged=True)
        except (KeyError, SyntaxError, IndexError) as error:
            raise InputError("it is not a whole Excel workbook. Save it again as .xlsx or CSV.") from error


def _holds_table(sheet: Any) -> bool:
    """Whether a sheet has two rows of two cells, as a cover sheet has not."""
    return sum(sum(map(bool, cells)) > 1 for _, cells in islice(_sheet_rows(sheet), 100)) > 1


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state them wrongly
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, [_cell_text(cell) for cell in cells]


def _cell_text(cell: object) -> str:
    """12.5 becomes 125e-1: a true number says nothing of the decimal mark in those typed as text."""
    if isinstance(cell, float) and math.isfinite(cell):
        sign, digits, exponent = Decimal(repr(cell)).as_tuple()
        return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    return "" if cell is None else str(cell)


_READERS = dict.fromkeys(PARQUET, _read_parquet) | dict.fromkeys((".xlsx", ".xlsm"), _read_excel)
