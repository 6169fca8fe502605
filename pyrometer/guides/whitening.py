"""The linear map under which a posterior looks like a standard normal. Guides train in it, and samplers move in it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Whitening(NamedTuple):
    """x = factor S u, for each vector along the last dimension. Its square is a sampler's inverse mass matrix.

    `factor` is a square matrix or a diagonal. S stretches by `stretch` along the orthonormal columns of `basis`,
    of which there may be none.
    """

    factor: Tensor
    basis: Tensor
    stretch: Tensor

    @classmethod
    def of(cls, factor: Tensor, rank: int = 0) -> "Whitening":
        return cls(factor, factor.new_zeros(len(factor), rank), factor.new_ones(rank))

    @property
    def dense(self) -> bool:
        return self.factor.ndim == 2

    def _stretched(self, u: Tensor, by: Tensor) -> Tensor:
        return u + (u @ self.basis * (by - 1)) @ self.basis.T if len(by) else u

    def forward(self, u: Tensor) -> Tensor:
        u = self._stretched(u, self.stretch)
        return u @ self.factor.T if self.dense else u * self.factor

    def transposed(self, gradient: Tensor) -> Tensor:
        """A gradient in x, as a gradient in u."""
        return self._stretched(gradient @ self.factor if self.dense else gradient * self.factor, self.stretch)

    def inverse(self, x: Tensor) -> Tensor:
        u = x @ torch.linalg.inv_ex(self.factor).inverse.T if self.dense else x / self.factor
        return self._stretched(u, 1 / self.stretch)

    def rescaled(self, by: Tensor) -> "Whitening":
        return self._replace(factor=(by[:, None] if self.dense else by) * self.factor)


@dataclass(frozen=True)
class Mode:
    """A rough Gaussian fit to one mode, x = loc + factor u, in whose coordinates a guide's parameters are of order one.

    A guide starts with `shrink` times this spread. `elbo` estimates the mode's log mass.
    """

    loc: Tensor
    factor: Tensor
    shrink: float = 1.0
    elbo: float = 0.0

    @property
    def whitening(self) -> Whitening:
        return Whitening.of(self.factor)

    def __call__(self, u: Tensor) -> Tensor:
        return self.loc + self.whitening.forward(u)

    def whitened(self, x: Tensor) -> Tensor:
        return self.whitening.inverse(x - self.loc)

    def log_det(self) -> Tensor:
        return torch.linalg.slogdet(self.factor)[1] if self.whitening.dense else self.factor.log().sum()

    def conditional_sd(self) -> Tensor:
        """Each coordinate's sd with the others held fixed, which is what a mean-field guide finds."""
        return 1 / torch.linalg.inv_ex(self.factor).inverse.norm(dim=0) if self.whitening.dense else self.factor
