"""Priors that Stan programs take for granted, and Pyro has no name for."""

import pyro.distributions as dist
from pyro.distributions.constraints import Constraint
from torch import Tensor


def flat(support: Constraint, *shape: int) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def half_student_t(df: float | Tensor, scale: float | Tensor) -> dist.Distribution:
    return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))
