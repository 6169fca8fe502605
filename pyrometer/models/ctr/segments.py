"""Click-through in which each user belongs to one of a few unobserved segments."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
from pyro import poutine
from torch import Tensor


def segmented(model: Callable[..., None], personal: list[str], segments: int, x: Tensor, *args: Any, **kw: Any) -> None:
    """`model`, with the `personal` effects (a user's intercept and slopes) about the centres of that user's segment."""
    one = x.new_ones(())
    shares = pyro.sample("segment_shares", dist.Dirichlet(x.new_full([segments], 4.0)))
    centre_prior = dist.Normal(0, one).expand([segments]).to_event(1)
    centres = {name: pyro.sample(f"{name}.centres", centre_prior) for name in personal}
    # Firmer than without segments: a scale near 0 would pin each user to a centre, and the chains with them.
    own = {f"{name}.scale": pyro.sample(f"{name}.scale", dist.LogNormal((0.3 * one).log(), 0.4)) for name in personal}
    with pyro.plate("users", kw["categories"][personal[0]][0], device=x.device):
        segment = pyro.sample("segment", dist.Categorical(shares))
        for name in personal:
            prior = dist.Normal(centres[name][segment], own[f"{name}.scale"])
            own[f"{name}.effect"] = pyro.sample(f"{name}.effect", prior)
    with poutine.block(hide=list(own)), poutine.condition(data=own):
        model(x, *args, **kw)
