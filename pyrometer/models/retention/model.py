"""The share of customers who stay."""

import math

import pyro
import pyro.distributions as dist
from torch import Tensor


def one_rate(customers: Tensor, retained: Tensor | None = None) -> None:
    rate = sample_rate(customers)
    with pyro.plate("cohorts", len(customers), device=customers.device) as i:
        pyro.sample("retained", dist.Binomial(customers[i], rate), obs=None if retained is None else retained[i])


def cohorts(customers: Tensor, retained: Tensor | None = None) -> None:
    """Each cohort's own rate is Beta(rate × concentration, (1 − rate) × concentration).

    Those rates are integrated out, which leaves two latents and no funnel. Given the two, a cohort's rate is
    again a Beta, with its own counts added.
    """
    rate = sample_rate(customers)
    # How many customers' worth of evidence the other cohorts lend to each one.
    concentration = pyro.sample("concentration", dist.LogNormal(customers.new_tensor(math.log(50)), 1.5))
    with pyro.plate("cohorts", len(customers), device=customers.device) as i:
        counts = dist.BetaBinomial(rate * concentration, (1 - rate) * concentration, customers[i])
        pyro.sample("retained", counts, obs=None if retained is None else retained[i])


def sample_rate(like: Tensor) -> Tensor:
    """About 0.3, as sure as 40 customers would make it."""
    return pyro.sample("rate", dist.Beta(like.new_tensor(12.0), like.new_tensor(28.0)))
