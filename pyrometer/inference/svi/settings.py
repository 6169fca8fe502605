"""What `SVI` can be told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pyrometer.diagnostics.agreement import TOLERANCE
from pyrometer.errors import InputError, unknown
from pyrometer.guides import GUIDES, Guide
from pyrometer.inference.svi.elbo import BatchSize


@dataclass(frozen=True)
class Settings:
    """The guide, and how it is trained and checked.

    guide: a name, or any Pyro guide class, instance or function. An instance is left untrained.
    options: arguments for the guide's class, such as `{"components": 8}`.
    particles: draws a step; 8 by default, and fewer for a model that runs as plain Python.
    steps: the most steps to take. By default it stops on convergence, within a budget.
    rate: Adam's first rate, in the start's standard deviations.
    batch_size: rows a step, or a number for each plate by name.
    init, init_scale: start at these values of the sites with this sd, in place of searching for a start.
        `rate` is then measured in `init_unit`.
    patient: hold the rate through plateaus until 60% of `steps`, for an ELBO too noisy to show a slow climb.
    loss: a Pyro ELBO object, to train a Pyro guide with.
    monitor: called with the guide at the start and after each window. If it returns scores, the best window is
        kept, and training stops once they have long stopped rising.
    check: False skips the comparison with a reference, and the fit is then not `ok`. "reweighting" allows
        no short NUTS run.
    tolerance: the error of the means, in sds, and the relative error of the sds, that the check allows.
    checkpoint: a file to which progress is saved, and from which a rerun resumes.
    distributed: average gradients over the ranks that `torchrun` started.
    """

    guide: Any = "normal"
    options: Mapping[str, Any] | None = None
    particles: int | None = None
    steps: int | None = None
    rate: float | None = None
    batch_size: BatchSize = None
    init: Mapping[str, Tensor] | None = None
    init_scale: float | None = None
    init_unit: float = 1.0
    patient: bool = False
    loss: Any = None
    monitor: Callable[[Guide], float | None] | None = None
    check: bool | Literal["reweighting"] = True
    tolerance: float = TOLERANCE
    checkpoint: str | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.guide, str) and self.guide not in GUIDES:
            raise unknown("guide", self.guide, GUIDES)
        for name in ("particles", "steps", "rate", "init_scale", "init_unit", "tolerance"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float | np.number) and value > 0):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")

    @property
    def name(self) -> str:
        if isinstance(self.guide, str) or self.guide is None:
            return self.guide or "svi"
        return getattr(self.guide, "__name__", type(self.guide).__name__)
