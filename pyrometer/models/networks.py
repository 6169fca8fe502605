"""Priors on the weights of any torch network."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TypeVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.func import functional_call

from pyrometer.inference.posterior import Posterior

Weights = Mapping[str, Tensor]
M = TypeVar("M", bound=nn.Module)


def bayesian(network: nn.Module, sd: Tensor) -> Callable[..., Tensor]:
    """`network` with each weight drawn from Normal(0, sd), at sites named as its parameters are.

    The module gives only the architecture, and is left as it was. Under a plate of vectorised particles each
    particle runs with its own weights, where `PyroModule[nn.LSTM]` silently gives all of them the first's.
    """
    prior = dist.Normal(torch.zeros_like(sd), sd)
    weights = {
        name: pyro.sample(name, prior.expand(own.shape).to_event(own.ndim)) for name, own in network.named_parameters()
    }
    return partial(run_network, network, weights)


def run_network(network: nn.Module, weights: Weights, *inputs: Tensor) -> Tensor:
    """The network's output for each set of `weights`, whose leading dimensions come first in the result.

    Dimensions of size 1 at their end, which Pyro leaves for the model's plates, give way to the output's own.
    """
    shapes = {name: own.shape for name, own in network.named_parameters()}
    first = next(iter(shapes))
    leading = list(weights[first].shape[: weights[first].ndim - len(shapes[first])])
    if not leading:
        return functional_call(network, {name: weights[name] for name in shapes}, inputs)
    while len(leading) > 1 and leading[-1] == 1:
        leading.pop()
    sets = zip(*(weights[name].reshape(-1, *shape) for name, shape in shapes.items()), strict=True)
    outputs = [functional_call(network, dict(zip(shapes, each, strict=True)), inputs) for each in sets]
    return torch.stack(outputs).unflatten(0, leading)


def mini_batch(name: str, size: int, batch: int | None, device: torch.device) -> pyro.plate:
    """A plate of `batch` random rows, or of all. It draws its own, so no step of a fit holds every row."""
    rows = torch.randint(size, (batch,), device=device) if batch and batch < size else None
    return pyro.plate(name, size, subsample=rows, dim=-1, device=device)


def weight_draws(posterior: Posterior, count: int) -> dict[str, Tensor]:
    """At most `count` draws of every site, as (draw, *shape)."""
    return {name: torch.tensor(posterior.pooled(name, count), dtype=torch.float32) for name in posterior.draws()}


@cache
def architecture(kind: Callable[[int], M], inputs: int) -> M:
    """One shared `kind(inputs)` to run draws through, made without moving the user's generator."""
    with torch.random.fork_rng([]):
        return kind(inputs)
