"""Tilt series, their angles and volumes, in MRC files and IMOD's lists of angles."""

import os
import re
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

from pyrometer.data.files import PathLike, atomic, reading
from pyrometer.data.numbers import parse_number
from pyrometer.errors import InputError

MOST_VOXELS = 160**3
_ANGLE_FILES = (".tlt", ".rawtlt")


@dataclass(frozen=True)
class TiltSeries:
    """`images` is (tilt, y, x), tilted about y by `angles` in degrees. A simulation knows its `truth`."""

    images: np.ndarray
    angles: np.ndarray
    spacing: float = 1.0  # ångströms a pixel
    truth: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.angles)

    def __getitem__(self, tilts: np.ndarray) -> "TiltSeries":
        return replace(self, images=self.images[tilts], angles=self.angles[tilts])


def read_series(source: Any, angles: Any = None) -> TiltSeries:
    """An MRC stack or an array. Without `angles`, they come from the .tlt or .rawtlt of its name."""
    if isinstance(source, TiltSeries):
        return source
    spacing = 1.0
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source, spacing = read_mrc(path)
        stem = Path(path.name.removesuffix(".gz")).stem
        beside = (path.with_name(stem + suffix) for suffix in _ANGLE_FILES)
        angles = next(filter(Path.exists, beside), None) if angles is None else angles
    if angles is None:
        raise InputError("The tilts' angles are missing. Give angles=, or put a .tlt file of the same name beside.")
    images, degrees = as_stack(source, "The tilt series"), np.array(read_angles(angles))
    if len(degrees) != len(images):
        raise InputError(f"There are {len(degrees)} angles for {len(images)} tilts. Give one for each image, in order.")
    return TiltSeries(images, degrees, spacing)


def read_angles(source: Any) -> tuple[float, ...]:
    """Degrees, from a list or from a text file with one a line."""
    if isinstance(source, str | os.PathLike):
        with reading(source):
            source = _parsed(Path(source).expanduser().read_text("utf-8-sig"))
    try:
        angles = np.asarray(source, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"angles must be numbers, or the path of a .tlt file: {error}.") from error
    if angles.ndim != 1 or not len(angles) or not (np.abs(angles) <= 360).all():
        raise InputError("angles must be a list of degrees from -360 to 360, one for each tilt.")
    return tuple(angles.tolist())


def _parsed(text: str) -> list[float]:
    angles = []
    for number, line in enumerate(text.splitlines(), 1):
        if cell := re.sub(r"#.*", "", line).strip().removesuffix("°"):
            angle = parse_number(cell.replace(",", "."))
            if angle is None or np.isnan(angle) or re.search(r"\d\s+\d", cell):
                raise InputError(f"line {number} holds {line.strip()[:40]!r}. Write one angle a line, in degrees.")
            angles.append(angle)
    return angles


def read_mrc(path: PathLike) -> tuple[np.ndarray, float]:
    """The values as (z, y, x), whatever the file's order of axes, and the size of a voxel."""
    path = Path(path).expanduser()
    # Microscopes and older programs leave out the stamps that a strict reading asks for.
    with reading(path), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        try:
            with mrcfile.open(path, header_only=True, permissive=True) as file:
                header = file.header
            shape = [int(header[side]) for side in ("nz", "ny", "nx")]
            if min(shape) > 0 and max(shape) < 2**16:
                check_voxels(shape)
            with mrcfile.open(path, permissive=True) as file:
                values, spacing = file.data, float(file.voxel_size.x)
        except InputError:
            raise
        except (ValueError, OverflowError, MemoryError, zlib.error) as error:
            raise InputError(f"it is not a whole MRC file ({error}).") from error
        if values is None:
            raise InputError("it is not an MRC file, or is cut off.")
    axes = [int(header[axis]) for axis in ("maps", "mapr", "mapc")]
    if sorted(axes) == [1, 2, 3] and values.ndim == 3:
        values = values.transpose([axes.index(axis) for axis in (3, 2, 1)])
    return as_stack(values[None] if values.ndim == 2 else values, str(path)), spacing if 0 < spacing < np.inf else 1.0


def write_mrc(path: Path, values: np.ndarray, spacing: float) -> None:
    with atomic(path) as temporary:
        mrcfile.write(temporary, values.astype(np.float32), voxel_size=spacing)


def as_stack(source: Any, what: str) -> np.ndarray:
    values = np.asarray(source)
    if values.ndim != 3 or values.dtype.kind not in "iuf" or min(values.shape[1:]) < 4:
        raise InputError(f"{what} must be a stack of real images of at least 4 × 4, and has shape {values.shape}.")
    check_voxels(values.shape)
    if not np.isfinite(values).all():
        raise InputError(f"{what} has pixels that are NaN or infinite. Fill them in.")
    return values.astype(float)


def check_voxels(shape: Any) -> None:
    if np.prod(shape, dtype=float) > MOST_VOXELS:
        raise InputError(f"{' × '.join(map(str, shape))} is past the limit of {MOST_VOXELS:,} voxels. Bin or crop it.")
