"""Sites that differ only in their numbers, as a loop makes them, stacked into one.

Their densities then take a few operations on long tensors, where they took a few for each site.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrometer.density.supports import tensors_of
from pyrometer.density.tails import Tails
from pyrometer.density.twins import Twins

Site = dict[str, Any]
FEWEST_SIBLINGS = 8
_LARGEST = 1024  # elements of one tensor; beside more, an operation's own cost is negligible
# Each holds its tensors in its batch shape, followed by their own dimensions. A subclass may do anything.
_FAMILIES = {
    family
    for package in (dist, torch.distributions)
    for name in (
        *("Normal", "LogNormal", "HalfNormal", "StudentT", "Cauchy", "HalfCauchy", "Laplace", "Logistic", "Unit"),
        *("Gamma", "Chi2", "Exponential", "Beta", "Dirichlet", "MultivariateNormal", "Independent"),
        *("Bernoulli", "Binomial", "Categorical", "Poisson", "NegativeBinomial", "MaskedDistribution"),
    )
    if (family := getattr(package, name, None))
}
_UNBROADCAST = {"_unbroadcasted_scale_tril": 2}  # but for this, which has so many dimensions of its own
_SETTINGS = (bool, int, float, torch.Size, type(None))


class _Unlike(Exception):
    pass


def families(sites: Iterable[Site]) -> list[list[Site]]:
    """The sites in groups that can be stacked. Those that cannot, or have few siblings, are alone."""
    sites = list(sites)
    if len(sites) < FEWEST_SIBLINGS:
        return [[site] for site in sites]
    groups: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        try:
            groups[_kind(site)].append(site)
        except _Unlike:
            groups[site["name"]].append(site)
    found: list[list[Site]] = []
    for group in (each for alike in groups.values() for each in _equal_and_rest(alike)):
        found += [group] if len(group) >= FEWEST_SIBLINGS else [[site] for site in group]
    return found


def _equal_and_rest(group: list[Site]) -> list[list[Site]]:
    """The enumerated sites that are equal, as a Markov chain's are but for its first steps; and then the others."""
    if len(group) < FEWEST_SIBLINGS or "_enumerate_dim" not in group[0]["infer"]:
        return [group]
    twins, equal = group[0]["infer"]["arithmetic"].twins, defaultdict(list)
    for site in group:
        equal[tuple(id(twins.first(each)) for each in tensors_of(site["fn"]))].append(site)
    rest = [site for each in equal.values() if len(each) < FEWEST_SIBLINGS for site in each]
    return [*(each for each in equal.values() if len(each) >= FEWEST_SIBLINGS), rest]


def _lists_its_support(site: Site) -> bool:
    """Whether Pyro has marked an enumerated categorical's value, so as to transpose where it would gather."""
    return vars(site["value"]).get("_pyro_categorical_support") == id(site["fn"])


def _kind(site: Site) -> tuple[Any, ...]:
    infer = site["infer"]
    if site["args"] or site["kwargs"] or "arithmetic" not in infer or isinstance(site["scale"], Tensor):
        raise _Unlike
    if not isinstance(site["value"], Tensor):
        raise _Unlike
    tails = infer["arithmetic"].tails
    plates = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    role = site["is_observed"], site["value"].requires_grad, _lists_its_support(site), infer.get("moving_support")
    forms = _form(site["fn"], tails), _form(site["value"], tails), _form(site["mask"], tails)
    return (
        role,
        site["scale"],
        forms,
        frozenset(infer.get("_dim_to_id", ())),
        *[(frame.name, frame.dim, frame.size) for frame in plates],
    )


def _form(held: Any, tails: Tails, batch: tuple[int, ...] = ()) -> Hashable:
    """All that siblings must share. A tensor's shape must start with `batch`."""
    kind = type(held)
    if kind in _SETTINGS:
        return held
    if kind in _FAMILIES:
        batch, parts = held._batch_shape, [pair for pair in vars(held).items() if pair[0] != "transforms"]
        return kind, *[(name, _form(each, tails, () if name in _UNBROADCAST else batch)) for name, each in parts]
    if (
        not isinstance(held, Tensor)
        or (shape := held.shape).numel() > _LARGEST
        or (batch and shape[: len(batch)] != batch)
    ):
        raise _Unlike
    return shape, held.dtype, held.is_cpu, (split := tails.of(held)) and split.weak


def stacked(sites: Sequence[Site]) -> Site:
    """One site for a family, with a new first dimension. That has size 1 if the sites are all equal."""
    first = sites[0]
    fn, value, mask = first["fn"], first["value"], first["mask"]
    rank = max(len(fn.batch_shape), value.ndim - fn.event_dim, getattr(mask, "ndim", 0))
    stacker = _Stacker(first["infer"]["arithmetic"].twins)

    def merged(sites: Sequence[Site]) -> Site:
        parts: Site = {"fn": stacker.distribution([site["fn"] for site in sites], rank - len(fn.batch_shape))}
        if _lists_its_support(first):
            parts["value"] = value.view_as(value)
            parts["value"]._pyro_categorical_support = id(parts["fn"])
        else:
            parts["value"] = stacker.tensor([site["value"] for site in sites], rank + fn.event_dim - value.ndim)
        if isinstance(mask, Tensor):
            parts["mask"] = stacker.tensor([site["mask"] for site in sites], rank - mask.ndim)
        return first | parts

    with first["infer"]["arithmetic"].densities():
        site = merged(sites)
        return site if stacker.done else merged(sites[:1])


class _Stacker:
    """`spare` is how many dimensions of size 1 come between the new one and the old."""

    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self.done: dict[tuple[int, ...], Tensor] = {}

    def tensor(self, parts: list[Tensor], spare: int) -> Tensor:
        parts = list(map(self.twins.first, parts))
        key, shape = tuple(map(id, parts)), (len(parts), *[1] * spare, *parts[0].shape)
        if len(set(key)) == 1:
            return parts[0].expand(shape)
        if key not in self.done:
            self.done[key] = torch.stack(parts)
        return self.done[key].reshape(shape)

    def distribution(self, fns: list[Distribution], spare: int) -> Distribution:
        merged, batch = copy(fns[0]), fns[0].batch_shape
        for name, held in vars(fns[0]).items():
            if isinstance(held, Distribution):
                vars(merged)[name] = self.distribution([vars(fn)[name] for fn in fns], spare)
            elif isinstance(held, Tensor):
                missing = len(batch) + _UNBROADCAST[name] - held.ndim if name in _UNBROADCAST else 0
                vars(merged)[name] = self.tensor([vars(fn)[name] for fn in fns], spare + missing)
        merged._batch_shape = torch.Size([len(fns), *[1] * spare, *batch])
        return merged
