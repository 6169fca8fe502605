"""The conjugate form that the Gibbs sweep, the fold-in and fast prediction assume, and its check against the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributions import Gamma, Normal

from pyrometer.models.recommender import model
from pyrometer.models.restatement import Values, bare, departures, laws_at

SIDES = ("user", "item")
SHARED = ("noise", *(f"{side}_{part}" for side in SIDES for part in ("mean", "slope", "scale")))


def affinity(user: np.ndarray, item: np.ndarray) -> np.ndarray:
    """b_u + b_i + f_u · f_i, from traits along the last axis."""
    return user[..., 0] + item[..., 0] + np.einsum("...k,...k->...", user[..., 1:], item[..., 1:])


def check_form(factorisation: Callable[..., None], rank: int) -> tuple[dict[str, Any], list[str]]:
    """The priors of the `SHARED` sites, which may be any, and the sites at which the model leaves the form."""
    (user, item), activity = torch.randint(8, (2, 32), generator=torch.Generator().manual_seed(0)), torch.arange(-2, 6)
    args = user, item, activity.double(), activity.double(), rank
    priors = {name: bare(law) for name, law in laws_at({}, factorisation, *args).items() if name in SHARED}

    def restated(at: Values) -> dict[str, Any]:
        laws = {name: prior for name, prior in priors.items() if not prior.event_shape}
        for side in SIDES:
            mean = at[f"{side}_mean"] + at[f"{side}_slope"] * activity[:, None]
            laws[f"{side}_traits"] = Normal(mean, at[f"{side}_scale"])
        mean = torch.from_numpy(affinity(at["user_traits"][user].numpy(), at["item_traits"][item].numpy()))
        laws["rating"] = Normal(mean, at["noise"] / at["steadiness"][user].sqrt())
        return laws | {"steadiness": Gamma(*mean.new_full([2], model.STEADINESS))}

    return priors, departures(restated, factorisation, *args)
