"""A density with two modes, on which a single Gaussian must choose."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch

from pyrometer.data.records import stored
from pyrometer.errors import InputError
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Scenario

WEIGHTS, MEANS = (0.3, 0.7), (0.0, 5.0)


def density(weights: torch.Tensor, means: torch.Tensor) -> Any:
    return dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, 1.0))


def model(weights: torch.Tensor, means: torch.Tensor) -> None:
    pyro.sample("x", density(weights, means))


@stored("bimodal")
@dataclass(frozen=True)
class Bimodal(Scenario):
    """The density 0.3 N(0, 1) + 0.7 N(5, 1), to see what each method makes of two modes.

    Its evidence is 1, so a guide's KL divergence from it is minus the ELBO.
    """

    name: ClassVar[str] = "bimodal"
    compared: ClassVar[tuple[str, ...]] = ("normal", "mixture", "flow", "nuts")
    priors: Mapping[str, Any] | None = None

    def read(self, source: Any) -> Any:
        raise InputError("bimodal is a fixed density, and takes no data.")

    def simulate(self, seed: int) -> Problem:
        return self.encode(None)

    def encode(self, data: Any) -> Problem:
        return Problem.of(self, data, model, *torch.tensor([WEIGHTS, MEANS], dtype=torch.float64))
