"""Additive regression, for a positive amount or a yes/no outcome.

    predictor = intercept + features @ beta + smooth curves + an effect for each category's level

Features are standardised, and `unit` is the predictor's typical spread, so one set of priors suits any table.
"""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
from torch import Tensor

INTERCEPT_SD = 2.5  # in units
LEVEL_SCALE = 0.3  # the prior median, in units, of the sd among a category's levels
LOG_SCALE_SD = 1.0  # so that sd may well be 7 times larger or smaller


class Levels(NamedTuple):
    """One category's part in the predictor: effect[level] * value."""

    size: int
    level: Tensor  # (row,)
    value: Tensor | None  # (row,), if each level has a slope instead of an intercept
    scale: Tensor | None  # the sd among levels, if it is fixed
    centring: Tensor  # (level,): 1 where a level's own rows decide its effect, 0 where the prior does


class Design(NamedTuple):
    centre: Tensor
    unit: Tensor
    features: Tensor  # (row, feature)
    spreads: dict[str, float]  # each leading feature's sd in its own units
    basis: Tensor  # (row, knot): the weights that interpolate between a row's neighbouring knots
    loadings: Tensor  # (knot, shape): smooth shapes, as heights at the knots
    roughness: Tensor  # (shape,): the prior sd of each shape's weight
    levels: dict[str, Levels]


class Weights(NamedTuple):
    intercept: Tensor
    beta: Tensor | None
    heights: Tensor | None
    effects: dict[str, Tensor]


def log_linear(design: Design, log_amount: Tensor | None = None) -> None:
    weights = sample_weights(design)
    sigma = pyro.sample("sigma", dist.HalfNormal(design.unit))
    with pyro.plate("rows", len(design.features), device=design.features.device):
        observed = None if log_amount is None else pyro.subsample(log_amount, event_dim=0)
        pyro.sample("log_target", dist.Normal(predictor(design, weights), sigma), obs=observed)


def logistic(design: Design, outcome: Tensor | None = None) -> None:
    observe_outcome(design, sample_weights(design), outcome)


def observe_outcome(design: Design, weights: Weights, outcome: Tensor | None) -> None:
    with pyro.plate("rows", len(design.features), device=design.features.device):
        observed = None if outcome is None else pyro.subsample(outcome, event_dim=0)
        pyro.sample("target", dist.Bernoulli(logits=predictor(design, weights)), obs=observed)


def sample_weights(design: Design) -> Weights:
    intercept = pyro.sample("intercept", dist.Normal(design.centre, INTERCEPT_SD * design.unit))
    beta = heights = None
    if count := design.features.shape[1]:
        beta = pyro.sample("beta", dist.Normal(0, design.unit).expand([count]).to_event(1))
        for j, (name, spread) in enumerate(design.spreads.items()):
            pyro.deterministic(f"{name}.slope", beta[j] / spread)
    if len(design.roughness):
        heights = design.loadings @ pyro.sample("curves", dist.Normal(0, design.roughness).to_event(1))
    effects = {name: sample_effect(name, levels, design.unit) for name, levels in design.levels.items()}
    return Weights(intercept, beta, heights, effects)


def sample_effect(name: str, levels: Levels, unit: Tensor) -> Tensor:
    """effect ~ Normal(0, scale) for each level, so that levels with few rows are drawn towards the rest."""
    if levels.scale is not None:
        return pyro.sample(f"{name}.effect", dist.Normal(0, levels.scale).expand([levels.size]).to_event(1))
    scale = pyro.sample(f"{name}.scale", dist.LogNormal((LEVEL_SCALE * unit).log(), LOG_SCALE_SD))
    # Any centring gives the same prior. This one leaves no funnel (Papaspiliopoulos, Roberts and Sköld 2007).
    raw = pyro.sample(f"{name}.raw", dist.Normal(0, scale**levels.centring).to_event(1))
    return pyro.deterministic(f"{name}.effect", scale ** (1 - levels.centring) * raw)


def predictor(design: Design, weights: Weights) -> Tensor:
    """For the rows of the enclosing plate, which may be a mini-batch."""
    total = weights.intercept
    if weights.beta is not None:
        total = total + pyro.subsample(design.features, event_dim=1) @ weights.beta
    if weights.heights is not None:
        total = total + pyro.subsample(design.basis, event_dim=1) @ weights.heights
    for name, levels in design.levels.items():
        effect = weights.effects[name][pyro.subsample(levels.level, event_dim=0)]
        total = total + (effect if levels.value is None else effect * pyro.subsample(levels.value, event_dim=0))
    return total
