"""What a generated model is made of. `model` states it in Pyro and `density` in NumPy, and they share nothing else.

Every model is a generalised linear one, on a table of (group, row), in which any term may be absent:

    level[group]    = link(intercept) + offset[group's class]
    eta[group, row] = level + group effect + switch · slope · x + jump · (row is past the change) + offset[row's class]
    y[group, row]   ~ family(inverse link(eta) · group is present · row is present)
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.generated.priors import Parameter

Family = Literal["Normal", "StudentT", "Poisson", "Bernoulli", "Binomial", "Gamma", "Exponential", "Categorical"]

LINKS = {
    "Normal": "identity",
    "StudentT": "identity",
    "Poisson": "log",
    "Gamma": "log",
    "Exponential": "log",
    "Bernoulli": "logit",
    "Binomial": "logit",
    "Categorical": "identity",
}
DEGREES_OF_FREEDOM = 4.0
SCORES = np.array([-1.0, 0.0, 1.0])  # a Categorical's logits are log(shares) + eta · SCORES


@dataclass(frozen=True)
class Membership:
    """A discrete latent for each group or row, whose probabilities are the parameter `<name>_probs`.

    Each class adds its own fixed offset, which identifies the labels. With no offsets, class 0 is absent: it gives
    only zeros, as in occupancy and zero-inflation.
    """

    name: str
    law: Literal["Bernoulli", "Categorical"]
    offsets: np.ndarray | None

    @property
    def size(self) -> int:
        return 2 if self.offsets is None else len(self.offsets)

    def __str__(self) -> str:
        return f"{self.name} ({self.law} of {self.size})"


@dataclass(frozen=True)
class Regime:
    """One discrete latent for the whole model: a switch on the slope, or the period after which eta jumps."""

    name: Literal["switch", "change"]
    probs: np.ndarray


@dataclass(frozen=True)
class Design:
    """A model and its data. Arrays are (group, row), in float64, and hold no NaN.

    natural: the intercept is a rate or probability, not its log or logit.
    effects: the conjugate group effect of the family: Normal, gamma for Poisson, or beta for Binomial.
    layout: one plate; a plate of rows in a plate of groups; or two plates side by side, joined by an index.
    size: a Poisson's exposure, or a Binomial's trials.
    """

    family: Family
    parameters: dict[str, Parameter]
    natural: bool
    logits: bool
    layout: Literal["flat", "nested", "indexed"]
    effects: Literal["centred", "non-centred"] | None
    regime: Regime | None
    group_class: Membership | None
    row_class: Membership | None
    masking: Literal["poutine.mask", ".mask()", "obs_mask"] | None
    nans: tuple[str, ...]
    scale: float | np.ndarray | None
    deterministic: bool
    dtype: Literal["float32", "float64"]
    target_dtype: Literal["float32", "float64", "int64", "bool"]
    unit: float
    x: np.ndarray
    size: np.ndarray
    seen: np.ndarray
    y: np.ndarray

    @property
    def link(self) -> str:
        return LINKS[self.family]

    @property
    def discrete(self) -> list[Regime | Membership]:
        return [site for site in (self.regime, self.group_class, self.row_class) if site]

    @property
    def period(self) -> np.ndarray:
        """Each row's stretch of time. There is one more stretch than there are places for the change."""
        rows = self.x.shape[1]
        places = len(self.regime.probs) if self.regime else 0
        return np.broadcast_to(np.arange(rows) * (places + 1) // rows, self.x.shape)

    @property
    def has_baseline(self) -> bool:
        """Whether a deterministic site gives the latent intercept as a rate or probability."""
        on_link_scale = self.link != "identity" and not self.natural
        return self.deterministic and on_link_scale and self.parameters["intercept"].dimensions > 0

    def __str__(self) -> str:
        family = self.family + (("(logits)" if self.logits else "(probs)") if self.link == "logit" else "")
        features = [
            f"{family} {self.layout} {'×'.join(map(str, self.x.shape))}",
            *(f"{name} ~ {prior}" for name, prior in self.parameters.items() if prior.dimensions),
            self.natural and "natural intercept",
            self.family == "Binomial" and f"up to {self.size.max():.0e} trials",
            self.effects and f"{self.effects} effects",
            self.regime and self.regime.name,
            self.group_class,
            self.row_class,
            self.masking,
            self.nans and f"NaN in {' and '.join(self.nans)}",
            self.scale is not None and ("scale by row" if np.ndim(self.scale) else f"scale {self.scale}"),
            self.deterministic and "deterministic",
            self.unit != 1 and f"unit {self.unit:.0e}",
            self.dtype,
            self.target_dtype != self.dtype and f"{self.target_dtype} data",
        ]
        return ", ".join(str(feature) for feature in features if feature)
