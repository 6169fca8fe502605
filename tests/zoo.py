"""Small models whose posteriors are known exactly."""

import os
import signal
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyrometer as pmr


class Known(NamedTuple):
    problem: pmr.Problem
    moments: dict  # site: (mean, sd)
    log_evidence: float = np.nan

    def assert_matched_by(self, fit, mean=None, sd=None):
        """Within the given errors; or, for a sampler, within five Monte Carlo standard errors."""
        errors = fit.monte_carlo_error() if mean is None else None
        for site, (true_mean, true_sd) in self.moments.items():
            found_mean, found_sd = fit.posterior.moments(site)
            if errors is not None:
                own = errors[errors.index.str.fullmatch(rf"{site}(\[.*)?")]
                limits = (5 * own.mcse_mean.to_numpy(), 5 * own.mcse_sd.to_numpy())
                assert (limits[0] < 0.3 * np.ravel(true_sd)).all(), "too few effective draws to tell"
            else:
                limits = (mean * np.ravel(true_sd), sd * np.ravel(true_sd))
            np.testing.assert_array_less(np.abs(found_mean - true_mean).ravel(), limits[0], err_msg=f"mean of {site}")
            np.testing.assert_array_less(np.abs(found_sd - true_sd).ravel(), limits[1], err_msg=f"sd of {site}")


def regression_model(x, y=None, prior_sd=1.0, noise=1.0):
    beta = pyro.sample("beta", dist.Normal(0.0, prior_sd).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ beta, noise), obs=None if y is None else y[rows])


def regression(x, beta, prior_sd, noise, dtype=torch.float32):
    y = x @ beta + noise * np.random.default_rng(1).normal(size=len(x))
    tensors = [torch.tensor(each, dtype=dtype) for each in (x, y)]
    x, y = (each.double().numpy() for each in tensors)
    precision = x.T @ x / noise**2 + np.eye(x.shape[1]) / prior_sd**2
    mean = np.linalg.solve(precision, x.T @ y / noise**2)
    misfit = np.square((y - x @ mean) / noise).sum() + np.square(mean / prior_sd).sum()
    volume = np.linalg.slogdet(precision * prior_sd**2)[1] + len(y) * np.log(2 * np.pi * noise**2)
    sd = np.sqrt(np.diag(np.linalg.inv(precision)))
    problem = pmr.Problem(regression_model, *tensors, prior_sd=prior_sd, noise=noise)
    return Known(problem, {"beta": (mean, sd)}, -(misfit + volume) / 2)


def raw_regression(dtype=torch.float32):
    """Prices on an intercept, area, bedrooms and year, none of them centred or scaled."""
    rng = np.random.default_rng(0)
    area = rng.normal(1500, 100, 400)
    x = np.column_stack([np.ones(400), area, np.round(area / 500 + rng.normal(0, 0.5, 400)), rng.normal(1980, 15, 400)])
    return regression(x, np.array([-3e5, 150, 8000, 200]), 1e6, 2e4, dtype)


def mild_regression(rows=60, prior_sd=2.0):
    rng = np.random.default_rng(0)
    return regression(rng.normal(size=(rows, 3)) + rng.normal(size=(rows, 1)), np.array([1.0, -2, 0.5]), prior_sd, 1.0)


def rows_model(y):
    """Each row has a latent of its own, and all are independent under the posterior."""
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    pyro.sample("reading", dist.Normal(mu, 1.0), obs=torch.tensor(3.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 0.5), obs=pyro.subsample(y, event_dim=0))


def independent_rows(rows=6):
    y = torch.linspace(-2, 2, rows)
    evidence = dist.Normal(0.0, 1.25**0.5).log_prob(y).sum() + dist.Normal(0.0, 5**0.5).log_prob(torch.tensor(3.0))
    moments = {"mu": (2.4, 0.8**0.5), "z": (0.8 * y.numpy(), np.full(rows, 0.2**0.5))}
    return Known(pmr.Problem(rows_model, y), moments, evidence.item())


def classes_model(y, means):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    pyro.sample("reading", dist.Normal(mu, 1.0), obs=torch.tensor(3.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Categorical(torch.ones(len(means))))
        pyro.sample("y", dist.Normal(means[z], 1.0), obs=pyro.subsample(y, event_dim=0))


def independent_classes():
    y, means = torch.linspace(-1, 2, 6), torch.tensor([-1.0, 0.5, 2.0])
    joint = dist.Normal(means, 1.0).log_prob(y[:, None]) - np.log(3)
    chances, values = joint.softmax(1).numpy(), np.arange(3)
    evidence = joint.logsumexp(1).sum() + dist.Normal(0.0, 5**0.5).log_prob(torch.tensor(3.0))
    moments = {"mu": (2.4, 0.8**0.5), "z": (chances @ values, np.sqrt(chances @ values**2 - (chances @ values) ** 2))}
    return Known(pmr.Problem(classes_model, y, means), moments, evidence.item())


def constrained_model(flips, counts):
    rate = pyro.sample("rate", dist.Beta(2.0, 3.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    speed = pyro.sample("speed", dist.Gamma(2.0, 1.0))
    pyro.sample("flips", dist.Bernoulli(rate).expand([len(flips)]).to_event(1), obs=flips)
    pyro.sample("counts", dist.Multinomial(10, shares), obs=counts)
    pyro.sample("events", dist.Poisson(speed), obs=torch.tensor(4.0))


def constrained():
    exact = {
        "rate": dist.Beta(5.0, 4.0),
        "shares": dist.Dirichlet(torch.tensor([8.0, 1.0, 4.0])),
        "speed": dist.Gamma(6.0, 2.0),
    }
    problem = pmr.Problem(constrained_model, torch.tensor([1.0, 1, 0, 1]), torch.tensor([7.0, 0, 3]))
    return Known(problem, {name: (each.mean.numpy(), each.stddev.numpy()) for name, each in exact.items()})


def nested_model():
    a = pyro.sample("a", dist.Uniform(0.0, 1.0))
    pyro.sample("b", dist.Uniform(0.0, a))


def nested_uniforms():
    return Known(pmr.Problem(nested_model), {"a": (0.5, 12**-0.5), "b": (0.25, 7**0.5 / 12)}, 0.0)


def schools_model(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def centred_schools(precision=1.0):
    """Rubin's eight schools, with mu and theta integrated out by hand and tau on a grid."""
    y, sigma = (np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18]) / precision)
    tau = np.linspace(0.005, 200, 20_000)
    variance = sigma**2 + tau[:, None] ** 2
    mu_variance = 1 / (1 / 25 + (1 / variance).sum(1))
    mu = mu_variance * (y / variance).sum(1)
    log_weight = (np.log(mu_variance) - np.log(variance).sum(1) - (y**2 / variance).sum(1) + mu**2 / mu_variance) / 2
    weight = np.exp(log_weight - log_weight.max()) / (25 + tau**2)
    weight /= weight.sum()
    moments = {
        "mu": (weight @ mu, np.sqrt(weight @ (mu**2 + mu_variance) - (weight @ mu) ** 2)),
        "tau": (weight @ tau, np.sqrt(weight @ tau**2 - (weight @ tau) ** 2)),
    }
    return Known(pmr.Problem(schools_model, torch.tensor(y).float(), torch.tensor(sigma).float()), moments)


@dataclass(frozen=True)
class DiesOnce:
    """A method that kills its process the first time it runs."""

    marker: str
    name: str = "dies_once"

    def run(self, problem, context):
        if not os.path.exists(self.marker):
            open(self.marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return pmr.NUTS(draws=50).run(problem, context)
