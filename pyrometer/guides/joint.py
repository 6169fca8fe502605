"""The log joint density of a model's trace, with enumerated discrete sites summed out or weighted."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from opt_einsum import get_symbol
from pyro.distributions.util import scale_and_mask
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.contract import einsum as plated_einsum
from pyro.ops.einsum.adjoint import require_backward
from pyro.ops.rings import SampleRing
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrometer.errors import Unsupported
from pyrometer.guides.supports import inside, unwrapped

Site = dict[str, Any]
_IMPOSSIBLE = -1e3  # stands for log 0 under a relaxed weight, which is never exactly 0


def is_deterministic(site: Site) -> bool:
    """Whether `pyro.deterministic` made the site, or a reparameteriser, which leaves the same but for its mark."""
    silent = isinstance(unwrapped(site["fn"]), dist.Delta) and getattr(site["fn"], "_mask", None) is False
    return bool(site["infer"].get("_deterministic") or (silent and site["is_observed"]))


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
    density = fn.log_prob(value, *site["args"], **site["kwargs"])
    if site["infer"].get("moving_support"):  # outside its support, a density's formula can still be finite
        density = torch.where(inside(fn, value), density, -torch.inf)
    return scale_and_mask(density, site["scale"], site["mask"])


def _filled(value: Tensor, mask: Tensor | bool, event_dim: int) -> Tensor:
    """Masked-out NaNs replaced by another observation: masking a NaN's density leaves its gradient NaN."""
    if not value.is_floating_point() or not value.numel():
        return value
    unused = ~torch.as_tensor(mask, device=value.device)[(..., *[None] * event_dim)]
    return torch.where(value.isnan() & unused, value.nanmedian(), value)


class Factor(NamedTuple):
    """A log density with one symbol a dimension: first discrete sites', then plates'."""

    table: Tensor
    variables: str
    plates: str


class Joint:
    """A trace's log density: `rest` is free of enumerated sites, and `factors` depend on them.

    `prior` is the latent sites' part of `rest`.
    """

    def __init__(self, trace: Any) -> None:
        self.symbols: dict[Any, str] = {}
        self.discrete: dict[str, Site] = {}
        self.factors: list[Factor] = []
        terms, priors = [], []
        for site in sample_sites(trace):
            if "_enumerate_dim" in site["infer"]:
                self.discrete[site["name"]] = site
            factor = self._factor(site, log_prob(site))
            if factor.variables:
                self.factors.append(factor)
            else:
                terms.append(factor.table.double().sum())
                priors += [] if site["is_observed"] else terms[-1:]
        self.rest, self.prior = (sum(each[1:], each[0]) if each else self._zero(terms) for each in (terms, priors))

    def _zero(self, terms: list[Tensor]) -> Tensor:
        beside = [*terms, *(factor.table for factor in self.factors)]
        return beside[0].new_zeros(()) if beside else torch.zeros((), dtype=torch.float64)

    def _symbol(self, key: Any) -> str:
        return self.symbols.setdefault(key, get_symbol(len(self.symbols)))

    def _factor(self, site: Site, table: Tensor) -> Factor:
        ids = site["infer"].get("_dim_to_id", {})
        variables = [dim for dim in range(-table.ndim, 0) if dim in ids and table.shape[dim] > 1]
        if not variables:
            return Factor(table, "", "")
        frames = _frames(site)
        kept = variables + [frame.dim for frame in frames]
        others = [dim for dim in range(-table.ndim, 0) if dim not in kept]
        table = table.sum(others) if others else table
        return Factor(
            table.expand(*table.shape[: len(variables)], *(frame.size for frame in frames)).double(),
            "".join(self._symbol(ids[dim]) for dim in variables),
            "".join(self._symbol(frame.name) for frame in frames),
        )

    def _unscaled(self) -> tuple[float, dict[tuple[str, str], Tensor]]:
        """The enumerated sites' scale, and a table without it for each set of variables and plates.

        A mini-batch's scale belongs outside the sum: log Σ p(z)ˢ is not s log Σ p(z).
        """
        given = [torch.as_tensor(site["scale"], dtype=torch.float64) for site in self.discrete.values()]
        scales = {float(limit) for each in given for limit in each.aminmax()}
        if len(scales) > 1:
            raise Unsupported(
                "Discrete sites whose scales differ, from site to site or row to row, cannot be summed out"
            )
        scale, tables = scales.pop(), dict[tuple[str, str], Tensor]()
        for table, variables, plates in self.factors:
            tables[variables, plates] = tables.get((variables, plates), 0) + table / scale
        return scale, tables

    def summed(self) -> Tensor:
        """log Σ exp over every value of the enumerated sites, by variable elimination."""
        if not self.factors:
            return self.rest
        scale, tables = self._unscaled()
        plates = "".join(factor.plates for factor in self.factors)
        equation = ",".join(map("".join, tables)) + "->"
        [total] = plated_einsum(equation, *tables.values(), plates=plates, backend="pyro.ops.einsum.torch_log")
        return self.rest + scale * total

    def drawn(self) -> dict[str, Tensor]:
        """The enumerated sites, drawn together from the tables that `summed` sums. Each is (*plates, *event).

        Pyro's `infer_discrete` would make tables of its own, with no scales and no regard for supports.
        """
        tree: OrderedDict[frozenset[str], list[Any]] = OrderedDict()
        holders: dict[tuple[str, frozenset[str]], Any] = {}
        for (variables, plates), table in self._unscaled()[1].items():
            table._pyro_dims = variables + plates  # type: ignore[attr-defined]
            require_backward(table)
            tree.setdefault(frozenset(plates), []).append(table)
            holders |= {(variable, frozenset(plates)): table for variable in variables}
        for totals in contract_tensor_tree(tree, {variable for variable, _ in holders}, ring=SampleRing()).values():
            for total in totals:
                total._pyro_backward()
        values = {}
        for name, site in self.discrete.items():
            options, frames = site["value"].reshape(-1, *site["fn"].event_shape), _frames(site)
            variable, own = self._variable(site), [self._symbol(frame.name) for frame in frames]
            if (variable, frozenset(own)) in holders:
                sample = holders[variable, frozenset(own)]._pyro_backward_result
                index = sample[sample._pyro_sample_dims.index(variable)]
                index = index.permute([sample._pyro_dims.index(plate) - 1 for plate in own])
            else:  # it has only one value
                index = options.new_zeros([frame.size for frame in frames], dtype=torch.long)
            values[name] = options[index.flatten()].reshape(index.shape + options.shape[1:])
        return values

    def _variable(self, site: Site) -> str:
        return self._symbol(site["infer"]["_dim_to_id"][site["infer"]["_enumerate_dim"]])

    def weighted(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The mean log density when each enumerated site takes its values with weights (*batch, values)."""
        operands = {}
        for name, site in self.discrete.items():
            frames, variable = _frames(site), self._variable(site)
            weight = weights[name].reshape(*(frame.size for frame in frames), -1).double()
            operands[variable] = (weight, "".join(self._symbol(frame.name) for frame in frames) + variable)
        total = self.rest
        for table, variables, plates in self.factors:
            table, symbols = torch.where(table > -torch.inf, table, _IMPOSSIBLE), variables + plates
            for variable in variables:
                weight, own = operands[variable]
                if not set(own) <= set(symbols):
                    raise ValueError("a site outside a plate depends on a discrete site inside it")
                order = sorted(range(len(own)), key=lambda dim: symbols.index(own[dim]))
                shape = [n if symbol in own else 1 for symbol, n in zip(symbols, table.shape, strict=True)]
                table, symbols = (table * weight.permute(order).reshape(shape)).sum(0), symbols[1:]
            total = total + table.sum()
        return total


def _frames(site: Site) -> list[Any]:
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized and frame.size > 1]
    return sorted(frames, key=lambda frame: frame.dim)
