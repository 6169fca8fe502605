"""A model with its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pyrometer.density.priors import WithPriors
from pyrometer.density.space import placing
from pyrometer.errors import InputError
from pyrometer.inference.state.devices import Mover


class Problem:
    """Any Pyro model, unchanged, with the arguments to call it with: `Problem(model, x, y=y)`."""

    scenario: Any = None  # the `Scenario` that made it, if one did
    data: Any = None
    origin: Problem | None = None  # if `to` made it: the user's own, and what moved that
    mover: Mover | None = None

    def __init__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(model):
            raise InputError(
                f"Problem takes a Pyro model, not a {type(model).__name__}. "
                "For a named scenario use pyrometer.scenario(name, data)."
            )
        self.model, self.args, self.kwargs = model, args, kwargs

    @classmethod
    def of(cls, scenario: Any, data: Any, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Problem:
        """The problem that `scenario` made of `data`, with the user's priors in place of the model's."""
        if scenario.priors:
            model = WithPriors(model, scenario.priors)
            model.check(*args, **kwargs)
        problem = cls(model, *args, **kwargs)
        problem.scenario, problem.data = scenario, data
        return problem

    def __call__(self) -> Any:
        """Run the model on its arguments."""
        with placing(self.device):
            return self.model(*self.args, **self.kwargs)

    @property
    def device(self) -> torch.device:
        return self.mover.device if self.mover else torch.device("cpu")

    def to(self, device: torch.device) -> Problem:
        """The same problem, with the tensors of its model and its arguments on `device`."""
        if self.mover and self.mover.device == device:
            return self
        mover = Mover(device)
        moved = Problem(mover(self.model), *mover(self.args), **mover(self.kwargs))
        moved.scenario, moved.data, moved.origin, moved.mover = self.scenario, self.data, self.origin or self, mover
        return moved

    @property
    def is_double(self) -> bool:
        """Whether any of its arguments is in float64."""
        return any(getattr(leaf, "dtype", None) is torch.float64 for leaf in tree_leaves((self.args, self.kwargs)))

    @property
    def name(self) -> str:
        if self.scenario:
            return self.scenario.name
        return getattr(self.model, "__name__", type(self.model).__name__)

    def __repr__(self) -> str:
        return f"Problem({self.scenario or self.name})"
