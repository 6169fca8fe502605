import pytest
import torch

from pyrometer.inference.engine import Batched
from pyrometer.inference.target.density import Point
from pyrometer.inference.target.lbfgs import maximise


def density(fn):
    def point(x):
        x = x.detach().requires_grad_()
        value = fn(x)
        return Point(x, torch.autograd.grad(value, x)[0], value)

    return Batched(point)


@pytest.mark.parametrize(("size", "starts"), [(1, 1), (30, 8), (30, 40)])
def test_it_finds_the_top_whatever_the_scales(size, starts):
    torch.manual_seed(0)
    scale, top = torch.logspace(-4, 4, size).double(), torch.randn(size).double()
    first = torch.randn(starts, size).double()
    found = maximise(density(lambda x: -((x - top) / scale).square().sum() / 2), first, 1000, tolerance=1e-9)
    assert found.converged.sum() >= starts - starts // 16
    assert ((found.position - top) / scale)[found.converged].abs().max() < 0.01


def test_it_steps_back_from_where_the_density_is_not_finite():
    first = torch.linspace(0.5, 9, 8).double()[:, None]
    found = maximise(density(lambda x: (x.log() - 100 * x).sum()), first, 300, tolerance=1e-10)
    assert found.position[:, 0].tolist() == pytest.approx([0.01] * 8, rel=1e-3)
