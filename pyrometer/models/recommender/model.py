"""Matrix factorisation with biases and learned priors (after Salakhutdinov and Mnih 2008).

Each user and each item has a row of traits: a bias, then `rank` factors. Ratings are standardised. How often
someone rates, or something is rated, says much about its traits, so the prior's mean follows that `activity`.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

STEADINESS = 4.0  # shape and rate of a user's precision, relative to the common one: it varies by about half


def factorisation(
    user: Tensor, item: Tensor, user_activity: Tensor, item_activity: Tensor, rank: int, rating: Tensor | None = None
) -> None:
    """`user` and `item` index each rating's entry in `user_activity` and `item_activity`."""
    one = user_activity.new_ones(())
    noise = pyro.sample("noise", dist.LogNormal(-0.5 * one, one))
    user_prior, item_prior = prior("user", user_activity, rank), prior("item", item_activity, rank)
    with pyro.plate("users", len(user_activity)):
        users = pyro.sample("user_traits", user_prior)
        steadiness = pyro.sample("steadiness", dist.Gamma(STEADINESS * one, STEADINESS * one))
    with pyro.plate("items", len(item_activity)):
        items = pyro.sample("item_traits", item_prior)
    with pyro.plate("ratings", len(user)):
        u, v = users[..., user, :], items[..., item, :]
        mean = u[..., 0] + v[..., 0] + (u[..., 1:] * v[..., 1:]).sum(-1)
        pyro.sample("rating", dist.Normal(mean, noise / steadiness[..., user].sqrt()), obs=rating)


def prior(side: str, activity: Tensor, rank: int) -> dist.Distribution:
    """The learned distribution of one side's traits."""
    zero = activity.new_zeros(1 + rank)
    mean = pyro.sample(f"{side}_mean", dist.Normal(zero, 0.3).to_event(1))
    slope = pyro.sample(f"{side}_slope", dist.Normal(zero, 0.3).to_event(1))
    scale = pyro.sample(f"{side}_scale", dist.LogNormal(zero - 1.1, 0.5).to_event(1))
    return dist.Normal(mean + slope * activity[:, None], scale).to_event(1)
