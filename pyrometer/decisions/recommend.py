"""Which items to show a user next."""

from typing import Literal

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.fit import Fit
from pyrometer.models.recommender.scenario import Recommender
from pyrometer.models.recommender.traits import affinity, traits_of

SHORTLIST = 100  # items beyond the k best by mean traits, whose exact means are then compared


def recommend(
    fit: Fit,
    user: object,
    k: int = 10,
    strategy: Literal["thompson", "mean"] = "thompson",
    seed: int | None = None,
) -> pd.DataFrame:
    """`user`'s `k` best unrated items: `item`, the `score` that ranked it, `mean` and `epistemic_sd`.

    "thompson" ranks by one posterior draw, so an item comes first as often as it is likely to be the best
    (Thompson 1933). The draw differs from call to call unless `seed` is given. "mean" never explores.
    A user whom the fit does not know is served from the learned prior.
    """
    scenario = fit.scenario
    if not isinstance(scenario, Recommender):
        raise Unsupported("recommend needs a fit of the recommender scenario.")
    if strategy not in ("thompson", "mean"):
        raise unknown("strategy", strategy, ["thompson", "mean"])
    if not (isinstance(k, int | np.integer) and k >= 1):
        raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
    catalogue, traits = scenario.known, traits_of(fit.posterior)
    place = catalogue.users.places.get(
        as_ids(pd.Series([user], name="user", dtype=object))[0], len(catalogue.users)
    )
    own, seen = traits.of_user(catalogue, place), catalogue.seen(place)
    draw = np.random.default_rng(seed).integers(len(own))
    weights = np.column_stack([np.ones(len(own), np.float32), own[:, 1:]])
    if strategy == "thompson":
        items = _best(traits.item.traits[draw] @ weights[draw], seen, k)
    else:
        rough = np.einsum("di,dij->j", weights, traits.frames) @ traits.average_items
        items = _best(rough, seen, 2 * k + SHORTLIST)
    ratings = scenario.centre + scenario.scale * affinity(
        own[:, None], traits.item.traits.take(items, axis=1)
    )
    mean = ratings.mean(0, dtype=float)
    score = ratings[draw].astype(float) if strategy == "thompson" else mean
    best = np.argsort(-score, kind="stable")[:k]
    return pd.DataFrame(
        {
            "item": [catalogue.items.names[item] for item in items[best]],
            "score": score[best],
            "mean": np.clip(mean[best], *scenario.bounds),
            "epistemic_sd": ratings[:, best].std(0, dtype=float),
        }
    )


def _best(scores: np.ndarray, seen: np.ndarray, count: int) -> np.ndarray:
    scores[seen] = -np.inf
    count = min(count, len(scores) - len(seen))
    return np.argpartition(scores, -count)[len(scores) - count :]
