"""NASA's C-MAPSS text files (Saxena, Goebel, Simon and Eklund 2008): no header, and spaces between cells."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_numbers
from pyrometer.data.files import reading
from pyrometer.errors import InputError

LIFE = "remaining_life"
_READINGS = [f"setting_{n}" for n in range(1, 4)] + [f"sensor_{n}" for n in range(1, 22)]
_NAME = re.compile(r"(train|test)(_FD\d+).*\.txt(\.gz|\.bz2|\.xz|\.zip)?", re.IGNORECASE)


def is_cmapss(path: Path) -> bool:
    """Whether a file is named as NASA names them, such as train_FD001.txt."""
    return bool(_NAME.fullmatch(path.name))


def read_cmapss(path: Path, unit: str, time: str, life: str = LIFE) -> pd.DataFrame:
    """The engines' rows, with the remaining `life` at each.

    A training engine fails at its last row. A test engine stops short, and its life comes from the RUL file
    in the same folder. With no such file it is left empty.
    """
    names = [unit, time, *_READINGS]
    table = _numbers(path, names, "a unit, a cycle, 3 settings and 21 sensors")
    left = table.groupby(unit)[time].transform("max") - table[time]
    parts = _NAME.fullmatch(path.name)
    assert parts
    if parts[1].lower() == "train":
        return table.assign(**{life: left})
    wanted = f"rul{parts[2].lower()}.txt"
    found = sorted(each for each in path.parent.iterdir() if each.name.lower() in (wanted, f"{wanted}.gz"))
    if not found:
        return table.assign(**{life: np.nan})
    ends = _numbers(found[0], [life], "one engine's remaining life")[life]
    if not table[unit].isin(ends.index + 1).all():
        raise InputError(
            f"{found[0]} has {len(ends)} lines, one for each engine from 1 on, but {path.name} has engines "
            f"{table[unit].min()} to {table[unit].max()}. Use the two files of one subset."
        )
    return table.assign(**{life: left + ends.to_numpy()[table[unit].astype(int) - 1]})


def _numbers(path: Path, names: list[str], layout: str) -> pd.DataFrame:
    with reading(path):
        try:
            table = pd.read_csv(path, sep=r"\s+", header=None, low_memory=False)
        except ValueError as error:
            raise InputError(f"{str(error).strip()}. Each line of it should hold {layout}.") from error
        if table.shape[1] != len(names):
            raise InputError(
                f"its lines have {table.shape[1]} cells, and should hold {layout}, with spaces between. "
                "Name a table that has a header .csv."
            )
        table.columns = names
        return table.assign(**{name: as_numbers(table[name]) for name in names if table[name].dtype.kind != "i"})
