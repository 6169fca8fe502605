"""What every system is measured on, and whether it got that right."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks import reference_models as published
from benchmarks.race import cases
from pyrometer.density.space import Space
from pyrometer.diagnostics.convergence import columns, mixing

Draws = Mapping[str, np.ndarray]
_SLACK = 0.02  # sds, for data in float32 and for another ODE solver
_FALSE_ALARMS = 1e-4  # a run's chance of being called wrong by Monte Carlo error alone


def _levels(draws: Draws) -> Draws:
    steps = [values for site, values in draws.items() if site.startswith("level_")]
    return {"drift": draws["drift"], "noise": draws["noise"], "level": np.stack(steps, -1) if steps else draws["level"]}


def _density(draws: Draws) -> Draws:
    breaks, ones = draws["breaks"], np.ones_like(draws["breaks"][..., :1])
    weights = np.concatenate([breaks, ones], -1) * np.concatenate([ones, (1 - breaks).cumprod(-1)], -1)
    at = [weights * norm.pdf(y, draws["means"], draws["noise"][..., None]) for y in np.linspace(-5, 6, 12)]
    return {"noise": draws["noise"], "density": np.stack(at, -2).sum(-1)}


def _curve(draws: Draws) -> Draws:
    hidden = np.tanh(np.linspace(-3, 3, 13)[:, None] * draws["w1"] + draws["b1"][..., None, :])
    return {"noise": draws["noise"], "curve": (hidden * draws["w2"][..., None, :]).sum(-1) + draws["b2"][..., None]}


# A mixture's components and a network's units can swap places, so those are measured on what they predict.
_DERIVED = {"state_space_loop": _levels, "dp_mixture": _density, "network": _curve}


@cache
def parameters(name: str) -> list[str]:
    """The continuous latents, and whatever else the published posterior lists, as Stan spells them."""
    problem, truth = cases.problem(name), published_moments(name)
    sites = [site.replace(".", "_") for site in Space(problem.model, *problem.args, **problem.kwargs).latents]
    return sorted({*sites, *([] if truth is None else truth.index.str.replace(r"\[.*", "", regex=True))})


def published_moments(name: str) -> pd.DataFrame | None:
    known = name in published.POSTERIORDB | published.MODELS
    if not known or not (published.folder(cases.data_folder(), name) / "reference.json").exists():
        return None
    table = published.reference(cases.data_folder(), name)
    return table.assign(mean_error=table.sd / 100, sd_error=table.sd / 100)  # 10,000 nearly independent draws


def moments(name: str, draws: Draws) -> pd.DataFrame:
    """Each scalar's ESS, R-hat, mean and sd, and the standard errors of the last two.

    With no published posterior the moments are of asinh x, since a horseshoe's scales have none of their own.
    """
    draws = {site.replace(".", "_"): values for site, values in draws.items()}
    chosen = _DERIVED[name](draws) if name in _DERIVED else {site: draws[site] for site in parameters(name)}
    chosen = {site: each.reshape(*each.shape[:2], *each[0, 0].squeeze().shape) for site, each in chosen.items()}
    table, values = mixing(chosen).fillna({"ess_bulk": 0, "ess_tail": 0, "r_hat": np.inf}), columns(chosen)[1]
    values = np.arcsinh(values) if published_moments(name) is None else values
    mean, sd, ess = values.mean((1, 2)), values.std((1, 2)), np.fmin(table.ess_bulk, table.ess_tail)
    squares = np.square(values - mean[:, None, None]).std((1, 2))
    return table.assign(ess=ess, mean=mean, sd=sd, mean_error=sd / ess**0.5, sd_error=squares / (2 * sd * ess**0.5))


def pooled(runs: list[pd.DataFrame]) -> pd.DataFrame:
    """The moments of several runs together, each weighted by its ESS."""
    total = sum(run.ess for run in runs)
    table = {key: sum(run[key] * run.ess for run in runs) / total for key in ("mean", "sd")}
    errors = {key: sum((run[key] * run.ess) ** 2 for run in runs) ** 0.5 / total for key in ("mean_error", "sd_error")}
    return pd.DataFrame(table | errors)


def discrepancy(found: pd.DataFrame, truth: pd.DataFrame) -> float:
    """The worst error of a mean or an sd, as a share of what Monte Carlo error allows. Over 1 is wrong."""
    found, z = found.loc[truth.index], norm.isf(_FALSE_ALARMS / (4 * len(truth)))
    allowed = {k: _SLACK * truth.sd + z * np.hypot(found[f"{k}_error"], truth[f"{k}_error"]) for k in ("mean", "sd")}
    return float(max(((found[k] - truth[k]).abs() / allowed[k]).fillna(np.inf).max() for k in allowed))
