"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pyrometer.errors import InputError


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path with the same file name, which replaces `path` if the block finishes."""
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


def make_folder(path: str | os.PathLike[str]) -> Path:
    """The folder, made if it is not there."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error
    return folder
