"""The log joint density of a model's trace, with enumerated discrete sites summed out or weighted."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from math import prod
from typing import Any

import pyro.distributions as dist
import torch
from opt_einsum import get_symbol
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrometer.density.elimination import Elimination, PlatedVariable, Siblings, aligned
from pyrometer.density.gaussian import with_direct_gradient
from pyrometer.density.siblings import Site, families, stacked
from pyrometer.density.supports import inside, own_dtype, unwrapped
from pyrometer.errors import Unsupported

_IMPOSSIBLE = -1e3  # stands for log 0 under a relaxed weight, which is never exactly 0
_ON_FLOATS = (
    torch.distributions.ExponentialFamily,
    torch.distributions.TransformedDistribution,
    torch.distributions.MixtureSameFamily,
    *(dist.Binomial, dist.BetaBinomial, dist.NegativeBinomial, dist.GammaPoisson, dist.Geometric, dist.Multinomial),
    *(dist.DirichletMultinomial, dist.ZeroInflatedDistribution, dist.StudentT, dist.Cauchy, dist.Laplace),
    *(dist.MultivariateNormal, dist.Uniform),
)


def is_deterministic(site: Site) -> bool:
    """Whether `pyro.deterministic` made the site, or a reparameteriser, which leaves the same but for its mark."""
    silent = getattr(site["fn"], "_mask", None) is False and isinstance(unwrapped(site["fn"]), dist.Delta)
    return bool(site["infer"].get("_deterministic") or (silent and site["is_observed"]))


def is_reparameterised(site: Site) -> bool:
    """Whether a reparameteriser computed the site from others. It may carry a Jacobian, and is no observation."""
    base = unwrapped(site["fn"])
    return site["is_observed"] and isinstance(base, dist.Delta) and _origin(base.v) is _origin(site["value"])


def _origin(value: Any) -> Any:
    """The tensor of which `value` is a view, as a plate makes."""
    return value if getattr(value, "_base", None) is None else value._base


def is_data(site: Site) -> bool:
    return site["is_observed"] and not is_deterministic(site) and not is_reparameterised(site)


def sample_sites(trace: Any) -> Iterator[Site]:
    for site in trace.nodes.values():
        if site["type"] == "sample" and not site_is_subsample(site) and not is_deterministic(site):
            yield site


def log_prob(site: Site) -> Tensor:
    """The site's scaled and masked log density, element by element."""
    fn, value = site["fn"], site["value"]
    masked = site["mask"] is not None or isinstance(fn, dist.MaskedDistribution)
    if masked and site["is_observed"] and isinstance(value, Tensor) and not value.requires_grad:
        value = _filled(value, site["mask"] if site["mask"] is not None else fn._mask, fn.event_dim)
    with site["infer"]["arithmetic"].densities() if "arithmetic" in site["infer"] else nullcontext():
        density = fn.log_prob(as_numbers(fn, value), *site["args"], **site["kwargs"])
        density = with_direct_gradient(fn, value, density)
        if site["infer"].get("moving_support"):  # outside its support, a density's formula can still be finite
            density = torch.where(inside(fn, value), density, -torch.inf)
        return scale_and_mask(density, site["scale"], site["mask"])


def as_numbers(fn: Any, value: Any) -> Any:
    """Integer or boolean data as floats, which torch's own likelihoods need unless they index by it."""
    if not isinstance(value, Tensor) or value.is_floating_point():
        return value
    return value.to(own_dtype(fn)) if isinstance(unwrapped(fn), _ON_FLOATS) else value


def _filled(value: Tensor, mask: Tensor | bool, event_dim: int) -> Tensor:
    """Masked-out NaNs replaced by another observation, or 1: masking a NaN's density leaves its gradient NaN."""
    if not value.is_floating_point() or not value.numel():
        return value
    unused = ~torch.as_tensor(mask, device=value.device)[(..., *[None] * event_dim)]
    return torch.where(value.isnan() & unused, value.nanmedian().nan_to_num(1), value)


class Joint:
    """A trace's log density: `rest` is free of enumerated sites, and `factors` depend on them.

    `prior` is the latent sites' part of `rest`.
    """

    def __init__(self, trace: Any) -> None:
        self.symbols: dict[Any, str] = {}
        self.factors: list[Siblings] = []
        terms, priors = [], []
        sites = list(sample_sites(trace))
        self.discrete = {site["name"]: site for site in sites if "_enumerate_dim" in site["infer"]}
        for family in families(sites):
            table = log_prob(family[0] if len(family) == 1 else stacked(family))
            if not self._add_factors(family, table):
                table = table if len(family) == 1 else table.expand(len(family), *table.shape[1:])
                terms.append(table.double().sum())
                priors += [] if is_data(family[0]) else terms[-1:]
        self.rest, self.prior = (sum(each[1:], each[0]) if each else self._zero(terms) for each in (terms, priors))

    def _zero(self, terms: list[Tensor]) -> Tensor:
        beside = [*terms, *(factor.table for factor in self.factors)]
        return beside[0].new_zeros(()) if beside else torch.zeros((), dtype=torch.float64)

    def _symbol(self, key: Any) -> str:
        return self.symbols.get(key) or self.symbols.setdefault(key, get_symbol(len(self.symbols)))

    def _add_factors(self, family: list[Site], table: Tensor) -> bool:
        """Keep the family's log densities as factors, if they depend on enumerated sites."""
        dims = range(-table.ndim + (len(family) > 1), 0)
        ids = family[0]["infer"].get("_dim_to_id", {})
        variables = [dim for dim in dims if dim in ids and table.shape[dim] > 1]
        if not variables:
            return False
        frames, table = _frames(family[0]), table if len(family) > 1 else table[None]
        kept = variables + [frame.dim for frame in frames]
        others = [dim for dim in dims if dim not in kept]
        table = table.sum(others) if others else table
        table = table.expand(*table.shape[: 1 + len(variables)], *(frame.size for frame in frames)).double()
        scopes = ["".join([self._symbol(site["infer"]["_dim_to_id"][dim]) for dim in variables]) for site in family]
        self.factors.append(Siblings(table, scopes, self._plates(family[0])))
        return True

    def _eliminated(self) -> tuple[float, Elimination]:
        """The enumerated sites' scale, and their sum without it.

        A mini-batch's scale belongs outside the sum: log Σ p(z)ˢ is not s log Σ p(z).
        """
        given = [torch.as_tensor(each, dtype=torch.float64) for each in {s["scale"] for s in self.discrete.values()}]
        scales = {float(limit) for each in given for limit in each.aminmax()}
        if len(scales) > 1:
            raise Unsupported(
                "Discrete sites whose scales differ, from site to site or row to row, cannot be summed out"
            )
        scale = scales.pop()
        variables = [
            PlatedVariable(self._variable(site), _count(site), frozenset(self._plates(site)))
            for site in self.discrete.values()
        ]
        factors = self.factors if scale == 1 else [each._replace(table=each.table / scale) for each in self.factors]
        return scale, Elimination(factors, variables)

    def summed(self) -> Tensor:
        """log Σ exp over every value of the enumerated sites."""
        if not self.factors:
            return self.rest
        scale, elimination = self._eliminated()
        return self.rest + scale * elimination.total

    def drawn(self, uniforms: Tensor | None = None) -> dict[str, Tensor]:
        """The enumerated sites, drawn together from the tables that `summed` sums. Each is (*plates, *event).

        `uniforms` are the random numbers to use, of which each site takes its `noise_size`.
        Pyro's `infer_discrete` would make tables of its own, with no scales and no regard for supports.
        """
        drawn, values = {}, {}
        if self.factors:
            sizes = [noise_size(site, _count(site)) for site in self.discrete.values()]
            uniforms = torch.rand_like(self.rest.expand(sum(sizes))) if uniforms is None else uniforms[: sum(sizes)]
            gumbels = (-(-uniforms.log()).log()).split(sizes)
            drawn = self._eliminated()[1].drawn(
                dict(zip(map(self._variable, self.discrete.values()), gumbels, strict=True))
            )
        for name, site in self.discrete.items():
            options, found = _options(site), drawn.get(self._variable(site))
            if found is None:  # it has only one value
                index = options.new_zeros([frame.size for frame in _frames(site)], dtype=torch.long)
            else:
                index = aligned(found.table, found.plates, self._plates(site))
            is_range = type(site["fn"]) is dist.Categorical  # whose values are their own positions
            values[name] = index if is_range else options[index.flatten()].reshape(index.shape + options.shape[1:])
        return values

    def _plates(self, site: Site) -> str:
        return "".join(self._symbol(frame.name) for frame in _frames(site))

    def _variable(self, site: Site) -> str:
        return self._symbol(site["infer"]["_dim_to_id"][site["infer"]["_enumerate_dim"]])

    def weighted(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The mean log density when each enumerated site takes its values with weights (*batch, values)."""
        operands = {}
        for name, site in self.discrete.items():
            frames, variable = _frames(site), self._variable(site)
            weight = weights[name].reshape(*(frame.size for frame in frames), -1).double()
            operands[variable] = (weight, self._plates(site) + variable)
        total = self.rest
        for table, scopes, plates in self.factors:
            table = torch.where(table > -torch.inf, table, _IMPOSSIBLE)
            for position in range(len(scopes[0])):
                placed = []
                for scope in scopes:
                    (weight, own), symbols = operands[scope[position]], scope[position:] + plates
                    if not set(own) <= set(symbols):
                        raise ValueError("a site outside a plate depends on a discrete site inside it")
                    placed.append(aligned(weight, own, symbols))
                table = (table * torch.stack(torch.broadcast_tensors(*placed))).sum(1)
            total = total + table.sum()
        return total


def _frames(site: Site) -> list[Any]:
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized and frame.size > 1]
    return sorted(frames, key=lambda frame: frame.dim)


def noise_size(site: Site, count: int) -> int:
    """How many random numbers it takes to draw a discrete site that has `count` values."""
    return count * prod(frame.size for frame in _frames(site))


def _count(site: Site) -> int:
    return site["value"].numel() // site["fn"].event_shape.numel()


def _options(site: Site) -> Tensor:
    return site["value"].reshape(-1, *site["fn"].event_shape)
