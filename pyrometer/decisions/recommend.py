"""Which items to show a user next."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids, respelled
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.fit import Fit
from pyrometer.models.recommender.catalogue import Ids
from pyrometer.models.recommender.scenario import Recommender
from pyrometer.models.recommender.traits import Traits

SHORTLIST = 100  # spare items, whose exact means are worked out before the best are chosen


def recommend(
    fit: Fit,
    user: object,
    k: int = 10,
    strategy: Literal["thompson", "mean"] = "thompson",
    seed: int | None = None,
    among: Iterable[object] | None = None,
    exploration: float = 0.5,
) -> pd.DataFrame:
    """`user`'s `k` best unrated items: `item`, the `score` that ranked it, `mean` and `epistemic_sd`.

    "thompson" ranks by the mean, moved a share `exploration` of the way to one posterior draw. At 1, an item
    comes first as often as it is likely to be the best (Thompson 1933); less loses less over any but long
    horizons (Chapelle and Li 2011). The draw differs from call to call unless `seed` is given. "mean" never
    explores.

    `among` lists the items to choose from. Users and items that the fit does not know start from the learned
    prior, which is how an item with no ratings gets its first.
    """
    scenario = fit.scenario
    if not isinstance(scenario, Recommender):
        raise Unsupported("recommend needs a fit of the recommender scenario.")
    if strategy not in ("thompson", "mean"):
        raise unknown("strategy", strategy, ["thompson", "mean"])
    if not (isinstance(k, int | np.integer) and k >= 1):
        raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
    if not 0 <= exploration < np.inf:
        raise InputError(f"exploration must be at least 0, such as 0.5, not {exploration!r}.")
    reach = exploration if strategy == "thompson" else 0
    catalogue, traits = scenario.known, scenario.traits(fit.posterior)
    if pd.api.types.is_list_like(user):
        raise InputError("recommend takes one user's id. For several users, call it once for each.")
    place = catalogue.users.places.get(_ids(user, "user", catalogue.users)[0], len(catalogue.users))
    own, random = traits.user.at(np.array([place]), traits.normals[0])[:, 0], np.random.default_rng(seed)
    draw = int(random.integers(len(own)))
    allowed = np.full(len(catalogue.items), among is None)
    listed = [] if among is None else _ids(among, "among", catalogue.items)
    allowed[[catalogue.items.places[name] for name in listed if name in catalogue.items.places]] = True
    allowed[catalogue.seen(place)] = False
    items = _shortlist(traits, own, allowed, k, draw, reach)
    names = [catalogue.items.names[item] for item in items]
    others = traits.item.traits.take(items, axis=1)
    if unrated := [name for name in dict.fromkeys(listed) if name not in catalogue.items.places]:
        noise = random.standard_normal((len(own), len(unrated), own.shape[1]))
        others = np.concatenate([others, traits.item.newcomers(noise - noise.mean(0))], 1)
        names += unrated
    ratings = scenario.centre + scenario.scale * traits.ratings(np.array([place]), others).means
    mean = ratings.mean(0, dtype=float)
    score = mean + reach * (ratings[draw] - mean)
    best = np.argsort(-score, kind="stable")[:k]
    return pd.DataFrame(
        {
            "item": [names[place] for place in best],
            "score": score[best],
            "mean": np.clip(mean[best], *scenario.bounds),
            "epistemic_sd": ratings[:, best].std(0, dtype=float),
        }
    )


def _ids(values: object, name: str, known: Ids) -> list[str]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    cells = pd.Series(listed, name=name, dtype=object).infer_objects()
    return respelled(cells, np.append(as_ids(cells), ""), known.names, known.places)[:-1].tolist()


def _shortlist(traits: Traits, own: np.ndarray, allowed: np.ndarray, k: int, draw: int, reach: float) -> np.ndarray:
    """Enough of the allowed items to hold the best `k`, judged with the items' mean traits."""
    items, count = np.flatnonzero(allowed), 2 * k + SHORTLIST
    if count >= len(items) or "rating" in traits.departures:  # these scores are the conjugate form's
        return items
    weights = np.column_stack([np.ones(len(own), np.float32), own[:, 1:]])
    scores = (1 - reach) * np.einsum("di,dij->j", weights, traits.rotations) / len(own) @ traits.average_items
    if reach:
        scores += traits.item.traits[draw] @ (reach * weights[draw])
    return items[np.argpartition(scores[items], -count)[-count:]]
