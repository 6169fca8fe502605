"""The direct gradient of a multivariate normal, against autograd through its factor."""

import pyro.distributions as dist
import pytest
import torch

from pyrometer.density.gaussian import with_direct_gradient
from pyrometer.inference.engine import Batched

X = torch.linspace(0, 5, 21, dtype=torch.float64)


def density(theta, rows, direct):
    covariance = torch.exp(theta[0] - (X[:, None] - X) ** 2 * theta[1].exp()) + theta[2].exp() * X.eq(X[:, None])
    fn = dist.MultivariateNormal(theta[3] * X, covariance, validate_args=False)
    value = (X * torch.arange(1.0, 7).reshape(2, 3, 1)[rows]).sin() + theta[4]
    found = fn.log_prob(value)
    if direct:
        found = with_direct_gradient(fn, value, found)
        assert "Direct" in found.grad_fn.name()
    return (found * torch.arange(1, 1 + found.numel()).reshape(found.shape)).sum()


@pytest.mark.parametrize("rows", [(0, 0), 0, ...], ids=["one", "rows", "grid"])
def test_value_gradient_and_hessian_are_autograds(rows):
    def parts(theta, direct):
        theta = theta.detach().requires_grad_()
        value = density(theta, rows, direct)
        return torch.cat([value[None], *torch.autograd.grad(value, theta)])

    torch.manual_seed(0)
    thetas, compiled = torch.randn(8, 5, dtype=torch.float64), Batched(lambda theta: parts(theta, True))
    torch.testing.assert_close(compiled(thetas).value, torch.stack([parts(each, False) for each in thetas]))
    assert compiled.tier == "compiled"
    assert not compiled._program.ir_module.left_to_torch
    hessians = [torch.autograd.functional.hessian(lambda t, d=d: density(t, rows, d), thetas[0]) for d in (0, 1)]
    torch.testing.assert_close(*hessians)
