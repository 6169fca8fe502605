"""Time series, with a Python loop wherever a step needs the one before."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from benchmarks.reference_models.priors import flat


def ark(lags: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([lags.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def arma(y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    phi = pyro.sample("phi", dist.Normal(0.0, 2.0))
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    means = [mu + phi * mu]
    for t in range(1, len(y)):
        means.append(mu + phi * y[t - 1] + theta * (y[t - 1] - means[-1]))
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(torch.stack(means), sigma), obs=y)


def garch(y: Tensor, sigma1: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.real))
    alpha0 = pyro.sample("alpha0", flat(constraints.positive))
    alpha1 = pyro.sample("alpha1", dist.Beta(1.0, 2.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    variances = [sigma1**2]
    for t in range(1, len(y)):
        variances.append(shocks[t - 1] + beta1 * variances[-1])
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()), obs=y)


def hmm(y: Tensor) -> None:
    transitions = torch.stack([pyro.sample(f"theta{k}", dist.Dirichlet(torch.ones(2))) for k in (1, 2)])
    mu = pyro.sample("mu", flat(constraints.positive_ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    probs = torch.ones(2) / 2
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(probs), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.Normal(mu[state], 1.0), obs=y[t])
        probs = transitions[state]


def lotka_volterra(y: Tensor, steps_a_year: int = 4) -> None:
    """Hares and lynxes by year, with fixed Runge-Kutta steps where Stan's solver adapts its own."""
    theta = pyro.sample("theta", flat(constraints.positive, 4))
    prior = dist.Normal(torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05]))
    pyro.factor("theta_prior", prior.log_prob(theta).sum())
    z = pyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))
    alpha, beta, gamma, delta = theta

    def slope(z: Tensor) -> Tensor:
        hares, lynxes = z
        return torch.stack([(alpha - beta * lynxes) * hares, (delta * hares - gamma) * lynxes])

    h, path = 1 / steps_a_year, [z]
    for _ in range(len(y) - 1):
        for _ in range(steps_a_year):
            k1 = slope(z)
            k2 = slope(z + h / 2 * k1)
            k3 = slope(z + h / 2 * k2)
            k4 = slope(z + h * k3)
            z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(z)
    with pyro.plate("years", len(y)):
        pyro.sample("y", dist.LogNormal(torch.stack(path).log(), sigma).to_event(1), obs=y)


def uk_drivers(petrol: Tensor, law: Tensor, y: Tensor) -> None:
    """A level and a monthly pattern, which both drift."""
    bounds = y.mean() - 3 * y.std(), y.mean() + 3 * y.std()
    mu = pyro.sample("mu", dist.Uniform(*bounds).expand([len(y)]).to_event(1))
    seasonal = pyro.sample("seasonal", flat(constraints.real, len(y)))
    beta = pyro.sample("beta", flat(constraints.real))
    effect = pyro.sample("lambda", flat(constraints.real))
    sigma = pyro.sample("sigma", flat(constraints.positive_ordered_vector, 3))
    pyro.factor("sigma_prior", dist.StudentT(4.0, 0.0, 1.0).log_prob(sigma).sum())
    pyro.factor("seasons", dist.Normal(0.0, sigma[0]).log_prob(seasonal.unfold(0, 12, 1).sum(-1)).sum())
    pyro.factor("levels", dist.Normal(mu[:-1], sigma[1]).log_prob(mu[1:]).sum())
    with pyro.plate("months", len(y)):
        pyro.sample("y", dist.Normal(mu + beta * petrol + effect * law + seasonal, sigma[2]), obs=y)
