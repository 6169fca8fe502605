"""One versioned file for a tree of records: a zip of `manifest.json` and NumPy arrays, with no pickle."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pyrometer.data.files import PathLike, atomic
from pyrometer.data.records import pack, unpack
from pyrometer.errors import InputError

FORMAT = 2


def write_archive(path: PathLike, kind: str, tree: Any, needs: str | None = None) -> None:
    """Write `tree` whole or not at all. `needs` is handed to the reader before it builds the records."""
    arrays: list[np.ndarray] = []
    manifest = {"pyrometer": kind, "format": FORMAT, "needs": needs, "tree": pack(tree, arrays)}
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | {"arrays": len(arrays)}), zipfile.ZIP_DEFLATED)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_archive(path: PathLike, kind: str, prepare: Callable[[str], Any] = str) -> Any:
    """The tree that `write_archive` wrote. `prepare(needs)` registers the records that it holds."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["pyrometer"] != kind:
                raise InputError(f"{path} holds a {manifest['pyrometer']}, not a {kind}.")
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{path} is in format {manifest['format']}, and this pyrometer reads up to {FORMAT}. Upgrade it."
                )
            if damaged := archive.testzip():  # NumPy would believe a damaged header, and stop short of the CRC
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            if manifest["needs"]:
                prepare(manifest["needs"])
            arrays = [np.load(archive.open(f"{n}.npy"), allow_pickle=False) for n in range(manifest["arrays"])]
        return unpack(manifest["tree"], arrays)
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a stray byte can fail in any way, in zipfile, a codec, NumPy or a record
        raise InputError(f"{path} is not a {kind} saved by pyrometer, or is cut off or damaged ({error}).") from error
