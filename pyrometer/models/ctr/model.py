"""Additive logistic regression, with partly pooled categories (Gelman and Hill 2007) and penalised splines."""

import pyro
import pyro.distributions as dist
from torch import Tensor


def logistic(
    x: Tensor,
    outcome: Tensor | None = None,
    centre: Tensor | float = 0.0,
    spread: Tensor | float = 1.0,
    categories: dict[str, tuple[int, Tensor, Tensor | None]] | None = None,
    splines: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """`x` is (row, feature), standardised. `centre` is the overall log odds, and `spread` scales the priors.

    categories: by name, the number of levels, each row's level, and the value it multiplies (None for an intercept).
    splines: the basis (row, knot), the transform (knot, weight), and which curve owns each weight (weight, curve).
    """
    spread, categories, effects = spread * x.new_ones(()), categories or {}, {}
    intercept = pyro.sample("intercept", dist.Normal(centre, 2.5 * spread))
    beta = pyro.sample("beta", dist.Normal(0, spread).expand([x.shape[1]]).to_event(1))
    if splines:
        basis, transform, owner = splines
        scales = pyro.sample("curve_scales", dist.LogNormal((0.05 * spread).log(), 1).expand(owner[0].shape).to_event())
        knot_values = transform @ pyro.sample("curves", dist.Normal(0, owner @ scales).to_event(1))
    for name, (count, _, _) in categories.items():
        scale = pyro.sample(f"{name}.scale", dist.LogNormal((0.3 * spread).log(), 1))
        effects[name] = pyro.sample(f"{name}.effect", dist.Normal(0, scale).expand([count]).to_event(1))

    with pyro.plate("rows", len(x), device=x.device):  # `subsample` lets a method take mini-batches
        logits = intercept + pyro.subsample(x, event_dim=1) @ beta
        if splines:
            logits = logits + pyro.subsample(basis, event_dim=1) @ knot_values
        for name, (_, level, value) in categories.items():
            effect = effects[name][pyro.subsample(level, event_dim=0)]
            logits = logits + (effect if value is None else effect * pyro.subsample(value, event_dim=0))
        observed = None if outcome is None else pyro.subsample(outcome, event_dim=0)
        pyro.sample("target", dist.Bernoulli(logits=logits), obs=observed)
