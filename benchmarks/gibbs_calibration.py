"""Simulation-based calibration of Gibbs (Talts et al. 2018): the truth's rank must be uniform."""

import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from scipy.stats import chisquare

import pyrometer as pmr

RUNS = int(sys.argv[1]) if len(sys.argv) > 1 else 200
KEPT, BINS = 39, 8


def contaminated(y=None):
    share = pyro.sample("share", dist.Beta(2.0, 4.0))
    shift = pyro.sample("shift", dist.Normal(2.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.3))
    with pyro.plate("rows", 12):
        z = pyro.sample("z", dist.Bernoulli(share))
        pyro.sample("y", dist.Normal(shift * z, noise), obs=y)
    pyro.deterministic("count", z.sum())


ranks = {name: [] for name in ("share", "shift", "noise", "count")}
random = np.random.default_rng(0)
for seed in range(RUNS):
    torch.manual_seed(10_000 + seed)
    truth = {name: site.get("value") for name, site in poutine.trace(contaminated).get_trace().nodes.items()}
    fit = pmr.fit(pmr.Problem(contaminated, truth["y"]), pmr.Gibbs(draws=40, warmup=60), seed=seed)
    for name, found in ranks.items():
        draws, true = fit.posterior.pooled(name, KEPT), truth[name].item()
        found.append((draws < true).sum() + random.integers((draws == true).sum() + 1))
for name, found in ranks.items():
    counts = np.bincount(np.array(found) * BINS // (KEPT + 1), minlength=BINS)
    print(f"{name:6} {counts}  p = {chisquare(counts).pvalue:.2f}")
