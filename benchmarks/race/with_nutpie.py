"""The race's models in PyMC, sampled by nutpie in float64 with its Numba backend."""

import os

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from threadpoolctl import threadpool_limits


def eight_schools(y, sigma):
    mu, tau, z = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), pm.Normal("z", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def ark(lags, y):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=lags.shape[1])
    pm.Normal("y", alpha + lags @ beta, pm.HalfCauchy("sigma", 2.5), observed=y)


def diamonds(x, y):
    b, intercept = pm.Normal("b", shape=x.shape[1]), pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    pm.Normal("y", intercept + x @ b, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def earnings(x, y):
    pm.Normal("y", x @ pm.Flat("beta", shape=4), pm.HalfFlat("sigma"), observed=y)


def kidiq(x, y):
    pm.Normal("y", x @ pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5), observed=y)


def sblrc(x, y):
    pm.Normal("y", x @ pm.Normal("beta", 0, 10, shape=x.shape[1]), pm.HalfNormal("sigma", 10), observed=y)


def garch(y, sigma1):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Beta("alpha1", 1, 2)
    beta1, first = pm.Uniform("beta1", 0, 1 - alpha1), pt.as_tensor(np.float64(sigma1**2))
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    later = pytensor.scan(lambda shock, last, b: shock + b * last, shocks, first, beta1, return_updates=False)
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def gp_regr(x, y):
    rho, alpha, sigma = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2), pm.HalfNormal("sigma", 1)
    covariance = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + sigma * np.eye(len(x))
    pm.MvNormal("y", np.zeros(len(x)), covariance, observed=y)


def gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def german(x, y):
    pm.Bernoulli("y", logit_p=x @ pm.Normal("w", shape=x.shape[1]), observed=y)


def grouped(x, group, y):
    w, intercept = pm.Normal("w", shape=x.shape[1]), pm.Normal("intercept", 0, 2)
    effect = pm.HalfNormal("scale", 1) * pm.Normal("z", shape=300)
    pm.Bernoulli("y", logit_p=intercept + x @ w + effect[group], observed=y)


def additive(centre, unit, features, shapes, roughness, levels):
    total = pm.Normal("intercept", centre, 2.5 * unit) + features @ pm.Normal("beta", 0, unit, shape=features.shape[1])
    total += shapes @ pm.Normal("curves", 0, roughness)
    for name, (size, level, scale, centring) in levels.items():
        if scale is None:
            scale = pm.LogNormal(f"{name}.scale", np.log(0.3 * unit), 1)
            raw = pm.Normal(f"{name}.raw", 0, scale**centring)
            total += pm.Deterministic(f"{name}.effect", scale ** (1 - centring) * raw)[level]
        else:
            total += pm.Normal(f"{name}.effect", 0, scale, shape=size)[level]
    return total


def house_prices(*args):
    pm.Normal("y", additive(*args[:-1]), pm.HalfNormal("sigma", args[1]), observed=args[-1])


def ctr(*args):
    pm.Bernoulli("y", logit_p=additive(*args[:-1]), observed=args[-1])


def prepare(cache):
    """PyTensor and Numba fix their cache folders on import, from variables that the race has set."""
    threadpool_limits(1, "blas")  # each chain has a core, and with BLAS's own threads too it is up to 3 times slower


def nuts(name, arrays, variant, draws, seed):
    with pm.Model() as model:
        globals()[name](*arrays)
    chains = os.cpu_count()
    settings = {"draws": draws // chains, "chains": chains, "seed": seed + 1}
    settings["low_rank_modified_mass_matrix"] = variant == "low-rank"
    trace = nutpie.sample(nutpie.compile_pymc_model(model), progress_bar=False, save_warmup=False, **settings)
    return {site: values.to_numpy() for site, values in trace.posterior.items() if not site.endswith("__")}
