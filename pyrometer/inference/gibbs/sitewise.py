"""Gibbs on the model itself, for when it has continuous sites or tables too large to write out.

Discrete variables that share no term are conditionally independent, so they are drawn together: a plate of
any length takes one run of the model for each value in its support.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch.distributions import Distribution

from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference.discrete.structure import colours
from pyrometer.inference.discrete.terms import Terms, Values
from pyrometer.inference.engine import Batched, Packed
from pyrometer.inference.mcmc.sampler import Chains, Record
from pyrometer.inference.posterior import Sites

Conditional = Callable[[Values], Distribution]
LONGEST_STEP = 200.0  # of a count
_ESCAPING = 300  # sweeps
IMPOSSIBLE = -1e9  # stands for log 0, so that a chain in an impossible state moves toward fewer violations


@dataclass(frozen=True)
class _Move:
    """Groups of variables that share no term. Each group takes one of `options` as a whole."""

    groups: np.ndarray  # (group, member)
    options: np.ndarray  # (option, member)
    terms: scipy.sparse.csr_array  # (group, term)


class SitewiseChains(Chains):
    """Each sweep draws the discrete groups, then unbounded counts, then the user's conditionals."""

    def __init__(
        self,
        terms: Terms,
        links: scipy.sparse.csr_array,
        groups: Sequence[np.ndarray],
        conditionals: Mapping[str, Conditional],
        chains: int,
        engine: str,
    ) -> None:
        self.terms, self.conditionals = terms, conditionals
        self.counts = [name for name in terms.counts if name not in conditionals]
        self.moves = [move for members in groups for move in _moves(members, links, terms.sizes)]
        self.states = (torch.rand(chains, terms.width).numpy() * terms.sizes).astype(int)
        self.rest = terms.scattered(chains)
        self.density = Batched(terms.at, engine)
        self.opened = np.zeros(terms.width, bool)  # has met a moment when all its values were possible

    def given(self) -> Values:
        """Each chain's value of the sites that the continuous kernel leaves alone."""
        return self.terms.values(torch.from_numpy(self.states)) | {
            n: self.rest[n] for n in (*self.conditionals, *self.counts)
        }

    def warm_up(self, sweeps: int) -> None:
        for name in self.conditionals:
            self._verify(name)
        for _ in range(sweeps):
            self.sweep()
        self.tier, self.reason = self.density.tier, self.density.reason
        self.opened[:] = False

    def leave_the_impossible(self) -> None:
        for _ in range(_ESCAPING):
            if (self._terms(self.states, self.rest) > IMPOSSIBLE).all():
                return
            self.sweep()

    def step(self) -> Record:
        self.sweep()
        return self.record()

    def record(self) -> Record:
        return {f"site {name}": values for name, values in self.rest.items()} | {
            "state": torch.tensor(self.states, dtype=torch.int32)
        }

    def sites(self, kept: Record) -> Sites:
        rest, states = {name: kept[f"site {name}"] for name in self.rest}, kept["state"]
        flat = {name: values.flatten(0, 1) for name, values in rest.items()}
        derived = self.terms.deterministic(states.flatten(0, 1).numpy(), flat)
        return {name: values.numpy() for name, values in (self.terms.values(states) | rest).items()} | {
            name: values.reshape(*states.shape[:2], *values.shape[1:]) for name, values in derived.items()
        }

    def review(self, kept: Record) -> Diagnostics:
        draws = kept["state"].numpy()
        stuck = (draws == draws[:, :1]).all((0, 1)) & ~self.opened & (self.terms.sizes > 1)
        names = [name for name, site in self.terms.sites.items() if stuck[site.variables].any()]
        allowed = (self.terms(self.states, self.rest) > -np.inf).all()
        return (
            Diagnostics(figures={"acceptance": 1.0})
            + check(
                allowed,
                "impossible",
                "A chain found no state that the model allows: the observations may be impossible.",
            )
            + check(
                not names,
                "trapped",
                f"Zeros in the model may trap the chains: none could move {', '.join(names[:5])}. "
                "Draw the sites that constrain each other together, with Gibbs(blocks=[[...]]).",
            )
        )

    def sweep(self) -> None:
        for move in self.moves:
            self._draw(move)
        for name in self.counts:
            self._walk(name)
        for name, conditional in self.conditionals.items():
            draws = [conditional(self._chain(chain)).sample() for chain in range(len(self.states))]
            self.rest[name] = torch.stack(draws).to(self.rest[name].dtype)

    def _draw(self, move: _Move) -> None:
        chains, count = len(self.states), len(move.options)
        states = np.repeat(self.states[:, None], count, 1)
        states[:, :, move.groups] = move.options[:, None]
        rest = {name: values.repeat_interleave(count, 0) for name, values in self.rest.items()}
        scores = (move.terms @ self._terms(states.reshape(chains * count, -1), rest)).reshape(-1, chains, count)
        self.opened[move.groups[(scores > IMPOSSIBLE / 2).all(2).any(1)]] = True
        noise = torch.empty(scores.shape, dtype=torch.float64).exponential_().numpy()
        self.states[:, move.groups] = move.options[(scores - np.log(noise)).argmax(2).T]

    def _walk(self, name: str) -> None:
        """Metropolis for each element of a count with no upper bound, by steps of many sizes."""
        value, chains = self.rest[name], len(self.states)
        density = self._terms(self.states, self.rest).sum(0)
        for index in np.ndindex(value.shape[1:]):
            new, at = value.clone(), (slice(None), *index)
            step = (LONGEST_STEP ** torch.rand(chains) ** 3).round() * torch.randn(chains).sign()
            new[at] = torch.where(value[at] + step >= 0, value[at] + step, value[at])
            proposed = self._terms(self.states, self.rest | {name: new}).sum(0)
            accept = torch.rand(chains).log().numpy() < proposed - density
            new[at] = torch.where(torch.from_numpy(accept), new[at], value[at])
            value, density = new, np.where(accept, proposed, density)
        self.rest[name] = value

    @torch.no_grad()
    def _terms(self, states: np.ndarray, rest: Values) -> np.ndarray:
        """As (term, state)."""
        return np.maximum(self.density(torch.from_numpy(states), Packed.of(rest)).flat.numpy(), IMPOSSIBLE)

    def _chain(self, chain: int) -> Values:
        discrete = self.terms.values(torch.from_numpy(self.states[chain]))
        return discrete | {name: values[chain] for name, values in self.rest.items()}

    def _verify(self, name: str) -> None:
        """A full conditional differs from the joint density by a constant. Refuse one that does not."""
        conditional = self.conditionals[name](self._chain(0))
        shape = self.terms.rest[name].shape
        if not isinstance(conditional, Distribution) or conditional.batch_shape + conditional.event_shape != shape:
            raise InputError(f"The conditional of {name!r} must return a distribution of shape {tuple(shape)}.")
        draws = conditional.sample((8,))
        rest = {other: values[:1].expand(8, *values.shape[1:]) for other, values in self.rest.items()}
        terms = self.terms(self.states[[0] * 8], rest | {name: draws.to(self.rest[name].dtype)})
        terms = terms[:, np.isfinite(terms).any(0)]
        gap = terms.sum(1) - conditional.log_prob(draws).reshape(8, -1).sum(1).numpy()
        if not np.ptp(gap) <= 0.01 + 1e-5 * np.abs(terms).sum(1).min():
            raise InputError(
                f"The conditional given for {name!r} is not the model's: its log density is off by up to "
                f"{np.ptp(gap):.3g}. Check its algebra, or leave it out to have the site sampled for you."
            )


def _moves(groups: np.ndarray, links: scipy.sparse.csr_array, sizes: np.ndarray) -> list[_Move]:
    """`groups`, whose members have the same sizes column by column, in sets that share no term."""
    owner = np.repeat(np.arange(len(groups)), groups.shape[1])
    members = scipy.sparse.csr_array((np.ones(groups.size, bool), (groups.ravel(), owner)), (len(sizes), len(groups)))
    touched = links @ members
    colour, shape = colours(touched), sizes[groups[0]]
    options = np.stack(np.unravel_index(np.arange(math.prod(shape)), shape), 1)
    by_group = scipy.sparse.csr_array(touched.T, dtype=float)
    return [_Move(groups[colour == c], options, by_group[np.flatnonzero(colour == c)]) for c in np.unique(colour)]
