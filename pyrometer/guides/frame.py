"""A rough Gaussian fit, in whose coordinates a guide's parameters are all of order one."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Frame:
    """x = loc + factor u, where `factor` is a square matrix or a diagonal.

    A guide starts with `shrink` times this spread. `elbo` estimates the log mass of the frame's mode.
    """

    loc: Tensor
    factor: Tensor
    shrink: float = 1.0
    elbo: float = 0.0

    @property
    def dense(self) -> bool:
        return self.factor.ndim == 2

    def spread(self, u: Tensor) -> Tensor:
        """`factor u`, for each vector along the last dimension."""
        return u @ self.factor.T if self.dense else u * self.factor

    def __call__(self, u: Tensor) -> Tensor:
        return self.loc + self.spread(u)

    def inverse(self) -> "Frame":
        linear = Frame(self.loc, torch.linalg.inv_ex(self.factor).inverse if self.dense else 1 / self.factor)
        return Frame(-linear.spread(self.loc), linear.factor)

    def log_det(self) -> Tensor:
        return torch.linalg.slogdet(self.factor)[1] if self.dense else self.factor.log().sum()

    def conditional_sd(self) -> Tensor:
        """Each coordinate's sd with the others held fixed, which is what a mean-field guide finds."""
        return 1 / self.inverse().factor.norm(dim=0) if self.dense else self.factor
