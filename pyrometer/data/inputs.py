"""The files that a command has read, which it must never write over."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from pyrometer.errors import InputError

_read: ContextVar[list[Path] | None] = ContextVar("inputs", default=None)


@contextmanager
def inputs_protected() -> Iterator[None]:
    """Inside, a file that has been read cannot be written, under any of its names."""
    token = _read.set(_read.get() or [])
    try:
        yield
    finally:
        _read.reset(token)


def note_input(source: object) -> None:
    read = _read.get()
    if read is not None and isinstance(source, str | os.PathLike):
        read.append(Path(os.path.expanduser(source)))


def require_not_input(output: str | os.PathLike[str]) -> None:
    path = Path(output).expanduser()
    if path.is_file() and any(os.path.exists(each) and path.samefile(each) for each in _read.get() or ()):
        raise InputError(f"{output} is one of the inputs, and would be overwritten. Choose another name.")
