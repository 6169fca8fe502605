"""Draw a design feature by feature, and simulate its data.

A feature is withheld only where it has no meaning beside the others, or where the truth would be out of reach.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro import poutine

from benchmarks.generated.design import LINKS, Design, Membership, Regime
from benchmarks.generated.model import Model, arguments
from benchmarks.generated.priors import Anchor, Fixed, Parameter, pick, positive, probability, real, simplex

FAMILIES = (
    *["Normal", "Poisson", "Binomial"] * 3,
    *["Bernoulli", "StudentT"] * 2,
    "Gamma",
    "Exponential",
    "Categorical",
)
CONJUGATE = ("Normal", "Poisson", "Binomial")
COUNTS = ("Poisson", "Bernoulli", "Binomial")


def compose(rng: np.random.Generator) -> Design:
    family = pick(rng, *FAMILIES)
    link, dtype = LINKS[family], pick(rng, "float32", "float64")
    unit = 1.0 if family in ("Bernoulli", "Binomial", "Categorical") else _raw_unit(rng)
    step = unit if link == "identity" else 1.0  # a change in eta that matters
    rarity = 10.0 ** -rng.integers(3, 9) if family == "Binomial" and rng.random() < 0.35 else 1.0

    effects = pick(rng, "centred", "non-centred") if family in CONJUGATE and rng.random() < 0.4 else None
    beta_binomial = effects and family == "Binomial"  # conjugate only if all the rows of a group share a probability
    effects = "centred" if beta_binomial else effects
    may_gate = family in COUNTS and not beta_binomial
    regime = _regime(rng) if not beta_binomial and rng.random() < 0.25 else None
    group_class = _membership(rng, "group", step, may_gate) if rng.random() < 0.22 else None
    row_class = _membership(rng, "row", step, may_gate) if not effects and rng.random() < 0.28 else None
    gated = any(site and site.offsets is None for site in (group_class, row_class))
    discrete = any((regime, group_class, row_class))

    if effects and not group_class:
        layout = pick(rng, "nested", "indexed")
    else:
        layout = "nested" if group_class or rng.random() < 0.15 else "flat"
    shape = (1, pick(rng, 4, 6, 10, 16, 24, 40)) if layout == "flat" else (rng.integers(3, 8), rng.integers(3, 6))
    x_unit, natural = _raw_unit(rng), link != "identity" and rng.random() < 0.5

    parameters = {"intercept": _intercept(rng, family, natural, unit, rarity)}
    if (regime and regime.name == "switch") or (not beta_binomial and rng.random() < 0.55):
        parameters["slope"] = _slope(rng, parameters["intercept"], 0.7 * step / x_unit)
    if regime and regime.name == "change":
        parameters["jump"] = real(rng, pick(rng, -step, step), step)
    parameters |= _dispersion(rng, family, unit)
    if effects:  # from groups that their data barely tells apart, which makes a funnel, to groups that it pins down
        spread = unit * pick(rng, 0.2, 1.0, 5.0) if family == "Normal" else pick(rng, 3.0, 10.0) / rarity
        parameters["spread"] = positive(rng, spread)
    for site in filter(None, (group_class, row_class)):
        parameters[f"{site.name}_probs"] = probability(rng) if site.law == "Bernoulli" else simplex(rng, site.size)

    design = Design(
        family=family,
        parameters=_fix_some(rng, parameters, most=pick(rng, 2, 2, 3) if discrete else pick(rng, 2, 3, 3)),
        natural=natural,
        logits=link == "logit" and not gated and rng.random() < (0.2 if natural or effects else 0.7),
        layout=layout,
        effects=effects,
        regime=regime,
        group_class=group_class,
        row_class=row_class,
        deterministic=rng.random() < 0.25,
        dtype=dtype,
        unit=unit,
        x=_rounded(x_unit * rng.normal(pick(rng, 0.0, 0.0, 1.0), 1.0, shape), dtype),
        size=_rounded(_size(rng, family, shape, unit, rarity, strong=not discrete and rng.random() < 0.3), dtype),
        y=np.zeros(shape),
        **_recording(rng, family, shape, dtype),
    )
    return replace(design, y=_rounded(_simulate(rng, design), dtype))


def _raw_unit(rng: np.random.Generator) -> float:
    return 10.0 ** rng.integers(-8, 9) if rng.random() < 0.5 else 1.0


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers that the model will see, so that the truth is of the same data."""
    return values.astype(dtype).astype(float)


def _regime(rng: np.random.Generator) -> Regime:
    if rng.random() < 0.5:
        on = pick(rng, 0.2, 0.5, 0.7)
        return Regime("switch", np.array([1 - on, on]))
    places = rng.integers(2, 6)
    return Regime("change", np.full(places, 1 / places))


def _membership(rng: np.random.Generator, of: str, step: float, may_gate: bool) -> Membership:
    if may_gate and rng.random() < 0.5:
        return Membership(f"{of}_present", "Bernoulli", None)
    law, size = pick(rng, ("Bernoulli", 2), ("Bernoulli", 2), ("Categorical", 2), ("Categorical", 3))
    return Membership(f"{of}_class", law, step * pick(rng, -1, 1) * rng.uniform(1, 2.5) * np.array([0, 1, -1.0])[:size])


def _intercept(rng: np.random.Generator, family: str, natural: bool, unit: float, rarity: float) -> Parameter:
    if family == "Categorical":  # its shares do the intercept's job
        return Fixed(0.0)
    if LINKS[family] == "log":
        return positive(rng, unit) if natural else real(rng, np.log(unit), 1.0)
    if LINKS[family] == "logit":
        return probability(rng, rarity) if natural else real(rng, np.log(rarity), 1.0)
    return real(rng, unit * pick(rng, 0.0, 0.0, 5.0, 100.0), unit)


def _slope(rng: np.random.Generator, intercept: Parameter, unit: float) -> Parameter:
    if intercept.dimensions and rng.random() < 0.2:
        return real(rng, 0.0, unit, Anchor("intercept", intercept.plausible, 0.5 * unit / intercept.unit))
    return positive(rng, 0.6 * unit) if rng.random() < 0.15 else real(rng, 0.0, unit)


def _dispersion(rng: np.random.Generator, family: str, unit: float) -> dict[str, Parameter]:
    if family in ("Normal", "StudentT"):
        return {"noise": positive(rng, unit)}
    if family == "Gamma":
        return {"shape": positive(rng, 3.0)}
    return {"shares": simplex(rng, 3)} if family == "Categorical" else {}


def _fix_some(rng: np.random.Generator, parameters: dict[str, Parameter], most: int) -> dict[str, Parameter]:
    """Leave at most `most` dimensions latent. The intercept and the spread of the groups usually get first call."""
    order = sorted(parameters, key=lambda name: rng.random() - 0.6 * (name in ("intercept", "spread")))
    chosen = dict(parameters)
    for name in order:
        if parameters[name].dimensions > most:
            chosen[name] = Fixed(parameters[name].plausible)
        most -= chosen[name].dimensions
    return chosen


def _size(
    rng: np.random.Generator, family: str, shape: tuple[int, int], unit: float, rarity: float, strong: bool
) -> np.ndarray:
    if family == "Poisson":
        return rng.uniform(0.5, 1.5, shape) * (200 if strong else pick(rng, 0.5, 3.0)) / unit
    if family == "Binomial":
        return np.round(rng.integers(2, 11, shape) * (50 if strong else 1) / rarity)
    return np.ones(shape)


def _recording(rng: np.random.Generator, family: str, shape: tuple[int, int], dtype: str) -> dict[str, Any]:
    """Which rows were seen, what stands in the others, how much each counts, and the target's dtype."""
    masking = pick(rng, "poutine.mask", ".mask()", "obs_mask") if rng.random() < 0.35 else None
    seen = rng.random(shape) > (0.3 if masking else 0.0)
    seen.flat[:4] = True  # no line or set of group means then fits exactly, which would let the noise vanish
    seen.flat[-1] = not masking or seen.size == 4

    target_dtype = "int64" if family == "Categorical" else dtype
    if family in COUNTS and rng.random() < 0.2:
        target_dtype = pick(rng, "int64", "bool") if family == "Bernoulli" else "int64"

    # obs_mask makes latents of the unseen rows. They need their features, and integrate out only if unscaled.
    imputed = masking == "obs_mask"
    may_be_nan = {"y": target_dtype == dtype, "x": not imputed}
    nans = tuple(name for name, may in may_be_nan.items() if masking and may and rng.random() < 0.5)
    scaled = not imputed and rng.random() < 0.2
    scale = pick(rng, 0.25, 0.5, 3.0, rng.choice([0.5, 1.0, 2.0], shape)) if scaled else None
    return {"masking": masking, "seen": seen, "nans": nans, "scale": scale, "target_dtype": target_dtype}


def _simulate(rng: np.random.Generator, design: Design) -> np.ndarray:
    known = {name: Fixed(parameter.plausible) for name, parameter in design.parameters.items()}
    complete = replace(design, parameters=known, masking=None, nans=(), dtype="float64")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**31)))
        trace = poutine.trace(Model(complete)).get_trace(*arguments(complete)[:-1])
    return trace.nodes["y"]["value"].numpy().reshape(design.x.shape)
