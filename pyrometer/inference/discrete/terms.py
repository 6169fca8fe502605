"""A Pyro model's log density, term by term, as a function of its discrete variables.

A variable is one element of a discrete site, and a term is one element of any site's log probability.
A state gives each variable's position in its support, as one flat vector of integers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Independent, biject_to, constraints
from torch.utils._pytree import tree_leaves

from pyrometer.density.arithmetic import Arithmetic
from pyrometer.density.influence import Influence
from pyrometer.density.joint import as_numbers, is_deterministic, is_reparameterised
from pyrometer.density.plates import rows
from pyrometer.density.space import Space
from pyrometer.density.substitute import comes_and_goes
from pyrometer.density.supports import bounds, inside, misstates_support, unwrapped
from pyrometer.density.tails import least_probability
from pyrometer.errors import Unsupported
from pyrometer.inference.problem import Problem

Values = Mapping[str, Tensor]
NONE: Values = {}
BATCH_VALUES = 4_000_000  # terms evaluated at once


@dataclass(frozen=True)
class Site:
    """A discrete site: the values that an element can take, and the site's variables in its own shape."""

    support: Tensor
    variables: np.ndarray


class Terms:
    """The terms of `problem`, for many states at once.

    sites: the latent sites of finite support, bar those in `skip`. `rest` holds a value of each other latent.
    sizes: how many values each variable can take.
    index: for each sample site, the positions of its terms, in the shape of its log probability.
    counts: those of `rest` that take any whole number from 0.
    bounded: those of `rest` whose bounds depend on a discrete or skipped site.
    padded: those of `rest` whose masked-out elements keep their prior, as in `Space`.
    parents: the discrete or skipped sites that its terms are computed from.
    maybe: those whose values had reached Python by then, and so may have steered it.
    """

    def __init__(self, problem: Problem, skip: frozenset[str] = frozenset()) -> None:
        self.problem = problem
        leaves = tree_leaves((problem.args, problem.kwargs))
        double = any(isinstance(leaf, Tensor) and leaf.dtype == torch.float64 for leaf in leaves)
        try:
            self._read_model(skip, double)
        except RuntimeError:  # float64 data beside float32 constants, which a matrix product refuses
            self._read_model(skip, False)
        self.padded = Space(problem.model, *problem.args, **problem.kwargs).padded if self.masked else set()
        sizes = [np.full(site.variables.size, len(site.support)) for site in self.sites.values()]
        self.sizes = np.concatenate(sizes) if sizes else np.zeros(0, int)

    def _read_model(self, skip: frozenset[str], double: bool) -> None:
        self.sites: dict[str, Site] = {}
        self.rest: dict[str, Tensor] = {}
        self.supports: dict[str, Any] = {}
        self.bounded: set[str] = set()
        self.counts: list[str] = []
        self.masked = False
        self.index: dict[str, np.ndarray] = {}
        self.parents: dict[str, frozenset[str]] = {}
        self.maybe: dict[str, frozenset[str]] = {}
        self.derived: list[str] = []
        self.count, self.width, self.batched = 0, 0, True
        with (
            torch.no_grad(),
            rows(),
            Arithmetic("mixed"),
            _Prototype(self, skip, double) as recorder,
            recorder.influence,
        ):
            self.problem()

    def values(self, state: Tensor) -> dict[str, Tensor]:
        """Each discrete site's value in `state`, which may have leading dimensions."""
        found = {}
        for name, site in self.sites.items():
            first, shape = site.variables.flat[0], site.variables.shape
            picked = site.support.index_select(0, state[..., first : first + site.variables.size].reshape(-1))
            found[name] = picked.reshape(state.shape[:-1] + shape + site.support.shape[1:])
        return found

    def random(self, count: int) -> np.ndarray:
        """States that range from nearly all first values, through even mixtures, to nearly all last."""
        skew = torch.logspace(-1.5, 1.5, count, dtype=torch.float64)[:, None]
        share = (torch.rand(count, len(self.sizes), dtype=torch.float64) ** skew).numpy()
        return np.minimum(share * self.sizes, self.sizes - 1).astype(int)

    def scattered(self, count: int) -> dict[str, Tensor]:
        """Values of the other latents, each within 2 of the origin on its unconstrained scale."""
        return {
            name: _scatter(value.expand(count, *value.shape), self.supports[name]) for name, value in self.rest.items()
        }

    def trace(self, state: Tensor, rest: Values) -> dict[str, Any]:
        """The sample sites of one run at one state."""
        given = poutine.condition(self.problem, {**rest, **self.values(state)})
        with rows(), Arithmetic("mixed"):
            nodes = poutine.trace(given).get_trace().nodes
        found = {name: n for name, n in nodes.items() if n["type"] == "sample" and not site_is_subsample(n)}
        if changed := found.keys() ^ {*self.index, *self.derived}:
            raise comes_and_goes(min(changed))
        return found

    def at(self, state: Tensor, rest: Values) -> Tensor:
        """Every term at one state, in float64."""
        sites = self.trace(state, rest)
        sites |= {name: sites[name] | {"mask": None} for name in self.padded}
        terms = torch.cat([_log_prob(sites[name]).reshape(-1).double() for name in self.index])
        return terms.nan_to_num(-math.inf, math.inf, -math.inf)

    def __call__(self, states: np.ndarray, rest: Values = NONE) -> np.ndarray:
        """Every term at each state, as (state, term). `rest` has a row for each state."""
        return self._map(lambda *row: {"": self.at(*row)}, states, rest)[""]

    def deterministic(self, states: np.ndarray, rest: Values = NONE) -> dict[str, np.ndarray]:
        """The model's `pyro.deterministic` sites at each state."""

        def read(state: Tensor, rest: Values) -> Values:
            sites = self.trace(state, rest)
            return {name: sites[name]["value"] for name in self.derived}

        return self._map(read, states, rest) if self.derived else {}

    @torch.no_grad()
    def _map(self, function: Any, states: np.ndarray, rest: Values) -> dict[str, np.ndarray]:
        batch = torch.as_tensor(states, dtype=torch.long)
        if self.batched:
            try:
                found = torch.vmap(function, chunk_size=max(1, BATCH_VALUES // self.count))(batch, dict(rest))
                return {name: values.numpy(force=True) for name, values in found.items()}
            except RuntimeError:  # the model reads a latent's value in Python
                self.batched = False
        runs = [function(row, {name: v[i] for name, v in rest.items()}) for i, row in enumerate(batch)]
        return {name: torch.stack([run[name] for run in runs]).numpy(force=True) for name in runs[0]}


class _Prototype(Messenger):
    """Fills in a `Terms` during one run of its model."""

    def __init__(self, terms: Terms, skip: frozenset[str], double: bool) -> None:
        super().__init__()
        self.terms, self.skip, self.double, self.influence = terms, skip, double, Influence()

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        if site["value"] is None and not site_is_subsample(site):
            family, escaped = site["fn"], self.influence.escaped
            try:
                value = family.sample()
            except NotImplementedError:  # an improper prior
                value = torch.zeros(family.shape())
            value = value.double() if self.double and value.is_floating_point() else value
            site["value"] = value if isinstance(unwrapped(family), Delta) else _scatter(value, family.support)
            self.influence.escaped = escaped

    def _pyro_post_sample(self, site: dict[str, Any]) -> None:
        terms, name = self.terms, site["name"]
        if site_is_subsample(site):
            return
        if is_deterministic(site) or (isinstance(unwrapped(site["fn"]), Delta) and not site["is_observed"]):
            terms.derived.append(name)
            return
        if is_reparameterised(site):
            terms.derived.append(name)
        if not site["is_observed"]:
            self._latent(site)
        log_prob = _log_prob(site)
        terms.index[name] = np.arange(terms.count, terms.count + log_prob.numel()).reshape(log_prob.shape)
        terms.count += log_prob.numel()
        terms.parents[name], terms.maybe[name] = self.influence.of(log_prob), self.influence.escaped

    def _latent(self, site: dict[str, Any]) -> None:
        terms, name, family = self.terms, site["name"], unwrapped(site["fn"])
        site["value"] = site["value"].clone()
        if name in self.skip or not family.has_enumerate_support:
            terms.rest[name], terms.supports[name] = site["value"], family.support
            terms.masked |= site["mask"] is not None
            if family.support is constraints.nonnegative_integer:
                terms.counts.append(name)
            self.influence.mark(site["value"], self.skip.union(terms.counts) & {name})
            limits = bounds(family)
            if misstates_support(family) or (
                limits and (self.influence.escaped or any(map(self.influence.of, limits)))
            ):
                terms.bounded.add(name)
            return
        if isinstance(count := getattr(family, "total_count", None), Tensor) and self.influence.of(count):
            raise Unsupported(
                f"The values that {name!r} can take depend on another latent. "
                "Write it as a Categorical over all the values that it can ever take."
            )
        support = _support(family).to(site["value"].dtype)
        shape = site["value"].shape[: site["value"].dim() - len(family.event_shape)]
        terms.sites[name] = Site(support, np.arange(terms.width, terms.width + shape.numel()).reshape(shape))
        terms.width += shape.numel()
        self.influence.mark(site["value"], frozenset([name]))


def _scatter(like: Tensor, support: Any) -> Tensor:
    if support.is_discrete:
        return like
    try:
        transform = biject_to(support)
    except NotImplementedError:  # such as a covariance matrix, which only a conditional of its own can draw
        return like
    return transform(like.new_empty(transform.inverse_shape(like.shape)).uniform_(-2, 2)).to(like.dtype)


def _support(family: Any) -> Tensor:
    if not family.event_shape and hasattr(family, "total_count"):  # counts may differ by element
        return torch.arange(int(family.total_count.max()) + 1)
    return family.enumerate_support(expand=False).reshape(-1, *family.event_shape)


def _log_prob(site: dict[str, Any]) -> Tensor:
    family, value, events = site["fn"], site["value"], 0
    while isinstance(family, Independent):
        family, events = family.base_dist, events + family.reinterpreted_batch_ndims
    with Arithmetic("all"):
        log_prob = family.log_prob(as_numbers(family, value))
    if isinstance(family, Bernoulli | Categorical):
        log_prob = _unclamped(family, value, log_prob)
    elif family is unwrapped(family) and (
        misstates_support(family) or (bounds(family) and not family.support.is_discrete)
    ):
        log_prob = torch.where(inside(family, value), log_prob, -math.inf)  # the formula may be finite outside
    scale, mask = site["scale"], site["mask"]
    spread = (..., *[None] * events)
    log_prob = log_prob * (scale[spread] if isinstance(scale, Tensor) else scale)
    return log_prob if mask is None else torch.where(torch.as_tensor(mask)[spread], log_prob, 0)


def _unclamped(family: Bernoulli | Categorical, value: Tensor, log_prob: Tensor) -> Tensor:
    """`probs` of 0 are raised to the least probability, which would make the impossible merely rare."""
    probs = family.probs
    if isinstance(family, Categorical):
        states = torch.arange(probs.shape[-1], device=probs.device)
        chance = (probs * (value[..., None] == states)).sum(-1)
    else:
        chance = torch.where(value > 0, probs, 1 - probs)
    # A distribution made outside the model may have torch's own floor in the logits that it keeps.
    floors = (least_probability(torch.float64), torch.finfo(probs.dtype).eps)
    clamped = (chance < floors[1]) & (
        ((log_prob - math.log(floors[0])).abs() < 1e-3) | ((log_prob - math.log(floors[1])).abs() < 1e-3)
    )
    return torch.where(clamped, chance.log(), log_prob)
