"""EMD-3197 from simulated tilts, and a 64³ volume. Needs PYROMETER_DATA. Arguments name parts."""

import os
import resource
import sys
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import pyrometer as pmr
from pyrometer.models.tomography import simulate
from pyrometer.models.tomography.cosines import to_waves
from pyrometer.models.tomography.linear import GaussianPosterior
from pyrometer.models.tomography.projector import back_project

DENSITY = Path(os.environ["PYROMETER_DATA"]) / "cryo_et/emdb/EMD-3197.map"


def correlation(one, other):
    return np.corrcoef(one.ravel(), other.ravel())[0, 1]


def region_sds(problem, fit):
    """The central 4³ region's sd under the fit, and exactly."""
    prior, rays, _, noise = problem.args
    region = tuple(slice(side // 2 - 2, side // 2 + 2) for side in prior.sd.shape)
    weights = torch.zeros_like(prior.sd)
    weights[region] = 1 / 64
    drawn = fit.posterior.pooled("volume")[(..., *region)].mean((1, 2, 3)).std()
    waves = to_waves(weights)
    exact = (waves * GaussianPosterior(prior.sd, rays, noise).solve(waves, 1e-6)).sum().sqrt()
    return f"region sd {drawn:.4f}, exactly {exact:.4f}"


def accuracy():
    for seed in range(3):
        problem = pmr.scenario("tomography", density=DENSITY, seed=seed)
        truth, plain = problem.data.truth, back_project(*problem.args[1:3]).numpy()
        best = max(correlation(gaussian_filter(plain, width), truth) for width in np.arange(0, 2, 0.1))
        mean = pmr.fit(problem, "map").draws["volume"]  # a Gaussian's mode is its mean
        print(f"seed {seed}: posterior mean {correlation(mean, truth):.3f}, best back-projection {best:.3f}")


def spread():
    for prior, method in (("smooth", "sgld"), ("smooth", "normal"), ("edges", "sgld")):
        problem = pmr.scenario("tomography", density=DENSITY, prior=prior)
        fit = pmr.fit(problem, method)
        sds = region_sds(problem, fit) if prior == "smooth" else ""
        print(f"{prior}: correlation {fit.evaluate(problem.data).correlation:.3f}, {sds}\n{fit}")


def comparison():
    print(pmr.compare(pmr.scenario("tomography", density=DENSITY)))


def large():
    series = simulate.tilt_series(simulate.vesicle(0, 64), simulate.wedge())
    began = perf_counter(), process_time()
    problem = pmr.scenario("tomography", series)
    fit = pmr.fit(problem)
    seconds, cpu = perf_counter() - began[0], process_time() - began[1]
    found = correlation(fit.scenario.volumes(fit.posterior)["mean"], series.truth)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"64³: {seconds:.0f} s ({cpu:.0f} of CPU), {peak:.2f} GB, correlation {found:.3f}")
    print(f"{region_sds(problem, fit)}\n{fit}")


for part in sys.argv[1:] or ["large", "accuracy", "spread", "comparison"]:
    {"large": large, "accuracy": accuracy, "spread": spread, "comparison": comparison}[part]()
