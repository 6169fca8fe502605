"""Linear regression under the regularised horseshoe (Piironen and Vehtari 2017).

`x` and `y` are standardised. The global scale pulls every coefficient toward zero, a heavy-tailed local scale
lets a few escape, and the slab keeps those that do at a plausible size.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor


def horseshoe(x: Tensor, y: Tensor | None = None, expected: float = 10) -> None:
    """`expected` is a guess at how many genes matter."""
    rows, genes = x.shape
    zero, one = x.new_zeros(()), x.new_ones(())
    odds = expected / max(genes - expected, 1)

    intercept = pyro.sample("intercept", dist.Normal(zero, one))
    noise = pyro.sample("noise", dist.Gamma(2 * one, 4 * one))
    global_scale = pyro.sample("global_scale", dist.HalfCauchy(one * odds / rows**0.5))
    slab_variance = pyro.sample("slab_variance", dist.InverseGamma(2 * one, one / 2))
    with pyro.plate("genes", genes):
        local_scale = pyro.sample("local_scale", dist.HalfCauchy(one))
        variance = 1 / (1 / (global_scale * local_scale) ** 2 + 1 / slab_variance)
        beta = pyro.sample("beta", dist.Normal(zero, variance.sqrt()))
    with pyro.plate("rows", rows):
        mean = intercept + beta @ x.T
        pyro.sample("y", dist.Normal(mean, noise), obs=y)
