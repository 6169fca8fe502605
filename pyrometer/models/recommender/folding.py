"""Folding new ratings into a posterior's draws, without the old ratings.

At each draw, a user's traits are Gaussian given the items', with a precision that depends only on which items
the user rated. Matheron's rule then turns a draw given the old ratings into a draw given the new ones too:
θ' = θ + (A + X'WX)⁻¹ X'W (y + ε - Xθ). The other side and the learned priors stay as they were.
"""

import numpy as np
import torch

from pyrometer.inference.posterior import Draws, Posterior
from pyrometer.models.recommender.catalogue import Catalogue, Ids
from pyrometer.models.recommender.model import STEADINESS
from pyrometer.models.recommender.ridge import Normals, Ratings
from pyrometer.models.recommender.traits import Side, affinity, traits_of

Pairs = tuple[np.ndarray, np.ndarray]
BATCH = 50_000  # ratings times draws


def fold_in(
    posterior: Posterior, before: Catalogue, after: Catalogue, new: Pairs, rating: np.ndarray, seed: list[int]
) -> Draws:
    """Ratings of known items inform their users, and then ratings of new items inform those items."""
    old, random = traits_of(posterior), np.random.default_rng(seed)
    users, items = _grown(old.user, after.users, random), _grown(old.item, after.items, random)
    joining = random.gamma(STEADINESS, 1 / STEADINESS, (len(users), len(after.users) - len(before.users)))
    steadiness = np.concatenate([old.steadiness, joining], 1, dtype=np.float32)
    precision = steadiness / old.noise**2
    (user, item), known = new, new[1] < len(before.items)
    past_user, past_item = before.pairs()
    _absorb(
        users,
        items,
        old.user.scale,
        precision,
        True,
        (past_user, past_item),
        (user[known], item[known]),
        rating[known],
        random,
    )
    _absorb(
        items,
        users,
        old.item.scale,
        precision,
        False,
        (past_item, past_user),
        (item[~known], user[~known]),
        rating[~known],
        random,
    )
    sites = {"user_traits": users, "item_traits": items, "steadiness": steadiness, "noise": old.noise[:, 0]}
    for name, side in (("user", old.user), ("item", old.item)):
        sites |= {f"{name}_mean": side.mean, f"{name}_slope": side.slope, f"{name}_scale": side.scale}
    return Draws({name: values[None] for name, values in sites.items()})


def _grown(side: Side, ids: Ids, random: np.random.Generator) -> np.ndarray:
    draws, count, size = side.traits.shape
    return np.concatenate(
        [side.traits, side.newcomers(ids, random.standard_normal((draws, len(ids) - count, size)))], 1
    )


def _absorb(
    own: np.ndarray,
    other: np.ndarray,
    scale: np.ndarray,
    precision: np.ndarray,
    owner_is_user: bool,
    past: Pairs,
    new: Pairs,
    rating: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Move, in place, the traits of those who own the `new` ratings."""
    if not len(rating):
        return
    owners = np.unique(new[0])
    relevant = np.isin(past[0], owners)
    owner = owners.searchsorted(np.concatenate([past[0][relevant], new[0]]))
    others, place = np.unique(np.concatenate([past[1][relevant], new[1]]), return_inverse=True)
    user = new[0 if owner_is_user else 1]
    # Several draws are solved at once, as if each had owners and others of its own.
    for draws in np.array_split(
        np.arange(len(own))[:, None], min(len(own), 1 + len(own) * len(owner) // BATCH)
    ):
        noise = random.standard_normal((len(draws), len(user))) / np.sqrt(precision[draws, user])
        values = np.zeros((len(draws), len(owner)))
        values[:, -len(user) :] = rating + noise - affinity(own[draws, new[0]], other[draws, new[1]])
        shift = draws - draws[0]
        ratings = Ratings.by(
            _flat(owner + shift * len(owners)),
            len(draws) * len(owners),
            _flat(place + shift * len(others)),
            _flat(values),
        )
        design = _flat(other[draws, others]).T
        design[0] = 0  # the values are already net of the other side's bias
        weight = _flat(precision[draws, owners if owner_is_user else others])
        prior = _flat(scale[draws].repeat(len(owners), 1) ** -2).T.contiguous()
        normals = Normals(ratings, design, None if owner_is_user else weight)
        change = normals.draw(torch.zeros_like(prior), prior, weight if owner_is_user else None, spread=0)
        own[draws, owners] += change.numpy().T.reshape(len(draws), len(owners), -1)


def _flat(by_draw: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(by_draw).flatten(0, 1)
