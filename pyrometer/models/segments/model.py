"""A mixture: each customer is in one segment, and each segment has its own distribution for each column."""

import pyro
import pyro.distributions as dist
from torch import Tensor


def mixture(
    numbers: Tensor, filled: Tensor, grain: Tensor, answers: dict[str, tuple[Tensor, int]], segments: int
) -> None:
    """`numbers` is (customer, column), standardised, and counts where `filled`.

    `grain` is the sd of each column's rounding, which stops a segment from collapsing onto one value.
    `answers` has each category's level for each customer, and its number of levels.
    """
    shape = segments, numbers.shape[1]
    shares = pyro.sample("shares", dist.Dirichlet(grain.new_full([segments], 2.0)))
    means = pyro.sample("means", dist.Normal(grain.new_zeros(shape), 1.5).to_event(2))
    spreads = pyro.sample("spreads", dist.LogNormal(grain.new_full(shape, -0.5), 0.7).to_event(2))
    scales = (spreads**2 + grain**2).sqrt()
    tastes = {
        name: pyro.sample(f"{name}.tastes", dist.Dirichlet(grain.new_ones(segments, levels)).to_event(1))
        for name, (_, levels) in answers.items()
    }
    with pyro.plate("customers", len(numbers), device=numbers.device) as i:
        z = pyro.sample("segment", dist.Categorical(shares))
        pyro.sample("numbers", dist.Normal(means[z], scales[z]).mask(filled[i]).to_event(1), obs=numbers[i])
        for name, (level, _) in answers.items():
            pyro.sample(f"{name}.answer", dist.Categorical(tastes[name][z]), obs=level[i])
