"""How many of the factors a fit really uses."""

import numpy as np

from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.models.recommender.catalogue import Catalogue
from pyrometer.models.recommender.traits import Traits

BUSIEST = 200  # users and items, which are those that the data say most about
FAINTEST = 0.03  # the sd, in sds of a rating, below which a factor counts as collapsed


def review_factors(traits: Traits, catalogue: Catalogue) -> Diagnostics:
    """Count the singular values of the posterior mean of the factors' product, which no rotation changes."""
    users, items = (
        side.traits[:, np.argsort(-ids.activity)[:BUSIEST], 1:]
        for side, ids in ((traits.user, catalogue.users), (traits.item, catalogue.items))
    )
    users, items = users - users.mean(1, keepdims=True), items - items.mean(1, keepdims=True)
    mean = np.tensordot(users, items, ((0, 2), (0, 2))) / len(users)
    rank = users.shape[2]
    strengths = np.linalg.svd(np.nan_to_num(mean), compute_uv=False)[:rank] / np.sqrt(mean.size)
    active = int((strengths > FAINTEST).sum())
    note = (
        f"{rank - active} of the {rank} factors have collapsed, and add nothing. Under gibbs, the "
        "data support no more, and a lower rank would be faster. Under a guide, see whether gibbs keeps more."
    )
    return Diagnostics(
        notes=(note,) if active < rank else (), figures={"active_factors": active}, traces={"factor_sd": strengths}
    )
