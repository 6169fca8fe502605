"""A multivariate normal's gradient in its covariance, at a quarter of the cost of going back through its factor."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

_WORTH_IT = 16  # dimensions


def with_direct_gradient(fn: Any, value: Tensor, density: Tensor) -> Tensor:
    """`density`, which is `fn.log_prob(value)`, with the same value and gradients."""
    if type(fn) is not dist.MultivariateNormal or fn.batch_shape or fn.event_shape[0] < _WORTH_IT:
        return density
    covariance = vars(fn).get("covariance_matrix")
    if covariance is None or not covariance.requires_grad or covariance.dtype != density.dtype:
        return density
    if covariance.is_cuda:  # a CUDA graph cannot hold the inverse
        return density
    return _Direct.apply(density.detach(), covariance, fn.scale_tril, (value - fn.loc).to(density.dtype))


class _Direct(torch.autograd.Function):
    """With α = K⁻¹ r, the gradient is -α in the residual r, and ½ (α αᵀ - K⁻¹) in K (Rasmussen and Williams, 5.9)."""

    @staticmethod
    def forward(context: Any, density: Tensor, covariance: Tensor, factor: Tensor, residual: Tensor) -> Tensor:
        context.save_for_backward(factor, residual)
        return density.clone()

    @staticmethod
    def backward(context: Any, given: Tensor) -> tuple[None, Tensor, None, Tensor]:
        factor, residual = context.saved_tensors
        whitened = torch.linalg.solve_triangular(factor, residual.reshape(-1, len(factor)).T, upper=False)
        alpha = torch.linalg.solve_triangular(factor.T, whitened, upper=True)
        weighted = alpha * given.reshape(-1)
        in_covariance = (weighted @ alpha.T - given.sum() * torch.cholesky_inverse(factor)) / 2
        return None, in_covariance, None, -weighted.T.reshape(residual.shape)
