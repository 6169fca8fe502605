"""Tables too long to hold in memory at once, read a batch of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from pyrometer.data.columns import column, find_column
from pyrometer.data.files import reading
from pyrometer.data.tables import PARQUET, Source, read_table

MOST_ROWS = 1_000_000  # of a Parquet file that is read whole
_BATCH_CELLS = 4_000_000
_FEWEST_UNITS = 200  # in a batch of whole units
_MOST_PILES = 200  # each is an open file
_ROW = "pyrometer row"


def read_batches(source: Source | Batches) -> pd.DataFrame | Batches:
    """`read_table`, except that a long Parquet file stays on disk."""
    if isinstance(source, Batches):
        return source
    if isinstance(source, str | Path) and Path(source).suffix.lower() in PARQUET:
        import pyarrow.parquet as pq

        path = Path(source).expanduser().absolute()
        with reading(path), path.open("rb") as stream:
            rows = pq.read_metadata(stream).num_rows
        if rows > MOST_ROWS:
            return Batches(path, np.ones(rows, bool))
    return read_table(source)


@dataclass(frozen=True)
class Batches:
    """The rows of a Parquet file where `kept` holds. A batch's index is its rows' positions in the file."""

    path: Path
    kept: np.ndarray

    def __len__(self) -> int:
        return int(self.kept.sum())

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return map(_frame, self._records())

    def take(self, rows: np.ndarray) -> Batches:
        """The rows at these positions among the kept ones."""
        kept = np.zeros_like(self.kept)
        kept[np.flatnonzero(self.kept)[rows]] = True
        return replace(self, kept=kept)

    def load(self, name: str | None = None) -> pd.DataFrame:
        """All the columns, or just the one called `name`, in memory."""
        names = None if name is None else [find_column(next(iter(self)), name)]
        return _frame(pa.Table.from_batches(self._records(names)))

    def dealt(self, pile: np.ndarray) -> Iterator[pd.DataFrame]:
        """The rows of each `pile` number in turn. One pass sorts them into files in a temporary folder."""
        with TemporaryDirectory(prefix="pyrometer-") as folder:
            paths = {number: f"{folder}/{number}" for number in np.unique(pile)}
            with ExitStack() as files:
                writers, end = {}, 0
                for record in self._records():
                    start, end = end, end + len(record)
                    for number, path in paths.items():
                        if number not in writers:
                            writers[number] = files.enter_context(pa.ipc.new_stream(path, record.schema))
                        writers[number].write_batch(record.filter(pile[start:end] == number))
            for path in paths.values():
                with pa.OSFile(path) as file:
                    table = _frame(pa.ipc.open_stream(file).read_all())
                yield table

    def _records(self, names: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        with reading(self.path), self.path.open("rb") as stream, pq.ParquetFile(stream, pre_buffer=False) as file:
            end = 0
            for record in file.iter_batches(_BATCH_CELLS // file.metadata.num_columns + 1, columns=names):
                start, end = end, end + len(record)
                record = record.append_column(_ROW, pa.array(np.arange(start, end)))
                if self.kept[start:end].any():
                    yield record.filter(self.kept[start:end])


Data: TypeAlias = pd.DataFrame | Batches


def in_order(data: Data, rows: int) -> Iterator[pd.DataFrame]:
    """Batches of at most `rows`."""
    for table in data if isinstance(data, Batches) else [data]:
        for start in range(0, len(table), rows):
            yield table if len(table) <= rows else table.iloc[start : start + rows]


def shuffled(data: Data, rows: int, unit: str | None = None) -> Iterator[pd.DataFrame]:
    """Random batches of about `rows`, however the table is sorted. Small units stay whole."""
    if isinstance(data, Batches):
        count = min(-(-len(data) // rows), _MOST_PILES)
        for seed, pile in enumerate(data.dealt((_lots(data, rows, unit) * count).astype(np.uint8)), 1):
            yield from _parts(pile, 2 * rows, unit, seed)
    else:
        yield from _parts(data, rows, unit, 0)


def sample(data: Data, rows: int, unit: str | None = None) -> pd.DataFrame:
    """All the rows, or about `rows` at random if there are more. Small units stay whole."""
    if len(data) > rows:
        data = data.take(np.flatnonzero(_lots(data, rows, unit) < rows / len(data)))
    return data.load() if isinstance(data, Batches) else data


def _parts(table: pd.DataFrame, rows: int, unit: str | None, seed: int) -> Iterator[pd.DataFrame]:
    if len(table) <= rows:
        yield table
    else:
        numbers = (_lots(table, rows, unit, seed) * -(-len(table) // rows)).astype(int)
        yield from (table.take(part) for part in pd.Series(numbers).groupby(numbers).indices.values())


def _lots(data: Data, rows: int, unit: str | None, seed: int = 0) -> np.ndarray:
    """A uniform draw for each row, shared by the rows of a unit (such as a user) that is small beside `rows`.

    One row of each of many users would show nothing of how users differ.
    """
    random = np.random.default_rng(seed)
    lots = random.random(len(data))
    if unit is None:
        return lots
    codes = pd.factorize(column(data.load(unit) if isinstance(data, Batches) else data, unit))[0] + 1
    sizes = np.bincount(codes)
    return np.where((sizes <= rows / _FEWEST_UNITS)[codes], random.random(len(sizes))[codes], lots)


def _frame(records: pa.RecordBatch | pa.Table) -> pd.DataFrame:
    table = records.drop_columns(_ROW).to_pandas()
    return table.set_axis(records[_ROW].to_numpy())
