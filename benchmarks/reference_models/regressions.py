"""Regressions: linear, logistic, sparse, and by Gaussian processes."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from benchmarks.reference_models.priors import flat, half_student_t


def diamonds(x: Tensor, y: Tensor) -> None:
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", half_student_t(3.0, 10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def earnings(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", flat(constraints.real, 4))
    sigma = pyro.sample("sigma", flat(constraints.positive))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def kidiq(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", flat(constraints.real, 4))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def sblrc(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def german(x: Tensor, y: Tensor) -> None:
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def ovarian(x: Tensor, y: Tensor, scale_global: Tensor, slab_scale: Tensor, slab_df: Tensor) -> None:
    """The regularised horseshoe."""
    beta0 = pyro.sample("beta0", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(2 * scale_global))
    slab = slab_scale * pyro.sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2)).sqrt()
    with pyro.plate("genes", x.shape[1]):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        local = pyro.sample("lambda", dist.HalfCauchy(1.0))
    beta = z * tau * torch.sqrt(slab**2 * local**2 / (slab**2 + tau**2 * local**2))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=beta0 + x @ beta), obs=y)


def gp_regr(x: Tensor, y: Tensor) -> None:
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + sigma * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros_like(y), covariance), obs=y)


def _hilbert_gp(suffix: str, basis: Tensor, frequencies: Tensor) -> Tensor:
    sd = pyro.sample(f"sdgp_{suffix}", half_student_t(3.0, 36.0))
    length = pyro.sample(f"lscale_{suffix}", dist.InverseGamma(1.124909, 0.0177))
    z = pyro.sample(f"zgp_{suffix}", dist.Normal(0.0, 1.0).expand([len(frequencies)]).to_event(1))
    root_spectrum = sd * torch.sqrt(math.sqrt(2 * math.pi) * length) * torch.exp(-((length * frequencies) ** 2) / 4)
    return basis @ (root_spectrum * z)


def accel_gp(basis: Tensor, frequencies: Tensor, noise_basis: Tensor, noise_frequencies: Tensor, y: Tensor) -> None:
    mean = pyro.sample("Intercept", dist.StudentT(3.0, -13.0, 36.0)) + _hilbert_gp("1", basis, frequencies)
    noise = pyro.sample("Intercept_sigma", dist.StudentT(3.0, 0.0, 10.0))
    noise = noise + _hilbert_gp("sigma_1", noise_basis, noise_frequencies)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, noise.exp()), obs=y)
