"""Files: errors that name them, and writes that are whole or not at all."""

import csv
import lzma
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from pyrometer.data.inputs import note_input, require_not_input
from pyrometer.errors import InputError

PathLike = str | os.PathLike[str]
_DAMAGED = (
    OSError,
    EOFError,
    UnicodeError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn the errors of a damaged or absent file into one that names it."""
    note_input(what)
    try:
        yield
    except (InputError, *_DAMAGED) as error:
        raise InputError(f"Cannot read {what}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A temporary path with the same file name, which replaces `path` if the block finishes."""
    require_not_input(path)
    target = Path(path).expanduser()
    try:
        if target.is_char_device() or target.is_fifo():  # such as /dev/stdout, which cannot be replaced
            yield target
            return
        target = target.resolve()
        with TemporaryDirectory(prefix=".pyrometer-", dir=target.parent) as folder:
            temporary = Path(folder, Path(path).name)
            yield temporary
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def make_folder(path: PathLike) -> Path:
    """The folder, made if it is not there."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error
    return folder
