"""Faults of a user's own model that leave its density finite, so that no method notices them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrometer.diagnostics.findings import Diagnostics, Finding
from pyrometer.guides.joint import Site, sample_sites
from pyrometer.guides.plates import rows
from pyrometer.guides.supports import innermost, support_of, unwrapped
from pyrometer.inference.posterior import Sites
from pyrometer.inference.predictive import Fitted, in_either_dtype
from pyrometer.inference.problem import Problem

_MOST_AT_THE_EDGE = 0.02  # of a probability's draws; about as many again then lie beyond it, and are missed


def review_ranges(problem: Problem, draws: Sites, params: Sites) -> Diagnostics:
    """The first fault that shows when the model is run at three of the draws."""

    def sites_at(values: Mapping[str, Tensor], double: bool) -> list[Site]:
        with rows(), poutine.trace() as tracer, Fitted(values, params, False, double), torch.no_grad():
            problem()
        return list(sample_sites(tracer.trace))

    sites: list[Site] = []
    for index in (0, -1, next(iter(draws.values())).shape[1] // 2):
        values = {name: torch.tensor(each[0, index], device=problem.device) for name, each in draws.items()}
        with suppress(RuntimeError):  # such as a Cholesky factor that the fit found in float64, and float32 cannot
            sites += in_either_dtype(problem, sites_at, values)[0]
    faults = [fault for site in sites for fault in (*_out_of_range(site), *_at_the_edge(site, draws))]
    return Diagnostics(problems=tuple(Finding(fault, "out_of_range") for fault in faults[:1]))


def _out_of_range(site: Site) -> Iterator[str]:
    """Out of range, most densities are NaN, which keeps a method away. These stay finite, and mean nothing."""
    if site["mask"] is not None or isinstance(site["fn"], dist.MaskedDistribution):
        return
    for name, most in (("probs", 1.0001), ("rate", torch.inf)):
        held = vars(unwrapped(site["fn"])).get(name)
        if isinstance(held, Tensor) and ((held < -1e-4) | (held > most)).any():
            yield (
                f"Under the posterior, {site['name']!r} is given {name} of "
                f"{held.min() if held.min() < 0 else held.max():.3g}, which is out of range. Pass it through a "
                "sigmoid or exp, or give the latents priors that keep it in range."
            )


def _at_the_edge(site: Site, draws: Sites) -> Iterator[str]:
    if site["name"] in draws and innermost(support_of(site["fn"])) is dist.constraints.unit_interval:
        values = draws[site["name"]]
        resolution = np.finfo(np.float32 if (values == values.astype(np.float32)).all() else float).eps
        if ((values > 1 - 100 * resolution) & (values < 1)).mean() > _MOST_AT_THE_EDGE:
            yield (
                f"Part of the posterior of {site['name']!r} lies too near 1 for floating point to hold, and is "
                "missed. Sample its logit instead, or give it a prior with less mass at 1."
            )
