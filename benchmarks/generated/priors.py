"""A model's global parameters. Each is stated twice: for Pyro, and in SciPy on an unconstrained space."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

Values = dict[str, np.ndarray]
Tensors = dict[str, torch.Tensor]


def _shifted_gamma(shape: torch.Tensor, loc: torch.Tensor, scale: torch.Tensor) -> dist.Distribution:
    return dist.TransformedDistribution(dist.Gamma(shape, 1.0), dist.transforms.AffineTransform(loc, scale))


# Both columns take SciPy's arguments: any shapes, then loc and scale.
LAWS: dict[str, tuple[Any, Callable[..., dist.Distribution]]] = {
    "Normal": (stats.norm, dist.Normal),
    "Cauchy": (stats.cauchy, dist.Cauchy),
    "StudentT": (stats.t, dist.StudentT),
    "Uniform": (stats.uniform, lambda loc, scale: dist.Uniform(loc, loc + scale)),
    "ShiftedGamma": (stats.gamma, _shifted_gamma),
    "HalfNormal": (stats.halfnorm, lambda _, scale: dist.HalfNormal(scale)),
    "HalfCauchy": (stats.halfcauchy, lambda _, scale: dist.HalfCauchy(scale)),
    "Exponential": (stats.expon, lambda _, scale: dist.Exponential(1 / scale)),
    "Gamma": (stats.gamma, lambda shape, _, scale: dist.Gamma(shape, 1 / scale)),
    "InverseGamma": (stats.invgamma, lambda shape, _, scale: dist.InverseGamma(shape, scale)),
    "LogNormal": (stats.lognorm, lambda sigma, _, scale: dist.LogNormal(scale.log(), sigma)),
    "Pareto": (stats.pareto, lambda alpha, _, scale: dist.Pareto(scale, alpha)),
    "Beta": (stats.beta, lambda a, b, *_: dist.Beta(a, b)),
}


@dataclass(frozen=True)
class Fixed:
    """A parameter that the model takes as known."""

    plausible: float | np.ndarray
    dimensions = 0

    def sample(self, name: str, earlier: Tensors, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(self.plausible, dtype=dtype)

    def start(self) -> list[float]:
        return []

    def constrain(self, free: np.ndarray, earlier: Values) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.plausible)[None], np.zeros(1)

    def log_density(self, value: np.ndarray, earlier: Values) -> np.ndarray:
        return np.zeros(1)


@dataclass(frozen=True)
class Anchor:
    """Moves a prior, and its support, by `slope * (another parameter - origin)`."""

    name: str
    origin: float
    slope: float


@dataclass(frozen=True)
class Scalar:
    """A latent scalar. Data is simulated at `plausible`, and a change of `unit` makes a real difference to it."""

    law: str
    shapes: tuple[float, ...]
    loc: float
    scale: float
    plausible: float
    unit: float
    anchor: Anchor | None = None
    dimensions = 1

    def __str__(self) -> str:
        return f"moving {self.law}" if self.anchor else self.law

    def sample(self, name: str, earlier: Tensors, dtype: torch.dtype) -> torch.Tensor:
        *shapes, loc, scale = (torch.tensor(each, dtype=dtype) for each in (*self.shapes, self.loc, self.scale))
        return pyro.sample(name, LAWS[self.law][1](*shapes, loc + self._shift(earlier), scale))

    def start(self) -> list[float]:
        """The plausible value, unconstrained."""
        low, high = self._support()
        if np.isfinite(high):
            return [special.logit((self.plausible - low) / (high - low))]
        return [np.log((self.plausible - low) / self.unit) if np.isfinite(low) else self.plausible / self.unit]

    def constrain(self, free: np.ndarray, earlier: Values) -> tuple[np.ndarray, np.ndarray]:
        """The values at unconstrained (point, dimension), and the log Jacobian."""
        (low, high), u = self._support(), free[:, 0]
        if np.isfinite(high):
            value = low + (high - low) * special.expit(u)
            log_jacobian = np.log(high - low) + special.log_expit(u) + special.log_expit(-u)
        elif np.isfinite(low):
            value, log_jacobian = low + self.unit * np.exp(u), np.log(self.unit) + u
        else:
            value, log_jacobian = self.unit * u, np.full_like(u, np.log(self.unit))
        return value + self._shift(earlier), log_jacobian

    def log_density(self, value: np.ndarray, earlier: Values) -> np.ndarray:
        return LAWS[self.law][0].logpdf(value, *self.shapes, self.loc + self._shift(earlier), self.scale)

    def _support(self) -> tuple[float, float]:
        return LAWS[self.law][0].support(*self.shapes, self.loc, self.scale)

    def _shift(self, earlier: Values | Tensors) -> Any:
        return self.anchor.slope * (earlier[self.anchor.name] - self.anchor.origin) if self.anchor else 0.0


@dataclass(frozen=True)
class Simplex:
    """Latent probabilities with a Dirichlet prior, unconstrained as log ratios to the last."""

    concentration: np.ndarray
    plausible: np.ndarray

    def __str__(self) -> str:
        return "Dirichlet"

    @property
    def dimensions(self) -> int:
        return len(self.concentration) - 1

    def sample(self, name: str, earlier: Tensors, dtype: torch.dtype) -> torch.Tensor:
        return pyro.sample(name, dist.Dirichlet(torch.tensor(self.concentration, dtype=dtype)))

    def start(self) -> list[float]:
        return list(np.log(self.plausible[:-1] / self.plausible[-1]))

    def constrain(self, free: np.ndarray, earlier: Values) -> tuple[np.ndarray, np.ndarray]:
        logs = special.log_softmax(np.pad(free, [(0, 0), (0, 1)]), axis=1)
        return np.exp(logs), logs.sum(1)

    def log_density(self, value: np.ndarray, earlier: Values) -> np.ndarray:
        alpha = self.concentration
        return special.xlogy(alpha - 1, value).sum(1) + special.gammaln(alpha.sum()) - special.gammaln(alpha).sum()


Parameter = Fixed | Scalar | Simplex


def pick(rng: np.random.Generator, *options: Any) -> Any:
    """One of the options. Repeat one to make it likelier."""
    return options[rng.integers(len(options))]


def real(rng: np.random.Generator, centre: float, unit: float, anchor: Anchor | None = None) -> Scalar:
    """A prior for something within a unit or so of `centre`. With an anchor, it is one that has a bound to move."""
    plausible, width = centre + unit * rng.uniform(-1, 1), unit * pick(rng, 1.0, 1.0, 2.5, 10.0)
    bounded = [("Uniform", (), centre - 1.5 * width, 3 * width), ("ShiftedGamma", (2.0,), centre - 1.5 * unit, width)]
    if anchor:
        return Scalar(*pick(rng, *bounded), plausible, unit, anchor)
    unbounded = [("Normal", (), centre, width)] * 3 + [
        ("Cauchy", (), centre, width),
        ("StudentT", (3.0,), centre, width),
    ]
    return Scalar(*pick(rng, *unbounded, *bounded), plausible, unit)


def positive(rng: np.random.Generator, unit: float) -> Scalar:
    """A prior for something positive that is about `unit` in size."""
    law, shapes, scale = pick(
        rng,
        ("HalfNormal", (), pick(rng, 1.0, 5.0)),
        ("HalfCauchy", (), 1.0),
        ("HalfCauchy", (), 5.0),
        ("Exponential", (), 1.0),
        ("Gamma", (2.0,), 0.5),
        ("InverseGamma", (3.0,), 2.0),
        ("LogNormal", (pick(rng, 0.5, 1.0, 2.0),), 1.0),
        ("Pareto", (pick(rng, 1.5, 3.0),), 0.4),
        ("Uniform", (), pick(rng, 2.0, 10.0)),
    )
    return Scalar(law, shapes, 0.0, scale * unit, unit * rng.uniform(0.5, 1.5), unit)


def probability(rng: np.random.Generator, rarity: float = 1.0) -> Scalar:
    """A prior for a middling probability, or for one of about `rarity`."""
    plausible = rarity * rng.uniform(0.25, 0.75)
    if rng.random() < 0.25:
        return Scalar("Uniform", (), 0.0, 1.0, plausible, rarity / 4)
    a, b = pick(rng, (1.0, 1.0), (2.0, 2.0), (2.0, 5.0), (4.0, 2.0), (0.5, 0.5))
    return Scalar("Beta", (a, b / pick(rng, rarity, 1.0)), 0.0, 1.0, plausible, rarity / 4)


def simplex(rng: np.random.Generator, size: int) -> Simplex:
    return Simplex(rng.choice([1.0, 2.0, 4.0], size), rng.dirichlet(np.full(size, 6.0)))
