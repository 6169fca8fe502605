"""Asking the Pyro model: for its distributions at given values, and whether a faster restatement agrees with it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor

from pyrometer.errors import Unsupported
from pyrometer.inference.method import Context
from pyrometer.models.gaussian import Gaussians

Values = Mapping[str, Tensor]
_POINTS = 3  # one tells apart two smooth densities, but draws may miss a kink or a cell of a table


class _Given(Messenger):
    def __init__(self, values: Values, unknown: Tensor) -> None:
        self.values, self.unknown, self.laws = values, unknown, dict[str, Any]()

    def _pyro_sample(self, site: Any) -> None:
        if not site_is_subsample(site):
            self.laws[site["name"]] = site["fn"]
            if site["value"] is None:
                site["value"] = self.values.get(site["name"], self.unknown.expand(site["fn"].shape()))


def laws_at(values: Values, model: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Each site's distribution, given `values`. A latent left out is NaN, and so is all that depends on it."""
    like = next(each for each in args if isinstance(each, Tensor) and each.is_floating_point())
    with Context().isolated(), _Given(values, like.new_tensor(math.nan)) as given:
        model(*args)
    return given.laws


def departures(restated: Callable[[Values], Mapping[str, Any]], model: Callable[..., Any], *args: Any) -> list[str]:
    """The sites whose log density `restated` leaves out or gets wrong, at a few draws from the model's prior.

    `restated` takes all the sites' values, and gives a distribution or a log density for each site.
    """
    found: list[str] = []
    with Context().isolated(), torch.no_grad():
        for _ in range(_POINTS):
            trace = prune_subsample_sites(poutine.trace(model).get_trace(*args))
            trace.compute_log_prob()
            sites: dict[str, Any] = {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}
            try:
                claims = restated({name: site["value"] for name, site in sites.items()})
            except (LookupError, RuntimeError, ValueError):  # the model's sites or shapes are not those it knows
                return list(sites)
            found += [name for name, site in sites.items() if not _agrees(claims.get(name, torch.zeros(())), site)]
    return list(dict.fromkeys(found))


def _agrees(claim: Any, site: Any) -> bool:
    """To half the digits of the model's precision, which leaves room for sums taken in another order."""
    claimed = (claim if isinstance(claim, Tensor) else claim.log_prob(site["value"])).sum()
    tolerance = torch.finfo(site["log_prob"].dtype).eps ** 0.5
    return math.isclose(claimed, site["log_prob_sum"], rel_tol=tolerance, abs_tol=tolerance)


def refusal(what: str, sites: list[str], instead: str = "Work from fit.draws.") -> Unsupported:
    return Unsupported(f"{what} cannot honour the model's likelihood or prior on {', '.join(sites)}. {instead}")


def bare(law: Any) -> Any:
    """`law` without the wrappers that only shape it."""
    wrappers = ("Independent", "MaskedDistribution", "ExpandedDistribution")
    return bare(law.base_dist) if type(law).__name__ in wrappers else law


def gaussians(laws: Mapping[str, Any], site: str) -> Gaussians:
    """The Normal at `site`, as (draw, row). Intervals and scores are worked out for no other family."""
    law = bare(laws[site])
    if not isinstance(law, torch.distributions.Normal) or (law.loc + law.scale).isnan().any():
        raise refusal("Prediction, which is for a Normal of the usual latents,", [site])
    return Gaussians(law.loc.numpy(), law.scale.numpy())
