"""What a method returns and a `Fit` holds: draws, a guide, or exact tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pyrometer.data.records import stored
from pyrometer.diagnostics.labels import Symmetry

Sites = Mapping[str, np.ndarray]


class Posterior(Protocol):
    """A distribution over a model's sites. Subclass it to inherit all but `draws`."""

    def draws(self) -> Sites:
        """Each latent and deterministic site as (chain, draw, *shape), the same at every call."""

    def pooled(self, site: str, count: int | None = None) -> np.ndarray:
        """At most `count` evenly spaced draws as (draw, *shape). Rows line up from site to site."""
        values = self.draws()[site]
        values = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        if count is None or count >= len(values):
            return values
        return values[np.linspace(0, len(values) - 1, count).astype(int)]

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd of a site."""
        values = self.pooled(site)
        return values.mean(0, dtype=float), values.std(0, dtype=float)

    def storable(self) -> "Posterior":
        """An equal posterior that is a `@stored` dataclass, free of code."""
        return self


@stored("draws")
@dataclass(frozen=True)
class Draws(Posterior):
    """A posterior given by draws, and by the exact mean and sd of any sites for which those are known.

    symmetries: the ways in which the draws may have switched labels.
    """

    values: Sites
    exact: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    symmetries: tuple[Symmetry, ...] = ()

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        return self.exact.get(site) or super().moments(site)

    def draws(self) -> Sites:
        return self.values
