"""The nine posteriordb models and German credit as ordinary Pyro models, with their published posteriors."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

from pyrometer.diagnostics.convergence import columns


def flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def eight_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def ark(lags, y):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([lags.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def diamonds(x, y):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def earnings(x, y):
    beta = pyro.sample("beta", flat(constraints.real, 4))
    sigma = pyro.sample("sigma", flat(constraints.positive))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def kidiq(x, y):
    beta = pyro.sample("beta", flat(constraints.real, 4))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def sblrc(x, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def garch(y, sigma1):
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


def gp_regr(x, y):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + sigma * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros_like(y), covariance), obs=y)


def gauss_mix(y):
    mu = pyro.sample("mu", flat(constraints.ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def german(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def _interaction(a, b):
    return np.column_stack([np.ones(len(a)), a, b, a * b])


def _lags(d):
    return np.column_stack([d["y"][d["K"] - k : -k] for k in range(1, d["K"] + 1)]), d["y"][d["K"] :]


# name: the model, its folder, and its arguments from that folder's data
POSTERIORDB = {
    "eight_schools": (eight_schools, "eight_schools-eight_schools_noncentered", lambda d: (d["y"], d["sigma"])),
    "ark": (ark, "arK-arK", _lags),
    "diamonds": (diamonds, "diamonds-diamonds", lambda d: (d["X"][:, 1:] - d["X"][:, 1:].mean(0), d["Y"])),
    "earnings": (
        earnings,
        "earnings-logearn_interaction",
        lambda d: (_interaction(d["height"], d["male"]), np.log(d["earn"])),
    ),
    "kidiq": (kidiq, "kidiq-kidscore_interaction", lambda d: (_interaction(d["mom_hs"], d["mom_iq"]), d["kid_score"])),
    "sblrc": (sblrc, "sblrc-blr", lambda d: (d["X"], d["y"])),
    "garch": (garch, "garch-garch11", lambda d: (d["y"], d["sigma1"])),
    "gp_regr": (gp_regr, "gp_pois_regr-gp_regr", lambda d: (d["x"], d["y"])),
    "gauss_mix": (gauss_mix, "low_dim_gauss_mix-low_dim_gauss_mix", lambda d: (d["y"],)),
}
MODELS = {name: entry[0] for name, entry in POSTERIORDB.items()} | {"german": german}


def _folder(data, name):
    return Path(data, "credit/german" if name == "german" else f"posteriordb/{POSTERIORDB[name][1]}")


def arrays(data, name):
    """The model's arguments, as float64 arrays."""
    if name == "german":
        table = np.loadtxt(_folder(data, name) / "german.data-numeric")
        x = (table[:, :24] - table[:, :24].mean(0)) / table[:, :24].std(0)
        return np.column_stack([x, np.ones(len(x))]), (table[:, 24] == 2).astype(float)
    path = next(_folder(data, name).glob("data.json*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        fields = {key: np.array(value) if isinstance(value, list) else value for key, value in json.load(file).items()}
    return tuple(np.asarray(each, dtype=float) for each in POSTERIORDB[name][2](fields))


def arguments(data, name):
    return [torch.tensor(each, dtype=torch.float32) for each in arrays(data, name)]


def reference(data, name):
    """The published mean and sd of each scalar, with indices counted from 0."""
    table = pd.DataFrame(json.loads((_folder(data, name) / "reference.json").read_text())["parameters"]).T
    table.index = table.index.str.replace(r"\[(\d+)\]", lambda found: f"[{int(found[1]) - 1}]", regex=True)
    return table[["mean", "sd"]].astype(float)


def errors(draws, truth):
    """The worst error of the means in reference sds, and the worst relative error of the sds."""
    names, values = columns(draws)
    found = pd.DataFrame({"mean": values.mean((1, 2)), "sd": values.std((1, 2))}, names).loc[truth.index]
    return ((found["mean"] - truth["mean"]) / truth.sd).abs().max(), (found.sd / truth.sd - 1).abs().max()
