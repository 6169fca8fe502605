"""Small Pyro models, generated from a seed, whose posteriors are known without pyrometer."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.generated.compose import compose
from benchmarks.generated.design import Design
from benchmarks.generated.grid import Unsettled
from benchmarks.generated.model import Model, arguments
from benchmarks.generated.truth import Truth, solve


@dataclass(frozen=True)
class Case:
    design: Design
    truth: Truth

    @property
    def model(self) -> Model:
        return Model(self.design)

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        return arguments(self.design)

    @property
    def description(self) -> str:
        return str(self.design)


def generated(seed: int) -> Case:
    """The seed's case. A design whose quadrature does not settle is passed over for the seed's next."""
    rng = np.random.default_rng(seed)
    while True:
        design = compose(rng)
        try:
            return Case(design, solve(design))
        except Unsettled:
            continue
