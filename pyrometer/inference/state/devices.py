"""Putting a model and its arguments on a device, while the user's own stay where they are."""

from copy import copy
from dataclasses import is_dataclass
from functools import partial
from inspect import isclass, ismethod, isroutine
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint


class Mover:
    """Copies what holds a tensor that is elsewhere, and returns all else as it is. What was shared stays shared.

    It looks into containers, dataclasses, distributions and callable objects such as modules, but not into a
    function's closure or globals.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.done: dict[int, tuple[Any, Any]] = {}  # with the original, whose id could otherwise be used again

    def __call__(self, value: Any) -> Any:
        if isinstance(value, int | float | str | None):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value, value  # where a cycle ends
            self.done[id(value)] = value, self._moved(value)
        return self.done[id(value)][1]

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            there = value.to(self.device)
            is_copy = isinstance(value, nn.Parameter) and there is not value
            return nn.Parameter(there.detach(), value.requires_grad) if is_copy else there
        if isinstance(value, list | tuple):
            items = [self(item) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else getattr(value, "_make", type(value))(items)
        if isinstance(value, dict):
            changed = {key: self(item) for key, item in value.items() if self(item) is not item}
            if changed:
                value = copy(value)
                value.update(changed)
            return value
        if isinstance(value, partial):
            parts = value.__reduce__()[2][:3]  # Pyro's handlers make a subclass whose `func` is something else
            func, args, keywords = moved = self(parts)
            return value if moved is parts else partial(func, *args, **keywords)
        if ismethod(value):
            if id(value.__self__) not in self.done:
                self.done[id(value.__self__)] = value.__self__, self._object(value.__self__)
            owner = self.done[id(value.__self__)][1]
            return value if owner is value.__self__ else type(value)(value.__func__, owner)
        holds = callable(value) or is_dataclass(value) or isinstance(value, Distribution | Constraint)
        return self._object(value) if holds else value

    def _object(self, value: Any) -> Any:
        if isclass(value) or isroutine(value) or not hasattr(value, "__dict__") or self(vars(value)) is vars(value):
            return value
        twin = object.__new__(type(value))
        twin.__dict__.update(self(vars(value)))
        return twin
