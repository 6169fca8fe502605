"""What a scenario derives from a posterior's draws, kept for as long as the posterior lives."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from pyrometer.inference.posterior import Posterior

T = TypeVar("T")
_KEPT: dict[tuple[int, str], Any] = {}


def once(posterior: Posterior, name: str, summarise: Callable[[], T]) -> T:
    """`summarise()`, computed at the first call only, so that predicting one row stays cheap."""
    key = id(posterior), name  # by identity, since a posterior that holds arrays has no hash
    if key not in _KEPT:
        _KEPT[key] = summarise()
        weakref.finalize(posterior, _KEPT.pop, key)
    return _KEPT[key]
