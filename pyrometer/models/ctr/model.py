"""Click-through in which each user belongs to one of a few unobserved segments.

Without segments the model is `logistic` in `models/regression/model.py`, whose terms this one shares.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyrometer.models.regression.model import LEVEL_SCALE, Design, observe_outcome, sample_weights


def segmented(design: Design, outcome: Tensor | None = None, *, personal: list[str], segments: int) -> None:
    """The `personal` effects, a user's intercept and slopes, lie about the centres of that user's segment."""
    shared = {name: levels for name, levels in design.levels.items() if name not in personal}
    weights = sample_weights(design._replace(levels=shared))
    shares = pyro.sample("segment_shares", dist.Dirichlet(design.unit.new_full([segments], 4.0)))
    centre_prior = dist.Normal(0, design.unit).expand([segments]).to_event(1)
    centres = {name: pyro.sample(f"{name}.centres", centre_prior) for name in personal}
    # Firmer than without segments: a scale near 0 would pin each user to a centre, and the chains with them.
    spread_prior = dist.LogNormal((LEVEL_SCALE * design.unit).log(), 0.4)
    scales = {name: pyro.sample(f"{name}.scale", spread_prior) for name in personal}
    with pyro.plate("users", design.levels[personal[0]].size, device=design.unit.device):
        segment = pyro.sample("segment", dist.Categorical(shares))
        for name in personal:
            weights.effects[name] = pyro.sample(f"{name}.effect", dist.Normal(centres[name][segment], scales[name]))
    observe_outcome(design, weights, outcome)
