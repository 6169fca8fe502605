"""Predictions and pointwise log likelihoods of a Pyro model, under a posterior's draws."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from pyrometer.density.joint import Site, is_data, log_prob
from pyrometer.density.supports import unwrapped
from pyrometer.errors import InputError
from pyrometer.guides.amortized import Amortized
from pyrometer.inference.engine import Batched
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.svi.approximation import AmortizedDraws, Approximation, as_chain
from pyrometer.inference.target.density import in_blocks, space_of
from pyrometer.inference.workflow.forward import Forward, first_draw, over_draws, shape_of
from pyrometer.inference.workflow.identity import Settled, fresh_latents, is_named
from pyrometer.inference.workflow.probing import Probe, draw, stem
from pyrometer.inference.workflow.roster import Roster

_DRAWS = 4000  # of a model with no latents


@dataclass(frozen=True)
class _Plan:
    """fitted: the latents that take the posterior's draws. inputs: the observed sites that keep their values.

    ahead: the steps of an observed series. Later steps see their data, and they are predicted one step ahead.
    """

    forward: Forward
    fitted: Collection[str]
    inputs: Collection[str]
    ahead: Collection[str]

    def __call__(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        predicted = {}

        def choice(site: Site) -> Tensor | None:
            name = site["name"]
            if name in self.ahead:
                predicted[name] = draw(site["fn"], shape_of(site), name)
            if name in self.inputs:
                return None
            return _continued(site, values[name]) if name in self.fitted else draw(site["fn"], shape_of(site), name)

        sites = self.forward(choice)
        kept = {name: site["value"] for name, site in sites.items() if not isinstance(site["fn"], dist.Unit)}
        return {name: torch.as_tensor(value) for name, value in kept.items()} | predicted


def predictive(
    problem: Problem, posterior: Posterior, params: Sites, roster: Roster | None, settled: Settled, context: Context
) -> Sites:
    """Draws of every site of `problem`. Targets are not read, except by an amortized guide's encoder."""
    problem, draws = problem.to(context.device), posterior.draws()
    if isinstance(posterior, Approximation) and isinstance(posterior.guide, Amortized):
        posterior = posterior.storable()
    inferred = _encoded(problem, posterior, context) if isinstance(posterior, AmortizedDraws) else {}
    with context.for_checks().isolated(), torch.no_grad():
        values = roster.values if roster else first_draw(draws, context.device)
        probe = Probe(problem, params, context, {name: each.to(context.device) for name, each in values.items()})
        settled.require_known(probe)
        if roster:  # the site that an input fed may be under `if y is not None`
            probe.inputs |= {name for name in roster.inputs if name in probe.given and name == stem(name)}
        inferred = {name: each for name, each in inferred.items() if not is_named(name, settled.fresh)}
        fresh = fresh_latents(probe, roster, settled, inferred, lambda: _counts_targets(probe, context))
        inputs = {name for name in probe.inputs if not is_named(name, settled.fresh)}
        _require_uninformative(probe, inputs, fresh, roster, settled)
        kept = {name for name in probe.given if is_named(name, settled.keep)}
        series = {stem(name) for name in probe.sites if name != stem(name) and _follows_itself(probe, name, inputs)}
        draws = {name: each for name, each in {**draws, **inferred}.items() if name in probe.sites} or draws
        fitted = set(probe.latents) & draws.keys() - fresh
        plan = _Plan(probe.forward, fitted, inputs | kept, {name for name in inputs - kept if stem(name) in series})
        return over_draws(plan, draws, _DRAWS, int(probe.size), context)


def _follows_itself(probe: Probe, name: str, inputs: set[str]) -> bool:
    return bool(inputs) and any(stem(each) == stem(name) for each in probe.parents[name] & inputs)


def _counts_targets(probe: Probe, context: Context) -> bool:
    """Whether the model needs its targets to run, as when it takes the number of rows from them."""
    problem = probe.forward.problem
    targets = [probe.sites[name]["given"] for name in set(probe.given) - probe.inputs]

    def blanked(value: Any) -> Any:
        is_target = isinstance(value, Tensor) and any(each is value or each._base is value for each in targets)
        return None if is_target else value

    args, kwargs = map(blanked, problem.args), {name: blanked(each) for name, each in problem.kwargs.items()}
    with suppress(Exception):
        blind = Probe(Problem(problem.model, *args, **kwargs), probe.forward.params, context, probe.values)
        return len(blind.given) == len(probe.given)
    return True


def _require_uninformative(
    probe: Probe, inputs: set[str], fresh: set[str], roster: Roster | None, settled: Settled
) -> None:
    """Running forward cannot learn a new row's latent from what is observed of that row."""
    if not fresh or not probe.given:
        return
    left_out = [name for name in probe.sites if roster and name in roster.observed and name not in probe.given]
    wanted = fresh & set[str]().union(*(probe.parents[name] for name in left_out))
    for name in probe.given:
        informed = probe.parents[name] & (fresh if name in inputs else wanted)
        if informed and not is_named(name, (*settled.fresh, *settled.keep)):
            raise InputError(
                f"The values given for {name!r} say something of the new rows' {min(informed)!r}, and predict cannot "
                f"infer that. To use them, fit the old and new rows together with the unknown targets under obs_mask. "
                f"To draw {name!r} from the model instead, use {settled.call(fresh=[name])}."
            )


def _continued(site: Site, old: Tensor) -> Tensor:
    """The fitted elements that the site still has, and then new ones drawn from the model given those."""
    fn, name, shape = unwrapped(site["fn"]), site["name"], site["fn"].shape()
    if old.shape == shape:
        return old
    both = tuple(slice(min(sizes)) for sizes in zip(old.shape, shape, strict=True))
    old, apart = old[both], len(shape) - len(fn.event_shape)
    if old.shape == shape:
        return old
    new = draw(site["fn"], shape, name).to(old.dtype)
    if old.shape[apart:] != shape[apart:]:
        new = _given_start(fn, name, new, old, both)
    return torch.where(_padded(torch.ones(old.shape, device=old.device), shape) > 0, _padded(old, shape), new)


def _padded(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    sides = [side for have, want in zip(value.shape[::-1], shape[::-1], strict=True) for side in (0, want - have)]
    return torch.nn.functional.pad(value, sides)


def _given_start(fn: Any, name: str, new: Tensor, old: Tensor, both: tuple[slice, ...]) -> Tensor:
    """A draw of a joint distribution, moved to be one given its first elements (Matheron's rule)."""
    if not isinstance(fn, MultivariateNormal):
        raise InputError(
            f"With these arguments {name!r} has shape {tuple(new.shape)}, and a {type(fn).__name__} cannot be "
            f"continued from its fitted elements. Fit it at the full length, with the future masked; or draw all of "
            f'it anew by fit.predictive(fresh=["{name}"])(...).'
        )
    gap = _padded(old - new[both], (*new.shape[:-1], old.shape[-1]))
    factor = fn.scale_tril[..., : old.shape[-1]].to(gap.dtype)
    white = torch.linalg.solve_triangular(factor[..., : old.shape[-1], :], gap[..., None], upper=False)
    return new + (factor @ white)[..., 0]


def _encoded(problem: Problem, posterior: AmortizedDraws, context: Context) -> Sites:
    """Draws of the new rows' own latents; none if these rows come without their observations."""
    with context.isolated():
        space = space_of(problem, context)
        if not space.prototype.observed.keys() >= set(posterior.observed):
            return {}
        guide = Amortized.restored(space, posterior.encoder)
        count = next(iter(posterior.values.values())).shape[1]
        with torch.no_grad():
            numbers = torch.zeros(count, 1, device=space.device)
            drawn = in_blocks(Batched(lambda _: guide.propose({})[0].values), numbers, space.size)
    return as_chain({name: each for name, each in drawn.items() if name not in guide.shared})


def pointwise(problem: Problem, values: Mapping[str, Tensor], params: Sites, context: Context) -> tuple[Forward, Sites]:
    """How the problem runs, and its log likelihood at one draw."""
    forward, sites = Forward.that_runs(problem.to(context.device), params, context, values, _Latents(values))
    return forward, {name: each.numpy(force=True) for name, each in _log_likelihoods(sites).items()}


def log_likelihood(forward: Forward, draws: Sites, size: int, context: Context) -> Sites:
    """Each observed site's log density, observation by observation, as (chain, draw, ...)."""
    return over_draws(lambda values: _log_likelihoods(forward(_Latents(values))), draws, 1, size, context)


@dataclass(frozen=True)
class _Latents:
    values: Mapping[str, Tensor]

    def __call__(self, site: Site) -> Tensor | None:
        value = None if site["is_observed"] else self.values.get(site["name"])
        return value if value is not None and value.shape == site["fn"].shape() else None


def _log_likelihoods(sites: Mapping[str, Site]) -> dict[str, Tensor]:
    observed = [site for site in sites.values() if is_data(site)]
    data = [site for site in observed if not isinstance(site["fn"], dist.Unit)] or observed
    return {site["name"]: _by_observation(site) for site in data}


def _by_observation(site: Site) -> Tensor:
    if isinstance(site["fn"], torch.distributions.Independent) and not site["fn"].batch_shape:
        site = site | {"fn": site["fn"].base_dist}
    return log_prob(site)
