"""A comparison or a lone fit, as the pictures read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyrometer.diagnostics.labels import relabelled
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.comparison import Comparison
from pyrometer.inference.fit import Fit
from pyrometer.inference.mcmc.sampler import Sampler
from pyrometer.inference.method import identified
from pyrometer.inference.posterior import Sites
from pyrometer.report.colours import colours_of


class Scalar(NamedTuple):
    """One element of a site, by its position in the flattened site."""

    site: str
    place: int

    def of(self, sites: Sites) -> np.ndarray:
        """Its draws, as (chain, draw)."""
        return sites[self.site][(..., *self._index(sites))].astype(float)

    def label(self, sites: Sites) -> str:
        index = ",".join(map(str, self._index(sites)))
        return f"{self.site}[{index}]" if index else self.site

    def _index(self, sites: Sites) -> tuple[Any, ...]:
        return np.unravel_index(self.place, sites[self.site].shape[2:])


@dataclass(frozen=True, eq=False)
class View:
    """`lead` names the fit that the others are drawn against: the reference, or else the most credible."""

    fits: Mapping[str, Fit]
    colours: dict[str, str]
    lead: str
    test: Any = None
    comparison: Comparison | None = None

    @property
    def scenario(self) -> Any:
        return self.fits[self.lead].scenario

    @property
    def rows(self) -> Any:
        """The data for a picture that needs some: the held-out rows, or else the training ones."""
        problem = self.fits[self.lead].problem
        if self.test is None and problem is None:
            raise Unsupported("This fit holds no data. Give the picture some rows as data=.")
        return problem.data if self.test is None and problem else self.test

    @cached_property
    def sites(self) -> dict[str, Sites]:
        """Each fit's identified quantities."""
        return {name: _identified(fit) for name, fit in self.fits.items()}

    @cached_property
    def moments(self) -> dict[str, dict[str, np.ndarray]]:
        """By site and then by fit, the mean and sd as (2, scalar), of the sites that the lead has."""
        return {
            site: {
                name: np.stack([how(sites[site], (0, 1), float).ravel() for how in (np.mean, np.std)])
                for name, sites in self.sites.items()
                if site in sites and sites[site].shape[2:] == values.shape[2:]
            }
            for site, values in self.sites[self.lead].items()
            if values.size
        }

    def is_discrete(self, site: str) -> bool:
        values = self.sites[self.lead][site][:, :200].astype(float)
        return bool((values == values.round()).all() and np.ptp(values) <= 30)

    def coloured(self, names: Any) -> dict[str, str]:
        return {name: colour for name, colour in self.colours.items() if name in names}


Source = Comparison | Fit | View


def view_of(source: Source, data: Any = None) -> View:
    """`data` takes the place of a comparison's held-out rows."""
    if isinstance(source, View):
        return source
    if not isinstance(source, Comparison | Fit):
        raise InputError(f"A plot is of a Fit or a Comparison, not of a {type(source).__name__}.")
    comparison = source if isinstance(source, Comparison) else None
    fits = source.fits if isinstance(source, Comparison) else {source.method.name: source}
    if not fits:
        raise Unsupported("Every method failed, so there is nothing to draw.")
    lead = (comparison and comparison.reference) or max(fits, key=lambda name: _credit(fits[name]))
    scenario, test = fits[lead].scenario, comparison.test if comparison else None
    if data is not None and scenario:
        test = scenario.read(data)
    return View(fits, colours_of(fits), lead, test, comparison)


def is_point(fit: Fit) -> bool:
    return fit.method.name == "map"


def foremost(scores: Mapping[str, np.ndarray], most: int) -> list[Scalar]:
    """The highest-scoring scalars, with every site's first before any site's second. NaN is never chosen."""
    ranked = sorted(
        (turn, -score[place], order, int(place))
        for order, score in enumerate(scores.values())
        for turn, place in enumerate(np.argsort(-score, kind="stable")[:most])
        if not np.isnan(score[place])
    )
    sites = list(scores)
    return [Scalar(sites[order], place) for _, order, place in sorted(each[1:] for each in ranked[:most])]


def _credit(fit: Fit) -> tuple[bool, bool, bool, float]:
    elbo = np.nan_to_num(fit.diagnostics.figures.get("elbo", np.nan), nan=-np.inf)
    return not is_point(fit), fit.diagnostics.ok, isinstance(fit.method, Sampler), elbo


def _identified(fit: Fit) -> Sites:
    if fit.scenario:
        return fit.scenario.identified(fit.draws)
    problem = fit.memory.problem or fit.problem
    if problem is None or isinstance(fit.method, Sampler):  # as `fit.summary()` has them
        return relabelled(fit.draws, getattr(fit.posterior, "symmetries", ()))
    return identified(problem, fit.draws)
