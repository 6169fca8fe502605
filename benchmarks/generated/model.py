"""A design as the Pyro model that a user would write, with its arguments."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine

from benchmarks.generated.design import DEGREES_OF_FREEDOM, SCORES, Design, Membership
from benchmarks.generated.priors import Tensors

LINK = {"identity": lambda mean: mean, "log": torch.log, "logit": torch.logit}
INVERSE_LINK = {"identity": lambda eta: eta, "log": torch.exp, "logit": torch.sigmoid}


@dataclass(frozen=True)
class Predictor:
    """A mean and its linear predictor. A rate or probability with nothing added never goes through the link."""

    link: str
    value: torch.Tensor
    natural: bool

    @property
    def eta(self) -> torch.Tensor:
        return LINK[self.link](self.value) if self.natural else self.value

    @property
    def mean(self) -> torch.Tensor:
        return self.value if self.natural else INVERSE_LINK[self.link](self.value)

    def __add__(self, term: torch.Tensor) -> "Predictor":
        return Predictor(self.link, self.eta + term, natural=False)


class Model:
    """Call it with `arguments(design)`. Without `y`, it simulates."""

    def __init__(self, design: Design) -> None:
        self.design, self.dtype = design, getattr(torch, design.dtype)

    def __call__(
        self,
        x: torch.Tensor,
        size: torch.Tensor,
        group: torch.Tensor,
        period: torch.Tensor,
        seen: torch.Tensor,
        y: torch.Tensor | None = None,
    ) -> None:
        design, values = self.design, {}
        for name, parameter in design.parameters.items():
            values[name] = parameter.sample(name, values, self.dtype)
        predictor, gates = Predictor(design.link, values["intercept"], design.natural), []
        if design.has_baseline:
            pyro.deterministic("baseline", predictor.mean)
        terms = self._row_terms(values, x, period)

        with ExitStack() as plates:
            if design.layout != "flat":
                plates.enter_context(pyro.plate("groups", len(design.x), dim=-x.dim()))
                predictor = self._classify(design.group_class, predictor, gates, values)
                predictor = self._vary(predictor, values["spread"]) if design.effects else predictor
            if design.layout == "indexed":
                plates.close()
                predictor = Predictor(design.link, predictor.value[..., group], predictor.natural)
            with pyro.plate("rows", x.shape[-1], dim=-1):
                predictor = self._classify(design.row_class, sum(terms, predictor), gates, values)
                if design.deterministic:
                    pyro.deterministic("mean", predictor.mean, event_dim=0)
                self._observe(self._likelihood(predictor, gates, values, size), seen, y)

    def _tensor(self, values: float | np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=self.dtype)

    def _row_terms(self, values: Tensors, x: torch.Tensor, period: torch.Tensor) -> list[torch.Tensor]:
        regime, terms = self.design.regime, [values["slope"] * x] if "slope" in values else []
        if not regime:
            return terms
        if regime.name == "switch":
            return [pyro.sample("switch", dist.Bernoulli(self._tensor(regime.probs[1]))) * terms[0]]
        change = pyro.sample("change", dist.Categorical(self._tensor(regime.probs)))
        return [*terms, torch.where(period > change, values["jump"], 0.0)]

    def _classify(
        self, site: Membership | None, predictor: Predictor, gates: list[torch.Tensor], values: Tensors
    ) -> Predictor:
        """Draw a class, and either add its offset or append it to `gates`."""
        if not site:
            return predictor
        member = pyro.sample(site.name, getattr(dist, site.law)(values[f"{site.name}_probs"]))
        if site.offsets is None:
            gates.append(member)
            return predictor
        offsets = self._tensor(site.offsets)
        return predictor + (offsets[member] if site.law == "Categorical" else offsets[1] * member)

    def _vary(self, level: Predictor, spread: torch.Tensor) -> Predictor:
        """Add the group effect. `spread` is a Normal's sd, and a gamma's or a beta's concentration."""
        if self.design.effects == "non-centred":
            if level.link == "log":
                return level + pyro.sample("effect", dist.Gamma(spread, spread)).log()
            return level + spread * pyro.sample("effect", dist.Normal(self._tensor(0.0), 1.0))
        if level.link == "log":
            population = dist.Gamma(spread, spread / level.mean)
        elif level.link == "logit":
            population = dist.Beta(spread * level.mean, spread * (1 - level.mean))
        else:
            population = dist.Normal(level.mean, spread)
        return Predictor(level.link, pyro.sample("effect", population), natural=True)

    def _likelihood(
        self, predictor: Predictor, gates: list[torch.Tensor], values: Tensors, size: torch.Tensor
    ) -> dist.Distribution:
        mean = predictor.mean
        for present in gates:
            mean = present * mean
        chance = {"logits": predictor.eta} if self.design.logits else {"probs": mean}
        match self.design.family:
            case "Normal":
                return dist.Normal(mean, values["noise"])
            case "StudentT":
                return dist.StudentT(DEGREES_OF_FREEDOM, mean, values["noise"])
            case "Poisson":
                return dist.Poisson(size * mean)
            case "Bernoulli":
                return dist.Bernoulli(**chance)
            case "Binomial":
                return dist.Binomial(size, **chance)
            case "Gamma":
                return dist.Gamma(values["shape"], values["shape"] / mean)
            case "Exponential":
                return dist.Exponential(1 / mean)
            case "Categorical" if predictor.value is values["intercept"]:
                return dist.Categorical(values["shares"])
            case "Categorical":
                return dist.Categorical(logits=values["shares"].log() + mean[..., None] * self._tensor(SCORES))

    def _observe(self, likelihood: dist.Distribution, seen: torch.Tensor, y: torch.Tensor | None) -> None:
        masking, scale = self.design.masking, self.design.scale
        with ExitStack() as handlers:
            if scale is not None:
                by_row = np.ndim(scale) > 0
                handlers.enter_context(poutine.scale(scale=self._tensor(scale).view_as(seen) if by_row else scale))
            if masking == "poutine.mask":
                handlers.enter_context(poutine.mask(mask=seen))
            if masking == ".mask()":
                likelihood = likelihood.mask(seen)
            pyro.sample("y", likelihood, obs=y, obs_mask=seen if masking == "obs_mask" else None)


def arguments(design: Design) -> tuple[torch.Tensor, ...]:
    """x, size, group, period, seen and y."""

    def column(values: np.ndarray, dtype: str, name: str = "") -> torch.Tensor:
        values = np.where(design.seen, values, np.nan) if name in design.nans else values
        return torch.tensor(values if design.layout == "nested" else values.ravel()).to(getattr(torch, dtype))

    return (
        column(design.x, design.dtype, "x"),
        column(design.size, design.dtype),
        column(np.indices(design.x.shape)[0], "int64"),
        column(design.period, "int64"),
        column(design.seen, "bool"),
        column(design.y, design.target_dtype, "y"),
    )
