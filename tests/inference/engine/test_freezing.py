"""A trace holds as a constant just what is one: seeded draws, and nothing that left torch or varies unseen."""

import ctypes
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special

import pyrometer as pmr
from pyrometer.inference.engine import Batched

X = torch.rand(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def own_generator(x):
    generator = torch.Generator().manual_seed(1)
    return x * torch.randn(3, generator=generator) + torch.randperm(3, generator=generator)


def forked(x):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return x * torch.randn_like(x)


def reseeding(x):
    torch.manual_seed(0)
    return x * torch.empty(3).uniform_()


def seeded_numpy(x):
    return x * torch.as_tensor(np.random.default_rng(0).random(3))


@pytest.mark.parametrize("fn", [own_generator, forked, reseeding, seeded_numpy])
def test_a_seeded_draw_is_a_constant(fn):
    torch.manual_seed(0)
    batched = Batched(fn)
    torch.testing.assert_close(batched(X).value, torch.stack([fn(x) for x in X]))
    assert (batched.tier, batched.is_pure) == ("compiled", True)


def test_seeded_and_fresh_draws_mix():
    batched = Batched(lambda x: {"fresh": torch.randn_like(x), "seeded": own_generator(x)})
    first, second = batched(X), batched(X)
    torch.testing.assert_close(second.seeded, torch.stack([own_generator(x) for x in X]))
    assert (batched.tier, bool((first.fresh != second.fresh).all())) == ("compiled", True)


def test_a_seeded_draw_follows_its_latent_parameters():
    def fn(x):
        return torch.bernoulli(x, generator=torch.Generator().manual_seed(1))

    batched = Batched(fn)
    batched(X * 1e-9)
    assert torch.equal(batched(X).value, torch.stack([fn(x) for x in X]))


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_function_that_reseeds_does_not_make_its_callers_draws_repeat(engine):
    batched, draws = Batched(reseeding, engine), set()
    for _ in range(5):
        batched(X)
        draws.add(torch.rand(()).item())
    assert len(draws) == 5


OUTSIDE, NUMPY = torch.Generator().manual_seed(2), np.random.default_rng(2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.rand(3, generator=OUTSIDE),
        lambda x: x + 1e-9 * random.random(),
        lambda x: x + 1e-9 * np.random.rand(),
        lambda x: x.float() + 1e4 + NUMPY.random(),
    ],
)
def test_a_generator_that_advances_is_not_frozen(fn):
    batched = Batched(fn)
    assert not torch.equal(batched(X).value, batched(X).value)
    assert not batched.is_pure


def gradient_of(apply):
    def fn(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(apply(x).sum(), x)[0]

    return fn


def with_backward(read):
    class Rectified(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x - 5).relu()

        @staticmethod
        def backward(ctx, grad):
            return grad * (read(ctx.saved_tensors[0].detach()) > 5)

    return Rectified.apply


def hooked(x):
    y = x * 1
    y.register_hook(lambda grad: grad * (x.tolist()[0] > 5))
    return y


@pytest.mark.parametrize(
    "apply",
    [
        with_backward(lambda x: torch.as_tensor(x.numpy().copy())),
        with_backward(lambda x: x.data.tolist()[0]),
        with_backward(lambda x: x[0].item()),
        with_backward(lambda x: ctypes.c_double.from_address(x.data_ptr()).value),
        hooked,
    ],
)
def test_a_backward_that_leaves_torch_is_caught_even_where_the_probes_agree(apply):
    batched = Batched(gradient_of(apply))
    assert not batched(X).value.any()
    assert batched(X + 5).value.all()
    assert "reads a latent's value" in batched.reason


def test_a_backward_written_in_torch_compiles():
    batched = Batched(gradient_of(with_backward(lambda x: x)))
    assert (batched(X).value.sum(), batched(X + 5).value.sum(), batched.tier) == (0, 24, "compiled")


def unseen(x):
    """A copy that no mode hears of."""
    with torch._C.DisableTorchFunction():
        return torch.as_tensor(x.numpy().copy())


def test_a_small_frozen_element_cannot_hide_behind_a_large_one():
    batched = Batched(lambda x: torch.cat([1e9 * (1 + x), unseen(x)]))
    assert torch.equal(batched(X).value[:, 3:], X)


@pytest.mark.parametrize("first", [X + 800, X[:1]], ids=["all overflow", "one chain"])
def test_the_check_waits_for_points_that_can_tell(first):
    batched = Batched(lambda x: x.exp() + unseen(x))
    batched(first)
    assert batched.tier == "compiled"
    torch.testing.assert_close(batched(X).value, X.exp() + X)
    assert batched.tier == "plain"


def test_a_scipy_backward_finds_the_mode():
    class LogI0(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.special.i0e(x).log() + x.abs()

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().numpy()
            return grad * torch.as_tensor(special.i1e(x) / special.i0e(x))

    def model():
        k = pyro.sample("k", dist.Normal(0.0, 10.0))
        pyro.factor("von mises", 50 * (0.8 * k - LogI0.apply(k)))

    k = pmr.fit(pmr.Problem(model), "map").draws["k"].mean()
    assert special.i1e(k) / special.i0e(k) + k / 5000 == pytest.approx(0.8, abs=1e-3)


def test_random_features_from_a_seeded_generator_are_fitted_and_predicted():
    x = torch.linspace(-3, 3, 60)

    def model(x, y=None):
        angles = x[:, None] * torch.randn(8, generator=torch.Generator().manual_seed(1))
        w = pyro.sample("w", dist.Normal(torch.zeros(8), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(angles.sin() @ w, 0.1), obs=y)

    fit = pmr.fit(pmr.Problem(model, x, x.sin()), "laplace")
    assert fit.predict(x)["y"].mean((0, 1)) == pytest.approx(x.sin().numpy(), abs=0.1)
    assert fit.tier == "compiled"
