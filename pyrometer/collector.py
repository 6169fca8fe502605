"""Holding off Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For a run of a model. Its many objects live just long enough to set off a pass over all of torch's."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def lasting() -> Iterator[None]:
    """For an import. What it makes joins the oldest generation unexamined, which saves a third of its time."""
    with uncollected():
        yield
        if not gc.get_freeze_count():  # or the thaw would undo the program's own freeze
            gc.freeze()
            gc.unfreeze()
