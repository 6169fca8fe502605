"""Running a model forward under a posterior's draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyrometer.errors import InputError
from pyrometer.guides.amortized import Amortized
from pyrometer.guides.joint import Site, is_deterministic, log_prob, sample_sites
from pyrometer.guides.plates import rows
from pyrometer.guides.supports import own_dtype
from pyrometer.inference.approximation import Approximation, Encoded, as_chain
from pyrometer.inference.engine import Batched, Layout
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.target import in_blocks, space_of


class Fitted(Messenger):
    """Gives the model a draw of its latents and its learned parameters.

    A latent whose shape has changed belongs to new rows, and is drawn from its prior. With `predicting`, so is
    every observed site.
    """

    def __init__(self, values: Mapping[str, Tensor], params: Sites, predicting: bool, double: bool) -> None:
        super().__init__()
        self.values, self.params, self.predicting, self.double = values, params, predicting, double
        self.device = next(iter(values.values())).device
        self.lent: dict[nn.Parameter, Tensor] = {}

    def __exit__(self, *error: Any) -> None:
        for parameter, data in self.lent.items():
            parameter.data = data
        super().__exit__(*error)

    def _pyro_param(self, site: Site) -> None:
        if site["name"] in self.params:
            site["value"] = torch.as_tensor(self.params[site["name"]], device=self.device)
            module_own = site["args"][-1]
            if isinstance(module_own, nn.Parameter) and site["kwargs"].get("constraint") in (
                None,
                dist.constraints.real,
            ):
                self.lent.setdefault(module_own, module_own.data)  # a module reads its own, whatever is returned
                module_own.data, site["value"] = site["value"].to(module_own), module_own

    def _pyro_sample(self, site: Site) -> None:
        fn, value = site["fn"], self.values.get(site["name"])
        if site_is_subsample(site) or is_deterministic(site) or isinstance(fn, dist.Unit):
            return
        if site["is_observed"] and self.predicting:
            shape = site["value"].shape[: site["value"].ndim - fn.event_dim]
            site.update(fn=fn.expand(torch.broadcast_shapes(fn.batch_shape, shape)), value=None, is_observed=False)
        elif not site["is_observed"] and value is not None and value.shape == fn.shape():
            site["value"] = value if self.double or not value.is_floating_point() else value.to(own_dtype(fn))


def _over_draws(problem: Problem, draws: Sites, one: Callable[..., dict[str, Tensor]], context: Context) -> Sites:
    """`one(values, double)` for each draw, where `double` says whether to leave the values in float64."""
    chains, count = next(iter(draws.values())).shape[:2]
    values = {
        name: torch.as_tensor(np.array(each), device=problem.device).flatten(0, 1) for name, each in draws.items()
    }
    layout = Layout.of(values, leading=1)
    flat = layout.pack(values, leading=1)
    with context.for_checks().isolated(), torch.no_grad():
        first, double = in_either_dtype(problem, one, layout.unpack(flat[0]))
        size = sum(each.numel() for each in first.values())
        results = in_blocks(
            Batched(lambda row: one(layout.unpack(row), double), context.for_checks().engine), flat, size
        )
    return {name: each.reshape(chains, count, *each.shape[1:]).numpy(force=True) for name, each in results.items()}


def in_either_dtype(problem: Problem, one: Callable[..., Any], values: Mapping[str, Tensor]) -> tuple[Any, bool]:
    """`one(values, double)` and `double`, which follows the arguments unless the model's own tensors refuse that."""
    try:
        return one(values, problem.is_double), problem.is_double
    except RuntimeError:
        return one(values, not problem.is_double), not problem.is_double


def predictive(problem: Problem, posterior: Posterior, params: Sites, context: Context) -> Sites:
    """Draws of every site of `problem`, whose observed values are never read except for their shapes.

    An amortized guide does read them, to infer the new rows' own latents.
    """
    problem, draws = problem.to(context.device), posterior.draws()
    if isinstance(posterior, Approximation) and isinstance(posterior.guide, Amortized):
        posterior = posterior.storable()
    if isinstance(posterior, Encoded):
        draws = {**draws, **_encoded(problem, posterior, context)}

    def one(values: dict[str, Tensor], double: bool) -> dict[str, Tensor]:
        with rows(), poutine.trace() as tracer, Fitted(values, params, True, double):
            problem()
        sites = [
            site for site in tracer.trace.nodes.values() if site["type"] == "sample" and not site_is_subsample(site)
        ]
        _require_same_shapes(sites, values)
        return {site["name"]: site["value"] for site in sites if not isinstance(site["fn"], dist.Unit)}

    return _over_draws(problem, draws, one, context)


def _encoded(problem: Problem, posterior: Encoded, context: Context) -> Sites:
    """Draws of the new rows' own latents; none if these rows come without their observations."""
    with context.isolated():
        space = space_of(problem, context)
        if not space.found.observed.keys() >= set(posterior.observed):
            return {}
        guide = Amortized.restored(space, posterior.encoder)
        count = next(iter(posterior.values.values())).shape[1]
        with torch.no_grad():
            numbers = torch.zeros(count, 1, device=space.device)
            drawn = in_blocks(Batched(lambda _: guide.propose({})[0].values), numbers, space.size)
    return as_chain({name: each for name, each in drawn.items() if name not in guide.shared})


def _require_same_shapes(sites: list[Site], values: Mapping[str, Tensor]) -> None:
    """A latent may change its shape only with the rows: in a plate that also holds data."""
    row_plates = {frame.name for site in sites if site["name"] not in values for frame in site["cond_indep_stack"]}
    for site in sites:
        fitted, plates = values.get(site["name"]), {frame.name for frame in site["cond_indep_stack"]}
        changed = fitted is not None and not site["is_observed"] and fitted.shape != site["value"].shape
        if fitted is not None and changed and not plates & row_plates:
            raise InputError(
                f"With these arguments {site['name']!r} has shape {tuple(site['value'].shape)}, but it was fitted "
                f"with {tuple(fitted.shape)}. Pass the same columns and groups as in training."
            )


def log_likelihood(problem: Problem, draws: Sites, params: Sites, context: Context) -> Sites:
    """Each observed site's log density, observation by observation, as (chain, draw, ...)."""
    problem = problem.to(context.device)

    def one(values: dict[str, Tensor], double: bool) -> dict[str, Tensor]:
        with rows(), poutine.trace() as tracer, Fitted(values, params, False, double):
            problem()
        observed = [site for site in sample_sites(tracer.trace) if site["is_observed"]]
        data = [site for site in observed if not isinstance(site["fn"], dist.Unit)] or observed
        return {site["name"]: _pointwise(site) for site in data}

    return _over_draws(problem, draws, one, context)


def _pointwise(site: Site) -> Tensor:
    if isinstance(site["fn"], torch.distributions.Independent) and not site["fn"].batch_shape:
        site = site | {"fn": site["fn"].base_dist}
    return log_prob(site)
