"""Hierarchies and mixtures, centred or not as their Stan programs are."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from benchmarks.reference_models.priors import flat


def eight_schools(y: Tensor, sigma: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def radon(county: Tensor, floor: Tensor, y: Tensor) -> None:
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    sigma_alpha = pyro.sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_beta = pyro.sample("sigma_beta", dist.HalfNormal(1.0))
    mu_alpha = pyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    mu_beta = pyro.sample("mu_beta", dist.Normal(0.0, 10.0))
    with pyro.plate("counties", 85):
        alpha = mu_alpha + sigma_alpha * pyro.sample("alpha_raw", dist.Normal(0.0, 1.0))
        beta = mu_beta + sigma_beta * pyro.sample("beta_raw", dist.Normal(0.0, 1.0))
    with pyro.plate("houses", len(y)):
        pyro.sample("y", dist.Normal(alpha[county] + floor * beta[county], sigma_y), obs=y)


def rats(rat: Tensor, age: Tensor, y: Tensor) -> None:
    mu_alpha = pyro.sample("mu_alpha", dist.Normal(0.0, 100.0))
    mu_beta = pyro.sample("mu_beta", dist.Normal(0.0, 100.0))
    sigma_y = pyro.sample("sigma_y", flat(constraints.positive))
    sigma_alpha = pyro.sample("sigma_alpha", flat(constraints.positive))
    sigma_beta = pyro.sample("sigma_beta", flat(constraints.positive))
    with pyro.plate("rats", 30):
        alpha = pyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        beta = pyro.sample("beta", dist.Normal(mu_beta, sigma_beta))
    with pyro.plate("weighings", len(y)):
        pyro.sample("y", dist.Normal(alpha[rat] + beta[rat] * age, sigma_y), obs=y)


def irt(y: Tensor) -> None:
    sigma_theta = pyro.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfCauchy(2.0))
    mu_b = pyro.sample("mu_b", dist.Normal(0.0, 5.0))
    sigma_b = pyro.sample("sigma_b", dist.HalfCauchy(2.0))
    items, people = pyro.plate("items", y.shape[0], dim=-2), pyro.plate("people", y.shape[1], dim=-1)
    with people:
        theta = pyro.sample("theta", dist.Normal(0.0, sigma_theta))
    with items:
        a = pyro.sample("a", dist.LogNormal(0.0, sigma_a))
        b = pyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        pyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def mh(occasions: Tensor, y: Tensor) -> None:
    """Capture-recapture, on a list padded with animals that may not exist."""
    omega = pyro.sample("omega", dist.Uniform(0.0, 1.0))
    mean_p = pyro.sample("mean_p", dist.Uniform(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.Uniform(0.0, 5.0))
    with pyro.plate("animals", len(y)):
        logits = torch.logit(mean_p) + sigma * pyro.sample("eps_raw", dist.Normal(0.0, 1.0))
        captures = dist.Binomial(occasions, logits=logits)
        pyro.sample("y", dist.ZeroInflatedDistribution(captures, gate=1 - omega), obs=y)


def election88(x: Tensor, groups: Tensor, y: Tensor) -> None:
    logits = x @ pyro.sample("beta", dist.Normal(0.0, 100.0).expand([5]).to_event(1))
    for name, size, group in zip("abcde", (4, 4, 16, 51, 5), groups, strict=True):
        scale = pyro.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        with pyro.plate(f"{name}_levels", size):
            logits = logits + pyro.sample(name, dist.Normal(0.0, scale))[group]
    with pyro.plate("voters", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def bym2(node1: Tensor, node2: Tensor, scaling: Tensor, exposure: Tensor, y: Tensor) -> None:
    """Counts by area, with an intrinsic autoregression over neighbours."""
    beta0 = pyro.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    rho = pyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = pyro.sample("phi", flat(constraints.real, len(y)))
    pyro.factor("neighbours", -0.5 * (phi[node1] - phi[node2]).square().sum())
    pyro.factor("sum_to_zero", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    with pyro.plate("areas", len(y)):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        effect = torch.sqrt(1 - rho) * theta + torch.sqrt(rho / scaling) * phi
        pyro.sample("y", dist.Poisson(exposure * torch.exp(beta0 + sigma * effect)), obs=y)


def gauss_mix(y: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)
