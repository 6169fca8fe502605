"""The seam to a scenario's Pyro model, which alone states the statistics: how it is called, and how it is read.

Newton's method and predictions take the likelihood and the priors from its trace. For speed they restate one thing,
that η = design @ weights, and `Model.check` holds that to the model's own density.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import ndtr
from torch.distributions import HalfNormal, Independent, LogNormal, Normal

from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.errors import InputError
from pyrometer.models.regression.families import OTHERS, TARGET, Likelihood, refusal, tensor

Gaussian = tuple[np.ndarray, ...]  # means and sds
Probe = tuple[Encoded, np.ndarray, dict[str, Any]]
_ROWS, _OTHER_ROWS = 16, 7  # on which the model is read and checked; and read again, as a prior may depend on them
_GRID = np.linspace(-4, 4, 17)  # of η, in the target's scale about its centre


@dataclass(frozen=True, eq=False)
class Model(Likelihood):
    """The program's priors as well as its likelihood. `given` are the user's, in place of its own."""

    given: Mapping[str, Any] = field(default_factory=dict)
    _read: dict[tuple[float, ...], dict[str, Gaussian]] = field(default_factory=dict, init=False)

    def arguments(self, rows: Encoded) -> dict[str, Any]:
        """The program's `categories` and `splines` for these rows."""
        formula, categories, splines = self.formula, {}, None
        for effect in formula.effects:
            level, value = effect.locate(rows)
            multiplier = None if effect.slope_on is None else tensor(value)
            categories[effect.name] = formula.sizes[effect.site], torch.tensor(level), multiplier
        if formula.curves:
            basis = sparse.hstack([curve.basis(rows) for curve in formula.curves], "csr")
            transform = block_diag(*(curve.loadings for curve in formula.curves))
            if self.noisy:  # the engine reduces such rows by QR, at a cost that depends only on the columns
                pair = basis @ transform, np.eye(transform.shape[1])
            else:  # it skips the basis's zeros, and much of a surface has no rows near it
                pair = basis[:, used := np.flatnonzero(basis.sum(0))].toarray(), transform[used]
            splines = *map(tensor, pair), tensor(block_diag(*(np.ones((curve.size, 1)) for curve in formula.curves)))
        return {"categories": categories, "splines": splines}

    def grown(self, encoder: Encoder) -> Self:
        """With room for the encoder's new levels."""
        grown = replace(self, formula=replace(self.formula, encoder=encoder))
        vars(grown).update(inexact=self.inexact, scale_priors=self.scale_priors)  # which no number of levels changes
        return self if grown.formula.sizes == self.formula.sizes else grown

    def priors(self, scales: Mapping[str, float]) -> dict[str, Gaussian]:
        """Each latent site's prior as a Gaussian (for a scale, that of its log), given the terms' `scales`."""
        if (key := tuple(scales.values())) not in self._read:
            self._read.clear()
            found = self._distributions(self.formula.scale_sites(scales), self._probe)
            self._read[key] = {site: self._gaussian(site, found[site]) for site in self._families}
        return self._read[key]

    @cached_property
    def scale_priors(self) -> dict[str, tuple[float, float]]:
        """By curve and effect, the mean and sd of its log scale."""
        priors, formula = self.priors({}), self.formula
        places = {curve.name: ("curve_scales", j) for j, curve in enumerate(formula.curves)}
        places |= {effect.name: (f"{effect.name}.scale", 0) for effect in formula.effects}
        return {name: (float(priors[site][0][j]), float(priors[site][1][j])) for name, (site, j) in places.items()}

    @cached_property
    def inexact(self) -> list[str]:
        """What the Gaussian posterior would only approximate, so that `online` and `update` must refuse.

        It holds Normal weights whose sd is their term's scale times a constant, and LogNormal scales. So the model is
        read at two points and on two sets of rows, between which only those sds may move.
        """
        formula, grid = self.formula, self.formula.centre + self.formula.unit * _GRID
        moved = formula.scale_sites({name: 2 + j / 8 for j, name in enumerate(self.scale_priors)})
        growth = {effect.site: moved[f"{effect.name}.scale"] for effect in formula.effects}
        growth["curves"] = np.repeat(moved.get("curve_scales", []), [curve.size for curve in formula.curves])
        before, found = self.priors({}), []
        for site, prior in self._distributions({**moved, OTHERS: 0.5}, self._made_up(_OTHER_ROWS)).items():
            if held := isinstance(prior, self._families.get(site, ())):
                mean, sd = self._gaussian(site, prior)
                held = site != "sigma" if site in self.given else _same([mean, sd / growth.get(site, 1)], before[site])
            found += [] if held else [f"the prior on {site}"]
        gradients = [self.derivatives(np.full(len(grid), y), grid, 0 * grid, 1.0)[0] for y in (0, 1)]
        return found if np.diff(gradients).max() <= 1e-9 else [*found, "a likelihood that is not log-concave"]

    @cached_property
    def fingerprint(self) -> np.ndarray:
        """A few values of the log likelihood, by which a saved fit knows the one that it was made with."""
        grid = self.formula.centre + self.formula.unit * _GRID
        return self.log_prob(np.arange(len(grid)) % 2, grid, 0.7).numpy()

    def check(self, fingerprint: np.ndarray | None = None) -> None:
        """Refuse a model whose density of the target, on random rows and weights, is not that of `design`'s η."""
        if fingerprint is not None and not _same(fingerprint, self.fingerprint):
            raise InputError("The model's likelihood was edited after this fit was made. Undo the edit, or fit afresh.")
        formula, random, (rows, y, terms) = self.formula, np.random.default_rng(0), self._probe
        weights = {site: random.normal(0, formula.unit / 4, size) for site, size in formula.sizes.items()}
        weights["intercept"] += formula.centre
        found = self.sites({**weights, "sigma": 0.7, OTHERS: 0.5}, formula.features(rows), y, **terms)
        if odd := {*self._families, TARGET} ^ found.keys():
            raise refusal(f"it {'adds' if min(odd) in found else 'lacks'} the site {min(odd)!r}")
        if any(site["mask"] is not None or not _same(site["scale"], 1) for site in found.values()):
            raise refusal("it scales or masks a site's density")
        if not isinstance(target := found[TARGET]["fn"], self.family):
            raise refusal(f"its likelihood is {type(target).__name__}, and predictions need {self.family.__name__}")
        predictor = formula.design(rows, formula.sizes) @ np.concatenate(list(weights.values()))
        if not _same(target.log_prob(tensor(y)), self.log_prob(y, predictor, 0.7)):
            raise refusal("its likelihood depends on more than sigma and the sum of the terms")
        if self.noisy:
            one, other = (self.at(formula.centre + formula.unit * _GRID, noise) for noise in (0.5, 3.0))
            steps, sd = one.mean.diff(dim=0), one.stddev[0]
            if not (_same(steps, steps[0]) and _same(other.mean, one.mean) and _same(other.stddev, 6 * sd)):
                raise refusal("its Normal does not have a mean linear in the terms, and an sd proportional to sigma")

    @cached_property
    def _probe(self) -> Probe:
        return self._made_up(_ROWS)

    def _made_up(self, count: int) -> Probe:
        """Made-up rows over each column's range, their targets, and the model's other arguments for them."""
        encoder, random = self.formula.encoder, np.random.default_rng(0)
        rows = encoder.blank(count)
        for j, number in enumerate(encoder.numbers):
            values = (np.linspace(*number.span, count - 1) - number.centre) / number.spread
            rows.numbers[1:, j] = random.permutation(values)
        rows.codes[:] = random.integers([len(each.levels) for each in encoder.categories], size=rows.codes.shape)
        return rows, np.arange(count) % 2, self.arguments(rows)

    def _distributions(self, values: Mapping[str, Any], probe: Probe) -> dict[str, Any]:
        rows, y, terms = probe
        found = self.sites(values, self.formula.features(rows), y, **terms)
        priors = {name: site["fn"] for name, site in found.items() if name != TARGET} | dict(self.given)
        return {name: each.base_dist if isinstance(each, Independent) else each for name, each in priors.items()}

    @cached_property
    def _families(self) -> dict[str, Any]:
        """The latent sites, each with the family of priors that the Gaussian posterior can hold there."""
        weights = dict.fromkeys(["beta", *self.formula.sizes], Normal)
        noise = {"sigma": HalfNormal} if self.noisy else {}
        return weights | dict.fromkeys(self.formula.scale_sites({}), LogNormal) | noise

    def _gaussian(self, site: str, prior: Any) -> Gaussian:
        """A prior's own location and scale, or else the median and half the central 68%. New levels get the average."""
        if isinstance(prior, family := self._families[site]):
            normal = getattr(prior, "base_dist", prior)
            parts = [each.double().numpy(force=True).reshape(-1) for each in (normal.loc, normal.scale)]
        else:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                draws = prior.sample([1 + 10_000 // prior.shape().numel()]).double().numpy(force=True)
            low, median, high = np.quantile(np.log(draws + 1e-300) if family is LogNormal else draws, ndtr([-1, 0, 1]))
            parts = [np.full(prior.shape().numel(), each) for each in (median, max((high - low) / 2, 1e-9))]
        missing = self.formula.sizes.get(site, 0) - len(parts[0])
        return tuple(np.pad(each, (0, missing), "mean") if missing > 0 else each for each in parts)


@dataclass(eq=False)
class Conditioned(Messenger):
    """`program` as every method fits it: some sites `fixed`, pooled effects partly centred, and slopes in own units.

    centring: by effect site, 1 for a level whose own rows decide its effect and 0 for one whose prior does. Any
        centring gives the same prior. This one leaves no funnel (Papaspiliopoulos, Roberts and Sköld 2007).
    """

    program: Callable[..., None]
    fixed: dict[str, torch.Tensor]
    centring: dict[str, torch.Tensor]
    spreads: dict[str, float]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            self.program(*args, **kwargs)

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        name, prior = site["name"], getattr(site["fn"], "base_dist", site["fn"])
        if name in self.fixed:
            site.update(value=self.fixed[name], stop=True)
        elif name in self.centring and site["fn"].event_dim and isinstance(prior, Normal):
            centring = self.centring[name]
            raw = pyro.sample(name.removesuffix("effect") + "raw", dist.Normal(0, prior.scale**centring).to_event(1))
            site.update(value=pyro.deterministic(name, prior.loc + prior.scale ** (1 - centring) * raw), stop=True)

    def _pyro_post_sample(self, site: dict[str, Any]) -> None:
        for j, (name, spread) in enumerate(self.spreads.items() if site["name"] == "beta" else ()):
            pyro.deterministic(f"{name}.slope", site["value"][j] / spread)


def _same(first: Any, second: Any) -> bool:
    return np.allclose(np.asarray(first), np.asarray(second), rtol=1e-8, atol=1e-10)
