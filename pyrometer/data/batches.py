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
import pyarrow.parquet as pq

from pyrometer.data.columns import find_column
from pyrometer.data.tables import PARQUET, Source, read_table, reading

MOST_ROWS = 1_000_000  # of a Parquet file that is read whole
_BATCH_CELLS = 4_000_000
_MOST_PILES = 200  # each is an open file
_ROW = "pyrometer row"


def read_batches(source: Source | Batches) -> pd.DataFrame | Batches:
    """`read_table`, except that a long Parquet file stays on disk."""
    if isinstance(source, Batches):
        return source
    if isinstance(source, str | Path) and Path(source).suffix.lower() in PARQUET:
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

    def shuffled(self, rows: int) -> Iterator[pd.DataFrame]:
        """Random batches of about `rows`, however the file is sorted. They go by a temporary folder."""
        count, random = min(-(-len(self) // rows), _MOST_PILES), np.random.default_rng(0)
        with TemporaryDirectory(prefix="pyrometer-") as folder:
            paths = [f"{folder}/{pile}" for pile in range(count)]
            with ExitStack() as files:
                piles: list[pa.ipc.RecordBatchStreamWriter] = []
                for record in self._records():
                    piles = piles or [
                        files.enter_context(pa.ipc.new_stream(path, record.schema)) for path in paths
                    ]
                    for pile, share in zip(
                        piles, np.array_split(random.permutation(len(record)), count), strict=True
                    ):
                        pile.write_batch(record.take(share))
            for path in paths:
                with pa.OSFile(path) as file:
                    dealt = _frame(pa.ipc.open_stream(file).read_all())
                yield from shuffled(dealt, 2 * rows)

    def _records(self, names: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        with (
            reading(self.path),
            self.path.open("rb") as stream,
            pq.ParquetFile(stream, pre_buffer=False) as file,
        ):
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


def shuffled(data: Data, rows: int) -> Iterator[pd.DataFrame]:
    """Random batches of about `rows`."""
    if isinstance(data, Batches):
        yield from data.shuffled(rows)
    else:
        for share in np.array_split(np.random.default_rng(0).permutation(len(data)), -(-len(data) // rows)):
            yield data.iloc[np.sort(share)]


def sample(data: Data, rows: int) -> pd.DataFrame:
    """All the rows, or a random `rows` of them if there are more."""
    if len(data) > rows:
        data = data.take(np.sort(np.random.default_rng(0).choice(len(data), rows, replace=False)))
    return data.load() if isinstance(data, Batches) else data


def _frame(records: pa.RecordBatch | pa.Table) -> pd.DataFrame:
    table = records.drop_columns(_ROW).to_pandas()
    return table.set_axis(records[_ROW].to_numpy())
