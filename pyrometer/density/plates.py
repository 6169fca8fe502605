"""Deciding which rows a model's plates see, whatever `subsample_size` the model itself gives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

_PYRO_OWN = SubsampleMessenger._subsample


@contextmanager
def rows(batches: Mapping[str, Tensor] | None = None) -> Iterator[dict[str, tuple[int, int | None]]]:
    """Give the named plates these rows and every other plate all of its rows, in model and guide alike.

    Yields each sized plate met inside, with its size and the subsample size that the model asked for. A plate
    that is given its own `subsample` keeps it. Pyro rejects a handler that changes a plate's stated subsample
    size, so this stands in for the plate's own lookup instead.
    """
    met: dict[str, tuple[int, int | None]] = {}

    def choose(name: str, size: Any = None, asked: Any = None, subsample: Any = None, *rest: Any) -> Any:
        if size is not None and subsample is None:
            met[name] = (int(size), asked if asked is not None and asked < size else None)
            asked, subsample = None, (batches or {}).get(name)
        return _PYRO_OWN(name, size, asked, subsample, *rest)

    previous = SubsampleMessenger._subsample
    SubsampleMessenger._subsample = staticmethod(choose)
    try:
        yield met
    finally:
        SubsampleMessenger._subsample = staticmethod(previous)


@contextmanager
def handed(sizes: Mapping[str, int]) -> Iterator[dict[str, Tensor]]:
    """Give the named plates this many rows, whatever `rows` says: their data is one batch, not indexed by them.

    Yields the rows of each plate met inside that stands for more, by this or by a `subsample` of its own.
    """
    short: dict[str, Tensor] = {}
    previous = SubsampleMessenger._subsample

    def choose(name: str, size: Any = None, asked: Any = None, subsample: Any = None, *rest: Any) -> Any:
        if name in sizes:
            asked, subsample = None, torch.arange(sizes[name])
        if subsample is not None and size is not None and len(subsample) < size:
            short[name] = subsample
        return previous(name, size, asked, subsample, *rest)

    SubsampleMessenger._subsample = staticmethod(choose)
    try:
        yield short
    finally:
        SubsampleMessenger._subsample = staticmethod(previous)
